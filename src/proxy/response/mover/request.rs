//! Adds to a client's request what moving takes, bookmarks or timestamps, and gives its response a mover.
//!
//! Where an addition changes the answer, that one request is sent again as it came. Nothing is remembered of it, since
//! any client can cause such an answer.

use std::rc::Rc;
use std::task::Context;

use http::header::{ACCEPT, ACCEPT_ENCODING, CONTENT_ENCODING, CONTENT_LENGTH};
use http::request::Parts;
use http::{HeaderMap, Method};
use tokio::time::Instant;

use super::gzip::{Decompressed, GzipOutput};
use super::live::{LiveSource, SavedRequest, format};
use super::stream::Mover;
use super::watch::{WatchCursor, WatchTerms};
use crate::k8s::log::{LogCursor, LogQuery};
use crate::k8s::request::RequestInfo;
use crate::k8s::watch::WatchQuery;
use crate::net::body::{BodySource, Polled};
use crate::proxy::context::RequestContext;
use crate::proxy::pipeline::{Call, Outcome};
use crate::upstream::InFlightGuard;
use crate::upstream::connection::UpstreamBody;

const JSON_RANGES: [&str; 4] = ["", "*/*", "application/*", "application/json"];
const BINARY_RANGES: [&str; 3] = ["application/vnd.kubernetes.protobuf", "application/cbor", "application/cbor-seq"];

/// A client's watch or followed log before its response has come.
pub(crate) struct MovableRequest {
    request: SavedRequest,
    kind: Kind,
}

enum Kind {
    Watch(WatchTerms),
    Log(LogCursor),
}

pub(crate) enum Movable {
    Watch(Box<LiveWatch>),
    Log(Box<LiveLog>),
}

pub(crate) struct LiveWatch {
    pub watch: Mover<LiveSource, WatchCursor>,
    gzip: Option<Box<GzipOutput>>,
}

pub(crate) type LiveLog = Mover<LiveSource, LogCursor>;

impl MovableRequest {
    /// `None` for any other request.
    pub(crate) fn prepare(Call { head, context, .. }: &mut Call) -> Option<Box<Self>> {
        let may_move = || context.conn.binding().config.move_watches;
        if let Some(query) = context.info.watch {
            let request = SavedRequest::new(head, &context.conn);
            let terms = add_bookmarks(head, &context.info, query, may_move() && !query.is_sharded);
            return Some(Box::new(Self { request, kind: Kind::Watch(terms) }));
        }
        let query = LogQuery::of(&context.info, &head.uri).filter(|_| head.method == Method::GET && may_move())?;
        let request = SavedRequest::new(head, &context.conn);
        head.uri = query.with_timestamps(&head.uri)?;
        // An apiserver never compresses a log, but something in between might.
        head.headers.remove(ACCEPT_ENCODING);
        Some(Box::new(Self { request, kind: Kind::Log(LogCursor::new(query)) }))
    }

    /// Whether this answer may be due to what was added, or would show it to the client.
    pub(crate) fn needs_resend(&self, outcome: &Outcome) -> bool {
        let Ok(response) = outcome.as_ref().map(|forwarded| &forwarded.response) else { return false };
        let is_refused = matches!(response.status().as_u16(), 400 | 406 | 422 | 501);
        match &self.kind {
            Kind::Watch(terms) => terms.may_need_resend() && is_refused,
            Kind::Log(cursor) => {
                !cursor.query.wants_timestamps && (is_refused || response.headers().contains_key(CONTENT_ENCODING))
            }
        }
    }

    pub(crate) async fn resend(&mut self, context: &Rc<RequestContext>) -> Outcome {
        match &mut self.kind {
            Kind::Watch(terms) => terms.bookmarks_added = false,
            Kind::Log(cursor) => _ = cursor.leave_unread(),
        }
        self.request.send(self.request.uri.clone(), context.clone()).await
    }

    /// Takes over the body of a 200 with these headers.
    pub(crate) fn start(
        self,
        headers: &mut HeaderMap,
        body: UpstreamBody,
        in_flight: InFlightGuard,
        context: &Rc<RequestContext>,
    ) -> Movable {
        let source = LiveSource::new(self.request, in_flight, context);
        match self.kind {
            Kind::Watch(mut terms) => {
                let (encoding, is_gzipped) = format(headers);
                // A body of fixed length can neither lose a bookmark nor go on elsewhere. Gzip is undone only for a move.
                if !headers.contains_key(CONTENT_LENGTH) && (terms.may_move || !is_gzipped) {
                    terms.encoding = encoding;
                }
                let is_recompressed = is_gzipped && terms.encoding.is_some();
                let watch = Mover::new(source, Decompressed::new(body, is_recompressed), WatchCursor::new(terms));
                Movable::Watch(Box::new(LiveWatch { watch, gzip: is_recompressed.then(Box::default) }))
            }
            Kind::Log(mut cursor) => {
                headers.remove(CONTENT_LENGTH);
                if headers.contains_key(CONTENT_ENCODING) {
                    cursor.leave_unread();
                }
                Movable::Log(Box::new(Mover::new(source, Decompressed::new(body, false), cursor)))
            }
        }
    }
}

fn add_bookmarks(head: &mut Parts, info: &RequestInfo, query: WatchQuery, may_move: bool) -> WatchTerms {
    let wants_table = accepted(&head.headers).any(|range| range.contains("as=Table"));
    // A bookmark is an empty object, and 1.29's `printReplicationController` panics on its missing template.
    let breaks_printer = wants_table && (info.group(), info.resource()) == ("", "replicationcontrollers");
    let takes_bookmarks = query.wants_bookmarks || !breaks_printer;
    let can_hide = accepts_only_what_we_parse(&head.headers, wants_table && query.may_become_streaming_list());
    let marked = if may_move && takes_bookmarks && can_hide { query.with_bookmarks(&head.uri) } else { None };
    let terms = WatchTerms {
        query,
        started: Instant::now(),
        encoding: None,
        bookmarks_added: marked.is_some(),
        takes_bookmarks,
        wants_table,
        may_move,
        honours_versions: info.is_built_in(),
        needs_priming: !info.is_built_in(),
    };
    marked.into_iter().for_each(|uri| head.uri = uri);
    // The watch that the client asked for would not have been compressed.
    if terms.may_need_resend() {
        head.headers.remove(ACCEPT_ENCODING);
    }
    terms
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

impl LiveWatch {
    pub(crate) fn poll_chunk(&mut self, cx: &mut Context<'_>) -> Polled {
        match &mut self.gzip {
            Some(gzip) => gzip.poll_chunk(&mut self.watch, cx),
            None => self.watch.poll_chunk(cx),
        }
    }
}
