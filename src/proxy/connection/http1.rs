//! Serves a client that speaks HTTP/1.1.
//!
//! hyper parses and writes. What it cannot be told is arranged around it: separate limits for an idle connection and
//! for an unfinished head, care for a stalled response, and a 101 whose headers it would alter.

use std::cell::{Cell, RefCell};
use std::future::poll_fn;
use std::io::{self, IoSlice};
use std::pin::{Pin, pin};
use std::rc::Rc;
use std::task::{Context, Poll};
use std::time::Duration;

use futures_util::future::LocalBoxFuture;
use http::header::CONNECTION;
use http::{HeaderValue, Request, Response, StatusCode};
use hyper::body::Incoming;
use hyper::server::conn::http1::Builder;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt, ReadBuf};
use tokio::time::{Instant, sleep_until, timeout};

use super::long_url;
use crate::k8s::status;
use crate::net::body::{Backpressure, BodySource, Chunk, Cut, HyperBody, InboundBody, Polled};
use crate::net::{self, Buffer, DownstreamTls};
use crate::proxy::downstream::DownstreamConn;
use crate::proxy::hop_by_hop;
use crate::proxy::refusal::{self, MAX_HEADER_FIELDS};
use crate::proxy::response::{self, Reply, ResponseBody, Tunnel};
use crate::proxy::stage::Stage;
use crate::proxy::timing::{CLIENT_IDLE_TIMEOUT, DRAINING_IDLE_TIMEOUT};

/// What the connection's task, hyper's service and the stream share.
struct Http1State {
    phase: Cell<Http1Phase>,
    draining_since: Cell<Option<Instant>>,
    /// The client is not reading.
    blocked: Cell<bool>,
    /// The latest response's, until all of it is written.
    body: RefCell<Option<ResponseBody>>,
    /// How much of it hyper has taken, and how much hyper has written since it began.
    taken: Cell<u64>,
    written: Cell<u64>,
    /// Whether hyper waits for the body, and not for the client.
    body_awaited: Cell<bool>,
    tunnel: RefCell<Option<Box<Tunnel>>>,
    /// hyper has refused a URL as too long. Its answer has no Status, so it was held back.
    has_long_url: Cell<bool>,
}

#[derive(Clone, Copy, PartialEq)]
enum Http1Phase {
    Idle(Instant),
    Head(Instant),
    Busy,
    /// What the client sends now, its FIN too, belongs to the tunnel.
    Upgrading,
}

enum Http1End {
    Closed(hyper::Result<()>),
    TimedOut,
    /// The client has left a response unread for too long.
    Abort,
}

