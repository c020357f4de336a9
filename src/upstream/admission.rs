//! Connects a pool to its protection gate: admits reads, feeds the gate its measurements, and says when it holds.

use std::path::Path;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use tokio::sync::oneshot;
use tokio::time::Instant;

use super::backend::{Backend, BackendId, InFlightGuard, WorkKind};
use super::eligibility::PickHints;
use super::pool::Pool;
use super::protection::{Announcement, CostlyRead, Episode, Measured, ReadId, Rejected, Waiter};
use crate::config::ProtectMode;
use crate::text::printable;
use crate::who::Who;

/// Cheap requests that are timed in each tick. A few give the median, and the others then take no lock.
const SAMPLES_PER_TICK: u32 = 16;

/// For the command that the log suggests.
static CONTROL_SOCKET: OnceLock<String> = OnceLock::new();

/// A list's entry in the gate, for as long as it lives.
pub(crate) struct ReadPermit {
    pool: Arc<Pool>,
    id: ReadId,
    /// `None` until it has been sent.
    pub measured: Option<Measured>,
}

/// How a wait ended.
pub(crate) enum Admission {
    /// On this backend, which has room.
    Placed(InFlightGuard),
    /// On any backend.
    Unlimited,
    Rejected(Rejected),
}

/// What it takes to start a read that waits.
pub(crate) struct ReadTarget {
    pub kind: WorkKind,
    pub hints: PickHints,
    /// What the read asks for, in words.
    pub description: String,
}

struct PoolWaiter {
    pool: Arc<Pool>,
    target: ReadTarget,
    answer: Option<oneshot::Sender<Admission>>,
}

/// A backend's limit on costly reads, and how many it has in flight.
pub(crate) struct LimitUse {
    pub limit: usize,
    pub in_flight: usize,
}

pub(crate) fn name_control_socket(path: &Path) {
    let _ = CONTROL_SOCKET.set(path.display().to_string());
}

impl Pool {
    /// A costly read must wait for the receiver's answer.
    pub(crate) fn admit(
        self: &Arc<Self>,
        read: CostlyRead,
        target: impl FnOnce() -> ReadTarget,
    ) -> (ReadPermit, Option<oneshot::Receiver<Admission>>) {
        let mut admission = None;
        let id = self.gate.lock().arrive(Instant::now(), read, || {
            let (sender, receiver) = oneshot::channel();
            admission = Some(receiver);
            Box::new(PoolWaiter { pool: self.clone(), target: target(), answer: Some(sender) })
        });
        (ReadPermit { pool: self.clone(), id, measured: None }, admission)
    }

    /// Whether to time a cheap request, for `note_cheap_request`.
    pub(crate) fn wants_sample(&self) -> bool {
        self.samples_wanted.fetch_update(Relaxed, Relaxed, |left| left.checked_sub(1)).is_ok()
    }

    pub(crate) fn note_cheap_request(&self, backend: BackendId, who: &Who, took: Duration) {
        self.gate.lock().note_request(backend, who, took);
    }

    pub(crate) fn queued_reads(&self) -> usize {
        self.gate.lock().queued()
    }

    pub(crate) fn limit_use(&self, backend: BackendId) -> Option<LimitUse> {
        self.gate
            .lock()
            .limiter(backend)
            .map(|limiter| LimitUse { limit: limiter.limit(), in_flight: limiter.in_flight() })
    }

    /// From the pool's manager, ten times a second.
    pub(super) fn tick_protection(&self, backends: &[Arc<Backend>], episode: &mut Episode) {
        let (now, protect) = (Instant::now(), self.config().protection());
        let states: Vec<_> = backends.iter().map(|backend| (backend.id, backend.is_in_service())).collect();
        let mut gate = self.gate.lock();
        if protect == ProtectMode::Off {
            gate.wave_all_through();
        } else {
            gate.tick(now, protect == ProtectMode::On, &states);
            self.samples_wanted.store(SAMPLES_PER_TICK, Relaxed);
        }
        if gate.is_limiting() {
            backends.iter().filter(|backend| backend.is_in_service()).for_each(|backend| backend.request_probe());
        }
        let pool = &*self.name;
        match episode.tick(now, gate.held_since()) {
            Some(Announcement::Began) => {
                let Some(culprit) = gate.culprit() else { return };
                let (who, asks) = (culprit.who.to_string(), printable(&culprit.asks, 200));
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
                    reads = culprit.held,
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

impl ReadPermit {
    pub(crate) fn give_up_place(&self) {
        self.pool.gate.lock().give_up_place(Instant::now(), self.id);
    }
}

impl Drop for ReadPermit {
    fn drop(&mut self) {
        self.pool.gate.lock().finish(Instant::now(), self.id, self.measured);
    }
}

impl PoolWaiter {
    fn answer(&mut self, admission: Admission) {
        if let Some(sender) = self.answer.take() {
            // If its client has just left, its permit is about to be dropped too.
            let _ = sender.send(admission);
        }
    }
}

impl Waiter for PoolWaiter {
    fn try_start(&mut self, has_room: &dyn Fn(BackendId) -> bool) -> Option<BackendId> {
        let in_flight = self.pool.pick_among(self.target.kind, &self.target.hints, has_room)?;
        let backend = in_flight.backend().id;
        self.answer(Admission::Placed(in_flight));
        Some(backend)
    }

    fn wave_through(&mut self) {
        self.answer(Admission::Unlimited);
    }

    fn reject(&mut self, why: Rejected) {
        self.answer(Admission::Rejected(why));
    }

    fn description(&self) -> &str {
        &self.target.description
    }
}
