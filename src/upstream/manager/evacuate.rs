//! Drains backends that are out of service: moves their watches and logs away, and closes what a lost backend holds.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::sync::{Arc, Weak};
use std::time::Duration;

use tokio::time::Instant;

use crate::net::Registered;
use crate::upstream::backend::{Backend, BackendId, BackendState, BackendStatus, WorkKind};
use crate::upstream::pool::Pool;
use crate::upstream::stream::{CutReason, Mobility, StreamCommand, StreamInfo};

/// Longer than probes can be out of step, so that when all backends fail at once, that is known before any cut.
const CUT_DELAY: Duration = Duration::from_millis(2500);
/// An unready apiserver usually recovers, and serves its watches meanwhile.
const UNREADY_TIMEOUT: Duration = Duration::from_secs(10);
/// A command can be replaced before it is taken, so it is repeated.
const REPEAT_INTERVAL: Duration = Duration::from_millis(500);

#[derive(Default)]
pub(crate) struct Evacuator {
    /// Since when some backend has been in service.
    served_since: Option<Instant>,
    /// Of the backends that are being emptied.
    rounds: HashMap<BackendId, Round>,
}

/// The streams that are still to be told to leave, with the next one last. One that ends meanwhile takes no turn.
type Round = Vec<Weak<Registered<StreamInfo, StreamCommand>>>;

impl Evacuator {
    pub(crate) fn tick(&mut self, pool: &Pool, backends: &[(BackendStatus, Arc<Backend>)]) {
        let is_served = backends.iter().any(|(status, _)| status.is_in_service());
        self.served_since = is_served.then(|| self.served_since.unwrap_or_else(Instant::now));
        let (removal_timeout, moves_watches) = {
            let settings = pool.settings();
            (settings.timeouts.removed_backend, settings.config.move_watches)
        };
        let mut earlier = std::mem::take(&mut self.rounds);
        for (status, backend) in backends {
            let mut empty = |or_end| {
                let round = earlier.remove(&backend.id).unwrap_or_default();
                self.rounds.insert(backend.id, move_streams(backend, round, or_end));
            };
            // After all have failed, they come back out of step too.
            let lasted = status.since.max(self.served_since.unwrap_or(status.since)).elapsed();
            let is_renamed =
                || backends.iter().any(|(other, twin)| other.removed.is_none() && twin.address == backend.address);
            let is_leaving = status.state() >= BackendState::Draining
                || status.probed == BackendState::Unready && lasted >= UNREADY_TIMEOUT;
            if status.removed.is_some_and(|removed| removed.elapsed() >= removal_timeout) && !is_renamed() {
                cut(backend, CutReason::Removed);
            } else if !is_served {
                // The probes may be what is broken, so only the operator's drain counts.
                if status.drained {
                    empty(true);
                }
            } else if status.probed == BackendState::Unreachable && lasted >= CUT_DELAY {
                // Its connections are gone after the first time, unless a reader is too slow to be told.
                if lasted < CUT_DELAY + REPEAT_INTERVAL || !backend.is_empty() {
                    cut(backend, CutReason::Silent);
                }
            } else if is_leaving && (moves_watches || status.drained) {
                let or_end = status.drained || status.probed == BackendState::Draining && lasted >= CUT_DELAY;
                empty(or_end);
            }
        }
    }
}

fn cut(backend: &Backend, reason: CutReason) {
    backend.streams().iter().for_each(|stream| stream.send(StreamCommand::Cut(backend.id, reason)));
}

/// Empties a backend of watches, logs and port-forwards within about two seconds, at up to 2,000 a second. Returns what is left of
/// the round. The backend's streams are listed once a round, so the work grows only with their number.
fn move_streams(backend: &Backend, mut round: Round, or_end: bool) -> Round {
    let open = backend.open(WorkKind::Watch) + backend.open(WorkKind::Stream) + backend.open(WorkKind::Tunnel);
    if open == 0 {
        return Round::new();
    }
    let now = Instant::now();
    if round.is_empty() {
        round = due_to_leave(backend, now);
    }
    let still_open = std::iter::from_fn(|| round.pop()).filter_map(|stream| stream.upgrade());
    let still_there = still_open.filter(|stream| stream.info.backend() == backend.id);
    for stream in still_there.take((open / 10).clamp(20, 200)) {
        stream.info.placement.lock().told_to_leave = Some(now);
        stream.send(StreamCommand::Leave { from: backend.id, or_end });
    }
    round
}

fn due_to_leave(backend: &Backend, now: Instant) -> Round {
    let mut due = backend.streams();
    due.retain(|stream| {
        let placement = stream.info.placement.lock();
        // A watch that cannot move may have to end.
        let listens = stream.info.kind == WorkKind::Watch || placement.mobility != Mobility::Never;
        listens && placement.told_to_leave.is_none_or(|told| now - told >= REPEAT_INTERVAL)
    });
    due.sort_by_cached_key(|stream| Reverse(stream.info.placement.lock().told_to_leave));
    due.iter().map(Arc::downgrade).collect()
}

#[cfg(test)]
mod tests {
    use std::task::{Context, Waker};

    use super::*;
    use crate::upstream::{InFlightGuard, StreamHandle, Topic};

    fn backend_with_watches(count: usize) -> (Arc<Backend>, Vec<StreamHandle>) {
        let address = std::net::SocketAddr::from(([127, 0, 0, 1], 6443));
        let backend = Arc::new(Backend::new("localhost:6443".parse().unwrap(), address));
        let in_flight = || InFlightGuard::new(backend.clone(), WorkKind::Watch);
        let watches =
            (0..count).map(|_| StreamHandle::new(in_flight(), address.ip(), None, Topic::default())).collect();
        (backend, watches)
    }

    fn is_told(watch: &StreamHandle) -> bool {
        watch.poll_command(&mut Context::from_waker(Waker::noop())).is_ready()
    }

    #[tokio::test(start_paused = true)]
    async fn each_watch_is_told_once_before_any_is_told_again() {
        let (backend, mut untold) = backend_with_watches(4000);
        let (mut round, mut told) = (Round::new(), Vec::new());
        for tick in 1..=20 {
            round = move_streams(&backend, round, false);
            assert!(!told.iter().any(is_told));
            told.extend(untold.extract_if(.., |watch| is_told(watch)));
            assert_eq!(told.len(), tick * 200);
            tokio::time::advance(Duration::from_millis(100)).await;
        }
        move_streams(&backend, round, false);
        assert_eq!(told.iter().filter(|watch| is_told(watch)).count(), 200);
    }

    #[tokio::test(start_paused = true)]
    async fn watches_that_end_in_a_round_do_not_delay_the_others() {
        let (backend, mut watches) = backend_with_watches(4000);
        let round = move_streams(&backend, Round::new(), false);
        watches.retain(|watch| !is_told(watch));
        let last = [watches.remove(0), watches.pop().unwrap()];
        drop(watches);
        move_streams(&backend, round, false);
        assert!(last.iter().all(is_told));
    }
}
