//! A thread that writes log lines, and its bounded queue. A line that cannot be queued or written is dropped and counted.

use std::io::{self, Write};
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::sync::mpsc::{Receiver, Sender, channel};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use super::file::LogFile;
use crate::net::Guarded;
use crate::telemetry::throttle::Throttle;

const MAX_QUEUED_BYTES: usize = 8 << 20;
/// The thread naps for this long when it has caught up. Waking it for each line would cost more than the line.
const GATHER_TIME: Duration = Duration::from_millis(1);
/// Short, since the ports stay closed until a process that is stopping has exited.
const FLUSH_TIMEOUT: Duration = Duration::from_millis(150);

/// The process's log, and the access log unless that has a file.
pub(crate) static STDERR: LogWriter = LogWriter::new("log");
/// It has a thread of its own, so that a disk that hangs cannot hold up the warning about it.
pub(crate) static ACCESS_FILE: LogWriter = LogWriter::new("access-log");

pub(crate) struct LogWriter {
    /// Of the log, and of its thread.
    pub name: &'static str,
    /// The thread starts with the first line.
    jobs: OnceLock<Sender<WriteJob>>,
    queued_bytes: AtomicUsize,
    dropped: AtomicU64,
    outage: Guarded<Option<LogOutage>>,
    warnings: Throttle,
}

/// Lasts from a dropped line until the writer has caught up.
struct LogOutage {
    cause: String,
    lost_lines: u64,
}

enum WriteJob {
    /// Without a file, to standard error.
    Line(Vec<u8>, Option<Arc<LogFile>>),
    Flush(Sender<()>),
}

impl LogWriter {
    const fn new(name: &'static str) -> Self {
        Self {
            name,
            jobs: OnceLock::new(),
            queued_bytes: AtomicUsize::new(0),
            dropped: AtomicU64::new(0),
            outage: Guarded::new(None),
            warnings: Throttle::new(),
        }
    }

    pub(crate) fn queue(&'static self, line: Vec<u8>, file: Option<Arc<LogFile>>) {
        let jobs = self.jobs.get_or_init(|| {
            let (sender, jobs) = channel();
            // Without the thread, sending fails and lines are counted as dropped.
            let _ = std::thread::Builder::new().name(self.name.into()).spawn(|| self.run(jobs));
            sender
        });
        let (length, is_for_file) = (line.len(), file.is_some());
        let is_full = self.queued_bytes.fetch_add(length, Relaxed) > MAX_QUEUED_BYTES;
        if is_full || jobs.send(WriteJob::Line(line, file)).is_err() {
            self.queued_bytes.fetch_sub(length, Relaxed);
            self.drop_line("lines come faster than they can be written".into(), is_for_file);
        }
    }

    /// Waits a moment for the queued lines to be written.
    pub(crate) fn flush(&self) {
        let (done, wait) = channel();
        if self.jobs.get().is_some_and(|jobs| jobs.send(WriteJob::Flush(done)).is_ok()) {
            let _ = wait.recv_timeout(FLUSH_TIMEOUT);
        }
    }

    pub(crate) fn dropped(&self) -> u64 {
        self.dropped.load(Relaxed)
    }

    /// Why lines are being lost, if they are.
    pub(crate) fn error(&self) -> Option<String> {
        self.outage.lock().as_ref().map(|outage| outage.cause.clone())
    }

    fn run(&self, jobs: Receiver<WriteJob>) {
        let mut is_mid_line = false;
        let next_later = || {
            std::thread::sleep(GATHER_TIME);
            jobs.recv().ok()
        };
        while let Some(job) = jobs.try_recv().ok().or_else(next_later) {
            let (line, file) = match job {
                WriteJob::Line(line, file) => (line, file),
                WriteJob::Flush(done) => {
                    let _ = done.send(());
                    continue;
                }
            };
            let written = match &file {
                Some(file) => file.get().and_then(|file| write_line(file, &line, &mut is_mid_line)),
                None => write_line(io::stderr(), &line, &mut is_mid_line),
            };
            let has_caught_up = self.queued_bytes.fetch_sub(line.len(), Relaxed) == line.len();
            match written {
                Ok(()) if has_caught_up => self.end_outage(),
                Ok(()) => {}
                Err(error) => self.drop_line(error.to_string(), file.is_some()),
            }
        }
    }

    fn drop_line(&self, cause: String, is_for_file: bool) {
        self.dropped.fetch_add(1, Relaxed);
        // Trouble with standard error can be told only afterwards: a warning now would be one more line to drop.
        if is_for_file && let Some(count) = self.warnings.due() {
            let fix = "make room on the disk of log.access, start its reader if it is a pipe, or give it another path and reload";
            tracing::warn!(error = cause, count, fix, "cannot write the access log; its lines are being lost");
        }
        let mut outage = self.outage.lock();
        let lost_lines = outage.as_ref().map_or(0, |outage| outage.lost_lines) + 1;
        *outage = Some(LogOutage { cause, lost_lines });
    }

    fn end_outage(&self) {
        let Some(LogOutage { cause, lost_lines }) = self.outage.lock().take() else { return };
        tracing::warn!(log = self.name, lost_lines, error = cause, "a log lost lines, and is being written again");
    }
}

/// A disk can fill in the middle of a line. That fragment is ended first, so that it does not spoil the next line too.
fn write_line(mut out: impl Write, line: &[u8], is_mid_line: &mut bool) -> io::Result<()> {
    if *is_mid_line {
        out.write_all(b"\n")?;
        *is_mid_line = false;
    }
    let written = match out.write(line) {
        Err(error) if error.kind() == io::ErrorKind::Interrupted => 0,
        result => result?,
    };
    out.write_all(&line[written..]).inspect_err(|_| *is_mid_line = written > 0)
}
