//! Collects what the streams see, in memory that does not grow with their number.

use std::collections::BTreeMap;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use tokio::time::Instant;

use super::histogram::{LatencyHistogram, SavedHistogram};
use super::plan::{LoadPlan, Scenario};
use super::report::{
    BystanderFailure, CutBurst, Histograms, LoadReport, StreamCounts, StreamFailure, StreamOutcome, TimelinePoint,
    Turns, rounded,
};
use crate::client::{Fault, FaultCause, Phase};
use crate::failure;

/// A turn that was due this close to the end may be late by chance, so it is not missed.
const END_SLACK: Duration = Duration::from_millis(100);
/// An echo that comes this long after the end was sent faster than the path carries, so its turn is missed.
const LATE_ECHO: Duration = Duration::from_secs(1);
/// Cuts with less than this between them are one burst.
const BURST_GAP: Duration = Duration::from_secs(1);
/// Later cuts are added to the last burst.
const MAX_BURSTS: usize = 400;
/// A rate over less time than this is mostly chance.
const MIN_RATE_INTERVAL: Duration = Duration::from_millis(250);
/// Three digits would take about 100 KiB for each phase of each node.
const NODE_DIGITS: u8 = 2;

pub(crate) struct Recorder {
    started: Instant,
    state: Mutex<RecorderState>,
}

struct RecorderState {
    /// The counts and the failures so far. The rest is filled in at the end.
    report: LoadReport,
    times: LiveHistograms,
    measuring_since: Option<Instant>,
    measured_until: Option<Instant>,
    open: u64,
    /// `bytes`, `opened` and the round trips are reset when measuring starts. If it never starts, they cover the ramp.
    bytes: u64,
    opened: u64,
    /// From the start to the latest first echo.
    opening_took: Duration,
    /// How long the first stream took to open, alone. A path that keeps up ends its last opening this long after the run.
    lone_opening: Option<Duration>,
    /// Openings that succeeded or failed while measuring, or within `lone_opening` after it.
    openings_in_time: u64,
    missed_messages: u64,
    last_cut: Option<Instant>,
    recent: SinceLastPoint,
}

#[derive(Default)]
pub(crate) struct LiveHistograms {
    pub first_echo: LatencyHistogram,
    pub round_trip: LatencyHistogram,
    pub bystander: LatencyHistogram,
    quiet_before_cut: LatencyHistogram,
    back_after: LatencyHistogram,
    phases: BTreeMap<Phase, LatencyHistogram>,
    nodes: BTreeMap<String, BTreeMap<Phase, LatencyHistogram>>,
}

#[derive(Default)]
struct SinceLastPoint {
    round_trip: LatencyHistogram,
    first_echo: LatencyHistogram,
    bystander: LatencyHistogram,
    bytes: u64,
}

impl Recorder {
    pub(crate) fn new(server: String, plan: &LoadPlan) -> Self {
        let state = RecorderState {
            report: LoadReport::new(server, plan),
            times: LiveHistograms::default(),
            measuring_since: None,
            measured_until: None,
            open: 0,
            bytes: 0,
            opened: 0,
            opening_took: Duration::ZERO,
            lone_opening: None,
            openings_in_time: 0,
            missed_messages: 0,
            last_cut: None,
            recent: SinceLastPoint::default(),
        };
        Self { started: Instant::now(), state: Mutex::new(state) }
    }

    pub(crate) fn start_measuring(&self) {
        let state = &mut *self.state();
        if state.measured_until.is_none() {
            (state.measuring_since, state.bytes, state.opened) = (Some(Instant::now()), 0, 0);
            state.times.round_trip = LatencyHistogram::default();
        }
    }

    pub(crate) fn stop_measuring(&self) {
        self.state().measured_until.get_or_insert_with(Instant::now);
    }

    pub(crate) fn opened(&self, node: Option<&str>, first_echo: Duration, phases: &[(Phase, Duration)]) {
        let state = &mut *self.state();
        state.count(node, |streams| streams.opened += 1);
        state.open += 1;
        state.opened += u64::from(state.measured_until.is_none());
        state.opening_took = self.started.elapsed();
        state.lone_opening.get_or_insert(first_echo);
        state.opening_ended();
        state.times.first_echo.add(first_echo);
        state.recent.first_echo.add(first_echo);
        let mut by_node = node.map(|node| state.times.nodes.entry(node.into()).or_default());
        for &(phase, time) in phases {
            state.times.phases.entry(phase).or_default().add(time);
            if let Some(phases) = &mut by_node {
                phases.entry(phase).or_insert_with(|| LatencyHistogram::with_digits(NODE_DIGITS)).add(time);
            }
        }
    }

    pub(crate) fn failed(&self, node: Option<&str>, phase: Phase, mut fault: Fault) {
        let state = &mut *self.state();
        if fault.cause == FaultCause::Handshake(failure::Cause::ClosedEarly) && state.report.streams.opened > 0 {
            // The usual fix is for a path that is set up wrongly, and this one has carried streams.
            fault.fix = Fault::new(FaultCause::Closed, "", None).fix;
        }
        state.count(node, |streams| streams.failed += 1);
        state.opening_ended();
        state.add_failure(StreamOutcome::Failed, phase, fault);
    }

