//! Runs a control command on this host's process, or with `--host` on several at once, and gives one answer.

use std::path::{Path, PathBuf};

use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::ssh::{self, SshSession};
use super::{Exit, output};
use crate::config::{Config, DEFAULT_FILE, DEFAULT_SOCKET};
use crate::server::control::{self, ControlRequest};

/// Which of a host's processes to ask.
#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("process").args(["socket", "config"]))]
pub(crate) struct SocketArgs {
    /// The process's control socket [default: the one in /etc/apilb/apilb.toml, or /run/apilb/apilb.sock]
    #[arg(long, value_name = "PATH")]
    socket: Option<PathBuf>,
    /// The process's configuration file, which names the socket
    #[arg(long, short, value_name = "FILE")]
    config: Option<PathBuf>,
}

/// Which processes to ask.
#[derive(clap::Args)]
pub(crate) struct ProcessArgs {
    #[command(flatten)]
    process: SocketArgs,
    /// Ask on this host over ssh, and not here; repeat it, or use commas, for several. Paths are then theirs
    #[arg(long = "host", short = 'H', value_name = "[USER@]HOST", value_delimiter = ',', value_parser = host)]
    hosts: Vec<String>,
    /// With --host: run apilb there through sudo, which must not need a password
    #[arg(long, requires = "hosts")]
    sudo: bool,
    /// Print the result as JSON
    #[arg(long)]
    pub json: bool,
}

/// One running process.
pub(super) struct Instance {
    /// Absent for this host's.
    pub host: Option<String>,
    link: Link,
}

enum Link {
    Socket(PathBuf),
    /// The bridge's command, and its session once that is open.
    Ssh(Vec<String>, Option<SshSession>),
}

/// What a command did on one instance.
pub(super) struct Outcome {
    /// An object.
    pub json: Value,
    pub text: String,
    pub warnings: Vec<String>,
    /// Why the command fails, although it has a result to show.
    pub failure: Option<String>,
}

pub(super) struct Failure {
    pub message: String,
    pub exit: Exit,
}

/// An instance's host, which is absent for this one's, and its result.
pub(super) type Answer<T> = (Option<String>, Result<T, Failure>);

impl From<String> for Failure {
    fn from(message: String) -> Self {
        Self { message, exit: Exit::Failed }
    }
}

impl Outcome {
    pub(super) fn new(mut json: Value, text: String, warnings: Vec<String>) -> Self {
        json["warnings"] = json!(warnings);
        Self { json, text, warnings, failure: None }
    }
}

impl Instance {
    pub(super) fn call<T: DeserializeOwned>(&mut self, request: &ControlRequest) -> Result<T, String> {
        let session = match &mut self.link {
            Link::Socket(socket) => return control::call(socket, request),
            Link::Ssh(_, Some(session)) => session,
            Link::Ssh(bridge, none) => none.insert(SshSession::open(self.host.as_deref().unwrap_or_default(), bridge)?),
        };
        serde_json::from_value(session.call(request)?).map_err(|error| format!("no readable answer: {error}"))
    }

    /// Tells of progress, on standard error.
    pub(super) fn say(&self, text: &str) {
        eprintln!("{}{text}", prefix(&self.host));
    }
}

/// Starts each line that is about one of several hosts.
pub(super) fn prefix(host: &Option<String>) -> String {
    host.as_ref().map(|host| format!("{host}: ")).unwrap_or_default()
}

/// Runs `job` on all instances at once.
pub(super) fn ask_each<T: Send>(
    instances: &mut [Instance],
    job: impl Fn(&mut Instance) -> Result<T, Failure> + Sync,
) -> Vec<Answer<T>> {
    std::thread::scope(|scope| {
        let threads = instances.iter_mut().map(|instance| scope.spawn(|| (instance.host.clone(), job(instance))));
        let join = |thread: std::thread::ScopedJoinHandle<'_, _>| {
            thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        };
        threads.collect::<Vec<_>>().into_iter().map(join).collect()
    })
}

/// The instances that answered, each with its host.
pub(super) fn answered<T>(answers: &[Answer<T>]) -> impl Iterator<Item = (&Option<String>, &T)> {
    answers.iter().filter_map(|(host, result)| Some((host, result.as_ref().ok()?)))
}

