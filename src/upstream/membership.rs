//! Which addresses are a pool's backends: the file's, and those that discovery has found.

use std::collections::HashSet;
use std::net::SocketAddr;
use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use super::backend::Verification;
use super::resolve::Addresses;
use crate::config::{self, Host, HostPort};

#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct DiscoveryReport {
    /// What the Service had at the last read.
    pub listed: Vec<SocketAddr>,
    #[serde(with = "crate::text::optional_rfc3339")]
    pub last_read: Option<SystemTime>,
    /// Each with its fix.
    pub problems: Vec<String>,
}

/// What the list of backends is made from, besides the configuration.
#[derive(Default)]
pub(super) struct Membership {
    pub addresses: Addresses,
    pub discovered: Vec<SocketAddr>,
    pub drained: HashSet<HostPort>,
    /// The pool is no longer in the configuration.
    pub closed: bool,
}

/// An address that should be a backend.
pub(super) struct Member {
    pub entry: config::BackendConfig,
    pub address: SocketAddr,
    pub verification: Verification,
}

impl Membership {
    /// Where the file names a discovered address too, the file's entry counts.
    pub(super) fn members(&self, config: &config::PoolConfig) -> Vec<Member> {
        let mut members = Vec::new();
        if self.closed {
            return members;
        }
        for entry in &config.backends {
            for &address in self.addresses.get(&entry.address).into_iter().flatten() {
                members.push(Member { entry: entry.clone(), address, verification: Verification::NotNeeded });
            }
        }
        for &address in &self.discovered {
            if config.discover.is_some() && !members.iter().any(|member| member.address == address) {
                let name = service_name(address.port());
                let entry = config::BackendConfig { address: name, weight: 1, backup: false, drain: false };
                members.push(Member { entry, address, verification: Verification::Pending });
            }
        }
        members
    }
}

/// A discovered backend's name. Unless the pool has a `server_name`, its certificate must have this one, which a node's
/// never has, though the same CA may sign it.
pub(super) fn service_name(port: u16) -> HostPort {
    HostPort { host: Host::Name("kubernetes.default.svc".into()), port }
}