    pub(crate) fn closed(&self) {
        self.state().open -= 1;
    }

    pub(crate) fn cut(&self, node: Option<&str>, fault: Fault) {
        let state = &mut *self.state();
        state.count(node, |streams| streams.cut += 1);
        state.add_failure(StreamOutcome::Cut, Phase::Echo, fault);
        let follows = state.last_cut.replace(Instant::now()).is_some_and(|last| last.elapsed() < BURST_GAP);
        let bursts = &mut state.report.cuts.bursts;
        let joins = follows || bursts.len() == MAX_BURSTS;
        match bursts.last_mut() {
            Some(burst) if joins => burst.streams += 1,
            _ => bursts.push(CutBurst { seconds: rounded(self.started.elapsed().as_secs_f64()), streams: 1 }),
        }
    }

    pub(crate) fn cut_while_idle(&self, quiet: Duration) {
        self.state().times.quiet_before_cut.add(quiet);
    }

    pub(crate) fn came_back(&self, after: Duration) {
        let state = &mut *self.state();
        state.open += 1;
        state.times.back_after.add(after);
    }

    pub(crate) fn never_came_back(&self) {
        self.state().report.cuts.not_back += 1;
    }

    pub(crate) fn corrupted(&self, fault: Fault) {
        let state = &mut *self.state();
        state.report.streams.corrupted += 1;
        state.add_failure(StreamOutcome::Corrupted, Phase::Echo, fault);
    }

    pub(crate) fn received(&self, bytes: usize, wrong: usize) {
        let state = &mut *self.state();
        state.report.corrupt_bytes += wrong as u64;
        if state.measured_until.is_none() {
            let right = bytes.saturating_sub(wrong) as u64;
            state.bytes += right;
            state.recent.bytes += right;
        }
    }

    /// A round trip that ends after measuring has stopped counts too, or a stall at the end would be hidden.
    pub(crate) fn round_trip(&self, start: Instant) {
        let time = start.elapsed();
        let state = &mut *self.state();
        state.times.round_trip.add(time);
        state.recent.round_trip.add(time);
        state.missed_messages += u64::from(state.measured_until.is_some_and(|end| end.elapsed() > LATE_ECHO));
    }

    /// Records the messages, scheduled from `due` on, that were still unsent when the run ended. Leaving them out would
    /// be coordinated omission.
    pub(crate) fn overdue_messages(&self, due: Instant, interval: Duration) {
        let state = &mut *self.state();
        for (time, count) in overdue(due, interval, state.measured_until) {
            state.times.round_trip.add_many(time, count);
            state.recent.round_trip.add_many(time, count);
        }
        state.missed_messages += slots(due + END_SLACK, interval, state.measured_until);
    }

    /// As `overdue_messages`, for the streams that `connect` never got to open.
    pub(crate) fn overdue_openings(&self, due: Instant, interval: Duration) {
        let state = &mut *self.state();
        for (time, count) in overdue(due, interval, state.measured_until) {
            state.times.first_echo.add_many(time, count);
        }
    }

    pub(crate) fn bystander_before_load(&self, time: Duration) {
        let ms = rounded(time.as_secs_f64() * 1000.0);
        let quickest = &mut self.state().report.bystander.before_load_ms;
        *quickest = Some(quickest.map_or(ms, |quickest| quickest.min(ms)));
    }

    /// `turns` is how many reads were due while this one ran. Counting a stall as one sample would be coordinated omission.
    pub(crate) fn bystander_read(&self, time: Duration, turns: u64) {
        let state = &mut *self.state();
        state.times.bystander.add_many(time, turns);
        state.recent.bystander.add(time);
    }

    pub(crate) fn bystander_failed(&self, phase: Phase, fault: Fault) {
        let bystander = &mut self.state().report.bystander;
        bystander.failed += 1;
        bystander.first_failure.get_or_insert(BystanderFailure { phase, problem: fault.into() });
    }

    pub(crate) fn warn(&self, warning: &str) {
        let warnings = &mut self.state().report.warnings;
        if !warnings.iter().any(|known| known == warning) {
            warnings.push(warning.into());
        }
    }

    pub(crate) fn add_point(&self) {
        let state = &mut *self.state();
        let (recent, seconds) = (std::mem::take(&mut state.recent), self.started.elapsed().as_secs_f64());
        let interval = seconds - state.report.timeline.last().map_or(0.0, |point| point.seconds);
        let steady = interval >= MIN_RATE_INTERVAL.as_secs_f64() && state.measured_until.is_none();
        state.report.timeline.push(TimelinePoint {
            seconds: rounded(seconds),
            open: state.open,
            p50_ms: recent.round_trip.percentile(50.0),
            p99_ms: recent.round_trip.percentile(99.0),
            first_echo_p50_ms: recent.first_echo.percentile(50.0),
            first_echo_p99_ms: recent.first_echo.percentile(99.0),
            bystander_max_ms: recent.bystander.percentile(100.0),
            opened_per_second: steady.then(|| per_second(recent.first_echo.count(), interval)),
            bytes_per_second: steady.then(|| per_second(recent.bytes, interval)),
        });
    }

