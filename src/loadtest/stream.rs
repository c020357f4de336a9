//! One stream's life: it opens at its first echo, is held until the run ends, and closes.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use tokio::time::{Instant, sleep, sleep_until};

use super::echo::Echo;
use super::load_run::{LoadRun, TIMER_SLACK};
use super::plan::Scenario;
use crate::client::{CatExec, Fault, FaultCause, FetchedPage, Phase, PhaseClock, PortForward};
use crate::pacing::Backoff;

/// Keeps `connect` from hammering a path that refuses at once.
const PAUSE_AFTER_FAILURE: Duration = Duration::from_millis(100);
/// Before each try at a cut stream. The longest pause is also how much too long an outage can seem.
const REOPEN_BACKOFF: Backoff = Backoff::new(Duration::from_millis(20), Duration::from_millis(500));

pub(crate) enum LoadStream {
    Exec(Echo),
    /// With its first page, which the later ones must equal.
    PortForward(PortForward, FetchedPage),
}

/// A stream, or the phase in which it failed to open, and why.
pub(crate) type Opening = Result<LoadStream, (Phase, Fault)>;

/// Whether every stream would fail in this way, whatever the load.
pub(crate) fn is_fatal(fault: &Fault) -> bool {
    use FaultCause::*;
    matches!(fault.cause, Unauthorized | Forbidden | CertificateLost | NoPod | CommandFailed | PortClosed)
}

/// Returns at the first echo, whose time runs from `start`.
pub(crate) async fn open(run: &LoadRun, index: u64, start: Instant) -> Opening {
    let mut clock = PhaseClock::start();
    let stream = first_echo(run, index, &mut clock).await.map_err(|fault| (clock.current, fault))?;
    clock.enter(Phase::Echo);
    run.recorder.opened(run.container(index).node.as_deref(), start.elapsed(), &clock.finished);
    Ok(stream)
}

async fn first_echo(run: &LoadRun, index: u64, clock: &mut PhaseClock) -> Result<LoadStream, Fault> {
    let (client, plan, container) = (&run.client, &run.plan, run.container(index));
    // Boxed, so that a held stream's task has no room for a handshake.
    let opening = Box::pin(async {
        if plan.scenario == Scenario::PortForward {
            let mut forward = PortForward::open(client, &container.pod, plan.protocol, clock).await?;
            let page = forward.fetch(plan.port, &plan.path).await?;
            return Ok(LoadStream::PortForward(forward, page));
        }
        let mut echo = Echo::new(CatExec::cat(client, container, plan.protocol, clock).await?, index);
        echo.probe(run).await?;
        Ok(LoadStream::Exec(echo))
    });
    client.with_timeout("the first echo", opening).await
}

/// Holds an opened stream until it ends, and records the outcome.
pub(crate) async fn hold_and_record(run: Arc<LoadRun>, index: u64, opening: Opening) {
    let node = run.container(index).node.as_deref();
    let mut stream = match opening {
        Ok(stream) => stream,
        Err((phase, fault)) => return run.recorder.failed(node, phase, fault),
    };
    // Spreads the streams' messages over the interval, however close together they opened.
    let offset = run.plan.message_interval().unwrap_or_default().mul_f64((index as f64 * 0.618_033_988_75).fract());
    loop {
        let due = Instant::now() + offset;
        let held = match &mut stream {
            LoadStream::Exec(echo) => echo.hold(&run, due).await,
            LoadStream::PortForward(forward, first) => keep_fetching(&run, forward, first, due).await,
        };
        drop(stream);
        run.recorder.closed();
        let Err(fault) = held else { return };
        run.recorder.cut(node, fault);
        if !run.plan.reopen || run.ending.is_cancelled() {
            return;
        }
        let cut_at = Instant::now();
        match run.ending.run_until_cancelled(Box::pin(reopen(&run, index))).await {
            Some(reopened) => stream = reopened,
            None => return run.recorder.never_came_back(),
        }
        run.recorder.came_back(cut_at.elapsed());
    }
}

async fn reopen(run: &LoadRun, index: u64) -> LoadStream {
    let mut backoff = REOPEN_BACKOFF;
    loop {
        sleep(backoff.next_pause()).await;
        if let Ok(stream) = first_echo(run, index, &mut PhaseClock::start()).await {
            return stream;
        }
    }
}

async fn keep_fetching(
    run: &LoadRun,
    forward: &mut PortForward,
    first: &FetchedPage,
    mut due: Instant,
) -> Result<(), Fault> {
    let mut ended = pin!(run.ending.cancelled());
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
            run.recorder.corrupted(run.client.fault(FaultCause::Corrupted, message));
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
            () = run.ending.cancelled() => return schedule.record_overdue(&run),
            () = until_nearly(due) => {}
        }
        schedule.waiting.fetch_max(slot.saturating_add(1), Ordering::Relaxed);
        let opened = open(&run, slot.into(), due.min(Instant::now())).await;
        let failed = opened.is_err();
        hold_and_record(run.clone(), slot.into(), opened).await;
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
