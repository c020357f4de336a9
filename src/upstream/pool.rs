//! A pool: backends that can stand in for each other. It keeps its identity, and they theirs, across reloads.

use std::collections::HashSet;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::time::Duration;

use arc_swap::{ArcSwap, Guard};
use tokio::sync::Notify;
use tokio::time::Instant;

use super::backend::{Backend, BackendId, BackendState, BackendStatus};
use super::failing::{FailureDetector, RequestOutcome, RequestShape};
use super::membership::{DiscoveryReport, Member, Membership};
use super::protection::{Costs, Gate};
use super::resolve::Addresses;
use super::search_budget::SearchBudget;
use super::settings::PoolSettings;
use super::timing::SAME_START;
use super::tokens::Tokens;
use super::trust::Trust;
use crate::config::{self, HostPort, Timeouts};
use crate::net::{Guarded, Published};
use crate::telemetry::{DurationHistogram, ResponseMetrics, Throttle};
use crate::tls::Roots;

/// Moves after a crash: quick enough that nobody notices, and no faster than clients would come back by themselves.
const MOVE_SPACING: Duration = Duration::from_micros(500);

pub(crate) struct Pool {
    pub name: Arc<str>,
    pub tokens: Tokens,
    failures: Guarded<FailureDetector>,
    /// The detector has something to keep track of, so that a success is worth its lock.
    has_failures: AtomicBool,
    pub searches: Guarded<SearchBudget>,
    /// The CA that discovered addresses were last verified against.
    pub(super) discovery_roots: Guarded<Option<Arc<Roots>>>,
    /// As its clients saw them.
    pub responses: ResponseMetrics,
    settings: ArcSwap<PoolSettings>,
    trust: ArcSwap<Trust>,
    /// Rises whenever `settings` or `trust` changes.
    revision: AtomicU64,
    /// Removed backends stay until they are empty.
    pub(super) backends: Published<Vec<Arc<Backend>>>,
    /// Makes the choice of the backend with the fewest streams, and its count, one step.
    pub(super) placing: Guarded<()>,
    /// Told of each change of a backend's status.
    pub(super) changed: Notify,
    /// What the front-proxy check has warned of, so that it does so once.
    pub(super) warned: Guarded<HashSet<String>>,
    /// The latest check showed that an apiserver ignores `X-Remote-Uid`.
    pub(super) ignores_uid: AtomicBool,
    /// Locked before `placing`.
    pub(super) gate: Guarded<Gate>,
    pub costs: Costs,
    /// How long costly reads have waited.
    pub waits: DurationHistogram,
    /// `None` until `discover` has read its state file.
    pub(super) discovery: Guarded<Option<DiscoveryReport>>,
    membership: Guarded<Membership>,
    next_move: Guarded<Instant>,
}

impl Pool {
    pub(crate) fn new(config: Arc<config::PoolConfig>, timeouts: Timeouts) -> Self {
        Self {
            name: config.name.clone(),
            tokens: Tokens::default(),
            failures: Guarded::default(),
            has_failures: AtomicBool::new(false),
            searches: Guarded::default(),
            discovery_roots: Guarded::default(),
            responses: ResponseMetrics::default(),
            settings: ArcSwap::from_pointee(PoolSettings::new(config, timeouts, Vec::new(), None)),
            trust: ArcSwap::default(),
            revision: AtomicU64::new(0),
            backends: Published::default(),
            placing: Guarded::default(),
            changed: Notify::new(),
            warned: Guarded::default(),
            ignores_uid: AtomicBool::new(false),
            gate: Guarded::new(Gate::new(Instant::now())),
            costs: Costs::new(),
            waits: DurationHistogram::new(),
            discovery: Guarded::default(),
            membership: Guarded::default(),
            next_move: Guarded::new(Instant::now()),
        }
    }

    pub(crate) fn configure(
        &self,
        config: Arc<config::PoolConfig>,
        timeouts: Timeouts,
        own: Vec<SocketAddr>,
        found: &Addresses,
    ) {
        let previous = self.settings.load_full();
        let settings = Arc::new(PoolSettings::new(config, timeouts, own, Some(&previous)));
        self.settings.store(settings.clone());
        self.revision.fetch_add(1, SeqCst);
        self.membership.lock().closed = false;
        self.set_addresses(found);
        if !Arc::ptr_eq(&settings.dialers, &previous.dialers) {
            self.backends().iter().for_each(|backend| backend.request_probe());
        }
        let front_proxy = |settings: &PoolSettings| {
            settings.config.front_proxy.as_ref().map(|front| front.key_pair.certified.cert.clone())
        };
        if front_proxy(&settings) != front_proxy(&previous) || settings.config.terminated != previous.config.terminated
        {
            self.backends().iter().for_each(|backend| backend.status.edit().process.discard_verdict());
            self.request_checks();
        } else if settings.config.client_ca != previous.config.client_ca {
            self.request_checks();
        }
    }

