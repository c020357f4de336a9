//! Health checks and statistics, on a port of their own or beside the API.

use super::access::RequestRules;
use super::bind::Bind;
use super::condition::Facts;
use super::{HaproxyImport, ProxySection};
use crate::import::directive::Directive;
use crate::import::notes::{NoteKind, Notes, Translated, listed, texts};
use crate::import::plan::PlannedListener;
use crate::import::source::ImportError;
use crate::import::status_port::{Statistics, StatusPort, live_path, note_answer};

const PLAIN_ALONE: &str = "apilb's health and admin ports speak plain HTTP alone";

/// Imports a section that only serves health checks or statistics. `binds` keep the addresses that are no longer served.
pub(crate) fn port(
    proxy: &ProxySection,
    binds: &mut [Bind],
    cx: &mut HaproxyImport,
) -> Result<Translated<()>, ImportError> {
    let lines = &proxy.lines;
    let has_monitor = !lines.all(&["monitor-uri"]).is_empty();
    let mut statistics = lines.all(&["stats"]);
    statistics.extend(lines.all(&["http-request", "use-service", "prometheus-exporter"]));
    if !has_monitor && statistics.is_empty() && !lines.0.iter().any(|line| is_success(line)) {
        return Ok(Err("it leads to no server that apilb can find, and is no health port"));
    }
    if binds.iter().all(|bind| bind.tls) {
        return Ok(Err(PLAIN_ALONE));
    }
    let rules = RequestRules::read(proxy, cx);
    let peers = rules.peers(cx.notes);
    let connected = peers.intersection(&rules.tcp_clients(Facts::ADDRESS, cx.notes));
    // `monitor-uri` answers before any `http-request` rule runs, and a `return` before the later ones.
    let requests = lines.all(&["http-request"]);
    let (earlier, later) = requests.split_at(requests.iter().rposition(|line| is_success(line)).unwrap_or(0));
    let rejects = |line: &&&Directive| listed("deny reject tarpit silent-drop", line.arg(0));
    let is_ruled = earlier.iter().any(|line| rejects(&line));
    let admitted = if is_ruled || !statistics.is_empty() {
        peers.intersection(&rules.clients(Facts::ADDRESS, cx.notes))
    } else {
        later.iter().filter(rejects).filter(|line| is_own(proxy, line)).for_each(|line| line.take_tree());
        connected.clone()
    };
    let port = StatusPort {
        live_paths: live_paths(proxy, true, cx.notes),
        clients: if is_ruled && !has_monitor { admitted.clone() } else { connected },
        statistics: (!statistics.is_empty())
            .then(|| if has_password(proxy) { Statistics::Password } else { Statistics::For(admitted) }),
    };
    for bind in binds {
        if bind.tls {
            cx.notes.add(NoteKind::LeftOut, bind.line, PLAIN_ALONE);
            continue;
        }
        if bind.listener(cx)?.require_proxy_protocol {
            port.note_proxy_header(bind.line, cx.notes);
        }
        bind.addresses.retain(|address| !cx.plan.status.add(*address, &port, bind.line, cx.notes));
    }
    if !statistics.is_empty() {
        requests.iter().filter(|line| line.arg(0) == "auth" && is_own(proxy, line)).for_each(|line| line.take_tree());
    }
    for line in statistics {
        match line.arg(0) {
            "uri" | "enable" | "use-service" => cx.notes.add(NoteKind::Changed, line, texts::STATISTICS),
            "auth" | "http-request" | "scope" => {
                cx.notes.add(NoteKind::LeftOut, line, "the admin pages have no password")
            }
            "admin" => cx.notes.add(NoteKind::LeftOut, line, "the admin port changes nothing; see `apilb drain`"),
            _ => cx.notes.not_needed(&format!("stats {}", line.take().arg(0))),
        }
    }
    proxy.section.take();
    Ok(Ok(()))
}

/// Keeps the health checks that a frontend answers beside the API.
pub(crate) fn add_live_paths(proxy: &ProxySection, listener: &mut PlannedListener, notes: &mut Notes) {
    live_paths(proxy, false, notes).iter().for_each(|path| listener.add_live_path(path));
    if let Some(monitor) = proxy.lines.all(&["monitor-uri"]).last().filter(|_| !listener.clients.is_all()) {
        notes.add(NoteKind::Changed, monitor, "this path now answers only the clients that the listener lets in");
    }
}

/// The paths of `monitor-uri` and `http-request return`. A rule that apilb cannot follow is left for the last sweep.
fn live_paths(proxy: &ProxySection, is_health_port: bool, notes: &mut Notes) -> Vec<String> {
    let monitor = proxy.lines.all(&["monitor-uri"]).pop();
    let mut paths: Vec<_> = monitor.and_then(|line| live_path(line.arg(0), false)).into_iter().collect();
    if !paths.is_empty() {
        proxy.lines.take(&["monitor-uri"]);
    }
    for line in proxy.lines.0.iter().filter(|line| is_success(line)) {
        let words = line.words();
        let (answer, condition) =
            words.split_at(words.iter().position(|word| listed("if unless", word)).unwrap_or(words.len()));
        let tests: Vec<Vec<&str>> = match condition {
            [] if is_health_port => vec![vec!["path_beg", "/"]],
            ["if", "{", test @ .., "}"] => vec![test.to_vec()],
            ["if", name] => proxy.lines.all(&["acl", name]).iter().map(|acl| acl.words()[2..].to_vec()).collect(),
            _ => continue,
        };
        let matched = |test: &Vec<&str>| match test[..] {
            ["path_beg", ref paths @ ..] | ["path", "-m", "beg", ref paths @ ..] => {
                paths.iter().map(|path| live_path(path, true)).collect::<Option<Vec<_>>>()
            }
            ["path", ref paths @ ..] => paths.iter().map(|path| live_path(path, false)).collect(),
            _ => None,
        };
        if let Some(found) = tests.iter().map(matched).collect::<Option<Vec<_>>>().filter(|found| !found.is_empty()) {
            let body = answer.windows(2).find(|pair| listed("string lf-string file lf-file", pair[0]));
            note_answer(line.take(), line.arg(2), body.map_or("", |pair| pair[1]), notes);
            paths.extend(found.concat());
        }
    }
    paths
}

fn is_success(line: &Directive) -> bool {
    matches!(line.words()[..], ["http-request", "return", "status", "200" | "204", ..])
}

/// An inherited line may guard another section too, so only a section's own count as dealt with.
fn is_own(proxy: &ProxySection, line: &Directive) -> bool {
    proxy.section.children().iter().any(|own| std::ptr::eq(own, line))
}

/// Whether the statistics page has a guard of its own, or the section asks for a password.
fn has_password(proxy: &ProxySection) -> bool {
    let guards = [["stats", "auth"], ["stats", "http-request"], ["stats", "scope"], ["http-request", "auth"]];
    guards.iter().any(|words| !proxy.lines.all(words).is_empty())
}
