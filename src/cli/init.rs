//! `apilb init kubeadm`, and `apilb follow-keys`, which the service that it starts runs.

use std::net::IpAddr;
use std::path::PathBuf;
use std::time::Duration;

use super::check::live::{self, CheckOutcome, CheckTopic, CheckedBackend, LiveCheck};
use super::{Exit, output};
use crate::config::{Config, HostPort};
use crate::init::{self, InitError, InitOptions};
use crate::text::List;

/// How long the apiservers get to learn of a role binding that has just been made.
const RBAC_DELAY: Duration = Duration::from_secs(1);

#[derive(clap::Args)]
pub(crate) struct InitArgs {
    /// What made the cluster, or will
    #[arg(value_enum)]
    installer: ClusterInstaller,
    /// kubeadm's folder
    #[arg(long, value_name = "DIR", default_value = "/etc/kubernetes")]
    kubernetes_dir: PathBuf,
    /// Where clients reach apilb [default: as installed, else every address, on the endpoint's port or 7443]
    #[arg(long, value_name = "ADDR")]
    listen: Vec<String>,
    /// The apiservers [default: those installed, and those that the cluster knows]
    #[arg(long, value_name = "HOST:PORT", num_args = 1.., value_delimiter = ',')]
    backend: Vec<HostPort>,
    /// Install it: the file, the keys and the role binding; check it live, and start or reload apilb
    #[arg(long)]
    write: bool,
    /// Say what --write would change, and change nothing
    #[arg(long, requires = "write")]
    dry_run: bool,
    /// Print the changes and the notes of --write as JSON
    #[arg(long, requires = "write")]
    json: bool,
    /// Replace files that were written or edited by hand, and keep each as NAME.bak
    #[arg(long, requires = "write")]
    force: bool,
    /// Also set keepalived up, to hold this virtual address
    #[arg(long, value_name = "ADDRESS", requires = "write")]
    keepalived: Option<IpAddr>,
    /// The interface for that address [default: the one in its network]
    #[arg(long, value_name = "NAME", requires = "keepalived")]
    interface: Option<String>,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum ClusterInstaller {
    Kubeadm,
}

pub(crate) fn run(args: InitArgs) -> Exit {
    let runtime = match tokio::runtime::Builder::new_current_thread().enable_all().build_local(Default::default()) {
        Ok(runtime) => runtime,
        Err(error) => {
            eprintln!("error: cannot start the runtime: {error}");
            return Exit::Failed;
        }
    };
    let result = runtime.block_on(set_up(args));
    // A name lookup that timed out may still be running.
    runtime.shutdown_background();
    result.map_or_else(
        |(error, exit)| {
            eprintln!("{error}");
            exit
        },
        |()| Exit::Success,
    )
}

pub(crate) fn follow_keys() -> Exit {
    init::follow_keys(|line| eprintln!("{line}"))
}

async fn set_up(args: InitArgs) -> Result<(), (InitError, Exit)> {
    let InitArgs {
        installer: ClusterInstaller::Kubeadm,
        kubernetes_dir,
        listen,
        backend,
        write,
        dry_run,
        json,
        force,
        keepalived,
        interface,
    } = args;
    let options = InitOptions {
        kubernetes_dir,
        listen,
        backends: backend,
        virtual_address: keepalived,
        interface,
        force,
        dry_run,
    };
    let mut setup = init::prepare(options).await.map_err(|error| (error, Exit::Usage))?;
    if write {
        let changes = init::install(&mut setup, check).await.map_err(|error| (error, Exit::Failed))?;
        if json {
            let report = serde_json::json!({"changed": !changes.is_empty(), "dry_run": dry_run, "changes": changes, "notes": setup.notes});
            output(format_args!("{report:#}\n"));
            return Ok(());
        }
        changes.iter().for_each(|change| output(format_args!("{change}\n")));
        let listener = &setup.config.listeners[0];
        output(format_args!(
            "{}: {} on {}, to {}\n",
            match (changes.is_empty(), dry_run) {
                (true, _) => "nothing to change",
                (false, true) => "would set up",
                (false, false) => "set up",
            },
            listener.default.mode,
            List(&listener.addresses),
            List(&setup.config.pools[0].backends.iter().map(|backend| &backend.address).collect::<Vec<_>>()),
        ));
    } else {
        output(&setup.config.source);
    }
    setup.notes.iter().for_each(|note| eprintln!("note: {note}"));
    Ok(())
}

/// As `check --live`, but one backend that passes is enough: the others may be down, or yet to join.
async fn check(config: &Config) -> Result<Vec<String>, InitError> {
    let mut backends = live::ask(config).await;
    let may_lack_role =
        |check: &LiveCheck| check.check == CheckTopic::FrontProxy && check.outcome == CheckOutcome::Warning;
    if backends.iter().flat_map(|backend| &backend.checks).any(may_lack_role) {
        tokio::time::sleep(RBAC_DELAY).await;
        backends = live::ask(config).await;
    }
    let findings: Vec<_> = backends.iter().flat_map(findings).collect();
    if !backends.iter().any(|backend| backend.ok) {
        let problem = format!("no backend passes the live check:\n  {}", findings.join("\n  "));
        return Err(InitError::new(problem, "fix that, or name other backends with --backend"));
    }
    Ok(live::unlisted_addresses(config).iter().map(ToString::to_string).chain(findings).collect())
}

fn findings(backend: &CheckedBackend) -> impl Iterator<Item = String> {
    backend.checks.iter().filter(|check| check.outcome != CheckOutcome::Ok).map(|check| {
        let fix = check.fix.as_ref().map(|fix| format!("; fix: {fix}")).unwrap_or_default();
        format!("backend {}: {}{fix}", backend.backend, check.message)
    })
}
