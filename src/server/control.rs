//! The control socket: one line of JSON in, one out. The command and the process may be different versions.

use std::collections::BTreeMap;
use std::io::{self, BufRead, BufReader, Write};
use std::net::IpAddr;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::{DirBuilderExt, FileTypeExt};
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use bytes::Bytes;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use socket2::{Domain, SockAddr, Socket, Type};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt};
use tokio::net::{UnixListener, UnixStream};
use tokio::time::timeout;

use super::access::{self, Enforcement};
use super::process::{Process, ProcessPhase};
use super::status::StatusReport;
use super::{handover, reload};
use crate::acl::{AccessRules, BlockRule};
use crate::config::HostPort;
use crate::net::{self, Task, spawn_task};
use crate::proxy;
use crate::telemetry::clients;
use crate::telemetry::panics::critical;
use crate::upstream::{Pool, WorkKind};
use crate::who::Who;

/// Room for the access rules, whose revocation lists can be large.
const MAX_LINE_BYTES: u64 = 256 << 20;
const LINE_TIMEOUT: Duration = Duration::from_secs(5);
/// Longer than a handover may take.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(60);
/// How soon a predecessor learns of a change in the file's access rules.
const TELL_INTERVAL: Duration = Duration::from_millis(100);
const MAX_LISTED_CLIENTS: usize = 10;
const MAX_TOP_CLIENTS: usize = 100;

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
    },
    /// Answered with an `Enforcement`, as are the next two.
    Block {
        who: Who,
        until: Option<SystemTime>,
        force: bool,
    },
    Unblock {
        who: Who,
    },
    /// Only from a successor.
    Rules {
        rules: Arc<AccessRules>,
    },
}

/// What is still open on a backend.
#[derive(Serialize, Deserialize)]
pub(crate) struct BackendUsage {
    pub drained: bool,
    /// Requests, streams and connections.
    pub open: usize,
    /// The clients that have the most of them.
    pub holders: Vec<ClientUsage>,
    /// Whether the pool has a backend in service.
    pub pool_ready: bool,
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
    let exchange = || {
        let mut stream = std::os::unix::net::UnixStream::connect(socket)?;
        stream.set_read_timeout(Some(ANSWER_TIMEOUT))?;
        stream.write_all(format!("{}\n", serde_json::to_string(request)?).as_bytes())?;
        let mut line = String::new();
        BufReader::new(stream).read_line(&mut line)?;
        io::Result::Ok(serde_json::from_str(&line)?)
    };
    exchange().map_err(|error| {
        let fix = match error.kind() {
            io::ErrorKind::NotFound | io::ErrorKind::ConnectionRefused => {
                "\nfix: check that apilb runs, and with this control_socket"
            }
            io::ErrorKind::PermissionDenied => "\nfix: run this as root, or as the user that apilb runs as",
            _ => "",
        };
        format!("no answer on {}: {error}{fix}", socket.display())
    })?
}

/// The listening Unix socket. Dropping it removes its file, unless a successor has taken it over.
pub(super) struct ControlSocket {
    pub path: PathBuf,
    listener: Rc<UnixListener>,
    serving: Option<Task>,
    owns_file: bool,
}

impl ControlSocket {
    pub(crate) fn open(path: &Path, inherited: Option<(PathBuf, OwnedFd)>) -> Result<Self, String> {
        let inherited = inherited.filter(|(theirs, _)| theirs == path).map(|(_, socket)| socket);
        let owns_file = inherited.is_none();
        let listener =
            inherited.map_or_else(|| bind(path), Ok).and_then(|socket| UnixListener::from_std(socket.into()));
        let listener = listener.map_err(|error| {
            let fix = match error.kind() {
                io::ErrorKind::AddrInUse => {
                    "another apilb runs with it, or the path is no socket; use `apilb handover`, or another path"
                }
                _ => "choose a short path in a directory that apilb's user can write to",
            };
            format!("cannot open the control socket {}: {error}\nfix: {fix}", path.display())
        })?;
        Ok(Self { path: path.into(), listener: Rc::new(listener), serving: None, owns_file })
    }

