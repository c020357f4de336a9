//! A watch's cursor, and the watches that apilb opens itself: to move it, and to find it a later resume point.

use std::rc::Rc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::LocalBoxFuture;
use tokio::time::{Instant, sleep, timeout};

use super::cursor::{Cursor, Goal, Next, OPEN_TIMEOUT, Opened, Opening, Place, Reader, Step, Upstream};
use super::freshness::{Freshness, MIN_SIDE_WATCH, Refresh};
use super::source::{MoveTarget, ResumeError, Source};
use crate::k8s::watch::{
    self, Delivery, Encoding, Event, EventKind, EventReader, Reopening, ResourceVersion, ResumePoint, WatchItem,
    WatchQuery,
};
use crate::pacing::Backoff;
use crate::upstream::{BackendId, BackendState, WorkKind};
use crate::work::Mobility;

/// A backend that lacks the history answers 200, and says so in an event right after.
const ERROR_EVENT_TIMEOUT: Duration = Duration::from_millis(300);
/// A backend that has only just become ready may not have passed the front-proxy check yet, so priming it is retried.
const PRIME_BACKOFF: Backoff = Backoff::new(Duration::from_millis(250), Duration::from_secs(2));
const PRIME_TRIES: usize = 5;

#[derive(Clone, Copy)]
pub(crate) struct WatchTerms {
    pub query: WatchQuery,
    pub started: Instant,
    pub encoding: Option<Encoding>,
    pub bookmarks_added: bool,
    /// False where bookmarks are known to harm the apiserver.
    pub takes_bookmarks: bool,
    pub wants_table: bool,
    pub may_move: bool,
    /// Its API is known to start a watch at the version asked for. A bookmark shows that too.
    pub honours_versions: bool,
    /// A restarted backend keeps this resource's history only once it has been asked for it.
    pub needs_priming: bool,
}

pub(crate) struct WatchCursor {
    terms: WatchTerms,
    events: watch::Cursor,
    freshness: Freshness,
    has_moved: bool,
}

#[derive(Clone, Copy)]
pub(crate) struct WatchPlace {
    terms: WatchTerms,
    point: ResumePoint,
    freshness: Freshness,
}

type OpenedWatch<S> = Result<Opened<S, EventReader>, ResumeError>;

impl WatchTerms {
    /// Whether the first request, with its bookmarks, could fail where the client's own would not.
    pub(super) fn may_need_resend(&self) -> bool {
        self.bookmarks_added && self.query.may_become_streaming_list()
    }

    /// Whether the first item of a watch of the current state, with added bookmarks, may differ from the client's own.
    fn is_changed_by_bookmarks(&self, first: &WatchItem) -> bool {
        let WatchItem::Event(event, bytes) = first else { return false };
        event.kind == EventKind::Error || self.wants_table && !watch::is_table(bytes)
    }

    fn deadline(&self) -> Option<Instant> {
        self.query.timeout.map(|timeout| self.started + timeout)
    }

    /// A side watch is one that has a `duration`. Any other lasts for the time that the client has left.
    async fn open<S: Source>(
        &self,
        source: &S,
        backend: BackendId,
        how: Reopening,
        duration: Option<Duration>,
    ) -> OpenedWatch<S> {
        let kind = if duration.is_some() { WorkKind::Request } else { WorkKind::Watch };
        let lasting = duration.or(self.deadline().map(|deadline| deadline.saturating_duration_since(Instant::now())));
        let answer = source.open(backend, |uri| how.uri(uri, lasting), kind).await?;
        if answer.encoding != self.encoding {
            return Err(ResumeError::Denied);
        }
        Ok(Opened { upstream: Upstream::new(answer.body, EventReader::new(self.encoding)), guard: answer.guard })
    }
}

impl WatchCursor {
    pub(super) fn new(terms: WatchTerms) -> Self {
        let mut events = watch::Cursor::new(&terms.query, terms.bookmarks_added);
        if terms.encoding.is_none() {
            events.advance(WatchItem::Unparsed(Bytes::new()));
        }
        Self { terms, events, freshness: Freshness::new(), has_moved: false }
    }

    pub(crate) fn is_past_initial_events(&self) -> bool {
        self.events.is_past_initial_events()
    }
}

impl Cursor for WatchCursor {
    type Reader = EventReader;
    type Place = WatchPlace;
    const CLIENT_REOPENS: bool = true;
    const LEAVING: BackendState = BackendState::Unready;

    fn reader(&self) -> EventReader {
        EventReader::new(self.terms.encoding)
    }

