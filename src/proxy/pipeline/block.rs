//! The block phase: refuses a client that an access rule shuts out, and ends a request that a later rule does.

use std::future::poll_fn;
use std::net::IpAddr;
use std::pin::pin;
use std::rc::Rc;
use std::task::Poll;

use super::call::{Call, Outcome};
use super::identify::AuthContext;
use crate::proxy::context::{Initiator, RequestContext};
use crate::proxy::refusal::Refusal;
use crate::proxy::rules::{Subject, rules_in_force};
use crate::work::{Denial, DenialEffect};

/// Whether the rules let the request pass so far, and a `user:` or `group:` rule could yet refuse it by its token's name.
pub(super) fn needs_name(Call { head, context, .. }: &Call, auth: &AuthContext) -> bool {
    let is_named = auth.identity.token().map_or(auth.key.certified, |token| token.record.user().is_some());
    !is_named
        && matches!(context.initiator, Initiator::Client)
        && rules_in_force().name_users(&context.conn.pool.name)
        && Subject::Request(&context.conn, &context.conn.presented(&auth.identity, &head.headers)).look_up().is_ok()
}

pub(super) fn check(Call { head, context, .. }: &Call, auth: &AuthContext) -> Result<(), Refusal> {
    let (conn, presented) = (&context.conn, context.conn.presented(&auth.identity, &head.headers));
    let subject = Subject::Request(conn, &presented);
    // apilb's own request ends with the client's.
    if let Initiator::Proxy { .. } = context.initiator {
        return subject.judge().map_err(Refusal::Denied);
    }
    // A Host must not reach a name that its SNI could not. An address is no name.
    let filters = &auth.binding.routing.listener.filters;
    if filters.differ_by_name()
        && let Some(host) = head.uri.host()
        && host.trim_matches(['[', ']']).parse::<IpAddr>().is_err()
        && !filters.admits(Some(host), conn.info.peer.ip())
    {
        subject.report(&Denial::Address, DenialEffect::Refused);
        return Err(Refusal::Denied(Denial::Address.into()));
    }
    subject.admit().map_err(Refusal::Denied)?;
    let _ = context.presented.set(presented);
    Ok(())
}

/// Runs a request's phases, and ends whichever is waiting when a new rule denies its client.
pub(super) async fn unless_denied<F>(context: Rc<RequestContext>, phases: impl FnOnce() -> F) -> Outcome
where
    F: Future<Output = Outcome>,
{
    let mut phases = pin!(phases());
    poll_fn(|cx| match context.poll_denied(cx) {
        Poll::Ready(denial) => Poll::Ready(Err(Refusal::Denied(denial))),
        Poll::Pending => phases.as_mut().poll(cx),
    })
    .await
}
