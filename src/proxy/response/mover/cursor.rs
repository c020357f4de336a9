//! What a mover needs to know of a kind of stream: how to read it, where the client stands, and how to go on from there.

use std::future::poll_fn;
use std::rc::Rc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::LocalBoxFuture;
use tokio::time::Instant;

use super::source::{MoveTarget, ResumeError, Source};
use crate::net::body::{BodySource, Chunk, Cut};
use crate::upstream::{BackendId, BackendState};
use crate::work::Mobility;

/// For a backend to answer a stream that still has another. That one pauses meanwhile.
pub(super) const OPEN_TIMEOUT: Duration = Duration::from_secs(2);

/// Follows what the client has got.
pub(crate) trait Cursor: 'static {
    type Reader: Reader;
    type Place: Place<Reader = Self::Reader>;
    /// Whether clients open such a stream again by themselves, so that one that cannot move may be ended.
    const CLIENT_REOPENS: bool;
    /// From this state on, a backend that ends the stream cleanly does so for reasons of its own.
    const LEAVING: BackendState;

    fn reader(&self) -> Self::Reader;
    /// `is_first` says that the item is the first of its response.
    fn advance(&mut self, item: <Self::Reader as Reader>::Item, is_first: bool) -> Step;
    /// None while no move can be safe.
    fn place(&self) -> Option<Self::Place>;
    /// From now on the items come from a response that was opened at this place.
    fn resume(&mut self, place: Self::Place);
    /// Sends the client's own request in place of `first`, whose items it gets from now on.
    fn resend<S: Source>(&mut self, source: Rc<S>, first: Upstream<S::Body, Self::Reader>) -> Opening<S, Self::Reader>;
    fn mobility(&self) -> Mobility;
    /// Whether the response can end here with no harm to the client.
    fn can_end(&self) -> bool;
    /// When the client wants the stream to end.
    fn deadline(&self) -> Option<Instant> {
        None
    }
    /// Takes the result of `Place::refresh`.
    fn skip_to(&mut self, _later: Self::Place) {}
}

/// All that it takes to open a client's stream again.
pub(crate) trait Place: Copy + 'static {
    type Reader: Reader;

    /// Opens the stream just past this place, and waits `patience` for each answer. `has_refused` says that this
    /// backend took the stream before, and then said that it lacks the history.
    async fn open<S: Source>(
        &mut self,
        source: &S,
        backend: BackendId,
        patience: Duration,
        has_refused: bool,
    ) -> Result<Opened<S, Self::Reader>, ResumeError>;
    /// Whether this backend is likely to know the place.
    fn suits(&self, _target: &MoveTarget) -> bool {
        true
    }
    /// Fetches a later place with nothing in between, if the goal needs one.
    fn refresh<S: Source>(self, _source: &Rc<S>, _goal: Goal) -> Option<LocalBoxFuture<'static, Option<Self>>> {
        None
    }
}

/// What a later place is wanted for.
#[derive(Clone, Copy)]
pub(crate) enum Goal {
    MoveTo(MoveTarget),
    /// A backend has restarted. See `Command::Refresh` for `prime`.
    SurviveCrash {
        prime: Option<BackendId>,
    },
    /// A backend has refused the present place as too old.
    Retry,
}

/// What becomes of an item. An error in `Resend` or `Refused` is the client's after all if no other request does better.
pub(crate) enum Step {
    Deliver(Bytes),
    Hide,
    /// What apilb added to the request has changed the answer, and the client has had nothing yet.
    Resend(Option<Bytes>),
    /// The backend took the stream, and now says that it cannot serve it.
    Refused(Option<Bytes>),
    /// The last move may have found the wrong place.
    Abort,
}

/// Splits a body into items, however it arrives.
pub(crate) trait Reader: 'static {
    type Item;

    /// The next item. It is given a new chunk only after it has returned None.
    fn read(&mut self, chunk: Option<Bytes>) -> Option<Self::Item>;
    /// What is left of a body that ended inside an item.
    fn take_rest(&mut self) -> Bytes;
}

/// One backend's part of a stream.
pub(crate) struct Upstream<B, R: Reader> {
    pub body: B,
    pub reader: R,
    /// An item that was read to check a move, and is still due to the client.
    pub unread: Option<Box<R::Item>>,
    pub is_untouched: bool,
}

pub(crate) struct Opened<S: Source, R: Reader> {
    pub upstream: Upstream<S::Body, R>,
    pub guard: S::Guard,
}

pub(crate) type Opening<S, R> = LocalBoxFuture<'static, Result<Opened<S, R>, ResumeError>>;

pub(crate) enum Next<T> {
    Item(T),
    /// `Chunk::End` or trailers.
    Ended(Chunk),
    Cut,
}

impl<B: BodySource, R: Reader> Upstream<B, R> {
    pub(super) fn new(body: B, reader: R) -> Self {
        Self { body, reader, unread: None, is_untouched: true }
    }

    pub(super) fn poll_next(&mut self, cx: &mut Context<'_>) -> Poll<Next<R::Item>> {
        let mut chunk = None;
        loop {
            if let Some(item) = self.unread.take().map(|item| *item).or_else(|| self.reader.read(chunk)) {
                self.is_untouched = false;
                return Poll::Ready(Next::Item(item));
            }
            chunk = match ready!(self.body.poll_chunk(cx)) {
                Ok(Chunk::Data(data)) => Some(data),
                Ok(end) => return Poll::Ready(Next::Ended(end)),
                Err(Cut) => return Poll::Ready(Next::Cut),
            };
        }
    }

    pub(super) async fn next(&mut self) -> Next<R::Item> {
        poll_fn(|cx| self.poll_next(cx)).await
    }
}
