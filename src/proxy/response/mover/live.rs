//! Opens a client's watch or log again, on a real backend and as that client.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use http::header::{CONTENT_ENCODING, CONTENT_LENGTH, TRANSFER_ENCODING};
use http::request::Parts;
use http::{HeaderMap, Request, StatusCode, Uri, Version};
use tokio::time::Instant;
use tracing::Instrument;
use tracing::field::display;

use super::gzip::Decompressed;
use super::hold::hold_for_tunnels;
use super::source::{Answer, MoveTarget, ResumeError, Source};
use crate::config::Balance;
use crate::k8s::watch::Encoding;
use crate::proxy::context::RequestContext;
use crate::proxy::downstream::DownstreamConn;
use crate::proxy::pipeline::{Call, Forwarded, Outcome, Pipeline};
use crate::proxy::refusal::Refusal;
use crate::telemetry::Throttle;
use crate::telemetry::access::End;
use crate::telemetry::metrics::{LogMove, StreamFailure, WatchMove};
use crate::upstream::connection::{ReplayBody, UpstreamBody};
use crate::upstream::{Backend, BackendId, BackendState, InFlightGuard, PickHints, StreamHandle, WorkKind};
use crate::work::{Command, Mobility};

/// From a process's first answer to its readiness, at most.
const MAX_STARTUP: Duration = Duration::from_secs(60);

/// A request as the client sent it, in a copy that does not keep the connection's read buffers alive.
pub(super) struct SavedRequest {
    pub uri: Uri,
    version: Version,
    headers: Rc<HeaderMap>,
}

/// A stream's link to its client's connection, its pool and the pipeline.
pub(crate) struct LiveSource {
    request: SavedRequest,
    context: Rc<RequestContext>,
    handle: RefCell<StreamHandle>,
}

impl SavedRequest {
    pub(super) fn new(head: &Parts, conn: &DownstreamConn) -> Self {
        let headers = conn.saved_headers.save(&head.headers);
        let uri = Uri::try_from(head.uri.to_string().as_str()).unwrap_or_else(|_| head.uri.clone());
        Self { uri, version: head.version, headers }
    }

    /// Sends it with no body, whatever the client sent: an apiserver reads none for a watch or a log.
    pub(super) async fn send(&self, uri: Uri, context: Rc<RequestContext>) -> Outcome {
        let (mut head, ()) = Request::new(()).into_parts();
        (head.version, head.uri, head.headers) = (self.version, uri, HeaderMap::clone(&self.headers));
        head.headers.remove(CONTENT_LENGTH);
        head.headers.remove(TRANSFER_ENCODING);
        Pipeline.call(Call::new(head, ReplayBody::EMPTY, context)).await
    }
}

/// The encoding of a response's events, if we can read them, and whether its body is gzipped.
pub(super) fn format(headers: &HeaderMap) -> (Option<Encoding>, bool) {
    let mut codings = headers.get_all(CONTENT_ENCODING).iter();
    match (codings.next(), codings.next()) {
        (None, _) => (Encoding::of(headers), false),
        (Some(coding), None) if coding == "gzip" => (Encoding::of(headers), true),
        _ => (None, false),
    }
}

impl LiveSource {
    pub(super) fn new(request: SavedRequest, in_flight: InFlightGuard, context: &Rc<RequestContext>) -> Self {
        Self { request, context: context.clone(), handle: RefCell::new(context.register_stream(in_flight)) }
    }

    pub(crate) fn current(&self) -> Arc<Backend> {
        self.handle.borrow().backend().clone()
    }

    fn is_watch(&self) -> bool {
        self.context.info.watch.is_some()
    }
}

impl Source for LiveSource {
    type Body = Decompressed<UpstreamBody>;
    type Guard = InFlightGuard;

