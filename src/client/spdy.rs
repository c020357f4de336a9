//! The client's side of a SPDY connection. It reads no headers, so it holds no decompressor.

use bytes::{Bytes, BytesMut};

use super::fault::{Fault, FaultCause};
use super::upgraded::{DuplexConn, MAX_FRAME_BYTES};
use crate::k8s::spdy::{Frame, HEAD, HeaderWriter};

pub(crate) struct SpdySession {
    pub conn: DuplexConn,
    input: BytesMut,
    headers: HeaderWriter,
    next_stream: u32,
}

pub(crate) enum SessionEvent {
    /// The server has accepted a stream. Go drops data that comes before this.
    Accepted(u32),
    /// `last` is also set when the server resets the stream, which is how Kubernetes usually ends one.
    Data {
        stream: u32,
        payload: Bytes,
        last: bool,
    },
    Closed,
}

impl SpdySession {
    pub(crate) fn new(conn: DuplexConn) -> Self {
        Self { conn, input: BytesMut::new(), headers: HeaderWriter::new(), next_stream: 1 }
    }

    pub(crate) fn open(&mut self, headers: &[(&str, &str)]) -> u32 {
        let (stream, block) = (self.next_stream, self.headers.write(headers));
        self.next_stream = stream.wrapping_add(2);
        self.queue(&Frame::SynStream { stream, fin: false, block }, 0);
        stream
    }

    pub(crate) fn send(&mut self, stream: u32, payload: Bytes) {
        let length = payload.len();
        self.queue(&Frame::Data { stream, fin: false, payload }, length);
    }

    pub(crate) fn finish(&mut self, stream: u32) {
        self.queue(&Frame::Data { stream, fin: true, payload: Bytes::new() }, 0);
    }

    fn queue(&mut self, frame: &Frame, payload_length: usize) {
        let mut bytes = Vec::with_capacity(HEAD + payload_length);
        frame.encode(&mut bytes);
        self.conn.send(bytes.into());
    }

    /// Safe to cancel.
    pub(crate) async fn next(&mut self) -> Result<SessionEvent, Fault> {
        loop {
            let frame = Frame::decode(&mut self.input).map_err(|error| self.damaged(error))?;
            match frame {
                Some(Frame::SynReply { stream, .. }) => return Ok(SessionEvent::Accepted(stream)),
                Some(Frame::Data { stream, fin, payload }) => {
                    return Ok(SessionEvent::Data { stream, payload, last: fin });
                }
                Some(Frame::Reset { stream, .. }) => {
                    return Ok(SessionEvent::Data { stream, payload: Bytes::new(), last: true });
                }
                // A peer that pings and does not read gets no more replies.
                Some(ping @ Frame::Ping { id }) if id % 2 == 0 && !self.conn.is_sending() => self.queue(&ping, 4),
                Some(_) => {}
                None if self.input.len() > MAX_FRAME_BYTES => return Err(self.damaged("a frame is larger than 1 MiB")),
                None => match self.conn.receive().await? {
                    Some(bytes) if self.input.is_empty() => self.input = bytes.into(),
                    Some(bytes) => self.input.extend_from_slice(&bytes),
                    None => return Ok(SessionEvent::Closed),
                },
            }
        }
    }

    fn damaged(&self, problem: impl std::fmt::Display) -> Fault {
        self.conn.fault(FaultCause::Corrupted, format!("the SPDY framing is damaged: {problem}"))
    }
}
