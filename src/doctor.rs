//! Walks the path to a cluster one step at a time, and says which step is broken. It changes nothing there.

mod check;
mod connection;
mod identity;
mod requests;
mod streams;
mod watch;

use std::time::Duration;

use serde::Serialize;

use crate::client::{Client, Protocol};
pub use check::Check;
use check::{Finding, Name, Status};

pub struct Options {
    pub pod: Option<String>,
    pub container: Option<String>,
    pub idle: Option<Duration>,
}

#[derive(Serialize)]
pub struct Report {
    /// No check failed. Warnings do not count.
    pub ok: bool,
    server: String,
    context: String,
    checks: Vec<Check>,
}

/// Gives each check to `show` as soon as it is done.
pub async fn examine(client: &Client, options: &Options, show: &mut dyn FnMut(&Check)) -> Report {
    let mut list = Checklist { checks: Vec::new(), show };
    if connection::examine(client, &mut list).await.is_some() && identity::examine(client, &mut list).await {
        list.add(Name::Watch, watch::arrives_at_once(client, options.pod.as_deref()).await);
        list.add(Name::LargeRequest, requests::large_body(client).await);
        list.add(Name::LargeHeader, requests::large_header(client).await);
        examine_streams(client, options, &mut list).await;
    }
    let ok = list.checks.iter().all(|check| check.status != Status::Fail);
    Report { ok, server: client.target.server.to_string(), context: client.target.context.clone(), checks: list.checks }
}

async fn examine_streams(client: &Client, options: &Options, list: &mut Checklist<'_>) {
    let mut working = Vec::new();
    let mut container = None;
    if let Some(pod) = &options.pod {
        match client.find_pod(pod, options.container.as_deref()).await {
            Ok(found) => container = Some(found),
            Err(fault) => drop(list.add(Name::Pod, Err(fault))),
        }
    }
    for (name, protocol) in [(Name::ExecSpdy, Protocol::Spdy), (Name::ExecWebsocket, Protocol::Websocket)] {
        match &container {
            Some(container) if list.add(name, streams::echoes(client, container, protocol).await) => {
                working.push((container, protocol));
            }
            Some(_) => {}
            None => drop(list.add(name, Ok(Finding::Skip("needs a running pod that has `cat`: pass --pod".into())))),
        }
    }
    list.add(Name::HalfClose, streams::half_close(client, &working).await);
    if let Some(quiet) = options.idle {
        let (watch, exec) =
            tokio::join!(watch::survives(client, quiet), streams::survives(client, working.first(), quiet));
        list.add(Name::IdleWatch, watch);
        list.add(Name::IdleExec, exec);
    }
}

struct Checklist<'a> {
    checks: Vec<Check>,
    show: &'a mut dyn FnMut(&Check),
}

impl Checklist<'_> {
    /// False if the check failed.
    fn add(&mut self, name: Name, result: check::Result) -> bool {
        let check = Check::new(name, result);
        (self.show)(&check);
        self.checks.push_mut(check).status != Status::Fail
    }
}

impl Report {
    pub fn verdict(&self) -> String {
        let count = |status| self.checks.iter().filter(|check| check.status == status).count();
        let counts = [(Status::Ok, "ok"), (Status::Warn, "with a warning"), (Status::Fail, "failed")];
        let parts: Vec<_> = counts.iter().map(|(status, word)| format!("{} {word}", count(*status))).collect();
        let reached_end = self.checks.iter().any(|check| check.name == Name::HalfClose);
        format!("{}{}", parts.join(", "), if reached_end { "" } else { "; the other checks depend on what failed" })
    }
}
