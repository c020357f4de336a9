//! A run's result, as `--json` prints it, and `--compare` and `--merge` read it.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use super::histogram::{Latency, SavedHistogram};
use super::plan::{LoadPlan, Scenario};
use super::saturation::GeneratorLoad;
use crate::client::{Fault, Phase, StreamProtocol, printable};
use crate::text;

/// Room for the results of some hundred generators.
const MAX_FILE_BYTES: usize = 64 << 20;
/// Kubernetes' own limit.
const MAX_NODES: usize = 5000;
/// How the lines start that `loadtest` writes to standard error. A pod's log has them among the lines of its result.
const STDERR_PREFIXES: [&str; 3] = ["warning: ", "error: ", "fix: "];

/// The fields with a default are those that a result of format 1 may lack.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct LoadReport {
    pub ok: bool,
    pub interrupted: bool,
    pub server: String,
    #[serde(with = "text::rfc3339")]
    pub started: SystemTime,
    pub scenario: Scenario,
    pub protocol: StreamProtocol,
    pub load: LoadSettings,
    /// The time measured, which starts once the streams are open.
    pub seconds: f64,
    pub streams: StreamCounts,
    pub corrupt_bytes: u64,
    pub first_echo_ms: Latency,
    #[serde(default)]
    pub phases_ms: BTreeMap<Phase, Latency>,
    pub round_trip_ms: Latency,
    pub quiet_before_cut_ms: Latency,
    /// Verified bytes that came back. Over exec, as many went the other way.
    pub bytes_per_second: f64,
    pub opened_per_second: f64,
    #[serde(default)]
    pub turns: Turns,
    #[serde(default)]
    pub bystander: BystanderFigures,
    #[serde(default)]
    pub cuts: Cuts,
    #[serde(default)]
    pub generator: GeneratorLoad,
    /// What stopped the run before any load.
    pub error: Option<SavedFault>,
    pub failures: Vec<StreamFailure>,
    pub thresholds_exceeded: Vec<String>,
    pub warnings: Vec<String>,
    pub bottleneck: Option<Bottleneck>,
    /// After a search, the other fields are those of the last step that held.
    pub limit: Option<Limit>,
    #[serde(default)]
    pub steps: Vec<Step>,
    #[serde(default)]
    pub nodes: BTreeMap<String, NodeFigures>,
    pub timeline: Vec<TimelinePoint>,
    /// Of round trips: percent, and milliseconds.
    pub percentiles: Vec<(f64, f64)>,
    pub histograms: Option<Histograms>,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct LoadSettings {
    pub streams: u32,
    pub ramp: f64,
    pub rate: Option<f64>,
    pub size: usize,
    pub read_rate: Option<usize>,
}

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub(crate) struct StreamCounts {
    pub opened: u64,
    pub failed: u64,
    pub cut: u64,
    pub corrupted: u64,
}

