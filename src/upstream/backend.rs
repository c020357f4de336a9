//! One address of a pool: what is known of it, and how much it carries.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicI64, AtomicU64, AtomicUsize, Ordering::Relaxed, Ordering::SeqCst};

use tokio::sync::{Notify, watch};
use tokio::time::Instant;

use super::latency::{Latency, Slowness};
pub(crate) use super::observation::BackendState;
use super::process::{BackendProcess, FrontProxyVerdict, Sentinel};
use super::timing::PROBE_NOW_TIMEOUT;
use crate::config::HostPort;
use crate::k8s::version::MinorVersion;
use crate::net::Published;
use crate::telemetry::ResponseMetrics;
pub(crate) use crate::work::{BackendId, WorkKind};

pub(crate) struct Backend {
    pub id: BackendId,
    /// As configured; a name can have several addresses.
    pub name: HostPort,
    pub address: SocketAddr,
    /// Of each attempt to send it a request.
    pub responses: ResponseMetrics,
    pub latency: Latency,
    pub(super) status: Published<BackendStatus>,
    /// For each kind, the work that began before its cutoff, and after it.
    in_flight: [[AtomicUsize; 2]; WorkKind::ALL.len()],
    requests: AtomicU64,
    /// It has turned down the latest stream that it was asked to open.
    pub refuses_streams: AtomicBool,
    /// Its current weight in the smooth weighted round-robin.
    pub(super) current_weight: AtomicI64,
    pub(super) probe_wanted: Notify,
    pub(super) probes_started: AtomicU64,
    pub(super) probes_finished: watch::Sender<u64>,
    pub(super) check_wanted: Notify,
}

/// Whether a discovered address has shown that it is an apiserver of this cluster.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Verification {
    /// The file names it.
    NotNeeded,
    Pending,
    Passed,
    IsApilb,
}

#[derive(Clone)]
pub(crate) struct BackendStatus {
    /// What the probes say, whatever the operator does.
    pub probed: BackendState,
    pub reason: Arc<str>,
    /// When `probed` last changed.
    pub since: Instant,
    /// When the latest probe ended.
    pub(super) probed_at: Instant,
    pub(super) verification: Verification,
    /// When it came back into service beside backends that had stayed. Slow start and rebalancing count from here.
    pub returned: Option<Instant>,
    /// When it last went out of service.
    pub left: Option<Instant>,
    pub weight: u32,
    pub backup: bool,
    /// By the operator, in the file or with a command.
    pub drained: bool,
    /// When a reload took it out of the pool.
    pub removed: Option<Instant>,
    /// While it is far slower than another backend, new work goes elsewhere.
    pub spared: Option<Slowness>,
    /// Though it is spared, it may have one request, to show whether it has recovered.
    pub(super) wants_trial: bool,
    pub process: BackendProcess,
}

/// Counts one piece of work on a backend until it is dropped.
pub(crate) struct InFlightGuard {
    backend: Arc<Backend>,
    kind: WorkKind,
    is_after_cutoff: bool,
}

static IS_CUT_OFF: [AtomicBool; WorkKind::ALL.len()] = [const { AtomicBool::new(false) }; _];

impl Backend {
    pub(super) fn new(name: HostPort, address: SocketAddr) -> Self {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        let status = BackendStatus {
            probed: BackendState::Unknown,
            reason: "not probed yet".into(),
            since: Instant::now(),
            probed_at: Instant::now(),
            verification: Verification::NotNeeded,
            returned: None,
            left: None,
            weight: 1,
            backup: false,
            drained: false,
            removed: None,
            spared: None,
            wants_trial: false,
            process: BackendProcess::default(),
        };
        Self {
            id: BackendId(NEXT_ID.fetch_add(1, Relaxed)),
            name,
            address,
            responses: ResponseMetrics::default(),
            latency: Latency::default(),
            status: Published::new(status),
            in_flight: Default::default(),
            requests: AtomicU64::new(0),
            refuses_streams: AtomicBool::new(false),
            current_weight: AtomicI64::new(0),
            probe_wanted: Notify::new(),
            probes_started: AtomicU64::new(0),
            probes_finished: watch::Sender::new(0),
            check_wanted: Notify::new(),
        }
    }

    pub(crate) fn status(&self) -> BackendStatus {
        BackendStatus::clone(&self.status.load())
    }

    pub(crate) fn probed(&self) -> BackendState {
        self.status.load().probed
    }

    pub(crate) fn is_in_service(&self) -> bool {
        self.status.load().is_in_service()
    }

    pub(crate) fn api_version(&self) -> Option<MinorVersion> {
        self.status.load().api_version()
    }

