//! Exec: each protocol alone, output that follows the end of the input, and a stream that stays quiet.

use std::time::{Duration, Instant};

use bytes::Bytes;

use super::Finding;
use super::check::Result;
use crate::client::{Cause, Client, Container, Exec, Fault, Protocol};

/// Enough that output is still to come when the input ends.
const HALF_CLOSE_BYTES: usize = 1 << 20;

/// A container, and a protocol that has reached it.
type Route<'a> = (&'a Container, Protocol);

pub async fn echoes(client: &Client, container: &Container, protocol: Protocol) -> Result {
    let start = Instant::now();
    let mut exec = open(client, &(container, protocol)).await?;
    let message = format!("{}, first echo in {:.1} ms", exec.subprotocol, start.elapsed().as_secs_f64() * 1000.0);
    leave(client, &mut exec).await;
    Ok(Finding::Ok(message))
}

pub async fn half_close(client: &Client, routes: &[Route<'_>]) -> Result {
    let mut passed = Vec::new();
    for route @ (_, protocol) in routes {
        let mut exec = open(client, route).await?;
        let sent = random(HALF_CLOSE_BYTES);
        exec.send(sent.clone());
        if !exec.close_stdin() {
            continue;
        }
        let rest = async {
            expect(client, &mut exec, &sent).await?;
            match exec.receive().await? {
                Some(_) => Err(client.fault(Cause::Corrupted, "more bytes came back than were sent")),
                None => Ok(()),
            }
        };
        client.within("the output and the final Status", rest).await.map_err(|fault| {
            let cause = if fault.cause == Cause::Corrupted { fault.cause } else { Cause::HalfCloseLost };
            client.fault(cause, format!("over {protocol}, after the input was closed: {}", fault.message))
        })?;
        passed.push(protocol.to_string());
    }
    Ok(match &passed[..] {
        [] => Finding::Skip("needs an exec that works".into()),
        _ => Finding::Ok(format!("1 MiB and the final Status followed the input's end, over {}", passed.join(" and "))),
    })
}

pub async fn survives(client: &Client, route: Option<&Route<'_>>, quiet: Duration) -> Result {
    let Some(route) = route else { return Ok(Finding::Skip("needs an exec that works".into())) };
    let mut exec = open(client, route).await?;
    let start = Instant::now();
    let outcome = match tokio::time::timeout(quiet, exec.receive()).await {
        Err(_) => client.within("an echo", echo(client, &mut exec)).await,
        Ok(Ok(Some(_))) => Err(client.fault(Cause::Corrupted, "bytes came back that were never sent")),
        Ok(Ok(None)) => Err(ended_early(client)),
        Ok(Err(fault)) => Err(fault),
    };
    outcome.map_err(|fault| fault.after_quiet("an exec", start.elapsed().min(quiet), client.balancer()))?;
    leave(client, &mut exec).await;
    Ok(Finding::Ok(format!("a quiet exec lasted {}", humantime::format_duration(quiet))))
}

/// Returns at the first echo.
async fn open(client: &Client, (container, protocol): &Route<'_>) -> Result<Exec> {
    let opening = async {
        let mut exec = Exec::cat(client, container, *protocol).await?;
        echo(client, &mut exec).await?;
        Ok(exec)
    };
    client.within("the first echo", opening).await
}

async fn echo(client: &Client, exec: &mut Exec) -> Result<()> {
    let sent = random(256);
    exec.send(sent.clone());
    expect(client, exec, &sent).await
}

async fn expect(client: &Client, exec: &mut Exec, mut owed: &[u8]) -> Result<()> {
    while !owed.is_empty() {
        let bytes = exec.receive().await?.ok_or_else(|| ended_early(client))?;
        let changed = || client.fault(Cause::Corrupted, "bytes came back that differ from those sent");
        owed = owed.strip_prefix(&bytes[..]).ok_or_else(changed)?;
    }
    Ok(())
}

/// Lets `cat` end in good order. Whether it does is the half-close check's to say.
async fn leave(client: &Client, exec: &mut Exec) {
    if exec.close_stdin() {
        client.within("the final Status", exec.receive()).await.ok();
    }
}

fn ended_early(client: &Client) -> Fault {
    client.fault(Cause::Aborted, "`cat` ended before it had echoed its input")
}

fn random(size: usize) -> Bytes {
    let mut bytes = vec![0; size];
    fastrand::fill(&mut bytes);
    bytes.into()
}
