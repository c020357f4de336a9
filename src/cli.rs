//! Arguments and output. Each command has a file with its `Args` and its `run`.

mod check;
mod control;
mod demo;
mod doctor;
mod import;
mod loadtest;
mod manual;
mod run;
mod status;

use std::process::ExitCode;

use clap::{Parser, Subcommand};

/// A load balancer for Kubernetes apiservers
#[derive(Parser)]
#[command(name = "apilb", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Serve
    Run(run::Args),
    /// Run the proxy before three stand-in apiservers, on loopback
    Demo(demo::Args),
    /// Validate a configuration file, and optionally ask its backends
    Check(check::Args),
    /// Show a running process's backends, certificates and recent failures
    Status(status::Args),
    /// Make a running process read its file again: all of it, or nothing
    Reload(control::Target),
    /// Start the binary anew and pass it the listening sockets; the old process finishes its streams
    Handover(control::HandoverArgs),
    /// Take a backend out of service, and move its watches to the others
    Drain(control::DrainArgs),
    /// Put a drained backend back into service
    Undrain(control::BackendArgs),
    /// Print the configuration that does the job of an nginx or HAProxy file
    Import(import::Args),
    /// Diagnose the path to a cluster, through any load balancer
    Doctor(doctor::Args),
    /// Load-test exec streams, through any load balancer
    Loadtest(loadtest::Args),
    /// Print the completion script for a shell
    Completions(manual::CompletionsArgs),
    /// Print the manual page, as roff
    Man,
}

/// Runs the command that the process's arguments name.
pub fn main() -> ExitCode {
    let exit = match Cli::parse().command {
        Command::Run(args) => run::run(args),
        Command::Reload(target) => control::reload(&target),
        Command::Handover(args) => control::handover(args),
        Command::Drain(args) => control::drain(&args),
        Command::Undrain(args) => control::undrain(&args),
        Command::Demo(args) => demo::run(args),
        Command::Check(args) => check::run(args),
        Command::Status(args) => status::run(args),
        Command::Import(args) => import::run(args),
        Command::Doctor(args) => doctor::run(args),
        Command::Loadtest(args) => loadtest::run(args),
        Command::Completions(args) => manual::completions(args),
        Command::Man => manual::man(),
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
