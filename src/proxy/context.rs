//! One request's context: what it is, who sent it, and how it went. Every phase sees the same one.

use std::any::Any;
use std::cell::{Cell, OnceCell, RefCell};
use std::net::SocketAddr;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use http::header::USER_AGENT;
use http::{HeaderMap, HeaderName, HeaderValue, Method, StatusCode};
use tracing::Span;

use super::downstream::DownstreamConn;
use super::ended::{self, Details, logged};
use super::identity::{Identity, Presented};
use super::rules::Subject;
use super::timing::YOUNG_REQUEST;
use super::usage::Usage;
use crate::acl::BlockList;
use crate::k8s::request::{Class, RequestInfo};
use crate::k8s::version::MinorVersion;
use crate::telemetry::access::{self, End};
use crate::telemetry::clients::{self, Charge, OpenKind, OpenStream, Traffic};
use crate::telemetry::{RequestResult, metrics};
use crate::upstream::{Backend, InFlightGuard, Read, ReadEnd, RequestKind, RequestShape, StreamHandle, WorkKind};
use crate::who::Who;
use crate::work::{self, Command, Denial, Entry, Placement, Topic, Work};

const AUDIT_ID: HeaderName = HeaderName::from_static("audit-id");
/// Of a header that is kept. client-go's User-Agent with a controller's name is about half as long.
const MAX_HEADER_BYTES: usize = 256;

/// Counts and logs the request when it is dropped, wherever that happens.
pub(crate) struct RequestContext {
    pub conn: Rc<DownstreamConn>,
    pub info: RequestInfo,
    pub method: Method,
    pub initiator: Initiator,
    pub span: Span,
    pub started: Instant,
    /// `None` until the identify phase has run.
    pub identity: RefCell<Option<Identity>>,
    /// What the access rules judge. Set when they let a client's request pass.
    pub presented: OnceCell<Rc<Presented>>,
    /// For a stream whose tokens lack their groups.
    pub name_retries: Cell<Box<[NameRetry]>>,
    /// The latest that was tried.
    pub backend: Cell<Option<SocketAddr>>,
    /// Of the response's body.
    pub bytes: Cell<u64>,
    pub end: Cell<End>,
    /// How long protection made it wait.
    pub waited: Cell<Duration>,
    status: Cell<Option<StatusCode>>,
    /// What it has added to its connection's `head_bytes`.
    head_bytes: Cell<usize>,
    user_agent: OnceCell<Rc<str>>,
    /// Kept only for the access log.
    audit_id: OnceCell<Rc<str>>,
    usage: RefCell<Usage>,
    /// Sampled while it has used something that is still to be charged.
    entry: Entry,
    /// Present once a long-lived response has begun, with whether it counts under its user's name.
    open_stream: RefCell<Option<(OpenStream, bool)>>,
}

/// Has a token reviewed again on this connection, if that is due. Returns whether it still lacks its groups.
pub(crate) type NameRetry = Rc<dyn Fn(&Rc<DownstreamConn>) -> bool>;

pub(crate) enum Initiator {
    Client,
    /// apilb, for the client: a moved watch or a side watch. It goes to this backend or to none, and is left out of
    /// the request metrics and the access log.
    Proxy {
        backend: Arc<Backend>,
        kind: WorkKind,
    },
}

impl RequestContext {
    pub(crate) fn new(conn: Rc<DownstreamConn>, method: Method, info: RequestInfo) -> Rc<Self> {
        static NEXT_ID: AtomicU64 = AtomicU64::new(1);
        let span = tracing::debug_span!(
            parent: &conn.info.span,
            "request",
            id = NEXT_ID.fetch_add(1, Relaxed),
            verb = info.verb.as_str(),
            group = logged(info.group()),
            resource = logged(info.resource()),
            subresource = logged(info.subresource()),
            namespace = logged(info.namespace()),
            object = logged(info.name()),
            path = info.non_resource_path().and_then(logged),
        );
        Self::with(conn, method, info, Initiator::Client, span, None)
    }

