//! Takes a client's request through the pipeline, and makes of the outcome what streams back.

mod body;
mod gather;
mod mover;
mod tunnel;

use std::rc::Rc;

use futures_util::future::LocalBoxFuture;
use http::header::UPGRADE;
use http::{Request, Response, StatusCode, Version};
use tracing::Instrument;

use self::body::Content;
pub(crate) use self::body::ResponseBody;
use self::mover::{Movable, MovableRequest};
use self::tunnel::TunnelRequest;
pub(crate) use self::tunnel::{Tunnel, end_of_cut, end_of_relay};
use super::context::RequestContext;
use super::downstream::DownstreamConn;
use super::hop_by_hop;
use super::pipeline::{Call, Forwarded, Pipeline};
use super::refusal::Refusal;
use crate::k8s::request::{RequestInfo, Responder};
use crate::net::body::InboundBody;
use crate::telemetry::metrics::Throttled;
use crate::upstream::connection::ReplayBody;

#[expect(clippy::large_enum_variant, reason = "the large one is the usual one, and boxing it would cost each request")]
pub(crate) enum Reply {
    Response(Response<ResponseBody>),
    Tunnel(Box<Tunnel>),
    /// Close the connection with no answer.
    Abort,
}

pub(crate) fn respond(conn: &Rc<DownstreamConn>, request: Request<InboundBody>) -> LocalBoxFuture<'static, Reply> {
    conn.note_request();
    let info = RequestInfo::new(request.method(), request.uri(), hop_by_hop::is_upgrade(&request));
    let (head, body) = request.into_parts();
    let context = RequestContext::new(conn.clone(), head.method.clone(), info);
    context.note_request(&head.headers);
    let span = context.span.clone();
    let body = ReplayBody::new(body, span.in_scope(|| conn.binding()).routing.limits.replay_bytes);
    let mut call = Call::new(head, body, context.clone());
    let tunnel = TunnelRequest::prepare(&mut call);
    let mut movable = MovableRequest::prepare(&mut call);
    let is_websocket_exec = context.info.responder == Responder::Command
        && call.head.headers.get(UPGRADE).is_some_and(|name| name.as_bytes().eq_ignore_ascii_case(b"websocket"));
    let outcome = Pipeline.call(call);
    let reply = async move {
        let mut outcome = outcome.await;
        if let Some(movable) = movable.as_mut().filter(|movable| movable.needs_resend(&outcome)) {
            drop(outcome);
            outcome = Box::pin(movable.resend(&context)).await;
        }
        let refusal = match outcome {
            Ok(forwarded) if forwarded.response.status() == StatusCode::SWITCHING_PROTOCOLS => {
                match Box::pin(Tunnel::open(forwarded, tunnel, &context)).await {
                    Ok(tunnel) => return Reply::Tunnel(tunnel),
                    Err(refusal) => refusal,
                }
            }
            Ok(forwarded) => return reply(relay(forwarded, movable, &context), context),
            Err(refusal) => refusal,
        };
        refuse(refusal, is_websocket_exec, context)
    };
    Box::pin(reply.instrument(span))
}

fn relay(
    forwarded: Forwarded,
    movable: Option<Box<MovableRequest>>,
    context: &Rc<RequestContext>,
) -> Response<Content> {
    let (mut head, body) = forwarded.response.into_parts();
    if head.version < Version::HTTP_2 {
        hop_by_hop::strip(&mut head.headers);
    }
    let content = match movable.filter(|_| head.status == StatusCode::OK) {
        Some(movable) => match movable.start(&mut head.headers, body.rest, forwarded.in_flight, context) {
            Movable::Watch(watch) => Content::Watch(watch),
            Movable::Log(log) => Content::Log(log),
        },
        None => Content::relayed(body, forwarded.in_flight, context),
    };
    Response::from_parts(head, content)
}

fn refuse(refusal: Refusal, is_websocket_exec: bool, context: Rc<RequestContext>) -> Reply {
    // kubectl takes any answer but 101 as a reason to run the command again over SPDY.
    let must_not_answer = is_websocket_exec && refusal.may_have_acted();
    let response = refusal.into_response(&context);
    if must_not_answer { Reply::Abort } else { reply(response.map(Content::Own), context) }
}

fn reply(response: Response<Content>, context: Rc<RequestContext>) -> Reply {
    if response.status() == StatusCode::UNAUTHORIZED {
        context.conn.note_unauthorized();
    }
    if response.status() == StatusCode::TOO_MANY_REQUESTS {
        if matches!(response.body(), Content::Own(_)) { Throttled::Apilb } else { Throttled::Apiserver }.count();
    }
    context.note_response(response.status(), response.headers());
    Reply::Response(response.map(|content| ResponseBody::new(content, context)))
}
