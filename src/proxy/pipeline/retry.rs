//! The end of the pipeline: picks a backend, and retries on another for exactly as long as that is safe.

use std::task::{Context, Poll};
use std::time::Duration;

use http::StatusCode;
use tokio::time::{Instant, timeout_at};
use tower::Service;

use super::call::{Call, Forwarded, Outcome, PendingOutcome};
use super::forward::attempt;
use super::identify::{AuthContext, IdentifiedCall};
use super::search;
use crate::config::Balance;
use crate::failure::Failure;
use crate::k8s::request::{Class, RequestInfo};
use crate::proxy::context::{Initiator, RequestContext};
use crate::proxy::refusal::{FailedAttempt, Refusal};
use crate::telemetry::metrics::Replay;
use crate::upstream::{BackendState, FrontProxyVerdict, InFlightGuard, PickHints, Pool, WorkKind};

/// For a request that a closing connection did not take. Each retry finds a newer connection.
const MAX_NOT_TAKEN_RETRIES: usize = 8;
/// For a read on a connection that stopped moving. What stopped one may have stopped the others, and the read cannot have.
const MAX_STALLED_RETRIES: usize = 3;
/// A certificate user's call waits this long, over all its attempts, for front-proxy checks, which usually take milliseconds.
const VERDICT_TIMEOUT: Duration = Duration::from_secs(3);

#[derive(Clone)]
pub(crate) struct Retry;

impl Service<IdentifiedCall> for Retry {
    type Response = Forwarded;
    type Error = Refusal;
    type Future = PendingOutcome;

    /// Always: a request waits for its own backend, never for another request's.
    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Refusal>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, IdentifiedCall { call, auth }: IdentifiedCall) -> PendingOutcome {
        match &call.context.initiator {
            Initiator::Client => Box::pin(send_with_retries(call, auth)),
            Initiator::Proxy { backend, kind } => {
                let in_flight = InFlightGuard::new(backend.clone(), *kind);
                Box::pin(send_once(call, auth, in_flight))
            }
        }
    }
}

async fn send_once(call: Box<Call>, auth: AuthContext, in_flight: InFlightGuard) -> Outcome {
    match attempt(&call, &auth, in_flight.backend()).await {
        Ok(response) => Ok(Forwarded { response, in_flight, meter: None }),
        Err(failure) => Err(Refusal::Backends(vec![(in_flight.backend().address, failure)])),
    }
}

