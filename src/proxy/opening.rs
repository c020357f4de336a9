//! What a new connection sends first. The caller sets the deadline, and calls `stalled` when it passes.

mod plain_http;
mod proxy_header;

use std::net::SocketAddr;
use std::time::Duration;

pub use proxy_header::read_proxy_header;

use crate::failure::{Cause, Handshake, Side};
use crate::net::Socket;
use crate::text::printable;
use crate::tls::{ClientHello, HelloParser, MAX_HELLO, Parsed};

const HTTP_STARTS: &[&[u8]] =
    &[b"GET ", b"HEAD ", b"POST ", b"PUT ", b"PATCH ", b"DELETE ", b"OPTIONS ", b"CONNECT ", b"TRACE ", b"PRI * "];

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Opening {
    Tls(ClientHello),
    Http,
    ProxyHeader,
    Other,
    TooLarge,
    /// Before any byte.
    Closed,
    /// After some bytes, too few to tell.
    Truncated,
}

/// Consumes nothing, and decides as early as the bytes allow.
pub async fn read_opening(socket: &mut Socket) -> Opening {
    let mut parser = HelloParser::default();
    loop {
        let bytes = socket.unread();
        match parser.parse(bytes) {
            Parsed::Hello(hello) => return Opening::Tls(hello),
            Parsed::TooLarge => return Opening::TooLarge,
            Parsed::Incomplete => {}
            Parsed::NotTls => match (begins(bytes, HTTP_STARTS), begins(bytes, proxy_header::STARTS)) {
                (Some(true), _) => return Opening::Http,
                (_, Some(true)) => return Opening::ProxyHeader,
                (Some(false), Some(false)) => return Opening::Other,
                _ => {}
            },
        }
        if !more(socket).await {
            return if socket.unread().is_empty() { Opening::Closed } else { Opening::Truncated };
        }
    }
}

/// Closes a connection that did not open with a ClientHello, and says why.
pub async fn refuse(socket: Socket, opening: &Opening, peer: SocketAddr, local: SocketAddr) -> Handshake {
    let record = |cause, did: &str, fix: &str| Handshake::new(Side::Client, cause, peer, did, fix);
    match opening {
        Opening::Http => {
            // Boxed, so that its buffers and timers are not part of every connection.
            let origin = Box::pin(plain_http::answer(socket, local)).await;
            let fix =
                format!("point the client at {origin}; a health check in plain HTTP belongs on the admin address");
            record(Cause::PlainHttp, "sent plain HTTP to a TLS port", &fix)
        }
        Opening::ProxyHeader => record(
            Cause::UnexpectedProxyProtocol,
            "sent a PROXY protocol header, which this listener does not expect from it",
            &format!(
                "add {} to the listener's proxy_protocol_from, or stop the load balancer there from sending it",
                peer.ip().to_canonical()
            ),
        ),
        Opening::Closed => {
            record(Cause::ClosedEarly, "closed before sending a byte, as a TCP health check does", "nothing to do")
        }
        Opening::Truncated => record(
            Cause::Other,
            &format!("left after {} bytes, before a whole ClientHello", socket.unread().len()),
            "check for a firewall or a wrong MTU on the way that drops the rest",
        ),
        Opening::TooLarge => record(
            Cause::Other,
            &format!("sent a ClientHello larger than the limit of {} KiB", MAX_HELLO / 1024),
            "find out what this client is: a real ClientHello has a few KiB",
        ),
        Opening::Other | Opening::Tls(_) => {
            // Enough to recognise a protocol, too little to give away a password.
            let start = socket.unread().iter().take(8).flat_map(|byte| byte.escape_ascii()).map(char::from);
            let did = format!("does not speak TLS: it began with \"{}\"", printable(&start.collect::<String>(), 32));
            record(
                Cause::NotTls,
                &did,
                "point the client at the right port; another protocol needs a pool of kind \"tcp\"",
            )
        }
    }
}

pub fn stalled(peer: SocketAddr, sni: Option<&str>, after: Duration) -> Handshake {
    let did = format!("did not finish the handshake in {}", humantime::format_duration(after));
    let fix =
        "check for a wrong MTU or a firewall on the way, or an overloaded client; timeouts.handshake sets the limit";
    Handshake::new(Side::Client, Cause::Timeout, peer, did, fix).with_sni(sni)
}

/// Looks for a fatal alert among the records of one early read from either end of a passthrough connection.
pub fn passthrough_alert(
    from: Side,
    first_bytes: &[u8],
    client: SocketAddr,
    backend: SocketAddr,
    hello: Option<&ClientHello>,
) -> Option<Handshake> {
    const CHANGE_CIPHER_SPEC: u8 = 20;
    const ALERT: u8 = 21;
    const ENCRYPTED: u8 = 23;
    const FATAL: u8 = 2;
    /// Two bytes of alert, one of type, and the tag. Any handshake message is longer.
    const ENCRYPTED_ALERT_LENGTH: usize = 19;

    let hello = hello?;
    let (mut rest, mut previous) = (first_bytes, None);
    while let [kind @ CHANGE_CIPHER_SPEC..=ENCRYPTED, 3, 0..=4, high, low, ref after @ ..] = *rest {
        let (body, next) = after.split_at_checked(usize::from(u16::from_be_bytes([high, low])))?;
        let alert = match (kind, body) {
            (ALERT, &[FATAL, alert]) => Some(alert.into()),
            // In TLS 1.3 this is the client's first encrypted record, which answers the server's certificate.
            (ENCRYPTED, _)
                if from == Side::Client
                    && previous == Some(CHANGE_CIPHER_SPEC)
                    && body.len() == ENCRYPTED_ALERT_LENGTH =>
            {
                None
            }
            _ => {
                (rest, previous) = (next, Some(kind));
                continue;
            }
        };
        return Some(Handshake::of_passthrough(from, alert, client, backend, hello));
    }
    None
}

/// Whether `bytes` begins with one of `starts`; `None` while they are too few to tell.
fn begins(bytes: &[u8], starts: &[&[u8]]) -> Option<bool> {
    if starts.iter().any(|start| bytes.starts_with(start)) {
        Some(true)
    } else {
        starts.iter().all(|start| !start.starts_with(bytes)).then_some(false)
    }
}

/// False once the connection has ended, however it did.
async fn more(socket: &mut Socket) -> bool {
    matches!(socket.read_ahead().await, Ok(1..))
}
