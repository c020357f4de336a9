//! A connection after a 101.

mod exec;
mod port_forward;
mod record;
mod redial;
mod relayed;
mod wire;

use std::future::poll_fn;
use std::rc::Rc;
use std::task::Context;

use http::{HeaderMap, StatusCode};
use tokio::io::AsyncWriteExt;

use self::exec::ExecSession;
use self::port_forward::PortForward;
use self::record::{PendingRecord, Record};
use self::redial::Redialer;
use self::relayed::RelayedTunnel;
pub(crate) use self::relayed::{end_of_cut, end_of_relay};
use crate::k8s::exec::Tracker;
use crate::k8s::port_forward::{self as session, StreamProtocol};
use crate::k8s::request::Responder;
use crate::net::{self, Buffer, DownstreamTls, UpstreamTls};
use crate::proxy::context::RequestContext;
use crate::proxy::hop_by_hop;
use crate::proxy::pipeline::{Call, Forwarded};
use crate::proxy::refusal::Refusal;
use crate::proxy::stage::Stage;
use crate::telemetry::access::End;
use crate::upstream::{StreamHandle, connection};

/// What is kept of a request for an exec, an attach or a port-forward, until it is answered.
pub(super) struct TunnelRequest {
    record: PendingRecord,
    /// For a port-forward.
    redialer: Option<Rc<Redialer>>,
}

/// The backend has agreed to the upgrade, and the client is still to be told.
pub(crate) struct Tunnel {
    head: Vec<u8>,
    backend: (UpstreamTls, Buffer),
    exec: Option<ExecSession>,
    /// For a port-forward that can outlive its backend.
    port_forward: Option<(StreamProtocol, Rc<Redialer>)>,
    handle: StreamHandle,
    record: Option<Record>,
    context: Rc<RequestContext>,
}

impl TunnelRequest {
    pub(super) fn prepare(call: &mut Call) -> Option<Box<Self>> {
        let Call { head, context, .. } = call;
        let record = PendingRecord::prepare(&context.info, head)?;
        let redialer =
            (context.info.responder == Responder::PortForward).then(|| Rc::new(Redialer::new(head, context)));
        Some(Box::new(Self { record, redialer }))
    }
}

impl Tunnel {
    pub(super) async fn open(
        forwarded: Forwarded,
        request: Option<Box<TunnelRequest>>,
        context: &Rc<RequestContext>,
    ) -> Result<Box<Self>, Refusal> {
        let (mut response, in_flight) = (forwarded.response.map(|body| body.rest), forwarded.in_flight);
        let address = in_flight.backend().address;
        let upgraded = connection::upgraded(&mut response).await;
        let mut backend = upgraded.map_err(|failure| Refusal::Backends(vec![(address, failure)]))?;
        backend.1.shrink();
        let redialer = request.as_ref().and_then(|request| request.redialer.clone());
        let record = request.and_then(|request| request.record.start(&in_flight, context));
        let handle = match &record {
            Some(record) => record.register(in_flight, context.clone()),
            None => {
                context.note_response(StatusCode::SWITCHING_PROTOCOLS, response.headers());
                context.register_stream(in_flight)
            }
        };
        context.conn.note_upgrade();
        hop_by_hop::strip_but_upgrade(response.headers_mut());
        let tracker =
            if context.info.responder == Responder::Command { Tracker::new(response.headers()) } else { None };
        // The limit costs CPU in a fast upload. An exec needs none, since its client gets pongs from us while it waits.
        if tracker.is_none() {
            net::limit_unsent(backend.0.get_ref().0.stream());
        }
        Ok(Box::new(Self {
            head: switching_protocols(response.headers()),
            backend,
            exec: tracker.map(|tracker| ExecSession::new(tracker, address)),
            port_forward: session::protocol_of(response.headers()).zip(redialer),
            handle,
            record,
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
            let Self { backend, exec, port_forward, handle, record, context, .. } = *self;
            Some(match (port_forward, record) {
                (Some(forward), Some(record)) => {
                    PortForward::start((client, early), backend, forward, handle, record, context)
                }
                (_, record) => RelayedTunnel::start((client, early), backend, exec, handle, record, context),
            })
        })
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
