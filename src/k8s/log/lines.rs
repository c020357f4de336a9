//! Finds the timestamps at the starts of a log's lines, however it arrives. No line is held, only part of a timestamp.

use bytes::Bytes;
use time::OffsetDateTime;
use time::format_description::well_known::Rfc3339;

/// Nanoseconds since 1970.
pub(super) type Time = i128;
pub(super) const SECOND: Time = 1_000_000_000;

/// How every RFC 3339 time begins. `0` stands for any digit.
const START: &[u8] = b"0000-00-00T00:00:00";
/// In the kubelet's `RFC3339NanoFixed`, the bytes up to the seconds, and up to the time zone.
const MINUTE_BYTES: usize = 17;
const FIXED_BYTES: usize = 29;
/// That form with a numeric time zone and a space.
const MAX_STAMP_BYTES: usize = 36;

/// Bytes of a log that do not end inside a timestamp.
#[derive(Clone, Debug)]
pub(crate) struct Block {
    pub(super) bytes: Bytes,
    pub(super) starts_line: bool,
}

/// A line, or the part of it that is in one block.
pub(super) struct Segment<'a> {
    /// Where in the block it starts.
    pub offset: usize,
    /// None for the rest of a line, and for a line that the kubelet wrote itself, such as an error.
    pub time: Option<Time>,
    /// Without the timestamp.
    pub text: &'a [u8],
}

struct Segments<'a> {
    block: &'a Block,
    ends: memchr::Memchr<'a>,
    next: usize,
    minute: Option<Minute<'a>>,
}

/// The minute of a timestamp in the kubelet's form. A busy log's next lines differ from it only in eleven digits, so
/// they need no parser.
struct Minute<'a> {
    text: &'a [u8; MINUTE_BYTES],
    /// With the space after it.
    zone: &'a [u8],
    start: Time,
}

#[derive(Default)]
pub(crate) struct BlockReader {
    /// The start of a line that may yet become a timestamp.
    held: Vec<u8>,
    is_inside_line: bool,
}

impl BlockReader {
    /// None if all of it is held.
    pub(crate) fn push(&mut self, chunk: Bytes) -> Option<Block> {
        let mut bytes = if self.held.is_empty() { chunk } else { [&self.held[..], &chunk].concat().into() };
        let starts_line = !self.is_inside_line;
        let last_line = memchr::memrchr(b'\n', &bytes).map(|at| at + 1).or(starts_line.then_some(0));
        let is_unfinished = |start: &usize| {
            let line = &bytes[*start..];
            line.len() < MAX_STAMP_BYTES && !line.contains(&b' ') && may_start_time(line)
        };
        self.held = last_line.filter(is_unfinished).map_or(Vec::new(), |start| bytes.split_off(start).to_vec());
        self.is_inside_line = *bytes.last()? != b'\n';
        Some(Block { bytes, starts_line })
    }

    /// What is left of a log that has ended.
    pub(crate) fn unfinished(&mut self) -> Bytes {
        std::mem::take(&mut self.held).into()
    }
}

impl Block {
    pub(super) fn segments(&self) -> impl Iterator<Item = Segment<'_>> {
        Segments { block: self, ends: memchr::memchr_iter(b'\n', &self.bytes), next: 0, minute: None }
    }

    /// Whether it starts with a timestamp of just the kubelet's form.
    pub(super) fn starts_as_kubelet(&self) -> bool {
        parse(&self.bytes).is_some() && self.bytes.first_chunk().and_then(past_minute).is_some()
    }

    /// Whether it may start with a time in any form at all. Each has four digits early on, unless the block ends first.
    pub(super) fn may_start_with_time(&self) -> bool {
        let is_text = |byte: &&u8| matches!(byte, b'\t' | b' '..=b'~');
        let start = self.bytes.iter().take(MAX_STAMP_BYTES).take_while(is_text);
        let needed = if start.clone().count() == self.bytes.len() { 1 } else { 4 };
        start.filter(|byte| byte.is_ascii_digit()).count() >= needed
    }

    /// How many lines start in it.
    pub(crate) fn line_starts(&self) -> u64 {
        self.segments().count() as u64 - u64::from(!self.starts_line)
    }

    /// What comes after the first `count` bytes, if anything does. `count` is not 0.
    pub(super) fn after(&self, count: usize) -> Option<Self> {
        (count < self.bytes.len())
            .then(|| Self { bytes: self.bytes.slice(count..), starts_line: self.bytes[count - 1] == b'\n' })
    }
}

