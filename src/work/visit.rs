//! How any thread looks at the table, and commands what is in it: by a job for each worker.
//!
//! A worker does its jobs in order. Each function here has sent its job when it returns, so only an answer is awaited.

use std::ops::Deref;
use std::sync::Arc;

use futures_util::future::{LocalBoxFuture, join_all};
use tokio::sync::{mpsc, oneshot};

use super::command::{Command, CutReason};
use super::placement::Placement;
use super::table::{self, RowId, Work};
use crate::net::Guarded;

/// A visit lets the worker's traffic run after this many entries.
const BATCH: usize = 1024;

type Job = Box<dyn FnOnce() -> LocalBoxFuture<'static, ()> + Send>;
type Worker = mpsc::UnboundedSender<Job>;

static WORKERS: Guarded<Vec<Worker>> = Guarded::new(Vec::new());

/// Long-lived work as it was when it was listed. It may have moved or ended since.
#[derive(Clone)]
pub(crate) struct Listed {
    placement: Placement,
    worker: Worker,
    row: RowId,
}

/// A task for each worker, to be made before it takes a connection.
pub(crate) fn serve_visits() -> impl Future<Output = ()> {
    let (worker, mut jobs) = mpsc::unbounded_channel::<Job>();
    WORKERS.lock().push(worker);
    async move {
        while let Some(job) = jobs.recv().await {
            job().await;
        }
    }
}

/// Calls `look` for all open work, on the worker that has it, and gathers what it finds.
pub(crate) fn visit<T, F>(look: F) -> impl Future<Output = Vec<T>>
where
    T: Send + 'static,
    F: Fn(&dyn Work) -> Option<T> + Send + Sync + 'static,
{
    visit_rows(move |_, _, work| look(work))
}

fn visit_rows<T, F>(look: F) -> impl Future<Output = Vec<T>>
where
    T: Send + 'static,
    F: Fn(&Worker, RowId, &dyn Work) -> Option<T> + Send + Sync + 'static,
{
    let look = Arc::new(look);
    let ask = |worker: &Worker| {
        let ((done, answer), look, itself) = (oneshot::channel(), look.clone(), worker.clone());
        let job = async move || {
            let look = |row: &RowId| look(&itself, *row, &*table::find(*row)?);
            let ((rows, opened), mut found) = (table::opened_after(0), Vec::new());
            for batch in rows.chunks(BATCH) {
                found.extend(batch.iter().filter_map(look));
                tokio::task::yield_now().await;
            }
            // A port-forward that has moved meanwhile is in a new row.
            found.extend(table::opened_after(opened).0.iter().filter_map(look));
            let _ = done.send(found);
        };
        let _ = worker.send(Box::new(|| Box::pin(job())));
        answer
    };
    let answers = join_all(WORKERS.lock().iter().map(ask).collect::<Vec<_>>());
    async { answers.await.into_iter().flatten().flatten().collect() }
}

pub(crate) fn list(
    is_wanted: impl Fn(&Placement) -> bool + Send + Sync + 'static,
) -> impl Future<Output = Vec<Listed>> {
    visit_rows(move |worker, row, work| {
        let placement = work.entry().edit_placement(|placement| is_wanted(placement).then(|| placement.clone()))??;
        Some(Listed { placement, worker: worker.clone(), row })
    })
}

/// Commands the long-lived work that `is_meant` picks, with no move in between. Yields their number.
pub(crate) fn send_to(
    is_meant: impl Fn(&Placement) -> bool + Send + Sync + 'static,
    command: Command,
) -> impl Future<Output = usize> {
    let told = visit(move |work| {
        work.entry().edit_placement(|placement| is_meant(placement))?.then(|| work.entry().send(command.clone()))
    });
    async { told.await.len() }
}

/// Has all open work follow a change of the access rules or of a listener. Yields how much of it is newly denied.
pub(crate) fn review() -> impl Future<Output = usize> {
    let denied = visit(|work| {
        let command = work.entry().denial().is_none().then(|| work.review())??;
        let is_denial = matches!(command, Command::Cut(CutReason::Denied(_)));
        work.entry().send(command);
        is_denial.then_some(())
    });
    async { denied.await.len() }
}

impl Listed {
    pub(crate) fn send(&self, command: Command) {
        let row = self.row;
        let job = async move { table::find(row).into_iter().for_each(|work| work.entry().send(command.clone())) };
        let _ = self.worker.send(Box::new(|| Box::pin(job)));
    }
}

impl Deref for Listed {
    type Target = Placement;

    fn deref(&self) -> &Placement {
        &self.placement
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::work::{BackendId, Entry, WorkKind};

    #[tokio::test(flavor = "local")]
    async fn a_stream_that_changes_its_row_during_a_visit_is_found() {
        const BACKEND: BackendId = BackendId(u64::MAX);
        tokio::task::spawn_local(serve_visits());
        let placed = |kind| Entry::placed(Placement::new(BACKEND, kind));
        let _others: Vec<_> = (0..20 * BATCH).map(|_| placed(WorkKind::Watch)).collect();
        let first_link = placed(WorkKind::Tunnel);
        let found = list(|work| work.backend == BACKEND && work.kind == WorkKind::Tunnel);
        for _ in 0..5 {
            tokio::task::yield_now().await;
        }
        let _second_link = placed(WorkKind::Tunnel);
        drop(first_link);
        assert_eq!(found.await.len(), 1);
    }
}
