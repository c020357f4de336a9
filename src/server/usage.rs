//! The answer to `drain` and `undrain`: it carries them out, and says what is open on the backend and whether that is ready.

use std::collections::BTreeMap;

use tokio::time::timeout;

use super::control::{BackendUsage, ClientUsage, ControlRequest, LINE_TIMEOUT};
use super::drains::Drains;
use super::process::Process;
use super::status::{BackendReport, PoolReport};
use crate::config::HostPort;
use crate::upstream::{BackendState, Pool, WorkKind};
use crate::work;

const MAX_LISTED_CLIENTS: usize = 10;

/// A backend's usage, or the reason why no such backend is known.
type BackendLookup = Result<BackendUsage, String>;

/// Adds up this process and its predecessors. Fails if a predecessor does not answer, or the address is malformed.
pub(super) async fn ask_backend(
    process: &Process,
    pool: String,
    backend: String,
    drained: Option<bool>,
    force: bool,
) -> Result<BackendLookup, String> {
    let names = || process.pools().iter().map(|pool| pool.name.to_string()).collect::<Vec<_>>().join(", ");
    let target = backend.parse().map_err(|error| format!("{backend:?} is no address: {error}"))?;
    let found = process.pool(&pool).ok_or_else(|| format!("there is no pool {pool:?}; the pools are: {}", names()));
    let pool_ready = found.as_ref().is_ok_and(|pool| pool.has_backend_in_service());
    if let (Ok(pool), Some(true), false) = (&found, drained, force) {
        refuse_outage(pool, &target)?;
    }
    let ours = match found {
        Ok(pool) => usage(&process.drains, &pool, &target, drained).await,
        Err(unknown) => Err(unknown),
    };
    let mut predecessor = process.predecessor.lock().await;
    let Some(conn) = &mut *predecessor else { return Ok(ours) };
    let silent = "an earlier apilb process, which may still have streams on this backend, does not answer\n\
        fix: run the command again, or end that process";
    let theirs = timeout(
        LINE_TIMEOUT,
        conn.ask::<BackendUsage>(&ControlRequest::Backend { pool, backend, drained, force: true }),
    )
    .await;
    Ok(match (ours, theirs.map_err(|_| silent)??) {
        (ours, None) => ours,
        // A reload has removed the backend here, and the earlier process sees no reloads.
        (Err(_), Some(theirs)) => Ok(BackendUsage { pool_ready, ..theirs }),
        (Ok(mut ours), Some(theirs)) => {
            ours.open += theirs.open;
            ours.holders.extend(theirs.holders);
            ours.pod_streams.extend(theirs.pod_streams);
            Ok(ours)
        }
    })
}

/// Refuses a drain that would leave the pool's clients, or those with certificates, with no backend.
fn refuse_outage(pool: &Pool, target: &HostPort) -> Result<(), String> {
    let named: Vec<_> = pool.named(target).iter().map(|backend| backend.address).collect();
    let (going, staying): (Vec<_>, Vec<_>) =
        PoolReport::of(pool).backends.into_iter().partition(|backend| named.contains(&backend.address));
    type Test = fn(&BackendReport) -> bool;
    let needs: [(&str, Test); _] = [
        ("is ready", |backend| backend.state == BackendState::Ready),
        ("is ready for client certificates", |backend| {
            backend.state == BackendState::Ready && backend.front_proxy_error.is_none()
        }),
        ("is not drained", |backend| !backend.drained),
    ];
    match needs.into_iter().find(|(_, test)| going.iter().any(test) && !staying.iter().any(test)) {
        Some((what, _)) => Err(format!(
            "{target} is the last backend of pool {} that {what}\nfix: bring another into service first, or add --force",
            pool.name
        )),
        None => Ok(()),
    }
}

async fn usage(drains: &Drains, pool: &Pool, target: &HostPort, drained: Option<bool>) -> BackendLookup {
    let backends = pool.named(target);
    if backends.is_empty() && !pool.unresolved().contains(target) && !pool.drained().contains(target) {
        let known: Vec<_> = pool.backends().iter().map(|backend| backend.address.to_string()).collect();
        return Err(format!("pool {:?} has no backend {target}; its backends are: {}", pool.name, known.join(", ")));
    }
    let changed = drained.is_some_and(|drained| drains.set(pool, target, drained));
    let unready = backends.iter().find(|backend| backend.probed() != BackendState::Ready);
    let not_ready = match unready.map(|backend| backend.status()) {
        Some(status) => Some(format!("{} ({})", status.probed.as_str(), status.reason)),
        None => backends.is_empty().then(|| "without an address".to_owned()),
    };
    let mut counts = BTreeMap::<_, usize>::new();
    let mut pod_streams = Vec::new();
    let ids: Vec<_> = backends.iter().map(|backend| backend.id).collect();
    for info in work::list(move |work| ids.contains(&work.backend)).await {
        pod_streams.extend(info.pod_stream.as_ref().map(|stream| stream.report()));
        if let Some(client) = info.client {
            *counts.entry((info.kind, client, info.user.clone())).or_default() += 1;
        }
    }
    let holders = counts.into_iter().map(|((kind, client, user), count)| ClientUsage {
        kind,
        client,
        user: user.as_deref().map(str::to_owned),
        count,
    });
    let mut holders: Vec<_> = holders.collect();
    holders.sort_by_key(|client| std::cmp::Reverse(client.count));
    holders.truncate(MAX_LISTED_CLIENTS);
    Ok(BackendUsage {
        drained: backends.iter().any(|backend| backend.status().drained) || pool.drained().contains(target),
        open: backends.iter().map(|backend| backend.open_streams() + backend.open(WorkKind::Request)).sum(),
        holders,
        pod_streams,
        pool_ready: pool.has_backend_in_service(),
        not_ready,
        changed,
        warnings: Vec::new(),
    })
}
