//! Signals, and the end of the process.

use std::io;
use std::rc::Rc;
use std::time::Duration;

use rustix::process::{Pid, kill_process};
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::time::{sleep, timeout};

use super::process::{Process, ProcessPhase};
use super::reload;
use crate::telemetry::panics::critical;
use crate::upstream::{CutReason, StreamCommand, WorkKind};

const POLL_INTERVAL: Duration = Duration::from_millis(50);

pub(crate) struct Signals {
    terminate: Signal,
    interrupt: Signal,
    hangup: Option<Signal>,
}

impl Signals {
    pub(crate) fn listen() -> io::Result<Self> {
        let hangup = Some(signal(SignalKind::hangup())?);
        Ok(Self { terminate: signal(SignalKind::terminate())?, interrupt: signal(SignalKind::interrupt())?, hangup })
    }

    /// Waits for a signal to stop. True for SIGTERM, which an outer balancer should get time to notice; false for Ctrl-C.
    async fn stop(&mut self) -> bool {
        tokio::select! { _ = self.terminate.recv() => true, _ = self.interrupt.recv() => false }
    }
}

pub(crate) async fn run_until_stopped(process: &Rc<Process>, mut signals: Signals) {
    if let Some(mut hangup) = signals.hangup.take() {
        let process = process.clone();
        tokio::task::spawn_local(critical("reload", async move {
            while hangup.recv().await.is_some() {
                // `reload` logs its own result. After a handover it fails, and the successor reloads instead.
                if reload::reload(&process).await.is_err() {
                    forward_signal(&process, rustix::process::Signal::HUP);
                }
            }
        }));
    }
    let delay = tokio::select! {
        is_sigterm = signals.stop() => {
            process.phase.set(ProcessPhase::Stopping);
            // Waits for a handover that is under way, since the signal must then go on to the successor.
            let _changing = tokio::select! {
                changing = process.changing.lock() => changing,
                _ = signals.stop() => {
                    cut_remaining_streams(process).await;
                    forward_signal(process, rustix::process::Signal::TERM);
                    return;
                }
            };
            if !forward_signal(process, rustix::process::Signal::TERM) {
                let _ = sd_notify::notify(&[sd_notify::NotifyState::Stopping]);
            }
            let config = process.config();
            if is_sigterm && !config.admin.is_empty() { config.timeouts.shutdown_delay } else { Duration::ZERO }
        }
        () = process.handed_over.notified() => tokio::select! {
            _ = timeout(process.config().timeouts.handover, until_obsolete(process)) => return cut_remaining_streams(process).await,
            _ = signals.stop() => Duration::ZERO,
        },
    };
    process.phase.set(ProcessPhase::Stopping);
    let deadline = process.config().timeouts.shutdown;
    tracing::info!(
        connections = process.workers.connections(),
        ?deadline,
        "stopping; a second signal ends the open streams now"
    );
    let wind_down = async {
        sleep(delay).await;
        process.close_ports();
        timeout(deadline, async {
            tokio::select! { () = until_empty(process) => {}, () = finish_watches(process) => {} }
        })
        .await
    };
    tokio::select! { _ = wind_down => {}, _ = signals.stop() => process.close_ports() }
    cut_remaining_streams(process).await;
}

/// Sends `signal` to the successor. Returns false if there is none.
fn forward_signal(process: &Process, signal: rustix::process::Signal) -> bool {
    let successor = process.successor.get().and_then(|pid| Pid::from_raw(pid as i32));
    successor.inspect(|successor| _ = kill_process(*successor, signal)).is_some()
}

/// Waits for this process's connections to end, and for its predecessor to exit, which drains reach only through this one.
async fn until_obsolete(process: &Process) {
    until_empty(process).await;
    while process.has_predecessor() {
        sleep(POLL_INTERVAL).await;
    }
}

async fn until_empty(process: &Process) {
    // At least one tick, in which the answer to `apilb handover` leaves.
    sleep(POLL_INTERVAL).await;
    while process.workers.connections() > 0 {
        sleep(POLL_INTERVAL).await;
    }
}

/// Ends watches at event boundaries, over about a second. Never returns, since one more can still arrive.
async fn finish_watches(process: &Process) {
    loop {
        // GOAWAY goes first, so that the clients come back somewhere else.
        sleep(POLL_INTERVAL).await;
        let mut watches: Vec<_> = process.pools().iter().flat_map(|pool| pool.streams()).collect();
        watches.retain(|stream| stream.info.kind == WorkKind::Watch);
        for batch in watches.chunks((watches.len() / 20).max(100)) {
            batch.iter().for_each(|watch| watch.send(StreamCommand::Finish));
            sleep(POLL_INTERVAL).await;
        }
    }
}

/// Fails the remaining execs with the reason, and gives their clients a moment to read it.
async fn cut_remaining_streams(process: &Process) {
    let connections = process.workers.connections();
    if connections > 0 {
        tracing::warn!(connections, "ending the streams that are still open");
        let streams: Vec<_> = process.pools().iter().flat_map(|pool| pool.streams()).collect();
        let (watches, others): (Vec<_>, Vec<_>) =
            streams.iter().partition(|stream| stream.info.kind == WorkKind::Watch);
        watches.iter().for_each(|watch| watch.send(StreamCommand::Finish));
        sleep(POLL_INTERVAL).await;
        others.iter().for_each(|stream| stream.send(StreamCommand::Cut(stream.info.backend(), CutReason::Shutdown)));
        let _ = timeout(Duration::from_secs(1), until_empty(process)).await;
    }
    process.control.take();
    tracing::info!("stopped");
}
