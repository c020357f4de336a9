//! A [`StatusReport`] put into words and tables. The status page and `apilb status` each lay this out, so they agree.

use std::time::SystemTime;

use super::drains::Drain;
use super::status::{BackendReport, FrontProxyState, ListenerReport, PoolReport, StatusReport};
use crate::config::Mode;
use crate::telemetry::clients::{ClientReport, TopReport, TrafficReport};
use crate::telemetry::handshakes::RecentFailure;
use crate::telemetry::pod_streams::PodStreamReport;
use crate::text::{List, printable};
use crate::tls::{CertificateInfo, CrlInfo};
use crate::upstream::BackendState;

/// Longer than any of our messages, even with a peer's longest name in it.
const MAX_TEXT_LENGTH: usize = 2000;
const MAX_SHOWN_RULES: usize = 50;

/// Every text in it is free of control characters.
pub(crate) struct Overview {
    pub headline: OverviewCell,
    pub summary: String,
    pub rates: String,
    /// What needs the operator, with the fix.
    pub alerts: Vec<String>,
    pub tables: Vec<OverviewTable>,
    /// The latest first.
    pub failures: Vec<FailureSummary>,
}

pub(crate) struct OverviewTable {
    pub title: String,
    pub columns: Vec<&'static str>,
    pub rows: Vec<OverviewRow>,
    /// Explains the columns.
    pub note: Option<&'static str>,
}

pub(crate) struct OverviewRow {
    pub cells: Vec<OverviewCell>,
    /// A sentence below the row.
    pub remark: Option<String>,
}

