//! Which of the cluster's own clients go round the load balancer, straight to an apiserver.

use std::fmt;
use std::net::SocketAddr;
use std::path::Path;

use serde::Serialize;

use crate::client::{ClusterFlags, KubeClient, ResolvedContext, ServiceEndpoint, printable};
use crate::k8s::manifest::ApiserverManifest;
use crate::text::{self, List};

const COMPONENTS: [(OtherClientName, &str); 3] = [
    (OtherClientName::ControllerManager, "controller-manager.conf"),
    (OtherClientName::Scheduler, "scheduler.conf"),
    (OtherClientName::Kubelet, "kubelet.conf"),
];

#[derive(Serialize)]
pub(crate) struct OtherClient {
    name: OtherClientName,
    pub route: ClientRoute,
    message: String,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
enum OtherClientName {
    ControllerManager,
    Scheduler,
    Kubelet,
    Service,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum ClientRoute {
    /// At least one of its addresses is an apiserver's own.
    Direct,
    Balanced,
    Unknown,
}

/// What is known of the apiservers' own addresses. Each source may be closed to this user.
#[derive(Default)]
struct KnownApiservers {
    addresses: Vec<SocketAddr>,
    ports: Vec<u16>,
}

pub(crate) async fn examine(client: &KubeClient, kubernetes_dir: &Path) -> Vec<OtherClient> {
    let (pods, answering, service) =
        tokio::join!(client.kubeadm_apiservers(), answering_address(client), client.service_endpoints());
    let manifest = text::read(&kubernetes_dir.join(ApiserverManifest::PATH), ApiserverManifest::MAX_BYTES);
    let local = manifest.ok().and_then(|text| ApiserverManifest::parse(&text).ok()?.advertised());
    let endpoints = service.as_deref().unwrap_or_default();
    let apiservers = KnownApiservers::new(pods.into_iter().flatten().chain(local), answering.as_deref(), endpoints);

    let mut found = Vec::new();
    let on_control_plane = COMPONENTS[..2].iter().any(|(_, file)| kubernetes_dir.join(file).exists());
    for (name, file) in COMPONENTS {
        let path = kubernetes_dir.join(file);
        let (route, message) = match (on_control_plane, name) {
            (true, _) => component(client, &path, &apiservers).await.unwrap_or_else(|why| (ClientRoute::Unknown, why)),
            (false, OtherClientName::Kubelet) => continue,
            (false, _) => (ClientRoute::Unknown, format!("no {}: run this on a control-plane host", path.display())),
        };
        found.push(OtherClient { name, route, message: printable(&message) });
    }
    let (route, message) = match &service {
        Ok(endpoints) => apiservers.judge("pods reach", &endpoints.iter().map(|each| each.address).collect::<Vec<_>>()),
        Err(fault) => (ClientRoute::Unknown, format!("cannot list its EndpointSlices: {}", fault.message)),
    };
    found.push(OtherClient { name: OtherClientName::Service, route, message });
    found
}

/// The answering apiserver's `--advertise-address` or `--external-hostname`, with its port.
async fn answering_address(client: &KubeClient) -> Option<String> {
    let versions: serde_json::Value = client.json(&client.get("/api").await.ok()?).await.ok()?;
    versions["serverAddressByClientCIDRs"][0]["serverAddress"].as_str().map(Into::into)
}

async fn component(
    client: &KubeClient,
    path: &Path,
    apiservers: &KnownApiservers,
) -> Result<(ClientRoute, String), String> {
    let flags = ClusterFlags { kubeconfig: Some(path.into()), ..ClusterFlags::default() };
    let server = ResolvedContext::load(&flags).map_err(|error| error.to_string())?.server;
    let lookup = tokio::time::timeout(client.timeout, tokio::net::lookup_host((&*server.host, server.port))).await;
    let addresses = lookup.ok().and_then(Result::ok).ok_or_else(|| format!("{} does not resolve", server.host))?;
    Ok(apiservers.judge(&format!("{} leads to", path.display()), &addresses.collect::<Vec<_>>()))
}

impl KnownApiservers {
    fn new(listed: impl Iterator<Item = SocketAddr>, answering: Option<&str>, service: &[ServiceEndpoint]) -> Self {
        let mut addresses: Vec<_> = listed.chain(answering.and_then(|text| text.parse().ok())).collect();
        let answering_port = answering.and_then(|text| text.rsplit_once(':')?.1.parse::<u16>().ok());
        let ports: Vec<_> = addresses.iter().map(SocketAddr::port).chain(answering_port).collect();
        // With another port in it, the apiservers' own slice has been taken over by hand.
        let advertised = service.iter().filter(|each| each.reconciled && ports.contains(&each.address.port()));
        addresses.extend(advertised.map(|each| each.address));
        Self { addresses, ports }
    }

