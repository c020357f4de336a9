//! One look at a backend, with the probe and the front-proxy check that the running process uses.

use std::net::SocketAddr;
use std::sync::Arc;

use futures_util::future::join_all;

use super::backend::BackendState;
use super::front_proxy::{self, Proof};
use super::health::Prober;
use super::observation::{Observation, ProbeResult};
use super::resolve;
use super::session::ProbeTarget;
use super::settings::PoolSettings;
use super::timing::INSPECTION_TIMEOUT;
use super::version::{self, VersionRead};
use crate::config::{self, Timeouts};
use crate::failure::Handshake;
use crate::k8s::version::ServerVersion;

pub(crate) struct Inspection {
    pub address: SocketAddr,
    pub state: BackendState,
    pub reason: String,
    /// The probe got 401 or 403: the backend lives, but its shutdowns would be invisible.
    pub unauthorised: bool,
    pub handshake: Option<Arc<Handshake>>,
    /// Absent where the pool has no `front_proxy` or the backend was not reached. An error gives the cause and fix.
    pub front_proxy: Option<Result<(), String>>,
    pub warnings: Vec<String>,
    pub version: Option<ServerVersion>,
}

/// One for each of the backend's addresses. Fails where its name does not resolve.
pub(crate) async fn inspect(
    pool: &Arc<config::PoolConfig>,
    backend: &config::BackendConfig,
    timeouts: Timeouts,
) -> Result<Vec<Inspection>, String> {
    let settings = PoolSettings::new(pool.clone(), timeouts, Vec::new(), None);
    let settings = Arc::new(PoolSettings { probe_timeout: settings.probe_timeout.max(INSPECTION_TIMEOUT), ..settings });
    let addresses = resolve::lookup(&backend.address, &[]).await?;
    let targets = addresses.into_iter().map(|address| ProbeTarget { name: backend.address.clone(), address });
    Ok(join_all(targets.map(|target| inspect_address(&settings, target))).await)
}

async fn inspect_address(settings: &Arc<PoolSettings>, target: ProbeTarget) -> Inspection {
    let ProbeResult { observation, reason, failed_handshake, .. } =
        Prober::new(settings.clone(), target.clone()).probe().await;
    let (mut front_proxy, mut warnings) = (None, Vec::new());
    if settings.config.front_proxy.is_some() && observation.is_answer() {
        front_proxy = Some(front_proxy::check(settings, &target, INSPECTION_TIMEOUT).await.and_then(|result| {
            warnings = result.warnings;
            if let Proof::Refused { why, .. } = result.proof { Err(why.to_string()) } else { Ok(()) }
        }));
    }
    let version =
        if observation.is_answer() { version::read(settings, &target).await } else { VersionRead::Unanswered };
    Inspection {
        version: if let VersionRead::Read(version) = version { Some(version) } else { None },
        address: target.address,
        state: observation.state().unwrap_or(BackendState::Unknown),
        reason,
        unauthorised: observation == Observation::Unauthorised,
        handshake: failed_handshake,
        front_proxy,
        warnings,
    }
}
