//! One report from several: those of generators that ran side by side, or of rounds that ran in turn.

use std::collections::{BTreeMap, BTreeSet};
use std::time::UNIX_EPOCH;

use super::histogram::SavedHistogram;
use super::report::{CutBurst, Histograms, LoadReport, StreamCounts, TimelinePoint, rounded};
use super::run::{MAX_POINTS, MIN_POINT_SPACING};
use crate::client::Phase;

/// Generators loaded the cluster together if all of them were measuring for this share of the longest one's time.
const MIN_OVERLAP_SHARE: f64 = 0.8;
/// A result's start is saved in whole seconds.
const START_RESOLUTION_SECONDS: f64 = 1.0;

/// Adds up counts, rates and histograms. Each result comes with the name of its file, and there is at least one.
pub(crate) fn merge_generators(results: Vec<(String, LoadReport)>) -> Result<LoadReport, String> {
    let workload = |r: &LoadReport| (r.scenario, r.protocol, r.load.rate, r.load.size, r.load.read_rate);
    let (first_name, first) = &results[0];
    for (name, report) in &results {
        if report.histograms.is_none() {
            return Err(format!("{name} has no histograms, so its percentiles cannot be added: run that test again"));
        } else if !report.steps.is_empty() {
            return Err(format!("{name} is a search, whose steps cannot be added: run each generator at one load"));
        } else if workload(report) != workload(first) {
            return Err(format!("{name} differs from {first_name} in scenario, protocol, rate or size"));
        }
    }
    let reports: Vec<_> = results.into_iter().map(|(_, report)| report).collect();
    let start = |report: &LoadReport| report.started.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs_f64();
    let earliest = reports.iter().map(start).fold(f64::INFINITY, f64::min);
    let offsets: Vec<_> = reports.iter().map(|report| start(report) - earliest).collect();

    let mut sum = add_up(&reports, &offsets, "generator");
    let node_times = sum.nodes.values().flat_map(|node| node.histograms.values());
    if !sum.histograms.iter().flat_map(each_histogram).chain(node_times).all(SavedHistogram::is_plausible) {
        return Err("the histograms have more samples than any run records".into());
    }
    sum.load.streams = reports.iter().fold(0, |streams, report| streams.saturating_add(report.load.streams));
    let unpaced = reports.iter().any(|report| report.load.ramp == 0.0);
    sum.load.ramp = if unpaced { 0.0 } else { total(&reports, |report| report.load.ramp) };
    sum.seconds = reports.iter().map(|report| report.seconds).fold(0.0, f64::max);
    sum.bytes_per_second = total(&reports, |report| report.bytes_per_second);
    sum.opened_per_second = total(&reports, |report| report.opened_per_second);
    sum.timeline = overlay(&reports, &offsets);

    let ends = reports.iter().zip(&offsets).map(|(report, offset)| offset + length(report));
    let last_start = ends.clone().zip(&reports).map(|(end, report)| end - report.seconds).fold(0.0, f64::max);
    let overlap = ends.fold(f64::INFINITY, f64::min) - last_start;
    if overlap + START_RESOLUTION_SECONDS < sum.seconds * MIN_OVERLAP_SHARE {
        sum.warnings.push(format!(
            "the generators all ran together for only {:.0} of {:.0} s, so otherwise the load was less than this sum",
            overlap.max(0.0),
            sum.seconds
        ));
    }
    sum.summarise();
    Ok(sum)
}

/// Adds up counts and histograms, and averages rates. There is at least one round.
pub(super) fn merge_rounds(rounds: &[LoadReport]) -> LoadReport {
    let ends = rounds.iter().scan(0.0, |end, round| Some(std::mem::replace(end, *end + length(round))));
    let offsets: Vec<_> = ends.collect();
    let mut sum = add_up(rounds, &offsets, "round");
    sum.seconds = total(rounds, |round| round.seconds);
    sum.bytes_per_second = total(rounds, |round| round.bytes_per_second / rounds.len() as f64);
    sum.opened_per_second = total(rounds, |round| round.opened_per_second / rounds.len() as f64);
    sum.timeline.clear();
    for (round, offset) in rounds.iter().zip(offsets) {
        let shifted = |point: &TimelinePoint| TimelinePoint { seconds: rounded(point.seconds + offset), ..*point };
        sum.timeline.extend(round.timeline.iter().map(shifted));
    }
    sum.summarise();
    sum
}

