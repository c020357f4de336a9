//! The drains that were given by command. The pools apply them; this knows since when, and which of them yield.

use std::cell::RefCell;
use std::sync::Arc;
use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use crate::config::HostPort;
use crate::upstream::{Backend, Pool};

/// Also a message of the handover, in which the release sends only the first two fields.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Drain {
    pub pool: String,
    /// As the command named it.
    pub backend: String,
    #[serde(default = "SystemTime::now", with = "crate::text::rfc3339")]
    pub since: SystemTime,
    /// It comes from the state file. It may have been forgotten, so it must never keep the API down.
    #[serde(default)]
    pub restored: bool,
    /// It is restored, and is not applied since no other backend is ready.
    #[serde(default)]
    pub yielding: bool,
}

#[derive(Default)]
pub(super) struct Drains(RefCell<Vec<Drain>>);

impl Drain {
    pub(super) fn backends(&self, pool: &Pool) -> Vec<Arc<Backend>> {
        self.backend
            .parse()
            .ok()
            .filter(|_| self.pool == *pool.name)
            .map_or_else(Vec::new, |target| pool.named(&target))
    }

    fn apply(&self, pool: &Pool) {
        self.backend.parse().iter().for_each(|target| pool.set_drained(target, !self.yielding));
    }
}

impl Drains {
    /// Takes up a predecessor's drains, or the state file's.
    pub(super) fn adopt(&self, drains: Vec<Drain>, pools: &[Arc<Pool>]) {
        for drain in drains {
            let Some(pool) = pools.iter().find(|pool| *pool.name == drain.pool) else {
                tracing::warn!(
                    pool = drain.pool,
                    backend = drain.backend,
                    "a drain is dropped, since its pool is gone"
                );
                continue;
            };
            drain.apply(pool);
            self.0.borrow_mut().push(drain);
        }
    }

    pub(super) fn list(&self, pools: &[Arc<Pool>]) -> Vec<Drain> {
        self.0.borrow_mut().retain(|drain| pools.iter().any(|pool| *pool.name == drain.pool));
        pools.iter().for_each(|pool| self.follow(pool));
        self.0.borrow().clone()
    }

    /// Returns whether anything changed.
    pub(super) fn set(&self, pool: &Pool, target: &HostPort, drained: bool) -> bool {
        let (named, name) = (pool.named(target), target.to_string());
        let state = || match &named[..] {
            [] => vec![pool.drained().contains(target)],
            named => named.iter().map(|backend| backend.status().drained).collect(),
        };
        let (before, mut was_restored) = (state(), false);
        // The operator has now spoken of this backend, so its drain has not been forgotten.
        for drain in self.0.borrow_mut().iter_mut().filter(|drain| drain.restored && drain.pool == *pool.name) {
            let is_named = |backend: &Arc<Backend>| named.iter().any(|named| named.id == backend.id);
            if drain.backend == name || drain.backends(pool).iter().any(is_named) {
                (drain.restored, drain.yielding, was_restored) = (false, false, true);
            }
        }
        pool.set_drained(target, drained);
        self.follow(pool);
        was_restored || state() != before
    }

    /// Matches the pool's own set, to which it adds when a name's addresses part, or a reload respells a backend.
    fn follow(&self, pool: &Pool) {
        let applied: Vec<_> = pool.drained().iter().map(ToString::to_string).collect();
        let mut drains = self.0.borrow_mut();
        drains.retain(|drain| drain.pool != *pool.name || drain.yielding || applied.contains(&drain.backend));
        for backend in applied {
            if !drains.iter().any(|drain| drain.pool == *pool.name && drain.backend == backend) {
                let (pool, since) = (pool.name.to_string(), SystemTime::now());
                drains.push(Drain { pool, backend, since, restored: false, yielding: false });
            }
        }
    }

    /// Makes the pool's restored drains yield, or hold again. Returns false once it has none.
    pub(super) fn review(&self, pool: &Pool) -> bool {
        let must_yield = self.must_yield(pool);
        let mut drains = self.0.borrow_mut();
        let restored: Vec<_> = drains.iter_mut().filter(|drain| drain.restored && drain.pool == *pool.name).collect();
        let has_any = !restored.is_empty();
        for drain in restored.into_iter().filter(|drain| drain.yielding != must_yield) {
            drain.yielding = must_yield;
            let change = if must_yield { "yields, since no other backend is ready" } else { "holds again" };
            tracing::warn!(pool = drain.pool, backend = drain.backend, "a drain from before the restart {change}");
            drain.apply(pool);
        }
        has_any
    }

    pub(super) fn needs_review(&self, pool: &Pool) -> bool {
        let must_yield = self.must_yield(pool);
        self.0.borrow().iter().any(|drain| drain.restored && drain.pool == *pool.name && drain.yielding != must_yield)
    }

    fn must_yield(&self, pool: &Pool) -> bool {
        let drains = self.0.borrow();
        let held: Vec<_> =
            drains.iter().filter(|drain| drain.restored).flat_map(|drain| drain.backends(pool)).collect();
        !pool.backends().iter().any(|backend| backend.is_in_service() && held.iter().all(|held| held.id != backend.id))
    }
}
