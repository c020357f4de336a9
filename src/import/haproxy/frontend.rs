//! A `frontend` or `listen` section: listeners with routes by name, or a health port.

use super::backend::{self, Front};
use super::bind::Bind;
use super::{Context, Proxy, condition, identity};
use crate::import::directive::Directive;
use crate::import::notes::{Kind, say};
use crate::import::plan::{Listener, covers};
use crate::import::source::Error;

/// Where a frontend sends connections.
struct Routing<'a> {
    default: Option<&'a Proxy<'a>>,
    by_name: Vec<Rule<'a, Vec<String>>>,
    /// Rules that ask something that apilb cannot.
    other: Vec<Rule<'a, ()>>,
}

struct Rule<'a, T> {
    line: &'a Directive,
    when: T,
    backend: &'a Proxy<'a>,
}

/// Returns the sockets that HAProxy listened on and apilb will not.
pub fn translate<'a>(proxy: &'a Proxy<'a>, cx: &mut Context<'a>) -> Result<Vec<Bind<'a>>, Error> {
    if proxy.is_disabled() {
        leave_out(proxy, "it is disabled", cx);
        return Ok(Vec::new());
    }
    let mut binds = Vec::new();
    for line in proxy.section.named("bind") {
        binds.extend(Bind::read(line, cx)?);
    }
    if binds.is_empty() {
        // It can still be another frontend's backend.
        return Ok(Vec::new());
    }
    let routing = routing(proxy, cx)?;
    let candidates =
        routing.by_name.iter().map(|rule| rule.backend).chain(routing.other.iter().map(|rule| rule.backend));
    let Some(main) = routing.default.into_iter().chain(candidates).next() else {
        let imported = health_port(proxy, &binds, cx)?;
        binds.retain(|bind| bind.tls || !imported);
        return Ok(binds);
    };

    let count = binds.len();
    let mut refused = Vec::new();
    for bind in binds {
        match listener(proxy, &bind, main, &routing, cx)? {
            Ok(listener) => cx.plan.add_listener(listener, bind.line, cx.notes),
            Err(why) => refused.push((bind, why)),
        }
    }
    if refused.len() == count {
        leave_out(proxy, refused[0].1, cx);
        return Ok(refused.into_iter().map(|(bind, _)| bind).collect());
    }
    refused.iter().for_each(|(bind, why)| cx.notes.add(Kind::LeftOut, bind.line, *why));
    if routing.default.is_none() {
        let text = format!("it has no default backend: {}", say::OTHER_NAMES);
        cx.notes.add(Kind::Restriction, proxy.section, text);
    }
    proxy.section.take();
    Ok(refused.into_iter().map(|(bind, _)| bind).collect())
}

fn routing<'a>(proxy: &'a Proxy<'a>, cx: &mut Context<'a>) -> Result<Routing<'a>, Error> {
    let has_servers = |proxy: &&Proxy| proxy.section.children().iter().any(backend::is_server);
    let mut routing = Routing { default: Some(proxy), by_name: Vec::new(), other: Vec::new() };
    if let Some(line) = proxy.lines.take(&["default_backend"]) {
        routing.default = Some(cx.backend(line.value()?, line)?);
    }
    let mut rules = proxy.lines.all(&["use_backend"]).into_iter();
    // A backend whose name is computed is left to the last sweep.
    for line in rules.by_ref().filter(|line| !line.arg(0).contains('%')) {
        let backend = cx.backend(line.arg(0), line)?;
        match &line.take().words()[2..] {
            [] | ["if", "TRUE"] => {
                routing.default = Some(backend);
                break;
            }
            _ if !has_servers(&backend) => {
                cx.notes.add(Kind::Restriction, line, format!("its backend has no servers; {}", say::RULE));
            }
            condition => match condition::names(condition, proxy, cx) {
                Some(names) => routing.by_name.push(Rule { line, when: names, backend }),
                None => routing.other.push(Rule { line, when: (), backend }),
            },
        }
    }
    rules.for_each(|line| cx.notes.add(Kind::LeftOut, line, "an earlier rule takes every connection"));
    routing.default = routing.default.filter(has_servers);
    Ok(routing)
}

