//! From what a run broke to the phase that gave way, and the hops that this points to.

use super::histogram::Latency;
use super::plan::Scenario;
use super::report::{Bottleneck, Criterion, Hop, LoadReport, NodeFigures, StreamFailure};
use super::verdict::Breach;
use crate::client::{FaultCause, Phase, StreamProtocol};

/// A phase grew if it took this many times its quickest opening. A node stands out by the same factor.
const GROWTH: f64 = 2.0;
/// A delay explains another if it is at least this share of it.
const NOTABLE_SHARE: f64 = 0.25;

const ANY_HOP: &[Hop] = &[Hop::LoadBalancer, Hop::Apiserver, Hop::Node];
const BEFORE_THE_NODE: &[Hop] = &[Hop::LoadBalancer, Hop::Apiserver];

struct Finding {
    phase: Phase,
    hops: &'static [Hop],
    evidence: String,
}

pub(crate) fn diagnose(report: &LoadReport, breaches: &[Breach]) -> Option<Bottleneck> {
    let Breach { criterion, message } = breaches.first()?;
    let backlog = breaches.iter().any(|breach| breach.criterion == Criterion::Rate);
    let Finding { phase, mut hops, evidence } = match criterion {
        Criterion::Failures => failed(report, report.failures.first()?),
        Criterion::FirstEcho => slow_opening(report, backlog)?,
        Criterion::Rate if report.scenario == Scenario::Connect => slow_opening(report, backlog)?,
        Criterion::Rate | Criterion::RoundTrip => slow_echo(report)?,
        Criterion::BystanderFailures => {
            let failure = report.bystander.first_failure.as_ref()?;
            let hops = if failure.phase == Phase::Upgrade { BEFORE_THE_NODE } else { hops_of(report, failure.phase) };
            Finding { phase: failure.phase, hops, evidence: format!("the first with \"{}\"", failure.problem.message) }
        }
        Criterion::BystanderLatency => generator(report, report.bystander.read_ms.p99?).unwrap_or_else(|| Finding {
            phase: Phase::Upgrade,
            hops: BEFORE_THE_NODE,
            evidence: "its request waited for an answer".into(),
        }),
    };
    let node = hops.contains(&Hop::Node).then(|| outlying_node(report, *criterion, phase)).flatten();
    if node.is_some() {
        hops = &[Hop::Node];
    }
    let place = node.as_ref().map_or_else(|| in_words(hops), |node| format!("the node {node}"));
    let explanation = format!("{message} ({evidence}), which points to {place}");
    Some(Bottleneck { criterion: *criterion, phase, hops: hops.into(), node, explanation })
}

fn failed(report: &LoadReport, StreamFailure { phase, problem, .. }: &StreamFailure) -> Finding {
    let is = |cause: FaultCause| problem.cause == cause.as_str();
    let (phase, hops) = match phase.unwrap_or(Phase::Echo) {
        _ if is(FaultCause::LocalLimit) => (Phase::Generator, hops_of(report, Phase::Generator)),
        // Any hop can close a connection or damage it. A Status or a silence after the 101 is the node's.
        Phase::Start if is(FaultCause::Closed) || is(FaultCause::Corrupted) => (Phase::Start, ANY_HOP),
        phase => (phase, hops_of(report, phase)),
    };
    Finding { phase, hops, evidence: format!("in the {} phase: \"{}\"", phase.as_str(), problem.message) }
}

