//! An upgraded connection that sends while it receives, so that one task can drive it and never deadlock.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::mem::MaybeUninit;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::{Buf, Bytes};
use futures_util::{SinkExt, StreamExt};
use http::{HeaderMap, Method};
use hyper::upgrade::Upgraded;
use hyper_util::rt::TokioIo;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio_tungstenite::WebSocketStream;
use tokio_tungstenite::tungstenite::handshake::{client::generate_key, derive_accept_key};
use tokio_tungstenite::tungstenite::protocol::{Role, WebSocketConfig};
use tokio_tungstenite::tungstenite::{self, Message, error::ProtocolError};

use super::fault::{BalancerKind, Fault, FaultCause};
use super::kube_client::KubeClient;
use super::phase::PhaseClock;

/// Kubernetes sends 32 KiB at a time. A frame far past that is a damaged length.
pub(crate) const MAX_FRAME_BYTES: usize = 1 << 20;
/// One TLS record.
const BUFFER_BYTES: usize = 16 * 1024;
/// Each WebSocket keeps this much even while it is idle, and a load test holds thousands. It grows for a larger frame.
const WEBSOCKET_READ_BYTES: usize = 4 * 1024;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub(crate) enum StreamProtocol {
    Spdy,
    Websocket,
}

impl std::fmt::Display for StreamProtocol {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(match self {
            Self::Spdy => "SPDY",
            Self::Websocket => "WebSocket",
        })
    }
}

pub(crate) struct DuplexConn {
    framing: Framing,
    unsent: VecDeque<Bytes>,
    unflushed: bool,
    balancer: Option<BalancerKind>,
}

enum Framing {
    Raw(TokioIo<Upgraded>),
    WebSocket(Box<WebSocketStream<TokioIo<Upgraded>>>),
}

impl DuplexConn {
    pub(crate) async fn spdy(
        client: &KubeClient,
        path: &str,
        offer: &'static str,
        clock: &mut PhaseClock,
    ) -> Result<Self, Fault> {
        const PROTOCOL: &str = "x-stream-protocol-version";
        let headers = [(PROTOCOL, offer), ("content-length", "0")];
        let (io, response) = client.upgrade(Method::POST, path, "SPDY/3.1", &headers, clock).await?;
        chosen(client, &response, PROTOCOL, &[offer])?;
        Ok(Self::new(client, Framing::Raw(io)))
    }

