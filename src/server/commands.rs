//! Carries out the requests of the control socket, and those of a successor.

use std::rc::Rc;
use std::sync::Arc;

use serde_json::{Value, json};
use tokio::net::UnixStream;
use tokio::sync::MutexGuard;
use tokio::time::timeout;

use super::access::Enforcement;
use super::control::{BackendUsage, BlockRequest, ControlConn, ControlRequest, LINE_TIMEOUT};
use super::enforce::enforce;
use super::process::Process;
use super::status::StatusReport;
use super::usage::ask_backend;
use super::{handover, reload, streams};
use crate::acl::BlockRule;
use crate::proxy;
use crate::telemetry::clients;
use crate::telemetry::panics::critical;

const MAX_TOP_CLIENTS: usize = 100;

pub(super) async fn serve_connection(process: Rc<Process>, stream: UnixStream) {
    let mut conn = ControlConn(tokio::io::BufReader::new(stream));
    let Ok(Some(request)) = timeout(LINE_TIMEOUT, conn.receive()).await else { return };
    let result = match request {
        Ok(request) => answer(&process, request).await,
        Err(error) => Err(format!("the running process does not know this request: {error}")),
    };
    conn.send(&result).await;
}

async fn answer(process: &Rc<Process>, request: ControlRequest) -> Result<Value, String> {
    Ok(match request {
        ControlRequest::Status => json!(StatusReport::of(process)),
        ControlRequest::Top => json!(clients::report(MAX_TOP_CLIENTS)),
        // A panic half-way through one of these two could leave the ports closed.
        ControlRequest::Reload => {
            let revision = proxy::rules_revision();
            let warnings = critical("reload", reload::reload(process)).await?;
            json!(if revision == proxy::rules_revision() {
                warnings
            } else {
                enforce(process, Enforcement { warnings, ..Enforcement::default() }).await.warnings
            })
        }
        ControlRequest::Handover { binary } => {
            let (pid, conn) = critical("handover", handover::hand_over(process, binary)).await?;
            tokio::task::spawn_local(serve_successor(process.clone(), conn));
            json!(pid)
        }
        ControlRequest::Backend { pool, backend, drained: None, force } => {
            json!(ask_backend(process, pool, backend, None, force).await??)
        }
        ControlRequest::Backend { pool, backend, drained, force } => {
            let changing = begin_change(process).await?;
            let usage = ask_backend(process, pool, backend, drained, force).await;
            drop(changing);
            // Also where a predecessor did not answer, since the drain holds here.
            let warnings = Vec::from_iter(process.save_state(true).await.err());
            json!(BackendUsage { warnings, ..usage?? })
        }
        ControlRequest::Block(block) | ControlRequest::PoolBlock(block) => {
            let BlockRequest { who, pool, until, force } = block;
            let changing = begin_change(process).await?;
            let change = process
                .blocks
                .block(&process.config(), &process.pools(), BlockRule::new(who, until), pool, force)
                .await?;
            json!(enforce_and_save(process, change, changing).await)
        }
        ControlRequest::Unblock(unblock) | ControlRequest::PoolUnblock(unblock) => {
            let changing = begin_change(process).await?;
            let change = process.blocks.unblock(&process.config(), &unblock.who, unblock.pool)?;
            json!(enforce_and_save(process, change, changing).await)
        }
        ControlRequest::Streams { backend } => json!(streams::list(process, backend).await?),
        ControlRequest::Close { id } => json!(streams::close(process, id).await?),
        ControlRequest::Rules { .. } => return Err("rules are taken only from a successor".into()),
    })
}

async fn enforce_and_save(process: &Process, change: Enforcement, changing: MutexGuard<'_, ()>) -> Enforcement {
    let enforcement = enforce(process, change).await;
    // A disk that hangs must not hold up other commands.
    drop(changing);
    let saved = process.save_state(true).await;
    Enforcement { saved: saved == Ok(true), save_error: saved.err(), ..enforcement }
}

/// Waits for any handover, since the successor would not inherit a drain or a rule that was set during it.
async fn begin_change(process: &Process) -> Result<MutexGuard<'_, ()>, String> {
    let changing = process.changing.lock().await;
    if process.successor.get().is_some() {
        return Err("this process has just handed over; run the command again".into());
    }
    Ok(changing)
}

/// After a handover, the streams that are left here must still be in sight, and follow drains and access rules.
async fn serve_successor(process: Rc<Process>, mut conn: ControlConn) {
    while let Some(request) = conn.receive().await {
        match request {
            Ok(ControlRequest::Backend { pool, backend, drained, .. }) => {
                conn.send(&ask_backend(&process, pool, backend, drained, true).await.map(Result::ok)).await;
            }
            Ok(ControlRequest::Rules { rules }) => {
                proxy::update_rules(Arc::unwrap_or_clone(rules));
                conn.send(&Ok::<_, String>(enforce(&process, Enforcement::default()).await)).await;
            }
            Ok(ControlRequest::Status) => conn.send(&Ok::<_, String>(StatusReport::of(&process))).await,
            Ok(ControlRequest::Streams { backend }) => conn.send(&streams::list(&process, backend).await).await,
            Ok(ControlRequest::Close { id }) => conn.send(&streams::close(&process, id).await).await,
            _ => conn.send(&Err::<(), _>("an earlier apilb process does not know this request")).await,
        }
    }
}