    fn advance(&mut self, item: WatchItem, is_first: bool) -> Step {
        if let WatchItem::Event(Event { kind, .. }, bytes) = &item {
            let error = || (*kind == EventKind::Error && !self.has_moved).then(|| bytes.clone());
            if is_first && !self.has_moved && self.terms.may_need_resend() && self.terms.is_changed_by_bookmarks(&item)
            {
                return Step::Resend(error());
            }
            match kind {
                // A backend that restarted lately lacks history that the others have.
                EventKind::Error
                    if is_first && self.place().is_some() && (self.has_moved || watch::says_expired(bytes)) =>
                {
                    return Step::Refused(error());
                }
                EventKind::Error => {}
                EventKind::Bookmark => {
                    self.freshness.note_bookmark();
                    self.terms.honours_versions = true;
                }
                EventKind::Added | EventKind::Modified | EventKind::Deleted => self.freshness.note_event(),
            }
        }
        match self.events.advance(item) {
            Delivery::Deliver(bytes) => Step::Deliver(bytes),
            Delivery::Hide => Step::Hide,
        }
    }

    fn place(&self) -> Option<WatchPlace> {
        let point = self.events.resume_point().filter(|_| self.terms.may_move)?;
        Some(WatchPlace { terms: self.terms, point, freshness: self.freshness })
    }

    fn resume(&mut self, place: WatchPlace) {
        self.events.resume(&self.terms.query, place.point);
        self.has_moved = true;
    }

    fn resend<S: Source>(&mut self, source: Rc<S>, _: Upstream<S::Body, EventReader>) -> Opening<S, EventReader> {
        let terms = WatchTerms { bookmarks_added: false, ..self.terms };
        *self = Self::new(terms);
        Box::pin(async move { terms.open(&*source, source.backend(), Reopening::Unchanged, None).await })
    }

    fn mobility(&self) -> Mobility {
        match self.place() {
            None => Mobility::Never,
            Some(_) if self.terms.honours_versions => Mobility::Always,
            Some(_) => Mobility::WhenForced,
        }
    }

    fn can_end(&self) -> bool {
        self.events.is_between_events()
    }

    fn deadline(&self) -> Option<Instant> {
        self.terms.deadline()
    }

    fn skip_to(&mut self, later: WatchPlace) {
        self.events.skip_to(later.point.version);
        self.freshness = self.freshness.max(later.freshness);
        self.terms.honours_versions |= later.terms.honours_versions;
    }
}

impl Place for WatchPlace {
    type Reader = EventReader;

    async fn open<S: Source>(
        &mut self,
        source: &S,
        backend: BackendId,
        patience: Duration,
        has_refused: bool,
    ) -> OpenedWatch<S> {
        let by_version =
            if has_refused { Err(ResumeError::Expired) } else { self.by_version(source, backend, patience).await };
        let (Err(ResumeError::Expired), Some(_)) = (&by_version, self.point.object) else { return by_version };
        match self.by_state(source, backend, patience, self.terms.takes_bookmarks).await {
            // As a streaming list, it can fail where a plain watch does not.
            Err(ResumeError::Denied) => self.by_state(source, backend, patience, false).await,
            result => result,
        }
    }

    fn suits(&self, target: &MoveTarget) -> bool {
        self.freshness.suits(target)
    }

    fn refresh<S: Source>(mut self, source: &Rc<S>, goal: Goal) -> Option<LocalBoxFuture<'static, Option<Self>>> {
        let (refresh, prime) = match goal {
            Goal::MoveTo(target) => (self.freshness.before_move(&target), None),
            Goal::SurviveCrash { prime } => (self.freshness.after_restart(source.backend(), &source.targets()), prime),
            Goal::Retry => (Some(Refresh::QUICK), None),
        };
        let (refresh, prime) =
            (refresh.filter(|_| self.terms.takes_bookmarks), prime.filter(|_| self.terms.needs_priming));
        if refresh.is_none() && prime.is_none() {
            return None;
        }
        let source = source.clone();
        Some(Box::pin(async move {
            if let Some(backend) = prime {
                self.prime(&*source, backend).await;
            }
            if let Some(refresh) = refresh {
                let bookmark = self.fetch_bookmark(&*source, refresh.duration).await;
                tracing::debug!(bookmark = bookmark.map(|version| version.0), "side watch ended");
                (self.point.version, self.terms.honours_versions) = (bookmark?, true);
                self.freshness.note_refresh(refresh);
            }
            Some(self)
        }))
    }
}

impl WatchPlace {
    fn after(&self) -> Reopening {
        Reopening::After { version: self.point.version, bookmarks: self.terms.takes_bookmarks }
    }

