//! What is known of the process behind a backend's address, and the one rule for when that is another.
//!
//! A process is in doubt once it has refused a connection, has closed the probes' connection or the sentinel, or has been
//! found not ready. The next answer to a probe settles that: on the connection that carried the one before, it is the
//! same process, and on any other it counts as a new one. Watch history, the version and the verdict all follow from this.

use std::os::fd::OwnedFd;
use std::sync::Arc;

use tokio::time::Instant;

use super::observation::{BackendState, Observation, ProbeResult};
use crate::k8s::version::ServerVersion;
use crate::net::{self, Task};

#[derive(Clone, Default)]
pub(crate) struct BackendProcess {
    /// When it first answered a probe. It has no watch history from before then.
    pub since: Option<Instant>,
    pub version: Option<ServerVersion>,
    pub verdict: FrontProxyVerdict,
    /// The pool's `Trust` lists every header from which it takes an identity.
    pub knows_identity_headers: bool,
    /// Present only once it has passed the front-proxy check.
    pub(super) sentinel: Option<Arc<Sentinel>>,
    /// Rises whenever the verdict is taken away, so that what was asked before then is not believed after.
    pub(super) epoch: u64,
    /// When a verdict was last discarded.
    pub(super) discarded: Option<Instant>,
    is_in_doubt: bool,
    /// It has not been ready since it replaced another.
    is_starting: bool,
}

/// Whether the backend believes our front-proxy headers.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) enum FrontProxyVerdict {
    #[default]
    Pending,
    Accepted,
    /// With the cause and the fix.
    Refused(Arc<str>),
}

/// The connection on which a process passed the front-proxy check, kept open.
///
/// A process's connections close before its successor can accept one. So a worker that looks at this one after it has
/// connected cannot miss a restart, where the probes may see it a moment after a request has gone through.
pub(crate) struct Sentinel {
    /// A second descriptor for the connection, which any thread can look at.
    pub socket: OwnedFd,
    /// Owns the connection, and keeps it from idling out.
    pub _keep_alive: Task,
}

impl Sentinel {
    pub(super) fn has_closed(&self) -> bool {
        net::peer_has_closed(&self.socket)
    }
}

impl BackendProcess {
    /// For a connection that it has closed or refused. It may be back with other flags before a probe can tell, so
    /// certificate users stay away from now on.
    pub(super) fn doubt(&mut self) {
        self.is_in_doubt = true;
        self.discard_verdict();
    }

    /// Takes a probe, and the state before and after it. Returns whether the front-proxy check is to be repeated.
    pub(super) fn observe(&mut self, probe: &ProbeResult, before: BackendState, state: BackendState) -> bool {
        let (epoch, has_changed) = (self.epoch, state != before);
        match probe.observation {
            _ if probe.lost_connection => self.doubt(),
            Observation::PortClosed if has_changed => self.doubt(),
            // A host that lost power closes no connection, so the sentinel proves nothing until an answer comes.
            Observation::Silent if has_changed => (self.epoch, self.verdict) = (epoch + 1, FrontProxyVerdict::Pending),
            _ => {}
        }
        if probe.observation.is_answer() {
            let is_new = std::mem::take(&mut self.is_in_doubt) && !probe.is_same_process;
            if is_new && before != BackendState::Unknown {
                self.version.take_if(|_| self.since.is_some());
                self.discard_verdict();
                self.is_starting = true;
            }
            if is_new || self.since.is_none() {
                self.since = Some(Instant::now());
            }
            if has_changed && probe.is_same_process && self.sentinel.as_ref().is_some_and(|open| !open.has_closed()) {
                self.verdict = FrontProxyVerdict::Accepted;
            }
        }
        // What a starting apiserver said may no longer hold.
        if state == BackendState::Ready && std::mem::take(&mut self.is_starting) {
            self.discard_verdict();
        }
        self.is_in_doubt |= state != BackendState::Ready && probe.observation != Observation::NotAsked;
        self.epoch != epoch || has_changed && (probe.is_same_process || state == BackendState::Ready)
    }

    /// No certificate user goes there until it is checked again.
    pub(super) fn discard_verdict(&mut self) {
        (self.verdict, self.sentinel, self.knows_identity_headers) = (FrontProxyVerdict::Pending, None, false);
        (self.epoch, self.discarded) = (self.epoch + 1, Some(Instant::now()));
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::net::UnixStream;
    use std::time::Duration;

    use super::*;

    /// A process that has passed the front-proxy check, and the other end of its sentinel.
    struct Probed(BackendProcess, BackendState, UnixStream);

    impl Probed {
        async fn new() -> Self {
            let (ours, theirs) = UnixStream::pair().unwrap();
            let mut probed = Self(BackendProcess::default(), BackendState::Unknown, theirs);
            assert!(probed.is_new_after(Observation::Ready, false).await);
            probed.0.sentinel = Some(Sentinel { socket: ours.into(), _keep_alive: net::spawn_task(async {}) }.into());
            probed.0.verdict = FrontProxyVerdict::Accepted;
            probed
        }

        async fn is_new_after(&mut self, observation: Observation, is_same_process: bool) -> bool {
            tokio::time::advance(Duration::from_secs(1)).await;
            let (since, state) = (self.0.since, observation.state().unwrap_or(self.1));
            let probe = ProbeResult { is_same_process, ..ProbeResult::new(observation, "why") };
            self.0.observe(&probe, std::mem::replace(&mut self.1, state), state);
            self.0.since != since
        }

        fn is_accepted(&self) -> bool {
            self.0.verdict == FrontProxyVerdict::Accepted
        }
    }

    #[tokio::test(flavor = "local", start_paused = true)]
    async fn a_freeze_is_no_restart_and_its_verdict_comes_back_with_its_sentinel() {
        for keeps_sentinel in [true, false] {
            let mut probed = Probed::new().await;
            probed.is_new_after(Observation::Silent, false).await;
            assert!(!probed.is_accepted());
            if !keeps_sentinel {
                probed.2.shutdown(std::net::Shutdown::Both).unwrap();
            }
            assert!(!probed.is_new_after(Observation::Ready, true).await);
            assert_eq!(probed.is_accepted(), keeps_sentinel);
        }
    }

    #[tokio::test(flavor = "local", start_paused = true)]
    async fn a_return_with_no_proof_of_the_same_process_is_a_restart() {
        for away in [Observation::Silent, Observation::PortClosed, Observation::Failed, Observation::ShuttingDown] {
            let mut probed = Probed::new().await;
            probed.is_new_after(away, false).await;
            assert!(probed.is_new_after(Observation::Unready, false).await && !probed.is_accepted(), "{away:?}");
            probed.0.verdict = FrontProxyVerdict::Accepted;
            assert!(!probed.is_new_after(Observation::Ready, true).await && !probed.is_accepted(), "{away:?}");
        }
    }

    #[tokio::test(flavor = "local", start_paused = true)]
    async fn a_restart_that_only_traffic_saw_also_starts_the_watch_history_anew() {
        for is_same_process in [true, false] {
            let mut probed = Probed::new().await;
            probed.0.doubt();
            assert!(!probed.is_accepted());
            assert_eq!(probed.is_new_after(Observation::Ready, is_same_process).await, !is_same_process);
        }
    }

    #[tokio::test(flavor = "local", start_paused = true)]
    async fn with_no_sign_of_trouble_a_new_connection_is_no_restart() {
        let mut probed = Probed::new().await;
        for observation in [Observation::Ready, Observation::Busy, Observation::NotAsked, Observation::Ready] {
            assert!(!probed.is_new_after(observation, false).await && probed.is_accepted());
        }
    }
}
