//! Requests: a plain one, a stream, or an upgrade.

use bytes::Bytes;
use http::header::{CONNECTION, CONTENT_TYPE, HOST, UPGRADE, USER_AGENT};
use http::{HeaderMap, Method, Request, Response, StatusCode, Version};
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper::client::conn::{http1, http2};
use hyper::upgrade::Upgraded;
use hyper_util::rt::{TokioExecutor, TokioIo};

use super::fault::{Fault, FaultCause};
use super::kube_client::KubeClient;
use super::phase::{Phase, PhaseClock};
use super::response::FullResponse;

/// Room for a list of some thousand pods.
const MAX_RESPONSE_BYTES: usize = 64 << 20;
/// Only the start of a refusal is shown, and thousands of streams may each get one.
const MAX_ERROR_BODY_BYTES: usize = 16 << 10;

pub(crate) enum HttpConnection {
    Http1(http1::SendRequest<Full<Bytes>>),
    Http2(http2::SendRequest<Full<Bytes>>),
}

impl KubeClient {
    pub(crate) async fn get(&self, path: &str) -> Result<FullResponse, Fault> {
        self.call(Method::GET, path, &[], Bytes::new()).await
    }

    pub(crate) async fn post(&self, path: &str, json: impl Into<Bytes>) -> Result<FullResponse, Fault> {
        self.call(Method::POST, path, &[(CONTENT_TYPE.as_str(), "application/json")], json.into()).await
    }

    /// Returns the whole response, whatever its status.
    pub(crate) async fn call(
        &self,
        method: Method,
        path: &str,
        headers: &[(&str, &str)],
        body: Bytes,
    ) -> Result<FullResponse, Fault> {
        let response = self.with_timeout("an answer", self.send(method, path, headers, body)).await?;
        self.with_timeout("the rest of the answer", self.read(response)).await
    }

    /// Returns the connection after a 101, and that response's headers.
    pub(super) async fn upgrade(
        &self,
        method: Method,
        path: &str,
        to: &str,
        headers: &[(&str, &str)],
        clock: &mut PhaseClock,
    ) -> Result<(TokioIo<Upgraded>, HeaderMap), Fault> {
        let headers = [&[(CONNECTION.as_str(), "Upgrade"), (UPGRADE.as_str(), to)], headers].concat();
        let mut connection = self.open_connection(&[b"http/1.1"], clock).await?;
        clock.enter(Phase::Upgrade);
        let mut response = self.send_on(&mut connection, method, path, &headers, Bytes::new()).await?;
        if response.status() != StatusCode::SWITCHING_PROTOCOLS {
            return Err(self.upgrade_refusal_fault(&self.read(response).await?).await);
        }
        let says = |name, word: &str| {
            let lines = response.headers().get_all(name).into_iter().filter_map(|line| line.to_str().ok());
            lines.flat_map(|line| line.split(',')).any(|token| token.trim().eq_ignore_ascii_case(word))
        };
        if !says(CONNECTION, "upgrade") || !says(UPGRADE, to) {
            let message = format!("the 101 lacks \"Connection: Upgrade\" or \"Upgrade: {to}\", so kubectl refuses it");
            return Err(self.fault(FaultCause::UpgradeLost, message));
        }
        let upgraded = hyper::upgrade::on(&mut response).await;
        let upgraded = upgraded.map_err(|error| Fault::broken(&error, "at the upgrade", self.balancer()))?;
        clock.enter(Phase::Start);
        Ok((TokioIo::new(upgraded), response.into_parts().0.headers))
    }

    /// Returns when the response's head arrives, with no timeout. The connection ends with the body.
    pub(crate) async fn send(
        &self,
        method: Method,
        path: &str,
        headers: &[(&str, &str)],
        body: Bytes,
    ) -> Result<Response<Incoming>, Fault> {
        let mut connection = self.connection(&mut PhaseClock::start()).await?;
        self.send_on(&mut connection, method, path, headers, body).await
    }

    /// A connection for plain requests, over HTTP/2 if the server offers it.
    pub(crate) async fn connection(&self, clock: &mut PhaseClock) -> Result<HttpConnection, Fault> {
        self.open_connection(&[b"h2", b"http/1.1"], clock).await
    }

    async fn open_connection(&self, alpn: &[&[u8]], clock: &mut PhaseClock) -> Result<HttpConnection, Fault> {
        let (io, http2) = self.dial(alpn, clock).await?;
        let fault = |error| self.request_fault(&error);
        if http2 {
            let (sender, connection) = http2::handshake(TokioExecutor::new(), TokioIo::new(io)).await.map_err(fault)?;
            tokio::spawn(connection);
            Ok(HttpConnection::Http2(sender))
        } else {
            let handshake = http1::Builder::new().title_case_headers(true).handshake(TokioIo::new(io));
            let (sender, connection) = handshake.await.map_err(fault)?;
            tokio::spawn(connection.with_upgrades());
            Ok(HttpConnection::Http1(sender))
        }
    }

    /// Returns when the response's head arrives, with no timeout.
    pub(crate) async fn send_on(
        &self,
        connection: &mut HttpConnection,
        method: Method,
        path: &str,
        headers: &[(&str, &str)],
        body: Bytes,
    ) -> Result<Response<Incoming>, Fault> {
        let server = &self.target.server;
        let mut request = Request::builder().method(method);
        request = if let HttpConnection::Http2(_) = connection {
            request.version(Version::HTTP_2).uri(format!("{server}{path}"))
        } else {
            request.uri(format!("{}{path}", server.prefix)).header(HOST, &server.authority)
        };
        request = request.header(USER_AGENT, concat!("apilb/", env!("CARGO_PKG_VERSION")));
        let request = headers.iter().fold(request, |request, (name, value)| request.header(*name, *value));
        let mut request = (request.body(Full::new(body)))
            .map_err(|error| self.fault(FaultCause::UnexpectedAnswer, format!("cannot ask for {path}: {error}")))?;
        request.headers_mut().extend(self.credentials().await?.headers);

        let response = match connection {
            HttpConnection::Http1(sender) => {
                async {
                    sender.ready().await?;
                    sender.send_request(request).await
                }
                .await
            }
            HttpConnection::Http2(sender) => sender.send_request(request).await,
        };
        let response = response.map_err(|error| self.request_fault(&error))?;
        self.recognise_balancer(response.headers(), &[]);
        Ok(response)
    }

    pub(crate) async fn read(&self, response: Response<Incoming>) -> Result<FullResponse, Fault> {
        let (head, mut incoming) = response.into_parts();
        let limit = if head.status.is_success() { MAX_RESPONSE_BYTES } else { MAX_ERROR_BODY_BYTES };
        let mut body = Vec::new();
        while body.len() < limit {
            match incoming.frame().await {
                Some(Ok(frame)) => body.extend_from_slice(&frame.into_data().unwrap_or_default()),
                Some(Err(error)) if head.status.is_success() => {
                    return Err(Fault::broken(&error, "in the middle of an answer", self.balancer()));
                }
                _ => break,
            }
        }
        self.recognise_balancer(&head.headers, &body);
        Ok(FullResponse { status: head.status, version: head.version, body })
    }

    fn request_fault(&self, error: &hyper::Error) -> Fault {
        if error.is_parse() && !self.target.server.tls {
            let message = format!("{} does not answer in plain HTTP, so it probably wants TLS", self.target.server);
            return self.fault(FaultCause::Handshake(crate::failure::Cause::TlsExpected), message);
        }
        Fault::broken(error, "before an answer", self.balancer())
    }
}
