//! Learns which lists are costly, from what they took before.
//!
//! A list's size is the same whoever asks, so it is learnt for everybody. Its time is not: a client can make its own
//! request slow, by a future resourceVersion or by filling its own queue in the apiserver. So that counts against the
//! one client alone.

use std::hash::{BuildHasher, RandomState};
use std::time::Duration;

use crate::k8s::list::ListKey;
use crate::upstream::hash_cache::HashCache;
use crate::who::Who;

/// Encoding this much takes an apiserver about as long as ten small requests, and most lists are far smaller.
const COSTLY_BYTES: u64 = 1 << 20;
/// A small answer that takes this long is a scan of many objects. It stays costly until one is quick.
const SLOW: Duration = Duration::from_millis(500);
const QUICK: Duration = Duration::from_millis(50);
/// A list that takes no more than this many times its best has lost nothing.
pub(super) const NO_SLOWDOWN: f64 = 1.25;
/// Far enough above that for a queue to show.
const MIN_SPAN: f64 = 1.8;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Estimate {
    Cheap,
    /// Never seen, but lists of its shape were cheap.
    ProbablyCheap,
    Costly,
}

/// What one read took.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Measured {
    /// Until the response began, or the client left.
    pub wait: Duration,
    /// Of a 200, as if uncompressed.
    pub bytes: u64,
    /// It got a 200, and all of it.
    pub is_whole: bool,
    /// Its client left, so the backend may still be working on it.
    pub is_cancelled: bool,
}

/// What a cheap request takes, which says nothing of a list.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct UsualWait {
    pub now: Duration,
    pub unloaded: Duration,
}

/// What a list's backend was doing meanwhile.
#[derive(Clone, Copy)]
pub(crate) struct BackendLoad {
    /// Costly reads in flight, on average.
    pub concurrency: f64,
    pub is_calm: bool,
}

/// How one whole list fared.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Comparison {
    pub concurrency: f64,
    /// Its time over the best.
    pub slowdown: f64,
    /// The best has been met with few reads at once and with more. Otherwise it may itself be a crowded backend's.
    pub is_best_tested: bool,
}

/// With the least and the most concurrency at which a list took about as long.
#[derive(Clone, Copy)]
struct BestTime {
    time: Duration,
    least: f64,
    most: f64,
}

#[derive(Default)]
pub(crate) struct Costs {
    sizes: HashCache<u64>,
    shape_sizes: HashCache<u64>,
    /// By client and shape.
    waits: HashCache<Duration>,
    best_times: HashCache<BestTime>,
    /// By shape and size. A table of their own, so that a shape's many lists cannot evict its best time.
    shape_best_times: HashCache<BestTime>,
    hasher: RandomState,
}

impl Costs {
    pub(crate) fn estimate(&self, who: &Who, key: ListKey) -> Estimate {
        let is_slow = self.waits.get(self.hasher.hash_one((who, key.shape))).is_some_and(|wait| wait >= SLOW);
        match (self.sizes.get(key.exact), self.shape_sizes.get(key.shape)) {
            _ if is_slow => Estimate::Costly,
            (Some(..COSTLY_BYTES), _) => Estimate::Cheap,
            (None, Some(..COSTLY_BYTES)) => Estimate::ProbablyCheap,
            _ => Estimate::Costly,
        }
    }

    pub(crate) fn learn(&mut self, who: &Who, key: ListKey, measured: Measured, usual: UsualWait) {
        // Up at once and down by halves, so that a last short page does not make all pages cheap.
        if measured.is_whole || measured.bytes >= COSTLY_BYTES {
            let size = |old: Option<u64>| measured.bytes.max(old.unwrap_or(0) / 2);
            self.sizes.update(key.exact, size);
            self.shape_sizes.update(key.shape, size);
        }
        let own = measured.wait.saturating_sub(4 * usual.now);
        if measured.is_whole || measured.is_cancelled && own >= SLOW {
            self.waits.update(self.hasher.hash_one((who, key.shape)), |old| match old.unwrap_or_default() {
                // A flood slows cheap requests too, so it is not quick just by being no slower than they are.
                _ if measured.wait < QUICK + 4 * usual.unloaded => own,
                old if old >= SLOW => old,
                old => (3 * old + own) / 4,
            });
        }
    }

    /// Compares a whole list's time with its best. One that was never seen, such as each node's own, is compared with
    /// those of its shape and size.
    pub(crate) fn compare(&mut self, key: ListKey, bytes: u64, took: Duration, load: BackendLoad) -> Comparison {
        let size_class = (8.0 * (bytes.max(COSTLY_BYTES) as f64).log2()) as u64;
        let is_known = self.best_times.get(key.exact).is_some();
        let own = Self::update_best(&mut self.best_times, key.exact, took, load);
        let alike = Self::update_best(&mut self.shape_best_times, key.shape.wrapping_add(size_class), took, load);
        let best = if is_known { own } else { alike };
        let slowdown = if best.time.is_zero() { 1.0 } else { took.div_duration_f64(best.time) };
        Comparison { concurrency: load.concurrency, slowdown, is_best_tested: best.most >= MIN_SPAN * best.least }
    }

