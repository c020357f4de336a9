//! `cat` in a container, over SPDY or WebSocket. It ends with its input, so it cannot outlive the stream.

use bytes::{Buf, Bytes};
use serde::{Deserialize, Serialize};

use super::session::{Event, Session};
use super::wire::Wire;
use super::{Cause, Client, Container, Fault, escape};

const V4: &str = "v4.channel.k8s.io";
const V5: &str = "v5.channel.k8s.io";
/// As much as kubectl puts in a frame.
const PIECE: usize = 32 * 1024;
/// The most that is kept of the Status, and of standard error.
const MAX_TEXT: usize = 16 * 1024;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Protocol {
    Spdy,
    Websocket,
}

impl std::fmt::Display for Protocol {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(match self {
            Self::Spdy => "SPDY",
            Self::Websocket => "WebSocket",
        })
    }
}

pub struct Exec {
    /// The version that the server chose.
    pub subprotocol: &'static str,
    carrier: Carrier,
    status: Vec<u8>,
    stderr: Vec<u8>,
    succeeded: bool,
    stdout_ended: bool,
}

enum Carrier {
    Spdy(Session),
    WebSocket(Wire),
}

#[derive(Clone, Copy, PartialEq)]
enum Channel {
    Stdin,
    Stdout,
    Stderr,
    Status,
}

/// In the order that kubectl opens them, so they are streams 1, 3, 5 and 7.
const SPDY_STREAMS: [(&str, Channel); 4] =
    [("error", Channel::Status), ("stdin", Channel::Stdin), ("stdout", Channel::Stdout), ("stderr", Channel::Stderr)];
const SPDY_STDIN: u32 = 3;
/// By a message's first byte.
const WEBSOCKET_CHANNELS: [Channel; 4] = [Channel::Stdin, Channel::Stdout, Channel::Stderr, Channel::Status];
const WEBSOCKET_CLOSE: u8 = 255;

#[derive(Deserialize)]
struct Status {
    status: String,
    #[serde(default)]
    message: String,
}

impl Exec {
    /// Returns when input can be sent, which is well before `cat` runs. It never tries the other protocol.
    pub async fn cat(client: &Client, container: &Container, protocol: Protocol) -> Result<Self, Fault> {
        let mut path = client.pod_path(&container.pod) + "/exec?command=cat&stdin=true&stdout=true&stderr=true";
        if let Some(name) = &container.name {
            path += &format!("&container={}", escape(name));
        }
        let (carrier, subprotocol) = match protocol {
            Protocol::Spdy => (Carrier::Spdy(open_streams(Wire::spdy(client, &path, V4).await?).await?), V4),
            Protocol::Websocket => {
                let (wire, chosen) = Wire::websocket(client, &path, &[V5, V4]).await?;
                (Carrier::WebSocket(wire), chosen)
            }
        };
        Ok(Self { subprotocol, carrier, status: Vec::new(), stderr: Vec::new(), succeeded: false, stdout_ended: false })
    }

    /// Queues input, which leaves during `receive`.
    pub fn send(&mut self, mut bytes: Bytes) {
        while !bytes.is_empty() {
            let piece = bytes.split_to(bytes.len().min(PIECE));
            match &mut self.carrier {
                Carrier::Spdy(session) => session.send(SPDY_STDIN, piece),
                Carrier::WebSocket(wire) => wire.send([&[0], &piece[..]].concat().into()),
            }
        }
    }

    /// Ends the input. False where the protocol cannot: with v4 over WebSocket, only closing the connection does.
    pub fn close_stdin(&mut self) -> bool {
        match &mut self.carrier {
            Carrier::Spdy(session) => session.finish(SPDY_STDIN),
            Carrier::WebSocket(wire) if self.subprotocol == V5 => wire.send(Bytes::from_static(&[WEBSOCKET_CLOSE, 0])),
            Carrier::WebSocket(_) => return false,
        }
        true
    }