    async fn open(
        &self,
        backend: BackendId,
        rewrite: impl FnOnce(&Uri) -> Option<Uri>,
        kind: WorkKind,
    ) -> Result<Answer<Self>, ResumeError> {
        let uri = rewrite(&self.request.uri).ok_or(ResumeError::Denied)?;
        let backend = self.context.conn.pool.backend(backend).ok_or(ResumeError::Unavailable)?;
        let context = self.context.child(self.context.info.clone(), backend, kind);
        let outcome = self.request.send(uri, context.clone()).instrument(context.span.clone()).await;
        let Forwarded { response, in_flight, .. } = outcome.map_err(|refusal| {
            context.span.in_scope(|| tracing::debug!(why = refusal.message(&context), "refused by apilb"));
            match refusal {
                Refusal::Backends(_) | Refusal::TooManyHeads => ResumeError::Unavailable,
                _ => ResumeError::Denied,
            }
        })?;
        let (encoding, is_gzipped) = format(response.headers());
        match response.status() {
            StatusCode::OK => Ok(Answer {
                body: Decompressed::new(response.into_body().rest, is_gzipped),
                encoding,
                guard: in_flight,
            }),
            StatusCode::GONE => Err(ResumeError::Expired),
            status if status == StatusCode::TOO_MANY_REQUESTS || status.is_server_error() => {
                Err(ResumeError::Unavailable)
            }
            _ => Err(ResumeError::Denied),
        }
    }

    fn targets(&self) -> Vec<MoveTarget> {
        let conn = &self.context.conn;
        let hints = PickHints {
            certified: self.context.has_certificate_user(),
            preferred: if conn.pool.config().balance == Balance::Connection { conn.pinned.get() } else { None },
            avoided: vec![self.backend()],
            min_version: self.current().api_version(),
            ..PickHints::default()
        };
        let mut targets = conn.pool.watch_targets(&hints);
        if !self.is_watch() {
            targets.sort_by_cached_key(|backend| {
                let status = backend.status();
                (status.backup, status.spared.is_some(), backend.open(WorkKind::Stream))
            });
        }
        let target = |backend: Arc<Backend>| {
            let status = backend.status();
            // A custom resource's history starts with priming, which follows readiness.
            let primed = |started: Instant| status.since.min(started + MAX_STARTUP).max(started);
            let history_since =
                if self.context.info.is_built_in() { status.process.since } else { status.process.since.map(primed) };
            MoveTarget { id: backend.id, history_since }
        };
        targets.into_iter().map(target).collect()
    }

    fn backend(&self) -> BackendId {
        self.handle.borrow().backend().id
    }

    fn state(&self) -> BackendState {
        self.current().probed()
    }

    async fn probe(&self) -> BackendState {
        self.current().probe_now().await
    }

    fn move_delay(&self) -> Duration {
        self.current().request_probe();
        self.context.conn.pool.move_delay()
    }

    fn transfer(&self, guard: InFlightGuard, why: Option<WatchMove>) {
        let (from, to) = (self.current().address, guard.backend().address);
        if let Some(why) = why {
            tracing::debug!(%from, %to, why = why.as_str(), "{} moved", if self.is_watch() { "watch" } else { "log" });
            match why {
                _ if self.is_watch() => why.count(),
                WatchMove::Leaving => LogMove::Leaving.count(),
                _ => LogMove::Cut.count(),
            }
        }
        self.context.backend.set(Some(to));
        self.context.conn.pinned.set(Some(guard.backend().id));
        self.handle.borrow_mut().transfer(guard);
    }

    fn leave_behind(&self, body: Self::Body) {
        hold_for_tunnels(self.current(), body);
    }

    fn note_refusal(&self, backend: BackendId, why: ResumeError) {
        let address = || self.context.conn.pool.backend(backend).map(|backend| display(backend.address));
        tracing::debug!(backend = address(), %why, "move refused");
    }

    /// A cut log is counted where any other cut response is, in response/body.rs.
    fn note_end(&self, end: End) {
        static NOTES: Throttle = Throttle::new();
        if self.is_watch() && matches!(end, End::WatchNotMoved | End::BackendCut) {
            StreamFailure::Watch.count();
            if let Some(count) = NOTES.due() {
                let (client, backend) = (self.context.conn.info.peer, self.current().address);
                tracing::info!(%client, %backend, count, "a watch ended with its backend, since no move was provably safe");
            }
        }
    }

    fn set_mobility(&self, mobility: Mobility) {
        self.handle.borrow().set_mobility(mobility);
    }

    fn poll_command(&self, cx: &mut Context<'_>) -> Poll<Command> {
        self.handle.borrow().poll_command(cx)
    }
}
