//! A worker's connections to backends, kept apart by the certificate that they carry.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::{Arc, Weak};
use std::task::Context;
use std::time::{Duration, Instant};

use http::{Request, Response};

use super::settings::{Dialers, Settings};
use super::{Backend, Pool, State, Tls, Upload, connect, http1, http2};
use crate::failure::Failure;
use crate::net::body::{Inbound, Polled, Source};
use crate::net::{Buffer, Task};

/// An apiserver closes an idle connection after 90 s. Closing first means that no request meets that close.
pub(super) const IDLE: Duration = Duration::from_secs(60);

thread_local! {
    /// By backend, and by whether they carry the front-proxy certificate.
    static SHELVES: RefCell<BTreeMap<(u64, bool), Rc<Shelf>>> = const { RefCell::new(BTreeMap::new()) };
}

/// Which kind of connection a request needs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Lane {
    /// With the front-proxy certificate.
    pub certified: bool,
    pub sharing: Sharing,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sharing {
    /// HTTP/2, where the backend has it.
    Multiplexed,
    /// Pooled HTTP/1.1, for a request that could cost others their connection.
    OneAtATime,
    /// A new HTTP/1.1 connection that is never used again.
    Upgrade,
}

pub(super) struct Shelf {
    backend: Weak<Backend>,
    dialers: Weak<Dialers>,
    pub(super) http1: http1::Idle,
    http2: RefCell<Vec<Rc<http2::Connection>>>,
    /// One HTTP/2 connection is opened at a time, since it serves all who wait for it.
    dialling: tokio::sync::Mutex<Option<(Instant, Failure)>>,
    lacks_http2: Cell<bool>,
    connected: Cell<Option<Instant>>,
}

/// The right to send one request.
pub enum Channel {
    Http1(http1::Connection),
    Http2(http2::Slot),
}

/// A response's body, which holds its connection's place until it is dropped.
pub struct Download {
    body: Inbound,
    _upload: Option<Task>,
    _channel: Channel,
}

/// The common case, which needs no waiting.
pub fn at_hand(pool: &Pool, backend: &Arc<Backend>, lane: Lane) -> Option<Channel> {
    let shelf = shelf(&pool.settings(), backend, lane);
    // A request on an old connection to a silent backend would hang. A new connection proves that it lives.
    let proven = || shelf.connected.get().is_some_and(|connected| connected.elapsed() < Duration::from_secs(1));
    if backend.probed() == State::Unreachable && !proven() { None } else { shelf.take(lane.sharing) }
}

pub async fn open(pool: &Arc<Pool>, backend: &Arc<Backend>, lane: Lane) -> Result<Channel, Failure> {
    let settings = Arc::clone(&pool.settings());
    let shelf = shelf(&settings, backend, lane);
    let versions = if lane.certified { settings.dialers.front_proxy.as_ref() } else { Some(&settings.dialers.plain) };
    let versions = versions.ok_or(Failure::NotTaken)?;
    let mut turn = None;
    if lane.sharing == Sharing::Multiplexed && !shelf.lacks_http2.get() {
        let asked = Instant::now();
        let last_failure = shelf.dialling.lock().await;
        if let Some(channel) = at_hand(pool, backend, lane) {
            return Ok(channel);
        }
        if let Some((_, failure)) = last_failure.as_ref().filter(|(when, _)| *when >= asked) {
            return Err(failure.clone());
        }
        turn = Some(last_failure).filter(|_| !shelf.lacks_http2.get());
    }
    let dialer = if lane.sharing == Sharing::Multiplexed { &versions.either } else { &versions.http1 };
    let result = connect::guarded(pool, backend, async {
        let stream = connect::tls(&settings, backend, dialer).await?;
        if lane.certified {
            backend.doubt_if_restarted();
        }
        let explain = |error: &(dyn std::error::Error + 'static)| match dialer.explain(
            error,
            backend.address,
            &settings.server_name(&backend.name),
        ) {
            Some(failure) => connect::reported(failure),
            None => Failure::connect(std::io::Error::other(error.to_string())),
        };
        let is_http2 = stream.get_ref().1.alpn_protocol() == Some(b"h2");
        if lane.sharing == Sharing::Multiplexed {
            shelf.lacks_http2.set(!is_http2);
        }
        if is_http2 {
            let connection =
                tokio::time::timeout(settings.timeouts.handshake, http2::Connection::start(pool, backend, stream));
            let connection = connection.await.map_err(Failure::connect)?.map_err(|error| explain(&error))?;
            shelf.http2.borrow_mut().push(connection.clone());
            connection.slot().map(Channel::Http2).ok_or(Failure::NotTaken)
        } else {
            let home = (lane.sharing != Sharing::Upgrade).then_some(&shelf);
            http1::Connection::start(pool, backend, stream, home)
                .await
                .map(Channel::Http1)
                .map_err(|error| explain(&error))
        }
    })
    .await;
    match (&result, &mut turn) {
        (Ok(_), _) => shelf.connected.set(Some(Instant::now())),
        (Err(failure), Some(last_failure)) => **last_failure = Some((Instant::now(), failure.clone())),
        (Err(_), None) => {}
    }
    result
}

