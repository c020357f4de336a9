//! Makes a client fail at once, and logs why, when its URL is longer than the http crate can hold.
//!
//! Neither hyper nor h2 shows us such a request. h2 resets its stream with PROTOCOL_ERROR, at which Go's client dials
//! again without end (`canRetryError`). So that one reset gets another code on its way out.

use std::io::{self, IoSlice};
use std::net::SocketAddr;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use crate::telemetry::Throttle;
use crate::telemetry::metrics::OwnError;

const MAX_URL_BYTES: usize = 65_534;
/// HPACK's shortest Huffman code has five bits.
const MIN_ENCODED_BYTES: usize = MAX_URL_BYTES * 5 / 8;

/// From RFC 9113, sections 3.4, 4.1, 6 and 7.
const PREFACE_BYTES: usize = 24;
const FRAME_HEADER_BYTES: usize = 9;
const HEADERS: u8 = 1;
const RST_STREAM: u8 = 3;
const CONTINUATION: u8 = 9;
const PROTOCOL_ERROR: u8 = 1;
const ENHANCE_YOUR_CALM: u8 = 0xb;

/// Counts and logs the refusal, and returns its text.
pub(super) fn report(client: SocketAddr) -> String {
    static WARNINGS: Throttle = Throttle::new();
    let problem = format!("the request's URL is longer than the limit of {MAX_URL_BYTES} bytes");
    let fix = "shorten the selector, give a long script to exec on its standard input, or use a passthrough name";
    OwnError::HeadersTooLarge.count();
    if let Some(count) = WARNINGS.due() {
        tracing::warn!(%client, status = 414, count, fix, "{problem}");
    }
    format!("{problem}; fix: {fix}")
}

/// A client's HTTP/2 connection, as h2 reads and writes it.
pub(super) struct ResetRewriter<T> {
    stream: T,
    client: SocketAddr,
    read: FrameCursor,
    written: FrameCursor,
    /// The size of the latest header block so far.
    block_bytes: usize,
    /// The latest stream whose header block could hold such a URL.
    suspect: Option<u32>,
}

/// A position in a sequence of frames.
#[derive(Clone, Copy, Default)]
struct FrameCursor {
    header: [u8; FRAME_HEADER_BYTES],
    header_bytes: usize,
    payload_left: usize,
}

impl FrameCursor {
    /// Moves to the end of the present frame's header or payload, or of `bytes` if that comes first. Returns how far.
    fn step(&mut self, bytes: &[u8]) -> usize {
        if self.payload_left > 0 {
            let length = self.payload_left.min(bytes.len());
            self.payload_left -= length;
            return length;
        }
        let start = self.header_bytes % FRAME_HEADER_BYTES;
        let length = (FRAME_HEADER_BYTES - start).min(bytes.len());
        self.header[start..start + length].copy_from_slice(&bytes[..length]);
        self.header_bytes = start + length;
        if self.header_bytes == FRAME_HEADER_BYTES {
            self.payload_left = self.length();
        }
        length
    }

    fn is_at_payload(&self) -> bool {
        self.header_bytes == FRAME_HEADER_BYTES && self.payload_left == self.length()
    }

    fn length(&self) -> usize {
        u32::from_be_bytes([0, self.header[0], self.header[1], self.header[2]]) as usize
    }

    fn kind_and_stream(&self) -> (u8, u32) {
        let [_, _, _, kind, _, stream @ ..] = self.header;
        (kind, u32::from_be_bytes(stream))
    }
}

impl<T> ResetRewriter<T> {
    pub(super) fn new(stream: T, client: SocketAddr) -> Self {
        let read = FrameCursor { payload_left: PREFACE_BYTES, ..FrameCursor::default() };
        Self { stream, client, read, written: FrameCursor::default(), block_bytes: 0, suspect: None }
    }

    fn note_read(&mut self, mut bytes: &[u8]) {
        while !bytes.is_empty() {
            bytes = &bytes[self.read.step(bytes)..];
            if let (kind @ (HEADERS | CONTINUATION), stream) = self.read.kind_and_stream()
                && self.read.is_at_payload()
            {
                self.block_bytes = self.read.length() + if kind == HEADERS { 0 } else { self.block_bytes };
                self.suspect = (self.block_bytes >= MIN_ENCODED_BYTES).then_some(stream).or(self.suspect);
            }
        }
    }

