//! `init --write`: all of it, or nothing.

use std::path::{Path, PathBuf};

use futures_util::FutureExt;
use tokio::signal::unix::{SignalKind, signal};

use super::file::{self, FileState};
use super::installed::InstalledChoices;
use super::journal::Journal;
use super::render::{self, KeyPaths};
use super::systemd::{self, KEEPALIVED_UNIT, KEYS_UNIT, PROXY_UNIT};
use super::{InitError, Setup, cluster, keepalived, keys, stamp};
use crate::config::{Config, DEFAULT_FILE, DEFAULT_SOCKET};
use crate::server::control::{self, ControlRequest};
use crate::server::status::StatusReport;
use crate::text;

/// Returns what it changed, or in a dry run would change, a line each, and adds to the setup's notes. `check` asks the backends, and returns warnings.
pub(crate) async fn install(
    setup: &mut Setup,
    check: impl AsyncFn(&Config) -> Result<Vec<String>, InitError>,
) -> Result<Vec<String>, InitError> {
    // From here on these signals wait for the step in progress, so that it too can be taken back.
    let signals = [SignalKind::interrupt(), SignalKind::terminate(), SignalKind::hangup()].map(signal);
    let mut signals: Vec<_> = signals.into_iter().flatten().collect();
    let mut journal = Journal::new(setup.options.dry_run);
    let mut interrupted = async || {
        // The runtime takes in signals only while no task runs.
        tokio::task::yield_now().await;
        match signals.iter_mut().any(|signal| signal.recv().now_or_never().is_some()) {
            true => Err(InitError::explained("interrupted")),
            false => Ok(()),
        }
    };
    let steps = async {
        let installer = Installer::new(setup)?;
        if setup.host.keys.is_some() {
            let client = cluster::connect(&setup.host, &setup.plan.backends).await.map_err(|why| {
                InitError::new(
                    format!("no apiserver is ready for admin.conf: {why}"),
                    "check the cluster, and --backend",
                )
            })?;
            interrupted().await?;
            journal.bind_role(client).await?;
            let warnings = check(&setup.config).await?;
            // Without the role binding, which a dry run leaves unmade, each backend draws a warning that a real run mends.
            if !journal.is_dry_run || journal.changes.is_empty() {
                setup.notes.splice(..0, warnings);
            }
        }
        interrupted().await?;
        installer.apply(&mut journal, &mut setup.notes)?;
        interrupted().await
    };
    match steps.await {
        Ok(()) => Ok(journal.changes),
        Err(error) => match &journal.roll_back().await[..] {
            [] => Err(InitError(format!("{error}\nEverything is as it was."))),
            problems => {
                Err(InitError(format!("{error}\nNot everything could be taken back:\n  {}", problems.join("\n  "))))
            }
        },
    }
}

/// All that `--write` will do, worked out before anything changes.
struct Installer {
    /// With the unit, apilb runs as a user who cannot read kubeadm's keys, and gets copies with this group.
    service_group: Option<u32>,
    copies: Vec<PlannedFile>,
    config: PlannedFile,
    keepalived: Option<PlannedFile>,
    /// Links and copies that only the old configuration names.
    obsolete: Vec<PathBuf>,
    /// The control socket of the apilb that runs now.
    running: Option<PathBuf>,
    needs_handover: bool,
}

struct PlannedFile {
    path: PathBuf,
    new: FileState,
    /// What is there now, if it is the operator's work.
    edited: Option<FileState>,
}

