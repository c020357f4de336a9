//! Which backends may take a request, in order of preference. This is the only place that decides it: the balancer, the
//! retries, the mover, protection and readiness all ask here.
//!
//! `Backend::tier` says whether a backend may take it at all, and `Rank` orders those that may.

use std::cmp::Reverse;
use std::sync::Arc;

use super::backend::{Backend, BackendId, BackendState, BackendStatus};
use super::pool::Pool;
use super::process::FrontProxyVerdict;
use super::slow_start::{self, FULL_SHARE};
use crate::k8s::version::MinorVersion;

/// What a request needs of its backend.
#[derive(Clone, Default)]
pub(crate) struct PickHints {
    /// Only backends that believe our front-proxy headers will do.
    pub certified: bool,
    /// Backends that have been tried, and are not to be tried again.
    pub excluded: Vec<BackendId>,
    /// No backend of a worse tier will do.
    pub worst_tier: Option<Tier>,
    /// Backends that are ejected for failing such requests.
    pub failing: Vec<BackendId>,
    /// A backend that is older is taken only if no newer one is as fit.
    pub min_version: Option<MinorVersion>,
    /// Taken if it is as fit as any other.
    pub preferred: Option<BackendId>,
    /// Taken only if no other is as fit.
    pub avoided: Vec<BackendId>,
    /// The request's time will count, so it can be a spared backend's trial.
    pub is_timed: bool,
}

/// Why a backend may not take a request, even when no other can.
#[derive(PartialEq, Eq)]
pub(crate) enum Unfit {
    /// The operator has drained or removed it.
    Withdrawn,
    /// It was discovered, and has not shown that it is an apiserver of this cluster.
    Unverified,
    /// By `PickHints::excluded` or `worst_tier`.
    Excluded,
    /// Its front-proxy check has no verdict yet.
    Unchecked,
    /// It has failed its front-proxy check. The text has the cause and the fix.
    Refused(Arc<str>),
}

/// The best comes first. So when no backend is ready the others are tried: the probes may be what is broken.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Tier {
    pub(super) state: BackendState,
    is_backup: bool,
}

/// The best comes first, and each field only orders backends that are equal in those above it.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Rank {
    pub tier: Tier,
    /// Outlier detection has ejected it.
    pub is_spared: bool,
    /// Its version, up to the one that is asked for.
    pub version: Reverse<Option<MinorVersion>>,
    preference: Preference,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Preference {
    Preferred,
    Neutral,
    Avoided,
}

pub(super) struct Candidate<'a> {
    pub backend: &'a Arc<Backend>,
    pub rank: Rank,
    pub weight: i64,
    /// The percentage of its weight that slow start allows.
    pub share: i64,
    pub is_on_trial: bool,
}

impl Backend {
    pub(crate) fn tier(&self, status: &BackendStatus, hints: &PickHints) -> Result<Tier, Unfit> {
        let tier = Tier { state: status.probed, is_backup: status.backup };
        match &status.process.verdict {
            _ if status.is_withdrawn() => Err(Unfit::Withdrawn),
            _ if !status.is_verified() => Err(Unfit::Unverified),
            _ if hints.excluded.contains(&self.id) || hints.worst_tier.is_some_and(|worst| tier > worst) => {
                Err(Unfit::Excluded)
            }
            FrontProxyVerdict::Pending if hints.certified => Err(Unfit::Unchecked),
            FrontProxyVerdict::Refused(why) if hints.certified => Err(Unfit::Refused(why.clone())),
            _ => Ok(tier),
        }
    }
}

impl<'a> Candidate<'a> {
    fn new(backend: &'a Arc<Backend>, hints: &PickHints) -> Option<Self> {
        let status = backend.status.load();
        let tier = backend.tier(&status, hints).ok()?;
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
            rank: Rank { tier, is_spared, version, preference },
            weight: status.weight.into(),
            share: status.returned.map_or(FULL_SHARE, |returned| slow_start::share(returned.elapsed())),
        })
    }
}

