//! The phases in which a stream opens, and a clock that times them.

use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Phase {
    /// The name's lookup, TCP, and a forward proxy's tunnel.
    Connect,
    Tls,
    /// From the request to its 101.
    Upgrade,
    /// From the 101 to the first echo.
    Start,
    /// The rest of a stream's life.
    Echo,
    /// Time that a load generator loses by itself, in any phase.
    Generator,
}

impl Phase {
    pub(crate) const OPENING: [Self; 4] = [Self::Connect, Self::Tls, Self::Upgrade, Self::Start];

    pub(crate) fn as_str(self) -> &'static str {
        match self {
            Self::Connect => "connect",
            Self::Tls => "tls",
            Self::Upgrade => "upgrade",
            Self::Start => "start",
            Self::Echo => "echo",
            Self::Generator => "generator",
        }
    }
}

/// The caller owns the clock, so that it still tells the phase after a fault, or after a timeout has dropped the attempt.
pub(crate) struct PhaseClock {
    pub current: Phase,
    pub finished: Vec<(Phase, Duration)>,
    since: Instant,
}

impl PhaseClock {
    pub(crate) fn start() -> Self {
        Self { current: Phase::Connect, finished: Vec::new(), since: Instant::now() }
    }

    pub(crate) fn enter(&mut self, next: Phase) {
        let now = Instant::now();
        self.finished.push((self.current, now - self.since));
        (self.current, self.since) = (next, now);
    }
}
