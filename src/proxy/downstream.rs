//! A client's terminated connection, and what follows for it from the current configuration.

use std::cell::{Cell, OnceCell, RefCell};
use std::net::SocketAddr;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::task::{Context, Poll};
use std::time::{Instant, SystemTime};

use http::header::{SEC_WEBSOCKET_PROTOCOL, USER_AGENT};
use http::{HeaderMap, HeaderValue};
use rustls::pki_types::CertificateDer;
use tokio::sync::Semaphore;
use tracing::Span;

use super::buffer_budget::ConnBuffers;
use super::client_cert::{ChainCheck, ClientCert};
use super::identity::{Identity, Presented, Token};
use super::listener::{ListenerState, Routing};
use super::saved_headers::SavedHeaders;
use super::timing::CANCEL_INTERVAL;
use crate::config::{self, Mode};
use crate::failure::Handshake;
use crate::k8s::identity::{Reserved, possible_tokens};
use crate::telemetry::handshakes;
use crate::tls::{self, CertificateInfo, Revocations};
use crate::upstream::connection::OwnerId;
use crate::upstream::{BackendId, Pool};
use crate::who::{MAX_AGENT_BYTES, Who};
use crate::work::{self, Command, Entry, Work};

/// As many as an apiserver takes at once on one connection.
const HTTP1_PERMITS: usize = 100;
/// A connection that cancels more than this many young requests at once shares backend connections no more.
const MAX_CANCEL_BURST: u32 = 32;

/// Who connected, and to what.
pub(crate) struct ConnInfo {
    /// Unique in the process.
    pub id: u64,
    pub peer: SocketAddr,
    pub local: SocketAddr,
    pub listener: Arc<str>,
    pub sni: Option<Box<str>>,
    pub span: Span,
}

pub(crate) struct DownstreamConn {
    pub info: ConnInfo,
    /// For life, so that no reload can send its credentials to another cluster.
    pub pool: Arc<Pool>,
    /// Its backend, where the pool balances connections.
    pub pinned: Cell<Option<BackendId>>,
    /// The backend of its requests that need one view: see `RequestInfo::needs_one_view`.
    pub view: Cell<Option<BackendId>>,
    /// The size of its open requests' heads.
    pub head_bytes: Cell<usize>,
    pub buffers: ConnBuffers,
    pub saved_headers: SavedHeaders,
    /// Its requests share one copy of their User-Agent, for as long as that stays the same.
    pub latest_agent: Cell<Option<Rc<str>>>,
    /// For requests that need a backend connection to themselves, until their responses begin.
    pub http1_permits: Semaphore,
    /// Held by the watch that tries a new token for the others, until its response begins.
    pub token_gate: Semaphore,
    /// The client has proved that it holds the first one's key. Nothing else about them is checked yet.
    chain: Vec<CertificateDer<'static>>,
    listener: Arc<ListenerState>,
    entry: Entry,
    binding: RefCell<Option<Rc<Binding>>>,
    /// The certificate we served. Kept to explain a client that hangs up before its first request.
    served: Cell<Option<Arc<CertificateInfo>>>,
    /// A leaky bucket of cancellations, as the time at which it will be empty.
    cancels_drained: Cell<Instant>,
    /// A client usually sends one token, so its claims are read once.
    latest_token: RefCell<Option<Rc<Token>>>,
    latest_presented: RefCell<Option<Rc<Presented>>>,
    certificate_names: OnceCell<Vec<Who>>,
    /// The revision of the access rules that `revocation` was found under.
    revocation_revision: Cell<Option<u64>>,
    revocation: RefCell<Option<Arc<str>>>,
    is_http2: bool,
    /// Its certificate has been valid at some time.
    had_user: Cell<bool>,
    is_isolated: Cell<bool>,
    is_closing: Cell<bool>,
}

/// A connection's settings and identity. Worked out once, and again when the configuration, the apiserver's trust or
/// the date requires it.
pub(crate) struct Binding {
    pub routing: Arc<Routing>,
    pub config: Arc<config::PoolConfig>,
    pub reserved: Reserved,
    pub certificate: ClientCert,
    pub address: HeaderValue,
    /// Whether this peer's X-Forwarded-For is believed.
    pub is_trusted_proxy: bool,
    /// The listener's and the pool's.
    revisions: (u64, u64),
    valid_until: Option<SystemTime>,
}

