//! A connection on which a test writes and reads the bytes itself, with or without TLS.

use super::soon;
use http::{HeaderMap, HeaderName};
use std::io;
use std::time::Duration;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::TcpStream;

pub trait Transport: AsyncRead + AsyncWrite + Unpin + Send + Sync {
    fn tcp(&self) -> &TcpStream;
}

impl Transport for TcpStream {
    fn tcp(&self) -> &TcpStream {
        self
    }
}

impl Transport for tokio_rustls::TlsStream<TcpStream> {
    fn tcp(&self) -> &TcpStream {
        self.get_ref().0
    }
}

pub struct Wire {
    pub io: Box<dyn Transport>,
    /// Read from `io`, and not yet by the test.
    pub buffer: Vec<u8>,
}

/// The start of an HTTP/1.1 message.
#[derive(Debug)]
pub struct Head {
    pub line: String,
    pub headers: HeaderMap,
}

impl Head {
    pub fn status(&self) -> u16 {
        self.line.split(' ').nth(1).and_then(|code| code.parse().ok()).expect("a status line")
    }
}

impl Wire {
    pub fn new(io: impl Transport + 'static) -> Wire {
        Wire { io: Box::new(io), buffer: Vec::new() }
    }

    /// In one write, so that a little data makes one packet.
    pub async fn send(&mut self, bytes: impl AsRef<[u8]>) {
        soon("room to write", self.try_send(bytes)).await.expect("writing");
    }

    pub async fn try_send(&mut self, bytes: impl AsRef<[u8]>) -> io::Result<()> {
        self.io.write_all(bytes.as_ref()).await?;
        self.io.flush().await
    }

    /// Half-closes: close_notify if this is TLS, then FIN.
    pub async fn finish(&mut self) {
        self.io.shutdown().await.expect("half-closing");
    }

    /// Half-closes with no close_notify.
    pub fn bare_fin(&mut self) {
        socket2::SockRef::from(self.io.tcp()).shutdown(std::net::Shutdown::Write).unwrap();
    }

    pub fn reset(self) {
        socket2::SockRef::from(self.io.tcp()).set_linger(Some(Duration::ZERO)).unwrap();
    }

    pub async fn head(&mut self) -> Head {
        let text = String::from_utf8_lossy(&self.through(b"\r\n\r\n").await).into_owned();
        let mut lines = text.trim_end().split("\r\n");
        let line = lines.next().unwrap().to_owned();
        let field = |line: &str| {
            let (name, value) = line.split_once(':').expect("a header line");
            (name.parse::<HeaderName>().unwrap(), value.trim().parse().unwrap())
        };
        Head { line, headers: lines.map(field).collect() }
    }

    /// A whole response, with a Content-Length or chunked.
    pub async fn response(&mut self) -> (Head, Vec<u8>) {
        let head = self.head().await;
        if let Some(length) = head.headers.get("content-length") {
            let body = self.exactly(length.to_str().unwrap().parse().unwrap()).await;
            return (head, body);
        }
        assert!(head.headers.contains_key("transfer-encoding"), "the body has no length: {head:?}");
        let mut body = Vec::new();
        loop {
            let size = String::from_utf8(self.through(b"\r\n").await).unwrap();
            let size = usize::from_str_radix(size.trim(), 16).unwrap();
            body.extend_from_slice(&self.exactly(size + 2).await[..size]);
            if size == 0 {
                return (head, body);
            }
        }
    }

    /// Everything up to and including `end`.
    pub async fn through(&mut self, end: &[u8]) -> Vec<u8> {
        loop {
            if let Some(at) = memchr::memmem::find(&self.buffer, end) {
                return self.buffer.drain(..at + end.len()).collect();
            }
            assert!(self.fill().await, "closed after {:?}", String::from_utf8_lossy(&self.buffer));
        }
    }

    pub async fn exactly(&mut self, length: usize) -> Vec<u8> {
        while self.buffer.len() < length {
            assert!(self.fill().await, "closed after {} of {length} bytes", self.buffer.len());
        }
        self.buffer.drain(..length).collect()
    }

    /// Everything until the peer stops sending, however it does that.
    pub async fn rest(&mut self) -> Vec<u8> {
        while self.fill().await {}
        std::mem::take(&mut self.buffer)
    }

    /// Shows that the other end of an echoing connection is still there.
    pub async fn assert_echoes(&mut self) {
        self.send("still there?").await;
        assert_eq!(self.exactly(12).await, b"still there?");
    }

    /// Reads once into `buffer`. False at the end, or on an error.
    pub async fn fill(&mut self) -> bool {
        soon("bytes on the connection", self.fill_unhurried()).await
    }

    /// As `fill`, with no deadline.
    pub async fn fill_unhurried(&mut self) -> bool {
        self.buffer.reserve(16 * 1024);
        self.io.read_buf(&mut self.buffer).await.is_ok_and(|read| read > 0)
    }

    /// How many bytes were written and have not reached the peer's kernel. For IPv4.
    pub fn unacknowledged(&self) -> usize {
        let inode = rustix::fs::fstat(self.io.tcp()).unwrap().st_ino.to_string();
        let table = std::fs::read_to_string("/proc/net/tcp").unwrap();
        let mut rows = table.lines().map(|line| line.split_whitespace().collect::<Vec<_>>());
        // The table is read in pieces, so a row can be missed while others come and go.
        let absent = usize::from(self.io.tcp().peer_addr().is_ok());
        rows.find(|row| row[9] == inode).map_or(absent, |row| usize::from_str_radix(&row[4][..8], 16).unwrap())
    }
}
