//! Opens a client's watch or log again, on another backend and as that client.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use http::request::Parts;
use http::{HeaderMap, Request, StatusCode, Uri, Version};
use tracing::Instrument;
use tracing::field::display;

use crate::config::Balance;
use crate::proxy::context::RequestContext;
use crate::proxy::downstream::DownstreamConn;
use crate::proxy::pipeline::{Call, Forwarded, Pipeline};
use crate::proxy::refusal::Refusal;
use crate::upstream::connection::ReplayBody;
use crate::upstream::{Backend, BackendId, InFlightGuard, Mobility, PickHints, StreamCommand, StreamHandle, WorkKind};

/// For a backend to answer. A stream that still has its backend pauses meanwhile, and so gives up sooner.
pub(super) const OPEN_TIMEOUT: Duration = Duration::from_secs(2);
pub(super) const STRANDED_OPEN_TIMEOUT: Duration = Duration::from_secs(5);
/// Between a stranded stream's rounds over backends that were busy or not there.
pub(super) const BACKOFF: [Duration; 3] = [Duration::from_millis(250), Duration::from_secs(1), Duration::from_secs(2)];
/// A stream whose backends fail it this often in a row, each within `STABLE_AFTER`, is not worth another move.
pub(super) const MAX_FALSE_STARTS: u8 = 4;
pub(super) const STABLE_AFTER: Duration = Duration::from_secs(10);

/// Why a backend did not take a stream. From the least to the most hopeful.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, thiserror::Error)]
pub(crate) enum ResumeError {
    #[error("the user may no longer read this, or the answer does not continue the stream")]
    Denied,
    #[error("its history does not reach back to the resume point")]
    Expired,
    #[error("it is busy or does not answer")]
    Unavailable,
}

/// A request as the client sent it, in a copy that does not keep the connection's read buffers alive.
pub(super) struct SavedRequest {
    pub pipeline: Pipeline,
    pub uri: Uri,
    version: Version,
    headers: Rc<HeaderMap>,
}

/// A stream's link to its client's connection, its pool and the pipeline.
pub(super) struct Reopener {
    pub request: SavedRequest,
    pub context: Rc<RequestContext>,
    handle: RefCell<StreamHandle>,
}

impl SavedRequest {
    pub(super) fn new(pipeline: &Pipeline, head: &Parts, conn: &DownstreamConn) -> Self {
        let headers = conn.saved_headers.save(&head.headers);
        let uri = head.uri.to_string().try_into().unwrap_or_else(|_| head.uri.clone());
        Self { pipeline: pipeline.clone(), uri, version: head.version, headers }
    }

    pub(super) fn call(&self, uri: Uri, context: Rc<RequestContext>) -> Box<Call> {
        let (mut head, ()) = Request::new(()).into_parts();
        (head.version, head.uri, head.headers) = (self.version, uri, HeaderMap::clone(&self.headers));
        Call::new(head, ReplayBody::EMPTY, context)
    }
}

impl Reopener {
    pub(super) fn new(request: SavedRequest, in_flight: InFlightGuard, context: &Rc<RequestContext>) -> Self {
        Self { request, context: context.clone(), handle: RefCell::new(context.register_stream(in_flight)) }
    }

    /// Sends the request with another query. Only a 200 is returned.
    pub(super) async fn open(&self, backend: BackendId, uri: Uri, kind: WorkKind) -> Result<Forwarded, ResumeError> {
        let backend = self.context.conn.pool.backend(backend).ok_or(ResumeError::Unavailable)?;
        let context = self.context.child(self.context.info.clone(), backend, kind);
        let outcome = self.request.pipeline.call(self.request.call(uri, context.clone()));
        let forwarded = outcome.instrument(context.span.clone()).await.map_err(|refusal| {
            context.span.in_scope(|| tracing::debug!(why = refusal.message(&context), "refused by apilb"));
            match refusal {
                Refusal::Backends(_) | Refusal::TooManyHeads => ResumeError::Unavailable,
                _ => ResumeError::Denied,
            }
        })?;
        match forwarded.response.status() {
            StatusCode::OK => Ok(forwarded),
            StatusCode::GONE => Err(ResumeError::Expired),
            status if status == StatusCode::TOO_MANY_REQUESTS || status.is_server_error() => {
                Err(ResumeError::Unavailable)
            }
            _ => Err(ResumeError::Denied),
        }
    }

    /// The ready backends, in the order in which the balancer would give them a watch.
    pub(super) fn targets(&self) -> Vec<Arc<Backend>> {
        let conn = &self.context.conn;
        let hints = PickHints {
            certified: self.context.has_certificate_user(),
            preferred: if conn.pool.config().balance == Balance::Connection { conn.pinned.get() } else { None },
            avoided: vec![self.backend().id],
            min_version: self.backend().api_version(),
            ..PickHints::default()
        };
        conn.pool.watch_targets(&hints)
    }

    pub(super) fn backend(&self) -> Arc<Backend> {
        self.handle.borrow().backend().clone()
    }

    /// This stream's place in line among those that have lost their backend.
    pub(super) fn move_delay(&self) -> Duration {
        self.backend().request_probe();
        self.context.conn.pool.move_delay()
    }

    /// Counts the stream on the backend where it now is.
    pub(super) fn transfer(&self, guard: InFlightGuard) {
        self.context.backend.set(Some(guard.backend().address));
        self.context.conn.pinned.set(Some(guard.backend().id));
        self.handle.borrow_mut().transfer(guard);
    }

    pub(super) fn note_refusal(&self, backend: BackendId, why: ResumeError) {
        let address = || self.context.conn.pool.backend(backend).map(|backend| display(backend.address));
        tracing::debug!(backend = address(), %why, "move refused");
    }

    pub(super) fn set_mobility(&self, mobility: Mobility) {
        self.handle.borrow().set_mobility(mobility);
    }

    pub(super) fn poll_command(&self, cx: &mut Context<'_>) -> Poll<StreamCommand> {
        self.handle.borrow().poll_command(cx)
    }
}
