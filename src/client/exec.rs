//! `cat` in a container, over SPDY or WebSocket. It ends with its input, so it cannot outlive the stream.

use bytes::{Buf, Bytes};
use serde::Deserialize;

use super::fault::{Fault, FaultCause};
use super::kube_client::KubeClient;
use super::phase::PhaseClock;
use super::pods::{PodContainer, escape};
use super::spdy::{SessionEvent, SpdySession};
use super::upgraded::{DuplexConn, StreamProtocol};

const V4: &str = "v4.channel.k8s.io";
const V5: &str = "v5.channel.k8s.io";
/// As much as kubectl puts in a frame.
const MAX_CHUNK_BYTES: usize = 32 * 1024;
/// The most that is kept of the Status, and of standard error.
const MAX_TEXT_BYTES: usize = 16 * 1024;

pub(crate) struct CatExec {
    /// The version that the server chose.
    pub subprotocol: &'static str,
    transport: CatTransport,
    status: Vec<u8>,
    stderr: Vec<u8>,
    succeeded: bool,
    stdout_ended: bool,
}

enum CatTransport {
    Spdy(SpdySession),
    WebSocket(DuplexConn),
}

#[derive(Clone, Copy, PartialEq)]
enum CatChannel {
    Stdin,
    Stdout,
    Stderr,
    Status,
}

/// In the order that kubectl opens them, so they are streams 1, 3, 5 and 7.
const SPDY_STREAMS: [(&str, CatChannel); 4] = [
    ("error", CatChannel::Status),
    ("stdin", CatChannel::Stdin),
    ("stdout", CatChannel::Stdout),
    ("stderr", CatChannel::Stderr),
];
const SPDY_STDIN: u32 = 3;
/// Indexed by a message's first byte.
const WEBSOCKET_CHANNELS: [CatChannel; 4] =
    [CatChannel::Stdin, CatChannel::Stdout, CatChannel::Stderr, CatChannel::Status];
const WEBSOCKET_CLOSE: u8 = 255;

#[derive(Deserialize)]
struct ExecStatus {
    status: String,
    #[serde(default)]
    message: String,
}

impl CatExec {
    /// Returns when input can be sent, which is well before `cat` runs. It never tries the other protocol.
    pub(crate) async fn cat(
        client: &KubeClient,
        container: &PodContainer,
        protocol: StreamProtocol,
        clock: &mut PhaseClock,
    ) -> Result<Self, Fault> {
        let mut path = client.pod_path(&container.pod) + "/exec?command=cat&stdin=true&stdout=true&stderr=true";
        if let Some(name) = &container.name {
            path += &format!("&container={}", escape(name));
        }
        let (transport, subprotocol) = match protocol {
            StreamProtocol::Spdy => {
                (CatTransport::Spdy(open_streams(DuplexConn::spdy(client, &path, V4, clock).await?).await?), V4)
            }
            StreamProtocol::Websocket => {
                let (conn, chosen) = DuplexConn::websocket(client, &path, &[V5, V4], clock).await?;
                (CatTransport::WebSocket(conn), chosen)
            }
        };
        Ok(Self {
            subprotocol,
            transport,
            status: Vec::new(),
            stderr: Vec::new(),
            succeeded: false,
            stdout_ended: false,
        })
    }

    /// Queues input, which is written during `receive`.
    pub(crate) fn send(&mut self, mut bytes: Bytes) {
        while !bytes.is_empty() {
            let chunk = bytes.split_to(bytes.len().min(MAX_CHUNK_BYTES));
            match &mut self.transport {
                CatTransport::Spdy(session) => session.send(SPDY_STDIN, chunk),
                CatTransport::WebSocket(conn) => conn.send([&[0], &chunk[..]].concat().into()),
            }
        }
    }

    /// Ends the input. False where the protocol cannot: with v4 over WebSocket, only closing the connection does.
    pub(crate) fn close_stdin(&mut self) -> bool {
        match &mut self.transport {
            CatTransport::Spdy(session) => session.finish(SPDY_STDIN),
            CatTransport::WebSocket(conn) if self.subprotocol == V5 => {
                conn.send(Bytes::from_static(&[WEBSOCKET_CLOSE, 0]))
            }
            CatTransport::WebSocket(_) => return false,
        }
        true
    }

