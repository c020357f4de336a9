//! What a backend carries: counted for balancing, and listed so that it can be told to move or to end.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::task::{Context, Poll};

use serde::{Deserialize, Serialize};

use super::{Backend, Pool};
use crate::net::Ticket;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Use {
    Request,
    Watch,
    Stream,
    Tunnel,
    /// In passthrough.
    Connection,
}

impl Use {
    pub const ALL: [Self; 5] = [Self::Request, Self::Watch, Self::Stream, Self::Tunnel, Self::Connection];

    pub fn as_str(self) -> &'static str {
        ["request", "watch", "stream", "tunnel", "connection"][self as usize]
    }
}

/// One unit of work on a backend, counted until it is dropped.
pub struct Load {
    backend: Arc<Backend>,
    usage: Use,
}

impl Load {
    pub fn new(backend: Arc<Backend>, usage: Use) -> Self {
        backend.open[usage as usize].fetch_add(1, Relaxed);
        backend.requests.fetch_add(1, Relaxed);
        Self { backend, usage }
    }

    pub fn backend(&self) -> &Arc<Backend> {
        &self.backend
    }
}

impl Drop for Load {
    fn drop(&mut self) {
        self.backend.open[self.usage as usize].fetch_sub(1, Relaxed);
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Order {
    /// For a watch: get a fresh resume point, since a backend has come back with no history. An apiserver starts a
    /// custom resource's history only when first asked for it, so one watch a resource is told to ask there first.
    Refresh { wake: Option<u64> },
    /// For a watch: move to this backend, or else stay.
    Rebalance(u64),
    /// For a watch: move off this backend.
    Leave { from: u64, or_end: bool },
    /// For a watch: end at an event boundary.
    Finish,
    /// Close now, if still on this backend.
    Cut(u64, Reason),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reason {
    Silent,
    Removed,
    Shutdown,
}

/// An entry in a pool's roster.
pub struct Holder {
    /// `Request` stands for a pooled connection, which has no client of its own.
    pub usage: Use,
    pub client: Option<SocketAddr>,
    pub user: Option<Arc<str>>,
    /// Equal for watches of the same resource.
    pub(super) topic: u64,
    pub(super) movable: AtomicBool,
    backend: AtomicU64,
    /// The keeper's tick before which it gets no further order to move.
    pub(super) rests_until: AtomicU64,
}

impl Holder {
    pub(super) fn pooled(backend: &Backend) -> Self {
        Self::new(Use::Request, backend, None, None, 0)
    }

    fn new(usage: Use, backend: &Backend, client: Option<SocketAddr>, user: Option<Arc<str>>, topic: u64) -> Self {
        Self { usage, client, user, topic, movable: false.into(), backend: backend.id.into(), rests_until: 0.into() }
    }

    pub fn backend(&self) -> u64 {
        self.backend.load(Relaxed)
    }
}

/// A long-lived load, with its place on the roster.
pub struct Lease {
    load: Load,
    ticket: Ticket<Holder, Order>,
}

impl Lease {
    pub fn new(pool: &Pool, load: Load, client: SocketAddr, user: Option<Arc<str>>, topic: u64) -> Self {
        let ticket = pool.roster.join(Holder::new(load.usage, &load.backend, Some(client), user, topic));
        Self { load, ticket }
    }

    pub fn backend(&self) -> &Arc<Backend> {
        &self.load.backend
    }

    pub fn transfer(&mut self, load: Load) {
        self.ticket.about().backend.store(load.backend.id, Relaxed);
        self.load = load;
    }

    pub fn set_movable(&self, movable: bool) {
        self.ticket.about().movable.store(movable, Relaxed);
    }

    pub fn poll_order(&self, cx: &mut Context<'_>) -> Poll<Order> {
        self.ticket.poll_order(cx)
    }
}
