//! Rebalances watches: after a backend has returned, evens out each resource's watches over the backends.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use crate::k8s::version::MinorVersion;
use crate::upstream::backend::{Backend, BackendId, BackendStatus};
use crate::upstream::timing::RECONCILE_INTERVAL;
use crate::work::{Command, Listed, Mobility, Topic};

/// How long after a return watches are rebalanced.
const WINDOW: Duration = Duration::from_secs(180);
/// From a return to the first plan.
const PLAN_DELAY: Duration = Duration::from_millis(500);
/// A watch may need a side watch before it can move. Until then it counts as moved, so that no other is sent for it.
const MOVE_TIMEOUT: Duration = Duration::from_secs(8);
/// After a move that failed, other watches are tried first.
const RETRY_DELAY: Duration = Duration::from_secs(16);
/// A plan reads every watch. So it is made for one second, or for a tick for each `WATCHES_PER_TICK` watches if that is
/// longer, up to five seconds.
const TICKS_PER_PLAN: RangeInclusive<usize> = 10..=50;
const WATCHES_PER_TICK: usize = 2000;

#[derive(Default)]
pub(crate) struct Rebalancer {
    queue: Vec<(Listed, BackendId)>,
    moves_per_tick: usize,
    next_plan: Option<Instant>,
}

/// A watch as the plan sees it. Backends are indices into the shares.
#[derive(Clone, Copy)]
struct PlacedWatch {
    topic: Topic,
    backend: usize,
    movable: bool,
}

#[derive(Clone, Copy)]
struct BackendShare {
    weight: u32,
    version: Option<MinorVersion>,
}

impl Rebalancer {
    pub(crate) async fn tick(
        &mut self,
        backends: &[(BackendStatus, Arc<Backend>)],
        watches: impl AsyncFnOnce() -> Vec<Listed>,
    ) {
        let returned = backends.iter().filter_map(|(status, _)| status.returned).max();
        let is_wanted = returned.is_some_and(|returned| (PLAN_DELAY..WINDOW).contains(&returned.elapsed()));
        if is_wanted && self.queue.is_empty() && self.next_plan.is_none_or(|next| next <= Instant::now()) {
            let watches = watches().await;
            let ticks = (watches.len() / WATCHES_PER_TICK).clamp(*TICKS_PER_PLAN.start(), *TICKS_PER_PLAN.end());
            self.next_plan = Some(Instant::now() + RECONCILE_INTERVAL * ticks as u32 / 2);
            self.fill_queue(backends, watches, ticks);
        }
        let rest = self.queue.len().saturating_sub(self.moves_per_tick);
        self.queue.drain(rest..).for_each(|(watch, to)| watch.send(Command::Rebalance(to)));
    }

    /// Plans the moves of the next `ticks`. In a second: 40, or a fiftieth of all watches, but no more than 200. Any
    /// slower, and the next restart of a rolling one would find more watches to move.
    fn fill_queue(&mut self, backends: &[(BackendStatus, Arc<Backend>)], watches: Vec<Listed>, ticks: usize) {
        let now = Instant::now();
        let mut ready: Vec<_> =
            backends.iter().filter(|(status, _)| status.is_in_service() && status.spared.is_none()).collect();
        if ready.iter().any(|(status, _)| !status.backup) {
            ready.retain(|(status, _)| !status.backup);
        }
        let place = |watch: Listed| {
            let home = match watch.told_to_go {
                Some((to, when)) if now - when < MOVE_TIMEOUT => to,
                _ => watch.backend,
            };
            let backend = ready.iter().position(|(_, backend)| backend.id == home)?;
            let has_rested = watch.told_to_go.is_none_or(|(_, when)| now - when >= RETRY_DELAY);
            let movable = has_rested && watch.mobility == Mobility::Always;
            Some((PlacedWatch { topic: watch.topic, backend, movable }, watch))
        };
        let (placed, watches): (Vec<_>, Vec<_>) = watches.into_iter().filter_map(place).unzip();
        let shares: Vec<_> = ready
            .iter()
            .map(|(status, _)| BackendShare { weight: status.weight, version: status.api_version() })
            .collect();
        self.moves_per_tick = (watches.len() / 500).clamp(4, 20);
        for (index, to) in plan(&placed, &shares, self.moves_per_tick * ticks) {
            self.queue.push((watches[index].clone(), ready[to].1.id));
        }
    }
}

