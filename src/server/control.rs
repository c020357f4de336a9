//! The control protocol: one line of JSON in, one out. The command and the process may be different versions.

use std::io::{self, BufRead, BufReader, Write};
use std::net::IpAddr;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::json;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;

use crate::acl::AccessRules;
use crate::telemetry::pod_streams::{PodStreamId, PodStreamReport};
use crate::upstream::WorkKind;
use crate::who::Who;

/// Room for the access rules, whose revocation lists can be large.
pub(crate) const MAX_LINE_BYTES: u64 = 256 << 20;
/// For a command to send its request, and for an earlier process to answer.
pub(super) const LINE_TIMEOUT: Duration = Duration::from_secs(5);
/// Longer than a handover may take.
pub(crate) const ANSWER_TIMEOUT: Duration = Duration::from_secs(60);

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case", tag = "command")]
pub(crate) enum ControlRequest {
    /// Answered with a `StatusReport`.
    Status,
    /// Answered with a `TopReport`.
    Top,
    /// Answered with the warnings.
    Reload,
    /// Answered with the new process's id.
    Handover {
        binary: Option<PathBuf>,
    },
    /// Answered with a `BackendUsage`. Without `drained`, it only asks.
    Backend {
        pool: String,
        backend: String,
        drained: Option<bool>,
        /// Drains even the last ready backend.
        #[serde(default)]
        force: bool,
    },
    /// Answered with an `Enforcement`, as are the other blocks and unblocks, and `Rules`.
    Block(BlockRequest),
    /// A block for one pool. A version that does not know of those must refuse it, and not apply it to every pool.
    PoolBlock(BlockRequest),
    Unblock(UnblockRequest),
    /// An unblock for one pool, which such a version must refuse too.
    PoolUnblock(UnblockRequest),
    /// Answered with a `StreamList`, of one backend's streams if that is given as `[POOL/]ADDRESS`.
    Streams {
        backend: Option<String>,
    },
    /// Answered with the stream's `PodStreamReport`, or with null if it is not open.
    Close {
        id: PodStreamId,
    },
    /// Only from a successor.
    Rules {
        rules: Arc<AccessRules>,
    },
}

#[derive(Serialize, Deserialize)]
pub(crate) struct BlockRequest {
    pub who: Who,
    pub pool: Option<Arc<str>>,
    pub until: Option<SystemTime>,
    pub force: bool,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct UnblockRequest {
    pub who: Who,
    pub pool: Option<Arc<str>>,
}

/// What is still open on a backend.
#[derive(Serialize, Deserialize)]
pub(crate) struct BackendUsage {
    pub drained: bool,
    /// Requests, streams and connections.
    pub open: usize,
    /// The clients that have the most of them.
    pub holders: Vec<ClientUsage>,
    /// The execs, attaches and port-forwards among them.
    #[serde(default)]
    pub pod_streams: Vec<PodStreamReport>,
    /// Whether the pool has a backend in service.
    pub pool_ready: bool,
    /// Its state by its probes, with the reason, unless they pass.
    pub not_ready: Option<String>,
    /// The request drained or undrained it.
    #[serde(default)]
    pub changed: bool,
    #[serde(default)]
    pub warnings: Vec<String>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct ClientUsage {
    pub kind: WorkKind,
    pub client: IpAddr,
    pub user: Option<String>,
    pub count: usize,
}

/// Sends one request to a running process, and returns its answer.
pub(crate) fn call<T: DeserializeOwned>(socket: &Path, request: &ControlRequest) -> Result<T, String> {
    let answer = exchange(socket, &serde_json::to_string(request).map_err(|error| error.to_string())?)?;
    serde_json::from_str(&answer).map_err(|error| format!("no readable answer on {}: {error}", socket.display()))?
}

/// As `call`, with the request and the answer as lines of JSON.
pub(crate) fn exchange(socket: &Path, request: &str) -> Result<String, String> {
    let exchange = || {
        let mut stream = std::os::unix::net::UnixStream::connect(socket)?;
        stream.set_read_timeout(Some(ANSWER_TIMEOUT))?;
        stream.write_all(format!("{request}\n").as_bytes())?;
        let mut line = String::new();
        BufReader::new(stream).read_line(&mut line)?;
        if line.ends_with('\n') { Ok(line) } else { Err(io::Error::from(io::ErrorKind::UnexpectedEof)) }
    };
    exchange().map_err(|error| {
        let fix = match error.kind() {
            io::ErrorKind::NotFound | io::ErrorKind::ConnectionRefused => {
                "\nfix: check that apilb runs, and with this control_socket"
            }
            io::ErrorKind::PermissionDenied => {
                "\nfix: run this as root, or as the user that apilb runs as; with --host, add --sudo"
            }
            _ => "",
        };
        format!("no answer on {}: {error}{fix}", socket.display())
    })
}

/// A control connection: requests and answers, a line of JSON each.
pub(super) struct ControlConn(pub tokio::io::BufReader<UnixStream>);

impl ControlConn {
    pub(crate) fn new(socket: OwnedFd) -> io::Result<Self> {
        let socket = std::os::unix::net::UnixStream::from(socket);
        socket.set_nonblocking(true)?;
        Ok(Self(tokio::io::BufReader::new(UnixStream::from_std(socket)?)))
    }

    pub(super) async fn receive<T: DeserializeOwned>(&mut self) -> Option<serde_json::Result<T>> {
        let mut line = String::new();
        let length = (&mut self.0).take(MAX_LINE_BYTES).read_line(&mut line).await.ok()?;
        (length > 0).then(|| serde_json::from_str(&line))
    }

    /// Ignores errors: a broken connection shows at the next `receive`.
    pub(super) async fn send(&mut self, message: &impl Serialize) {
        let _ = self.0.write_all(format!("{}\n", json!(message)).as_bytes()).await;
    }
}
