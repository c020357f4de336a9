//! Latencies: as they are recorded, as they are saved and added up, and as percentiles.

use std::collections::BTreeMap;
use std::time::Duration;

use hdrhistogram::Histogram;
use serde::{Deserialize, Serialize};

/// Over a year, so past any run. It bounds the buckets that a saved result can ask for.
const MAX_MICROSECONDS: u64 = 1 << 45;

/// Durations, kept in microseconds and given in milliseconds.
pub(crate) struct LatencyHistogram(Histogram<u64>);

/// The count in each bucket that has one, by the bucket's highest value in microseconds.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct SavedHistogram(BTreeMap<u64, u64>);

/// In milliseconds. The times are None where there is no sample.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Latency {
    pub count: u64,
    pub min: Option<f64>,
    pub mean: Option<f64>,
    pub p50: Option<f64>,
    pub p90: Option<f64>,
    pub p99: Option<f64>,
    pub max: Option<f64>,
}

impl Default for LatencyHistogram {
    fn default() -> Self {
        Self::with_digits(3)
    }
}

impl LatencyHistogram {
    pub(crate) fn with_digits(digits: u8) -> Self {
        Self(Histogram::new(digits).expect("the library allows up to five digits"))
    }

    pub(crate) fn add(&mut self, time: Duration) {
        self.add_many(time, 1);
    }

    pub(crate) fn add_many(&mut self, time: Duration, count: u64) {
        let microseconds = time.as_micros().min(MAX_MICROSECONDS.into()) as u64;
        self.0.record_n(microseconds, count).expect("the histogram grows to fit");
    }

    pub(crate) fn count(&self) -> u64 {
        self.0.len()
    }

    pub(crate) fn count_above(&self, time: Duration) -> u64 {
        let limit = self.0.highest_equivalent(time.as_micros() as u64);
        if self.0.max() > limit { self.0.count_between(limit + 1, self.0.max()) } else { 0 }
    }

    pub(crate) fn percentile(&self, percent: f64) -> Option<f64> {
        (!self.0.is_empty()).then(|| self.0.value_at_percentile(percent) as f64 / 1000.0)
    }

    pub(crate) fn summary(&self) -> Latency {
        let [min, p50, p90, p99, max] = [0.0, 50.0, 90.0, 99.0, 100.0].map(|percent| self.percentile(percent));
        Latency { count: self.count(), min, mean: min.map(|_| self.0.mean().round() / 1000.0), p50, p90, p99, max }
    }

    /// Percentiles and their times: ten points from 0 to 90%, ten more to 99%, and so on while there are samples.
    pub(crate) fn curve(&self) -> Vec<(f64, f64)> {
        let tails =
            (0..).map(|step| 10f64.powf(f64::from(step) / 10.0)).take_while(|one_in| *one_in <= self.count() as f64);
        tails
            .map(|one_in| 100.0 - 100.0 / one_in)
            .filter_map(|percent| Some((percent, self.percentile(percent)?)))
            .collect()
    }

    pub(crate) fn save(&self) -> SavedHistogram {
        SavedHistogram(
            self.0.iter_recorded().map(|bucket| (bucket.value_iterated_to(), bucket.count_at_value())).collect(),
        )
    }
}

impl SavedHistogram {
    pub(crate) fn add(&mut self, other: &Self) {
        for (value, count) in &other.0 {
            let sum = self.0.entry(*value).or_default();
            *sum = sum.saturating_add(*count);
        }
    }

    /// Whether a run could have recorded this many samples. The library's sums overflow past that.
    pub(crate) fn is_plausible(&self) -> bool {
        self.0.values().map(|count| u128::from(*count)).sum::<u128>() < 1 << 48
    }

    pub(crate) fn load(&self) -> LatencyHistogram {
        let mut histogram = LatencyHistogram::default();
        for (value, count) in self.0.iter().filter(|(_, count)| **count > 0) {
            histogram.add_many(Duration::from_micros(*value), *count);
        }
        histogram
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn saved_parts_add_up_to_exactly_the_whole() {
        let mut random = fastrand::Rng::with_seed(3);
        for _ in 0..20 {
            let (mut whole, mut sum) = (LatencyHistogram::default(), SavedHistogram::default());
            for _ in 0..random.usize(1..5) {
                let (mut part, longest) = (LatencyHistogram::default(), 1 << random.u32(1..26));
                for _ in 0..random.usize(..300) {
                    let time = Duration::from_micros(random.u64(..longest));
                    part.add(time);
                    whole.add(time);
                }
                sum.add(&serde_json::from_str(&serde_json::to_string(&part.save()).unwrap()).unwrap());
            }
            assert_eq!((sum.load().summary(), sum.load().curve()), (whole.summary(), whole.curve()));
        }
    }

    #[test]
    fn only_samples_above_a_time_count_as_above_it() {
        let mut histogram = LatencyHistogram::default();
        [1, 5, 5, 9].into_iter().for_each(|ms| histogram.add(Duration::from_millis(ms)));
        assert_eq!([0, 5, 9, 5000].map(|ms| histogram.count_above(Duration::from_millis(ms))), [4, 1, 0, 0]);
    }
}
