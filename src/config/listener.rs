//! A checked listener: which route and which certificate a name gets.

use std::collections::{BTreeSet, HashMap};
use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use super::PoolConfig;
use super::live_paths::LivePaths;
use crate::acl::ListenerFilters;
use crate::tls::{CertificateInfo, CertificateSelector, KeyPair, NameMap, Roots, ServerTemplate};

#[derive(Debug)]
pub struct Listener {
    pub name: Arc<str>,
    pub addresses: Vec<SocketAddr>,
    pub proxy_protocol_from: Vec<IpNet>,
    pub require_proxy_protocol: bool,
    pub forwarded_for_from: Vec<IpNet>,
    /// `allow` and `deny`, its routes' too.
    pub filters: Arc<ListenerFilters>,
    /// Only the names of `routes` are served. `filters` enforces it.
    pub strict_sni: bool,
    pub live_paths: LivePaths,
    /// The route for a client with no SNI, or with a name that no route has.
    pub default: Route,
    pub routes: Vec<Route>,
    /// The first is the default. Not empty if any route terminates.
    pub certificates: Vec<KeyPair>,
    pub(super) route_names: NameMap,
    pub(super) selector: CertificateSelector,
    /// By the index of each pool that a terminating route leads to.
    pub(super) templates: HashMap<usize, ServerTemplate>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Route {
    /// In lower case; perhaps wildcards.
    pub names: Vec<String>,
    pub mode: Mode,
    /// An index into `Config::pools`.
    pub pool: usize,
    /// The CAs that this name's clients trust.
    pub trusted_by: Option<Arc<Roots>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Mode {
    Terminate,
    Passthrough,
}

/// How TLS is terminated for one client.
#[derive(Clone, Copy, Debug)]
pub struct Termination<'a> {
    pub template: &'a ServerTemplate,
    pub key_pair: &'a KeyPair,
}

/// What a client gets that asks for a name.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct NameRow {
    /// `None`: no SNI, or any name without a row. An address: no SNI, on that local address.
    pub name: Option<String>,
    pub mode: Mode,
    pub pool: String,
    /// `None` in passthrough, where the backend chooses.
    pub certificate: Option<Arc<CertificateInfo>>,
}

impl Listener {
    pub fn route(&self, sni: Option<&str>) -> &Route {
        sni.and_then(|name| self.named_route(name)).unwrap_or(&self.default)
    }

    /// `None` where only the default applies.
    pub fn named_route(&self, name: &str) -> Option<&Route> {
        self.routes.get(self.route_names.get(name)?)
    }

    /// `local` is the address that the client reached. Panics unless the route for `sni` terminates.
    pub fn termination(&self, sni: Option<&str>, local: IpAddr) -> Termination<'_> {
        Termination {
            template: &self.templates[&self.route(sni).pool],
            key_pair: &self.certificates[self.selector.pick(sni, local)],
        }
    }

    /// The default route first.
    pub fn all_routes(&self) -> impl Iterator<Item = &Route> {
        std::iter::once(&self.default).chain(&self.routes)
    }

    /// Every name that the listener knows, in order, and last the row for no SNI unless that is refused.
    pub fn names(&self, pools: &[Arc<PoolConfig>]) -> Vec<NameRow> {
        let row = |name, route: &Route, certificate: usize| NameRow {
            name,
            mode: route.mode,
            pool: pools[route.pool].name.to_string(),
            certificate: (route.mode == Mode::Terminate).then(|| self.certificates[certificate].info.clone()),
        };
        let mut rows = Vec::new();
        for name in self.known_names() {
            let (route, certificate) = (self.route(Some(&name)), self.selector.by_name(&name).unwrap_or(0));
            rows.push(row(Some(name), route, certificate));
        }
        if self.strict_sni {
            rows.retain(|row| row.name.as_deref().is_some_and(|name| self.named_route(name).is_some()));
            return rows;
        }
        let reachable = |&ip: &IpAddr| self.addresses.iter().any(|ours| ours.ip() == ip || ours.ip().is_unspecified());
        for address in self.selector.addresses().filter(reachable).collect::<BTreeSet<_>>() {
            let certificate = self.selector.pick(None, address);
            if certificate != 0 && self.default.mode == Mode::Terminate {
                rows.push(row(Some(address.to_string()), &self.default, certificate));
            }
        }
        rows.push(row(None, &self.default, 0));
        rows
    }

    /// The names in routes, and those names in certificates that are terminated.
    pub(super) fn known_names(&self) -> BTreeSet<String> {
        let served = self.selector.names().filter(|name| self.route(Some(name)).mode == Mode::Terminate);
        self.route_names.names().chain(served).collect()
    }

    pub(super) fn certificate_for(&self, name: &str) -> Option<&KeyPair> {
        self.certificates.get(self.selector.by_name(name).unwrap_or(0))
    }

    pub(super) fn bundles(&self) -> impl Iterator<Item = &Arc<Roots>> {
        self.routes.iter().flat_map(|route| &route.trusted_by)
    }
}

impl fmt::Display for Mode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Terminate => "terminate",
            Self::Passthrough => "passthrough",
        })
    }
}
