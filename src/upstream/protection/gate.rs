//! Follows each costly read from its arrival to its end, and decides which wait and which go next.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::time::Duration;

use tokio::time::Instant;

use super::bic::Bic;
use super::costs::{Costs, QUICK};
use super::distress::{Distress, Load};
use super::fair_queue::FairQueue;
use crate::upstream::backend::BackendId;
use crate::who::Who;

/// As long as Priority and Fairness lets a request wait.
const MAX_WAIT: Duration = Duration::from_secs(15);
/// For a pool in distress. Past it, the client with the most waiting loses its last.
const MAX_QUEUED: usize = 4096;
/// An apiserver goes on with a list that is cancelled before its answer begins, so its slot stays taken for this long.
const CANCELLED_HOLD: Duration = Duration::from_secs(1);
/// How many clients are tried for a free slot. The first may need another backend, or have no right to a spare slot.
const LOOKAHEAD: usize = 8;
/// A read that is answered within this time has found a core free.
const PROMPT: Duration = Duration::from_millis(10);
/// So few costly reads are not what makes every probe slow.
const HARDLY_ANY: usize = 2;
/// While a limit matters, its backend is probed this often: slow start doubles it in little more than twice that.
const PROBE_INTERVAL: Duration = Duration::from_millis(20);

/// A read's place among its client's. One that repeats an open read comes after those that do not, so that a flood does
/// not hold up its own client's other reads.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct ReadId {
    is_repeat: bool,
    arrival: u64,
}

pub(crate) struct CostlyRead {
    pub who: Who,
    /// See `Costs`.
    pub key: u64,
    pub is_list: bool,
    /// What it asks for, in words.
    pub description: String,
}

/// What a read has taken, or has taken so far.
#[derive(Clone, Copy)]
pub(crate) struct Timing {
    pub key: u64,
    pub backend: BackendId,
    pub took: Duration,
    /// It got a 200, and all of it.
    pub is_whole: bool,
    pub came_through_gate: bool,
}

/// A read in the queue, as its owner sees it.
pub(crate) trait Waiter: Send {
    /// Sends it to a backend that has room, if one of those may take it.
    fn try_start(&mut self, has_room: &dyn Fn(BackendId) -> bool) -> Option<BackendId>;
    fn reject(&mut self, why: Rejected);
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Rejected {
    WaitedTooLong,
    QueueFull,
}

pub(crate) struct Gate {
    /// False where protection only reports, or is off: nothing waits then.
    is_enforcing: bool,
    limiters: BTreeMap<BackendId, Limiter>,
    queue: FairQueue<ReadId>,
    reads: HashMap<ReadId, (CostlyRead, Option<Slot>)>,
    /// The reads in the queue, by arrival.
    waiters: BTreeMap<u64, (ReadId, Instant, Box<dyn Waiter>)>,
    /// How many of `reads` have each key.
    open: HashMap<u64, usize>,
    /// Cancelled reads, and when their slots are free.
    cancelled: VecDeque<(Instant, ReadId)>,
    arrivals: u64,
}

#[derive(Clone, Copy)]
struct Slot {
    backend: BackendId,
    /// A newcomer has taken it past the limit.
    is_spare: bool,
    /// The number of the flight during which it was taken.
    flight: u64,
}

/// The reads that a backend had at one moment. The next flight begins when they have all ended, so that one large list
/// keeps a client's small ones from opening the limit.
#[derive(Default)]
struct Flight {
    number: u64,
    unanswered: usize,
    was_slow: bool,
}

pub(crate) struct Limiter {
    bic: Bic,
    distress: Distress,
    in_flight: usize,
    /// How many of those in flight have a spare slot.
    spares_taken: usize,
    flight: Flight,
}

impl Limiter {
    fn new(now: Instant) -> Self {
        Self {
            bic: Bic::new(now),
            distress: Distress::new(now),
            in_flight: 0,
            spares_taken: 0,
            flight: Flight::default(),
        }
    }

    pub(crate) fn limit(&self) -> usize {
        self.bic.limit()
    }

    pub(crate) fn in_flight(&self) -> usize {
        self.in_flight
    }

    /// Small answers queue behind large ones on a shared connection. Without distress, that is not worth a slow handshake.
    pub(crate) fn wants_bulk_connection(&self) -> bool {
        self.bic.has_been_cut() || self.distress.is_near()
    }

    /// Slots past the limit for newcomers, the clients with nothing in flight, so that they need not wait for a flood's
    /// list to end.
    fn spares(&self) -> usize {
        self.limit().div_ceil(4)
    }

    /// A cut leaves more reads in flight than the limit, maybe for seconds. Those take no spare slot from a newcomer.
    fn has_room(&self, for_newcomer: bool) -> bool {
        !self.is_reached(!for_newcomer) || for_newcomer && self.spares_taken < self.spares()
    }

    fn is_reached(&self, has_queue: bool) -> bool {
        self.in_flight >= self.limit() + if has_queue { 0 } else { self.spares() }
    }

