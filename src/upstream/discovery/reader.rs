//! Asks a backend for the `kubernetes` Service's addresses. It polls, since a kubelet may get Endpoints but not watch them.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use http::header::ACCEPT;
use http::{HeaderMap, HeaderValue, Request, StatusCode, Uri};
use tokio::time::{Instant, timeout};

use super::{Problem, credential, endpoints};
use crate::config::PoolConfig;
use crate::upstream::backend::{Backend, BackendId, BackendState};
use crate::upstream::dial::Dialer;
use crate::upstream::membership::service_name;
use crate::upstream::pool::Pool;
use crate::upstream::session::{ProbeSession, ProbeTarget, WholeResponse};

/// Version 0 is answered from the apiserver's cache, and costs etcd nothing.
const ENDPOINTS: &str = "/api/v1/namespaces/default/endpoints/kubernetes?resourceVersion=0";
const SLICE: &str = "/apis/discovery.k8s.io/v1/namespaces/default/endpointslices/kubernetes?resourceVersion=0";
/// For a connection, and for an answer.
const TIMEOUT: Duration = Duration::from_secs(5);
/// Then another backend is drawn, so that nodes do not all stay with their seed, and the credential is read again.
const CONNECTION_LIFETIME: Duration = Duration::from_mins(5);

const SEE_BACKENDS: &str = "see the backends' states; those that are known stay in use";

#[derive(Default)]
pub(super) struct ListReader {
    connection: Option<ListConnection>,
    /// Asked again only if no other is as fit.
    failed: Option<BackendId>,
}

struct ListConnection {
    session: ProbeSession,
    backend: Arc<Backend>,
    target: ProbeTarget,
    headers: HeaderMap,
    /// What it was made with.
    config: Arc<PoolConfig>,
    expires: Instant,
    /// The one that worked last comes first.
    paths: [&'static str; 2],
}

impl ListReader {
    pub(super) async fn read(&mut self, pool: &Pool) -> Result<Vec<SocketAddr>, Problem> {
        let mut connection = match self.connection.take() {
            Some(open) if open.is_usable(pool) => open,
            _ => self.connect(pool).await?,
        };
        self.failed = Some(connection.backend.id);
        let listed = connection.list().await?;
        (self.connection, self.failed) = (Some(connection), None);
        Ok(listed)
    }

    async fn connect(&mut self, pool: &Pool) -> Result<ListConnection, Problem> {
        let settings = Arc::clone(&pool.settings());
        let config = settings.config.clone();
        let (roots, credential) = (credential::roots(&config).await?, credential::credential(&config).await?);
        let backend = self.choose(pool).ok_or_else(|| Problem::new("discovery has no backend to ask", SEE_BACKENDS))?;
        self.failed = Some(backend.id);
        // Without `ca` nothing has needed a seed's certificate to have the seed's own name.
        let name = if config.ca.is_some() { backend.name.clone() } else { service_name(backend.address.port()) };
        let target = ProbeTarget { name, address: backend.address };
        let dialer = Dialer::new(Some(&roots), credential.key_pair.as_ref(), &[b"http/1.1"]);
        let open = async { ProbeSession::start(target.connect_tls(&settings, &dialer).await?).await };
        let session = in_time(&target, open).await?;
        let expires = Instant::now() + CONNECTION_LIFETIME.mul_f64(1.0 - fastrand::f64() / 2.0);
        Ok(ListConnection {
            session,
            backend,
            target,
            headers: credential.headers,
            config,
            expires,
            paths: [ENDPOINTS, SLICE],
        })
    }

    /// One that is unready or shutting down may still know of its successors.
    fn choose(&self, pool: &Pool) -> Option<Arc<Backend>> {
        let mut backends = pool.backends();
        backends.retain(|backend| backend.status().is_verified() && backend.status().removed.is_none());
        fastrand::shuffle(&mut backends);
        backends.into_iter().min_by_key(|backend| (backend.probed(), Some(backend.id) == self.failed))
    }
}

impl ListConnection {
    fn is_usable(&self, pool: &Pool) -> bool {
        let is_current = Instant::now() < self.expires && Arc::ptr_eq(&self.config, &pool.config());
        let status = self.backend.status();
        is_current && !self.session.is_closed() && status.probed == BackendState::Ready && status.removed.is_none()
    }

    /// Endpoints are deprecated, but are all that a kubelet may read.
    async fn list(&mut self) -> Result<Vec<SocketAddr>, Problem> {
        let mut answer = self.get(self.paths[0]).await?;
        if matches!(answer.status(), StatusCode::FORBIDDEN | StatusCode::NOT_FOUND)
            && let Ok(other) = self.get(self.paths[1]).await
            && other.status() == StatusCode::OK
        {
            self.paths.reverse();
            answer = other;
        }
        let (address, code) = (self.target.address, answer.status().as_u16());
        let fix = match code {
            200 => {
                let other = || {
                    Problem::new(
                        format!("{address} answered discovery with something other than Endpoints"),
                        SEE_BACKENDS,
                    )
                };
                return endpoints::addresses(answer.body()).ok_or_else(other);
            }
            401 => "renew the credential of discover.kubeconfig, or check that it is for this cluster",
            403 => {
                "kubectl -n default create role apilb-discover --verb=get --resource=endpoints --resource-name=kubernetes, \
                and bind that user to it"
            }
            404 => "check the apiservers' --endpoint-reconciler-type: with none, they do not list themselves",
            _ => SEE_BACKENDS,
        };
        let status: serde_json::Value = serde_json::from_slice(answer.body()).unwrap_or_default();
        let message = status["message"].as_str().unwrap_or("no reason given");
        Err(Problem::new(format!("{address} answered discovery with {code}: {message}"), fix))
    }

    async fn get(&mut self, path: &'static str) -> Result<WholeResponse, Problem> {
        let mut request = Request::default();
        (*request.uri_mut(), *request.headers_mut()) = (Uri::from_static(path), self.headers.clone());
        request.headers_mut().insert(ACCEPT, HeaderValue::from_static("application/json"));
        in_time(&self.target, self.session.fetch(&self.target, request)).await
    }
}

async fn in_time<T, E: ToString>(target: &ProbeTarget, step: impl Future<Output = Result<T, E>>) -> Result<T, Problem> {
    let why = match timeout(TIMEOUT, step).await {
        Ok(Ok(done)) => return Ok(done),
        Ok(Err(error)) => error.to_string(),
        Err(_) => format!("no answer in {TIMEOUT:?}"),
    };
    Err(Problem::new(format!("discovery cannot ask {}: {why}", target.address), SEE_BACKENDS))
}
