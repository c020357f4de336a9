//! A gzipped watch is decompressed to find its events, and what the client gets of them is compressed again.
//!
//! An apiserver's gzip member can hold a whole streaming list, so its bytes cannot be passed on event by event. A quiet
//! watch holds neither a compressor nor a decompressor.

use std::cell::RefCell;
use std::task::{Context, Poll, ready};

use bytes::{Buf, Bytes};
use flate2::{Compress, Compression, Crc, Decompress, FlushCompress, FlushDecompress, Status};

use crate::net::body::{BodySource, Chunk, Cut, Polled};

/// What is decompressed at a time, and about what is compressed at a time: a few times deflate's window.
const BATCH_BYTES: usize = 128 << 10;
/// Below this, building Huffman codes for a batch takes most of its time, and saves a few hundred bytes.
const SMALL_BATCH_BYTES: usize = 4 << 10;
const WINDOW_BITS: u8 = 15;
/// RFC 1952: deflate, with no flags and no time, from an unknown system.
const HEADER: [u8; 10] = [0x1f, 0x8b, 8, 0, 0, 0, 0, 0, 0, 255];
/// RFC 1951: an empty block that is marked as the last.
const LAST_BLOCK: [u8; 2] = [3, 0];

thread_local! {
    /// For small batches and for large ones. zlib-rs's level 1 has fixed codes. Its level 2 compresses as well as Go's
    /// level 1, which an apiserver uses.
    static COMPRESSORS: RefCell<[Compress; 2]> =
        RefCell::new([1, 2].map(|level| Compress::new(Compression::new(level), false)));
}

/// A body, decompressed if it is gzipped. One that is damaged, or ends inside a member, counts as cut.
pub(crate) struct Decompressed<B> {
    body: B,
    gzip: Option<Box<GzipInput>>,
}

#[derive(Default)]
struct GzipInput {
    unread: Bytes,
    /// Absent between members.
    member: Option<Decompress>,
    /// The last step filled its buffer.
    has_output: bool,
}

/// Writes one gzip member, since not every client reads a second. Each batch is compressed by itself and flushed to a
/// byte's boundary, so only the checksum is kept from one to the next.
#[derive(Default)]
pub(crate) struct GzipOutput {
    checksum: Crc,
    has_begun: bool,
    /// What comes after the last batch.
    end: Option<Result<Chunk, Cut>>,
}

impl<B> Decompressed<B> {
    pub(crate) fn new(body: B, is_gzipped: bool) -> Self {
        Self { body, gzip: is_gzipped.then(Box::default) }
    }
}

impl GzipInput {
    fn step(&mut self) -> Result<Vec<u8>, Cut> {
        let member = self.member.get_or_insert_with(|| Decompress::new_gzip(WINDOW_BITS));
        let room = if self.has_output { BATCH_BYTES } else { self.unread.len().saturating_mul(16).min(BATCH_BYTES) };
        let (mut output, before) = (Vec::with_capacity(room), member.total_in());
        let status = member.decompress_vec(&self.unread, &mut output, FlushDecompress::None).map_err(|_| Cut)?;
        self.unread.advance((member.total_in() - before) as usize);
        self.has_output = status != Status::StreamEnd && output.len() == output.capacity();
        if status == Status::StreamEnd {
            self.member = None;
        }
        Ok(output)
    }
}

impl<B: BodySource> BodySource for Decompressed<B> {
    fn poll_chunk(&mut self, cx: &mut Context<'_>) -> Polled {
        let Some(gzip) = &mut self.gzip else { return self.body.poll_chunk(cx) };
        loop {
            if gzip.has_output || !gzip.unread.is_empty() {
                let output = gzip.step()?;
                if !output.is_empty() {
                    return Poll::Ready(Ok(Chunk::Data(output.into())));
                }
                continue;
            }
            // Even when empty, it would keep the connection's buffer.
            gzip.unread = Bytes::new();
            match ready!(self.body.poll_chunk(cx))? {
                Chunk::Data(data) => gzip.unread = data,
                end => return Poll::Ready(if gzip.member.is_none() { Ok(end) } else { Err(Cut) }),
            }
        }
    }

    fn is_end(&self) -> bool {
        self.gzip.is_none() && self.body.is_end()
    }

    fn stall(&mut self, cx: &mut Context<'_>) -> usize {
        self.body.stall(cx) + self.gzip.as_ref().map_or(0, |gzip| gzip.unread.len())
    }
}

impl GzipOutput {
    /// Compresses what `plain` has ready, and never waits for more.
    pub(crate) fn poll_chunk(&mut self, plain: &mut impl BodySource, cx: &mut Context<'_>) -> Polled {
        if let Some(end) = self.end.take() {
            return Poll::Ready(end);
        }
        let mut batch = Vec::new();
        while batch.len() < BATCH_BYTES && self.end.is_none() {
            match plain.poll_chunk(cx) {
                Poll::Ready(Ok(Chunk::Data(data))) => batch.extend_from_slice(&data),
                Poll::Ready(end) => self.end = Some(end),
                Poll::Pending if batch.is_empty() => return Poll::Pending,
                Poll::Pending => break,
            }
        }
        let mut output = if std::mem::replace(&mut self.has_begun, true) { Vec::new() } else { HEADER.to_vec() };
        self.checksum.update(&batch);
        deflate(&batch, &mut output)?;
        if matches!(self.end, Some(Ok(_))) {
            output.extend(LAST_BLOCK);
            output.extend([self.checksum.sum(), self.checksum.amount()].into_iter().flat_map(u32::to_le_bytes));
        }
        Poll::Ready(Ok(Chunk::Data(output.into())))
    }
}

