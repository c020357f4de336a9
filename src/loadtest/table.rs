//! Results as tables and sentences, which the page shows too, and as text for a terminal.

use super::measure::{MEASURES, Measure, Unit};
use super::plan::Scenario;
use super::report::{LoadReport, NodeFigures, StreamFailure, StreamOutcome};
use super::rounds::{ROUNDS, ServerComparison, pairs};
use crate::client::Phase;

/// Rows of cells. The first row names the columns, and each row's first cell names the row.
pub(super) type Table = Vec<Vec<String>>;

/// The JSON has them all.
const MAX_NODES_SHOWN: usize = 10;
const MAX_BURSTS_SHOWN: usize = 10;
const MAX_LINE_CHARS: usize = 2000;

pub(crate) fn run_text(report: &LoadReport) -> String {
    let mut text = String::new();
    if !report.steps.is_empty() {
        let which = if report.steps.iter().any(|step| step.ok) { "The last step that held" } else { "The last step" };
        text += &format!("{}\n{which}: ", aligned(&steps(report)));
    }
    text += &format!("{}\n\n{}", printable(&title(report)), aligned(&figures(&[report])[1..]));
    if report.nodes.len() > 1 {
        text += &format!("\n{}", aligned(&nodes(report)));
    }
    text += &notes("", report);
    if let Some(limit) = &report.limit {
        text += &format!("\n{}\n", printable(&limit.summary));
    }
    text
}

pub(crate) fn before_after_text(before: &LoadReport, after: &LoadReport) -> String {
    let (first, second) = (printable(&title(before)), printable(&title(after)));
    let mut text = format!("before: {first}\nafter:  {second}\n\n{}", aligned(&before_after(before, after)));
    cautions(before, after).for_each(|caution| text += &format!("\n{caution}\n"));
    for (which, report) in [("before: ", before), ("after: ", after)] {
        let error = report.error.iter().map(|error| format!("error: {}", error.message));
        for remark in error.chain(remarks(report)).chain(report.limit.iter().map(|limit| limit.summary.clone())) {
            text += &format!("\n{which}{}\n", printable(&remark));
        }
    }
    text
}

pub(crate) fn rounds_text(comparison: &ServerComparison) -> String {
    let named = || comparison.servers.iter().enumerate().map(|(index, report)| (server_name(index) + ": ", report));
    let mut text: String = named().map(|(name, report)| format!("{name}{}\n", printable(&title(report)))).collect();
    if comparison.rounds > 0 {
        text += &format!("\n{}\n{SPREAD_LEGEND}\n", aligned(&spreads(comparison)));
    }
    named().for_each(|(name, report)| text += &notes(&name, report));
    text + "\n" + &conclusions(comparison).join("\n") + "\n"
}

/// A report's failures and remarks, each as a paragraph that starts with `prefix`.
fn notes(prefix: &str, report: &LoadReport) -> String {
    let mut text = String::new();
    for (heading, failure) in failures(report) {
        let [heading, message, fix] =
            [&heading, &failure.problem.message, &failure.problem.fix].map(|text| printable(text));
        text += &format!("\n{prefix}{heading}: {message}\n  fix: {fix}\n");
    }
    remarks(report).iter().for_each(|remark| text += &format!("\n{prefix}{}\n", printable(remark)));
    text
}

/// Each with its heading. The failure that ended a search is among them.
pub(super) fn failures(report: &LoadReport) -> impl Iterator<Item = (String, &StreamFailure)> {
    let at_limit =
        report.limit.iter().filter(|_| report.failures.is_empty()).filter_map(|limit| limit.failure.as_ref());
    let past_limit = at_limit.map(|failure| (format!("past the limit, {}", heading(failure)), failure));
    report.failures.iter().map(|failure| (heading(failure), failure)).chain(past_limit)
}

/// A column for each report, with no names yet.
pub(super) fn figures(reports: &[&LoadReport]) -> Table {
    let row = |measure: &Measure| {
        let values: Vec<_> = reports.iter().map(|report| (measure.of)(report)).collect();
        let mut row = vec![measure.label.to_owned()];
        row.extend(values.iter().map(|value| measure.unit.show(*value)));
        values.iter().any(Option::is_some).then_some(row)
    };
    std::iter::once(Vec::new()).chain(MEASURES.iter().filter_map(row)).collect()
}

/// It has no column of changes, since two runs of the same thing often differ by half.
pub(super) fn before_after(before: &LoadReport, after: &LoadReport) -> Table {
    let mut table = figures(&[before, after]);
    table[0] = cells(["", "before", "after"]);
    table
}

