//! `apilb demo`: the real proxy in front of three stand-in apiservers.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use serde::Serialize;

use super::{Exit, output};
use crate::config::{LogFormat, Mode};
use crate::demo::{Demo, DemoOptions};
use crate::telemetry;

const MAX_FLOOD: Duration = Duration::from_mins(10);

#[derive(clap::Args)]
pub(crate) struct DemoArgs {
    /// The proxy's port on 127.0.0.1 [default: a free one]
    #[arg(long, default_value_t = 0, hide_default_value = true)]
    port: u16,
    /// The admin pages' port on 127.0.0.1 [default: a free one]
    #[arg(long, value_name = "PORT", default_value_t = 0, hide_default_value = true)]
    admin_port: u16,
    /// Relay TLS to the stand-ins, and do not terminate it
    #[arg(long)]
    passthrough: bool,
    /// Have one client flood the stand-ins with large lists, for up to 10m [default: 2m]
    #[arg(long, value_name = "DURATION", num_args = 0..=1, default_missing_value = "2m", value_parser = flood_duration)]
    flood: Option<Duration>,
    /// Restart the stand-ins in turn, for as long as the demo runs
    #[arg(long)]
    restarts: bool,
    /// Print the addresses and files as one line of JSON
    #[arg(long)]
    json: bool,
}

pub(crate) fn run(args: DemoArgs) -> Exit {
    telemetry::log::init(LogFormat::Text, tracing::Level::WARN);
    let mode = if args.passthrough { Mode::Passthrough } else { Mode::Terminate };
    let DemoArgs { port, admin_port, flood, restarts, .. } = args;
    let demo = match Demo::start(DemoOptions { port, admin_port, mode, flood, restarts }) {
        Ok(demo) => demo,
        Err(error) => {
            eprintln!("error: {error}");
            return Exit::Failed;
        }
    };
    let report = DemoReport::of(&demo);
    if args.json {
        output(format_args!("{}\n", serde_json::to_string(&report).expect("the demo's paths are UTF-8")));
    } else {
        output(report.text(mode, flood, restarts));
    }
    demo.wait();
    Exit::Success
}

fn flood_duration(text: &str) -> Result<Duration, String> {
    let duration = humantime::parse_duration(text).map_err(|error| error.to_string())?;
    if duration.is_zero() || duration > MAX_FLOOD {
        return Err(format!("a flood lasts more than 0s, and at most {}", humantime::format_duration(MAX_FLOOD)));
    }
    Ok(duration)
}

#[derive(Serialize)]
struct DemoReport {
    server: String,
    admin: String,
    stand_ins: Vec<SocketAddr>,
    directory: PathBuf,
    kubeconfig: PathBuf,
    config: PathBuf,
    ca: PathBuf,
    token: String,
}

impl DemoReport {
    fn of(demo: &Demo) -> Self {
        Self {
            server: format!("https://{}", demo.address),
            admin: format!("http://{}", demo.admin),
            stand_ins: demo.stand_ins.clone(),
            directory: demo.files.directory().into(),
            kubeconfig: demo.files.kubeconfig(),
            config: demo.files.config(),
            ca: demo.files.ca(),
            token: demo.token.clone(),
        }
    }

    fn text(&self, mode: Mode, flood: Option<Duration>, restarts: bool) -> String {
        let Self { server, admin, .. } = self;
        let stand_ins: Vec<_> = self.stand_ins.iter().map(SocketAddr::to_string).collect();
        let (first, stand_ins) = (&stand_ins[0], stand_ins.join(", "));
        let apilb = word(Path::new(&std::env::args_os().next().unwrap_or_else(|| "apilb".into())));
        let (kubeconfig, config, ca) = (word(&self.kubeconfig), word(&self.config), word(&self.ca));
        let flood = match flood.map(humantime::format_duration) {
            Some(duration) => {
                format!("One client floods the stand-ins for {duration}. To see who: {apilb} top --config {config}")
            }
            None => format!("To see a flood, and who causes it: {apilb} demo --flood"),
        };
        let restarts = if restarts {
            format!(
                "The stand-ins restart in turn. To see a port-forward outlive them, leave the first of these running:

  kubectl port-forward box 18080:8080
  while curl -s 127.0.0.1:18080; do {apilb} streams --config {config}; sleep 2; done
"
            )
        } else {
            format!("To see a port-forward outlive its apiserver: {apilb} demo --restarts")
        };
        let drain = match mode {
            Mode::Terminate => "--wait    # or the backend that has the watch, to see it move",
            Mode::Passthrough => "   # new connections go to the others",
        };
        format!(
            "apilb is in front of three simulated apiservers. The proxy is real; the backends are not Kubernetes.

  server      {server}
  admin page  {admin}
  stand-ins   {stand_ins}
  kubeconfig  {kubeconfig}

In another terminal, try:

  curl -i --cacert {ca} {server}/version
  export KUBECONFIG={kubeconfig}
  kubectl auth whoami
  kubectl get pods
  kubectl exec box -- echo hello
  kubectl create configmap hello --from-literal=from=demo
  kubectl get configmaps --watch
  {apilb} status --config {config}
  {apilb} drain api/{first} --config {config} {drain}
  {apilb} doctor --kubeconfig {kubeconfig}

{restarts}
{flood}
Ctrl-C stops the demo and removes its files.
"
        )
    }
}

/// A path as one word of a shell command.
fn word(path: &Path) -> String {
    let text = path.to_string_lossy();
    if text.chars().all(|c| c.is_ascii_alphanumeric() || "/._-".contains(c)) {
        text.into()
    } else {
        format!("'{}'", text.replace('\'', r"'\''"))
    }
}
