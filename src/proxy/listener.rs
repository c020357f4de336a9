//! What a listening socket leads to. Open connections follow a change of it at the next `work::review`.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};

use arc_swap::ArcSwap;

use crate::config::{Limits, Listener, Timeouts};
use crate::upstream::Pool;

pub(crate) struct Routing {
    pub listener: Arc<Listener>,
    /// In the order of the configuration's pools, which routes point into.
    pub pools: Vec<Arc<Pool>>,
    pub limits: Limits,
    pub timeouts: Timeouts,
}

pub(crate) struct ListenerState {
    routing: ArcSwap<Routing>,
    revision: AtomicU64,
    closed: AtomicBool,
    /// Cleared when the process begins to stop, which fails the `live_paths` while the port serves on.
    pub is_live: AtomicBool,
}

impl ListenerState {
    pub(crate) fn new(routing: Arc<Routing>) -> Self {
        Self { routing: ArcSwap::new(routing), revision: 0.into(), closed: false.into(), is_live: true.into() }
    }

    pub(crate) fn reroute(&self, routing: Arc<Routing>) {
        self.routing.store(routing);
        self.revision.fetch_add(1, SeqCst);
    }

    /// Asks its connections to finish what they have and take nothing new.
    pub(crate) fn close(&self) {
        self.closed.store(true, SeqCst);
    }

    pub(super) fn routing(&self) -> Arc<Routing> {
        self.routing.load_full()
    }

    /// To be read before `routing`.
    pub(super) fn revision(&self) -> u64 {
        self.revision.load(SeqCst)
    }

    pub(super) fn is_closed(&self) -> bool {
        self.closed.load(SeqCst)
    }
}
