//! Keeps one backend's record current: probes it, and applies what `health` makes of each result.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use tokio::time::{Instant, sleep_until};

use crate::telemetry::handshakes;
use crate::upstream::backend::{Backend, BackendState};
use crate::upstream::discovery;
use crate::upstream::health::{HealthTracker, Prober, pace};
use crate::upstream::observation::{Observation, ProbeResult};
use crate::upstream::pool::Pool;
use crate::upstream::session::ProbeTarget;
use crate::upstream::timing::{MIN_PROBE_INTERVAL, THIN_PING_INTERVAL};

pub(super) async fn monitor(pool: Arc<Pool>, backend: Arc<Backend>) {
    let target = ProbeTarget { name: backend.name.clone(), address: backend.address };
    let mut prober = Prober::new(Arc::clone(&pool.settings()), target);
    let mut health = HealthTracker::new();
    let mut missed_ping = None;
    loop {
        prober.configure(Arc::clone(&pool.settings()));
        let (started, number) = (Instant::now(), backend.probes_started.fetch_add(1, SeqCst) + 1);
        let result = match missed_ping {
            Some(result) => result,
            None => backend.latency.time_probe(prober.probe()).await,
        };
        let has_passed = matches!(result.observation, Observation::Ready | Observation::Unauthorised);
        let pause = pool.note_probe(&backend, has_passed.then(|| started.elapsed())).unwrap_or(MIN_PROBE_INTERVAL);
        let result = discovery::verify_if_new(&pool, &backend, result).await;
        let update = health.observe(&result);
        if let Some(failure) = update.failed_handshake {
            handshakes::report(Arc::unwrap_or_clone(failure));
        }
        if update.warn_unauthorised {
            tracing::warn!(
                pool = &*pool.name,
                backend = %backend.address,
                reason = update.reason,
                fix = "give the pool a probe credential: health.token_file, or health.cert and health.key",
                "the probe is not authorised: the backend counts as ready, and its shutdowns are invisible"
            );
        }
        let has_changed = update.state != backend.probed();
        if has_changed && update.state == BackendState::Ready {
            handshakes::forget_backend(backend.address);
            backend.latency.forget_probes();
        }
        let mut wants_check = false;
        pool.update(&backend, |status| {
            wants_check = status.process.observe(&result, status.probed, update.state);
            (status.probed, status.reason) = (update.state, update.reason.into());
            status.probed_at = Instant::now();
        });
        if wants_check {
            backend.request_check();
        }
        backend.probes_finished.send_replace(number);

        let interval = pool.settings().config.health.interval;
        missed_ping = if pace::is_thinned(&pool.settings()) {
            if has_changed {
                pace::probe_others(&pool, &backend);
            }
            let due = started + pace::thin_interval(interval, update.state, backend.status().since.elapsed());
            ping_until(due, &pool, &backend, &mut prober).await
        } else {
            wait_until(started + interval, &backend, &mut prober).await;
            None
        };
        if prober.has_lost_connection() {
            backend.doubt_process();
        }
        sleep_until(started + pause.min(interval)).await;
    }
}

/// Returns false if a probe is wanted sooner.
async fn wait_until(due: Instant, backend: &Backend, prober: &mut Prober) -> bool {
    // In this order, since `idle` may begin a handshake, and an apiserver logs each one that is abandoned.
    tokio::select! {
        biased;
        () = backend.probe_wanted.notified() => false,
        () = sleep_until(due) => true,
        () = prober.idle() => false,
    }
}

/// Waits for a thinned probe's turn, and meanwhile pings a backend that carries connections. A missed ping stands for
/// that probe, which would take as long again.
async fn ping_until(due: Instant, pool: &Pool, backend: &Backend, prober: &mut Prober) -> Option<ProbeResult> {
    loop {
        let next = due.min(Instant::now() + THIN_PING_INTERVAL);
        let is_quiet = wait_until(next, backend, prober).await && !prober.has_lost_connection();
        if !is_quiet || next == due || !pace::is_thinned(&pool.settings()) {
            return None;
        }
        // Where there is no connection to ping on, a probe comes instead.
        if !backend.is_empty() && !prober.ping().await? {
            let limit = pool.settings().probe_timeout;
            return Some(ProbeResult::new(Observation::Silent, format!("no answer to a ping in {limit:?}")));
        }
    }
}
