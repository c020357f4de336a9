//! `apilb run`.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use super::{Exit, load_config};
use crate::config::{Config, LogFormat};
use crate::server::{Ending, Predecessor, Server, StartOptions};
use crate::telemetry::log;

#[derive(clap::Args)]
pub(crate) struct RunArgs {
    /// The configuration file [default: /etc/apilb/apilb.toml]
    #[arg(long, short, value_name = "FILE", conflicts_with_all = ["listen", "backend"])]
    config: Option<PathBuf>,
    /// With no file: pass TLS through from this address
    #[arg(long, value_name = "ADDR", requires = "backend")]
    listen: Vec<String>,
    /// With no file: the apiservers
    #[arg(long, value_name = "HOST:PORT", requires = "listen", num_args = 1.., value_delimiter = ',')]
    backend: Vec<String>,
    /// The log's format [default: the file's log.format, or text]
    #[arg(long, value_name = "FORMAT")]
    log_format: Option<LogFormat>,
    /// Get ready while another program holds a port, and take it the moment that it is free
    #[arg(long)]
    wait_for_port: bool,
}

pub(crate) fn run(args: RunArgs) -> Exit {
    let predecessor = match Predecessor::find() {
        Ok(predecessor) => predecessor,
        Err(error) => {
            eprintln!("error: cannot take over the sockets: {error}");
            return Exit::Failed;
        }
    };
    let loaded = if args.listen.is_empty() {
        load_config(args.config).1
    } else {
        Config::passthrough(&args.listen, &args.backend)
    };
    let config = match loaded {
        Ok(config) => config,
        Err(errors) => {
            match predecessor {
                Some(predecessor) => drop(predecessor.report(Some(&errors.to_string()))),
                None => eprintln!("{errors}"),
            }
            return Exit::Usage;
        }
    };
    let format = args.log_format.unwrap_or(config.log.format);
    log::init(format, config.log.level);
    let options = StartOptions { binary: own_binary(), wait_for_port: args.wait_for_port };
    match Server::start_with(config, predecessor, options).map(Server::wait) {
        Ok(Ending::Quit) if std::env::var_os("NOTIFY_SOCKET").is_some() => return Exit::Quit,
        Ok(_) => return Exit::Success,
        Err(error) if format == LogFormat::Json => tracing::error!(%error, "cannot start"),
        Err(error) => eprintln!("error: {error}"),
    }
    log::flush();
    Exit::Failed
}

/// The path that we were started by, with its symlinks unresolved, since an upgrade may replace any of them.
fn own_binary() -> Option<PathBuf> {
    let running = std::env::current_exe().ok()?;
    let identity = |path: &Path| path.metadata().ok().map(|file| (file.dev(), file.ino()));
    let name = PathBuf::from(std::env::args_os().next().unwrap_or_default());
    let search = std::env::var_os("PATH").unwrap_or_default();
    let mut candidates =
        std::path::absolute(&name).into_iter().chain(std::env::split_paths(&search).map(|dir| dir.join(&name)));
    Some(candidates.find(|path| identity(path) == identity(&running)).unwrap_or(running))
}
