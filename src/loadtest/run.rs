//! One run at one load: find the pods, open the streams, measure, close, and judge.

use std::sync::Arc;
use std::time::Duration;

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, sleep_until};
use tokio_util::sync::CancellationToken;

use super::bystander::Bystander;
use super::diagnosis::diagnose;
use super::load_run::{Interrupts, LoadRun, LoadTarget};
use super::plan::{LoadPlan, Scenario};
use super::recorder::Recorder;
use super::report::{Criterion, LoadReport};
use super::saturation::{GeneratorLoad, SaturationMonitor};
use super::stream;
use super::verdict::{Breach, breaches, certain_breach};
use crate::client::Fault;

/// How often the progress bar is drawn, and a step of a search is checked for an early stop.
const TICK: Duration = Duration::from_millis(50);
/// A finer timeline would not show in a chart.
pub(crate) const MAX_POINTS: u32 = 400;
pub(crate) const MIN_POINT_SPACING: Duration = Duration::from_millis(500);

/// What is known of a run beside what its streams recorded.
#[derive(Default)]
struct RunEnd {
    generator: GeneratorLoad,
    /// Why a step of a search was stopped early.
    stopped_for: Option<Criterion>,
}

/// `label` tells a run of a series from the others, on the progress bar.
pub(crate) async fn run(target: &LoadTarget, plan: &LoadPlan, interrupts: &Interrupts, label: &str) -> LoadReport {
    let recorder = Arc::new(Recorder::new(target.client.target.server.to_string(), plan));
    let ending = CancellationToken::new();
    let interruption = async {
        interrupts.graceful.cancelled().await;
        recorder.stop_measuring();
        ending.cancel();
        interrupts.abrupt.cancelled().await;
    };
    let load = async {
        let containers = target.containers(plan).await?;
        let (client, plan, recorder, ending) = (target.client.clone(), plan.clone(), recorder.clone(), ending.clone());
        drive(&Arc::new(LoadRun { client, plan, recorder, containers, ending })).await
    };
    let end = tokio::select! {
        end = load => end,
        () = interruption => Ok(RunEnd::default()),
        () = observe(&recorder, plan, &ending, label) => Ok(RunEnd::default()),
    };
    recorder.add_point();
    let mut report = recorder.report(plan);
    report.interrupted = interrupts.graceful.is_cancelled();
    match end {
        Ok(end) => judge(&mut report, plan, &end, recorder.progress().2.is_some()),
        Err(fault) => report.error = Some(fault.into()),
    }
    report
}

fn judge(report: &mut LoadReport, plan: &LoadPlan, end: &RunEnd, ramp_ended: bool) {
    report.generator = end.generator;
    let measured = if plan.scenario == Scenario::Connect { report.first_echo_ms } else { report.round_trip_ms };
    if let Some(evidence) = measured.p99.and_then(|ms| end.generator.explains(ms)) {
        let advice = "give it more CPU, or lower the load";
        report.warnings.push(format!("the load generator may be the bottleneck: {evidence}; {advice}"));
    }
    if report.interrupted && !ramp_ended {
        report.warnings.push("the run was interrupted before its ramp ended, so it does not pass".into());
    }
    let mut breaches = breaches(report, plan);
    if let Some(criterion) = end.stopped_for.filter(|_| breaches.is_empty()) {
        breaches.push(Breach { criterion, message: "a latency was above its threshold for a time".into() });
    }
    report.ok = ramp_ended && report.streams.opened > 0 && breaches.is_empty();
    report.bottleneck = diagnose(report, &breaches, plan.timeout);
    // `failures` already tells of streams that fail where none may.
    let told = |breach: &Breach| breach.criterion == Criterion::Failures && plan.max_failures == 0.0;
    report.thresholds_exceeded =
        breaches.into_iter().filter(|breach| !told(breach)).map(|breach| breach.message).collect();
}

