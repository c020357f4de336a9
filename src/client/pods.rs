//! Finds the containers to exec into, choosing as kubectl's `FindOrDefaultContainerByName` does.

use std::collections::HashMap;

use http::StatusCode;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde::Deserialize;

use super::fault::{Fault, FaultCause};
use super::kube_client::KubeClient;

const RESERVED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_');
/// One page of a list; more pods than this spread a load no better.
const MAX_PODS: usize = 500;

#[derive(Clone)]
pub(crate) struct PodContainer {
    pub pod: String,
    /// None leaves the choice to the apiserver.
    pub name: Option<String>,
    /// None if the user may not read the pod.
    pub node: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Pod {
    metadata: PodMeta,
    spec: PodSpec,
    status: PodStatus,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct PodMeta {
    name: String,
    annotations: HashMap<String, String>,
    deletion_timestamp: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct PodSpec {
    node_name: Option<String>,
    containers: Vec<PodMeta>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct PodStatus {
    phase: Option<String>,
}

#[derive(Deserialize)]
struct PodList {
    items: Vec<Pod>,
}

impl KubeClient {
    pub(crate) async fn find_pod(&self, pod: &str, container: Option<&str>) -> Result<PodContainer, Fault> {
        let response = self.get(&self.pod_path(pod)).await?;
        let namespace = &self.target.namespace;
        let found = match response.status {
            // A user may be allowed to exec into a pod without being allowed to read it.
            StatusCode::FORBIDDEN => Pod::default(),
            StatusCode::NOT_FOUND if response.status_message().is_some() => {
                return Err(
                    self.fault(FaultCause::NoPod, format!("pod {pod:?} was not found in namespace {namespace:?}"))
                );
            }
            _ => self.json(&response).await?,
        };
        match &found.status.phase {
            Some(phase) if phase != "Running" => {
                Err(self.fault(FaultCause::NoPod, format!("pod {pod:?} is {phase}, not Running")))
            }
            _ => Ok(PodContainer { pod: pod.into(), name: found.choose(container), node: found.spec.node_name }),
        }
    }

    /// The running pods that have these labels: at least one.
    pub(crate) async fn select_pods(
        &self,
        selector: &str,
        container: Option<&str>,
    ) -> Result<Vec<PodContainer>, Fault> {
        let (pods, labels) = (self.pods_path(), escape(selector));
        let path = format!("{pods}?labelSelector={labels}&fieldSelector=status.phase%3DRunning&limit={MAX_PODS}");
        let list: PodList = self.json(&self.get(&path).await?).await?;
        let running: Vec<_> = (list.items.into_iter())
            .filter(|pod| pod.status.phase.as_deref() == Some("Running") && pod.metadata.deletion_timestamp.is_none())
            .map(|pod| PodContainer { name: pod.choose(container), pod: pod.metadata.name, node: pod.spec.node_name })
            .collect();
        if running.is_empty() {
            let message = format!("no running pod in namespace {:?} matches {selector:?}", self.target.namespace);
            return Err(self.fault(FaultCause::NoPod, message));
        }
        Ok(running)
    }

    pub(crate) fn pods_path(&self) -> String {
        format!("/api/v1/namespaces/{}/pods", escape(&self.target.namespace))
    }

    pub(super) fn pod_path(&self, pod: &str) -> String {
        format!("{}/{}", self.pods_path(), escape(pod))
    }
}

impl Pod {
    fn choose(&self, wanted: Option<&str>) -> Option<String> {
        let names = || self.spec.containers.iter().map(|container| &*container.name);
        let marked = self.metadata.annotations.get("kubectl.kubernetes.io/default-container");
        let marked = names().find(|name| Some(*name) == marked.map(String::as_str));
        wanted.or(marked).or(names().next()).map(Into::into)
    }
}

pub(crate) fn escape(text: &str) -> impl std::fmt::Display {
    utf8_percent_encode(text, RESERVED)
}
