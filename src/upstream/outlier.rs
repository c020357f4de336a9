//! Outlier detection by latency: ejects ("spares") a backend that is ready but far slower than another, and finds out when it has recovered.
//!
//! Round-robin gives all backends the same mix of requests, so their times compare. Slowness is always relative, so a
//! cluster that is slow as a whole has no outlier. At most half of the backends are spared, or each one spared could
//! overload the next. This is a state machine with no I/O and no clock of its own.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use tokio::time::Instant;

use super::backend::BackendId;
use super::latency::{BUCKETS, FIRST_BUCKET, FIRST_SLOW_BUCKET, LatencyReading, Slowness, bucket_of, lower_end};
use super::timing::{LATENCY_HALF_LIFE, SLOW_EJECTION, SLOW_FOR, SLOW_RELAPSE, TRIAL_TIMEOUT};
use crate::pacing::Backoff;

/// Slow is this many times what the quickest other backend takes, and so never less than 250 ms.
const RATIO: u32 = 4;
/// Answers count for less as later ones come, so that no more than this many count together.
const MAX_ANSWERS: f64 = 32.0;
/// One or two slow answers can be chance. Three count a little under three, since they lose weight as they age.
const MIN_SLOW_ANSWERS: f64 = 2.5;
const TRIALS_TO_PASS: u64 = 3;

#[derive(Default)]
pub(super) struct OutlierDetector(BTreeMap<BackendId, Tracked>);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum OutlierChange {
    Spare(Slowness),
    /// Let one client's request through.
    OfferTrial,
    Restore,
}

struct Tracked {
    ticked: Instant,
    reading: LatencyReading,
    /// How many requests had started by each recent tick, the latest first.
    starts: VecDeque<(Instant, u64)>,
    recent: [f64; BUCKETS],
    /// Since the tick before.
    fresh: [u64; BUCKETS],
    /// The present wait before a trial, and those that follow.
    pause: Duration,
    pauses: Backoff,
    restored: Option<Instant>,
    phase: OutlierPhase,
}

#[derive(Clone, Copy)]
enum OutlierPhase {
    Prompt,
    Slow { since: Instant },
    Spared(Trials),
}

#[derive(Clone, Copy)]
struct Trials {
    due: Instant,
    /// How many requests had started when the open one was offered.
    offered_at: Option<u64>,
    passed: u64,
}

/// What the quickest other backend takes at most.
#[derive(Clone, Copy)]
struct Baseline {
    probe: Duration,
    /// `None` where no other has had requests lately.
    request: Option<Duration>,
}

impl OutlierDetector {
    /// To be called about ten times a second, with the backends that share the work. Any other is forgotten.
    pub(super) fn tick(
        &mut self,
        now: Instant,
        readings: &[(BackendId, LatencyReading)],
    ) -> Vec<(BackendId, OutlierChange)> {
        self.0.retain(|id, _| readings.iter().any(|(present, _)| present == id));
        for &(id, reading) in readings {
            self.0.entry(id).or_insert_with(|| Tracked::new(now, reading)).absorb(now, reading);
        }
        let speeds = self.0.iter().filter(|(_, tracked)| !tracked.is_spared());
        let speeds: Vec<_> = speeds.map(|(id, tracked)| (*id, tracked.reading.probe, tracked.mostly_under())).collect();
        let (mut spared, max_spared) = (self.0.len() - speeds.len(), self.0.len() / 2);
        let mut changes = Vec::new();
        for (id, tracked) in &mut self.0 {
            let others = || speeds.iter().filter(|(other, ..)| other != id);
            let request = others().filter_map(|(.., request)| *request).min();
            let probe = others().map(|(_, probe, _)| FIRST_BUCKET.max(*probe)).min();
            let change = match (tracked.phase, probe.map(|probe| Baseline { probe, request })) {
                (OutlierPhase::Spared(trials), Some(baseline)) if spared <= max_spared => {
                    tracked.try_out(now, trials, baseline)
                }
                (OutlierPhase::Spared(_), _) => Some(tracked.restore(now)),
                (_, baseline) => tracked.judge(now, baseline, spared < max_spared),
            };
            spared += usize::from(matches!(change, Some(OutlierChange::Spare(_))));
            spared -= usize::from(change == Some(OutlierChange::Restore));
            changes.extend(change.map(|change| (*id, change)));
        }
        changes
    }
}

impl Tracked {
    fn new(now: Instant, reading: LatencyReading) -> Self {
        Self {
            ticked: now,
            reading,
            starts: VecDeque::new(),
            recent: [0.0; BUCKETS],
            fresh: [0; BUCKETS],
            pause: Duration::ZERO,
            pauses: SLOW_EJECTION,
            restored: None,
            phase: OutlierPhase::Prompt,
        }
    }

    fn is_spared(&self) -> bool {
        matches!(self.phase, OutlierPhase::Spared(_))
    }