    fn take_slot(&mut self, backend: BackendId, for_newcomer: bool) -> Slot {
        let is_spare = for_newcomer && self.in_flight >= self.limit();
        self.in_flight += 1;
        self.spares_taken += usize::from(is_spare);
        Slot { backend, is_spare, flight: self.flight.number }
    }

    fn free_slot(&mut self, slot: Slot, took: Duration, has_queue: bool) {
        let flight = &mut self.flight;
        flight.unanswered -= usize::from(slot.flight < flight.number);
        flight.was_slow |= took > PROMPT;
        if flight.unanswered == 0 {
            if has_queue && !flight.was_slow {
                self.bic.acknowledge(self.in_flight);
            }
            *flight = Flight { number: flight.number + 1, unanswered: self.in_flight - 1, was_slow: false };
        }
        self.in_flight -= 1;
        self.spares_taken -= usize::from(slot.is_spare);
    }

    fn advance(&mut self, now: Instant, has_queue: bool) {
        match self.is_reached(has_queue) {
            _ if self.distress.is_present() => self.bic.decrease(now, self.in_flight),
            true if self.distress.is_suspected() => self.bic.pause(now),
            true => self.bic.increase(now),
            false => self.bic.rest(now, self.in_flight),
        }
    }
}

impl Gate {
    pub(crate) fn new(now: Instant) -> Self {
        let (limiters, reads, waiters, open, cancelled) = Default::default();
        Self { is_enforcing: true, limiters, queue: FairQueue::new(now), reads, waiters, open, cancelled, arrivals: 0 }
    }

    /// The read learns through its `waiter` when to go. Each id must be given to `finish` or to `cancel`.
    pub(crate) fn arrive(&mut self, now: Instant, read: CostlyRead, waiter: Box<dyn Waiter>) -> ReadId {
        let open = self.open.entry(read.key).or_default();
        let id = ReadId { is_repeat: *open > 0, arrival: self.arrivals };
        (*open, self.arrivals) = (*open + 1, self.arrivals + 1);
        self.queue.update(&read.who, |share| _ = share.waiting.insert(id));
        self.reads.insert(id, (read, None));
        self.waiters.insert(id.arrival, (id, now, waiter));
        // Every change that makes room serves the queue, so no other read can go now.
        if !self.try_start(now, id) && self.waiters.len() == 1 {
            self.advance(now);
        }
        id
    }

    /// Charges its client for the backend time that it `took`.
    pub(crate) fn finish(&mut self, now: Instant, id: ReadId, took: Duration) {
        self.dequeue(id);
        let Some((read, slot)) = self.reads.remove(&id) else { return };
        if self.open.get_mut(&read.key).is_some_and(|open| std::mem::replace(open, *open - 1) == 1) {
            self.open.remove(&read.key);
        }
        if let Some(slot) = slot {
            self.limiters.entry(slot.backend).and_modify(|it| it.free_slot(slot, took, !self.waiters.is_empty()));
            self.queue.update(&read.who, |it| (it.in_flight, it.used) = (it.in_flight - 1, it.used + took));
        }
        self.serve(now);
    }

    /// For a read whose client has left before the backend began to answer.
    pub(crate) fn cancel(&mut self, now: Instant, id: ReadId) {
        self.cancelled.push_back((now + CANCELLED_HOLD, id));
    }

    /// Learns whether a read is costly. It must not be finished yet.
    pub(crate) fn learn(&mut self, now: Instant, costs: &Costs, timing: Timing) {
        let Some(limiter) = self.limiters.get_mut(&timing.backend) else { return };
        if timing.took > QUICK + 2 * limiter.distress.slowest_probe(now) {
            costs.learn(timing.key, true);
            if !timing.came_through_gate {
                limiter.distress.note_hidden_load();
            }
        } else if timing.is_whole && timing.came_through_gate {
            // A flood's reads can be quick just because they are let in a few at a time.
            let is_held = self.open.get(&timing.key).is_some_and(|open| *open > 1) && !self.waiters.is_empty();
            if !(is_held && costs.is_costly(timing.key, false)) {
                costs.learn(timing.key, false);
            }
        }
    }

    /// Takes a probe's time, or `None` if it failed. Returns how soon the next is wanted, if that is at once.
    pub(crate) fn note_probe(&mut self, now: Instant, backend: BackendId, took: Option<Duration>) -> Option<Duration> {
        let has_queue = !self.waiters.is_empty();
        let limiter = self.limiters.entry(backend).or_insert_with(|| Limiter::new(now));
        let load = match limiter.in_flight {
            0..=HARDLY_ANY if limiter.is_reached(has_queue) => Load::Least,
            0..=HARDLY_ANY => Load::Idle,
            _ => Load::More,
        };
        limiter.distress.note_probe(now, took, load);
        limiter.advance(now, has_queue);
        let is_news_unlikely = took.is_none() || limiter.distress.is_present() && limiter.distress.is_suspected();
        self.serve(now);
        (self.wants_probe(backend) && !is_news_unlikely).then_some(PROBE_INTERVAL)
    }