/// The listener for one `bind`, or the reason why apilb cannot have one.
fn listener<'a>(
    proxy: &'a Proxy<'a>,
    bind: &Bind,
    main: &'a Proxy<'a>,
    routing: &Routing<'a>,
    cx: &mut Context<'a>,
) -> Result<Result<Listener, &'static str>, Error> {
    // One set of servers is often split over backends that differ in how they connect. apilb makes that choice itself.
    let (twins, strangers): (Vec<_>, Vec<_>) =
        routing.other.iter().partition(|rule| routing.default.is_some() && backend::same_servers(main, rule.backend));
    let front = Front { proxy, tls: bind.tls, addresses: &bind.addresses, client_ca: bind.client_ca(cx) };
    let pool = match backend::add(main, &twins.iter().map(|rule| rule.backend).collect::<Vec<_>>(), &front, cx)? {
        Ok(pool) => pool,
        Err(why) => return Ok(Err(why)),
    };
    let mut listener = Listener { pool, ..bind.listener(cx)? };
    for rule in twins {
        let text = format!("it has the same servers as `{}`, so the two are one pool", main.name());
        let condition = &rule.line.words()[2..];
        let difference = if condition::asks_address(condition, proxy) {
            Some(say::BY_ADDRESS)
        } else if rule.backend.is_disabled() || backend::idle(main, &front)? != backend::idle(rule.backend, &front)? {
            Some("they differ in which servers take traffic")
        } else if identity::names_user(rule.backend) && !identity::holds_for_all(condition, proxy) {
            Some("this rule may pass on only some certificates, and apilb passes on all")
        } else {
            None
        };
        match difference {
            Some(why) => cx.notes.add(Kind::Restriction, rule.line, format!("{text}; {why}")),
            None => cx.notes.add(Kind::Changed, rule.line, text),
        }
    }
    for rule in strangers {
        let text = "apilb routes by exact or `*.` names alone, so what this rule sorted out all goes to one pool";
        cx.notes.add(Kind::Restriction, rule.line, text);
    }
    for rule in &routing.by_name {
        let added = match proxy.is_http() && !bind.tls {
            true => Err("apilb routes by SNI, which plain HTTP lacks"),
            false => backend::add(rule.backend, &[], &front, cx)?,
        };
        match added {
            Err(why) => cx.notes.add(Kind::Restriction, rule.line, format!("{why}; these names now reach the pool")),
            Ok(pool) => {
                // HAProxy takes the first rule that matches, and apilb the most exact.
                let earlier = listener.routes.clone();
                let reachable = rule.when.iter().filter(|name| !earlier.iter().any(|(before, _)| covers(before, name)));
                reachable.for_each(|name| listener.add_route(name.clone(), pool));
            }
        }
    }
    for line in proxy.lines.all(&["tcp-request", "connection", "expect-proxy", "layer4"]) {
        if let Some(networks) = condition::networks(&line.words()[4..], proxy, cx) {
            line.take();
            listener.proxy_protocol_from.extend(networks);
        }
    }
    Ok(Ok(listener))
}

/// Whether it is one, and so is imported.
fn health_port(proxy: &Proxy, binds: &[Bind], cx: &mut Context) -> Result<bool, Error> {
    let lines = &proxy.lines;
    let monitor = lines.take(&["monitor-uri"]);
    let mut statistics = lines.all(&["stats"]);
    statistics.extend(lines.all(&["http-request", "use-service", "prometheus-exporter"]));
    let answers = lines.all(&["http-request", "return", "status", "200"]);
    if monitor.is_none() && statistics.is_empty() && answers.is_empty() {
        leave_out(proxy, "it leads to no server that apilb can find, and is no health port", cx);
        return Ok(false);
    }
    if binds.iter().all(|bind| bind.tls) {
        leave_out(proxy, "apilb's admin port speaks plain HTTP alone", cx);
        return Ok(false);
    }
    for bind in binds {
        if bind.tls {
            cx.notes.add(Kind::LeftOut, bind.line, "apilb's admin port speaks plain HTTP alone");
            continue;
        }
        if !bind.listener(cx)?.proxy_protocol_from.is_empty() {
            cx.notes.add(Kind::LeftOut, bind.line, "`accept-proxy`: the admin port takes no PROXY header");
        }
        cx.plan.add_admin(&bind.addresses, bind.line, cx.notes);
    }
    if let Some(monitor) = monitor {
        cx.plan.add_live_path(monitor.value()?, monitor, cx.notes);
    }
    for answer in answers {
        match answer.words()[..] {
            [.., "if", "{", "path" | "path_beg", path, "}"] => cx.plan.add_live_path(path, answer, cx.notes),
            ref words if words.contains(&"if") || words.contains(&"unless") => {}
            _ => cx.plan.add_live_path("/", answer, cx.notes),
        }
    }
    // What guards the statistics is left for the last sweep, which reports it.
    for line in statistics.into_iter().filter(|line| !matches!(line.arg(0), "auth" | "http-request" | "scope")) {
        match line.arg(0) {
            "uri" | "enable" | "use-service" => cx.notes.add(Kind::Changed, line, say::STATISTICS),
            "admin" => cx.notes.add(Kind::LeftOut, line, "the admin port changes nothing; see `apilb drain`"),
            _ => cx.notes.moot(&format!("stats {}", line.take().arg(0))),
        }
    }
    proxy.section.take();
    Ok(true)
}

/// A `listen` section whose ports are left out can still be another frontend's backend, and then its rules count.
fn leave_out(proxy: &Proxy, why: &str, cx: &mut Context) {
    let mut lines = cx.proxies.iter().flat_map(|other| &other.lines.0);
    let named =
        lines.any(|line| matches!(&*line.name, "use_backend" | "default_backend") && line.arg(0) == proxy.name());
    match named && proxy.section.name == "listen" {
        true => cx.notes.add(Kind::LeftOut, proxy.section, format!("{why}, so its own ports are not imported")),
        false => cx.notes.leave_out(proxy.section, why),
    }
}
