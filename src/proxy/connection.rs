//! A new connection: its PROXY header, its ClientHello, and the route that follows from them.

mod alerts;
mod detect;
mod handshake;
mod http1;
mod http2;
mod long_url;
mod passthrough;
mod peek;
mod plain_http;
mod proxy_header;
mod upload_limit;

use std::future::poll_fn;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use tokio::net::TcpStream;
use tokio::time::{Instant, timeout_at};

use self::detect::Detected;
use self::proxy_header::ProxyHeader;
use super::downstream::{ConnInfo, DownstreamConn};
use super::listener::{ListenerState, Routing};
use super::rules::PassthroughClient;
use super::slots::{self, ConnectionSlot, HandshakeSlot};
use super::stage::Stage;
use super::timing::SERVER_FIRST_TIMEOUT;
use crate::config::{Mode, PoolKind};
use crate::failure::Handshake;
use crate::net::{BLOCK, Socket};
use crate::telemetry::handshakes;
use crate::upstream::LOOP_CHECK_ALPN;
use crate::work::{self, Denial, DenialEffect};

/// An accepted connection, on its way to a worker.
pub(crate) struct Accepted {
    stream: std::net::TcpStream,
    peer: SocketAddr,
    listener: Arc<ListenerState>,
    worker_load: CountGuard,
    connection: ConnectionSlot,
    handshake: HandshakeSlot,
}

/// Counts something for as long as it lives.
struct CountGuard(Arc<AtomicUsize>);

impl Accepted {
    /// `None` if it is refused, by an access rule or at a limit. Otherwise it counts in `worker_load` until it ends.
    pub(crate) fn admit(
        stream: std::net::TcpStream,
        peer: SocketAddr,
        listener: &Arc<ListenerState>,
        worker_load: &Arc<AtomicUsize>,
    ) -> Option<Self> {
        let (routing, ip) = (listener.routing(), peer.ip().to_canonical());
        let proxied = routing.listener.proxy_protocol_from.iter().any(|network| network.contains(&ip));
        // Before it can take another's place at a limit.
        if !proxied && !admits_client(&routing, canonical(peer), false) {
            return None;
        }
        let (connection, handshake) = slots::admit(&stream, ip, proxied, &routing.limits)?;
        let (listener, worker_load) = (listener.clone(), CountGuard::new(worker_load));
        Some(Self { stream, peer, listener, worker_load, connection, handshake })
    }
}

/// Serves the connection in a task of its own on this thread.
pub(crate) fn spawn(accepted: Accepted) {
    let Accepted { stream, peer, listener, worker_load, connection, handshake } = accepted;
    let mut stage = Stage::new(async move {
        let socket = Socket::new(TcpStream::from_std(stream).ok()?);
        route(socket, peer, listener, handshake).await.map_err(|failure| handshakes::report(*failure)).ok()?
    });
    let link = connection.link();
    let task = tokio::task::spawn_local(async move {
        poll_fn(move |cx| stage.poll(cx)).await;
        drop((connection, worker_load));
    });
    link.attach(task.abort_handle());
}