pub(super) fn steps(report: &LoadReport) -> Table {
    let load = if report.scenario == Scenario::Connect { "streams/s" } else { "streams" };
    let mut table =
        vec![cells([load, "opened", "failed", "cut", "first echo p99", "round trip p99", "bystander p99", "result"])];
    for step in &report.steps {
        let mut row = vec![step.load.to_string()];
        row.extend([step.streams.opened, step.streams.failed, step.streams.cut].map(|count| count.to_string()));
        let latencies = [step.first_echo_ms, step.round_trip_ms, step.bystander.read_ms];
        row.extend(latencies.map(|latency| Unit::Milliseconds.show(latency.p99)));
        row.push(match &step.bottleneck {
            Some(bottleneck) => format!("gave way: {}", bottleneck.phase.as_str()),
            None => if step.ok { "held" } else { "gave way" }.into(),
        });
        table.push(row);
    }
    table
}

/// Those with the most failures come first, and then those with the slowest start.
pub(super) fn worst_nodes(report: &LoadReport) -> Vec<(&String, &NodeFigures)> {
    let failures = |node: &NodeFigures| node.streams.failed.saturating_add(node.streams.cut);
    let start = |node: &NodeFigures| node.phases_ms.get(&Phase::Start).and_then(|start| start.p99).unwrap_or_default();
    let mut nodes: Vec<_> = report.nodes.iter().collect();
    nodes.sort_by(|(_, a), (_, b)| failures(b).cmp(&failures(a)).then(start(b).total_cmp(&start(a))));
    nodes.truncate(MAX_NODES_SHOWN);
    nodes
}

pub(super) fn nodes(report: &LoadReport) -> Table {
    let all = report.nodes.len();
    let which = if all > MAX_NODES_SHOWN { format!("worst {MAX_NODES_SHOWN} of {all} nodes") } else { "node".into() };
    let mut table = vec![cells([&which, "opened", "failed", "cut", "upgrade p99", "start p99"])];
    for (name, node) in worst_nodes(report) {
        let mut row = vec![printable(name)];
        row.extend([node.streams.opened, node.streams.failed, node.streams.cut].map(|count| count.to_string()));
        let p99 = |phase| Unit::Milliseconds.show(node.phases_ms.get(&phase).and_then(|latency| latency.p99));
        row.extend([Phase::Upgrade, Phase::Start].map(p99));
        table.push(row);
    }
    table
}

pub(super) const SPREAD_LEGEND: &str =
    "Each figure is the median of the rounds, and in brackets their range. * marks a difference from server 1.";

pub(super) fn spreads(comparison: &ServerComparison) -> Table {
    let mut table =
        vec![std::iter::once(String::new()).chain((0..comparison.servers.len()).map(server_name)).collect()];
    for row in &comparison.measures {
        let (measure, mut cells) = (row.measure, vec![row.measure.label.to_owned()]);
        for (server, spread) in row.servers.iter().enumerate() {
            let mut differences = comparison.differences.iter();
            let differs =
                differences.any(|found| (found.measure.key, found.server, found.than) == (measure.key, server, 0));
            cells.push(spread.map_or("-".into(), |spread| {
                let [median, range] =
                    [spread.median, spread.max - spread.min].map(|value| measure.unit.show(Some(value)));
                format!("{}{median} ({range})", if differs { "* " } else { "" })
            }));
        }
        table.push(cells);
    }
    table
}

/// A sentence for each pair of servers.
pub(super) fn conclusions(comparison: &ServerComparison) -> Vec<String> {
    if comparison.rounds < ROUNDS {
        return vec![format!("Only {} of {ROUNDS} rounds ran, too few to tell the servers apart.", comparison.rounds)];
    }
    let conclusion = |(server, than)| {
        let found: Vec<_> =
            (comparison.differences.iter().filter(|found| (found.server, found.than) == (server, than)))
                .map(|found| {
                    let sign = if found.by < 0.0 { '-' } else { '+' };
                    format!("{} {sign}{}", found.measure.label, found.measure.unit.show(Some(found.by.abs())))
                })
                .collect();
        let found =
            if found.is_empty() { "no difference beyond the spread between rounds".into() } else { found.join(", ") };
        format!("Server {} against server {}: {found}.", server + 1, than + 1)
    };
    pairs(comparison.servers.len()).map(conclusion).collect()
}

pub(super) fn server_name(index: usize) -> String {
    format!("server {}", index + 1)
}

