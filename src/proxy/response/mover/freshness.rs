//! The rules for refreshing a watch: when its resume point is too old for a backend, and what to do about it.
//!
//! A restarted apiserver has no history from before its start, so a quiet watch cannot move there until it has a later
//! resume point. A side watch fetches one, at the price of a request. So that is done only where the watch would
//! otherwise have nowhere to go, or is about to move there. These rules go by the clock and can err either way; whether
//! a move is safe is always the backend's to say.

use std::time::Duration;

use tokio::time::Instant;

use super::source::MoveTarget;
use crate::upstream::BackendId;

/// How far a bookmark can be behind. kubeadm's etcd reports its progress this often.
const BOOKMARK_LAG: Duration = Duration::from_secs(5);
/// An apiserver sends a bookmark this long before a watch's timeout.
const BOOKMARK_LEAD: Duration = Duration::from_secs(2);
/// The shortest watch that is sure to get that bookmark.
pub(crate) const MIN_SIDE_WATCH: Duration = Duration::from_secs(3);

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Freshness {
    /// The resume point is taken to be no older than this.
    as_of: Instant,
}

/// A side watch to open.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Refresh {
    pub duration: Duration,
    /// Its bookmark is meant to be no older than this.
    pub reaches: Option<Instant>,
}

impl Refresh {
    /// For a watch whose resume point a backend has refused, against these rules.
    pub(crate) const QUICK: Self = Self { duration: MIN_SIDE_WATCH, reaches: None };
}

impl Freshness {
    pub(crate) fn new() -> Self {
        Self { as_of: Instant::now() }
    }

    pub(crate) fn note_event(&mut self) {
        self.as_of = Instant::now();
    }

    pub(crate) fn note_bookmark(&mut self) {
        self.as_of = self.as_of.max(Instant::now().checked_sub(BOOKMARK_LAG).unwrap_or(self.as_of));
    }

    pub(crate) fn note_refresh(&mut self, refresh: Refresh) {
        self.as_of = self.as_of.max(refresh.reaches.unwrap_or(self.as_of));
    }

    pub(crate) fn suits(&self, target: &MoveTarget) -> bool {
        target.history_since.is_none_or(|since| since <= self.as_of)
    }

    /// What it takes to move to this backend.
    pub(crate) fn before_move(&self, target: &MoveTarget) -> Option<Refresh> {
        let since = target.history_since?;
        if self.suits(target) {
            return None;
        }
        let wait = (since + BOOKMARK_LAG).saturating_duration_since(Instant::now());
        Some(Refresh { duration: (wait + BOOKMARK_LEAD).max(MIN_SIDE_WATCH), reaches: Some(since) })
    }

    /// What it takes to survive a crash of the backend `here`, after another has restarted.
    pub(crate) fn after_restart(&self, here: BackendId, targets: &[MoveTarget]) -> Option<Refresh> {
        let others = || targets.iter().filter(|target| target.id != here);
        if others().any(|target| self.suits(target)) {
            return None;
        }
        // For the newest, so that the same side watch serves a rebalance too.
        self.before_move(others().max_by_key(|target| target.history_since)?)
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::advance;

    use super::*;

    const HERE: BackendId = BackendId(0);

    fn started_now(id: u64) -> MoveTarget {
        MoveTarget { id: BackendId(id), history_since: Some(Instant::now()) }
    }

    async fn pass(seconds: u64) {
        advance(Duration::from_secs(seconds)).await;
    }

    #[tokio::test(start_paused = true)]
    async fn a_restart_costs_nothing_while_another_backend_has_the_history() {
        let (here, old) = (started_now(0), started_now(1));
        let freshness = Freshness::new();
        pass(60).await;
        let restarted = started_now(2);
        assert_eq!(freshness.after_restart(HERE, &[here, old, restarted]), None);
        assert_eq!(freshness.after_restart(HERE, &[here]), None);
        assert!(freshness.after_restart(HERE, &[here, restarted]).is_some());
        assert!(freshness.before_move(&restarted).is_some() && freshness.before_move(&old).is_none());
    }

    #[tokio::test(start_paused = true)]
    async fn a_side_watch_lasts_until_its_bookmark_is_sure_to_be_new_enough() {
        let mut freshness = Freshness::new();
        pass(60).await;
        let target = started_now(1);
        pass(1).await;
        assert_eq!(freshness.before_move(&target).unwrap().duration, Duration::from_secs(6));
        pass(30).await;
        let refresh = freshness.before_move(&target).unwrap();
        assert_eq!(refresh.duration, MIN_SIDE_WATCH);
        freshness.note_refresh(refresh);
        assert!(freshness.suits(&target));
    }

    #[tokio::test(start_paused = true)]
    async fn an_event_is_fresh_at_once_and_a_bookmark_only_after_etcds_next_report() {
        let (mut busy, mut quiet) = (Freshness::new(), Freshness::new());
        pass(60).await;
        let target = started_now(1);
        busy.note_event();
        quiet.note_bookmark();
        assert_eq!((busy.suits(&target), quiet.suits(&target)), (true, false));
        advance(BOOKMARK_LAG).await;
        quiet.note_bookmark();
        assert!(quiet.suits(&target));
    }
}
