//! The block phase: refuses a client that an access rule shuts out, and gives any other a permit that a later rule can
//! withdraw.

use std::future::poll_fn;
use std::net::IpAddr;
use std::pin::pin;
use std::rc::Rc;
use std::task::Poll;

use super::call::{Call, Outcome};
use super::identify::AuthContext;
use crate::proxy::context::{Initiator, RequestContext};
use crate::proxy::denial::{Denial, DenialEffect};
use crate::proxy::permit::{PermitHolder, rules_in_force};
use crate::proxy::refusal::Refusal;

/// Whether the rules let the request pass so far, and a `user:` or `group:` rule could yet refuse it by its token's name.
pub(super) fn needs_name(call: &Call, auth: &AuthContext) -> bool {
    let is_named = auth.identity.token().map_or(auth.key.certified, |token| token.record.user().is_some());
    !is_named
        && matches!(call.context.initiator, Initiator::Client)
        && rules_in_force().name_users(&call.context.conn.pool.name)
        && holder(call, auth).look_up().is_ok()
}

fn holder(Call { head, context, .. }: &Call, auth: &AuthContext) -> PermitHolder {
    PermitHolder::Request(context.conn.clone(), context.conn.presented(&auth.identity, &head.headers))
}

pub(super) fn check(call @ Call { head, context, .. }: &Call, auth: &AuthContext) -> Result<(), Refusal> {
    let (conn, holder) = (&context.conn, holder(call, auth));
    // apilb's own request lives under the permit of the client's.
    if let Initiator::Proxy { .. } = context.initiator {
        return holder.judge().map_err(Refusal::Denied);
    }
    // A Host must not reach a name that its SNI could not. An address is no name.
    let filters = &auth.binding.routing.listener.filters;
    if filters.differ_by_name()
        && let Some(host) = head.uri.host()
        && host.trim_matches(['[', ']']).parse::<IpAddr>().is_err()
        && !filters.admits(Some(host), conn.info.peer.ip())
    {
        holder.report(&Denial::Address, DenialEffect::Refused);
        return Err(Refusal::Denied(Denial::Address));
    }
    let _ = context.permit.set(holder.admit().map_err(Refusal::Denied)?);
    Ok(())
}

/// Runs a request's phases, and ends whichever is waiting when its permit is withdrawn.
pub(super) async fn unless_denied<F>(context: Rc<RequestContext>, phases: impl FnOnce() -> F) -> Outcome
where
    F: Future<Output = Outcome>,
{
    let mut phases = pin!(phases());
    poll_fn(|cx| {
        let had_permit = context.permit.get().is_some();
        if let Poll::Ready(denial) = context.poll_denied(cx) {
            return Poll::Ready(Err(Refusal::Denied(denial)));
        }
        let polled = phases.as_mut().poll(cx);
        if !had_permit {
            // A permit that is new cannot have been withdrawn. This only asks to be woken.
            let _ = context.poll_denied(cx);
        }
        polled
    })
    .await
}
