//! Opens a client's port-forward again, as that client, and only to the pod that it first reached.

use std::future::poll_fn;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use http::header::{ACCEPT, CONNECTION, CONTENT_LENGTH, UPGRADE};
use http::request::Parts;
use http::{HeaderMap, HeaderValue, Method, Request, StatusCode, Uri, Version};
use serde::Deserialize;
use tokio::time::{Instant, sleep, timeout};
use tracing::Instrument;

use super::record::{AUDIT_ID, new_audit_id};
use crate::k8s::port_forward::{StreamProtocol, protocol_of};
use crate::k8s::request::RequestInfo;
use crate::net::body::{BodySource, Chunk};
use crate::net::{self, Buffer, UpstreamTls};
use crate::pacing::Backoff;
use crate::proxy::context::RequestContext;
use crate::proxy::pipeline::{Call, Forwarded, Pipeline};
use crate::proxy::refusal::Refusal;
use crate::upstream::connection::{self, ReplayBody};
use crate::upstream::{Backend, InFlightGuard, PickHints, WorkKind};

/// For one backend to open a session and to name the pod. A loaded kubelet takes seconds.
const ATTEMPT_TIMEOUT: Duration = Duration::from_secs(5);
/// Between rounds over backends that were busy or not there.
const BACKOFF: Backoff = Backoff::new(Duration::from_millis(250), Duration::from_secs(4));
/// How long a port-forward with no backend waits for one. It covers the restart of a cluster's only apiserver.
const STRANDED_TIMEOUT: Duration = Duration::from_secs(90);
/// No object is larger than etcd's limit of 1.5 MiB.
const MAX_POD_BYTES: usize = 2 << 20;
const METADATA_ONLY: &str = "application/json;as=PartialObjectMetadata;g=meta.k8s.io;v=v1,application/json";

#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
pub(super) struct PodUid(Box<str>);

#[derive(Clone, Debug, thiserror::Error)]
pub(super) enum RedialError {
    #[error("no apiserver is ready and reaches the pod's node")]
    Unavailable,
    #[error("the pod is gone")]
    PodGone,
    #[error("the user's {0} was answered with {1}")]
    Refused(&'static str, StatusCode),
    #[error("the load balancer no longer lets this client in")]
    Denied,
}

/// The client's request, in a copy that does not keep the connection's read buffers alive.
pub(super) struct Redialer {
    context: Rc<RequestContext>,
    method: Method,
    uri: Uri,
    version: Version,
    headers: Rc<HeaderMap>,
}

/// A new session with a backend, on which nothing has been sent.
pub(super) struct Redialed {
    pub stream: (UpstreamTls, Buffer),
    pub in_flight: InFlightGuard,
    pub audit_id: String,
}

impl Redialer {
    pub(super) fn new(head: &Parts, context: &Rc<RequestContext>) -> Self {
        let uri = head.uri.to_string().try_into().unwrap_or_else(|_| head.uri.clone());
        let headers = context.conn.saved_headers.save(&head.headers);
        Self { context: context.clone(), method: head.method.clone(), uri, version: head.version, headers }
    }

    /// Asks which pod has the name, just after the first 101. kubectl too finds a pod by its name alone at that moment.
    pub(super) async fn identify_pod(self: Rc<Self>, first: Arc<Backend>) -> Result<PodUid, RedialError> {
        let ask = async |backend| timeout(ATTEMPT_TIMEOUT, self.pod_uid(backend)).await;
        let mut answer = ask(first.clone()).await;
        if let (Err(_) | Ok(Err(RedialError::Unavailable)), Some(other)) = (&answer, self.targets(&first).first()) {
            answer = ask(other.clone()).await;
        }
        answer.unwrap_or(Err(RedialError::Unavailable))
    }

    /// Tries each ready backend once, and `from` last.
    pub(super) async fn redial(
        &self,
        from: &Backend,
        pod: &PodUid,
        protocol: StreamProtocol,
    ) -> Result<Redialed, RedialError> {
        let mut error = RedialError::Unavailable;
        for backend in self.targets(from) {
            match timeout(ATTEMPT_TIMEOUT, self.open(backend, pod, protocol)).await {
                Ok(Ok(redialed)) => return Ok(redialed),
                Ok(Err(RedialError::Unavailable)) | Err(_) => {}
                Ok(Err(refusal)) => error = refusal,
            }
        }
        Err(error)
    }

    /// For a port-forward that has lost its backend: also waits for one to come back.
    pub(super) async fn recover(
        &self,
        from: &Backend,
        pod: &PodUid,
        protocol: StreamProtocol,
    ) -> Result<Redialed, RedialError> {
        let (mut backoff, deadline) = (BACKOFF, Instant::now() + STRANDED_TIMEOUT);
        from.request_probe();
        sleep(self.context.conn.pool.move_delay()).await;
        loop {
            match self.redial(from, pod, protocol).await {
                Err(RedialError::Unavailable) if Instant::now() < deadline => sleep(backoff.next_pause()).await,
                outcome => return outcome,
            }
        }
    }