impl ConnInfo {
    pub(crate) fn new(peer: SocketAddr, local: SocketAddr, listener: Arc<str>, sni: Option<&str>) -> Self {
        static NEXT_ID: AtomicU64 = AtomicU64::new(1);
        let id = NEXT_ID.fetch_add(1, Relaxed);
        let span = tracing::debug_span!(parent: None, "connection", id, client = %peer, listener = &*listener, sni);
        Self { id, peer, local, listener, sni: sni.map(Into::into), span }
    }
}

impl DownstreamConn {
    pub(crate) fn new(
        info: ConnInfo,
        listener: Arc<ListenerState>,
        pool: Arc<Pool>,
        chain: Vec<CertificateDer<'static>>,
        served: Arc<CertificateInfo>,
        is_http2: bool,
    ) -> Rc<Self> {
        work::open(|entry| Self {
            info,
            pool,
            pinned: Cell::new(None),
            view: Cell::new(None),
            head_bytes: Cell::new(0),
            buffers: ConnBuffers::default(),
            saved_headers: SavedHeaders::default(),
            latest_agent: Cell::new(None),
            http1_permits: Semaphore::new(HTTP1_PERMITS),
            token_gate: Semaphore::new(1),
            chain,
            entry,
            listener,
            binding: RefCell::new(None),
            served: Cell::new(Some(served)),
            cancels_drained: Cell::new(Instant::now()),
            latest_token: RefCell::new(None),
            latest_presented: RefCell::new(None),
            certificate_names: OnceCell::new(),
            revocation_revision: Cell::new(None),
            revocation: RefCell::new(None),
            is_http2,
            had_user: Cell::new(false),
            is_isolated: Cell::new(false),
            is_closing: Cell::new(false),
        })
    }

    pub(crate) fn binding(&self) -> Rc<Binding> {
        let mut binding = self.binding.borrow_mut();
        match &*binding {
            Some(binding) if self.is_current(binding) => binding.clone(),
            _ => binding.insert(Rc::new(self.bind())).clone(),
        }
    }

    pub(crate) fn is_current(&self, binding: &Binding) -> bool {
        binding.revisions == (self.listener.revision(), self.pool.revision())
            && binding.valid_until.is_none_or(|until| SystemTime::now() <= until)
    }

    fn bind(&self) -> Binding {
        let revisions = (self.listener.revision(), self.pool.revision());
        let (routing, config, trust) = (self.listener.routing(), self.pool.config(), self.pool.trust());
        let (peer, sni) = (self.info.peer, self.info.sni.as_deref());
        let check = ChainCheck { chain: &self.chain, peer, sni, pool: &self.pool, config: &config, trust: &trust };
        let (certificate, valid_until) = check.verify();
        self.had_user.update(|had| had || matches!(certificate, ClientCert::Valid(_)));
        let stripped = config.front_proxy.iter().flat_map(|front_proxy| &front_proxy.strip_headers);
        Binding {
            reserved: Reserved::new(stripped.chain(&trust.identity_headers)),
            certificate,
            address: HeaderValue::try_from(peer.ip().to_string()).unwrap_or(HeaderValue::from_static("")),
            is_trusted_proxy: routing.listener.forwarded_for_from.iter().any(|network| network.contains(&peer.ip())),
            revisions,
            valid_until,
            routing,
            config,
        }
    }

    pub(crate) fn token(&self, token: &[u8]) -> Rc<Token> {
        let (hash, mut latest) = (self.pool.tokens.hash(token), self.latest_token.borrow_mut());
        match &*latest {
            Some(info) if info.hash == hash => info.clone(),
            _ => latest.insert(Token::shared(token, hash, &self.pool.tokens)).clone(),
        }
    }

    pub(crate) fn presented(&self, identity: &Identity, headers: &HeaderMap) -> Rc<Presented> {
        let agent = headers.get(USER_AGENT).map_or(&[][..], HeaderValue::as_bytes);
        let agent = &agent[..agent.len().min(MAX_AGENT_BYTES)];
        let other_tokens = match identity {
            Identity::Token(_) if !headers.contains_key(SEC_WEBSOCKET_PROTOCOL) => Vec::new(),
            _ => possible_tokens(headers).map(|token| self.token(&token)).collect(),
        };
        let is_same = |latest: &Presented| {
            let [ours, theirs] =
                [&other_tokens, &latest.other_tokens].map(|tokens| tokens.iter().map(|token| token.hash));
            latest.identity.is_same(identity) && latest.agent == agent && ours.eq(theirs)
        };
        let mut latest = self.latest_presented.borrow_mut();
        match &*latest {
            Some(latest) if is_same(latest) => latest.clone(),
            _ => {
                let (identity, agent, verdict) = (identity.clone(), agent.to_vec(), RefCell::new(None));
                latest.insert(Rc::new(Presented { identity, other_tokens, agent, verdict })).clone()
            }
        }
    }

