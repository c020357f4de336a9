//! From what a run broke to the phase that gave way, and the hops that this points to.

use std::time::Duration;

use super::histogram::Latency;
use super::plan::Scenario;
use super::report::{Bottleneck, Criterion, Hop, LoadReport, StreamCounts, StreamFailure};
use super::verdict::Breach;
use crate::client::{FaultCause, Phase, StreamProtocol};

/// A phase grew if it took this many times its quickest opening. A node stands out by the same factor.
const GROWTH: f64 = 2.0;
/// A delay may have a part in a longer one if it is at least this share of it.
const NOTABLE_SHARE: f64 = 0.25;
/// A delay explains a longer one, and so clears the other hops, if it is at least this share of it.
const MAIN_SHARE: f64 = 0.5;
/// A node is named for its failures if chance would put them all on one node less often than this.
const MAX_CHANCE: f64 = 0.05;
/// A node is named for its slowness only if it had this many openings, so that its median is no single one's.
const MIN_NODE_OPENINGS: u64 = 3;

const ANY_HOP: &[Hop] = &[Hop::LoadBalancer, Hop::Apiserver, Hop::Node];
const BEFORE_THE_NODE: &[Hop] = &[Hop::LoadBalancer, Hop::Apiserver];

struct Finding {
    phase: Phase,
    hops: &'static [Hop],
    evidence: String,
}