#[derive(Clone)]
pub(crate) enum OverviewCell {
    Text(String),
    Count(u64),
    /// Shown rounded.
    Figure(f64),
    State(Tone, String),
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Tone {
    Good,
    Neutral,
    Warning,
    Bad,
}

pub(crate) struct FailureSummary {
    pub cause: &'static str,
    /// The side, the name that was asked for, how often and how long ago.
    pub circumstances: String,
    pub message: String,
    pub fix: String,
}

impl Overview {
    pub(crate) fn of(status: &StatusReport, now: SystemTime) -> Self {
        let mut tables: Vec<_> = status.pools.iter().map(pool).collect();
        tables.extend((!status.drains.is_empty()).then(|| drains(&status.drains, now)));
        tables.extend(Some(clients(&status.top)).filter(|table| !table.rows.is_empty()));
        tables.extend(status.listeners.iter().map(|each| listener(each, now)));
        tables.extend((!status.certificates.is_empty()).then(|| certificates(&status.certificates, now)));
        tables.extend((!status.revocation_lists.is_empty()).then(|| revocation_lists(&status.revocation_lists, now)));
        tables.extend((!status.blocks.is_empty()).then(|| blocks(status, now)));
        Self {
            headline: headline(status),
            summary: clean(&format!(
                "version {}, process {}, up {}, {} open{}",
                status.version,
                status.pid,
                short_duration(status.uptime_seconds),
                counted(status.connections as u64, "client connection"),
                String::from_iter(
                    status.predecessors.iter().map(|pid| format!("; process {pid} is finishing its streams"))
                ),
            )),
            rates: rates(&status.top.total),
            alerts: alerts(status, now).iter().map(|alert| clean(alert)).collect(),
            tables,
            failures: status.failures.iter().map(|each| failure(each, now)).collect(),
        }
    }
}

fn headline(status: &StatusReport) -> OverviewCell {
    let backends: Vec<_> = status.pools.iter().flat_map(|pool| &pool.backends).collect();
    let ready = backends.iter().filter(|backend| backend.state == BackendState::Ready).count();
    let (tone, word) = match status {
        StatusReport { stopping: true, .. } => (Tone::Warning, "shutting down"),
        StatusReport { ready: false, .. } => (Tone::Bad, "not ready"),
        _ if ready < backends.len() => (Tone::Warning, "ready"),
        _ => (Tone::Good, "ready"),
    };
    OverviewCell::State(tone, format!("{word}, {ready} of {} in service", counted(backends.len() as u64, "backend")))
}

fn alerts(status: &StatusReport, now: SystemTime) -> Vec<String> {
    let refused = "the latest reload or renewal was refused, so the files are not what runs; `apilb check` says why";
    let mut alerts = Vec::from_iter(status.reload_failed.then(|| refused.to_owned()));
    alerts
        .extend(status.waiting_for.iter().map(|address| format!("waiting for {address}, which another program holds")));
    alerts.extend(status.state_file_error.clone());
    alerts.extend(status.access_log_error.iter().map(|error| format!("the access log is losing lines: {error}")));
    for pool in &status.pools {
        alerts.extend(pool.unresolved.iter().map(|name| format!("pool {}: {name} does not resolve", pool.name)));
        if pool.unnamed_tokens > 0 {
            let tokens = counted(pool.unnamed_tokens as u64, "token");
            alerts.push(format!("pool {}: the apiserver has not yet told the user of {tokens} in use", pool.name));
        }
        let problems = pool.discovery.iter().flat_map(|report| &report.problems);
        alerts.extend(problems.map(|problem| format!("pool {}: {problem}", pool.name)));
        alerts.extend(pool.backends.iter().filter_map(|backend| backend.front_proxy_error.clone()));
    }
    alerts.extend(status.certificates.iter().filter_map(|certificate| certificate.expiry_warning(now)));
    let overdue = status.revocation_lists.iter().filter_map(|list| list.overdue(now));
    alerts.extend(overdue.map(|(problem, fix)| format!("{problem}; fix: {fix}")));
    alerts
}

fn pool(pool: &PoolReport) -> OverviewTable {
    let identity = pool.backends.iter().any(|backend| backend.front_proxy.is_some());
    let mut columns = vec!["backend", "state", "for"];
    let versions = pool.backends.iter().any(|backend| backend.version.is_some());
    columns.extend(versions.then_some("version"));
    columns.extend(identity.then_some("front proxy"));
    columns.extend(["served", "requests", "watches", "streams", "tunnels", "passthrough"]);
    let rows = pool.backends.iter().map(|each| backend(each, versions, identity)).collect();
    OverviewTable { title: clean(&format!("Pool {}", pool.name)), columns, rows, note: None }
}

fn backend(backend: &BackendReport, versions: bool, identity: bool) -> OverviewRow {
    let address = backend.address.to_string();
    let traits = [
        (backend.name != address).then(|| backend.name.clone()),
        (backend.weight != 1).then(|| format!("weight {}", backend.weight)),
        backend.backup.then(|| "backup".to_owned()),
    ];
    let traits: Vec<_> = traits.into_iter().flatten().collect();
    let state = match backend.health {
        Some(BackendState::Ready) if backend.drained => "draining (healthy)".to_owned(),
        Some(_) if backend.drained && backend.state == BackendState::Draining => "draining (unhealthy)".to_owned(),
        _ => backend.state.as_str().to_owned(),
    };
    let tone = match backend.state {
        BackendState::Ready if backend.spared.is_some() => Tone::Warning,
        BackendState::Ready => Tone::Good,
        BackendState::Unknown => Tone::Neutral,
        BackendState::Draining => Tone::Warning,
        BackendState::Unready | BackendState::Unreachable => Tone::Bad,
    };
    let mut cells = vec![
        text(&if traits.is_empty() { address } else { format!("{address} ({})", traits.join(", ")) }),
        OverviewCell::State(tone, state),
        text(&short_duration(backend.since_seconds)),
    ];
    cells.extend(versions.then(|| text(backend.version.as_deref().unwrap_or("-"))));
    cells.extend(identity.then(|| match backend.front_proxy {
        Some(FrontProxyState::Accepted) => text("accepted"),
        Some(FrontProxyState::Refused) => OverviewCell::State(Tone::Bad, "refused".to_owned()),
        Some(FrontProxyState::Pending) | None => text("not checked yet"),
    }));
    cells.push(OverviewCell::Count(backend.requests));
    let open = [backend.in_flight, backend.watches, backend.streams, backend.tunnels, backend.connections];
    cells.extend(open.map(|count| OverviewCell::Count(count as u64)));
    let remark = match backend.state {
        BackendState::Ready => backend.spared.as_ref().map(|why| clean(&format!("spared new work: {why}"))),
        _ => (!backend.reason.is_empty()).then(|| clean(&backend.reason)),
    };
    OverviewRow { cells, remark }
}

/// The whole process's traffic, in a line.
pub(crate) fn rates(total: &TrafficReport) -> String {
    let mut rates = vec![(total.requests_per_second, " requests"), (total.bytes_per_second, " bytes")];
    rates.extend((total.throttled_per_second > 0.0).then_some((total.throttled_per_second, " answered 429")));
    rates.extend((total.connections_per_second > 0.0).then_some((total.connections_per_second, " new connections")));
    let rates: Vec<_> = rates.into_iter().map(|(rate, unit)| figure(rate) + unit).collect();
    format!("each second: {}", rates.join(", "))
}

/// Has the columns for requests, for passthrough, or for both: whichever the clients need.
pub(crate) fn clients(top: &TopReport) -> OverviewTable {
    type Column = (&'static str, bool, fn(&TrafficReport) -> f64);
    let passes = |client: &ClientReport| client.load.connections > 0 || client.load.connections_per_second > 0.0;
    let passthrough = top.clients.iter().any(passes);
    let requests = !passthrough || top.clients.iter().any(|client| client.mostly.is_some());
    let columns: [Column; _] = [
        ("req/s", requests, |load| load.requests_per_second),
        ("bytes/s", true, |load| load.bytes_per_second),
        ("busy", requests, |load| load.backend_seconds_per_second),
        ("wait", requests, |load| load.waiting_seconds_per_second),
        ("429/s", requests, |load| load.throttled_per_second),
        ("watch", requests, |load| load.watches.into()),
        ("exec", requests, |load| load.tunnels.into()),
        ("conns", passthrough, |load| load.connections.into()),
        ("new/s", passthrough, |load| load.connections_per_second),
    ];
    let shown = || columns.iter().filter(|(_, is_shown, _)| *is_shown);
    let has_faded = |load| shown().all(|(.., read)| figure(read(load)) == "0");
    let rows = top.clients.iter().filter(|client| client.load.streams > 0 || !has_faded(&client.load)).map(|client| {
        let who = text(client.who.as_deref().unwrap_or("(a user: see admin.show_users)"));
        let figures = shown().map(|(.., read)| OverviewCell::Figure(read(&client.load)));
        OverviewRow { cells: [who].into_iter().chain(figures).collect(), remark: habits(client) }
    });
    OverviewTable {
        title: "Heaviest clients".to_owned(),
        columns: ["who"].into_iter().chain(shown().map(|(name, ..)| *name)).collect(),
        rows: rows.collect(),
        note: requests.then_some("Busy: requests at the backends at once. Wait: requests held in apilb at once."),
    }
}

/// For `apilb streams`.
pub(crate) fn pod_streams(streams: &[PodStreamReport]) -> OverviewTable {
    let row = |stream: &PodStreamReport| {
        let request = &stream.request;
        let acting = request.impersonated.as_ref().map(|user| format!(" as {user}")).unwrap_or_default();
        let ports = request.ports.iter().map(u16::to_string);
        let target: Vec<_> = request.container.iter().chain(&request.program).cloned().chain(ports).collect();
        let texts = [
            stream.id.to_string(),
            request.kind.as_str().to_owned(),
            format!("{}{acting}", stream.who),
            stream.client.ip().to_string(),
            format!("{}/{}", request.namespace, request.pod),
            target.join(" "),
            stream.backend.to_string(),
            short_duration(stream.age_seconds),
            short_duration(stream.idle_seconds),
        ];
        let bytes = [stream.bytes_from_client, stream.bytes_to_client].map(|bytes| OverviewCell::Figure(bytes as f64));
        OverviewRow { cells: texts.iter().map(|each| text(each)).chain(bytes).collect(), remark: None }
    };
    OverviewTable {
        title: counted(streams.len() as u64, "open stream"),
        columns: vec!["id", "kind", "who", "from", "pod", "target", "backend", "age", "idle", "bytes in", "bytes out"],
        rows: streams.iter().map(row).collect(),
        note: None,
    }
}

fn habits(client: &ClientReport) -> Option<String> {
    let origin = match client.last_address {
        Some(address) if client.addresses == 1 => address.to_string(),
        _ => format!("{} address{}", client.addresses, if client.addresses == 1 { "" } else { "es" }),
    };
    let agent = client.user_agent.as_ref().map(|agent| format!(", with {agent}")).unwrap_or_default();
    Some(clean(&format!("mostly {}, from {origin}{agent}", client.mostly.as_ref()?)))
}

fn listener(listener: &ListenerReport, now: SystemTime) -> OverviewTable {
    let addresses: Vec<_> = listener.addresses.iter().map(ToString::to_string).collect();
    let rows = listener.names.iter().map(|row| {
        let mode = if row.mode == Mode::Terminate { "terminate" } else { "passthrough" };
        let mut cells = vec![text(row.name.as_deref().unwrap_or("(other or none)")), text(mode), text(&row.pool)];
        cells.extend(match &row.certificate {
            Some(certificate) => [text(&certificate.subject), text(&certificate.issuer), days_left(certificate, now)],
            None => [text("(the backend's)"), text("-"), text("-")],
        });
        OverviewRow { cells, remark: None }
    });
    OverviewTable {
        title: clean(&format!("Listener {} on {}", listener.name, addresses.join(", "))),
        columns: vec!["name", "mode", "pool", "certificate", "issuer", "ends in"],
        rows: rows.collect(),
        note: None,
    }
}

fn certificates(certificates: &[CertificateInfo], now: SystemTime) -> OverviewTable {
    let rows = certificates.iter().map(|certificate| {
        let file = certificate.file.as_ref().map_or("-".into(), |file| file.to_string_lossy());
        OverviewRow { cells: vec![text(&file), text(&certificate.subject), days_left(certificate, now)], remark: None }
    });
    OverviewTable {
        title: "Certificates".to_owned(),
        columns: vec!["file", "subject", "ends in"],
        rows: rows.collect(),
        note: None,
    }
}

fn revocation_lists(lists: &[CrlInfo], now: SystemTime) -> OverviewTable {
    let rows = lists.iter().map(|list| {
        let due = match list.next_update.map(|due| due.duration_since(now)) {
            Some(Ok(left)) => text(&short_duration(left.as_secs())),
            Some(Err(_)) => OverviewCell::State(Tone::Warning, "overdue".to_owned()),
            None => text("-"),
        };
        let cells = vec![text(&list.file), text(&list.issuer), OverviewCell::Count(list.revoked as u64), due];
        OverviewRow { cells, remark: None }
    });
    let columns = vec!["file", "issuer", "revoked", "next update in"];
    OverviewTable { title: "Revocation lists".to_owned(), columns, rows: rows.collect(), note: None }
}

fn drains(drains: &[Drain], now: SystemTime) -> OverviewTable {
    let rows = drains.iter().map(|drain| OverviewRow {
        cells: vec![text(&format!("{}/{}", drain.pool, drain.backend)), text(&moment(drain.since, now))],
        remark: drain.restored.then(|| match drain.yielding {
            true => "from before a restart; it yields now, since no other backend is ready".to_owned(),
            false => "from before a restart, so it would yield if no other backend were ready".to_owned(),
        }),
    });
    let columns = vec!["backend", "since"];
    OverviewTable { title: "Drained by command".to_owned(), columns, rows: rows.collect(), note: None }
}

fn moment(time: SystemTime, now: SystemTime) -> String {
    let age = short_duration(now.duration_since(time).unwrap_or_default().as_secs());
    format!("{} ({age} ago)", humantime::format_rfc3339_seconds(time))
}

/// Of a long list, the rules that were given by command or have hit somebody.
fn blocks(status: &StatusReport, now: SystemTime) -> OverviewTable {
    let all = &status.blocks;
    let mut rules: Vec<_> = all.iter().collect();
    rules.sort_by_key(|rule| (!rule.is_commanded(), rule.hits.clients.is_empty()));
    let rows = rules.into_iter().take(MAX_SHOWN_RULES).map(|rule| {
        let unless = if rule.unless_from.is_empty() {
            String::new()
        } else {
            format!(" unless from {}", List(&rule.unless_from))
        };
        let ends = match rule.until {
            Some(until) => {
                format!("in {}", short_duration(until.duration_since(now).unwrap_or_default().as_secs()))
            }
            None if rule.is_commanded() && status.state_file.is_none() => "at a restart".to_owned(),
            None => "never".to_owned(),
        };
        let origin = match &rule.pool {
            None => "command".to_owned(),
            Some(pool) if rule.is_commanded() => format!("command, for pool {pool}"),
            Some(pool) => format!("pools.{pool}"),
        };
        let since = rule.since.map_or("-".to_owned(), |since| moment(since, now));
        let mut cells = vec![text(&format!("{}{unless}", rule.who)), text(&origin), text(&since), text(&ends)];
        cells.extend([rule.hits.refused, rule.hits.ended].map(OverviewCell::Count));
        let clients = rule
            .hits
            .clients
            .iter()
            .map(|client| format!("{} from {}", client.who.as_deref().unwrap_or("a client"), client.address));
        let clients: Vec<_> = clients.collect();
        OverviewRow { cells, remark: (!clients.is_empty()).then(|| clean(&format!("hit {}", List(&clients)))) }
    });
    let title = match all.len() {
        ..=MAX_SHOWN_RULES => "Blocked".to_owned(),
        count => format!("Blocked ({MAX_SHOWN_RULES} of {count} rules; the JSON has all)"),
    };
    OverviewTable {
        title,
        columns: vec!["who", "given by", "since", "ends", "refused", "streams ended"],
        rows: rows.collect(),
        note: None,
    }
}

fn days_left(certificate: &CertificateInfo, now: SystemTime) -> OverviewCell {
    let days = counted(certificate.days_left(now).unsigned_abs(), "day");
    match certificate.expiry_warning(now) {
        _ if certificate.not_after < now => OverviewCell::State(Tone::Bad, "expired".to_owned()),
        Some(_) => OverviewCell::State(Tone::Warning, days),
        None => OverviewCell::Text(days),
    }
}

fn failure(RecentFailure { failure, count, last }: &RecentFailure, now: SystemTime) -> FailureSummary {
    let name = failure.sni.as_ref().map(|sni| format!(", for {sni}")).unwrap_or_default();
    let ago = short_duration(now.duration_since(*last).unwrap_or_default().as_secs());
    FailureSummary {
        cause: failure.cause.as_str(),
        circumstances: clean(&format!(
            "{} side{name}, {}, last {ago} ago",
            failure.side.as_str(),
            counted(*count, "time")
        )),
        message: clean(&failure.message),
        fix: clean(&failure.fix),
    }
}

/// Formats a duration in its two largest units.
fn short_duration(seconds: u64) -> String {
    match (seconds / 86_400, seconds / 3600 % 24, seconds / 60 % 60, seconds % 60) {
        (0, 0, 0, seconds) => format!("{seconds}s"),
        (0, 0, minutes, seconds) => format!("{minutes}m {seconds}s"),
        (0, hours, minutes, _) => format!("{hours}h {minutes}m"),
        (days, hours, ..) => format!("{days}d {hours}h"),
    }
}

/// In at most four characters.
fn figure(value: f64) -> String {
    let units = [(1e9, "G"), (1e6, "M"), (1e3, "k")];
    let (size, unit) = units.into_iter().find(|(size, _)| value >= size * 0.9995).unwrap_or((1.0, ""));
    let digits = format!("{:.*}", usize::from(value / size < 9.95), value / size);
    format!("{}{unit}", digits.trim_end_matches(".0"))
}

fn counted(count: u64, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

fn text(text: &str) -> OverviewCell {
    OverviewCell::Text(clean(text))
}

fn clean(text: &str) -> String {
    printable(text, MAX_TEXT_LENGTH)
}

impl OverviewCell {
    pub(crate) fn is_number(&self) -> bool {
        matches!(self, Self::Count(_) | Self::Figure(_))
    }
}

impl std::fmt::Display for OverviewCell {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Text(text) | Self::State(_, text) => f.write_str(text),
            Self::Count(count) => write!(f, "{count}"),
            Self::Figure(value) => f.write_str(&figure(*value)),
        }
    }
}
