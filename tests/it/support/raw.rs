//! Bytes below HTTP: HTTP/2 frames, ClientHellos, and a backend that is only a TCP port.

use super::{Dial, Wire, soon, tls};
use serde_json::{Value, json};
use std::sync::Arc;
use tokio::net::TcpListener;

impl Dial {
    /// An HTTP/2 connection just past its preface. It answers nothing and never widens a window.
    pub async fn h2_wire(&self) -> Wire {
        let mut wire = Wire::new(tokio_rustls::TlsStream::from(self.handshake(&["h2"]).await.unwrap()));
        wire.send([&b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"[..], &h2_frame(4, 0, 0, &[])].concat()).await;
        wire
    }
}

impl Wire {
    /// The next frame's type, flags and payload.
    pub async fn h2_frame(&mut self) -> (u8, u8, Vec<u8>) {
        let head = self.exactly(9).await;
        (head[3], head[4], self.exactly(u32::from_be_bytes([0, head[0], head[1], head[2]]) as usize).await)
    }
}

pub fn h2_frame(kind: u8, flags: u8, stream: u32, payload: &[u8]) -> Vec<u8> {
    [&(payload.len() as u32).to_be_bytes()[1..], &[kind, flags], &stream.to_be_bytes(), payload].concat()
}

/// A whole GET, for a target under 127 bytes.
pub fn h2_get(stream: u32, target: &str) -> Vec<u8> {
    h2_frame(1, 5, stream, &[&[0x82, 0x87, 4, target.len() as u8], target.as_bytes(), b"\x01\x08api.test"].concat())
}

/// A ClientHello message of at least `size` bytes, without a record's header.
pub fn client_hello(name: &str, size: usize) -> Vec<u8> {
    let mut config = tls::client(None, rustls::ALL_VERSIONS);
    config.alpn_protocols = [vec![b"h2".to_vec()], vec![vec![b'x'; 200]; size.div_ceil(200)]].concat();
    let mut connection = rustls::ClientConnection::new(Arc::new(config), name.to_owned().try_into().unwrap()).unwrap();
    let mut record = Vec::new();
    connection.write_tls(&mut record).unwrap();
    record.split_off(5)
}

/// A handshake message, cut into records.
pub fn tls_records(message: &[u8], size: usize) -> Vec<u8> {
    message
        .chunks(size)
        .flat_map(|part| [&[0x16, 3, 1][..], &(part.len() as u16).to_be_bytes(), part].concat())
        .collect()
}

pub struct TcpBackend {
    pub listener: TcpListener,
}

impl TcpBackend {
    pub async fn listen() -> TcpBackend {
        TcpBackend { listener: TcpListener::bind("127.0.0.1:0").await.unwrap() }
    }

    /// The settings of a pool that has this one backend.
    pub fn pool(&self) -> Value {
        json!({"kind": "tcp", "backends": [self.listener.local_addr().unwrap()]})
    }

    /// The next connection on which bytes come. Probes send none.
    pub async fn next_talker(&self) -> Wire {
        soon("a connection that sends something", async {
            loop {
                let mut wire = Wire::new(self.listener.accept().await.unwrap().0);
                if wire.fill().await {
                    return wire;
                }
            }
        })
        .await
    }
}
