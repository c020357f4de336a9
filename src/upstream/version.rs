//! Keeps each backend's Kubernetes version current.
//!
//! It is asked apart from the probes, since Priority and Fairness can hold `/version`, and a probe must not wait.

use std::sync::Arc;

use http::header::AUTHORIZATION;
use http::{Request, StatusCode, Uri};
use http_body_util::Full;
use tokio::time::timeout;

use super::backend::{Backend, BackendState};
use super::dial::Dialer;
use super::pool::Pool;
use super::session::{OWN_USER, ProbeSession, ProbeTarget, WholeResponse};
use super::settings::PoolSettings;
use super::timing::{VERSION_INTERVAL, VERSION_RETRY, VERSION_TIMEOUT};
use crate::config::{PoolKind, Scheme};
use crate::k8s::identity::User;
use crate::k8s::version::ServerVersion;

pub(super) async fn follow(pool: Arc<Pool>, backend: Arc<Backend>) {
    let target = ProbeTarget { name: backend.name.clone(), address: backend.address };
    let mut retry = VERSION_RETRY;
    loop {
        pool.wait_until(|| backend.probed() == BackendState::Ready).await;
        let (settings, epoch) = (Arc::clone(&pool.settings()), backend.status().process.epoch);
        let pause = match read(&settings, &target).await {
            VersionRead::Read(version) => {
                tracing::debug!(backend = %backend.address, %version, "backend version");
                backend.status.edit().process.version = Some(version);
                VERSION_INTERVAL
            }
            VersionRead::Absent => {
                backend.status.edit().process.version = None;
                VERSION_INTERVAL
            }
            VersionRead::Unanswered => retry.next_pause(),
        };
        drop(settings);
        if timeout(pause, pool.wait_until(|| backend.status.load().process.epoch != epoch)).await.is_ok() {
            retry = VERSION_RETRY;
        }
    }
}

pub(super) enum VersionRead {
    Read(ServerVersion),
    /// It is no apiserver, or is not to be spoken to.
    Absent,
    Unanswered,
}

/// With the probes' credential, and where that is refused, as a user behind the front-proxy certificate.
pub(super) async fn read(settings: &PoolSettings, target: &ProbeTarget) -> VersionRead {
    let config = &settings.config;
    let probes_this_port = config.health.scheme == Scheme::Https && config.health.port.is_none();
    if config.kind != PoolKind::Apiserver || !config.terminated && !probes_this_port {
        return VersionRead::Absent;
    }
    let mut request = Request::new(Full::default());
    *request.uri_mut() = Uri::from_static("/version");
    let mut as_user = request.clone();
    User::named(OWN_USER).add_headers(as_user.headers_mut());
    // A credential that was given for another port is not shown to this one.
    let dialers = if probes_this_port {
        request.headers_mut().extend(config.health.authorization.clone().map(|token| (AUTHORIZATION, token)));
        &settings.dialers.probe
    } else {
        &settings.dialers.plain
    };
    let mut answer = fetch(settings, target, &dialers.http1, request).await;
    if answer.as_ref().is_some_and(|answer| matches!(answer.status().as_u16(), 401 | 403))
        && let Some(dialers) = &settings.dialers.front_proxy
    {
        answer = fetch(settings, target, &dialers.http1, as_user).await;
    }
    match answer {
        Some(answer) if matches!(answer.status(), StatusCode::OK | StatusCode::NOT_FOUND) => {
            ServerVersion::parse(answer.body()).map_or(VersionRead::Absent, VersionRead::Read)
        }
        _ => VersionRead::Unanswered,
    }
}

async fn fetch(
    settings: &PoolSettings,
    target: &ProbeTarget,
    dialer: &Dialer,
    request: Request<Full<bytes::Bytes>>,
) -> Option<WholeResponse> {
    let exchange = async {
        let mut session = ProbeSession::start(target.connect_tls(settings, dialer).await.ok()?).await.ok()?;
        session.fetch(target, request).await.ok()
    };
    timeout(VERSION_TIMEOUT, exchange).await.ok()?
}
