//! Keeps a stopping apiserver alive until its execs have finished.
//!
//! It waits for open requests, for up to a minute (`http.Server.Shutdown`), but not for upgraded connections. Directly,
//! its execs live on because watches are open beside them. Its port is closed by now, so no request can be opened for
//! the purpose. Instead, a few of the responses that moved streams leave behind are kept open, and read to no one.

use std::collections::BTreeMap;
use std::future::poll_fn;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::sleep;

use crate::net::Guarded;
use crate::net::body::{BodySource, Chunk};
use crate::upstream::{Backend, BackendId, BackendState, WorkKind};

/// For each backend. One would do, but each can end at its own `timeoutSeconds`.
const MAX_HOLDS: usize = 8;
/// How soon after its last tunnel the apiserver is let go.
const CHECK_INTERVAL: Duration = Duration::from_millis(250);

static HOLDS: Guarded<BTreeMap<BackendId, usize>> = Guarded::new(BTreeMap::new());

/// Takes a response that its stream has left, and drops it at once unless the backend's tunnels need it.
pub(super) fn hold_for_tunnels(backend: Arc<Backend>, mut body: impl BodySource + 'static) {
    let is_needed =
        |backend: &Backend| backend.probed() == BackendState::Draining && backend.open(WorkKind::Tunnel) > 0;
    if !is_needed(&backend) {
        return;
    }
    match HOLDS.lock().entry(backend.id).or_default() {
        count if *count < MAX_HOLDS => *count += 1,
        _ => return,
    }
    tokio::task::spawn_local(async move {
        let discard = async { while let Ok(Chunk::Data(_)) = poll_fn(|cx| body.poll_chunk(cx)).await {} };
        let until_needless = async {
            while is_needed(&backend) {
                sleep(CHECK_INTERVAL).await;
            }
        };
        tokio::select! { () = discard => {}, () = until_needless => {} }
        HOLDS.lock().retain(|id, count| {
            *count -= usize::from(*id == backend.id);
            *count > 0
        });
    });
}
