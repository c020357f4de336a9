//! kubectl's port-forward session, ended here so that it can outlive a backend. No I/O.
//!
//! kubectl opens one SPDY session, bare or inside a WebSocket, and a pair of streams for each local connection. Each
//! pair is carried on a *link*, which is a session of ours with a backend. New pairs take the current link.

mod error;
mod peer;
mod session;
mod stream;
#[cfg(test)]
mod tests;
mod websocket;

use http::HeaderMap;
use http::header::{SEC_WEBSOCKET_EXTENSIONS, SEC_WEBSOCKET_PROTOCOL, UPGRADE};

pub use self::error::Error;
pub use self::session::{Notice, Session, Side};
pub use self::stream::LinkId;
pub use super::pod_stream::StreamProtocol;

/// What carries the session, by the headers of the 101. `None` for the clients that upgrade once for each connection.
pub(crate) fn protocol_of(headers: &HeaderMap) -> Option<StreamProtocol> {
    let upgrade = headers.get(UPGRADE)?.as_bytes();
    if upgrade.eq_ignore_ascii_case(b"SPDY/3.1") {
        (headers.get("x-stream-protocol-version")? == "portforward.k8s.io").then_some(StreamProtocol::Spdy)
    } else if upgrade.eq_ignore_ascii_case(b"websocket") && !headers.contains_key(SEC_WEBSOCKET_EXTENSIONS) {
        (headers.get(SEC_WEBSOCKET_PROTOCOL)? == "SPDY/3.1+portforward.k8s.io").then_some(StreamProtocol::WebSocket)
    } else {
        None
    }
}
