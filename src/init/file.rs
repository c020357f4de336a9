//! Replaces a file in one step, so that a reader or a crash finds the old one or the new one.

use std::fs::{self, Permissions};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{MetadataExt, PermissionsExt, fchown, symlink};
use std::path::{Component, Path, PathBuf};

use crate::text;

/// As much as a certificate bundle may hold.
pub(super) const MAX_BYTES: usize = 4 << 20;

/// `path` with no `.`, `..` or spare slash, so that each way to spell it gives the same configuration. A symbolic link
/// stays, since it may be pointed elsewhere later, unless `..` follows it.
pub(super) fn absolute_and_clean(path: &Path) -> io::Result<PathBuf> {
    let mut clean = PathBuf::new();
    for part in std::path::absolute(path)?.components() {
        if part != Component::ParentDir {
            clean.push(part);
            continue;
        }
        if clean.is_symlink() {
            clean = clean.canonicalize()?;
        }
        clean.pop();
    }
    Ok(clean)
}

/// What is at a path.
#[derive(Clone, PartialEq, Eq)]
pub(super) enum FileState {
    Absent,
    Link(PathBuf),
    Regular { bytes: Vec<u8>, mode: u32, user: u32, group: u32 },
}

impl FileState {
    /// A file of this process's user.
    pub(super) fn own(bytes: impl Into<Vec<u8>>, mode: u32, group: Option<u32>) -> Self {
        let group = group.unwrap_or_else(|| rustix::process::getegid().as_raw());
        Self::Regular { bytes: bytes.into(), mode, user: rustix::process::geteuid().as_raw(), group }
    }

    pub(super) fn read(path: &Path) -> io::Result<Self> {
        match path.symlink_metadata() {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(Self::Absent),
            Err(error) => Err(error),
            Ok(link) if link.is_symlink() => path.read_link().map(Self::Link),
            Ok(file) if file.is_file() => {
                let bytes = text::read_limited(path, MAX_BYTES)?;
                Ok(Self::Regular { bytes, mode: file.mode() & 0o7777, user: file.uid(), group: file.gid() })
            }
            Ok(_) => Err(io::Error::other("it is not a file")),
        }
    }

    pub(super) fn bytes(&self) -> Option<&[u8]> {
        if let Self::Regular { bytes, .. } = self { Some(bytes) } else { None }
    }

    pub(super) fn write(&self, path: &Path) -> io::Result<()> {
        let folder = path.parent().unwrap_or(path);
        match self {
            Self::Absent => fs::remove_file(path),
            Self::Link(target) => {
                Ok(tempfile::Builder::new().make_in(folder, |link| symlink(target, link))?.persist(path)?)
            }
            Self::Regular { bytes, mode, user, group } => {
                // Only its owner can read it until it has its group.
                let mut file = tempfile::NamedTempFile::new_in(folder)?;
                file.write_all(bytes)?;
                fchown(&file, Some(*user), Some(*group))?;
                file.as_file().set_permissions(Permissions::from_mode(*mode))?;
                file.as_file().sync_all()?;
                Ok(file.into_temp_path().persist(path)?)
            }
        }
    }
}
