//! A response's body on its way to the client, with the deadlines and the accounting that all kinds share.

use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use tokio::time::{Instant, Sleep, sleep};

use super::gather::{BUSY_BYTES, Gatherer};
use super::mover::{LiveLog, LiveWatch};
use crate::k8s::request::Class;
use crate::net::body::{Backpressure, BodySource, Chunk, Cut, Polled};
use crate::proxy::buffer_budget::{self, Waiting};
use crate::proxy::context::RequestContext;
use crate::proxy::pipeline::RelayedBody;
use crate::telemetry::Throttle;
use crate::telemetry::access::End;
use crate::telemetry::metrics::StreamFailure;
use crate::upstream::{Backend, BackendState, InFlightGuard, StreamHandle};

/// How often a response that waits for its client looks at the buffer budget.
const STALL_CHECK_INTERVAL: Duration = Duration::from_millis(250);
/// Less than one frame does not count as reading.
const MIN_PROGRESS: u64 = 16 * 1024;

pub(crate) struct ResponseBody {
    content: Content,
    /// `timeouts.stream_idle`, and its timer.
    idle: Option<Box<(Duration, Pin<Box<Sleep>>)>>,
    stall: Option<Box<Stall>>,
    /// For a log or a short response, once it has proved large.
    gatherer: Option<Box<Gatherer>>,
    context: Rc<RequestContext>,
}

pub(crate) enum Content {
    /// One of apilb's own errors.
    Own(Bytes),
    Short(RelayedBody, InFlightGuard),
    Stream(Box<RelayedBody>, StreamHandle),
    Watch(Box<LiveWatch>),
    Log(Box<LiveLog>),
}

/// The state of a response that waits for its client.
struct Stall {
    /// What it has charged to its connection's buffers.
    buffered: usize,
    /// When the client last took a noticeable part, and how much it had taken by then.
    progress: (Instant, u64),
    limit: usize,
    timer: Pin<Box<Sleep>>,
}

impl Content {
    pub(crate) fn relayed(body: RelayedBody, in_flight: InFlightGuard, context: &Rc<RequestContext>) -> Self {
        match context.info.class {
            Class::Short => Self::Short(body, in_flight),
            _ => Self::Stream(Box::new(body), context.register_stream(in_flight)),
        }
    }
}

impl BodySource for Content {
    fn poll_chunk(&mut self, cx: &mut Context<'_>) -> Polled {
        match self {
            Self::Own(bytes) if bytes.is_empty() => Poll::Ready(Ok(Chunk::End)),
            Self::Own(bytes) => Poll::Ready(Ok(Chunk::Data(std::mem::take(bytes)))),
            Self::Short(body, _) => body.poll_chunk(cx),
            Self::Stream(body, _) => body.poll_chunk(cx),
            Self::Watch(live) => live.poll_chunk(cx),
            Self::Log(log) => log.poll_chunk(cx),
        }
    }

    fn is_end(&self) -> bool {
        match self {
            Self::Own(bytes) => bytes.is_empty(),
            Self::Short(body, _) => body.is_end(),
            Self::Stream(body, _) => body.is_end(),
            Self::Watch(_) | Self::Log(_) => false,
        }
    }

    fn stall(&mut self, cx: &mut Context<'_>) -> usize {
        match self {
            Self::Own(_) => 0,
            Self::Short(body, _) => body.stall(cx),
            Self::Stream(body, _) => body.stall(cx),
            Self::Watch(live) => live.watch.stall(cx),
            Self::Log(log) => log.stall(cx),
        }
    }
}

impl ResponseBody {
    pub(crate) fn new(content: Content, context: Rc<RequestContext>) -> Self {
        let limit = match content {
            Content::Own(_) | Content::Short(..) => None,
            Content::Stream(..) | Content::Watch(_) | Content::Log(_) => context.conn.routing().timeouts.stream_idle,
        };
        let idle = limit.map(|limit| Box::new((limit, Box::pin(sleep(limit)))));
        Self { content, idle, stall: None, gatherer: None, context }
    }

