//! A run's result, as `--json` prints it and `--compare` reads it.

use std::path::Path;
use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use super::recorder::StreamOutcome;
use super::{LoadPlan, Scenario};
use crate::client::{Fault, StreamProtocol, printable};
use crate::text;

const MAX_FILE_BYTES: usize = 16 << 20;

#[derive(Serialize, Deserialize)]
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
    pub round_trip_ms: Latency,
    pub quiet_before_cut_ms: Latency,
    /// Verified bytes that came back. Over exec, as many went the other way.
    pub bytes_per_second: f64,
    pub opened_per_second: f64,
    /// What stopped the run before any load.
    pub error: Option<SavedFault>,
    pub failures: Vec<StreamFailure>,
    pub thresholds_exceeded: Vec<String>,
    pub warnings: Vec<String>,
    pub timeline: Vec<TimelinePoint>,
    /// Of round trips: percent, and milliseconds.
    pub percentiles: Vec<(f64, f64)>,
}

#[derive(PartialEq, Serialize, Deserialize)]
pub(crate) struct LoadSettings {
    pub streams: u32,
    pub ramp: f64,
    pub rate: Option<f64>,
    pub size: usize,
}

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub(crate) struct StreamCounts {
    pub opened: u64,
    pub failed: u64,
    pub cut: u64,
    pub corrupted: u64,
}

/// The times are None where there is no sample.
#[derive(Serialize, Deserialize)]
pub(crate) struct Latency {
    pub count: u64,
    pub min: Option<f64>,
    pub p50: Option<f64>,
    pub p90: Option<f64>,
    pub p99: Option<f64>,
    pub max: Option<f64>,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct StreamFailure {
    pub outcome: StreamOutcome,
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

#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct TimelinePoint {
    /// From the start of the ramp.
    pub seconds: f64,
    pub open: u64,
    pub p50_ms: Option<f64>,
    pub p99_ms: Option<f64>,
}

impl LoadReport {
    pub(crate) fn read(path: &Path) -> Result<Self, String> {
        let text = text::read(path, MAX_FILE_BYTES).map_err(|error| format!("{}: {error}", path.display()))?;
        serde_json::from_str(&text)
            .map_err(|error| printable(&format!("{} is not the output of loadtest --json: {error}", path.display())))
    }

    /// Sets `ok` and `thresholds_exceeded`. A run whose ramp did not end never had the load that was asked for.
    pub(super) fn set_verdict(&mut self, plan: &LoadPlan, ramp_ended: bool) {
        if self.interrupted && !ramp_ended {
            self.warnings.push("the run was interrupted before its ramp ended, so it does not pass".into());
        }
        for (flag, limit, measured) in [
            ("--max-p99", plan.max_p99, self.round_trip_ms.p99),
            ("--max-first-echo-p99", plan.max_first_echo_p99, self.first_echo_ms.p99),
        ] {
            let (Some(limit), None) = (limit, &self.error) else { continue };
            let flag = format!("{flag} {}", humantime::format_duration(limit));
            match measured {
                Some(ms) if ms <= limit.as_secs_f64() * 1000.0 => {}
                Some(ms) => self.thresholds_exceeded.push(format!("{ms:.3} ms is above {flag}")),
                None => self.thresholds_exceeded.push(format!("nothing was measured to hold against {flag}")),
            }
        }
        self.ok =
            ramp_ended && self.streams.opened > 0 && self.failures.is_empty() && self.thresholds_exceeded.is_empty();
    }
}

impl From<&LoadPlan> for LoadSettings {
    fn from(plan: &LoadPlan) -> Self {
        Self { streams: plan.streams, ramp: plan.opening_rate(), rate: plan.message_rate(), size: plan.message_size() }
    }
}

impl From<Fault> for SavedFault {
    fn from(Fault { cause, message, fix }: Fault) -> Self {
        Self { cause: cause.as_str().into(), message, fix }
    }
}