fn deflate(input: &[u8], output: &mut Vec<u8>) -> Result<(), Cut> {
    COMPRESSORS.with_borrow_mut(|compressors| {
        let compressor = &mut compressors[usize::from(input.len() >= SMALL_BATCH_BYTES)];
        compressor.reset();
        loop {
            output.reserve(input.len().min(BATCH_BYTES / 4) + 64);
            let unread = &input[compressor.total_in() as usize..];
            compressor.compress_vec(unread, output, FlushCompress::Sync).map_err(|_| Cut)?;
            if output.len() < output.capacity() {
                return Ok(());
            }
        }
    })
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;
    use std::io::{Read, Write};
    use std::task::Waker;

    use flate2::write::{GzDecoder, GzEncoder};

    use super::*;

    struct Script(VecDeque<Polled>);

    impl BodySource for Script {
        fn poll_chunk(&mut self, _: &mut Context<'_>) -> Polled {
            self.0.pop_front().unwrap_or(Poll::Ready(Ok(Chunk::End)))
        }

        fn is_end(&self) -> bool {
            false
        }
    }

    fn data(bytes: &[u8]) -> Polled {
        Poll::Ready(Ok(Chunk::Data(Bytes::copy_from_slice(bytes))))
    }

    fn text(random: &mut fastrand::Rng) -> Vec<u8> {
        let (length, variety) = ([1, 300, 300_000][random.usize(..3)], [0, 3, 255][random.usize(..3)]);
        (0..random.usize(1..=length)).map(|_| random.u8(..=variety)).collect()
    }

    fn member(text: &[u8]) -> Vec<u8> {
        let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
        encoder.write_all(text).unwrap();
        encoder.finish().unwrap()
    }

    /// The output, and whether it ended cleanly.
    fn decompress(gzipped: &[u8], piece: usize) -> (Vec<u8>, bool) {
        let mut body = Decompressed::new(Script(gzipped.chunks(piece).map(data).collect()), true);
        let mut output = Vec::new();
        loop {
            match body.poll_chunk(&mut Context::from_waker(Waker::noop())) {
                Poll::Ready(Ok(Chunk::Data(data))) if data.len() <= BATCH_BYTES => output.extend_from_slice(&data),
                end => return (output, matches!(end, Poll::Ready(Ok(Chunk::End)))),
            }
        }
    }

    #[test]
    fn members_are_read_in_bounded_steps_however_they_are_split_and_damage_is_a_cut() {
        for seed in 0..40 {
            let mut random = fastrand::Rng::with_seed(seed);
            let texts = [text(&mut random), Vec::new(), text(&mut random)];
            let mut gzipped: Vec<_> = texts.iter().flat_map(|text| member(text)).collect();
            let piece = [1, 50, 1 << 20][random.usize(..3)].max(gzipped.len() / 500);
            assert!(decompress(&gzipped, piece) == (texts.concat(), true), "seed {seed}");
            assert!(!decompress(&gzipped[..gzipped.len() - 1], piece).1, "seed {seed}");
            *gzipped.last_mut().unwrap() ^= 1;
            assert!(!decompress(&gzipped, piece).1, "seed {seed}");
        }
    }

    #[test]
    fn the_output_is_one_member_and_all_of_it_can_be_read_at_each_pause() {
        for seed in 0..20 {
            let mut random = fastrand::Rng::with_seed(seed);
            let (mut gzip, mut client) = (GzipOutput::default(), GzDecoder::new(Vec::new()));
            let (mut sent, mut wire) = (Vec::new(), Vec::new());
            let mut cx = Context::from_waker(Waker::noop());
            for _ in 0..seed % 4 {
                let texts = [text(&mut random), text(&mut random)];
                let mut plain = Script([data(&texts[0]), data(&texts[1]), Poll::Pending, Poll::Pending].into());
                while let Poll::Ready(Ok(Chunk::Data(data))) = gzip.poll_chunk(&mut plain, &mut cx) {
                    client.write_all(&data).unwrap();
                    wire.extend_from_slice(&data);
                }
                client.flush().unwrap();
                sent.extend(texts.concat());
                assert!(*client.get_ref() == sent, "seed {seed}");
            }
            while let Poll::Ready(Ok(Chunk::Data(data))) = gzip.poll_chunk(&mut Script([].into()), &mut cx) {
                wire.extend_from_slice(&data);
            }
            let mut read = Vec::new();
            flate2::read::GzDecoder::new(&wire[..]).read_to_end(&mut read).unwrap();
            assert!(read == sent, "seed {seed}");
        }
    }
}