impl Installer {
    fn new(setup: &Setup) -> Result<Self, InitError> {
        let Setup { options, host, plan, .. } = setup;
        let installed = InstalledChoices::read();
        if installed.terminates && host.keys.is_none() && !options.force {
            let problem = format!("{DEFAULT_FILE} terminates TLS, but {} has no apiserver's keys", host.dir.display());
            return Err(InitError::new(problem, "correct --kubernetes-dir, or go back to passthrough with --force"));
        }
        if installed.has_several && (options.listen.is_empty() || options.backends.is_empty()) {
            let problem = format!("{DEFAULT_FILE} has several listeners or pools, and the new file has one of each");
            return Err(InitError::new(problem, "say what it is to have, with --listen and --backend"));
        }
        let service_group = systemd::has_unit(PROXY_UNIT).then(systemd::service_group).transpose()?;
        let mut copies = Vec::new();
        for key in host.keys.iter().filter(|_| service_group.is_some()).flat_map(|keys| keys.files()) {
            let bytes = text::read_limited(&key.original, file::MAX_BYTES);
            let bytes = bytes.map_err(|error| InitError::of_file("read", &key.original, &error))?;
            let link = Path::new(keys::LINKS).join(&key.name);
            let copy = FileState::own(bytes, keys::COPY_MODE, service_group);
            copies.push(PlannedFile::new(keys::copy_of(&key.name), copy, |_| link.is_symlink())?);
            copies.push(PlannedFile::new(link, FileState::Link(key.original.clone()), |old| old.bytes().is_none())?);
        }
        if !copies.is_empty() && !systemd::has_unit(KEYS_UNIT) {
            let fix = "install it from deploy/systemd, and run `systemctl daemon-reload`";
            return Err(InitError::new(format!("there is no {KEYS_UNIT}, which renews the keys' copies"), fix));
        }
        let text =
            render::config(plan, host, if service_group.is_some() { KeyPaths::Copies } else { KeyPaths::Originals });
        let obsolete = obsolete_keys(&text);
        let config = PlannedFile::stamped(DEFAULT_FILE, text)?;
        let keepalived = options.virtual_address.map(|address| {
            keepalived::check_listener(address, &setup.config.listeners[0].addresses)?;
            PlannedFile::stamped(keepalived::FILE, keepalived::config(address, options.interface.as_deref())?)
        });
        let keepalived = keepalived.transpose()?;

        let all = std::iter::once(&config).chain(&keepalived).chain(&copies);
        let edited: Vec<_> = all.filter(|file| file.edited.is_some()).map(|file| file.path.display()).collect();
        if !edited.is_empty() && !options.force {
            let problem = format!("this would replace what was written or edited by hand: {}", text::List(&edited));
            let fix = "run this without --write to compare, or with --force, which keeps each old file as NAME.bak";
            return Err(InitError::new(problem, fix));
        }

        let own_socket = Config::control_socket_of(Path::new(DEFAULT_FILE)).ok().flatten();
        let mut sockets = own_socket.into_iter().chain([DEFAULT_SOCKET.into()]);
        let running =
            sockets.find(|socket| control::call::<serde_json::Value>(socket, &ControlRequest::Status).is_ok());
        if running.is_none() && service_group.is_some() && systemd::ask("is-active", PROXY_UNIT) {
            let problem = format!("{PROXY_UNIT} runs, but no control socket answers");
            return Err(InitError::new(
                problem,
                "run this as root; if its file sets no control_socket, stop the service first",
            ));
        }
        let needs_handover =
            installed.needs_handover || running.as_ref().is_some_and(|socket| socket != DEFAULT_SOCKET);
        Ok(Self { service_group, copies, config, keepalived, obsolete, running, needs_handover })
    }

    fn apply(&self, journal: &mut Journal, notes: &mut Vec<String>) -> Result<(), InitError> {
        // The keys come first, so that a crash here leaves a configuration that starts.
        self.config.make_folder(journal)?;
        if !self.copies.is_empty() {
            journal.own_folder(Path::new(keys::COPIES), 0o750, self.service_group)?;
            self.copies.iter().try_for_each(|file| file.write(journal).map(drop))?;
            journal.start(KEYS_UNIT)?;
        }
        let changed = self.config.write(journal)?;
        // A dry run has written neither the file nor the copies that it names.
        let loaded = Config::load(Path::new(DEFAULT_FILE));
        let config = if journal.is_dry_run { loaded.ok() } else { Some(loaded?) };
        match &self.running {
            Some(socket) if changed || !config.as_ref().is_some_and(is_served) => {
                journal.reload_proxy(socket, self.needs_handover.then_some(Path::new(DEFAULT_SOCKET)))?;
                if !journal.is_dry_run && !config.as_ref().is_some_and(is_served) {
                    let problem =
                        format!("the apilb at {} runs with another file than {DEFAULT_FILE}", socket.display());
                    return Err(InitError::new(problem, "stop it, and run this again"));
                }
            }
            None if self.service_group.is_none() => {
                notes.insert(
                    0,
                    format!("systemd has no {PROXY_UNIT} here, so start apilb yourself, as root: apilb run"),
                );
            }
            _ => {}
        }
        // A process that was started by hand holds the ports.
        if self.service_group.is_some() && (self.running.is_none() || systemd::ask("is-active", PROXY_UNIT)) {
            journal.start(PROXY_UNIT)?;
        } else if self.service_group.is_some() {
            journal.enable(PROXY_UNIT)?;
            notes.insert(0, format!("the running apilb was started by hand; {PROXY_UNIT} takes over at the next boot"));
        }
        if let Some(file) = &self.keepalived {
            let changed = file.write(journal)?;
            if !systemd::has_unit(KEEPALIVED_UNIT) {
                notes.insert(
                    0,
                    format!("systemd has no {KEEPALIVED_UNIT} here, so start or reload keepalived yourself"),
                );
            } else {
                if changed && systemd::ask("is-active", KEEPALIVED_UNIT) {
                    journal.reload_unit(KEEPALIVED_UNIT)?;
                }
                journal.start(KEEPALIVED_UNIT)?;
            }
        }
        self.obsolete.iter().try_for_each(|path| journal.put(path, &FileState::Absent).map(drop))
    }
}