    fn note_written(&mut self, mut bytes: &[u8]) {
        while !bytes.is_empty() {
            bytes = &bytes[self.written.step(bytes)..];
            // An answer shows that h2 could read the request.
            let (kind, stream) = self.written.kind_and_stream();
            self.suspect.take_if(|suspect| self.written.is_at_payload() && (kind, stream) == (HEADERS, *suspect));
        }
    }
}

impl<T: AsyncWrite + Unpin> ResetRewriter<T> {
    /// Writes no more than one frame's header or payload, and a suspect's reset a byte at a time.
    fn poll_write_step(&mut self, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        let (kind, stream) = self.written.kind_and_stream();
        let is_in_reset = self.written.payload_left > 0 && kind == RST_STREAM && Some(stream) == self.suspect;
        let bytes = &bytes[..if is_in_reset { 1 } else { self.written.clone().step(bytes) }];
        let is_code = is_in_reset && self.written.payload_left == 1;
        let rewrites = is_code && bytes == [PROTOCOL_ERROR];
        let count =
            ready!(Pin::new(&mut self.stream).poll_write(cx, if rewrites { &[ENHANCE_YOUR_CALM] } else { bytes }))?;
        self.note_written(&bytes[..count]);
        if is_code && count == 1 {
            self.suspect = None;
            rewrites.then(|| report(self.client));
        }
        Poll::Ready(Ok(count))
    }
}

impl<T: AsyncRead + Unpin> AsyncRead for ResetRewriter<T> {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context<'_>, out: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        let before = out.filled().len();
        ready!(Pin::new(&mut self.stream).poll_read(cx, out))?;
        self.note_read(&out.filled()[before..]);
        Poll::Ready(Ok(()))
    }
}

impl<T: AsyncWrite + Unpin> AsyncWrite for ResetRewriter<T> {
    fn poll_write(self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(cx, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        if self.suspect.is_some()
            && let Some(first) = slices.iter().find(|slice| !slice.is_empty())
        {
            return self.poll_write_step(cx, first);
        }
        let count = ready!(Pin::new(&mut self.stream).poll_write_vectored(cx, slices))?;
        let mut left = count;
        for slice in slices {
            let written = &slice[..left.min(slice.len())];
            self.note_written(written);
            left -= written.len();
        }
        Poll::Ready(Ok(count))
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(cx)
    }
}

#[cfg(test)]
mod tests {
    use tokio::io::AsyncWriteExt;

    use super::*;

    fn frame(kind: u8, stream: u32, payload: &[u8]) -> Vec<u8> {
        [&(payload.len() as u32).to_be_bytes()[1..], &[kind, 0], &stream.to_be_bytes(), payload].concat()
    }

    #[tokio::test]
    async fn only_the_reset_of_a_large_unanswered_head_changes_however_the_bytes_are_split() {
        let reset = |stream, code| frame(RST_STREAM, stream, &[0, 0, 0, code]);
        let large = [frame(HEADERS, 3, &[0; 16_000]), frame(CONTINUATION, 3, &[0; 30_000])].concat();
        let read = [vec![0; PREFACE_BYTES], frame(HEADERS, 1, b""), large, frame(HEADERS, 5, b"x")].concat();
        let others = [frame(0, 1, &reset(3, 1)), frame(4, 0, b""), reset(5, 1)].concat();
        for seed in 0..200 {
            let mut random = fastrand::Rng::with_seed(seed);
            let answer = if random.bool() { frame(HEADERS, 3, b"x") } else { Vec::new() };
            let written = |code| [&others[..], &answer, &reset(3, code), &others].concat();
            let mut rewriter = ResetRewriter::new(Vec::new(), ([127, 0, 0, 1], 1).into());
            read.chunks(random.usize(1..20_000)).for_each(|chunk| rewriter.note_read(chunk));
            for chunk in written(1).chunks(random.usize(1..40)) {
                rewriter.write_all(chunk).await.unwrap();
            }
            assert_eq!(rewriter.stream, written(if answer.is_empty() { 0xb } else { 1 }), "seed {seed}");
        }
    }
}
