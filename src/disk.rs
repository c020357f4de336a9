//! File operations that give up in time, since a named pipe or a network file system can hang for ever.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError, mpsc};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};

/// Far longer than a busy disk takes, and short enough for an operator who waits for a command.
const TIMEOUT: Duration = Duration::from_secs(5);

/// Threads that were given up on. A path has one at most, so that a late write cannot undo a newer one.
static STALLED: Mutex<Vec<(PathBuf, JoinHandle<()>)>> = Mutex::new(Vec::new());

/// Does `job` with `path` on a thread of its own, and blocks until it ends or `TIMEOUT` has passed.
pub(crate) fn with_timeout<T: Send + 'static>(
    path: &Path,
    job: impl FnOnce(&Path) -> io::Result<T> + Send + 'static,
) -> io::Result<T> {
    let stalled = || STALLED.lock().unwrap_or_else(PoisonError::into_inner);
    stalled().retain(|(_, thread)| !thread.is_finished());
    if stalled().iter().any(|(stalled, _)| stalled == path) {
        return Err(timed_out());
    }
    let ((report, result), owned) = (mpsc::channel(), path.to_owned());
    let thread = std::thread::Builder::new().name("disk".into()).spawn(move || drop(report.send(job(&owned))))?;
    result.recv_timeout(TIMEOUT).unwrap_or_else(|_| {
        stalled().push((path.to_owned(), thread));
        Err(timed_out())
    })
}

fn timed_out() -> io::Error {
    let message =
        format!("it gave no answer in {TIMEOUT:?}, so it may be a named pipe, or on a file system that hangs");
    io::Error::new(io::ErrorKind::TimedOut, message)
}

/// Reads a file's first `limit` bytes. A pipe that the shell passed, as with `<(...)`, may take its time.
pub(crate) fn read(path: &Path, limit: u64) -> io::Result<Vec<u8>> {
    if ["/dev/stdin", "/dev/fd", "/proc/self/fd"].iter().any(|passed| path.starts_with(passed)) {
        return read_until(path, limit, None);
    }
    let deadline = Instant::now() + TIMEOUT;
    with_timeout(path, move |path| read_until(path, limit, Some(deadline)))
}

/// Never blocks on a named pipe, since nothing could free the thread once that pipe had been deleted.
fn read_until(path: &Path, limit: u64, deadline: Option<Instant>) -> io::Result<Vec<u8>> {
    let file = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path)?;
    let (mut rest, mut bytes) = ((&file).take(limit), Vec::new());
    loop {
        let left = deadline.and_then(|end| Timespec::try_from(end.saturating_duration_since(Instant::now())).ok());
        if rustix::io::retry_on_intr(|| poll(&mut [PollFd::new(&file, PollFlags::IN)], left.as_ref()))? == 0 {
            return Err(timed_out());
        }
        match rest.read_to_end(&mut bytes) {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
            result => return result.map(|_| bytes),
        }
    }
}

/// Writes a file that only its owner can read. A crash or a power cut at any point leaves the old text or the new.
///
/// An old file that `is_broken` may be something else altogether, so it is kept, under a name that ends in `.broken`.
pub(crate) fn replace(path: &Path, text: String, is_broken: bool) -> io::Result<()> {
    with_timeout(path, move |path| {
        let is_there = match fs::metadata(path) {
            Ok(metadata) if !metadata.is_file() => return Err(io::Error::other("it is not a regular file")),
            other => other.is_ok(),
        };
        let folder = path.parent().unwrap_or(path);
        fs::create_dir_all(folder)?;
        let mut new = tempfile::Builder::new().prefix(".apilb-").tempfile_in(folder)?;
        writeln!(new, "{text}")?;
        new.as_file().sync_all()?;
        if is_broken && is_there {
            fs::rename(path, path.with_added_extension("broken"))?;
        }
        new.persist(path)?;
        File::open(folder)?.sync_all()
    })
}

/// Runs the functions above for a thread that must not block, as the one that accepts connections.
pub(crate) async fn unblocked<T: Send + 'static>(
    job: impl FnOnce() -> io::Result<T> + Send + 'static,
) -> io::Result<T> {
    tokio::task::spawn_blocking(job).await?
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_named_pipe_is_read_whole_when_its_writer_comes_late_and_pauses() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("pipe");
        rustix::fs::mkfifoat(rustix::fs::CWD, &path, rustix::fs::Mode::RWXU).unwrap();
        std::thread::scope(|scope| {
            scope.spawn(|| {
                let mut pipe = File::options().write(true).open(&path).unwrap();
                for part in ["one ", "two"] {
                    std::thread::sleep(Duration::from_millis(20));
                    pipe.write_all(part.as_bytes()).unwrap();
                }
            });
            assert_eq!(read(&path, 100).unwrap(), b"one two");
        });
    }

    #[test]
    fn a_path_that_hangs_takes_no_other_job_until_it_has_answered() {
        let (path, (release, held)) = (Path::new("hangs"), mpsc::channel::<()>());
        assert_eq!(with_timeout(path, move |_| Ok(held.recv())).unwrap_err().kind(), io::ErrorKind::TimedOut);
        assert!(with_timeout(path, |_| Ok(())).is_err() && with_timeout(Path::new("other"), |_| Ok(())).is_ok());
        drop(release);
        while with_timeout(path, |_| Ok(())).is_err() {
            std::thread::yield_now();
        }
    }
}
