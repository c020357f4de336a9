//! The running process: workers, listeners, and the control thread that changes them.
//!
//! Workers only carry traffic. Accepting, probes, reloads, the admin port and the control socket share one thread,
//! so that they need no locks among themselves and answer while the workers are busy.

mod accept;
pub(crate) mod access;
mod admin;
mod commands;
pub(crate) mod control;
mod control_socket;
mod drains;
mod enforce;
mod handover;
mod housekeeping;
mod listen_socket;
mod metrics;
pub(crate) mod overview;
mod page;
mod predecessor;
mod process;
mod reload;
mod renewal;
mod shutdown;
mod start;
mod state_file;
pub(crate) mod status;
pub(crate) mod streams;
mod usage;
mod workers;

use std::net::SocketAddr;
use std::rc::Rc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, mpsc};
use std::thread::JoinHandle;

pub(crate) use handover::Predecessor;
pub(crate) use start::StartOptions;

use self::process::Process;
use self::shutdown::Signals;
use crate::config::Config;
use crate::telemetry::{log, panics};

pub(crate) struct Server {
    listeners: Vec<(Arc<str>, SocketAddr)>,
    admin: Vec<SocketAddr>,
    thread: JoinHandle<()>,
    has_quit: Arc<AtomicBool>,
}

/// Says what failed, and how to fix it.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub(crate) struct StartError(String);

/// Why a process ended.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Ending {
    /// By SIGTERM, Ctrl-C or a handover.
    Stopped,
    /// By SIGQUIT, which left its ports to another program.
    Quit,
}

impl Server {
    /// Returns once the server accepts connections.
    pub(crate) fn start(config: Config) -> Result<Self, StartError> {
        Self::start_with(config, None, StartOptions::default())
    }

    pub(crate) fn start_with(
        config: Config,
        predecessor: Option<Predecessor>,
        options: StartOptions,
    ) -> Result<Self, StartError> {
        panics::install_hook();
        let (report, started) = mpsc::channel();
        let has_quit = Arc::<AtomicBool>::default();
        let quit = has_quit.clone();
        let control = move || {
            let runtime = match workers::runtime() {
                Ok(runtime) => runtime,
                Err(error) => return drop(report.send(Err(format!("cannot start a runtime: {error}")))),
            };
            runtime.block_on(async {
                match launch(config, predecessor, options).await {
                    Ok((process, signals)) => {
                        let _ = report.send(Ok(process.addresses()));
                        shutdown::run_until_stopped(&process, signals).await;
                        quit.store(process.has_quit.get(), Relaxed);
                    }
                    Err(error) => drop(report.send(Err(error))),
                }
            });
            // A name lookup may still block one of its threads.
            runtime.shutdown_background();
            log::flush();
        };
        let thread = panics::spawn_critical_thread("control".into(), control);
        let thread = thread.map_err(|error| StartError(format!("cannot start a thread: {error}")))?;
        let addresses = started.recv().unwrap_or_else(|_| Err("the control thread failed".into()));
        let (listeners, admin) = addresses.inspect_err(|_| log::flush()).map_err(StartError)?;
        Ok(Self { listeners, admin, thread, has_quit })
    }

    /// Each listener's name, with an address as it was bound.
    pub(crate) fn listeners(&self) -> Vec<(Arc<str>, SocketAddr)> {
        self.listeners.clone()
    }

    pub(crate) fn admin(&self) -> Vec<SocketAddr> {
        self.admin.clone()
    }

    /// Blocks until a signal or a handover has stopped it.
    pub(crate) fn wait(self) -> Ending {
        // It cannot fail: a panic of that thread ends the process.
        let _ = self.thread.join();
        if self.has_quit.load(Relaxed) { Ending::Quit } else { Ending::Stopped }
    }
}

async fn launch(
    config: Config,
    mut predecessor: Option<Predecessor>,
    options: StartOptions,
) -> Result<(Rc<Process>, Signals), String> {
    let started = async {
        let signals = Signals::listen().map_err(|error| format!("cannot listen for signals: {error}"))?;
        let inherited = predecessor.as_mut().map(Predecessor::inherited);
        Ok((start::start(config, inherited, options).await?, signals))
    };
    let started: Result<_, String> = started.await;
    match (predecessor, &started) {
        (Some(predecessor), Ok(_)) => {
            predecessor.report(None).map_err(|_| "the process that was handing over has been stopped")?
        }
        (Some(predecessor), Err(error)) => drop(predecessor.report(Some(error))),
        (None, Ok(_)) => drop(sd_notify::notify(&[sd_notify::NotifyState::Ready])),
        (None, Err(_)) => {}
    }
    started
}
