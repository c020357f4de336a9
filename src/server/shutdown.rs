//! Signals, and the end of the process.

use std::io;
use std::rc::Rc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use rustix::process::{Pid, Signal as SignalNumber, kill_process};
use sd_notify::NotifyState;
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::task::spawn_local;
use tokio::time::{sleep, timeout};

use super::process::{Process, ProcessPhase};
use super::reload;
use crate::telemetry::panics::critical;
use crate::work::{self, Command, CutReason, WorkKind};

const POLL_INTERVAL: Duration = Duration::from_millis(20);
/// For the client of an exec that is cut to read why. The ports are still open.
const EXEC_GRACE: Duration = Duration::from_secs(1);
/// The next proxy cannot start before this one has exited. So these two and the log's flush, which all follow the
/// closing of the ports, add up to less than a second. The first is for requests and watches to end.
const LAST_REQUESTS_GRACE: Duration = Duration::from_millis(450);
/// For the clients of whatever is cut then to be told.
const CUT_GRACE: Duration = Duration::from_millis(150);
/// Watches end in this many batches, a poll apart, so that their clients do not all come back at once.
const WATCH_BATCHES: usize = 10;

pub(super) struct Signals {
    hangup: Signal,
    quit: Signal,
    stop: StopSignals,
}

struct StopSignals {
    terminate: Signal,
    interrupt: Signal,
}

impl Signals {
    pub(super) fn listen() -> io::Result<Self> {
        let stop =
            StopSignals { terminate: signal(SignalKind::terminate())?, interrupt: signal(SignalKind::interrupt())? };
        Ok(Self { hangup: signal(SignalKind::hangup())?, quit: signal(SignalKind::quit())?, stop })
    }
}

impl StopSignals {
    /// True for SIGTERM, which an outer balancer should get time to notice; false for Ctrl-C.
    async fn next(&mut self) -> bool {
        tokio::select! { _ = self.terminate.recv() => true, _ = self.interrupt.recv() => false }
    }
}

pub(super) async fn run_until_stopped(process: &Rc<Process>, Signals { hangup, quit, mut stop }: Signals) {
    spawn_local(critical("reload", reload_on_signal(process.clone(), hangup)));
    spawn_local(critical("quit", quit_on_signal(process.clone(), quit)));
    let is_obsolete = async {
        process.left_ports.notified().await;
        // At least one poll, in which the answer to `apilb handover` leaves.
        sleep(POLL_INTERVAL).await;
        // Drains and access rules reach a predecessor only through this process.
        let is_done = || process.workers.connections() == 0 && !process.has_predecessor();
        let _ = timeout(process.config().timeouts.handover, until(is_done)).await;
    };
    let stopped_by = tokio::select! { is_sigterm = stop.next() => Some(is_sigterm), () = is_obsolete => None };
    if let Some(is_sigterm) = stopped_by {
        tokio::select! { () = serve_on(process, is_sigterm) => {}, _ = stop.next() => {} }
    }
    end_what_is_left(process).await;
    process.control.take();
    tracing::info!("stopped");
}

async fn reload_on_signal(process: Rc<Process>, mut hangup: Signal) {
    while hangup.recv().await.is_some() {
        // `reload` logs its own result. After a handover it fails, and the successor reloads instead.
        if reload::reload(&process).await.is_err() {
            forward_signal(&process, SignalNumber::HUP);
        }
    }
}

/// As in nginx, SIGQUIT frees the ports for another program, and lets the open streams finish.
async fn quit_on_signal(process: Rc<Process>, mut quit: Signal) {
    while quit.recv().await.is_some() {
        let _changing = process.changing.lock().await;
        if !forward_signal(&process, SignalNumber::QUIT) {
            process.has_quit.set(true);
            process.leave_ports();
            // Not `Stopping`, after which systemd would wait only for its TimeoutStopSec.
            let _ = sd_notify::notify(&[NotifyState::Status("the ports are free; finishing the open streams")]);
            tracing::info!(
                connections = process.workers.connections(),
                "the ports are free; finishing the open streams"
            );
        }
    }
}

