//! What a panic does. Each is logged and counted. In a connection's or a request's task it ends only that task.
//!
//! A thread or a background task that the process cannot do without is wrapped as *critical*. Its panic ends the
//! process, so that a supervisor restarts it and keepalived moves its address. Left running, it would look alive.

use std::backtrace::{Backtrace, BacktraceStatus};
use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::thread::JoinHandle;

use futures_util::FutureExt;

use super::log;

/// The code with which any Rust program ends after a panic.
const EXIT_CODE: i32 = 101;

static COUNT: AtomicU64 = AtomicU64::new(0);

/// Sends panics to the log, where they keep its format and a full pipe cannot block the thread that panicked.
pub(crate) fn install_hook() {
    let default_hook = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        COUNT.fetch_add(1, Relaxed);
        let thread = std::thread::current();
        // The log's threads are critical too. They cannot be wrapped, since this module depends on the log.
        if thread.name() == Some(log::STDERR.name) {
            default_hook(panic);
            std::process::exit(EXIT_CODE);
        }
        // A formatted message can quote the data at fault, such as a header with a token, so only a literal is logged.
        let cause = panic.payload().downcast_ref::<&'static str>().copied();
        let backtrace = Some(Backtrace::capture()).filter(|trace| trace.status() == BacktraceStatus::Captured);
        tracing::error!(
            thread = thread.name(),
            cause,
            backtrace = backtrace.map(display),
            fix = "this is a bug in apilb; please report it",
            "panicked at {}",
            panic.location().map(ToString::to_string).unwrap_or_default(),
        );
        if thread.name() == Some(log::ACCESS_FILE.name) {
            exit(log::ACCESS_FILE.name);
        }
    }));
}

pub(crate) fn count() -> u64 {
    COUNT.load(Relaxed)
}

/// Runs `future`, and ends the process if it panics. Cancelling it ends nothing.
pub(crate) async fn critical<T>(name: &'static str, future: impl Future<Output = T>) -> T {
    AssertUnwindSafe(future).catch_unwind().await.unwrap_or_else(|_| exit(name))
}

/// Starts a thread whose panic ends the process. Tasks that are spawned on it are not critical unless wrapped.
pub(crate) fn spawn_critical_thread(name: String, run: impl FnOnce() + Send + 'static) -> io::Result<JoinHandle<()>> {
    let builder = std::thread::Builder::new().name(name.clone());
    builder.spawn(move || catch_unwind(AssertUnwindSafe(run)).unwrap_or_else(|_| exit(&name)))
}

fn exit(part: &str) -> ! {
    tracing::error!(part, "ending the process, which cannot work without this part");
    log::flush();
    std::process::exit(EXIT_CODE)
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use super::*;
    use crate::config::LogFormat;
    use crate::net::spawn_task;
    use crate::telemetry::{Exposition, metrics};

    const CHILD: &str = "APILB_TEST_CHILD";

    /// Runs the calling test again in a process of its own, where it does `scenario`. Returns the exit code and the log.
    fn in_own_process(scenario: impl AsyncFnOnce()) -> (Option<i32>, String) {
        if std::env::var_os(CHILD).is_some() {
            log::init(LogFormat::Json, tracing::Level::INFO);
            install_hook();
            let runtime = tokio::runtime::Builder::new_current_thread().build_local(Default::default()).unwrap();
            runtime.block_on(scenario());
            log::flush();
            std::process::exit(0);
        }
        let test = std::thread::current().name().unwrap().to_owned();
        let mut command = Command::new(std::env::current_exe().unwrap());
        let output = command.args(["--exact", &test, "--nocapture"]).env(CHILD, "1").output().unwrap();
        (output.status.code(), String::from_utf8(output.stderr).unwrap())
    }

    #[test]
    fn a_critical_threads_panic_ends_the_process() {
        let (code, log) = in_own_process(async || {
            let _ = spawn_critical_thread("worker-0".into(), || panic!("broken")).unwrap().join();
        });
        assert_eq!(code, Some(101), "{log}");
        assert!(log.contains(r#""cause":"broken""#) && log.contains(r#""part":"worker-0""#), "{log}");
    }

    #[test]
    fn the_log_threads_panic_ends_the_process_and_is_still_printed() {
        let (code, log) = in_own_process(async || {
            let _ =
                std::thread::Builder::new().name(log::STDERR.name.into()).spawn(|| panic!("broken")).unwrap().join();
        });
        assert_eq!(code, Some(101), "{log}");
        assert!(log.lines().any(|line| line == "broken"), "{log}");
    }

    #[test]
    fn a_critical_tasks_panic_ends_the_process() {
        let (code, log) = in_own_process(async || {
            let _ = tokio::task::spawn_local(critical("health monitor", async { panic!("broken") })).await;
        });
        assert_eq!(code, Some(101), "{log}");
        assert!(log.contains("panicked at src/") && log.contains(r#""part":"health monitor""#), "{log}");
    }

    #[test]
    fn a_connections_panic_ends_only_that_task_and_is_counted_without_its_data() {
        let (code, log) = in_own_process(async || {
            let connection = async {
                let _owned = spawn_task(critical("cancelled", std::future::pending()));
                tokio::task::yield_now().await;
                panic!("cannot parse {}", String::from("Bearer secret"));
            };
            critical("accept loop", async { assert!(tokio::task::spawn_local(connection).await.is_err()) }).await;
            tokio::task::yield_now().await;
            let mut scrape = Exposition::default();
            metrics::collect(&mut scrape);
            eprintln!("{}", scrape.encode().unwrap());
        });
        assert_eq!(code, Some(0), "{log}");
        assert!(log.contains("\napilb_panics_total 1\n") && log.contains("panicked at src/"), "{log}");
        assert!(!log.contains("secret"), "{log}");
    }
}
