//! The client's side of a SPDY connection. It reads no headers, so it holds no decompressor.

use bytes::{Bytes, BytesMut};

use super::wire::{MAX_FRAME, Wire};
use super::{Cause, Fault};
use crate::k8s::spdy::{Frame, HEAD, HeaderWriter};

pub struct Session {
    pub wire: Wire,
    input: BytesMut,
    headers: HeaderWriter,
    next_stream: u32,
}

pub enum Event {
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

impl Session {
    pub fn new(wire: Wire) -> Self {
        Self { wire, input: BytesMut::new(), headers: HeaderWriter::new(), next_stream: 1 }
    }

    pub fn open(&mut self, headers: &[(&str, &str)]) -> u32 {
        let (stream, block) = (self.next_stream, self.headers.write(headers));
        self.next_stream = stream.wrapping_add(2);
        self.queue(&Frame::SynStream { stream, fin: false, block }, 0);
        stream
    }

    pub fn send(&mut self, stream: u32, payload: Bytes) {
        let length = payload.len();
        self.queue(&Frame::Data { stream, fin: false, payload }, length);
    }

    pub fn finish(&mut self, stream: u32) {
        self.queue(&Frame::Data { stream, fin: true, payload: Bytes::new() }, 0);
    }

    fn queue(&mut self, frame: &Frame, payload_length: usize) {
        let mut bytes = Vec::with_capacity(HEAD + payload_length);
        frame.encode(&mut bytes);
        self.wire.send(bytes.into());
    }

    /// Safe to cancel.
    pub async fn next(&mut self) -> Result<Event, Fault> {
        loop {
            let frame = Frame::decode(&mut self.input).map_err(|error| self.damaged(error))?;
            match frame {
                Some(Frame::SynReply { stream, .. }) => return Ok(Event::Accepted(stream)),
                Some(Frame::Data { stream, fin, payload }) => return Ok(Event::Data { stream, payload, last: fin }),
                Some(Frame::Reset { stream, .. }) => {
                    return Ok(Event::Data { stream, payload: Bytes::new(), last: true });
                }
                // A peer that pings and does not read gets no more answers.
                Some(ping @ Frame::Ping { id }) if id % 2 == 0 && !self.wire.is_sending() => self.queue(&ping, 4),
                Some(_) => {}
                None if self.input.len() > MAX_FRAME => return Err(self.damaged("a frame is larger than 1 MiB")),
                None => match self.wire.receive().await? {
                    Some(bytes) if self.input.is_empty() => self.input = bytes.into(),
                    Some(bytes) => self.input.extend_from_slice(&bytes),
                    None => return Ok(Event::Closed),
                },
            }
        }
    }

    fn damaged(&self, problem: impl std::fmt::Display) -> Fault {
        self.wire.fault(Cause::Corrupted, format!("the SPDY framing is damaged: {problem}"))
    }
}
