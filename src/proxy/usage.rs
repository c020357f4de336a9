//! The one record of what a request uses. `apilb top` and protection both read its backend time from here.

use std::time::{Duration, Instant};

use crate::telemetry::clients::Traffic;
use crate::upstream::Read;

/// Only a streaming list marks the end of a watch's initial events. For any other watch, a pause does.
const PAUSE: Duration = Duration::from_millis(250);
/// A watch's initial events may take this long to begin. Later, they go on only while each sample finds `BULK_BYTES`.
const SLOW_START: Duration = Duration::from_secs(3);
const BULK_BYTES: u64 = 32 * 1024;
/// No watch has initial events for longer than an apiserver allows a list.
const MAX_INITIAL_EVENTS: Duration = Duration::from_mins(1);

pub(crate) struct Usage {
    phase: Phase,
    /// Its time is counted up to here.
    counted_until: Instant,
    /// What is still to be charged to its client.
    pub uncharged: Traffic,
}

enum Phase {
    Waiting,
    /// A backend is working on it. This is boxed, since a stream spends hours in the next phase.
    Busy(Box<Work>),
    /// Only its bytes count.
    Streaming,
}

struct Work {
    since: Instant,
    /// Present once a watch's response has begun: when it last brought something.
    last_chunk: Option<Instant>,
    has_data: bool,
    /// Present where protection follows it.
    read: Option<Read>,
}

impl Usage {
    pub(crate) fn new(now: Instant) -> Self {
        Self { phase: Phase::Waiting, counted_until: now, uncharged: Traffic { requests: 1.0, ..Traffic::default() } }
    }

    pub(crate) fn start_work(&mut self, now: Instant, read: Option<Read>) {
        self.enter(now, Phase::Busy(Box::new(Work { since: now, last_chunk: None, has_data: false, read })));
    }

    /// From here on, a watch is busy only up to its latest chunk.
    pub(crate) fn start_initial_events(&mut self, now: Instant) {
        if let Phase::Busy(work) = &mut self.phase {
            work.last_chunk = Some(now);
        }
    }

    /// Returns the read that has ended, and its backend time. Unless it `is_last`, the request waits for another backend.
    pub(crate) fn end_work(&mut self, now: Instant, is_last: bool) -> Option<(Read, Duration)> {
        let Phase::Busy(work) = self.enter(now, if is_last { Phase::Streaming } else { Phase::Waiting }) else {
            return None;
        };
        let took = work.took(now);
        Some((work.read?, took))
    }

    /// The read that is under way, and its backend time so far.
    pub(crate) fn read(&self, now: Instant) -> Option<(&Read, Duration)> {
        let Phase::Busy(work) = &self.phase else { return None };
        Some((work.read.as_ref()?, work.took(now)))
    }

    pub(crate) fn add_bytes(&mut self, bytes: u64, now: impl FnOnce() -> Instant) {
        self.uncharged.bytes += bytes as f64;
        if let Phase::Busy(work) = &mut self.phase {
            (work.last_chunk, work.has_data) = (work.last_chunk.map(|_| now()), true);
        }
    }

    /// Whether it uses something even while no bytes flow.
    pub(crate) fn is_busy(&self) -> bool {
        !matches!(self.phase, Phase::Streaming)
    }

    /// At a sample, and before `take`: if a watch's initial events are over, whether there were any.
    pub(crate) fn end_of_initial_events(&self, now: Instant) -> Option<bool> {
        let Phase::Busy(work) = &self.phase else { return None };
        let Work { since, last_chunk: Some(last_chunk), has_data, .. } = **work else { return None };
        let patience = if self.uncharged.bytes < BULK_BYTES as f64 { SLOW_START } else { MAX_INITIAL_EVENTS };
        (has_data && now - last_chunk >= PAUSE || now - since >= patience).then_some(has_data)
    }

    pub(crate) fn take(&mut self, now: Instant) -> Traffic {
        self.count(now);
        std::mem::take(&mut self.uncharged)
    }

    fn enter(&mut self, now: Instant, phase: Phase) -> Phase {
        self.count(now);
        self.counted_until = now;
        std::mem::replace(&mut self.phase, phase)
    }

    fn count(&mut self, now: Instant) {
        let (seconds, until) = match &self.phase {
            Phase::Waiting => (&mut self.uncharged.waiting_seconds, now),
            Phase::Busy(work) => (&mut self.uncharged.backend_seconds, work.last_chunk.unwrap_or(now)),
            Phase::Streaming => return,
        };
        *seconds += (until - self.counted_until).as_secs_f64();
        self.counted_until = self.counted_until.max(until);
    }
}

impl Work {
    fn took(&self, now: Instant) -> Duration {
        self.last_chunk.unwrap_or(now) - self.since
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn clock() -> impl Fn(f64) -> Instant {
        let start = Instant::now();
        move |seconds| start + Duration::from_secs_f64(seconds)
    }

    #[test]
    fn each_second_is_charged_once_as_waiting_or_as_backend_time() {
        let at = clock();
        let mut usage = Usage::new(at(0.0));
        let parts = |traffic: Traffic| (traffic.requests, traffic.waiting_seconds, traffic.backend_seconds);
        assert_eq!(parts(usage.take(at(1.0))), (1.0, 1.0, 0.0));
        usage.start_work(at(1.25), None);
        assert_eq!(parts(usage.take(at(2.0))), (0.0, 0.25, 0.75));
        usage.end_work(at(2.5), true);
        assert_eq!(parts(usage.take(at(3.0))), (0.0, 0.0, 0.5));
    }

    #[test]
    fn a_watch_is_busy_until_its_initial_events_pause_even_if_they_begin_late() {
        let at = clock();
        let mut usage = Usage::new(at(0.0));
        usage.start_work(at(0.0), None);
        usage.start_initial_events(at(0.25));
        assert_eq!((usage.end_of_initial_events(at(1.0)), usage.take(at(1.0)).backend_seconds), (None, 0.25));
        usage.add_bytes(100, || at(1.875));
        assert_eq!((usage.end_of_initial_events(at(2.0)), usage.take(at(2.0)).backend_seconds), (None, 1.625));
        assert_eq!((usage.end_of_initial_events(at(2.5)), usage.take(at(2.5)).backend_seconds), (Some(true), 0.0));
    }
}
