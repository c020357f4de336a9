//! Keeps each backend's front-proxy verdict current. `check` asks the backend, and `schedule` decides what follows.
//!
//! A backend that ignored our headers would take certificate users for the front proxy itself, or for nobody.

mod check;
mod schedule;

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use tokio::time::{Instant, sleep, timeout};

use self::check::{CheckResult, ConfigMapRead};
pub(crate) use self::check::{Proof, check};
use self::schedule::{CheckSchedule, Finding, Situation};
use super::backend::{Backend, BackendState};
use super::pool::Pool;
use super::process::FrontProxyVerdict;
use super::session::ProbeTarget;
use super::timing::{CHECK_INTERVAL, CONFIG_MAP_LAG, URGENT_CHECK_INTERVAL};
use super::trust::ClientCas;

pub(crate) async fn supervise(pool: Arc<Pool>, backend: Arc<Backend>) {
    let target = ProbeTarget { name: backend.name.clone(), address: backend.address };
    let mut schedule = CheckSchedule::default();
    loop {
        let (settings, before) = (Arc::clone(&pool.settings()), backend.status());
        let mut pause = CHECK_INTERVAL;
        if settings.carries_certificate_users() {
            let is_settled = before.process.discarded.is_none_or(|sign| sign.elapsed() >= CONFIG_MAP_LAG);
            let result = check(&settings, &target, schedule::optional_step_timeout(&before.process.verdict)).await;
            let situation = Situation {
                epoch: before.process.epoch,
                is_outdated: backend.status().process.epoch != before.process.epoch,
                keeps_users_out: before.process.verdict == FrontProxyVerdict::Pending && before.is_in_service(),
                knows_trust: pool.trust().client_cas != ClientCas::Unread,
            };
            let step = schedule.next(result.as_ref().ok().map(Finding::of), situation);
            pause = if is_settled { step.pause } else { step.pause.min(CONFIG_MAP_LAG) };
            match result {
                Ok(result) if step.apply => apply(&pool, &backend, result, situation.epoch, is_settled),
                Ok(_) => {}
                Err(error) if step.warn => {
                    let message = "certificate users cannot use this backend: its front-proxy check gets no verdict";
                    tracing::warn!(pool = &*pool.name, backend = %backend.address, error, "{message}");
                }
                Err(error) => tracing::debug!(backend = %backend.address, error, "front-proxy check is inconclusive"),
            }
        }
        drop(settings);
        let checked = Instant::now();
        let _ = timeout(pause, backend.check_wanted.notified()).await;
        while checked.elapsed() < schedule::min_interval(&backend.status().process.verdict) {
            sleep(URGENT_CHECK_INTERVAL).await;
        }
    }
}

/// `is_settled` says that the process had had time to write its flags to the ConfigMap when the check began.
fn apply(pool: &Pool, backend: &Backend, result: CheckResult, epoch: u64, is_settled: bool) {
    // A starting apiserver refuses much that it allows a second later.
    let has_started = backend.probed() == BackendState::Ready;
    let knows_headers = match result.config_map {
        ConfigMapRead::Read(_) => Some(is_settled),
        ConfigMapRead::Forbidden => Some(false),
        ConfigMapRead::Unanswered => None,
    };
    // Before the verdict, so that no user gets through on less than we know.
    match result.config_map {
        ConfigMapRead::Read(trust) => pool.set_trust(trust),
        ConfigMapRead::Forbidden if has_started => pool.set_trust(pool.trust().forbidden()),
        ConfigMapRead::Forbidden | ConfigMapRead::Unanswered => {}
    }
    if let Some(ignores_uid) = result.ignores_uid {
        pool.ignores_uid.store(ignores_uid, SeqCst);
    }
    for warning in result.warnings {
        if has_started && pool.warned.lock().insert(warning.clone()) {
            tracing::warn!(pool = &*pool.name, backend = %backend.address, "{warning}");
        }
    }
    let verdict = match result.proof {
        Proof::NameAndGroups | Proof::Name => FrontProxyVerdict::Accepted,
        Proof::Refused { why, .. } => FrontProxyVerdict::Refused(why),
    };
    pool.update(backend, |status| {
        let process = &mut status.process;
        if process.epoch != epoch {
            return;
        }
        if let FrontProxyVerdict::Refused(why) = &verdict
            && process.verdict != verdict
        {
            tracing::error!(pool = &*pool.name, backend = %backend.address, "certificate users cannot use this backend: {why}");
        }
        process.knows_identity_headers = knows_headers.unwrap_or(process.knows_identity_headers);
        (process.verdict, process.sentinel) = (verdict, result.sentinel.map(Arc::new));
    });
}
