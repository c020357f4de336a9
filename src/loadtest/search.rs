//! `--find-limit`: doubles the load until a step gives way, and then bisects. Each step is a whole run, which starts from
//! no load, so that a plain run with the same flags repeats it.

use std::time::Duration;

use super::load_run::{Interrupts, LoadTarget};
use super::plan::{LoadPlan, Scenario};
use super::report::{Criterion, Limit, LoadReport, Step};
use super::run::run;
use crate::client::FaultCause;

/// Streams, or streams a second: a load that any working cluster bears.
const FIRST_LOAD: u32 = 4;
/// Streams a second, unless `--rate` says otherwise.
const DEFAULT_MAX_RATE: f64 = 100.0;
/// Kubernetes' objective for the p99 of a call on one object.
const DEFAULT_MAX_FIRST_ECHO: Duration = Duration::from_secs(1);
/// Past this, typing into a shell is painful.
const DEFAULT_MAX_ROUND_TRIP: Duration = Duration::from_millis(500);
/// Half of Kubernetes' objective, so that the search stops before other clients miss it.
const DEFAULT_MAX_BYSTANDER: Duration = Duration::from_millis(500);
/// After a step that gave way, the path gets this long to notice the closed streams, and as long as the step's slowest
/// opening to work off its backlog.
const REST: Duration = Duration::from_secs(1);
/// Only a path whose limit keeps moving needs this many.
const MAX_STEPS: usize = 30;

/// Chooses each step's load from how the steps before it went.
struct Bisection {
    ceiling: u32,
    /// The highest load that held.
    held: u32,
    /// The steps that gave way above `held`, the lowest first.
    breaks: Vec<Break>,
}

struct Break {
    /// The load at which it gave way, which is less than was asked if it stopped in its ramp.
    at: u32,
    /// A slow moment that had nothing to do with the load could have caused it.
    may_be_chance: bool,
    step: usize,
}

impl Bisection {
    fn next_load(&self) -> Option<u32> {
        let Some(lowest) = self.breaks.first() else {
            return (self.held < self.ceiling).then(|| (self.held * 2).max(FIRST_LOAD).min(self.ceiling));
        };
        if lowest.at - self.held > (self.held / 10).max(1) {
            return Some(self.held.midpoint(lowest.at));
        }
        let confirmed = self.breaks.get(1).is_some_and(|next| next.at <= lowest.at + lowest.at / 4);
        (lowest.may_be_chance && !confirmed).then_some(lowest.at)
    }

    fn held(&mut self, load: u32) {
        self.held = load;
        self.breaks.retain(|known| known.at > load);
    }

    /// `reached` is how much of `load` the step had applied when it stopped.
    fn gave_way(&mut self, step: usize, load: u32, reached: u32, may_be_chance: bool) {
        let at = if reached > self.held { reached.min(load) } else { load };
        self.breaks.insert(self.breaks.partition_point(|known| known.at < at), Break { at, may_be_chance, step });
    }
}

/// Returns the report of the last step that held, or else of the last one, with `steps` and `limit`.
pub(crate) async fn find_limit(target: &LoadTarget, plan: &LoadPlan, interrupts: &Interrupts) -> LoadReport {
    let by_rate = plan.scenario == Scenario::Connect;
    let ceiling = if by_rate { plan.rate.unwrap_or(DEFAULT_MAX_RATE) as u32 } else { plan.streams() };
    let mut search = Bisection { ceiling, held: 0, breaks: Vec::new() };
    let (mut reports, mut steps) = (Vec::new(), Vec::new());
    let mut load = FIRST_LOAD.min(ceiling);
    let finished = loop {
        let label = format!("step {}, {}: ", steps.len() + 1, in_words(plan, load));
        let report = run(target, &step_plan(plan, load), interrupts, &label).await;
        if report.interrupted || report.error.is_some() {
            reports.push(report);
            break false;
        }
        if report.ok {
            search.held(load);
        } else {
            let reached = if by_rate { load } else { (report.streams.opened + report.streams.failed) as u32 };
            search.gave_way(steps.len(), load, reached, !was_refused(&report));
        }
        steps.push(step(load, &report));
        let (ok, corrupted) = (report.ok, report.streams.corrupted > 0);
        let slowest = Duration::from_secs_f64(report.first_echo_ms.max.unwrap_or_default() / 1000.0);
        reports.push(report);
        match search.next_load() {
            _ if corrupted => break false,
            None => break true,
            Some(_) if steps.len() == MAX_STEPS => break false,
            Some(next) => load = next,
        }
        if !ok && interrupts.graceful.run_until_cancelled(tokio::time::sleep(REST + slowest)).await.is_none() {
            break false;
        }
    };

    let limit = limit(plan, &search, &reports, finished);
    let last = reports.len() - 1;
    let error = reports[last].error.clone();
    let shown = steps.iter().rposition(|step| step.ok).filter(|_| reports[last].streams.corrupted == 0);
    let mut report = reports.swap_remove(shown.unwrap_or(last));
    report.ok = finished && search.held > 0;
    report.interrupted = interrupts.graceful.is_cancelled();
    (report.error, report.limit, report.steps) = (error, (!steps.is_empty()).then_some(limit), steps);
    report
}