    /// The next output; None after a Status that says Success. Any other end is a fault. Safe to cancel.
    pub async fn receive(&mut self) -> Result<Option<Bytes>, Fault> {
        while !(self.succeeded && self.stdout_ended) {
            let (channel, bytes) = match self.next_piece().await {
                Ok(Some(piece)) => piece,
                _ if self.succeeded => break,
                Ok(None) => return Err(self.fault(Cause::Closed, "the connection ended without a final Status")),
                Err(fault) => return Err(fault),
            };
            match channel {
                _ if bytes.is_empty() => {}
                Channel::Stdout => return Ok(Some(bytes)),
                Channel::Stderr => keep(&mut self.stderr, &bytes),
                Channel::Status => self.take_status(&bytes)?,
                Channel::Stdin => return Err(self.fault(Cause::Corrupted, "output came on the input's channel")),
            }
        }
        Ok(None)
    }

    async fn next_piece(&mut self) -> Result<Option<(Channel, Bytes)>, Fault> {
        let (channel, bytes) = loop {
            match &mut self.carrier {
                Carrier::Spdy(session) => match session.next().await? {
                    Event::Data { stream, payload, last } => {
                        let known = SPDY_STREAMS.get(stream as usize / 2).filter(|_| stream % 2 == 1);
                        let channel = known.map(|(_, channel)| *channel);
                        self.stdout_ended |= last && channel == Some(Channel::Stdout);
                        break (channel, payload);
                    }
                    Event::Accepted(_) => {}
                    Event::Closed => return Ok(None),
                },
                Carrier::WebSocket(wire) => {
                    let Some(mut message) = wire.receive().await? else { return Ok(None) };
                    if let Some(number) = message.try_get_u8().ok().filter(|number| *number != WEBSOCKET_CLOSE) {
                        break (WEBSOCKET_CHANNELS.get(usize::from(number)).copied(), message);
                    }
                }
            }
        };
        let channel = channel.ok_or_else(|| self.fault(Cause::Corrupted, "output came on an unknown channel"))?;
        Ok(Some((channel, bytes)))
    }

    fn take_status(&mut self, bytes: &[u8]) -> Result<(), Fault> {
        keep(&mut self.status, bytes);
        match serde_json::from_slice::<Status>(&self.status) {
            Ok(status) if status.status == "Success" => self.succeeded = true,
            Ok(Status { message, .. }) => {
                let said = format!("the stream ended with: {message} {}", String::from_utf8_lossy(&self.stderr));
                let says = |text| message.to_lowercase().contains(text);
                let cause = match () {
                    () if says("executable file") || says("exit code 126") || says("exit code 127") => {
                        Cause::CommandFailed
                    }
                    () if says("upgrade headers") => Cause::UpgradeLost,
                    () => Cause::Aborted,
                };
                return Err(self.fault(cause, said));
            }
            Err(error) if error.is_eof() && self.status.len() < MAX_TEXT => {}
            Err(_) => {
                let text = String::from_utf8_lossy(&self.status);
                return Err(self.fault(Cause::Corrupted, format!("the final Status is not one: {text}")));
            }
        }
        Ok(())
    }

    fn fault(&self, cause: Cause, message: impl AsRef<str>) -> Fault {
        let (Carrier::Spdy(Session { wire, .. }) | Carrier::WebSocket(wire)) = &self.carrier;
        wire.fault(cause, message)
    }
}

/// Returns once standard input is accepted. Output cannot come before input, but a Status can.
async fn open_streams(wire: Wire) -> Result<Session, Fault> {
    let mut session = Session::new(wire);
    for (kind, _) in SPDY_STREAMS {
        session.open(&[("streamtype", kind)]);
    }
    loop {
        match session.next().await? {
            Event::Accepted(SPDY_STDIN) => return Ok(session),
            Event::Accepted(_) => {}
            Event::Data { payload, .. } => {
                let said = String::from_utf8_lossy(&payload);
                return Err(session.wire.fault(Cause::Aborted, format!("the server refused a SPDY stream. {said}")));
            }
            Event::Closed => return Err(session.wire.fault(Cause::Closed, "the connection ended just after the 101")),
        }
    }
}

fn keep(text: &mut Vec<u8>, more: &[u8]) {
    text.extend_from_slice(&more[..more.len().min(MAX_TEXT - text.len())]);
}
