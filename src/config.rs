//! The checked `Config`, and how it is read from a file.
//!
//! A key is declared by the line that reads it, `table.get("key")`, which also gives its range and its default. Any key
//! that no line asks for is reported as unknown. Not serde, which stops at the first error.

mod address;
mod certificate_check;
mod document;
mod errors;
mod listener;
mod live_paths;
mod pool;
mod read;
mod read_access;
mod read_listener;
mod read_pool;
mod settings;
mod table;
#[cfg(test)]
mod tests;
mod value;

use std::collections::{BTreeSet, HashSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;

pub(crate) use address::{Host, HostPort};
pub(crate) use errors::{Errors, Warning};
pub(crate) use listener::{Listener, Mode, NameRow, Route, Termination};
pub(crate) use pool::{
    BackendConfig, Balance, Discover, FrontProxy, Health, PoolConfig, PoolKind, ProtectMode, ProxyVersion, Scheme,
};
pub(crate) use settings::{AccessLog, AdminPort, Limits, Log, LogFormat, Timeouts};

use crate::tls::{CertificateInfo, CrlInfo};
use document::Document;

/// Where the package and the image keep the file, and where commands look when no flag names another.
pub(crate) const DEFAULT_FILE: &str = "/etc/apilb/apilb.toml";
/// In the one folder under /run that the systemd unit may write to.
pub(crate) const DEFAULT_SOCKET: &str = "/run/apilb/apilb.sock";

#[derive(Debug)]
pub struct Config {
    /// `None` when it was made from flags.
    pub path: Option<PathBuf>,
    /// `None` for one per core.
    pub workers: Option<usize>,
    pub control_socket: Option<PathBuf>,
    /// Where drains, blocks and discovered addresses outlive a restart.
    pub state_dir: Option<PathBuf>,
    /// `[admin]` and `[health_port]`, where the file has them.
    pub admin: Vec<AdminPort>,
    pub log: Log,
    pub limits: Limits,
    pub timeouts: Timeouts,
    pub pools: Vec<Arc<PoolConfig>>,
    pub listeners: Vec<Arc<Listener>>,
    /// Every certificate, key, CA and token file that was read: absolute, with symbolic links left as they are.
    pub files: Vec<PathBuf>,
    pub source: String,
    pub warnings: Vec<Warning>,
}

impl Config {
    pub fn load(path: &Path) -> Result<Self, Errors> {
        Self::parse(&document::read(path)?, path)
    }

    /// Loads a copy of a file that belongs in `folder`, where its relative paths start.
    pub fn load_copy(path: &Path, folder: &Path) -> Result<Self, Errors> {
        let mut document = Document::new(&document::read(path)?, Some(path))?;
        document.folder = folder.to_owned();
        read::config(document)
    }

    /// Reads the files that `text` names, relative to the folder of `path`.
    pub fn parse(text: &str, path: &Path) -> Result<Self, Errors> {
        read::config(Document::new(text, Some(path))?)
    }

    /// One passthrough listener and one pool, both named `api`.
    pub fn passthrough(listen: &[String], backends: &[String]) -> Result<Self, Errors> {
        let text = format!(
            "pools.api.backends = {}\nlisteners.api = {{ address = {}, mode = \"passthrough\", pool = \"api\" }}\n",
            toml::Value::from(backends.to_vec()),
            toml::Value::from(listen.to_vec()),
        );
        read::config(Document::new(&text, None)?)
    }

    /// Reads that key alone, so that a running process can be reached while its file is broken.
    pub fn control_socket_of(path: &Path) -> Result<Option<PathBuf>, Errors> {
        Ok(read::control_socket_alone(&Document::new(&document::read(path)?, Some(path))?))
    }

    pub fn worker_count(&self) -> usize {
        self.workers.unwrap_or_else(|| std::thread::available_parallelism().map_or(1, usize::from))
    }

    /// Every revocation list that was loaded, once each.
    pub fn revocation_lists(&self) -> Vec<CrlInfo> {
        let all = self.pools.iter().flat_map(|pool| pool.rules.revocations.infos());
        all.cloned().collect::<BTreeSet<_>>().into_iter().collect()
    }

    /// Every certificate that was loaded, once each.
    pub fn certificates(&self) -> Vec<Arc<CertificateInfo>> {
        let serving = self.listeners.iter().flat_map(|listener| &listener.certificates);
        let key_pairs = serving.chain(self.pools.iter().flat_map(|pool| pool.key_pairs()));
        let trusted_by = self.listeners.iter().flat_map(|listener| listener.bundles());
        let bundles = trusted_by.chain(self.pools.iter().flat_map(|pool| pool.bundles()));
        let (mut seen_bundles, mut seen) = (HashSet::new(), HashSet::new());
        let bundles = bundles.filter(|&roots| seen_bundles.insert(Arc::as_ptr(roots)));
        let all = key_pairs.map(|pair| pair.info.clone()).chain(bundles.flat_map(|roots| roots.certificates_by_use()));
        all.filter(|info| seen.insert(info.clone())).collect()
    }
}
