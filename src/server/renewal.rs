//! Loads certificates, keys, revocation lists and tokens again when their files change.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::Read;
use std::path::PathBuf;
use std::rc::Rc;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant, SystemTime};

use tokio::task::spawn_blocking;

use super::accept;
use super::process::{Process, ProcessPhase};
use super::reload::record_result;
use crate::config::Config;

/// With `REST_TIME`, short enough that a new revocation list takes effect within 2 s.
const POLL_INTERVAL: Duration = Duration::from_millis(500);
/// Files must be unchanged for this long, since half a chain or bundle can be valid by itself.
const REST_TIME: Duration = Duration::from_secs(1);
/// A renewal can also fail for a reason that passes, such as a lack of descriptors.
const RETRY_INTERVAL: Duration = Duration::from_secs(5);
/// More than any certificate file may hold.
const MAX_HASHED_BYTES: u64 = 8 << 20;

/// Files are read on other threads and under no lock, so a file system that hangs holds up this task alone.
pub(super) async fn follow_files(process: Rc<Process>) {
    let mut files = FileWatcher::default();
    while process.phase.get() == ProcessPhase::Serving {
        tokio::time::sleep(POLL_INTERVAL).await;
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
        let source = config.source.clone();
        let loaded = spawn_blocking(move || Config::parse(&source, &path).map_err(|errors| errors.to_string())).await;
        let _changing = process.changing.lock().await;
        if !Arc::ptr_eq(&config, &process.config()) {
            return;
        }
        let renewed = async { process.apply(Arc::new(loaded.map_err(|error| error.to_string())??), Vec::new()).await };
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
        // A named pipe would block the open.
        let file = path.is_file().then(|| std::fs::File::open(path).ok()).flatten();
        let read = file.and_then(|file| file.take(MAX_HASHED_BYTES).read_to_end(&mut bytes).ok());
        (read, bytes).hash(&mut hasher);
    }
    hasher.finish()
}
