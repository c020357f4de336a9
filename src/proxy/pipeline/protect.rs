//! The protect phase: gives an attempt its backend. Costly reads wait their turn for one, so that a flood of them cannot
//! slow everything else.

use std::sync::Arc;
use std::time::{Duration, Instant};

use http::Response;

use super::call::{Call, Forwarded, Phases, RelayedBody};
use super::identify::AuthContext;
use super::name;
use crate::config::ProtectMode;
use crate::k8s::list::read_key;
use crate::k8s::request::{Class, RequestInfo};
use crate::proxy::context::{Initiator, RequestContext};
use crate::proxy::refusal::Refusal;
use crate::upstream::{Backend, CostlyRead, InFlightGuard, PickHints, Read, Standing, Ticket};
use crate::who::Who;

/// An attempt's backend.
pub(super) struct Placed(InFlightGuard);

/// `None` if no backend may take the request.
pub(super) async fn place(
    call: &Call,
    auth: &mut AuthContext,
    hints: &PickHints,
    phases: impl Phases,
) -> Result<Option<Placed>, Refusal> {
    let (context, pool) = (&call.context, &call.context.conn.pool);
    let (mut key, mut ticket) = (key_of(call, auth), None);
    let in_flight = match (&context.initiator, key) {
        (Initiator::Proxy { backend, kind }, _) => Some(InFlightGuard::new(backend.clone(), *kind)),
        (Initiator::Client, Some(read)) if pool.costs.is_costly(read, may_be_large(&context.info)) => {
            let in_flight = Box::pin(wait_for_slot(call, auth, hints, phases, &mut ticket)).await?;
            // Its token may have got a name meanwhile.
            key = key_of(call, auth);
            in_flight
        }
        (Initiator::Client, _) => pool.pick(context.work_kind(), hints),
    };
    let Some(in_flight) = in_flight else { return Ok(None) };
    context.start_work(key.map(|key| Read { key, backend: in_flight.backend().id, ticket }));
    Ok(Some(Placed(in_flight)))
}

impl Placed {
    pub(super) fn backend(&self) -> &Arc<Backend> {
        self.0.backend()
    }

    pub(super) fn answered(self, context: &RequestContext, response: Response<RelayedBody>) -> Forwarded {
        if response.status().as_u16() >= 300 {
            context.end_attempt();
        }
        Forwarded { response, in_flight: self.0 }
    }

    pub(super) fn failed(self, context: &RequestContext) -> Arc<Backend> {
        context.end_attempt();
        self.backend().clone()
    }
}

/// `None` for what protection leaves alone. apilb's own watches start from a version, whatever the client's began with.
fn key_of(call: &Call, auth: &AuthContext) -> Option<u64> {
    let RequestContext { info, initiator, .. } = &*call.context;
    let is_read = info.is_list || info.class == Class::Short && info.is_plain_read();
    (is_read && auth.binding.config.protect != ProtectMode::Off && matches!(initiator, Initiator::Client))
        .then(|| read_key(&client(&call.context), info.verb, &call.head))
}

/// Only a single object has a limit on its size.
fn may_be_large(info: &RequestInfo) -> bool {
    info.is_list || info.non_resource_path().is_some()
}

async fn wait_for_slot(
    call: &Call,
    auth: &mut AuthContext,
    hints: &PickHints,
    phases: impl Phases,
    ticket: &mut Option<Ticket>,
) -> Result<Option<InFlightGuard>, Refusal> {
    let (context, pool) = (&call.context, &call.context.conn.pool);
    // Without distress the wait is brief, and a name is not worth a longer one.
    let mut may_prove = auth.identity.has_unproven_token() && pool.is_under_distress();
    let admission = loop {
        let (who, info) = (client(context), &context.info);
        let key = read_key(&who, info.verb, &call.head);
        let read = CostlyRead { who, key, is_list: info.is_list, description: describe(info) };
        let (place, mut receiver) = pool.enqueue(read, context.work_kind(), hints);
        *ticket = Some(place);
        if let Ok(admission) = receiver.try_recv() {
            pool.waits.observe(Duration::ZERO);
            break admission;
        }
        if !std::mem::take(&mut may_prove) {
            tracing::debug!("a costly read waits its turn");
            let _wait = Wait { context, since: Instant::now() };
            break receiver.await.unwrap_or(Ok(None));
        }
        drop((ticket.take(), receiver));
        // A new token waits under its own name. A refused one gets 401 again, which costs nothing.
        name::wait(call, phases.clone()).await;
        *auth = AuthContext::of(call)?;
        if auth.identity.token().is_some_and(|token| token.record.standing() == Standing::Refused) {
            return Ok(pool.pick(context.work_kind(), hints));
        }
    };
    let in_flight = admission.map_err(Refusal::Overloaded)?;
    let limit = in_flight.as_ref().and_then(|in_flight| pool.limit_use(in_flight.backend().id));
    auth.key.is_bulk = limit.is_some_and(|limit| limit.wants_bulk_connection) && !context.waited.get().is_zero();
    Ok(in_flight)
}

/// Clients that have proved no identity count as one, since addresses and tokens can be made up.
fn client(context: &RequestContext) -> Who {
    match context.who() {
        Who::Address(_) => Who::User("system:anonymous".into()),
        who => who,
    }
}

fn describe(info: &RequestInfo) -> String {
    let dot = if info.group().is_empty() { "" } else { "." };
    let scope = if info.namespace().is_empty() { "" } else { " in " };
    let what = info.non_resource_path().unwrap_or(info.resource());
    format!("{} {what:.100}{dot}{:.100}{scope}{:.100}", info.verb.as_str(), info.group(), info.namespace())
}

/// Records a wait however it ends.
struct Wait<'a> {
    context: &'a RequestContext,
    since: Instant,
}

impl Drop for Wait<'_> {
    fn drop(&mut self) {
        self.context.waited.set(self.since.elapsed());
        self.context.conn.pool.waits.observe(self.since.elapsed());
    }
}
