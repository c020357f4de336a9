//! `apilb reload`, `handover`, `drain` and `undrain`, which operate a running process through its control socket.

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use serde::Deserialize;
use serde::de::{DeserializeOwned, IgnoredAny};
use serde_json::json;

use super::{Exit, output};
use crate::config::{Config, DEFAULT_FILE, DEFAULT_SOCKET};
use crate::server::control::{self, BackendUsage, ControlRequest};
use crate::server::status::{PoolReport, StatusReport};
use crate::text::List;

/// `apilb streams` lists them all.
const MAX_NAMED_STREAMS: usize = 10;

/// Which process to ask.
#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("process").args(["socket", "config"]))]
pub(crate) struct ProcessArgs {
    /// The process's control socket [default: the one in /etc/apilb/apilb.toml, or /run/apilb/apilb.sock]
    #[arg(long, value_name = "PATH")]
    socket: Option<PathBuf>,
    /// The process's configuration file, which names the socket
    #[arg(long, short, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Print the result as JSON
    #[arg(long)]
    pub json: bool,
}

#[derive(clap::Args)]
pub(crate) struct HandoverArgs {
    #[command(flatten)]
    target: ProcessArgs,
    /// The binary to start [default: whatever is now at the path that the process was started by]
    #[arg(long, value_name = "PATH")]
    binary: Option<PathBuf>,
}

#[derive(clap::Args)]
pub(crate) struct BackendArgs {
    /// The backend as configured, or one of its addresses; after its pool's name where there are several pools
    #[arg(value_name = "[POOL/]ADDRESS")]
    backend: String,
    #[command(flatten)]
    target: ProcessArgs,
}

#[derive(clap::Args)]
pub(crate) struct DrainArgs {
    #[command(flatten)]
    backend: BackendArgs,
    /// Return only when the backend is empty
    #[arg(long)]
    wait: bool,
    /// Wait, but fail after this long; the backend stays drained [default with --wait: 5m]
    #[arg(long, value_name = "DURATION", value_parser = humantime::parse_duration)]
    timeout: Option<Duration>,
    /// Wait, and at the timeout close the execs, attaches and port-forwards that are left
    #[arg(long)]
    close: bool,
}

pub(crate) fn reload(target: &ProcessArgs) -> Exit {
    finish(target.call(&ControlRequest::Reload).map(|warnings: Vec<String>| {
        target.warn(&warnings);
        target.report(json!({ "reloaded": true, "warnings": warnings }), "reloaded");
    }))
}

pub(crate) fn handover(HandoverArgs { target, binary }: HandoverArgs) -> Exit {
    let binary = binary.map(|path| std::path::absolute(&path).unwrap_or(path));
    finish(target.call(&ControlRequest::Handover { binary }).and_then(|pid: u32| {
        // The handover has succeeded even if the new process has another socket, or a status that we cannot read.
        let status = control::call::<StatusReport>(&target.socket()?, &ControlRequest::Status);
        let warnings: Vec<_> = status.iter().flat_map(|status| &status.pools).filter_map(PoolReport::outage).collect();
        target.warn(&warnings);
        let text = format!("process {pid} serves now; the old one finishes its streams");
        target.report(json!({ "pid": pid, "warnings": warnings }), &text);
        Ok(())
    }))
}

pub(crate) fn drain(args: &DrainArgs) -> Exit {
    let DrainArgs { backend, wait, timeout, close } = args;
    let timeout = timeout.or((*wait || *close).then_some(Duration::from_secs(300)));
    let drain = || {
        let backend = backend.choose()?;
        let (started, mut usage, mut last_progress) = (Instant::now(), backend.ask(Some(true))?, String::new());
        if !usage.pool_ready {
            eprintln!("warning: no other backend of pool {} is ready", backend.pool);
        }
        while usage.open > 0 && usage.drained && timeout.is_some_and(|timeout| started.elapsed() < timeout) {
            let progress = describe(&usage);
            if std::mem::replace(&mut last_progress, progress.clone()) != progress {
                eprintln!("waiting: {progress}");
            }
            std::thread::sleep(Duration::from_millis(500));
            usage = backend.ask(None)?;
        }
        if *close && usage.drained {
            for stream in &usage.pod_streams {
                // One that has ended meanwhile is no failure, and one that stays is counted below.
                let request = ControlRequest::Close { id: stream.id };
                if control::call::<IgnoredAny>(&backend.target.socket()?, &request).is_ok() {
                    eprintln!("closed {stream}");
                }
            }
            usage = backend.ask(None)?;
        }
        let state = match (usage.drained, usage.open) {
            (false, _) => "was undrained meanwhile",
            (true, 0) => "is drained",
            (true, _) => "takes no new work",
        };
        backend.target.report(json!(usage), &format!("{} {state}: {}", backend.name(), describe(&usage)));
        match timeout {
            Some(_) if usage.open > 0 => Err(backend.target.fail(&format!("{} did not empty in time", backend.name()))),
            _ => Ok(()),
        }
    };
    finish(drain())
}

