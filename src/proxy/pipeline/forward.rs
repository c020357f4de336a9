//! The forward phase, which is one attempt: sends a request to one backend, and records what that shows.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use http::header::CONTENT_LENGTH;
use http::{HeaderMap, Request, Response, StatusCode};

use super::call::{Call, Forwarded, RelayedBody};
use super::identify::AuthContext;
use super::not_here::NotHere;
use super::protect::Placed;
use crate::failure::Failure;
use crate::k8s::request::{Class, Responder};
use crate::k8s::status::has_passed_flow_control;
use crate::net::body::Cut;
use crate::proxy::context::{Initiator, RequestContext};
use crate::telemetry::RequestResult;
use crate::telemetry::metrics::Replay;
use crate::upstream::connection::{self, Checkout, ReplayReader, UpstreamBody};
use crate::upstream::{Backend, BackendState, RequestOutcome};

/// Counts an attempt for its backend when dropped, as it is when the client leaves.
struct AttemptCount<'a> {
    backend: &'a Backend,
    class: Class,
    is_timed: bool,
    started: Instant,
    result: RequestResult,
}

impl Drop for AttemptCount<'_> {
    fn drop(&mut self) {
        let took = self.started.elapsed();
        self.backend.responses.count(self.class, self.result, took);
        if self.is_timed {
            let was_served = matches!(self.result, RequestResult::Answered(status) if status.as_u16() < 429);
            self.backend.latency.note_end(took, was_served);
        }
    }
}

pub(super) enum Answer {
    Served(Forwarded),
    /// The response is the client's if no other backend gives a better one.
    NotHere(NotHere, Forwarded),
    Failed(Arc<Backend>, Failure),
}

impl Answer {
    pub(super) fn forwarded(&self) -> Option<&Forwarded> {
        if let Self::Served(forwarded) | Self::NotHere(_, forwarded) = self { Some(forwarded) } else { None }
    }
}

pub(super) async fn attempt(call: &Call, auth: &AuthContext, placed: Placed) -> Answer {
    let backend = placed.backend();
    let (class, is_timed) = (call.context.info.class, call.context.is_timed());
    if is_timed {
        backend.latency.note_start();
    }
    let mut count =
        AttemptCount { backend, class, is_timed, started: Instant::now(), result: RequestResult::Abandoned };
    let (mut outcome, mut not_here) = (exchange(call, auth, backend).await, None);
    if let Ok(response) = &mut outcome
        && NotHere::is_possible(response, &call.context.info)
    {
        not_here = Box::pin(NotHere::of(response, &call.context.info)).await;
    }
    // The others must be tried whatever a search costs, and the client gets our own word if they fail too.
    if not_here == Some(NotHere::ShuttingDown) {
        outcome = Err(Failure::ShuttingDown);
    }
    count.result = match &outcome {
        Ok(response) => RequestResult::Answered(response.status()),
        Err(_) if call.body.was_cut() => RequestResult::Abandoned,
        Err(_) => RequestResult::Failed,
    };
    drop(count);
    if not_here.is_none() && !call.body.was_cut() {
        note_outcome(&call.context, backend, outcome.as_ref());
    }
    match (outcome, not_here) {
        (Ok(response), None) => Answer::Served(placed.answered(&call.context, response)),
        (Ok(response), Some(why)) => Answer::NotHere(why, placed.answered(&call.context, response)),
        (Err(failure), _) => Answer::Failed(placed.failed(&call.context), failure),
    }
}

/// Tells outlier detection and the balancer how a client's request went. Behind a `proxy` path, the answer is a pod's.
fn note_outcome(context: &RequestContext, backend: &Backend, result: Result<&Response<RelayedBody>, &Failure>) {
    let is_stream = context.info.class != Class::Short;
    if is_stream {
        backend.refuses_streams.store(!result.is_ok_and(|response| response.status().as_u16() < 300), Relaxed);
    }
    if context.info.responder == Responder::Proxied || !matches!(context.initiator, Initiator::Client) {
        return;
    }
    let outcome = match result.map(|response| (response.status().as_u16(), has_passed_flow_control(response))) {
        // Priority and Fairness' 429 belongs to the client.
        Ok((429, true)) => return,
        Ok((429 | 500.., _)) | Err(Failure::Broken(_)) => RequestOutcome::Failed,
        Ok((401 | 403, _)) => RequestOutcome::Refused,
        Ok((400.., _)) if is_stream => RequestOutcome::Refused,
        Ok(_) => RequestOutcome::Served,
        // The probes find a backend that cannot be reached.
        Err(_) => return,
    };
    context.conn.pool.note_outcome(backend, || context.shape(), outcome);
}

