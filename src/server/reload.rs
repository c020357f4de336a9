//! Reads the configuration again when told to, and its certificates when they change.

use std::cell::Cell;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::Read;
use std::path::PathBuf;
use std::rc::Rc;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant, SystemTime};

use futures_util::StreamExt;
use futures_util::future::join_all;
use futures_util::stream::FuturesUnordered;
use sd_notify::NotifyState;
use tokio::task::spawn_blocking;
use tokio::time::timeout;

use super::accept;
use super::process::{Process, ProcessPhase};
use super::status::PoolReport;
use crate::config::Config;
use crate::telemetry::handshakes;
use crate::telemetry::metrics::Reload;
use crate::upstream::{Backend, BackendState, FrontProxyVerdict, Pool};

/// With `REST_TIME`, short enough that a new revocation list takes effect within 2 s.
const POLL_INTERVAL: Duration = Duration::from_millis(500);
/// Files must be unchanged for this long, since half a chain or bundle can be valid by itself.
const REST_TIME: Duration = Duration::from_secs(1);
/// A renewal can also fail for a reason that passes, such as a lack of descriptors.
const RETRY_INTERVAL: Duration = Duration::from_secs(5);
const EXPIRY_WARNING_INTERVAL: Duration = Duration::from_secs(24 * 60 * 60);
/// How long a reload waits for a backend to accept the front-proxy identity.
const FRONT_PROXY_CHECK_TIMEOUT: Duration = Duration::from_secs(2);
/// More than any certificate file may hold.
const MAX_HASHED_BYTES: u64 = 8 << 20;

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
        let accepts =
            |backend: &Arc<Backend>| backend.is_in_service() && backend.status().verdict == FrontProxyVerdict::Accepted;
        let _ = timeout(FRONT_PROXY_CHECK_TIMEOUT, pool.wait_until(|| backends.iter().any(accepts))).await;
    }
    PoolReport::of(pool).outage()
}

