//! What `init` asks of the cluster, as the user of admin.conf: its apiservers, and the role binding.

use std::net::SocketAddr;
use std::time::Duration;

use bytes::Bytes;
use http::{Method, StatusCode};
use serde_json::{Value, json};

use super::InitError;
use super::host::KubeadmHost;
use crate::client::{ClusterFlags, Fault, KubeClient};
use crate::config::HostPort;

const TIMEOUT: Duration = Duration::from_secs(5);
const BINDINGS: &str = "/apis/rbac.authorization.k8s.io/v1/namespaces/kube-system/rolebindings";
const BINDING: &str = "apilb";
const ROLE: &str = "extension-apiserver-authentication-reader";
const USER: &str = "system:apilb";

/// kubeadm's static pods, or else the Service's own endpoints: those may have been pointed at apilb.
pub(super) async fn apiservers(host: &KubeadmHost, known: &[HostPort]) -> Result<Vec<SocketAddr>, String> {
    let client = connect(host, known).await?;
    let pods = client.kubeadm_apiservers().await.map_err(|fault| fault.message)?;
    if !pods.is_empty() {
        return Ok(pods);
    }
    let endpoints = client.service_endpoints().await.map_err(|fault| fault.message)?.into_iter();
    let own = endpoints.filter(|each| each.reconciled && each.address.port() == host.manifest.secure_port());
    Ok(own.map(|each| each.address).collect())
}

/// Tries the apiservers themselves before the endpoint, which may be an apilb that does not run yet.
pub(super) async fn connect(host: &KubeadmHost, backends: &[HostPort]) -> Result<KubeClient, String> {
    let name = host.keys.as_ref().and_then(|keys| keys.server_name());
    let direct = host.manifest.advertised().map(HostPort::from).into_iter().chain(backends.iter().cloned());
    let mut problems = Vec::new();
    for server in direct.map(Some).chain([None]) {
        let flags = ClusterFlags {
            kubeconfig: Some(host.admin_conf()),
            tls_server_name: server.as_ref().and(name).map(Into::into),
            server: server.iter().map(|server| format!("https://{server}")).collect(),
            ..ClusterFlags::default()
        };
        let client = KubeClient::new(&flags, TIMEOUT).await.map_err(|error| error.to_string())?;
        match client.get("/readyz").await {
            Ok(response) if response.status.is_success() => return Ok(client),
            Ok(response) => problems.push(format!("{} answers {} on /readyz", client.target.server, response.status)),
            Err(fault) => problems.push(fault.message),
        }
    }
    problems.dedup();
    Err(problems.join("; "))
}

/// Lets apilb read which identity headers the apiservers believe. False if it may already.
pub(super) async fn bind_role(client: &KubeClient, is_dry_run: bool) -> Result<bool, InitError> {
    let failed = |fault: Fault| InitError::new(format!("cannot make the role binding: {}", fault.message), fault.fix);
    let path = format!("{BINDINGS}/{BINDING}");
    let mut response = client.get(&path).await.map_err(failed)?;
    if response.status == StatusCode::NOT_FOUND {
        let binding = json!({
            "apiVersion": "rbac.authorization.k8s.io/v1",
            "kind": "RoleBinding",
            "metadata": {"name": BINDING},
            "roleRef": {"apiGroup": "rbac.authorization.k8s.io", "kind": "Role", "name": ROLE},
            "subjects": [{"apiGroup": "rbac.authorization.k8s.io", "kind": "User", "name": USER}],
        });
        let target = if is_dry_run { format!("{BINDINGS}?dryRun=All") } else { BINDINGS.to_owned() };
        let created = client.post(&target, binding.to_string()).await.map_err(failed)?;
        // A conflict means that another host has just made it.
        if created.status != StatusCode::CONFLICT {
            return client.json::<Value>(&created).await.map(|_| true).map_err(failed);
        }
        response = client.get(&path).await.map_err(failed)?;
    }
    let binding: Value = client.json(&response).await.map_err(failed)?;
    let mut subjects = binding["subjects"].as_array().into_iter().flatten();
    if binding["roleRef"]["name"] == ROLE
        && subjects.any(|subject| subject["kind"] == "User" && subject["name"] == USER)
    {
        return Ok(false);
    }
    let problem = format!("the role binding kube-system/{BINDING} exists, but does not give {USER} the role {ROLE}");
    Err(InitError::new(problem, "fix it or delete it, and run this again"))
}

pub(super) async fn unbind_role(client: &KubeClient) -> Result<(), String> {
    let deleted = async {
        let response = client.call(Method::DELETE, &format!("{BINDINGS}/{BINDING}"), &[], Bytes::new()).await?;
        client.json::<Value>(&response).await.map(drop)
    };
    deleted.await.map_err(|fault| format!("cannot delete the role binding kube-system/{BINDING}: {}", fault.message))
}