pub(crate) fn serve(stream: DownstreamTls, conn: Rc<DownstreamConn>) -> Stage {
    let shared = Rc::new(Http1State {
        phase: Cell::new(Http1Phase::Head(Instant::now())),
        draining_since: Cell::new(conn.is_draining().then(Instant::now)),
        blocked: Cell::new(false),
        body: RefCell::new(None),
        taken: Cell::new(0),
        written: Cell::new(0),
        body_awaited: Cell::new(true),
        tunnel: RefCell::new(None),
        has_long_url: Cell::new(false),
    });
    let (header_bytes, header_timeout) = {
        let routing = conn.routing();
        (routing.limits.header_bytes, routing.timeouts.header)
    };
    let (requester, responder) = (conn.clone(), shared.clone());
    let mut connection = Builder::new()
        .title_case_headers(true)
        .auto_date_header(false)
        .header_read_timeout(None)
        .max_headers(MAX_HEADER_FIELDS)
        .max_buf_size(header_bytes)
        .max_header_size(header_bytes)
        .serve_connection(
            TokioIo::new(ObservedStream { stream, shared: shared.clone() }),
            service_fn(move |request| respond(&requester, responder.clone(), request)),
        );
    Stage::new(async move {
        let mut timer = pin!(sleep_until(Instant::now() + header_timeout));
        let result = poll_fn(|cx| {
            if conn.poll_draining(cx).is_ready() {
                shared.draining_since.update(|since| since.or(Some(Instant::now())));
            }
            if let Poll::Ready(result) = connection.poll_without_shutdown(cx) {
                return Poll::Ready(Http1End::Closed(result));
            }
            if shared.tunnel.borrow().as_ref().is_some_and(|tunnel| !shared.blocked.get() || tunnel.is_denied(cx)) {
                return Poll::Ready(Http1End::Closed(Ok(())));
            }
            if shared.poll_overdue(cx).is_ready() {
                return Poll::Ready(Http1End::Abort);
            }
            let Some(deadline) = shared.deadline(header_timeout) else { return Poll::Pending };
            if timer.deadline() != deadline {
                timer.as_mut().reset(deadline);
            }
            timer.as_mut().poll(cx).map(|()| Http1End::TimedOut)
        })
        .await;
        let parts = connection.into_parts();
        let mut stream = parts.io.into_inner().stream;
        if let Some(tunnel) = shared.tunnel.take() {
            let mut early = Buffer::default();
            early.extend(&parts.read_buf);
            return Some(tunnel.start(stream, early));
        }
        drop((parts.read_buf, parts.service, shared.body.take()));
        match result {
            Http1End::Closed(_) if shared.has_long_url.get() => {
                let answer = too_long_answer(&long_url::report(conn.info.peer));
                timeout(header_timeout, stream.write_all(&answer)).await.ok()?.ok()?;
            }
            Http1End::Closed(Err(error)) if error.is_parse_too_large() => {
                refusal::report_large_headers(conn.info.peer, header_bytes)
            }
            // A response that was cut: not even TLS may end cleanly.
            Http1End::Closed(Err(error)) if error.is_user() => return None,
            Http1End::Abort => return None,
            Http1End::Closed(_) => conn.note_close(),
            Http1End::TimedOut => {}
        }
        Some(Stage::new(async {
            net::linger(stream).await;
            None
        }))
    })
}

fn too_long_answer(message: &str) -> Vec<u8> {
    let (code, kind) = (StatusCode::URI_TOO_LONG, "Content-Type: application/json");
    let body = status::failure(code, message, None);
    [
        format!("HTTP/1.1 {code}\r\n{kind}\r\nContent-Length: {}\r\nConnection: close\r\n\r\n", body.len())
            .into_bytes(),
        body,
    ]
    .concat()
}

fn respond(
    conn: &Rc<DownstreamConn>,
    shared: Rc<Http1State>,
    request: Request<Incoming>,
) -> LocalBoxFuture<'static, Result<Response<HyperBody<LentBody>>, Cut>> {
    let request = request.map(InboundBody::http1);
    shared.body.take();
    shared.phase.set(if hop_by_hop::is_upgrade(&request) && request.body().is_end() {
        Http1Phase::Upgrading
    } else {
        Http1Phase::Busy
    });
    let reply = response::respond(conn, request);
    let conn = conn.clone();
    Box::pin(async move {
        let (mut head, body) = match reply.await {
            Reply::Response(response) => response.into_parts(),
            Reply::Tunnel(tunnel) => {
                shared.tunnel.replace(Some(tunnel));
                return std::future::pending().await;
            }
            Reply::Abort => return Err(Cut),
        };
        if shared.phase.replace(Http1Phase::Busy) == Http1Phase::Upgrading {
            // hyper's last read was held back, so nothing would wake it for the next request.
            poll_fn(|cx| {
                cx.waker().wake_by_ref();
                Poll::Ready(())
            })
            .await;
        }
        head.version = http::Version::HTTP_11;
        if shared.draining_since.get().is_some() || conn.is_closing() {
            head.headers.insert(CONNECTION, HeaderValue::from_static("close"));
        }
        shared.body.replace(Some(body));
        shared.body_awaited.set(false);
        shared.taken.set(0);
        shared.written.set(0);
        Ok(Response::from_parts(head, HyperBody::new(LentBody(shared))))
    })
}

