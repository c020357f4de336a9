//! Asks a cluster where its apiservers are, and where the `kubernetes` Service leads.

use std::collections::HashMap;
use std::net::SocketAddr;

use serde::Deserialize;

use super::fault::Fault;
use super::kube_client::KubeClient;

const APISERVER_PODS: &str = "/api/v1/namespaces/kube-system/pods?labelSelector=component%3Dkube-apiserver";
const SERVICE_SLICES: &str = "/apis/discovery.k8s.io/v1/namespaces/default/endpointslices?labelSelector=kubernetes.io%2Fservice-name%3Dkubernetes";
const ADVERTISED: &str = "kubeadm.kubernetes.io/kube-apiserver.advertise-address.endpoint";
/// The EndpointSlice that apiservers write their own addresses into.
const RECONCILED_SLICE: &str = "kubernetes";

/// A ready endpoint of the `kubernetes` Service.
pub(crate) struct ServiceEndpoint {
    pub address: SocketAddr,
    /// It is in the slice that apiservers keep, unless they were told not to.
    pub reconciled: bool,
}

#[derive(Deserialize)]
struct ObjectList {
    items: Vec<ListedObject>,
}

/// A Pod or an EndpointSlice.
#[derive(Deserialize)]
struct ListedObject {
    metadata: ListedMeta,
    endpoints: Option<Vec<SliceEndpoint>>,
    ports: Option<Vec<SlicePort>>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct ListedMeta {
    name: String,
    annotations: HashMap<String, String>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct SliceEndpoint {
    addresses: Vec<String>,
    conditions: HashMap<String, Option<bool>>,
}

#[derive(Deserialize)]
struct SlicePort {
    name: Option<String>,
    port: Option<u16>,
}

impl KubeClient {
    /// From kubeadm's static pods, so an apiserver that is down is listed too.
    pub(crate) async fn kubeadm_apiservers(&self) -> Result<Vec<SocketAddr>, Fault> {
        let pods: ObjectList = self.json(&self.get(APISERVER_PODS).await?).await?;
        Ok(pods.items.iter().filter_map(|pod| pod.metadata.annotations.get(ADVERTISED)?.parse().ok()).collect())
    }

    pub(crate) async fn service_endpoints(&self) -> Result<Vec<ServiceEndpoint>, Fault> {
        let slices: ObjectList = self.json(&self.get(SERVICE_SLICES).await?).await?;
        let mut found = Vec::new();
        for slice in slices.items {
            let https = slice.ports.iter().flatten().find(|port| port.name.as_deref() == Some("https"));
            let Some(port) = https.and_then(|port| port.port) else { continue };
            let reconciled = slice.metadata.name == RECONCILED_SLICE;
            let ready =
                slice.endpoints.iter().flatten().filter(|each| each.conditions.get("ready") != Some(&Some(false)));
            let ips = ready.filter_map(|each| each.addresses.first()?.parse().ok());
            found.extend(ips.map(|ip| ServiceEndpoint { address: SocketAddr::new(ip, port), reconciled }));
        }
        Ok(found)
    }
}
