//! The WebSocket round a tunnelled SPDY session, whose binary messages form one stream of bytes (RFC 6455, section 5).

use std::io::Cursor;

use tokio_tungstenite::tungstenite::protocol::frame::FrameHeader;
use tokio_tungstenite::tungstenite::protocol::frame::coding::{Control, Data, OpCode};

use super::error::Error;
use crate::net::Buffer;

const MAX_HEAD: usize = 14;
const MAX_CONTROL_PAYLOAD: usize = 125;
const NORMAL_CLOSURE: u16 = 1000;

#[derive(Default)]
pub(super) struct Unwrapper {
    /// The start of a head, or of a control frame's payload.
    partial: Vec<u8>,
    /// The frame that is arriving, and the length that is still to come. Its mask is rotated to fit the next byte.
    frame: Option<(FrameHeader, u64)>,
}

pub(super) enum Unwrapped<'a> {
    Payload(&'a [u8]),
    Ping(Vec<u8>),
}

impl Unwrapper {
    /// Takes what comes next from the front of `input`, and unmasks it in place. `None` once all of `input` is taken.
    pub(super) fn next<'a>(&mut self, input: &mut &'a mut [u8]) -> Result<Option<Unwrapped<'a>>, Error> {
        loop {
            let Some((header, left)) = &mut self.frame else {
                self.frame = self.read_head(input)?;
                if self.frame.is_none() {
                    return Ok(None);
                }
                continue;
            };
            if input.is_empty() && *left > 0 {
                return Ok(None);
            }
            let payload = input.split_off_mut(..(*left).min(input.len() as u64) as usize).unwrap_or_default();
            if let Some(mask) = &mut header.mask {
                apply_mask(payload, *mask);
                mask.rotate_left(payload.len() % 4);
            }
            *left -= payload.len() as u64;
            let opcode = header.opcode;
            let is_whole = self.frame.take_if(|(_, left)| *left == 0).is_some();
            let OpCode::Control(control) = opcode else { return Ok(Some(Unwrapped::Payload(payload))) };
            self.partial.extend(&*payload);
            match control {
                _ if !is_whole => {}
                Control::Close => return Err(Error::Closed),
                Control::Ping => return Ok(Some(Unwrapped::Ping(std::mem::take(&mut self.partial)))),
                _ => self.partial.clear(),
            }
        }
    }

    fn read_head(&mut self, input: &mut &mut [u8]) -> Result<Option<(FrameHeader, u64)>, Error> {
        let earlier = self.partial.len();
        self.partial.extend(&input[..input.len().min(MAX_HEAD - earlier)]);
        let mut cursor = Cursor::new(&self.partial);
        let head = FrameHeader::parse(&mut cursor).map_err(|_| Error::WebSocket)?;
        let taken = if head.is_some() { cursor.position() as usize } else { self.partial.len() } - earlier;
        *input = &mut std::mem::take(input)[taken..];
        let Some((header, length)) = head else { return Ok(None) };
        self.partial.clear();
        let fits = match header.opcode {
            OpCode::Control(_) => length <= MAX_CONTROL_PAYLOAD as u64,
            OpCode::Data(data) => data != Data::Text,
        };
        if fits && !(header.rsv1 || header.rsv2 || header.rsv3) {
            Ok(Some((header, length)))
        } else {
            Err(Error::WebSocket)
        }
    }
}

/// Appends one frame whose payload is `parts`. What a client sends must be `masked`.
pub(super) fn write(out: &mut Buffer, opcode: OpCode, masked: bool, parts: &[&[u8]]) {
    let length: usize = parts.iter().map(|part| part.len()).sum();
    let header =
        FrameHeader { opcode, mask: masked.then(|| fastrand::u32(..).to_ne_bytes()), ..FrameHeader::default() };
    let mut head = [0; MAX_HEAD];
    // Every head fits.
    let _ = header.format(length as u64, &mut &mut head[..]);
    out.extend(&head[..header.len(length as u64)]);
    let start = out.len();
    parts.iter().for_each(|part| out.extend(part));
    if let Some(mask) = header.mask {
        apply_mask(&mut out.bytes_mut()[start..], mask);
    }
}

pub(super) fn write_close(out: &mut Buffer, masked: bool, reason: &str) {
    let reason = &reason.as_bytes()[..reason.floor_char_boundary(MAX_CONTROL_PAYLOAD - 2)];
    write(out, OpCode::Control(Control::Close), masked, &[&NORMAL_CLOSURE.to_be_bytes(), reason]);
}

/// In words, which the compiler turns into vector instructions.
fn apply_mask(bytes: &mut [u8], mask: [u8; 4]) {
    let (words, rest) = bytes.as_chunks_mut();
    words.iter_mut().for_each(|word| *word = (u32::from_ne_bytes(*word) ^ u32::from_ne_bytes(mask)).to_ne_bytes());
    rest.iter_mut().zip(mask).for_each(|(byte, mask)| *byte ^= mask);
}
