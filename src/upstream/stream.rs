//! A backend's open streams, as the control thread sees them, and the commands by which it moves or ends them.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::net::IpAddr;
use std::sync::{Arc, OnceLock};

use tokio::time::Instant;

use super::ids::{BackendId, WorkKind};
use crate::net::{Guarded, Registered, Registry};
use crate::telemetry::pod_streams::PodStream;

pub(crate) type StreamRegistry = Registry<StreamInfo, StreamCommand>;
pub(crate) type RegisteredStream = Arc<Registered<StreamInfo, StreamCommand>>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum StreamCommand {
    /// For a watch: a backend has restarted, so get a later resume point if no other backend knows the present one.
    /// An apiserver starts a custom resource's history only when first asked for it, so one watch of each resource is
    /// told to `prime` that backend.
    Refresh { prime: Option<BackendId> },
    /// For a watch: move to this backend, or else stay.
    Rebalance(BackendId),
    /// For a watch, a log or a port-forward: move off this backend. With `or_end`, a watch ends if that is impossible.
    Leave { from: BackendId, or_end: bool },
    /// For a watch: end at an event boundary.
    Finish,
    /// Close now, if still on this backend.
    Cut(BackendId, CutReason),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum CutReason {
    Silent,
    Removed,
    Shutdown,
    /// The operator has closed this one stream.
    Closed,
}

/// Equal for watches of the same resource.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Topic(u64);

/// When a stream can change its backend.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Mobility {
    /// It has no resume point.
    Never,
    /// It moves only when it loses its backend: a log, a port-forward, or a watch whose API may ignore the version that it asks for.
    WhenForced,
    Always,
}

/// An entry in a backend's registry: a client's stream, or a pooled connection.
pub(crate) struct StreamInfo {
    /// `Request` stands for a pooled connection, which has no client of its own.
    pub kind: WorkKind,
    pub client: Option<IpAddr>,
    pub user: Option<Arc<str>>,
    /// Set for an exec, an attach or a port-forward.
    pub pod_stream: OnceLock<Arc<PodStream>>,
    pub(super) topic: Topic,
    pub(super) placement: Guarded<Placement>,
}

#[derive(Clone, Copy)]
pub(crate) struct Placement {
    pub backend: BackendId,
    pub mobility: Mobility,
    /// When it was last told to leave.
    pub told_to_leave: Option<Instant>,
    /// Where it was last told to go in a rebalance, and when.
    pub told_to_go: Option<(BackendId, Instant)>,
}

impl Topic {
    pub(crate) fn of(group: &str, resource: &str) -> Self {
        Self(BuildHasherDefault::<DefaultHasher>::new().hash_one((group, resource)))
    }
}

impl StreamInfo {
    pub(super) fn pooled(backend: BackendId) -> Self {
        let placement = Placement { backend, mobility: Mobility::Never, told_to_leave: None, told_to_go: None };
        Self {
            kind: WorkKind::Request,
            client: None,
            user: None,
            pod_stream: OnceLock::new(),
            topic: Topic(0),
            placement: Guarded::new(placement),
        }
    }

    pub(crate) fn backend(&self) -> BackendId {
        self.placement.lock().backend
    }
}
