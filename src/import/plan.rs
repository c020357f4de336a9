//! What the old file does, in apilb's terms. Both translations fill it, and `render` prints it.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use ipnet::IpNet;

use super::address::{drop_covered, includes};
use super::address_set::AddressSet;
use super::directive::Directive;
use super::kind::{Evidence, KindHints};
use super::notes::{NoteKind, Notes, texts};
use super::status_port::StatusPorts;
use crate::config::{AccessLog, HostPort, Mode, PoolKind, ProxyVersion, Scheme, Timeouts};

#[derive(Default)]
pub(crate) struct ConfigPlan {
    pub workers: Option<usize>,
    pub access_log: Option<AccessLog>,
    pub connect_timeout: Option<Duration>,
    pub status: StatusPorts,
    pub pools: Vec<(String, PlannedPool)>,
    pub listeners: Vec<PlannedListener>,
}

#[derive(Clone, PartialEq)]
pub(crate) struct PlannedPool {
    pub kind: PoolKind,
    /// Why its backends are taken for apiservers, if they are.
    pub evidence: Option<Evidence>,
    pub mode: Mode,
    pub backends: Vec<PlannedBackend>,
    pub ca: Option<PathBuf>,
    pub server_name: Option<String>,
    pub client_ca: Option<PathBuf>,
    pub crl: Option<PathBuf>,
    pub front_proxy: Option<KeyFiles>,
    pub by_connection: bool,
    pub send_proxy_protocol: Option<ProxyVersion>,
    pub health: PlannedHealth,
}

#[derive(Clone, PartialEq)]
pub(crate) struct PlannedBackend {
    pub address: HostPort,
    pub weight: u32,
    pub backup: bool,
    pub drain: bool,
}

/// A probe's settings; `None` leaves apilb's default.
#[derive(Clone, Default, PartialEq)]
pub(crate) struct PlannedHealth {
    pub scheme: Option<Scheme>,
    pub path: Option<String>,
    pub port: Option<u16>,
    pub identity: Option<KeyFiles>,
    pub interval: Option<Duration>,
}

#[derive(Clone, PartialEq)]
pub(crate) struct KeyFiles {
    pub cert: PathBuf,
    pub key: PathBuf,
}

/// A listener's mode, and each route's, is that of its pool.
#[derive(Clone, Default, PartialEq)]
pub(crate) struct PlannedListener {
    pub addresses: Vec<SocketAddr>,
    /// An index into [`ConfigPlan::pools`].
    pub pool: usize,
    /// Who may use the names that have no route.
    pub clients: AddressSet,
    pub routes: Vec<PlannedRoute>,
    /// Each with the names it is listed for. The first is the default.
    pub certificates: Vec<(KeyFiles, Vec<String>)>,
    pub proxy_protocol_from: Vec<IpNet>,
    pub require_proxy_protocol: bool,
    pub forwarded_for_from: Vec<IpNet>,
    pub tls13_only: bool,
    pub live_paths: Vec<String>,
}

#[derive(Clone, PartialEq)]
pub(crate) struct PlannedRoute {
    pub name: String,
    pub pool: usize,
    pub clients: AddressSet,
}

impl ConfigPlan {
    /// Returns the pool's index. A pool that is there already is shared.
    pub(crate) fn add_pool(&mut self, name: &str, pool: PlannedPool) -> usize {
        self.pools.iter().position(|(_, known)| *known == pool).unwrap_or_else(|| {
            let name = free_name(name, |name| self.pools.iter().any(|(taken, _)| taken == name));
            self.pools.push((name, pool));
            self.pools.len() - 1
        })
    }

    /// Adds a listener, or its addresses to one that differs in nothing else.
    pub(crate) fn add_listener(&mut self, mut listener: PlannedListener, at: &Directive, notes: &mut Notes) {
        listener.drop_needless_routes();
        if let [(_, names)] = &mut listener.certificates[..] {
            names.clear();
        }
        if listener.routes.iter().any(|route| route.name.starts_with("*.")) {
            notes.add(NoteKind::Changed, at, "in apilb a `*.` name stands for one label, as it does in a certificate");
        }
        let addresses = std::mem::take(&mut listener.addresses);
        let same = |known: &PlannedListener| PlannedListener { addresses: Vec::new(), ..known.clone() } == listener;
        let index = self.listeners.iter().position(same);
        let mut new = Vec::new();
        for address in addresses {
            if index.is_some_and(|index| self.listeners[index].addresses.contains(&address)) || new.contains(&address) {
                continue;
            }
            if self.listeners.iter().any(|other| other.addresses.contains(&address)) {
                notes.add(NoteKind::LeftOut, at, format!("{address} is taken by an earlier line"))
            } else {
                new.push(address)
            }
        }
        match index {
            Some(index) => self.listeners[index].addresses.extend(new),
            None if new.is_empty() => {}
            None => self.listeners.push(PlannedListener { addresses: new, ..listener }),
        }
        self.listeners.iter_mut().for_each(|listener| drop_covered(&mut listener.addresses));
    }

