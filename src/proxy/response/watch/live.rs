//! Connects a movable watch to its client's request and to real backends.

use std::rc::Rc;
use std::task::{Context, Poll};
use std::time::Duration;

use http::header::{ACCEPT, ACCEPT_ENCODING, CONTENT_ENCODING, CONTENT_LENGTH};
use http::{HeaderMap, StatusCode};
use tokio::time::Instant;

use super::fallback::FallbackKey;
use super::gzip::{Decompressed, GzipOutput};
use super::movable::{MovableWatch, WatchTerms};
use super::source::{MoveTarget, OpenedWatch, WatchSource};
use crate::k8s::watch::{Encoding, Reopening};
use crate::net::body::{BodySource, Polled};
use crate::proxy::context::RequestContext;
use crate::proxy::pipeline::{Call, Forwarded, Outcome, Pipeline};
use crate::proxy::response::reopen::{Reopener, ResumeError, SavedRequest};
use crate::telemetry::Throttle;
use crate::telemetry::access::End;
use crate::telemetry::metrics::{StreamFailure, WatchMove};
use crate::upstream::connection::UpstreamBody;
use crate::upstream::{BackendId, BackendState, InFlightGuard, Mobility, StreamCommand, WorkKind};

/// From a process's first answer to its readiness, at most.
const MAX_STARTUP: Duration = Duration::from_secs(60);
const JSON_RANGES: [&str; 4] = ["", "*/*", "application/*", "application/json"];
const BINARY_RANGES: [&str; 3] = ["application/vnd.kubernetes.protobuf", "application/cbor", "application/cbor-seq"];

/// A client's watch before its response has come.
pub(crate) struct WatchRequest {
    request: SavedRequest,
    terms: WatchTerms,
}

pub(crate) struct LiveWatch {
    pub watch: MovableWatch<LiveSource>,
    gzip: Option<Box<GzipOutput>>,
}

pub(crate) struct LiveSource(Reopener);

impl WatchRequest {
    /// Asks for the bookmarks that moving a watch takes. `None` for any other request.
    pub(crate) fn prepare(pipeline: &Pipeline, Call { head, body, context, .. }: &mut Call) -> Option<Box<Self>> {
        let query = context.info.watch?;
        let request = SavedRequest::new(pipeline, head, &context.conn);
        let may_move = context.conn.binding().config.move_watches && body.is_empty();
        let wants_table = accepted(&head.headers).any(|range| range.contains("as=Table"));
        let mut bookmarks_added = false;
        if may_move
            && accepts_only_what_we_parse(&head.headers, wants_table && query.may_become_streaming_list())
            && !(query.may_become_streaming_list() && FallbackKey::of(context, wants_table).fell_back_lately())
            && let Some(uri) = query.with_bookmarks(&head.uri)
        {
            (head.uri, bookmarks_added) = (uri, true);
            // The watch that the client asked for would not have been compressed.
            if query.may_become_streaming_list() {
                head.headers.remove(ACCEPT_ENCODING);
            }
        }
        let (honours_versions, started) = (context.info.is_built_in(), Instant::now());
        let terms =
            WatchTerms { query, encoding: None, bookmarks_added, wants_table, may_move, honours_versions, started };
        Some(Box::new(Self { request, terms }))
    }

    /// Whether this answer may be due to the bookmarks that we added.
    pub(crate) fn needs_fallback(&self, outcome: &Outcome) -> bool {
        self.terms.may_need_fallback()
            && outcome.as_ref().is_ok_and(|forwarded| matches!(forwarded.response.status().as_u16(), 400 | 406 | 422))
    }

    pub(crate) async fn send_unchanged(&mut self, context: &Rc<RequestContext>) -> Outcome {
        self.terms.bookmarks_added = false;
        let forwarded =
            self.request.pipeline.call(self.request.call(self.request.uri.clone(), context.clone())).await?;
        if forwarded.response.status() == StatusCode::OK {
            FallbackKey::of(context, self.terms.wants_table).note_fallback();
        }
        Ok(forwarded)
    }

    pub(crate) fn start(
        self,
        response_headers: &HeaderMap,
        body: UpstreamBody,
        in_flight: InFlightGuard,
        context: &Rc<RequestContext>,
    ) -> Box<LiveWatch> {
        let Self { request, mut terms } = self;
        let (encoding, is_gzipped) = format(response_headers);
        // A body of fixed length can neither lose a bookmark nor go on elsewhere. And gzip is undone only for a move.
        if !response_headers.contains_key(CONTENT_LENGTH) && (terms.may_move || !is_gzipped) {
            terms.encoding = encoding;
        }
        let is_recompressed = is_gzipped && terms.encoding.is_some();
        let source = LiveSource(Reopener::new(request, in_flight, context));
        let watch = MovableWatch::new(source, Decompressed::new(body, is_recompressed), terms);
        Box::new(LiveWatch { watch, gzip: is_recompressed.then(Box::default) })
    }
}

