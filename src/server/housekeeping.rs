//! The tasks that look after a running process.

use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use super::process::{Process, ProcessPhase};
use crate::telemetry::handshakes;
use crate::upstream::Pool;

const INTERVAL: Duration = Duration::from_millis(500);
/// Commands save at once. This is for a write that failed, and for a reload that changed `state_dir`.
const SAVE_INTERVAL: Duration = Duration::from_secs(5);
const EXPIRY_WARNING_INTERVAL: Duration = Duration::from_hours(24);

/// Warns of certificates and revocation lists that end soon, logs the counts of repeated handshake failures, and forgets
/// removed pools that have emptied and blocks that have ended.
pub(super) async fn run(process: Rc<Process>) {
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
        tokio::time::sleep(INTERVAL).await;
        handshakes::flush();
        process.forget_empty_pools();
        if process.successor.get().is_none() {
            process.blocks.forget_ended(&process.config());
        }
    }
}

pub(super) async fn keep_state_saved(process: Rc<Process>) {
    loop {
        // The file reports its own errors.
        let _ = process.save_state(false).await;
        tokio::time::sleep(SAVE_INTERVAL).await;
    }
}

pub(super) async fn review_restored_drains(process: Rc<Process>, pool: Arc<Pool>) {
    while process.drains.review(&pool) {
        pool.wait_until(|| process.drains.needs_review(&pool)).await;
    }
}
