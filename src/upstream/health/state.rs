//! A backend's health as a state machine: what each probe's result means, given those before it.

use std::sync::Arc;

use tokio::time::Instant;

use crate::failure::Handshake;
use crate::upstream::backend::BackendState;
use crate::upstream::timing::{FIRST_HANDSHAKE_GRACE, HANDSHAKE_GRACE, REFUSED_PROBE_GRACE};

/// What one probe saw.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Observation {
    Ready,
    /// 401 or 403: the backend lives, but would not tell this probe of a shutdown.
    Unauthorised,
    /// Any other answer.
    Unready,
    ShuttingDown,
    /// 429, which says nothing of its readiness.
    Busy,
    /// A failed handshake, a broken connection, or signs of life but no answer.
    Failed,
    PortClosed,
    /// No route, or no sign of life.
    Silent,
    /// The fault is ours, such as a lack of descriptors.
    NotAsked,
}

pub(crate) struct ProbeResult {
    pub observation: Observation,
    pub reason: String,
    pub failed_handshake: Option<Arc<Handshake>>,
    /// The answer provably came from the process that gave the one before.
    pub is_same_process: bool,
    /// The probes' connection has closed unasked since the last probe.
    pub lost_connection: bool,
}

pub(crate) struct HealthTracker {
    state: BackendState,
    first_probe: Instant,
    /// When a probe last found it not ready.
    last_down: Option<Instant>,
    /// When its port was last closed, unless it has answered since.
    last_closed: Option<Instant>,
    has_answered: bool,
    /// The latest answer came on a connection that had carried one before, so a close is news.
    keeps_connections: bool,
    /// Since the latest answer, something has happened that a restart would explain.
    may_have_restarted: bool,
    /// A new process has answered, and has not been ready yet.
    is_starting: bool,
    has_warned: bool,
}

/// What follows from a probe.
pub(crate) struct HealthUpdate {
    pub state: BackendState,
    pub reason: String,
    /// The backend's watch history starts now.
    pub is_new_process: bool,
    pub verdict: Option<VerdictChange>,
    pub failed_handshake: Option<Arc<Handshake>>,
    pub warn_unauthorised: bool,
}

/// What to do with the front-proxy verdict. The check is repeated after each.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum VerdictChange {
    Discard,
    Suspend,
    Restore,
    Recheck,
}

impl Observation {
    /// The state that it shows, with nothing known of earlier probes.
    pub(crate) fn state(self) -> Option<BackendState> {
        match self {
            Self::Ready | Self::Unauthorised => Some(BackendState::Ready),
            Self::Unready | Self::Failed => Some(BackendState::Unready),
            Self::ShuttingDown | Self::PortClosed => Some(BackendState::Draining),
            Self::Silent => Some(BackendState::Unreachable),
            Self::Busy | Self::NotAsked => None,
        }
    }

    pub(crate) fn is_answer(self) -> bool {
        matches!(self, Self::Ready | Self::Unauthorised | Self::Unready | Self::ShuttingDown | Self::Busy)
    }
}

impl ProbeResult {
    pub(crate) fn new(observation: Observation, reason: impl Into<String>) -> Self {
        let reason = reason.into();
        Self { observation, reason, failed_handshake: None, is_same_process: false, lost_connection: false }
    }
}

impl HealthTracker {
    pub(crate) fn new() -> Self {
        Self {
            state: BackendState::Unknown,
            first_probe: Instant::now(),
            last_down: None,
            last_closed: None,
            has_answered: false,
            keeps_connections: false,
            may_have_restarted: true,
            is_starting: false,
            has_warned: false,
        }
    }

    pub(crate) fn observe(&mut self, result: ProbeResult) -> HealthUpdate {
        let ProbeResult { observation, mut reason, mut failed_handshake, is_same_process, lost_connection } = result;
        let before = self.state;
        self.state = observation.state().unwrap_or(before);
        match observation {
            Observation::Unauthorised if self.last_down.is_some_and(|down| down.elapsed() < REFUSED_PROBE_GRACE) => {
                self.state = BackendState::Unready;
                reason += ", as it does while it starts";
            }
            Observation::Silent if failed_handshake.is_some() && self.may_be_opening_up() => {
                failed_handshake = None;
                reason = "its port is open but answers no handshake yet, as while it starts".into();
            }
            _ => {}
        }
        if observation.state() > Some(BackendState::Unknown) {
            self.last_down = Some(Instant::now());
        }
        if observation == Observation::PortClosed {
            self.last_closed = Some(Instant::now());
        }

        self.may_have_restarted |= lost_connection && self.keeps_connections;
        let mut is_new_process = false;
        if observation.is_answer() {
            is_new_process = self.may_have_restarted && !is_same_process;
            (self.has_answered, self.keeps_connections, self.last_closed) = (true, is_same_process, None);
        }
        if observation != Observation::NotAsked {
            self.may_have_restarted = self.state != BackendState::Ready;
        }
        self.is_starting |= is_new_process && before != BackendState::Unknown;

        let has_changed = self.state != before;
        let became_ready = has_changed && self.state == BackendState::Ready;
        let verdict = match observation {
            _ if lost_connection || is_new_process && before != BackendState::Unknown => Some(VerdictChange::Discard),
            // What a starting apiserver said may no longer hold.
            _ if became_ready && self.is_starting => Some(VerdictChange::Discard),
            Observation::PortClosed if has_changed => Some(VerdictChange::Discard),
            Observation::Silent if has_changed => Some(VerdictChange::Suspend),
            _ if has_changed && is_same_process => Some(VerdictChange::Restore),
            _ if became_ready => Some(VerdictChange::Recheck),
            _ => None,
        };
        self.is_starting &= self.state != BackendState::Ready;
        let is_blind = observation == Observation::Unauthorised && self.state == BackendState::Ready;
        let warn_unauthorised = is_blind && !std::mem::replace(&mut self.has_warned, true);
        HealthUpdate { state: self.state, reason, is_new_process, verdict, failed_handshake, warn_unauthorised }
    }

