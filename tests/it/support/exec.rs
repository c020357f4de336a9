//! The frames of exec streams, over SPDY and WebSocket, written without the product's code.

use super::Wire;
use flate2::{Compress, Compression, FlushCompress};

pub const EXEC: &str = "/api/v1/namespaces/default/pods/box/exec?command=sh&stdout=true";

/// Writes SPDY/3.1 control frames. Header blocks share one zlib stream for the connection's life.
pub struct Spdy(Compress);

impl Default for Spdy {
    /// Go's peers prime zlib with SPDY's dictionary, but one that does not is read as well.
    fn default() -> Spdy {
        Spdy(Compress::new(Compression::best(), true))
    }
}

impl Spdy {
    pub fn open_stream(&mut self, id: u32, stream_type: &str) -> Vec<u8> {
        let block = self.headers(&[("streamtype", stream_type)]);
        control(1, &[&id.to_be_bytes()[..], &[0; 6], &block].concat())
    }

    pub fn accept_stream(&mut self, id: u32) -> Vec<u8> {
        control(2, &[&id.to_be_bytes()[..], &self.headers(&[])].concat())
    }

    fn headers(&mut self, headers: &[(&str, &str)]) -> Vec<u8> {
        let mut plain = (headers.len() as u32).to_be_bytes().to_vec();
        for text in headers.iter().flat_map(|(name, value)| [name, value]) {
            plain.extend((text.len() as u32).to_be_bytes());
            plain.extend(text.as_bytes());
        }
        let mut block = Vec::with_capacity(256);
        self.0.compress_vec(&plain, &mut block, FlushCompress::Sync).unwrap();
        block
    }
}

pub fn control(kind: u8, payload: &[u8]) -> Vec<u8> {
    [&[0x80, 3, 0, kind][..], &(payload.len() as u32).to_be_bytes(), payload].concat()
}

pub fn spdy_data(stream: u32, fin: bool, data: &[u8]) -> Vec<u8> {
    let flags_and_length = u32::from(fin) << 24 | data.len() as u32;
    [&stream.to_be_bytes()[..], &flags_and_length.to_be_bytes(), data].concat()
}

/// The data frames in `bytes`, as stream and payload. The last frame must be whole.
pub fn spdy_frames(mut bytes: &[u8]) -> Vec<(u32, Vec<u8>)> {
    let mut frames = Vec::new();
    while !bytes.is_empty() {
        let head = bytes.split_off(..8).expect("a frame's header was cut");
        let length = u32::from_be_bytes([0, head[5], head[6], head[7]]) as usize;
        let payload = bytes.split_off(..length).expect("a frame was cut");
        if head[0] & 0x80 == 0 {
            frames.push((u32::from_be_bytes(head[..4].try_into().unwrap()), payload.to_vec()));
        }
    }
    frames
}

pub const BINARY: u8 = 0x82;
pub const CLOSE: u8 = 0x88;

/// An unmasked frame. `first` is the FIN bit and the opcode.
pub fn websocket_frame(first: u8, payload: &[u8]) -> Vec<u8> {
    let length = match payload.len() {
        short @ ..126 => vec![short as u8],
        medium @ ..65536 => [&[126][..], &(medium as u16).to_be_bytes()].concat(),
        long => [&[127][..], &(long as u64).to_be_bytes()].concat(),
    };
    [&[first][..], &length, payload].concat()
}

pub fn websocket_data(channel: u8, data: &[u8]) -> Vec<u8> {
    websocket_frame(BINARY, &[&[channel], data].concat())
}

/// The frames in `bytes`, as first byte and payload. The last frame must be whole.
pub fn websocket_frames(mut bytes: &[u8]) -> Vec<(u8, Vec<u8>)> {
    let mut frames = Vec::new();
    while !bytes.is_empty() {
        let mut take = |count: usize| bytes.split_off(..count).expect("a frame was cut");
        let number = |bytes: &[u8]| bytes.iter().fold(0, |sum, byte| sum << 8 | usize::from(*byte));
        let head = take(2);
        let length = match head[1] {
            126 => number(take(2)),
            127 => number(take(8)),
            short => usize::from(short),
        };
        frames.push((head[0], take(length).to_vec()));
    }
    frames
}

/// Opens an exec over SPDY on a mock that echoes: what the client sends as output comes back as output.
pub async fn echoing_exec(dial: &super::Dial) -> Wire {
    try_echoing_exec(dial).await.expect("the exec did not open")
}

pub async fn try_echoing_exec(dial: &super::Dial) -> Result<Wire, String> {
    let mut wire = dial.wire().await;
    wire.send(dial.upgrade_request("POST", EXEC, "SPDY/3.1", "X-Stream-Protocol-Version: v4.channel.k8s.io\r\n")).await;
    let head = wire.head().await;
    if head.status() != 101 {
        return Err(format!("{head:?}"));
    }
    let mut spdy = Spdy::default();
    let streams =
        [spdy.open_stream(1, "error"), spdy.open_stream(3, "stdout"), spdy.accept_stream(1), spdy.accept_stream(3)]
            .concat();
    let _ = wire.try_send(&streams).await;
    while wire.buffer.len() < streams.len() && wire.fill().await {}
    if std::mem::take(&mut wire.buffer) == streams { Ok(wire) } else { Err("its streams did not open".into()) }
}

/// Sends a frame through an [`echoing_exec`] and expects it back.
pub async fn assert_exec_echoes(wire: &mut Wire, text: &str) {
    let frame = spdy_data(3, false, text.as_bytes());
    wire.send(&frame).await;
    assert_eq!(wire.exactly(frame.len()).await, frame);
}
