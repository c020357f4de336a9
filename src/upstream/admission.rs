//! Connects a pool to its protection gate: admits reads, feeds the gate its measurements, and says when it holds.

use std::path::Path;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use tokio::sync::oneshot;
use tokio::time::Instant;

use super::backend::{Backend, BackendId, InFlightGuard, WorkKind};
use super::eligibility::PickHints;
use super::pool::Pool;
use super::protection::{Announcement, CostlyRead, Costs, Episode, Gate, ReadId, Rejected, Timing, Waiter};
use crate::config::ProtectMode;
use crate::text::printable;

/// For the command that the log suggests.
static CONTROL_SOCKET: OnceLock<String> = OnceLock::new();

/// A read at a backend, whose time shows whether it is costly.
pub(crate) struct Read {
    pub key: u64,
    pub backend: BackendId,
    /// Present if it was taken to be costly.
    pub ticket: Option<Ticket>,
}

/// How a backend's work on a read ended.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum ReadEnd {
    /// It got a 200, and all of it.
    Whole,
    /// Its client left before the answer began, so the backend may still be working on it.
    Cancelled,
    Other,
}

/// A costly read's place in the queue, and then its slot at a backend, for as long as it lives.
pub(crate) struct Ticket {
    pool: Arc<Pool>,
    id: ReadId,
    /// `None` once its read is cancelled.
    took: Option<Duration>,
}

/// How a wait ended: with a backend that has room, with none that may take the read, or with a refusal.
pub(crate) type Admission = Result<Option<InFlightGuard>, Rejected>;

struct PoolWaiter {
    pool: Arc<Pool>,
    kind: WorkKind,
    hints: PickHints,
    answer: Option<oneshot::Sender<Admission>>,
}

/// A backend's limit on costly reads, and how many it has in flight.
pub(crate) struct LimitUse {
    pub limit: usize,
    pub in_flight: usize,
    pub wants_bulk_connection: bool,
}

pub(crate) fn name_control_socket(path: &Path) {
    let _ = CONTROL_SOCKET.set(path.display().to_string());
}

impl Pool {
    /// The read must wait for the receiver's answer.
    pub(crate) fn enqueue(
        self: &Arc<Self>,
        read: CostlyRead,
        kind: WorkKind,
        hints: &PickHints,
    ) -> (Ticket, oneshot::Receiver<Admission>) {
        let (answer, admission) = oneshot::channel();
        let waiter = Box::new(PoolWaiter { pool: self.clone(), kind, hints: hints.clone(), answer: Some(answer) });
        let mut gate = self.gate.lock();
        let id = gate.arrive(Instant::now(), read, waiter);
        if gate.queued() == 1 {
            self.request_wanted_probes(&gate);
        }
        (Ticket { pool: self.clone(), id, took: Some(Duration::ZERO) }, admission)
    }

    /// Learns from the backend time that a read has taken, so far or in all.
    pub(crate) fn time_read(&self, read: &Read, took: Duration, is_whole: bool) {
        let came_through_gate = read.ticket.is_some();
        if came_through_gate || Costs::may_be_slow(took) {
            let timing = Timing { key: read.key, backend: read.backend, took, is_whole, came_through_gate };
            self.gate.lock().learn(Instant::now(), &self.costs, timing);
        }
    }

    pub(crate) fn end_read(&self, read: Read, took: Duration, end: ReadEnd) {
        self.time_read(&read, took, end == ReadEnd::Whole);
        if let Some(mut ticket) = read.ticket {
            ticket.took = (end != ReadEnd::Cancelled).then_some(took);
        }
    }

    /// Takes a probe's time, or `None` if it failed. Returns the pause before the next, if that is wanted at once.
    pub(super) fn note_probe(&self, backend: &Backend, took: Option<Duration>) -> Option<Duration> {
        self.gate.lock().note_probe(Instant::now(), backend.id, took).inspect(|_| backend.request_probe())
    }

    fn request_wanted_probes(&self, gate: &Gate) {
        self.backends.load().iter().filter(|backend| gate.wants_probe(backend.id)).for_each(|it| it.request_probe());
    }

    pub(crate) fn is_under_distress(&self) -> bool {
        self.gate.lock().has_been_cut()
    }

    pub(crate) fn queued_reads(&self) -> usize {
        self.gate.lock().queued()
    }

    pub(crate) fn limit_use(&self, backend: BackendId) -> Option<LimitUse> {
        self.gate.lock().limiter(backend).map(|limiter| LimitUse {
            limit: limiter.limit(),
            in_flight: limiter.in_flight(),
            wants_bulk_connection: limiter.wants_bulk_connection(),
        })
    }

    /// From the pool's manager, ten times a second.
    pub(super) fn tick_protection(&self, backends: &[Arc<Backend>], episode: &mut Episode) {
        let (now, protect) = (Instant::now(), self.config().protection());
        let ids: Vec<_> = backends.iter().map(|backend| backend.id).collect();
        let mut gate = self.gate.lock();
        gate.tick(now, protect == ProtectMode::On, &ids);
        self.request_wanted_probes(&gate);
        let pool = &*self.name;
        match episode.tick(now, gate.is_holding()) {
            Some(Announcement::Began) => {
                let Some((read, reads)) = gate.culprit() else { return };
                let (who, asks) = (read.who.to_string(), printable(&read.description, 200));
                let socket =
                    CONTROL_SOCKET.get().map_or(String::new(), |path| format!(" --socket {}", shell_word(path)));
                // To shut all of these out would do more harm than their flood.
                let block = if matches!(&*who, "user:system:anonymous" | "group:system:nodes") {
                    format!("this name stands for many: find the address in `apilb top{socket}`, and block that")
                } else {
                    format!("apilb block {} --for 10m{socket}", shell_word(&who))
                };
                let holds = if protect == ProtectMode::On { "is holding" } else { "would hold" };
                tracing::warn!(
                    pool,
                    who,
                    asks,
                    reads,
                    block,
                    "protection {holds} costly reads, most of them this client's"
                );
            }
            Some(Announcement::Ended { lasted }) => {
                tracing::info!(pool, seconds = lasted.as_secs(), "protection holds no more reads");
            }
            None => {}
        }
    }
}

/// A client chooses its name, and the operator pastes it into a shell.
fn shell_word(text: &str) -> String {
    shlex::try_quote(&printable(text, 600)).unwrap_or_default().into_owned()
}

impl Drop for Ticket {
    fn drop(&mut self) {
        match self.took {
            Some(took) => self.pool.gate.lock().finish(Instant::now(), self.id, took),
            None => self.pool.gate.lock().cancel(Instant::now(), self.id),
        }
    }
}

impl PoolWaiter {
    fn answer(&mut self, admission: Admission) {
        if let Some(sender) = self.answer.take() {
            // If its client has just left, its ticket is about to be dropped too.
            let _ = sender.send(admission);
        }
    }
}

impl Waiter for PoolWaiter {
    fn try_start(&mut self, has_room: &dyn Fn(BackendId) -> bool) -> Option<BackendId> {
        let in_flight = self.pool.pick_among(self.kind, &self.hints, has_room);
        let backend = in_flight.as_ref().map(|in_flight| in_flight.backend().id);
        if backend.is_some() || !self.pool.has_candidate(&self.hints) {
            self.answer(Ok(in_flight));
        }
        backend
    }

    fn reject(&mut self, why: Rejected) {
        self.answer(Err(why));
    }
}
