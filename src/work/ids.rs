//! What names a backend and its kinds of work.

use serde::{Deserialize, Serialize};

/// Unique in the process, also across reloads.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct BackendId(pub u64);

/// What a backend is given to do. Each kind is counted by itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum WorkKind {
    Request,
    Watch,
    Stream,
    Tunnel,
    /// In passthrough.
    Connection,
}

impl WorkKind {
    pub(crate) const ALL: [Self; 5] = [Self::Request, Self::Watch, Self::Stream, Self::Tunnel, Self::Connection];

    pub(crate) fn as_str(self) -> &'static str {
        ["request", "watch", "stream", "tunnel", "connection"][self as usize]
    }
}