impl ProcessArgs {
    pub(super) fn is_remote(&self) -> bool {
        !self.hosts.is_empty()
    }

    pub(super) fn instances(&self) -> Result<Vec<Instance>, Exit> {
        if !self.is_remote() {
            return Ok(vec![Instance { host: None, link: Link::Socket(self.process.socket()?) }]);
        }
        let sudo = if self.sudo { &["sudo", "-n"][..] } else { &[] };
        let mut bridge: Vec<_> = sudo.iter().chain(&["apilb", "bridge"]).map(ToString::to_string).collect();
        let paths = [("socket", &self.process.socket), ("config", &self.process.config)];
        bridge.extend(paths.iter().filter_map(|(flag, path)| Some(format!("--{flag}={}", path.as_ref()?.display()))));
        let hosts = self.hosts.iter().enumerate().filter(|(index, host)| !self.hosts[..*index].contains(host));
        Ok(hosts
            .map(|(_, host)| Instance { host: Some(host.clone()), link: Link::Ssh(bridge.clone(), None) })
            .collect())
    }

    /// Runs a command that changes something, and prints what it did on each instance.
    pub(super) fn operate(&self, job: impl Fn(&mut Instance) -> Result<Outcome, Failure> + Sync) -> Result<(), Exit> {
        let answers = ask_each(&mut self.instances()?, job);
        for (host, outcome) in answered(&answers).filter(|_| !self.json) {
            outcome.warnings.iter().for_each(|warning| eprintln!("warning: {}{warning}", prefix(host)));
            output(format_args!("{}{}\n", prefix(host), outcome.text));
        }
        if self.json {
            let changed = answered(&answers).any(|(_, outcome)| outcome.json["changed"] == true);
            let entry = |Outcome { json, failure, .. }: &Outcome| {
                let mut json = json.clone();
                failure.iter().for_each(|failure| json["error"] = json!(failure));
                json
            };
            output(format_args!("{}\n", to_json(&answers, json!({ "changed": changed }), entry)));
        }
        let settle = |(host, result): Answer<Outcome>| {
            (host, result.and_then(|outcome| outcome.failure.map_or(Ok(()), |failure| Err(failure.into()))))
        };
        finish(&answers.into_iter().map(settle).collect::<Vec<_>>())
    }
}

/// This host's result as it is. With `--host`, the object `all` with a list `hosts`, each with its result or `error`.
pub(super) fn to_json<T>(answers: &[Answer<T>], mut all: Value, entry: impl Fn(&T) -> Value) -> Value {
    let mut entries = Vec::new();
    for (host, result) in answers {
        let mut entry = result.as_ref().map_or_else(|failure| json!({ "error": failure.message }), &entry);
        let Some(host) = host else { return entry };
        entry.as_object_mut().map(|entry| entry.insert("host".into(), json!(host)));
        entries.push(entry);
    }
    all["hosts"] = entries.into();
    all
}

/// Prints each failure, with its host.
pub(super) fn finish<T>(answers: &[Answer<T>]) -> Result<(), Exit> {
    let mut result = Ok(());
    for (host, Failure { message, exit }) in
        answers.iter().filter_map(|(host, each)| Some((host, each.as_ref().err()?)))
    {
        eprintln!("error: {}{}", prefix(host), message.strip_prefix("error: ").unwrap_or(message));
        result = Err(*exit);
    }
    result
}

/// `apilb bridge`, which `--host` runs on each host.
pub(crate) fn bridge(args: &SocketArgs) -> Result<(), Exit> {
    ssh::bridge(&args.socket()?).map_err(|_| Exit::Failed)
}

fn host(text: &str) -> Result<String, &'static str> {
    let is_usable =
        !text.is_empty() && !text.starts_with('-') && !text.contains(|c: char| c.is_whitespace() || c.is_control());
    if is_usable { Ok(text.into()) } else { Err("write a destination as ssh takes it, such as root@lb1") }
}

impl SocketArgs {
    fn socket(&self) -> Result<PathBuf, Exit> {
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
}

/// The default file may be absent, or closed to this user. An error about the socket then says more.
fn default_socket() -> PathBuf {
    Config::control_socket_of(Path::new(DEFAULT_FILE)).ok().flatten().unwrap_or_else(|| DEFAULT_SOCKET.into())
}
