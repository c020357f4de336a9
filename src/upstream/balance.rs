//! Load balancing: weighted round-robin for short requests, and least connections for streams.

use std::cmp::Reverse;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::fence;

use super::backend::{Backend, BackendId, BackendState, FrontProxyVerdict, InFlightGuard, WorkKind};
use super::pool::Pool;
use super::slow_start::{self, FULL_SHARE};
use crate::k8s::version::MinorVersion;

#[derive(Default)]
pub(crate) struct PickHints {
    /// Only backends that believe our front-proxy headers will do.
    pub certified: bool,
    /// Taken if it is as fit as any other.
    pub preferred: Option<BackendId>,
    /// Taken only if no other is as fit.
    pub avoided: Vec<BackendId>,
    pub excluded: Vec<BackendId>,
    /// A backend that is older is taken only if no newer one is as fit.
    pub min_version: Option<MinorVersion>,
    /// Its time will count, so it can be a spared backend's trial.
    pub is_timed: bool,
}

struct Candidate<'a> {
    backend: &'a Arc<Backend>,
    rank: Rank,
    weight: i64,
    /// The percentage of its weight that slow start allows.
    share: i64,
    is_on_trial: bool,
}

/// Only the candidates with the lowest rank take part in a pick.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Rank {
    state: BackendState,
    backup: bool,
    is_spared: bool,
    /// Its version, up to the one that is asked for.
    version: Reverse<Option<MinorVersion>>,
    preference: Preference,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Preference {
    Preferred,
    Neutral,
    Avoided,
}

impl Pool {
    /// When no backend is ready, the others are tried, since the probes may be what is broken.
    pub(crate) fn pick(&self, kind: WorkKind, hints: &PickHints) -> Option<InFlightGuard> {
        self.pick_among(kind, hints, |_| true)
    }

    /// The same, if one of the fittest backends has room. A less fit one is not taken for having room.
    pub(super) fn pick_among(
        &self,
        kind: WorkKind,
        hints: &PickHints,
        has_room: impl Fn(BackendId) -> bool,
    ) -> Option<InFlightGuard> {
        let _turn = (kind != WorkKind::Request).then(|| self.placing.lock());
        loop {
            let backends = self.backends.load();
            let (backend, rank, among) = choose(&backends, kind, hints, &has_room)?;
            let in_flight = InFlightGuard::new(backend.clone(), kind);
            // A drain marks the backend and then counts its work. So either it counts this, or this sees its mark.
            fence(SeqCst);
            if !backend.status.load().is_withdrawn() {
                tracing::debug!(backend = %backend.address, why = rank.reason(kind, hints), among, "backend picked");
                return Some(in_flight);
            }
        }
    }

    pub(crate) fn has_candidate(&self, hints: &PickHints) -> bool {
        self.backends.load().iter().any(|backend| Candidate::new(backend, hints).is_some())
    }

    /// The ready backends that a watch could move to. First comes the one that a new watch would get, and then the
    /// longest ready, which have the longest history.
    pub(crate) fn watch_targets(&self, hints: &PickHints) -> Vec<Arc<Backend>> {
        let backends = self.backends.load();
        let first = choose(&backends, WorkKind::Watch, hints, |_| true).map(|(backend, ..)| backend.id);
        let mut ready = candidates(&backends, hints);
        ready.retain(|candidate| candidate.rank.state == BackendState::Ready);
        ready.sort_by_cached_key(|Candidate { backend, rank, .. }| {
            (Some(backend.id) != first, rank.backup, rank.is_spared, rank.version, backend.status.load().since)
        });
        ready.into_iter().map(|candidate| candidate.backend.clone()).collect()
    }
}

/// The backend, its rank, and how many had that rank.
fn choose<'a>(
    backends: &'a [Arc<Backend>],
    kind: WorkKind,
    hints: &PickHints,
    has_room: impl Fn(BackendId) -> bool,
) -> Option<(&'a Arc<Backend>, Rank, usize)> {
    let mut candidates = candidates(backends, hints);
    let best = candidates.iter().map(|candidate| candidate.rank).min()?;
    candidates.retain(|candidate| candidate.rank == best && has_room(candidate.backend.id));
    let among = candidates.len();
    if kind != WorkKind::Request {
        keep_least_loaded(&mut candidates);
    }
    let winner = round_robin(&candidates)?;
    if winner.is_on_trial {
        winner.backend.status.edit().wants_trial = false;
    }
    Some((winner.backend, best, among))
}

fn candidates<'a>(backends: &'a [Arc<Backend>], hints: &PickHints) -> Vec<Candidate<'a>> {
    let mut candidates: Vec<_> = backends.iter().filter_map(|backend| Candidate::new(backend, hints)).collect();
    // One that does not tell its version counts as the oldest, so it loses nothing while the others are alike.
    if let Some(oldest) = candidates.iter().filter_map(|candidate| candidate.rank.version.0).min() {
        candidates.iter_mut().for_each(|candidate| _ = candidate.rank.version.0.get_or_insert(oldest));
    }
    candidates
}

impl<'a> Candidate<'a> {
    fn new(backend: &'a Arc<Backend>, hints: &PickHints) -> Option<Self> {
        let status = backend.status.load();
        let unfit = status.is_withdrawn() || hints.certified && status.verdict != FrontProxyVerdict::Accepted;
        if unfit || !status.is_verified() || hints.excluded.contains(&backend.id) {
            return None;
        }
        let preference = match backend.id {
            id if hints.avoided.contains(&id) => Preference::Avoided,
            id if Some(id) == hints.preferred => Preference::Preferred,
            _ => Preference::Neutral,
        };
        let is_on_trial = status.wants_trial && hints.is_timed;
        let is_spared = status.spared.is_some() && !is_on_trial;
        let version = Reverse(status.api_version().min(hints.min_version));
        Some(Self {
            backend,
            is_on_trial,
            rank: Rank { state: status.probed, backup: status.backup, is_spared, version, preference },
            weight: status.weight.into(),
            share: status.returned.map_or(FULL_SHARE, |returned| slow_start::share(returned.elapsed())),
        })
    }
}

impl Rank {
    fn reason(self, kind: WorkKind, hints: &PickHints) -> &'static str {
        match self {
            Self { state, .. } if state != BackendState::Ready => "no backend is ready, so the others are tried",
            Self { backup: true, .. } => "only backups are left",
            Self { is_spared: true, .. } => "only slow ones are left",
            Self { preference: Preference::Preferred, .. } => "the connection is pinned to it",
            Self { preference: Preference::Avoided, .. } => "no other is left",
            _ if hints.min_version == Some(MinorVersion::NEWEST) => "among the newest",
            _ if kind == WorkKind::Request => "round-robin",
            _ => "fewest streams",
        }
    }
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