    /// `None` unless it has passed the front-proxy check. Then whether we know all of its identity headers.
    pub(crate) fn front_proxy(&self) -> Option<bool> {
        let process = &self.status.load().process;
        (process.verdict == FrontProxyVerdict::Accepted).then_some(process.knows_identity_headers)
    }

    pub(crate) fn open(&self, kind: WorkKind) -> usize {
        self.in_flight[kind as usize].iter().map(|count| count.load(Relaxed)).sum()
    }

    pub(crate) fn open_before_cutoff(&self, kind: WorkKind) -> usize {
        self.in_flight[kind as usize][0].load(Relaxed)
    }

    /// Everything long-lived.
    pub(crate) fn open_streams(&self) -> usize {
        WorkKind::ALL.iter().filter(|kind| **kind != WorkKind::Request).map(|kind| self.open(*kind)).sum()
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.open_streams() + self.open(WorkKind::Request) == 0
    }

    /// Requests and passthrough connections that it has been given.
    pub(crate) fn requests(&self) -> u64 {
        self.requests.load(Relaxed)
    }

    /// Asks for a probe now. Only probes change a state, since an answer to a client can come from a pod.
    pub(crate) fn request_probe(&self) {
        self.probe_wanted.notify_one();
    }

    /// Waits for a probe that starts after this call.
    pub(crate) async fn probe_now(&self) -> BackendState {
        self.answers_probe().await;
        self.probed()
    }

    /// Whether a probe that starts after this call soon finds it ready.
    pub(super) async fn answers_probe(&self) -> bool {
        let started = self.probes_started.load(SeqCst);
        let mut finished = self.probes_finished.subscribe();
        self.request_probe();
        let has_ended =
            tokio::time::timeout(PROBE_NOW_TIMEOUT, finished.wait_for(|probe| *probe > started)).await.is_ok();
        has_ended && self.probed() == BackendState::Ready
    }

    /// Repeats the front-proxy check soon, and lets its verdict stand until then.
    pub(crate) fn request_check(&self) {
        self.check_wanted.notify_one();
    }

    /// For a connection that it has closed or refused. See `BackendProcess::doubt`.
    pub(super) fn doubt_process(&self) {
        self.status.edit().process.doubt();
        self.request_check();
    }

    /// After opening a connection that will carry certificate users, which may lead to a process that was never checked.
    pub(super) fn look_at_sentinel(&self) {
        if self.status.load().process.sentinel.as_deref().is_some_and(Sentinel::has_closed) {
            self.doubt_process();
            self.request_probe();
        }
    }
}

impl BackendStatus {
    pub(crate) fn state(&self) -> BackendState {
        if self.is_withdrawn() { self.probed.max(BackendState::Draining) } else { self.probed }
    }

    /// Drained or removed by the operator. Such a backend gets no work even when no other is ready.
    pub(crate) fn is_withdrawn(&self) -> bool {
        self.drained || self.removed.is_some()
    }

    pub(crate) fn is_in_service(&self) -> bool {
        self.state() == BackendState::Ready
    }

    pub(crate) fn api_version(&self) -> Option<MinorVersion> {
        self.process.version.as_ref().map(|version| version.api)
    }

    /// Otherwise it gets no work, even when no other is ready.
    pub(super) fn is_verified(&self) -> bool {
        matches!(self.verification, Verification::NotNeeded | Verification::Passed)
    }

    /// Why it is in its state.
    pub(crate) fn explanation(&self) -> &str {
        match self {
            Self { removed: Some(_), .. } => "no longer in the pool",
            Self { drained: true, .. } => "drained by the operator",
            _ => &self.reason,
        }
    }
}

impl WorkKind {
    /// Counts later work of this kind apart, so that a process which is stopping can wait for the earlier work alone.
    pub(crate) fn cut_off(self) {
        IS_CUT_OFF[self as usize].store(true, Relaxed);
    }
}

impl InFlightGuard {
    pub(crate) fn new(backend: Arc<Backend>, kind: WorkKind) -> Self {
        let is_after_cutoff = IS_CUT_OFF[kind as usize].load(Relaxed);
        backend.in_flight[kind as usize][usize::from(is_after_cutoff)].fetch_add(1, Relaxed);
        backend.requests.fetch_add(1, Relaxed);
        Self { backend, kind, is_after_cutoff }
    }

    pub(crate) fn backend(&self) -> &Arc<Backend> {
        &self.backend
    }

    pub(crate) fn kind(&self) -> WorkKind {
        self.kind
    }
}

impl Drop for InFlightGuard {
    fn drop(&mut self) {
        self.backend.in_flight[self.kind as usize][usize::from(self.is_after_cutoff)].fetch_sub(1, Relaxed);
    }
}
