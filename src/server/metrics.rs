//! `/metrics`: the process's counters, and the gauges that are read from a [`StatusReport`].

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::UNIX_EPOCH;

use super::status::{BackendReport, FrontProxyState, StatusReport};
use crate::config::ProtectMode;
use crate::net::descriptors;
use crate::telemetry::{Exposition, metrics, pod_streams};
use crate::upstream::{BackendState, Pool, WorkKind};

pub(crate) fn render(status: &StatusReport, pools: &[Arc<Pool>]) -> prometheus::Result<String> {
    let mut out = Exposition::default();
    metrics::collect(&mut out);
    let gauges = [
        ("apilb_ready", "Whether /readyz passes.", u64::from(status.ready)),
        ("apilb_reload_failed", "Whether the latest reload or renewal was refused.", status.reload_failed.into()),
        (
            "apilb_state_file_failed",
            "Whether the file of drains and blocks cannot be read or written.",
            status.state_file_error.is_some().into(),
        ),
        ("apilb_uptime_seconds", "Time since this process started.", status.uptime_seconds),
        ("apilb_client_connections", "Open connections from clients.", status.connections as u64),
        ("apilb_descriptor_limit", "The limit on open files.", descriptors::limit()),
    ];
    for (name, help, value) in gauges {
        out.gauge(name, help).series(&[], value);
    }
    out.gauge("apilb_build_info", "The version, as a label.").series(&[("version", &status.version)], 1);
    pod_streams::collect(&status.pod_streams, &mut out);
    responses(pools, &mut out);
    backends(status, &mut out);
    discovery(status, &mut out);
    protection(pools, &mut out);
    certificates(status, &mut out);
    revocation_lists(status, &mut out);
    out.encode()
}

fn backends(status: &StatusReport, out: &mut Exposition) {
    let mut backends: Vec<(&String, &BackendReport)> =
        status.pools.iter().flat_map(|pool| pool.backends.iter().map(move |backend| (&pool.name, backend))).collect();
    // Two names can lead to one address, and a series may appear only once.
    backends.sort_by_key(|(pool, backend)| (*pool, backend.address, backend.state));
    backends.dedup_by_key(|(pool, backend)| (*pool, backend.address));

    let mut family = out.gauge("apilb_backend_state", "1 for the state that a backend is in.");
    for (pool, backend) in &backends {
        for state in BackendState::ALL {
            let value = u64::from(backend.state == state);
            family.series(&[("pool", pool), ("backend", &backend.address), ("state", &state.as_str())], value);
        }
    }
    let mut family = out.gauge("apilb_backend_healthy", "1 while a backend's probes pass, even if it is drained.");
    for (pool, backend) in &backends {
        let is_healthy = backend.health == Some(BackendState::Ready);
        family.series(&[("pool", pool), ("backend", &backend.address)], is_healthy.into());
    }
    let help = "Requests, watches, streams, tunnels and passthrough connections that are open.";
    let mut family = out.gauge("apilb_backend_open", help);
    for (pool, backend) in &backends {
        let open = [backend.in_flight, backend.watches, backend.streams, backend.tunnels, backend.connections];
        for (kind, open) in WorkKind::ALL.iter().zip(open) {
            family.series(&[("pool", pool), ("backend", &backend.address), ("kind", &kind.as_str())], open as u64);
        }
    }
    let help = "Requests and passthrough connections given to a backend.";
    let mut family = out.counter("apilb_backend_requests_total", help);
    for (pool, backend) in &backends {
        family.series(&[("pool", pool), ("backend", &backend.address)], backend.requests);
    }
    let mut family =
        out.gauge("apilb_backend_spared", "1 while new work avoids a backend for being slow or for failing.");
    for (pool, backend) in &backends {
        family.series(&[("pool", pool), ("backend", &backend.address)], backend.spared.is_some().into());
    }
    let mut family = out.gauge("apilb_backend_version_info", "A backend's Kubernetes version, as a label.");
    for (pool, backend) in &backends {
        if let Some(version) = &backend.version {
            family.series(&[("pool", pool), ("backend", &backend.address), ("version", version)], 1);
        }
    }
    let help = "Whether a backend refuses our front-proxy identity.";
    let mut family = out.gauge("apilb_backend_front_proxy_refused", help);
    for (pool, backend) in &backends {
        let refused = backend.front_proxy == Some(FrontProxyState::Refused);
        family.series(&[("pool", pool), ("backend", &backend.address)], refused.into());
    }
}

