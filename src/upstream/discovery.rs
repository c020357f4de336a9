//! `discover`: follows the addresses of the `kubernetes` Service, and remembers them across restarts.
//!
//! `reader` asks a backend for the list, `known` decides which addresses are backends, and `verify` keeps traffic from
//! each until it has shown what it is.

mod credential;
mod endpoints;
mod known;
mod reader;
mod state_file;
mod verify;

use std::fmt;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use tokio::time::{Instant, timeout_at};

use self::known::KnownAddresses;
use self::reader::ListReader;
use self::state_file::StateFile;
pub(crate) use self::verify::LOOP_CHECK_ALPN;
pub(super) use self::verify::verify_if_new;
use super::backend::{BackendState, Verification};
use super::membership::DiscoveryReport;
use super::pool::Pool;
use super::resolve::leads_to;
use crate::config::Discover;
use crate::pacing::Backoff;
use crate::text::{List, printable};

/// After failed reads, up to `discover.interval`.
const RETRIES: Backoff = Backoff::new(Duration::from_millis(500), Duration::MAX);
/// A read fails whenever an apiserver stops, so only this many in a row are reported.
const REPORTED_FAILURES: u32 = 3;
/// The longest wait between looks at the pool, whose settings can change with no word.
const POLL_INTERVAL: Duration = Duration::from_secs(1);

/// Its text is safe to print.
#[derive(Clone, Debug)]
struct Problem {
    what: String,
    /// Also tells one kind of problem from another.
    fix: &'static str,
}

struct Discoverer<'a> {
    pool: &'a Pool,
    config: Discover,
    known: KnownAddresses,
    state_file: Option<StateFile>,
    reader: ListReader,
    report: DiscoveryReport,
    next_read: Instant,
    failures: u32,
    retries: Backoff,
    read_problem: Option<Problem>,
    ready_backends: usize,
    /// The fixes of the problems that have been logged, and still hold.
    logged: Vec<&'static str>,
}

pub(super) async fn follow(pool: Arc<Pool>) {
    let wanted = || if pool.is_closed() { None } else { pool.config().discover.clone() };
    // Outlives a change of the settings, so that a new state_file starts with what is known.
    let mut known = KnownAddresses::default();
    loop {
        pool.wait_until(|| wanted().is_some()).await;
        let Some(config) = wanted() else { continue };
        let mut discoverer = Discoverer::start(&pool, config, known).await;
        while wanted().as_ref() == Some(&discoverer.config) {
            discoverer.step().await;
        }
        known = discoverer.known;
        if wanted().is_none() {
            *pool.discovery.lock() = None;
        }
    }
}

impl<'a> Discoverer<'a> {
    async fn start(pool: &'a Pool, config: Discover, mut known: KnownAddresses) -> Self {
        let mut state_file = config.state_file.clone().map(StateFile::new);
        if let Some(file) = &mut state_file {
            match file.load().await {
                Ok(remembered) => known.restore(remembered),
                Err(Problem { what, fix }) => tracing::warn!(pool = &*pool.name, fix, "{what}"),
            }
        }
        let mut discoverer = Self {
            pool,
            config,
            known,
            state_file,
            reader: ListReader::default(),
            report: DiscoveryReport::default(),
            next_read: Instant::now(),
            failures: 0,
            retries: RETRIES,
            read_problem: None,
            ready_backends: 0,
            logged: Vec::new(),
        };
        discoverer.update_backends();
        discoverer.publish(None);
        pool.changed.notify_waiters();
        discoverer
    }

    async fn step(&mut self) {
        let changed = self.pool.changed.notified();
        self.hasten_after_change();
        if self.next_read <= Instant::now() {
            self.read().await;
        }
        self.update_backends();
        let unsaved = match &mut self.state_file {
            Some(file) => file.save(self.known.remembered()).await.err(),
            None => None,
        };
        self.publish(unsaved);
        let _ = timeout_at(self.next_read.min(Instant::now() + POLL_INTERVAL), changed).await;
    }

