//! Spares slow backends: feeds the outlier detector, and carries out what it decides.

use std::sync::Arc;

use tokio::time::Instant;

use crate::upstream::backend::{Backend, BackendStatus};
use crate::upstream::outlier::{OutlierChange, OutlierDetector};
use crate::upstream::pool::Pool;

pub(super) fn tick(detector: &mut OutlierDetector, pool: &Pool, backends: &[(BackendStatus, Arc<Backend>)]) {
    pool.tick_failures();
    let serving = pool.serving();
    let mut readings = Vec::new();
    for (status, backend) in backends {
        if serving.iter().any(|other| other.id == backend.id) {
            readings.push((backend.id, backend.latency.read()));
        } else if status.spared.is_some() {
            backend.status.edit().spared = None;
        }
    }
    for (id, change) in detector.tick(Instant::now(), &readings) {
        let Some(backend) = pool.backend(id) else { continue };
        let (pool, mut status) = (&*pool.name, backend.status.edit());
        status.wants_trial = change == OutlierChange::OfferTrial;
        match change {
            OutlierChange::Spare(slowness) => {
                status.spared = Some(slowness);
                let fix = "look at that apiserver's CPU, memory and etcd member";
                tracing::warn!(pool, backend = %backend.address, reason = %slowness, fix, "a slow backend is spared new work");
            }
            OutlierChange::OfferTrial => {}
            OutlierChange::Restore => {
                (status.spared, status.returned) = (None, Some(Instant::now()));
                tracing::info!(pool, backend = %backend.address, "a backend is spared no more");
            }
        }
    }
}
