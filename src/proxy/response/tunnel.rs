//! A connection after a 101. Its bytes are relayed; for exec and attach, a cut is turned into a failure.

use std::future::poll_fn;
use std::net::SocketAddr;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll};
use std::time::Duration;

use http::{HeaderMap, StatusCode};
use tokio::io::AsyncWriteExt;
use tokio::time::{Sleep, sleep};

use crate::k8s::exec::Tracker;
use crate::k8s::request::Responder;
use crate::net::relay::{Inspector, Relay, RelayEnd, RelayTimeouts};
use crate::net::{Buffer, DownstreamTls, UpstreamTls};
use crate::proxy::context::RequestContext;
use crate::proxy::denial::Denial;
use crate::proxy::hop_by_hop;
use crate::proxy::pipeline::Forwarded;
use crate::proxy::refusal::Refusal;
use crate::proxy::stage::Stage;
use crate::telemetry::Throttle;
use crate::telemetry::access::End;
use crate::telemetry::metrics::StreamFailure;
use crate::upstream::{CutReason, StreamCommand, StreamHandle, connection};

/// How long the client of an exec that is denied has to read why.
const DENIED_LINGER: Duration = Duration::from_secs(1);

/// The backend has agreed to the upgrade, and the client is still to be told.
pub(crate) struct Tunnel {
    head: Vec<u8>,
    backend: (UpstreamTls, Buffer),
    exec: Option<ExecSession>,
    timeouts: RelayTimeouts,
    handle: StreamHandle,
    context: Rc<RequestContext>,
}

struct OpenTunnel {
    relay: Relay<DownstreamTls, UpstreamTls, Option<ExecSession>>,
    /// Given up when the backend's side is over, while the client may still be reading.
    handle: Option<StreamHandle>,
    /// Why we ended it, if we did.
    cut: Option<End>,
    /// Runs once an access rule has denied it.
    denied_timer: Option<Pin<Box<Sleep>>>,
    context: Rc<RequestContext>,
}

/// An exec or attach.
struct ExecSession {
    tracker: Tracker,
    backend: SocketAddr,
    cause: End,
    denial: Option<Box<Denial>>,
}

impl Tunnel {
    pub(crate) async fn open(forwarded: Forwarded, context: &Rc<RequestContext>) -> Result<Box<Self>, Refusal> {
        let (mut response, in_flight) = (forwarded.response.map(|body| body.rest), forwarded.in_flight);
        let address = in_flight.backend().address;
        let upgraded = connection::upgraded(&mut response).await;
        let mut backend = upgraded.map_err(|failure| Refusal::Backends(vec![(address, failure)]))?;
        backend.1.shrink();
        context.note_response(StatusCode::SWITCHING_PROTOCOLS, response.headers());
        hop_by_hop::strip_but_upgrade(response.headers_mut());
        let tracker =
            if context.info.responder == Responder::Command { Tracker::new(response.headers()) } else { None };
        let timeouts = context.conn.routing().timeouts;
        Ok(Box::new(Self {
            head: switching_protocols(response.headers()),
            backend,
            exec: tracker.map(|tracker| ExecSession {
                tracker,
                backend: address,
                cause: End::BackendCut,
                denial: None,
            }),
            timeouts: RelayTimeouts { idle: timeouts.stream_idle, half_closed: timeouts.half_closed },
            handle: context.register_stream(in_flight),
            context: context.clone(),
        }))
    }

    pub(crate) fn is_denied(&self, cx: &mut Context<'_>) -> bool {
        self.context.poll_denied(cx).is_ready()
    }

    /// `early` is what the client sent right behind its request.
    pub(crate) fn start(self: Box<Self>, mut client: DownstreamTls, early: Buffer) -> Stage {
        Stage::new(async move {
            // The relay flushes only what it wrote itself.
            tokio::select! {
                biased;
                _ = poll_fn(|cx| self.context.poll_denied(cx)) => {
                    self.context.end.set(End::Denied);
                    return None;
                }
                written = async { client.write_all(&self.head).await.and(client.flush().await) } => written.ok()?,
            }
            let Self { backend, exec, timeouts, handle, context, .. } = *self;
            let mut tunnel = OpenTunnel {
                relay: Relay::new((client, early), backend, exec, timeouts),
                handle: Some(handle),
                cut: None,
                denied_timer: None,
                context,
            };
            Some(Stage::new(poll_fn(move |cx| tunnel.poll(cx).map(|()| None))))
        })
    }
}

