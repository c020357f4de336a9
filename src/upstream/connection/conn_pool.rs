//! A worker's connection pools: one for each backend and each certificate that connections present.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::error::Error;
use std::rc::Rc;
use std::sync::{Arc, Weak};
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use http::{Request, Response};
use hyper_util::rt::TokioIo;
use tracing::Instrument;

use super::replay_body::ReplayReader;
use super::{connect, http1, http2};
use crate::failure::Failure;
use crate::net::body::{BodySource, Chunk, InboundBody, Polled};
use crate::net::{Buffer, Task, UpstreamTls};
use crate::upstream::backend::{Backend, BackendId, BackendState};
use crate::upstream::dial::{Dialer, reported};
use crate::upstream::pool::Pool;
use crate::upstream::settings::{Dialers, PoolSettings};
use crate::upstream::timing::{BACKEND_IDLE_TIMEOUT, PRIVATE_IDLE_TIMEOUT};

thread_local! {
    static POOLS: RefCell<BTreeMap<ConnPoolId, Rc<ConnPool>>> = const { RefCell::new(BTreeMap::new()) };
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct ConnPoolId {
    backend: BackendId,
    certified: bool,
    is_bulk: bool,
    owner: Option<OwnerId>,
}

/// Which kind of connection a request needs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct PoolKey {
    /// With the front-proxy certificate.
    pub certified: bool,
    pub sharing: Sharing,
    /// For a costly list. Small answers would queue behind its bytes on a connection that they shared.
    pub is_bulk: bool,
    /// For a watch or a log, which leaves a connection's last streams to short requests.
    pub is_long_lived: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Sharing {
    /// HTTP/2, where the backend has it, beside other clients' requests.
    Multiplexed,
    /// The same, beside only this owner's: for a client that cancels so much that the backend may close the connection.
    Private(OwnerId),
    /// Pooled HTTP/1.1, for a request that could cost others their connection.
    OneAtATime,
    /// A new HTTP/1.1 connection that is never used again.
    Upgrade,
}

/// Stands for a client's connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct OwnerId(pub u64);

type DialTurn = tokio::sync::Mutex<Option<(Instant, Failure)>>;

struct ConnPool {
    backend: Weak<Backend>,
    /// Gone when the certificates have been replaced.
    dialers: Weak<Dialers>,
    http1: Rc<http1::IdleList>,
    http2: RefCell<Vec<Rc<http2::Http2Conn>>>,
    /// Where in `http2` the search for a free slot starts, for a short request and for a long-lived one, since hundreds
    /// may be full of watches. Each sweep resets it, so that the first connections fill up and the last ones can close.
    search_from: [Cell<usize>; 2],
    /// Held while an HTTP/2 connection is opened, since one serves all who wait for it. It holds the latest failure,
    /// which those who waited share. Short requests have one of their own, so that they never queue behind watches.
    dialling: [Arc<DialTurn>; 2],
    lacks_http2: Cell<bool>,
    last_connected: Cell<Option<Instant>>,
}

/// A connection, or one of its streams, checked out for one request.
pub(crate) enum Checkout {
    Http1(http1::Http1Conn),
    Http2(http2::StreamSlot),
}

/// A response's body, which keeps its checkout until it is dropped.
pub(crate) struct UpstreamBody {
    body: InboundBody,
    _upload: Option<Task>,
    checkout: Checkout,
}

/// The common case, which needs no waiting.
pub(crate) fn try_checkout(pool: &Pool, backend: &Arc<Backend>, key: PoolKey) -> Option<Checkout> {
    let conn_pool = ConnPool::find(&pool.settings(), backend, key);
    // A request on an old connection to a silent backend would hang. A new connection proves that it lives.
    let just_connected = || conn_pool.last_connected.get().is_some_and(|when| when.elapsed() < Duration::from_secs(1));
    if backend.probed() == BackendState::Unreachable && !just_connected() {
        return None;
    }
    match key.sharing {
        Sharing::Upgrade => None,
        sharing if sharing.is_multiplexed() && !conn_pool.lacks_http2.get() => {
            conn_pool.free_slot(key.is_long_lived).map(Checkout::Http2)
        }
        _ => conn_pool.http1.checkout().map(Checkout::Http1),
    }
}

/// Opens a connection, or waits for one that is being opened.
pub(crate) async fn open(pool: &Arc<Pool>, backend: &Arc<Backend>, key: PoolKey) -> Result<Checkout, Failure> {
    let settings = Arc::clone(&pool.settings());
    let conn_pool = ConnPool::find(&settings, backend, key);
    let dialers = if key.certified { settings.dialers.front_proxy.as_ref() } else { Some(&settings.dialers.plain) };
    let dialers = dialers.ok_or(Failure::NotTaken)?;
    let mut dialling = None;
    if key.sharing.is_multiplexed() && !conn_pool.lacks_http2.get() {
        let asked = Instant::now();
        let last_failure = conn_pool.dialling[usize::from(key.is_long_lived)].clone().lock_owned().await;
        if let Some(checkout) = try_checkout(pool, backend, key) {
            return Ok(checkout);
        }
        if let Some((when, failure)) = &*last_failure
            && *when >= asked
        {
            return Err(failure.clone());
        }
        if !conn_pool.lacks_http2.get() {
            dialling = Some(last_failure);
        }
    }
    let dialer = if key.sharing.is_multiplexed() { dialers.either.clone() } else { dialers.http1.clone() };
    let (pool, backend, is_for_all) = (pool.clone(), backend.clone(), dialling.is_some());
    let dial = async move {
        let dial = conn_pool.dial(&pool, &settings, &backend, &dialer, key);
        let result = connect::unless_unreachable(&pool, &backend, dial).await;
        match (&result, &mut dialling) {
            (Ok(_), _) => conn_pool.last_connected.set(Some(Instant::now())),
            (Err(failure), Some(last_failure)) => **last_failure = Some((Instant::now(), failure.clone())),
            (Err(_), None) => {}
        }
        result
    };
    if !is_for_all {
        return dial.await;
    }
    // It outlives its request. Otherwise impatient clients would cost a slow apiserver many handshakes, and finish none.
    tokio::task::spawn_local(dial.in_current_span()).await.unwrap_or(Err(Failure::NotTaken))
}

/// Opens a connection in place of the idle HTTP/1.1 ones. What has stopped one of them may have stopped them all.
pub(crate) async fn replace_idle(pool: &Arc<Pool>, backend: &Arc<Backend>, key: PoolKey) -> Result<Checkout, Failure> {
    ConnPool::find(&pool.settings(), backend, key).http1.sweep(Duration::ZERO);
    open(pool, backend, key).await
}

/// Lets go of idle connections, and of those to removed backends or with replaced certificates. Each closes when its
/// last stream has ended.
pub(crate) fn sweep() {
    POOLS.with_borrow_mut(|pools| {
        pools.retain(|id, pool| {
            let idle_timeout = if id.owner.is_some() { PRIVATE_IDLE_TIMEOUT } else { BACKEND_IDLE_TIMEOUT };
            pool.http1.sweep(idle_timeout);
            pool.http2.borrow_mut().retain(|connection| connection.is_worth_keeping(idle_timeout));
            pool.search_from.iter().for_each(|index| index.set(0));
            let is_unused = pool.http2.borrow().is_empty() && pool.http1.is_empty() && Rc::strong_count(pool) == 1;
            let is_current = pool.backend.upgrade().is_some_and(|backend| !backend.status.load().is_withdrawn());
            is_current && pool.dialers.strong_count() > 0 && !(id.owner.is_some() && is_unused)
        });
    });
}

impl ConnPool {
    fn find(settings: &PoolSettings, backend: &Arc<Backend>, key: PoolKey) -> Rc<Self> {
        let new = || {
            Rc::new(Self {
                backend: Arc::downgrade(backend),
                dialers: Arc::downgrade(&settings.dialers),
                http1: Rc::default(),
                http2: RefCell::default(),
                search_from: Default::default(),
                dialling: Default::default(),
                lacks_http2: Cell::new(false),
                last_connected: Cell::new(None),
            })
        };
        let owner = if let Sharing::Private(owner) = key.sharing { Some(owner) } else { None };
        POOLS.with_borrow_mut(|pools| {
            let id = ConnPoolId { backend: backend.id, certified: key.certified, is_bulk: key.is_bulk, owner };
            let pool = pools.entry(id).or_insert_with(new);
            if pool.dialers.as_ptr() != Arc::as_ptr(&settings.dialers) {
                *pool = new();
            }
            pool.clone()
        })
    }

    fn free_slot(&self, is_long_lived: bool) -> Option<http2::StreamSlot> {
        let search_from = &self.search_from[usize::from(is_long_lived)];
        let (connections, start) = (self.http2.borrow(), search_from.get());
        (start..connections.len()).chain(0..start).find_map(|index| {
            let slot = connections.get(index)?.checkout(is_long_lived)?;
            search_from.set(index);
            Some(slot)
        })
    }

    async fn dial(
        &self,
        pool: &Arc<Pool>,
        settings: &PoolSettings,
        backend: &Arc<Backend>,
        dialer: &Dialer,
        key: PoolKey,
    ) -> Result<Checkout, Failure> {
        let stream = connect::tls(settings, backend, dialer).await?;
        if key.certified {
            backend.look_at_sentinel();
        }
        let explain = |error: &(dyn Error + 'static)| match dialer.explain(
            error,
            backend.address,
            &settings.server_name(&backend.name),
        ) {
            Some(failure) => reported(failure),
            None => Failure::connect(std::io::Error::other(error.to_string())),
        };
        let is_http2 = stream.get_ref().1.alpn_protocol() == Some(b"h2");
        tracing::debug!(backend = %backend.address, is_http2, certified = key.certified, "backend connection opened");
        if key.sharing.is_multiplexed() {
            self.lacks_http2.set(!is_http2);
        }
        if is_http2 {
            let started = http2::Http2Conn::start(pool, backend, stream, key.sharing == Sharing::Multiplexed);
            let started = tokio::time::timeout(settings.timeouts.handshake, started).await.map_err(Failure::connect)?;
            let connection = started.map_err(|error| explain(&error))?;
            self.http2.borrow_mut().push(connection.clone());
            connection.checkout(key.is_long_lived).map(Checkout::Http2).ok_or(Failure::NotTaken)
        } else {
            let idle_list = (key.sharing != Sharing::Upgrade).then_some(&self.http1);
            let started = http1::Http1Conn::start(backend, stream, idle_list).await;
            started.map(Checkout::Http1).map_err(|error| explain(&error))
        }
    }
}

impl Sharing {
    fn is_multiplexed(self) -> bool {
        matches!(self, Self::Multiplexed | Self::Private(_))
    }
}

impl Checkout {
    pub(crate) fn is_http1(&self) -> bool {
        matches!(self, Self::Http1(_))
    }

    /// The request's URI is absolute, and it has no Host header.
    pub(crate) async fn send(mut self, request: Request<ReplayReader>) -> Result<Response<UpstreamBody>, Failure> {
        let (response, upload) = match &mut self {
            Self::Http1(connection) => (Box::pin(connection.send(request)).await?, None),
            Self::Http2(slot) => slot.send(request).await?,
        };
        Ok(response.map(|body| UpstreamBody { body, _upload: upload, checkout: self }))
    }

    /// Ready when the backend is lost, or the connection has stopped moving. HTTP/1.1 has no ping to tell the latter by.
    pub(crate) fn until_given_up<'a>(
        &self,
        pool: &'a Pool,
        backend: &'a Backend,
    ) -> impl Future<Output = Failure> + use<'a> {
        let stall = if let Self::Http2(slot) = self { Some(slot.stall()) } else { None };
        async move {
            match stall {
                Some(stall) => stall.until_given_up(pool, backend).await,
                None => {
                    pool.wait_until(|| pool.has_lost(backend)).await;
                    Failure::Silent
                }
            }
        }
    }

    fn note_end(&mut self) {
        if let Self::Http2(slot) = self {
            slot.note_end();
        }
    }
}

/// The backend's connection after a 101, with the bytes that came right behind it.
pub(crate) async fn upgraded(response: &mut Response<UpstreamBody>) -> Result<(UpstreamTls, Buffer), Failure> {
    let upgraded = hyper::upgrade::on(response).await.map_err(|error| Failure::broken(&error))?;
    let parts = upgraded.downcast::<TokioIo<UpstreamTls>>().map_err(|_| Failure::Broken("not our stream".into()))?;
    let mut early = Buffer::default();
    early.extend(&parts.read_buf);
    Ok((parts.io.into_inner(), early))
}

impl BodySource for UpstreamBody {
    fn poll_chunk(&mut self, cx: &mut Context<'_>) -> Polled {
        let polled = self.body.poll_chunk(cx);
        if !matches!(polled, Poll::Pending | Poll::Ready(Ok(Chunk::Data(_)))) {
            self.checkout.note_end();
        }
        polled
    }

    fn is_end(&self) -> bool {
        self.body.is_end()
    }

    fn stall(&mut self, cx: &mut Context<'_>) -> usize {
        self.body.stall(cx)
    }
}

impl Drop for UpstreamBody {
    fn drop(&mut self) {
        if self.body.is_end() {
            self.checkout.note_end();
        }
    }
}