    /// The next output; None after a Status that says Success. Any other end is a fault. Safe to cancel.
    pub(crate) async fn receive(&mut self) -> Result<Option<Bytes>, Fault> {
        while !(self.succeeded && self.stdout_ended) {
            let (channel, bytes) = match self.next_chunk().await {
                Ok(Some(chunk)) => chunk,
                _ if self.succeeded => break,
                Ok(None) => return Err(self.fault(FaultCause::Closed, "the connection ended without a final Status")),
                Err(fault) => return Err(fault),
            };
            match channel {
                _ if bytes.is_empty() => {}
                CatChannel::Stdout => return Ok(Some(bytes)),
                CatChannel::Stderr => append_bounded(&mut self.stderr, &bytes),
                CatChannel::Status => self.take_status(&bytes)?,
                CatChannel::Stdin => {
                    return Err(self.fault(FaultCause::Corrupted, "output came on the input's channel"));
                }
            }
        }
        Ok(None)
    }

    async fn next_chunk(&mut self) -> Result<Option<(CatChannel, Bytes)>, Fault> {
        let (channel, bytes) = loop {
            match &mut self.transport {
                CatTransport::Spdy(session) => match session.next().await? {
                    SessionEvent::Data { stream, payload, last } => {
                        let known = if stream % 2 == 1 { SPDY_STREAMS.get(stream as usize / 2) } else { None };
                        let channel = known.map(|(_, channel)| *channel);
                        self.stdout_ended |= last && channel == Some(CatChannel::Stdout);
                        break (channel, payload);
                    }
                    SessionEvent::Accepted(_) => {}
                    SessionEvent::Closed => return Ok(None),
                },
                CatTransport::WebSocket(conn) => {
                    let Some(mut message) = conn.receive().await? else { return Ok(None) };
                    if let Some(number) = message.try_get_u8().ok().filter(|number| *number != WEBSOCKET_CLOSE) {
                        break (WEBSOCKET_CHANNELS.get(usize::from(number)).copied(), message);
                    }
                }
            }
        };
        let channel = channel.ok_or_else(|| self.fault(FaultCause::Corrupted, "output came on an unknown channel"))?;
        Ok(Some((channel, bytes)))
    }

    fn take_status(&mut self, bytes: &[u8]) -> Result<(), Fault> {
        append_bounded(&mut self.status, bytes);
        match serde_json::from_slice::<ExecStatus>(&self.status) {
            Ok(status) if status.status == "Success" => self.succeeded = true,
            Ok(ExecStatus { message, .. }) => {
                let said = format!("the stream ended with: {message} {}", String::from_utf8_lossy(&self.stderr));
                let says = |text| message.to_lowercase().contains(text);
                let cause = if says("executable file") || says("exit code 126") || says("exit code 127") {
                    FaultCause::CommandFailed
                } else if says("upgrade headers") {
                    FaultCause::UpgradeLost
                } else {
                    FaultCause::Aborted
                };
                return Err(self.fault(cause, said));
            }
            Err(error) if error.is_eof() && self.status.len() < MAX_TEXT_BYTES => {}
            Err(_) => {
                let text = String::from_utf8_lossy(&self.status);
                return Err(self.fault(FaultCause::Corrupted, format!("the final Status is not one: {text}")));
            }
        }
        Ok(())
    }

    fn fault(&self, cause: FaultCause, message: impl AsRef<str>) -> Fault {
        let (CatTransport::Spdy(SpdySession { conn, .. }) | CatTransport::WebSocket(conn)) = &self.transport;
        conn.fault(cause, message)
    }
}

/// Returns once standard input is accepted. Output cannot come before input, but a Status can.
async fn open_streams(conn: DuplexConn) -> Result<SpdySession, Fault> {
    let mut session = SpdySession::new(conn);
    for (kind, _) in SPDY_STREAMS {
        session.open(&[("streamtype", kind)]);
    }
    loop {
        match session.next().await? {
            SessionEvent::Accepted(SPDY_STDIN) => return Ok(session),
            SessionEvent::Accepted(_) => {}
            SessionEvent::Data { payload, .. } => {
                let said = String::from_utf8_lossy(&payload);
                return Err(session
                    .conn
                    .fault(FaultCause::Aborted, format!("the server refused a SPDY stream. {said}")));
            }
            SessionEvent::Closed => {
                return Err(session.conn.fault(FaultCause::Closed, "the connection ended just after the 101"));
            }
        }
    }
}

fn append_bounded(text: &mut Vec<u8>, more: &[u8]) {
    text.extend_from_slice(&more[..more.len().min(MAX_TEXT_BYTES - text.len())]);
}
