//! An exec over WebSocket: a message's first byte is its channel, and the Status comes on channel 3.

use super::frame::{Meaning, Peek, Ping};

const FIN: u8 = 0x80;
const CONTINUATION: u8 = 0;
const BINARY: u8 = 2;
const CLOSING: u8 = 8;
const PING: u8 = 9;
const PONG: u8 = 10;
const MASKED: u8 = 0x80;
const ERROR_CHANNEL: u8 = 3;
/// Code 1000. With any other, kubectl reports the code and not our Status.
pub(crate) const CLOSE: &[u8] = &[FIN | CLOSING, 2, 0x03, 0xe8];
pub(crate) const EMPTY_PONG: &[u8] = &[FIN | PONG, 0];

#[derive(Default)]
pub(crate) struct WebSocket {
    /// The backend's message that has had a first fragment and no last one.
    unfinished: Option<Message>,
}

#[derive(Clone, Copy, Default)]
struct Message {
    channel: Option<u8>,
    length: usize,
}

impl WebSocket {
    /// A client's control frame is masked, and holds at most 125 bytes.
    pub(super) fn ping(bytes: &[u8]) -> Ping {
        match *bytes {
            [first, ..] if first != FIN | PING && first != FIN | PONG => Ping::No,
            [first, second @ MASKED..=0xfd, ..] => {
                let length = 6 + usize::from(second - MASKED);
                let Some((mask, payload)) = bytes.get(2..length).map(|rest| rest.split_at(4)) else {
                    return Ping::Incomplete;
                };
                let payload = payload.iter().zip(mask.iter().cycle()).map(|(byte, mask)| byte ^ mask);
                let pong = [FIN | PONG, second - MASKED].into_iter().chain(payload);
                Ping::Frame { length, pong: (first == FIN | PING).then(|| pong.collect()) }
            }
            [_, _, ..] => Ping::No,
            _ => Ping::Incomplete,
        }
    }

    pub(super) fn peek(bytes: &[u8]) -> Peek {
        lengths(bytes).map_or(Peek::Incomplete, |(head, payload)| Peek::Frame(payload.saturating_add(head as u64)))
    }

    pub(super) fn client_frame(bytes: &[u8]) -> (Peek, Meaning<'static>) {
        let closing = bytes.first().is_some_and(|first| first & 0x0f == CLOSING);
        (Self::peek(bytes), if closing { Meaning::Farewell } else { Meaning::Other })
    }

    pub(super) fn backend_frame<'a>(&mut self, frame: &'a [u8]) -> Meaning<'a> {
        let Some(payload) = lengths(frame).and_then(|(head, _)| frame.get(head..)) else { return Meaning::Other };
        match frame[0] & 0x0f {
            CLOSING => return Meaning::Farewell,
            opcode if opcode > CLOSING => return Meaning::Ping,
            _ => {}
        }
        let earlier = self.unfinished.unwrap_or_default();
        let message = Message {
            channel: earlier.channel.or(payload.first().copied()),
            length: earlier.length.saturating_add(payload.len()),
        };
        self.unfinished = (frame[0] & FIN == 0).then_some(message);
        // A message with only its channel is the server's greeting.
        if message.channel == Some(ERROR_CHANNEL) && message.length > 1 {
            Meaning::FinalStatus(&payload[usize::from(earlier.channel.is_none())..])
        } else {
            Meaning::Other
        }
    }

    pub(crate) fn failure(&self, status: &[u8]) -> Vec<u8> {
        let mut frames = if self.unfinished.is_some() { vec![FIN | CONTINUATION, 0] } else { Vec::new() };
        frames.push(FIN | BINARY);
        // A Status with a reason is longer than the 125 bytes that the short form holds, and never near 64 KiB.
        frames.push(126);
        frames.extend((status.len() as u16 + 1).to_be_bytes());
        frames.push(ERROR_CHANNEL);
        frames.extend(status);
        frames
    }
}

/// Of the frame's head and of its payload.
fn lengths(bytes: &[u8]) -> Option<(usize, u64)> {
    let ([_, second], rest) = bytes.split_first_chunk()?;
    let mask = if second & MASKED == 0 { 0 } else { 4 };
    Some(match second & 0x7f {
        126 => (4 + mask, u16::from_be_bytes(*rest.first_chunk()?).into()),
        127 => (10 + mask, u64::from_be_bytes(*rest.first_chunk()?)),
        length => (2 + mask, length.into()),
    })
}
