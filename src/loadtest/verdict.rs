//! Holds a run against its thresholds, and against the load that was asked of it.

use std::time::Duration;

use super::bystander::READ_INTERVAL;
use super::histogram::LatencyHistogram;
use super::plan::{LoadPlan, Scenario};
use super::recorder::LiveHistograms;
use super::report::{Criterion, LoadReport, StreamCounts, Turns};

/// A rate counts as reached if no more than this share of its turns were missed, and one more.
const MISSED_SHARE: f64 = 0.05;

pub(crate) struct Breach {
    pub criterion: Criterion,
    pub message: String,
}

/// What a finished run broke. Failures come first, since they tell the most.
pub(crate) fn breaches(report: &LoadReport, plan: &LoadPlan) -> Vec<Breach> {
    let (streams, bystander) = (report.streams, &report.bystander);
    let reads = bystander.failed + bystander.read_ms.count;
    let above = |what: &str, flag: &str, limit: Option<Duration>, p99: Option<f64>| {
        let flag = format!("{flag} {}", humantime::format_duration(limit?));
        match p99 {
            Some(ms) if ms <= limit?.as_secs_f64() * 1000.0 => None,
            Some(ms) => Some(format!("the {what} p99 of {ms:.3} ms is above {flag}")),
            // A step of a search may be too short for a sample, which is no sign of a limit.
            None => (!plan.find_limit).then(|| format!("nothing was measured to hold against {flag}")),
        }
    };
    let checks = [
        (
            Criterion::Failures,
            (streams.corrupted > 0).then(|| format!("{} bytes came back wrong", report.corrupt_bytes)),
        ),
        (Criterion::Failures, too_many_failures(streams, plan)),
        (
            Criterion::Failures,
            (report.cuts.not_back > 0).then(|| format!("{} cut streams never came back", report.cuts.not_back)),
        ),
        (
            Criterion::BystanderFailures,
            (plan.max_bystander_p99.is_some() && too_many(bystander.failed, reads, plan))
                .then(|| format!("{} of the bystander's {reads} reads failed", bystander.failed)),
        ),
        (
            Criterion::FirstEcho,
            above("first echo", "--max-first-echo-p99", plan.max_first_echo_p99, report.first_echo_ms.p99),
        ),
        (Criterion::RoundTrip, above("round trip", "--max-p99", plan.max_p99, report.round_trip_ms.p99)),
        (Criterion::Rate, missed_rate(report)),
        (
            Criterion::BystanderLatency,
            above("bystander's", "--max-bystander-p99", plan.max_bystander_p99, bystander.read_ms.p99),
        ),
    ];
    checks.into_iter().filter_map(|(criterion, message)| Some(Breach { criterion, message: message? })).collect()
}

fn too_many_failures(StreamCounts { opened, failed, cut, .. }: StreamCounts, plan: &LoadPlan) -> Option<String> {
    let tried = opened + failed;
    let what = match (failed, cut) {
        (_, 0) => format!("{failed} of {tried} streams failed"),
        (0, _) => format!("{tried} streams had {cut} cut{}", if cut == 1 { "" } else { "s" }),
        _ => format!("{failed} of {tried} streams failed and {cut} were cut"),
    };
    let allowed =
        if plan.max_failures > 0.0 { format!(", above --max-failures {}%", plan.max_failures) } else { String::new() };
    too_many(failed + cut, tried, plan).then(|| what + &allowed)
}

/// A stream that is reopened can be cut again, so `bad` may exceed `all`.
fn too_many(bad: u64, all: u64, plan: &LoadPlan) -> bool {
    bad.min(all) as f64 * 100.0 > plan.max_failures * all as f64
}

fn missed_rate(report: &LoadReport) -> Option<String> {
    let Turns { due, missed } = report.turns;
    (missed as f64 > MISSED_SHARE * due as f64 + 1.0).then(|| match report.load.rate {
        Some(rate) => {
            format!("the rate of {rate} a second was not reached: {missed} of {due} messages missed their turn")
        }
        None => format!(
            "the rate of {} a second was not reached: {:.1} streams opened a second",
            report.load.ramp, report.opened_per_second
        ),
    })
}

/// What a run has broken so far that the rest of it cannot mend, however well that goes.
pub(crate) fn certain_breach(counts: &LoadReport, times: &LiveHistograms, plan: &LoadPlan) -> Option<Criterion> {
    let (streams, seconds) = (counts.streams, plan.duration.as_secs_f64());
    let openings = match plan.scenario {
        Scenario::Connect => (plan.opening_rate() * seconds) as u64 + 1,
        _ => plan.streams().into(),
    };
    let messages = (openings as f64 * plan.message_rate().map_or(1.0, |rate| rate * seconds)) as u64;
    let reads = (plan.ramp_time() + plan.duration).div_duration_f64(READ_INTERVAL) as u64 + 1;
    let slow = |times: &LatencyHistogram, limit: Option<Duration>, planned: u64| {
        limit.is_some_and(|limit| times.count_above(limit) > planned.max(times.count()) / 100)
    };
    let checks = [
        (Criterion::Failures, streams.corrupted > 0 || too_many(streams.failed + streams.cut, openings, plan)),
        (Criterion::BystanderFailures, too_many(counts.bystander.failed, reads, plan)),
        (Criterion::FirstEcho, slow(&times.first_echo, plan.max_first_echo_p99, openings)),
        (Criterion::RoundTrip, slow(&times.round_trip, plan.max_p99, messages)),
        (Criterion::BystanderLatency, slow(&times.bystander, plan.max_bystander_p99, reads)),
    ];
    checks.into_iter().find_map(|(criterion, broken)| broken.then_some(criterion))
}