/// The messages that a set rate asked for; in `connect`, the openings.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub(crate) struct Turns {
    pub due: u64,
    pub missed: u64,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct BystanderFigures {
    pub before_load_ms: Option<f64>,
    pub read_ms: Latency,
    pub failed: u64,
    pub first_failure: Option<BystanderFailure>,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct BystanderFailure {
    pub phase: Phase,
    #[serde(flatten)]
    pub problem: SavedFault,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Cuts {
    pub bursts: Vec<CutBurst>,
    /// From a cut to the first echo of the stream that replaced it.
    pub back_after_ms: Latency,
    pub not_back: u64,
}

/// Cuts that came close together.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct CutBurst {
    /// From the start of the run to the first of them.
    pub seconds: f64,
    pub streams: u64,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct NodeFigures {
    pub streams: StreamCounts,
    pub phases_ms: BTreeMap<Phase, Latency>,
    pub histograms: BTreeMap<Phase, SavedHistogram>,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Histograms {
    pub first_echo: SavedHistogram,
    pub round_trip: SavedHistogram,
    pub quiet_before_cut: SavedHistogram,
    pub bystander: SavedHistogram,
    pub back_after: SavedHistogram,
    pub phases: BTreeMap<Phase, SavedHistogram>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum StreamOutcome {
    /// It never echoed.
    Failed,
    /// It ended early, after an echo.
    Cut,
    Corrupted,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct StreamFailure {
    pub outcome: StreamOutcome,
    pub phase: Option<Phase>,
    pub streams: u64,
    #[serde(flatten)]
    pub problem: SavedFault,
}

/// A `Fault` whose cause is text, since a later version may have saved it.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct SavedFault {
    pub cause: String,
    pub message: String,
    pub fix: String,
}

/// What a run is held to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Criterion {
    Failures,
    RoundTrip,
    FirstEcho,
    Rate,
    BystanderFailures,
    BystanderLatency,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Hop {
    Generator,
    LoadBalancer,
    Apiserver,
    Node,
}

/// Where a run that did not pass gave way.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Bottleneck {
    pub criterion: Criterion,
    pub phase: Phase,
    /// Each hop that the evidence leaves open.
    pub hops: Vec<Hop>,
    /// The node that alone did badly, where there are several.
    pub node: Option<String>,
    /// The evidence and the hops, as a clause.
    pub explanation: String,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Limit {
    /// The load of the last step that held, or 0.
    pub value: u32,
    /// Something gave way. If not, the limit is above `value`.
    pub reached: bool,
    pub phase: Option<Phase>,
    pub hops: Vec<Hop>,
    pub node: Option<String>,
    /// The commonest failure of the step that gave way.
    pub failure: Option<StreamFailure>,
    pub summary: String,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Step {
    /// Streams; in `connect`, streams a second.
    pub load: u32,
    pub ok: bool,
    pub streams: StreamCounts,
    pub opened_per_second: f64,
    pub first_echo_ms: Latency,
    pub phases_ms: BTreeMap<Phase, Latency>,
    pub round_trip_ms: Latency,
    pub bystander: BystanderFigures,
    pub bottleneck: Option<Bottleneck>,
}

/// What happened since the point before.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct TimelinePoint {
    /// From the start of the ramp.
    pub seconds: f64,
    pub open: u64,
    pub p50_ms: Option<f64>,
    pub p99_ms: Option<f64>,
    pub first_echo_p50_ms: Option<f64>,
    pub first_echo_p99_ms: Option<f64>,
    pub bystander_max_ms: Option<f64>,
    pub opened_per_second: Option<f64>,
    pub bytes_per_second: Option<f64>,
}

impl LoadReport {
    /// The report of a run in which nothing has happened yet.
    pub(super) fn new(server: String, plan: &LoadPlan) -> Self {
        Self {
            ok: false,
            interrupted: false,
            server,
            started: SystemTime::now(),
            scenario: plan.scenario,
            protocol: plan.protocol,
            load: LoadSettings {
                streams: plan.streams(),
                ramp: plan.opening_rate(),
                rate: plan.message_rate(),
                size: plan.message_size(),
                read_rate: plan.read_rate,
            },
            seconds: 0.0,
            streams: StreamCounts::default(),
            corrupt_bytes: 0,
            first_echo_ms: Latency::default(),
            phases_ms: BTreeMap::new(),
            round_trip_ms: Latency::default(),
            quiet_before_cut_ms: Latency::default(),
            bytes_per_second: 0.0,
            opened_per_second: 0.0,
            turns: Turns::default(),
            bystander: BystanderFigures::default(),
            cuts: Cuts::default(),
            generator: GeneratorLoad::default(),
            error: None,
            failures: Vec::new(),
            thresholds_exceeded: Vec::new(),
            warnings: Vec::new(),
            bottleneck: None,
            limit: None,
            steps: Vec::new(),
            nodes: BTreeMap::new(),
            timeline: vec![TimelinePoint::default()],
            percentiles: Vec::new(),
            histograms: None,
        }
    }

    /// The results in a file: at least one, and several if it has the logs of a Job's pods.
    pub(crate) fn read(path: &Path) -> Result<Vec<Self>, String> {
        let unreadable = |error| format!("{}: {error}", path.display());
        let bytes = text::read_limited(path, MAX_FILE_BYTES).map_err(unreadable)?;
        Self::parse(&text::decode(&bytes).map_err(unreadable)?).map_err(|error| {
            printable(&format!("{} is not the output of loadtest --json for one server: {error}", path.display()))
        })
    }

    fn parse(text: &str) -> Result<Vec<Self>, String> {
        // Emptied and not removed, so that an error names the right line.
        let is_stderr = |line: &str| STDERR_PREFIXES.iter().any(|prefix| line.starts_with(prefix));
        let json: String = text.split_inclusive('\n').map(|line| if is_stderr(line) { "\n" } else { line }).collect();
        let reports: Result<Vec<Self>, _> = serde_json::Deserializer::from_str(&json).into_iter().collect();
        match reports.map_err(|error| error.to_string())? {
            reports if reports.is_empty() => Err(format!("it holds no result. {}", text.trim())),
            reports if reports.iter().any(|report| report.nodes.len() > MAX_NODES) => {
                Err(format!("it has more than {MAX_NODES} nodes"))
            }
            reports => Ok(reports),
        }
    }

    /// Sets every latency from its histogram, and puts the commonest failure first.
    pub(super) fn summarise(&mut self) {
        self.failures.sort_by_key(|failure| std::cmp::Reverse(failure.streams));
        let Some(histograms) = &self.histograms else { return };
        let by_phase = |saved: &BTreeMap<Phase, SavedHistogram>| {
            let latency = |phase| saved.get(&phase).map(|saved| saved.load().summary()).unwrap_or_default();
            Phase::OPENING.map(|phase| (phase, latency(phase))).into()
        };
        let round_trips = histograms.round_trip.load();
        (self.round_trip_ms, self.percentiles) = (round_trips.summary(), round_trips.curve());
        self.first_echo_ms = histograms.first_echo.load().summary();
        self.quiet_before_cut_ms = histograms.quiet_before_cut.load().summary();
        self.bystander.read_ms = histograms.bystander.load().summary();
        self.cuts.back_after_ms = histograms.back_after.load().summary();
        self.phases_ms = by_phase(&histograms.phases);
        self.nodes.values_mut().for_each(|node| node.phases_ms = by_phase(&node.histograms));
    }
}

impl StreamFailure {
    /// Failures with the same kind are counted together.
    pub(super) fn kind(&self) -> (StreamOutcome, Option<Phase>, &str) {
        (self.outcome, self.phase, &self.problem.cause)
    }
}

impl From<Fault> for SavedFault {
    fn from(Fault { cause, message, fix }: Fault) -> Self {
        Self { cause: cause.as_str().into(), message, fix }
    }
}

pub(super) fn rounded(value: f64) -> f64 {
    (value * 1000.0).round() / 1000.0
}
