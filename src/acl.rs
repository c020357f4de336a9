//! Access rules as plain data, and which clients they match. `proxy` enforces them.

mod address;
mod block;
mod prefix_map;
#[cfg(test)]
mod tests;

use std::collections::HashMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

pub(crate) use self::address::{AddressFilter, ListenerFilters};
pub use self::block::{BlockList, BlockRule, Claimant};
use crate::tls::Revocations;
use crate::who::Who;

/// All that a process enforces. It is sent to the process before it after a handover, so fields are only ever added.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct AccessRules {
    /// From `apilb block`, for every pool.
    pub commanded: Arc<BlockList>,
    pub pools: HashMap<Arc<str>, PoolRules>,
    pub listeners: HashMap<Arc<str>, Arc<ListenerFilters>>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct PoolRules {
    pub block: Arc<BlockList>,
    pub revocations: Arc<Revocations>,
}

impl AccessRules {
    /// Keeps the rules of pools and listeners that `newer` lacks, since they may still have connections.
    pub(crate) fn updated_by(&self, newer: Self) -> Self {
        let mut merged = Self { commanded: newer.commanded, ..self.clone() };
        merged.pools.extend(newer.pools);
        merged.listeners.extend(newer.listeners);
        merged
    }

    pub(crate) fn deny_nobody(&self) -> bool {
        self.commanded.rules().is_empty()
            && self.pools.values().all(|rules| *rules == PoolRules::default())
            && self.listeners.values().all(|filters| filters.admit_everybody())
    }

    /// Whether a `user:` or a `group:` rule holds for this pool.
    pub(crate) fn name_users(&self, pool: &Arc<str>) -> bool {
        self.block_lists(pool).any(|(_, list)| list.names_users)
    }

    pub(crate) fn name_any(&self, pool: &Arc<str>, names: &[Who]) -> bool {
        self.block_lists(pool).any(|(_, list)| names.iter().any(|name| list.get(name).is_some()))
    }

    /// The lists that hold for a pool: the commanded one, with no name, and its own.
    pub(crate) fn block_lists<'a>(
        &'a self,
        pool: &'a Arc<str>,
    ) -> impl Iterator<Item = (Option<&'a Arc<str>>, &'a BlockList)> {
        std::iter::once((None, &*self.commanded)).chain(self.pools.get(pool).map(|rules| (Some(pool), &*rules.block)))
    }
}
