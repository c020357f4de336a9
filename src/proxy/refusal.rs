//! apilb's own errors, as Status objects that clients act on rightly.
//!
//! client-go sends any request again when a 429 or 5xx has `Retry-After`, so a write that may have arrived never
//! gets one. And an informer lists everything again after a 503, but not after a 429.

use std::net::SocketAddr;
use std::sync::Arc;

use bytes::Bytes;
use http::header::{CONTENT_LENGTH, CONTENT_TYPE, RETRY_AFTER};
use http::{HeaderValue, Method, Response, StatusCode};

use super::context::RequestContext;
use crate::failure::Failure;
use crate::k8s::request::Class;
use crate::k8s::status;
use crate::telemetry::Throttle;
use crate::telemetry::access::End;
use crate::telemetry::metrics::OwnError;
use crate::text::printable;
use crate::upstream::Rejected;
use crate::work::Denial;

pub(crate) const MAX_HEADER_FIELDS: usize = 8192;

/// A backend, and why it gave no answer.
pub(crate) type FailedAttempt = (SocketAddr, Failure);

/// Why a request gets apilb's own answer, and not a backend's.
pub(crate) enum Refusal {
    /// It is a health check, at one of the listener's `live_paths`. This alone is no error.
    LivePath {
        is_live: bool,
    },
    BadRequest(&'static str),
    /// A part of HTTP that an apiserver refuses too, with this code.
    Unsupported(StatusCode, &'static str),
    /// With the limit.
    LargeHeaders(usize),
    /// The connection's open requests have too many header bytes together.
    TooManyHeads,
    /// A costly read has found no room.
    Overloaded(Rejected),
    Misdirected,
    Certificate(Arc<str>),
    FrontProxy(Arc<str>),
    Denied(Arc<Denial>),
    /// There was none to try; with the state of each.
    NoBackend(String),
    /// Each attempt, in order.
    Backends(Vec<FailedAttempt>),
}

/// How a refusal is answered, counted and logged.
struct Description {
    code: StatusCode,
    /// Whether the client should try again by itself.
    retry: bool,
    counter: Option<OwnError>,
    end: End,
    message: String,
}

impl Refusal {
    /// Whether a backend may have carried the request out all the same.
    pub(crate) fn may_have_acted(&self) -> bool {
        matches!(self, Self::Backends(attempts) if attempts.iter().any(|(_, failure)| failure.may_have_acted()))
    }

    pub(crate) fn message(&self, context: &RequestContext) -> String {
        self.describe(context).message
    }

    /// Counts and logs it too. The body is empty for a HEAD.
    pub(crate) fn into_response(self, context: &RequestContext) -> Response<Bytes> {
        static WARNINGS: Throttle = Throttle::new();
        let Description { mut code, retry, counter, end, message } = self.describe(context);
        let client = context.conn.info.peer;
        match self {
            Self::LargeHeaders(limit) => report_large_headers(client, limit),
            _ => counter.into_iter().for_each(OwnError::count),
        }
        if code.is_server_error()
            && !matches!(self, Self::LivePath { .. })
            && let Some(count) = WARNINGS.due()
        {
            tracing::warn!(%client, status = code.as_u16(), count, "{message}");
        }
        if code.is_server_error() && context.info.class == Class::Watch && !matches!(self, Self::FrontProxy(_)) {
            code = StatusCode::TOO_MANY_REQUESTS;
        }
        tracing::debug!(status = code.as_u16(), retry, why = message, "refused by apilb");
        context.end.set(end);
        // Spread out, so that the clients of a flood do not come back together.
        let seconds = if let Self::Overloaded(_) = self { fastrand::u32(2..=10) } else { 1 };
        let (content_type, body) = match self {
            Self::LivePath { .. } => ("text/plain; charset=utf-8", message.into()),
            _ => ("application/json", status::failure(code, &message, retry.then_some(seconds))),
        };
        let mut response = Response::new(Bytes::new());
        *response.status_mut() = code;
        let headers = response.headers_mut();
        headers.insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
        headers.insert(CONTENT_LENGTH, body.len().into());
        if retry {
            headers.insert(RETRY_AFTER, seconds.into());
        }
        if context.method != Method::HEAD {
            *response.body_mut() = body.into();
        }
        response
    }

    fn describe(&self, context: &RequestContext) -> Description {
        let refused = |code, counter, message: &str| Description {
            code,
            retry: false,
            counter: Some(counter),
            end: End::Refused,
            message: message.into(),
        };
        let unavailable = |retry, counter, message| Description {
            code: StatusCode::SERVICE_UNAVAILABLE,
            retry,
            counter: Some(counter),
            end: End::NoBackend,
            message,
        };
        match self {
            Self::LivePath { is_live } => Description {
                code: if *is_live { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE },
                retry: false,
                counter: None,
                end: End::Complete,
                message: if *is_live { "ok\n" } else { "shutting down\n" }.into(),
            },
            Self::BadRequest(why) => refused(StatusCode::BAD_REQUEST, OwnError::BadRequest, why),
            Self::Unsupported(code, why) => refused(*code, OwnError::BadRequest, why),
            Self::LargeHeaders(limit) => {
                refused(StatusCode::REQUEST_HEADER_FIELDS_TOO_LARGE, OwnError::HeadersTooLarge, &large_headers(*limit))
            }
            Self::TooManyHeads => {
                let why = "this connection has too many requests with large headers open";
                Description { retry: true, ..refused(StatusCode::TOO_MANY_REQUESTS, OwnError::HeadersTooLarge, why) }
            }
            Self::Overloaded(why) => {
                let why = match why {
                    Rejected::WaitedTooLong => "this one has waited too long for its turn",
                    Rejected::QueueFull => "the queue is full",
                };
                let who = printable(&context.who().to_string(), 200);
                let message = format!(
                    "the apiservers are being asked for more large lists than they can serve, and {why}; \
                     clients take turns, and this request counts for {who}"
                );
                Description { retry: true, ..refused(StatusCode::TOO_MANY_REQUESTS, OwnError::Overloaded, &message) }
            }
            Self::Misdirected => {
                let why = "this host is served by another pool than the name that the connection was made for; \
                    connect again with this name";
                refused(StatusCode::MISDIRECTED_REQUEST, OwnError::Misdirected, why)
            }
            Self::Certificate(why) => refused(StatusCode::UNAUTHORIZED, OwnError::BadCertificate, why),
            Self::Denied(denial) => {
                let is_revoked = matches!(**denial, Denial::Revoked(_));
                let code = if is_revoked { StatusCode::UNAUTHORIZED } else { StatusCode::FORBIDDEN };
                let was_sent = context.backend.get().is_some() && !context.info.is_plain_read();
                let outcome =
                    if was_sent { "; this request was already sent, and may have been carried out" } else { "" };
                refused(code, OwnError::Denied, &format!("{denial}{outcome}"))
            }
            Self::FrontProxy(why) => unavailable(false, OwnError::FrontProxyRefused, why.to_string()),
            Self::NoBackend(states) => {
                unavailable(true, OwnError::NoBackend, format!("no apiserver is available ({states})"))
            }
            Self::Backends(attempts) => {
                let tries: Vec<_> = attempts.iter().map(|(address, failure)| format!("{address}: {failure}")).collect();
                let tries = tries.join("; ");
                let mut lost = attempts.iter().map(|(_, failure)| failure).filter(|failure| failure.may_have_acted());
                let (code, end) = match lost.next() {
                    Some(Failure::Silent | Failure::Stalled) => (StatusCode::GATEWAY_TIMEOUT, End::BackendSilent),
                    Some(_) => (StatusCode::BAD_GATEWAY, End::BackendCut),
                    None => {
                        // Waiting does not fix a handshake, and kubectl would hide the message while it waits.
                        let may_pass = attempts.iter().any(|(_, failure)| !matches!(failure, Failure::Handshake(_)));
                        let retry = may_pass || context.info.class == Class::Watch;
                        return unavailable(
                            retry,
                            OwnError::NoBackend,
                            format!("no apiserver took the request ({tries})"),
                        );
                    }
                };
                let (retry, outcome) = match (context.info.is_plain_read(), lost.next()) {
                    (true, None) => (true, ""),
                    // Each retry could bring down two more.
                    (true, Some(_)) => (false, "; it was lost twice, so the request itself may be the cause"),
                    (false, _) => (false, "; it may have been carried out, so it was not sent again"),
                };
                let message = format!("the apiserver did not answer the request ({tries}){outcome}");
                Description { code, retry, counter: Some(OwnError::BackendFailed), end, message }
            }
        }
    }
}

/// Also for a head that hyper refuses before it becomes a request.
pub(crate) fn report_large_headers(client: SocketAddr, limit: usize) {
    static WARNINGS: Throttle = Throttle::new();
    OwnError::HeadersTooLarge.count();
    if let Some(count) = WARNINGS.due() {
        let fix = "send fewer groups or a smaller token, or raise limits.header_bytes";
        tracing::warn!(%client, status = 431, count, fix, "{}", large_headers(limit));
    }
}

fn large_headers(limit: usize) -> String {
    format!("the request's headers are too large: the limit is {limit} bytes and {MAX_HEADER_FIELDS} fields")
}
