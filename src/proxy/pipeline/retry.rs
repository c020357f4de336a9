//! The retry phase: what a request's attempts have shown so far, and whether another follows.

use std::sync::Arc;

use http::StatusCode;
use tokio::time::{Instant, timeout_at};

use super::call::{Call, Forwarded, Outcome, Phases};
use super::forward::Answer;
use super::identify::AuthContext;
use super::not_here::{NotHere, has_surely_not_acted};
use crate::config::Balance;
use crate::failure::Failure;
use crate::k8s::request::RequestInfo;
use crate::proxy::context::{Initiator, RequestContext};
use crate::proxy::refusal::{FailedAttempt, Refusal};
use crate::telemetry::metrics::Replay;
use crate::upstream::timing::VERDICT_TIMEOUT;
use crate::upstream::{Backend, PickHints, Pool, SearchKey, Tier, Unfit};

/// For a request that a closing connection did not take. Each retry finds a newer connection.
const MAX_NOT_TAKEN_RETRIES: usize = 8;
/// For a read on a connection that stopped moving. What stopped one may have stopped the others, and the read cannot have.
const MAX_STALLED_RETRIES: usize = 3;

#[derive(Default)]
pub(super) struct Attempts {
    hints: PickHints,
    failed: Vec<FailedAttempt>,
    /// The "not here" that began a search of the other backends. It is the answer if none gives a better one.
    first_answer: Option<Box<Forwarded>>,
    /// Until when the request may wait for front-proxy checks, once it has begun to.
    verdict_due: Option<Instant>,
}

impl Attempts {
    /// What the next attempt needs of its backend.
    pub(super) fn hints(&mut self, Call { context, .. }: &Call) -> &PickHints {
        let (conn, hints) = (&context.conn, &mut self.hints);
        hints.certified = context.has_certificate_user();
        hints.failing = conn.pool.failing_for(|| context.shape());
        hints.min_version = context.min_version();
        hints.is_timed = context.is_timed();
        hints.preferred = match conn.binding().config.balance {
            Balance::Connection => conn.pinned.get(),
            Balance::Request => conn.view.get().filter(|_| context.info.needs_one_view()),
        };
        hints
    }

    pub(super) fn note_start(&self, Call { context, .. }: &Call, backend: &Backend) {
        let Initiator::Client = context.initiator else { return };
        context.backend.set(Some(backend.address));
        if self.first_answer.is_some() {
            return Replay::NotServed.count();
        }
        context.conn.pinned.set(Some(backend.id));
        if context.info.needs_one_view() {
            context.conn.view.set(Some(backend.id));
        }
    }

    /// `None` if another attempt is to follow.
    pub(super) async fn judge(
        &mut self,
        call: &Call,
        auth: &AuthContext,
        answer: Answer,
        phases: impl Phases,
    ) -> Option<Outcome> {
        match answer {
            Answer::Served(answer) => Some(Ok(self.served(call, answer))),
            Answer::NotHere(why, answer) => Box::pin(self.search_on(call, why, answer, phases)).await.map(Ok),
            Answer::Failed(backend, failure) => self.judge_failure(call, auth, &backend, failure).map(Err),
        }
    }

    /// Gives the answer back if no other backend is to be asked.
    async fn search_on(
        &mut self,
        call: &Call,
        why: NotHere,
        answer: Forwarded,
        phases: impl Phases,
    ) -> Option<Forwarded> {
        let backend = answer.in_flight.backend().clone();
        let is_first = self.first_answer.is_none();
        if is_first && !may_search(call, &backend, phases).await || !call.body.can_replay() {
            return Some(answer);
        }
        tracing::debug!(backend = %backend.address, ?why, "it cannot serve the request, so the others are asked");
        self.hints.excluded.push(backend.id);
        if is_first {
            self.hints.worst_tier = Some(Tier::of_ready_peers(&backend));
            self.first_answer = Some(Box::new(answer));
        }
        None
    }

    fn served(&self, Call { context, .. }: &Call, answer: Forwarded) -> Forwarded {
        // Kubernetes' own resources appear only with a restart, which outlasts a pause. Their requests take no lock.
        let may_be_new = self.first_answer.is_some() || !context.info.is_built_in() || context.info.is_discovery();
        if may_be_new && answer.response.status() != StatusCode::NOT_FOUND {
            context.conn.pool.searches.lock().note_served(Instant::now(), || search_key(context));
        }
        answer
    }

    /// `None` if another attempt is to follow.
    fn judge_failure(
        &mut self,
        call: &Call,
        auth: &AuthContext,
        backend: &Backend,
        failure: Failure,
    ) -> Option<Refusal> {
        if call.body.was_cut() {
            return Some(Refusal::BadRequest("the request's body was cut, or its trailers are too large"));
        }
        backend.request_probe();
        let context = &call.context;
        let retry = retry_ground(&failure, &context.info, &self.failed)
            .filter(|_| matches!(context.initiator, Initiator::Client) && call.body.can_replay());
        tracing::debug!(backend = %backend.address, %failure, retry = retry.map(Replay::as_str), "attempt failed");
        match failure {
            // Our settings changed, which is no reason to leave this backend.
            Failure::NotTaken if !context.conn.is_current(&auth.binding) => {}
            Failure::NotTaken | Failure::Broken(_) | Failure::Stalled => self.hints.avoided = vec![backend.id],
            _ => self.hints.excluded.push(backend.id),
        }
        self.failed.push((backend.address, failure));
        retry.inspect(|ground| ground.count()).is_none().then(|| Refusal::Backends(std::mem::take(&mut self.failed)))
    }

