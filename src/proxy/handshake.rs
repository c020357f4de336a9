//! The TLS handshake with a client whose name we terminate.

use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;

use tokio_rustls::TlsAcceptor;
use tokio_rustls::server::TlsStream;

use crate::config::Termination;
use crate::failure::Handshake;
use crate::net::Socket;
use crate::tls::{CertificateInfo, ClientHello};

/// `hello` must still be unread in `socket`. The client's certificate, if it sent one, is not yet judged.
pub async fn accept(
    socket: Socket,
    hello: &ClientHello,
    termination: &Termination,
    peer: SocketAddr,
) -> Result<TlsStream<Socket>, Box<Handshake>> {
    TlsAcceptor::from(termination.server.suited_to(hello)).accept(socket).into_fallible().await.map_err(
        |(error, socket)| {
            let local = socket.stream().local_addr().unwrap_or((Ipv4Addr::UNSPECIFIED, 0).into());
            Box::new(Handshake::of_accept(
                &error,
                hello,
                &termination.certificate,
                termination.min_version,
                peer,
                local,
            ))
        },
    )
}

/// For a client that finished the handshake and left. `None` if our certificate has the name that it wanted.
pub fn closed_without_request(
    sni: Option<&str>,
    certificate: &Arc<CertificateInfo>,
    peer: SocketAddr,
    local: SocketAddr,
) -> Option<Handshake> {
    Handshake::of_silent_close(sni, certificate, peer, local)
}