impl<'a> Iterator for Segments<'a> {
    type Item = Segment<'a>;

    // As a call, this takes twice as long, since its result goes through memory.
    #[inline(always)]
    fn next(&mut self) -> Option<Segment<'a>> {
        let (Block { bytes, starts_line }, offset) = (self.block, self.next);
        self.next = self.ends.next().map_or(bytes.len(), |at| at + 1);
        let line = Some(&bytes[offset..self.next]).filter(|line| !line.is_empty())?;
        if let Some((time, text)) = self.minute.as_ref().and_then(|minute| minute.read(line)) {
            return Some(Segment { offset, time: Some(time), text });
        }
        let Some((time, text)) = (offset > 0 || *starts_line).then(|| parse(line)).flatten() else {
            return Some(Segment { offset, time: None, text: line });
        };
        self.minute = Minute::of(&line[..line.len() - text.len()], time);
        Some(Segment { offset, time: Some(time), text })
    }
}

impl<'a> Minute<'a> {
    fn of(stamp: &'a [u8], time: Time) -> Option<Self> {
        let (fixed, zone) = stamp.split_first_chunk()?;
        Some(Self { text: fixed.first_chunk()?, zone, start: time - past_minute(fixed)? })
    }

    /// The time of a line of this minute, and the rest of it.
    #[inline(always)]
    fn read(&self, line: &'a [u8]) -> Option<(Time, &'a [u8])> {
        let (fixed, rest) = line.split_first_chunk().filter(|(fixed, _)| fixed.first_chunk() == Some(self.text))?;
        let (zone, text) = rest.split_at_checked(self.zone.len())?;
        // Two bytes in UTC, which are not worth a call of `memcmp`.
        zone.iter().eq(self.zone).then_some((self.start + past_minute(fixed)?, text))
    }
}

/// The seconds and their nine places, in nanoseconds.
#[inline(always)]
fn past_minute(fixed: &[u8; FIXED_BYTES]) -> Option<Time> {
    const EACH: u64 = u64::from_ne_bytes([1; 8]);
    let [.., tens, seconds, b'.', tenths, a, b, c, d, e, f, g, h] = *fixed else { return None };
    let first = [tens, seconds, tenths].map(|digit| u64::from(digit ^ b'0'));
    // The last eight digits as one word. A byte of 10 or more gets its top bit from the addition, if it lacked it.
    let last = u64::from_le_bytes([a, b, c, d, e, f, g, h]) ^ (EACH * u64::from(b'0'));
    let is_valid = first[0] < 6
        && first.iter().all(|digit| *digit < 10)
        && (last | last.wrapping_add(EACH * 0x76)) & (EACH * 0x80) == 0;
    is_valid.then(|| {
        let pairs = (last * 10 + (last >> 8)) & 0x00ff_00ff_00ff_00ff;
        let fours = (pairs * 100 + (pairs >> 16)) & 0x0000_ffff_0000_ffff;
        let eight = (fours & 0xffff) * 10_000 + (fours >> 32);
        ((first[0] * 100 + first[1] * 10 + first[2]) * 100_000_000 + eight).into()
    })
}

/// A line's time in any RFC 3339 form, and the rest of it. Go's `RFC3339Nano` drops a fraction's last zeros.
fn parse(line: &[u8]) -> Option<(Time, &[u8])> {
    let space = line.iter().take(MAX_STAMP_BYTES).position(|byte| *byte == b' ').filter(|_| may_start_time(line))?;
    let time = OffsetDateTime::parse(str::from_utf8(&line[..space]).ok()?, &Rfc3339).ok()?;
    Some((time.unix_timestamp_nanos(), &line[space + 1..]))
}

fn may_start_time(line: &[u8]) -> bool {
    line.iter().zip(START).all(|(byte, wanted)| if *wanted == b'0' { byte.is_ascii_digit() } else { byte == wanted })
}