    /// For when no backend may take the request. `None` if one has become able to meanwhile.
    pub(super) async fn without_backend(&mut self, Call { context, .. }: &Call) -> Option<Outcome> {
        let (pool, hints) = (&context.conn.pool, &self.hints);
        if let Some(answer) = self.first_answer.take() {
            pool.searches.lock().note_vain_search(Instant::now(), &search_key(context));
            context.backend.set(Some(answer.in_flight.backend().address));
            return Some(Ok(*answer));
        }
        let due = *self.verdict_due.get_or_insert_with(|| Instant::now() + VERDICT_TIMEOUT);
        if hints.certified && Instant::now() < due {
            tracing::debug!("waiting for a front-proxy check");
            let is_settled = || pool.has_candidate(hints) || !pool.awaits_verdict(hints);
            if timeout_at(due, pool.wait_until(is_settled)).await.is_ok() && pool.has_candidate(hints) {
                return None;
            }
        }
        let failed = std::mem::take(&mut self.failed);
        Some(Err(if failed.is_empty() { no_backend(pool, hints) } else { Refusal::Backends(failed) }))
    }
}

/// Whether a "not here" from this backend may begin a search of the others.
async fn may_search(call: &Call, backend: &Arc<Backend>, phases: impl Phases) -> bool {
    let (context, searches) = (&call.context, &call.context.conn.pool.searches);
    if !matches!(context.initiator, Initiator::Client)
        || !searches.lock().may_search(Instant::now(), &search_key(context))
    {
        return false;
    }
    let is_safe = has_surely_not_acted(call, backend, phases).await;
    if !is_safe {
        searches.lock().note_vain_search(Instant::now(), &search_key(context));
    }
    is_safe
}

fn search_key(context: &RequestContext) -> SearchKey<'_> {
    let info = &context.info;
    let resource = [info.group_version(), info.non_resource_path().unwrap_or(info.resource()), info.subresource()];
    SearchKey { who: context.who(), resource, is_read: info.is_plain_read() }
}

/// The retry policy: whether a request may be sent again, and on which ground.
fn retry_ground(failure: &Failure, info: &RequestInfo, earlier: &[FailedAttempt]) -> Option<Replay> {
    let mut earlier = earlier.iter().map(|(_, failure)| failure);
    match failure {
        Failure::Connect(_) | Failure::Handshake(_) => Some(Replay::NotConnected),
        Failure::ShuttingDown => Some(Replay::ShuttingDown),
        Failure::NotTaken => {
            let retries = earlier.filter(|failure| matches!(failure, Failure::NotTaken)).count();
            (retries < MAX_NOT_TAKEN_RETRIES).then_some(Replay::NotTaken)
        }
        Failure::Stalled => {
            let retries = earlier.filter(|failure| matches!(failure, Failure::Stalled)).count();
            (info.is_plain_read() && retries < MAX_STALLED_RETRIES).then_some(Replay::ReadLost)
        }
        // Once: the request itself may be what brings a backend down.
        Failure::Broken(_) | Failure::Silent => (info.is_plain_read()
            && !earlier.any(|failure| matches!(failure, Failure::Broken(_) | Failure::Silent)))
        .then_some(Replay::ReadLost),
    }
}

/// Says of each backend why it may not take the request.
fn no_backend(pool: &Pool, hints: &PickHints) -> Refusal {
    let mut states = Vec::new();
    for backend in pool.backends() {
        let status = backend.status();
        let why = match backend.tier(&status, hints) {
            Err(Unfit::Refused(why)) => return Refusal::FrontProxy(why),
            Err(Unfit::Unchecked) if status.is_in_service() => "it has not yet passed the front-proxy check",
            _ => status.explanation(),
        };
        states.push(format!("{}: {why}", backend.address));
    }
    states.extend(pool.unresolved().into_iter().map(|name| format!("{name}: the name does not resolve")));
    if pool.is_closed() {
        states = vec!["a reload has removed this connection's pool; connect again".into()];
    }
    Refusal::NoBackend(states.join("; "))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn is_retried(line: &str, failure: Failure, earlier: &[Failure]) -> bool {
        let (method, path) = line.split_once(' ').unwrap();
        let info = RequestInfo::new(&method.parse().unwrap(), &path.parse().unwrap(), false);
        let earlier: Vec<_> = earlier.iter().map(|failure| (([10, 0, 0, 1], 6443).into(), failure.clone())).collect();
        retry_ground(&failure, &info, &earlier).is_some()
    }

    #[test]
    fn only_a_plain_read_that_may_have_arrived_is_replayed_and_only_once() {
        let lost = || Failure::Broken("reset".into());
        assert!(is_retried("GET /api/v1/pods", lost(), &[Failure::NotTaken]));
        assert!(!is_retried("GET /api/v1/pods", lost(), &[Failure::Silent]));
        for unsafe_twice in ["POST /api/v1/pods", "DELETE /api/v1/pods", "GET /api/v1/nodes/a/proxy/x"] {
            assert!(!is_retried(unsafe_twice, lost(), &[]));
            assert!(!is_retried(unsafe_twice, Failure::Silent, &[]));
            assert!(is_retried(unsafe_twice, Failure::NotTaken, &[]));
        }
    }
}
