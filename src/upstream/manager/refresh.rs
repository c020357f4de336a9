//! Tells watches, at a pace, that a backend has restarted and so has lost its history.
//!
//! Each watch then decides whether it needs a later resume point: see proxy/response/mover/freshness.rs.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use crate::upstream::backend::{Backend, BackendId, BackendStatus};
use crate::work::{Command, Listed, Mobility};

/// After a restarted backend is in service. The second round is for side watches that failed in the first.
const ROUNDS: [Duration; 2] = [Duration::ZERO, Duration::from_secs(8)];

#[derive(Default)]
pub(crate) struct Refresher {
    schedule: RefreshSchedule,
    queue: Vec<(Listed, Command)>,
}

/// When a round of refreshes begins.
#[derive(Default)]
struct RefreshSchedule {
    /// The start of the newest process in service.
    newest: Option<Instant>,
    /// When that came into service, and how many of its rounds have begun.
    rounds: Option<(Instant, usize)>,
}

#[derive(Debug, PartialEq, Eq)]
enum Round {
    First(BackendId),
    Later,
}

impl Refresher {
    pub(crate) async fn tick(
        &mut self,
        backends: &[(BackendStatus, Arc<Backend>)],
        watches: impl AsyncFnOnce() -> Vec<Listed>,
    ) {
        let in_service = backends.iter().filter(|(status, _)| status.is_in_service());
        let newest = in_service.filter_map(|(status, backend)| Some((status.process.since?, backend.id))).max();
        if let Some(round) = self.schedule.next(newest, self.queue.is_empty()) {
            let mut topics = HashSet::new();
            let movable = watches().await.into_iter().filter(|watch| watch.mobility != Mobility::Never);
            let commands = movable.map(|watch| match round {
                Round::First(backend) if topics.insert(watch.topic) => {
                    (watch, Command::Refresh { prime: Some(backend) })
                }
                _ => (watch, Command::Refresh { prime: None }),
            });
            self.queue = commands.collect();
            // The queue is taken from its end, and priming must come first.
            self.queue.sort_by_key(|(_, command)| !matches!(command, Command::Refresh { prime: None }));
        }
        // Each can cost an apiserver a short watch: 1,000 a second at most.
        let rest = self.queue.len().saturating_sub((self.queue.len() / 20).clamp(20, 100));
        self.queue.drain(rest..).for_each(|(watch, command)| watch.send(command));
    }
}

impl RefreshSchedule {
    /// `newest` is the process in service that started last. `is_idle` says that the last round is over.
    fn next(&mut self, newest: Option<(Instant, BackendId)>, is_idle: bool) -> Option<Round> {
        if let Some((started, backend)) = newest
            && Some(started) > self.newest
        {
            (self.newest, self.rounds) = (Some(started), Some((Instant::now(), 1)));
            return Some(Round::First(backend));
        }
        let (since, begun) = self.rounds.as_mut()?;
        if !is_idle || since.elapsed() < *ROUNDS.get(*begun)? {
            return None;
        }
        *begun += 1;
        Some(Round::Later)
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::advance;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_restart_brings_two_rounds_and_the_same_process_coming_back_brings_none() {
        let (mut schedule, process) = (RefreshSchedule::default(), Some((Instant::now(), BackendId(7))));
        assert_eq!(schedule.next(process, true), Some(Round::First(BackendId(7))));
        assert_eq!(schedule.next(process, true), None);
        advance(ROUNDS[1]).await;
        assert_eq!(schedule.next(process, false), None);
        assert_eq!(schedule.next(process, true), Some(Round::Later));
        advance(ROUNDS[1]).await;
        assert_eq!([None, process].map(|newest| schedule.next(newest, true)), [None, None]);
        assert_eq!(schedule.next(Some((Instant::now(), BackendId(7))), false), Some(Round::First(BackendId(7))));
    }
}
