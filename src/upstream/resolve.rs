//! Turns backends' names into addresses.

use std::collections::HashMap;
use std::net::{SocketAddr, UdpSocket};

use futures_util::future::join_all;

use super::timing::LOOKUP_TIMEOUT;
use crate::config::{self, Host, HostPort};
use crate::telemetry::Throttle;

pub(crate) type Addresses = HashMap<HostPort, Vec<SocketAddr>>;

/// A name with no usable answer is left out, with a warning. `own` are the addresses that we listen on.
pub(crate) async fn resolve(pool: &config::PoolConfig, own: &[SocketAddr]) -> Addresses {
    static WARNINGS: Throttle = Throttle::new();
    let answers =
        join_all(pool.backends.iter().map(async |backend| (&backend.address, lookup(&backend.address, own).await)));
    let mut found = Addresses::new();
    for (name, answer) in answers.await {
        match answer {
            Ok(addresses) => drop(found.insert(name.clone(), addresses)),
            Err(error) if WARNINGS.due().is_some() => {
                tracing::warn!(pool = &*pool.name, backend = %name, error, "cannot resolve a backend; its last addresses stand");
            }
            Err(_) => {}
        }
    }
    found
}

pub(super) async fn lookup(name: &HostPort, own: &[SocketAddr]) -> Result<Vec<SocketAddr>, String> {
    let mut addresses: Vec<_> = match &name.host {
        Host::Ip(ip) => vec![SocketAddr::new(*ip, name.port)],
        Host::Name(host) => {
            match tokio::time::timeout(LOOKUP_TIMEOUT, tokio::net::lookup_host((host.as_str(), name.port))).await {
                Ok(answer) => answer.map_err(|error| error.to_string())?.collect(),
                Err(_) => return Err("the resolver does not answer".into()),
            }
        }
    };
    addresses.sort();
    addresses.dedup();
    addresses.retain(|address| !own.iter().any(|listener| leads_to(*address, *listener)));
    if addresses.is_empty() {
        return Err("it leads back to our own listener; name the apiserver's own address and port".into());
    }
    Ok(addresses)
}

pub(super) fn leads_to(address: SocketAddr, listener: SocketAddr) -> bool {
    let wildcard = listener.ip().is_unspecified() && (listener.is_ipv6() || address.is_ipv4());
    address == listener || wildcard && address.port() == listener.port() && is_local(address)
}

/// Traffic to one of this host's addresses leaves from that same address. Connecting a UDP socket sends nothing.
fn is_local(address: SocketAddr) -> bool {
    let socket = UdpSocket::bind(if address.is_ipv4() { "0.0.0.0:0" } else { "[::]:0" });
    let source = socket.and_then(|socket| socket.connect(address).and_then(|()| socket.local_addr()));
    address.ip().is_loopback() || source.is_ok_and(|source| source.ip() == address.ip())
}
