//! One backend's limit on costly reads in flight, by BIC (Xu, Harfoush and Rhee, "Binary Increase Congestion Control for
//! Fast Long-Distance Networks", 2004).
//!
//! Distress cuts the limit. It then returns towards the size at which that happened, by half the distance in each round,
//! and goes past it by steps that double. With no such size, that is slow start. A round is a fixed time and not a round
//! trip, since a list that takes a second on an idle apiserver says nothing of its capacity.

use std::time::Duration;

use tokio::time::Instant;

/// A burst of hundreds is let in within half a second, and yet a few probes come back between two doublings.
const ROUND: Duration = Duration::from_millis(50);
/// Each cut doubles the round up to this, since lists that first wait for etcd show their load late.
const MAX_ROUND: Duration = Duration::from_millis(200);
/// Between cuts, so that some lists can end, and probes can show what the last cut did.
const CUT_INTERVAL: Duration = Duration::from_millis(600);
/// A limit that has not been reached for this long proves nothing, and restarts from what is in use (as in RFC 7661).
const RESTART_AFTER: Duration = Duration::from_secs(1);
/// What a cut takes off, as in CUBIC (RFC 9438).
const BETA: f64 = 0.3;
/// The paper's `S_min`, as a share of the size that caused distress. From it, that size doubles in six rounds.
const MIN_STEP: f64 = 1.0 / 32.0;
/// A flood's first lists run before any probe can show their load, and others wait longest then.
const INITIAL_LIMIT: usize = 1;

pub(super) struct Bic {
    window: f64,
    /// The window at the last distress, or 0.
    max_window: f64,
    /// When the present round began. `None` while the limit may not grow.
    round: Option<Instant>,
    round_time: Duration,
    last_cut: Option<Instant>,
    last_needed: Instant,
}

impl Bic {
    pub(super) fn new(now: Instant) -> Self {
        let window = INITIAL_LIMIT as f64;
        Self { window, max_window: 0.0, round: None, round_time: ROUND, last_cut: None, last_needed: now }
    }

    pub(super) fn limit(&self) -> usize {
        self.window as usize
    }

    /// Whether distress has cut it since it last restarted.
    pub(super) fn has_been_cut(&self) -> bool {
        self.max_window > 0.0
    }

    /// While the limit is reached and the backend is prompt.
    pub(super) fn increase(&mut self, now: Instant) {
        let round = self.round.get_or_insert(now);
        // If apilb itself has stalled, it has seen nothing of the backend meanwhile.
        *round = (*round).max(now - 3 * self.round_time);
        while now - *round >= self.round_time {
            *round += self.round_time;
            let distance = self.window - self.max_window;
            self.window += if distance < 0.0 { -distance / 2.0 } else { distance }.max(MIN_STEP * self.max_window);
        }
        self.last_needed = now;
    }

    /// When all the reads that were in flight have been answered promptly. Slow start then need not wait for the clock.
    pub(super) fn acknowledge(&mut self, in_flight: usize) {
        if !self.has_been_cut() {
            self.window = self.window.max(2.0 * in_flight as f64);
        }
    }

    /// While the backend is in distress.
    pub(super) fn decrease(&mut self, now: Instant, in_flight: usize) {
        (self.round, self.last_needed) = (None, now);
        if self.last_cut.is_none_or(|cut| now - cut >= CUT_INTERVAL) {
            self.max_window = self.limit().min(in_flight).max(1) as f64;
            self.window = (self.max_window * (1.0 - BETA)).max(1.0);
            (self.last_cut, self.round_time) = (Some(now), MAX_ROUND.min(2 * self.round_time));
        }
    }

    /// While the limit is not reached.
    pub(super) fn rest(&mut self, now: Instant, in_flight: usize) {
        self.round = None;
        if now - self.last_needed >= RESTART_AFTER {
            *self = Self { window: self.limit().min(2 * in_flight).max(INITIAL_LIMIT) as f64, ..Self::new(now) };
        }
    }

    /// While the limit is reached and distress is suspected: that time does not count towards a round.
    pub(super) fn pause(&mut self, now: Instant) {
        self.round = self.round.map(|round| round + (now - self.last_needed));
        self.last_needed = now;
    }
}
