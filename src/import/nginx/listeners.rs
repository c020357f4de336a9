//! nginx chooses among the servers of one address by name; so does a listener.

use std::net::SocketAddr;

use super::NginxImport;
use super::role::{ProxySettings, ServerRole};
use super::server::{Listen, ServerBlock};
use crate::import::address_set::AddressSet;
use crate::import::notes::{NoteKind, Notes, texts};
use crate::import::plan::{PlannedListener, PlannedRoute};

/// Adds a listener, or a health or admin port, for each address of the servers.
pub(crate) fn add(servers: &[ServerBlock], cx: &mut NginxImport) {
    let mut addresses: Vec<(SocketAddr, Vec<(&ServerBlock, &Listen)>)> = Vec::new();
    for server in servers {
        for listen in &server.listens {
            for address in &listen.addresses {
                match addresses.iter_mut().find(|(known, _)| known == address) {
                    Some((_, sharers)) => sharers.push((server, listen)),
                    None => addresses.push((*address, vec![(server, listen)])),
                }
            }
        }
    }
    let mut left_out = Vec::new();
    for (address, mut sharers) in addresses {
        sharers.sort_by_key(|(_, listen)| !listen.default);
        let first = sharers.iter().find_map(|(server, listen)| Some((server.proxy()?, listen.at)));
        if let Some((proxy, at)) = first {
            let listener = listener(address, proxy, &sharers, cx);
            cx.plan.add_listener(listener, at, cx.notes);
            continue;
        }
        let mut is_served = false;
        for (server, listen) in &sharers {
            if let ServerRole::Status(port) = &server.role {
                if listen.proxy_protocol {
                    port.note_proxy_header(listen.at, cx.notes);
                }
                is_served |= cx.plan.status.add(address, port, listen.at, cx.notes);
            }
        }
        if !is_served {
            left_out.push((address, sharers[0].1.at));
        }
    }
    for (address, at) in left_out {
        cx.plan.note_left_out(address, at, cx.notes);
    }
}

