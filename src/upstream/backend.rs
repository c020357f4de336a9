//! One address of a pool: what is known of it, and how much it carries.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicI64, AtomicU64, AtomicUsize, Ordering::Relaxed, Ordering::SeqCst};

use serde::{Deserialize, Serialize};
use tokio::sync::{Notify, watch};
use tokio::time::Instant;

use super::latency::{Latency, Slowness};
use super::sentinel::RestartSentinel;
use super::timing::PROBE_NOW_TIMEOUT;
use crate::config::HostPort;
use crate::k8s::version::{MinorVersion, ServerVersion};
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

/// In the order in which backends get work.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum BackendState {
    Ready,
    /// Not probed yet.
    Unknown,
    Unready,
    Draining,
    Unreachable,
}

/// Whether the backend believes our front-proxy headers.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum FrontProxyVerdict {
    Pending,
    Accepted,
    /// With the cause and the fix.
    Refused(Arc<str>),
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
    /// When its present process first answered a probe. It has no watch history from before then.
    pub process_since: Option<Instant>,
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
    /// Of its present process, once that has told.
    pub version: Option<ServerVersion>,
    /// While it is far slower than another backend, new work goes elsewhere.
    pub spared: Option<Slowness>,
    /// Though it is spared, it may have one request, to show whether it has recovered.
    pub(super) wants_trial: bool,
    pub verdict: FrontProxyVerdict,
    /// Present only for a process that has passed the front-proxy check.
    pub(super) sentinel: Option<Arc<RestartSentinel>>,
    /// The pool's `Trust` lists every header from which this process takes an identity.
    pub knows_identity_headers: bool,
    /// Rises with each sign of a restart, so that what was asked before one is not believed after it.
    pub(super) epoch: u64,
    /// When the latest such sign came.
    pub(super) restart_sign: Option<Instant>,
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
            process_since: None,
            returned: None,
            left: None,
            weight: 1,
            backup: false,
            drained: false,
            removed: None,
            version: None,
            spared: None,
            wants_trial: false,
            verdict: FrontProxyVerdict::Pending,
            sentinel: None,
            knows_identity_headers: false,
            epoch: 0,
            restart_sign: None,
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
        let status = self.status.load();
        (status.verdict == FrontProxyVerdict::Accepted).then_some(status.knows_identity_headers)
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

    /// It may have restarted, with other flags: no certificate user goes there until it is checked again.
    pub(super) fn discard_verdict(&self) {
        self.status.edit().discard_verdict();
        self.request_check();
    }

    /// For a new connection that will carry certificate users: it may lead to a process that was never checked.
    pub(super) fn discard_verdict_if_restarted(&self) {
        let mut status = self.status.edit();
        if status.sentinel.as_deref().is_some_and(RestartSentinel::has_closed) {
            status.discard_verdict();
            drop(status);
            self.request_check();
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
        self.version.as_ref().map(|version| version.api)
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

    pub(super) fn discard_verdict(&mut self) {
        self.suspend_verdict();
        (self.sentinel, self.knows_identity_headers, self.restart_sign) = (None, false, Some(Instant::now()));
    }

    /// For a backend that has gone silent. A host that lost power closes no connection, so the sentinel proves nothing.
    pub(super) fn suspend_verdict(&mut self) {
        self.epoch += 1;
        self.verdict = FrontProxyVerdict::Pending;
    }

    /// For a backend whose process has proved to be the same as before its silence.
    pub(super) fn restore_verdict(&mut self) {
        let is_suspended = self.verdict == FrontProxyVerdict::Pending;
        if is_suspended && self.sentinel.as_deref().is_some_and(|sentinel| !sentinel.has_closed()) {
            self.verdict = FrontProxyVerdict::Accepted;
        }
    }
}

impl BackendState {
    pub(crate) const ALL: [Self; 5] = [Self::Ready, Self::Unknown, Self::Unready, Self::Draining, Self::Unreachable];

    pub(crate) fn as_str(self) -> &'static str {
        ["ready", "unknown", "unready", "draining", "unreachable"][self as usize]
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
