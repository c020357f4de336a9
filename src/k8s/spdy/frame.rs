//! Frames, and their heads.

use bytes::{Buf, BufMut, Bytes, BytesMut};

/// The length of a frame's head.
pub const HEAD: usize = 8;
/// The most that a head's 24 bits of length can say.
pub const MAX_PAYLOAD: usize = (1 << 24) - 1;
/// Kubernetes' header blocks are under 200 bytes. The limit holds both before and after decompression.
pub const MAX_HEADER_BYTES: usize = 64 * 1024;

pub const SYN_STREAM: u16 = 1;
pub const SYN_REPLY: u16 = 2;
pub const RST_STREAM: u16 = 3;
pub const PING: u16 = 6;
pub const GOAWAY: u16 = 7;
pub const HEADERS: u16 = 8;

const VERSION: u16 = 3;
const FIN: u8 = 1;
pub(super) const STREAM_ID: u32 = 0x7fff_ffff;

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    #[error("a control frame of version {0}, where SPDY/3.1 has 3")]
    Version(u16),
    #[error("a SPDY control frame of type {0} is too short")]
    Short(u16),
    #[error("a SPDY control frame or header block is larger than {MAX_HEADER_BYTES} bytes")]
    TooLarge,
    #[error("a SPDY header block does not decompress")]
    Compression,
    #[error("a SPDY header block is not a list of names and values")]
    Headers,
}

/// A frame's first eight bytes, which are enough to find its end.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Head {
    pub kind: Kind,
    pub fin: bool,
    /// The bytes that follow the head.
    pub length: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Data {
        stream: u32,
    },
    /// Holds the frame's type, such as `SYN_STREAM`.
    Control(u16),
}

impl Head {
    pub fn parse(bytes: [u8; HEAD]) -> Result<Self, Error> {
        let mut bytes = &bytes[..];
        let (first, flags, length) = (bytes.get_u32(), bytes.get_u8(), bytes.get_uint(3) as usize);
        let kind = match (first >> 31, (first >> 16) as u16 & 0x7fff) {
            (0, _) => Kind::Data { stream: first },
            (_, VERSION) => Kind::Control(first as u16),
            (_, version) => return Err(Error::Version(version)),
        };
        Ok(Self { kind, fin: flags & FIN != 0, length })
    }

    /// Panics if the length is above `MAX_PAYLOAD`.
    pub fn to_bytes(self) -> [u8; HEAD] {
        assert!(self.length <= MAX_PAYLOAD, "a SPDY frame holds at most {MAX_PAYLOAD} bytes");
        let first = match self.kind {
            Kind::Data { stream } => stream & STREAM_ID,
            Kind::Control(kind) => 1 << 31 | u32::from(VERSION) << 16 | u32::from(kind),
        };
        (u64::from(first) << 32 | u64::from(self.fin) << 24 | self.length as u64).to_be_bytes()
    }
}

/// A whole frame. A `block` is compressed: whoever wants headers gives every block to one `HeaderReader`, in order,
/// and whoever does not is spared the decompressor's memory.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Frame {
    Data { stream: u32, fin: bool, payload: Bytes },
    SynStream { stream: u32, fin: bool, block: Bytes },
    SynReply { stream: u32, fin: bool, block: Bytes },
    Headers { stream: u32, fin: bool, block: Bytes },
    Reset { stream: u32, status: u32 },
    Ping { id: u32 },
    GoAway { last_stream: u32, status: u32 },
    // Settings, window updates and unknown types, which a receiver ignores.
    Other { kind: u16, payload: Bytes },
}

impl Frame {
    /// Takes the first frame from `input`, or nothing if it has not all arrived.
    pub fn decode(input: &mut BytesMut) -> Result<Option<Self>, Error> {
        let Some(head) = input.first_chunk() else { return Ok(None) };
        let head = Head::parse(*head)?;
        if matches!(head.kind, Kind::Control(_)) && head.length > MAX_HEADER_BYTES {
            return Err(Error::TooLarge);
        }
        if input.len() < HEAD + head.length {
            return Ok(None);
        }
        input.advance(HEAD);
        Self::parse(head, input.split_to(head.length).freeze()).map(Some)
    }

    /// For a caller that finds frame boundaries itself: `payload` is what followed `head`.
    pub fn parse(head: Head, mut payload: Bytes) -> Result<Self, Error> {
        let fin = head.fin;
        let kind = match head.kind {
            Kind::Data { stream } => return Ok(Self::Data { stream, fin, payload }),
            Kind::Control(kind) => kind,
        };
        let fixed = match kind {
            SYN_STREAM => 10,
            RST_STREAM | GOAWAY => 8,
            SYN_REPLY | HEADERS | PING => 4,
            _ => return Ok(Self::Other { kind, payload }),
        };
        if payload.len() < fixed {
            return Err(Error::Short(kind));
        }
        let block = payload.split_off(fixed);
        let id = payload.get_u32();
        let stream = id & STREAM_ID;
        Ok(match kind {
            SYN_STREAM => Self::SynStream { stream, fin, block },
            SYN_REPLY => Self::SynReply { stream, fin, block },
            HEADERS => Self::Headers { stream, fin, block },
            RST_STREAM => Self::Reset { stream, status: payload.get_u32() },
            GOAWAY => Self::GoAway { last_stream: stream, status: payload.get_u32() },
            _ => Self::Ping { id },
        })
    }

    /// Appends the frame. Panics if its payload is above `MAX_PAYLOAD`.
    pub fn encode(&self, out: &mut impl BufMut) {
        let mut put = |kind, fin, parts: &[&[u8]]| {
            out.put_slice(&Head { kind, fin, length: parts.iter().map(|part| part.len()).sum() }.to_bytes());
            parts.iter().for_each(|part| out.put_slice(part));
        };
        let word = |value: &u32| value.to_be_bytes();
        match self {
            Self::Data { stream, fin, payload } => put(Kind::Data { stream: *stream }, *fin, &[payload]),
            // The zeros say: no associated stream, the highest priority.
            Self::SynStream { stream, fin, block } => {
                put(Kind::Control(SYN_STREAM), *fin, &[&word(stream), &[0; 6], block]);
            }
            Self::SynReply { stream, fin, block } => put(Kind::Control(SYN_REPLY), *fin, &[&word(stream), block]),
            Self::Headers { stream, fin, block } => put(Kind::Control(HEADERS), *fin, &[&word(stream), block]),
            Self::Reset { stream, status } => put(Kind::Control(RST_STREAM), false, &[&word(stream), &word(status)]),
            Self::Ping { id } => put(Kind::Control(PING), false, &[&word(id)]),
            Self::GoAway { last_stream, status } => {
                put(Kind::Control(GOAWAY), false, &[&word(last_stream), &word(status)]);
            }
            Self::Other { kind, payload } => put(Kind::Control(*kind), false, &[payload]),
        }
    }
}
