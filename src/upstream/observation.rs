//! What a probe sees of a backend, and the states that follow.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::failure::Handshake;

/// In the order in which backends get work.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum BackendState {
    Ready,
    /// Not probed yet.
    Unknown,
    Unready,
    Draining,
    Unreachable,
}

/// What one probe saw.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Observation {
    Ready,
    /// 401 or 403: the backend lives, but would not tell this probe of a shutdown.
    Unauthorised,
    /// Any other answer.
    Unready,
    ShuttingDown,
    /// 429, which says nothing of its readiness.
    Busy,
    /// A failed handshake, a broken connection, or signs of life but no answer.
    Failed,
    PortClosed,
    /// No route, or no sign of life.
    Silent,
    /// The fault is ours, such as a lack of descriptors.
    NotAsked,
}

pub(crate) struct ProbeResult {
    pub observation: Observation,
    pub reason: String,
    pub failed_handshake: Option<Arc<Handshake>>,
    /// The answer provably came from the process that gave the one before.
    pub is_same_process: bool,
    /// The probes' connection has closed unasked since the last probe.
    pub lost_connection: bool,
}

impl BackendState {
    pub(crate) const ALL: [Self; 5] = [Self::Ready, Self::Unknown, Self::Unready, Self::Draining, Self::Unreachable];

    pub(crate) fn as_str(self) -> &'static str {
        ["ready", "unknown", "unready", "draining", "unreachable"][self as usize]
    }
}

impl Observation {
    /// The state that it shows, with nothing known of earlier probes.
    pub(crate) fn state(self) -> Option<BackendState> {
        match self {
            Self::Ready | Self::Unauthorised => Some(BackendState::Ready),
            Self::Unready | Self::Failed => Some(BackendState::Unready),
            Self::ShuttingDown | Self::PortClosed => Some(BackendState::Draining),
            Self::Silent => Some(BackendState::Unreachable),
            Self::Busy | Self::NotAsked => None,
        }
    }

    pub(crate) fn is_answer(self) -> bool {
        matches!(self, Self::Ready | Self::Unauthorised | Self::Unready | Self::ShuttingDown | Self::Busy)
    }
}

impl ProbeResult {
    pub(crate) fn new(observation: Observation, reason: impl Into<String>) -> Self {
        let reason = reason.into();
        Self { observation, reason, failed_handshake: None, is_same_process: false, lost_connection: false }
    }
}
