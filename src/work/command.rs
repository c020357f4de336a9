//! What open work can be told to do.

use std::sync::Arc;

use super::denial::Denial;
use super::ids::BackendId;

#[derive(Clone, Debug)]
pub(crate) enum Command {
    /// For a watch: a backend has restarted, so get a later resume point if no other backend knows the present one.
    /// An apiserver starts a custom resource's history only when first asked for it, so one watch of each resource is
    /// told to `prime` that backend.
    Refresh { prime: Option<BackendId> },
    /// For a watch: move to this backend, or else stay.
    Rebalance(BackendId),
    /// For a watch, a log or a port-forward: move off this backend. With `or_end`, a watch ends if that is impossible.
    Leave { from: BackendId, or_end: bool },
    /// End in good order: a watch at an event boundary, and a client's connection after its open requests.
    Finish,
    /// Close now. What can move does so if only its backend is lost.
    Cut(CutReason),
}

#[derive(Clone, Debug)]
pub(crate) enum CutReason {
    /// Its backend has stopped answering.
    Silent,
    /// Its backend is no longer in the pool.
    Removed,
    Shutdown,
    /// The operator has closed this one stream.
    Closed,
    /// An access rule shuts out its client.
    Denied(Arc<Denial>),
}

impl Command {
    /// A command that was not yet taken gives way only to one that is at least as urgent.
    pub(super) fn urgency(&self) -> u8 {
        match self {
            Self::Refresh { .. } | Self::Rebalance(_) => 0,
            Self::Leave { .. } => 1,
            Self::Finish => 2,
            Self::Cut(CutReason::Silent | CutReason::Removed) => 3,
            Self::Cut(CutReason::Shutdown | CutReason::Closed) => 4,
            Self::Cut(CutReason::Denied(_)) => 5,
        }
    }
}
