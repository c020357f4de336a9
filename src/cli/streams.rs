//! `apilb streams` and `close`, which list the open execs, attaches and port-forwards, and end one.

use serde_json::json;

use super::instances::{Outcome, ProcessArgs, answered, ask_each, finish, prefix, to_json};
use super::status::{TableText, merge_tables};
use super::{Exit, output};
use crate::server::control::ControlRequest;
use crate::server::overview::{self, OverviewTable};
use crate::server::streams::StreamList;
use crate::telemetry::pod_streams::{PodStreamId, PodStreamReport};

#[derive(clap::Args)]
pub(crate) struct StreamsArgs {
    /// Only this user's, or those that impersonate this user
    #[arg(long, value_name = "NAME")]
    user: Option<String>,
    /// Only those to this pod
    #[arg(long, value_name = "[NAMESPACE/]NAME")]
    pod: Option<String>,
    /// Only those on this backend
    #[arg(long, value_name = "[POOL/]ADDRESS")]
    backend: Option<String>,
    #[command(flatten)]
    target: ProcessArgs,
}

#[derive(clap::Args)]
pub(crate) struct CloseArgs {
    /// As `apilb streams` lists it
    id: PodStreamId,
    #[command(flatten)]
    target: ProcessArgs,
}

pub(crate) fn list(args: &StreamsArgs) -> Result<(), Exit> {
    let answers = ask_each(&mut args.target.instances()?, |instance| {
        let mut list: StreamList = instance.call(&ControlRequest::Streams { backend: args.backend.clone() })?;
        if let (Some(backend), false) = (&args.backend, list.has_backend) {
            list.warnings.push(format!("there is no backend {backend}; `apilb status` lists them"));
        }
        list.streams.retain(|stream| args.selects(stream));
        Ok(list)
    });
    let mut streams = Vec::new();
    for (host, list) in answered(&answers) {
        for mut stream in list.streams.iter().map(|stream| json!(stream)) {
            stream["host"] = json!(host);
            streams.push(stream);
        }
    }
    if args.target.json {
        output(format_args!("{}\n", to_json(&answers, json!({ "streams": streams }), |list| json!(list))));
    } else if answered(&answers).next().is_some() {
        let mut tables = Vec::new();
        for (host, list) in answered(&answers) {
            list.warnings.iter().for_each(|warning| eprintln!("warning: {}{warning}", prefix(host)));
            let title = format!("{} open stream{}", streams.len(), if streams.len() == 1 { "" } else { "s" });
            tables.push((host, OverviewTable { title, ..overview::pod_streams(&list.streams) }));
        }
        match &merge_tables(tables.iter().map(|(host, table)| (*host, table)))[..] {
            [table] if !table.rows.is_empty() => output(TableText(table)),
            _ if args.user.is_none() && args.pod.is_none() && args.backend.is_none() => {
                output("No exec, attach or port-forward is open.\n");
            }
            _ => output("No such exec, attach or port-forward is open.\n"),
        }
    }
    finish(&answers)
}

/// A stream that is not open is no failure, so that the command can be repeated, and given to all hosts.
pub(crate) fn close(CloseArgs { id, target }: &CloseArgs) -> Result<(), Exit> {
    target.operate(|instance| {
        let closed: Option<PodStreamReport> = instance.call(&ControlRequest::Close { id: *id })?;
        let (mut json, text) = match &closed {
            Some(stream) => (json!(stream), format!("closed {stream}")),
            None => (json!({ "id": id }), format!("no stream {id} is open here; `apilb streams` lists those that are")),
        };
        json["changed"] = json!(closed.is_some());
        Ok(Outcome::new(json, text, Vec::new()))
    })
}

impl StreamsArgs {
    fn selects(&self, PodStreamReport { who, request, .. }: &PodStreamReport) -> bool {
        let is_user = |name: &str| {
            let name = name.strip_prefix("user:").unwrap_or(name);
            who.strip_prefix("user:").unwrap_or(who) == name || request.impersonated.as_deref() == Some(name)
        };
        let is_pod =
            |name: &str| name == request.pod || name.split_once('/') == Some((&request.namespace, &request.pod));
        self.user.as_deref().is_none_or(is_user) && self.pod.as_deref().is_none_or(is_pod)
    }
}
