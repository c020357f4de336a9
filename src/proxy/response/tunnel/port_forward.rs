//! A port-forward that outlives its backend: the connections round a `Session`, and when to open another.

use std::future::poll_fn;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::{LocalBoxFuture, MaybeDone, join_all, maybe_done};
use tokio::time::{Instant, Sleep, sleep, sleep_until, timeout};

use super::exec::explain;
use super::record::Record;
use super::redial::{PodUid, RedialError, Redialed, Redialer};
use super::relayed::{FAREWELL_TIMEOUT, RelayedTunnel, end_of_cut};
use super::wire::Wire;
use crate::k8s::port_forward::{Error, LinkId, Notice, Session, Side, StreamProtocol};
use crate::net::{self, BLOCK, Buffer, DownstreamTls, UpstreamTls};
use crate::proxy::context::RequestContext;
use crate::proxy::stage::Stage;
use crate::telemetry::Throttle;
use crate::telemetry::access::End;
use crate::telemetry::metrics::PortForwardMove;
use crate::upstream::StreamHandle;
use crate::work::{self, Command, CutReason, Mobility};

/// Between two moves that are not forced by a loss.
const MOVE_PAUSE: Duration = Duration::from_secs(1);
/// After a move was refused. Each try is a line in the audit log, and an expired token does not recover.
const REFUSED_PAUSE: Duration = Duration::from_secs(30);
/// One that loses its backend this often in a row, each time within `STABLE_AFTER`, is not worth another.
const MAX_FALSE_STARTS: u8 = 5;
const STABLE_AFTER: Duration = Duration::from_secs(2);
/// A link that has broken off a connection, and then takes none of our bytes for this long, is blocked for good.
const BLOCKED_AFTER: Duration = Duration::from_secs(3);
/// Earlier links stay for as long as their connections do, so their number needs a limit.
const MAX_LINKS: usize = 8;
/// After this many rounds a busy port-forward lets the worker's other connections have a turn.
const MAX_ROUNDS: usize = 4;

pub(super) struct PortForward {
    session: Session,
    protocol: StreamProtocol,
    client: Wire<DownstreamTls>,
    links: Vec<Link>,
    /// Of the link that was lost last. It keeps a port-forward with no link listed, and within reach of commands.
    lost: Option<StreamHandle>,
    redialer: Rc<Redialer>,
    pod: MaybeDone<LocalBoxFuture<'static, Result<PodUid, RedialError>>>,
    moving: Option<Move>,
    /// Why the session's current link cannot get a connection.
    given_up: Option<RedialError>,
    next_move: Instant,
    /// When the latest link was opened, and how many before it were lost at once.
    latest_start: (Instant, u8),
    /// All that the client and the backend have sent, until a frame is understood. If none is, they are only relayed.
    unproven: Option<[Buffer; 2]>,
    idle_timer: Option<(Duration, Pin<Box<Sleep>>)>,
    record: Record,
    context: Rc<RequestContext>,
}

struct Link {
    id: LinkId,
    wire: Wire<UpstreamTls>,
    handle: StreamHandle,
    /// Runs while a suspect link takes nothing.
    blocked: Option<Pin<Box<Sleep>>>,
}

struct Move {
    reason: PortForwardMove,
    redial: LocalBoxFuture<'static, Result<Redialed, RedialError>>,
}

enum Stop {
    /// The peers do not speak what they agreed on.
    NotUnderstood,
    ClientLeft,
    /// With the reason for the client.
    Failed(End, String),
}

