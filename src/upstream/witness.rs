//! Ties a front-proxy verdict to the process that gave it.
//!
//! The connection on which a backend passed the check stays open. A process's connections close before its successor
//! can accept one, so while this one is open, a new connection leads to the same process. Probes see a restart too, but
//! on another thread, and so perhaps a moment after a request has gone through.

use std::io;
use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use rustix::net::{RecvFlags, recv};

use super::probe::Session;

/// An apiserver closes an idle connection after 90 s, so a close after this proves nothing.
const CREDIBLE: Duration = Duration::from_secs(80);

pub struct Witness {
    /// The session's socket, which any thread can look at.
    socket: OwnedFd,
    _session: Session,
    since: Instant,
}

impl Witness {
    pub fn new(session: Session, socket: OwnedFd) -> Self {
        Self { socket, _session: session, since: Instant::now() }
    }

    /// Asks the kernel, which knows before any of our tasks does. All that comes on an idle connection is its end.
    pub fn saw_an_end(&self) -> bool {
        let peeked = recv(&self.socket, &mut [0], RecvFlags::PEEK | RecvFlags::DONTWAIT);
        self.since.elapsed() < CREDIBLE && !peeked.is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock)
    }
}
