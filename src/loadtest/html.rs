//! A result as a page that needs no script and no other file.

use std::collections::BTreeMap;

use maud::{DOCTYPE, Markup, PreEscaped, html};

use super::chart::{Bar, Marker, Series, XAxis, chart, stacked_bars};
use super::histogram::Latency;
use super::plan::Scenario;
use super::report::{LoadReport, SavedFault, Step, TimelinePoint};
use super::rounds::ServerComparison;
use super::table::{self, Table};
use crate::client::Phase;

/// Classes of the style sheet.
const COLOURS: [&str; 5] = ["a", "b", "c", "d", "e"];
/// The labels of more would overlap.
const MAX_MARKERS: usize = 8;

/// A report's name and colour on the page.
struct LabelledReport<'a> {
    report: &'a LoadReport,
    name: String,
    colour: &'static str,
}

pub(crate) fn run_page(report: &LoadReport) -> String {
    let runs = labelled([(String::new(), report)]);
    let node_bars: Vec<_> =
        table::worst_nodes(report).into_iter().map(|(name, node)| bar(name, &node.phases_ms)).collect();
    page(html! {
        @if let Some(limit) = &report.limit {
            p.answer { (limit.summary) }
            (search_charts(report, limit.value))
            (grid(&table::steps(report)))
            h2 { @if limit.value > 0 { "The last step that held" } @else { "The last step" } }
        }
        (verdict(&runs[0]))
        dl { @for row in &table::figures(&[report])[1..] { div { dt { (row[0]) } dd { (row[1]) } } } }
        (charts(&runs))
        @if report.nodes.len() > 1 {
            (stacked_bars("Phases by node, mean ms", &node_bars))
            (grid(&table::nodes(report)))
        }
    })
}

pub(crate) fn before_after_page(before: &LoadReport, after: &LoadReport) -> String {
    let runs = labelled([("before".into(), before), ("after".into(), after)]);
    page(html! {
        @for run in &runs {
            (verdict(run))
            @if let Some(limit) = &run.report.limit { p { (limit.summary) } }
        }
        @for caution in table::cautions(before, after) { p.remark { (caution) } }
        (grid(&table::before_after(before, after)))
        (charts(&runs))
    })
}

pub(crate) fn rounds_page(comparison: &ServerComparison) -> String {
    let runs =
        labelled(comparison.servers.iter().enumerate().map(|(index, report)| (table::server_name(index), report)));
    page(html! {
        @for run in &runs { (verdict(run)) }
        @for conclusion in table::conclusions(comparison) { p.answer { (conclusion) } }
        @if comparison.rounds > 0 {
            (grid(&table::spreads(comparison)))
            p.quiet { (table::SPREAD_LEGEND) " The charts put each server's rounds end to end." }
        }
        (charts(&runs))
    })
}

fn labelled<'a>(reports: impl IntoIterator<Item = (String, &'a LoadReport)>) -> Vec<LabelledReport<'a>> {
    let coloured = reports.into_iter().zip(COLOURS.into_iter().cycle());
    coloured.map(|((name, report), colour)| LabelledReport { report, name, colour }).collect()
}

fn page(body: Markup) -> String {
    let page = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'";
                title { "apilb loadtest" }
                style { (PreEscaped(include_str!("report.css"))) }
            }
            body { h1 { "apilb loadtest" } (body) }
        }
    };
    page.into_string()
}

fn verdict(LabelledReport { report, name, .. }: &LabelledReport) -> Markup {
    let fault = |heading: &str, SavedFault { message, fix, .. }: &SavedFault| {
        html! {
            p.fault {
                strong { (heading) ": " } (message) br;
                strong { "fix: " }
                @for (index, part) in fix.split('`').enumerate() { @if index % 2 == 0 { (part) } @else { code { (part) } } }
            }
        }
    };
    html! {
        p {
            @if report.ok { b.passed { "passed" } } @else { b.failed { "failed" } }
            @if !name.is_empty() { strong { (name) ": " } }
            (table::title(report)) " "
            time.quiet { (humantime::format_rfc3339_seconds(report.started)) }
        }
        @if let Some(error) = &report.error { (fault("error", error)) }
        @for (heading, failure) in table::failures(report) { (fault(&heading, &failure.problem)) }
        @for remark in table::remarks(report) { p.remark { (remark) } }
    }
}

fn grid(rows: &Table) -> Markup {
    html! {
        div.scrolls {
            table {
                tr { @for name in &rows[0] { th scope="col" { (name) } } }
                @for row in &rows[1..] { tr { th scope="row" { (row[0]) } @for cell in &row[1..] { td { (cell) } } } }
            }
        }
    }
}

