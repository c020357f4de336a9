//! `discover.state_file`: the addresses that are remembered across restarts.

use std::io;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use super::Problem;
use super::endpoints::may_be_apiserver;
use super::known::Remembered;
use crate::{disk, text};

/// Rises only when an older apilb would misread the file. Unknown fields are ignored, so additions keep it.
const VERSION: u64 = 1;
const MAX_BYTES: usize = 1 << 20;
const RETRY_INTERVAL: Duration = Duration::from_secs(5);

#[derive(Serialize, Deserialize)]
struct Contents {
    version: u64,
    backends: Vec<Entry>,
}

#[derive(Serialize, Deserialize)]
struct Entry {
    address: SocketAddr,
    #[serde(default, with = "text::optional_rfc3339", skip_serializing_if = "Option::is_none")]
    missing_since: Option<SystemTime>,
}

/// Its reads and writes run on another thread, since a file system can hang and this one accepts connections.
pub(super) struct StateFile {
    path: PathBuf,
    /// What the file holds.
    saved: Remembered,
    /// It could not be read, and may be something else altogether. It is moved aside, not overwritten.
    is_broken: bool,
    failed: Option<(Instant, Problem)>,
}

impl StateFile {
    pub(super) fn new(path: PathBuf) -> Self {
        Self { path, saved: Remembered::new(), is_broken: false, failed: None }
    }

    /// A missing file holds nothing.
    pub(super) async fn load(&mut self) -> Result<Remembered, Problem> {
        let path = self.path.clone();
        let contents = match disk::unblocked(move || text::read_limited(&path, MAX_BYTES)).await {
            Ok(bytes) => decode(&bytes),
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Remembered::new()),
            Err(error) => Err(error.to_string()),
        };
        self.is_broken = contents.is_err();
        self.saved = contents.map_err(|why| {
            Problem::new(
                format!(
                    "the state file {} is not used, so discovery starts from the seeds: {why}",
                    self.path.display()
                ),
                "none, if a seed lives: the file is then renamed to end in .broken, and written anew",
            )
        })?;
        Ok(self.saved.clone())
    }

    /// Writes only what has changed.
    pub(super) async fn save(&mut self, remembered: &Remembered) -> Result<(), Problem> {
        if self.saved == *remembered {
            return Ok(());
        }
        if let Some((_, problem)) = self.failed.as_ref().filter(|(when, _)| when.elapsed() < RETRY_INTERVAL) {
            return Err(problem.clone());
        }
        let (path, contents, is_broken) = (self.path.clone(), remembered.clone(), self.is_broken);
        if let Err(error) = disk::unblocked(move || write(&path, &contents, is_broken)).await {
            let problem = Problem::new(
                format!(
                    "cannot write the state file {}, so a restart would lose what was discovered: {error}",
                    self.path.display()
                ),
                "put state_dir, or discover.state_file, in a folder that apilb's user can write to",
            );
            self.failed = Some((Instant::now(), problem.clone()));
            return Err(problem);
        }
        (self.saved, self.is_broken, self.failed) = (remembered.clone(), false, None);
        Ok(())
    }
}

fn decode(bytes: &[u8]) -> Result<Remembered, String> {
    let json = text::versioned_json(bytes, VERSION)?;
    let contents = Contents::deserialize(json).map_err(|_| "its backends are not a list of IP addresses with ports")?;
    let usable = contents.backends.into_iter().filter(|entry| may_be_apiserver(&entry.address));
    Ok(usable.map(|entry| (entry.address, entry.missing_since)).collect())
}

fn write(path: &Path, remembered: &Remembered, is_broken: bool) -> io::Result<()> {
    let backends = remembered.iter().map(|(&address, &missing_since)| Entry { address, missing_since }).collect();
    let json = serde_json::to_string_pretty(&Contents { version: VERSION, backends })?;
    disk::replace(path, json, is_broken)
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    /// As the first release with `discover` wrote it. Never change this text: such files are on nodes.
    const VERSION_1: &str = r#"{
  "version": 1,
  "backends": [
    {
      "address": "192.0.2.11:6443"
    },
    {
      "address": "[2001:db8::12]:6443",
      "missing_since": "2026-01-02T03:04:05Z"
    }
  ]
}
"#;

    fn meaning() -> Remembered {
        let since = humantime::parse_rfc3339("2026-01-02T03:04:05Z").ok();
        [("192.0.2.11:6443".parse().unwrap(), None), ("[2001:db8::12]:6443".parse().unwrap(), since)].into()
    }

    #[test]
    fn a_version_1_file_opens_also_with_later_fields() {
        assert_eq!(decode(VERSION_1.as_bytes()), Ok(meaning()));
        assert_eq!(decode(VERSION_1.replace('{', "{\"later\": [1],").as_bytes()), Ok(meaning()));
    }

    #[tokio::test]
    async fn it_writes_version_1_in_a_new_folder_and_leaves_nothing_else() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("new/api.json");
        let mut file = StateFile::new(path.clone());
        assert!(file.load().await.unwrap().is_empty());
        file.save(&meaning()).await.unwrap();
        assert_eq!(fs::read_to_string(&path).unwrap(), VERSION_1);
        assert_eq!(fs::read_dir(path.parent().unwrap()).unwrap().count(), 1);
    }

    #[tokio::test]
    async fn a_broken_file_is_explained_without_a_quote_and_kept_aside() {
        let cases = [
            ("", "not JSON"),
            (&VERSION_1[..60], "not JSON"),
            ("token: hunter2", "not JSON"),
            ("[]", "no version"),
            (r#"{"version": 2}"#, "version 2"),
            (r#"{"version": 1, "backends": "hunter2"}"#, "not a list"),
        ];
        for (text, cause) in cases {
            let folder = tempfile::tempdir().unwrap();
            let mut file = StateFile::new(folder.path().join("api.json"));
            fs::write(&file.path, text).unwrap();
            let said = file.load().await.unwrap_err().what;
            assert!(said.contains(cause) && !said.contains("hunter2"), "{said}");
            file.save(&meaning()).await.unwrap();
            assert_eq!(fs::read_to_string(folder.path().join("api.json.broken")).unwrap(), text);
            assert_eq!(file.load().await.unwrap(), meaning());
        }
    }

    #[tokio::test]
    async fn a_folder_at_the_path_is_left_alone() {
        let folder = tempfile::tempdir().unwrap();
        let mut file = StateFile::new(folder.path().to_owned());
        assert!(file.load().await.is_err());
        assert!(file.save(&meaning()).await.unwrap_err().what.contains("not a regular file"));
        assert!(folder.path().is_dir());
    }
}
