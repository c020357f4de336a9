//! An exec over SPDY: its Status is the data of the stream that the client opened with `streamtype: error`.

use super::frame::{Meaning, Peek, Ping};
use crate::k8s::spdy::{GOAWAY, HEAD, Head, HeaderReader, Kind, PING, RST_STREAM, SYN_REPLY, SYN_STREAM};

/// A SYN_STREAM's header block follows two stream ids and the priority.
const SYN_STREAM_FIELDS: usize = 10;
/// kubectl's are about 50 bytes.
const SYN_STREAM_LIMIT: usize = 4096;

pub(crate) enum Spdy {
    /// The header reader lives only from the first SYN_STREAM until the error stream is known.
    Searching(Option<HeaderReader>),
    Opened(u32),
    /// The client takes data on a stream only after the backend's reply.
    Accepted(u32),
}

impl Default for Spdy {
    fn default() -> Self {
        Self::Searching(None)
    }
}

impl Spdy {
    /// A client's pings have odd ids, and are answered by sending them back.
    pub(super) fn ping(bytes: &[u8]) -> Ping {
        let head = Head { kind: Kind::Control(PING), fin: false, length: 4 }.to_bytes();
        match bytes.first_chunk::<{ HEAD + 4 }>() {
            _ if !head.starts_with(&bytes[..bytes.len().min(HEAD)]) => Ping::No,
            None => Ping::Incomplete,
            Some(frame @ [.., id]) => Ping::Frame { length: frame.len(), pong: (id % 2 == 1).then(|| frame.to_vec()) },
        }
    }

    pub(super) fn peek(bytes: &[u8]) -> Peek {
        match bytes.first_chunk().map(|head| Head::parse(*head)) {
            None => Peek::Incomplete,
            Some(Ok(head)) => Peek::Frame((HEAD + head.length) as u64),
            Some(Err(_)) => Peek::Invalid,
        }
    }

    /// Is shown a frame's start, one byte longer each time, until it has seen enough.
    pub(super) fn client_frame(&mut self, bytes: &[u8]) -> (Peek, Meaning<'static>) {
        let Some((head, payload)) = split(bytes) else { return (Self::peek(bytes), Meaning::Other) };
        let meaning = match (head.kind, &mut *self) {
            (Kind::Control(SYN_STREAM), Self::Searching(_)) if head.length > SYN_STREAM_LIMIT => {
                return (Peek::Invalid, Meaning::Other);
            }
            (Kind::Control(SYN_STREAM), Self::Searching(_)) if payload.len() < head.length => {
                return (Peek::Incomplete, Meaning::Other);
            }
            (Kind::Control(SYN_STREAM), Self::Searching(reader)) => {
                let block = payload.get(SYN_STREAM_FIELDS..).unwrap_or_default();
                let (Some(id), Ok(headers)) =
                    (stream_id(payload), reader.get_or_insert_with(HeaderReader::new).read(block))
                else {
                    return (Peek::Invalid, Meaning::Other);
                };
                if headers.iter().any(|(name, value)| name.eq_ignore_ascii_case("streamtype") && value == "error") {
                    *self = Self::Opened(id);
                }
                Meaning::Other
            }
            (Kind::Control(GOAWAY), _) => Meaning::Farewell,
            _ => Meaning::Other,
        };
        (Self::peek(bytes), meaning)
    }

    pub(super) fn backend_frame<'a>(&mut self, frame: &'a [u8]) -> Meaning<'a> {
        let Some((head, payload)) = split(frame) else { return Meaning::Other };
        let (Self::Opened(errors) | Self::Accepted(errors)) = *self else { return Meaning::Other };
        match head.kind {
            Kind::Data { stream: id } if id == errors && head.length > 0 => Meaning::FinalStatus(payload),
            Kind::Data { stream: id } if id == errors && head.fin => Meaning::Farewell,
            Kind::Control(RST_STREAM) if stream_id(payload) == Some(errors) => Meaning::Farewell,
            Kind::Control(GOAWAY) => Meaning::Farewell,
            Kind::Control(PING) => Meaning::Ping,
            Kind::Control(SYN_REPLY) if stream_id(payload) == Some(errors) => {
                *self = Self::Accepted(errors);
                Meaning::Other
            }
            _ => Meaning::Other,
        }
    }

    /// None before the error stream is open; the client then fails by itself, waiting for the reply.
    pub(crate) fn failure(&self, status: &[u8]) -> Option<Vec<u8>> {
        let Self::Accepted(errors) = *self else { return None };
        Some(
            [&Head { kind: Kind::Data { stream: errors }, fin: true, length: status.len() }.to_bytes(), status]
                .concat(),
        )
    }
}

fn split(frame: &[u8]) -> Option<(Head, &[u8])> {
    let (head, payload) = frame.split_first_chunk()?;
    Some((Head::parse(*head).ok()?, payload))
}

fn stream_id(payload: &[u8]) -> Option<u32> {
    Some(u32::from_be_bytes(*payload.first_chunk()?) & 0x7fff_ffff)
}
