//! What is left for the operator to do.

use std::net::SocketAddr;

use super::InitOptions;
use super::host::KubeadmHost;
use crate::config::{Config, HostPort};
use crate::k8s::manifest::ApiserverManifest;

/// With these, an apiserver announces its shutdown.
const SHUTDOWN_FLAGS: [(&str, &str); 3] = [
    ("shutdown-delay-duration", "5s"),
    ("shutdown-send-retry-after", "true"),
    ("shutdown-watch-termination-grace-period", "2s"),
];
/// Carries a certificate's UID through termination.
const UID_FLAG: (&str, &str) = ("requestheader-uid-headers", "X-Remote-Uid");
/// An older apiserver refuses to start with that flag.
const UID_FLAG_SINCE: u32 = 33;

pub(super) fn notes(options: &InitOptions, host: &KubeadmHost, config: &Config) -> Vec<String> {
    let mut notes: Vec<_> =
        config.warnings.iter().map(|warning| format!("{}; fix: {}", warning.0.message, warning.0.fix)).collect();
    let ours = &config.listeners[0].addresses;
    if host.is_worker {
        notes.push("this is a worker, which must hold no key, so TLS passes through; see docs/each-node.md".into());
        return notes;
    }
    if host.keys.is_none() {
        let endpoint = match options.virtual_address {
            Some(ip) => SocketAddr::new(ip, ours[0].port()).to_string(),
            None if ours[0].ip().is_unspecified() => format!("ADDRESS:{}", ours[0].port()),
            None => ours[0].to_string(),
        };
        notes.push(format!(
            "{} has no apiserver's keys yet, so TLS passes through. Give kubeadm --control-plane-endpoint {endpoint}, \
             and run this again after `kubeadm init` or `kubeadm join` to terminate",
            host.dir.display()
        ));
    }
    if let Some(endpoint) = host.endpoint.as_ref().filter(|endpoint| ours.iter().all(|own| own.port() != endpoint.port))
    {
        notes.push(format!(
            "admin.conf leads to {endpoint}, and apilb listens on port {}: clients go round apilb until their \
             kubeconfigs, or what serves that address, lead here",
            ours[0].port()
        ));
    }
    let dialled = host.endpoint.iter().map(|endpoint: &HostPort| endpoint.server_name().to_str().into_owned());
    let served = &config.listeners[0].certificates;
    let mut lacking: Vec<_> = dialled.chain(options.virtual_address.map(|ip| ip.to_string())).collect();
    lacking.retain(|name| !served.is_empty() && !served.iter().any(|pair| pair.info.is_for(name)));
    lacking.dedup();
    notes.extend(lacking.iter().map(|name| {
        format!(
            "the apiserver's certificate lacks {name}, so clients that dial it will refuse it; \
             fix: add it to kubeadm's apiServer.certSANs, and issue the certificate again"
        )
    }));
    notes.extend(apiserver_flags(&host.manifest));
    notes
}

fn apiserver_flags(manifest: &ApiserverManifest) -> Option<String> {
    let uid = manifest.minor_version().is_some_and(|minor| minor >= UID_FLAG_SINCE).then_some(UID_FLAG);
    let is_off = |name: &str| matches!(manifest.value(name), None | Some("0" | "0s" | "false"));
    let missing = SHUTDOWN_FLAGS.into_iter().chain(uid).filter(|(name, _)| is_off(name));
    let lines: String =
        missing.map(|(name, value)| format!("\n    - {{ name: {name}, value: \"{value}\" }}")).collect();
    (!lines.is_empty()).then(|| {
        format!(
            "these apiserver flags would help (see docs/deploy.md). In kubeadm's ClusterConfiguration, v1beta4:\n\
             apiServer:\n  extraArgs:{lines}"
        )
    })
}