    /// Reads again what the apiservers believe, at most once a second.
    pub(crate) fn request_checks(&self) {
        self.backends.load().iter().for_each(|backend| backend.request_check());
    }

    /// For a pool that is no longer in the configuration.
    pub(crate) fn close(&self) {
        self.membership.lock().closed = true;
        self.reconcile_backends();
    }

    pub(crate) fn is_closed(&self) -> bool {
        self.membership.lock().closed
    }

    /// Takes new answers for names. A name that has none keeps its last good one.
    pub(super) fn set_addresses(&self, found: &Addresses) {
        let mut membership = self.membership.lock();
        let names = &self.settings().config.backends;
        membership.addresses.extend(found.iter().map(|(name, addresses)| (name.clone(), addresses.clone())));
        membership.addresses.retain(|name, _| names.iter().any(|backend| backend.address == *name));
        drop(membership);
        self.reconcile_backends();
    }

    pub(super) fn set_discovered(&self, addresses: Vec<SocketAddr>) {
        if std::mem::replace(&mut self.membership.lock().discovered, addresses.clone()) != addresses {
            self.reconcile_backends();
        }
    }

    pub(crate) fn discovery(&self) -> Option<DiscoveryReport> {
        self.discovery.lock().clone()
    }

    /// Configured names that have never had an address.
    pub(crate) fn unresolved(&self) -> Vec<HostPort> {
        let (membership, settings) = (self.membership.lock(), self.settings());
        let names = settings.config.backends.iter().map(|backend| &backend.address);
        names.filter(|name| !membership.closed && !membership.addresses.contains_key(name)).cloned().collect()
    }

    /// Takes a backend's configured name or one of its addresses.
    pub(crate) fn set_drained(&self, target: &HostPort, drained: bool) {
        if drained {
            self.membership.lock().drained.insert(target.clone());
        } else {
            let named = self.named(target);
            let covers = |entry: &HostPort| entry == target || named.iter().any(|backend| answers_to(backend, entry));
            let lifted: Vec<_> = self.membership.lock().drained.extract_if(covers).collect();
            // The other addresses of a drained name stay drained.
            let others = lifted.iter().flat_map(|entry| self.named(entry));
            let others = others.filter(|other| !named.iter().any(|backend| backend.address == other.address));
            self.membership.lock().drained.extend(others.map(|other| HostPort::from(other.address)));
        }
        self.reconcile_backends();
    }

    pub(crate) fn drained(&self) -> Vec<HostPort> {
        self.membership.lock().drained.iter().cloned().collect()
    }

    pub(crate) fn named(&self, target: &HostPort) -> Vec<Arc<Backend>> {
        self.backends().into_iter().filter(|backend| answers_to(backend, target)).collect()
    }

    /// Brings the list of backends in line with the configuration and the membership.
    fn reconcile_backends(&self) {
        let (mut membership, settings) = (self.membership.lock(), self.settings());
        let members = membership.members(&settings.config);
        let drains = &mut membership.drained;
        let mut backends = self.backends();
        let mut current = HashSet::new();
        for Member { entry, address, verification } in members {
            let known = backends.iter().find(|known| known.address == address && known.name == entry.address).cloned();
            let backend = known.clone().unwrap_or_else(|| Arc::new(Backend::new(entry.address.clone(), address)));
            let is_drained = |backend: &Backend| drains.iter().any(|target| answers_to(backend, target));
            let was_drained =
                known.is_none() && backends.iter().any(|twin| twin.address == address && is_drained(twin));
            let drained = entry.drain || was_drained || is_drained(&backend);
            // The same apiserver, spelt another way.
            drains.extend(was_drained.then(|| HostPort::from(address)));
            self.update(&backend, |status| {
                (status.weight, status.backup) = (entry.weight, entry.backup);
                (status.drained, status.removed) = (drained, None);
                if known.is_none() {
                    status.verification = verification;
                }
            });
            current.insert(backend.id);
            backends.extend(known.is_none().then_some(backend));
        }
        *self.backends.edit() = backends.clone();
        for backend in backends.iter().filter(|backend| !current.contains(&backend.id)) {
            self.update(backend, |status| status.removed = status.removed.or(Some(Instant::now())));
        }
        self.changed.notify_waiters();
    }

