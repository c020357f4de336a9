//! Load balancing among the backends that `eligibility` ranks first: weighted round-robin for short requests, and least
//! connections for streams.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::fence;

use super::backend::{Backend, BackendId, BackendState, InFlightGuard, WorkKind};
use super::eligibility::{Candidate, PickHints, candidates, drawbacks, keep_best};
use super::pool::Pool;
use super::slow_start::FULL_SHARE;

impl Pool {
    pub(crate) fn pick(&self, kind: WorkKind, hints: &PickHints) -> Option<InFlightGuard> {
        self.pick_among(kind, hints, |_| true)
    }

    /// Picks as `pick` does, if one of the fittest backends has room. A less fit one is not taken for having room.
    pub(super) fn pick_among(
        &self,
        kind: WorkKind,
        hints: &PickHints,
        has_room: impl Fn(BackendId) -> bool,
    ) -> Option<InFlightGuard> {
        let _turn = (kind != WorkKind::Request).then(|| self.placing.lock());
        loop {
            let backends = self.backends.load();
            let (backend, why, among) = choose(&backends, kind, hints, &has_room)?;
            let in_flight = InFlightGuard::new(backend.clone(), kind);
            // A drain marks the backend and then counts its work. So either it counts this, or this sees its mark.
            fence(SeqCst);
            if !backend.status.load().is_withdrawn() {
                let drawbacks = || drawbacks(&backends, hints);
                tracing::debug!(backend = %backend.address, why, among, drawbacks = drawbacks(), "backend picked");
                return Some(in_flight);
            }
        }
    }

    /// The ready backends that a watch could move to. First comes the one that a new watch would get, and then the
    /// longest ready, which have the longest history.
    pub(crate) fn watch_targets(&self, hints: &PickHints) -> Vec<Arc<Backend>> {
        let backends = self.backends.load();
        let first = choose(&backends, WorkKind::Watch, hints, |_| true).map(|(backend, ..)| backend.id);
        let mut ready = candidates(&backends, hints);
        ready.retain(|candidate| candidate.rank.tier.state == BackendState::Ready);
        ready.sort_by_cached_key(|Candidate { backend, rank, .. }| {
            (Some(backend.id) != first, rank.tier, rank.is_spared, rank.version, backend.status.load().since)
        });
        ready.into_iter().map(|candidate| candidate.backend.clone()).collect()
    }
}

/// The backend, by which rule it won, and among how many of its rank.
fn choose<'a>(
    backends: &'a [Arc<Backend>],
    kind: WorkKind,
    hints: &PickHints,
    has_room: impl Fn(BackendId) -> bool,
) -> Option<(&'a Arc<Backend>, &'static str, usize)> {
    let mut candidates = candidates(backends, hints);
    keep_best(&mut candidates);
    candidates.retain(|candidate| has_room(candidate.backend.id));
    let among = candidates.len();
    // A backend that refuses streams has the fewest, and must not get more for that.
    let by_load = kind != WorkKind::Request && !candidates.iter().any(|one| one.backend.refuses_streams.load(Relaxed));
    if by_load {
        keep_least_loaded(&mut candidates);
    }
    let winner = round_robin(&candidates)?;
    if winner.is_on_trial {
        winner.backend.status.edit().wants_trial = false;
    }
    Some((winner.backend, if by_load { "fewest streams" } else { "round-robin" }, among))
}

fn keep_least_loaded(candidates: &mut Vec<Candidate<'_>>) {
    // A returned backend has the fewest by far, so it must sit some picks out, or it would get them all.
    if candidates.iter().any(|candidate| candidate.share == FULL_SHARE) {
        candidates.retain(|candidate| fastrand::i64(0..FULL_SHARE) < candidate.share);
    }
    // Streams end on other threads meanwhile, so each count is read once.
    let loads: Vec<_> =
        candidates.iter().map(|one| ((one.backend.open_streams() as i64) << 20) / one.weight.max(1)).collect();
    let least = loads.iter().min();
    let mut loads = loads.iter();
    candidates.retain(|_| loads.next() == least);
}

/// Smooth weighted round-robin: each candidate's current weight grows by its weight, and the highest wins and is
/// lowered by their sum.
fn round_robin<'a, 'b>(candidates: &'b [Candidate<'a>]) -> Option<&'b Candidate<'a>> {
    let weight = |candidate: &Candidate<'_>| candidate.weight * candidate.share;
    let raise = |one: &&Candidate<'_>| one.backend.current_weight.fetch_add(weight(one), Relaxed) + weight(one);
    let winner = candidates.iter().rev().max_by_key(raise)?;
    winner.backend.current_weight.fetch_sub(candidates.iter().map(weight).sum(), Relaxed);
    Some(winner)
}
