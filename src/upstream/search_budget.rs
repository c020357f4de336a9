//! Limits how often a client's request is tried on every backend for a resource that none of them serves.
//!
//! Each client has its own budget, so none can use up another's. A search that finds the resource costs nothing.

use std::hash::{BuildHasher, RandomState};

use quick_cache::unsync::Cache;
use tokio::time::Instant;

use super::timing::{MAX_SEARCH_PAUSE, SEARCH_PAUSES, VAIN_SEARCH_INTERVAL};
use crate::pacing::Backoff;
use crate::who::Who;

const MAX_ENTRIES: usize = 8192;
/// The vain searches that a client who asks for ever new resources can make at once: a leaky bucket.
const MAX_BURST: u32 = 20;

pub(crate) struct SearchBudget {
    /// By client and resource: until when it pauses, and the pauses that follow.
    pauses: Cache<u64, (Instant, Backoff)>,
    /// By client: when its bucket will be empty.
    drained: Cache<u64, Instant>,
    last_pause_ends: Option<Instant>,
    hasher: RandomState,
}

/// Who asks for what.
#[derive(Hash)]
pub(crate) struct SearchKey<'a> {
    pub who: Who,
    pub resource: [&'a str; 3],
    /// A write can be refused a search that a read would get.
    pub is_read: bool,
}

impl Default for SearchBudget {
    fn default() -> Self {
        let (pauses, drained) = (Cache::new(MAX_ENTRIES), Cache::new(MAX_ENTRIES));
        Self { pauses, drained, last_pause_ends: None, hasher: RandomState::new() }
    }
}

impl SearchBudget {
    pub(crate) fn may_search(&mut self, now: Instant, key: &SearchKey<'_>) -> bool {
        let hash = self.hasher.hash_one(key);
        if self
            .drained
            .get(&self.hasher.hash_one(&key.who))
            .is_some_and(|when| *when > now + MAX_BURST * VAIN_SEARCH_INTERVAL)
        {
            return false;
        }
        match self.pauses.get(&hash).copied() {
            Some((until, _)) if now < until => return false,
            // This search stands for those that come while it runs.
            Some((until, pauses)) if now < until + MAX_SEARCH_PAUSE => self.pause(now, hash, pauses),
            _ => drop(self.pauses.remove(&hash)),
        }
        true
    }

    pub(crate) fn note_vain_search(&mut self, now: Instant, key: &SearchKey<'_>) {
        let (hash, client) = (self.hasher.hash_one(key), self.hasher.hash_one(&key.who));
        if !self.pauses.contains_key(&hash) {
            self.pause(now, hash, SEARCH_PAUSES);
            let drained = self.drained.get(&client).map_or(now, |when| now.max(*when));
            self.drained.insert(client, drained + VAIN_SEARCH_INTERVAL);
        }
    }

    /// Once a client has seen a resource, it must not be refused it by a backend that lags.
    pub(crate) fn note_served<'a>(&mut self, now: Instant, key: impl FnOnce() -> SearchKey<'a>) {
        if self.last_pause_ends.is_some_and(|end| now < end) {
            self.pauses.remove(&self.hasher.hash_one(key()));
        }
    }

    fn pause(&mut self, now: Instant, hash: u64, mut pauses: Backoff) {
        let until = now + pauses.next_pause();
        self.pauses.insert(hash, (until, pauses));
        self.last_pause_ends = self.last_pause_ends.max(Some(until));
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    fn key<'a>(user: &str, resource: &'a str) -> SearchKey<'a> {
        SearchKey { who: Who::User(user.into()), resource: ["example.com", resource, ""], is_read: true }
    }

    /// A minute of 100 requests a second, each for the resource that `name` gives it. Returns the searches.
    fn vain_searches(budget: &mut SearchBudget, start: Instant, name: fn(u32) -> String) -> usize {
        let searches = (0..6000).filter(|nth| {
            let (now, name) = (start + *nth * Duration::from_millis(10), name(*nth));
            let may = budget.may_search(now, &key("poller", &name));
            if may {
                budget.note_vain_search(now, &key("poller", &name));
            }
            may
        });
        searches.count()
    }

    #[test]
    fn asking_for_what_nobody_serves_adds_little_load_and_costs_no_other_client_its_search() {
        let names: [fn(u32) -> String; 2] = [|_| "things".into(), |nth| nth.to_string()];
        for (name, most) in names.into_iter().zip([20, 150]) {
            let (mut budget, start) = (SearchBudget::default(), Instant::now());
            assert!((10..=most).contains(&vain_searches(&mut budget, start, name)));
            assert!(budget.may_search(start + Duration::from_secs(60), &key("other", "things")));
        }
    }

    #[test]
    fn a_resource_that_has_been_seen_is_searched_for_again_at_once() {
        let (mut budget, now, key) = (SearchBudget::default(), Instant::now(), || key("poller", "things"));
        budget.note_vain_search(now, &key());
        assert!(!budget.may_search(now, &key()));
        budget.note_served(now, key);
        assert!((0..1000).all(|_| budget.may_search(now, &key())));
    }
}
