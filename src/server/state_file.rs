//! The file in `state_dir`, through which the drains and blocks that were given by command outlive a restart.

use std::cell::{Cell, RefCell};
use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::SystemTime;

use serde::{Deserialize, Serialize};
use tokio::sync::Mutex;

use super::access::Block;
use super::drains::Drain;
use crate::acl::BlockRule;
use crate::config::{Config, HostPort};
use crate::who::Who;
use crate::{disk, text};

const NAME: &str = "drains-and-blocks.json";
/// Rises only when an older apilb would misread the file. Unknown fields are ignored, so additions keep it.
const VERSION: u64 = 1;
/// Room for some hundred thousand rules.
const MAX_BYTES: usize = 64 << 20;

/// What commands have set.
#[derive(Default)]
pub(crate) struct Commanded {
    pub drains: Vec<Drain>,
    pub blocks: Vec<Block>,
}

#[derive(Serialize, Deserialize)]
struct Contents {
    version: u64,
    drains: Vec<SavedDrain>,
    blocks: Vec<SavedBlock>,
}

#[derive(Serialize, Deserialize)]
struct SavedDrain {
    pool: String,
    backend: String,
    #[serde(with = "text::rfc3339")]
    since: SystemTime,
}

#[derive(Serialize, Deserialize)]
struct SavedBlock {
    who: Who,
    pool: Option<Arc<str>>,
    #[serde(with = "text::rfc3339")]
    since: SystemTime,
    #[serde(default, with = "text::optional_rfc3339")]
    until: Option<SystemTime>,
}

#[derive(Default)]
pub(super) struct StateFile {
    /// The path and the text that were last read or written. It is locked through a write.
    saved: Mutex<Option<(PathBuf, String)>>,
    /// The file could not be read, so it is moved aside, not overwritten.
    is_broken: Cell<bool>,
    error: RefCell<Option<String>>,
}

pub(super) fn path(config: &Config) -> Option<PathBuf> {
    config.state_dir.as_ref().map(|folder| folder.join(NAME))
}

impl StateFile {
    /// Why the file could not be read or written, with the fix.
    pub(super) fn error(&self) -> Option<String> {
        self.error.borrow().clone()
    }

    /// A file that is missing holds nothing. So does one that cannot be read, which is reported.
    pub(super) async fn load(&self, config: &Config) -> Commanded {
        let Some(path) = path(config) else { return Commanded::default() };
        let source = path.clone();
        let loaded = match disk::unblocked(move || text::read_limited(&source, MAX_BYTES)).await {
            Ok(bytes) => decode(&bytes),
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Commanded::default()),
            Err(error) => Err(error.to_string()),
        };
        self.is_broken.set(loaded.is_err());
        let commanded = loaded.unwrap_or_else(|why| {
            self.report(format!(
                "the drains and blocks in {} are not in force, since it cannot be read: {why}; fix: mend it and restart, \
                 or give them again, which keeps the file under a name that ends in .broken",
                path.display()
            ));
            Commanded::default()
        });
        *self.saved.lock().await = Some((path, encode(&commanded)));
        commanded
    }

    /// Writes what has changed. A command writes also over a file that could not be read, since its operator is there.
    pub(super) async fn save(&self, config: &Config, current: impl FnOnce() -> Commanded, is_by_command: bool) {
        let Some(path) = path(config) else { return drop(self.error.take()) };
        let mut saved = self.saved.lock().await;
        let wanted = (path.clone(), encode(&current()));
        if saved.as_ref() == Some(&wanted) && !(is_by_command && self.is_broken.get()) {
            return;
        }
        let ((target, text), is_broken) = (wanted.clone(), self.is_broken.get());
        // A write that timed out may still land, so what the file holds is not known until one succeeds.
        *saved = None;
        match disk::unblocked(move || disk::replace(&target, text, is_broken)).await {
            Ok(()) => {
                *saved = Some(wanted);
                self.is_broken.set(false);
                self.error.take();
            }
            Err(error) => self.report(format!(
                "a restart would undo the latest drains and blocks, since {} cannot be written: {error}; \
                 fix: give state_dir a folder that has room, and that apilb's user can write to",
                path.display()
            )),
        }
    }

    fn report(&self, error: String) {
        if self.error.replace(Some(error.clone())).as_ref() != Some(&error) {
            tracing::error!("{error}");
        }
    }
}

fn encode(Commanded { drains, blocks }: &Commanded) -> String {
    let drain = |Drain { pool, backend, since, .. }| SavedDrain { pool, backend, since };
    let block = |Block { rule, pool, since }| SavedBlock { who: rule.who, pool, since, until: rule.until };
    let (drains, blocks) = (drains.iter().cloned().map(drain).collect(), blocks.iter().cloned().map(block).collect());
    format!("{:#}", serde_json::json!(Contents { version: VERSION, drains, blocks }))
}

fn decode(bytes: &[u8]) -> Result<Commanded, String> {
    let Contents { drains, blocks, .. } = Contents::deserialize(text::versioned_json(bytes, VERSION)?)
        .map_err(|_| "a drain or a block lacks a field, or has a value of the wrong form")?;
    if drains.iter().any(|drain| drain.backend.parse::<HostPort>().is_err()) {
        return Err("a drain's backend is no address".into());
    }
    let drain = |SavedDrain { pool, backend, since }| Drain { pool, backend, since, restored: true, yielding: false };
    let block = |SavedBlock { who, pool, since, until }| Block { rule: BlockRule::new(who, until), pool, since };
    Ok(Commanded { drains: drains.into_iter().map(drain).collect(), blocks: blocks.into_iter().map(block).collect() })
}
