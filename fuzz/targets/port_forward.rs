//! A port-forward's session takes any bytes from either side, between any moves and losses, and sends only sound SPDY.

use std::time::Instant;

use super::Input;
use apilb::internals::port_forward::{Session, Side, StreamProtocol};
use apilb::internals::spdy::{Frame, HeaderReader};
use bytes::BytesMut;

/// The input is steps, each an action, a length and that many bytes.
pub(super) fn run(data: &[u8]) {
    let Some(Input { variant, piece, mut bytes }) = Input::of(data) else { return };
    let protocol = if variant & 1 == 0 { StreamProtocol::Spdy } else { StreamProtocol::WebSocket };
    let now = Instant::now();
    let mut session = Session::new(protocol, now);
    let mut links = vec![session.current()];
    while let Some(([action, length], rest)) = bytes.split_first_chunk() {
        let (sent, rest) = rest.split_at(rest.len().min(usize::from(*length)));
        let link = links[usize::from(action >> 3) % links.len()];
        let mut send = |from| sent.to_vec().chunks_mut(piece).try_for_each(|each| session.receive(from, each, now));
        match action & 7 {
            0..3 if send(Side::Client).is_err() => break,
            3..6 if send(Side::Backend(link)).is_err() => _ = session.lose(link),
            6 => _ = session.switch(),
            7 => _ = session.lose(link),
            _ => {}
        }
        links.extend(Some(session.current()).filter(|current| !links.contains(current)));
        bytes = rest;
    }
    session.fail("the end");
    if protocol == StreamProtocol::Spdy {
        links.into_iter().map(Side::Backend).chain([Side::Client]).for_each(|side| assert_sound(session.output(side)));
    }
}

fn assert_sound(output: &[u8]) {
    let (mut output, mut headers, mut last_opened) = (BytesMut::from(output), HeaderReader::new(), 0);
    while let Some(frame) = Frame::decode(&mut output).unwrap() {
        if let Frame::SynStream { stream, .. } = frame {
            assert!(std::mem::replace(&mut last_opened, stream) < stream);
        }
        if let Frame::SynStream { block, .. } | Frame::SynReply { block, .. } | Frame::Headers { block, .. } = frame {
            headers.read(&block).unwrap();
        }
    }
    assert!(output.is_empty());
}
