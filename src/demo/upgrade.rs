//! The switch from HTTP to SPDY or WebSocket, and the connection after it.

use std::io;
use std::time::Duration;

use bytes::{Bytes, BytesMut};
use futures_util::{SinkExt, StreamExt};
use http::header::{CONNECTION, SEC_WEBSOCKET_ACCEPT, SEC_WEBSOCKET_KEY, SEC_WEBSOCKET_PROTOCOL, UPGRADE};
use http::{HeaderMap, HeaderName, HeaderValue, StatusCode};
use hyper::upgrade::Upgraded;
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio_tungstenite::WebSocketStream;
use tokio_tungstenite::tungstenite::Message;
use tokio_tungstenite::tungstenite::handshake::derive_accept_key;
use tokio_tungstenite::tungstenite::protocol::frame::coding::CloseCode;
use tokio_tungstenite::tungstenite::protocol::{CloseFrame, Role, WebSocketConfig};
use tokio_util::sync::CancellationToken;

use super::reply::{ApiError, ApiResponse, ApiResult};
use super::request::ApiRequest;
use crate::k8s::spdy::{Frame, HeaderReader, HeaderWriter};

/// The read buffer is small, since thousands of idle streams each hold one.
const READ_BUFFER_BYTES: usize = 4096;
/// How long a client has to close its side after ours.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(30);

/// The protocols that a handler speaks, the best first.
pub(crate) struct Subprotocols {
    pub spdy: &'static [&'static str],
    pub websocket: &'static [&'static str],
}

/// Answers 101, and gives the connection to `serve`. `serve` fails if the client leaves or breaks the protocol.
/// A `CancellationToken` among the request's extensions ends it.
pub(crate) fn accept<F>(
    request: ApiRequest,
    known: &Subprotocols,
    serve: impl FnOnce(UpgradedConn) -> F + Send + 'static,
) -> ApiResult
where
    F: Future<Output = io::Result<()>> + Send,
{
    let headers = request.headers();
    let mut response = ApiResponse::default();
    *response.status_mut() = StatusCode::SWITCHING_PROTOCOLS;
    let websocket_key = if has_token(headers, &UPGRADE, "websocket") { headers.get(SEC_WEBSOCKET_KEY) } else { None };
    let is_websocket = websocket_key.is_some();
    let (upgrade, offer, known) = if let Some(key) = websocket_key {
        let accept = derive_accept_key(key.as_bytes()).try_into().expect("base64 fits a header");
        response.headers_mut().insert(SEC_WEBSOCKET_ACCEPT, accept);
        ("websocket", SEC_WEBSOCKET_PROTOCOL, known.websocket)
    } else {
        ("SPDY/3.1", HeaderName::from_static("x-stream-protocol-version"), known.spdy)
    };
    if !has_token(headers, &CONNECTION, "upgrade") || !has_token(headers, &UPGRADE, upgrade) {
        return Err(ApiError::bad_request("Upgrade request required"));
    }
    let Some(protocol) = known.iter().find(|protocol| has_token(headers, &offer, protocol)) else {
        return Err(ApiError::bad_request(format!("{offer} must offer one of {known:?}")));
    };
    for (name, value) in [(CONNECTION, "Upgrade"), (UPGRADE, upgrade), (offer, protocol)] {
        response.headers_mut().insert(name, HeaderValue::from_static(value));
    }

    let stopped = request.extensions().get::<CancellationToken>().cloned().unwrap_or_default();
    let upgraded = hyper::upgrade::on(request);
    tokio::spawn(stopped.run_until_cancelled_owned(async move {
        let io = TokioIo::new(upgraded.await.map_err(io::Error::other)?);
        let conn = if is_websocket {
            let config = WebSocketConfig::default().read_buffer_size(READ_BUFFER_BYTES);
            UpgradedConn::WebSocket(Box::new(WebSocketStream::from_raw_socket(io, Role::Server, Some(config)).await))
        } else {
            UpgradedConn::Raw(io)
        };
        serve(conn).await
    }));
    Ok(response)
}

fn has_token(headers: &HeaderMap, name: &HeaderName, token: &str) -> bool {
    let lines = headers.get_all(name).into_iter().filter_map(|value| value.to_str().ok());
    lines.flat_map(|line| line.split(',')).any(|each| each.trim().eq_ignore_ascii_case(token))
}