impl PlannedFile {
    /// `is_ours` tells whether other content at the path is an earlier run's.
    fn new(path: PathBuf, new: FileState, is_ours: impl Fn(&FileState) -> bool) -> Result<Self, InitError> {
        let old = FileState::read(&path).map_err(|error| InitError::of_file("read", &path, &error))?;
        let is_same = old == new || old.bytes().is_some() && old.bytes() == new.bytes();
        let edited = (old != FileState::Absent && !is_same && !is_ours(&old)).then_some(old);
        Ok(Self { path, new, edited })
    }

    fn stamped(path: &str, text: String) -> Result<Self, InitError> {
        Self::new(path.into(), FileState::own(text, 0o644, None), |old| old.bytes().is_some_and(stamp::is_intact))
    }

    fn make_folder(&self, journal: &mut Journal) -> Result<(), InitError> {
        self.path.parent().map_or(Ok(()), |folder| journal.folder(folder, 0o755, None))
    }

    /// False if nothing changed.
    fn write(&self, journal: &mut Journal) -> Result<bool, InitError> {
        self.make_folder(journal)?;
        if let Some(old) = &self.edited {
            let mut backup = self.path.with_added_extension("bak");
            while backup.symlink_metadata().is_ok() {
                backup.add_extension("bak");
            }
            journal.put(&backup, old)?;
        }
        journal.put(&self.path, &self.new)
    }
}

/// The links and copies that the installed file names, and `new` does not.
fn obsolete_keys(new: &str) -> Vec<PathBuf> {
    let old = InstalledChoices::text();
    let mut obsolete = Vec::new();
    for link in Path::new(keys::LINKS).read_dir().into_iter().flatten().flatten() {
        let copy = keys::copy_of(&link.file_name().to_string_lossy());
        let quoted = format!("\"{}\"", copy.display());
        if old.contains(&quoted) && !new.contains(&quoted) {
            let backups = std::iter::successors(Some(copy), |path| Some(path.with_added_extension("bak")));
            obsolete.extend(backups.take_while(|path| path.symlink_metadata().is_ok()).chain([link.path()]));
        }
    }
    obsolete
}

/// Whether the process at the default socket has this configuration's listener, certificates and backends.
fn is_served(config: &Config) -> bool {
    let Ok(status) = control::call::<StatusReport>(Path::new(DEFAULT_SOCKET), &ControlRequest::Status) else {
        return false;
    };
    let (listener, pool) = (&config.listeners[0], &config.pools[0]);
    let listens = status.listeners.iter().any(|theirs| {
        theirs.names == listener.names(&config.pools)
            && listener.addresses.iter().all(|address| address.port() == 0 || theirs.addresses.contains(address))
    });
    let pools = status.pools.iter().filter(|theirs| theirs.name == *pool.name);
    let backends: Vec<_> =
        pools.flat_map(|pool| pool.backends.iter().map(|backend| &backend.name).chain(&pool.unresolved)).collect();
    listens && pool.backends.iter().any(|backend| backends.contains(&&backend.address.to_string()))
}
