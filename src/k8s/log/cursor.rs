//! Follows what a client gets of a log, and finds the end of that in another response.

use aws_lc_rs::digest::{self, SHA256};
use bytes::Bytes;

use super::lines::{Block, SECOND, Time};
use super::query::{LogQuery, Window};

/// How far out of order lines are taken to be. A runtime stamps stdout and stderr apart, just before it writes them.
const DISORDER: Time = SECOND;

pub(crate) struct LogCursor {
    pub query: LogQuery,
    reading: Reading,
    first: Option<Time>,
    /// From the first line that had the latest time so far.
    span: Option<Span>,
    is_inside_line: bool,
    /// It has moved by an anchor that could have a twin, and the next line must show that it has none.
    expects_later_line: bool,
}

enum Reading {
    /// Timestamps were added, and no line has come yet.
    Untried,
    /// The first block, with this many lines, showed that the node agent is no kubelet.
    Foreign(u64),
    Stamped,
    /// The bytes pass as they are, and the log cannot move.
    Unread,
}

/// Bytes of a log, timestamps included, from the start of a line with this time.
struct Span {
    time: Time,
    length: u64,
    digest: digest::Context,
}

/// The last that a client has of a log: all bytes from the first line with the latest time.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Anchor {
    time: Time,
    length: u64,
    digest: [u8; 32],
    /// It was found in a file's first line. After a rotation that can be the rest of an earlier line, whose own
    /// timestamp the client never saw.
    opens_file: bool,
}

#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Misread {
    /// The first line lacks the kubelet's timestamp. Another node agent may write its own form, or ignore the request
    /// for one, so nothing tells what it added from what the container wrote.
    NotKubelet,
    /// The client's place may be a later one than was found.
    Ambiguous,
}

/// Reads a response up to the end of an anchor.
pub(crate) struct Seeker<'a> {
    anchor: &'a mut Anchor,
    /// The response began early enough to hold the first line with the anchor's time.
    has_lead: bool,
    span: Option<Span>,
}

#[derive(Debug)]
pub(crate) enum Search {
    Unfinished,
    /// With what follows it in the block.
    Found(Option<Block>),
    /// It is not in this window.
    Missing,
}

impl Span {
    fn new(time: Time) -> Self {
        Self { time, length: 0, digest: digest::Context::new(&SHA256) }
    }

    fn extend(&mut self, bytes: &[u8]) {
        self.length += bytes.len() as u64;
        self.digest.update(bytes);
    }

    fn anchor(&self) -> Anchor {
        let mut digest = [0; 32];
        digest.copy_from_slice(self.digest.clone().finish().as_ref());
        Anchor { time: self.time, length: self.length, digest, opens_file: false }
    }
}

impl LogCursor {
    pub(crate) fn new(query: LogQuery) -> Self {
        let reading = if query.wants_timestamps { Reading::Stamped } else { Reading::Untried };
        Self { query, reading, first: None, span: None, is_inside_line: false, expects_later_line: false }
    }

    /// From now on the blocks answer the client's own request. Returns how many lines the first response has shown.
    pub(crate) fn leave_unread(&mut self) -> u64 {
        if let Reading::Foreign(lines) = std::mem::replace(&mut self.reading, Reading::Unread) { lines } else { 0 }
    }

    /// None until the client has had a line with a timestamp.
    pub(crate) fn anchor(&self) -> Option<Anchor> {
        if self.may_have_twin() && self.is_inside_line { None } else { self.span.as_ref().map(Span::anchor) }
    }

    /// From now on the blocks follow the anchor, in another response.
    pub(crate) fn note_move(&mut self, found: Anchor) {
        self.expects_later_line = self.may_have_twin() || found.opens_file && self.first != Some(found.time);
    }

    /// What the client gets of a block.
    pub(crate) fn follow(&mut self, block: Block) -> Result<Bytes, Misread> {
        match self.reading {
            Reading::Stamped => {}
            Reading::Unread => return Ok(block.bytes),
            Reading::Untried if block.starts_as_kubelet() => self.reading = Reading::Stamped,
            Reading::Untried if !block.may_start_with_time() => {
                self.reading = Reading::Unread;
                return Ok(block.bytes);
            }
            Reading::Untried | Reading::Foreign(_) => {
                self.reading = Reading::Foreign(block.line_starts());
                return Err(Misread::NotKubelet);
            }
        }
        let mut stripped = (!self.query.wants_timestamps).then(|| Vec::with_capacity(block.bytes.len()));
        let (mut latest, mut span_start) = (self.span.as_ref().map(|span| span.time), None);
        for segment in block.segments() {
            if segment.time > latest {
                (latest, span_start, self.expects_later_line) = (segment.time, Some(segment.offset), false);
                self.first = self.first.or(latest);
            } else if self.expects_later_line {
                return Err(Misread::Ambiguous);
            }
            stripped.iter_mut().for_each(|stripped| stripped.extend_from_slice(segment.text));
        }
        if span_start.is_some() {
            self.span = latest.map(Span::new);
        }
        self.span.iter_mut().for_each(|span| span.extend(&block.bytes[span_start.unwrap_or(0)..]));
        self.is_inside_line = !block.bytes.ends_with(b"\n");
        Ok(stripped.map_or(block.bytes, Bytes::from))
    }

    /// Whether the file may have an earlier line with the anchor's time and text, which the client's tail left out.
    fn may_have_twin(&self) -> bool {
        self.query.tail.is_some()
            && self.span.as_ref().zip(self.first).is_some_and(|(span, first)| span.time - first < DISORDER)
    }
}

impl<'a> Seeker<'a> {
    pub(crate) fn new(anchor: &'a mut Anchor, window: Window) -> Self {
        anchor.opens_file = window == Window::Whole;
        Self { anchor, has_lead: window == Window::Whole, span: None }
    }

    pub(crate) fn advance(&mut self, block: &Block) -> Search {
        let mut start = 0;
        if self.span.is_none() {
            for (offset, time) in block.segments().filter_map(|segment| Some((segment.offset, segment.time?))) {
                self.has_lead |= self.anchor.time - time >= DISORDER;
                if !self.has_lead || time - self.anchor.time >= DISORDER {
                    return Search::Missing;
                }
                if time == self.anchor.time {
                    (start, self.span) = (offset, Some(Span::new(time)));
                    break;
                }
                self.anchor.opens_file = false;
            }
        }
        let Some(span) = &mut self.span else { return Search::Unfinished };
        let end = start + (self.anchor.length - span.length).min((block.bytes.len() - start) as u64) as usize;
        span.extend(&block.bytes[start..end]);
        if span.length < self.anchor.length {
            Search::Unfinished
        } else if span.anchor().digest == self.anchor.digest {
            Search::Found(block.after(end))
        } else {
            Search::Missing
        }
    }
}
