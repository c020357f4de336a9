//! The protect phase: gives an attempt its backend. Costly reads wait their turn for one, so that a flood of them cannot
//! slow everything else.

use std::sync::Arc;
use std::time::{Duration, Instant};

use http::header::ACCEPT;
use http::{HeaderValue, Response, StatusCode};

use super::call::{Call, Forwarded, Phases, RelayedBody};
use super::identify::AuthContext;
use super::meter::ReadMeter;
use super::name;
use crate::config::ProtectMode;
use crate::k8s::list::ListKey;
use crate::k8s::request::{Class, RequestInfo, Verb};
use crate::proxy::context::{Initiator, RequestContext};
use crate::proxy::refusal::Refusal;
use crate::upstream::{Admission, Backend, CostlyRead, InFlightGuard, PickHints, ReadTarget, Standing};
use crate::who::Who;

/// An attempt's backend, and its place there.
pub(super) struct Placed {
    in_flight: InFlightGuard,
    meter: Option<Box<ReadMeter>>,
}

/// `None` if no backend may take the request.
pub(super) async fn place(
    call: &Call,
    auth: &mut AuthContext,
    hints: &PickHints,
    phases: impl Phases,
) -> Result<Option<Placed>, Refusal> {
    let (context, pool) = (&call.context, &call.context.conn.pool);
    let in_flight = match (&context.initiator, context.info.list) {
        // apilb's own watches start from a version, whatever the client's began with.
        (Initiator::Proxy { backend, kind }, _) => Some(InFlightGuard::new(backend.clone(), *kind)),
        (Initiator::Client, Some(key))
            if auth.binding.config.protect != ProtectMode::Off && pool.has_candidate(hints) =>
        {
            return Box::pin(wait_for_place(call, auth, hints, key, phases)).await;
        }
        (Initiator::Client, _) => pool.pick(context.work_kind(), hints),
    };
    Ok(in_flight.map(|in_flight| Placed { in_flight, meter: None }))
}

impl Placed {
    pub(super) fn backend(&self) -> &Arc<Backend> {
        self.in_flight.backend()
    }

    pub(super) fn answered(self, context: &RequestContext, response: Response<RelayedBody>) -> Forwarded {
        let (Self { in_flight, mut meter }, pool) = (self, &context.conn.pool);
        if response.status() != StatusCode::OK {
            meter.take().into_iter().for_each(|mut meter| meter.note_failure());
        } else if let Some(meter) = &mut meter {
            meter.note_response(response.headers());
        } else if is_yardstick(&context.info) && context.is_timed() && pool.wants_sample() {
            pool.note_cheap_request(in_flight.backend().id, &context.who(), context.started.elapsed());
        }
        Forwarded { response, in_flight, meter }
    }

    pub(super) fn failed(mut self) -> Arc<Backend> {
        self.meter.iter_mut().for_each(|meter| meter.note_failure());
        self.backend().clone()
    }
}

/// A read of one object that the apiserver serves itself. How long it takes shows how loaded that is.
fn is_yardstick(info: &RequestInfo) -> bool {
    info.verb == Verb::Get && info.class == Class::Short && !info.name().is_empty() && info.is_built_in()
}

async fn wait_for_place(
    call: &Call,
    auth: &mut AuthContext,
    hints: &PickHints,
    key: ListKey,
    phases: impl Phases,
) -> Result<Option<Placed>, Refusal> {
    let (context, pool) = (&call.context, &call.context.conn.pool);
    let anywhere = |meter| pool.pick(context.work_kind(), hints).map(|in_flight| Placed { in_flight, meter });
    let key = key.accepting(call.head.headers.get(ACCEPT).map_or(&[], HeaderValue::as_bytes));
    let mut may_prove = auth.identity.has_unproven_token();
    let (permit, admission) = loop {
        let (permit, receiver) = pool.admit(costly_read(context, key), || read_target(context, hints));
        let Some(mut receiver) = receiver else { break (permit, Admission::Unlimited) };
        if let Ok(admission) = receiver.try_recv() {
            pool.waits.observe(Duration::ZERO);
            break (permit, admission);
        }
        if !std::mem::take(&mut may_prove) {
            tracing::debug!("a costly read waits its turn");
            let _wait = Wait { context, since: Instant::now() };
            break (permit, receiver.await.unwrap_or(Admission::Unlimited));
        }
        drop((permit, receiver));
        // A new token waits under its own name. A refused one gets 401 again, which costs nothing.
        name::wait(call, phases.clone()).await;
        *auth = AuthContext::of(call)?;
        if auth.identity.token().is_some_and(|token| token.record.standing() == Standing::Refused) {
            return Ok(anywhere(None));
        }
    };
    let meter = || Some(Box::new(ReadMeter::new(permit)));
    match admission {
        Admission::Placed(in_flight) => {
            // A list that is merely new is not worth a handshake.
            auth.key.is_bulk = !context.waited.get().is_zero();
            Ok(Some(Placed { in_flight, meter: meter() }))
        }
        Admission::Unlimited => Ok(anywhere(meter())),
        Admission::Rejected(why) => Err(Refusal::Overloaded(why)),
    }
}

/// Clients that have proved no identity share one place in the queue, since addresses and tokens can be made up.
fn costly_read(context: &RequestContext, key: ListKey) -> CostlyRead {
    let who = match context.who() {
        Who::Address(_) => Who::User("system:anonymous".into()),
        who => who,
    };
    CostlyRead { who, key, is_built_in: context.info.is_built_in() }
}

fn read_target(context: &RequestContext, hints: &PickHints) -> ReadTarget {
    let info = &context.info;
    let dot = if info.group().is_empty() { "" } else { "." };
    let scope = if info.namespace().is_empty() { "" } else { " in " };
    let description = format!(
        "{} {:.100}{dot}{:.100}{scope}{:.100}",
        info.verb.as_str(),
        info.resource(),
        info.group(),
        info.namespace()
    );
    ReadTarget { kind: context.work_kind(), hints: hints.clone(), description }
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