pub(crate) fn diagnose(report: &LoadReport, breaches: &[Breach], timeout: Duration) -> Option<Bottleneck> {
    let Breach { criterion, message } = breaches.first()?;
    let backlog = breaches.iter().any(|breach| breach.criterion == Criterion::Rate);
    let Finding { phase, mut hops, evidence } = match criterion {
        Criterion::Failures => failed(report, report.failures.first()?, timeout),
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
    let node = match criterion {
        _ if !hops.contains(&Hop::Node) => None,
        Criterion::Failures => failing_node(report),
        _ => slow_node(report, phase),
    };
    if node.is_some() {
        hops = &[Hop::Node];
    }
    let place = node.as_ref().map_or_else(|| in_words(hops), |node| format!("the node {node}"));
    let explanation = format!("{message} ({evidence}), which points to {place}");
    Some(Bottleneck { criterion: *criterion, phase, hops: hops.into(), node, explanation })
}

fn failed(report: &LoadReport, StreamFailure { phase, problem, .. }: &StreamFailure, timeout: Duration) -> Finding {
    let is = |cause: FaultCause| problem.cause == cause.as_str();
    let (phase, hops) = match phase.unwrap_or(Phase::Echo) {
        _ if is(FaultCause::LocalLimit) => (Phase::Generator, hops_of(report, Phase::Generator)),
        // Any hop can close a connection or damage it.
        Phase::Start if is(FaultCause::Closed) || is(FaultCause::Corrupted) => (Phase::Start, ANY_HOP),
        Phase::Start
            if is(FaultCause::Stalled) && bystander_suffered(report, timeout.as_secs_f64() * 1000.0).is_some() =>
        {
            (Phase::Start, ANY_HOP)
        }
        phase => (phase, hops_of(report, phase)),
    };
    // A search stops at its first failure, which is too few to blame a node. Where it was is still worth knowing.
    let place = only_failing_node(report).filter(|_| hops.contains(&Hop::Node));
    let place = place.map(|(name, _)| format!(", on {name}")).unwrap_or_default();
    Finding { phase, hops, evidence: format!("in the {} phase{place}: \"{}\"", phase.as_str(), problem.message) }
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
    Some(match bystander_suffered(report, time) {
        Some(too) if phase == Phase::Start => Finding { phase, hops: ANY_HOP, evidence: evidence + &too },
        _ => Finding { phase, hops: hops_of(report, phase), evidence },
    })
}

fn slow_echo(report: &LoadReport) -> Option<Finding> {
    let (quickest, time) = (report.round_trip_ms.min?, report.round_trip_ms.p99?);
    let evidence = format!("the echo phase took from {quickest:.1} to {time:.1} ms");
    Some(generator(report, time).unwrap_or_else(|| {
        match (report.load.read_rate, bystander_slowed(report, time * MAIN_SHARE)) {
            (_, Some(too)) => Finding { phase: Phase::Echo, hops: BEFORE_THE_NODE, evidence: evidence + &too },
            (Some(_), None) => Finding {
                phase: Phase::Generator,
                hops: &[Hop::Generator],
                evidence: "echoes wait for the slow reader of --read-rate".into(),
            },
            (None, None) => Finding { phase: Phase::Echo, hops: ANY_HOP, evidence },
        }
    }))
}

fn generator(report: &LoadReport, latency_ms: f64) -> Option<Finding> {
    let evidence = format!("the generator was saturated: {}", report.generator.explains(latency_ms)?);
    Some(Finding { phase: Phase::Generator, hops: &[Hop::Generator], evidence })
}

/// The evidence, if a hop before the node may have a part in a latency this long.
fn bystander_suffered(report: &LoadReport, latency_ms: f64) -> Option<String> {
    let failed = (report.bystander.failed > 0).then(|| ", and the bystander's read failed".into());
    failed.or_else(|| bystander_slowed(report, latency_ms * NOTABLE_SHARE))
}

/// The evidence, if the bystander's read slowed by this much. It never reaches a node, so a hop before the node did that.
fn bystander_slowed(report: &LoadReport, by_ms: f64) -> Option<String> {
    let (before, during) = (report.bystander.before_load_ms?, report.bystander.read_ms.p99?);
    (during - before > by_ms).then(|| format!(", and the bystander's read took {during:.1} ms"))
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

/// The name and counts of the node that had all the failures, where there are several.
fn only_failing_node(report: &LoadReport) -> Option<(&String, StreamCounts)> {
    let mut failing = report.nodes.iter().filter(|(_, node)| node.streams.failed + node.streams.cut > 0);
    let (name, node) = failing.next()?;
    (failing.next().is_none() && report.nodes.len() > 1).then_some((name, node.streams))
}

/// The node that had all the failures, if they are too many for its share of the streams to explain.
fn failing_node(report: &LoadReport) -> Option<String> {
    let (name, streams) = only_failing_node(report)?;
    let tried = |streams: StreamCounts| (streams.opened + streams.failed) as f64;
    let share = tried(streams) / report.nodes.values().map(|node| tried(node.streams)).sum::<f64>();
    let chance = share.powf((streams.failed + streams.cut) as f64) * report.nodes.len() as f64;
    (chance < MAX_CHANCE).then(|| name.clone())
}

/// The node whose usual opening spent far longer in `phase` than the slow ones of each other node.
fn slow_node(report: &LoadReport, phase: Phase) -> Option<String> {
    let times = report.nodes.iter().filter_map(|(name, node)| Some((name, node.phases_ms.get(&phase)?)));
    let medians = times.clone().filter(|(_, times)| times.count >= MIN_NODE_OPENINGS);
    let (name, median) =
        medians.filter_map(|(name, times)| Some((name, times.p50?))).max_by(|a, b| a.1.total_cmp(&b.1))?;
    let others = times.filter(|(other, _)| *other != name).filter_map(|(_, times)| times.p90).reduce(f64::max)?;
    (median > others * GROWTH).then(|| name.clone())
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
    use super::super::report::StreamOutcome;
    use super::*;
    use crate::client::Fault;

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
        let found = diagnose(report, &[Breach { criterion, message: String::new() }], Duration::from_secs(5)).unwrap();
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

    fn with_failure(phase: Phase, cause: FaultCause) -> LoadReport {
        let (mut report, problem) = (report([1.0, 5.0, 10.0, 50.0]), Fault::new(cause, "", None).into());
        report.failures.push(StreamFailure { outcome: StreamOutcome::Failed, phase: Some(phase), streams: 1, problem });
        report
    }

    #[test]
    fn silence_after_the_101_is_the_nodes_only_while_the_bystander_is_answered() {
        let mut report = with_failure(Phase::Start, FaultCause::Stalled);
        for (read_ms, failed, hops) in [(30.0, 0, &[Hop::Node][..]), (4000.0, 0, ANY_HOP), (30.0, 1, ANY_HOP)] {
            let bystander = &mut report.bystander;
            (bystander.before_load_ms, bystander.read_ms, bystander.failed) =
                (Some(2.0), latency(2.0, read_ms), failed);
            assert_eq!(blamed(&report, Criterion::Failures).1, hops);
        }
    }

    #[test]
    fn slow_echoes_clear_the_node_only_if_the_bystander_had_most_of_the_delay() {
        let mut report = report([1.0, 5.0, 10.0, 50.0]);
        (report.round_trip_ms, report.bystander.before_load_ms) = (latency(1.0, 900.0), Some(2.0));
        for (read_ms, hops) in [(300.0, ANY_HOP), (800.0, BEFORE_THE_NODE)] {
            report.bystander.read_ms = latency(2.0, read_ms);
            assert_eq!(blamed(&report, Criterion::RoundTrip).1, hops);
        }
    }

    #[test]
    fn a_node_is_named_for_failures_only_if_chance_does_not_explain_them() {
        let mut report = with_failure(Phase::Echo, FaultCause::Closed);
        for (opened, cut, named) in [(90, 3, None), (10, 3, None), (10, 8, Some("a")), (3, 3, Some("a"))] {
            report.nodes.entry("a".into()).or_default().streams = StreamCounts { opened, cut, ..Default::default() };
            report.nodes.entry("b".into()).or_default().streams.opened = 10;
            assert_eq!(blamed(&report, Criterion::Failures).2.as_deref(), named, "{cut} of {opened}");
            assert!(
                failed(&report, &report.failures[0], Duration::ZERO).evidence.starts_with("in the echo phase, on a:")
            );
        }
    }

    #[test]
    fn one_slow_opening_does_not_name_its_node() {
        let mut report = report([1.0, 5.0, 10.0, 1500.0]);
        report.nodes.entry("a".into()).or_default().phases_ms.insert(Phase::Start, latency(50.0, 60.0));
        let slow = latency(50.0, 1500.0);
        for start in [Latency { count: 1, ..slow }, Latency { p50: Some(55.0), ..slow }] {
            report.nodes.entry("b".into()).or_default().phases_ms.insert(Phase::Start, start);
            assert_eq!(blamed(&report, Criterion::FirstEcho).2, None);
        }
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