fn accepted(headers: &HeaderMap) -> impl Iterator<Item = &str> {
    headers.get_all(ACCEPT).iter().flat_map(|line| line.to_str().unwrap_or("?").split(','))
}

/// In any other encoding, we could not hide the bookmarks. `json_only` is for a Table that the apiserver may pass over
/// for the next choice, since the response's type cannot change once it has begun.
fn accepts_only_what_we_parse(headers: &HeaderMap, json_only: bool) -> bool {
    let mut media = accepted(headers).map(|range| range.split(';').next().unwrap_or("").trim());
    media.all(|media| JSON_RANGES.contains(&media) || !json_only && BINARY_RANGES.contains(&media))
}

/// The encoding of a response's events, if we can read them, and whether they are gzipped.
fn format(headers: &HeaderMap) -> (Option<Encoding>, bool) {
    let mut codings = headers.get_all(CONTENT_ENCODING).iter();
    match (codings.next(), codings.next()) {
        (None, _) => (Encoding::of(headers), false),
        (Some(coding), None) if coding == "gzip" => (Encoding::of(headers), true),
        _ => (None, false),
    }
}

impl LiveWatch {
    pub(crate) fn poll_chunk(&mut self, cx: &mut Context<'_>) -> Polled {
        match &mut self.gzip {
            Some(gzip) => gzip.poll_chunk(&mut self.watch, cx),
            None => self.watch.poll_chunk(cx),
        }
    }
}

impl WatchSource for LiveSource {
    type Body = Decompressed<UpstreamBody>;
    type Guard = InFlightGuard;

    async fn open(
        &self,
        backend: BackendId,
        how: Reopening,
        timeout: Option<Duration>,
        kind: WorkKind,
    ) -> Result<OpenedWatch<Self>, ResumeError> {
        let uri = how.uri(&self.0.request.uri, timeout).ok_or(ResumeError::Denied)?;
        let Forwarded { response, in_flight, .. } = self.0.open(backend, uri, kind).await?;
        let (encoding, is_gzipped) = format(response.headers());
        Ok(OpenedWatch { encoding, body: Decompressed::new(response.into_body().rest, is_gzipped), guard: in_flight })
    }

    fn targets(&self) -> Vec<MoveTarget> {
        let targets = self.0.targets().into_iter().map(|backend| {
            let status = backend.status();
            // Priming follows readiness, which follows a process's start within seconds.
            let primed = |started: Instant| status.since.min(started + MAX_STARTUP).max(started);
            let history_since =
                if self.needs_priming() { status.process_since.map(primed) } else { status.process_since };
            MoveTarget { id: backend.id, history_since }
        });
        targets.collect()
    }

    fn backend(&self) -> BackendId {
        self.0.backend().id
    }

    fn needs_priming(&self) -> bool {
        !self.0.context.info.is_built_in()
    }

    fn is_responsive(&self) -> bool {
        matches!(self.0.backend().probed(), BackendState::Ready | BackendState::Draining)
    }

    async fn probe(&self) -> bool {
        let backend = self.0.backend();
        backend.probed() < BackendState::Unready && backend.probe_now().await < BackendState::Unready
    }

    fn move_delay(&self) -> Duration {
        self.0.move_delay()
    }

    fn note_move(&self, guard: InFlightGuard, why: WatchMove) {
        let (from, to) = (self.0.backend().address, guard.backend().address);
        tracing::debug!(%from, %to, why = why.as_str(), "watch moved");
        why.count();
        self.0.transfer(guard);
    }

    fn note_fallback(&self, guard: InFlightGuard, wants_table: bool) {
        FallbackKey::of(&self.0.context, wants_table).note_fallback();
        self.0.transfer(guard);
    }

    fn note_refusal(&self, backend: BackendId, why: ResumeError) {
        self.0.note_refusal(backend, why);
    }

    fn note_end(&self, end: End) {
        static NOTES: Throttle = Throttle::new();
        if matches!(end, End::WatchNotMoved | End::BackendCut) {
            StreamFailure::Watch.count();
            if let Some(count) = NOTES.due() {
                let (client, backend) = (self.0.context.conn.info.peer, self.0.backend().address);
                tracing::info!(%client, %backend, count, "a watch ended with its backend, since no move was provably safe");
            }
        }
    }

    fn set_mobility(&self, mobility: Mobility) {
        self.0.set_mobility(mobility);
    }

    fn poll_command(&self, cx: &mut Context<'_>) -> Poll<StreamCommand> {
        self.0.poll_command(cx)
    }
}
