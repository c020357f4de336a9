//! One end of one SPDY session: how its bytes are read, and what waits to be sent to it.

use tokio_tungstenite::tungstenite::protocol::frame::coding::{Control, Data, OpCode};

use super::error::Error;
use super::websocket::{self, Unwrapped, Unwrapper};
use crate::k8s::pod_stream::StreamProtocol;
use crate::k8s::spdy::{Frame, FrameReader, Head, HeaderReader, HeaderWriter, Kind, Piece};
use crate::net::Buffer;

/// A session begins with a control frame of version 3.
const GREETING: [u8; 2] = [0x80, 3];
/// Of the DATA frames that we send. Go's reader gathers each whole.
const MAX_DATA_BYTES: usize = 64 * 1024;

pub(super) type Headers = Vec<(String, String)>;

pub(super) struct Peer {
    pub output: Buffer,
    pub header_reader: HeaderReader,
    header_writer: HeaderWriter,
    frames: FrameReader,
    websocket: Option<Unwrapper>,
    is_backend: bool,
    /// What has not yet arrived of `GREETING`.
    awaited: &'static [u8],
}

/// Bytes from a peer, as far as they have been read.
pub(super) struct Input<'a> {
    raw: &'a mut [u8],
    unwrapped: &'a [u8],
}

impl<'a> Input<'a> {
    pub(super) fn new(raw: &'a mut [u8]) -> Self {
        Self { raw, unwrapped: &[] }
    }
}

impl Peer {
    pub(super) fn new(protocol: StreamProtocol, is_backend: bool) -> Self {
        Self {
            output: Buffer::default(),
            header_reader: HeaderReader::new(),
            header_writer: HeaderWriter::new(),
            frames: FrameReader::default(),
            websocket: (protocol == StreamProtocol::WebSocket).then(Unwrapper::default),
            is_backend,
            awaited: &GREETING,
        }
    }

    /// The next piece of SPDY, or `None` once all of `input` is taken. It answers a WebSocket's pings, and counts them.
    pub(super) fn next<'a>(&mut self, input: &mut Input<'a>, pings: &mut usize) -> Result<Option<Piece<'a>>, Error> {
        loop {
            if let Some(piece) = self.frames.next(&mut input.unwrapped)? {
                return Ok(Some(piece));
            }
            input.unwrapped = match &mut self.websocket {
                None if input.raw.is_empty() => return Ok(None),
                None => std::mem::take::<&mut [u8]>(&mut input.raw),
                Some(unwrapper) => match unwrapper.next(&mut input.raw)? {
                    None => return Ok(None),
                    Some(Unwrapped::Payload(payload)) => payload,
                    Some(Unwrapped::Ping(payload)) => {
                        *pings += 1;
                        websocket::write(
                            &mut self.output,
                            OpCode::Control(Control::Pong),
                            self.is_backend,
                            &[&payload],
                        );
                        continue;
                    }
                },
            };
            let (awaited, later) = self.awaited.split_at(self.awaited.len().min(input.unwrapped.len()));
            if !input.unwrapped.starts_with(awaited) {
                return Err(Error::NotSpdy);
            }
            self.awaited = later;
        }
    }

    pub(super) fn send(&mut self, frame: &Frame) {
        let mut bytes = Vec::new();
        frame.encode(&mut bytes);
        self.write(&[&bytes]);
    }

    /// Sends nothing for no bytes and no `fin`.
    pub(super) fn send_data(&mut self, stream: u32, fin: bool, mut bytes: &[u8]) {
        let mut is_due = fin || !bytes.is_empty();
        while is_due {
            let payload = bytes.split_off(..bytes.len().min(MAX_DATA_BYTES)).unwrap_or_default();
            is_due = !bytes.is_empty();
            let head = Head { kind: Kind::Data { stream }, fin: fin && !is_due, length: payload.len() };
            self.write(&[&head.to_bytes(), payload]);
        }
    }

    /// The block for a frame that is sent next. A repeated header travels once, with NUL between its values.
    pub(super) fn header_block(&mut self, headers: &Headers) -> bytes::Bytes {
        let join = |same: &[(String, String)]| Vec::from_iter(same.iter().map(|(_, value)| &**value)).join("\0");
        let joined = Vec::from_iter(headers.chunk_by(|a, b| a.0 == b.0).map(|same| (&*same[0].0, join(same))));
        self.header_writer.write(&Vec::from_iter(joined.iter().map(|(name, value)| (*name, &**value))))
    }

    pub(super) fn say_goodbye(&mut self, last_stream: u32, reason: &str) {
        self.send(&Frame::GoAway { last_stream, status: 0 });
        if self.websocket.is_some() {
            websocket::write_close(&mut self.output, self.is_backend, reason);
        }
    }

    fn write(&mut self, parts: &[&[u8]]) {
        match self.websocket {
            Some(_) => websocket::write(&mut self.output, OpCode::Data(Data::Binary), self.is_backend, parts),
            None => parts.iter().for_each(|part| self.output.extend(part)),
        }
    }
}