    /// Notes that the clients of a socket that is left out fall through to a wildcard address. Call it once the plan is whole.
    pub(crate) fn note_left_out(&self, address: SocketAddr, at: &Directive, notes: &mut Notes) {
        let mut bound = self.listeners.iter().flat_map(|listener| &listener.addresses).chain(self.status.addresses());
        if let Some(wide) = bound.find(|wide| includes(**wide, address)) {
            notes.add(NoteKind::Restriction, at, format!("{address} is left out, so its clients now reach {wide}"));
        }
    }

    /// apilb has one connect timeout, so the longest stands, up to the default: a longer one would delay failover.
    pub(crate) fn add_connect_timeout(&mut self, timeout: Duration, at: &Directive, notes: &mut Notes) {
        if timeout.is_zero() {
            return notes.add(NoteKind::LeftOut, at, "apilb always has a connect timeout");
        }
        let default = Timeouts::default().connect;
        if timeout > default {
            let text = format!("a client waited {timeout:?} for a dead backend; apilb tries another after {default:?}");
            notes.add(NoteKind::Improved, at, text);
        }
        let timeout = timeout.min(default);
        if self.connect_timeout.is_some_and(|known| known != timeout) {
            let text = format!("apilb has one connect timeout, and takes the longest in the file, up to {default:?}");
            notes.add(NoteKind::Changed, at, text);
        }
        self.connect_timeout = self.connect_timeout.max(Some(timeout));
    }
}

impl PlannedPool {
    /// A pool with apilb's defaults, of the kind that its ports and the hints point to.
    pub(crate) fn new(backends: Vec<PlannedBackend>, mode: Mode, hints: &KindHints) -> Self {
        let evidence = hints.evidence(&backends.iter().map(|backend| backend.address.port).collect::<Vec<_>>());
        Self {
            kind: if evidence.is_some() { PoolKind::Apiserver } else { PoolKind::Tcp },
            evidence,
            mode,
            backends,
            ca: None,
            server_name: None,
            client_ca: None,
            crl: None,
            front_proxy: None,
            by_connection: false,
            send_proxy_protocol: None,
            health: PlannedHealth::default(),
        }
    }

    /// Keeps what can be kept of a rule that sent each client to the same backend.
    pub(crate) fn keep_affinity(&mut self, at: &Directive, notes: &mut Notes) {
        self.by_connection = self.mode == Mode::Terminate;
        if self.by_connection {
            notes.add(NoteKind::Changed, at, "a client stays on one backend for as long as its connection lives")
        } else {
            notes.add(NoteKind::LeftOut, at, texts::NO_AFFINITY)
        }
    }

    /// Whether clients' certificates reach the apiserver. apilb sends identities only to backends that it verifies.
    pub(crate) fn carries_certificates(&self) -> bool {
        self.front_proxy.is_some() && self.ca.is_some()
    }

    /// Keeps a revocation list for clients' certificates. Call it once the pool's CAs and front proxy are known.
    pub(crate) fn keep_crl(&mut self, file: PathBuf, at: &Directive, notes: &mut Notes) {
        if !self.carries_certificates() {
            let text = "apilb checks a certificate for revocation only where it carries it to the apiserver; \
                        add `crl` beside `client_ca` and `front_proxy`";
            return notes.add(NoteKind::Restriction, at, text);
        }
        self.crl = Some(file);
        let text = "apilb refuses only the certificates that are listed: not those of a CA that has no list, \
                    nor all of them once a list is out of date";
        notes.add(NoteKind::Changed, at, text);
    }

    /// Whether to advise the front-proxy key, which can assert any user: never for what may be a web site beside the API.
    pub(crate) fn merits_front_proxy(&self) -> bool {
        self.front_proxy.is_some() || matches!(self.evidence, Some(Evidence::Port | Evidence::Alone))
    }