impl PortForward {
    /// Each stream comes with the bytes that were already read from it.
    pub(super) fn start(
        client: (DownstreamTls, Buffer),
        backend: (UpstreamTls, Buffer),
        (protocol, redialer): (StreamProtocol, Rc<Redialer>),
        handle: StreamHandle,
        record: Record,
        context: Rc<RequestContext>,
    ) -> Stage {
        let now = Instant::now();
        let session = Session::new(protocol, now.into_std());
        let pod = maybe_done(redialer.clone().identify_pod(handle.backend().clone()).boxed_local());
        let mut forward = Box::new(Self {
            links: vec![Link::new(session.current(), backend, handle)],
            session,
            protocol,
            client: Wire::new(client, Side::Client),
            lost: None,
            redialer,
            pod,
            moving: None,
            given_up: None,
            next_move: now,
            latest_start: (now, 0),
            unproven: Some(Default::default()),
            idle_timer: context.conn.routing().timeouts.stream_idle.map(|limit| (limit, Box::pin(sleep(limit)))),
            record,
            context,
        });
        // Only an eviction drops it before it has stopped.
        forward.context.end.set(End::Evicted);
        Stage::new(async move {
            match poll_fn(|cx| forward.poll(cx)).await {
                Stop::NotUnderstood => forward.relay(),
                Stop::ClientLeft => Some(Stage::new(forward.close(End::ClientClosed, None))),
                Stop::Failed(end, reason) => Some(Stage::new(forward.close(end, Some(reason)))),
            }
        })
    }

    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Stop> {
        let before = self.client.bytes;
        let stop = self.obey(cx).and_then(|()| self.carry(cx)).and_then(|()| self.keep_linked(cx)).err();
        self.session.shrink();
        self.record.poll_name(cx);
        let (from_client, to_client) = self.client.bytes;
        if self.client.bytes != before {
            self.context.note_bytes(from_client + to_client - before.0 - before.1);
            self.context.bytes.set(to_client);
            self.record.stream.note_bytes(from_client, to_client, self.session.take_activity());
            self.idle_timer.iter_mut().for_each(|(limit, timer)| timer.as_mut().reset(Instant::now() + *limit));
        }
        match (stop, &mut self.idle_timer) {
            (Some(stop), _) => Poll::Ready(stop),
            (None, Some((_, timer))) => {
                ready!(timer.as_mut().poll(cx));
                Poll::Ready(self.failed(End::Idle))
            }
            (None, None) => Poll::Pending,
        }
    }

    /// Carries out what the access rules and the control thread ask.
    fn obey(&mut self, cx: &mut Context<'_>) -> Result<(), Stop> {
        if let Poll::Ready(denial) = self.context.poll_denied(cx) {
            return Err(Stop::Failed(End::Denied, denial.to_string()));
        }
        let handles = self.links.iter().map(|link| (Some(link.id), &link.handle));
        let handles = handles.chain(self.lost.iter().map(|handle| (None, handle)));
        let commands = handles.filter_map(|(link, handle)| match handle.poll_command(cx) {
            Poll::Ready(command) => Some((link, command)),
            Poll::Pending => None,
        });
        for command in Vec::from_iter(commands) {
            match command {
                (_, Command::Cut(reason @ (CutReason::Shutdown | CutReason::Closed))) => {
                    return Err(self.failed(end_of_cut(&reason)));
                }
                (Some(link), Command::Cut(..)) => self.lose(link),
                (Some(link), Command::Leave { .. }) if link == self.session.current() => {
                    self.begin_move(PortForwardMove::Leaving);
                }
                _ => {}
            }
        }
        Ok(())
    }

