//! Locations that answer health checks or show statistics, on a port of their own or beside the API.

use super::Scope;
use super::access::{self, AccessDirectives};
use super::role::ServerRole;
use crate::import::address_set::AddressSet;
use crate::import::directive::Directive;
use crate::import::notes::{NoteKind, Notes, texts};
use crate::import::status_port::{Statistics, StatusPort, live_path, note_answer};

/// The role of a plain HTTP server that proxies nothing.
pub(crate) fn port<'a>(scope: &Scope<'a>, locations: &[&'a Directive], notes: &mut Notes) -> ServerRole<'a> {
    let server = scope.innermost();
    let mut port = StatusPort::default();
    // A server's own `return` answers before any location is chosen.
    if let Some(answer) = answer(server) {
        if success(server).is_none() {
            return ServerRole::Unsupported(NEITHER);
        }
        take_success(server, answer, notes);
        locations.iter().for_each(|location| notes.leave_out(location, "the server's `return` came first"));
        port.live_paths.push("/*".to_owned());
        return ServerRole::Status(port);
    }
    let shows_statistics = |location: &Directive| location.named("stub_status").next().is_some();
    if !locations.iter().any(|at| success(at).is_some() || shows_statistics(at)) {
        return ServerRole::Unsupported(NEITHER);
    }
    let mut pages = Vec::new();
    for location in locations {
        if let Some(paths) = live_paths(location, &[], notes) {
            port.live_paths.extend(paths);
        } else if shows_statistics(location) {
            notes.add(NoteKind::Changed, location, texts::STATISTICS);
            location.named("stub_status").for_each(Directive::take_tree);
            pages.push(scope.of_location(location));
        } else if success(location).is_some() {
            notes.leave_out(location, "apilb cannot match these paths: list those that are asked for in `live_paths`");
        } else if location.named("location").next().is_some() {
            notes.add(NoteKind::LeftOut, location, HEALTH_ALONE);
        } else {
            notes.leave_out(location, HEALTH_ALONE);
        }
    }
    port.statistics = statistics(server, &pages, notes);
    if pages.is_empty() {
        note_idle_rules(server, notes);
    }
    ServerRole::Status(port)
}

const NEITHER: &str = "it is neither a proxy nor a health port";
const HEALTH_ALONE: &str = "apilb serves no other pages on this port";

/// The `live_paths` for a location that answers with success, unless they would catch a path of one of `others`.
pub(crate) fn live_paths(location: &Directive, others: &[&Directive], notes: &mut Notes) -> Option<Vec<String>> {
    let (answer, paths) = (success(location)?, paths(location)?);
    let catches = |other: &&Directive| {
        let mut prefixes = paths.iter().filter_map(|path| path.strip_suffix('*'));
        success(other).is_none()
            && other.args.last().is_some_and(|theirs| prefixes.any(|prefix| prefix == "/" || theirs.contains(prefix)))
    };
    if others.iter().any(catches) {
        return None;
    }
    take_success(location.take(), answer, notes);
    Some(paths)
}

/// A block's `return`.
pub(crate) fn answer(block: &Directive) -> Option<&Directive> {
    block.named("return").next()
}

fn success(block: &Directive) -> Option<&Directive> {
    answer(block).filter(|answer| matches!(answer.arg(0), "200" | "204"))
}

fn take_success(block: &Directive, answer: &Directive, notes: &mut Notes) {
    note_answer(answer.take(), answer.arg(0), answer.arg(1), notes);
    note_idle_rules(block, notes);
}

fn note_idle_rules(block: &Directive, notes: &mut Notes) {
    for rule in block.children().iter().filter(|line| access::is_rule(line)) {
        notes.add(NoteKind::LeftOut, rule, "this never applied: nginx answers a `return` before it asks these rules");
    }
}

/// What a location matches, in the form of `live_paths`. A regular expression must be `^/a`, `^/a$` or `^/(a|b)$`.
pub(crate) fn paths(location: &Directive) -> Option<Vec<String>> {
    let pattern = location.args.concat();
    if let Some(path) = pattern.strip_prefix('=') {
        return Some(vec![live_path(path, false)?]);
    }
    let Some(regex) = pattern.strip_prefix('~') else {
        return Some(vec![live_path(pattern.trim_start_matches("^~"), true)?]);
    };
    let regex = regex.strip_prefix("^/")?;
    let (body, is_prefix) = regex.strip_suffix('$').map_or((regex, true), |body| (body, false));
    let group = body.strip_prefix('(').and_then(|rest| rest.strip_suffix(')'));
    let literal = |word: &str| {
        let is_literal = word.chars().all(|c| c.is_ascii_alphanumeric() || "/-_".contains(c));
        live_path(&format!("/{word}"), is_prefix).filter(|_| is_literal)
    };
    group
        .map_or(vec![body], |group| group.trim_start_matches("?:").split('|').collect())
        .into_iter()
        .map(literal)
        .collect()
}

/// Who could see `pages`, the locations with `stub_status`.
fn statistics(server: &Directive, pages: &[Scope], notes: &mut Notes) -> Option<Statistics> {
    if pages.iter().any(|page| page.all("auth_basic").iter().any(|auth| auth.arg(0) != "off")) {
        let guards = |line: &&Directive| access::is_rule(line) || line.name.starts_with("auth_basic");
        server.tree().into_iter().filter(guards).for_each(Directive::take_tree);
        return Some(Statistics::Password);
    }
    let clients = |page: &Scope| {
        let rules = AccessDirectives::read(page, notes);
        if !page.all("set_real_ip_from").is_empty() {
            rules.give_up("it judged an address from a header, and the admin port takes none", notes);
        }
        rules.clients
    };
    pages.iter().map(clients).reduce(|a, b| AddressSet::intersection(&a, &b)).map(Statistics::For)
}
