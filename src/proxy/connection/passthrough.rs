//! A connection whose bytes go to one backend unread.

use std::future::poll_fn;
use std::net::SocketAddr;
use std::rc::Rc;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use tokio::net::TcpStream;
use tracing::Instrument;

use super::alerts::AlertWatcher;
use super::upload_limit::{Change, UploadLimit};
use crate::config::{PoolKind, Timeouts};
use crate::net::descriptors::CountedSocket;
use crate::net::relay::{Relay, RelayTimeouts};
use crate::net::{self, Buffer, Socket};
use crate::proxy::downstream::ConnInfo;
use crate::proxy::response::{end_of_cut, end_of_relay};
use crate::proxy::rules::{PassthroughClient, Subject};
use crate::proxy::stage::Stage;
use crate::telemetry::Throttle;
use crate::telemetry::access::{self, End};
use crate::telemetry::clients::OpenStream;
use crate::telemetry::metrics::Replay;
use crate::tls::ClientHello;
use crate::upstream::{InFlightGuard, PickHints, Pool, StreamHandle, WorkKind, connection};
use crate::work::Command;

/// A connection that is being relayed. It is logged when dropped, since an eviction drops it at any point.
struct PassthroughConn {
    relay: Relay<TcpStream, TcpStream, Option<Box<AlertWatcher>>>,
    peer: Rc<PassthroughClient>,
    handle: StreamHandle,
    account: OpenStream,
    started: Instant,
    end: Option<End>,
    /// For a connection that may carry an exec.
    limit: Option<UploadLimit>,
    _sockets: [CountedSocket; 2],
}

/// `None` if an access rule refuses it.
pub(crate) fn start(
    socket: Socket,
    peer: Rc<PassthroughClient>,
    hello: Option<ClientHello>,
    pool: Arc<Pool>,
    timeouts: Timeouts,
) -> Option<Stage> {
    Subject::Passthrough(&peer).admit().ok()?;
    let (client, mut early, counted) = socket.into_parts();
    early.shrink();
    Some(Stage::new(async move {
        let (info, started) = (&peer.info, Instant::now());
        let account = OpenStream::passthrough(info.peer.ip());
        let Some((backend, in_flight)) = connect(&pool, info).instrument(info.span.clone()).await else {
            log(&peer, None, started, 0, End::NoBackend);
            return None;
        };
        let handle = StreamHandle::new(in_flight, peer.clone(), |placement| placement.client = Some(info.peer.ip()));
        let limit = (pool.config().kind == PoolKind::Apiserver).then(|| {
            net::limit_unsent(&backend);
            if client.peer_addr().is_ok_and(|hop| hop.ip().to_canonical().is_loopback()) {
                UploadLimit::on_loopback(started)
            } else {
                UploadLimit::new(started, net::max_unread())
            }
        });
        let alerts = hello.map(|hello| AlertWatcher::new(hello, info.peer, handle.backend().address));
        let timeouts = RelayTimeouts { idle: timeouts.stream_idle, half_closed: timeouts.half_closed };
        let relay = Relay::new((client, early), (backend, Buffer::default()), alerts, timeouts);
        let _sockets = [counted, CountedSocket::default()];
        let mut conn = PassthroughConn { relay, peer, handle, account, started, end: None, limit, _sockets };
        Some(Stage::new(poll_fn(move |cx| conn.poll(cx).map(|()| None))))
    }))
}

impl PassthroughConn {
    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        let end = if let Poll::Ready(Command::Cut(reason)) = self.handle.poll_command(cx) {
            self.reset_on_close();
            end_of_cut(&reason)
        } else {
            let before = self.relay.total_bytes();
            let polled = self.relay.poll(cx);
            self.account.add_bytes(self.relay.total_bytes() - before);
            self.adjust_limits();
            end_of_relay(std::task::ready!(polled))
        };
        if end == End::BackendCut {
            self.handle.backend().request_probe();
        }
        self.end = Some(end);
        Poll::Ready(())
    }

    fn adjust_limits(&mut self) {
        let (Some(limit), relay) = (&mut self.limit, &self.relay) else { return };
        match limit.observe(relay.bytes(), relay.backlogged().0, Instant::now) {
            Some(Change::FixUnread(size)) => net::fix_unread(&relay.client, size),
            Some(Change::Lift { unread_is_fixed }) => {
                net::unlimit_unsent(&relay.backend);
                if unread_is_fixed {
                    net::fix_unread(&relay.client, net::max_unread());
                }
            }
            None => {}
        }
    }

    /// So that no client takes a cut for the end of its data.
    fn reset_on_close(&self) {
        let _ = socket2::SockRef::from(&self.relay.client).set_linger(Some(Duration::ZERO));
    }
}

impl Drop for PassthroughConn {
    fn drop(&mut self) {
        if self.end.is_none() {
            self.reset_on_close();
        }
        let (backend, bytes) = (self.handle.backend().address, self.relay.bytes().1);
        log(&self.peer, Some(backend), self.started, bytes, self.end.unwrap_or(End::ClientClosed));
    }
}

/// Tries each backend once.
async fn connect(pool: &Pool, info: &ConnInfo) -> Option<(TcpStream, InFlightGuard)> {
    static WARNINGS: Throttle = Throttle::new();
    let mut hints = PickHints { avoided: Box::pin(pool.refresh_probes()).await, ..PickHints::default() };
    let mut errors = Vec::new();
    while let Some(in_flight) = pool.pick(WorkKind::Connection, &hints) {
        if !errors.is_empty() {
            Replay::NotConnected.count();
        }
        let backend = in_flight.backend();
        let failure = match connection::passthrough(pool, backend, info.peer, info.local).await {
            Ok(stream) => return Some((stream, in_flight)),
            Err(failure) => failure,
        };
        tracing::debug!(backend = %backend.address, %failure, "attempt failed");
        errors.push(format!("{}: {failure}", backend.address));
        hints.excluded.push(backend.id);
    }
    if let Some(count) = WARNINGS.due() {
        tracing::warn!(pool = &*pool.name, client = %info.peer, tried = errors.join("; "), count, "no backend takes the connection");
    }
    None
}

fn log(client: &PassthroughClient, backend: Option<SocketAddr>, started: Instant, bytes: u64, end: End) {
    let PassthroughClient { info, pool, .. } = client;
    info.span.in_scope(|| tracing::debug!(%end, bytes, "connection closed"));
    access::write(&access::Entry {
        client: info.peer,
        listener: &info.listener,
        pool,
        sni: info.sni.as_deref(),
        class: "passthrough",
        request: None,
        backend,
        duration: started.elapsed(),
        bytes,
        end,
    });
}