    /// Also returns the subprotocol that the server chose.
    pub(crate) async fn websocket(
        client: &KubeClient,
        path: &str,
        offers: &[&'static str],
        clock: &mut PhaseClock,
    ) -> Result<(Self, &'static str), Fault> {
        const PROTOCOL: &str = "sec-websocket-protocol";
        let (key, offer) = (generate_key(), offers.join(", "));
        let headers = [("sec-websocket-version", "13"), ("sec-websocket-key", &key), (PROTOCOL, &offer)];
        let (io, response) = client.upgrade(Method::GET, path, "websocket", &headers, clock).await?;
        if response.get("sec-websocket-accept").is_none_or(|accept| *accept != derive_accept_key(key.as_bytes())) {
            return Err(client.fault(FaultCause::UpgradeLost, "the 101 has a wrong Sec-WebSocket-Accept"));
        }
        let protocol = chosen(client, &response, PROTOCOL, offers)?;
        let config =
            (WebSocketConfig::default().read_buffer_size(WEBSOCKET_READ_BYTES).write_buffer_size(BUFFER_BYTES))
                .max_frame_size(Some(MAX_FRAME_BYTES))
                .max_message_size(Some(MAX_FRAME_BYTES));
        let socket = WebSocketStream::from_raw_socket(io, Role::Client, Some(config)).await;
        Ok((Self::new(client, Framing::WebSocket(Box::new(socket))), protocol))
    }

    fn new(client: &KubeClient, framing: Framing) -> Self {
        Self { framing, unsent: VecDeque::new(), unflushed: false, balancer: client.balancer() }
    }

    /// Queues bytes, which are written during `receive`. On a WebSocket they are one message.
    pub(crate) fn send(&mut self, bytes: Bytes) {
        self.unsent.push_back(bytes);
    }

    pub(crate) fn is_sending(&self) -> bool {
        !self.unsent.is_empty()
    }

    /// The next bytes, or the next message; None when the peer has closed. Safe to cancel.
    pub(crate) async fn receive(&mut self) -> Result<Option<Bytes>, Fault> {
        let received = poll_fn(|cx| {
            // A failed write is left for the read to report, after any data that the peer sent before it closed.
            if let Poll::Ready(Err(_)) = self.poll_send(cx) {
                self.unsent.clear();
            }
            self.poll_receive(cx)
        });
        received.await.map_err(|error| match error {
            tungstenite::Error::Io(error) => Fault::broken(&error, "without a final Status", self.balancer),
            error => self.fault(FaultCause::Corrupted, format!("the WebSocket framing is damaged: {error}")),
        })
    }

    pub(crate) fn fault(&self, cause: FaultCause, message: impl AsRef<str>) -> Fault {
        Fault::new(cause, message, self.balancer)
    }

    fn poll_send(&mut self, cx: &mut Context<'_>) -> Poll<tungstenite::Result<()>> {
        while let Some(next) = self.unsent.front_mut() {
            match &mut self.framing {
                Framing::Raw(io) => match ready!(Pin::new(io).poll_write(cx, next))? {
                    0 => return Poll::Ready(Err(tungstenite::Error::ConnectionClosed)),
                    count => next.advance(count),
                },
                Framing::WebSocket(socket) => {
                    ready!(socket.poll_ready_unpin(cx))?;
                    socket.start_send_unpin(Message::Binary(std::mem::take(next)))?;
                }
            }
            self.unflushed = true;
            self.unsent.pop_front_if(|bytes| bytes.is_empty());
        }
        if self.unflushed {
            match &mut self.framing {
                Framing::Raw(io) => ready!(Pin::new(io).poll_flush(cx))?,
                Framing::WebSocket(socket) => ready!(socket.poll_flush_unpin(cx))?,
            }
            self.unflushed = false;
        }
        Poll::Ready(Ok(()))
    }

    fn poll_receive(&mut self, cx: &mut Context<'_>) -> Poll<tungstenite::Result<Option<Bytes>>> {
        use tungstenite::Error::Protocol;
        Poll::Ready(Ok(match &mut self.framing {
            Framing::Raw(io) => {
                let mut storage = [MaybeUninit::uninit(); BUFFER_BYTES];
                let mut read = ReadBuf::uninit(&mut storage);
                ready!(Pin::new(io).poll_read(cx, &mut read))?;
                Some(Bytes::copy_from_slice(read.filled())).filter(|bytes| !bytes.is_empty())
            }
            Framing::WebSocket(socket) => loop {
                match ready!(socket.poll_next_unpin(cx)) {
                    None | Some(Ok(Message::Close(_)) | Err(Protocol(ProtocolError::ResetWithoutClosingHandshake))) => {
                        break None;
                    }
                    Some(Ok(Message::Ping(_) | Message::Pong(_))) => {}
                    Some(message) => break Some(message?.into_data()),
                }
            },
        }))
    }
}

fn chosen(
    client: &KubeClient,
    response: &HeaderMap,
    header: &str,
    offers: &[&'static str],
) -> Result<&'static str, Fault> {
    let choice = response.get(header).map_or("none".into(), |value| String::from_utf8_lossy(value.as_bytes()));
    offers.iter().copied().find(|offer| *offer == choice).ok_or_else(|| {
        client.fault(
            FaultCause::NoSharedProtocol,
            format!("we offered {}, and the server chose {choice}", offers.join(", ")),
        )
    })
}
