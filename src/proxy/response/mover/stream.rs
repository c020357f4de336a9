//! Decides when a stream moves, and what its client gets meanwhile.

use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::LocalBoxFuture;
use tokio::time::{Instant, Sleep, sleep, sleep_until};

use super::cursor::{Cursor, Goal, Next, OPEN_TIMEOUT, Opened, Place, Reader, Step, Upstream};
use super::source::{ResumeError, Source};
use crate::net::body::{BodySource, Chunk, Cut, Polled};
use crate::pacing::Backoff;
use crate::telemetry::access::End;
use crate::telemetry::metrics::WatchMove;
use crate::upstream::{BackendId, BackendState};
use crate::work::{Command, CutReason, Mobility};

/// For a backend to answer a stranded stream, which has no other to go on with.
const STRANDED_OPEN_TIMEOUT: Duration = Duration::from_secs(5);
/// A stranded stream asks busy or absent backends again after each of these pauses: about 4 s in all.
const STRANDED_BACKOFF: Backoff = Backoff::new(Duration::from_millis(250), Duration::from_secs(2));
const STRANDED_RETRIES: usize = 4;
/// After a failure to leave its backend, a stream stays for such a pause. A log's try can cost a whole file.
const STAY_BACKOFF: Backoff = Backoff::new(Duration::from_secs(1), Duration::from_secs(60));
/// A watch that must leave lets go of its backend after failing for this long, which allows for two side watches.
const MAX_STAY: Duration = Duration::from_secs(6);
/// A stream whose backends fail it this often in a row, each within `STABLE_AFTER`, is not worth another move.
const MAX_FALSE_STARTS: u8 = 4;
/// Failures are forgotten after this long.
const STABLE_AFTER: Duration = Duration::from_secs(10);
/// A stream that its backend ends this close to its deadline has timed out.
const DEADLINE_SLACK: Duration = Duration::from_millis(500);

/// Most streams are idle for most of their lives, so what only a move needs is boxed.
pub(crate) struct Mover<S: Source, C: Cursor> {
    pub source: Rc<S>,
    pub cursor: C,
    /// Why it ended.
    pub end: End,
    /// Absent once its backend has ended or failed it.
    upstream: Option<Upstream<S::Body, C::Reader>>,
    phase: Phase<S, C>,
    refreshing: Option<Box<Refreshing<C::Place>>>,
    stay: Option<Box<Stay>>,
    /// After a second request, apilb ends the stream on time itself: `timeoutSeconds` can only be rounded up.
    timer: Option<Pin<Box<Sleep>>>,
    /// The error that the first request got.
    withheld: Option<Box<Bytes>>,
    last_move: Option<Instant>,
    false_starts: u8,
    mobility: Mobility,
}

enum Phase<S: Source, C: Cursor> {
    Flowing,
    /// The upstream, if there is one, pauses: the client's place must stay where the new one starts.
    Waiting(LocalBoxFuture<'static, Outcome<S, C>>),
    /// Last bytes, and then the end.
    Ending(Box<(Bytes, Result<Chunk, Cut>)>),
}

/// What a stream has waited for.
enum Outcome<S: Source, C: Cursor> {
    Moved(Opened<S, C::Reader>, C::Place, WatchMove),
    Resent(Opened<S, C::Reader>),
    /// No backend took a stream that still had its own.
    Stayed(ResumeError, WatchMove),
    /// No backend took a stranded stream.
    Failed,
    /// A backend that is in service ended the stream, with these last bytes.
    Ended(Bytes, Chunk),
    /// The backend ended the stream on its way out of service.
    BackendLeft,
}

/// Runs beside the stream, and yields a later place.
struct Refreshing<P> {
    later: LocalBoxFuture<'static, Option<P>>,
    /// A rebalance that waits for it.
    then_move_to: Option<BackendId>,
}

/// A run of failures to leave a backend.
struct Stay {
    since: Instant,
    until: Instant,
    backoff: Backoff,
}

impl<S: Source, C: Cursor> Mover<S, C> {
    pub(super) fn new(source: S, body: S::Body, cursor: C) -> Self {
        source.set_mobility(cursor.mobility());
        Self {
            source: Rc::new(source),
            end: End::Complete,
            upstream: Some(Upstream::new(body, cursor.reader())),
            phase: Phase::Flowing,
            refreshing: None,
            stay: None,
            timer: None,
            withheld: None,
            last_move: None,
            false_starts: 0,
            mobility: cursor.mobility(),
            cursor,
        }
    }

