//! Reads the configuration again when told to.

use std::cell::Cell;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::future::join_all;
use futures_util::stream::FuturesUnordered;
use sd_notify::NotifyState;
use tokio::task::spawn_blocking;
use tokio::time::timeout;

use super::accept;
use super::process::{self, Process, ProcessPhase};
use super::status::PoolReport;
use crate::config::Config;
use crate::proxy;
use crate::telemetry::access::Destination;
use crate::telemetry::metrics::Reload;
use crate::upstream::{Backend, BackendState, FrontProxyVerdict, Pool};

/// How long a reload waits for a backend to accept the front-proxy identity.
const FRONT_PROXY_CHECK_TIMEOUT: Duration = Duration::from_secs(2);

/// Returns warnings about the new file and about pools that cannot serve. On an error, the old settings keep serving.
pub(crate) async fn reload(process: &Rc<Process>) -> Result<Vec<String>, String> {
    let mut warnings = apply_file_again(process).await?;
    // Outside `Process::changing`, so that dead backends hold up no handover or shutdown.
    let pools: Vec<_> = process.pools().into_iter().filter(|pool| !pool.is_closed()).collect();
    for outage in join_all(pools.iter().map(|pool| find_outage(pool))).await.into_iter().flatten() {
        tracing::warn!("{outage}");
        warnings.push(outage);
    }
    Ok(warnings)
}

/// Probes anew, since a backend that was ready may fail with the new settings. Returns as soon as one serves.
async fn find_outage(pool: &Pool) -> Option<String> {
    let backends: Vec<_> = pool.backends().into_iter().filter(|backend| !backend.status().is_withdrawn()).collect();
    let probes: FuturesUnordered<_> = backends.iter().map(|backend| backend.probe_now()).collect();
    if probes.any(async |state| state == BackendState::Ready).await && pool.carries_certificate_users() {
        let accepts = |backend: &Arc<Backend>| {
            backend.is_in_service() && backend.status().process.verdict == FrontProxyVerdict::Accepted
        };
        let _ = timeout(FRONT_PROXY_CHECK_TIMEOUT, pool.wait_until(|| backends.iter().any(accepts))).await;
    }
    PoolReport::of(pool).outage()
}

async fn apply_file_again(process: &Rc<Process>) -> Result<Vec<String>, String> {
    // Files are read under no lock, so that one which hangs holds up no other command.
    let (loaded, _changing) = loop {
        let old = process.config();
        let loaded = load(old.clone(), process.workers.count()).await;
        let changing = process.changing.lock().await;
        // Otherwise another reload or a renewal has come between, and what that one read may be newer.
        if Arc::ptr_eq(&old, &process.config()) {
            break (loaded, changing);
        }
    };
    if process.phase.get() != ProcessPhase::Serving {
        return Err("this process is stopping".into());
    }
    if let Ok(now) = NotifyState::monotonic_usec_now() {
        let _ = sd_notify::notify(&[NotifyState::Reloading, now]);
    }
    let result = async {
        let (new, access_log) = loaded?;
        let (old, rules) = (process.config(), proxy::rules_revision());
        process.apply_file(new.clone(), access_log, Vec::new()).await?;
        accept::start(process);
        let is_same = old.source == new.source && old.certificates() == new.certificates();
        process.reload_changed.set(!is_same || rules != proxy::rules_revision());
        Ok(new.warnings.iter().map(ToString::to_string).chain(process.blocks.without_pool(&new)).collect::<Vec<_>>())
    };
    let result: Result<_, String> = result.await;
    let _ = sd_notify::notify(&[NotifyState::Ready]);
    record_result(&process.stale_file, result.is_ok());
    process.stale_certificates.update(|stale| stale && result.is_err());
    match &result {
        Ok(warnings) => {
            warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
            // The apiserver's flags or RBAC may be what the operator has just fixed.
            process.pools().iter().flat_map(|pool| pool.backends()).for_each(|backend| backend.request_check());
            tracing::info!("reloaded");
        }
        Err(error) => tracing::error!(error, "reload refused; the old settings keep serving"),
    }
    result
}

/// Reads the file and all that it names, and opens the access log.
async fn load(old: Arc<Config>, workers: usize) -> Result<(Arc<Config>, Option<Destination>), String> {
    let loaded = spawn_blocking(move || {
        let path = old.path.as_ref().ok_or("this process was started without a file")?;
        let new = Config::load(path).map_err(|errors| errors.to_string())?;
        refuse_restart_settings(&old, &new, workers)?;
        let access_log = process::open_access_log(&new)?;
        Ok((Arc::new(new), access_log))
    });
    loaded.await.map_err(|error| error.to_string())?
}

fn refuse_restart_settings(old: &Config, new: &Config, workers: usize) -> Result<(), String> {
    let changes = [
        ("workers", old.workers != new.workers && new.worker_count() != workers),
        ("control_socket", old.control_socket != new.control_socket),
        ("log.format", old.log.format != new.log.format),
    ];
    let changed: Vec<_> = changes.into_iter().filter_map(|(key, changed)| changed.then_some(key)).collect();
    if changed.is_empty() {
        return Ok(());
    }
    let socket = old.control_socket.as_ref().map(|path| format!(" --socket {}", path.display()));
    let fix = socket.map_or("restart apilb".into(), |socket| {
        format!("`apilb handover{socket}` restarts apilb and drops no connection")
    });
    Err(format!("a change of {} needs a restart\nfix: {fix}", changed.join(" and ")))
}

pub(super) fn record_result(stale: &Cell<bool>, applied: bool) {
    stale.set(!applied);
    if applied { Reload::Applied } else { Reload::Refused }.count();
}
