//! A small Kubernetes client for `doctor` and `loadtest`: kubeconfig, requests, exec and port-forward.
//!
//! Each request has a connection of its own and is never retried, since either would hide what the path does.

mod answer;
mod credentials;
mod dial;
mod exec;
mod fault;
mod forward;
mod kubeconfig;
mod pods;
mod proxy;
mod request;
mod session;
mod wire;

use std::sync::OnceLock;
use std::time::Duration;

pub use answer::Answer;
pub use exec::{Exec, Protocol};
pub use fault::{Balancer, Cause, Fault, printable};
pub use forward::{Forward, Page};
pub use kubeconfig::{Choice, Error, Target};
pub use pods::{Container, escape};

use credentials::Credentials;

pub struct Client {
    pub target: Target,
    /// The longest wait for any one step.
    pub timeout: Duration,
    credentials: tokio::sync::Mutex<Credentials>,
    balancer: OnceLock<Balancer>,
}

impl Client {
    /// Reads the kubeconfig and runs its credential plugin, if it has one. Nothing is sent yet.
    pub async fn new(choice: &Choice, timeout: Duration) -> Result<Self, Error> {
        let target = Target::load(choice)?;
        let credentials = Credentials::obtain(&target).await?.into();
        Ok(Self { target, timeout, credentials, balancer: OnceLock::new() })
    }

    /// The current credentials, renewed if they have run out.
    pub async fn credentials(&self) -> Result<Credentials, Fault> {
        let mut held = self.credentials.lock().await;
        if held.expired() {
            *held = Credentials::obtain(&self.target).await.map_err(|error| {
                self.fault(Cause::Unauthorized, format!("the credentials ran out and cannot be renewed: {error}"))
            })?;
        }
        Ok(held.clone())
    }

    /// The load balancer that an answer has given away, if any.
    pub fn balancer(&self) -> Option<Balancer> {
        self.balancer.get().copied()
    }

    /// A fault with the usual fix for its cause, in the words of this path's load balancer.
    pub fn fault(&self, cause: Cause, message: impl AsRef<str>) -> Fault {
        Fault::new(cause, message, self.balancer())
    }

    /// Gives `step` the client's timeout. `awaited` completes "waited 30s for".
    pub async fn within<T>(&self, awaited: &str, step: impl Future<Output = Result<T, Fault>>) -> Result<T, Fault> {
        tokio::time::timeout(self.timeout, step).await.unwrap_or_else(|_| Err(self.stalled(awaited)))
    }

    pub fn stalled(&self, awaited: &str) -> Fault {
        self.fault(Cause::Stalled, format!("waited {} for {awaited}", humantime::format_duration(self.timeout)))
    }
}
