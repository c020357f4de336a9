//! `apilb check`.

pub(super) mod live;
mod report;

use std::path::PathBuf;

use super::{Exit, load_config, output};
use crate::config::Config;
use report::CheckReport;

#[derive(clap::Args)]
pub(crate) struct CheckArgs {
    /// The configuration file [default: /etc/apilb/apilb.toml]
    #[arg(long, short, value_name = "FILE")]
    config: Option<PathBuf>,
    /// The folder that the file belongs in, where its relative paths start, if it is a copy that lies elsewhere
    #[arg(long, value_name = "DIR", requires = "config")]
    base_dir: Option<PathBuf>,
    /// Also connect to each backend: is it verified and ready, and does it accept our front-proxy identity?
    #[arg(long)]
    live: bool,
    /// Print the result as JSON
    #[arg(long)]
    json: bool,
}

pub(crate) fn run(args: CheckArgs) -> Exit {
    let (path, loaded) = match (args.config, args.base_dir) {
        (Some(copy), Some(folder)) => (copy.clone(), Config::load_copy(&copy, &folder)),
        (path, _) => load_config(path),
    };
    let report = match loaded {
        Ok(config) if args.live => {
            match tokio::runtime::Builder::new_current_thread().enable_all().build_local(Default::default()) {
                Ok(runtime) => {
                    // The handshakes come first, because they show which CAs are in use.
                    let backends = runtime.block_on(live::ask(&config));
                    CheckReport::of(&path, &config).with_live(live::unlisted_addresses(&config), backends)
                }
                Err(error) => {
                    eprintln!("error: cannot start the runtime: {error}");
                    return Exit::Failed;
                }
            }
        }
        Ok(config) => CheckReport::of(&path, &config),
        Err(errors) => CheckReport::invalid(&path, errors),
    };
    if args.json {
        output(format_args!("{:#}\n", serde_json::json!(report)));
    } else if report.is_valid() {
        report.warnings.iter().for_each(|warning| eprintln!("warning: {warning}"));
        output(&report);
    } else {
        eprintln!("{}", report.errors);
    }
    if report.ok {
        Exit::Success
    } else if report.is_valid() {
        Exit::Failed
    } else {
        Exit::Usage
    }
}