    /// When an apiserver leaves, the last that we know may be about to. When the first is ready, there is one to ask.
    fn hasten_after_change(&mut self) {
        let ready = self.pool.backends().iter().filter(|backend| backend.probed() == BackendState::Ready).count();
        let before = std::mem::replace(&mut self.ready_backends, ready);
        if before == 0 && ready > 0 {
            self.next_read = Instant::now();
        } else if ready < before {
            // Every node sees the same change at the same moment.
            self.next_read = self.next_read.min(Instant::now() + POLL_INTERVAL.mul_f64(fastrand::f64()));
        }
    }

    async fn read(&mut self) {
        let mut pause = self.config.interval;
        match self.reader.read(self.pool).await {
            Ok(listed) => {
                // The last apiserver to stop empties the list, which says nothing of who comes back.
                if !listed.is_empty() {
                    let own = self.own_addresses(&listed);
                    let others: Vec<_> = listed.iter().filter(|address| !own.contains(address)).copied().collect();
                    self.known.note_list(&others, SystemTime::now());
                }
                if listed != self.report.listed {
                    tracing::info!(pool = &*self.pool.name, listed = %List(&listed), "apiservers discovered");
                }
                (self.report.listed, self.report.last_read) = (listed, Some(SystemTime::now()));
                (self.failures, self.retries, self.read_problem) = (0, RETRIES, None);
            }
            Err(problem) => {
                pause = pause.min(self.retries.next_pause());
                self.failures = self.failures.saturating_add(1);
                self.read_problem = (self.failures >= REPORTED_FAILURES).then_some(problem);
            }
        }
        self.next_read = Instant::now() + pause.mul_f64(1.0 - fastrand::f64() / 5.0);
    }

    fn update_backends(&mut self) {
        let now = SystemTime::now();
        let mut alive = Vec::new();
        for backend in self.pool.backends() {
            let status = backend.status();
            if status.verification == Verification::IsApilb && status.removed.is_none() {
                self.known.note_apilb(backend.address, now);
            } else if status.is_verified() && matches!(status.probed, BackendState::Ready | BackendState::Unready) {
                alive.push(backend.address);
            }
        }
        self.known.note_alive(alive);
        let mut members = self.known.members(self.pool.has_backend_in_service(), now);
        let own = self.own_addresses(&members);
        members.retain(|address| !own.contains(address));
        self.pool.set_discovered(members);
    }

    fn own_addresses(&self, among: &[SocketAddr]) -> Vec<SocketAddr> {
        let settings = self.pool.settings();
        let is_own = |address: &SocketAddr| settings.own_addresses.iter().any(|own| leads_to(*address, *own));
        among.iter().copied().filter(is_own).collect()
    }

    /// Logs each problem once, and lists it in the status for as long as it lasts.
    fn publish(&mut self, unsaved: Option<Problem>) {
        let problems: Vec<_> =
            [self.read_problem.clone(), unsaved, self.points_at_apilb()].into_iter().flatten().collect();
        for Problem { what, fix } in problems.iter().filter(|problem| !self.logged.contains(&problem.fix)) {
            tracing::warn!(pool = &*self.pool.name, fix, "{what}");
        }
        self.logged = problems.iter().map(|problem| problem.fix).collect();
        self.report.problems = problems.iter().map(ToString::to_string).collect();
        *self.pool.discovery.lock() = Some(self.report.clone());
    }

    fn points_at_apilb(&self) -> Option<Problem> {
        let (listed, own) = (&self.report.listed, self.own_addresses(&self.report.listed));
        let is_apilb = |address| own.contains(address) || self.known.is_apilb(*address);
        (!listed.is_empty() && listed.iter().all(is_apilb)).then(|| {
            Problem::new(
                format!("the kubernetes Service points at apilb ({}), so no apiserver can be discovered", List(listed)),
                "list the apiservers in backends, or a DNS name for them, and remove discover",
            )
        })
    }
}

impl Problem {
    fn new(what: impl fmt::Display, fix: &'static str) -> Self {
        Self { what: printable(&what.to_string(), 1000), fix }
    }
}

impl fmt::Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}; fix: {}", self.what, self.fix)
    }
}
