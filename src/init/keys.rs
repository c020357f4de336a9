//! Keeps the service's copies of root's keys up to date.
//!
//! It polls, since a systemd path unit misses what changes while its service runs, and `kubeadm certs renew all`
//! writes many files in a row.

use std::collections::BTreeMap;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use super::file::{self, FileState};
use crate::text;
use crate::tls::{KeyPair, Roots};

/// A symbolic link to each original, under the name of its copy.
pub(super) const LINKS: &str = "/etc/apilb/originals";
/// The copies take this folder's group.
pub(super) const COPIES: &str = "/etc/apilb/pki";
pub(super) const COPY_MODE: u32 = 0o640;
const POLL_INTERVAL: Duration = Duration::from_secs(1);
/// A copy must not outlive `kubeadm reset`, since the front-proxy key can assert any user. Five minutes leave time to
/// move a key aside by hand and make a new one.
const MAX_POLLS_MISSING: u32 = 300;

pub(super) fn copy_of(name: &str) -> PathBuf {
    Path::new(COPIES).join(name)
}

/// Runs for ever, and passes each change and each new problem to `report`.
pub(crate) fn follow(report: impl Fn(&str)) -> ! {
    let mut follower = KeyFollower::new(Path::new(LINKS), Path::new(COPIES));
    loop {
        follower.poll().iter().for_each(|line| report(line));
        std::thread::sleep(POLL_INTERVAL);
    }
}

/// The files of one stem, such as apiserver.crt and apiserver.key, with their contents. They are copied together.
type Originals = Result<BTreeMap<PathBuf, Vec<u8>>, String>;

struct KeyFollower<'a> {
    links: &'a Path,
    copies: &'a Path,
    /// By stem, at the last poll.
    seen: BTreeMap<PathBuf, Originals>,
    /// By name, for how many polls in a row each original has been missing.
    missing: BTreeMap<PathBuf, u32>,
    problems: Vec<String>,
}

impl<'a> KeyFollower<'a> {
    fn new(links: &'a Path, copies: &'a Path) -> Self {
        Self { links, copies, seen: BTreeMap::new(), missing: BTreeMap::new(), problems: Vec::new() }
    }

    fn poll(&mut self) -> Vec<String> {
        let (mut lines, mut problems) = (Vec::new(), Vec::new());
        let now = self.read().unwrap_or_else(|error| {
            problems.push(format!(
                "cannot read {}: {error}; fix: `apilb init kubeadm --write` makes it",
                self.links.display()
            ));
            BTreeMap::new()
        });
        // Half a bundle can be valid by itself, so files must be the same at two polls.
        for (_, originals) in now.iter().filter(|(stem, originals)| self.seen.get(*stem) == Some(originals)) {
            let copied = originals.clone().and_then(|files| self.copy(files, &mut lines));
            problems.extend(copied.err().map(|problem| format!("{problem}; the last copy stays for now")));
        }
        self.remove_orphans(&mut lines, &mut problems);
        lines.extend(problems.iter().filter(|new| !self.problems.contains(new)).map(|new| format!("warning: {new}")));
        (self.seen, self.problems) = (now, problems);
        lines
    }

    /// Removes each copy whose original has been gone for long. It is made again when the original is back.
    fn remove_orphans(&mut self, lines: &mut Vec<String>, problems: &mut Vec<String>) {
        let links = self.links.read_dir().into_iter().flatten().flatten();
        let gone = links
            .filter(|link| matches!(link.path().try_exists(), Ok(false)))
            .map(|link| PathBuf::from(link.file_name()));
        self.missing = gone
            .map(|name| (name.clone(), self.missing.get(&name).map_or(1, |polls| polls.saturating_add(1))))
            .collect();
        for (name, _) in self.missing.iter().filter(|(_, polls)| **polls >= MAX_POLLS_MISSING) {
            let copy = self.copies.join(name);
            match std::fs::remove_file(&copy) {
                Ok(()) => lines.push(format!("removed {}, since its original is gone", copy.display())),
                Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                Err(error) => problems.push(format!("cannot remove {}: {error}", copy.display())),
            }
        }
    }

