//! Which reads have proved costly, and which quick.
//!
//! The one measure is the backend's time. A client can make its own request slow, so each client's reads are learnt apart.

use std::time::Duration;

use quick_cache::sync::Cache;

/// Of all clients together. A read that is forgotten is learnt again by its next answer.
const MAX_KNOWN_READS: usize = 32_768;
/// A read is quick within this time, plus twice that of the slowest recent probe.
pub(super) const QUICK: Duration = Duration::from_millis(50);

/// Whether each read is costly, by a hash of its client and of what it asks for. Workers ask without the gate's lock.
pub(crate) struct Costs(Cache<u64, bool>);

impl Costs {
    pub(crate) fn new() -> Self {
        Self(Cache::new(MAX_KNOWN_READS))
    }

    /// A read that may be of any size is costly until it has been quick, since hundreds can come before the first has
    /// ended. One of a single object is quick until it has been slow.
    pub(crate) fn is_costly(&self, key: u64, may_be_large: bool) -> bool {
        self.0.get(&key).unwrap_or(may_be_large)
    }

    pub(super) fn learn(&self, key: u64, is_costly: bool) {
        self.0.insert(key, is_costly);
    }

    /// Whether a read may be slow, whatever its backend's probes take.
    pub(crate) fn may_be_slow(took: Duration) -> bool {
        took > QUICK
    }
}
