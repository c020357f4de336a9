//! Reads frames as their bytes arrive. A DATA frame, which can hold 16 MiB, is given in pieces and never gathered.

use super::frame::{Error, Frame, HEAD, Head, Kind, MAX_HEADER_BYTES};

#[derive(Default)]
pub(crate) struct FrameReader {
    /// The start of a head, or of a control frame.
    partial: Vec<u8>,
    /// The head of the DATA frame that is arriving, with the length that is still to come.
    data: Option<Head>,
}

pub(crate) enum Piece<'a> {
    /// `fin` is set only with a frame's last bytes.
    Data {
        stream: u32,
        fin: bool,
        bytes: &'a [u8],
    },
    Control(Frame),
}

impl FrameReader {
    /// Takes the next piece from the front of `input`. `None` once all of `input` is taken.
    pub(crate) fn next<'a>(&mut self, input: &mut &'a [u8]) -> Result<Option<Piece<'a>>, Error> {
        loop {
            if let Some(Head { kind: Kind::Data { stream }, fin, length }) = &mut self.data {
                if input.is_empty() && *length > 0 {
                    return Ok(None);
                }
                let bytes = take(input, *length);
                *length -= bytes.len();
                let piece = Piece::Data { stream: *stream, fin: *fin && *length == 0, bytes };
                self.data.take_if(|head| head.length == 0);
                return Ok(Some(piece));
            }
            self.fill(input, HEAD);
            let Some(head) = self.partial.first_chunk() else { return Ok(None) };
            let head = Head::parse(*head)?;
            if let Kind::Data { .. } = head.kind {
                self.partial.clear();
                self.data = Some(head);
                continue;
            }
            if head.length > MAX_HEADER_BYTES {
                return Err(Error::TooLarge);
            }
            self.fill(input, HEAD + head.length);
            if self.partial.len() < HEAD + head.length {
                return Ok(None);
            }
            let payload = bytes::Bytes::from(std::mem::take(&mut self.partial)).split_off(HEAD);
            return Ok(Some(Piece::Control(Frame::parse(head, payload)?)));
        }
    }

    fn fill(&mut self, input: &mut &[u8], length: usize) {
        self.partial.extend(take(input, length.saturating_sub(self.partial.len())));
    }
}

fn take<'a>(input: &mut &'a [u8], at_most: usize) -> &'a [u8] {
    input.split_off(..at_most.min(input.len())).unwrap_or_default()
}