    /// Moves the bytes that can be moved now, and arranges a wake-up for the rest.
    fn carry(&mut self, cx: &mut Context<'_>) -> Result<(), Stop> {
        // Each side is read until it has nothing more, which is also what makes it wake us.
        let (mut drained, mut client_is_drained) = (0_u32, false);
        for _ in 0..MAX_ROUNDS {
            let mut has_read = false;
            self.links.iter_mut().for_each(|link| link.send(cx, &mut self.session));
            if !client_is_drained && self.session.has_room_for(Side::Client) {
                let (input, has_more) = self.client.read(cx);
                (has_read, client_is_drained) = (true, !has_more);
                match self.receive(Side::Client, input)? {
                    Err(Error::Closed) => return Err(Stop::ClientLeft),
                    Err(error) => {
                        return Err(Stop::Failed(End::Refused, format!("the client was cut off, since {error}")));
                    }
                    Ok(()) if self.client.has_ended => return Err(Stop::ClientLeft),
                    Ok(()) => {}
                }
            }
            let _ = self.client.poll_send(cx, &mut self.session);
            for at in (0..self.links.len()).rev() {
                let link = &mut self.links[at];
                if drained & 1 << at != 0 || !self.session.has_room_for(link.wire.side) {
                    continue;
                }
                let ((input, has_more), id, has_ended) = (link.wire.read(cx), link.id, link.wire.has_ended);
                (has_read, drained) = (true, drained | u32::from(!has_more) << at);
                if self.receive(Side::Backend(id), input)?.is_err() || has_ended {
                    self.lose(id);
                    drained = 0;
                }
            }
            if !has_read {
                return Ok(());
            }
        }
        cx.waker().wake_by_ref();
        Ok(())
    }

    fn receive(&mut self, from: Side, mut input: Buffer) -> Result<Result<(), Error>, Stop> {
        if input.is_empty() {
            return Ok(Ok(()));
        }
        self.unproven.iter_mut().for_each(|sent| sent[usize::from(from != Side::Client)].extend(input.bytes()));
        let received = self.session.receive(from, input.bytes_mut(), std::time::Instant::now());
        if let Some(sent) = &mut self.unproven {
            let has_output = |side| !self.session.output(side).is_empty();
            if has_output(Side::Client) || has_output(Side::Backend(self.session.current())) {
                self.unproven = None;
            } else if received.is_err_and(|error| error != Error::Closed) || sent.iter().any(|sent| sent.len() > BLOCK)
            {
                return Err(Stop::NotUnderstood);
            } else {
                sent.iter_mut().for_each(Buffer::shrink);
            }
        }
        for notice in self.session.take_notices() {
            match notice {
                Notice::Port(port) => self.record.stream.note_port(port),
                Notice::Withheld(text) => {
                    static LINES: Throttle = Throttle::new();
                    if let Some(count) = LINES.due() {
                        let stream = self.record.stream.id;
                        tracing::info!(%stream, text, count, "a pod broke off one connection of a port-forward, which goes on");
                    }
                    if from == Side::Backend(self.session.current()) {
                        self.begin_move(PortForwardMove::Reset);
                    }
                }
            }
        }
        Ok(received)
    }

    /// Closes the links that are done or blocked, and gets the current one its connection.
    fn keep_linked(&mut self, cx: &mut Context<'_>) -> Result<(), Stop> {
        while let Some(link) = self.links.iter_mut().find_map(|link| link.is_over(cx, &self.session).then_some(link.id))
        {
            self.lose(link);
            cx.waker().wake_by_ref();
        }
        if matches!(self.pod, MaybeDone::Future(_)) && Pin::new(&mut self.pod).poll(cx).is_ready() {
            let mobility =
                if self.pod_uid().is_some_and(|uid| uid.is_ok()) { Mobility::WhenForced } else { Mobility::Never };
            self.links.iter().for_each(|link| link.handle.set_mobility(mobility));
        }
        let is_stranded = self.links.iter().all(|link| link.id != self.session.current());
        if is_stranded && self.given_up.is_none() && !self.session.client_is_leaving() {
            self.moving.take_if(|moving| moving.reason != PortForwardMove::Cut);
            self.begin_move(PortForwardMove::Cut);
        }
        if let Some(Poll::Ready((reason, outcome))) =
            self.moving.as_mut().map(|moving| moving.redial.as_mut().poll(cx).map(|outcome| (moving.reason, outcome)))
        {
            (self.moving, self.next_move) = (None, Instant::now() + MOVE_PAUSE);
            match outcome {
                Ok(redialed) => self.adopt(redialed, reason),
                Err(error) => self.note_refusal(error, reason),
            }
            cx.waker().wake_by_ref();
        }
        match &self.given_up {
            _ if !self.links.is_empty() => Ok(()),
            _ if self.session.client_is_leaving() => Err(Stop::ClientLeft),
            Some(error) => {
                let reason = format!("{}, and the port-forward cannot move: {error}", self.explain(End::BackendCut));
                Err(Stop::Failed(End::BackendCut, reason))
            }
            None => Ok(()),
        }
    }