pub(crate) fn undrain(args: &BackendArgs) -> Exit {
    finish(args.choose().and_then(|backend| {
        let (usage, name) = (backend.ask(Some(false))?, backend.name());
        if usage.drained {
            return Err(args
                .target
                .fail(&format!("{name} has `drain = true` in the file\nfix: remove that, and reload")));
        }
        args.target.report(json!(usage), &format!("{name} is no longer drained"));
        Ok(())
    }))
}

fn describe(usage: &BackendUsage) -> String {
    let holders = usage.holders.iter().map(|client| {
        let user = client.user.as_ref().map(|user| format!(" as {user:?}")).unwrap_or_default();
        format!("\n  {} {} from {}{user}", client.count, client.kind.as_str(), client.client)
    });
    let pods = usage.pod_streams.iter().take(MAX_NAMED_STREAMS).map(|stream| format!("\n  {stream}"));
    if usage.open == 0 {
        "it is empty".into()
    } else {
        format!("{} still open{}", usage.open, holders.chain(pods).collect::<String>())
    }
}

fn finish(result: Result<(), Exit>) -> Exit {
    result.err().unwrap_or(Exit::Success)
}

impl ProcessArgs {
    /// Prints any error, and returns the exit code for it.
    pub(super) fn call<T: DeserializeOwned>(&self, request: &ControlRequest) -> Result<T, Exit> {
        control::call(&self.socket()?, request).map_err(|error| {
            if self.json {
                output(format_args!("{}\n", json!({ "error": error })));
            }
            self.fail(&error)
        })
    }

    pub(super) fn socket(&self) -> Result<PathBuf, Exit> {
        let usage = |message: &dyn std::fmt::Display| {
            eprintln!("{message}");
            Exit::Usage
        };
        let socket = match &self.config {
            Some(path) => Config::control_socket_of(path).map_err(|errors| usage(&errors))?,
            None => Some(self.socket.clone().unwrap_or_else(default_socket)),
        };
        socket.ok_or_else(|| {
            usage(&"error: the file sets no control_socket\nfix: add one, and restart apilb; SIGHUP reloads without it")
        })
    }

    /// With `--json`, warnings are part of the result instead.
    pub(super) fn warn(&self, warnings: &[String]) {
        if !self.json {
            warnings.iter().for_each(|warning| eprintln!("warning: {warning}"));
        }
    }

    fn fail(&self, message: &str) -> Exit {
        eprintln!("error: {}", message.strip_prefix("error: ").unwrap_or(message));
        Exit::Failed
    }

    pub(super) fn report(&self, json: serde_json::Value, text: &str) {
        if self.json { output(format_args!("{json}\n")) } else { output(format_args!("{text}\n")) }
    }
}

/// The default file may be absent, or closed to this user. An error about the socket then says more.
fn default_socket() -> PathBuf {
    Config::control_socket_of(Path::new(DEFAULT_FILE)).ok().flatten().unwrap_or_else(|| DEFAULT_SOCKET.into())
}

/// A backend whose pool is known.
struct ChosenBackend<'a> {
    target: &'a ProcessArgs,
    pool: String,
    address: &'a str,
}

impl BackendArgs {
    fn choose(&self) -> Result<ChosenBackend<'_>, Exit> {
        let Self { backend, target } = self;
        // The slashes of `https://` name no pool.
        if let Some((pool, address)) = backend.split_once('/').filter(|(_, address)| !address.starts_with('/')) {
            return Ok(ChosenBackend { target, pool: pool.into(), address });
        }
        let PoolNames { pools } = target.call(&ControlRequest::Status)?;
        match &pools.into_iter().map(|pool| pool.name).collect::<Vec<_>>()[..] {
            [pool] => Ok(ChosenBackend { target, pool: pool.clone(), address: backend }),
            names => {
                eprintln!("error: there are several pools: {}\nfix: name one, as in POOL/{backend}", List(names));
                Err(Exit::Usage)
            }
        }
    }
}

/// The part of a status that every version gives.
#[derive(Deserialize)]
struct PoolNames {
    pools: Vec<PoolName>,
}

#[derive(Deserialize)]
struct PoolName {
    name: String,
}

impl ChosenBackend<'_> {
    fn ask(&self, drained: Option<bool>) -> Result<BackendUsage, Exit> {
        self.target.call(&ControlRequest::Backend { pool: self.pool.clone(), backend: self.address.into(), drained })
    }

    fn name(&self) -> String {
        format!("{}/{}", self.pool, self.address)
    }
}
