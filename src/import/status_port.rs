//! Ports that answer health checks or show statistics. They become apilb's health port, or its admin port.
//!
//! The admin pages show more than either tool's statistics, so a port gets them only on loopback, or where the old file
//! listed who may come.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use super::address::{drop_covered, includes};
use super::address_set::AddressSet;
use super::directive::Directive;
use super::notes::{NoteKind, Notes};

const ADMIN_PAGES: [&str; 3] = ["/", "/status", "/metrics"];

/// What one such port of the old file does.
#[derive(Default)]
pub(crate) struct StatusPort {
    /// The paths that answer with success, as `live_path` gives them.
    pub live_paths: Vec<String>,
    /// Who may ask for `live_paths`.
    pub clients: AddressSet,
    pub statistics: Option<Statistics>,
}

pub(crate) enum Statistics {
    For(AddressSet),
    Password,
}

/// The tables `[admin]` and `[health_port]`.
#[derive(Default)]
pub(crate) struct StatusPorts {
    pub admin: PlannedPort,
    pub health: PlannedPort,
}

#[derive(Default)]
pub(crate) struct PlannedPort {
    pub addresses: Vec<SocketAddr>,
    /// `None` until a port says who may use it.
    pub clients: Option<AddressSet>,
    pub live_paths: Vec<String>,
}

impl StatusPort {
    /// Reports that the port took a PROXY header.
    pub(crate) fn note_proxy_header(&self, at: &Directive, notes: &mut Notes) {
        let judged_clients = matches!(&self.statistics, Some(Statistics::For(clients)) if !clients.is_all());
        let kind = if judged_clients || !self.clients.is_all() { NoteKind::Restriction } else { NoteKind::NeedsFix };
        notes.add(
            kind,
            at,
            "apilb's health and admin ports take no PROXY header, so its senders must stop sending one",
        );
    }
}

impl StatusPorts {
    /// Returns whether `address` is still served.
    pub(crate) fn add(&mut self, address: SocketAddr, port: &StatusPort, at: &Directive, notes: &mut Notes) -> bool {
        let is_local = address.ip().is_loopback();
        let why_private = match &port.statistics {
            None => {
                self.health.add(address, Some(&port.clients), &port.live_paths, at, notes);
                return true;
            }
            Some(Statistics::For(clients)) if !port.live_paths.is_empty() && *clients != port.clients => {
                "its statistics were open to other clients than its health checks"
            }
            Some(Statistics::For(clients)) if is_local || !clients.is_all() => {
                self.add_admin(address, Some(clients), port, at, notes);
                return true;
            }
            Some(Statistics::For(_)) => "it was open to all, and apilb's admin pages also show clients' addresses",
            Some(Statistics::Password) => "its statistics had a password, and apilb's admin pages have none",
        };
        let loopback: IpAddr = if address.is_ipv4() { Ipv4Addr::LOCALHOST.into() } else { Ipv6Addr::LOCALHOST.into() };
        let fix = "to serve the status page and /metrics elsewhere, give [admin] an address and `allow`";
        if !port.live_paths.is_empty() {
            notes.add(NoteKind::Changed, at, format!("{why_private}, so {address} answers health checks alone; {fix}"));
            self.health.add(address, Some(&port.clients), &port.live_paths, at, notes);
            true
        } else if is_local || address.ip().is_unspecified() {
            let local = if is_local { address } else { SocketAddr::new(loopback, address.port()) };
            notes.add(
                NoteKind::Changed,
                at,
                format!("{why_private}, so this port is on loopback alone ({local}); {fix}"),
            );
            self.add_admin(local, None, port, at, notes);
            true
        } else {
            notes.add(NoteKind::LeftOut, at, format!("{why_private}; {fix}"));
            false
        }
    }

    pub(crate) fn addresses(&self) -> impl Iterator<Item = &SocketAddr> {
        self.admin.addresses.iter().chain(&self.health.addresses)
    }

    /// The admin port's addresses, but for those that a health port's wildcard takes.
    pub(crate) fn admin_addresses(&self) -> Vec<SocketAddr> {
        let is_taken = |address| self.health.addresses.iter().any(|&wide| wide == address || includes(wide, address));
        self.admin.addresses.iter().copied().filter(|&address| !is_taken(address)).collect()
    }

    fn add_admin(
        &mut self,
        address: SocketAddr,
        clients: Option<&AddressSet>,
        port: &StatusPort,
        at: &Directive,
        notes: &mut Notes,
    ) {
        let hides_page = |path: &String| match path.strip_suffix('*') {
            Some(prefix) => ADMIN_PAGES.iter().any(|page| page.starts_with(prefix)),
            None => ADMIN_PAGES.contains(&path.as_str()),
        };
        let (hidden, paths): (Vec<_>, Vec<_>) = port.live_paths.iter().cloned().partition(hides_page);
        for path in hidden {
            let text =
                format!("{path} would hide an admin page; list the paths that are asked for in admin.live_paths");
            notes.add(NoteKind::Changed, at, text);
        }
        self.admin.add(address, clients, &paths, at, notes);
    }
}

impl PlannedPort {
    fn add(
        &mut self,
        address: SocketAddr,
        clients: Option<&AddressSet>,
        live_paths: &[String],
        at: &Directive,
        notes: &mut Notes,
    ) {
        if let Some(clients) = clients {
            let known = self.clients.get_or_insert_with(|| clients.clone());
            if known != clients {
                let text = "another such port lets in other clients, and apilb has one `allow` for them all";
                notes.add(NoteKind::Restriction, at, text);
                *known = known.union(clients);
            }
        }
        if !self.addresses.contains(&address) {
            self.addresses.push(address);
        }
        drop_covered(&mut self.addresses);
        for path in live_paths {
            if !matches!(path.as_str(), "/healthz" | "/livez") && !self.live_paths.contains(path) {
                self.live_paths.push(path.clone());
            }
        }
    }
}

/// `path` as an entry of `live_paths`, where a final `*` makes a prefix. `None` if it is no plain path.
pub(crate) fn live_path(path: &str, is_prefix: bool) -> Option<String> {
    let is_plain = path.starts_with('/') && !path.contains(['?', '#', '*']) && path.parse::<http::Uri>().is_ok();
    is_plain.then(|| format!("{path}{}", if is_prefix { "*" } else { "" }))
}

/// Reports a health check's answer that a checker could tell from apilb's.
pub(crate) fn note_answer(at: &Directive, status: &str, body: &str, notes: &mut Notes) {
    if status != "200" || !matches!(body.trim(), "" | "ok") {
        notes.add(NoteKind::Changed, at, "apilb answers 200 with `ok`; change a check that expects this very answer");
    }
}