    /// `None` until the apiserver has answered.
    fn pod_uid(&mut self) -> Option<Result<PodUid, RedialError>> {
        Pin::new(&mut self.pod).output_mut().cloned()
    }

    fn begin_move(&mut self, reason: PortForwardMove) {
        let is_forced = reason == PortForwardMove::Cut;
        if self.moving.is_some() || !is_forced && self.links.len() >= MAX_LINKS {
            return;
        }
        let latest = self.links.last().map(|link| &link.handle).or(self.lost.as_ref());
        let (Some(from), Some(pod)) = (latest.map(|handle| handle.backend().clone()), self.pod_uid()) else { return };
        if is_forced {
            let (started, false_starts) = &mut self.latest_start;
            *false_starts = if started.elapsed() < STABLE_AFTER { *false_starts + 1 } else { 0 };
        }
        let pod =
            pod.and_then(
                |pod| if self.latest_start.1 < MAX_FALSE_STARTS { Ok(pod) } else { Err(RedialError::Unavailable) },
            );
        let (redialer, protocol, not_before) = (self.redialer.clone(), self.protocol, self.next_move);
        let redial = async move {
            if is_forced {
                return redialer.recover(&from, &pod?, protocol).await;
            }
            sleep_until(not_before).await;
            redialer.redial(&from, &pod?, protocol).await
        };
        self.moving = Some(Move { reason, redial: redial.boxed_local() });
    }

    fn adopt(&mut self, Redialed { stream, in_flight, audit_id }: Redialed, reason: PortForwardMove) {
        let id = if reason == PortForwardMove::Cut { self.session.current() } else { self.session.switch() };
        reason.count();
        self.context.backend.set(Some(in_flight.backend().address));
        self.record.stream.note_move(in_flight.backend().address, audit_id, reason.as_str());
        self.links.iter().for_each(|link| link.handle.set_mobility(Mobility::Never));
        let link = Link::new(id, stream, self.record.register(in_flight, work::open(|entry| entry)));
        link.handle.set_mobility(Mobility::WhenForced);
        self.links.push(link);
        (self.lost, self.unproven, self.latest_start.0) = (None, None, Instant::now());
        if self.links.len() > MAX_LINKS {
            self.lose(self.links[0].id);
        }
    }

    fn note_refusal(&mut self, error: RedialError, reason: PortForwardMove) {
        if reason == PortForwardMove::Cut {
            self.given_up = Some(error);
        } else if !matches!(error, RedialError::Unavailable) {
            self.next_move = Instant::now() + REFUSED_PAUSE;
            tracing::warn!(stream = %self.record.stream.id, "a port-forward cannot move, and stays on its apiserver: {error}");
        }
    }

    fn lose(&mut self, id: LinkId) {
        let Some(link) = self.links.extract_if(.., |link| link.id == id).next() else { return };
        let (stream, backend) = (self.record.stream.id, link.handle.backend().address);
        if self.session.is_spent(id) {
            // With no reset, which the apiserver would log as an error.
            tokio::task::spawn_local(net::linger(link.wire.stream));
        }
        if let connections @ 1.. = self.session.lose(id) {
            tracing::warn!(%stream, %backend, connections, "a port-forward lost its apiserver, and the connections that were open");
        }
        self.unproven = None;
        if self.links.is_empty() {
            link.handle.set_mobility(Mobility::Never);
            self.lost = Some(link.handle);
        }
    }