    /// For a request that apilb makes in this one's name. It starts with this one's identity, which must still hold.
    pub(crate) fn child(&self, info: RequestInfo, backend: Arc<Backend>, kind: WorkKind) -> Rc<Self> {
        let span = tracing::debug_span!(parent: &self.span, "own_request", backend = %backend.address);
        let (initiator, identity) = (Initiator::Proxy { backend, kind }, self.identity.borrow().clone());
        Self::with(self.conn.clone(), Method::GET, info, initiator, span, identity)
    }

    pub(crate) fn with(
        conn: Rc<DownstreamConn>,
        method: Method,
        info: RequestInfo,
        initiator: Initiator,
        span: Span,
        identity: Option<Identity>,
    ) -> Rc<Self> {
        let started = Instant::now();
        work::open(|entry| Self {
            conn,
            info,
            method,
            initiator,
            span,
            started,
            identity: RefCell::new(identity),
            presented: OnceCell::new(),
            name_retries: Cell::default(),
            backend: Cell::new(None),
            bytes: Cell::new(0),
            end: Cell::new(End::ClientClosed),
            waited: Cell::new(Duration::ZERO),
            status: Cell::new(None),
            head_bytes: Cell::new(0),
            user_agent: OnceCell::new(),
            audit_id: OnceCell::new(),
            usage: RefCell::new(Usage::new(started)),
            entry,
            open_stream: RefCell::new(None),
        })
    }

    /// Counts its head against its connection for as long as it lives, and returns the connection's total.
    pub(crate) fn hold_head(&self, bytes: usize) -> usize {
        self.head_bytes.update(|own| own + bytes);
        self.conn.head_bytes.update(|total| total + bytes);
        self.conn.head_bytes.get()
    }

    /// From here on, it is charged to its client.
    pub(crate) fn note_request(&self, headers: &HeaderMap) {
        if let Some(agent) = headers.get(USER_AGENT) {
            let latest = self.conn.latest_agent.take().filter(|latest| latest.as_bytes() == agent.as_bytes());
            let agent = self.user_agent.get_or_init(|| latest.unwrap_or_else(|| kept(agent)));
            self.conn.latest_agent.set(Some(agent.clone()));
        }
        self.entry.set_sampled(true);
    }

    /// A backend has it.
    pub(crate) fn start_work(&self, read: Option<Read>) {
        self.usage.borrow_mut().start_work(Instant::now(), read);
    }

    /// The backend has not served it, and another may be tried.
    pub(crate) fn end_attempt(&self) {
        self.end_work(Instant::now(), ReadEnd::Other, false);
    }

    /// A watch has had the bookmark that ends its initial events.
    pub(crate) fn end_initial_events(&self) {
        if self.usage.borrow().is_busy() {
            self.end_work(Instant::now(), ReadEnd::Whole, true);
        }
    }

    fn end_work(&self, now: Instant, end: ReadEnd, is_last: bool) {
        if let Some((read, took)) = self.usage.borrow_mut().end_work(now, is_last) {
            self.conn.pool.end_read(read, took, end);
        }
    }

    /// For the head of its response.
    pub(crate) fn note_response(&self, status: StatusCode, headers: &HeaderMap) {
        if access::is_on()
            && let Some(id) = headers.get(AUDIT_ID)
        {
            self.audit_id.get_or_init(|| kept(id));
        }
        let now = Instant::now();
        self.status.set(Some(status));
        self.count(now - self.started);
        self.usage.borrow_mut().uncharged.throttled = (status == StatusCode::TOO_MANY_REQUESTS).into();
        match self.info.class {
            _ if status.as_u16() >= 300 => self.end_work(now, ReadEnd::Other, true),
            Class::Short => {}
            _ if self.info.is_list => self.usage.borrow_mut().start_initial_events(now),
            _ => self.end_work(now, ReadEnd::Other, true),
        }
        let kind = match self.info.class {
            Class::Short => return,
            Class::Watch => OpenKind::Watch,
            Class::Stream => OpenKind::Stream,
            Class::Upgrade => OpenKind::Tunnel,
        };
        self.open_stream.replace(Some((OpenStream::new(self.who(), kind), self.user_name().is_some())));
    }

