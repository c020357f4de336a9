//! The one backoff and the one moving average. Neither reads a clock, so both can be part of a state machine.

use std::time::Duration;

pub(crate) const fn millis(count: u64) -> Duration {
    Duration::from_millis(count)
}

pub(crate) const fn seconds(count: u64) -> Duration {
    Duration::from_secs(count)
}

/// Exponential backoff: each pause is twice the last, up to a limit.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Backoff {
    next: Duration,
    limit: Duration,
}

impl Backoff {
    pub(crate) const fn new(first: Duration, limit: Duration) -> Self {
        Self { next: first, limit }
    }

    /// The pause to take now.
    pub(crate) fn next_pause(&mut self) -> Duration {
        let pause = self.next.min(self.limit);
        self.next = pause.saturating_mul(2);
        pause
    }
}

/// An exponentially weighted moving average (EWMA), as the time after which a sample counts half.
#[derive(Clone, Copy)]
pub(crate) struct HalfLife(pub Duration);

impl HalfLife {
    /// What is left of a sample's weight at this age, from 1 down to 0.
    pub(crate) fn weight_at(self, age: Duration) -> f64 {
        0.5_f64.powf(age.div_duration_f64(self.0))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pauses_double_up_to_their_limit() {
        let mut backoff = Backoff::new(Duration::from_secs(1), Duration::from_secs(5));
        assert_eq!([(); 5].map(|()| backoff.next_pause().as_secs()), [1, 2, 4, 5, 5]);
    }

    #[test]
    fn a_sample_loses_half_its_weight_in_each_half_life() {
        let half_life = HalfLife(Duration::from_secs(4));
        assert_eq!([0, 4, 8].map(|age| half_life.weight_at(Duration::from_secs(age))), [1.0, 0.5, 0.25]);
    }
}
