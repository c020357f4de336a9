//! Finds the containers to exec into, choosing as kubectl does.

use std::collections::HashMap;

use http::StatusCode;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde::Deserialize;

use super::{Cause, Client, Fault};

const RESERVED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_');
/// One page of a list; more pods than this spread a load no better.
const MAX_PODS: usize = 500;

#[derive(Clone)]
pub struct Container {
    pub pod: String,
    /// None leaves the choice to the apiserver.
    pub name: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Pod {
    metadata: Metadata,
    spec: Spec,
    status: Status,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Metadata {
    name: String,
    annotations: HashMap<String, String>,
    deletion_timestamp: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Spec {
    containers: Vec<Metadata>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Status {
    phase: Option<String>,
}

#[derive(Deserialize)]
struct List {
    items: Vec<Pod>,
}

impl Client {
    pub async fn find_pod(&self, pod: &str, container: Option<&str>) -> Result<Container, Fault> {
        let answer = self.get(&self.pod_path(pod)).await?;
        let namespace = &self.target.namespace;
        let found = match answer.status {
            // A user may be allowed to exec into a pod without being allowed to read it.
            StatusCode::FORBIDDEN => Pod::default(),
            StatusCode::NOT_FOUND if answer.status_message().is_some() => {
                return Err(self.fault(Cause::NoPod, format!("pod {pod:?} was not found in namespace {namespace:?}")));
            }
            _ => self.json(&answer).await?,
        };
        match &found.status.phase {
            Some(phase) if phase != "Running" => {
                Err(self.fault(Cause::NoPod, format!("pod {pod:?} is {phase}, not Running")))
            }
            _ => Ok(Container { pod: pod.into(), name: found.choose(container) }),
        }
    }

    /// The running pods that have these labels: at least one.
    pub async fn select_pods(&self, selector: &str, container: Option<&str>) -> Result<Vec<Container>, Fault> {
        let path = format!("{}?labelSelector={}&limit={MAX_PODS}", self.pods_path(), escape(selector));
        let list: List = self.json(&self.get(&path).await?).await?;
        let running: Vec<_> = (list.items.into_iter())
            .filter(|pod| pod.status.phase.as_deref() == Some("Running") && pod.metadata.deletion_timestamp.is_none())
            .map(|pod| Container { name: pod.choose(container), pod: pod.metadata.name })
            .collect();
        if running.is_empty() {
            let message = format!("no running pod in namespace {:?} matches {selector:?}", self.target.namespace);
            return Err(self.fault(Cause::NoPod, message));
        }
        Ok(running)
    }

    pub fn pods_path(&self) -> String {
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

pub fn escape(text: &str) -> impl std::fmt::Display {
    utf8_percent_encode(text, RESERVED)
}