/// At most `max_moves` pairs of an index into `watches` and the backend for it. Each move makes its resource more even,
/// or leaves it as it is and makes the totals more even, so the moves come to an end. None is to an older apiserver.
fn plan(watches: &[PlacedWatch], shares: &[BackendShare], max_moves: usize) -> Vec<(usize, usize)> {
    let mut totals = vec![0; shares.len()];
    let mut topics = BTreeMap::<Topic, Vec<u64>>::new();
    for watch in watches {
        totals[watch.backend] += 1;
        topics.entry(watch.topic).or_insert_with(|| vec![0; shares.len()])[watch.backend] += 1;
    }
    // What one more watch on a backend adds to the sum of count² / weight, which is least when shares match weights.
    let cost = |count: u64, backend: usize| (2 * count + 1) as f64 / f64::from(shares[backend].weight.max(1));
    let total_weight: u64 = shares.iter().map(|share| u64::from(share.weight)).sum();
    let mut moves = Vec::new();
    for (index, watch) in watches.iter().enumerate().filter(|(_, watch)| watch.movable) {
        if moves.len() == max_moves {
            break;
        }
        let Some(counts) = topics.get_mut(&watch.topic) else { continue };
        let from = watch.backend;
        // A backend that gave more than its excess would have to be filled up again.
        if counts[from] * total_weight <= counts.iter().sum::<u64>() * u64::from(shares[from].weight) {
            continue;
        }
        counts[from] -= 1;
        totals[from] -= 1;
        let price = |backend: usize| (cost(counts[backend], backend), cost(totals[backend], backend));
        let is_older = |other: usize| shares[other].version.is_some() && shares[other].version < shares[from].version;
        let to = (0..shares.len())
            .filter(|other| !is_older(*other))
            .fold(from, |best, other| if price(other) < price(best) { other } else { best });
        counts[to] += 1;
        totals[to] += 1;
        moves.extend((to != from).then_some((index, to)));
    }
    moves
}

#[cfg(test)]
mod tests {
    use super::*;

    fn shares(weights: &[u32]) -> Vec<BackendShare> {
        weights.iter().map(|weight| BackendShare { weight: *weight, version: None }).collect()
    }

    fn settle(mut watches: Vec<PlacedWatch>, weights: &[u32]) -> Vec<PlacedWatch> {
        for _ in 0..100 {
            let moves = plan(&watches, &shares(weights), 5);
            if moves.is_empty() {
                return watches;
            }
            moves.into_iter().for_each(|(index, to)| watches[index].backend = to);
        }
        panic!("the moves never end");
    }

    fn counts(watches: &[PlacedWatch], topic: Option<u64>) -> [usize; 3] {
        let of_topic = || {
            watches.iter().filter(|watch| topic.is_none_or(|topic| watch.topic == Topic::of("", &topic.to_string())))
        };
        [0, 1, 2].map(|backend| of_topic().filter(|watch| watch.backend == backend).count())
    }

    fn on(backend: usize, topic: u64, count: usize) -> Vec<PlacedWatch> {
        vec![PlacedWatch { topic: Topic::of("", &topic.to_string()), backend, movable: true }; count]
    }

    #[test]
    fn each_resource_is_spread_even_where_the_totals_already_are() {
        let watches = settle([on(0, 1, 6), on(1, 1, 6), on(2, 2, 6)].concat(), &[1, 1, 1]);
        assert_eq!((counts(&watches, Some(1)), counts(&watches, Some(2))), ([4, 4, 4], [2, 2, 2]));
    }

    #[test]
    fn a_returned_backend_is_filled_with_no_move_to_spare_in_whatever_order_the_watches_come() {
        let moves = plan(&[on(0, 1, 45), on(1, 1, 45)].concat(), &shares(&[1, 1, 1]), 90);
        assert_eq!(moves.iter().map(|(_, to)| *to).collect::<Vec<_>>(), [2; 30]);
    }

    #[test]
    fn lone_watches_are_spread_too() {
        assert_eq!(counts(&settle((0..9).flat_map(|topic| on(0, topic, 1)).collect(), &[1, 1, 1]), None), [3, 3, 3]);
    }

    #[test]
    fn shares_follow_weights() {
        assert_eq!(counts(&settle(on(0, 1, 40), &[1, 1, 2]), None), [10, 10, 20]);
    }

    #[test]
    fn an_even_pool_is_left_alone() {
        assert!(plan(&[on(0, 1, 2), on(1, 1, 1), on(2, 1, 1)].concat(), &shares(&[1, 1, 1]), 9).is_empty());
    }

    #[test]
    fn no_watch_is_moved_to_an_older_apiserver() {
        let share = |agent| BackendShare { weight: 1, version: MinorVersion::of_component(agent) };
        let shares = ["kubelet/v1.34", "kubelet/v1.33", "kubelet/v1.35"].map(share);
        let targets: Vec<_> = plan(&on(0, 1, 8), &shares, 9).into_iter().map(|(_, to)| to).collect();
        assert_eq!(targets, [2; 4]);
    }
}
