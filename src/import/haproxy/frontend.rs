//! A `frontend` or `listen` section: listeners with routes by name, or a health port.

use super::access::{self, RequestRules};
use super::backend::{self, FrontendSide};
use super::bind::Bind;
use super::condition::{self, Condition, Facts, NamePattern};
use super::{HaproxyImport, ProxySection, health, identity};
use crate::config::PoolKind;
use crate::import::address_set::AddressSet;
use crate::import::directive::Directive;
use crate::import::notes::{NoteKind, Translated, texts};
use crate::import::plan::{PlannedListener, PlannedRoute};
use crate::import::source::ImportError;

/// Where a frontend sends connections.
struct BackendRules<'a> {
    default: Option<&'a ProxySection<'a>>,
    by_name: Vec<ConditionalRule<'a, Vec<NamePattern>>>,
    /// Rules whose condition apilb cannot test.
    other: Vec<ConditionalRule<'a, ()>>,
    /// Who is sent to any server.
    clients: AddressSet,
}

impl<'a> BackendRules<'a> {
    /// The backends that could be the listener's pool, the default first.
    fn candidates(&self) -> impl Iterator<Item = &'a ProxySection<'a>> {
        let ruled = self.by_name.iter().map(|rule| rule.backend).chain(self.other.iter().map(|rule| rule.backend));
        self.default.into_iter().chain(ruled).filter(|backend| has_servers(backend))
    }
}

/// A backend that became a pool, with the rules that it has of its own.
struct RuledPool<'a> {
    pool: usize,
    rules: RequestRules<'a>,
}

struct ConditionalRule<'a, T> {
    line: &'a Directive,
    when: T,
    backend: &'a ProxySection<'a>,
}

/// Returns the sockets that HAProxy listened on and apilb will not.
pub(crate) fn translate<'a>(
    proxy: &'a ProxySection<'a>,
    cx: &mut HaproxyImport<'a>,
) -> Result<Vec<Bind<'a>>, ImportError> {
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
    if routing.candidates().next().is_none() {
        match health::port(proxy, &mut binds, cx)? {
            Ok(()) => routing
                .by_name
                .iter()
                .for_each(|rule| cx.notes.add(NoteKind::LeftOut, rule.line, "its backend has no servers")),
            Err(why) => leave_out(proxy, why, cx),
        }
        return Ok(binds);
    }

    let count = binds.len();
    let mut refused = Vec::new();
    for bind in binds {
        match listener(proxy, &bind, &routing, cx)? {
            Ok(listener) => cx.plan.add_listener(listener, bind.line, cx.notes),
            Err(why) => refused.push((bind, why)),
        }
    }
    if refused.len() == count {
        leave_out(proxy, refused[0].1, cx);
        return Ok(refused.into_iter().map(|(bind, _)| bind).collect());
    }
    refused.iter().for_each(|(bind, why)| cx.notes.add(NoteKind::LeftOut, bind.line, *why));
    proxy.section.take();
    Ok(refused.into_iter().map(|(bind, _)| bind).collect())
}

fn routing<'a>(proxy: &'a ProxySection<'a>, cx: &mut HaproxyImport<'a>) -> Result<BackendRules<'a>, ImportError> {
    let mut routing =
        BackendRules { default: Some(proxy), by_name: Vec::new(), other: Vec::new(), clients: AddressSet::all() };
    if let Some(line) = proxy.lines.take(&["default_backend"]) {
        routing.default = Some(cx.backend(line.value()?, line)?);
    }
    if let Some((backend, clients)) = allow_list(proxy, routing.default, cx)? {
        return Ok(BackendRules { default: Some(backend), clients, ..routing });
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
            condition => match Condition::read(condition, proxy, cx).names() {
                Some(names) => routing.by_name.push(ConditionalRule { line, when: names, backend }),
                None if !has_servers(backend) => {
                    cx.notes.add(NoteKind::Restriction, line, format!("its backend has no servers; {}", texts::RULE));
                }
                None => routing.other.push(ConditionalRule { line, when: (), backend }),
            },
        }
    }
    rules.for_each(|line| cx.notes.add(NoteKind::LeftOut, line, "an earlier rule takes every connection"));
    routing.default = routing.default.filter(|backend| has_servers(backend));
    Ok(routing)
}

fn has_servers(proxy: &ProxySection) -> bool {
    proxy.section.children().iter().any(backend::is_server)
}

