//! `kubectl port-forward`: a pair of SPDY streams for each forwarded connection, also inside a WebSocket.

use std::io;

use bytes::Bytes;

use super::pod::{WEB_PAGE, WEB_PORT};
use super::reply::ApiResult;
use super::request::ApiRequest;
use super::upgrade::{self, SpdyEvent, SpdyServer, Subprotocols, UpgradedConn};

const PROTOCOLS: Subprotocols =
    Subprotocols { spdy: &["portforward.k8s.io"], websocket: &["SPDY/3.1+portforward.k8s.io"] };
/// How many forwarded connections one session may have open.
const MAX_PAIRS: usize = 256;

/// The two SPDY streams of one forwarded connection.
struct StreamPair {
    request_id: String,
    error: u32,
    data: Option<u32>,
    /// Line ends in a row, so far. The second ends an HTTP request's head.
    line_ends: u8,
}

pub(crate) fn start(request: ApiRequest) -> ApiResult {
    upgrade::accept(request, &PROTOCOLS, serve)
}

async fn serve(conn: UpgradedConn) -> io::Result<()> {
    let mut spdy = SpdyServer::new(conn);
    let mut pairs: Vec<StreamPair> = Vec::new();
    while pairs.len() <= MAX_PAIRS {
        match spdy.next().await? {
            // Clients open the error stream first.
            SpdyEvent::Opened { stream, headers } => {
                let request_id = upgrade::header(&headers, "requestid");
                if upgrade::header(&headers, "streamtype") == "error" {
                    pairs.push(StreamPair { request_id: request_id.into(), error: stream, data: None, line_ends: 0 });
                } else if let Some(at) = pairs.iter().position(|pair| pair.request_id == request_id) {
                    pairs[at].data = Some(stream);
                    if upgrade::header(&headers, "port") != WEB_PORT {
                        let refusal = format!("connection refused: the demo's pod listens on port {WEB_PORT} only");
                        pairs.swap_remove(at).finish(&mut spdy, Bytes::new(), refusal.into()).await?;
                    }
                }
            }
            SpdyEvent::Data { stream, payload, fin } => {
                let Some(at) = pairs.iter().position(|pair| pair.data == Some(stream)) else { continue };
                if pairs[at].ends_head(&payload) {
                    pairs.swap_remove(at).finish(&mut spdy, WEB_PAGE.into(), Bytes::new()).await?;
                } else if fin {
                    pairs.swap_remove(at).finish(&mut spdy, Bytes::new(), Bytes::new()).await?;
                }
            }
            SpdyEvent::Reset { stream } => pairs.retain(|pair| pair.data != Some(stream) && pair.error != stream),
        }
    }
    spdy.conn.close().await
}

impl StreamPair {
    fn ends_head(&mut self, bytes: &[u8]) -> bool {
        bytes.iter().filter(|&&byte| byte != b'\r').any(|&byte| {
            self.line_ends = if byte == b'\n' { self.line_ends + 1 } else { 0 };
            self.line_ends == 2
        })
    }

    async fn finish(self, spdy: &mut SpdyServer, data: Bytes, error: Bytes) -> io::Result<()> {
        for (stream, bytes) in self.data.map(|stream| (stream, data)).into_iter().chain([(self.error, error)]) {
            if !bytes.is_empty() {
                spdy.write(stream, bytes, false).await?;
            }
            spdy.write(stream, Bytes::new(), true).await?;
        }
        Ok(())
    }
}
