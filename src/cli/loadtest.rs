//! `apilb loadtest`.

use std::fs::File;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::Duration;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::signal::unix::{SignalKind, signal};

use super::{Exit, output};
use crate::client::{ClusterFlags, KubeClient, printable};
use crate::loadtest::{self, Interrupts, LoadPlan, LoadReport, LoadTarget};

/// Descriptors for everything but the streams.
const SPARE_DESCRIPTORS: u64 = 32;
/// After Ctrl-C, how long streams get to let their `cat` exit normally. Closing the connection ends it too.
const INTERRUPT_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(clap::Args)]
#[command(mut_arg("server", |server| server
    .action(clap::ArgAction::Append)
    .help("Use this address in place of the kubeconfig's; give several to compare them in rounds")))]
pub(crate) struct LoadtestArgs {
    #[command(flatten)]
    cluster: ClusterFlags,
    #[command(flatten)]
    plan: Box<LoadPlan>,
    /// Print the result as JSON
    #[arg(long, help_heading = "Results")]
    json: bool,
    /// Also write the result as a page with charts
    #[arg(long, value_name = "FILE", help_heading = "Results")]
    html: Option<PathBuf>,
    /// Run nothing, and compare two results saved with --json
    #[arg(long, num_args = 2, value_names = ["BEFORE", "AFTER"], action = clap::ArgAction::Set)]
    #[arg(conflicts_with = "LoadPlan", help_heading = "Results")]
    compare: Vec<PathBuf>,
    /// Run nothing, and add up the --json results of generators that ran at the same time
    #[arg(long, num_args = 1.., value_name = "FILE")]
    #[arg(conflicts_with_all = ["LoadPlan", "compare"], help_heading = "Results")]
    merge: Vec<PathBuf>,
}

pub(crate) fn run(args: LoadtestArgs) -> Exit {
    let page = args.html.as_ref().and_then(|path| path.canonicalize().ok());
    let is_page = |result: &&PathBuf| page.is_some() && result.canonicalize().ok() == page;
    let passed = match &args.compare[..] {
        _ if let Some(result) = args.compare.iter().chain(&args.merge).find(is_page) => {
            Err(format!("--html would overwrite the result {}: name another file", result.display()))
        }
        [before, after] => compare(before, after, &args),
        _ if !args.merge.is_empty() => merge(&args),
        _ => measure(&args),
    };
    passed.map(|passed| if passed { Exit::Success } else { Exit::Failed }).unwrap_or_else(|problem| {
        eprintln!("error: {problem}");
        Exit::Usage
    })
}

fn measure(args: &LoadtestArgs) -> Result<bool, String> {
    args.plan.validate()?;
    if args.plan.find_limit && args.cluster.server.len() > 1 {
        return Err("--find-limit takes one --server: search each in turn, or compare them at one load".into());
    }
    allow_descriptors(args.plan.streams())?;
    let runtime = tokio::runtime::Runtime::new().map_err(|error| format!("cannot start: {error}"))?;
    let passed = runtime.block_on(async {
        let (plan, targets) = (&args.plan, targets(args).await?);
        // A path that cannot be written is better known before the run than after it.
        args.html.as_deref().map(create).transpose()?;
        let interrupts = interrupts().map_err(|error| format!("cannot start: {error}"))?;
        match &targets[..] {
            [target] if plan.find_limit => show(args, &loadtest::find_limit(target, plan, &interrupts).await),
            [target] => show(args, &loadtest::run(target, plan, &interrupts, "").await),
            _ => {
                let comparison = loadtest::compare_servers(&targets, plan, &interrupts).await;
                comparison.servers.iter().for_each(|report| complain(args, report));
                output(if args.json { json(&comparison) } else { loadtest::rounds_text(&comparison) });
                save_page(args, || loadtest::rounds_page(&comparison))?;
                Ok(comparison.ok)
            }
        }
    });
    runtime.shutdown_background();
    passed
}

