//! Tells a slow backend from a silent one, by what even an overloaded server answers: a ping or a TLS handshake.

use std::future::pending;
use std::io;
use std::task::{Context, Poll, Waker};

use bytes::Bytes;
use h2::{Ping, PingPong};
use tokio::io::AsyncWriteExt;
use tokio::time::{Instant, sleep, timeout, timeout_at};

use crate::config::Scheme;
use crate::failure::Failure;
use crate::net::{Task, spawn_task};
use crate::upstream::session::ProbeTarget;
use crate::upstream::settings::PoolSettings;

/// An HTTP/2 connection that carries only pings.
#[derive(Default)]
pub(crate) enum Pinger {
    #[default]
    Closed,
    Unsupported,
    Open {
        pings: PingPong,
        sender: h2::client::SendRequest<Bytes>,
        _driver: Task,
    },
}

impl Pinger {
    /// Opens the connection, unless it is open or the backend has no HTTP/2.
    pub(crate) async fn ensure_open(&mut self, settings: &PoolSettings, target: &ProbeTarget) {
        let is_closed = match self {
            Self::Closed => true,
            Self::Unsupported => false,
            Self::Open { sender, .. } => {
                matches!(sender.poll_ready(&mut Context::from_waker(Waker::noop())), Poll::Ready(Err(_)))
            }
        };
        if is_closed && settings.config.health.scheme == Scheme::Https {
            *self = Self::open(settings, target).await.unwrap_or_default();
        }
    }

    /// Whether the backend shows a sign of life within the probe's timeout. `None` unless the connection is open.
    pub(crate) async fn ping(&mut self, settings: &PoolSettings, target: &ProbeTarget) -> Option<bool> {
        let Self::Open { .. } = self else { return None };
        Some(timeout(settings.probe_timeout, self.sign_of_life(settings, target)).await.is_ok())
    }

    /// Returns when the backend has shown no sign of life for the probe's timeout.
    pub(crate) async fn until_silent(&mut self, settings: &PoolSettings, target: &ProbeTarget) {
        loop {
            let deadline = Instant::now() + settings.probe_timeout;
            sleep(settings.probe_timeout / 4).await;
            if timeout_at(deadline, self.sign_of_life(settings, target)).await.is_err() {
                return;
            }
        }
    }

    /// A pong or a TLS handshake: the kernel accepts connections for a frozen process too, but does neither of these.
    async fn sign_of_life(&mut self, settings: &PoolSettings, target: &ProbeTarget) {
        // Taken out meanwhile, since a ping that is abandoned halfway leaves the connection unable to send another.
        let mut taken = std::mem::take(self);
        if let Self::Open { pings, .. } = &mut taken
            && pings.ping(Ping::opaque()).await.is_ok()
        {
            return *self = taken;
        }
        let result = match settings.config.health.scheme {
            Scheme::Https => match target.connect_tls(settings, &settings.dialers.probe.http1).await {
                Ok(mut stream) => stream.shutdown().await.map_err(Failure::connect),
                Err(failure) => Err(failure),
            },
            Scheme::Http | Scheme::Tcp => target.connect(settings).await.map(drop),
        };
        if matches!(result, Err(Failure::Connect(error)) if error.kind() == io::ErrorKind::TimedOut) {
            pending().await
        }
    }

    async fn open(settings: &PoolSettings, target: &ProbeTarget) -> Option<Self> {
        let mut stream = match target.connect_tls(settings, &settings.dialers.probe.either).await {
            Err(Failure::Handshake(_)) => return Some(Self::Unsupported),
            stream => stream.ok()?,
        };
        if stream.get_ref().1.alpn_protocol() != Some(b"h2") {
            let _ = stream.shutdown().await;
            return Some(Self::Unsupported);
        }
        let (sender, mut connection) = h2::client::handshake(stream).await.ok()?;
        let pings = connection.ping_pong()?;
        Some(Self::Open { pings, sender, _driver: spawn_task(async { drop(connection.await) }) })
    }
}
