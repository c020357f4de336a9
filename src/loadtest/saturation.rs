//! Detects when the load generator itself, and not the path, is the bottleneck.

use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tokio::runtime::Handle;
use tokio::time::{Instant, sleep};

use super::histogram::LatencyHistogram;

const TICK: Duration = Duration::from_millis(10);
/// Scheduling lag below this is within the timer's resolution.
const NOTICEABLE_MS: f64 = 5.0;
const BUSY_SHARE: f64 = 0.8;

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub(crate) struct GeneratorLoad {
    /// Of the threads that the streams could use, from 0 to 1.
    pub busy_share: f64,
    /// How late the generator's own tasks ran.
    pub late_p99_ms: f64,
}

pub(crate) struct SaturationMonitor {
    since: Instant,
    busy_before: Duration,
    lag: Arc<Mutex<LatencyHistogram>>,
}

impl SaturationMonitor {
    /// Starts a task that measures how late the runtime wakes it, as it does the streams.
    pub(crate) fn start() -> Self {
        let lag = Arc::<Mutex<LatencyHistogram>>::default();
        let recorded = Arc::downgrade(&lag);
        tokio::spawn(async move {
            loop {
                let due = Instant::now() + TICK;
                sleep(TICK).await;
                let Some(times) = recorded.upgrade() else { return };
                times.lock().unwrap_or_else(PoisonError::into_inner).add(due.elapsed());
            }
        });
        Self { since: Instant::now(), busy_before: busy(), lag }
    }

    pub(crate) fn read(&self, streams: u32) -> GeneratorLoad {
        // A stream runs on one thread at a time.
        let threads = Handle::current().metrics().num_workers().min(streams as usize);
        let share = (busy() - self.busy_before).div_duration_f64(self.since.elapsed()) / threads as f64;
        let late = self.lag.lock().unwrap_or_else(PoisonError::into_inner).percentile(99.0);
        GeneratorLoad { busy_share: (share.min(1.0) * 100.0).round() / 100.0, late_p99_ms: late.unwrap_or_default() }
    }
}

fn busy() -> Duration {
    let metrics = Handle::current().metrics();
    (0..metrics.num_workers()).map(|worker| metrics.worker_total_busy_duration(worker)).sum()
}

impl GeneratorLoad {
    /// The evidence, if the generator's own load could explain a latency this long.
    pub(crate) fn explains(self, latency_ms: f64) -> Option<String> {
        if self.busy_share > BUSY_SHARE {
            Some(format!("it was busy {:.0}% of the time", self.busy_share * 100.0))
        } else if self.late_p99_ms > NOTICEABLE_MS.max(latency_ms / 2.0) {
            Some(format!("its own tasks ran {:.1} ms late (p99)", self.late_p99_ms))
        } else {
            None
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_saturation_that_could_explain_the_numbers_is_reported() {
        let explains = |busy_share, late_p99_ms, latency| GeneratorLoad { busy_share, late_p99_ms }.explains(latency);
        assert_eq!(explains(0.1, 1.5, 0.4), None);
        assert_eq!(explains(0.1, 8.0, 300.0), None);
        assert!(explains(0.1, 8.0, 10.0).unwrap().contains("8.0 ms late"));
        assert!(explains(0.95, 1.0, 300.0).unwrap().contains("busy 95%"));
    }
}
