//! The access log's file.

use std::fs::File;
use std::io;
use std::os::unix::fs::{FileTypeExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use rustix::fs::{OFlags, fcntl_setfl};

use crate::disk;

pub(crate) struct LogFile {
    path: PathBuf,
    file: OnceLock<File>,
}

impl LogFile {
    /// Blocks for a few seconds at most. A named pipe whose reader is away, or a file system that hangs, is no mistake
    /// in the configuration: the log's thread then opens it once it can.
    pub(crate) fn open(path: &Path) -> io::Result<Self> {
        let file = match disk::with_timeout(path, open_for_appending) {
            Ok(file) => file.into(),
            Err(error) if matches!(error.kind(), io::ErrorKind::BrokenPipe | io::ErrorKind::TimedOut) => {
                OnceLock::new()
            }
            Err(error) => return Err(io::Error::new(error.kind(), format!("{}: {error}", path.display()))),
        };
        Ok(Self { path: path.into(), file })
    }

    /// For the log's thread alone, since it can block.
    pub(super) fn get(&self) -> io::Result<&File> {
        match self.file.get() {
            Some(file) => Ok(file),
            None => open_for_appending(&self.path).map(|file| self.file.get_or_init(|| file)),
        }
    }
}

impl Drop for LogFile {
    /// Closing a file on a network file system waits for its server.
    fn drop(&mut self) {
        if let Some(file) = self.file.take() {
            let _ = std::thread::Builder::new().name("disk".into()).spawn(|| drop(file));
        }
    }
}

fn open_for_appending(path: &Path) -> io::Result<File> {
    let is_pipe = || path.metadata().is_ok_and(|metadata| metadata.file_type().is_fifo());
    let file = match File::options().append(true).create(true).mode(0o640).custom_flags(libc::O_NONBLOCK).open(path) {
        Err(error) if error.raw_os_error() == Some(libc::ENXIO) && is_pipe() => {
            return Err(io::Error::new(io::ErrorKind::BrokenPipe, "no program reads this named pipe"));
        }
        result => result?,
    };
    // Writes may wait, as for a reader that is slow.
    fcntl_setfl(&file, OFlags::APPEND)?;
    Ok(file)
}
