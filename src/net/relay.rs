//! Carries bytes both ways between a client and a backend, until both have finished.
//!
//! Each direction ends by itself: a half-close passes on, and a failure on one side still lets the other side have
//! every byte that was sent to it.

mod flow;
#[cfg(test)]
mod tests;

use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio::time::{Instant, Sleep, sleep};

use self::flow::Flow;
use super::Buffer;

/// With its peer gone, a side gets this long to read what we sent. Closing earlier would reset it if it still
/// writes, and a reset destroys what is on the way.
const CLIENT_LINGER: Duration = Duration::from_secs(30);
const BACKEND_LINGER: Duration = Duration::from_secs(2);

/// One end of a relay.
pub(crate) trait RelayStream: AsyncRead + AsyncWrite + Unpin {
    /// The socket, where bytes go to it unchanged and so can be spliced.
    fn plain(&self) -> Option<&TcpStream> {
        None
    }
}

impl RelayStream for TcpStream {
    fn plain(&self) -> Option<&TcpStream> {
        Some(self)
    }
}

impl<T: AsyncRead + AsyncWrite + Unpin> RelayStream for Box<tokio_rustls::server::TlsStream<T>> {}
impl<T: AsyncRead + AsyncWrite + Unpin> RelayStream for tokio_rustls::client::TlsStream<T> {}

/// Looks at the bytes as they pass. Spliced bytes are not shown to it.
pub(crate) trait Inspector {
    /// Gets the client's bytes from `from` on, and returns how far into the buffer they may go on to the backend.
    /// The rest is shown again when more has come.
    fn client_sent(&mut self, buffer: &mut Buffer, from: usize) -> usize;

    fn client_ended(&mut self) {}

    /// Gets the backend's bytes from `from` on, and returns how far into the buffer they may go on to the client.
    /// The rest is shown again when more has come.
    fn backend_sent(&mut self, buffer: &mut Buffer, from: usize) -> usize;

    /// Bytes of its own for the client. It is asked whenever all that it has let pass has been written.
    fn interject(&mut self) -> Vec<u8> {
        Vec::new()
    }

    /// The backend will send no more. What is in the buffer afterwards goes to the client.
    fn backend_ended(&mut self, _buffer: &mut Buffer, _from: usize) {}
}

#[derive(Clone, Copy)]
pub(crate) struct RelayTimeouts {
    pub idle: Option<Duration>,
    pub half_closed: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum RelayEnd {
    Closed,
    ClientFailed,
    BackendFailed,
    Idle,
}

pub(crate) struct Relay<C, B, I> {
    pub client: C,
    pub backend: B,
    pub inspector: I,
    up: Flow,
    down: Flow,
    timeouts: RelayTimeouts,
    /// Absent while nothing can time out, which is the usual state of thousands of relays.
    timer: Option<Box<Timer>>,
}

struct Timer {
    sleep: Pin<Box<Sleep>>,
    /// The relay's bytes and its stage when this was last set.
    progress: (u64, u8),
}

impl<C: RelayStream, B: RelayStream, I: Inspector> Relay<C, B, I> {
    /// Each stream comes with the bytes that were already read from it.
    pub(crate) fn new(client: (C, Buffer), backend: (B, Buffer), mut inspector: I, timeouts: RelayTimeouts) -> Self {
        let mut up = Flow::new(client.1);
        let mut down = Flow::new(backend.1);
        up.inspect(&mut flow::Up(&mut inspector));
        down.inspect(&mut flow::Down(&mut inspector));
        Self { client: client.0, backend: backend.0, inspector, up, down, timeouts, timer: None }
    }

    pub(crate) fn poll(&mut self, cx: &mut Context<'_>) -> Poll<RelayEnd> {
        loop {
            self.up.poll(cx, &mut self.client, &mut self.backend, &mut flow::Up(&mut self.inspector));
            self.down.poll(cx, &mut self.backend, &mut self.client, &mut flow::Down(&mut self.inspector));
            // A stream that cannot be read cannot be written either.
            let up_stopped = self.down.read_failed() && self.up.discard();
            let down_stopped = self.up.read_failed() && self.down.discard();
            if !(up_stopped || down_stopped) {
                break;
            }
        }
        if self.up.is_done() && self.down.is_done() {
            return Poll::Ready(self.failure().unwrap_or(RelayEnd::Closed));
        }
        self.poll_timer(cx).map(|()| self.failure().unwrap_or(RelayEnd::Idle))
    }

    /// Acts as if the backend's connection had failed.
    pub(crate) fn abandon_backend(&mut self) {
        self.down.fail_read(&mut flow::Down(&mut self.inspector));
    }

    pub(crate) fn backend_is_gone(&self) -> bool {
        self.down.read_ended() && self.up.is_discarding()
    }

    /// Whether bytes wait for a peer that does not read: for the backend, and for the client.
    pub(crate) fn backlogged(&self) -> (bool, bool) {
        (self.up.is_backlogged(), self.down.is_backlogged())
    }

    /// Bytes passed on: to the backend, and to the client.
    pub(crate) fn bytes(&self) -> (u64, u64) {
        (self.up.sent(), self.down.sent())
    }

    pub(crate) fn total_bytes(&self) -> u64 {
        self.up.sent() + self.down.sent()
    }

    fn failure(&self) -> Option<RelayEnd> {
        if self.down.read_failed() || self.up.is_discarding() && !self.up.read_failed() {
            Some(RelayEnd::BackendFailed)
        } else {
            self.down.is_discarding().then_some(RelayEnd::ClientFailed)
        }
    }

    fn poll_timer(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        let RelayTimeouts { idle, half_closed } = self.timeouts;
        let (stage, limit) = if self.up.is_discarding() && self.down.is_done() {
            (2, Some(CLIENT_LINGER.min(half_closed)))
        } else if self.down.is_discarding() && self.up.is_done() {
            (2, Some(BACKEND_LINGER.min(half_closed)))
        } else if self.up.read_ended() || self.down.read_ended() || self.failure().is_some() {
            (1, Some(idle.map_or(half_closed, |idle| idle.min(half_closed))))
        } else {
            (0, idle)
        };
        let Some(limit) = limit else { return Poll::Pending };
        let progress = (self.total_bytes(), stage);
        let timer = self.timer.get_or_insert_with(|| Box::new(Timer { sleep: Box::pin(sleep(limit)), progress }));
        if std::mem::replace(&mut timer.progress, progress) != progress {
            timer.sleep.as_mut().reset(Instant::now() + limit);
        }
        timer.sleep.as_mut().poll(cx)
    }
}