    /// Everything but passing items on. It runs also while the client is not reading.
    fn drive(&mut self, cx: &mut Context<'_>) {
        if let Poll::Ready(command) = self.source.poll_command(cx) {
            self.handle(command);
        }
        loop {
            self.poll_refresh(cx);
            let Phase::Waiting(waiting) = &mut self.phase else { break };
            let Poll::Ready(outcome) = waiting.as_mut().poll(cx) else { break };
            self.phase = Phase::Flowing;
            self.settle(outcome);
        }
        if self.timer.as_mut().is_some_and(|timer| timer.as_mut().poll(cx).is_ready()) {
            self.finish_or_cut(End::Complete);
        }
    }

    fn handle(&mut self, command: Command) {
        let (is_flowing, here) = (matches!(self.phase, Phase::Flowing), self.source.backend());
        match command {
            _ if matches!(self.phase, Phase::Ending(_)) => {}
            Command::Finish if self.cursor.can_end() => self.finish(End::Shutdown),
            Command::Cut(CutReason::Shutdown) => self.finish(End::Shutdown),
            // Its connection is being closed too, but a client that is not reading would keep us from seeing that.
            Command::Cut(reason @ (CutReason::Silent | CutReason::Removed)) if self.upstream.is_some() => {
                tracing::debug!(?reason, "the stream is cut from its backend");
                self.upstream = None;
                if is_flowing {
                    self.recover(WatchMove::Cut);
                }
            }
            Command::Leave { from, or_end } if is_flowing && from == here => self.leave(or_end),
            Command::Rebalance(to) if is_flowing && to != here && self.mobility == Mobility::Always => {
                let target = self.source.targets().into_iter().find(|target| target.id == to);
                match target.and_then(|target| self.refresh(Goal::MoveTo(target))) {
                    Some(refreshing) => refreshing.then_move_to = Some(to),
                    None => _ = self.start_move(WatchMove::Rebalance, Some(to)),
                }
            }
            Command::Refresh { prime } => _ = self.refresh(Goal::SurviveCrash { prime }),
            // A denial is carried out in response/body.rs, as for any response.
            _ => {}
        }
    }

    /// The command comes again until the stream has left, so this need not move it at once.
    fn leave(&mut self, or_end: bool) {
        let now = Instant::now();
        self.stay.take_if(|stay| now >= stay.until + STABLE_AFTER);
        let is_hopeless =
            self.mobility == Mobility::Never || self.stay.as_ref().is_some_and(|stay| now >= stay.since + MAX_STAY);
        if or_end && C::CLIENT_REOPENS && is_hopeless {
            self.upstream.take().into_iter().for_each(|left| self.source.leave_behind(left.body));
            return self.recover(WatchMove::Leaving);
        }
        // Where there is time, it goes to the backend that it would be rebalanced to anyway.
        let must_wait = match &self.stay {
            Some(stay) => now < stay.until,
            None if matches!(self.source.state(), BackendState::Ready | BackendState::Draining) => {
                self.source.targets().first().is_some_and(|target| self.refresh(Goal::MoveTo(*target)).is_some())
            }
            None => false,
        };
        if !must_wait {
            self.start_move(WatchMove::Leaving, None);
        }
    }

    fn note_failure_to_leave(&mut self) -> &mut Stay {
        let now = Instant::now();
        self.stay.get_or_insert_with(|| Box::new(Stay { since: now, until: now, backoff: STAY_BACKOFF }))
    }

    /// The refresh that is under way, if the goal needs one. Priming cannot wait, and so replaces an earlier refresh.
    fn refresh(&mut self, goal: Goal) -> Option<&mut Refreshing<C::Place>> {
        let later = self.cursor.place()?.refresh(&self.source, goal)?;
        if self.refreshing.is_none() || matches!(goal, Goal::SurviveCrash { prime: Some(_) }) {
            self.refreshing = Some(Box::new(Refreshing { later, then_move_to: None }));
        }
        self.refreshing.as_deref_mut()
    }

    fn poll_refresh(&mut self, cx: &mut Context<'_>) {
        let Some(refreshing) = &mut self.refreshing else { return };
        let Poll::Ready(later) = refreshing.later.as_mut().poll(cx) else { return };
        let then_move_to = self.refreshing.take().and_then(|refreshing| refreshing.then_move_to);
        match later {
            Some(place) => {
                self.cursor.skip_to(place);
                self.publish_mobility();
                self.stay.iter_mut().for_each(|stay| stay.until = stay.until.min(Instant::now()));
            }
            None => _ = self.note_failure_to_leave(),
        }
        if then_move_to.is_some() && matches!(self.phase, Phase::Flowing) {
            self.start_move(WatchMove::Rebalance, then_move_to);
        }
    }

