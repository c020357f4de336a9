//! Collects what the streams see, in memory that does not grow with their number.

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, SystemTime};

use hdrhistogram::Histogram;
use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use super::report::{Failure, Latency, Point, Report, Streams};
use super::{Plan, Scenario};
use crate::client::Fault;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Outcome {
    /// It never echoed.
    Failed,
    /// It ended early, after an echo.
    Cut,
    Corrupted,
}

pub struct Recorder {
    started: Instant,
    started_at: SystemTime,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    measuring_since: Option<Instant>,
    measured_until: Option<Instant>,
    interrupted: bool,
    streams: Streams,
    open: u64,
    corrupt_bytes: u64,
    /// These three start again when the measuring does. If it never does, they tell of the ramp.
    bytes: u64,
    opened: u64,
    round_trips: Times,
    first_echoes: Times,
    /// From the start to the latest first echo.
    opening_took: Duration,
    quiet_before_cut: Times,
    failures: Vec<Failure>,
    warnings: Vec<String>,
    timeline: Vec<Point>,
    /// Since the timeline's last point.
    recent: Times,
}

impl Recorder {
    pub fn new() -> Self {
        let state = State { timeline: vec![Point::default()], ..State::default() };
        Self { started: Instant::now(), started_at: SystemTime::now(), state: Mutex::new(state) }
    }

    pub fn start_measuring(&self) {
        let state = &mut *self.state();
        if state.measured_until.is_none() {
            (state.measuring_since, state.bytes, state.opened) = (Some(Instant::now()), 0, 0);
            state.round_trips.0.reset();
        }
    }

    pub fn stop_measuring(&self, interrupted: bool) {
        let state = &mut *self.state();
        state.measured_until.get_or_insert_with(Instant::now);
        state.interrupted |= interrupted;
    }

    pub fn opened(&self, first_echo: Duration) {
        let state = &mut *self.state();
        state.streams.opened += 1;
        state.open += 1;
        state.first_echoes.add(first_echo);
        state.opening_took = self.started.elapsed();
        state.opened += u64::from(state.measured_until.is_none());
    }

    pub fn closed(&self) {
        self.state().open -= 1;
    }

    pub fn received(&self, bytes: usize, wrong: usize) {
        let state = &mut *self.state();
        state.corrupt_bytes += wrong as u64;
        if state.measured_until.is_none() {
            state.bytes += bytes.saturating_sub(wrong) as u64;
        }
    }

    /// One that ends after the measuring has is counted too, or a stall at the end would be hidden.
    pub fn round_trip(&self, start: Instant) {
        let time = start.elapsed();
        let state = &mut *self.state();
        state.round_trips.add(time);
        state.recent.add(time);
    }

    /// For the messages from `due` on that the run's end found still waiting for their turn.
    pub fn overdue_messages(&self, due: Instant, interval: Duration) {
        let state = &mut *self.state();
        for (time, count) in overdue(due, interval, state.measured_until) {
            state.round_trips.add_many(time, count);
            state.recent.add_many(time, count);
        }
    }

    /// The same, for streams that were never opened.
    pub fn overdue_openings(&self, due: Instant, interval: Duration) {
        let state = &mut *self.state();
        for (time, count) in overdue(due, interval, state.measured_until) {
            state.first_echoes.add_many(time, count);
        }
    }

    pub fn round_trip_p99(&self) -> Option<f64> {
        self.state().round_trips.percentile(99.0)
    }

    pub fn cut_when_quiet(&self, quiet: Duration) {
        self.state().quiet_before_cut.add(quiet);
    }

    /// The first fault of each cause speaks for the rest.
    pub fn fault(&self, outcome: Outcome, fault: Fault) {
        let state = &mut *self.state();
        match outcome {
            Outcome::Failed => state.streams.failed += 1,
            Outcome::Cut => state.streams.cut += 1,
            Outcome::Corrupted => state.streams.corrupted += 1,
        }
        let same = |known: &&mut Failure| known.outcome == outcome && known.problem.cause == fault.cause.as_str();
        match state.failures.iter_mut().find(same) {
            Some(known) => known.streams += 1,
            None => state.failures.push(Failure { outcome, streams: 1, problem: fault.into() }),
        }
    }

    pub fn warn(&self, warning: &str) {
        let warnings = &mut self.state().warnings;
        if !warnings.iter().any(|known| known == warning) {
            warnings.push(warning.into());
        }
    }