    /// Points out that the pool's kind is a guess, and what a terminating pool still lacks.
    pub(crate) fn note_gaps(&self, at: &Directive, notes: &mut Notes) {
        if let (PoolKind::Apiserver, Some(why)) = (self.kind, self.evidence.and_then(Evidence::guess)) {
            let fix = if self.mode == Mode::Terminate { "remove the pool" } else { "give the pool `kind = \"tcp\"`" };
            notes.add(
                NoteKind::Changed,
                at,
                format!("its backends are taken for apiservers, {why}; if they are not, {fix}"),
            );
        }
        if self.mode != Mode::Terminate {
            return;
        }
        if self.ca.is_none() {
            let text = "the backends were never verified, and the file names no CA, so they still are not; \
                        replace `insecure_skip_verify` in the output with `ca`";
            notes.add(NoteKind::NeedsFix, at, text);
        }
        if !self.merits_front_proxy() {
            let text = "client certificates end here and are lost, so only tokens work; \
                        if these are apiservers, docs/security.md says how to carry them";
            notes.add(NoteKind::NeedsFix, at, text);
        } else if !self.carries_certificates() {
            let text = "client certificates end here and are lost, so only tokens work; \
                        add `client_ca` and `front_proxy` as the output shows";
            notes.add(NoteKind::NeedsFix, at, text);
        }
    }
}

impl PlannedBackend {
    /// Adds the backend to a list. An address that is listed twice gets both shares.
    pub(crate) fn join(self, backends: &mut Vec<Self>) {
        match backends.iter_mut().find(|known| known.address == self.address) {
            None => backends.push(self),
            Some(known) if (known.drain, known.backup) > (self.drain, self.backup) => *known = self,
            Some(known) if (known.drain, known.backup) < (self.drain, self.backup) => {}
            Some(known) => known.weight = known.weight.saturating_add(self.weight),
        }
    }
}

impl PlannedRoute {
    /// A name that nobody may use. `pool` is the listener's.
    pub(crate) fn refused(name: String, pool: usize) -> Self {
        Self { name, pool, clients: AddressSet::none() }
    }
}

impl PlannedListener {
    /// Whether only its routes lead anywhere.
    pub(crate) fn is_strict(&self) -> bool {
        self.clients.is_empty() && self.routes.iter().any(|route| !route.clients.is_empty())
    }

    pub(crate) fn add_live_path(&mut self, path: &str) {
        if !self.live_paths.iter().any(|known| known == path) {
            self.live_paths.push(path.to_owned());
        }
    }

    /// Adds the route, unless an earlier rule has its name.
    pub(crate) fn add_route(&mut self, route: PlannedRoute) {
        if self.routes.iter().all(|known| known.name != route.name) {
            self.routes.push(route);
        }
    }

    /// Serves `files` for those of `names` that no earlier certificate has.
    pub(crate) fn add_certificate(&mut self, files: KeyFiles, mut names: Vec<String>) {
        names.retain(|name| self.certificates.iter().all(|(_, known)| !known.contains(name)));
        match self.certificates.iter_mut().find(|(known, _)| *known == files) {
            Some((_, known)) => known.extend(names),
            None => self.certificates.push((files, names)),
        }
    }

    /// Drops each route whose name fares the same without it, by a wildcard or by the listener's own settings.
    fn drop_needless_routes(&mut self) {
        let wildcards: Vec<_> = self.routes.iter().filter(|route| route.name.starts_with('*')).cloned().collect();
        self.routes.retain(|route| {
            let wildcard =
                wildcards.iter().find(|wide| wide.name != route.name && covers_one_label(&wide.name, &route.name));
            (route.pool, &route.clients)
                != wildcard.map_or((self.pool, &self.clients), |wide| (wide.pool, &wide.clients))
        });
    }
}

/// Whether `pattern` is a wildcard with `name` somewhere below it.
pub(crate) fn covers(pattern: &str, name: &str) -> bool {
    pattern.strip_prefix('*').is_some_and(|suffix| name.ends_with(suffix))
}

/// Whether `pattern` is a wildcard with `name` directly below it.
pub(crate) fn covers_one_label(pattern: &str, name: &str) -> bool {
    pattern.strip_prefix("*.").is_some_and(|domain| name.split_once('.').is_some_and(|(_, rest)| rest == domain))
}

/// `name` as a bare TOML key that is not `taken`.
pub(crate) fn free_name(name: &str, taken: impl Fn(&str) -> bool) -> String {
    let plain = |c: char| if c.is_ascii_alphanumeric() || c == '_' { c } else { '-' };
    let name: String = name.chars().take(48).map(plain).collect();
    let name = if name.trim_matches('-').is_empty() { "api" } else { name.trim_matches('-') };
    let mut numbered = (1..).map(|n| if n == 1 { name.to_owned() } else { format!("{name}-{n}") });
    numbered.find(|name| !taken(name)).unwrap_or_default()
}
