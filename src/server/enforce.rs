//! Brings a change of the access rules to bear on what is open, in this process and in its predecessors.

use std::rc::Rc;
use std::time::Duration;

use super::access::Enforcement;
use super::process::{Process, ProcessPhase};
use crate::{proxy, work};

/// How soon a predecessor learns of a change in the file's access rules.
const TELL_INTERVAL: Duration = Duration::from_millis(100);

/// Ends what the rules in force deny, in this process and in its predecessors.
pub(super) async fn enforce(process: &Process, change: Enforcement) -> Enforcement {
    let ours = work::review();
    let theirs = tell_predecessor(process).await;
    let warnings = [change.warnings, theirs.warnings].concat();
    Enforcement { ended: ours.await + theirs.ended, warnings, pending: theirs.pending, ..change }
}

async fn tell_predecessor(process: &Process) -> Enforcement {
    match &mut *process.predecessor.lock().await {
        Some(conn) => conn.tell_rules().await,
        None => Enforcement::default(),
    }
}

/// Passes on each change of the rules, from the start, a reload or a renewed list, until the predecessor has taken it.
pub(super) async fn keep_predecessor_told(process: Rc<Process>) {
    let mut told = None;
    while process.has_predecessor() && process.phase.get() == ProcessPhase::Serving {
        let revision = proxy::rules_revision();
        // A command holds that lock, and tells the predecessor itself in order to count what it ends.
        if told != Some(revision) && process.changing.try_lock().is_ok() {
            let Enforcement { warnings, pending, .. } = tell_predecessor(&process).await;
            if !proxy::rules_in_force().deny_nobody() {
                warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
            }
            told = (!pending).then_some(revision);
        }
        tokio::time::sleep(TELL_INTERVAL).await;
    }
}
