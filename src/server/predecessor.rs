//! Asks the process that this one took over from, while that finishes its streams.

use std::collections::BTreeMap;
use std::net::SocketAddr;

use bytes::Bytes;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::json;
use tokio::io::AsyncWriteExt;
use tokio::time::timeout;

use super::access::Enforcement;
use super::control::{ControlConn, ControlRequest, LINE_TIMEOUT};
use crate::k8s::pod_stream::PodStreamKind;
use crate::{net, proxy};

/// The control connection to the process that this one took over from, which answers for its own predecessors too.
pub(super) struct PredecessorConn {
    conn: ControlConn,
    /// Requests that have no answer yet. The late answer to one that timed out must be skipped.
    unanswered: usize,
    /// The rest of a request that timed out while it was written.
    unsent: Bytes,
}

/// The part of a predecessor's status that says what it and its own predecessors carry.
#[derive(Deserialize)]
pub(crate) struct PredecessorLoad {
    pub pid: u32,
    pub predecessors: Vec<u32>,
    pub pod_streams: BTreeMap<PodStreamKind, u64>,
    pub pools: Vec<PoolLoad>,
}

#[derive(Deserialize)]
pub(crate) struct PoolLoad {
    pub name: String,
    pub backends: Vec<BackendLoad>,
}

#[derive(Deserialize)]
pub(crate) struct BackendLoad {
    pub address: SocketAddr,
    pub watches: usize,
    pub streams: usize,
    pub tunnels: usize,
    pub connections: usize,
}

impl PredecessorConn {
    pub(crate) fn new(conn: ControlConn) -> Self {
        Self { conn, unanswered: 0, unsent: Bytes::new() }
    }

    /// `None` once the predecessor has exited, or if it does not know the backend.
    pub(super) async fn ask<T: DeserializeOwned>(&mut self, request: &ControlRequest) -> Result<Option<T>, String> {
        // A broken connection shows at `receive`.
        let _ = self.conn.0.write_all_buf(&mut self.unsent).await;
        self.unanswered += 1;
        self.unsent = format!("{}\n", json!(request)).into();
        let _ = self.conn.0.write_all_buf(&mut self.unsent).await;
        loop {
            let Some(answer) = self.conn.receive().await else { return Ok(None) };
            self.unanswered -= 1;
            if self.unanswered == 0 {
                return answer.map_err(|error| format!("an earlier apilb process gave no readable answer: {error}"))?;
            }
        }
    }

    /// Sends it the rules in force.
    pub(super) async fn tell_rules(&mut self) -> Enforcement {
        let pid = self.conn.0.get_ref().peer_cred().ok().and_then(|credentials| credentials.pid());
        let name = pid.map_or("an earlier apilb process".into(), |pid| format!("the earlier apilb process {pid}"));
        let unreached = |why: &str, pending| {
            let warning = format!(
                "{name} {why}, so the streams that it still holds go on; fix: send it SIGTERM twice, which ends them all"
            );
            Enforcement { warnings: vec![warning], pending, ..Enforcement::default() }
        };
        if self.has_ended() {
            return Enforcement::default();
        }
        match timeout(LINE_TIMEOUT, self.ask(&ControlRequest::Rules { rules: proxy::rules_in_force() })).await {
            Ok(Ok(enforcement)) => enforcement.unwrap_or_default(),
            Ok(Err(error)) => unreached(&format!("did not take the access rules ({error})"), false),
            Err(_) => unreached("does not answer", true),
        }
    }

    pub(crate) fn has_ended(&self) -> bool {
        net::peer_has_closed(self.conn.0.get_ref())
    }
}
