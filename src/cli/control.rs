//! `apilb reload` and `handover`.

use std::path::PathBuf;

use serde_json::json;

use super::Exit;
use super::instances::{Outcome, ProcessArgs};
use crate::server::control::ControlRequest;
use crate::server::status::{PoolReport, StatusReport};

#[derive(clap::Args)]
pub(crate) struct HandoverArgs {
    #[command(flatten)]
    target: ProcessArgs,
    /// The binary to start [default: whatever is now at the path that the process was started by]
    #[arg(long, value_name = "PATH")]
    binary: Option<PathBuf>,
}

pub(crate) fn reload(target: &ProcessArgs) -> Result<(), Exit> {
    target.operate(|instance| {
        let warnings = instance.call(&ControlRequest::Reload)?;
        let status = instance.call::<serde_json::Value>(&ControlRequest::Status);
        let changed = !status.is_ok_and(|status| status["reload_changed"] == false);
        Ok(Outcome::new(json!({ "reloaded": true, "changed": changed }), "reloaded".into(), warnings))
    })
}

pub(crate) fn handover(HandoverArgs { target, binary }: HandoverArgs) -> Result<(), Exit> {
    let binary = binary.map(|path| std::path::absolute(&path).ok().filter(|_| !target.is_remote()).unwrap_or(path));
    target.operate(|instance| {
        let pid: u32 = instance.call(&ControlRequest::Handover { binary: binary.clone() })?;
        // The handover has succeeded even if the new process has another socket, or a status that we cannot read.
        let status = instance.call::<StatusReport>(&ControlRequest::Status);
        let warnings = status.iter().flat_map(|status| &status.pools).filter_map(PoolReport::outage).collect();
        let text = format!("process {pid} serves now; the old one finishes its streams");
        Ok(Outcome::new(json!({ "pid": pid, "changed": true }), text, warnings))
    })
}
