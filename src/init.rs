//! Sets apilb up on a kubeadm host: reads what kubeadm left there, plans a configuration, and installs it.

mod advice;
mod cluster;
mod file;
mod host;
mod install;
mod installed;
mod journal;
mod keepalived;
mod keys;
mod plan;
mod render;
mod stamp;
mod systemd;

use std::fmt::{self, Display};
use std::net::IpAddr;
use std::path::PathBuf;

use crate::config::{Config, Errors, HostPort};
pub(crate) use install::install;
pub(crate) use keys::follow as follow_keys;

/// What the operator chose. The rest is found out.
pub(crate) struct InitOptions {
    pub kubernetes_dir: PathBuf,
    pub listen: Vec<String>,
    pub backends: Vec<HostPort>,
    /// The address for keepalived to hold.
    pub virtual_address: Option<IpAddr>,
    pub interface: Option<String>,
    pub force: bool,
    pub dry_run: bool,
}

/// What went wrong, and the fix, as it is printed.
#[derive(Debug)]
pub(crate) struct InitError(String);

/// A configuration for this host that has not been installed.
pub(crate) struct Setup {
    /// It names kubeadm's own files, so root can run it as it is.
    pub config: Config,
    /// What the operator should know or do.
    pub notes: Vec<String>,
    options: InitOptions,
    host: host::KubeadmHost,
    plan: plan::SetupPlan,
}

/// Changes nothing. It asks the cluster for its apiservers unless the options name them.
pub(crate) async fn prepare(options: InitOptions) -> Result<Setup, InitError> {
    let host = host::KubeadmHost::read(&options.kubernetes_dir)?;
    let (mut notes, mut found) = (Vec::new(), Vec::new());
    let installed = installed::InstalledChoices::read();
    if options.backends.is_empty() && host.keys.is_some() {
        match cluster::apiservers(&host, &installed.backends).await {
            Ok(apiservers) => found = apiservers,
            Err(why) => notes.push(format!("cannot ask the cluster for its apiservers, so some may be missing: {why}")),
        }
        found.extend(host.manifest.advertised());
    }
    let backends =
        plan::backends(&options, &host, &installed.backends, &installed.resolve_backends().await, found, &mut notes)?;
    let listen = plan::listen(&options, &host, &installed.listen, &backends);
    // Flags are checked first, so that their errors point at no line of a file that nobody has seen.
    Config::passthrough(&listen, &backends.iter().map(ToString::to_string).collect::<Vec<_>>())?;
    let plan = plan::SetupPlan { listen, backends };
    let config = Config::parse(&render::config(&plan, &host, render::KeyPaths::Originals), "apilb.toml".as_ref())?;
    notes.extend(advice::notes(&options, &host, &config));
    Ok(Setup { config, notes, options, host, plan })
}

impl InitError {
    pub(crate) fn new(problem: impl Display, fix: impl Display) -> Self {
        Self(format!("error: {problem}\nfix: {fix}"))
    }

    /// For a message that has its fix already.
    fn explained(message: &str) -> Self {
        Self(format!("error: {}", message.strip_prefix("error: ").unwrap_or(message)))
    }

    fn of_file(action: &str, path: &std::path::Path, error: &std::io::Error) -> Self {
        let denied = error.kind() == std::io::ErrorKind::PermissionDenied;
        let fix = if denied { "run this as root" } else { "fix that, and run this again" };
        Self::new(format_args!("cannot {action} {}: {error}", path.display()), fix)
    }
}

impl From<Errors> for InitError {
    fn from(errors: Errors) -> Self {
        // The lines are of a text that was never shown.
        let each = errors.0.iter().map(|error| Self::new(&error.message, &error.fix).0);
        Self(each.collect::<Vec<_>>().join("\n"))
    }
}

impl Display for InitError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}
