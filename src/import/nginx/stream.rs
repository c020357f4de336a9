//! A `stream` server: one destination, or a `map` from the name in the ClientHello to several.

use super::pool::{self, Destination};
use super::server::{self, Front, Job, Proxy};
use super::{Context, Scope};
use crate::import::directive::Directive;
use crate::import::notes::{Kind, say};
use crate::import::source::Error;

pub fn job(scope: &Scope, front: Front, cx: &mut Context) -> Result<Job, Error> {
    let Some(pass) = scope.take("proxy_pass") else { return Ok(Job::Beyond("it proxies nothing")) };
    if front.tls != scope.is_on("proxy_ssl") {
        return Ok(Job::Beyond(say::NOT_TLS_ON_BOTH_SIDES));
    }
    let target = pool::substitute(scope, pass.value()?);
    let by_name = |map: &&Directive| {
        matches!(map.arg(0), "$ssl_preread_server_name" | "$ssl_server_name")
            && map.arg(1) == target.replace(['{', '}'], "")
    };
    let job = match scope.0[0].named("map").find(by_name) {
        Some(map) => mapped(scope, map, front, cx)?,
        None => match pool::add(scope, &Destination { at: pass, target: &target, front, http: false }, cx)? {
            Ok(pool) => Job::Proxy(Proxy { pool, ..Proxy::default() }),
            Err(why) => Job::Beyond(why),
        },
    };
    if let Job::Proxy(_) = job {
        server::process_settings(scope, cx)?;
        if scope.all("proxy_timeout").is_empty() {
            let text = "by default, `proxy_timeout` cut an exec or a watch that was quiet for 10m; apilb does not";
            cx.notes.add(Kind::Better, pass, text);
        }
    }
    Ok(job)
}

fn mapped(scope: &Scope, map: &Directive, front: Front, cx: &mut Context) -> Result<Job, Error> {
    let wildcards = map.take().named("hostnames").next().is_some();
    let sees_names = front.tls || scope.is_on("ssl_preread");
    let (mut default, mut nameless) = (None, None);
    let mut routes = Vec::new();
    for entry in map.children() {
        let key = entry.take().name.as_str();
        if matches!(key, "hostnames" | "volatile") && entry.args.is_empty() {
            continue;
        }
        let names = match key {
            "default" | "" => Some(Vec::new()),
            _ if !sees_names => {
                cx.notes.add(Kind::LeftOut, entry, "without `ssl_preread on`, this never matched");
                continue;
            }
            _ if key.starts_with(['*', '.']) && !wildcards => {
                cx.notes.add(Kind::LeftOut, entry, "without `hostnames` in the map, this never matched");
                continue;
            }
            _ => server::host_patterns(key),
        };
        let destination = Destination { at: entry, target: entry.value()?, front, http: false };
        let added = match names {
            Some(_) => pool::add(scope, &destination, cx)?,
            None if pool::exists(scope, destination.target) => {
                let as_default = map.named("default").any(|default| default.arg(0) == destination.target);
                let kind = if as_default { Kind::LeftOut } else { Kind::Restriction };
                cx.notes.add(kind, entry, server::unroutable(key));
                continue;
            }
            None => Err("it names no backend"),
        };
        match (added, key) {
            (Ok(pool), "default") => default = Some(pool),
            (Ok(pool), "") => nameless = Some((entry, pool)),
            (Ok(pool), _) => routes.extend(names.into_iter().flatten().map(|name| (name, pool))),
            (Err(_), "default") => {}
            (Err(why), _) => {
                cx.notes.add(Kind::Restriction, entry, format!("{why}; apilb sends this name to the listener's pool"));
            }
        }
    }
    let Some(pool) = default.or(nameless.map(|(_, pool)| pool)).or(routes.first().map(|(_, pool)| *pool)) else {
        return Ok(Job::Beyond("its map leads to no backend"));
    };
    if default.is_none() {
        cx.notes.add(Kind::Restriction, map, say::OTHER_NAMES);
    }
    if let Some((entry, _)) = nameless.filter(|(_, other)| *other != pool) {
        cx.notes.add(Kind::Restriction, entry, "apilb sends a client that gives no name to the listener's pool");
    }
    Ok(Job::Proxy(Proxy { pool, routes, ..Proxy::default() }))
}
