//! A tunnel whose bytes are relayed, and which ends with its backend.

use std::future::poll_fn;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use tokio::time::{Sleep, sleep};

use super::exec::ExecSession;
use super::record::Record;
use crate::k8s::exec::Ending;
use crate::net::relay::{Relay, RelayEnd, RelayTimeouts};
use crate::net::{Buffer, DownstreamTls, UpstreamTls};
use crate::proxy::context::RequestContext;
use crate::proxy::stage::Stage;
use crate::telemetry::access::End;
use crate::upstream::StreamHandle;
use crate::work::{Command, CutReason, Work};

/// How long the client of a stream that is denied, closed or evicted has to read why.
pub(super) const FAREWELL_TIMEOUT: Duration = Duration::from_secs(1);
/// Between our pongs to a client whose pings wait behind its upload. kubectl gives up after 61 s with none.
const PONG_INTERVAL: Duration = Duration::from_secs(5);

pub(super) struct RelayedTunnel {
    /// With both streams in it, the allocator would round this struct up by an eighth.
    relay: Relay<Box<DownstreamTls>, UpstreamTls, Option<ExecSession>>,
    /// Given up when the backend's side is over, while the client may still be reading.
    handle: Option<StreamHandle>,
    /// Absent where the tunnel leads to no pod's stream, as a proxied WebSocket's does not.
    record: Option<Record>,
    /// Why we ended it, if we did.
    cut: Option<End>,
    farewell_timer: Option<Pin<Box<Sleep>>>,
    /// Started whenever the client's bytes wait for the backend.
    pong_timer: Option<Pin<Box<Sleep>>>,
    context: Rc<RequestContext>,
}

/// An eviction drops a connection's task at any point. This then gives an exec's client its Status.
struct EvictionGuard(Option<Box<RelayedTunnel>>);

impl RelayedTunnel {
    /// Each stream comes with the bytes that were already read from it.
    pub(super) fn start(
        client: (DownstreamTls, Buffer),
        backend: (UpstreamTls, Buffer),
        exec: Option<ExecSession>,
        handle: StreamHandle,
        record: Option<Record>,
        context: Rc<RequestContext>,
    ) -> Stage {
        let timeouts = context.conn.routing().timeouts;
        let timeouts = RelayTimeouts { idle: timeouts.stream_idle, half_closed: timeouts.half_closed };
        let mut guard = EvictionGuard(Some(Box::new(Self {
            relay: Relay::new((Box::new(client.0), client.1), backend, exec, timeouts),
            handle: Some(handle),
            record,
            cut: None,
            farewell_timer: None,
            pong_timer: None,
            context,
        })));
        Stage::new(poll_fn(move |cx| guard.poll(cx).map(|()| None)))
    }

    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        if let Some(end) = self.poll_cut(cx)
            && !self.cut_off(end)
        {
            return self.finish(end);
        }
        self.keep_client_waiting(cx);
        let before = self.relay.total_bytes();
        let mut polled = self.relay.poll(cx);
        if polled == Poll::Ready(RelayEnd::Idle) && self.cut.is_none() && self.cut_off(End::Idle) {
            polled = self.relay.poll(cx);
        }
        self.note_bytes(self.relay.total_bytes() - before);
        self.record.iter_mut().for_each(|record| record.poll_name(cx));
        if self.relay.backend_is_gone() && self.farewell_timer.is_none() {
            self.handle.take().inspect(|handle| handle.backend().request_probe());
        }
        if self.pong_timer.is_none() {
            self.keep_client_waiting(cx);
        }
        if polled.is_pending() && self.farewell_timer.as_mut().is_some_and(|timer| timer.as_mut().poll(cx).is_ready()) {
            polled = Poll::Ready(RelayEnd::Closed);
        }
        self.finish(end_of_relay(ready!(polled)))
    }

    /// Why a command ends the tunnel, if one does.
    fn poll_cut(&mut self, cx: &mut Context<'_>) -> Option<End> {
        if self.farewell_timer.is_some() {
            return None;
        }
        let Poll::Ready(Command::Cut(reason)) = self.context.entry().poll_command(cx) else { return None };
        if let (CutReason::Denied(denial), Some(exec)) = (&reason, &mut self.relay.inspector) {
            exec.denial = Some(denial.clone());
        }
        Some(end_of_cut(&reason))
    }

    /// Sends an exec's client pongs while its own pings cannot be read, since they wait behind its upload.
    fn keep_client_waiting(&mut self, cx: &mut Context<'_>) {
        let (to_backend, to_client) = self.relay.backlogged();
        let Some(exec) = &mut self.relay.inspector else { return };
        exec.tracker.set_backlogged(to_client);
        if to_backend {
            self.pong_timer.get_or_insert_with(|| Box::pin(sleep(PONG_INTERVAL)));
        }
        if self.pong_timer.take_if(|timer| timer.as_mut().poll(cx).is_ready()).is_some() {
            exec.tracker.pong_unasked();
        }
    }

    fn note_bytes(&mut self, moved: u64) {
        self.context.note_bytes(moved);
        if let (Some(record), 1..) = (&self.record, moved) {
            let carried_data = self.relay.inspector.as_mut().is_none_or(|exec| exec.tracker.take_activity());
            let (from_client, to_client) = self.relay.bytes();
            record.stream.note_bytes(from_client, to_client, carried_data);
        }
    }

    /// Ends the backend's side. True for an exec, whose client is still to be told why.
    fn cut_off(&mut self, why: End) -> bool {
        self.cut = Some(why);
        let Some(exec) = &mut self.relay.inspector else { return false };
        exec.cause = why;
        self.relay.abandon_backend();
        if matches!(why, End::Denied | End::Closed | End::Evicted) {
            self.farewell_timer = Some(Box::pin(sleep(FAREWELL_TIMEOUT)));
        }
        true
    }

    fn finish(&mut self, end: End) -> Poll<()> {
        let exec = self.relay.inspector.as_ref();
        if let (Some(record), Some(Ending::Finished { exit_code })) =
            (&mut self.record, exec.map(|exec| exec.tracker.ending()))
        {
            record.exit_code = exit_code;
        }
        self.context.bytes.set(self.relay.bytes().1);
        self.context.end.set(self.cut.or(exec.and_then(ExecSession::end)).unwrap_or(end));
        Poll::Ready(())
    }
}

impl EvictionGuard {
    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        ready!(self.0.as_mut().map_or(Poll::Ready(()), |tunnel| tunnel.poll(cx)));
        self.0 = None;
        Poll::Ready(())
    }
}

impl Drop for EvictionGuard {
    fn drop(&mut self) {
        let Some(mut tunnel) = self.0.take().filter(|_| !std::thread::panicking()) else { return };
        if tunnel.cut_off(End::Evicted) {
            tokio::task::spawn_local(poll_fn(move |cx| tunnel.poll(cx)));
        } else {
            let _ = tunnel.finish(End::Evicted);
        }
    }
}

pub(crate) fn end_of_relay(end: RelayEnd) -> End {
    match end {
        RelayEnd::Closed => End::Complete,
        RelayEnd::ClientFailed => End::ClientClosed,
        RelayEnd::BackendFailed => End::BackendCut,
        RelayEnd::Idle => End::Idle,
    }
}

pub(crate) fn end_of_cut(reason: &CutReason) -> End {
    match reason {
        CutReason::Silent => End::BackendSilent,
        CutReason::Removed => End::BackendRemoved,
        CutReason::Shutdown => End::Shutdown,
        CutReason::Closed => End::Closed,
        CutReason::Denied(_) => End::Denied,
    }
}