    /// False if no move can be safe.
    fn start_move(&mut self, why: WatchMove, to: Option<BackendId>) -> bool {
        let Some(mut place) = self.cursor.place() else {
            tracing::debug!(why = why.as_str(), "the stream cannot move, since it has no resume point");
            return false;
        };
        let (source, is_stranded) = (self.source.clone(), self.upstream.is_none());
        self.wait_for(async move {
            match relocate(&*source, &mut place, to, is_stranded, why).await {
                Ok(opened) => Outcome::Moved(opened, place, why),
                Err(_) if is_stranded => Outcome::Failed,
                Err(error) => Outcome::Stayed(error, why),
            }
        });
        true
    }

    fn wait_for(&mut self, outcome: impl Future<Output = Outcome<S, C>> + 'static) {
        self.timer = self.cursor.deadline().map(|deadline| Box::pin(sleep_until(deadline)));
        self.phase = Phase::Waiting(Box::pin(outcome));
    }

    fn settle(&mut self, outcome: Outcome<S, C>) {
        match outcome {
            // A refresh may have carried the cursor further meanwhile, but only across no items.
            Outcome::Moved(Opened { upstream, guard }, place, why) => {
                if let Some(left) = self.upstream.replace(upstream) {
                    self.source.leave_behind(left.body);
                    (self.false_starts, self.withheld) = (0, None);
                }
                self.source.transfer(guard, Some(why));
                self.cursor.resume(place);
                (self.last_move, self.stay) = (Some(Instant::now()), None);
                self.refreshing.iter_mut().for_each(|refreshing| refreshing.then_move_to = None);
            }
            Outcome::Resent(Opened { upstream, guard }) => {
                self.source.transfer(guard, None);
                (self.upstream, self.withheld) = (Some(upstream), None);
            }
            Outcome::Stayed(..) if self.upstream.is_none() => self.recover(WatchMove::Cut),
            Outcome::Stayed(error, why) => {
                if why == WatchMove::Leaving {
                    let stay = self.note_failure_to_leave();
                    stay.until = Instant::now() + stay.backoff.next_pause();
                }
                if error == ResumeError::Expired {
                    self.refresh(Goal::Retry);
                }
            }
            Outcome::Failed => self.give_up(),
            Outcome::Ended(last, end) => self.end_with(last, Ok(end)),
            Outcome::BackendLeft => self.recover(WatchMove::Leaving),
        }
    }

    /// Lets go of the upstream, and moves or ends.
    fn recover(&mut self, why: WatchMove) {
        self.upstream = None;
        if self.last_move.is_some_and(|moved| moved.elapsed() >= STABLE_AFTER) {
            (self.false_starts, self.withheld) = (0, None);
        }
        self.false_starts += 1;
        if self.false_starts > MAX_FALSE_STARTS || !self.start_move(why, None) {
            self.give_up();
        }
    }

    fn give_up(&mut self) {
        match self.withheld.take() {
            Some(error) => self.end_with(*error, Ok(Chunk::End)),
            None => self.finish_or_cut(End::WatchNotMoved),
        }
    }

    fn finish_or_cut(&mut self, end: End) {
        self.finish(if self.cursor.can_end() { end } else { End::BackendCut });
    }

    /// Ends the response cleanly where that does no harm, and else aborts it.
    pub(crate) fn finish(&mut self, end: End) {
        self.end = end;
        self.end_with(Bytes::new(), if self.cursor.can_end() { Ok(Chunk::End) } else { Err(Cut) });
        self.source.note_end(end);
    }

    fn end_with(&mut self, last: Bytes, end: Result<Chunk, Cut>) {
        (self.upstream, self.refreshing, self.timer) = (None, None, None);
        self.phase = Phase::Ending(Box::new((last, end)));
    }

    /// What the client gets of an item.
    fn receive(&mut self, item: <C::Reader as Reader>::Item, is_first: bool) -> Option<Bytes> {
        let step = self.cursor.advance(item, is_first);
        self.publish_mobility();
        match step {
            Step::Deliver(bytes) => {
                (self.false_starts, self.withheld) = (0, None);
                return Some(bytes);
            }
            Step::Hide => self.withheld = None,
            Step::Resend(error) => {
                tracing::debug!("what apilb added to the request changed the answer, so it is sent again as it came");
                self.withheld = error.map(Box::new);
                let opening = self.cursor.resend(self.source.clone(), self.upstream.take()?);
                self.wait_for(async { opening.await.map_or(Outcome::Failed, Outcome::Resent) });
            }
            Step::Refused(error) => {
                self.withheld = error.map(Box::new).or(self.withheld.take());
                self.recover(WatchMove::Expired);
            }
            Step::Abort => self.finish(End::BackendCut),
        }
        None
    }

