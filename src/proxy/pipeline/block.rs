//! The block layer: refuses a client that an access rule shuts out, and gives any other a permit that a later rule can
//! withdraw.

use std::future::poll_fn;
use std::net::IpAddr;
use std::task::{Context, Poll};

use tower::Service;

use super::call::{Call, Forwarded, PendingOutcome, refuse};
use super::identify::IdentifiedCall;
use crate::proxy::context::Initiator;
use crate::proxy::denial::{Denial, DenialEffect};
use crate::proxy::permit::PermitHolder;
use crate::proxy::refusal::Refusal;

#[derive(Clone)]
pub(crate) struct Block<S>(pub S);

impl<S> Service<IdentifiedCall> for Block<S>
where
    S: Service<IdentifiedCall, Response = Forwarded, Error = Refusal, Future = PendingOutcome>,
{
    type Response = Forwarded;
    type Error = Refusal;
    type Future = PendingOutcome;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Refusal>> {
        self.0.poll_ready(cx)
    }

    fn call(&mut self, request: IdentifiedCall) -> PendingOutcome {
        if let Err(denial) = check(&request) {
            return refuse(Refusal::Denied(denial));
        }
        let (context, mut outcome) = (request.call.context.clone(), self.0.call(request));
        Box::pin(poll_fn(move |cx| match context.poll_denied(cx) {
            Poll::Ready(denial) => Poll::Ready(Err(Refusal::Denied(denial))),
            Poll::Pending => outcome.as_mut().poll(cx),
        }))
    }
}

fn check(request: &IdentifiedCall) -> Result<(), Denial> {
    let Call { head, context, .. } = &*request.call;
    let conn = &context.conn;
    let holder = PermitHolder::Request(conn.clone(), conn.presented(&request.auth.identity, &head.headers));
    // apilb's own request lives under the permit of the client's.
    if let Initiator::Proxy { .. } = context.initiator {
        return holder.judge();
    }
    // A Host must not reach a name that its SNI could not. An address is no name.
    let filters = &request.auth.binding.routing.listener.filters;
    if filters.differ_by_name()
        && let Some(host) = head.uri.host()
        && host.trim_matches(['[', ']']).parse::<IpAddr>().is_err()
        && !filters.admits(Some(host), conn.info.peer.ip())
    {
        holder.report(&Denial::Address, DenialEffect::Refused);
        return Err(Denial::Address);
    }
    let _ = context.permit.set(holder.admit()?);
    Ok(())
}
