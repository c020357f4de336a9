//! Checks the path to a cluster one step at a time, and says which step is broken. It changes nothing there.

mod check;
mod connection;
mod identity;
mod other_clients;
mod requests;
mod streams;
mod versions;
mod watch;

use std::path::PathBuf;
use std::time::Duration;

use serde::Serialize;

use crate::client::{KubeClient, StreamProtocol};
pub(crate) use check::DoctorCheck;
use check::{CheckFinding, CheckName, CheckStatus};
use other_clients::{ClientRoute, OtherClient};

pub(crate) struct DoctorOptions {
    pub pod: Option<String>,
    pub container: Option<String>,
    pub idle: Option<Duration>,
    pub kubernetes_dir: PathBuf,
}

#[derive(Serialize)]
pub(crate) struct DoctorReport {
    /// No check failed. Warnings do not count.
    pub ok: bool,
    server: String,
    context: String,
    checks: Vec<DoctorCheck>,
    /// They have no part in `ok`. Empty if the cluster was not reached.
    other_clients: Vec<OtherClient>,
}

/// Passes each check to `show` as soon as it is done.
pub(crate) async fn examine(
    client: &KubeClient,
    options: &DoctorOptions,
    show: &mut dyn FnMut(&DoctorCheck),
) -> DoctorReport {
    let mut list = Checklist { checks: Vec::new(), show };
    let mut other_clients = Vec::new();
    if connection::examine(client, &mut list).await && identity::examine(client, &mut list).await {
        if let Some(fault) = versions::mixed(client).await {
            list.add(CheckName::Versions, Ok(CheckFinding::Warn(fault)));
        }
        list.add(CheckName::Watch, watch::arrives_at_once(client, options.pod.as_deref()).await);
        list.add(CheckName::LargeRequest, requests::large_body(client).await);
        list.add(CheckName::LargeHeader, requests::large_header(client).await);
        examine_streams(client, options, &mut list).await;
        other_clients = other_clients::examine(client, &options.kubernetes_dir).await;
    }
    let ok = list.checks.iter().all(|check| check.status != CheckStatus::Fail);
    DoctorReport {
        ok,
        server: client.target.server.to_string(),
        context: client.target.context.clone(),
        checks: list.checks,
        other_clients,
    }
}

async fn examine_streams(client: &KubeClient, options: &DoctorOptions, list: &mut Checklist<'_>) {
    let mut working = Vec::new();
    let mut container = None;
    if let Some(pod) = &options.pod {
        match client.find_pod(pod, options.container.as_deref()).await {
            Ok(found) => container = Some(found),
            Err(fault) => _ = list.add(CheckName::Pod, Err(fault)),
        }
    }
    for (name, protocol) in
        [(CheckName::ExecSpdy, StreamProtocol::Spdy), (CheckName::ExecWebsocket, StreamProtocol::Websocket)]
    {
        match &container {
            Some(container) if list.add(name, streams::echoes(client, container, protocol).await) => {
                working.push((container, protocol));
            }
            Some(_) => {}
            None => {
                list.add(name, Ok(CheckFinding::Skip("needs a running pod that has `cat`: pass --pod".into())));
            }
        }
    }
    list.add(CheckName::HalfClose, streams::half_close(client, &working).await);
    if let Some(quiet) = options.idle {
        let (watch, exec) =
            tokio::join!(watch::survives(client, quiet), streams::survives(client, working.first(), quiet));
        list.add(CheckName::IdleWatch, watch);
        list.add(CheckName::IdleExec, exec);
    }
}

struct Checklist<'a> {
    checks: Vec<DoctorCheck>,
    show: &'a mut dyn FnMut(&DoctorCheck),
}

impl Checklist<'_> {
    /// False if the check failed.
    fn add(&mut self, name: CheckName, result: check::Result) -> bool {
        let check = DoctorCheck::new(name, result);
        (self.show)(&check);
        self.checks.push_mut(check).status != CheckStatus::Fail
    }
}

impl DoctorReport {
    /// A paragraph with an empty line before it, or nothing.
    pub(crate) fn other_clients(&self) -> String {
        if self.other_clients.is_empty() {
            return String::new();
        }
        let mut text = "\nThe cluster's own clients, and whether they pass a load balancer:\n".to_owned();
        text.extend(self.other_clients.iter().map(ToString::to_string));
        if self.other_clients.iter().any(|client| client.route == ClientRoute::Direct) {
            text += "A direct client gets no moved watches and no protection; docs/every-client.md changes that.\n";
        }
        text
    }

    pub(crate) fn verdict(&self) -> String {
        let count = |status| self.checks.iter().filter(|check| check.status == status).count();
        let counts = [(CheckStatus::Ok, "ok"), (CheckStatus::Warn, "with a warning"), (CheckStatus::Fail, "failed")];
        let parts: Vec<_> = counts.iter().map(|(status, word)| format!("{} {word}", count(*status))).collect();
        let reached_end = self.checks.iter().any(|check| check.name == CheckName::HalfClose);
        format!("{}{}", parts.join(", "), if reached_end { "" } else { "; the other checks depend on what failed" })
    }
}