/// Each run opens its first stream alone, so a phase's quickest time is about its time with no load. A backlog slows most
/// openings, and shows in the median. Other limits slow only the last ones.
fn slow_opening(report: &LoadReport, backlog: bool) -> Option<Finding> {
    let loaded = |latency: &Latency| if backlog { latency.p50 } else { latency.p99 };
    let phases: Vec<_> =
        report.phases_ms.iter().filter_map(|(phase, latency)| Some((*phase, latency.min?, loaded(latency)?))).collect();
    let whole: f64 = phases.iter().map(|(_, _, time)| time).sum();
    if let Some(finding) = generator(report, report.first_echo_ms.p99?) {
        return Some(finding);
    }
    let &(phase, quickest, time) = phases.iter().max_by(|a, b| (a.2 - a.1).total_cmp(&(b.2 - b.1)))?;
    let (phase, time, evidence) = if time > quickest * GROWTH && time - quickest > whole * NOTABLE_SHARE {
        (phase, time, format!("the {} phase grew from {quickest:.1} to {time:.1} ms", phase.as_str()))
    } else if backlog && report.first_echo_ms.p99? > whole * GROWTH {
        let evidence = format!("no phase grew, and openings waited for one of the {} --streams", report.load.streams);
        (Phase::Generator, whole, evidence)
    } else {
        let &(phase, _, time) = phases.iter().max_by(|a, b| a.2.total_cmp(&b.2))?;
        (phase, time, format!("no phase grew, and {} is the longest at {time:.1} ms", phase.as_str()))
    };
    Some(match bystander_slowed(report, time) {
        Some(too) if phase == Phase::Start => Finding { phase, hops: ANY_HOP, evidence: evidence + &too },
        _ => Finding { phase, hops: hops_of(report, phase), evidence },
    })
}

fn slow_echo(report: &LoadReport) -> Option<Finding> {
    let (quickest, time) = (report.round_trip_ms.min?, report.round_trip_ms.p99?);
    let evidence = format!("the echo phase took from {quickest:.1} to {time:.1} ms");
    Some(generator(report, time).unwrap_or_else(|| match (report.load.read_rate, bystander_slowed(report, time)) {
        (_, Some(too)) => Finding { phase: Phase::Echo, hops: BEFORE_THE_NODE, evidence: evidence + &too },
        (Some(_), None) => Finding {
            phase: Phase::Generator,
            hops: &[Hop::Generator],
            evidence: "echoes wait for the slow reader of --read-rate".into(),
        },
        (None, None) => Finding { phase: Phase::Echo, hops: ANY_HOP, evidence },
    }))
}

fn generator(report: &LoadReport, latency_ms: f64) -> Option<Finding> {
    let evidence = format!("the generator was saturated: {}", report.generator.explains(latency_ms)?);
    Some(Finding { phase: Phase::Generator, hops: &[Hop::Generator], evidence })
}

/// The bystander's read never reaches a node. So if it slowed about as much, a hop before the node is slow.
fn bystander_slowed(report: &LoadReport, latency_ms: f64) -> Option<String> {
    let (before, during) = (report.bystander.before_load_ms?, report.bystander.read_ms.p99?);
    (during - before > latency_ms * NOTABLE_SHARE).then(|| format!(", and the bystander's read took {during:.1} ms"))
}

fn hops_of(report: &LoadReport, phase: Phase) -> &'static [Hop] {
    match phase {
        Phase::Generator => &[Hop::Generator],
        // Whatever has the server's address accepts the connection. With no load balancer, that is the apiserver.
        Phase::Connect | Phase::Tls => BEFORE_THE_NODE,
        // An apiserver answers a WebSocket upgrade itself, but passes one to SPDY on to the node.
        Phase::Upgrade if report.protocol == StreamProtocol::Websocket && report.scenario != Scenario::PortForward => {
            BEFORE_THE_NODE
        }
        Phase::Start => &[Hop::Node],
        Phase::Upgrade | Phase::Echo => ANY_HOP,
    }
}

/// The one node of several that had all the failures, or was far slower than each other.
fn outlying_node(report: &LoadReport, criterion: Criterion, phase: Phase) -> Option<String> {
    let badness = |node: &NodeFigures| match criterion {
        Criterion::Failures => Some((node.streams.failed + node.streams.cut) as f64),
        _ => node.phases_ms.get(&phase)?.p90,
    };
    let mut nodes: Vec<_> = report.nodes.iter().filter_map(|(name, node)| Some((name, badness(node)?))).collect();
    nodes.sort_by(|a, b| b.1.total_cmp(&a.1));
    let [(name, worst), (_, next), ..] = nodes[..] else { return None };
    // A single failure is on one node whatever caused it.
    let stands_out = if criterion == Criterion::Failures { worst > 2.0 && next == 0.0 } else { worst > next * GROWTH };
    stands_out.then(|| name.clone())
}