impl Http1State {
    fn deadline(&self, header_timeout: Duration) -> Option<Instant> {
        match (self.phase.get(), self.draining_since.get()) {
            _ if self.blocked.get() => None,
            (Http1Phase::Idle(since), Some(draining)) => Some(since.max(draining) + DRAINING_IDLE_TIMEOUT),
            (Http1Phase::Idle(since), None) => Some(since + CLIENT_IDLE_TIMEOUT),
            (Http1Phase::Head(since), _) => Some(since + header_timeout),
            (Http1Phase::Busy | Http1Phase::Upgrading, _) => None,
        }
    }

    /// Looks after the response while hyper does not. Ready when it must be cut.
    fn poll_overdue(&self, cx: &mut Context<'_>) -> Poll<()> {
        let is_taken = self.phase.get() != Http1Phase::Busy;
        let mut body = self.body.borrow_mut();
        body.take_if(|_| is_taken && !self.blocked.get());
        let Some(body) = &mut *body else { return Poll::Pending };
        let backlog = if is_taken || self.body_awaited.get() { 0 } else { body.stall(cx) };
        let written = self.written.get();
        let buffered = self.taken.get().saturating_sub(written) as usize + backlog;
        body.poll_overdue(cx, self.blocked.get().then_some(Backpressure { buffered, written }))
    }

    fn wrote<T>(&self, result: Poll<T>) -> Poll<T> {
        if self.blocked.replace(result.is_pending()) && matches!(self.phase.get(), Http1Phase::Idle(_)) {
            self.phase.set(Http1Phase::Idle(Instant::now()));
        }
        result
    }
}

/// The response's body as hyper holds it. The connection's task can reach it too.
struct LentBody(Rc<Http1State>);

impl BodySource for LentBody {
    fn poll_chunk(&mut self, cx: &mut Context<'_>) -> Polled {
        let polled = self.0.body.borrow_mut().as_mut().map_or(Poll::Pending, |body| body.poll_chunk(cx));
        self.0.body_awaited.set(polled.is_pending());
        if let Poll::Ready(Ok(Chunk::Data(data))) = &polled {
            self.0.taken.update(|taken| taken + data.len() as u64);
        }
        polled
    }

    fn is_end(&self) -> bool {
        self.0.body.borrow().as_ref().is_none_or(ResponseBody::is_end)
    }
}

impl Drop for LentBody {
    fn drop(&mut self) {
        self.0.phase.set(Http1Phase::Idle(Instant::now()));
    }
}

/// The client's stream, noting when a head begins and when writes block.
struct ObservedStream {
    stream: DownstreamTls,
    shared: Rc<Http1State>,
}

impl AsyncRead for ObservedStream {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context<'_>, out: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        if self.shared.phase.get() == Http1Phase::Upgrading {
            // The backend's answer wakes this task.
            return Poll::Pending;
        }
        let result = Pin::new(&mut self.stream).poll_read(cx, out);
        if result.is_ready() && matches!(self.shared.phase.get(), Http1Phase::Idle(_)) {
            self.shared.phase.set(Http1Phase::Head(Instant::now()));
        }
        result
    }
}

impl AsyncWrite for ObservedStream {
    fn poll_write(self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(cx, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        if matches!(self.shared.phase.get(), Http1Phase::Head(_))
            && let Some(answer) = slices.first().filter(|answer| answer.starts_with(b"HTTP/1.1 414 "))
        {
            self.shared.has_long_url.set(true);
            return Poll::Ready(Ok(answer.len()));
        }
        let result = Pin::new(&mut self.stream).poll_write_vectored(cx, slices);
        if let Poll::Ready(Ok(count)) = result {
            self.shared.written.update(|written| written + count as u64);
        }
        self.shared.wrote(result)
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let result = Pin::new(&mut self.stream).poll_flush(cx);
        self.shared.wrote(result)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(cx)
    }
}
