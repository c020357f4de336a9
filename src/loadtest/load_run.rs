//! What the tasks of one run share, and what a series of runs shares.

use std::sync::{Arc, LazyLock};
use std::time::Duration;

use tokio::sync::OnceCell;
use tokio_util::sync::CancellationToken;

use super::plan::LoadPlan;
use super::recorder::Recorder;
use crate::client::{Fault, KubeClient, PodContainer};

/// Timers fire up to this late, which would pass for latency. So work starts this early, and its clock starts
/// when it does or when it was due, whichever is first.
pub(crate) const TIMER_SLACK: Duration = Duration::from_millis(2);

/// Many generators with few streams each would otherwise all load the first pods of the list.
static FIRST_POD: LazyLock<u64> = LazyLock::new(|| fastrand::u32(..).into());

/// A server, and the containers behind it.
pub(crate) struct LoadTarget {
    pub client: Arc<KubeClient>,
    containers: OnceCell<Vec<PodContainer>>,
}

#[derive(Clone, Default)]
pub(crate) struct Interrupts {
    /// Ends the load, and lets the streams close.
    pub graceful: CancellationToken,
    /// Ends the wait for them.
    pub abrupt: CancellationToken,
}

pub(crate) struct LoadRun {
    pub client: Arc<KubeClient>,
    pub plan: LoadPlan,
    pub recorder: Arc<Recorder>,
    pub containers: Vec<PodContainer>,
    pub ending: CancellationToken,
}

impl LoadTarget {
    pub(crate) fn new(client: KubeClient) -> Self {
        Self { client: Arc::new(client), containers: OnceCell::new() }
    }

    /// Looks them up once, so that each run of a series has the same.
    pub(super) async fn containers(&self, plan: &LoadPlan) -> Result<Vec<PodContainer>, Fault> {
        let container = plan.container.as_deref();
        let look_up = async || match (&plan.pod, &plan.selector) {
            (Some(pod), _) => Ok(vec![self.client.find_pod(pod, container).await?]),
            (None, selector) => self.client.select_pods(selector.as_deref().unwrap_or(""), container).await,
        };
        self.containers.get_or_try_init(look_up).await.cloned()
    }
}

impl LoadRun {
    pub(crate) fn container(&self, stream: u64) -> &PodContainer {
        &self.containers[((*FIRST_POD + stream) % self.containers.len() as u64) as usize]
    }

    pub(crate) fn end(&self) {
        self.recorder.stop_measuring();
        self.ending.cancel();
    }
}