    /// An apiserver that stops ends its streams as cleanly as one whose stream is over. Only a probe tells them apart.
    fn upstream_ended(&mut self, unfinished: Bytes, end: Chunk) {
        self.upstream = None;
        let has_timed_out = self.cursor.deadline().is_some_and(|deadline| deadline < Instant::now() + DEADLINE_SLACK);
        if unfinished.is_empty() && (has_timed_out || self.mobility == Mobility::Never && C::CLIENT_REOPENS) {
            return self.end_with(unfinished, Ok(end));
        }
        let source = self.source.clone();
        self.wait_for(async move {
            let is_leaving = source.state() >= C::LEAVING || source.probe().await >= C::LEAVING;
            if is_leaving { Outcome::BackendLeft } else { Outcome::Ended(unfinished, end) }
        });
    }

    fn publish_mobility(&mut self) {
        let mobility = self.cursor.mobility();
        if std::mem::replace(&mut self.mobility, mobility) != mobility {
            self.source.set_mobility(mobility);
        }
    }
}

/// Tries `to`, or else each backend, and first those that should know the place. After a cut the stream's own backend
/// is tried too, last, since only the connection may have failed.
async fn relocate<S: Source, P: Place>(
    source: &S,
    place: &mut P,
    to: Option<BackendId>,
    is_stranded: bool,
    why: WatchMove,
) -> Result<Opened<S, P::Reader>, ResumeError> {
    let (here, mut backoff) = (source.backend(), STRANDED_BACKOFF);
    let (patience, mut retries) =
        if is_stranded { (STRANDED_OPEN_TIMEOUT, STRANDED_RETRIES) } else { (OPEN_TIMEOUT, 0) };
    if is_stranded {
        sleep(source.move_delay()).await;
    }
    loop {
        let mut targets = source.targets();
        let may_stay = matches!(why, WatchMove::Cut | WatchMove::Expired);
        targets.retain(|target| to.is_none_or(|to| to == target.id) && (may_stay || target.id != here));
        targets.sort_by_key(|target| ((target.id == here) == (why == WatchMove::Cut), !place.suits(target)));
        let mut best = None;
        for target in targets {
            let has_refused = why == WatchMove::Expired && target.id == here;
            match place.open(source, target.id, patience, has_refused).await {
                Ok(opened) => return Ok(opened),
                Err(error) => {
                    source.note_refusal(target.id, error);
                    if error == ResumeError::NotInFile {
                        return Err(error);
                    }
                    best = best.max(Some(error));
                }
            }
        }
        match best.unwrap_or(ResumeError::Unavailable) {
            ResumeError::Unavailable if retries > 0 && (best.is_some() || why != WatchMove::Expired) => retries -= 1,
            error => return Err(error),
        }
        sleep(backoff.next_pause()).await;
    }
}

impl<S: Source, C: Cursor> BodySource for Mover<S, C> {
    fn poll_chunk(&mut self, cx: &mut Context<'_>) -> Polled {
        loop {
            self.drive(cx);
            let upstream = match (&mut self.phase, &mut self.upstream) {
                (Phase::Ending(ending), _) if ending.0.is_empty() => {
                    return Poll::Ready(std::mem::replace(&mut ending.1, Err(Cut)));
                }
                (Phase::Ending(ending), _) => return Poll::Ready(Ok(Chunk::Data(std::mem::take(&mut ending.0)))),
                (Phase::Flowing, Some(upstream)) => upstream,
                (_, paused) => {
                    paused.as_mut().map(|upstream| upstream.body.stall(cx));
                    return Poll::Pending;
                }
            };
            let is_first = upstream.is_untouched;
            match ready!(upstream.poll_next(cx)) {
                Next::Item(item) => {
                    if let Some(bytes) = self.receive(item, is_first) {
                        return Poll::Ready(Ok(Chunk::Data(bytes)));
                    }
                }
                Next::Ended(end) => {
                    let unfinished = upstream.reader.take_rest();
                    self.upstream_ended(unfinished, end);
                }
                Next::Cut => self.recover(WatchMove::Cut),
            }
        }
    }

    fn is_end(&self) -> bool {
        false
    }

    fn stall(&mut self, cx: &mut Context<'_>) -> usize {
        self.drive(cx);
        self.upstream.as_mut().map_or(0, |upstream| upstream.body.stall(cx))
    }
}
