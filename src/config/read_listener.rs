//! Reads one table under `listeners`.

use std::collections::{HashMap, HashSet};
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use ipnet::{Ipv4Net, Ipv6Net};

use super::address::{self, APISERVER_PORT, InvalidValue};
use super::certificate_check::CertificateEntry;
use super::errors::quoted;
use super::live_paths::LivePaths;
use super::read_access::{address_filter, networks};
use super::read_pool::PoolEntry;
use super::table::Table;
use super::value::{Value, closest};
use super::{Listener, Mode, PoolKind, Route, certificate_check};
use crate::acl::{AddressFilter, ListenerFilters};
use crate::text::List;
use crate::tls::{CertificateSelector, MinVersion, NameMap, ServerTemplate};

const MODES: &[(&str, Mode)] = &[("terminate", Mode::Terminate), ("passthrough", Mode::Passthrough)];

/// The addresses that are taken so far, by port, each with its owner.
#[derive(Default)]
pub(crate) struct ClaimedAddresses(HashMap<u16, Vec<(SocketAddr, String)>>);

impl ClaimedAddresses {
    pub(crate) fn claim(&mut self, value: &Value<'_>, default_port: Option<u16>, owner: &str) -> Vec<SocketAddr> {
        if value.is_empty_list() {
            value.error("there is no address", "list at least one HOST:PORT");
        }
        let mut addresses = Vec::new();
        for (place, text) in value.words() {
            for ours in place.parsed(text, |text| address::listen_addresses(text, default_port)).unwrap_or_default() {
                let taken = self.0.entry(ours.port()).or_default();
                match taken.iter().find(|(theirs, _)| address::overlap(ours, *theirs)) {
                    Some((theirs, other)) => place.error(
                        format!("{ours} is already taken by {other}, as {theirs}"),
                        "give each its own port; one listener can serve several names, by routes",
                    ),
                    None if ours.port() != 0 => taken.push((ours, owner.to_owned())),
                    None => {}
                }
                addresses.push(ours);
            }
        }
        addresses
    }
}

