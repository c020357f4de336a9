//! What the black-box tests stand on: certificates, mock apiservers, the binary under test, and clients.
//!
//! Most tests start a [`Rig`], which is all of these together:
//!
//! ```ignore
//! let rig = Rig::with(2).set("timeouts.header", "1s").start().await;
//! let answer = rig.dial().cert(&Spec::user("alice").issue()).h2().await.get("/api").await;
//! assert_eq!(answer.status, 200);
//! ```

pub mod backend;
pub mod body;
pub mod client;
pub mod demo;
pub mod exec;
pub mod mock_api;
pub mod pki;
pub mod proxy;
pub mod raw;
pub mod rig;
pub mod store;
pub mod tls;
pub mod wire;

pub use backend::*;
pub use body::*;
pub use client::*;
pub use demo::*;
pub use mock_api::*;
pub use pki::*;
pub use proxy::*;
pub use raw::*;
pub use rig::*;
pub use store::*;
pub use wire::*;

use std::time::{Duration, Instant};

/// How long anything may take before a test fails. Generous, since the machine may be busy.
pub const PATIENCE: Duration = Duration::from_secs(30);

/// Awaits `future`, and fails the test if that takes longer than [`PATIENCE`].
pub async fn soon<T>(what: &str, future: impl Future<Output = T>) -> T {
    tokio::time::timeout(PATIENCE, future).await.unwrap_or_else(|_| panic!("timed out waiting for {what}"))
}

/// Asks until the answer is `Some`.
pub async fn eventually<T>(what: &str, mut ask: impl AsyncFnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        if let Some(found) = ask().await {
            return found;
        }
        assert!(start.elapsed() < PATIENCE, "timed out waiting for {what}");
        pause(25).await;
    }
}

/// Asks until the answer is yes.
pub async fn until(what: &str, mut ask: impl AsyncFnMut() -> bool) {
    eventually(what, async || ask().await.then_some(())).await;
}

/// Lets time pass. For showing that something does not happen; to wait for something, use [`until`].
pub async fn pause(milliseconds: u64) {
    tokio::time::sleep(Duration::from_millis(milliseconds)).await;
}

/// Bytes that are the same on each run, and in which a lost or repeated stretch shows.
pub fn noise(length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    fastrand::Rng::with_seed(length as u64).fill(&mut bytes);
    bytes
}

/// Fails the test unless this user may make a namespace of this kind, such as `--net`, and run `command` in it.
#[track_caller]
pub fn require_namespace(kind: &str, command: &[&str]) {
    let attempt = std::process::Command::new("unshare").args(["--map-root-user", kind]).args(command).output();
    let has_worked = attempt.as_ref().is_ok_and(|output| output.status.success());
    assert!(has_worked, "this test needs root or user namespaces, for `unshare {kind}` of {command:?}: {attempt:?}");
}

/// Raises this process's limit on open files as far as it may, and returns it.
pub fn allow_many_descriptors() -> u64 {
    use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
    let maximum = getrlimit(Resource::Nofile).maximum;
    let _ = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
    getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX)
}