    fn targets(&self, from: &Backend) -> Vec<Arc<Backend>> {
        let hints = PickHints { certified: self.context.has_certificate_user(), ..PickHints::default() };
        let mut targets = self.context.conn.pool.watch_targets(&hints);
        targets.sort_by_cached_key(|backend| {
            let status = backend.status();
            (backend.id == from.id, status.backup, status.spared.is_some(), backend.open(WorkKind::Tunnel))
        });
        targets
    }

    /// The pod is checked after the 101: a UID is never used again, so the session can have reached no other.
    async fn open(
        &self,
        backend: Arc<Backend>,
        pod: &PodUid,
        protocol: StreamProtocol,
    ) -> Result<Redialed, RedialError> {
        let (mut head, audit_id) = (self.head(self.method.clone(), self.uri.clone()), new_audit_id());
        head.headers.extend(audit_id.parse().map(|id| (AUDIT_ID, id)));
        let Forwarded { response, in_flight, .. } =
            self.send(head, self.context.info.clone(), &backend, WorkKind::Tunnel).await?;
        if response.status() != StatusCode::SWITCHING_PROTOCOLS || protocol_of(response.headers()) != Some(protocol) {
            return Err(RedialError::of("request to forward ports", response.status()));
        }
        let stream =
            connection::upgraded(&mut response.map(|body| body.rest)).await.map_err(|_| RedialError::Unavailable)?;
        net::limit_unsent(stream.0.get_ref().0.stream());
        if self.pod_uid(backend).await? != *pod {
            return Err(RedialError::PodGone);
        }
        Ok(Redialed { stream, in_flight, audit_id })
    }

    async fn pod_uid(&self, backend: Arc<Backend>) -> Result<PodUid, RedialError> {
        #[derive(Deserialize)]
        struct Pod {
            metadata: Metadata,
        }
        #[derive(Deserialize)]
        struct Metadata {
            uid: PodUid,
        }
        let mut uri = self.uri.clone().into_parts();
        uri.path_and_query = self.uri.path().rsplit_once("/portforward").and_then(|(pod, _)| pod.parse().ok());
        let uri = Uri::from_parts(uri).map_err(|_| RedialError::Unavailable)?;
        let info = RequestInfo::new(&Method::GET, &uri, false);
        let mut head = self.head(Method::GET, uri);
        for name in [CONNECTION, UPGRADE, CONTENT_LENGTH, AUDIT_ID] {
            head.headers.remove(name);
        }
        head.headers.insert(ACCEPT, HeaderValue::from_static(METADATA_ONLY));
        let Forwarded { mut response, in_flight: _counted, .. } =
            self.send(head, info, &backend, WorkKind::Request).await?;
        if response.status() != StatusCode::OK {
            return Err(RedialError::of("request to get the pod", response.status()));
        }
        let mut body = Vec::new();
        while let Ok(Chunk::Data(data)) = poll_fn(|cx| response.body_mut().poll_chunk(cx)).await
            && body.len() < MAX_POD_BYTES
        {
            body.extend(data);
        }
        serde_json::from_slice(&body).map(|pod: Pod| pod.metadata.uid).map_err(|_| RedialError::Unavailable)
    }

    fn head(&self, method: Method, uri: Uri) -> Parts {
        let (mut head, ()) = Request::new(()).into_parts();
        (head.method, head.uri, head.version, head.headers) =
            (method, uri, self.version, HeaderMap::clone(&self.headers));
        head
    }

    async fn send(
        &self,
        head: Parts,
        info: RequestInfo,
        backend: &Arc<Backend>,
        kind: WorkKind,
    ) -> Result<Forwarded, RedialError> {
        let context = self.context.child(info, backend.clone(), kind);
        let outcome = Pipeline.call(Call::new(head, ReplayBody::EMPTY, context.clone()));
        outcome.instrument(context.span.clone()).await.map_err(|refusal| match refusal {
            Refusal::Denied(_) | Refusal::Certificate(_) | Refusal::Misdirected => RedialError::Denied,
            _ => RedialError::Unavailable,
        })
    }
}

impl RedialError {
    fn of(request: &'static str, status: StatusCode) -> Self {
        match status {
            StatusCode::NOT_FOUND => Self::PodGone,
            _ if status == StatusCode::TOO_MANY_REQUESTS || status.is_server_error() => Self::Unavailable,
            _ => Self::Refused(request, status),
        }
    }
}
