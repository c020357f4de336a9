//! Connects a movable log to its client's request and to real backends.

use std::rc::Rc;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use http::header::{ACCEPT_ENCODING, CONTENT_ENCODING, CONTENT_LENGTH};
use http::{HeaderMap, Method};

use super::movable::MovableLog;
use super::source::LogSource;
use crate::k8s::log::{LogQuery, Window};
use crate::proxy::context::RequestContext;
use crate::proxy::pipeline::{Call, Forwarded, Pipeline};
use crate::proxy::response::reopen::{Reopener, ResumeError, SavedRequest};
use crate::telemetry::metrics::LogMove;
use crate::upstream::connection::UpstreamBody;
use crate::upstream::{Backend, BackendId, BackendState, InFlightGuard, Mobility, StreamCommand, WorkKind};

pub(crate) type LiveLog = MovableLog<LiveSource>;

/// A client's followed log before its response has come.
pub(crate) struct LogRequest {
    request: SavedRequest,
    query: LogQuery,
}

pub(crate) struct LiveSource(Reopener);

impl LogRequest {
    /// Asks for the timestamps that moving a log takes. `None` for any other request.
    pub(crate) fn prepare(pipeline: &Pipeline, Call { head, body, context, .. }: &mut Call) -> Option<Box<Self>> {
        let query = LogQuery::of(&context.info, &head.uri)?;
        if !(context.conn.binding().config.move_watches && head.method == Method::GET && body.is_empty()) {
            return None;
        }
        head.uri = query.with_timestamps(&head.uri)?;
        // An apiserver never compresses a log, but something in between might.
        head.headers.remove(ACCEPT_ENCODING);
        Some(Box::new(Self { request: SavedRequest::new(pipeline, head, &context.conn), query }))
    }

    pub(crate) fn can_read(response_headers: &HeaderMap) -> bool {
        !response_headers.contains_key(CONTENT_ENCODING)
    }

    pub(crate) fn start(
        self,
        response_headers: &mut HeaderMap,
        body: UpstreamBody,
        in_flight: InFlightGuard,
        context: &Rc<RequestContext>,
    ) -> Box<LiveLog> {
        response_headers.remove(CONTENT_LENGTH);
        let reopener = Reopener::new(self.request, in_flight, context);
        reopener.set_mobility(Mobility::WhenForced);
        Box::new(MovableLog::new(LiveSource(reopener), body, self.query))
    }
}

impl LiveSource {
    pub(crate) fn current(&self) -> Arc<Backend> {
        self.0.backend()
    }
}

impl LogSource for LiveSource {
    type Body = UpstreamBody;
    type Guard = InFlightGuard;

    async fn open(&self, backend: BackendId, window: Window) -> Result<(UpstreamBody, InFlightGuard), ResumeError> {
        let uri = window.uri(&self.0.request.uri).ok_or(ResumeError::Denied)?;
        let Forwarded { response, in_flight, .. } = self.0.open(backend, uri, WorkKind::Stream).await?;
        Ok((response.into_body().rest, in_flight))
    }

    fn targets(&self) -> Vec<BackendId> {
        let mut targets = self.0.targets();
        targets.sort_by_cached_key(|backend| {
            let status = backend.status();
            (status.backup, status.spared.is_some(), backend.open(WorkKind::Stream))
        });
        targets.iter().map(|backend| backend.id).collect()
    }

    fn backend(&self) -> BackendId {
        self.current().id
    }

    async fn is_going_away(&self) -> bool {
        let backend = self.current();
        backend.probed() >= BackendState::Draining || backend.probe_now().await >= BackendState::Draining
    }

    fn move_delay(&self) -> Duration {
        self.0.move_delay()
    }

    fn note_move(&self, guard: InFlightGuard, why: LogMove) {
        tracing::debug!(from = %self.current().address, to = %guard.backend().address, why = why.as_str(), "log moved");
        why.count();
        self.0.transfer(guard);
    }

    fn note_refusal(&self, backend: BackendId, why: ResumeError) {
        self.0.note_refusal(backend, why);
    }

    fn poll_command(&self, cx: &mut Context<'_>) -> Poll<StreamCommand> {
        self.0.poll_command(cx)
    }
}