/// Whether a step gave way by more than slowness.
fn was_refused(report: &LoadReport) -> bool {
    let fault = match report.bottleneck.as_ref().map(|bottleneck| bottleneck.criterion) {
        Some(Criterion::Failures) => report.failures.first().map(|failure| &failure.problem),
        Some(Criterion::BystanderFailures) => report.bystander.first_failure.as_ref().map(|failure| &failure.problem),
        _ => None,
    };
    fault.is_some_and(|fault| fault.cause != FaultCause::Stalled.as_str())
}

fn step_plan(plan: &LoadPlan, load: u32) -> LoadPlan {
    let mut step = plan.clone();
    match plan.scenario {
        Scenario::Connect => step.rate = Some(load.into()),
        _ => step.streams = Some(load),
    }
    step.max_first_echo_p99.get_or_insert(DEFAULT_MAX_FIRST_ECHO);
    step.max_bystander_p99.get_or_insert(DEFAULT_MAX_BYSTANDER);
    // The round trips of `bulk` and of a slow reader are mostly the wait in their own queue.
    if plan.scenario != Scenario::Bulk && plan.read_rate.is_none() {
        step.max_p99.get_or_insert(DEFAULT_MAX_ROUND_TRIP);
    }
    step
}

fn step(load: u32, report: &LoadReport) -> Step {
    Step {
        load,
        ok: report.ok,
        streams: report.streams,
        opened_per_second: report.opened_per_second,
        first_echo_ms: report.first_echo_ms,
        phases_ms: report.phases_ms.clone(),
        round_trip_ms: report.round_trip_ms,
        bystander: report.bystander.clone(),
        bottleneck: report.bottleneck.clone(),
    }
}

fn limit(plan: &LoadPlan, search: &Bisection, reports: &[LoadReport], finished: bool) -> Limit {
    let lowest = search.breaks.first().map(|lowest| (lowest.at, &reports[lowest.step]));
    let bottleneck = lowest.and_then(|(_, report)| report.bottleneck.as_ref());
    let most = match (search.held, finished) {
        (0, _) => "No load held".into(),
        (held, true) => format!("The most that held was {}", in_words(plan, held)),
        (held, false) => format!("The search ended early, when the most that had held was {}", in_words(plan, held)),
    };
    let rest = match (lowest, bottleneck) {
        (Some((at, _)), Some(bottleneck)) => format!("at {at}, {}", bottleneck.explanation),
        (Some((at, _)), None) => format!("{at} did not"),
        (None, _) if !finished => "nothing had given way".into(),
        (None, _) if plan.scenario == Scenario::Connect => "nothing gave way, so raise --rate to look further".into(),
        (None, _) => "nothing gave way, so raise --streams to look further".into(),
    };
    Limit {
        value: search.held,
        reached: lowest.is_some(),
        phase: bottleneck.map(|bottleneck| bottleneck.phase),
        hops: bottleneck.map(|bottleneck| bottleneck.hops.clone()).unwrap_or_default(),
        node: bottleneck.and_then(|bottleneck| bottleneck.node.clone()),
        failure: lowest.and_then(|(_, report)| report.failures.first().cloned()),
        summary: format!("{most}; {rest}."),
    }
}

fn in_words(plan: &LoadPlan, load: u32) -> String {
    let streams = if load == 1 { "1 stream".into() } else { format!("{load} streams") };
    if plan.scenario == Scenario::Connect { format!("{streams} opened a second") } else { streams + " at once" }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The loads that are tried, and the highest that held. `holds` gets the step's number and its load.
    fn search(ceiling: u32, holds: impl Fn(usize, u32) -> bool) -> (Vec<u32>, u32) {
        let (mut search, mut loads) = (Bisection { ceiling, held: 0, breaks: Vec::new() }, Vec::new());
        while let Some(load) = search.next_load() {
            if holds(loads.len(), load) {
                search.held(load)
            } else {
                search.gave_way(loads.len(), load, load, true)
            }
            loads.push(load);
            assert!(loads.len() <= MAX_STEPS, "{loads:?}");
        }
        (loads, search.held)
    }

    #[test]
    fn any_limit_is_found_to_a_tenth_and_never_exceeded_by_more_than_double() {
        for limit in (0..700).chain([9_999, 99_999]) {
            let (loads, found) = search(100_000, |_, load| load <= limit);
            assert!(found <= limit && limit - found <= limit / 10, "{found} for {limit}");
            assert!(loads.iter().all(|load| *load <= (limit * 2).max(FIRST_LOAD)), "{loads:?} for {limit}");
        }
    }

    #[test]
    fn the_ceiling_is_the_last_step() {
        assert_eq!(search(50, |_, _| true), (vec![4, 8, 16, 32, 50], 50));
        assert_eq!(search(3, |_, _| true), (vec![3], 3));
    }

    #[test]
    fn one_slow_moment_is_not_taken_for_the_limit() {
        for unlucky in 0..10 {
            let (loads, found) = search(500, |step, load| load <= 100 && step != unlucky);
            assert!((80..=100).contains(&found), "{loads:?}");
        }
    }
}