async fn apply_file_again(process: &Rc<Process>) -> Result<Vec<String>, String> {
    let _changing = process.changing.lock().await;
    if process.phase.get() != ProcessPhase::Serving {
        return Err("this process is stopping".into());
    }
    if let Ok(now) = NotifyState::monotonic_usec_now() {
        let _ = sd_notify::notify(&[NotifyState::Reloading, now]);
    }
    let old = process.config();
    let result = async {
        let path = old.path.clone().ok_or("this process was started without a file")?;
        let new = load(move || Config::load(&path)).await?;
        refuse_restart_settings(&old, &new, process.workers.count())?;
        process.apply_file(new.clone(), Vec::new()).await?;
        accept::start(process);
        Ok(new.warnings.iter().map(ToString::to_string).collect::<Vec<_>>())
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

/// Twice a second: loads certificates that changed, warns of those that expire soon, logs the counts of repeated handshake
/// failures, and forgets removed pools that have emptied.
pub(crate) async fn housekeeping(process: Rc<Process>) {
    let mut files = FileWatcher::default();
    let mut reminded: Option<(Instant, Vec<SystemTime>)> = None;
    let mut checked_lists = SystemTime::now();
    while process.phase.get() == ProcessPhase::Serving {
        // A list that is overdue when it is loaded gets its warning from the configuration.
        let (since, now) = (std::mem::replace(&mut checked_lists, SystemTime::now()), checked_lists);
        for list in process.config().revocation_lists().iter().filter(|list| list.overdue(since).is_none()) {
            list.overdue(now).inspect(|(problem, fix)| tracing::warn!(fix, "{problem}"));
        }
        let certificates = process.config().certificates();
        let ends: Vec<_> = certificates
            .iter()
            .filter(|certificate| !certificate.unused)
            .map(|certificate| certificate.not_after)
            .collect();
        if reminded.as_ref().is_none_or(|(when, known)| when.elapsed() >= EXPIRY_WARNING_INTERVAL || *known != ends) {
            let warnings = certificates.iter().filter_map(|certificate| certificate.expiry_warning(SystemTime::now()));
            warnings.for_each(|warning| tracing::warn!("{warning}"));
            reminded = Some((Instant::now(), ends));
        }
        tokio::time::sleep(POLL_INTERVAL).await;
        handshakes::flush();
        process.forget_empty_pools();
        files.renew(&process).await;
    }
}

/// Watches the files that the configuration names, by a hash of their contents.
///
/// Contents are compared, not dates, so that any way of replacing a file counts, a swapped symlink too.
#[derive(Default)]
struct FileWatcher {
    /// At the last poll, and since when.
    seen: Option<(Option<u64>, Instant)>,
    /// Of the files that are in use.
    applied: Option<u64>,
    /// Of files that could not be loaded, and when that was last tried.
    refused: Option<(Option<u64>, Instant)>,
    /// The configuration that was loaded from the `applied` contents. If a reload replaces it, they are loaded again.
    loaded: Weak<Config>,
}

impl FileWatcher {
    async fn renew(&mut self, process: &Rc<Process>) {
        let _changing = process.changing.lock().await;
        let config = process.config();
        let Some(path) = config.path.clone() else { return };
        if config.files.is_empty() {
            return;
        }
        let hashed = config.clone();
        let now = spawn_blocking(move || digest(&hashed.files)).await.ok();
        self.seen.take_if(|(seen, _)| *seen != now);
        let has_rested = self.seen.get_or_insert((now, Instant::now())).1.elapsed() >= REST_TIME;
        let refused_before = self.refused.filter(|(refused, _)| *refused == now);
        if !has_rested
            || self.applied == now && self.refused.is_none() && self.loaded.as_ptr() == Arc::as_ptr(&config)
            || refused_before.is_some_and(|(_, when)| when.elapsed() < RETRY_INTERVAL)
        {
            return;
        }
        // Parses the running configuration's text, so that an edit to that file still waits for a reload.
        let renewed =
            async { process.apply(load(move || Config::parse(&config.source, &path)).await?, Vec::new()).await };
        match renewed.await {
            Ok(()) => {
                accept::start(process);
                self.loaded = Arc::downgrade(&process.config());
                // The first load only catches a change made before the first poll, and is not reported as a renewal.
                let before = std::mem::replace(&mut self.applied, now);
                if (before.is_some() && before != now) | self.refused.take().is_some() {
                    record_result(&process.stale_certificates, true);
                    tracing::info!("certificates renewed");
                    let lists = process.config().revocation_lists();
                    let overdue = lists.iter().filter_map(|list| list.overdue(SystemTime::now()));
                    overdue.for_each(|(problem, fix)| tracing::warn!(fix, "{problem}"));
                }
            }
            Err(error) => {
                self.refused = Some((now, Instant::now()));
                if refused_before.is_none() && process.phase.get() == ProcessPhase::Serving {
                    record_result(&process.stale_certificates, false);
                    tracing::warn!(
                        error,
                        "changed certificates cannot be used; the old ones keep serving until the files are whole"
                    );
                }
            }
        }
    }
}

fn digest(files: &[PathBuf]) -> u64 {
    let mut hasher = DefaultHasher::new();
    for path in files {
        let mut bytes = Vec::new();
        let read = std::fs::File::open(path).and_then(|file| file.take(MAX_HASHED_BYTES).read_to_end(&mut bytes));
        (read.is_ok(), bytes).hash(&mut hasher);
    }
    hasher.finish()
}

/// Runs `read` on another thread, since a file system can hang and this one accepts connections.
async fn load(
    read: impl FnOnce() -> Result<Config, crate::config::Errors> + Send + 'static,
) -> Result<Arc<Config>, String> {
    spawn_blocking(read).await.map_err(|error| error.to_string())?.map(Arc::new).map_err(|errors| errors.to_string())
}

fn record_result(stale: &Cell<bool>, applied: bool) {
    stale.set(!applied);
    if applied { Reload::Applied } else { Reload::Refused }.count();
}