    async fn by_version<S: Source>(&self, source: &S, backend: BackendId, patience: Duration) -> OpenedWatch<S> {
        let opening = timeout(patience, self.terms.open(source, backend, self.after(), None));
        let mut opened = opening.await.unwrap_or(Err(ResumeError::Unavailable))?;
        if let Ok(first) = timeout(ERROR_EVENT_TIMEOUT, opened.upstream.next()).await {
            let (event, bytes) = self.check(first)?;
            opened.upstream.unread = Some(Box::new(WatchItem::Event(event, bytes)));
        }
        Ok(opened)
    }

    /// Opens a watch of one object from its current state, and takes it if that state is the client's.
    async fn by_state<S: Source>(
        &self,
        source: &S,
        backend: BackendId,
        patience: Duration,
        bookmarks: bool,
    ) -> OpenedWatch<S> {
        let opening = timeout(patience, self.terms.open(source, backend, Reopening::CurrentState { bookmarks }, None));
        let mut opened = opening.await.unwrap_or(Err(ResumeError::Unavailable))?;
        let unchanged = Event { kind: EventKind::Added, version: self.point.object };
        match timeout(patience, opened.upstream.next()).await {
            Ok(Next::Item(first)) if bookmarks && self.terms.is_changed_by_bookmarks(&first) => {
                Err(ResumeError::Denied)
            }
            Ok(Next::Item(WatchItem::Event(event, _))) if event == unchanged => Ok(opened),
            // Where the object is gone, nothing may come at all.
            Ok(Next::Item(_)) | Err(_) => Err(ResumeError::Expired),
            Ok(Next::Ended(_) | Next::Cut) => Err(ResumeError::Unavailable),
        }
    }

    async fn side_watch<S: Source>(&self, source: &S, backend: BackendId, duration: Duration) -> OpenedWatch<S> {
        let opening = timeout(OPEN_TIMEOUT, self.terms.open(source, backend, self.after(), Some(duration)));
        opening.await.unwrap_or(Err(ResumeError::Unavailable))
    }

    /// A later resume point: the bookmark of a side watch from the present one, if no new event comes before it.
    async fn fetch_bookmark<S: Source>(&self, source: &S, duration: Duration) -> Option<ResourceVersion> {
        let (here, mut targets) = (source.backend(), source.targets());
        // Its own backend is the likeliest to have the history, but one that is leaving may not last the time.
        targets.sort_by_key(|target| (target.id != here, !self.suits(target)));
        let is_leaving = targets.first().is_none_or(|target| target.id != here);
        for backend in targets.iter().map(|target| target.id).chain(is_leaving.then_some(here)) {
            let Ok(mut side) = self.side_watch(source, backend, duration).await else { continue };
            if let Ok(event) = timeout(duration + OPEN_TIMEOUT, self.first_new_event(&mut side)).await.ok()? {
                return event.version.filter(|_| event.kind == EventKind::Bookmark);
            }
        }
        None
    }

    /// Asks a restarted backend for this resource, so that it starts to keep its history.
    async fn prime<S: Source>(&self, source: &S, backend: BackendId) {
        let mut backoff = PRIME_BACKOFF;
        for _ in 0..PRIME_TRIES {
            if self.side_watch(source, backend, MIN_SIDE_WATCH).await.err() != Some(ResumeError::Unavailable) {
                return;
            }
            sleep(backoff.next_pause()).await;
        }
    }

    /// Passes over the deletions that the client has already.
    async fn first_new_event<S: Source>(&self, side: &mut Opened<S, EventReader>) -> Result<Event, ResumeError> {
        let repeated =
            Event { kind: EventKind::Deleted, version: self.point.version.0.checked_add(1).map(ResourceVersion) };
        let mut repeats = 0..self.point.repeats;
        loop {
            let (event, _) = self.check(side.upstream.next().await)?;
            if event != repeated || repeats.next().is_none() {
                return Ok(event);
            }
        }
    }

    /// The event that came, if it follows on from the resume point.
    fn check(&self, next: Next<WatchItem>) -> Result<(Event, Bytes), ResumeError> {
        match next {
            Next::Item(WatchItem::Event(event, bytes)) => match event.kind {
                EventKind::Error if watch::says_expired(&bytes) => Err(ResumeError::Expired),
                EventKind::Error => Err(ResumeError::Unavailable),
                kind if kind == EventKind::Bookmark || event.version > Some(self.point.version) => Ok((event, bytes)),
                _ => Err(ResumeError::Denied),
            },
            Next::Item(WatchItem::Unparsed(_)) => Err(ResumeError::Denied),
            Next::Ended(_) | Next::Cut => Err(ResumeError::Unavailable),
        }
    }
}

impl Reader for EventReader {
    type Item = WatchItem;

    fn read(&mut self, chunk: Option<Bytes>) -> Option<WatchItem> {
        chunk.into_iter().for_each(|chunk| self.push(chunk));
        self.next_item()
    }

    fn take_rest(&mut self) -> Bytes {
        self.unfinished()
    }
}
