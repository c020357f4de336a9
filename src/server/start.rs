//! The start of a process, in order.

use std::path::PathBuf;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use tokio::task::spawn_local;
use tokio::time::timeout;

use super::control::ControlConn;
use super::control_socket::ControlSocket;
use super::handover::Inherited;
use super::predecessor::PredecessorConn;
use super::process::{Process, open_access_log};
use super::{accept, commands, enforce, housekeeping, renewal, streams};
use crate::config::Config;
use crate::net::descriptors;
use crate::telemetry::panics::critical;
use crate::upstream::{self, BackendState, FrontProxyVerdict, Pool};

/// How long the first connections wait for the first probes, so that they go to a backend that is ready.
const FIRST_PROBES_TIMEOUT: Duration = Duration::from_millis(500);
/// How long the report of having started waits for them, while the old proxy serves and no client is kept waiting.
const STANDBY_PROBES_TIMEOUT: Duration = Duration::from_secs(10);

/// What `apilb run` knows besides the configuration.
#[derive(Default)]
pub(crate) struct StartOptions {
    /// The binary that a handover starts. Without it, handovers are refused.
    pub binary: Option<PathBuf>,
    pub wait_for_port: bool,
}

pub(super) async fn start(
    config: Config,
    inherited: Option<Inherited>,
    options: StartOptions,
) -> Result<Rc<Process>, String> {
    let open_files = descriptors::raise_limit();
    let config = Arc::new(config);
    let process = Rc::new(Process::new(config.clone(), options.binary)?);
    // After a handover too, so that a file which cannot be read is not overwritten.
    let saved = process.state_file.load(&config).await;
    let inherited = inherited.unwrap_or_else(|| {
        let (drains, blocks) = (saved.drains.len(), saved.blocks.len());
        if drains + blocks > 0 {
            tracing::warn!(
                drains,
                blocks,
                "restored what commands had set before the restart; `apilb status` lists it"
            );
        }
        Inherited { commanded: saved, ..Inherited::default() }
    });
    let predecessor = inherited.control_conn.and_then(|socket| ControlConn::new(socket).ok());
    *process.predecessor.lock().await = predecessor.map(PredecessorConn::new);
    process.blocks.adopt(inherited.commanded.blocks);
    config.control_socket.as_deref().into_iter().for_each(upstream::name_control_socket);
    process.waits_for_ports.set(options.wait_for_port);
    process.apply_file(config.clone(), open_access_log(&config)?, inherited.sockets).await?;
    process.waits_for_ports.set(false);
    let mut control =
        config.control_socket.as_deref().map(|path| ControlSocket::open(path, inherited.control)).transpose()?;
    process.drains.adopt(inherited.commanded.drains, &process.pools());
    config.warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
    process.blocks.without_pool(&config).iter().for_each(|warning| tracing::warn!("{warning}"));
    let pools = process.pools();
    let all_probed = || join_all(pools.iter().map(|pool| first_probes(pool)));
    let _ = timeout(FIRST_PROBES_TIMEOUT, all_probed()).await;
    for pool in pools.iter().filter(|pool| process.drains.review(pool)) {
        spawn_local(critical("restored drains", housekeeping::review_restored_drains(process.clone(), pool.clone())));
    }
    accept::start(&process);
    if !process.awaited_ports().is_empty() {
        let _ = timeout(STANDBY_PROBES_TIMEOUT, all_probed()).await;
    }
    if let Some(control) = &mut control {
        let process = process.clone();
        control.serve(move |stream| drop(spawn_local(commands::serve_connection(process.clone(), stream))));
    }
    process.control.replace(control);
    spawn_local(critical("housekeeping", housekeeping::run(process.clone())));
    spawn_local(critical("state file", housekeeping::keep_state_saved(process.clone())));
    spawn_local(critical("renewal", renewal::follow_files(process.clone())));
    spawn_local(critical("access rules", enforce::keep_predecessor_told(process.clone())));
    spawn_local(critical("earlier process", streams::follow_predecessor(process.clone())));
    let version = env!("CARGO_PKG_VERSION");
    tracing::info!(pid = std::process::id(), version, workers = process.workers.count(), open_files, "serving");
    Ok(process)
}

async fn first_probes(pool: &Pool) {
    let checks = pool.carries_certificate_users();
    let is_known = |backend: &Arc<upstream::Backend>| match backend.status() {
        status if status.probed == BackendState::Ready => {
            !checks || status.process.verdict != FrontProxyVerdict::Pending
        }
        status => status.probed != BackendState::Unknown,
    };
    let has_all_backends = || pool.config().discover.is_none() || pool.discovery().is_some();
    pool.wait_until(|| has_all_backends() && pool.backends().iter().all(is_known)).await;
}