fn discovery(status: &StatusReport, out: &mut Exposition) {
    let mut family =
        out.gauge("apilb_discovery_problems", "What keeps a pool from following the cluster's apiservers.");
    for pool in &status.pools {
        family
            .series(&[("pool", &pool.name)], pool.discovery.as_ref().map_or(0, |report| report.problems.len() as u64));
    }
}

fn revocation_lists(status: &StatusReport, out: &mut Exposition) {
    // Of two lists from one CA in one file, the later counts.
    let mut updates = BTreeMap::<_, u64>::new();
    for (list, due) in status.revocation_lists.iter().filter_map(|list| Some((list, list.next_update?))) {
        let update = updates.entry((&list.file, &list.issuer)).or_default();
        *update = due.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs().max(*update);
    }
    let mut family =
        out.gauge("apilb_crl_next_update_timestamp_seconds", "When a revocation list is due for an update.");
    for ((file, issuer), update) in updates {
        family.series(&[("file", file), ("issuer", issuer)], update);
    }
}

fn responses(pools: &[Arc<Pool>], out: &mut Exposition) {
    let mut family = out.counter("apilb_pool_responses_total", "Requests to a pool, by what their clients got.");
    pools.iter().for_each(|pool| pool.responses.collect_codes(&mut family, &[("pool", &pool.name)]));
    let help = "Time from a short request's head to its response's, with any wait and retries.";
    let mut family = out.histogram("apilb_pool_response_seconds", help);
    pools.iter().for_each(|pool| pool.responses.latencies.collect(&mut family, &[("pool", &pool.name)]));

    // Two names can lead to one address, and a series may appear only once.
    let mut backends = BTreeMap::new();
    for pool in pools {
        backends.extend(pool.backends().into_iter().map(|backend| ((&pool.name, backend.address), backend)));
    }
    let mut family = out.counter("apilb_backend_responses_total", "Attempts to send a backend a request, by result.");
    for ((pool, address), backend) in &backends {
        backend.responses.collect_codes(&mut family, &[("pool", pool), ("backend", address)]);
    }
    let mut family = out.histogram("apilb_backend_response_seconds", "A backend's time to a short request's answer.");
    for ((pool, address), backend) in &backends {
        backend.responses.latencies.collect(&mut family, &[("pool", pool), ("backend", address)]);
    }
}

fn certificates(status: &StatusReport, out: &mut Exposition) {
    // During a rotation a bundle holds two CAs with one subject. While both are in use, the earlier end matters.
    let mut expiries = BTreeMap::<_, u64>::new();
    for certificate in status.certificates.iter().filter(|certificate| !certificate.unused) {
        let file = certificate.file.as_deref().map(|file| file.display().to_string()).unwrap_or_default();
        let expiry = expiries.entry((file, &certificate.subject)).or_insert(u64::MAX);
        *expiry = certificate.not_after.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs().min(*expiry);
    }
    let mut family = out.gauge("apilb_certificate_expiry_timestamp_seconds", "When a loaded certificate ends.");
    for ((file, subject), expiry) in expiries {
        family.series(&[("file", &file), ("subject", &subject)], expiry);
    }
}

fn protection(pools: &[Arc<Pool>], out: &mut Exposition) {
    let pools: Vec<_> = pools.iter().filter(|pool| pool.config().protection() != ProtectMode::Off).collect();
    // Two names can lead to one address, and a series may appear only once.
    let mut uses = BTreeMap::new();
    for pool in &pools {
        let backends = pool.backends().into_iter();
        uses.extend(backends.filter_map(|backend| Some(((&pool.name, backend.address), pool.limit_use(backend.id)?))));
    }
    let mut family = out.gauge("apilb_protection_limit", "How many costly reads a backend may have in flight.");
    for ((pool, backend), used) in &uses {
        family.series(&[("pool", pool), ("backend", backend)], used.limit as u64);
    }
    let mut family = out.gauge("apilb_protection_in_flight", "Costly reads that a backend has in flight.");
    for ((pool, backend), used) in &uses {
        family.series(&[("pool", pool), ("backend", backend)], used.in_flight as u64);
    }
    let mut family = out.gauge("apilb_protection_queued", "Costly reads that wait their turn.");
    for pool in &pools {
        family.series(&[("pool", &pool.name)], pool.queued_reads() as u64);
    }
    let mut family = out.histogram("apilb_protection_wait_seconds", "How long costly reads waited for their turn.");
    for pool in &pools {
        pool.waits.collect(&mut family, &[("pool", &pool.name)]);
    }
}