/// Fails only with a fault that every stream would meet.
async fn drive(run: &Arc<LoadRun>) -> Result<RunEnd, Fault> {
    let mut bystander = Bystander::default();
    run.ending.run_until_cancelled(bystander.read_before_load(run)).await;

    // One stream goes first, alone, so that a missing permission costs one request.
    let mut streams = JoinSet::new();
    match stream::open(run, 0, Instant::now()).await {
        Err((_, fault)) if stream::is_fatal(&fault) => return Err(fault),
        first => streams.spawn(stream::hold_and_record(run.clone(), 0, first)),
    };
    let (generator, stopped_for, ()) =
        tokio::join!(apply_load(run, &mut streams), stop_early(run), bystander.read_until_end(run));
    finish(&mut streams).await;
    Ok(RunEnd { generator, stopped_for })
}

/// Returns when the run has ended, with how hard the generator worked.
async fn apply_load(run: &Arc<LoadRun>, streams: &mut JoinSet<()>) -> GeneratorLoad {
    let plan = &run.plan;
    let mut saturation = SaturationMonitor::start();
    if plan.scenario == Scenario::Connect {
        run.recorder.start_measuring();
        let schedule = Arc::new(stream::Schedule::new(plan.opening_interval()));
        for _ in 0..plan.streams() {
            streams.spawn(stream::reconnect(run.clone(), schedule.clone()));
        }
    } else {
        ramp(run, streams).await;
        if !run.ending.is_cancelled() && lost_step(run).is_none() {
            run.recorder.start_measuring();
            saturation = SaturationMonitor::start();
        }
    }
    tokio::select! {
        () = sleep(plan.duration) => {}
        () = run.ending.cancelled() => {}
        () = finish(streams) => {}
    }
    run.end();
    saturation.read(plan.streams())
}

/// Returns when each stream has opened or failed.
async fn ramp(run: &Arc<LoadRun>, streams: &mut JoinSet<()>) {
    let (opening, mut all_settled) = mpsc::channel::<()>(1);
    let start = Instant::now();
    for index in 1..run.plan.streams() {
        tokio::select! {
            biased;
            () = run.ending.cancelled() => break,
            () = sleep_until(start + run.plan.opening_interval() * index) => {}
        }
        let (run, opening) = (run.clone(), opening.clone());
        streams.spawn(async move {
            let opened = stream::open(&run, index.into(), Instant::now()).await;
            drop(opening);
            stream::hold_and_record(run, index.into(), opened).await;
        });
    }
    drop(opening);
    all_settled.recv().await;
}

/// Ends a step of a search as soon as it cannot pass, so that the cluster bears no more of a load that is too much.
async fn stop_early(run: &LoadRun) -> Option<Criterion> {
    loop {
        run.ending.run_until_cancelled(sleep(TICK)).await?;
        if let Some(criterion) = lost_step(run) {
            run.end();
            return Some(criterion);
        }
    }
}

fn lost_step(run: &LoadRun) -> Option<Criterion> {
    run.plan.find_limit.then(|| run.recorder.inspect(|counts, times| certain_breach(counts, times, &run.plan)))?
}

async fn finish(streams: &mut JoinSet<()>) {
    while let Some(joined) = streams.join_next().await {
        joined.expect("a stream's task does not panic");
    }
}

/// Draws the progress bar, which shows only on a terminal, and adds to the timeline. It never returns.
async fn observe(recorder: &Recorder, plan: &LoadPlan, ending: &CancellationToken, label: &str) {
    let style = ProgressStyle::with_template("{prefix:8} [{bar:30}] {wide_msg}").expect("the template is well-formed");
    let progress = ProgressBar::new(1000).with_style(style.progress_chars("=> ")).with_finish(ProgressFinish::AndClear);
    let spacing = ((plan.ramp_time() + plan.duration) / MAX_POINTS).max(MIN_POINT_SPACING);
    let mut next_point = Instant::now() + spacing;
    loop {
        sleep_until(next_point.min(Instant::now() + TICK)).await;
        if Instant::now() >= next_point {
            recorder.add_point();
            next_point = Instant::now() + spacing;
        }
        let (streams, open, measured) = recorder.progress();
        let (stage, done) = match measured {
            _ if ending.is_cancelled() => ("closing", 1.0),
            None => ("opening", (streams.opened + streams.failed) as f64 / f64::from(plan.streams())),
            Some(time) => ("running", time.div_duration_f64(plan.duration)),
        };
        progress.set_prefix(stage);
        progress.set_message(format!("{label}{open} open, {} failed, {} cut", streams.failed, streams.cut));
        progress.set_position((done * 1000.0) as u64);
    }
}