async fn send_with_retries(mut call: Box<Call>, mut auth: AuthContext) -> Outcome {
    let mut placed = call.placed.take();
    let (context, conn) = (&call.context, &call.context.conn);
    let (mut hints, mut failed) = (PickHints::default(), Vec::new());
    // The first 404 of a search, which is the answer if no backend gives a better one.
    let mut unserved: Option<Box<Forwarded>> = None;
    loop {
        if !conn.is_current(&auth.binding) {
            auth = AuthContext::of(&call)?;
        }
        let (avoided, excluded) = (hints.avoided, hints.excluded);
        hints = PickHints { avoided, excluded, is_timed: context.is_timed(), ..pick_hints(context, &auth) };
        let Some(in_flight) = placed.take().or_else(|| conn.pool.pick(work_kind(context.info.class), &hints)) else {
            if let Some(unserved) = unserved {
                search::note_vain(context);
                context.backend.set(Some(unserved.in_flight.backend().address));
                return Ok(*unserved);
            }
            if hints.certified && Box::pin(wait_for_verdict(&call, &hints)).await {
                continue;
            }
            return Err(no_backend_left(&conn.pool, &hints, failed));
        };
        let backend = in_flight.backend();
        if unserved.is_some() {
            Replay::NotServed.count();
        } else {
            conn.pinned.set(Some(backend.id));
        }
        if context.info.is_openapi() {
            conn.openapi_backend.set(Some(backend.id));
        }
        context.backend.set(Some(backend.address));
        let failure = match attempt(&call, &auth, backend).await {
            Ok(response) => {
                let mut answer = Forwarded { response, in_flight, meter: None };
                if answer.response.status() != StatusCode::NOT_FOUND {
                    search::note_served(context, unserved.is_some());
                    return Ok(answer);
                }
                if !Box::pin(search::may_go_on(&call, &auth, &mut answer, unserved.is_none())).await {
                    return Ok(answer);
                }
                let backend = answer.in_flight.backend();
                tracing::debug!(backend = %backend.address, "it does not serve the resource, so the others are asked");
                hints.excluded.push(backend.id);
                if unserved.is_none() {
                    hints.excluded.extend(search::left_out(context, backend));
                    unserved = Some(Box::new(answer));
                }
                continue;
            }
            Err(_) if call.body.was_cut() => {
                return Err(Refusal::BadRequest("the request's body was cut, or its trailers are too large"));
            }
            Err(failure) => failure,
        };
        backend.request_probe();
        let retry = match retry_ground(&failure, &context.info, &failed) {
            Some(ground) if call.body.can_replay() => Some(ground),
            _ => None,
        };
        tracing::debug!(backend = %backend.address, %failure, retry = retry.map(Replay::as_str), "attempt failed");
        match failure {
            // Our settings changed, which is no reason to leave this backend.
            Failure::NotTaken if !conn.is_current(&auth.binding) => {}
            Failure::NotTaken | Failure::Broken(_) | Failure::Stalled => hints.avoided = vec![backend.id],
            _ => hints.excluded.push(backend.id),
        }
        failed.push((backend.address, failure));
        match retry {
            Some(ground) => ground.count(),
            None => return Err(Refusal::Backends(failed)),
        }
    }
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

pub(crate) fn pick_hints(context: &RequestContext, auth: &AuthContext) -> PickHints {
    let preferred = match auth.binding.config.balance {
        Balance::Connection => context.conn.pinned.get(),
        Balance::Request if context.info.is_openapi() => context.conn.openapi_backend.get(),
        Balance::Request => None,
    };
    PickHints { certified: auth.key.certified, preferred, min_version: context.min_version(), ..PickHints::default() }
}

/// Whether some backend may take the request, now or after the front-proxy checks that are under way.
pub(crate) async fn wait_for_candidate(IdentifiedCall { call, auth }: &IdentifiedCall) -> bool {
    let (pool, hints) = (&call.context.conn.pool, pick_hints(&call.context, auth));
    pool.has_candidate(&hints)
        || hints.certified && Box::pin(wait_for_verdict(call, &hints)).await && pool.has_candidate(&hints)
}

pub(crate) fn work_kind(class: Class) -> WorkKind {
    match class {
        Class::Short => WorkKind::Request,
        Class::Watch => WorkKind::Watch,
        Class::Stream => WorkKind::Stream,
        Class::Upgrade => WorkKind::Tunnel,
    }
}

/// Whether a backend has passed the front-proxy check, or one that was being checked has got its verdict.
async fn wait_for_verdict(call: &Call, hints: &PickHints) -> bool {
    let pool = &call.context.conn.pool;
    let due = *call.verdict_due.get_or_init(|| Instant::now() + VERDICT_TIMEOUT);
    if Instant::now() >= due {
        return false;
    }
    let some_is = |verdict: FrontProxyVerdict| {
        let backends = pool.backends().into_iter().filter(|backend| !hints.excluded.contains(&backend.id));
        let mut statuses = backends.map(|backend| backend.status());
        // A silent backend may only be frozen, and its verdict comes back with it. A direct client would wait too.
        statuses.any(|status| {
            !status.is_withdrawn() && status.probed != BackendState::Draining && status.verdict == verdict
        })
    };
    let is_settled = || some_is(FrontProxyVerdict::Accepted) || !some_is(FrontProxyVerdict::Pending);
    if is_settled() {
        return some_is(FrontProxyVerdict::Accepted);
    }
    tracing::debug!("waiting for a front-proxy check");
    timeout_at(due, pool.wait_until(is_settled)).await.is_ok()
}

fn no_backend_left(pool: &Pool, hints: &PickHints, failed: Vec<FailedAttempt>) -> Refusal {
    if !failed.is_empty() {
        return Refusal::Backends(failed);
    }
    let mut states = Vec::new();
    for backend in pool.backends() {
        let status = backend.status();
        let why = match &status.verdict {
            FrontProxyVerdict::Refused(why) if hints.certified && !status.is_withdrawn() => {
                return Refusal::FrontProxy(why.clone());
            }
            _ if status.is_in_service() => "it has not yet passed the front-proxy check",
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
