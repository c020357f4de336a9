//! Follows the frames of an exec or attach tunnel, so that one that is cut can be ended with a Failure Status.
//!
//! Without that Status, kubectl takes the end of a SPDY stream for success.

mod over_spdy;
mod over_websocket;
#[cfg(test)]
mod tests;

use http::header::{SEC_WEBSOCKET_EXTENSIONS, SEC_WEBSOCKET_PROTOCOL, UPGRADE};
use http::{HeaderMap, StatusCode};

use self::over_spdy::Spdy;
use self::over_websocket::WebSocket;
use super::status;

/// An unfinished frame is held up to this size. Container runtimes write 32 KiB at a time.
pub const FRAME_LIMIT: usize = 1 << 20;
/// Enough of a frame to hold its head and the field that says which stream it is for.
const PREVIEW: usize = 16;

pub struct Tracker {
    protocol: Protocol,
    ending: Ending,
    /// What is still to come of a backend's frame that was too large to hold.
    oversize: u64,
    /// The start of the client's next frame, and what is still to come of its current one.
    client_head: Vec<u8>,
    client_skip: u64,
}

enum Protocol {
    Spdy(Spdy),
    WebSocket(WebSocket),
}

#[derive(Clone, Copy, PartialEq)]
enum Ending {
    Owed,
    /// The client has its Status or has left, or the bytes are not what was agreed: we only relay.
    Settled,
    /// The client has a Status of ours.
    Failed,
}

/// What a frame's first bytes say.
enum Peek {
    Incomplete,
    Invalid,
    /// Its whole length.
    Frame(u64),
}

enum Meaning {
    Other,
    FinalStatus,
    /// After this frame, the client expects no Status.
    Farewell,
}

/// How far the backend's bytes may go on to the client.
#[derive(Debug, PartialEq, Eq)]
pub struct Scan {
    pub whole: usize,
    /// The frame that comes next ends the command with no Status: `failure` belongs before it.
    pub failed: bool,
}

impl Tracker {
    /// Takes the headers of the 101. None for protocols that send no Status on success.
    pub fn new(headers: &HeaderMap) -> Option<Self> {
        let upgrade = headers.get(UPGRADE)?.as_bytes();
        let (protocol, chosen) = if upgrade.eq_ignore_ascii_case(b"SPDY/3.1") {
            (Protocol::Spdy(Spdy::default()), headers.get("x-stream-protocol-version")?)
        } else if upgrade.eq_ignore_ascii_case(b"websocket") && !headers.contains_key(SEC_WEBSOCKET_EXTENSIONS) {
            (Protocol::WebSocket(WebSocket::default()), headers.get(SEC_WEBSOCKET_PROTOCOL)?)
        } else {
            return None;
        };
        (chosen == "v4.channel.k8s.io" || chosen == "v5.channel.k8s.io").then(|| Self {
            protocol,
            ending: Ending::Owed,
            oversize: 0,
            client_head: Vec::new(),
            client_skip: 0,
        })
    }

    pub fn client_sent(&mut self, mut bytes: &[u8]) {
        while self.ending == Ending::Owed && !bytes.is_empty() {
            if self.client_skip > 0 {
                bytes = &bytes[skip(&mut self.client_skip, bytes.len())..];
                continue;
            }
            self.client_head.push(bytes[0]);
            bytes = &bytes[1..];
            let (peek, meaning) = match &mut self.protocol {
                Protocol::Spdy(spdy) => spdy.client_frame(&self.client_head),
                Protocol::WebSocket(_) => WebSocket::client_frame(&self.client_head),
            };
            match (peek, meaning) {
                (Peek::Incomplete, _) => {}
                (Peek::Frame(length), Meaning::Other) => {
                    self.client_skip = length.saturating_sub(self.client_head.len() as u64);
                    self.client_head.clear();
                    self.client_head.shrink_to(PREVIEW);
                }
                _ => self.ending = Ending::Settled,
            }
        }
    }

    /// Takes the backend's bytes that have not gone on yet.
    pub fn backend_sent(&mut self, bytes: &[u8]) -> Scan {
        let mut whole = skip(&mut self.oversize, bytes.len());
        while self.ending == Ending::Owed {
            let rest = &bytes[whole..];
            let peek = match &self.protocol {
                Protocol::Spdy(_) => Spdy::peek(rest),
                Protocol::WebSocket(_) => WebSocket::peek(rest),
            };
            let length = match peek {
                Peek::Frame(length) if length <= rest.len() as u64 => length,
                Peek::Frame(length) if length > FRAME_LIMIT as u64 && rest.len() >= PREVIEW => length,
                Peek::Frame(_) | Peek::Incomplete => return Scan { whole, failed: false },
                Peek::Invalid => break,
            };
            self.oversize = length;
            let frame = &rest[..skip(&mut self.oversize, rest.len())];
            let meaning = match &mut self.protocol {
                Protocol::Spdy(spdy) => spdy.backend_frame(frame),
                Protocol::WebSocket(websocket) => websocket.backend_frame(frame),
            };
            match meaning {
                Meaning::Other => whole += frame.len(),
                Meaning::FinalStatus => break,
                Meaning::Farewell => {
                    self.oversize = 0;
                    return Scan { whole, failed: true };
                }
            }
        }
        if self.ending == Ending::Owed {
            self.ending = Ending::Settled;
        }
        Scan { whole: bytes.len(), failed: false }
    }

    /// The frames that fail the command, to follow the last whole frame. None where no Status is owed or can be sent.
    pub fn failure(&mut self, reason: &str) -> Option<Vec<u8>> {
        if self.ending != Ending::Owed {
            return None;
        }
        self.ending = Ending::Failed;
        let status = status::failure(StatusCode::BAD_GATEWAY, reason, None);
        match &self.protocol {
            _ if self.oversize > 0 => None,
            Protocol::Spdy(spdy) => spdy.failure(&status),
            Protocol::WebSocket(websocket) => Some(websocket.failure(&status)),
        }
    }

    /// What to send after `failure` when the backend sends nothing more.
    pub fn goodbye(&self) -> &'static [u8] {
        match self.protocol {
            Protocol::Spdy(_) => &[],
            Protocol::WebSocket(_) => over_websocket::CLOSE,
        }
    }

    pub fn has_failed(&self) -> bool {
        self.ending == Ending::Failed
    }
}

/// Takes up to `available` from `left`, and returns how much that was.
fn skip(left: &mut u64, available: usize) -> usize {
    let count = (*left).min(available as u64);
    *left -= count;
    count as usize
}