    fn may_be_opening_up(&self) -> bool {
        match self.last_closed {
            Some(closed) => closed.elapsed() < HANDSHAKE_GRACE,
            None => !self.has_answered && self.first_probe.elapsed() < FIRST_HANDSHAKE_GRACE,
        }
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::advance;

    use super::*;
    use crate::failure::{Cause, Side};

    fn saw(observation: Observation) -> ProbeResult {
        ProbeResult::new(observation, "why")
    }

    fn again(observation: Observation) -> ProbeResult {
        ProbeResult { is_same_process: true, ..saw(observation) }
    }

    fn stalled_handshake() -> ProbeResult {
        let failure = Handshake::new(Side::Backend, Cause::Timeout, "10.0.0.1:6443", "stalled", "wait");
        ProbeResult { failed_handshake: Some(Arc::new(failure)), ..saw(Observation::Silent) }
    }

    fn ready() -> HealthTracker {
        let mut health = HealthTracker::new();
        assert!(health.observe(saw(Observation::Ready)).is_new_process);
        health.observe(again(Observation::Ready));
        health
    }

    #[tokio::test(start_paused = true)]
    async fn a_freeze_is_no_restart_and_its_verdict_comes_back() {
        let mut health = ready();
        let frozen = health.observe(saw(Observation::Silent));
        assert_eq!((frozen.state, frozen.verdict), (BackendState::Unreachable, Some(VerdictChange::Suspend)));
        let thawed = health.observe(again(Observation::Ready));
        assert_eq!((thawed.is_new_process, thawed.verdict), (false, Some(VerdictChange::Restore)));
    }

    #[tokio::test(start_paused = true)]
    async fn a_return_with_no_proof_of_the_same_process_is_a_restart() {
        for away in [Observation::Silent, Observation::PortClosed, Observation::Failed, Observation::ShuttingDown] {
            let mut health = ready();
            health.observe(saw(away));
            let first = health.observe(saw(Observation::Unready));
            assert_eq!((first.is_new_process, first.verdict), (true, Some(VerdictChange::Discard)), "{away:?}");
            let ready = health.observe(again(Observation::Ready));
            assert_eq!((ready.is_new_process, ready.verdict), (false, Some(VerdictChange::Discard)), "{away:?}");
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_lost_connection_is_a_restart_unless_the_backend_never_keeps_one() {
        let (mut health, lost) = (ready(), || ProbeResult { lost_connection: true, ..saw(Observation::Ready) });
        let first = health.observe(lost());
        assert_eq!((first.is_new_process, first.verdict), (true, Some(VerdictChange::Discard)));
        assert!(!health.observe(lost()).is_new_process);
    }

    #[tokio::test(start_paused = true)]
    async fn a_refused_probe_means_unready_for_a_while_after_an_outage_and_then_warns_once() {
        let mut health = ready();
        health.observe(saw(Observation::PortClosed));
        advance(REFUSED_PROBE_GRACE / 2).await;
        assert_eq!(health.observe(saw(Observation::Unauthorised)).state, BackendState::Unready);
        advance(REFUSED_PROBE_GRACE / 2).await;
        let update = health.observe(again(Observation::Unauthorised));
        assert_eq!((update.state, update.warn_unauthorised), (BackendState::Ready, true));
        assert!(!health.observe(again(Observation::Unauthorised)).warn_unauthorised);
    }

    #[tokio::test(start_paused = true)]
    async fn a_stalled_handshake_is_reported_unless_the_backend_may_be_starting() {
        assert!(ready().observe(stalled_handshake()).failed_handshake.is_some());
        let mut restarting = ready();
        restarting.observe(saw(Observation::PortClosed));
        for (mut health, allowed) in [(HealthTracker::new(), FIRST_HANDSHAKE_GRACE), (restarting, HANDSHAKE_GRACE)] {
            let update = health.observe(stalled_handshake());
            assert!(update.failed_handshake.is_none() && update.reason.contains("starts"));
            advance(allowed).await;
            assert!(health.observe(stalled_handshake()).failed_handshake.is_some());
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_busy_backend_and_a_fault_of_ours_change_nothing() {
        for result in [again(Observation::Busy), saw(Observation::NotAsked)] {
            let update = ready().observe(result);
            assert_eq!((update.state, update.verdict, update.is_new_process), (BackendState::Ready, None, false));
        }
    }
}