    /// The one way to change a status, so that each change of state is logged and announced.
    pub(super) fn update(&self, backend: &Backend, change: impl FnOnce(&mut BackendStatus)) {
        let left = backend.status.load().left;
        let others_stayed = self.backends.load().iter().any(|other| {
            let other = other.status.load();
            other.is_in_service() && (left.is_some_and(|left| other.since < left) || other.since.elapsed() > SAME_START)
        });
        let mut status = backend.status.edit();
        let announced = |status: &BackendStatus| {
            (status.state(), status.probed, status.process.verdict.clone(), status.process.since, status.process.epoch)
        };
        let before @ (state, probed, ..) = announced(&status);
        change(&mut status);
        if status.probed != probed {
            status.since = Instant::now();
        }
        if status.state() != state {
            status.left = if state == BackendState::Ready { Some(Instant::now()) } else { left };
            status.returned = (status.is_in_service() && others_stayed).then(Instant::now);
            let (pool, now, reason) = (&*self.name, status.state().as_str(), status.explanation());
            if status.is_in_service() || status.is_withdrawn() {
                tracing::info!(pool, backend = %backend.address, state = now, reason, "backend state");
            } else {
                tracing::warn!(pool, backend = %backend.address, state = now, reason, "backend state");
            }
        }
        if announced(&status) != before {
            drop(status);
            self.changed.notify_waiters();
        }
    }

    pub(crate) fn backends(&self) -> Vec<Arc<Backend>> {
        self.backends.load().to_vec()
    }

    pub(crate) fn backend(&self, id: BackendId) -> Option<Arc<Backend>> {
        self.backends.load().iter().find(|backend| backend.id == id).cloned()
    }

    pub(crate) fn note_outcome(
        &self,
        backend: &Backend,
        request: impl FnOnce() -> RequestShape,
        outcome: RequestOutcome,
    ) {
        static WARNINGS: Throttle = Throttle::new();
        if outcome == RequestOutcome::Served && !self.has_failures.load(SeqCst) {
            return;
        }
        let request = request();
        let found = self.failures.lock().note(Instant::now(), backend.id, request, outcome);
        if outcome != RequestOutcome::Served {
            self.has_failures.store(true, SeqCst);
        }
        for failing in found.into_iter().filter_map(|id| self.backend(id)).filter(|_| WARNINGS.due().is_some()) {
            let (reason, fix) = (self.why_spared(&failing), "compare that apiserver's log and flags with the others'");
            tracing::warn!(pool = &*self.name, backend = %failing.address, reason, fix, "a failing backend is spared new work");
        }
    }

    /// The backends that are ejected for failing such requests.
    pub(crate) fn failing_for(&self, request: impl FnOnce() -> RequestShape) -> Vec<BackendId> {
        if !self.has_failures.load(SeqCst) {
            return Vec::new();
        }
        let (request, now, detector) = (request(), Instant::now(), self.failures.lock());
        self.backends
            .load()
            .iter()
            .map(|backend| backend.id)
            .filter(|id| detector.is_ejected(now, *id, request))
            .collect()
    }

    pub(super) fn tick_failures(&self) {
        let mut detector = self.failures.lock();
        self.has_failures.store(detector.tick(Instant::now()), SeqCst);
    }

    /// Why new work avoids a backend that is ready, if it does.
    pub(crate) fn why_spared(&self, backend: &Backend) -> Option<String> {
        let failing = self.failures.lock().failing_kind(backend.id).filter(|_| backend.is_in_service());
        failing.map(|kind| kind.to_string()).or_else(|| Some(backend.status().spared?.to_string()))
    }

    /// Waits for a condition on the backends' statuses.
    pub(crate) async fn wait_until(&self, condition: impl Fn() -> bool) {
        loop {
            let changed = self.changed.notified();
            if condition() {
                return;
            }
            changed.await;
        }
    }

    /// How long a watch that has lost its backend waits for its turn to move.
    pub(crate) fn move_delay(&self) -> Duration {
        let (now, mut next) = (Instant::now(), self.next_move.lock());
        *next = now.max(*next) + MOVE_SPACING;
        *next - now - MOVE_SPACING
    }

    pub(crate) fn config(&self) -> Arc<config::PoolConfig> {
        self.settings().config.clone()
    }

    pub(crate) fn carries_certificate_users(&self) -> bool {
        self.settings().carries_certificate_users()
    }

    pub(super) fn settings(&self) -> Guard<Arc<PoolSettings>> {
        self.settings.load()
    }

    pub(crate) fn trust(&self) -> Arc<Trust> {
        self.trust.load_full()
    }

    pub(crate) fn ignores_uid(&self) -> bool {
        self.ignores_uid.load(SeqCst)
    }

    pub(super) fn set_trust(&self, trust: Trust) {
        if **self.trust.load() != trust {
            self.trust.store(Arc::new(trust));
            self.revision.fetch_add(1, SeqCst);
        }
    }

    /// To be read before `config` and `trust`: what is derived from them holds while this stays the same.
    pub(crate) fn revision(&self) -> u64 {
        self.revision.load(SeqCst)
    }
}

fn answers_to(backend: &Backend, target: &HostPort) -> bool {
    *target == backend.address.into() || backend.name == *target
}
