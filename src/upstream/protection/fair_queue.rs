//! A queue that is fair between clients: next is whoever has had the least backend time lately (least attained service).

use std::collections::{BTreeSet, HashMap};
use std::time::Duration;

use tokio::time::Instant;

use crate::who::Who;

/// What clients have had is halved this often, so a flood is forgiven a few minutes after it has stopped.
const HALF_LIFE: Duration = Duration::from_secs(20);
/// A client that has had less, and has nothing open, is forgotten.
const NEGLIGIBLE: Duration = Duration::from_millis(10);
/// What a read in flight counts for until its time is known.
const ADVANCE: Duration = Duration::from_millis(250);

/// A client's own items are served in their order.
pub(super) struct FairQueue<T> {
    clients: HashMap<Who, Share<T>>,
    /// Each waiting client's first item, in the order of service.
    order: BTreeSet<(Duration, T)>,
    halved: Instant,
}

pub(super) struct Share<T> {
    pub waiting: BTreeSet<T>,
    pub in_flight: u32,
    pub used: Duration,
}

impl<T: Ord + Copy> FairQueue<T> {
    pub(super) fn new(now: Instant) -> Self {
        Self { clients: HashMap::new(), order: BTreeSet::new(), halved: now }
    }

    /// The one way to change a share, so that the order follows.
    pub(super) fn update(&mut self, who: &Who, change: impl FnOnce(&mut Share<T>)) {
        let empty = || Share { waiting: BTreeSet::new(), in_flight: 0, used: Duration::ZERO };
        let share = self.clients.entry(who.clone()).or_insert_with(empty);
        if let Some(rank) = share.rank() {
            self.order.remove(&rank);
        }
        change(share);
        self.order.extend(share.rank());
    }

    pub(super) fn heads(&self) -> impl Iterator<Item = T> {
        self.order.iter().map(|(_, item)| *item)
    }

    pub(super) fn in_flight(&self, who: &Who) -> u32 {
        self.clients.get(who).map_or(0, |share| share.in_flight)
    }

    /// The client with the most reads, waiting or in flight.
    pub(super) fn heaviest(&self) -> Option<(&Who, &Share<T>)> {
        self.clients.iter().max_by_key(|(who, share)| (share.waiting.len(), share.in_flight, *who))
    }

    pub(super) fn decay(&mut self, now: Instant) {
        if now - self.halved >= HALF_LIFE {
            self.halved = now;
            self.clients.values_mut().for_each(|share| share.used /= 2);
            self.clients.retain(|_, share| share.used >= NEGLIGIBLE || share.in_flight > 0 || share.rank().is_some());
            self.order = self.clients.values().filter_map(Share::rank).collect();
        }
    }
}

impl<T: Ord + Copy> Share<T> {
    fn rank(&self) -> Option<(Duration, T)> {
        Some((self.used + ADVANCE * self.in_flight, *self.waiting.first()?))
    }
}