/// `sharers` has nginx's default server first, and `default` is the first of them that proxies.
fn listener(
    address: SocketAddr,
    default: &ProxySettings,
    sharers: &[(&ServerBlock, &Listen)],
    cx: &mut NginxImport,
) -> PlannedListener {
    let mut listener = PlannedListener { addresses: vec![address], pool: default.pool, ..PlannedListener::default() };
    listener.forwarded_for_from.clone_from(&default.forwarded_for_from);
    listener.require_proxy_protocol = sharers.iter().any(|(_, listen)| listen.proxy_protocol);
    // Without `set_real_ip_from`, nginx judges the peer. apilb can do that by taking the header from those peers alone.
    let judges_peers = listener.require_proxy_protocol && default.proxy_protocol_from.is_empty();
    let mut proxies = sharers.iter().filter_map(|(server, _)| server.proxy());
    let same_rules = proxies.all(|proxy| proxy.access.clients == default.access.clients);
    let by_trust = judges_peers && same_rules && !default.access.clients.is_empty();
    if by_trust {
        listener.proxy_protocol_from = default.access.clients.networks();
    } else if judges_peers {
        listener.proxy_protocol_from = AddressSet::all().networks();
    } else if listener.require_proxy_protocol {
        listener.proxy_protocol_from.clone_from(&default.proxy_protocol_from);
        let text = "nginx also served peers outside `set_real_ip_from`, under their own address; apilb turns them away";
        cx.notes.add(NoteKind::Changed, sharers[0].1.at, text);
    }
    let takes_header = listener.require_proxy_protocol;
    let clients = |proxy: &ProxySettings, notes: &mut Notes| {
        let why = if proxy.address_from_http_header {
            "it judged an address from an HTTP header, and apilb's `allow` and `deny` judge the connection's"
        } else if takes_header && proxy.proxy_protocol_from != default.proxy_protocol_from {
            "the servers of this port trust different peers' PROXY headers, and a listener has one list"
        } else if by_trust {
            return AddressSet::all();
        } else if judges_peers {
            texts::BY_PEER
        } else {
            return proxy.access.clients.clone();
        };
        proxy.access.give_up(why, notes);
        AddressSet::all()
    };
    listener.clients = clients(default, cx.notes);
    listener.tls13_only = default.tls13_only;
    let sees_sni = sharers[0].0.sees_sni;
    for (index, (server, _)) in sharers.iter().enumerate() {
        let Some(proxy) = server.proxy() else {
            refuse_names(&mut listener, server, sees_sni, index == 0, cx.notes);
            continue;
        };
        let clients = clients(proxy, cx.notes);
        if (proxy.pool, &clients) != (default.pool, &listener.clients) && !sees_sni {
            if server.stream {
                cx.notes.add(NoteKind::LeftOut, server.at, "without `ssl_preread on` its names never matched");
            } else {
                let text =
                    format!("apilb routes by SNI, so on {address} its plain HTTP is treated as the default server's");
                cx.notes.add(NoteKind::Restriction, server.at, text);
            }
            continue;
        }
        if server.names.has_address && (proxy.pool, &clients) != (default.pool, &listener.clients) {
            let text =
                "a client that dials an address sends no SNI, so it now gets the default server's pool and rules";
            cx.notes.add(NoteKind::Restriction, server.at, text);
        }
        let own_pool = (!proxy.refuses_other_names).then_some(proxy.pool);
        let own_names = server.names.routable.iter().map(|name| (name.clone(), own_pool));
        for (name, pool) in proxy.routes.iter().cloned().chain(own_names) {
            listener.add_route(match pool {
                Some(pool) => PlannedRoute { name, pool, clients: clients.clone() },
                None => PlannedRoute::refused(name, default.pool),
            });
        }
        if let Some(files) = &proxy.certificate {
            listener.add_certificate(files.clone(), server.names.routable.clone());
        }
        if proxy.tls13_only != default.tls13_only {
            cx.notes.add(NoteKind::Changed, server.at, "a port has one `min_tls_version`: its default server's");
        }
        if proxy.live_paths != default.live_paths {
            cx.notes.add(NoteKind::Changed, server.at, "the health paths of a port's servers answer for all its names");
        }
        proxy.live_paths.iter().for_each(|path| listener.add_live_path(path));
    }
    let (first, _) = sharers[0];
    if first.proxy().is_none_or(|proxy| proxy.refuses_other_names) {
        let by_address = sharers.iter().any(|(server, _)| server.proxy().is_some() && server.names.has_address);
        if sees_sni && !by_address && listener.routes.iter().any(|route| !route.clients.is_empty()) {
            listener.clients = AddressSet::none();
        } else {
            let text = format!(
                "on {address} it kept other names from the backends, and apilb cannot tell their clients apart by SNI, \
                 so they now reach the pool"
            );
            cx.notes.add(NoteKind::Restriction, first.at, text);
        }
    }
    listener
}

/// Keeps the names of a server that is left out from reaching another server's pool.
fn refuse_names(
    listener: &mut PlannedListener,
    server: &ServerBlock,
    sees_sni: bool,
    is_default: bool,
    notes: &mut Notes,
) {
    let names = &server.names;
    if sees_sni {
        for name in &names.routable {
            listener.add_route(PlannedRoute::refused(name.clone(), listener.pool));
        }
    }
    let is_matched = names.unroutable.is_empty() && !names.has_address && (sees_sni || names.routable.is_empty());
    if !is_matched && !is_default {
        let kind = if server.restricts_access { NoteKind::Restriction } else { NoteKind::Changed };
        let address = listener.addresses[0];
        notes.add(
            kind,
            server.at,
            format!("on {address}, apilb cannot match all its names by SNI, so they reach the pool"),
        );
    } else if !names.routable.is_empty() && sees_sni {
        notes.add(NoteKind::Changed, server.at, format!("apilb refuses its names: {}", names.routable.join(", ")));
    }
}
