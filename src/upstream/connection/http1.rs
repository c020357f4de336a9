//! HTTP/1.1 connections to backends.

use std::cell::RefCell;
use std::future::poll_fn;
use std::pin::pin;
use std::rc::{Rc, Weak};
use std::task::Poll;
use std::time::{Duration, Instant};

use http::header::{CONTENT_LENGTH, COOKIE, HOST, TRANSFER_ENCODING};
use http::{HeaderMap, HeaderValue, Request, Response, Version};
use hyper::client::conn::http1::{Builder, SendRequest};
use hyper_util::rt::TokioIo;

use super::http2::MAX_RESPONSE_HEAD;
use super::replay_body::ReplayReader;
use crate::failure::Failure;
use crate::net::UpstreamTls;
use crate::net::body::{BodySource, HyperBody, InboundBody};
use crate::upstream::backend::Backend;
use crate::work::{Entry, Placement, WorkKind};

/// Beyond these, a burst's connections are closed when their requests end.
const MAX_IDLE: usize = 128;

type RequestSender = SendRequest<HyperBody<ReplayReader>>;

/// Goes back to its idle list when dropped, if it got a response.
pub(crate) struct Http1Conn {
    sender: Option<RequestSender>,
    idle_list: Weak<IdleList>,
    answered: bool,
}

#[derive(Default)]
pub(crate) struct IdleList(RefCell<Vec<(Instant, RequestSender)>>);

impl Http1Conn {
    pub(super) async fn start(
        backend: &Backend,
        stream: UpstreamTls,
        idle_list: Option<&Rc<IdleList>>,
    ) -> hyper::Result<Self> {
        let (sender, connection) = Builder::new()
            .title_case_headers(true)
            .max_headers(4096)
            .max_buf_size(MAX_RESPONSE_HEAD)
            .handshake(TokioIo::new(stream))
            .await?;
        let entry = Entry::placed(Placement::new(backend.id, WorkKind::Request));
        tokio::task::spawn_local(async move {
            let mut connection = pin!(connection.with_upgrades());
            // Errors reach the request that they concern.
            poll_fn(|cx| {
                if entry.poll_command(cx).is_ready() { Poll::Ready(()) } else { connection.as_mut().poll(cx).map(drop) }
            })
            .await;
        });
        Ok(Self { sender: Some(sender), idle_list: idle_list.map_or_else(Weak::new, Rc::downgrade), answered: false })
    }

    pub(super) async fn send(&mut self, mut request: Request<ReplayReader>) -> Result<Response<InboundBody>, Failure> {
        to_http1(&mut request);
        let sender = self.sender.as_mut().ok_or(Failure::NotTaken)?;
        let response = sender.try_send_request(request.map(HyperBody::new)).await.map_err(|error| {
            if error.message().is_some() { Failure::NotTaken } else { Failure::broken(error.error()) }
        })?;
        self.answered = true;
        Ok(response.map(InboundBody::http1))
    }
}

impl Drop for Http1Conn {
    fn drop(&mut self) {
        // hyper closes it, and never calls it ready, if the response was not read to its end.
        if let (true, Some(list), Some(sender)) = (self.answered, self.idle_list.upgrade(), self.sender.take()) {
            let mut idle = list.0.borrow_mut();
            if idle.len() < MAX_IDLE {
                idle.push((Instant::now(), sender));
            }
        }
    }
}

impl IdleList {
    /// The latest, so that the others grow old and close.
    pub(super) fn checkout(self: &Rc<Self>) -> Option<Http1Conn> {
        let mut idle = self.0.borrow_mut();
        let latest = idle.iter().rposition(|(_, sender)| sender.is_ready())?;
        Some(Http1Conn { sender: Some(idle.remove(latest).1), idle_list: Rc::downgrade(self), answered: false })
    }

    pub(super) fn is_empty(&self) -> bool {
        self.0.borrow().is_empty()
    }

    pub(super) fn sweep(&self, idle_timeout: Duration) {
        self.0.borrow_mut().retain(|(since, sender)| !sender.is_closed() && since.elapsed() < idle_timeout);
    }
}

fn to_http1(request: &mut Request<ReplayReader>) {
    let uri = std::mem::take(request.uri_mut()).into_parts();
    *request.uri_mut() = uri.path_and_query.map(Into::into).unwrap_or_default();
    *request.version_mut() = Version::HTTP_11;
    let has_body = !request.body().is_end();
    let headers = request.headers_mut();
    if let Some(host) = uri.authority.and_then(|authority| HeaderValue::from_str(authority.as_str()).ok()) {
        headers.insert(HOST, host);
    }
    // Left to itself, hyper takes a GET of unknown length to have no body.
    if has_body && !headers.contains_key(CONTENT_LENGTH) {
        headers.insert(TRANSFER_ENCODING, HeaderValue::from_static("chunked"));
    }
    join_cookies(headers);
}

/// HTTP/2 may split them, and HTTP/1.1 wants one line.
fn join_cookies(headers: &mut HeaderMap) {
    let cookies: Vec<_> = headers.get_all(COOKIE).iter().map(HeaderValue::as_bytes).collect();
    if cookies.len() > 1
        && let Ok(joined) = HeaderValue::from_bytes(&cookies.join(&b"; "[..]))
    {
        headers.insert(COOKIE, joined);
    }
}
