//! Listening sockets, which outlive reloads and handovers.

use std::io;
use std::net::{Ipv6Addr, SocketAddr, TcpStream};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use serde::{Deserialize, Serialize};
use socket2::{Domain, SockRef, Socket, Type};
use tokio::net::TcpListener;
use tokio::sync::OnceCell;

use crate::net;
use crate::telemetry::Throttle;

/// The kernel lowers it to `net.core.somaxconn`.
const BACKLOG: i32 = 65_535;
/// Between tries at a port that another program holds. Clients are refused for this long when it lets go.
const BIND_INTERVAL: Duration = Duration::from_millis(2);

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
    only_v6: bool,
    /// Empty while another program holds the port.
    socket: OnceCell<TcpListener>,
}

impl SocketKey {
    pub(crate) fn new(address: SocketAddr, owner: &str, index: usize) -> Self {
        Self { address, owner: (address.port() == 0).then(|| format!("{owner}/{index}")) }
    }
}

impl ListenSocket {
    /// `[::]` takes IPv4 too, unless `others` has an IPv4 address with the same port. With `may_wait`, a port that
    /// another program holds is no error, and `accept` takes it once it is free.
    pub(crate) fn bind(key: SocketKey, others: &[SocketAddr], may_wait: bool) -> io::Result<Self> {
        let (address, only_v6) = (key.address, has_ipv4_on_same_port(key.address, others));
        match listen(address, only_v6) {
            Err(error) if may_wait && error.kind() == io::ErrorKind::AddrInUse => {
                Ok(Self { key, address, only_v6, socket: OnceCell::new() })
            }
            result => Self::adopt(key, result?),
        }
    }

    pub(crate) fn adopt(key: SocketKey, socket: OwnedFd) -> io::Result<Self> {
        let (only_v6, socket) = (SockRef::from(&socket).only_v6().unwrap_or(false), register(socket)?);
        Ok(Self { key, address: socket.local_addr()?, only_v6, socket: socket.into() })
    }

    /// Absent while another program holds the port.
    pub(crate) fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        self.socket.get().map(AsFd::as_fd)
    }

    /// Nothing announces that a port has become free, so this polls.
    async fn take_port(&self) -> TcpListener {
        static WARNINGS: Throttle = Throttle::new();
        loop {
            match listen(self.address, self.only_v6).and_then(register) {
                Ok(socket) => {
                    tracing::info!(address = %self.address, "took the port");
                    return socket;
                }
                Err(error) if error.kind() != io::ErrorKind::AddrInUse && WARNINGS.due().is_some() => {
                    tracing::warn!(address = %self.address, %error, "cannot take the port; trying again");
                }
                Err(_) => tokio::time::sleep(BIND_INTERVAL).await,
            }
        }
    }

    /// A `[::]` that was bound beside an IPv4 address cannot take IPv4 when that address goes.
    pub(crate) fn check_families(&self, others: &[SocketAddr]) -> Result<(), String> {
        let address = self.key.address;
        let wants_both = address.ip() == Ipv6Addr::UNSPECIFIED && !has_ipv4_on_same_port(address, others);
        if wants_both && self.only_v6 {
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
        let socket = self.socket.get_or_init(|| self.take_port()).await;
        loop {
            match socket.accept().await.and_then(|(stream, peer)| Ok((stream.into_std()?, peer))) {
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
        let (stream, peer) = SockRef::from(self.socket.get().ok_or(io::ErrorKind::WouldBlock)?).accept()?;
        stream.set_nonblocking(true)?;
        Ok((stream.into(), peer.as_socket().ok_or(io::ErrorKind::InvalidData)?))
    }
}

fn listen(address: SocketAddr, only_v6: bool) -> io::Result<OwnedFd> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
    // Not SO_REUSEPORT: a port that is taken must fail, and never be shared in silence.
    socket.set_reuse_address(true)?;
    if address.is_ipv6() {
        socket.set_only_v6(only_v6)?;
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
    Ok(socket.into())
}

fn register(socket: OwnedFd) -> io::Result<TcpListener> {
    let socket = std::net::TcpListener::from(socket);
    socket.set_nonblocking(true)?;
    TcpListener::from_std(socket)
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
             or give each its own address (the apiserver's --bind-address); to replace that program, use --wait-for-port"
        }
        io::ErrorKind::PermissionDenied => "a port under 1024 needs the capability CAP_NET_BIND_SERVICE",
        _ => "check the address",
    };
    format!("cannot listen on {address}: {error}\nfix: {fix}")
}
