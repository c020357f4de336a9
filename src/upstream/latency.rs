//! How quickly a backend answers: counters that the workers raise, and that the outlier detector reads.

use std::fmt;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use tokio::time::Instant;

use crate::net::Guarded;

/// The upper end of the first bucket. Each later one is twice as wide, and the last has no end.
pub(super) const FIRST_BUCKET: Duration = Duration::from_micros(62_500);
pub(super) const BUCKETS: usize = 9;
/// From 250 ms.
pub(super) const FIRST_SLOW_BUCKET: usize = 3;

#[derive(Default)]
pub(crate) struct Latency {
    started: AtomicU64,
    answers: [AtomicU64; BUCKETS],
    /// Requests that ended early, which says nothing of how long an answer takes.
    ignored: AtomicU64,
    probes: Guarded<ProbeTimes>,
}

#[derive(Default)]
struct ProbeTimes {
    latest: [Duration; 2],
    running_since: Option<Instant>,
}

/// The counters at one moment.
#[derive(Clone, Copy, Default)]
pub(super) struct LatencyReading {
    pub started: u64,
    pub ended: u64,
    pub answers: [u64; BUCKETS],
    /// The quicker of the last two probes, or the age of one that is overdue.
    pub probe: Duration,
}

/// How much slower a backend is than the quickest other one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Slowness {
    pub(super) of_probes: bool,
    pub(super) at_least: Duration,
    pub(super) elsewhere: Duration,
}

impl Latency {
    /// Each call needs one of `note_end`.
    pub(crate) fn note_start(&self) {
        self.started.fetch_add(1, Relaxed);
    }

    /// Without `was_served`, it counts only if it was slow: a backend that fails quickly is not a quick one.
    pub(crate) fn note_end(&self, took: Duration, was_served: bool) {
        let bucket = bucket_of(took);
        if was_served || bucket >= FIRST_SLOW_BUCKET { &self.answers[bucket] } else { &self.ignored }
            .fetch_add(1, Relaxed);
    }

    pub(super) async fn time_probe<T>(&self, probe: impl Future<Output = T>) -> T {
        let started = Instant::now();
        self.probes.lock().running_since = Some(started);
        let result = probe.await;
        let mut probes = self.probes.lock();
        *probes = ProbeTimes { latest: [probes.latest[1], started.elapsed()], running_since: None };
        result
    }

    /// The times of an outage, and of the probe that ended it, say nothing of the backend's speed afterwards.
    pub(super) fn forget_probes(&self) {
        *self.probes.lock() = ProbeTimes::default();
    }

    pub(super) fn read(&self) -> LatencyReading {
        let answers = self.answers.each_ref().map(|count| count.load(Relaxed));
        let ProbeTimes { latest: [first, second], running_since } = *self.probes.lock();
        LatencyReading {
            ended: answers.iter().sum::<u64>() + self.ignored.load(Relaxed),
            started: self.started.load(Relaxed),
            answers,
            probe: first.min(second).max(running_since.map_or(Duration::ZERO, |since| since.elapsed())),
        }
    }
}

pub(super) fn bucket_of(took: Duration) -> usize {
    (1..BUCKETS).take_while(|bucket| took >= lower_end(*bucket)).count()
}

pub(super) fn lower_end(bucket: usize) -> Duration {
    FIRST_BUCKET * ((1 << bucket) / 2)
}

impl fmt::Display for Slowness {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let what = if self.of_probes { "its probes" } else { "most of its requests" };
        let [at_least, elsewhere] = [self.at_least, self.elsewhere].map(|time| time.as_secs_f64());
        write!(f, "{what} took at least {at_least:.2} s, and another backend's at most {elsewhere:.2} s")
    }
}
