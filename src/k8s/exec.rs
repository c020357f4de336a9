//! Follows the frames of an exec or attach tunnel, so that one that is cut can be ended with a Failure Status.
//!
//! Without that Status, kubectl takes the end of a SPDY stream for success.
//!
//! It also answers the client's pings while output flows. An apiserver closes a finished exec with its tail still
//! unsent, and a ping that then reaches it resets the connection and destroys that tail.

mod frame;
mod over_spdy;
mod over_websocket;
#[cfg(test)]
mod tests;

use http::header::{SEC_WEBSOCKET_EXTENSIONS, SEC_WEBSOCKET_PROTOCOL, UPGRADE};
use http::{HeaderMap, StatusCode};

use self::frame::{Meaning, Peek, Ping};
use self::over_spdy::Spdy;
use self::over_websocket::WebSocket;
use super::status;

/// An unfinished frame is held up to this size. Container runtimes write 32 KiB at a time.
pub const FRAME_LIMIT: usize = 1 << 20;
/// Enough of a frame to hold its head and the field that says which stream it is for.
const PREVIEW: usize = 16;
/// With this much of our answers unread by the client, its pings are left to the backend again.
const MAX_PONG_BYTES: usize = 1024;

pub struct Tracker {
    protocol: Protocol,
    ending: Ending,
    /// What is still to come of a backend's frame that was too large to hold.
    oversize: u64,
    /// The start of the client's next frame, and what is still to come of its current one.
    client_head: Vec<u8>,
    client_skip: u64,
    /// The backend has sent output since the client's last ping.
    output_flows: bool,
    /// Output waits for the client to read.
    backlogged: bool,
    /// Either side has sent more than pings since `take_activity`.
    active: bool,
    /// Our answers to pings, which the client is still to be sent.
    pongs: Vec<u8>,
}

enum Protocol {
    Spdy(Spdy),
    WebSocket(WebSocket),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ending {
    /// The client is still owed a Status.
    Owed,
    /// The backend has sent its Status, which has no exit code if the command could not be run.
    Finished {
        exit_code: Option<i32>,
    },
    ClientLeft,
    /// The bytes are not what was agreed, so they are only relayed.
    Unknown,
    /// The client has a Status of ours.
    Failed,
}

/// What becomes of the client's bytes. Any beyond these are to be shown again.
#[derive(Debug, PartialEq, Eq)]
pub struct ClientScan {
    /// So many go on to the backend.
    pub passed: usize,
    /// So many behind them are a ping that we answer, and do not go on.
    pub answered: usize,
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
            output_flows: false,
            backlogged: false,
            active: false,
            pongs: Vec::new(),
        })
    }

    /// Takes the client's bytes that have not gone on yet.
    pub fn client_sent(&mut self, bytes: &[u8]) -> ClientScan {
        let mut passed = 0;
        while self.ending == Ending::Owed && passed < bytes.len() {
            let rest = &bytes[passed..];
            if self.client_skip > 0 {
                (passed, self.active) = (passed + skip(&mut self.client_skip, rest.len()), true);
                continue;
            }
            match self.ping(rest) {
                Ping::No => {
                    self.client_byte(rest[0]);
                    passed += 1;
                }
                Ping::Incomplete => return ClientScan { passed, answered: 0 },
                Ping::Frame { length, pong } => {
                    let is_risky = std::mem::take(&mut self.output_flows) || self.backlogged;
                    if let Some(pong) = pong.filter(|_| is_risky && self.pongs.len() < MAX_PONG_BYTES) {
                        self.pongs.extend(pong);
                        return ClientScan { passed, answered: length };
                    }
                    passed += length;
                }
            }
        }
        ClientScan { passed: bytes.len(), answered: 0 }
    }

    fn ping(&self, bytes: &[u8]) -> Ping {
        match self.protocol {
            _ if !self.client_head.is_empty() => Ping::No,
            Protocol::Spdy(_) => Spdy::ping(bytes),
            Protocol::WebSocket(_) => WebSocket::ping(bytes),
        }
    }

    /// Takes one byte of the start of a client's frame.
    fn client_byte(&mut self, byte: u8) {
        self.client_head.push(byte);
        let (peek, meaning) = match &mut self.protocol {
            Protocol::Spdy(spdy) => spdy.client_frame(&self.client_head),
            Protocol::WebSocket(_) => WebSocket::client_frame(&self.client_head),
        };
        match (peek, meaning) {
            (Peek::Incomplete, _) => {}
            (Peek::Invalid, _) => self.ending = Ending::Unknown,
            (Peek::Frame(_), Meaning::Farewell) => self.ending = Ending::ClientLeft,
            (Peek::Frame(length), _) => {
                self.client_skip = length.saturating_sub(self.client_head.len() as u64);
                self.client_head.clear();
                self.client_head.shrink_to(PREVIEW);
            }
        }
    }

    /// Takes the backend's bytes that have not gone on yet.
    pub fn backend_sent(&mut self, bytes: &[u8]) -> Scan {
        let mut whole = skip(&mut self.oversize, bytes.len());
        if whole > 0 {
            (self.output_flows, self.active) = (true, true);
        }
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
                Peek::Invalid => {
                    self.ending = Ending::Unknown;
                    break;
                }
            };
            self.oversize = length;
            let frame = &rest[..skip(&mut self.oversize, rest.len())];
            let meaning = match &mut self.protocol {
                Protocol::Spdy(spdy) => spdy.backend_frame(frame),
                Protocol::WebSocket(websocket) => websocket.backend_frame(frame),
            };
            match meaning {
                Meaning::Ping => whole += frame.len(),
                Meaning::Other => (whole, self.output_flows, self.active) = (whole + frame.len(), true, true),
                Meaning::FinalStatus(status) => self.ending = Ending::Finished { exit_code: exit_code(status) },
                Meaning::Farewell => {
                    self.oversize = 0;
                    return Scan { whole, failed: true };
                }
            }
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

    pub fn ending(&self) -> Ending {
        self.ending
    }

    /// Says whether output waits for the client to read. More may then wait in the apiserver.
    pub fn set_backlogged(&mut self, backlogged: bool) {
        self.backlogged = backlogged;
    }

    /// Keeps a WebSocket client from timing out (RFC 6455, 5.5.3). A SPDY client waits for its answers without limit.
    pub fn pong_unasked(&mut self) {
        if matches!(self.protocol, Protocol::WebSocket(_)) && self.pongs.is_empty() {
            self.pongs.extend(over_websocket::EMPTY_PONG);
        }
    }

    /// The frames to send to the client behind the last whole frame.
    pub fn take_pongs(&mut self) -> Vec<u8> {
        if self.ending == Ending::Owed && self.oversize == 0 { std::mem::take(&mut self.pongs) } else { Vec::new() }
    }

    /// Whether either side has sent more than pings since the last call.
    pub fn take_activity(&mut self) -> bool {
        std::mem::take(&mut self.active) || self.ending != Ending::Owed
    }
}

/// Reads a final Status as client-go's `errorDecoderV4` does.
fn exit_code(status: &[u8]) -> Option<i32> {
    let status: serde_json::Value = serde_json::from_slice(status).ok()?;
    if status["status"] == "Success" {
        return Some(0);
    }
    let cause = status["details"]["causes"].as_array()?.iter().find(|cause| cause["reason"] == "ExitCode")?;
    cause["message"].as_str()?.parse().ok()
}

/// Takes up to `available` from `left`, and returns how much that was.
fn skip(left: &mut u64, available: usize) -> usize {
    let count = (*left).min(available as u64);
    *left -= count;
    count as usize
}