pub(crate) enum UpgradedConn {
    Raw(TokioIo<Upgraded>),
    WebSocket(Box<WebSocketStream<TokioIo<Upgraded>>>),
}

impl UpgradedConn {
    /// Appends the next bytes; over WebSocket, one whole message. The client's end is an error.
    pub(crate) async fn read(&mut self, into: &mut BytesMut) -> io::Result<()> {
        match self {
            Self::Raw(io) => {
                into.reserve(READ_BUFFER_BYTES);
                if io.read_buf(into).await? > 0 {
                    return Ok(());
                }
            }
            Self::WebSocket(socket) => {
                while let Some(message) = socket.next().await {
                    if let Message::Binary(bytes) = message.map_err(io::Error::other)? {
                        into.extend_from_slice(&bytes);
                        return Ok(());
                    }
                }
            }
        }
        Err(io::ErrorKind::UnexpectedEof.into())
    }

    pub(crate) async fn write(&mut self, bytes: Vec<u8>) -> io::Result<()> {
        match self {
            Self::Raw(io) => {
                io.write_all(&bytes).await?;
                io.flush().await
            }
            Self::WebSocket(socket) => socket.send(Message::binary(bytes)).await.map_err(io::Error::other),
        }
    }

    /// Ends our side, then reads on: to close with input unread would reset the connection and lose our last bytes.
    pub(crate) async fn close(&mut self) -> io::Result<()> {
        match self {
            Self::Raw(io) => io.shutdown().await?,
            Self::WebSocket(socket) => {
                let normal = CloseFrame { code: CloseCode::Normal, reason: "".into() };
                socket.send(Message::Close(Some(normal))).await.map_err(io::Error::other)?;
            }
        }
        let drain = async { while self.read(&mut BytesMut::new()).await.is_ok() {} };
        Ok(tokio::time::timeout(CLOSE_TIMEOUT, drain).await?)
    }
}

/// The server's side of a SPDY session. It accepts each stream and answers pings.
pub(crate) struct SpdyServer {
    pub conn: UpgradedConn,
    input: BytesMut,
    /// None once no more streams are expected.
    headers: Option<HeaderReader>,
    replies: HeaderWriter,
}

pub(crate) enum SpdyEvent {
    Opened { stream: u32, headers: Vec<(String, String)> },
    Data { stream: u32, payload: Bytes, fin: bool },
    Reset { stream: u32 },
}

impl SpdyServer {
    pub(crate) fn new(conn: UpgradedConn) -> Self {
        Self { conn, input: BytesMut::new(), headers: Some(HeaderReader::new()), replies: HeaderWriter::new() }
    }

    pub(crate) async fn next(&mut self) -> io::Result<SpdyEvent> {
        loop {
            match Frame::decode(&mut self.input).map_err(io::Error::other)? {
                None => self.conn.read(&mut self.input).await?,
                Some(Frame::Data { stream, fin, payload }) => return Ok(SpdyEvent::Data { stream, payload, fin }),
                Some(Frame::Reset { stream, .. }) => return Ok(SpdyEvent::Reset { stream }),
                Some(ping @ Frame::Ping { .. }) => self.send(ping).await?,
                Some(Frame::SynStream { stream, block, .. }) => {
                    let reader = self.headers.as_mut().ok_or(io::ErrorKind::InvalidData)?;
                    let headers = reader.read(&block).map_err(io::Error::other)?;
                    let block = self.replies.write(&[]);
                    self.send(Frame::SynReply { stream, fin: false, block }).await?;
                    return Ok(SpdyEvent::Opened { stream, headers });
                }
                Some(_) => {}
            }
        }
    }

    /// Frees the decompressor.
    pub(crate) fn expect_no_more_streams(&mut self) {
        self.headers = None;
    }

    pub(crate) async fn write(&mut self, stream: u32, payload: Bytes, fin: bool) -> io::Result<()> {
        self.send(Frame::Data { stream, fin, payload }).await
    }

    async fn send(&mut self, frame: Frame) -> io::Result<()> {
        let mut bytes = Vec::new();
        frame.encode(&mut bytes);
        self.conn.write(bytes).await
    }
}

/// The value of a SPDY stream's header, or an empty string.
pub(crate) fn header<'a>(headers: &'a [(String, String)], name: &str) -> &'a str {
    headers.iter().find(|(key, _)| key == name).map_or("", |(_, value)| value)
}