    pub(crate) fn serve(&mut self, process: &Rc<Process>) {
        let (listener, process) = (self.listener.clone(), process.clone());
        self.owns_file = true;
        self.serving = Some(spawn_task(critical("control socket", async move {
            loop {
                match listener.accept().await {
                    Ok((stream, _)) => drop(tokio::task::spawn_local(serve_connection(process.clone(), stream))),
                    Err(_) => tokio::time::sleep(Duration::from_millis(50)).await,
                }
            }
        })));
    }

    pub(crate) fn leave_to_successor(mut self) {
        self.owns_file = false;
    }
}

impl AsFd for ControlSocket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.listener.as_fd()
    }
}

impl Drop for ControlSocket {
    fn drop(&mut self) {
        if self.owns_file {
            let _ = std::fs::remove_file(&self.path);
        }
    }
}

fn bind(path: &Path) -> io::Result<OwnedFd> {
    if let Some(folder) = path.parent() {
        std::fs::DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
    }
    let is_socket = std::fs::symlink_metadata(path).is_ok_and(|metadata| metadata.file_type().is_socket());
    let refused = |error: io::Error| error.kind() == io::ErrorKind::ConnectionRefused;
    // A socket that refuses connections was left by a process that was killed.
    if is_socket && std::os::unix::net::UnixStream::connect(path).is_err_and(refused) {
        std::fs::remove_file(path)?;
    }
    let socket = Socket::new(Domain::UNIX, Type::STREAM.nonblocking(), None)?;
    // The file takes the socket's mode, so there is no moment at which others can connect.
    rustix::fs::fchmod(&socket, rustix::fs::Mode::from_raw_mode(0o600))?;
    socket.bind(&SockAddr::unix(path)?)?;
    socket.listen(128)?;
    Ok(socket.into())
}

/// A control connection: requests and answers, a line of JSON each.
pub(super) struct ControlConn(tokio::io::BufReader<UnixStream>);

impl ControlConn {
    pub(crate) fn new(socket: OwnedFd) -> io::Result<Self> {
        let socket = std::os::unix::net::UnixStream::from(socket);
        socket.set_nonblocking(true)?;
        Ok(Self(tokio::io::BufReader::new(UnixStream::from_std(socket)?)))
    }

    /// After a handover, the streams that are left here must still follow drains and access rules.
    pub(crate) async fn serve_successor(mut self, process: Rc<Process>) {
        while let Some(request) = self.receive().await {
            match request {
                Ok(ControlRequest::Backend { pool, backend, drained }) => {
                    self.send(&ask_backend(&process, pool, backend, drained).await.map(Result::ok)).await;
                }
                Ok(ControlRequest::Rules { rules }) => {
                    proxy::update_rules(Arc::unwrap_or_clone(rules));
                    self.send(&Ok::<_, String>(enforce(&process, Vec::new()).await)).await;
                }
                _ => self.send(&Err::<(), _>("an earlier apilb process does not know this request")).await,
            }
        }
    }

    async fn receive<T: DeserializeOwned>(&mut self) -> Option<serde_json::Result<T>> {
        let mut line = String::new();
        let length = (&mut self.0).take(MAX_LINE_BYTES).read_line(&mut line).await.ok()?;
        (length > 0).then(|| serde_json::from_str(&line))
    }

    /// Ignores errors: a broken connection shows at the next `receive`.
    async fn send(&mut self, message: &impl Serialize) {
        let _ = self.0.write_all(format!("{}\n", json!(message)).as_bytes()).await;
    }
}

/// The control connection to the process that this one took over from, which answers for its own predecessors too.
pub(super) struct PredecessorConn {
    conn: ControlConn,
    /// Requests that have no answer yet. The late answer to one that timed out must be skipped.
    unanswered: usize,
    /// The rest of a request that timed out while it was written.
    unsent: Bytes,
    takes_rules: bool,
}

impl PredecessorConn {
    pub(crate) fn new(conn: ControlConn, takes_rules: bool) -> Self {
        Self { conn, unanswered: 0, unsent: Bytes::new(), takes_rules }
    }

    /// `None` once the predecessor has exited, or if it does not know the backend.
    async fn ask<T: DeserializeOwned>(&mut self, request: &ControlRequest) -> Result<Option<T>, String> {
        // A broken connection shows at `receive`.
        let _ = self.conn.0.write_all_buf(&mut self.unsent).await;
        self.unanswered += 1;
        self.unsent = format!("{}\n", json!(request)).into();
        let _ = self.conn.0.write_all_buf(&mut self.unsent).await;
        loop {
            let Some(answer) = self.conn.receive().await else { return Ok(None) };
            self.unanswered -= 1;
            if self.unanswered == 0 {
                return answer.map_err(|error| format!("an earlier apilb process gave no readable answer: {error}"))?;
            }
        }
    }