/// What adds up alike for generators and for rounds. `offsets` are the seconds at which each report starts, and `part` is
/// the word for one report.
fn add_up(reports: &[LoadReport], offsets: &[f64], part: &str) -> LoadReport {
    let mut sum = reports[0].clone();
    for report in &reports[1..] {
        sum.ok &= report.ok;
        sum.interrupted |= report.interrupted;
        sum.started = sum.started.min(report.started);
        add_counts(&mut sum.streams, report.streams);
        for (to, more) in [
            (&mut sum.corrupt_bytes, report.corrupt_bytes),
            (&mut sum.turns.due, report.turns.due),
            (&mut sum.turns.missed, report.turns.missed),
            (&mut sum.bystander.failed, report.bystander.failed),
            (&mut sum.cuts.not_back, report.cuts.not_back),
        ] {
            *to = to.saturating_add(more);
        }
        let bystander = &mut sum.bystander;
        bystander.before_load_ms = either(bystander.before_load_ms, report.bystander.before_load_ms, f64::min);
        bystander.first_failure = bystander.first_failure.take().or_else(|| report.bystander.first_failure.clone());
        sum.generator.busy_share = sum.generator.busy_share.max(report.generator.busy_share);
        sum.generator.late_p99_ms = sum.generator.late_p99_ms.max(report.generator.late_p99_ms);
        sum.error = sum.error.or_else(|| report.error.clone());
        sum.bottleneck = sum.bottleneck.or_else(|| report.bottleneck.clone());
        sum.failures.extend_from_slice(&report.failures);
        sum.thresholds_exceeded.extend_from_slice(&report.thresholds_exceeded);
        sum.warnings.extend_from_slice(&report.warnings);
        for (name, node) in &report.nodes {
            let to = sum.nodes.entry(name.clone()).or_default();
            add_counts(&mut to.streams, node.streams);
            add_phases(&mut to.histograms, &node.histograms);
        }
        if let (Some(to), Some(more)) = (&mut sum.histograms, &report.histograms) {
            to.first_echo.add(&more.first_echo);
            to.round_trip.add(&more.round_trip);
            to.quiet_before_cut.add(&more.quiet_before_cut);
            to.bystander.add(&more.bystander);
            to.back_after.add(&more.back_after);
            add_phases(&mut to.phases, &more.phases);
        }
    }

    let mut servers: Vec<_> = reports.iter().map(|report| report.server.clone()).collect();
    servers.sort();
    servers.dedup();
    sum.server = servers.join(", ");
    // Of sentences that differ only in their figures, the first stands for all.
    for sentences in [&mut sum.thresholds_exceeded, &mut sum.warnings] {
        let mut said = BTreeSet::new();
        sentences.retain(|sentence| said.insert(sentence.replace(|c: char| c.is_ascii_digit(), "")));
    }
    if reports.len() > 1 {
        // A verdict quotes one report's figures, which would otherwise pass for those of the sum.
        let explanation = sum.bottleneck.as_mut().map(|bottleneck| &mut bottleneck.explanation);
        sum.thresholds_exceeded.iter_mut().chain(explanation).for_each(|said| *said = format!("in one {part}, {said}"));
    }
    sum.failures.sort_by(|a, b| a.kind().cmp(&b.kind()));
    sum.failures.dedup_by(|later, first| {
        let same = later.kind() == first.kind();
        if same {
            first.streams = first.streams.saturating_add(later.streams);
        }
        same
    });
    sum.cuts.bursts.clear();
    for (report, offset) in reports.iter().zip(offsets) {
        let shifted = |burst: &CutBurst| CutBurst { seconds: rounded(burst.seconds + offset), ..*burst };
        sum.cuts.bursts.extend(report.cuts.bursts.iter().map(shifted));
    }
    sum.cuts.bursts.sort_by(|a, b| a.seconds.total_cmp(&b.seconds));
    sum
}

/// Timelines side by side. A point has no histogram, so its latencies are those of the slowest generator.
fn overlay(reports: &[LoadReport], offsets: &[f64]) -> Vec<TimelinePoint> {
    let end = reports.iter().zip(offsets).map(|(report, offset)| offset + length(report)).fold(0.0, f64::max);
    let spacing = (end / f64::from(MAX_POINTS)).max(MIN_POINT_SPACING.as_secs_f64());
    let point_at = |seconds: f64| {
        let mut sum = TimelinePoint { seconds: rounded(seconds), ..TimelinePoint::default() };
        for (report, offset) in reports.iter().zip(offsets) {
            let covering = report.timeline.partition_point(|point| point.seconds + offset < seconds);
            let Some(point) = report.timeline.get(covering) else { continue };
            sum.open = sum.open.saturating_add(point.open);
            sum.p50_ms = either(sum.p50_ms, point.p50_ms, f64::max);
            sum.p99_ms = either(sum.p99_ms, point.p99_ms, f64::max);
            sum.first_echo_p50_ms = either(sum.first_echo_p50_ms, point.first_echo_p50_ms, f64::max);
            sum.first_echo_p99_ms = either(sum.first_echo_p99_ms, point.first_echo_p99_ms, f64::max);
            sum.bystander_max_ms = either(sum.bystander_max_ms, point.bystander_max_ms, f64::max);
            sum.opened_per_second = either(sum.opened_per_second, point.opened_per_second, |a, b| a + b);
            sum.bytes_per_second = either(sum.bytes_per_second, point.bytes_per_second, |a, b| a + b);
        }
        sum
    };
    (0..=(end / spacing).ceil() as u32).map(|index| point_at(f64::from(index) * spacing)).collect()
}

fn each_histogram(all: &Histograms) -> impl Iterator<Item = &SavedHistogram> {
    let whole = [&all.first_echo, &all.round_trip, &all.quiet_before_cut, &all.bystander, &all.back_after];
    whole.into_iter().chain(all.phases.values())
}

fn add_counts(to: &mut StreamCounts, more: StreamCounts) {
    to.opened = to.opened.saturating_add(more.opened);
    to.failed = to.failed.saturating_add(more.failed);
    to.cut = to.cut.saturating_add(more.cut);
    to.corrupted = to.corrupted.saturating_add(more.corrupted);
}

fn add_phases(to: &mut BTreeMap<Phase, SavedHistogram>, more: &BTreeMap<Phase, SavedHistogram>) {
    more.iter().for_each(|(phase, times)| to.entry(*phase).or_default().add(times));
}

fn either(a: Option<f64>, b: Option<f64>, combine: fn(f64, f64) -> f64) -> Option<f64> {
    a.into_iter().chain(b).reduce(combine)
}

fn total(reports: &[LoadReport], figure: impl Fn(&LoadReport) -> f64) -> f64 {
    rounded(reports.iter().map(figure).sum())
}

/// In seconds, with the ramp and the closing.
fn length(report: &LoadReport) -> f64 {
    report.timeline.last().map_or(0.0, |point| point.seconds)
}
