//! A `stream` server: one destination, or a `map` from the name in the ClientHello to several.

use super::access::AccessDirectives;
use super::names::{host_patterns, unroutable};
use super::pool::{self, ProxyPass};
use super::role::{self, ListenSide, ProxySettings, ServerRole};
use super::{NginxImport, Scope};
use crate::import::directive::Directive;
use crate::import::notes::{NoteKind, texts};
use crate::import::plan::covers;
use crate::import::source::ImportError;

const NEVER_NAMED: &str = "this never matched: `$ssl_preread_server_name` needs `ssl_preread on` and a `listen` \
                           without `ssl`, and `$ssl_server_name` one with it";

pub(crate) fn role<'a>(
    scope: &Scope<'a>,
    front: ListenSide,
    cx: &mut NginxImport,
) -> Result<ServerRole<'a>, ImportError> {
    let Some(pass) = scope.take("proxy_pass") else { return Ok(ServerRole::Unsupported("it proxies nothing")) };
    if front.tls != scope.is_on("proxy_ssl") {
        return Ok(ServerRole::Unsupported(texts::NOT_TLS_ON_BOTH_SIDES));
    }
    let target = pool::substitute(scope, pass.value()?);
    let by_name = |map: &&Directive| {
        matches!(map.arg(0), "$ssl_preread_server_name" | "$ssl_server_name")
            && map.arg(1) == target.replace(['{', '}'], "")
    };
    let mut role = match scope.0[0].named("map").find(by_name) {
        Some(map) => mapped(scope, map, front, cx)?,
        None => match pool::add(scope, &ProxyPass { at: pass, target: &target, front, http: false }, cx)? {
            Ok(pool) => ServerRole::Proxy(ProxySettings { pool, ..ProxySettings::default() }),
            Err(why) => ServerRole::Unsupported(why),
        },
    };
    if let ServerRole::Proxy(proxy) = &mut role {
        proxy.access = AccessDirectives::read(scope, cx.notes);
        role::process_settings(scope, cx)?;
        if scope.all("proxy_timeout").is_empty() {
            let text = "by default, `proxy_timeout` cut an exec or a watch that was quiet for 10m; apilb does not";
            cx.notes.add(NoteKind::Improved, pass, text);
        }
    }
    Ok(role)
}

fn mapped<'a>(
    scope: &Scope<'a>,
    map: &Directive,
    front: ListenSide,
    cx: &mut NginxImport,
) -> Result<ServerRole<'a>, ImportError> {
    let wildcards = map.take().named("hostnames").next().is_some();
    let prereads = scope.is_on("ssl_preread") && !front.tls;
    let sees_names = if map.arg(0) == "$ssl_server_name" { front.tls } else { prereads };
    let (mut default, mut nameless) = (None, None);
    let mut routes: Vec<(String, Option<usize>)> = Vec::new();
    let default_target = map.named("default").next().map(|default| default.arg(0));
    let has_default = default_target.is_some_and(|target| pool::exists(scope, target));
    // nginx tries names and wildcards before any regular expression, and those in the file's order.
    let (regexes, plain): (Vec<_>, Vec<_>) = map.children().iter().partition(|entry| entry.name.starts_with('~'));
    for entry in plain.into_iter().chain(regexes) {
        let key = entry.take().name.as_str();
        if matches!(key, "hostnames" | "volatile") && entry.args.is_empty() {
            continue;
        }
        let names = match key {
            "default" | "" => Some(Vec::new()),
            _ if !sees_names => {
                cx.notes.add(NoteKind::LeftOut, entry, NEVER_NAMED);
                continue;
            }
            _ if key.starts_with(['*', '.']) && !wildcards => {
                cx.notes.add(NoteKind::LeftOut, entry, "without `hostnames` in the map, this never matched");
                continue;
            }
            _ => host_patterns(key),
        };
        let destination = ProxyPass { at: entry, target: entry.value()?, front, http: false };
        let Some(names) = names else {
            // With no default such a name is now refused, which lets nobody in.
            let is_harmless = !has_default || default_target == Some(destination.target);
            cx.notes.add(if is_harmless { NoteKind::LeftOut } else { NoteKind::Restriction }, entry, unroutable(key));
            continue;
        };
        let added = pool::add(scope, &destination, cx)?;
        if let Err(why) = added
            && why != pool::NO_BACKEND
        {
            cx.notes.add(NoteKind::LeftOut, entry, format!("{why}, so apilb refuses these clients"));
        }
        match key {
            "default" => default = added.ok(),
            "" => nameless = Some((entry, added.ok())),
            _ => {
                for name in names {
                    if !key.starts_with('~') || !routes.iter().any(|(earlier, _)| covers(earlier, &name)) {
                        routes.push((name, added.ok()));
                    }
                }
            }
        }
    }
    // A client that gives no name has no route, so it decides what the listener does with other names.
    let other_names = default.or(nameless.and_then(|(_, pool)| pool));
    let Some(pool) = other_names.or(routes.iter().find_map(|(_, pool)| *pool)) else {
        return Ok(ServerRole::Unsupported("its map leads to no backend"));
    };
    if let Some((entry, _)) = nameless.filter(|(_, pool)| *pool != default) {
        let text =
            "apilb treats a client that gives no name and one whose name is not listed alike: both reach the pool";
        cx.notes.add(NoteKind::Restriction, entry, text);
    }
    let refuses_other_names = other_names.is_none();
    Ok(ServerRole::Proxy(ProxySettings { pool, routes, refuses_other_names, ..ProxySettings::default() }))
}