    pub fn add_point(&self) {
        let state = &mut *self.state();
        state.timeline.push(Point {
            seconds: rounded(self.started.elapsed().as_secs_f64()),
            open: state.open,
            p50_ms: state.recent.percentile(50.0),
            p99_ms: state.recent.percentile(99.0),
        });
        state.recent.0.reset();
    }

    /// The counts, the streams open now, and how long the measuring has run.
    pub fn progress(&self) -> (Streams, u64, Option<Duration>) {
        let state = self.state();
        (state.streams, state.open, state.measuring_since.map(|since| since.elapsed()))
    }

    pub fn report(&self, server: String, plan: &Plan) -> Report {
        let state = self.state();
        let until = state.measured_until.unwrap_or_else(Instant::now);
        let seconds = (until - state.measuring_since.unwrap_or(self.started)).as_secs_f64();
        let per_second = |count: u64, seconds: f64| if seconds > 0.0 { rounded(count as f64 / seconds) } else { 0.0 };
        let mut failures = state.failures.clone();
        failures.sort_by_key(|failure| std::cmp::Reverse(failure.streams));
        Report {
            ok: false,
            interrupted: state.interrupted,
            server,
            started: self.started_at,
            scenario: plan.scenario,
            protocol: plan.protocol,
            load: plan.into(),
            seconds: rounded(seconds),
            streams: state.streams,
            corrupt_bytes: state.corrupt_bytes,
            first_echo_ms: state.first_echoes.summary(),
            round_trip_ms: state.round_trips.summary(),
            quiet_before_cut_ms: state.quiet_before_cut.summary(),
            bytes_per_second: per_second(state.bytes, seconds),
            opened_per_second: match plan.scenario {
                Scenario::Connect => per_second(state.opened, seconds),
                _ => per_second(state.streams.opened, state.opening_took.as_secs_f64()),
            },
            error: None,
            failures,
            thresholds_exceeded: Vec::new(),
            warnings: state.warnings.clone(),
            timeline: state.timeline.clone(),
            percentiles: state.round_trips.curve(),
        }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// How long each turn from `due` until `end` has waited by now, and how many have. In a long queue, neighbours share
/// the time of the oldest among them, which bounds the work.
fn overdue(due: Instant, interval: Duration, end: Option<Instant>) -> impl Iterator<Item = (Duration, u64)> {
    const MAX_BATCHES: u64 = 200;
    let late = end.map_or(Duration::ZERO, |end| end.saturating_duration_since(due));
    let turns = if interval.is_zero() { 0 } else { late.as_nanos().div_ceil(interval.as_nanos()) as u64 };
    let (longest, batch) = (due.elapsed(), turns.div_ceil(MAX_BATCHES).max(1));
    (0..turns)
        .step_by(batch as usize)
        .map(move |turn| (longest.saturating_sub(interval.mul_f64(turn as f64)), batch.min(turns - turn)))
}

/// Durations, kept in microseconds to three digits and given in milliseconds.
pub struct Times(Histogram<u64>);

impl Default for Times {
    fn default() -> Self {
        Self(Histogram::new(3).expect("three digits are within the library's range"))
    }
}

impl Times {
    pub fn add(&mut self, time: Duration) {
        self.add_many(time, 1);
    }

    fn add_many(&mut self, time: Duration, count: u64) {
        self.0.record_n(time.as_micros() as u64, count).expect("the histogram grows to fit");
    }

    pub fn percentile(&self, percent: f64) -> Option<f64> {
        (!self.0.is_empty()).then(|| self.0.value_at_percentile(percent) as f64 / 1000.0)
    }

    fn summary(&self) -> Latency {
        let [min, p50, p90, p99, max] = [0.0, 50.0, 90.0, 99.0, 100.0].map(|percent| self.percentile(percent));
        Latency { count: self.0.len(), min, p50, p90, p99, max }
    }

    /// Ten points to each further nine, as far as there are samples to tell.
    fn curve(&self) -> Vec<(f64, f64)> {
        let tails =
            (0..).map(|step| 10f64.powf(f64::from(step) / 10.0)).take_while(|one_in| *one_in <= self.0.len() as f64);
        tails
            .map(|one_in| 100.0 - 100.0 / one_in)
            .filter_map(|percent| Some((percent, self.percentile(percent)?)))
            .collect()
    }
}

fn rounded(value: f64) -> f64 {
    (value * 1000.0).round() / 1000.0
}
