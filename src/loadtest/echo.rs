//! Messages through `cat`: when each is sent, and when it has come back.

use std::collections::VecDeque;
use std::pin::pin;
use std::time::Duration;

use tokio::time::{Instant, sleep_until};

use super::load_run::{LoadRun, TIMER_SLACK};
use super::pattern::Pattern;
use super::plan::Scenario;
use crate::client::{CatExec, Fault, FaultCause};

const PROBE_SIZE: usize = 64;
/// The bytes that all streams may have in flight, which is what a stalled path costs in memory.
const TOTAL_WINDOW: usize = 64 << 20;
const MIN_STREAM_WINDOW: usize = 16 << 10;
/// Fills 300 Mbit/s at a round trip of 100 ms.
const MAX_STREAM_WINDOW: usize = 4 << 20;
const MAX_IN_FLIGHT: usize = 1024;

pub(crate) struct Echo {
    exec: CatExec,
    pattern: Pattern,
    /// For each measured message: where it ends, and when its clock started.
    in_flight: VecDeque<(u64, Instant)>,
    /// When bytes last arrived, or were sent with none outstanding. The stall timeout runs from here.
    progress: Instant,
    /// A slow reader takes nothing before this.
    next_read: Instant,
    intact: bool,
}

impl Echo {
    pub(crate) fn new(exec: CatExec, stream: u64) -> Self {
        let now = Instant::now();
        Self {
            exec,
            pattern: Pattern::new(stream),
            in_flight: VecDeque::new(),
            progress: now,
            next_read: now,
            intact: true,
        }
    }

    /// Runs the scenario, with its first message at `due`, and closes the stream.
    pub(crate) async fn hold(&mut self, run: &LoadRun, due: Instant) -> Result<(), Fault> {
        match run.plan.scenario {
            Scenario::Idle => self.stay_quiet(run).await?,
            Scenario::Connect => self.timed_probe(run).await?,
            // It opened after the run was interrupted.
            _ if run.ending.is_cancelled() => {}
            _ => {
                let due = self.exchange(run, due).await?;
                self.drain(run).await?;
                run.recorder.overdue_messages(due, run.plan.message_interval().unwrap_or_default());
            }
        }
        self.close(run).await
    }

    async fn stay_quiet(&mut self, run: &LoadRun) -> Result<(), Fault> {
        let since = Instant::now();
        let held = self.exchange(run, since).await;
        let quiet = since.elapsed();
        // A NAT or a firewall drops a connection without telling either end.
        let proved = if held.is_ok() { self.timed_probe(run).await } else { held.map(drop) };
        proved.map_err(|fault| {
            run.recorder.cut_while_idle(quiet);
            fault.blame_idle_timeout("a stream", quiet, run.client.balancer())
        })
    }

    /// Sends until the run ends. A message that the window holds back keeps the time at which it was due.
    /// Returns that time for the first message that was not sent.
    async fn exchange(&mut self, run: &LoadRun, mut due: Instant) -> Result<Instant, Fault> {
        let plan = &run.plan;
        let (size, interval) = (plan.message_size(), plan.message_interval());
        let window = match (plan.message_rate(), interval) {
            (None, _) => 0,
            (_, None) if plan.scenario == Scenario::Echo => size,
            _ => (TOTAL_WINDOW / plan.streams() as usize).clamp(MIN_STREAM_WINDOW, MAX_STREAM_WINDOW).max(size),
        };
        let mut ended = pin!(run.ending.cancelled());
        loop {
            let has_room = self.pattern.outstanding() + size <= window && self.in_flight.len() < MAX_IN_FLIGHT;
            let now = Instant::now();
            if has_room && (interval.is_none() || due <= now + TIMER_SLACK) {
                self.send(size);
                self.in_flight.push_back((self.pattern.sent, interval.map_or(now, |_| due.min(now))));
                due += interval.unwrap_or_default();
                continue;
            }
            tokio::select! {
                biased;
                () = &mut ended => return Ok(due),
                received = self.receive(run) => received?,
                () = sleep_until(due - TIMER_SLACK), if has_room => {}
            }
        }
    }

    /// Sends one small message and waits for its echo.
    pub(crate) async fn probe(&mut self, run: &LoadRun) -> Result<(), Fault> {
        self.send(PROBE_SIZE);
        self.drain(run).await
    }

    async fn timed_probe(&mut self, run: &LoadRun) -> Result<(), Fault> {
        let start = Instant::now();
        self.probe(run).await?;
        run.recorder.round_trip(start);
        Ok(())
    }

    async fn drain(&mut self, run: &LoadRun) -> Result<(), Fault> {
        while self.pattern.outstanding() > 0 {
            self.receive(run).await?;
        }
        Ok(())
    }

    /// `cat` has ended when its Status comes.
    async fn close(&mut self, run: &LoadRun) -> Result<(), Fault> {
        if !self.exec.close_stdin() {
            run.recorder.warn("the server chose v4.channel.k8s.io, so the streams' final Status was not checked");
            return self.probe(run).await;
        }
        let closing = async {
            while let Some(extra) = self.exec.receive().await? {
                self.verify(run, &extra);
            }
            Ok(())
        };
        run.client.with_timeout("the final Status", closing).await
    }

    fn send(&mut self, size: usize) {
        if self.pattern.outstanding() == 0 {
            self.progress = Instant::now();
        }
        self.pattern.take(size).for_each(|piece| self.exec.send(piece));
    }

    /// Safe to cancel.
    async fn receive(&mut self, run: &LoadRun) -> Result<(), Fault> {
        if self.next_read > Instant::now() {
            run.ending.run_until_cancelled(sleep_until(self.next_read)).await;
            self.progress = Instant::now();
        }
        let bytes = tokio::select! {
            biased;
            received = self.exec.receive() => received?,
            () = sleep_until(self.progress + run.client.timeout), if self.pattern.outstanding() > 0 => {
                return Err(run.client.timed_out("an echo"));
            }
        };
        let bytes = bytes.ok_or_else(|| run.client.fault(FaultCause::Aborted, "`cat` ended before its input did"))?;
        self.progress = Instant::now();
        if let Some(rate) = run.plan.read_rate {
            let pause = Duration::from_secs_f64(bytes.len() as f64 / rate as f64);
            self.next_read = self.next_read.max(self.progress - TIMER_SLACK) + pause;
        }
        self.verify(run, &bytes);
        while let Some((_, start)) = self.in_flight.pop_front_if(|(end, _)| *end <= self.pattern.received) {
            run.recorder.round_trip(start);
        }
        Ok(())
    }

    fn verify(&mut self, run: &LoadRun, bytes: &[u8]) {
        let wrong = self.pattern.verify(bytes);
        run.recorder.received(bytes.len(), wrong);
        if wrong > 0 && std::mem::take(&mut self.intact) {
            let fault = run.client.fault(FaultCause::Corrupted, "bytes came back that differ from those sent");
            run.recorder.corrupted(fault);
        }
    }
}
