//! How often a backend is probed.
//!
//! An instance on each node is one of thousands, and in passthrough a probe decides only two things: where a new
//! connection goes, and when a silent backend's connections are cut. So it probes when a connection arrives, pings the
//! backends that carry one, and otherwise seldom asks.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use tokio::time::timeout;

use crate::config::{PoolKind, Scheme};
use crate::upstream::backend::{Backend, BackendId, BackendState};
use crate::upstream::pool::Pool;
use crate::upstream::settings::PoolSettings;
use crate::upstream::timing::{THIN_PROBE_INTERVAL, THIN_REFRESH_TIMEOUT};

/// Whether this instance serves only its own host, in passthrough, and the file leaves the interval to us.
pub(crate) fn is_thinned(settings: &PoolSettings) -> bool {
    let (config, own) = (&settings.config, &settings.own_addresses);
    let is_local = own.iter().all(|address| address.ip().to_canonical().is_loopback());
    let is_usual = config.kind == PoolKind::Apiserver && config.health.scheme == Scheme::Https;
    is_local && is_usual && !config.terminated && !config.health.is_interval_fixed
}

/// A backend that is not ready is probed less often the longer that lasts. The jitter spreads the instances, which a
/// restart of the backend has put in step.
pub(crate) fn thin_interval(usual: Duration, state: BackendState, lasted: Duration) -> Duration {
    let interval =
        if state == BackendState::Ready { THIN_PROBE_INTERVAL } else { (lasted / 2).min(THIN_PROBE_INTERVAL) };
    interval.max(usual).mul_f64(0.8 + 0.4 * fastrand::f64())
}

/// A silent backend's connections are cut only while another is ready, and that must not rest on an old probe.
pub(crate) fn probe_others(pool: &Pool, changed: &Backend) {
    let is_lost = changed.probed() == BackendState::Unreachable;
    for other in pool.backends().iter().filter(|other| other.id != changed.id) {
        if is_lost != (other.probed() == BackendState::Unreachable) && (is_lost || changed.is_in_service()) {
            other.request_probe();
        }
    }
}

impl Pool {
    /// Makes thinned probes as fresh as the usual ones, before a pick. Returns the ready backends that did not answer in time.
    pub(crate) async fn refresh_probes(&self) -> Vec<BackendId> {
        if !is_thinned(&self.settings()) {
            return Vec::new();
        }
        let usual = self.settings().config.health.interval;
        let is_stale = |backend: &Backend| backend.status.load().probed_at.elapsed() > usual;
        let mut stale = self.backends();
        stale.retain(|backend| is_stale(backend) && !backend.status().is_withdrawn());
        stale.iter().for_each(|backend| backend.request_probe());
        stale.retain(|backend| backend.probed() != BackendState::Unreachable && backend.status().spared.is_none());
        let answers = stale.iter().map(async |backend: &Arc<Backend>| {
            let _ = backend.probes_finished.subscribe().wait_for(|_| !is_stale(backend)).await;
        });
        let _ = timeout(THIN_REFRESH_TIMEOUT, join_all(answers)).await;
        stale.iter().filter(|backend| is_stale(backend) && backend.is_in_service()).map(|backend| backend.id).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    fn range(state: BackendState, lasted: Duration) -> (f64, f64) {
        fastrand::seed(1);
        let draws: Vec<_> = (0..1000).map(|_| thin_interval(SECOND, state, lasted)).collect();
        let tenths = |draw: Option<&Duration>| (draw.unwrap().as_secs_f64() * 10.0).round() / 10.0;
        (tenths(draws.iter().min()), tenths(draws.iter().max()))
    }

    #[test]
    fn instances_spread_over_four_seconds_and_back_off_from_a_backend_that_stays_down() {
        assert_eq!(range(BackendState::Ready, Duration::ZERO), (8.0, 12.0));
        assert_eq!(range(BackendState::Unready, Duration::ZERO), (0.8, 1.2));
        assert_eq!(range(BackendState::Draining, SECOND * 10), (4.0, 6.0));
        assert_eq!(range(BackendState::Unreachable, SECOND * 3600), (8.0, 12.0));
    }
}