    /// Charges its client for bytes that have passed.
    pub(crate) fn note_bytes(&self, bytes: u64) {
        if bytes > 0 {
            self.usage.borrow_mut().add_bytes(bytes, Instant::now);
            self.entry.set_sampled(true);
        }
    }

    fn count(&self, latency: Duration) {
        metrics::request(&self.info, self.status.get(), latency);
        let result = match (self.status.get(), self.end.get()) {
            (_, End::NoBackend | End::BackendCut | End::BackendSilent) => RequestResult::Failed,
            (Some(status), _) => RequestResult::Answered(status),
            (None, _) => RequestResult::Abandoned,
        };
        self.conn.pool.responses.count(self.info.class, result, latency);
    }

    fn subject(&self) -> Option<Subject<'_>> {
        Some(Subject::Request(&self.conn, self.presented.get()?))
    }

    fn charge(&self, usage: Traffic) {
        let (user_agent, address) = (self.user_agent.get().map(|agent| &**agent), self.conn.info.peer.ip());
        clients::charge(self.who(), Charge { usage, request: &self.info, user_agent, address });
    }

    /// The oldest apiserver that suits it, where that matters.
    pub(crate) fn min_version(&self) -> Option<MinorVersion> {
        if self.info.is_discovery() {
            return Some(MinorVersion::NEWEST);
        }
        MinorVersion::of_component(self.user_agent.get()?)
    }

    /// Whether its time counts for its backend's speed. Lists that waited their turn are not spread evenly.
    pub(crate) fn is_timed(&self) -> bool {
        self.info.shows_speed() && self.waited.get().is_zero() && matches!(self.initiator, Initiator::Client)
    }

    pub(crate) fn work_kind(&self) -> WorkKind {
        match self.info.class {
            Class::Short => WorkKind::Request,
            Class::Watch => WorkKind::Watch,
            Class::Stream => WorkKind::Stream,
            Class::Upgrade => WorkKind::Tunnel,
        }
    }

    /// For telling which requests are alike. A token counts here even when it is refused.
    pub(crate) fn shape(&self) -> RequestShape {
        let (info, identity) = (&self.info, self.identity.borrow());
        let token = identity.as_ref().and_then(Identity::token).map(|token| token.hash);
        let client = (token, token.is_none().then(|| self.who()));
        let kind = RequestKind { work: self.work_kind(), is_read: info.is_plain_read() };
        let resource =
            (info.verb as u8, info.group(), info.non_resource_path().unwrap_or(info.resource()), info.subresource());
        RequestShape::new(kind, client, resource, (info.namespace(), info.name()))
    }

    /// Whom it is charged to.
    pub(crate) fn who(&self) -> Who {
        self.identity.borrow().as_ref().unwrap_or(&Identity::Anonymous).who(self.conn.info.peer.ip())
    }

    /// The name that RBAC and the audit log use. A token's can come a moment after its first response has begun.
    pub(crate) fn user_name(&self) -> Option<Arc<str>> {
        Some(self.identity.borrow().as_ref()?.user_info()?.name.clone())
    }

    /// Ready once a new access rule denies its client. Whoever waits for this request's sake must poll this too.
    pub(crate) fn poll_denied(&self, cx: &mut Context<'_>) -> Poll<Arc<Denial>> {
        self.entry.poll_denied(cx)
    }

    pub(crate) fn has_certificate_user(&self) -> bool {
        matches!(*self.identity.borrow(), Some(Identity::Certificate(_)))
    }

    /// Lists a long-lived request as being on its backend.
    pub(crate) fn register_stream(self: &Rc<Self>, in_flight: InFlightGuard) -> StreamHandle {
        StreamHandle::new(in_flight, self.clone(), |placement| self.describe(placement))
    }

    pub(crate) fn describe(&self, placement: &mut Placement) {
        (placement.client, placement.user) = (Some(self.conn.info.peer.ip()), self.user_name());
        placement.topic = Topic::of(self.info.group(), self.info.resource());
    }

    /// Moves a stream that began before its token had a name to that name's account. Returns whether a name is awaited.
    fn follow_name(&self) -> bool {
        if let Some((stream, is_named @ false)) = &mut *self.open_stream.borrow_mut()
            && self.user_name().is_some()
        {
            (*stream, *is_named) = (OpenStream::new(self.who(), stream.kind()), true);
        }
        let mut retries = self.name_retries.take().into_vec();
        retries.retain(|retry| retry(&self.conn));
        let is_awaited = !retries.is_empty() || self.identity.borrow().as_ref().is_some_and(Identity::awaits_name);
        self.name_retries.set(retries.into());
        is_awaited
    }
}