    /// `subject` starts the message.
    fn judge(&self, subject: &str, addresses: &[SocketAddr]) -> (ClientRoute, String) {
        let (direct, others): (Vec<SocketAddr>, Vec<_>) = addresses.iter().partition(|address| {
            self.addresses.contains(address) || address.ip().is_loopback() && self.ports.contains(&address.port())
        });
        let all = List(addresses);
        match (&direct[..], &others[..]) {
            ([], []) => (ClientRoute::Unknown, "it has no ready endpoint".into()),
            _ if self.ports.is_empty() => {
                (ClientRoute::Unknown, format!("{subject} {all}; the apiservers' addresses are not known"))
            }
            ([], _) => (ClientRoute::Balanced, format!("{subject} {all}, which is no apiserver's own address")),
            ([_], []) => (ClientRoute::Direct, format!("{subject} the apiserver at {all}")),
            (_, []) => (ClientRoute::Direct, format!("{subject} the apiservers at {all}")),
            _ => (
                ClientRoute::Direct,
                format!("{subject} {}, but also an apiserver at {}", List(&others), List(&direct)),
            ),
        }
    }
}

impl fmt::Display for OtherClient {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = match self.name {
            OtherClientName::ControllerManager => "controller manager",
            OtherClientName::Scheduler => "scheduler",
            OtherClientName::Kubelet => "this host's kubelet",
            OtherClientName::Service => "kubernetes Service",
        };
        let route = match self.route {
            ClientRoute::Direct => "direct",
            ClientRoute::Balanced => "balanced",
            ClientRoute::Unknown => "unknown",
        };
        writeln!(f, "{route:8}  {name:19}  {}", self.message)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn route(answering: Option<&str>, service: &[(&str, bool)]) -> ClientRoute {
        let service: Vec<_> = service
            .iter()
            .map(|&(text, reconciled)| ServiceEndpoint { address: text.parse().unwrap(), reconciled })
            .collect();
        let addresses: Vec<_> = service.iter().map(|each| each.address).collect();
        KnownApiservers::new(std::iter::empty(), answering, &service).judge("", &addresses).0
    }

    #[test]
    fn the_service_goes_round_while_any_endpoint_is_an_apiserver() {
        let (own, ours) = (("192.0.2.12:6443", true), ("192.0.2.10:7443", false));
        for answering in [Some("192.0.2.11:6443"), Some("api.example.com:6443")] {
            assert_eq!(route(answering, &[own]), ClientRoute::Direct);
            assert_eq!(route(answering, &[own, ours]), ClientRoute::Direct);
            assert_eq!(route(answering, &[ours]), ClientRoute::Balanced);
            assert_eq!(route(answering, &[("192.0.2.10:6443", false)]), ClientRoute::Balanced);
            assert_eq!(route(answering, &[("192.0.2.10:7443", true)]), ClientRoute::Balanced);
            assert_eq!(route(answering, &[]), ClientRoute::Unknown);
        }
        assert_eq!(route(None, &[own]), ClientRoute::Unknown);
    }
}
