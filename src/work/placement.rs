//! Where long-lived work is, and how it can move.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::net::IpAddr;
use std::sync::Arc;

use tokio::time::Instant;

use super::ids::{BackendId, WorkKind};
use crate::telemetry::pod_streams::PodStream;

/// Of a client's stream, or of a pooled connection.
#[derive(Clone)]
pub(crate) struct Placement {
    pub backend: BackendId,
    /// `Request` stands for a pooled connection, which has no client of its own.
    pub kind: WorkKind,
    pub client: Option<IpAddr>,
    pub user: Option<Arc<str>>,
    /// Set for an exec, an attach or a port-forward.
    pub pod_stream: Option<Arc<PodStream>>,
    pub topic: Topic,
    pub mobility: Mobility,
    /// Where it was last told to go in a rebalance, and when.
    pub told_to_go: Option<(BackendId, Instant)>,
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

impl Placement {
    pub(crate) fn new(backend: BackendId, kind: WorkKind) -> Self {
        let (topic, mobility) = (Topic::default(), Mobility::Never);
        Self { backend, kind, client: None, user: None, pod_stream: None, topic, mobility, told_to_go: None }
    }
}

impl Topic {
    pub(crate) fn of(group: &str, resource: &str) -> Self {
        Self(BuildHasherDefault::<DefaultHasher>::new().hash_one((group, resource)))
    }
}