fn in_words(hops: &[Hop]) -> String {
    let name = |hop: &Hop| match hop {
        Hop::Generator => "the generator",
        Hop::LoadBalancer => "the load balancer",
        Hop::Apiserver => "the apiserver",
        Hop::Node => "the node",
    };
    hops.iter().map(name).collect::<Vec<_>>().join(" or ")
}

#[cfg(test)]
mod tests {
    use clap::{Arg, Args, Command, FromArgMatches};

    use super::super::plan::LoadPlan;
    use super::*;

    fn latency(min: f64, loaded: f64) -> Latency {
        let loaded = Some(loaded);
        Latency { count: 9, min: Some(min), mean: loaded, p50: loaded, p90: loaded, p99: loaded, max: loaded }
    }

    /// The phases take 1, 5, 10 and 50 ms with no load.
    fn report(loaded: [f64; 4]) -> LoadReport {
        let command = Command::new("").args(["compare", "merge"].map(Arg::new));
        let words = LoadPlan::augment_args(command).get_matches_from(["", "--pod=a", "--scenario=connect"]);
        let mut report = LoadReport::new(String::new(), &LoadPlan::from_arg_matches(&words).unwrap());
        let latencies = [1.0, 5.0, 10.0, 50.0].into_iter().zip(loaded).map(|(min, loaded)| latency(min, loaded));
        report.phases_ms = Phase::OPENING.into_iter().zip(latencies).collect();
        report.first_echo_ms = latency(66.0, loaded.iter().sum());
        report
    }

    fn blamed(report: &LoadReport, criterion: Criterion) -> (Phase, Vec<Hop>, Option<String>) {
        let found = diagnose(report, &[Breach { criterion, message: String::new() }]).unwrap();
        (found.phase, found.hops, found.node)
    }

    #[test]
    fn the_phase_that_grew_is_named_and_not_the_longest() {
        let found = blamed(&report([1.0, 45.0, 10.0, 60.0]), Criterion::FirstEcho);
        assert_eq!(found, (Phase::Tls, BEFORE_THE_NODE.into(), None));
    }

    #[test]
    fn a_slow_start_is_the_nodes_only_while_the_bystander_is_quick() {
        let mut report = report([1.0, 9.0, 30.0, 1500.0]);
        (report.bystander.before_load_ms, report.bystander.read_ms) = (Some(2.0), latency(2.0, 30.0));
        assert_eq!(blamed(&report, Criterion::FirstEcho).1, [Hop::Node]);
        report.bystander.read_ms = latency(2.0, 900.0);
        assert_eq!(blamed(&report, Criterion::FirstEcho).1, ANY_HOP);
    }

    #[test]
    fn one_slow_node_of_several_is_named() {
        let mut report = report([1.0, 5.0, 10.0, 1500.0]);
        for (name, start, outlier) in [("a", 60.0, None), ("b", 1500.0, Some("b")), ("c", 1200.0, None)] {
            report.nodes.entry(name.into()).or_default().phases_ms.insert(Phase::Start, latency(50.0, start));
            assert_eq!(blamed(&report, Criterion::FirstEcho).2.as_deref(), outlier);
        }
    }

    #[test]
    fn the_generator_is_blamed_for_its_own_queue_and_its_own_lag() {
        let mut queued = report([1.0, 6.0, 12.0, 55.0]);
        queued.first_echo_ms = latency(66.0, 2000.0);
        assert_eq!(blamed(&queued, Criterion::Rate).0, Phase::Generator);

        let mut lagging = report([1.0, 900.0, 10.0, 50.0]);
        for (late, phase) in [(40.0, Phase::Tls), (700.0, Phase::Generator)] {
            lagging.generator.late_p99_ms = late;
            assert_eq!(blamed(&lagging, Criterion::FirstEcho).0, phase);
        }
    }
}