    /// Sends it the rules in force.
    async fn tell_rules(&mut self) -> Enforcement {
        let pid = self.conn.0.get_ref().peer_cred().ok().and_then(|credentials| credentials.pid());
        let name = pid.map_or("an earlier apilb process".into(), |pid| format!("the earlier apilb process {pid}"));
        let unreached = |why: &str, pending| {
            let warning = format!(
                "{name} {why}, so the streams that it still holds go on; fix: send it SIGTERM twice, which ends them all"
            );
            Enforcement { ended: 0, warnings: vec![warning], pending }
        };
        if self.has_ended() {
            return Enforcement::default();
        }
        if !self.takes_rules {
            return unreached("is of a version that cannot be told of access rules", false);
        }
        match timeout(LINE_TIMEOUT, self.ask(&ControlRequest::Rules { rules: proxy::rules_in_force() })).await {
            Ok(Ok(enforcement)) => enforcement.unwrap_or_default(),
            Ok(Err(error)) => unreached(&format!("did not take the access rules ({error})"), false),
            Err(_) => unreached("does not answer", true),
        }
    }

    pub(crate) fn has_ended(&self) -> bool {
        net::peer_has_closed(self.conn.0.get_ref())
    }
}

/// Ends what the rules in force deny, in this process and in its predecessors.
async fn enforce(process: &Process, mut warnings: Vec<String>) -> Enforcement {
    let ours = proxy::review_permits();
    let mut theirs = tell_predecessor(process).await;
    warnings.append(&mut theirs.warnings);
    Enforcement { ended: ours.await + theirs.ended, warnings, ..theirs }
}

async fn tell_predecessor(process: &Process) -> Enforcement {
    match &mut *process.predecessor.lock().await {
        Some(conn) => conn.tell_rules().await,
        None => Enforcement::default(),
    }
}

/// Passes on each change of the rules, from the start, a reload or a renewed list, until the predecessor has taken it.
pub(super) async fn keep_predecessor_told(process: Rc<Process>) {
    let mut told = None;
    while process.has_predecessor() && process.phase.get() == ProcessPhase::Serving {
        let revision = proxy::rules_revision();
        // A command holds that lock, and tells the predecessor itself in order to count what it ends.
        if told != Some(revision) && process.changing.try_lock().is_ok() {
            let Enforcement { warnings, pending, .. } = tell_predecessor(&process).await;
            if !proxy::rules_in_force().deny_nobody() {
                warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
            }
            told = (!pending).then_some(revision);
        }
        tokio::time::sleep(TELL_INTERVAL).await;
    }
}

async fn serve_connection(process: Rc<Process>, stream: UnixStream) {
    let mut conn = ControlConn(tokio::io::BufReader::new(stream));
    let Ok(Some(request)) = timeout(LINE_TIMEOUT, conn.receive()).await else { return };
    let result = match request {
        Ok(request) => answer(&process, request).await,
        Err(error) => Err(format!("the running process does not know this request: {error}")),
    };
    conn.send(&result).await;
}

async fn answer(process: &Rc<Process>, request: ControlRequest) -> Result<Value, String> {
    Ok(match request {
        ControlRequest::Status => json!(StatusReport::of(process)),
        ControlRequest::Top => json!(clients::report(MAX_TOP_CLIENTS)),
        // A panic half-way through one of these two could leave the ports closed.
        ControlRequest::Reload => {
            let revision = proxy::rules_revision();
            let warnings = critical("reload", reload::reload(process)).await?;
            json!(if revision == proxy::rules_revision() {
                warnings
            } else {
                enforce(process, warnings).await.warnings
            })
        }
        ControlRequest::Handover { binary } => json!(critical("handover", handover::hand_over(process, binary)).await?),
        ControlRequest::Backend { pool, backend, drained: None } => {
            json!(ask_backend(process, pool, backend, None).await??)
        }
        ControlRequest::Backend { pool, backend, drained } => {
            let _changing = begin_change(process).await?;
            json!(ask_backend(process, pool, backend, drained).await??)
        }
        ControlRequest::Block { who, until, force } => {
            let _changing = begin_change(process).await?;
            json!(enforce(process, access::block(&process.config(), BlockRule::new(who, until), force).await?).await)
        }
        ControlRequest::Unblock { who } => {
            let _changing = begin_change(process).await?;
            let warnings = access::unblock(&process.config(), &who)?;
            json!(Enforcement { warnings, ..enforce(process, Vec::new()).await })
        }
        ControlRequest::Rules { .. } => return Err("rules are taken only from a successor".into()),
    })
}