    fn absorb(&mut self, now: Instant, reading: LatencyReading) {
        let fade = LATENCY_HALF_LIFE.weight_at(now - self.ticked);
        self.fresh = std::array::from_fn(|bucket| reading.answers[bucket] - self.reading.answers[bucket]);
        self.recent = std::array::from_fn(|bucket| self.recent[bucket] * fade + self.fresh[bucket] as f64);
        let excess = (self.recent.iter().sum::<f64>() / MAX_ANSWERS).max(1.0);
        self.recent = self.recent.map(|count| count / excess);
        (self.ticked, self.reading) = (now, reading);
        self.starts.push_front((now, reading.started));
        self.starts.truncate(1 + self.starts.partition_point(|(when, _)| now - *when < lower_end(BUCKETS - 1)));
    }

    /// At least this many requests have waited for as long as this bucket's, and still do. It takes no timer.
    fn overdue(&self, bucket: usize) -> u64 {
        let age = lower_end(bucket.max(FIRST_SLOW_BUCKET));
        let earlier = self.starts.iter().find(|(when, _)| self.ticked - *when >= age);
        earlier.map_or(0, |(_, started)| started.saturating_sub(self.reading.ended))
    }

    /// Recent and overdue requests in this bucket or a later one.
    fn count_from(&self, bucket: usize) -> f64 {
        self.recent[bucket..].iter().sum::<f64>() + self.overdue(bucket) as f64
    }

    /// What half of its requests take at least.
    fn mostly_over(&self) -> Duration {
        let half = (self.count_from(0) / 2.0).max(MIN_SLOW_ANSWERS);
        lower_end((1..BUCKETS).take_while(|bucket| self.count_from(*bucket) >= half).count())
    }

    /// What three quarters take at most. The gap to a half keeps chance from making an outlier.
    fn mostly_under(&self) -> Option<Duration> {
        let all = self.count_from(0);
        let bucket = (1..BUCKETS).find(|bucket| self.count_from(*bucket) <= all / 4.0).unwrap_or(BUCKETS);
        (all >= 1.0).then(|| lower_end(bucket))
    }

    fn slowness(&self, baseline: Baseline) -> Option<Slowness> {
        let probes = Slowness { of_probes: true, at_least: self.reading.probe, elsewhere: baseline.probe };
        let requests =
            baseline.request.map(|elsewhere| Slowness { of_probes: false, at_least: self.mostly_over(), elsewhere });
        requests.into_iter().chain([probes]).find(|found| found.at_least >= RATIO * found.elsewhere)
    }

    fn judge(&mut self, now: Instant, baseline: Option<Baseline>, may_spare: bool) -> Option<OutlierChange> {
        match (baseline.and_then(|baseline| self.slowness(baseline)), self.phase) {
            (None, _) => self.phase = OutlierPhase::Prompt,
            (Some(slowness), OutlierPhase::Slow { since }) if may_spare && now - since >= SLOW_FOR => {
                if self.restored.is_none_or(|restored| now - restored >= SLOW_RELAPSE) {
                    self.pauses = SLOW_EJECTION;
                }
                self.pause = self.pauses.next_pause();
                self.phase = OutlierPhase::Spared(Trials { due: now + self.pause, offered_at: None, passed: 0 });
                return Some(OutlierChange::Spare(slowness));
            }
            (Some(_), OutlierPhase::Prompt) => self.phase = OutlierPhase::Slow { since: now },
            (Some(_), _) => {}
        }
        None
    }

    /// Probes come first, since they cost no client anything. Then single requests show whether it is quick again.
    fn try_out(&mut self, now: Instant, mut trials: Trials, baseline: Baseline) -> Option<OutlierChange> {
        let first_slow = baseline.request.map_or(BUCKETS, |elsewhere| bucket_of(RATIO * elsewhere));
        let (prompt, slow) = self.fresh.split_at(first_slow);
        let (prompt, slow) = (prompt.iter().sum::<u64>(), slow.iter().sum::<u64>());
        if slow > 0 || self.reading.probe >= RATIO * baseline.probe {
            if trials.offered_at.is_some() {
                self.pause = self.pauses.next_pause();
            }
            trials = Trials { due: now + self.pause, offered_at: None, passed: 0 };
        } else if prompt > 0 && trials.offered_at.is_some() {
            trials = Trials { due: now, offered_at: None, passed: trials.passed + prompt };
        }
        let is_due =
            now >= trials.due && (self.overdue(0) == 0 || trials.passed > 0 || now >= trials.due + TRIAL_TIMEOUT);
        let has_no_taker = baseline.request.is_none() || trials.offered_at == Some(self.reading.started);
        if trials.passed >= TRIALS_TO_PASS || is_due && has_no_taker {
            return Some(self.restore(now));
        }
        if is_due {
            (trials.due, trials.offered_at) = (now + TRIAL_TIMEOUT, Some(self.reading.started));
        }
        self.phase = OutlierPhase::Spared(trials);
        is_due.then_some(OutlierChange::OfferTrial)
    }

    fn restore(&mut self, now: Instant) -> OutlierChange {
        (self.phase, self.restored, self.recent) = (OutlierPhase::Prompt, Some(now), [0.0; BUCKETS]);
        OutlierChange::Restore
    }
}

#[cfg(test)]
mod tests;