/// Lets go of idle connections, and of those to removed backends or with replaced certificates. Each closes when its
/// last stream has ended.
pub fn sweep() {
    SHELVES.with_borrow_mut(|shelves| {
        shelves.retain(|_, shelf| {
            shelf.http1.sweep();
            shelf.http2.borrow_mut().retain(|connection| connection.is_worth_keeping());
            let current = shelf.backend.upgrade().is_some_and(|backend| !backend.standing.lock().is_withdrawn());
            current && shelf.dialers.strong_count() > 0
        });
    });
}

fn shelf(settings: &Settings, backend: &Arc<Backend>, lane: Lane) -> Rc<Shelf> {
    let new = || {
        Rc::new(Shelf {
            backend: Arc::downgrade(backend),
            dialers: Arc::downgrade(&settings.dialers),
            http1: http1::Idle::default(),
            http2: RefCell::default(),
            dialling: tokio::sync::Mutex::default(),
            lacks_http2: Cell::new(false),
            connected: Cell::new(None),
        })
    };
    SHELVES.with_borrow_mut(|shelves| {
        let shelf = shelves.entry((backend.id, lane.certified)).or_insert_with(new);
        if shelf.dialers.as_ptr() != Arc::as_ptr(&settings.dialers) {
            *shelf = new();
        }
        shelf.clone()
    })
}

impl Shelf {
    fn take(self: &Rc<Self>, sharing: Sharing) -> Option<Channel> {
        match sharing {
            Sharing::Upgrade => None,
            Sharing::Multiplexed if !self.lacks_http2.get() => {
                self.http2.borrow().iter().find_map(http2::Connection::slot).map(Channel::Http2)
            }
            Sharing::Multiplexed | Sharing::OneAtATime => self.http1.take(self).map(Channel::Http1),
        }
    }
}

impl Channel {
    /// The request's URI is absolute, and it has no Host header.
    pub async fn send(mut self, request: Request<Upload>) -> Result<Response<Download>, Failure> {
        let (response, upload) = match &mut self {
            Self::Http1(connection) => (Box::pin(connection.send(request)).await?, None),
            Self::Http2(slot) => slot.send(request).await?,
        };
        Ok(response.map(|body| Download { body, _upload: upload, _channel: self }))
    }
}

/// The backend's connection after a 101, with the bytes that came right behind it.
pub async fn upgraded(response: &mut Response<Download>) -> Result<(Tls, Buffer), Failure> {
    let upgraded = hyper::upgrade::on(response).await.map_err(|error| Failure::broken(&error))?;
    let parts =
        upgraded.downcast::<hyper_util::rt::TokioIo<Tls>>().map_err(|_| Failure::Broken("not our stream".into()))?;
    let mut early = Buffer::default();
    early.extend(&parts.read_buf);
    Ok((parts.io.into_inner(), early))
}

impl Source for Download {
    fn poll_chunk(&mut self, cx: &mut Context<'_>) -> Polled {
        self.body.poll_chunk(cx)
    }

    fn is_end(&self) -> bool {
        self.body.is_end()
    }

    fn stall(&mut self, cx: &mut Context<'_>) {
        self.body.stall(cx);
    }
}
