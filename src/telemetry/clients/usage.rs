//! What clients use, and what that weighs.

use crate::k8s::request::{RequestInfo, Verb};

/// What a request or a new connection costs a backend however quickly it is answered, in seconds.
const REQUEST_COST: f64 = 0.001;
/// An apiserver's core encodes some tens of megabytes a second.
const BYTE_COST: f64 = 1.0 / 20e6;
/// For each second. Enough to order idle clients, and too little for 10,000 quiet watches to outweigh one slow list.
const OPEN_COST: f64 = 0.000_01;
/// Of each part of a path. The longest resource that Kubernetes has is half as long.
const MAX_PART_BYTES: usize = 80;

/// Amounts, or in the table amounts a second.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Traffic {
    pub requests: f64,
    /// In passthrough.
    pub connections: f64,
    pub bytes: f64,
    pub backend_seconds: f64,
    pub waiting_seconds: f64,
    /// Answers with 429, an apiserver's or ours.
    pub throttled: f64,
}

#[derive(Clone, Copy)]
pub(crate) enum OpenKind {
    Watch,
    /// Exec, attach and port-forward.
    Tunnel,
    /// Logs and proxied requests.
    Stream,
    /// In passthrough.
    Connection,
}

/// How many are open, by `OpenKind`.
pub(crate) type OpenCounts = [u32; 4];

/// A verb with its resource, or with its path where it has none.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct RequestKind {
    verb: Verb,
    parts: [Box<str>; 3],
}

impl Traffic {
    /// In seconds of a backend's time. Waiting counts, or a flood would look lighter the better it is held back.
    pub(crate) fn weight(&self) -> f64 {
        let fixed = (self.requests + self.connections) * REQUEST_COST;
        fixed + self.bytes * BYTE_COST + self.backend_seconds + self.waiting_seconds
    }

    pub(super) fn add(&mut self, other: &Self, factor: f64) {
        self.requests += other.requests * factor;
        self.connections += other.connections * factor;
        self.bytes += other.bytes * factor;
        self.backend_seconds += other.backend_seconds * factor;
        self.waiting_seconds += other.waiting_seconds * factor;
        self.throttled += other.throttled * factor;
    }

    pub(super) fn scale(&mut self, factor: f64) {
        let before = std::mem::take(self);
        self.add(&before, factor);
    }
}

pub(crate) fn open_weight(open: &OpenCounts) -> f64 {
    f64::from(open.iter().sum::<u32>()) * OPEN_COST
}

impl RequestKind {
    pub(crate) fn of(info: &RequestInfo) -> Self {
        Self { verb: info.verb, parts: parts(info).map(Into::into) }
    }

    pub(crate) fn matches(&self, info: &RequestInfo) -> bool {
        // An empty box points nowhere, and glibc's `memcmp` then takes a hundred times as long.
        let is_same = |(ours, theirs): (&str, &str)| if ours.is_empty() { theirs.is_empty() } else { ours == theirs };
        self.verb == info.verb && self.parts.iter().map(|part| &**part).zip(parts(info)).all(is_same)
    }
}

fn parts(info: &RequestInfo) -> [&str; 3] {
    [info.non_resource_path().unwrap_or(info.resource()), info.group(), info.subresource()]
        .map(|part| &part[..part.floor_char_boundary(MAX_PART_BYTES)])
}

/// As kubectl spells a resource: `update deployments.apps/scale`.
impl std::fmt::Display for RequestKind {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let [resource, group, subresource] = &self.parts;
        write!(f, "{} {resource}", self.verb.as_str())?;
        let mut rest = [('.', group), ('/', subresource)].into_iter().filter(|(_, part)| !part.is_empty());
        rest.try_for_each(|(separator, part)| write!(f, "{separator}{part}"))
    }
}
