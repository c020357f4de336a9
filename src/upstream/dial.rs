//! The TLS handshake with a backend.

use std::error::Error;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use rustls::pki_types::ServerName;
use rustls::{ClientConfig, ClientConnection, HandshakeKind};
use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;

use super::tcp;
use super::timing::PLAIN_HTTP_TIMEOUT;
use crate::config::PoolConfig;
use crate::failure::{BackendHandshake, Cause, Failure, Handshake, Side};
use crate::net::Socket;
use crate::telemetry::handshakes;
use crate::tls::{self, CertificateInfo, KeyPair, Roots};

/// Enough to tell a TLS record from an HTTP status line.
const RECORD_HEADER: usize = 5;

/// Makes connections with one identity. Clones share their TLS sessions.
#[derive(Clone)]
pub(crate) struct Dialer {
    config: Arc<ClientConfig>,
    roots: Option<Arc<Roots>>,
    ours: Option<Arc<CertificateInfo>>,
}

impl Dialer {
    /// With no `roots` the backend is not verified.
    pub(crate) fn new(roots: Option<&Arc<Roots>>, identity: Option<&KeyPair>, alpn: &[&[u8]]) -> Self {
        let ours = identity.map(|key_pair| key_pair.info.clone());
        Self { config: tls::client_config(roots, identity, alpn), roots: roots.cloned(), ours }
    }

    pub(crate) async fn handshake(
        &self,
        socket: Socket,
        address: SocketAddr,
        name: &ServerName<'static>,
        timeout: Duration,
    ) -> Result<TlsStream<Socket>, Box<Handshake>> {
        let host = name.to_str();
        let dialled = self.dialled(address, &host);
        // Boxed, so that a handshake's state is not part of every request that might need one.
        let attempt = Box::pin(tokio::time::timeout(timeout, self.connect(socket, name, dialled)));
        let stream = attempt.await.map_err(|_| dialled.stalled(timeout))??;
        self.recheck(stream.get_ref().1, dialled)?;
        Ok(stream)
    }

    /// In TLS 1.3 a backend judges our certificate after our handshake is done, and the first read gets its alert.
    pub(crate) fn explain(
        &self,
        error: &(dyn Error + 'static),
        address: SocketAddr,
        name: &ServerName<'static>,
    ) -> Option<Handshake> {
        self.dialled(address, &name.to_str()).tls_failed(error)
    }

    async fn connect(
        &self,
        socket: Socket,
        name: &ServerName<'static>,
        dialled: BackendHandshake<'_>,
    ) -> Result<TlsStream<Socket>, Box<Handshake>> {
        // We send the hello ourselves, to see the first bytes of the answer before rustls takes them.
        let mut hello = Vec::new();
        let mut connect = TlsConnector::from(self.config.clone())
            .connect_with(name.clone(), socket, |connection| _ = connection.write_tls(&mut hello));
        if let Some(socket) = connect.get_mut() {
            send_hello(socket, &hello, dialled).await?;
        }
        let (result, asked) = tls::note_certificate_request(connect).await;
        let dialled = BackendHandshake { asked, ..dialled };
        result.map_err(|error| Box::new(dialled.tls_failed(&error).unwrap_or_else(|| dialled.broke_off(&error))))
    }

    /// Resumption skips the verifier, and the certificate may have expired since.
    fn recheck(&self, connection: &ClientConnection, dialled: BackendHandshake<'_>) -> Result<(), Box<Handshake>> {
        let (Some(roots), Some(HandshakeKind::Resumed)) = (&self.roots, connection.handshake_kind()) else {
            return Ok(());
        };
        let chain = connection.peer_certificates().unwrap_or_default();
        roots.verify_server(chain, Some(dialled.name), SystemTime::now()).map(drop).map_err(|why| {
            let theirs = chain.first().and_then(|der| CertificateInfo::from_der(der));
            Box::new(dialled.we_refused(theirs.map(Arc::new), &why))
        })
    }

    fn dialled<'a>(&'a self, address: SocketAddr, name: &'a str) -> BackendHandshake<'a> {
        BackendHandshake { address, name, ours: self.ours.as_ref(), alpn: &self.config.alpn_protocols, asked: false }
    }
}

/// Logs and counts a failed handshake, and makes it an attempt's failure.
pub(super) fn reported(failure: Handshake) -> Failure {
    handshakes::report(failure.clone());
    Failure::Handshake(Arc::new(failure))
}

/// Sends the ClientHello, and leaves the answer unread if it is TLS.
async fn send_hello(socket: &mut Socket, hello: &[u8], dialled: BackendHandshake<'_>) -> Result<(), Box<Handshake>> {
    // If this fails the backend has closed, and what it said before is still worth reading.
    let _ = socket.write_all(hello).await;
    while socket.unread().len() < RECORD_HEADER && matches!(socket.read_ahead().await, Ok(1..)) {}
    match socket.unread() {
        [] => Err(Box::new(match plain_answer(dialled.address).await {
            Some(answer) => dialled.answered_with(&answer),
            None => dialled.closed_early(),
        })),
        [21 | 22, 3, ..] => Ok(()),
        other => Err(Box::new(dialled.answered_with(other))),
    }
}

/// A plain etcd drops a ClientHello without a word, so only asking in HTTP shows what it is.
async fn plain_answer(address: SocketAddr) -> Option<Vec<u8>> {
    let ask = async {
        let mut socket = Socket::new(TcpStream::connect(address).await.ok()?);
        socket.write_all(b"GET / HTTP/1.0\r\n\r\n").await.ok()?;
        socket.read_ahead().await.ok()?;
        // A TLS port that takes pity on plain HTTP says 400.
        let answer = socket.unread();
        (answer.starts_with(b"HTTP/1.") && answer.get(9..12)? != b"400").then(|| answer.to_vec())
    };
    tokio::time::timeout(PLAIN_HTTP_TIMEOUT, ask).await.ok()?
}

/// A connection of our own to a backend's traffic port, with the PROXY header that the pool sends.
pub(crate) async fn open(pool: &PoolConfig, address: SocketAddr, timeout: Duration) -> std::io::Result<Socket> {
    let mut stream = tcp::connect(address, timeout).await?;
    let local = stream.local_addr()?;
    tcp::send_proxy_header(&mut stream, pool.send_proxy_protocol, local, address).await?;
    Ok(Socket::new(stream))
}

/// After a probe in plain HTTP has failed: finds out whether that was because the port speaks TLS.
pub(crate) async fn wants_tls(address: SocketAddr, timeout: Duration) -> Option<Handshake> {
    let stream = tokio::time::timeout(timeout, TcpStream::connect(address)).await.ok()?.ok()?;
    let outcome =
        Dialer::new(None, None, &[]).handshake(Socket::new(stream), address, &address.ip().into(), timeout).await;
    let theirs = match outcome {
        Ok(stream) => {
            stream.get_ref().1.peer_certificates().and_then(|chain| CertificateInfo::from_der(chain.first()?))
        }
        Err(failure)
            if matches!(failure.cause, Cause::PlainHttp | Cause::NotTls | Cause::ClosedEarly | Cause::Timeout) =>
        {
            return None;
        }
        Err(_) => None,
    };
    let did = "speaks TLS, and our probe spoke plain HTTP";
    let fix = "set the pool's health.scheme = \"https\"";
    Some(Handshake::new(Side::Backend, Cause::TlsExpected, address, did, fix).with_theirs(theirs.map(Arc::new)))
}