/// How many open requests of nodes a list would end, in one pool or in all.
pub(crate) async fn count_node_requests_hit(list: BlockList, pool: Option<Arc<str>>) -> usize {
    let hit = work::visit(move |work| {
        let subject = (work as &dyn Any).downcast_ref::<RequestContext>()?.subject()?;
        subject.is_node_hit_by(&list, pool.as_ref()).then_some(())
    });
    hit.await.len()
}

impl Work for RequestContext {
    fn entry(&self) -> &Entry {
        &self.entry
    }

    fn review(&self) -> Option<Command> {
        self.subject()?.review()
    }

    fn sample(&self, now: Instant) -> bool {
        // A busy worker may sample a request before it has run it.
        if self.identity.borrow().is_none() && self.status.get().is_none() {
            return true;
        }
        let had_events = self.usage.borrow().end_of_initial_events(now);
        if let Some(had_events) = had_events {
            self.end_work(now, if had_events { ReadEnd::Whole } else { ReadEnd::Other }, true);
        }
        let mut usage = self.usage.borrow_mut();
        if let Some((read, took)) = usage.read(now) {
            self.conn.pool.time_read(read, took, false);
        }
        let used = usage.take(now);
        if used != Traffic::default() {
            self.charge(used);
        }
        self.follow_name() || usage.is_busy()
    }
}

impl Drop for RequestContext {
    fn drop(&mut self) {
        self.conn.head_bytes.update(|total| total - self.head_bytes.get());
        let read_end = match (self.status.get(), self.end.get()) {
            (None, _) => ReadEnd::Cancelled,
            (_, End::Complete) if self.info.class == Class::Short => ReadEnd::Whole,
            _ => ReadEnd::Other,
        };
        let now = Instant::now();
        self.end_work(now, read_end, true);
        let usage = self.entry.is_sampled().then(|| self.usage.borrow_mut().take(now));
        if let Initiator::Proxy { .. } = self.initiator {
            return;
        }
        let _entered = self.span.enter();
        let (status, end) = (self.status.get(), self.end.get());
        tracing::debug!(who = %self.who(), status = status.map(|status| status.as_u16()), waited = ?self.waited.get(), %end, bytes = self.bytes.get(), "request ended");
        if status.is_none() {
            self.count(self.started.elapsed());
        }
        if end == End::ClientClosed && self.backend.get().is_some() && self.started.elapsed() < YOUNG_REQUEST {
            self.conn.note_cancel();
        }
        let details = Details {
            conn: self.conn.clone(),
            identity: self.identity.take(),
            method: std::mem::take(&mut self.method),
            user_agent: self.user_agent.take(),
            audit_id: self.audit_id.take(),
            backend: self.backend.get(),
            duration: now - self.started,
            waited: self.waited.get(),
            bytes: self.bytes.get(),
            status,
            end,
            usage,
        };
        ended::report(&self.info, details);
    }
}

/// A copy, since the header itself would keep the buffer that it was read into.
fn kept(value: &HeaderValue) -> Rc<str> {
    String::from_utf8_lossy(&value.as_bytes()[..value.len().min(MAX_HEADER_BYTES)]).into()
}