fn search_charts(report: &LoadReport, limit: u32) -> Markup {
    let by_rate = report.scenario == Scenario::Connect;
    // A step that stopped in its ramp stands at the streams that it reached.
    let reached = |step: &Step| match by_rate {
        true => step.load.into(),
        false => step.streams.opened.saturating_add(step.streams.failed),
    };
    let mut steps: Vec<_> = report.steps.iter().collect();
    steps.sort_by_key(|step| reached(step));
    let series = |label: &str, style: &str, value: fn(&Step) -> Option<f64>| Series {
        label: label.into(),
        style: style.into(),
        points: steps.iter().filter_map(|step| Some((reached(step) as f64, value(step)?))).collect(),
    };
    let latencies = [
        series("first echo", "a", |step| step.first_echo_ms.p99),
        series("round trip", "b", |step| step.round_trip_ms.p99),
        series("bystander", "c", |step| step.bystander.read_ms.p99),
    ];
    let rates = [
        series("reached", "a", |step| Some(step.opened_per_second)),
        series("asked", "e dashed", |step| Some(step.load.into())),
    ];
    let marker = [Marker { at: limit.into(), label: format!("held {limit}") }];
    let unit = if by_rate { "streams a second" } else { "streams" };
    let name = |step: &Step| format!("{} {unit}{}", reached(step), if step.ok { "" } else { ", gave way" });
    let bars: Vec<_> = steps.iter().map(|step| bar(&name(step), &step.phases_ms)).collect();
    html! {
        (chart(&format!("Latency by {unit}, p99 ms"), XAxis::Load, &latencies, &marker))
        @if by_rate { (chart("Opening rate by the rate asked", XAxis::Load, &rates, &marker)) }
        (stacked_bars("Phases by step, mean ms", &bars))
    }
}

/// The first charts are of what the scenario measures.
fn charts(runs: &[LabelledReport]) -> Markup {
    type Line = (&'static str, &'static str, fn(&TimelinePoint) -> Option<f64>);
    let series = |run: &LabelledReport, label: &str, style: &str, points| Series {
        label: format!("{} {label}", run.name).trim().into(),
        style: format!("{} {style}", run.colour),
        points,
    };
    let points = runs.iter().flat_map(|run| &run.report.timeline);
    let time = XAxis::Seconds(points.fold(0.0, |end, point| point.seconds.max(end)));
    let bursts = if let [run] = runs { &run.report.cuts.bursts[..] } else { &[] };
    let cuts: Vec<_> = (bursts.iter().take(MAX_MARKERS))
        .map(|burst| Marker { at: burst.seconds, label: format!("{} cut", burst.streams) })
        .collect();
    let over_time = |title: &str, lines: &[Line]| {
        let mut all = Vec::new();
        for (run, (label, style, value)) in runs.iter().flat_map(|run| lines.iter().map(move |line| (run, line))) {
            let points = run.report.timeline.iter().filter_map(|point| Some((point.seconds, value(point)?)));
            all.push(series(run, label, style, points.collect()));
        }
        html! { @if all.iter().any(|series| !series.points.is_empty()) { (chart(title, time, &all, &cuts)) } }
    };
    let curve = |run: &LabelledReport| {
        let nines = run.report.percentiles.iter().map(|(percent, ms)| ((100.0 / (100.0 - percent)).log10(), *ms));
        series(run, "", "", nines.filter(|(nines, _)| nines.is_finite()).collect())
    };
    let timed = runs.iter().filter(|run| run.report.phases_ms.values().any(|phase| phase.count > 0));
    let bars: Vec<_> = timed.map(|run| bar(&run.name, &run.report.phases_ms)).collect();
    let has = |scenarios: &[Scenario]| runs.iter().any(|run| scenarios.contains(&run.report.scenario));
    let echoes = has(&[Scenario::Echo, Scenario::Bulk, Scenario::PortForward]);
    html! {
        @if has(&[Scenario::Connect]) {
            (over_time("First echo over time, ms", &[
                ("p50", "", |point| point.first_echo_p50_ms),
                ("p99", "dashed", |point| point.first_echo_p99_ms),
            ]))
            (over_time("Streams opened a second", &[("", "", |point| point.opened_per_second)]))
        }
        @if has(&[Scenario::Bulk]) {
            (over_time("Throughput over time, MB/s", &[("", "", |point| Some(point.bytes_per_second? / 1e6))]))
        }
        @if echoes {
            (over_time("Round trip over time, ms", &[("p50", "", |point| point.p50_ms), ("p99", "dashed", |point| point.p99_ms)]))
            (chart("Round trip by percentile, ms", XAxis::Nines, &runs.iter().map(curve).collect::<Vec<_>>(), &[]))
        }
        @if echoes || has(&[Scenario::Idle]) {
            (over_time("Open streams over time", &[("", "", |point| Some(point.open as f64))]))
        }
        (stacked_bars("Phases of an opening, mean ms", &bars))
        (over_time("The bystander's slowest read over time, ms", &[("", "", |point| point.bystander_max_ms)]))
    }
}

/// Means, since percentiles do not add up.
fn bar(label: &str, phases: &BTreeMap<Phase, Latency>) -> Bar {
    let mean = |phase| phases.get(&phase).and_then(|latency| latency.mean).unwrap_or_default();
    Bar { label: label.into(), parts: Phase::OPENING.map(|phase| (phase.as_str(), mean(phase))).into() }
}
