//! Arguments and output. Each command has a file with its arguments and its `run`.

mod block;
mod check;
mod control;
mod demo;
mod doctor;
mod drain;
mod import;
mod init;
mod instances;
mod loadtest;
mod manual;
mod run;
mod ssh;
mod status;
mod streams;
mod top;

use std::path::PathBuf;
use std::process::ExitCode;

use clap::{Parser, Subcommand};

use crate::config::{Config, DEFAULT_FILE, Errors};

/// A load balancer for Kubernetes apiservers
#[derive(Parser)]
#[command(name = "apilb", version)]
struct Cli {
    #[command(subcommand)]
    command: CliCommand,
}

#[derive(Subcommand)]
enum CliCommand {
    /// Run the load balancer
    Run(run::RunArgs),
    /// Print a configuration for this host, or install it
    Init(init::InitArgs),
    /// Keep the copies in /etc/apilb/pki the same as what /etc/apilb/originals links to
    FollowKeys,
    /// Run apilb in front of three simulated apiservers, on loopback
    Demo(demo::DemoArgs),
    /// Validate a configuration file, and optionally ask its backends
    Check(check::CheckArgs),
    /// Show a running process's backends, certificates and recent failures
    Status(status::StatusArgs),
    /// Show which clients cause the load
    Top(top::TopArgs),
    /// List the open execs, attaches and port-forwards
    Streams(streams::StreamsArgs),
    /// End an exec, an attach or a port-forward, and tell its client why
    Close(streams::CloseArgs),
    /// Make a running process read its file again: all of it, or nothing
    Reload(instances::ProcessArgs),
    /// Start the binary anew and pass it the listening sockets; the old process finishes its streams
    Handover(control::HandoverArgs),
    /// Take a backend out of service, and move its watches to the others
    Drain(drain::DrainArgs),
    /// Put a drained backend back into service
    Undrain(drain::UndrainArgs),
    /// Shut a client out of a running process, and end what it has open
    Block(block::BlockArgs),
    /// Lift a rule that `block` gave
    Unblock(block::UnblockArgs),
    /// Pass control requests from standard input to the control socket, as --host needs on each host
    Bridge(instances::SocketArgs),
    /// Print the configuration that does the job of an nginx or HAProxy file
    Import(import::ImportArgs),
    /// Diagnose the path to a cluster, through any load balancer
    Doctor(doctor::DoctorArgs),
    /// Load-test exec streams, through any load balancer
    Loadtest(loadtest::LoadtestArgs),
    /// Print the completion script for a shell
    Completions(manual::CompletionsArgs),
    /// Print the manual page, as roff
    Man,
}

/// Runs the command that the process's arguments name.
pub fn main() -> ExitCode {
    let exit = match Cli::parse().command {
        CliCommand::Run(args) => run::run(args),
        CliCommand::Init(args) => init::run(args),
        CliCommand::FollowKeys => init::follow_keys(),
        CliCommand::Reload(target) => control::reload(&target).into(),
        CliCommand::Handover(args) => control::handover(args).into(),
        CliCommand::Drain(args) => drain::drain(&args).into(),
        CliCommand::Undrain(args) => drain::undrain(&args).into(),
        CliCommand::Block(args) => block::block(&args).into(),
        CliCommand::Unblock(args) => block::unblock(&args).into(),
        CliCommand::Bridge(args) => instances::bridge(&args).into(),
        CliCommand::Demo(args) => demo::run(args),
        CliCommand::Check(args) => check::run(args),
        CliCommand::Status(args) => status::run(args).into(),
        CliCommand::Top(args) => top::run(args).into(),
        CliCommand::Streams(args) => streams::list(&args).into(),
        CliCommand::Close(args) => streams::close(&args).into(),
        CliCommand::Import(args) => import::run(args),
        CliCommand::Doctor(args) => doctor::run(args),
        CliCommand::Loadtest(args) => loadtest::run(args),
        CliCommand::Completions(args) => manual::completions(args),
        CliCommand::Man => manual::man(),
    };
    ExitCode::from(exit as u8)
}

/// How a command ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Exit {
    Success = 0,
    /// A check or a run failed.
    Failed = 1,
    /// Bad usage or bad configuration.
    Usage = 2,
    /// After SIGQUIT under systemd. The unit restarts apilb after any other end.
    Quit = 3,
}

impl From<Result<(), Exit>> for Exit {
    fn from(result: Result<(), Self>) -> Self {
        result.err().unwrap_or(Self::Success)
    }
}

/// Loads the file that `--config` names, or else the default one. Also returns its path.
fn load_config(flag: Option<PathBuf>) -> (PathBuf, Result<Config, Errors>) {
    let is_default = flag.is_none();
    let path = flag.unwrap_or_else(|| DEFAULT_FILE.into());
    let mut loaded = Config::load(&path);
    if let (Err(Errors(errors)), true, Ok(false)) = (&mut loaded, is_default, path.try_exists()) {
        let fix = "name another file with --config, or make this one with `apilb init kubeadm --write`";
        errors.iter_mut().for_each(|error| error.fix = fix.into());
    }
    (path, loaded)
}

/// Writes a result to standard output. Unlike `print!`, it survives a reader that left, as `head` does.
fn output(text: impl std::fmt::Display) {
    use std::io::Write;
    let mut stdout = std::io::stdout().lock();
    if let Err(error) = write!(stdout, "{text}").and_then(|()| stdout.flush())
        && error.kind() != std::io::ErrorKind::BrokenPipe
    {
        eprintln!("error: cannot write the result: {error}");
        std::process::exit(Exit::Failed as i32);
    }
}
