//! One stream's life: it opens at its first echo, is held until the run ends, and closes. It is never reopened.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use tokio::time::{Instant, sleep, sleep_until};

use super::echo::Echo;
use super::recorder::StreamOutcome;
use super::{LoadRun, Scenario};
use crate::client::{CatExec, Fault, FaultCause, FetchedPage, PhaseClock, PortForward};

/// Timers fire up to this late, which would pass for latency. So work starts this early, and its clock starts
/// when it does or when it was due, whichever is first.
pub(crate) const TIMER_SLACK: Duration = Duration::from_millis(2);
/// Keeps `connect` from hammering a path that refuses at once.
const PAUSE_AFTER_FAILURE: Duration = Duration::from_millis(100);

pub(crate) struct LoadStream {
    index: u64,
    workload: Workload,
}

enum Workload {
    Exec(Echo),
    /// With its first page, which the later ones must equal.
    PortForward(PortForward, FetchedPage),
}

/// Whether every stream would fail in this way, whatever the load.
pub(crate) fn is_fatal(fault: &Fault) -> bool {
    use FaultCause::*;
    matches!(fault.cause, Unauthorized | Forbidden | CertificateLost | NoPod | CommandFailed | PortClosed)
}

/// Returns at the first echo, whose time runs from `start`.
pub(crate) async fn open(run: &LoadRun, index: u64, start: Instant) -> Result<LoadStream, Fault> {
    let (client, plan) = (&run.client, &run.plan);
    let containers = run.containers.get().expect("pods are found before any stream opens");
    let container = &containers[index as usize % containers.len()];
    let opening = async {
        if plan.scenario == Scenario::PortForward {
            let mut forward =
                PortForward::open(client, &container.pod, plan.protocol, &mut PhaseClock::start()).await?;
            let page = forward.fetch(plan.port, &plan.path).await?;
            return Ok(Workload::PortForward(forward, page));
        }
        let mut echo =
            Echo::new(CatExec::cat(client, container, plan.protocol, &mut PhaseClock::start()).await?, index);
        echo.probe(run).await?;
        Ok(Workload::Exec(echo))
    };
    let workload = client.with_timeout("the first echo", opening).await?;
    run.recorder.opened(start.elapsed());
    Ok(LoadStream { index, workload })
}

/// Holds an opened stream until it ends, and records the outcome.
pub(crate) async fn hold_and_record(run: Arc<LoadRun>, opened: Result<LoadStream, Fault>) {
    let mut stream = match opened {
        Ok(stream) => stream,
        Err(fault) => return run.recorder.fault(StreamOutcome::Failed, fault),
    };
    // Spreads the streams' messages over the interval, however close together they opened.
    let phase = (stream.index as f64 * 0.618_033_988_75).fract();
    let due = Instant::now() + run.plan.message_interval().unwrap_or_default().mul_f64(phase);
    let held = match &mut stream.workload {
        Workload::Exec(echo) => echo.hold(&run, due).await,
        Workload::PortForward(forward, first) => keep_fetching(&run, forward, first, due).await,
    };
    run.recorder.closed();
    if let Err(fault) = held {
        run.recorder.fault(StreamOutcome::Cut, fault);
    }
}

async fn keep_fetching(
    run: &LoadRun,
    forward: &mut PortForward,
    first: &FetchedPage,
    mut due: Instant,
) -> Result<(), Fault> {
    let mut ended = pin!(run.ended());
    let mut intact = true;
    loop {
        tokio::select! {
            biased;
            () = &mut ended => {
                run.recorder.overdue_messages(due, run.plan.message_interval().unwrap_or_default());
                return Ok(());
            }
            fault = forward.broken() => return Err(fault),
            () = until_nearly(due) => {}
        }
        let start = due.min(Instant::now());
        let page = run.client.with_timeout("the page", forward.fetch(run.plan.port, &run.plan.path)).await?;
        run.recorder.round_trip(start);
        let wrong = page.difference(first);
        run.recorder.received(page.size(), wrong);
        if wrong > 0 && std::mem::take(&mut intact) {
            let message = "a page differs from the stream's first one, by damage or because --path changes";
            run.recorder.fault(StreamOutcome::Corrupted, run.client.fault(FaultCause::Corrupted, message));
        }
        due = run.plan.message_interval().map_or_else(Instant::now, |interval| due + interval);
    }
}

/// The evenly spaced slots in which the `connect` scenario opens streams. The run's first stream had slot 0.
pub(crate) struct Schedule {
    start: Instant,
    interval: Duration,
    taken: AtomicU32,
    /// The first slot that has not begun, or `u32::MAX` once the rest are recorded.
    waiting: AtomicU32,
}

impl Schedule {
    pub(crate) fn new(interval: Duration) -> Self {
        Self { start: Instant::now(), interval, taken: AtomicU32::new(1), waiting: AtomicU32::new(1) }
    }

    /// Only the first call counts.
    fn record_overdue(&self, run: &LoadRun) {
        let slot = self.waiting.swap(u32::MAX, Ordering::Relaxed);
        if slot != u32::MAX {
            run.recorder.overdue_openings(self.start + self.interval * slot, self.interval);
        }
    }
}

/// Opens and closes one stream after another.
pub(crate) async fn reconnect(run: Arc<LoadRun>, schedule: Arc<Schedule>) {
    loop {
        let slot = schedule.taken.fetch_add(1, Ordering::Relaxed);
        let due = if schedule.interval.is_zero() { Instant::now() } else { schedule.start + schedule.interval * slot };
        tokio::select! {
            biased;
            () = run.ended() => return schedule.record_overdue(&run),
            () = until_nearly(due) => {}
        }
        schedule.waiting.fetch_max(slot.saturating_add(1), Ordering::Relaxed);
        let opened = open(&run, slot.into(), due.min(Instant::now())).await;
        let failed = opened.is_err();
        hold_and_record(run.clone(), opened).await;
        if failed && schedule.interval.is_zero() {
            sleep(PAUSE_AFTER_FAILURE).await;
        }
    }
}

async fn until_nearly(due: Instant) {
    if due > Instant::now() + TIMER_SLACK {
        sleep_until(due - TIMER_SLACK).await;
    }
}
