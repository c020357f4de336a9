//! The service manager, through `systemctl`.

use std::path::Path;
use std::process::{Command, Stdio};

use super::InitError;
use crate::text::printable;

pub(super) const PROXY_UNIT: &str = "apilb.service";
pub(super) const KEYS_UNIT: &str = "apilb-keys.service";
pub(super) const KEEPALIVED_UNIT: &str = "keepalived.service";
const SERVICE_USER: &str = "apilb";

/// False also where systemd does not run.
pub(super) fn has_unit(unit: &str) -> bool {
    let state = || run("systemctl", &["show", "--property=LoadState", "--value", unit]);
    Path::new("/run/systemd/system").is_dir() && state().is_ok_and(|state| state == "loaded")
}

/// `question` is `is-active` or `is-enabled`.
pub(super) fn ask(question: &str, unit: &str) -> bool {
    systemctl(question, unit).is_ok()
}

pub(super) fn systemctl(verb: &str, unit: &str) -> Result<(), String> {
    run("systemctl", &["--quiet", verb, unit]).map(drop)
}

/// The error of a unit that did not start, with the end of its log.
pub(super) fn start_failure(unit: &str, error: &str) -> InitError {
    let log = run("journalctl", &["--unit", unit, "--lines=8", "--output=cat", "--quiet"]).unwrap_or_default();
    let lines: String = log.lines().map(|line| format!("\n  {}", printable(line, 400))).collect();
    InitError::new(format!("{error}{lines}"), format!("fix what `journalctl -u {unit}` names, and run this again"))
}

pub(super) fn service_group() -> Result<u32, InitError> {
    let group =
        run("id", &["-g", SERVICE_USER]).and_then(|id| id.parse().map_err(|_| format!("{id:?} is no group id")));
    group.map_err(|error| {
        InitError::new(error, "install the package, or make the user with deploy/systemd/apilb.sysusers")
    })
}

/// The standard output of a program that must succeed.
pub(super) fn run(program: &str, arguments: &[&str]) -> Result<String, String> {
    let failed = |why: &str| format!("`{program} {}` failed: {}", arguments.join(" "), printable(why.trim(), 400));
    match Command::new(program).args(arguments).stdin(Stdio::null()).output() {
        Ok(done) if done.status.success() => Ok(String::from_utf8_lossy(&done.stdout).trim().to_owned()),
        Ok(done) => {
            Err(failed(String::from_utf8_lossy(&done.stderr).lines().next().unwrap_or(&done.status.to_string())))
        }
        Err(error) => Err(failed(&error.to_string())),
    }
}
