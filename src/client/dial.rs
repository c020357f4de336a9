//! The steps to a connection: name, TCP, TLS. `doctor` takes them one at a time.

use std::io;
use std::net::SocketAddr;

use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio_rustls::client::TlsStream;

use super::fault::{Fault, FaultCause};
use super::kube_client::KubeClient;
use super::phase::{Phase, PhaseClock};
use crate::failure::{self, Handshake};
use crate::net::Socket;
use crate::text::List;
use crate::upstream::dial::Dialer;

pub(crate) trait ClientIo: AsyncRead + AsyncWrite + Send + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin> ClientIo for T {}

impl KubeClient {
    /// Also says whether the server chose HTTP/2.
    pub(super) async fn dial(
        &self,
        alpn: &[&[u8]],
        clock: &mut PhaseClock,
    ) -> Result<(Box<dyn ClientIo>, bool), Fault> {
        let (socket, address) = self.connect_any(&self.resolve().await?).await?;
        if !self.target.server.tls {
            return Ok((Box::new(socket), false));
        }
        clock.enter(Phase::Tls);
        let stream = self.handshake(socket, address, alpn).await?;
        let http2 = stream.get_ref().1.alpn_protocol() == Some(b"h2");
        Ok((Box::new(stream), http2))
    }

    /// The addresses of the first hop: the forward proxy if there is one, else the server.
    pub(crate) async fn resolve(&self) -> Result<Vec<SocketAddr>, Fault> {
        let (host, port) = match &self.target.proxy {
            Some(proxy) => (&*proxy.host, proxy.port),
            None => (&*self.target.server.host, self.target.server.port),
        };
        let problem = match tokio::time::timeout(self.timeout, tokio::net::lookup_host((host, port))).await {
            Ok(Ok(addresses)) => return Ok(addresses.collect()),
            Ok(Err(error)) => error.to_string(),
            Err(_) => "no answer from DNS".into(),
        };
        Err(self.fault(FaultCause::NameNotResolved, format!("{host} does not resolve: {problem}")))
    }

    async fn connect_any(&self, addresses: &[SocketAddr]) -> Result<(Socket, SocketAddr), Fault> {
        let mut last = None;
        for &address in addresses {
            // As in Go's `net.dialSerial`, the addresses share the timeout, so that a dead one leaves time for the
            // next.
            match self.connect(address, self.timeout / (addresses.len() as u32 + 1)).await {
                Ok(socket) => return Ok((socket, address)),
                Err(fault) => last = Some(fault),
            }
        }
        Err(last.unwrap_or_else(|| self.fault(FaultCause::NameNotResolved, "the name has no address")))
    }

    pub(crate) async fn connect(&self, address: SocketAddr, limit: std::time::Duration) -> Result<Socket, Fault> {
        let attempt = tokio::time::timeout(limit, TcpStream::connect(address)).await;
        let stream = attempt.unwrap_or_else(|_| Err(io::ErrorKind::TimedOut.into())).map_err(|error| {
            let cause = match error.raw_os_error() {
                Some(libc::ECONNREFUSED) => FaultCause::ConnectionRefused,
                Some(libc::EMFILE | libc::ENFILE | libc::EADDRNOTAVAIL) => FaultCause::LocalLimit,
                _ => FaultCause::Unreachable,
            };
            self.fault(cause, format!("cannot connect to {address}: {error}"))
        })?;
        let mut socket = Socket::new(stream);
        if let Some(proxy) = &self.target.proxy {
            let refusal_fault =
                |error| self.fault(FaultCause::ProxyRefused, format!("proxy {address} made no tunnel: {error}"));
            let tunnel = async { proxy.tunnel(&mut socket, &self.target.server).await.map_err(refusal_fault) };
            self.with_timeout("the forward proxy", tunnel).await?;
        }
        Ok(socket)
    }

    pub(crate) async fn handshake(
        &self,
        socket: Socket,
        address: SocketAddr,
        alpn: &[&[u8]],
    ) -> Result<TlsStream<Socket>, Fault> {
        let credentials = self.credentials().await?;
        // A new dialer has no session to resume, and neither has a new kubectl.
        let dialer = Dialer::new(self.target.roots.as_ref(), credentials.certificate.as_deref(), alpn);
        let handshake = dialer.handshake(socket, address, &self.target.tls_name, self.timeout).await;
        handshake.map_err(|failure| self.fault(FaultCause::Handshake(failure.cause), self.describe(&failure)))
    }

    fn describe(&self, failure: &Handshake) -> String {
        let (peer, name) = (&failure.peer, self.target.tls_name.to_str());
        match (failure.cause, &failure.theirs) {
            (failure::Cause::UnknownAuthority, Some(theirs)) => format!(
                "{peer} presents a certificate for {name} from issuer \"{}\", but the kubeconfig trusts {}",
                theirs.issuer,
                self.trusted()
            ),
            _ => failure.message.replacen("backend ", "server ", 1),
        }
    }

    /// The CAs that the server's certificate is checked against, in words.
    pub(crate) fn trusted(&self) -> String {
        match (&self.target.roots, &self.target.authority) {
            (Some(roots), Some(_)) => {
                List(&roots.certificates().map(|ca| format!("\"{}\"", ca.subject)).collect::<Vec<_>>()).to_string()
            }
            _ => "the system's CAs".into(),
        }
    }
}
