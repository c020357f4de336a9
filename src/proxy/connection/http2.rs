//! Serves a client that speaks HTTP/2: one task for the connection, and one for each stream.

use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::rc::Rc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use h2::server::{Builder, Connection, SendResponse};
use h2::{Ping, PingPong, Reason, RecvStream};
use http::header::EXPECT;
use http::{HeaderName, Request, Response, StatusCode};
use tokio::time::{Instant, Sleep, sleep, timeout};

use super::long_url::ResetRewriter;
use crate::net::body::{BodySource, InboundBody};
use crate::net::sender::{BodySender, QueuedData};
use crate::net::{self, BatchedWriter, DownstreamTls};
use crate::proxy::downstream::DownstreamConn;
use crate::proxy::response::{self, Reply};
use crate::proxy::stage::Stage;
use crate::proxy::timing::{CLIENT_IDLE_TIMEOUT, CLIENT_PING_INTERVAL, UPLOAD_LINGER};

/// Far above an apiserver's 100, so that a client with many watches never waits for a stream.
const MAX_STREAMS: u32 = 4096;
const STREAM_WINDOW: u32 = 256 * 1024;
/// Room for 100 stalled uploads, as at the apiserver.
const CONNECTION_WINDOW: u32 = 100 * STREAM_WINDOW;

const AUDIT_ID: HeaderName = HeaderName::from_static("audit-id");

struct Http2Session {
    connection: Connection<ResetRewriter<BatchedWriter<DownstreamTls>>, QueuedData>,
    conn: Rc<DownstreamConn>,
    pings: Option<PingPong>,
    /// When it is closed, unless a request comes. Absent while it has streams.
    idle_until: Option<Instant>,
    is_draining: bool,
}

pub(crate) fn serve(stream: DownstreamTls, conn: Rc<DownstreamConn>) -> Stage {
    let stream = BatchedWriter::new(stream);
    let routing = conn.routing();
    let header_timeout = routing.timeouts.header;
    let mut handshake = Box::pin(
        Builder::new()
            .max_concurrent_streams(MAX_STREAMS)
            .initial_window_size(STREAM_WINDOW)
            .initial_connection_window_size(CONNECTION_WINDOW)
            // Past its own limit, h2 may close the whole connection and tells us nothing. So ours comes first.
            .max_header_list_size(u32::try_from(routing.limits.header_bytes * 2).unwrap_or(u32::MAX).max(4 << 20))
            .max_pending_accept_reset_streams(MAX_STREAMS as usize)
            .handshake(ResetRewriter::new(stream.clone(), conn.info.peer)),
    );
    Stage::new(async move {
        let idle_until = Some(Instant::now() + header_timeout);
        let preface = poll_fn(|cx| {
            let result = handshake.as_mut().poll(cx);
            if result.is_pending() {
                let _ = stream.poll_send(cx);
            }
            result
        });
        let Ok(mut connection) = timeout(header_timeout, preface).await.ok()? else {
            conn.note_close();
            return None;
        };
        drop(handshake);
        let mut session =
            Http2Session { pings: connection.ping_pong(), connection, conn, idle_until, is_draining: false };
        if session.conn.is_draining() {
            session.drain();
        }
        let mut timer = pin!(sleep(CLIENT_PING_INTERVAL.min(header_timeout)));
        poll_fn(|cx| {
            let ended = session.poll(cx, timer.as_mut());
            // A failed write shows again on the read side.
            let _ = stream.poll_send(cx);
            ended
        })
        .await;
        drop(session);
        net::linger(stream).await;
        None
    })
}

impl Http2Session {
    fn poll(&mut self, cx: &mut Context<'_>, mut timer: Pin<&mut Sleep>) -> Poll<()> {
        while timer.as_mut().poll(cx).is_ready() {
            if !self.tick(cx) {
                return Poll::Ready(());
            }
            let next = Instant::now() + CLIENT_PING_INTERVAL;
            timer.as_mut().reset(self.idle_until.map_or(next, |until| until.min(next)));
        }
        loop {
            match self.connection.poll_accept(cx) {
                Poll::Ready(Some(Ok((request, respond)))) => {
                    self.idle_until = None;
                    tokio::task::spawn_local(serve_stream(&self.conn, request, respond));
                }
                Poll::Ready(_) => break,
                // After h2 has had its turn, so that a 401 leaves before the GOAWAY that it causes.
                Poll::Pending => {
                    ready!(self.conn.poll_draining(cx));
                    self.drain();
                }
            }
        }
        self.conn.note_close();
        Poll::Ready(())
    }

    /// False when the connection is to be dropped. One with streams never is: a stopped kubectl answers no pings, and
    /// TCP finds a peer that is gone.
    fn tick(&mut self, cx: &mut Context<'_>) -> bool {
        let now = Instant::now();
        if self.connection.has_streams() {
            self.idle_until = None;
        } else if *self.idle_until.get_or_insert(now + CLIENT_IDLE_TIMEOUT) <= now {
            if self.is_draining {
                return false;
            }
            self.drain();
            self.idle_until = Some(now + Duration::from_secs(1));
        }
        if let Some(pings) = &mut self.pings {
            let _ = pings.poll_pong(cx);
            // Fails while the last one is unanswered.
            let _ = pings.send_ping(Ping::opaque());
        }
        true
    }

    fn drain(&mut self) {
        self.is_draining = true;
        self.connection.graceful_shutdown();
    }
}

fn serve_stream(
    conn: &Rc<DownstreamConn>,
    request: Request<RecvStream>,
    mut respond: SendResponse<QueuedData>,
) -> impl Future<Output = ()> + use<> {
    if request.headers().get(EXPECT).is_some_and(|value| value.as_bytes().eq_ignore_ascii_case(b"100-continue")) {
        let mut go_on = Response::new(());
        *go_on.status_mut() = StatusCode::CONTINUE;
        let _ = respond.send_informational(go_on);
    }
    let has_upload = !request.body().is_end_stream();
    let mut reply = Some(response::respond(conn, request.map(InboundBody::http2)));
    let (mut sending, mut linger) = (None, None::<Pin<Box<Sleep>>>);
    let mut lingers = false;
    poll_fn(move |cx| {
        if let Some(pending) = &mut reply {
            let Poll::Ready(answer) = Pin::new(pending).poll(cx) else { return respond.poll_reset(cx).map(drop) };
            reply = None;
            let Reply::Response(response) = answer else {
                respond.send_reset(Reason::INTERNAL_ERROR);
                return Poll::Ready(());
            };
            let (mut head, body) = response.into_parts();
            // Never the same twice, so it is kept out of the compression table, where it would only slow each search.
            head.headers.get_mut(AUDIT_ID).into_iter().for_each(|id| id.set_sensitive(true));
            lingers = has_upload && !head.status.is_success();
            let is_end = body.is_end();
            if let Ok(stream) = respond.send_response(Response::from_parts(head, ()), is_end)
                && !is_end
            {
                sending = Some((BodySender::new(stream), body));
            }
        }
        if let Some((sender, body)) = &mut sending
            && sender.poll_send(cx, body).is_pending()
        {
            ready!(body.poll_overdue(cx, sender.backpressure()));
            sender.reset();
        }
        sending = None;
        if !lingers {
            return Poll::Ready(());
        }
        linger.get_or_insert_with(|| Box::pin(sleep(UPLOAD_LINGER))).as_mut().poll(cx)
    })
}