    /// To be called after each poll that leaves the response unfinished. Ready when it must be cut, since it has waited
    /// too long for its client, holds too much, or is denied by a new access rule.
    pub(crate) fn poll_overdue(&mut self, cx: &mut Context<'_>, backpressure: Option<Backpressure>) -> Poll<()> {
        if !matches!(self.content, Content::Own(_)) && self.context.poll_denied(cx).is_ready() {
            self.context.end.set(End::Denied);
            return Poll::Ready(());
        }
        let Some(Backpressure { buffered, written }) = backpressure else {
            self.end_stall();
            return Poll::Pending;
        };
        let (conn, now) = (&self.context.conn, Instant::now());
        let stall = self.stall.get_or_insert_with(|| {
            let (limit, timer) = (conn.routing().limits.buffer_bytes, Box::pin(sleep(STALL_CHECK_INTERVAL)));
            Box::new(Stall { buffered: 0, progress: (now, written), limit, timer })
        });
        if written >= stall.progress.1 + MIN_PROGRESS {
            stall.progress = (now, written);
        }
        while stall.timer.as_mut().poll(cx).is_ready() {
            stall.timer.as_mut().reset(now + STALL_CHECK_INTERVAL);
        }
        let before = std::mem::replace(&mut stall.buffered, buffered);
        let waiting = Waiting {
            is_short: self.context.info.class == Class::Short,
            stalled_for: now - stall.progress.0,
            has_grown: buffered > before,
        };
        let Some(excess) = buffer_budget::excess(waiting, conn.buffers.update(before, buffered, stall.limit)) else {
            return Poll::Pending;
        };
        static WARNINGS: Throttle = Throttle::new();
        let _entered = self.context.span.enter();
        tracing::debug!(buffered, why = buffer_budget::explanation(excess), "response cut");
        if let Some(count) = WARNINGS.due() {
            tracing::warn!(client = %conn.info.peer, count, "a response was cut: {}", buffer_budget::explanation(excess));
        }
        excess.count();
        self.context.end.set(End::ClientStalled);
        Poll::Ready(())
    }

    fn end_stall(&mut self) {
        if let Some(stall) = self.stall.take() {
            self.context.conn.buffers.update(stall.buffered, 0, stall.limit);
        }
    }

    fn poll_idle(&mut self, cx: &mut Context<'_>) -> Polled {
        let Some((_, timer)) = self.idle.as_deref_mut() else { return Poll::Pending };
        ready!(timer.as_mut().poll(cx));
        self.context.end.set(End::Idle);
        let Content::Watch(live) = &mut self.content else { return Poll::Ready(Err(Cut)) };
        live.watch.finish(End::Idle);
        self.poll_chunk(cx)
    }
}

impl BodySource for ResponseBody {
    fn poll_chunk(&mut self, cx: &mut Context<'_>) -> Polled {
        let polled = self.context.span.in_scope(|| match &mut self.gatherer {
            Some(gatherer) => gatherer.poll_chunk(&mut self.content, cx),
            None => self.content.poll_chunk(cx),
        });
        let Poll::Ready(chunk) = polled else { return self.poll_idle(cx) };
        let context = &self.context;
        match (&chunk, &self.content) {
            (Ok(Chunk::Data(data)), _) => {
                context.bytes.update(|bytes| bytes + data.len() as u64);
                context.note_bytes(data.len() as u64);
                if context.bytes.get() >= BUSY_BYTES as u64
                    && matches!(self.content, Content::Short(..) | Content::Log(_))
                {
                    self.gatherer.get_or_insert_with(|| Box::new(Gatherer::new()));
                }
                if matches!(&self.content, Content::Watch(live) if live.watch.cursor.is_past_initial_events()) {
                    context.end_initial_events();
                }
                if let Some((limit, timer)) = self.idle.as_deref_mut() {
                    timer.as_mut().reset(Instant::now() + *limit);
                }
            }
            (_, Content::Own(_)) => {}
            (_, Content::Watch(live)) => context.end.set(live.watch.end),
            (Err(Cut), Content::Short(_, in_flight)) => note_cut(context, in_flight.backend()),
            (Err(Cut), Content::Stream(_, handle)) => note_cut(context, handle.backend()),
            (Err(Cut), Content::Log(log)) => note_cut(context, &log.source.current()),
            (Ok(_), _) => context.end.set(End::Complete),
        }
        Poll::Ready(chunk)
    }

    fn is_end(&self) -> bool {
        self.gatherer.as_ref().map_or_else(|| self.content.is_end(), |gatherer| gatherer.is_end(&self.content))
    }

    fn stall(&mut self, cx: &mut Context<'_>) -> usize {
        let held = self.gatherer.as_ref().map_or(0, |gatherer| gatherer.held_bytes());
        held + self.context.span.in_scope(|| self.content.stall(cx))
    }
}

impl Drop for ResponseBody {
    fn drop(&mut self) {
        self.end_stall();
        if self.is_end() {
            self.context.end.update(|end| if end == End::ClientClosed { End::Complete } else { end });
        }
    }
}

fn note_cut(context: &RequestContext, backend: &Backend) {
    backend.request_probe();
    StreamFailure::Other.count();
    let status = backend.status();
    let (address, state, reason) = (backend.address, status.state().as_str(), status.explanation());
    context.span.in_scope(|| tracing::debug!(backend = %address, state, reason, "the backend's response was cut"));
    context.end.set(match status {
        _ if status.removed.is_some() => End::BackendRemoved,
        _ if status.probed == BackendState::Unreachable => End::BackendSilent,
        _ => End::BackendCut,
    });
}
