//! Listening sockets, which outlive reloads and handovers.

use std::io;
use std::net::{Ipv6Addr, SocketAddr, TcpStream};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use serde::{Deserialize, Serialize};
use socket2::{Domain, SockRef, Socket, Type};
use tokio::net::TcpListener;

use crate::net;
use crate::telemetry::Throttle;

/// The kernel lowers it to `net.core.somaxconn`.
const BACKLOG: i32 = 65_535;

/// Identifies a socket across reloads and handovers. Its fields are part of the handover's wire format.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct SocketKey {
    pub address: SocketAddr,
    /// With port 0, the address alone does not tell sockets apart.
    pub owner: Option<String>,
}

pub(crate) struct ListenSocket {
    pub key: SocketKey,
    /// The address as bound, which differs from the key's for port 0.
    pub address: SocketAddr,
    socket: TcpListener,
}

impl SocketKey {
    pub(crate) fn new(address: SocketAddr, owner: &str, index: usize) -> Self {
        Self { address, owner: (address.port() == 0).then(|| format!("{owner}/{index}")) }
    }
}

impl ListenSocket {
    /// `[::]` takes IPv4 too, unless `others` has an IPv4 address with the same port.
    pub(crate) fn bind(key: SocketKey, others: &[SocketAddr]) -> io::Result<Self> {
        let address = key.address;
        let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
        // Not SO_REUSEPORT: a port that is taken must fail, and never be shared in silence.
        socket.set_reuse_address(true)?;
        if address.is_ipv6() {
            socket.set_only_v6(has_ipv4_on_same_port(address, others))?;
        }
        if let Err(error) = socket.bind(&address.into()) {
            if error.kind() != io::ErrorKind::AddrNotAvailable {
                return Err(error);
            }
            if address.is_ipv4() { socket.set_freebind_v4(true) } else { socket.set_freebind_v6(true) }?;
            socket.bind(&address.into())?;
            tracing::warn!(%address, "this host does not hold the address yet; it is served once it does, as on a keepalived standby");
        }
        // Accepted sockets inherit it.
        net::keep_alive(SockRef::from(&socket))?;
        socket.listen(BACKLOG)?;
        Self::adopt(key, socket.into())
    }

    pub(crate) fn adopt(key: SocketKey, socket: OwnedFd) -> io::Result<Self> {
        let socket = std::net::TcpListener::from(socket);
        socket.set_nonblocking(true)?;
        Ok(Self { key, address: socket.local_addr()?, socket: TcpListener::from_std(socket)? })
    }

    /// A `[::]` that was bound beside an IPv4 address cannot take IPv4 when that address goes.
    pub(crate) fn check_families(&self, others: &[SocketAddr]) -> Result<(), String> {
        let address = self.key.address;
        let wants_both = address.ip() == Ipv6Addr::UNSPECIFIED && !has_ipv4_on_same_port(address, others);
        if wants_both && SockRef::from(&self.socket).only_v6().unwrap_or(false) {
            return Err(format!(
                "{address} was bound for IPv6 alone, so IPv4 clients would be refused\n\
                 fix: keep an IPv4 address with that port in the file, or restart apilb"
            ));
        }
        Ok(())
    }

    /// Retries after an error, such as a lack of descriptors. New connections wait in the backlog meanwhile.
    pub(crate) async fn accept(&self) -> (TcpStream, SocketAddr) {
        static WARNINGS: Throttle = Throttle::new();
        loop {
            match self.socket.accept().await.and_then(|(stream, peer)| Ok((stream.into_std()?, peer))) {
                Ok(accepted) => return accepted,
                Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => {}
                Err(error) => {
                    if let Some(count) = WARNINGS.due() {
                        tracing::warn!(address = %self.address, %error, count, "cannot accept a connection; trying again");
                    }
                    tokio::time::sleep(Duration::from_millis(50)).await;
                }
            }
        }
    }

    pub(crate) fn accept_now(&self) -> io::Result<(TcpStream, SocketAddr)> {
        let (stream, peer) = SockRef::from(&self.socket).accept()?;
        stream.set_nonblocking(true)?;
        Ok((stream.into(), peer.as_socket().ok_or(io::ErrorKind::InvalidData)?))
    }
}

impl AsFd for ListenSocket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

fn has_ipv4_on_same_port(address: SocketAddr, others: &[SocketAddr]) -> bool {
    others.iter().any(|other| other.is_ipv4() && other.port() == address.port())
}

/// Words a failure to bind, with its fix. `ours` are the addresses that this process holds already.
pub(crate) fn explain(error: &io::Error, address: SocketAddr, ours: &[SocketAddr]) -> String {
    let fix = match error.kind() {
        io::ErrorKind::AddrInUse if ours.iter().any(|ours| ours.port() == address.port()) => {
            "this process holds that port on another address; changing between a wildcard and one address needs a restart"
        }
        io::ErrorKind::AddrInUse => {
            "another program has that port, often the apiserver on the same host; listen on another port, such as 7443, \
             or give each its own address (the apiserver's --bind-address)"
        }
        io::ErrorKind::PermissionDenied => "a port under 1024 needs the capability CAP_NET_BIND_SERVICE",
        _ => "check the address",
    };
    format!("cannot listen on {address}: {error}\nfix: {fix}")
}
