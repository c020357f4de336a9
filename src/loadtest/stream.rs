//! One stream's life: it opens at its first echo, is held until the run ends, and closes. It is never reopened.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use tokio::time::{Instant, sleep, sleep_until};

use super::echo::Echo;
use super::recorder::Outcome;
use super::{Run, Scenario};
use crate::client::{Cause, Exec, Fault, Forward, Page};

/// Timers fire up to this late, which would pass for latency. So work starts this early, and its clock starts
/// when it does or when it was due, whichever is first.
pub const EARLY: Duration = Duration::from_millis(2);
/// Keeps `connect` from hammering a path that refuses at once.
const PAUSE_AFTER_FAILURE: Duration = Duration::from_millis(100);

pub struct Stream {
    index: u64,
    carrier: Carrier,
}

enum Carrier {
    Exec(Echo),
    /// With its first page, which the later ones must equal.
    Forward(Forward, Page),
}

/// Whether every stream would fail in this way, whatever the load.
pub fn is_fatal(fault: &Fault) -> bool {
    use Cause::*;
    matches!(fault.cause, Unauthorized | Forbidden | CertificateLost | NoPod | CommandFailed | PortClosed)
}

/// Returns at the first echo, whose time runs from `start`.
pub async fn open(run: &Run, index: u64, start: Instant) -> Result<Stream, Fault> {
    let (client, plan) = (&run.client, &run.plan);
    let containers = run.containers.get().expect("pods are found before any stream opens");
    let container = &containers[index as usize % containers.len()];
    let opening = async {
        if plan.scenario == Scenario::PortForward {
            let mut forward = Forward::open(client, &container.pod, plan.protocol).await?;
            let page = forward.fetch(plan.port, &plan.path).await?;
            return Ok(Carrier::Forward(forward, page));
        }
        let mut echo = Echo::new(Exec::cat(client, container, plan.protocol).await?, index);
        echo.probe(run).await?;
        Ok(Carrier::Exec(echo))
    };
    let carrier = client.within("the first echo", opening).await?;
    run.recorder.opened(start.elapsed());
    Ok(Stream { index, carrier })
}

/// Takes a stream from its opening to its end, and records how that went.
pub async fn carry_on(run: Arc<Run>, opened: Result<Stream, Fault>) {
    let mut stream = match opened {
        Ok(stream) => stream,
        Err(fault) => return run.recorder.fault(Outcome::Failed, fault),
    };
    // Spreads the streams' messages over the interval, however close together they opened.
    let phase = (stream.index as f64 * 0.618_033_988_75).fract();
    let due = Instant::now() + run.plan.message_interval().unwrap_or_default().mul_f64(phase);
    let held = match &mut stream.carrier {
        Carrier::Exec(echo) => echo.hold(&run, due).await,
        Carrier::Forward(forward, first) => keep_fetching(&run, forward, first, due).await,
    };
    run.recorder.closed();
    if let Err(fault) = held {
        run.recorder.fault(Outcome::Cut, fault);
    }
}

async fn keep_fetching(run: &Run, forward: &mut Forward, first: &Page, mut due: Instant) -> Result<(), Fault> {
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
        let page = run.client.within("the page", forward.fetch(run.plan.port, &run.plan.path)).await?;
        run.recorder.round_trip(start);
        let wrong = page.difference(first);
        run.recorder.received(page.size(), wrong);
        if wrong > 0 && std::mem::take(&mut intact) {
            let message = "a page differs from the stream's first one, by damage or because --path changes";
            run.recorder.fault(Outcome::Corrupted, run.client.fault(Cause::Corrupted, message));
        }
        due = run.plan.message_interval().map_or_else(Instant::now, |interval| due + interval);
    }
}

/// Hands out the turns of `connect`. The run's first stream had turn 0.
pub struct Schedule {
    start: Instant,
    interval: Duration,
    taken: AtomicU32,
    /// The first turn that has not begun, or `u32::MAX` once the rest are recorded.
    waiting: AtomicU32,
}

impl Schedule {
    pub fn new(interval: Duration) -> Self {
        Self { start: Instant::now(), interval, taken: AtomicU32::new(1), waiting: AtomicU32::new(1) }
    }

    /// Only the first call counts.
    fn record_overdue(&self, run: &Run) {
        let turn = self.waiting.swap(u32::MAX, Ordering::Relaxed);
        if turn != u32::MAX {
            run.recorder.overdue_openings(self.start + self.interval * turn, self.interval);
        }
    }
}

/// Opens and closes one stream after another.
pub async fn reconnect(run: Arc<Run>, schedule: Arc<Schedule>) {
    loop {
        let turn = schedule.taken.fetch_add(1, Ordering::Relaxed);
        let due = if schedule.interval.is_zero() { Instant::now() } else { schedule.start + schedule.interval * turn };
        tokio::select! {
            biased;
            () = run.ended() => return schedule.record_overdue(&run),
            () = until_nearly(due) => {}
        }
        schedule.waiting.fetch_max(turn.saturating_add(1), Ordering::Relaxed);
        let opened = open(&run, turn.into(), due.min(Instant::now())).await;
        let failed = opened.is_err();
        carry_on(run.clone(), opened).await;
        if failed && schedule.interval.is_zero() {
            sleep(PAUSE_AFTER_FAILURE).await;
        }
    }
}

async fn until_nearly(due: Instant) {
    if due > Instant::now() + EARLY {
        sleep_until(due - EARLY).await;
    }
}
