//! Keeps an exec, an attach or a port-forward in sight: in the audit log, in our log, and in the table of open work.

use std::pin::Pin;
use std::rc::Rc;
use std::sync::Arc;
use std::task::Context;
use std::time::Duration;

use http::request::Parts;
use http::{HeaderMap, HeaderName, HeaderValue, StatusCode};
use tokio::time::{Sleep, sleep};

use crate::k8s::pod_stream::PodStreamRequest;
use crate::k8s::request::RequestInfo;
use crate::proxy::context::RequestContext;
use crate::telemetry::pod_streams::{self, PodStream, PodStreamId, PodStreamReport};
use crate::upstream::{InFlightGuard, StreamHandle};
use crate::who::Who;
use crate::work::Work;

pub(super) const AUDIT_ID: HeaderName = HeaderName::from_static("audit-id");
/// Of an Audit-ID that the client chose. The apiserver's own have 36.
const MAX_AUDIT_ID_BYTES: usize = 256;
/// A token's user may be learned only after its first request has begun, so the name is read once more after this.
const NAME_DELAY: Duration = Duration::from_secs(1);

/// A request for a stream, until it has its 101. If it is dropped before then, it counts as refused.
pub(super) struct PendingRecord {
    request: Option<PodStreamRequest>,
    audit_id: String,
}

/// An open stream. Its end is logged when this is dropped, with the context's `end`.
pub(super) struct Record {
    pub stream: Arc<PodStream>,
    pub exit_code: Option<i32>,
    context: Rc<RequestContext>,
    name_timer: Option<Pin<Box<Sleep>>>,
}

impl PendingRecord {
    /// Gives the request an Audit-ID if it has none: a 101 does not name the apiserver's, but the apiserver adopts ours.
    pub(super) fn prepare(info: &RequestInfo, head: &mut Parts) -> Option<Self> {
        let request = PodStreamRequest::of(info, &head.uri, &head.headers)?;
        if head.headers.get(AUDIT_ID).is_none_or(HeaderValue::is_empty) {
            head.headers.insert(AUDIT_ID, new_audit_id().parse().ok()?);
        }
        let id = head.headers.get(AUDIT_ID)?.as_bytes();
        let audit_id = String::from_utf8_lossy(&id[..id.len().min(MAX_AUDIT_ID_BYTES)]).into_owned();
        Some(Self { request: Some(request), audit_id })
    }

    pub(super) fn start(mut self, in_flight: &InFlightGuard, context: &Rc<RequestContext>) -> Option<Record> {
        let headers = HeaderMap::from_iter(self.audit_id.parse().map(|id| (AUDIT_ID, id)));
        context.note_response(StatusCode::SWITCHING_PROTOCOLS, &headers);
        let who = context.who();
        let report = PodStreamReport {
            id: PodStreamId::random(),
            who: who.to_string(),
            client: context.conn.info.peer,
            request: self.request.take()?,
            pool: context.conn.pool.name.to_string(),
            backend: in_flight.backend().address,
            audit_id: std::mem::take(&mut self.audit_id),
            age_seconds: 0,
            idle_seconds: 0,
            bytes_from_client: 0,
            bytes_to_client: 0,
        };
        Some(Record {
            stream: Arc::new(PodStream::start(report, context.started.elapsed())),
            exit_code: None,
            context: context.clone(),
            name_timer: (!matches!(who, Who::User(_))).then(|| Box::pin(sleep(NAME_DELAY))),
        })
    }
}

impl Drop for PendingRecord {
    fn drop(&mut self) {
        self.request.iter().for_each(pod_streams::count_refused);
    }
}

impl Record {
    /// Lists the stream as being on a backend. `work` is its request, or a further link of a port-forward.
    pub(super) fn register(&self, in_flight: InFlightGuard, work: Rc<dyn Work>) -> StreamHandle {
        StreamHandle::new(in_flight, work, |placement| {
            self.context.describe(placement);
            placement.pod_stream = Some(self.stream.clone());
        })
    }

    pub(super) fn poll_name(&mut self, cx: &mut Context<'_>) {
        if self.name_timer.take_if(|timer| timer.as_mut().poll(cx).is_ready()).is_some() {
            self.stream.rename_client(self.context.who().to_string());
        }
    }
}

impl Drop for Record {
    fn drop(&mut self) {
        if let who @ Who::User(_) = self.context.who() {
            self.stream.rename_client(who.to_string());
        }
        self.stream.end(self.context.end.get(), self.exit_code);
    }
}

/// A random UUID, as the apiserver's own ids are.
pub(super) fn new_audit_id() -> String {
    uuid::Builder::from_random_bytes(fastrand::u128(..).to_le_bytes()).into_uuid().to_string()
}