    pub(crate) fn wants_probe(&self, backend: BackendId) -> bool {
        self.limiters.get(&backend).is_some_and(|limiter| {
            let distress = &limiter.distress;
            let is_in_doubt = distress.is_suspected() || distress.is_calibrating() && self.is_enforcing;
            limiter.is_reached(!self.waiters.is_empty()) || distress.is_present() || is_in_doubt
        })
    }

    /// To be called about ten times a second, with the pool's backends.
    pub(crate) fn tick(&mut self, now: Instant, is_enforcing: bool, backends: &[BackendId]) {
        self.is_enforcing = is_enforcing;
        self.limiters.retain(|id, limiter| limiter.in_flight > 0 || backends.contains(id));
        self.queue.decay(now);
        while let Some((_, id)) = self.cancelled.pop_front_if(|(free, _)| *free <= now) {
            self.finish(now, id, CANCELLED_HOLD);
        }
        self.advance(now);
        self.serve(now);
        if self.limiters.values().any(|limiter| limiter.distress.is_present()) {
            self.shed(now);
        }
    }

    /// Whether distress has cut some backend's limit, so that a wait can be long.
    pub(crate) fn has_been_cut(&self) -> bool {
        self.limiters.values().any(|limiter| limiter.bic.has_been_cut())
    }

    pub(crate) fn queued(&self) -> usize {
        self.waiters.len()
    }

    pub(crate) fn limiter(&self, backend: BackendId) -> Option<&Limiter> {
        self.limiters.get(&backend)
    }

    /// Whether reads are held because of distress, or would be if protection were on.
    pub(crate) fn is_holding(&self) -> bool {
        self.limiters.values().any(|limiter| limiter.bic.has_been_cut() && limiter.is_reached(!self.waiters.is_empty()))
    }

    /// One of the reads of the client with the most, and how many of them are held, or would be.
    pub(crate) fn culprit(&self) -> Option<(&CostlyRead, usize)> {
        let (who, share) = self.queue.heaviest()?;
        let reads = self.reads.values().map(|(read, _)| read).filter(|read| read.who == *who);
        let held = if self.is_enforcing { share.waiting.len() } else { share.in_flight as usize };
        Some((reads.max_by_key(|read| self.open.get(&read.key))?, held))
    }

    fn advance(&mut self, now: Instant) {
        self.limiters.values_mut().for_each(|limiter| limiter.advance(now, !self.waiters.is_empty()));
    }

    /// Starts waiting reads for as long as there is room.
    fn serve(&mut self, now: Instant) {
        while !self.is_enforcing || self.limiters.is_empty() || self.limiters.values().any(|it| it.has_room(true)) {
            let heads: Vec<_> = self.queue.heads().take(LOOKAHEAD).collect();
            if !heads.into_iter().any(|id| self.try_start(now, id)) {
                return;
            }
        }
    }

    fn try_start(&mut self, now: Instant, id: ReadId) -> bool {
        let (Some((read, slot)), Some((.., waiter))) = (self.reads.get_mut(&id), self.waiters.get_mut(&id.arrival))
        else {
            return false;
        };
        // As with FQ-CoDel's sparse flows, a read of one thing waits only behind itself. So a lease's never does.
        let is_exempt = !self.is_enforcing || !read.is_list && !id.is_repeat;
        let is_newcomer = self.queue.in_flight(&read.who) == 0;
        let has_room = |backend| is_exempt || self.limiters.get(&backend).is_none_or(|it| it.has_room(is_newcomer));
        let Some(backend) = waiter.try_start(&has_room) else { return false };
        *slot = Some(self.limiters.entry(backend).or_insert_with(|| Limiter::new(now)).take_slot(backend, is_newcomer));
        self.queue.update(&read.who, |share| share.in_flight += 1);
        self.dequeue(id);
        true
    }

    fn shed(&mut self, now: Instant) {
        let overdue = self.waiters.values().take_while(|(_, since, _)| now - *since >= MAX_WAIT);
        self.reject(overdue.map(|(id, ..)| *id).collect(), Rejected::WaitedTooLong);
        if let excess @ 1.. = self.waiters.len().saturating_sub(MAX_QUEUED)
            && let Some((_, share)) = self.queue.heaviest()
        {
            self.reject(share.waiting.iter().rev().take(excess).copied().collect(), Rejected::QueueFull);
        }
    }

    fn reject(&mut self, ids: Vec<ReadId>, why: Rejected) {
        ids.into_iter().filter_map(|id| self.dequeue(id)).for_each(|mut waiter| waiter.reject(why));
    }

    fn dequeue(&mut self, id: ReadId) -> Option<Box<dyn Waiter>> {
        let (.., waiter) = self.waiters.remove(&id.arrival)?;
        self.queue.update(&self.reads.get(&id)?.0.who, |share| _ = share.waiting.remove(&id));
        Some(waiter)
    }
}
