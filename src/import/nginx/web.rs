//! An `http` server: a proxy for the whole API, or a health port.

use super::access::AccessDirectives;
use super::health::{self, answer};
use super::pool::{self, ProxyPass};
use super::role::{self, ListenSide, ProxySettings, ServerRole};
use super::{NginxImport, Scope};
use crate::import::directive::Directive;
use crate::import::notes::{NoteKind, texts};
use crate::import::source::ImportError;

pub(crate) fn role<'a>(
    scope: &Scope<'a>,
    front: ListenSide,
    cx: &mut NginxImport,
) -> Result<ServerRole<'a>, ImportError> {
    let server = scope.innermost();
    let locations: Vec<_> = server.tree().into_iter().filter(|directive| directive.name == "location").collect();
    // A `return` comes before any `proxy_pass`.
    let proxies = |location: &&Directive| pass(location).is_some() && answer(location).is_none();
    let whole = server.named("location").filter(proxies).find(|location| is_whole(location));
    match whole.or_else(|| locations.iter().copied().find(proxies)) {
        Some(main) if answer(server).is_none() => proxy(&scope.with(main), &locations, front, cx),
        _ if front.tls => Ok(ServerRole::Unsupported("it proxies nothing")),
        _ => Ok(health::port(scope, &locations, cx.notes)),
    }
}

fn proxy<'a>(
    scope: &Scope<'a>,
    locations: &[&'a Directive],
    front: ListenSide,
    cx: &mut NginxImport,
) -> Result<ServerRole<'a>, ImportError> {
    let main = scope.innermost().take();
    let Some(at) = scope.take("proxy_pass") else { return Ok(ServerRole::Unsupported("it proxies nothing")) };
    let url = pool::substitute(scope, at.value()?);
    let Some((tls, target, path)) = split_url(&url) else {
        return if url.starts_with('$') {
            Ok(ServerRole::Unsupported(pool::BY_VARIABLE))
        } else {
            Err(at.error("`proxy_pass` in a location needs http:// or https://"))
        };
    };
    if tls != front.tls {
        return Ok(ServerRole::Unsupported(texts::NOT_TLS_ON_BOTH_SIDES));
    }
    let pool = match pool::add(scope, &ProxyPass { at, target, front, http: true }, cx)? {
        Ok(pool) => pool,
        Err(why) => return Ok(ServerRole::Unsupported(why)),
    };
    let is_by_prefix = note_stripped_prefix(main, path, cx);
    if !is_by_prefix {
        if !is_whole(main) {
            cx.notes.add(NoteKind::Restriction, main, "only some paths were proxied; apilb proxies them all");
        }
        if !keeps_path(main, path) {
            cx.notes.add(NoteKind::Restriction, at, texts::REWRITE);
        }
    }
    role::process_settings(scope, cx)?;

    let access = AccessDirectives::read(scope, cx.notes);
    let mut same = vec![scope.clone()];
    let mut live_paths = Vec::new();
    for other in locations.iter().filter(|other| !std::ptr::eq(**other, main)) {
        let pass = pass(other).filter(|_| answer(other).is_none());
        let url = pass.map(|pass| pool::substitute(scope, pass.arg(0))).unwrap_or_default();
        let path = split_url(&url).filter(|url| (url.0, url.1) == (tls, target)).map(|url| url.2);
        if let (Some(pass), Some(path)) = (pass, path)
            && (note_stripped_prefix(other, path, cx) || keeps_path(other, path))
        {
            if !other.is_handled() {
                cx.notes.not_needed("location");
            }
            other.take();
            pass.take();
            let own = scope.of_location(other);
            if AccessDirectives::read(&own, cx.notes).clients != access.clients {
                let text = "these paths were open to other clients than the rest; apilb's `allow` covers all paths";
                cx.notes.add(NoteKind::Restriction, other, text);
            }
            same.push(own);
        } else if tls && let Some(paths) = health::live_paths(other, locations, cx.notes) {
            if !access.clients.is_all() {
                cx.notes.add(NoteKind::Changed, other, texts::HEALTH_BEHIND_RULES);
            }
            live_paths.extend(paths);
        } else if let (Some(pass), Some("/healthz" | "/livez" | "/readyz")) = (pass, path)
            && let Some(paths) = health::paths(other).filter(|_| tls && !hides_api(other))
        {
            let text =
                "this asked a backend's health; apilb answers 200 itself, and /readyz of [health_port] asks them";
            cx.notes.add(NoteKind::Changed, other, text);
            pass.take();
            live_paths.extend(paths);
        } else if let (Some(pass), Some(_)) = (pass, path) {
            let kind = if hides_api(other) { NoteKind::Restriction } else { NoteKind::LeftOut };
            cx.notes.add(
                kind,
                other,
                "nginx sent these paths to the backends under another; apilb passes paths unchanged",
            );
            pass.take();
        } else if is_by_prefix && pass.is_some() {
            let text = "this path chose other backends, and apilb routes by name alone, so its clients would reach this \
                        pool with their credentials; give each cluster a name or a port of its own";
            cx.notes.add(NoteKind::Restriction, other, text);
        } else if is_by_prefix && !within_prefix(other, main) {
            // The API was below the prefix, so this location hid none of it.
            cx.notes.leave_out(other, "apilb sends every path to the pool");
        } else if is_by_prefix || hides_api(other) || is_whole(other) {
            cx.notes.add(NoteKind::Restriction, other, "it kept these paths from the backends; apilb proxies them all");
        } else {
            cx.notes.add(NoteKind::LeftOut, other, "apilb sends every path to the pool");
            pass.inspect(|pass| pass.take_tree());
        }
    }
    if tls {
        known_faults(&same, at, cx)
    } else {
        cx.notes.add(NoteKind::Changed, at, "plain HTTP is relayed as TCP, and gains no forwarding headers")
    }
    Ok(ServerRole::Proxy(ProxySettings { pool, access, live_paths, ..ProxySettings::default() }))
}