/// Fails the health checks, and keeps the ports open until the work from before has ended or had its time.
async fn serve_on(process: &Process, is_sigterm: bool) {
    let was_serving = process.phase.replace(ProcessPhase::Stopping) == ProcessPhase::Serving;
    for (_, listener) in process.ports.borrow().iter().filter_map(|port| port.listener.as_ref()) {
        listener.is_live.store(false, SeqCst);
    }
    // Watches are left out, since they never end by themselves.
    const STREAMS: [WorkKind; 3] = [WorkKind::Stream, WorkKind::Tunnel, WorkKind::Connection];
    STREAMS.into_iter().for_each(WorkKind::cut_off);
    // A handover that is under way ends first, since the signal must then go on to the successor.
    drop(process.changing.lock().await);
    if was_serving && !forward_signal(process, SignalNumber::TERM) {
        let _ = sd_notify::notify(&[NotifyState::Stopping]);
    }
    let (config, connections) = (process.config(), process.workers.connections());
    let deadline = config.timeouts.shutdown;
    tracing::info!(connections, ?deadline, "stopping; a second signal ends the open streams now");
    let is_checked = !config.admin.is_empty() || config.listeners.iter().any(|each| !each.live_paths.is_empty());
    if was_serving && is_sigterm && is_checked {
        sleep(config.timeouts.shutdown_delay).await;
    }
    let has_ended = |kind| {
        process.pools().iter().flat_map(|pool| pool.backends()).all(|backend| backend.open_before_cutoff(kind) == 0)
    };
    let earlier_work = async {
        // systemd stops a predecessor too, and waits for both.
        until(|| STREAMS.into_iter().all(has_ended) && !process.has_predecessor()).await;
        WorkKind::Request.cut_off();
        until(|| has_ended(WorkKind::Request)).await;
    };
    let _ = timeout(deadline, earlier_work).await;
}

async fn end_what_is_left(process: &Process) {
    // Not awaited, since a stop must not depend on the workers.
    let cut = |is_meant: fn(WorkKind) -> bool| {
        drop(work::send_to(move |work| is_meant(work.kind), Command::Cut(CutReason::Shutdown)));
    };
    let open_tunnels = || -> usize {
        process.pools().iter().flat_map(|pool| pool.backends()).map(|backend| backend.open(WorkKind::Tunnel)).sum()
    };
    let is_empty = || process.workers.connections() == 0;

    if let tunnels @ 1.. = open_tunnels() {
        tracing::warn!(tunnels, "ending the streams that are still open");
        cut(|kind| kind == WorkKind::Tunnel);
        let _ = timeout(EXEC_GRACE, until(|| open_tunnels() == 0)).await;
    }
    process.leave_ports();
    let finish_watches = async {
        while !is_empty() {
            // GOAWAY goes first, so that the clients come back somewhere else.
            sleep(2 * POLL_INTERVAL).await;
            let watches = work::list(|work| work.kind == WorkKind::Watch).await;
            for batch in watches.chunks(watches.len().div_ceil(WATCH_BATCHES).max(100)) {
                batch.iter().for_each(|watch| watch.send(Command::Finish));
                sleep(POLL_INTERVAL).await;
            }
        }
    };
    if timeout(LAST_REQUESTS_GRACE, finish_watches).await.is_err() {
        tracing::warn!(connections = process.workers.connections(), "closing the connections that are still open");
        cut(|kind| kind != WorkKind::Watch);
        let _ = timeout(CUT_GRACE, until(is_empty)).await;
    }
}

/// Sends `signal` to the successor. Returns false if there is none.
fn forward_signal(process: &Process, signal: SignalNumber) -> bool {
    let successor = process.successor.get().and_then(|pid| Pid::from_raw(pid as i32));
    successor.inspect(|successor| _ = kill_process(*successor, signal)).is_some()
}

async fn until(condition: impl Fn() -> bool) {
    while !condition() {
        sleep(POLL_INTERVAL).await;
    }
}