async fn route(
    mut socket: Socket,
    peer: SocketAddr,
    listener: Arc<ListenerState>,
    slot: HandshakeSlot,
) -> Result<Option<Stage>, Box<Handshake>> {
    let routing = listener.routing();
    let (config, limit) = (&routing.listener, routing.timeouts.handshake);
    let deadline = Instant::now() + limit;
    let Ok(local) = socket.stream().local_addr() else { return Ok(None) };
    let (mut peer, mut local) = (canonical(peer), canonical(local));
    if config.proxy_protocol_from.iter().any(|network| network.contains(&peer.ip())) {
        let header = timeout_at(deadline, proxy_header::read(&mut socket, peer)).await;
        let header = header.map_err(|_| detect::stalled(peer, None, limit))??;
        if let ProxyHeader::Client((source, destination)) = header {
            (peer, local) = (canonical(source), canonical(destination));
        }
        let has_header = !matches!(header, ProxyHeader::Absent);
        // The load balancer's own TCP health check is not worth a warning.
        let is_health_check = config.require_proxy_protocol && !has_header && socket.unread().is_empty();
        if is_health_check || !admits_client(&routing, peer, has_header) {
            return Ok(None);
        }
    }
    if !slot.identify(socket.stream(), peer.ip(), &routing.limits) {
        return Ok(None);
    }

    let carries_anything = is_tcp(&routing);
    let detected = if carries_anything && config.routes.is_empty() {
        Detected::Other
    } else {
        let silence = if carries_anything { deadline.min(Instant::now() + SERVER_FIRST_TIMEOUT) } else { deadline };
        let mut detected = timeout_at(silence, detect::protocol(&mut socket)).await;
        if detected.is_err() && carries_anything && socket.unread().is_empty() {
            detected = Ok(Detected::Other);
        } else if detected.is_err() {
            detected = timeout_at(deadline, detect::protocol(&mut socket)).await;
        }
        detected.map_err(|_| detect::stalled(peer, None, limit))?
    };
    let hello = match detected {
        Detected::Tls(hello) => Some(hello),
        Detected::Http | Detected::Other | Detected::ProxyHeader | Detected::Truncated if carries_anything => None,
        _ => return Err(Box::pin(detect::refuse(socket, &detected, peer, local)).await.into()),
    };

    // The wait may have spanned a reload.
    let routing = listener.routing();
    let sni = hello.as_ref().and_then(|hello| hello.sni.as_deref());
    if !routing.listener.filters.admits(sni, peer.ip()) {
        Denial::Address.report(DenialEffect::Refused, peer, &routing.listener.name, sni, None);
        return Ok(None);
    }
    if hello.as_ref().is_some_and(|hello| hello.alpn.iter().any(|protocol| protocol == LOOP_CHECK_ALPN)) {
        Box::pin(detect::answer_loop_check(socket)).await;
        return Ok(None);
    }
    let route = routing.listener.route(sni);
    let pool = routing.pools[route.pool].clone();
    let info = ConnInfo::new(peer, local, routing.listener.name.clone(), sni);
    info.span.in_scope(|| tracing::debug!(pool = &*pool.name, mode = %route.mode, "connection routed"));
    let hello = match (route.mode, hello) {
        (Mode::Terminate, Some(hello)) => hello,
        (Mode::Terminate, None) => return Ok(None),
        (Mode::Passthrough, hello) => {
            let client = work::open(|entry| PassthroughClient { info, listener, pool: pool.name.clone(), entry });
            return Ok(passthrough::start(socket, client, hello, pool, routing.timeouts));
        }
    };

    let termination = routing.listener.termination(hello.sni.as_deref(), local.ip());
    let accepted = timeout_at(deadline, Box::pin(handshake::accept(socket, &hello, termination, peer))).await;
    let mut stream = accepted.map_err(|_| detect::stalled(peer, hello.sni.as_deref(), limit))??;
    let session = stream.get_mut().1;
    session.set_buffer_limit(Some(BLOCK));
    let is_http2 = session.alpn_protocol() == Some(b"h2");
    let chain = session.peer_certificates().unwrap_or_default().to_vec();
    let conn = DownstreamConn::new(info, listener, pool, chain, termination.key_pair.info.clone(), is_http2);
    Ok(Some(if is_http2 { http2::serve(stream, conn) } else { http1::serve(stream, conn) }))
}

/// What can be judged before the client has said which name it wants. Reports a refusal.
fn admits_client(routing: &Routing, client: SocketAddr, has_proxy_header: bool) -> bool {
    let listener = &routing.listener;
    let denial = if listener.require_proxy_protocol && !has_proxy_header {
        Denial::NoProxyHeader
    } else if !listener.filters.admits_to_some_name(client.ip()) {
        Denial::Address
    } else {
        return true;
    };
    denial.report(DenialEffect::Refused, client, &listener.name, None, None);
    false
}

fn is_tcp(routing: &Routing) -> bool {
    routing.pools[routing.listener.default.pool].config().kind == PoolKind::Tcp
}

/// A dual-stack socket shows IPv4 peers as IPv6 addresses.
fn canonical(address: SocketAddr) -> SocketAddr {
    SocketAddr::new(address.ip().to_canonical(), address.port())
}

impl CountGuard {
    fn new(count: &Arc<AtomicUsize>) -> Self {
        count.fetch_add(1, Relaxed);
        Self(count.clone())
    }
}

impl Drop for CountGuard {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Relaxed);
    }
}