/// Reads `use_backend` rules that choose by address between one backend and no server: the backend, and who gets it.
fn allow_list<'a>(
    proxy: &'a ProxySection<'a>,
    default: Option<&'a ProxySection<'a>>,
    cx: &HaproxyImport<'a>,
) -> Result<Option<(&'a ProxySection<'a>, AddressSet)>, ImportError> {
    let lines = proxy.lines.all(&["use_backend"]);
    let facts = Facts { source_replaced: access::replaces_source(proxy), ..Facts::ADDRESS };
    let mut rules = Vec::new();
    for line in &lines {
        let holds = Condition::read(line.words().get(2..).unwrap_or_default(), proxy, cx).holds_for(facts);
        if line.arg(0).contains('%') || !holds.is_exact() {
            return Ok(None);
        }
        rules.push((holds.surely, cx.backend(line.arg(0), line)?));
    }
    let mut served = rules.iter().map(|(_, backend)| *backend).chain(default).filter(|backend| has_servers(backend));
    let Some(only) = served.next().filter(|first| served.all(|other| std::ptr::eq(*first, other))) else {
        return Ok(None);
    };
    lines.into_iter().for_each(Directive::take_tree);
    let verdicts = rules.iter().map(|(set, backend)| (set, has_servers(backend)));
    Ok(Some((only, AddressSet::first_match(verdicts, default.is_some_and(has_servers)))))
}