pub(crate) fn listener(
    name: &str,
    value: &Value<'_>,
    pools: &mut [PoolEntry<'_>],
    claimed: &mut ClaimedAddresses,
) -> Option<Listener> {
    let table = Table::open(value)?;
    let address = table.require("address", "\"0.0.0.0:6443\"");
    let addresses = address.map(|value| claimed.claim(value, Some(APISERVER_PORT), &format!("listener {name}")));
    let addresses = addresses.unwrap_or_default();
    let proxy_protocol_from = networks(table.get("proxy_protocol_from"));
    let require_proxy_protocol = require_proxy_protocol(&table, !proxy_protocol_from.is_empty());
    let mut own_filter = address_filter(&table);
    let forwarded_for_from = networks(table.get("forwarded_for_from"));
    let live_paths = LivePaths::read(&table);
    let min_version = table.get("min_tls_version").and_then(min_version).unwrap_or_default();
    let served = certificates(&table);

    let mode = match table.get("mode") {
        None if !table.has("certificates") => Some(Mode::Passthrough),
        _ => table.require("mode", "\"terminate\" or \"passthrough\"").and_then(|value| value.one_of(MODES)),
    };
    let pool = match table.get("pool") {
        None if pools.len() <= 1 => pools.first().map(|_| 0),
        _ => table.require("pool", "\"NAME\"").and_then(|value| pool_index(value, pools)),
    };
    let default = mode.zip(pool).map(|(mode, pool)| Route { names: Vec::new(), mode, pool, trusted_by: None });
    let mut route_filters = Vec::new();
    let routes = routes(&table, mode, pool, pools, &mut route_filters);

    let strict_sni = strict_sni(&table, &mut own_filter, &mut route_filters);

    let read_routes = routes.iter().flatten().map(|(route, table)| (route, table));
    let mut terminates = mode == Some(Mode::Terminate);
    for (route, table) in default.iter().map(|route| (route, &table)).chain(read_routes) {
        use_pool(route, table, &addresses, pools);
        terminates |= route.mode == Mode::Terminate;
    }
    check_termination_keys(&table, terminates, served.as_ref().is_some_and(Vec::is_empty))?;

    let (default, served) = (default?, served?);
    let (routes, route_tables): (Vec<_>, Vec<_>) = routes.into_iter().collect::<Option<_>>()?;
    let mut route_names = NameMap::default();
    for (index, route) in routes.iter().enumerate() {
        route.names.iter().for_each(|name| route_names.insert(name, index));
    }
    let mut listener = Listener {
        name: name.into(),
        addresses,
        proxy_protocol_from,
        require_proxy_protocol,
        forwarded_for_from,
        filters: Arc::new(ListenerFilters::new(own_filter, route_filters, route_names.clone())),
        strict_sni,
        live_paths,
        default,
        routes,
        certificates: served.iter().map(|served| served.key_pair.clone()).collect(),
        route_names,
        selector: CertificateSelector::new(served.iter().map(|served| (&*served.key_pair.info, &*served.names))),
        templates: HashMap::new(),
    };
    listener.templates = templates(&listener, pools, min_version);
    certificate_check::check(&listener, &served, &route_tables);
    Some(listener)
}

fn check_termination_keys(table: &Table<'_>, terminates: bool, no_certificates: bool) -> Option<()> {
    if terminates && no_certificates {
        return table.at.fail(
            "this listener terminates TLS, and has no certificates",
            "add certificates = [{ cert = \"FILE.crt\", key = \"FILE.key\" }], or set mode = \"passthrough\"",
        );
    }
    if terminates {
        return Some(());
    }
    for value in ["certificates", "min_tls_version", "forwarded_for_from", "live_paths"]
        .into_iter()
        .filter_map(|key| table.get(key))
    {
        value.warn(
            "this has no effect, since the listener terminates no name",
            "remove it, or set mode = \"terminate\"",
        );
    }
    Some(())
}

/// `None` if any of them failed.
fn certificates<'a>(listener: &Table<'a>) -> Option<Vec<CertificateEntry<'a>>> {
    let mut listed = HashSet::new();
    let read = |value: &Value<'a>| {
        let table = Table::open(value)?;
        let names = table.get("names").map(|value| names(value, &mut listed, "certificate")).unwrap_or_default();
        Some(CertificateEntry { key_pair: table.key_pair()?, names, table })
    };
    let all: Vec<_> = listener.get("certificates").map(Value::list).unwrap_or_default().iter().map(read).collect();
    all.into_iter().collect()
}

fn routes<'a>(
    listener: &Table<'a>,
    mode: Option<Mode>,
    pool: Option<usize>,
    pools: &[PoolEntry<'_>],
    filters: &mut Vec<AddressFilter>,
) -> Vec<Option<(Route, Table<'a>)>> {
    let mut listed = HashSet::new();
    let read = |value: &Value<'a>| {
        let table = Table::open(value)?;
        let value = table.require("names", "[\"api-int.example.com\"]");
        let names = value.map(|value| names(value, &mut listed, "route")).unwrap_or_default();
        for address in names.iter().filter(|name| name.parse::<IpAddr>().is_ok()) {
            value?.error(
                format!("{address} is an address, and a client that dials one sends no name to route by"),
                "give that address a listener of its own",
            );
        }
        filters.push(address_filter(&table));
        let trusted_by = table.get("trusted_by").and_then(Value::roots);
        let mode = table.get("mode").map_or(mode, |value| value.one_of(MODES));
        let pool = table.get("pool").map_or(pool, |value| pool_index(value, pools));
        Some((Route { names, mode: mode?, pool: pool?, trusted_by }, table))
    };
    listener.get("routes").map(Value::list).unwrap_or_default().iter().map(read).collect()
}

fn names(value: &Value<'_>, listed: &mut HashSet<String>, owner: &str) -> Vec<String> {
    if value.is_empty_list() {
        value.error("there are no names", "list at least one");
    }
    let mut names = Vec::new();
    for (place, text) in value.words() {
        let Some(name) = place.parsed(text, address::served_name) else { continue };
        if !listed.insert(name.clone()) {
            place.error(format!("{name} is listed twice"), format!("leave it with one {owner}"));
        }
        names.push(name);
    }
    names
}

