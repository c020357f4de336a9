//! The figures of a report that tables show and comparisons weigh.

use serde::Serialize;

use super::report::LoadReport;
use crate::client::Phase;

#[derive(Clone, Copy)]
pub(crate) enum Unit {
    Count,
    Milliseconds,
    PerSecond,
    BytesPerSecond,
}

pub(crate) struct Measure {
    /// Its path in the JSON.
    pub key: &'static str,
    pub label: &'static str,
    pub unit: Unit,
    pub of: fn(&LoadReport) -> Option<f64>,
}

pub(crate) const MEASURES: &[Measure] = {
    use Unit::*;
    const fn row(key: &'static str, label: &'static str, unit: Unit, of: fn(&LoadReport) -> Option<f64>) -> Measure {
        Measure { key, label, unit, of }
    }
    &[
        row("streams.opened", "streams opened", Count, |r| Some(r.streams.opened as f64)),
        row("streams.failed", "streams failed", Count, |r| Some(r.streams.failed as f64)),
        row("streams.cut", "streams cut", Count, |r| Some(r.streams.cut as f64)),
        row("corrupt_bytes", "corrupt bytes", Count, |r| Some(r.corrupt_bytes as f64)),
        row("opened_per_second", "opening rate", PerSecond, |r| Some(r.opened_per_second)),
        row("first_echo_ms.p50", "first echo p50", Milliseconds, |r| r.first_echo_ms.p50),
        row("first_echo_ms.p99", "first echo p99", Milliseconds, |r| r.first_echo_ms.p99),
        row("phases_ms.connect.p50", "connect p50", Milliseconds, |r| r.phases_ms.get(&Phase::Connect)?.p50),
        row("phases_ms.tls.p50", "tls p50", Milliseconds, |r| r.phases_ms.get(&Phase::Tls)?.p50),
        row("phases_ms.upgrade.p50", "upgrade p50", Milliseconds, |r| r.phases_ms.get(&Phase::Upgrade)?.p50),
        row("phases_ms.start.p50", "start p50", Milliseconds, |r| r.phases_ms.get(&Phase::Start)?.p50),
        row("round_trip_ms.p50", "round trip p50", Milliseconds, |r| r.round_trip_ms.p50),
        row("round_trip_ms.p99", "round trip p99", Milliseconds, |r| r.round_trip_ms.p99),
        row("round_trip_ms.max", "round trip max", Milliseconds, |r| r.round_trip_ms.max),
        row("quiet_before_cut_ms.min", "quiet before cut min", Milliseconds, |r| r.quiet_before_cut_ms.min),
        row("quiet_before_cut_ms.max", "quiet before cut max", Milliseconds, |r| r.quiet_before_cut_ms.max),
        row("cuts.back_after_ms.p50", "back after p50", Milliseconds, |r| r.cuts.back_after_ms.p50),
        row("cuts.back_after_ms.max", "back after max", Milliseconds, |r| r.cuts.back_after_ms.max),
        row("bytes_per_second", "throughput", BytesPerSecond, |r| Some(r.bytes_per_second)),
        row("bystander.before_load_ms", "bystander before load", Milliseconds, |r| r.bystander.before_load_ms),
        row("bystander.read_ms.p50", "bystander p50", Milliseconds, |r| r.bystander.read_ms.p50),
        row("bystander.read_ms.p99", "bystander p99", Milliseconds, |r| r.bystander.read_ms.p99),
        row("bystander.failed", "bystander failed", Count, |r| {
            r.histograms.as_ref().map(|_| r.bystander.failed as f64)
        }),
    ]
};

#[derive(Serialize)]
pub(crate) struct MeasureChange {
    measure: &'static str,
    before: Option<f64>,
    after: Option<f64>,
    change_percent: Option<f64>,
}

pub(crate) fn changes(before: &LoadReport, after: &LoadReport) -> Vec<MeasureChange> {
    let change = |measure: &Measure| {
        let (before, after) = ((measure.of)(before), (measure.of)(after));
        MeasureChange { measure: measure.key, before, after, change_percent: percent(before, after) }
    };
    MEASURES.iter().map(change).collect()
}

fn percent(before: Option<f64>, after: Option<f64>) -> Option<f64> {
    Some((after? / before? - 1.0) * 100.0).filter(|change| change.is_finite())
}

impl Unit {
    pub(crate) fn show(self, value: Option<f64>) -> String {
        let Some(value) = value else { return "-".into() };
        match self {
            Self::Count => format!("{value}"),
            Self::Milliseconds => format!("{value:.3} ms"),
            Self::PerSecond => format!("{value:.1}/s"),
            Self::BytesPerSecond if value >= 1e6 => format!("{:.1} MB/s", value / 1e6),
            Self::BytesPerSecond if value >= 1e3 => format!("{:.1} kB/s", value / 1e3),
            Self::BytesPerSecond => format!("{value:.0} B/s"),
        }
    }
}
