//! Makes changes to the host and the cluster, and remembers how to take each back.

use std::fmt::Display;
use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt, chown};
use std::path::{Path, PathBuf};

use super::file::FileState;
use super::{InitError, cluster, systemd};
use crate::client::KubeClient;
use crate::server::control::{self, ControlRequest};

#[derive(Default)]
pub(super) struct Journal {
    /// It only records what it would change.
    pub is_dry_run: bool,
    /// What was changed, a line each.
    pub changes: Vec<String>,
    undo: Vec<UndoStep>,
    /// Programs that must read their files again, once those are back.
    reloads: Vec<UndoStep>,
}

enum UndoStep {
    Restore(PathBuf, FileState),
    RemoveFolder(PathBuf),
    /// With the mode and the group.
    RestoreAccess(PathBuf, u32, u32),
    Unbind(Box<KubeClient>),
    Systemctl(&'static str, &'static str),
    Control(PathBuf, ControlRequest),
}

impl Journal {
    pub(super) fn new(is_dry_run: bool) -> Self {
        Self { is_dry_run, ..Self::default() }
    }

    /// Records a change, given its verb in the present and the past, and returns whether to make it.
    fn record(&mut self, [present, past]: [&str; 2], object: impl Display) -> bool {
        self.changes.push(if self.is_dry_run {
            format!("would {present} {object}")
        } else {
            format!("{past} {object}")
        });
        !self.is_dry_run
    }

    pub(super) async fn bind_role(&mut self, client: KubeClient) -> Result<(), InitError> {
        if cluster::bind_role(&client, self.is_dry_run).await?
            && self.record(["make", "made"], "the role binding kube-system/apilb")
        {
            self.undo.push(UndoStep::Unbind(Box::new(client)));
        }
        Ok(())
    }

    /// Makes the folder if it is missing. Its parent must exist.
    pub(super) fn folder(&mut self, path: &Path, mode: u32, group: Option<u32>) -> Result<(), InitError> {
        if path.is_dir() || self.is_dry_run {
            return Ok(());
        }
        let failed = |error| InitError::of_file("make", path, &error);
        fs::create_dir(path).map_err(failed)?;
        self.undo.push(UndoStep::RemoveFolder(path.into()));
        set_access(path, mode, group).map_err(failed)
    }

    /// Makes the folder if it is missing, and gives one that exists this mode and group.
    pub(super) fn own_folder(&mut self, path: &Path, mode: u32, group: Option<u32>) -> Result<(), InitError> {
        if !path.is_dir() {
            return self.folder(path, mode, group);
        }
        let failed = |error| InitError::of_file("change", path, &error);
        let old = path.metadata().map_err(failed)?;
        if group.is_some_and(|group| group != old.gid())
            && self.record(["give", "gave"], format_args!("{} to the service's group", path.display()))
        {
            self.undo.push(UndoStep::RestoreAccess(path.into(), old.mode(), old.gid()));
            set_access(path, mode, group).map_err(failed)?;
        }
        Ok(())
    }

    /// False if the path was in that state already.
    pub(super) fn put(&mut self, path: &Path, new: &FileState) -> Result<bool, InitError> {
        let old = FileState::read(path).map_err(|error| InitError::of_file("read", path, &error))?;
        if old == *new {
            return Ok(false);
        }
        let is_real = match new {
            FileState::Absent => self.record(["remove", "removed"], path.display()),
            FileState::Link(to) => {
                self.record(["link", "linked"], format_args!("{} to {}", path.display(), to.display()))
            }
            FileState::Regular { .. } => self.record(["write", "wrote"], path.display()),
        };
        if is_real {
            new.write(path).map_err(|error| InitError::of_file("write", path, &error))?;
            self.undo.push(UndoStep::Restore(path.into(), old));
        }
        Ok(true)
    }

    /// Has the unit run, now and after a reboot.
    pub(super) fn start(&mut self, unit: &'static str) -> Result<(), InitError> {
        self.enable(unit)?;
        self.switch_on(unit, ["is-active", "start", "stop", "started"])
    }

    /// Has the unit run after a reboot.
    pub(super) fn enable(&mut self, unit: &'static str) -> Result<(), InitError> {
        self.switch_on(unit, ["is-enabled", "enable", "disable", "enabled"])
    }

    fn switch_on(
        &mut self,
        unit: &'static str,
        [question, verb, opposite, done]: [&'static str; 4],
    ) -> Result<(), InitError> {
        if !systemd::ask(question, unit) && self.record([verb, done], unit) {
            // Before the attempt, since systemd goes on restarting a unit that failed to start.
            self.undo.push(UndoStep::Systemctl(opposite, unit));
            systemd::systemctl(verb, unit).map_err(|error| systemd::start_failure(unit, &error))?;
        }
        Ok(())
    }

    pub(super) fn reload_unit(&mut self, unit: &'static str) -> Result<(), InitError> {
        if self.record(["reload", "reloaded"], unit) {
            self.reloads.push(UndoStep::Systemctl("reload", unit));
            systemd::systemctl("reload", unit).map_err(|error| systemd::start_failure(unit, &error))?;
        }
        Ok(())
    }

    /// Has apilb take its new file, by a reload or else by a handover to a process on the socket `successor`.
    pub(super) fn reload_proxy(&mut self, socket: &Path, successor: Option<&Path>) -> Result<(), InitError> {
        let request = || successor.map_or(ControlRequest::Reload, |_| ControlRequest::Handover { binary: None });
        let is_real = match successor {
            Some(_) => self.record(["hand", "handed"], "over to a new apilb process"),
            None => self.record(["reload", "reloaded"], "apilb"),
        };
        if is_real {
            control::call::<serde_json::Value>(socket, &request()).map_err(|error| InitError::explained(&error))?;
            self.reloads.push(UndoStep::Control(successor.unwrap_or(socket).into(), request()));
        }
        Ok(())
    }

    /// Takes everything back. Returns what it could not.
    pub(super) async fn roll_back(self) -> Vec<String> {
        let mut problems = Vec::new();
        for step in self.undo.into_iter().rev().chain(self.reloads) {
            let of_file = |path: &Path, error| format!("cannot restore {}: {error}", path.display());
            let undone = match step {
                UndoStep::Restore(path, old) => old.write(&path).map_err(|error| of_file(&path, error)),
                UndoStep::RemoveFolder(path) => fs::remove_dir(&path).map_err(|error| of_file(&path, error)),
                UndoStep::RestoreAccess(path, mode, group) => {
                    set_access(&path, mode, Some(group)).map_err(|error| of_file(&path, error))
                }
                UndoStep::Unbind(client) => cluster::unbind_role(&client).await,
                UndoStep::Systemctl(verb, unit) => systemd::systemctl(verb, unit),
                UndoStep::Control(socket, request) => control::call::<serde_json::Value>(&socket, &request).map(drop),
            };
            problems.extend(undone.err());
        }
        problems
    }
}

fn set_access(path: &Path, mode: u32, group: Option<u32>) -> std::io::Result<()> {
    chown(path, None, group)?;
    fs::set_permissions(path, Permissions::from_mode(mode))
}