fn pool_index(value: &Value<'_>, pools: &[PoolEntry<'_>]) -> Option<usize> {
    let name = value.text()?;
    pools.iter().position(|entry| entry.name == name).or_else(|| {
        let names: Vec<_> =
            pools.iter().map(|entry| entry.name).filter(|name| !name.contains(char::is_control)).collect();
        let fix = match closest(name, names.iter().copied()) {
            Some(name) => format!("did you mean \"{name}\"?"),
            None => format!("add it under [pools], or use one that is there: {}", List(&names)),
        };
        value.fail(format!("no pool is named {}", quoted(name)), fix)
    })
}

fn use_pool(route: &Route, table: &Table<'_>, addresses: &[SocketAddr], pools: &mut [PoolEntry<'_>]) {
    let Some(read) = &mut pools[route.pool].read else { return };
    read.used = true;
    match (route.mode, read.pool.kind) {
        (Mode::Terminate, PoolKind::Tcp) => table.get("mode").unwrap_or(&table.at).error(
            format!("pool {} is of kind \"tcp\", which cannot be terminated", quoted(&read.pool.name)),
            "set mode = \"passthrough\"",
        ),
        (Mode::Terminate, PoolKind::Apiserver) => read.pool.terminated = true,
        (Mode::Passthrough, _) => read.passed_through = true,
    }
    for (backend, place) in read.pool.backends.iter().zip(&read.places) {
        if let Some(ours) = addresses.iter().find(|&&ours| backend.address.reaches(ours)) {
            place.error(
                format!("{} is the listener itself ({ours}), so connections would go round in a loop", backend.address),
                "listen on another port, such as 7443, or on an address that the backend does not use",
            );
        }
    }
}

fn templates(listener: &Listener, pools: &[PoolEntry<'_>], min_version: MinVersion) -> HashMap<usize, ServerTemplate> {
    let mut templates = HashMap::new();
    for route in listener.all_routes().filter(|route| route.mode == Mode::Terminate) {
        let client_ca = pools[route.pool].read.as_ref().and_then(|read| read.pool.client_ca.as_deref());
        templates.entry(route.pool).or_insert_with(|| ServerTemplate::new(client_ca, min_version));
    }
    templates
}

fn require_proxy_protocol(table: &Table<'_>, has_senders: bool) -> bool {
    let Some(value) = table.get("require_proxy_protocol") else { return false };
    let is_required = value.boolean().unwrap_or(false);
    if is_required && !has_senders {
        value.error(
            "no peer could connect, since none may send the header",
            "list the load balancers in proxy_protocol_from",
        );
    }
    is_required
}

/// With `strict_sni` the listener itself allows nobody, and each route that has no `allow` takes over the listener's.
fn strict_sni(table: &Table<'_>, own: &mut AddressFilter, routes: &mut [AddressFilter]) -> bool {
    let Some(value) = table.get("strict_sni").filter(|value| value.boolean() == Some(true)) else { return false };
    if routes.is_empty() {
        value.error("no client could connect, since no name has a route", "list the names under routes");
    }
    let everybody = || vec![Ipv4Net::default().into(), Ipv6Net::default().into()].into();
    let allowed = own.allow.replace(Vec::new().into()).unwrap_or_else(everybody);
    for route in routes {
        route.allow.get_or_insert_with(|| allowed.clone());
    }
    true
}

fn min_version(value: &Value<'_>) -> Option<MinVersion> {
    value.parsed(value.text()?, |text| match text.trim_start_matches(|c: char| c.is_ascii_alphabetic() || c == ' ') {
        "1.2" | "12" => Ok(MinVersion::Tls12),
        "1.3" | "13" => Ok(MinVersion::Tls13),
        _ => Err(InvalidValue { problem: "is not a version that apilb speaks", fix: "write \"1.2\" or \"1.3\"" }),
    })
}