    fn explain(&self, end: End) -> String {
        explain(end, self.record.stream.report().backend)
    }

    fn failed(&self, end: End) -> Stop {
        Stop::Failed(end, self.explain(end))
    }

    fn relay(mut self: Box<Self>) -> Option<Stage> {
        let ([from_client, from_backend], link) = (self.unproven.take()?, self.links.pop()?);
        link.handle.set_mobility(Mobility::Never);
        let early = if link.wire.early.is_empty() { from_backend } else { link.wire.early };
        let (client, backend) = ((self.client.stream, from_client), (link.wire.stream, early));
        Some(RelayedTunnel::start(client, backend, None, link.handle, Some(self.record), self.context))
    }

    /// With a `reason`, the links are dropped at once and the client is told why. Without, they get what it has sent.
    async fn close(mut self: Box<Self>, end: End, reason: Option<String>) -> Option<Stage> {
        self.context.end.set(end);
        (self.moving, self.lost) = (None, None);
        let mut patience = self.context.conn.routing().timeouts.half_closed;
        if let Some(reason) = reason {
            if matches!(end, End::BackendCut | End::Refused) {
                tracing::warn!(stream = %self.record.stream.id, "a port-forward ends: {reason}");
            }
            (self.links, patience) = (Vec::new(), FAREWELL_TIMEOUT);
            // kubectl prints a connection's error and leaves. At a GOAWAY it would leave without.
            if self.session.fail(&reason) && end != End::Refused {
                let _ = timeout(FAREWELL_TIMEOUT, poll_fn(|cx| self.poll_client_gone(cx))).await;
            }
        }
        let Self { mut session, mut client, mut links, record: _logged_last, .. } = *self;
        session.say_goodbye(Side::Client);
        links.iter().for_each(|link| session.say_goodbye(link.wire.side));
        let sent = poll_fn(|cx| {
            links.retain(|link| !matches!(link.handle.poll_command(cx), Poll::Ready(Command::Cut(..))));
            let waiting =
                links.iter_mut().map(|link| link.wire.poll_send(cx, &mut session)).filter(Poll::is_pending).count();
            let client_waits = client.poll_send(cx, &mut session).is_pending() && !client.has_ended;
            if waiting > 0 || client_waits { Poll::Pending } else { Poll::Ready(()) }
        });
        timeout(patience, sent).await.ok()?;
        tokio::join!(net::linger(client.stream), join_all(links.into_iter().map(|link| net::linger(link.wire.stream))));
        None
    }

    /// Goes on answering the client's streams, each with the session's failure.
    fn poll_client_gone(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        let (mut input, has_more) = self.client.read(cx);
        if self.session.receive(Side::Client, input.bytes_mut(), std::time::Instant::now()).is_err()
            || self.client.has_ended
        {
            return Poll::Ready(());
        }
        let _ = self.client.poll_send(cx, &mut self.session);
        if has_more {
            cx.waker().wake_by_ref();
        }
        Poll::Pending
    }
}

impl Link {
    fn new(id: LinkId, stream: (UpstreamTls, Buffer), handle: StreamHandle) -> Self {
        Self { id, wire: Wire::new(stream, Side::Backend(id)), handle, blocked: None }
    }

    fn send(&mut self, cx: &mut Context<'_>, session: &mut Session) {
        let before = self.wire.bytes.1;
        if self.wire.poll_send(cx, session).is_ready() || self.wire.bytes.1 > before {
            self.blocked = None;
        }
    }

    fn is_over(&mut self, cx: &mut Context<'_>, session: &Session) -> bool {
        let (is_spent, is_sent) = (session.is_spent(self.id), session.output(self.wire.side).is_empty());
        if is_sent || !session.is_suspect(self.id) {
            return is_spent && is_sent;
        }
        is_spent || self.blocked.get_or_insert_with(|| Box::pin(sleep(BLOCKED_AFTER))).as_mut().poll(cx).is_ready()
    }
}