/// Whether `path`, the URI of a location's `proxy_pass`, leaves a request's path as it is.
fn keeps_path(location: &Directive, path: &str) -> bool {
    matches!(path, "" | "$request_uri" | "$uri$is_args$args") || location.args.last().is_some_and(|own| own == path)
}

/// Reports a location that served the whole API below a prefix, by its `proxy_pass` or a `rewrite`, and returns whether
/// it is one.
fn note_stripped_prefix(location: &Directive, path: &str, cx: &mut NginxImport) -> bool {
    let Some(prefix) = prefix(location).filter(|prefix| !prefix.is_empty()) else { return false };
    let strips = |rewrite: &&Directive| {
        let rest = rewrite.arg(0).trim_start_matches('^').trim_end_matches('$').strip_prefix(prefix);
        matches!((rest, rewrite.arg(1)), (Some("/(.*)" | "/?(.*)"), "/$1") | (Some("(/.*)"), "$1"))
            && rewrite.arg(2) == "break"
    };
    if location.named("rewrite").find(strips).map(Directive::take).is_none() && path != "/" {
        return false;
    }
    let text = format!(
        "nginx stripped `{prefix}/` from each path, and apilb passes paths unchanged: remove `{prefix}` from the server \
         URL of every kubeconfig, or its requests get 404"
    );
    cx.notes.add(NoteKind::NeedsFix, location, text);
    true
}

/// The path of a location that matches by prefix, without a final slash.
fn prefix(location: &Directive) -> Option<&str> {
    match location.words()[1..] {
        [path] | ["^~", path] if path.starts_with('/') => Some(path.trim_end_matches('/')),
        _ => None,
    }
}

/// Whether `other` can catch a path below the prefix of `main`.
fn within_prefix(other: &Directive, main: &Directive) -> bool {
    let pattern = other.args.concat();
    pattern.starts_with('~') || prefix(main).is_some_and(|prefix| pattern.contains(&format!("{prefix}/")))
}

/// `scopes` are the locations that lead to the apiservers, the main one first.
fn known_faults(scopes: &[Scope], at: &Directive, cx: &mut NginxImport) {
    let modern = |scope: &Scope| scope.all("proxy_http_version").iter().any(|version| version.arg(0) != "1.0");
    if !scopes.iter().any(modern) {
        let text = "without `proxy_http_version 1.1`, all but the newest nginx speak HTTP/1.0 to the apiserver, and \
                    exec fails with \"missing upgrade headers in request\"; apilb upgrades over HTTP/1.1";
        cx.notes.add(NoteKind::Improved, at, text);
    }
    let sets = |scope: &Scope, name: &str| {
        scope.all("proxy_set_header").iter().any(|set| set.arg(0).eq_ignore_ascii_case(name) && !set.arg(1).is_empty())
    };
    if !scopes.iter().any(|scope| sets(scope, "Upgrade") && sets(scope, "Connection")) {
        let text = "the Upgrade and Connection headers were not passed on, so exec, attach and port-forward failed";
        cx.notes.add(NoteKind::Improved, at, text);
    }
    if scopes[0].all("proxy_read_timeout").is_empty() {
        let text = "by default, `proxy_read_timeout` cut an exec or a watch that was quiet for 60s; apilb does not";
        cx.notes.add(NoteKind::Improved, at, text);
    }
}

/// Whether the URL is https, its host, and what follows the host.
fn split_url(url: &str) -> Option<(bool, &str, &str)> {
    let (scheme, rest) = url.split_once("://")?;
    let end = rest.find('/').or_else(|| rest.find("$request_uri")).or_else(|| rest.find("$uri")).unwrap_or(rest.len());
    ["http", "https"].contains(&scheme).then(|| (scheme == "https", &rest[..end], &rest[end..]))
}

fn is_whole(location: &Directive) -> bool {
    matches!(location.words()[1..], ["/"] | ["^~", "/"] | ["~" | "~*", "/" | "^/" | ".*" | "^/.*" | "^/(.*)$"])
}

/// Whether a location can catch a path that an apiserver serves. Objects have any name, so any regex can.
fn hides_api(location: &Directive) -> bool {
    const ROOTS: &str = "/api /openapi /openid /.well-known/openid-configuration /version /healthz /livez /readyz \
                         /metrics /debug /logs /configz /flagz /statusz";
    let pattern = location.args.concat();
    let mut roots = ROOTS.split_whitespace();
    if let Some(path) = pattern.strip_prefix('=') {
        return roots.any(|root| path.starts_with(root));
    }
    let prefix = pattern.trim_start_matches("^~");
    pattern.starts_with('~') || roots.any(|root| prefix.starts_with(root) || root.starts_with(prefix))
}

fn pass(location: &Directive) -> Option<&Directive> {
    location.named("proxy_pass").next()
}
