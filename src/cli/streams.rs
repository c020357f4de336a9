//! `apilb streams` and `close`, which list the open execs, attaches and port-forwards, and end one.

use serde_json::json;

use super::Exit;
use super::control::ProcessArgs;
use super::status::TableText;
use crate::server::control::ControlRequest;
use crate::server::overview;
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

pub(crate) fn list(args: &StreamsArgs) -> Exit {
    let listed = args.target.call(&ControlRequest::Streams { backend: args.backend.clone() });
    let shown = listed.map(|mut list: StreamList| {
        list.streams.retain(|stream| args.selects(stream));
        let table = TableText(&overview::pod_streams(&list.streams)).to_string();
        let text = if list.streams.is_empty() { "No such exec, attach or port-forward is open." } else { &table };
        args.target.warn(&list.warnings);
        args.target.report(json!(list), text.trim_end());
    });
    shown.err().unwrap_or(Exit::Success)
}

pub(crate) fn close(CloseArgs { id, target }: &CloseArgs) -> Exit {
    let closed = target.call(&ControlRequest::Close { id: *id });
    let shown = closed.map(|stream: PodStreamReport| target.report(json!(stream), &format!("closed {stream}")));
    shown.err().unwrap_or(Exit::Success)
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