    /// The fingerprints of its certificate, valid or not. The first is that of the bytes that it sent.
    pub(crate) fn certificate_names(&self) -> &[Who] {
        let leaf = self.chain.first().into_iter();
        self.certificate_names.get_or_init(|| leaf.flat_map(|der| tls::fingerprints(der)).map(Who::Cert).collect())
    }

    /// Why its chain is revoked. `revision` is that of the rules that `lists` are part of.
    pub(crate) fn revocation(&self, lists: &Revocations, revision: u64) -> Option<Arc<str>> {
        if self.revocation_revision.replace(Some(revision)) != Some(revision) {
            self.revocation.replace(lists.check(&self.chain).map(Into::into));
        }
        self.revocation.borrow().clone()
    }

    pub(crate) fn listener(&self) -> &ListenerState {
        &self.listener
    }

    pub(crate) fn routing(&self) -> Arc<Routing> {
        self.listener.routing()
    }

    /// Whether it should finish what it has and take nothing new.
    pub(crate) fn is_draining(&self) -> bool {
        let routing = self.routing();
        let route = routing.listener.route(self.info.sni.as_deref());
        let leads_elsewhere = route.mode != Mode::Terminate || !Arc::ptr_eq(&routing.pools[route.pool], &self.pool);
        let is_denied = !routing.listener.filters.admits(self.info.sni.as_deref(), self.info.peer.ip());
        self.is_closing.get() || self.listener.is_closed() || leads_elsewhere || is_denied
    }

    /// Ready after a change that makes it drain.
    pub(crate) fn poll_draining(&self, cx: &mut Context<'_>) -> Poll<()> {
        self.entry.poll_command(cx).map(drop)
    }

    /// After a 401. Only on a new connection can the client show a renewed certificate, so this one drains: in HTTP/2,
    /// as at the apiserver, and in HTTP/1.1 where the certificate has stopped being valid.
    pub(crate) fn note_unauthorized(&self) {
        let is_refused = matches!(self.binding().certificate, ClientCert::Invalid(_) | ClientCert::Uncarriable(_));
        let is_refused = is_refused || self.revocation.borrow().is_some();
        if is_refused && (self.is_http2 || self.had_user.get()) {
            self.is_closing.set(true);
            self.entry.send(Command::Finish);
        }
    }

    pub(crate) fn is_closing(&self) -> bool {
        self.is_closing.get()
    }

    /// Its own backend connections' owner, once it has cancelled too much to share them.
    pub(crate) fn isolation(&self) -> Option<OwnerId> {
        self.is_isolated.get().then_some(OwnerId(self.info.id))
    }

    pub(crate) fn cancels_too_much(&self) -> bool {
        self.cancels_drained.get().saturating_duration_since(Instant::now()) > CANCEL_INTERVAL * MAX_CANCEL_BURST
    }

    pub(crate) fn note_cancel(&self) {
        let now = Instant::now();
        self.cancels_drained
            .update(|drained| (drained.max(now) + CANCEL_INTERVAL).min(now + 2 * MAX_CANCEL_BURST * CANCEL_INTERVAL));
        if self.cancels_too_much() && !self.is_isolated.replace(true) {
            tracing::debug!("its connection cancels so much that it gets backend connections of its own");
        }
    }

    /// After an upgrade it has no more requests, and a tunnel can idle for days.
    pub(crate) fn note_upgrade(&self) {
        self.binding.take();
    }

    pub(crate) fn note_request(&self) {
        self.served.take();
    }

    /// To be called when the client closed the connection. curl does so at once when our certificate lacks the name.
    pub(crate) fn note_close(&self) {
        let ConnInfo { peer, local, sni, .. } = &self.info;
        if let Some(served) = self.served.take()
            && let Some(failure) = Handshake::of_silent_close(sni.as_deref(), &served, *peer, *local)
        {
            handshakes::report(failure);
        }
    }
}

impl Work for DownstreamConn {
    fn entry(&self) -> &Entry {
        &self.entry
    }

    /// It also lets go of an old configuration.
    fn review(&self) -> Option<Command> {
        self.binding.borrow_mut().take_if(|binding| !self.is_current(binding));
        self.is_draining().then_some(Command::Finish)
    }
}

impl Drop for DownstreamConn {
    fn drop(&mut self) {
        self.info.span.in_scope(|| tracing::debug!("connection closed"));
    }
}
