//! The facts of a running process, for `/status`, the status page, `apilb status` and the gauges of `/metrics`.

use std::collections::BTreeMap;
use std::net::SocketAddr;

use serde::{Deserialize, Serialize};

use super::access::BlockReport;
use super::drains::Drain;
use super::predecessor::PredecessorLoad;
use super::process::{Process, ProcessPhase};
use crate::config::NameRow;
use crate::k8s::pod_stream::PodStreamKind;
use crate::telemetry::clients::{self, TopReport};
use crate::telemetry::handshakes::{self, RecentFailure};
use crate::telemetry::{access, pod_streams};
use crate::text::{List, printable};
use crate::tls::{CertificateInfo, CrlInfo};
use crate::upstream::{Backend, BackendState, DiscoveryReport, FrontProxyVerdict, Pool, WorkKind};

/// Room for a dozen backends with their reasons.
const MAX_WARNING_LENGTH: usize = 4000;
/// `apilb top` shows more.
const MAX_CLIENTS: usize = 10;

#[derive(Serialize, Deserialize)]
pub(crate) struct StatusReport {
    pub version: String,
    pub pid: u32,
    pub uptime_seconds: u64,
    /// What `/readyz` says.
    pub ready: bool,
    pub stopping: bool,
    /// The addresses that `--wait-for-port` still waits for.
    #[serde(default)]
    pub waiting_for: Vec<SocketAddr>,
    /// The latest reload or renewal was refused, so the files are not what runs.
    pub reload_failed: bool,
    /// The latest reload changed the settings, a certificate or a revocation list.
    #[serde(default)]
    pub reload_changed: bool,
    /// Why the access log's file is losing lines, if it is.
    pub access_log_error: Option<String>,
    pub connections: usize,
    pub tasks: usize,
    /// The earlier processes that still carry streams after a handover. Those count in `pod_streams` and in `pools`.
    #[serde(default)]
    pub predecessors: Vec<u32>,
    /// How many execs, attaches and port-forwards are open.
    #[serde(default)]
    pub pod_streams: BTreeMap<PodStreamKind, u64>,
    pub pools: Vec<PoolReport>,
    pub listeners: Vec<ListenerReport>,
    /// All that are loaded: serving, front-proxy, probe and CA certificates.
    pub certificates: Vec<CertificateInfo>,
    pub failures: Vec<RecentFailure>,
    pub top: TopReport,
    pub blocks: Vec<BlockReport>,
    /// Those that were given by command.
    #[serde(default)]
    pub drains: Vec<Drain>,
    /// Where drains and blocks outlive a restart.
    pub state_file: Option<String>,
    /// Why that could not be read or written, with the fix.
    pub state_file_error: Option<String>,
    pub revocation_lists: Vec<CrlInfo>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct PoolReport {
    pub name: String,
    pub backends: Vec<BackendReport>,
    /// Configured names that have no address yet.
    pub unresolved: Vec<String>,
    /// Tokens in use whose user the apiserver has not told, so that `user:` and `group:` rules can miss them.
    #[serde(default)]
    pub unnamed_tokens: usize,
    /// Absent without `discover`.
    pub discovery: Option<DiscoveryReport>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct BackendReport {
    pub address: SocketAddr,
    /// As configured.
    pub name: String,
    pub state: BackendState,
    pub reason: String,
    /// What the probes say, also of a backend that is drained. Absent in the release's answer.
    pub health: Option<BackendState>,
    /// Time since the probes' result last changed.
    pub since_seconds: u64,
    pub weight: u32,
    pub backup: bool,
    pub drained: bool,
    /// Of Kubernetes. Absent until the backend has told it.
    pub version: Option<String>,
    /// Why new work avoids it, though it is ready.
    pub spared: Option<String>,
    /// Absent where no certificate users are carried.
    pub front_proxy: Option<FrontProxyState>,
    /// Why the front-proxy identity is refused, with the fix.
    pub front_proxy_error: Option<String>,
    /// Requests and passthrough connections so far. The fields below count what is open now.
    pub requests: u64,
    pub in_flight: usize,
    pub watches: usize,
    pub streams: usize,
    pub tunnels: usize,
    pub connections: usize,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum FrontProxyState {
    Pending,
    Accepted,
    Refused,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct ListenerReport {
    pub name: String,
    pub addresses: Vec<SocketAddr>,
    pub names: Vec<NameRow>,
}

impl StatusReport {
    pub(super) fn of(process: &Process) -> Self {
        let (config, (bound, _)) = (process.config(), process.addresses());
        let listeners = config.listeners.iter().map(|listener| ListenerReport {
            name: listener.name.to_string(),
            addresses: bound.iter().filter(|(name, _)| *name == listener.name).map(|(_, address)| *address).collect(),
            names: listener.names(&config.pools),
        });
        let mut status = Self {
            version: env!("CARGO_PKG_VERSION").into(),
            pid: std::process::id(),
            uptime_seconds: process.started.elapsed().as_secs(),
            ready: process.is_ready(),
            stopping: process.phase.get() == ProcessPhase::Stopping,
            waiting_for: process.awaited_ports(),
            reload_failed: process.stale_file.get() || process.stale_certificates.get(),
            access_log_error: access::error(),
            connections: process.workers.connections(),
            tasks: process.workers.tasks() + tokio::runtime::Handle::current().metrics().num_alive_tasks(),
            predecessors: Vec::new(),
            pod_streams: pod_streams::open(),
            pools: process.pools().iter().map(|pool| PoolReport::of(pool)).collect(),
            listeners: listeners.collect(),
            certificates: config.certificates().iter().map(|certificate| (**certificate).clone()).collect(),
            failures: handshakes::recent(),
            top: clients::report(MAX_CLIENTS),
            blocks: process.blocks.reports(&config),
            drains: process.drains.list(&process.pools()),
            state_file: super::state_file::path(&config).map(|path| path.to_string_lossy().into_owned()),
            state_file_error: process.state_file.error(),
            reload_changed: process.reload_changed.get(),
            revocation_lists: config.revocation_lists(),
        };
        process.predecessor_load.borrow().iter().for_each(|load| status.include(load));
        status
    }

    fn include(&mut self, load: &PredecessorLoad) {
        self.predecessors = [&[load.pid], &load.predecessors[..]].concat();
        load.pod_streams.iter().for_each(|(kind, count)| *self.pod_streams.entry(*kind).or_default() += count);
        for pool in &mut self.pools {
            for theirs in load.pools.iter().filter(|theirs| theirs.name == pool.name).flat_map(|pool| &pool.backends) {
                if let Some(ours) = pool.backends.iter_mut().find(|ours| ours.address == theirs.address) {
                    ours.watches += theirs.watches;
                    ours.streams += theirs.streams;
                    ours.tunnels += theirs.tunnels;
                    ours.connections += theirs.connections;
                }
            }
        }
    }

    /// For a reader who has shown no credential.
    pub(super) fn hide_users(&mut self) {
        self.top.hide_users();
        self.blocks.iter_mut().for_each(BlockReport::hide_users);
    }
}

impl PoolReport {
    /// A warning, if the pool cannot serve its clients, or cannot serve those with certificates.
    pub(crate) fn outage(&self) -> Option<String> {
        let ready: Vec<_> = self.backends.iter().filter(|backend| backend.state == BackendState::Ready).collect();
        let problem = if ready.is_empty() {
            let backends = self.backends.iter().map(|backend| match backend.reason.as_str() {
                "" => format!("{} is {}", backend.address, backend.state.as_str()),
                reason => format!("{} is {} ({reason})", backend.address, backend.state.as_str()),
            });
            let states: Vec<_> =
                backends.chain(self.unresolved.iter().map(|name| format!("{name} does not resolve"))).collect();
            format!("has no ready backend: {}; fix: `apilb check --live` tests each one", List(&states))
        } else {
            let refusals: Vec<_> =
                ready.iter().map(|backend| backend.front_proxy_error.as_ref()).collect::<Option<_>>()?;
            format!("cannot serve client certificates: {}", refusals[0])
        };
        Some(printable(&format!("pool {} {problem}", self.name), MAX_WARNING_LENGTH))
    }

    pub(super) fn of(pool: &Pool) -> Self {
        let checked = pool.carries_certificate_users();
        Self {
            name: pool.name.to_string(),
            backends: pool.backends().iter().map(|backend| BackendReport::of(pool, backend, checked)).collect(),
            unnamed_tokens: pool.tokens.unnamed(std::time::Instant::now()).without_name,
            unresolved: pool.unresolved().iter().map(ToString::to_string).collect(),
            discovery: pool.discovery(),
        }
    }
}

impl BackendReport {
    fn of(pool: &Pool, backend: &Backend, checked: bool) -> Self {
        let status = backend.status();
        let (front_proxy, front_proxy_error) = match &status.process.verdict {
            _ if !checked => (None, None),
            FrontProxyVerdict::Pending => (Some(FrontProxyState::Pending), None),
            FrontProxyVerdict::Accepted => (Some(FrontProxyState::Accepted), None),
            FrontProxyVerdict::Refused(why) => (Some(FrontProxyState::Refused), Some(why.to_string())),
        };
        Self {
            address: backend.address,
            name: backend.name.to_string(),
            state: status.state(),
            reason: match status.probed {
                _ if !status.is_withdrawn() => status.reason.to_string(),
                BackendState::Ready => format!("{}; its probes pass", status.explanation()),
                _ => format!("{}; its probes do not pass: {}", status.explanation(), status.reason),
            },
            health: Some(status.probed),
            since_seconds: status.since.elapsed().as_secs(),
            weight: status.weight,
            backup: status.backup,
            drained: status.drained,
            version: status.process.version.as_ref().map(ToString::to_string),
            spared: pool.why_spared(backend),
            front_proxy,
            front_proxy_error,
            requests: backend.requests(),
            in_flight: backend.open(WorkKind::Request),
            watches: backend.open(WorkKind::Watch),
            streams: backend.open(WorkKind::Stream),
            tunnels: backend.open(WorkKind::Tunnel),
            connections: backend.open(WorkKind::Connection),
        }
    }
}