    /// The counts, the streams open now, and how long the measuring has run.
    pub(crate) fn progress(&self) -> (StreamCounts, u64, Option<Duration>) {
        let state = self.state();
        (state.report.streams, state.open, state.measuring_since.map(|since| since.elapsed()))
    }

    /// Calls `look` with the counts and the times so far.
    pub(crate) fn inspect<T>(&self, look: impl FnOnce(&LoadReport, &LiveHistograms) -> T) -> T {
        let state = self.state();
        look(&state.report, &state.times)
    }

    pub(crate) fn report(&self, plan: &LoadPlan) -> LoadReport {
        let state = self.state();
        let (mut report, times) = (state.report.clone(), &state.times);
        let until = state.measured_until.unwrap_or_else(Instant::now);
        let seconds = (until - state.measuring_since.unwrap_or(self.started)).as_secs_f64();
        report.seconds = rounded(seconds);
        report.bytes_per_second = per_second(state.bytes, seconds);
        if plan.scenario == Scenario::Connect {
            report.opened_per_second = per_second(state.opened, seconds);
            let interval = plan.opening_interval();
            let due = state.measuring_since.map_or(0, |since| slots(since + interval, interval, Some(until)));
            report.turns = Turns { due, missed: due.saturating_sub(state.openings_in_time) };
        } else {
            report.opened_per_second = per_second(report.streams.opened, state.opening_took.as_secs_f64());
            if plan.message_interval().is_some() {
                report.turns = Turns { due: times.round_trip.count(), missed: state.missed_messages };
            }
        }
        for (name, phases) in &times.nodes {
            report.nodes.entry(name.clone()).or_default().histograms = save_each(phases);
        }
        report.histograms = Some(Histograms {
            first_echo: times.first_echo.save(),
            round_trip: times.round_trip.save(),
            quiet_before_cut: times.quiet_before_cut.save(),
            bystander: times.bystander.save(),
            back_after: times.back_after.save(),
            phases: save_each(&times.phases),
        });
        report.summarise();
        report
    }

    fn state(&self) -> MutexGuard<'_, RecorderState> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl RecorderState {
    fn count(&mut self, node: Option<&str>, add: impl Fn(&mut StreamCounts)) {
        add(&mut self.report.streams);
        if let Some(node) = node {
            add(&mut self.report.nodes.entry(node.into()).or_default().streams);
        }
    }

    fn opening_ended(&mut self) {
        let grace = self.lone_opening.unwrap_or_default() + END_SLACK;
        let in_time = self.measuring_since.is_some() && self.measured_until.is_none_or(|end| end.elapsed() <= grace);
        self.openings_in_time += u64::from(in_time);
    }

    /// Keeps the first failure of each kind, and counts the rest.
    fn add_failure(&mut self, outcome: StreamOutcome, phase: Phase, fault: Fault) {
        let failure = StreamFailure { outcome, phase: Some(phase), streams: 1, problem: fault.into() };
        match self.report.failures.iter_mut().find(|known| known.kind() == failure.kind()) {
            Some(known) => known.streams += 1,
            None => self.report.failures.push(failure),
        }
    }
}

fn save_each(phases: &BTreeMap<Phase, LatencyHistogram>) -> BTreeMap<Phase, SavedHistogram> {
    phases.iter().map(|(phase, times)| (*phase, times.save())).collect()
}

fn per_second(count: u64, seconds: f64) -> f64 {
    if seconds > 0.0 { rounded(count as f64 / seconds) } else { 0.0 }
}

/// How many slots were scheduled from `first` until `end`.
fn slots(first: Instant, interval: Duration, end: Option<Instant>) -> u64 {
    let span = end.map_or(Duration::ZERO, |end| end.saturating_duration_since(first));
    if interval.is_zero() { 0 } else { span.as_nanos().div_ceil(interval.as_nanos()) as u64 }
}

/// The delay so far of each slot that was scheduled from `due` until `end`, as pairs of delay and count. A long backlog
/// is batched, each batch with the delay of its oldest slot, which bounds the work.
fn overdue(due: Instant, interval: Duration, end: Option<Instant>) -> impl Iterator<Item = (Duration, u64)> {
    const MAX_BATCHES: u64 = 200;
    let slots = slots(due, interval, end);
    let (longest, batch) = (due.elapsed(), slots.div_ceil(MAX_BATCHES).max(1));
    (0..slots)
        .step_by(batch as usize)
        .map(move |slot| (longest.saturating_sub(interval.mul_f64(slot as f64)), batch.min(slots - slot)))
}