/// The listener for one `bind`, or the reason why apilb cannot have one.
fn listener<'a>(
    proxy: &'a ProxySection<'a>,
    bind: &Bind,
    routing: &BackendRules<'a>,
    cx: &mut HaproxyImport<'a>,
) -> Result<Translated<PlannedListener>, ImportError> {
    let front = FrontendSide {
        proxy,
        tls: bind.tls,
        addresses: &bind.addresses,
        client_ca: bind.client_ca(cx),
        crl: bind.crl(cx),
    };
    let is_default = |backend: &ProxySection| routing.default.is_some_and(|default| std::ptr::eq(default, backend));
    // One set of servers is often split over backends that differ in how they connect. apilb makes that choice itself.
    let is_twin =
        |main: &ProxySection, rule: &ConditionalRule<()>| is_default(main) && backend::same_servers(main, rule.backend);
    let (mut chosen, mut first_refusal) = (None, None);
    for main in routing.candidates() {
        let twins: Vec<_> = routing.other.iter().filter(|rule| is_twin(main, rule)).map(|rule| rule.backend).collect();
        match backend::add(main, &twins, &front, cx)? {
            Ok(pool) => {
                chosen = Some((main, pool));
                break;
            }
            Err(why) => _ = first_refusal.get_or_insert(why),
        }
    }
    let Some((main, pool)) = chosen else { return Ok(Err(first_refusal.unwrap_or("it leads to no server"))) };
    if let (Some(_), Some(why)) = (routing.default, first_refusal) {
        cx.notes.add(NoteKind::LeftOut, proxy.section, format!("its default backend: {why}"));
    }
    let (equivalents, strangers): (Vec<_>, Vec<_>) = routing.other.iter().partition(|rule| is_twin(main, rule));
    let is_plain_http = proxy.is_http() && !bind.tls;
    let refuses_other_names = !is_default(main) && strangers.is_empty() && !is_plain_http;
    if !is_default(main) && !refuses_other_names {
        cx.notes.add(
            NoteKind::Restriction,
            proxy.section,
            format!("it has no default backend: {}", texts::OTHER_NAMES),
        );
    }
    let mut listener = PlannedListener { pool, ..bind.listener(cx)? };
    for rule in &equivalents {
        let text = format!("it has the same servers as `{}`, so the two are one pool", main.name());
        let condition = &rule.line.words()[2..];
        let difference = if condition::asks_address(condition, proxy) {
            Some(texts::BY_ADDRESS)
        } else if rule.backend.is_disabled() || backend::idle(main, &front)? != backend::idle(rule.backend, &front)? {
            Some("they differ in which servers take traffic")
        } else if identity::names_user(rule.backend) && !identity::holds_for_all(condition, proxy) {
            Some("this rule may pass on only some certificates, and apilb passes on all")
        } else {
            None
        };
        match difference {
            Some(why) => cx.notes.add(NoteKind::Restriction, rule.line, format!("{text}; {why}")),
            None => cx.notes.add(NoteKind::Changed, rule.line, text),
        }
    }
    for rule in strangers {
        let text = "apilb routes by exact or `*.` names alone, so what this rule sorted out all goes to one pool";
        cx.notes.add(NoteKind::Restriction, rule.line, text);
    }
    let mut routed = Vec::new();
    for rule in &routing.by_name {
        if !Condition::read(&rule.line.words()[2..], proxy, cx).sees_names(bind.tls) {
            let text = "this never matched: `req.ssl_sni` needs a `bind` without `ssl`, and `ssl_fc_sni` one with it";
            cx.notes.add(NoteKind::LeftOut, rule.line, text);
            continue;
        }
        if is_plain_http {
            let text = "apilb routes by SNI, which plain HTTP lacks; these names now reach the pool";
            cx.notes.add(NoteKind::Restriction, rule.line, text);
            continue;
        }
        let added = backend::add(rule.backend, &[], &front, cx)?;
        if let Err(why) = added {
            cx.notes.add(NoteKind::LeftOut, rule.line, format!("{why}, so apilb refuses these names"));
        }
        routed.push((
            &rule.when[..],
            added.ok().map(|pool| RuledPool { pool, rules: RequestRules::read(rule.backend, cx) }),
        ));
    }
    let default = RuledPool { pool, rules: RequestRules::read(main, cx) };
    let own = RequestRules::read(proxy, cx);
    let everywhere = own.take_proxy_header(&mut listener, cx.notes).intersection(&routing.clients);
    let admitted = |name: &str, to: &RuledPool, cx: &mut HaproxyImport| {
        // apilb takes nothing but TLS for an apiserver.
        let speaks_tls = !name.is_empty() || cx.plan.pools[to.pool].1.kind == PoolKind::Apiserver;
        let facts =
            Facts { name: Some(name), terminated: bind.tls, client_hello: speaks_tls && !bind.tls, ..Facts::ADDRESS };
        let frontend = everywhere.intersection(&own.clients(facts, cx.notes));
        frontend.intersection(&to.rules.backend_clients(&own, facts, cx.notes))
    };
    let fallback = (!refuses_other_names).then_some(&default);
    listener.clients = fallback.map_or(AddressSet::none(), |to| admitted("", to, cx));
    let destinations = routed.iter().filter_map(|(_, to)| to.as_ref()).chain([&default]);
    let tested = own.tested_names().chain(destinations.flat_map(|to| to.rules.tested_names()));
    for NamePattern { name, .. } in routed.iter().flat_map(|(names, _)| *names).chain(tested) {
        // HAProxy takes the first rule that matches, and apilb the most exact.
        let first = routed.iter().find(|(names, _)| names.iter().any(|pattern| pattern.matches(name)));
        listener.add_route(match first.map_or(fallback, |(_, to)| to.as_ref()) {
            Some(to) => PlannedRoute { name: name.clone(), pool: to.pool, clients: admitted(name, to, cx) },
            None => PlannedRoute::refused(name.clone(), pool),
        });
    }
    if bind.tls && proxy.is_http() {
        health::add_live_paths(proxy, &mut listener, cx.notes);
    }
    for rule in equivalents {
        let twin = RuledPool { pool, rules: RequestRules::read(rule.backend, cx) };
        let names = default.rules.tested_names().chain(twin.rules.tested_names()).map(|pattern| pattern.name.as_str());
        if names.chain([""]).any(|name| admitted(name, &twin, cx) != admitted(name, &default, cx)) {
            let text = format!("its backend and `{}` become one pool, but let in different clients", main.name());
            cx.notes.add(NoteKind::Restriction, rule.line, text);
        }
    }
    Ok(Ok(listener))
}

/// A `listen` section whose ports are left out can still be another frontend's backend, and then its rules count.
fn leave_out(proxy: &ProxySection, why: &str, cx: &mut HaproxyImport) {
    let mut lines = cx.proxies.iter().flat_map(|other| &other.lines.0);
    let named =
        lines.any(|line| matches!(&*line.name, "use_backend" | "default_backend") && line.arg(0) == proxy.name());
    if named && proxy.section.name == "listen" {
        cx.notes.add(NoteKind::LeftOut, proxy.section, format!("{why}, so its own ports are not imported"))
    } else {
        cx.notes.leave_out(proxy.section, why)
    }
}