pub(super) fn title(report: &LoadReport) -> String {
    let load = &report.load;
    let pace = |rate: f64| if rate > 0.0 { format!("at {rate}/s") } else { "without pause".into() };
    let streams = if load.streams == 1 { "1 stream".into() } else { format!("{} streams", load.streams) };
    let messages = pace(load.rate.unwrap_or_default());
    let mut what = match report.scenario {
        Scenario::Echo => format!("echo on {streams}, {} bytes {messages}", load.size),
        Scenario::Bulk => format!("bulk on {streams}, {} bytes {messages}", load.size),
        Scenario::Connect => format!("connect {}, up to {streams} at once", pace(load.ramp)),
        Scenario::Idle => format!("idle on {streams}"),
        Scenario::PortForward => format!("port-forward on {streams}, a page {messages}"),
    };
    if let Some(rate) = load.read_rate {
        what += &format!(", read at {rate} bytes/s");
    }
    format!("{what}, for {:.1} s, over {} to {}", report.seconds, report.protocol, report.server)
}

fn heading(failure: &StreamFailure) -> String {
    let outcome = match (failure.outcome, failure.phase) {
        (StreamOutcome::Failed, Some(phase)) => format!("failed at {}", phase.as_str()),
        (StreamOutcome::Failed, None) => "failed".into(),
        (StreamOutcome::Cut, _) => "cut".into(),
        (StreamOutcome::Corrupted, _) => "corrupted".into(),
    };
    format!("{} {outcome} ({})", failure.streams, failure.problem.cause)
}

pub(super) fn remarks(report: &LoadReport) -> Vec<String> {
    let mut remarks: Vec<_> = cuts(report).into_iter().collect();
    let failure = report.bystander.first_failure.as_ref();
    remarks.extend(failure.map(|failure| format!("bystander: a read failed: {}", failure.problem.message)));
    // The bottleneck's explanation starts with the threshold that it explains.
    let explanation = report.bottleneck.as_ref().map(|bottleneck| &bottleneck.explanation);
    let exceeded =
        report.thresholds_exceeded.iter().filter(|said| !explanation.is_some_and(|all| all.starts_with(*said)));
    remarks.extend(exceeded.map(|threshold| format!("threshold: {threshold}")));
    remarks.extend(report.warnings.iter().map(|warning| format!("warning: {warning}")));
    remarks
        .extend(explanation.filter(|_| report.limit.is_none()).map(|explanation| format!("not passed: {explanation}")));
    remarks.extend(report.interrupted.then(|| "interrupted: these figures cover the time until then".into()));
    remarks
}

fn cuts(report: &LoadReport) -> Option<String> {
    let (cuts, bursts) = (&report.cuts, &report.cuts.bursts);
    let shown =
        bursts.iter().take(MAX_BURSTS_SHOWN).map(|burst| format!("{} at {:.1} s", burst.streams, burst.seconds));
    let mut text = format!("cuts: {}", shown.collect::<Vec<_>>().join(", "));
    if bursts.len() > MAX_BURSTS_SHOWN {
        text += ", and more";
    }
    if cuts.back_after_ms.count > 0 || cuts.not_back > 0 {
        text += &format!("; {} came back, and {} did not", cuts.back_after_ms.count, cuts.not_back);
    }
    (!bursts.is_empty()).then_some(text)
}

pub(super) fn cautions(before: &LoadReport, after: &LoadReport) -> impl Iterator<Item = &'static str> {
    let noise = "note: one run of each shows no spread, so a gap between these figures may be chance. \
                 To compare two servers in rounds, give --server twice.";
    let unlike = before.scenario != after.scenario || before.load != after.load;
    unlike.then_some("warning: the runs had different loads").into_iter().chain([noise])
}

/// A saved result's text is anybody's.
fn printable(text: &str) -> String {
    crate::text::printable(text, MAX_LINE_CHARS)
}

fn cells<const N: usize>(texts: [&str; N]) -> Vec<String> {
    texts.map(String::from).into()
}

fn aligned(table: &[Vec<String>]) -> String {
    let width = |column: usize| table.iter().map(|row| row[column].chars().count()).max().unwrap_or_default();
    let widths: Vec<_> = (0..table.first().map_or(0, Vec::len)).map(width).collect();
    let line = |row: &Vec<String>| {
        let figures = row.iter().zip(&widths).skip(1).map(|(cell, width)| format!("  {cell:>width$}"));
        format!("{:1$}{2}", row[0], widths[0], figures.collect::<String>()).trim_end().to_owned() + "\n"
    };
    table.iter().map(line).collect()
}
