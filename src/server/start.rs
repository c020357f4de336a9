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
use super::{accept, access, commands, enforce, housekeeping, renewal, streams};
use crate::config::Config;
use crate::net::descriptors;
use crate::telemetry::panics::critical;
use crate::upstream::{self, BackendState, FrontProxyVerdict, Pool};

/// How long the first connections wait for the first probes, so that they go to a backend that is ready.
const FIRST_PROBES_TIMEOUT: Duration = Duration::from_millis(500);

pub(super) async fn start(
    config: Config,
    inherited: Inherited,
    binary: Option<PathBuf>,
) -> Result<Rc<Process>, String> {
    let open_files = descriptors::raise_limit();
    let config = Arc::new(config);
    let process = Rc::new(Process::new(config.clone(), binary)?);
    let predecessor = inherited.control_conn.and_then(|socket| ControlConn::new(socket).ok());
    *process.predecessor.lock().await = predecessor.map(PredecessorConn::new);
    access::set_commanded(inherited.blocks);
    config.control_socket.as_deref().into_iter().for_each(upstream::name_control_socket);
    process.apply_file(config.clone(), open_access_log(&config)?, inherited.sockets).await?;
    let mut control =
        config.control_socket.as_deref().map(|path| ControlSocket::open(path, inherited.control)).transpose()?;
    for (pool, backend) in &inherited.drains {
        process.pool(pool).inspect(|pool| pool.set_drained(backend, true));
    }
    config.warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
    let _ = timeout(FIRST_PROBES_TIMEOUT, join_all(process.pools().iter().map(|pool| first_probes(pool)))).await;
    accept::start(&process);
    if let Some(control) = &mut control {
        let process = process.clone();
        control.serve(move |stream| drop(spawn_local(commands::serve_connection(process.clone(), stream))));
    }
    process.control.replace(control);
    spawn_local(critical("housekeeping", housekeeping::run(process.clone())));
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
        status if status.probed == BackendState::Ready => !checks || status.verdict != FrontProxyVerdict::Pending,
        status => status.probed != BackendState::Unknown,
    };
    let has_all_backends = || pool.config().discover.is_none() || pool.discovery().is_some();
    pool.wait_until(|| has_all_backends() && pool.backends().iter().all(is_known)).await;
}
