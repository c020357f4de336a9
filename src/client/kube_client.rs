//! What every request needs: the target, its credentials and the timeout. The files above this one add its methods.

use std::sync::OnceLock;
use std::time::Duration;

use super::credentials::Credentials;
use super::fault::{BalancerKind, Fault, FaultCause};
use super::kubeconfig::{ClusterFlags, KubeconfigError, ResolvedContext};

pub(crate) struct KubeClient {
    pub target: ResolvedContext,
    /// The longest wait for any one step.
    pub timeout: Duration,
    credentials: tokio::sync::Mutex<Credentials>,
    pub(super) balancer: OnceLock<BalancerKind>,
}

impl KubeClient {
    /// Reads the kubeconfig and runs its credential plugin, if it has one. Nothing is sent yet.
    pub(crate) async fn new(flags: &ClusterFlags, timeout: Duration) -> Result<Self, KubeconfigError> {
        let target = ResolvedContext::load(flags)?;
        let credentials =
            Credentials::obtain(&target).await.map_err(|error| error.with_hint(target.hint.as_deref()))?.into();
        Ok(Self { target, timeout, credentials, balancer: OnceLock::new() })
    }

    /// The current credentials, renewed if they have expired.
    pub(crate) async fn credentials(&self) -> Result<Credentials, Fault> {
        let mut credentials = self.credentials.lock().await;
        if credentials.expired() {
            *credentials = Credentials::obtain(&self.target).await.map_err(|error| {
                self.fault(FaultCause::Unauthorized, format!("the credentials ran out and cannot be renewed: {error}"))
            })?;
        }
        Ok(credentials.clone())
    }

    /// The load balancer that we have recognised from a response, if any.
    pub(crate) fn balancer(&self) -> Option<BalancerKind> {
        self.balancer.get().copied()
    }

    /// A fault with the usual fix for its cause, including the settings of the load balancer that was recognised.
    pub(crate) fn fault(&self, cause: FaultCause, message: impl AsRef<str>) -> Fault {
        Fault::new(cause, message, self.balancer())
    }

    /// Gives `step` the client's timeout. `awaited` completes "waited 30s for".
    pub(crate) async fn with_timeout<T>(
        &self,
        awaited: &str,
        step: impl Future<Output = Result<T, Fault>>,
    ) -> Result<T, Fault> {
        tokio::time::timeout(self.timeout, step).await.unwrap_or_else(|_| Err(self.timed_out(awaited)))
    }

    pub(crate) fn timed_out(&self, awaited: &str) -> Fault {
        self.fault(FaultCause::Stalled, format!("waited {} for {awaited}", humantime::format_duration(self.timeout)))
    }
}
