//! Bodies that a test writes and reads piece by piece.

use super::soon;
use bytes::Bytes;
use http::HeaderMap;
use http_body::Frame;
use http_body_util::{BodyExt, Full, StreamBody, combinators::BoxBody};
use hyper::body::Incoming;
use serde_json::Value;
use std::io;
use tokio::sync::mpsc;

pub type Body = BoxBody<Bytes, io::Error>;

pub fn full(bytes: impl Into<Bytes>) -> Body {
    Full::new(bytes.into()).map_err(|never| match never {}).boxed()
}

/// A body, and the end that feeds it. Dropping that end finishes the body cleanly.
pub fn pipe() -> (Feed, Body) {
    let (sender, mut receiver) = mpsc::channel(2);
    (Feed(sender), StreamBody::new(futures_util::stream::poll_fn(move |cx| receiver.poll_recv(cx))).boxed())
}

pub struct Feed(mpsc::Sender<io::Result<Frame<Bytes>>>);

impl Feed {
    /// Waits for room. False once the reader has gone.
    pub async fn send(&self, bytes: impl Into<Bytes>) -> bool {
        self.0.send(Ok(Frame::data(bytes.into()))).await.is_ok()
    }

    pub async fn trailers(self, trailers: HeaderMap) {
        let _ = self.0.send(Ok(Frame::trailers(trailers))).await;
    }

    /// Resets the stream, or closes an HTTP/1.1 connection in mid-body.
    pub async fn abort(self) {
        let _ = self.0.send(Err(io::Error::other("aborted by the test"))).await;
    }

    /// Returns once the reader has gone.
    pub async fn closed(&self) {
        self.0.closed().await;
    }
}

/// A body on its way in.
pub struct Reader {
    body: Incoming,
    buffer: Vec<u8>,
    pub trailers: Option<HeaderMap>,
}

impl Reader {
    pub fn new(body: Incoming) -> Reader {
        Reader { body, buffer: Vec::new(), trailers: None }
    }

    /// Whatever comes next; `None` at a clean end.
    pub async fn chunk(&mut self) -> hyper::Result<Option<Vec<u8>>> {
        while self.buffer.is_empty() {
            if !self.fill().await? {
                return Ok(None);
            }
        }
        Ok(Some(std::mem::take(&mut self.buffer)))
    }

    pub async fn exactly(&mut self, length: usize) -> Vec<u8> {
        while self.buffer.len() < length {
            assert!(self.fill().await.expect("the body was aborted"), "the body ended early");
        }
        self.buffer.drain(..length).collect()
    }

    /// The next line as JSON; `None` at a clean end, which must come between lines.
    pub async fn event(&mut self) -> Option<Value> {
        loop {
            if let Some(end) = memchr::memchr(b'\n', &self.buffer) {
                let line: Vec<u8> = self.buffer.drain(..=end).collect();
                let parsed = serde_json::from_slice(&line);
                return Some(parsed.unwrap_or_else(|_| panic!("not JSON: {}", String::from_utf8_lossy(&line))));
            }
            if !self.fill().await.expect("the watch was aborted") {
                assert_eq!(String::from_utf8_lossy(&self.buffer), "", "the watch ended inside an event");
                return None;
            }
        }
    }

    /// All that is left, or the error if the body was aborted.
    pub async fn rest(&mut self) -> hyper::Result<Vec<u8>> {
        while self.fill().await? {}
        Ok(std::mem::take(&mut self.buffer))
    }

    async fn fill(&mut self) -> hyper::Result<bool> {
        let Some(frame) = soon("more of the body", self.body.frame()).await else { return Ok(false) };
        match frame?.into_data() {
            Ok(data) => self.buffer.extend_from_slice(&data),
            Err(frame) => self.trailers = frame.into_trailers().ok(),
        }
        Ok(true)
    }
}

/// Every value of a header, in order.
pub fn values(headers: &HeaderMap, name: &str) -> Vec<String> {
    headers.get_all(name).iter().map(|value| String::from_utf8_lossy(value.as_bytes()).into_owned()).collect()
}
