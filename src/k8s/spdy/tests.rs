use flate2::{Compress, Compression, FlushCompress};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use bytes::{BufMut, Bytes, BytesMut};

use super::*;

/// Compresses as Go does: one stream with the dictionary, flushed after each block.
struct Deflater(Compress);

impl Deflater {
    fn new() -> Self {
        let mut deflater = Compress::new(Compression::best(), true);
        assert_eq!(deflater.set_dictionary(headers::DICTIONARY).unwrap(), 0xe3c6_a7c2);
        Self(deflater)
    }

    fn block(&mut self, plain: &[u8]) -> Vec<u8> {
        let mut block = Vec::with_capacity(plain.len() * 2 + 64);
        self.0.compress_vec(plain, &mut block, FlushCompress::Sync).unwrap();
        block
    }
}

fn plain(headers: &[(&str, &str)]) -> Vec<u8> {
    let mut plain = (headers.len() as u32).to_be_bytes().to_vec();
    for text in headers.iter().flat_map(|(name, value)| [name, value]) {
        plain.put_u32(text.len() as u32);
        plain.put_slice(text.as_bytes());
    }
    plain
}

fn any_frame() -> impl Strategy<Value = Frame> {
    (0..8, 0..=STREAM_ID, any::<u32>(), any::<bool>(), vec(any::<u8>(), 0..300)).prop_map(
        |(kind, stream, status, fin, bytes)| match (kind, Bytes::from(bytes)) {
            (0, payload) => Frame::Data { stream, fin, payload },
            (1, block) => Frame::SynStream { stream, fin, block },
            (2, block) => Frame::SynReply { stream, fin, block },
            (3, block) => Frame::Headers { stream, fin, block },
            (4, _) => Frame::Reset { stream, status },
            (5, _) => Frame::Ping { id: status },
            (6, _) => Frame::GoAway { last_stream: stream, status },
            (_, payload) => Frame::Other { kind: 9, payload },
        },
    )
}

#[test]
fn frames_have_the_specified_layout() {
    let mut wire = Vec::new();
    Frame::Data { stream: 5, fin: true, payload: "hi".into() }.encode(&mut wire);
    Frame::SynStream { stream: 1, fin: false, block: "z".into() }.encode(&mut wire);
    assert_eq!(wire, b"\0\0\0\x05\x01\0\0\x02hi\x80\x03\0\x01\0\0\0\x0b\0\0\0\x01\0\0\0\0\0\0z");
}

#[test]
fn bad_control_frames_are_refused_by_name() {
    let decode = |bytes: &[u8]| Frame::decode(&mut bytes.into());
    assert_eq!(decode(b"\x80\x02\0\x06\0\0\0\x04"), Err(Error::Version(2)));
    assert_eq!(decode(b"\x80\x03\0\x01\0\0\0\x01x"), Err(Error::Short(SYN_STREAM)));
    assert_eq!(decode(b"\x80\x03\0\x01\0\xff\xff\xff"), Err(Error::TooLarge));
}

#[test]
fn repeated_headers_are_split_and_names_lowered() {
    let block = Deflater::new().block(&plain(&[("streamType", "a\0b")]));
    let expected = [("streamtype".into(), "a".into()), ("streamtype".into(), "b".into())];
    assert_eq!(HeaderReader::new().read(&block).unwrap(), expected);
}

#[test]
fn blocks_read_back_long_after_the_window_has_filled() {
    let (mut deflater, mut reader) = (Deflater::new(), HeaderReader::new());
    for number in 0..3000 {
        let id = (number % 700).to_string();
        let block = deflater.block(&plain(&[("requestid", &id), ("content-type", "text/plain")]));
        assert_eq!(reader.read(&block).unwrap()[0].1, id);
    }
}

#[test]
fn small_blocks_cannot_claim_much_memory() {
    let (long, separators) = ("a".repeat(30_000), "\0".repeat(30_000));
    for plain in [vec![0; 1 << 20], plain(&[(&long, &separators)])] {
        assert_eq!(HeaderReader::new().read(&Deflater::new().block(&plain)), Err(Error::TooLarge));
    }
    assert_eq!(HeaderReader::new().read(&Deflater::new().block(&[0xff; 4])), Err(Error::Headers));
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 64,
        rng_seed: RngSeed::Fixed(3),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn frames_survive_any_split(frames in vec(any_frame(), 0..12), piece in 1..64usize) {
        let mut wire = Vec::new();
        frames.iter().for_each(|frame| frame.encode(&mut wire));
        let (mut input, mut decoded) = (BytesMut::new(), Vec::new());
        for piece in wire.chunks(piece) {
            input.put_slice(piece);
            decoded.extend(std::iter::from_fn(|| Frame::decode(&mut input).unwrap()));
        }
        prop_assert_eq!(decoded, frames);
        prop_assert!(input.is_empty());
    }

    #[test]
    fn stored_and_deflated_blocks_read_back(blocks in vec(vec(("[a-z]{1,12}", "[ -~]{0,900}"), 0..4), 1..5)) {
        let (mut writer, mut deflater) = (HeaderWriter::new(), Deflater::new());
        let (mut stored, mut deflated) = (HeaderReader::new(), HeaderReader::new());
        for headers in blocks {
            let borrowed: Vec<_> = headers.iter().map(|(name, value)| (&name[..], &value[..])).collect();
            prop_assert_eq!(&stored.read(&writer.write(&borrowed)).unwrap(), &headers);
            prop_assert_eq!(&deflated.read(&deflater.block(&plain(&borrowed))).unwrap(), &headers);
        }
    }

    #[test]
    fn a_damaged_block_gives_an_error_or_bounded_headers(at in any::<prop::sample::Index>(), flip in 1..=255u8) {
        let mut block = Deflater::new().block(&plain(&[("streamtype", "error"), ("port", "80")]));
        *at.get_mut(&mut block) ^= flip;
        let mut reader = HeaderReader::new();
        for _ in 0..2 {
            let size: usize = reader.read(&block).iter().flatten().map(|(name, value)| name.len() + value.len()).sum();
            prop_assert!(size <= MAX_HEADER_BYTES);
        }
    }
}
