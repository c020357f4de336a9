//! Whether costly reads have filled a backend's cores, judged by the share of its probes that are late.
//!
//! Go's scheduler serves a small request soon even with every core taken. Behind 2 large lists or 24, a real apiserver
//! answers about two probes in three some milliseconds late, and the rest on time. So neither the size of the delay nor
//! CoDel's minimum tells of the load. The share does, and like the minimum it is not moved by a few late probes.

use std::time::Duration;

use tokio::time::Instant;

use crate::pacing::HalfLife;

/// A backend is in distress while half of this many probes are late.
const PROBES: u32 = 12;
/// A probe is late past this many times the baseline plus `SCHEDULING`, and past what an idle backend's usually take.
const TOLERANCE: f64 = 1.5;
/// What scheduling adds on a machine with time to spare.
const SCHEDULING: Duration = Duration::from_millis(2);
/// A probe that takes longer has waited for something, such as etcd, and says nothing of what is usual.
const MAX_USUAL: Duration = Duration::from_millis(50);
/// The usual time's factors for a slower and a quicker probe, which balance where one in six is slower. They are small,
/// so that some seconds of other work do not make a full backend seem normal.
const USUAL_STEPS: (f64, f64) = (1.1, 0.98);
/// The baseline rises to the quickest probe of this long with hardly any costly reads: they cannot have caused that.
const BASELINE_INTERVAL: Duration = Duration::from_millis(1500);
/// With a baseline below this, a handshake delays nothing noticeably.
const NEAR: Duration = Duration::from_millis(10);
/// Of the slowest probe. One probe a second asks etcd, and the apiserver answers the others from memory.
const PEAK: HalfLife = HalfLife(Duration::from_secs(2));

/// What costly reads a backend has.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Load {
    /// Hardly any, and none waits.
    Idle,
    /// Hardly any, since the limit holds the others back.
    Least,
    More,
}

pub(super) struct Distress {
    /// What a probe takes at best.
    baseline: Duration,
    /// What most probes take at most while the backend has no costly reads.
    usual: Duration,
    /// Its first probes with no costly reads, which give `usual` a start. Stepping there would take half a minute, and
    /// clients send their largest burst just after apilb has started.
    first_probes: Vec<Duration>,
    is_calibrating: bool,
    /// Since when the backend has had hardly any costly reads, and its quickest probe since.
    unloaded: Option<(Instant, Duration)>,
    /// A bit for each of the last probes, the latest lowest.
    late: u16,
    peak: (Instant, Duration),
}

impl Distress {
    pub(super) fn new(now: Instant) -> Self {
        let (first_probes, is_calibrating, unloaded, late) = Default::default();
        let (baseline, peak) = (Duration::MAX, (now, Duration::ZERO));
        Self { baseline, usual: SCHEDULING, first_probes, is_calibrating, unloaded, late, peak }
    }

    pub(super) fn is_present(&self) -> bool {
        (self.late % (1 << PROBES)).count_ones() >= PROBES / 2
    }

    /// The first sign of distress: the latest probe was late, or two of the three before it.
    pub(super) fn is_suspected(&self) -> bool {
        self.late & 1 == 1 || (self.late & 0b1110).count_ones() >= 2
    }

    /// Whether the next probe would add to `first_probes`.
    pub(super) fn is_calibrating(&self) -> bool {
        self.is_calibrating
    }

    pub(super) fn is_near(&self) -> bool {
        self.baseline < NEAR
    }

    /// The most that a request with little to do takes now.
    pub(super) fn slowest_probe(&self, now: Instant) -> Duration {
        self.peak.1.mul_f64(PEAK.weight_at(now - self.peak.0))
    }

    /// `took` is `None` for a probe that failed, which lists are not blamed for.
    pub(super) fn note_probe(&mut self, now: Instant, took: Option<Duration>, load: Load) {
        let is_late = took.is_some_and(|took| self.is_late(now, took, load));
        self.late = if load == Load::Idle { 0 } else { self.late << 1 | u16::from(is_late) };
        self.is_calibrating = took.is_some_and(|took| load == Load::Idle && self.calibrate(took));
    }

    /// Jitter is taken to reach as far above the median as below it. Other work on the machine hardly moves the median.
    /// Returns whether more probes are needed.
    fn calibrate(&mut self, took: Duration) -> bool {
        let probes = &mut self.first_probes;
        let missing = PROBES as usize - probes.len();
        probes.extend((missing > 0).then_some(took));
        if missing == 1 {
            probes.sort();
            self.usual = (2 * probes[probes.len() / 2] - probes[0]).clamp(SCHEDULING, MAX_USUAL);
        }
        missing > 1
    }

    /// For a costly read that was taken for a quick one, and so is in no count.
    pub(super) fn note_hidden_load(&mut self) {
        self.unloaded = None;
    }

    fn is_late(&mut self, now: Instant, took: Duration, load: Load) -> bool {
        self.peak = (now, self.slowest_probe(now).max(took));
        self.baseline = self.baseline.min(took);
        let (since, quickest) = self.unloaded.map_or((now, took), |(since, quickest)| (since, quickest.min(took)));
        self.unloaded = (load != Load::More).then_some((since, quickest));
        if self.unloaded.is_some() && now - since >= BASELINE_INTERVAL {
            (self.baseline, self.unloaded) = (quickest, Some((now, took)));
        }
        if load == Load::Idle && took <= MAX_USUAL {
            let step = if took > self.usual { USUAL_STEPS.0 } else { USUAL_STEPS.1 };
            self.usual = self.usual.mul_f64(step).max(SCHEDULING);
        }
        took > self.usual.max(self.baseline.mul_f64(TOLERANCE) + SCHEDULING)
    }
}