    fn read(&self) -> io::Result<BTreeMap<PathBuf, Originals>> {
        let mut stems = BTreeMap::new();
        for entry in self.links.read_dir()? {
            let name = PathBuf::from(entry?.file_name());
            // A hidden one is a link that is being made.
            if name.as_os_str().as_encoded_bytes().starts_with(b".") {
                continue;
            }
            let link = self.links.join(&name);
            let originals: &mut Originals = stems.entry(name.with_extension("")).or_insert(Ok(BTreeMap::new()));
            match (text::read_limited(&link, file::MAX_BYTES), &mut *originals) {
                (Ok(bytes), Ok(files)) => drop(files.insert(name, bytes)),
                (Ok(_), Err(_)) => {}
                (Err(error), _) => {
                    *originals = Err(format!("cannot read {}: {error}", link.read_link().unwrap_or(link).display()));
                }
            }
        }
        Ok(stems)
    }

    /// Never copies what would keep apilb from starting.
    fn copy(&self, files: BTreeMap<PathBuf, Vec<u8>>, lines: &mut Vec<String>) -> Result<(), String> {
        let is_current = |(name, bytes): (&PathBuf, &Vec<u8>)| {
            std::fs::read(self.copies.join(name)).is_ok_and(|copy| copy == *bytes)
        };
        if files.iter().all(is_current) {
            return Ok(());
        }
        let with =
            |extension: &str| files.iter().find(|(name, _)| name.extension().is_some_and(|own| own == extension));
        if let Some((name, cert)) = with("crt") {
            let usable = match with("key") {
                Some((_, key)) => KeyPair::parse(cert, key).map(drop),
                None => Roots::parse(cert).map(drop),
            };
            usable.map_err(|error| format!("{} cannot be used: {}", self.links.join(name).display(), error.cause()))?;
        }
        for (name, bytes) in files.iter().filter(|file| !is_current(*file)) {
            let copy = self.copies.join(name);
            let group = self.copies.metadata().map(|folder| folder.gid());
            let written = group.and_then(|group| FileState::own(bytes.clone(), COPY_MODE, Some(group)).write(&copy));
            written.map_err(|error| format!("cannot write {}: {error}", copy.display()))?;
            lines.push(format!("renewed {}", copy.display()));
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    fn pair() -> [String; 2] {
        let made = rcgen::generate_simple_self_signed(["a.test".to_owned()]).unwrap();
        [made.cert.pem(), made.signing_key.serialize_pem()]
    }

    #[test]
    fn a_copy_changes_only_when_the_originals_are_whole_again() {
        let (originals, copies) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
        let mut follower = KeyFollower::new(originals.path(), copies.path());
        let write = |name: &str, text: &str| fs::write(originals.path().join(name), text).unwrap();
        let copied = || ["a.crt", "a.key"].map(|name| fs::read_to_string(copies.path().join(name)).unwrap());
        let (old, new) = (pair(), pair());
        write("a.crt", &old[0]);
        write("a.key", &old[1]);
        assert_eq!([follower.poll().len(), follower.poll().len(), follower.poll().len()], [0, 2, 0]);
        assert_eq!(copies.path().join("a.key").metadata().unwrap().mode() & 0o777, 0o640);

        write("a.key", &new[1]);
        write("ca.crt", "");
        write("other.crt", &new[0]);
        let said = [follower.poll(), follower.poll(), follower.poll()].concat();
        assert!(said.len() == 3 && said[1].contains("does not match") && said[0].ends_with("other.crt"), "{said:?}");
        assert_eq!(copied(), old);
        assert!(!copies.path().join("ca.crt").exists());

        write("a.crt", &new[0]);
        follower.poll();
        assert_eq!(copied(), old);
        follower.poll();
        assert_eq!(copied(), new);

        fs::remove_file(originals.path().join("a.key")).unwrap();
        std::os::unix::fs::symlink("gone", originals.path().join("a.key")).unwrap();
        assert!([follower.poll(), follower.poll()].concat()[0].contains("cannot read gone"));
        assert_eq!(copied(), new);
    }

    #[test]
    fn a_copy_is_removed_once_its_original_has_been_gone_for_long_and_comes_back_with_it() {
        let [pki, links, copies] = [(); 3].map(|()| tempfile::tempdir().unwrap());
        let (original, copy) = (pki.path().join("a.key"), copies.path().join("a.key"));
        std::os::unix::fs::symlink(&original, links.path().join("a.key")).unwrap();
        let mut follower = KeyFollower::new(links.path(), copies.path());
        let mut has_copy_after = |polls| {
            (0..polls).for_each(|_| drop(follower.poll()));
            copy.exists()
        };
        for _ in 0..2 {
            fs::write(&original, "key").unwrap();
            assert!(has_copy_after(2));
            fs::remove_file(&original).unwrap();
            assert!(has_copy_after(MAX_POLLS_MISSING - 1));
            assert!(!has_copy_after(1));
        }
    }
}