/// The backends that may take the request, each with its rank.
pub(super) fn candidates<'a>(backends: &'a [Arc<Backend>], hints: &PickHints) -> Vec<Candidate<'a>> {
    let mut candidates: Vec<_> = backends.iter().filter_map(|backend| Candidate::new(backend, hints)).collect();
    // At most half are avoided, or each one could overload the next.
    for failing in &hints.failing {
        let Some(at) = candidates.iter().position(|one| one.backend.id == *failing) else { continue };
        let peers = || candidates.iter().filter(|one| one.rank.tier == candidates[at].rank.tier);
        let has_room = peers().filter(|one| one.rank.is_spared).count() < peers().count() / 2;
        candidates[at].rank.is_spared |= has_room;
    }
    // One that does not tell its version counts as the oldest, so it loses nothing while the others are alike.
    if let Some(oldest) = candidates.iter().filter_map(|candidate| candidate.rank.version.0).min() {
        candidates.iter_mut().for_each(|candidate| _ = candidate.rank.version.0.get_or_insert(oldest));
    }
    candidates
}

/// Leaves the candidates of the best rank.
pub(super) fn keep_best(candidates: &mut Vec<Candidate<'_>>) {
    let best = candidates.iter().map(|candidate| candidate.rank).min();
    candidates.retain(|candidate| Some(candidate.rank) == best);
}

impl Pool {
    pub(crate) fn has_candidate(&self, hints: &PickHints) -> bool {
        self.backends.load().iter().any(|backend| backend.tier(&backend.status.load(), hints).is_ok())
    }

    /// Whether a front-proxy check that is under way may yet give the request a backend. A silent backend may only be
    /// frozen, and its verdict comes back with it. A direct client would wait too.
    pub(crate) fn awaits_verdict(&self, hints: &PickHints) -> bool {
        self.backends.load().iter().any(|backend| {
            let status = backend.status.load();
            backend.tier(&status, hints) == Err(Unfit::Unchecked) && status.probed != BackendState::Draining
        })
    }

    /// The ready backends that share the work, outliers included: the backups only where no other is ready.
    pub(crate) fn serving(&self) -> Vec<Arc<Backend>> {
        let backends = self.backends.load();
        let candidates = candidates(&backends, &PickHints::default());
        let tiers = candidates.iter().map(|candidate| candidate.rank.tier);
        let best = tiers.min().filter(|tier| tier.state == BackendState::Ready);
        candidates.iter().filter(|one| Some(one.rank.tier) == best).map(|one| one.backend.clone()).collect()
    }

    pub(crate) fn has_backend_in_service(&self) -> bool {
        self.has_candidate(&PickHints { worst_tier: Some(Tier::READY), ..PickHints::default() })
    }

    /// Whether this backend is silent while another is ready. When none is, the probes may be what is broken.
    pub(super) fn has_lost(&self, backend: &Backend) -> bool {
        backend.probed() == BackendState::Unreachable && self.has_backend_in_service()
    }
}

impl Tier {
    const READY: Self = Self { state: BackendState::Ready, is_backup: true };

    /// For a search, which is not worth a wait for a backend in trouble, nor waking a backup.
    pub(crate) fn of_ready_peers(backend: &Backend) -> Self {
        Self { is_backup: backend.status.load().backup, ..Self::READY }
    }
}

impl Rank {
    /// What keeps a backend of this rank from being better, for the debug log.
    fn drawback(self, best: Self) -> Option<&'static str> {
        Some(match self {
            _ if self.tier.state != BackendState::Ready => self.tier.state.as_str(),
            _ if self.tier.is_backup => "a backup",
            Self { is_spared: true, .. } => "an outlier",
            _ if self.version != best.version => "an older version",
            Self { preference: Preference::Avoided, .. } => "avoided after a failure",
            _ if self.preference != best.preference => "the connection is pinned to another",
            _ => return None,
        })
    }
}

/// For the debug log: each backend that is unfit for the request or has a drawback, and which.
pub(super) fn drawbacks(backends: &[Arc<Backend>], hints: &PickHints) -> Option<String> {
    let candidates = candidates(backends, hints);
    let best = candidates.iter().map(|candidate| candidate.rank).min()?;
    let describe = |backend: &Arc<Backend>| {
        let why = match backend.tier(&backend.status.load(), hints) {
            Err(Unfit::Withdrawn) => "drained or removed",
            Err(Unfit::Unverified) => "not verified",
            Err(Unfit::Excluded) => "tried already, or not worth a search",
            Err(Unfit::Unchecked | Unfit::Refused(_)) => "has not passed the front-proxy check",
            Ok(_) => candidates.iter().find(|one| one.backend.id == backend.id)?.rank.drawback(best)?,
        };
        Some(format!("{}: {why}", backend.address))
    };
    Some(backends.iter().filter_map(describe).collect::<Vec<_>>().join("; ")).filter(|text| !text.is_empty())
}
