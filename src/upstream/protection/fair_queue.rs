//! A queue that is fair between clients: next is whoever has used the least backend time lately.

use std::collections::{BTreeSet, HashMap};
use std::time::Duration;

use tokio::time::Instant;

use crate::pacing::HalfLife;
use crate::who::Who;

/// Of a client's use. A flood is forgiven a few minutes after it has stopped.
const HALF_LIFE: HalfLife = HalfLife(Duration::from_secs(20));
/// In seconds. A client that has used less, and has nothing open, is forgotten.
const NEGLIGIBLE_USE: f64 = 0.01;
/// Idle clients past this many are forgotten, the lightest first.
const MAX_IDLE_CLIENTS: usize = 4096;

/// `T` is ordered by arrival.
pub(crate) struct FairQueue<T> {
    clients: HashMap<Who, Share>,
    waiting: HashMap<Who, BTreeSet<T>>,
    length: usize,
    decayed: Instant,
}

/// One client's part of the backends.
#[derive(Clone, Copy, Default)]
pub(crate) struct Share {
    /// Seconds of backend time, fading.
    pub used: f64,
    pub in_flight: usize,
    /// Reads in flight that went ahead on a guess that they are cheap.
    pub guessed: usize,
}

impl<T: Ord + Copy> FairQueue<T> {
    pub(crate) fn new(now: Instant) -> Self {
        Self { clients: HashMap::new(), waiting: HashMap::new(), length: 0, decayed: now }
    }

    pub(crate) fn len(&self) -> usize {
        self.length
    }

    pub(crate) fn push(&mut self, who: &Who, item: T) {
        self.length += usize::from(self.waiting.entry(who.clone()).or_default().insert(item));
    }

    pub(crate) fn remove(&mut self, who: &Who, item: T) {
        let Some(items) = self.waiting.get_mut(who) else { return };
        self.length -= usize::from(items.remove(&item));
        if items.is_empty() {
            self.waiting.remove(who);
        }
    }

    /// Each waiting client's oldest item, in the order in which they are served.
    pub(crate) fn heads(&self) -> Vec<T> {
        let heads = self.waiting.iter().filter_map(|(who, items)| Some((self.share(who).used, *items.first()?)));
        let mut heads: Vec<_> = heads.collect();
        heads.sort_unstable_by(|a, b| a.0.total_cmp(&b.0).then(a.1.cmp(&b.1)));
        heads.into_iter().map(|(_, item)| item).collect()
    }

    /// Oldest first.
    pub(crate) fn items(&self) -> Vec<T> {
        let mut items: Vec<_> = self.waiting.values().flatten().copied().collect();
        items.sort_unstable();
        items
    }

    /// The newest item of the client with the most, and how many that client has.
    pub(crate) fn longest(&self) -> Option<(T, usize)> {
        let lengths = self.waiting.values().filter_map(|items| Some((items.len(), *items.last()?)));
        lengths.max().map(|(length, newest)| (newest, length))
    }

    pub(crate) fn share(&self, who: &Who) -> Share {
        self.clients.get(who).copied().unwrap_or_default()
    }

    pub(crate) fn share_mut(&mut self, who: &Who) -> &mut Share {
        self.clients.entry(who.clone()).or_default()
    }

    /// Lets each client's use fade, once a second.
    pub(crate) fn decay(&mut self, now: Instant) {
        if now - self.decayed < Duration::from_secs(1) {
            return;
        }
        let factor = HALF_LIFE.weight_at(now - std::mem::replace(&mut self.decayed, now));
        self.clients.values_mut().for_each(|share| share.used *= factor);
        let mut floor = NEGLIGIBLE_USE;
        if self.clients.len() > MAX_IDLE_CLIENTS {
            let mut uses: Vec<_> = self.clients.values().map(|share| share.used).collect();
            floor = floor.max(*uses.select_nth_unstable_by(MAX_IDLE_CLIENTS, |a, b| b.total_cmp(a)).1);
        }
        self.clients.retain(|_, share| share.used > floor || share.in_flight + share.guessed > 0);
    }
}