    /// Lists grow, so the times of a calm backend, or of one with a single list, raise the best.
    fn update_best(
        times: &mut HashCache<BestTime>,
        hash: u64,
        took: Duration,
        BackendLoad { concurrency, is_calm }: BackendLoad,
    ) -> BestTime {
        let rise = if is_calm || concurrency < 1.2 { 1.0 + 0.02 / concurrency } else { 1.0 };
        times.update(hash, |best| match best {
            Some(best) if took > best.time.mul_f64(NO_SLOWDOWN) => BestTime { time: best.time.mul_f64(rise), ..best },
            Some(BestTime { time, least, most }) if time <= took.mul_f64(NO_SLOWDOWN) => BestTime {
                time: time.mul_f64(rise).min(took),
                least: least.min(concurrency),
                most: most.max(concurrency),
            },
            _ => BestTime { time: took, least: concurrency, most: concurrency },
        })
    }

    /// For backends that have become slower for another reason than lists.
    pub(crate) fn forget_best_times(&mut self) {
        (self.best_times, self.shape_best_times) = Default::default();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const KEY: ListKey = ListKey { exact: 1, shape: 1 };

    const IDLE: UsualWait = UsualWait { now: Duration::ZERO, unloaded: Duration::ZERO };
    const LOADED: UsualWait = UsualWait { now: Duration::from_secs(1), ..IDLE };

    fn user(name: &str) -> Who {
        Who::User(name.into())
    }

    fn whole(bytes: u64, milliseconds: u64) -> Measured {
        Measured { wait: Duration::from_millis(milliseconds), bytes, is_whole: true, is_cancelled: false }
    }

    #[test]
    fn a_list_is_costly_until_it_is_known_to_be_small() {
        let (mut costs, alice) = (Costs::default(), user("alice"));
        assert_eq!(costs.estimate(&alice, KEY), Estimate::Costly);
        costs.learn(&alice, KEY, Measured { is_whole: false, ..whole(100, 1) }, IDLE);
        assert_eq!(costs.estimate(&alice, KEY), Estimate::Costly);
        costs.learn(&alice, KEY, whole(100, 1), IDLE);
        assert_eq!(costs.estimate(&user("bob"), KEY), Estimate::Cheap);
        assert_eq!(costs.estimate(&alice, ListKey { exact: 2, ..KEY }), Estimate::ProbablyCheap);
        costs.learn(&alice, KEY, Measured { is_whole: false, ..whole(COSTLY_BYTES, 1) }, IDLE);
        assert_eq!(costs.estimate(&alice, KEY), Estimate::Costly);
    }

    #[test]
    fn a_slow_request_counts_against_its_own_client_alone() {
        let (mut costs, mallory) = (Costs::default(), user("mallory"));
        costs.learn(&mallory, KEY, whole(100, 3000), IDLE);
        assert_eq!([&mallory, &user("bob")].map(|who| costs.estimate(who, KEY)), [Estimate::Costly, Estimate::Cheap]);
        costs.learn(&mallory, KEY, whole(100, 200), IDLE);
        assert_eq!(costs.estimate(&mallory, KEY), Estimate::Costly);
        costs.learn(&mallory, KEY, whole(100, 5), IDLE);
        assert_eq!(costs.estimate(&mallory, KEY), Estimate::Cheap);
    }

    #[test]
    fn a_small_list_stays_cheap_while_everything_is_slow() {
        let (mut costs, alice) = (Costs::default(), user("alice"));
        (0..20).for_each(|_| costs.learn(&alice, KEY, whole(100, 3000), LOADED));
        assert_eq!(costs.estimate(&alice, KEY), Estimate::Cheap);
    }

    #[test]
    fn a_slow_list_does_not_become_cheap_by_slowing_everything_else() {
        let (mut costs, flood) = (Costs::default(), user("flood"));
        costs.learn(&flood, KEY, whole(100, 9000), LOADED);
        costs.learn(&flood, KEY, whole(100, 3000), LOADED);
        assert_eq!(costs.estimate(&flood, KEY), Estimate::Costly);
    }

    #[test]
    fn lists_that_are_seen_once_do_not_evict_the_best_time_of_their_shape() {
        let (mut costs, load) = (Costs::default(), BackendLoad { concurrency: 4.0, is_calm: false });
        costs.compare(KEY, COSTLY_BYTES, Duration::from_secs(1), load);
        for exact in 1000..20_000 {
            let list = costs.compare(ListKey { exact, ..KEY }, COSTLY_BYTES, Duration::from_secs(2), load);
            assert!(list.slowdown > 1.9, "list {exact}: {list:?}");
        }
    }
}