/// One for each `--server`, or else the kubeconfig's.
async fn targets(args: &LoadtestArgs) -> Result<Vec<LoadTarget>, String> {
    let mut targets = Vec::new();
    for index in 0..args.cluster.server.len().max(1) {
        let server = args.cluster.server.get(index).cloned().into_iter().collect();
        let client = KubeClient::new(&ClusterFlags { server, ..args.cluster.clone() }, args.plan.timeout).await;
        targets.push(LoadTarget::new(client.map_err(|error| error.to_string())?));
    }
    Ok(targets)
}

fn compare(before: &Path, after: &Path, args: &LoadtestArgs) -> Result<bool, String> {
    let read = |path| match <[_; 1]>::try_from(LoadReport::read(path)?) {
        Ok([report]) => Ok(report),
        Err(all) => Err(format!("{} holds {} results: make them one with --merge", path.display(), all.len())),
    };
    let (before, after) = (read(before)?, read(after)?);
    output(if args.json {
        json(&loadtest::changes(&before, &after))
    } else {
        loadtest::before_after_text(&before, &after)
    });
    save_page(args, || loadtest::before_after_page(&before, &after))?;
    Ok(true)
}

fn merge(args: &LoadtestArgs) -> Result<bool, String> {
    let mut results = Vec::new();
    for path in &args.merge {
        results.extend(LoadReport::read(path)?.into_iter().map(|report| (path.display().to_string(), report)));
    }
    show(args, &loadtest::merge_generators(results)?)
}

/// Returns whether the run passed.
fn show(args: &LoadtestArgs, report: &LoadReport) -> Result<bool, String> {
    complain(args, report);
    if args.json {
        output(json(report));
    } else if report.error.is_none() || report.streams.opened > 0 {
        output(loadtest::run_text(report));
    }
    save_page(args, || loadtest::run_page(report))?;
    Ok(report.ok)
}

fn complain(args: &LoadtestArgs, report: &LoadReport) {
    if let Some(error) = &report.error {
        eprintln!("error: {}\nfix: {}", printable(&error.message), printable(&error.fix));
    }
    if args.json {
        report.warnings.iter().for_each(|warning| eprintln!("warning: {}", printable(warning)));
    }
}

fn allow_descriptors(streams: u32) -> Result<(), String> {
    let (needed, limit) = (u64::from(streams) + SPARE_DESCRIPTORS, getrlimit(Resource::Nofile));
    match limit.current {
        Some(current) if current < needed => setrlimit(Resource::Nofile, Rlimit { current: Some(needed), ..limit })
            .map_err(|_| format!("{streams} streams need {needed} file descriptors: raise `ulimit -Hn`")),
        _ => Ok(()),
    }
}

/// The first Ctrl-C or SIGTERM ends the run gracefully, and the second at once.
fn interrupts() -> std::io::Result<Interrupts> {
    let (mut interrupt, mut terminate) = (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    let interrupts = Interrupts::default();
    let Interrupts { graceful, abrupt } = interrupts.clone();
    tokio::spawn(async move {
        tokio::select! { _ = interrupt.recv() => {}, _ = terminate.recv() => {} }
        graceful.cancel();
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
            () = tokio::time::sleep(INTERRUPT_TIMEOUT) => {}
        }
        abrupt.cancel();
    });
    Ok(interrupts)
}

fn json(value: &impl serde::Serialize) -> String {
    serde_json::to_string_pretty(value).expect("a result has only text keys") + "\n"
}

fn save_page(args: &LoadtestArgs, page: impl FnOnce() -> String) -> Result<(), String> {
    let Some(path) = &args.html else { return Ok(()) };
    create(path)?.write_all(page().as_bytes()).map_err(|error| unwritable(path, &error))
}

fn create(path: &Path) -> Result<File, String> {
    File::create(path).map_err(|error| unwritable(path, &error))
}

fn unwritable(path: &Path, error: &std::io::Error) -> String {
    format!("cannot write {}: {error}", path.display())
}
