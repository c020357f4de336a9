//! Drains backends that are out of service: moves their watches and logs away, and closes what a lost backend holds.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use crate::upstream::backend::{Backend, BackendId, BackendState, BackendStatus, WorkKind};
use crate::upstream::pool::Pool;
use crate::work::{self, Command, CutReason, Listed, Mobility};

/// Longer than probes can be out of step, so that when all backends fail at once, that is known before any cut.
const CUT_DELAY: Duration = Duration::from_millis(2500);
/// An unready apiserver usually recovers, and serves its watches meanwhile.
const UNREADY_TIMEOUT: Duration = Duration::from_secs(10);
/// The least time between two rounds, since a stream that cannot leave at once waits to be told again.
const REPEAT_INTERVAL: Duration = Duration::from_millis(500);

#[derive(Default)]
pub(crate) struct Evacuator {
    /// Since when some backend has been in service.
    served_since: Option<Instant>,
    /// Of the backends that are being emptied.
    rounds: HashMap<BackendId, Round>,
}

/// Each of a backend's streams is told to leave once in a round.
#[derive(Default)]
struct Round {
    began: Option<Instant>,
    untold: Vec<Listed>,
}

impl Evacuator {
    pub(crate) async fn tick(&mut self, pool: &Pool, backends: &[(BackendStatus, Arc<Backend>)]) {
        let is_served = backends.iter().any(|(status, _)| status.is_in_service());
        self.served_since = is_served.then(|| self.served_since.unwrap_or_else(Instant::now));
        let (removal_timeout, moves_watches) = {
            let settings = pool.settings();
            (settings.timeouts.removed_backend, settings.config.move_watches)
        };
        let mut earlier = std::mem::take(&mut self.rounds);
        for (status, backend) in backends {
            let mut empty = async |or_end| {
                let round = earlier.remove(&backend.id).unwrap_or_default();
                self.rounds.insert(backend.id, move_streams(backend, round, or_end).await);
            };
            // After all have failed, they come back out of step too.
            let lasted = status.since.max(self.served_since.unwrap_or(status.since)).elapsed();
            let is_renamed =
                || backends.iter().any(|(other, twin)| other.removed.is_none() && twin.address == backend.address);
            let is_leaving = status.state() >= BackendState::Draining
                || status.probed == BackendState::Unready && lasted >= UNREADY_TIMEOUT;
            if status.removed.is_some_and(|removed| removed.elapsed() >= removal_timeout) && !is_renamed() {
                cut(backend, CutReason::Removed).await;
            } else if !is_served {
                // The probes may be what is broken, so only the operator's drain counts.
                if status.drained {
                    empty(true).await;
                }
            } else if status.probed == BackendState::Unreachable && lasted >= CUT_DELAY {
                // Its connections are gone after the first time, unless a reader is too slow to be told.
                if lasted < CUT_DELAY + REPEAT_INTERVAL || !backend.is_empty() {
                    cut(backend, CutReason::Silent).await;
                }
            } else if is_leaving && (moves_watches || status.drained) {
                let or_end = status.drained || status.probed == BackendState::Draining && lasted >= CUT_DELAY;
                empty(or_end).await;
            }
        }
    }
}

async fn cut(backend: &Backend, reason: CutReason) {
    let id = backend.id;
    work::send_to(move |work| work.backend == id, Command::Cut(reason)).await;
}

/// Empties a backend of watches, logs and port-forwards within about two seconds, at up to 2,000 a second. Returns what
/// is left of the round. The backend's streams are listed once a round, so the work grows only with their number.
async fn move_streams(backend: &Backend, mut round: Round, or_end: bool) -> Round {
    let open = backend.open(WorkKind::Watch) + backend.open(WorkKind::Stream) + backend.open(WorkKind::Tunnel);
    if open == 0 {
        return Round::default();
    }
    let (from, is_over) = (backend.id, round.untold.is_empty());
    // Where most of a round's streams have ended, their turns would delay the others.
    if is_over && round.began.is_none_or(|began| began.elapsed() >= REPEAT_INTERVAL) || round.untold.len() > 2 * open {
        // A watch that cannot move may have to end.
        let listed = work::list(move |work| {
            work.backend == from && (work.kind == WorkKind::Watch || work.mobility != Mobility::Never)
        });
        round = Round { began: Some(Instant::now()), untold: listed.await };
    }
    let rest = round.untold.len().saturating_sub((open / 10).clamp(20, 200));
    round.untold.drain(rest..).for_each(|stream| stream.send(Command::Leave { from, or_end }));
    round
}

#[cfg(test)]
mod tests {
    use std::task::{Context, Waker};

    use super::*;
    use crate::upstream::{InFlightGuard, StreamHandle};

    fn backend_with_watches(count: usize) -> (Arc<Backend>, Vec<StreamHandle>) {
        tokio::task::spawn_local(work::serve_visits());
        let address = std::net::SocketAddr::from(([127, 0, 0, 1], 6443));
        let backend = Arc::new(Backend::new("localhost:6443".parse().unwrap(), address));
        let in_flight = || InFlightGuard::new(backend.clone(), WorkKind::Watch);
        let watches = (0..count).map(|_| StreamHandle::new(in_flight(), work::open(|entry| entry), |_| ())).collect();
        (backend, watches)
    }

    async fn tick(backend: &Backend, round: Round) -> Round {
        let round = move_streams(backend, round, false).await;
        // The worker has carried out the earlier jobs when it answers this one.
        work::list(|_| false).await;
        round
    }

    fn is_told(watch: &StreamHandle) -> bool {
        watch.poll_command(&mut Context::from_waker(Waker::noop())).is_ready()
    }

    #[tokio::test(flavor = "local", start_paused = true)]
    async fn each_watch_is_told_once_before_any_is_told_again() {
        let (backend, mut untold) = backend_with_watches(4000);
        let (mut round, mut told) = (Round::default(), Vec::new());
        for ticks in 1..=20 {
            round = tick(&backend, round).await;
            assert!(!told.iter().any(is_told));
            told.extend(untold.extract_if(.., |watch| is_told(watch)));
            assert_eq!(told.len(), ticks * 200);
            tokio::time::advance(Duration::from_millis(100)).await;
        }
        tick(&backend, round).await;
        assert_eq!(told.iter().filter(|watch| is_told(watch)).count(), 200);
    }

    #[tokio::test(flavor = "local", start_paused = true)]
    async fn watches_that_end_in_a_round_do_not_delay_the_others() {
        let (backend, mut watches) = backend_with_watches(4000);
        let round = tick(&backend, Round::default()).await;
        watches.retain(|watch| !is_told(watch));
        let last = [watches.remove(0), watches.pop().unwrap()];
        drop(watches);
        tick(&backend, round).await;
        assert!(last.iter().all(is_told));
    }
}