impl OpenTunnel {
    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        if self.poll_denied(cx).is_ready() {
            return self.finish(End::Denied);
        }
        if let Some(Poll::Ready(StreamCommand::Cut(_, reason))) =
            self.handle.as_ref().map(|handle| handle.poll_command(cx))
            && !self.cut_off(end_of_cut(reason))
        {
            return self.finish(end_of_cut(reason));
        }
        let before = self.relay.total_bytes();
        let mut polled = self.relay.poll(cx);
        if polled == Poll::Ready(RelayEnd::Idle) && self.cut.is_none() && self.cut_off(End::Idle) {
            polled = self.relay.poll(cx);
        }
        self.context.note_bytes(self.relay.total_bytes() - before);
        if self.relay.backend_is_gone() && self.denied_timer.is_none() {
            self.handle.take().inspect(|handle| handle.backend().request_probe());
        }
        let end = end_of_relay(std::task::ready!(polled));
        self.finish(end)
    }

    /// Ready when an access rule has denied it, and an exec's client has had its time to read why.
    fn poll_denied(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        if self.denied_timer.is_none() {
            let denial = std::task::ready!(self.context.poll_denied(cx));
            self.relay.inspector.iter_mut().for_each(|exec| exec.denial = Some(Box::new(denial.clone())));
            if !self.cut_off(End::Denied) {
                return Poll::Ready(());
            }
        }
        self.denied_timer.get_or_insert_with(|| Box::pin(sleep(DENIED_LINGER))).as_mut().poll(cx)
    }

    /// Ends the backend's side. True for an exec, whose client is still to be told why.
    fn cut_off(&mut self, why: End) -> bool {
        self.cut = Some(why);
        let Some(exec) = &mut self.relay.inspector else { return false };
        exec.cause = why;
        self.relay.abandon_backend();
        true
    }

    fn finish(&mut self, end: End) -> Poll<()> {
        let failed = self.relay.inspector.as_ref().is_some_and(|exec| exec.tracker.has_failed());
        self.context.bytes.set(self.relay.bytes().1);
        self.context.end.set(self.cut.unwrap_or(if failed && end == End::Complete { End::BackendCut } else { end }));
        Poll::Ready(())
    }
}

impl Inspector for Option<ExecSession> {
    fn client_sent(&mut self, bytes: &[u8]) {
        if let Some(exec) = self {
            exec.tracker.client_sent(bytes);
        }
    }

    fn client_ended(&mut self) {
        if let Some(exec) = self
            && exec.cause == End::BackendCut
        {
            exec.cause = End::ClientClosed;
        }
    }

    fn backend_sent(&mut self, buffer: &mut Buffer, from: usize) -> usize {
        let Some(exec) = self else { return buffer.len() };
        let scan = exec.tracker.backend_sent(&buffer.bytes()[from..]);
        let whole = from + scan.whole;
        if !scan.failed {
            return whole;
        }
        let rest = [&exec.failure().unwrap_or_default(), &buffer.bytes()[whole..]].concat();
        buffer.replace_tail(whole, &rest);
        buffer.len()
    }

    fn backend_ended(&mut self, buffer: &mut Buffer, from: usize) {
        if let Some(exec) = self
            && let Some(failure) = exec.failure()
        {
            buffer.replace_tail(from, &[&failure, exec.tracker.goodbye()].concat());
        }
    }
}

impl ExecSession {
    fn failure(&mut self) -> Option<Vec<u8>> {
        static WARNINGS: Throttle = Throttle::new();
        if let Some(denial) = &self.denial {
            return self.tracker.failure(&format!("{denial}; the command's result is unknown"));
        }
        let backend = self.backend;
        let cause = match self.cause {
            End::BackendSilent => format!("the apiserver at {backend} stopped answering"),
            End::BackendRemoved => format!("the apiserver at {backend} was removed from the load balancer"),
            End::Shutdown => "the load balancer shut down".to_owned(),
            End::Idle => "the stream was quiet for longer than the load balancer's timeout".to_owned(),
            _ => format!("the connection to the apiserver at {backend} was lost"),
        };
        let frames = self.tracker.failure(&format!("{cause} before the command finished; its result is unknown"))?;
        if self.cause != End::ClientClosed {
            StreamFailure::Exec.count();
            if let Some(count) = WARNINGS.due() {
                tracing::warn!(%backend, count, "an exec was cut, and its client was told: {cause}");
            }
        }
        Some(frames)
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

pub(crate) fn end_of_cut(reason: CutReason) -> End {
    match reason {
        CutReason::Silent => End::BackendSilent,
        CutReason::Removed => End::BackendRemoved,
        CutReason::Shutdown => End::Shutdown,
    }
}

fn switching_protocols(headers: &HeaderMap) -> Vec<u8> {
    let mut head = b"HTTP/1.1 101 Switching Protocols\r\n".to_vec();
    for (name, value) in headers {
        // In the capitals that Go wrote them with.
        for byte in name.as_str().bytes() {
            head.push(if matches!(head.last(), Some(b'\n' | b'-')) { byte.to_ascii_uppercase() } else { byte });
        }
        head.extend([b": ", value.as_bytes(), b"\r\n"].concat());
    }
    head.extend(b"\r\n");
    head
}
