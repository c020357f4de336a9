//! A backend's health as a state machine: what each probe's result means, given those before it.

use std::sync::Arc;

use tokio::time::Instant;

use crate::failure::Handshake;
use crate::upstream::observation::{BackendState, Observation, ProbeResult};
use crate::upstream::timing::{FIRST_HANDSHAKE_GRACE, HANDSHAKE_GRACE, REFUSED_PROBE_GRACE};

pub(crate) struct HealthTracker {
    state: BackendState,
    first_probe: Instant,
    /// When a probe last found it not ready.
    last_down: Option<Instant>,
    /// When its port was last closed, unless it has answered since.
    last_closed: Option<Instant>,
    has_answered: bool,
    has_warned: bool,
}

/// What follows from a probe.
pub(crate) struct HealthUpdate {
    pub state: BackendState,
    pub reason: String,
    pub failed_handshake: Option<Arc<Handshake>>,
    pub warn_unauthorised: bool,
}

impl HealthTracker {
    pub(crate) fn new() -> Self {
        Self {
            state: BackendState::Unknown,
            first_probe: Instant::now(),
            last_down: None,
            last_closed: None,
            has_answered: false,
            has_warned: false,
        }
    }

    pub(crate) fn observe(&mut self, probe: &ProbeResult) -> HealthUpdate {
        let (observation, mut reason, mut failed_handshake) =
            (probe.observation, probe.reason.clone(), probe.failed_handshake.clone());
        self.state = observation.state().unwrap_or(self.state);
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

        if observation.is_answer() {
            (self.has_answered, self.last_closed) = (true, None);
        }
        let is_blind = observation == Observation::Unauthorised && self.state == BackendState::Ready;
        let warn_unauthorised = is_blind && !std::mem::replace(&mut self.has_warned, true);
        HealthUpdate { state: self.state, reason, failed_handshake, warn_unauthorised }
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

    fn stalled_handshake() -> ProbeResult {
        let failure = Handshake::new(Side::Backend, Cause::Timeout, "10.0.0.1:6443", "stalled", "wait");
        ProbeResult { failed_handshake: Some(Arc::new(failure)), ..saw(Observation::Silent) }
    }

    fn ready() -> HealthTracker {
        let mut health = HealthTracker::new();
        health.observe(&saw(Observation::Ready));
        health
    }

    #[tokio::test(start_paused = true)]
    async fn a_refused_probe_means_unready_for_a_while_after_an_outage_and_then_warns_once() {
        let mut health = ready();
        health.observe(&saw(Observation::PortClosed));
        advance(REFUSED_PROBE_GRACE / 2).await;
        assert_eq!(health.observe(&saw(Observation::Unauthorised)).state, BackendState::Unready);
        advance(REFUSED_PROBE_GRACE / 2).await;
        let update = health.observe(&saw(Observation::Unauthorised));
        assert_eq!((update.state, update.warn_unauthorised), (BackendState::Ready, true));
        assert!(!health.observe(&saw(Observation::Unauthorised)).warn_unauthorised);
    }

    #[tokio::test(start_paused = true)]
    async fn a_stalled_handshake_is_reported_unless_the_backend_may_be_starting() {
        assert!(ready().observe(&stalled_handshake()).failed_handshake.is_some());
        let mut restarting = ready();
        restarting.observe(&saw(Observation::PortClosed));
        for (mut health, allowed) in [(HealthTracker::new(), FIRST_HANDSHAKE_GRACE), (restarting, HANDSHAKE_GRACE)] {
            let update = health.observe(&stalled_handshake());
            assert!(update.failed_handshake.is_none() && update.reason.contains("starts"));
            advance(allowed).await;
            assert!(health.observe(&stalled_handshake()).failed_handshake.is_some());
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_busy_backend_and_a_fault_of_ours_change_nothing() {
        for result in [saw(Observation::Busy), saw(Observation::NotAsked)] {
            assert_eq!(ready().observe(&result).state, BackendState::Ready);
        }
    }
}