/// The request as this backend gets it. To be called once the connection is open, which may have shown a restart.
fn request_for(call: &Call, auth: &AuthContext, backend: &Backend) -> Result<Request<ReplayReader>, Failure> {
    // The verdict is read first. A check stores the apiserver's trust before it, so a new verdict shows a stale binding.
    let knows_identity_headers =
        if auth.key.certified { backend.front_proxy().ok_or(Failure::NotTaken)? } else { true };
    if !call.context.conn.is_current(&auth.binding) {
        return Err(Failure::NotTaken);
    }
    let mut request = Request::new(call.body.reader(|| call.context.who()));
    (*request.method_mut(), *request.uri_mut()) = (call.head.method.clone(), call.head.uri.clone());
    *request.headers_mut() = auth.upstream_headers(&call.head.headers, !knows_identity_headers);
    Ok(request)
}

/// For a read on a pooled HTTP/1.1 connection, which has no ping to tell a stuck one from a slow answer. So the read is
/// sent on a new connection too, and the first keeps running. A failure of the new one is not returned.
async fn if_stuck(call: &Call, auth: &AuthContext, backend: &Arc<Backend>) -> Result<Response<RelayedBody>, Failure> {
    connection::until_suspect(backend).await;
    if let Ok(checkout) = connection::replace_idle(&call.context.conn.pool, backend, auth.key).await {
        let request = request_for(call, auth, backend)?;
        Replay::ReadLost.count();
        if let Ok(response) = checkout.send(request).await {
            return Ok(response.map(RelayedBody::from));
        }
    }
    std::future::pending().await
}

/// An apiserver writes a small answer's head and its body apart. A read is lost if it fails between the two, and can be
/// sent again only while its client has seen neither. An answer with no length may be a stream, and does not wait.
async fn until_begun(call: &Call, response: Response<UpstreamBody>) -> Result<Response<RelayedBody>, Failure> {
    let (info, mut response) = (&call.context.info, response.map(RelayedBody::from));
    if info.class == Class::Short && info.is_plain_read() && response.headers().contains_key(CONTENT_LENGTH) {
        let begun = response.body_mut().read_first().await;
        begun.map_err(|Cut| Failure::Broken("its answer ended after the head".into()))?;
    }
    Ok(response)
}

async fn exchange(call: &Call, auth: &AuthContext, backend: &Arc<Backend>) -> Result<Response<RelayedBody>, Failure> {
    let (conn, info) = (&call.context.conn, &call.context.info);
    let pool = &conn.pool;
    let pooled = connection::try_checkout(pool, backend, auth.key);
    let may_be_stuck = pooled.as_ref().is_some_and(Checkout::is_http1) && info.is_plain_read() && call.body.is_empty();
    let checkout = match pooled {
        Some(checkout) => checkout,
        None => Box::pin(connection::open(pool, backend, auth.key)).await?,
    };
    let given_up = checkout.until_given_up(pool, backend);
    let request = request_for(call, auth, backend)?;
    let sent = async { until_begun(call, checkout.send(request).await?).await };
    let response = tokio::select! {
        biased;
        response = sent => response,
        // Anything else waits until the connection is cut, in case the backend wakes up.
        failure = given_up, if info.is_plain_read() => Err(failure),
        response = async { Box::pin(if_stuck(call, auth, backend)).await }, if may_be_stuck => response,
    };
    let mut response = response.map_err(|failure| match failure {
        Failure::Broken(_) if backend.probed() == BackendState::Unreachable => Failure::Silent,
        failure => failure,
    })?;
    tracing::debug!(backend = %backend.address, status = response.status().as_u16(), "backend answered");
    match response.status() {
        StatusCode::SWITCHING_PROTOCOLS if info.class != Class::Upgrade => {
            return Err(Failure::Broken("it answered 101 to a request for no upgrade".into()));
        }
        StatusCode::UNAUTHORIZED if auth.key.certified && info.responder == Responder::Apiserver => {
            backend.request_check()
        }
        _ => {}
    }
    if info.responder != Responder::Proxied {
        strip_load_report(response.headers_mut());
    }
    Ok(response)
}

/// An apiserver's load report is for its load balancer. Behind a `proxy` path, such a header is the pod's.
fn strip_load_report(headers: &mut HeaderMap) {
    while let Some(name) = headers.keys().find(|name| name.as_str().starts_with("endpoint-load-metrics")).cloned() {
        headers.remove(name);
    }
}
