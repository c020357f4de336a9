//! Exec: each protocol alone, output that follows the end of the input, and a stream that stays quiet.

use std::time::{Duration, Instant};

use bytes::Bytes;

use super::CheckFinding;
use super::check::Result;
use crate::client::{CatExec, Fault, FaultCause, KubeClient, PhaseClock, PodContainer, StreamProtocol};

/// Enough that output is still to come when the input ends.
const HALF_CLOSE_BYTES: usize = 1 << 20;

/// A container, and a protocol that has reached it.
type ExecTarget<'a> = (&'a PodContainer, StreamProtocol);

pub(crate) async fn echoes(client: &KubeClient, container: &PodContainer, protocol: StreamProtocol) -> Result {
    let start = Instant::now();
    let mut exec = open(client, &(container, protocol)).await?;
    let message = format!("{}, first echo in {:.1} ms", exec.subprotocol, start.elapsed().as_secs_f64() * 1000.0);
    close(client, &mut exec).await;
    Ok(CheckFinding::Ok(message))
}

pub(crate) async fn half_close(client: &KubeClient, targets: &[ExecTarget<'_>]) -> Result {
    let mut passed = Vec::new();
    for target @ (_, protocol) in targets {
        let mut exec = open(client, target).await?;
        let sent = random(HALF_CLOSE_BYTES);
        exec.send(sent.clone());
        if !exec.close_stdin() {
            continue;
        }
        let rest = async {
            expect(client, &mut exec, &sent).await?;
            match exec.receive().await? {
                Some(_) => Err(client.fault(FaultCause::Corrupted, "more bytes came back than were sent")),
                None => Ok(()),
            }
        };
        client.with_timeout("the output and the final Status", rest).await.map_err(|fault| {
            let cause = if fault.cause == FaultCause::Corrupted { fault.cause } else { FaultCause::HalfCloseLost };
            client.fault(cause, format!("over {protocol}, after the input was closed: {}", fault.message))
        })?;
        passed.push(protocol.to_string());
    }
    Ok(match &passed[..] {
        [] => CheckFinding::Skip("needs an exec that works".into()),
        _ => CheckFinding::Ok(format!(
            "1 MiB and the final Status followed the input's end, over {}",
            passed.join(" and ")
        )),
    })
}

pub(crate) async fn survives(client: &KubeClient, target: Option<&ExecTarget<'_>>, quiet: Duration) -> Result {
    let Some(target) = target else { return Ok(CheckFinding::Skip("needs an exec that works".into())) };
    let mut exec = open(client, target).await?;
    let start = Instant::now();
    let outcome = match tokio::time::timeout(quiet, exec.receive()).await {
        Err(_) => client.with_timeout("an echo", echo(client, &mut exec)).await,
        Ok(Ok(Some(_))) => Err(client.fault(FaultCause::Corrupted, "bytes came back that were never sent")),
        Ok(Ok(None)) => Err(ended_early(client)),
        Ok(Err(fault)) => Err(fault),
    };
    outcome.map_err(|fault| fault.blame_idle_timeout("an exec", start.elapsed().min(quiet), client.balancer()))?;
    close(client, &mut exec).await;
    Ok(CheckFinding::Ok(format!("a quiet exec lasted {}", humantime::format_duration(quiet))))
}

/// Returns at the first echo.
async fn open(client: &KubeClient, (container, protocol): &ExecTarget<'_>) -> Result<CatExec> {
    let opening = async {
        let mut exec = CatExec::cat(client, container, *protocol, &mut PhaseClock::start()).await?;
        echo(client, &mut exec).await?;
        Ok(exec)
    };
    client.with_timeout("the first echo", opening).await
}

async fn echo(client: &KubeClient, exec: &mut CatExec) -> Result<()> {
    let sent = random(256);
    exec.send(sent.clone());
    expect(client, exec, &sent).await
}

async fn expect(client: &KubeClient, exec: &mut CatExec, mut outstanding: &[u8]) -> Result<()> {
    while !outstanding.is_empty() {
        let bytes = exec.receive().await?.ok_or_else(|| ended_early(client))?;
        let changed = || client.fault(FaultCause::Corrupted, "bytes came back that differ from those sent");
        outstanding = outstanding.strip_prefix(&bytes[..]).ok_or_else(changed)?;
    }
    Ok(())
}

/// Lets `cat` exit normally. A failure here is left for the half-close check to report.
async fn close(client: &KubeClient, exec: &mut CatExec) {
    if exec.close_stdin() {
        client.with_timeout("the final Status", exec.receive()).await.ok();
    }
}

fn ended_early(client: &KubeClient) -> Fault {
    client.fault(FaultCause::Aborted, "`cat` ended before it had echoed its input")
}

fn random(size: usize) -> Bytes {
    let mut bytes = vec![0; size];
    fastrand::fill(&mut bytes);
    bytes.into()
}