/// Waits for any handover, since the successor would not inherit a drain or a rule that was set during it.
async fn begin_change(process: &Process) -> Result<tokio::sync::MutexGuard<'_, ()>, String> {
    let changing = process.changing.lock().await;
    if process.successor.get().is_some() {
        return Err("this process has just handed over; run the command again".into());
    }
    Ok(changing)
}

/// A backend's usage, or the reason why no such backend is known.
type BackendLookup = Result<BackendUsage, String>;

/// Adds up this process and its predecessors. Fails if a predecessor does not answer, or the address is malformed.
async fn ask_backend(
    process: &Process,
    pool: String,
    backend: String,
    drained: Option<bool>,
) -> Result<BackendLookup, String> {
    let names = || process.pools().iter().map(|pool| pool.name.to_string()).collect::<Vec<_>>().join(", ");
    let target = backend.parse().map_err(|error| format!("{backend:?} is no address: {error}"))?;
    let found = process.pool(&pool).ok_or_else(|| format!("there is no pool {pool:?}; the pools are: {}", names()));
    let pool_ready = found.as_ref().is_ok_and(|pool| pool.has_backend_in_service());
    let ours = found.and_then(|pool| usage(&pool, &target, drained));
    let mut predecessor = process.predecessor.lock().await;
    let Some(conn) = &mut *predecessor else { return Ok(ours) };
    let silent = "an earlier apilb process, which may still have streams on this backend, does not answer\n\
        fix: run the command again, or end that process";
    let theirs =
        timeout(LINE_TIMEOUT, conn.ask::<BackendUsage>(&ControlRequest::Backend { pool, backend, drained })).await;
    Ok(match (ours, theirs.map_err(|_| silent)??) {
        (ours, None) => ours,
        // A reload has removed the backend here, and the earlier process sees no reloads.
        (Err(_), Some(theirs)) => Ok(BackendUsage { pool_ready, ..theirs }),
        (Ok(mut ours), Some(theirs)) => {
            ours.open += theirs.open;
            ours.holders.extend(theirs.holders);
            Ok(ours)
        }
    })
}

fn usage(pool: &Pool, target: &HostPort, drained: Option<bool>) -> BackendLookup {
    let backends = pool.named(target);
    if backends.is_empty() && !pool.unresolved().contains(target) && !pool.drained().contains(target) {
        let known: Vec<_> = pool.backends().iter().map(|backend| backend.address.to_string()).collect();
        return Err(format!("pool {:?} has no backend {target}; its backends are: {}", pool.name, known.join(", ")));
    }
    if let Some(drained) = drained {
        pool.set_drained(target, drained);
    }
    let mut counts = BTreeMap::<_, usize>::new();
    for stream in backends.iter().flat_map(|backend| backend.streams()) {
        let info = &stream.info;
        if let Some(client) = info.client {
            *counts.entry((info.kind, client, info.user.clone())).or_default() += 1;
        }
    }
    let holders = counts.into_iter().map(|((kind, client, user), count)| ClientUsage {
        kind,
        client,
        user: user.as_deref().map(str::to_owned),
        count,
    });
    let mut holders: Vec<_> = holders.collect();
    holders.sort_by_key(|client| std::cmp::Reverse(client.count));
    holders.truncate(MAX_LISTED_CLIENTS);
    Ok(BackendUsage {
        drained: backends.iter().any(|backend| backend.status().drained) || pool.drained().contains(target),
        open: backends.iter().map(|backend| backend.open_streams() + backend.open(WorkKind::Request)).sum(),
        holders,
        pool_ready: pool.has_backend_in_service(),
    })
}
