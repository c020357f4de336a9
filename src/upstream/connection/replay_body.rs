//! A request's body, streamed to the backend and kept meanwhile, so that it can be sent again.

use std::cell::RefCell;
use std::hash::{BuildHasher, RandomState};
use std::rc::Rc;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use http::HeaderMap;

use crate::net::body::{BodySource, Chunk, Cut, InboundBody, Polled};
use crate::who::Who;

/// The largest body that an apiserver accepts.
const MAX_KEPT_BODY: usize = 3 << 20;

/// Trailers come too late to choose the connection by, and a backend may close a shared one over large ones.
const MAX_TRAILER_BYTES: usize = 15 * 1024;

/// What all replay bodies hold together.
static KEPT: AtomicUsize = AtomicUsize::new(0);
/// What each client's hold, by a secret hash of its name. The few that have one hash share.
static KEPT_BY_CLIENT: [AtomicUsize; 1024] = [const { AtomicUsize::new(0) }; _];
static HASHER: LazyLock<RandomState> = LazyLock::new(RandomState::new);

/// A body that can be sent once for each attempt. It holds `None` for a request without a body.
pub(crate) struct ReplayBody(Option<Rc<RefCell<SharedBody>>>);

/// One attempt's reader of a `ReplayBody`. A later attempt cuts it.
pub(crate) struct ReplayReader(Option<ReadPosition>);

struct ReadPosition {
    shared: Rc<RefCell<SharedBody>>,
    attempt: u32,
    position: usize,
    ended: bool,
}

struct SharedBody {
    source: InboundBody,
    budget: usize,
    /// Its index in `KEPT_BY_CLIENT`.
    client: usize,
    kept: Vec<u8>,
    /// Whether `kept` is all that the client has sent.
    whole: bool,
    /// False once no further attempt can follow.
    wanted: bool,
    ending: Option<BodyEnd>,
    attempt: u32,
}

enum BodyEnd {
    Plain,
    Trailers(Box<HeaderMap>),
    Cut,
}

impl ReplayBody {
    pub(crate) const EMPTY: Self = Self(None);

    /// `budget` is for all replay bodies in the process.
    pub(crate) fn new(source: InboundBody, budget: usize) -> Self {
        Self((!source.is_end()).then(|| {
            let shared = SharedBody {
                source,
                budget,
                client: 0,
                kept: Vec::new(),
                whole: true,
                wanted: true,
                ending: None,
                attempt: 0,
            };
            Rc::new(RefCell::new(shared))
        }))
    }

    /// Reads from the start. Only while `can_replay`.
    pub(crate) fn reader(&self, client: impl FnOnce() -> Who) -> ReplayReader {
        ReplayReader(self.0.clone().map(|shared| {
            if shared.borrow().attempt == 0 {
                shared.borrow_mut().client = HASHER.hash_one(client()) as usize % KEPT_BY_CLIENT.len();
            }
            shared.borrow_mut().attempt += 1;
            let attempt = shared.borrow().attempt;
            ReadPosition { shared, attempt, position: 0, ended: false }
        }))
    }

    /// Stops the current attempt's reading, so that the answer stays true.
    pub(crate) fn can_replay(&self) -> bool {
        self.0.as_ref().is_none_or(|shared| {
            let mut shared = shared.borrow_mut();
            shared.attempt += 1;
            shared.whole
        })
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_none()
    }

    pub(crate) fn was_cut(&self) -> bool {
        self.0.as_ref().is_some_and(|shared| matches!(shared.borrow().ending, Some(BodyEnd::Cut)))
    }
}

impl Drop for ReplayBody {
    fn drop(&mut self) {
        if let Some(shared) = &self.0 {
            shared.borrow_mut().wanted = false;
        }
    }
}

impl BodySource for ReplayReader {
    fn poll_chunk(&mut self, cx: &mut Context<'_>) -> Polled {
        let Some(reading) = &mut self.0 else { return Poll::Ready(Ok(Chunk::End)) };
        let shared = &mut *reading.shared.borrow_mut();
        if shared.attempt != reading.attempt {
            return Poll::Ready(Err(Cut));
        }
        if let Some(rest) = shared.kept.get(reading.position..).filter(|rest| !rest.is_empty()) {
            let data = Bytes::copy_from_slice(&rest[..rest.len().min(64 * 1024)]);
            reading.position += data.len();
            return Poll::Ready(Ok(Chunk::Data(data)));
        }
        let ending = match &shared.ending {
            Some(ending) => ending,
            None => match ready!(shared.source.poll_chunk(cx)) {
                Ok(Chunk::Data(data)) => {
                    shared.keep(&data);
                    reading.position += data.len();
                    reading.ended = shared.source.is_end();
                    return Poll::Ready(Ok(Chunk::Data(data)));
                }
                Ok(Chunk::Trailers(trailers))
                    if trailers.iter().map(|(name, value)| name.as_str().len() + value.len() + 32).sum::<usize>()
                        > MAX_TRAILER_BYTES =>
                {
                    shared.ending.insert(BodyEnd::Cut)
                }
                Ok(Chunk::Trailers(trailers)) => shared.ending.insert(BodyEnd::Trailers(trailers)),
                Ok(Chunk::End) => shared.ending.insert(BodyEnd::Plain),
                Err(Cut) => shared.ending.insert(BodyEnd::Cut),
            },
        };
        Poll::Ready(match ending {
            BodyEnd::Plain => Ok(Chunk::End),
            BodyEnd::Trailers(trailers) => Ok(Chunk::Trailers(trailers.clone())),
            BodyEnd::Cut => Err(Cut),
        })
    }

    fn is_end(&self) -> bool {
        self.0.as_ref().is_none_or(|reading| reading.ended)
    }

    fn stall(&mut self, cx: &mut Context<'_>) -> usize {
        match &self.0 {
            Some(reading) if reading.shared.borrow().attempt == reading.attempt => {
                reading.shared.borrow_mut().source.stall(cx)
            }
            _ => 0,
        }
    }
}

impl SharedBody {
    fn keep(&mut self, data: &[u8]) {
        if !self.whole {
            return;
        }
        let total = KEPT.fetch_add(data.len(), Relaxed) + data.len();
        let own = KEPT_BY_CLIENT[self.client].fetch_add(data.len(), Relaxed) + data.len();
        self.kept.extend_from_slice(data);
        // A client's other bodies may hold no more than stays free, so some always does: Choudhury and Hahne's dynamic
        // threshold.
        if !self.wanted || self.kept.len() > MAX_KEPT_BODY || total + (own - self.kept.len()) > self.budget {
            self.forget();
        }
    }

    fn forget(&mut self) {
        let bytes = std::mem::take(&mut self.kept).len();
        KEPT.fetch_sub(bytes, Relaxed);
        KEPT_BY_CLIENT[self.client].fetch_sub(bytes, Relaxed);
        self.whole = false;
    }
}

impl Drop for SharedBody {
    fn drop(&mut self) {
        self.forget();
    }
}
