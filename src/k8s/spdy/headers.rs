//! Header blocks. All the blocks that one side sends form one zlib stream, with a preset dictionary.

use bytes::{BufMut, Bytes};
use flate2::{Decompress, FlushDecompress, Status};

use super::frame::{Error, MAX_HEADER_BYTES};

/// A zlib header that announces a preset dictionary, then the Adler-32 of `DICTIONARY`.
const ZLIB_HEADER: [u8; 6] = [0x78, 0x20, 0xe3, 0xc6, 0xa7, 0xc2];

/// How far back deflate can refer.
const WINDOW: usize = 32 * 1024;

/// Decompresses the blocks that one side sends. A decompressor holds about 50 KiB, so none is kept between blocks:
/// each ends in a flush, and a new one can go on from there once it is given the earlier text.
#[derive(Default)]
pub struct HeaderReader {
    /// The last `WINDOW` bytes of that text. Absent before the first block, which has the zlib header.
    history: Option<Vec<u8>>,
}

impl HeaderReader {
    pub fn new() -> Self {
        Self::default()
    }

    /// Gives the next block's names, in lower case, and values. After an error the reader is of no more use.
    pub fn read(&mut self, block: &[u8]) -> Result<Vec<(String, String)>, Error> {
        let plain = self.inflate(block)?;
        let mut rest = &plain[..];
        let mut headers = Vec::new();
        let mut repeated = 0;
        for _ in 0..take_length(&mut rest)? {
            let name = take_text(&mut rest)?.to_ascii_lowercase();
            // A header that is repeated travels once, with NUL between its values.
            let values = take_text(&mut rest)?;
            repeated += (name.len() + 8) * values.split('\0').count();
            if repeated > MAX_HEADER_BYTES {
                return Err(Error::TooLarge);
            }
            headers.extend(values.split('\0').map(|value| (name.clone(), value.to_owned())));
        }
        if rest.is_empty() { Ok(headers) } else { Err(Error::Headers) }
    }

    fn inflate(&mut self, mut block: &[u8]) -> Result<Vec<u8>, Error> {
        let mut inflater = Decompress::new(self.history.is_none());
        if let Some(history) = &self.history {
            inflater.set_dictionary(history).map_err(|_| Error::Compression)?;
        }
        let history = self.history.get_or_insert_default();
        let mut plain = Vec::new();
        loop {
            let mut piece = [0; 1024];
            let (before_in, before_out) = (inflater.total_in(), inflater.total_out());
            let result = inflater.decompress(block, &mut piece, FlushDecompress::Sync);
            let taken = (inflater.total_in() - before_in) as usize;
            let given = (inflater.total_out() - before_out) as usize;
            block = &block[taken..];
            plain.extend_from_slice(&piece[..given]);
            match result {
                _ if plain.len() > MAX_HEADER_BYTES => return Err(Error::TooLarge),
                Err(error) if error.needs_dictionary().is_some() => {
                    inflater.set_dictionary(DICTIONARY).map_err(|_| Error::Compression)?;
                    history.extend_from_slice(DICTIONARY);
                }
                Ok(Status::Ok) if taken + given > 0 => {}
                Ok(_) if block.is_empty() => break,
                _ => return Err(Error::Compression),
            }
        }
        history.extend_from_slice(&plain);
        let forgotten = history.len().saturating_sub(WINDOW);
        history.drain(..forgotten);
        history.shrink_to(WINDOW);
        Ok(plain)
    }
}

fn take_length(rest: &mut &[u8]) -> Result<usize, Error> {
    let (length, after) = rest.split_first_chunk().ok_or(Error::Headers)?;
    *rest = after;
    Ok(u32::from_be_bytes(*length) as usize)
}

fn take_text(rest: &mut &[u8]) -> Result<String, Error> {
    let length = take_length(rest)?;
    Ok(String::from_utf8_lossy(rest.split_off(..length).ok_or(Error::Headers)?).into_owned())
}

/// Makes the blocks that one side sends. They are stored, not deflated: a compressor would hold 250 KiB for each
/// connection, to save a few bytes once.
#[derive(Default)]
pub struct HeaderWriter {
    started: bool,
}

impl HeaderWriter {
    pub fn new() -> Self {
        Self::default()
    }

    /// Names must be in lower case, and appear once.
    pub fn write(&mut self, headers: &[(&str, &str)]) -> Bytes {
        let mut plain = Vec::new();
        plain.put_u32(headers.len() as u32);
        for text in headers.iter().flat_map(|(name, value)| [name, value]) {
            plain.put_u32(text.len() as u32);
            plain.put_slice(text.as_bytes());
        }
        let mut block = Vec::new();
        if !std::mem::replace(&mut self.started, true) {
            block.put_slice(&ZLIB_HEADER);
        }
        // The empty piece is zlib's flush, without which Go's reader holds the bytes back.
        for piece in plain.chunks(u16::MAX.into()).chain([&[][..]]) {
            block.put_u8(0);
            block.put_u16_le(piece.len() as u16);
            block.put_u16_le(!(piece.len() as u16));
            block.put_slice(piece);
        }
        block.into()
    }
}

/// Fixed by the SPDY/3 specification.
pub(super) const DICTIONARY: &[u8; 1423] = b"\
    \0\0\0\x07options\0\0\0\x04head\0\0\0\x04post\0\0\0\x03put\0\0\0\x06delete\0\0\0\x05trace\0\0\0\x06accept\0\0\
    \0\x0eaccept-charset\0\0\0\x0faccept-encoding\0\0\0\x0faccept-language\0\0\0\x0daccept-ranges\0\0\0\x03age\0\0\
    \0\x05allow\0\0\0\x0dauthorization\0\0\0\x0dcache-control\0\0\0\x0aconnection\0\0\0\x0ccontent-base\0\0\0\x10\
    content-encoding\0\0\0\x10content-language\0\0\0\x0econtent-length\0\0\0\x10content-location\0\0\0\x0bcontent\
    -md5\0\0\0\x0dcontent-range\0\0\0\x0ccontent-type\0\0\0\x04date\0\0\0\x04etag\0\0\0\x06expect\0\0\0\x07expire\
    s\0\0\0\x04from\0\0\0\x04host\0\0\0\x08if-match\0\0\0\x11if-modified-since\0\0\0\x0dif-none-match\0\0\0\x08if\
    -range\0\0\0\x13if-unmodified-since\0\0\0\x0dlast-modified\0\0\0\x08location\0\0\0\x0cmax-forwards\0\0\0\x06p\
    ragma\0\0\0\x12proxy-authenticate\0\0\0\x13proxy-authorization\0\0\0\x05range\0\0\0\x07referer\0\0\0\x0bretry\
    -after\0\0\0\x06server\0\0\0\x02te\0\0\0\x07trailer\0\0\0\x11transfer-encoding\0\0\0\x07upgrade\0\0\0\x0auser\
    -agent\0\0\0\x04vary\0\0\0\x03via\0\0\0\x07warning\0\0\0\x10www-authenticate\0\0\0\x06method\0\0\0\x03get\0\0\
    \0\x06status\0\0\0\x06200 OK\0\0\0\x07version\0\0\0\x08HTTP/1.1\0\0\0\x03url\0\0\0\x06public\0\0\0\x0aset-coo\
    kie\0\0\0\x0akeep-alive\0\0\0\x06origin1001012012022052063003023033043053063074024054064074084094104114124134\
    14415416417502504505203 Non-Authoritative Information204 No Content301 Moved Permanently400 Bad Request401 Un\
    authorized403 Forbidden404 Not Found500 Internal Server Error501 Not Implemented503 Service UnavailableJan Fe\
    b Mar Apr May Jun Jul Aug Sept Oct Nov Dec 00:00:00 Mon, Tue, Wed, Thu, Fri, Sat, Sun, GMTchunked,text/html,i\
    mage/png,image/jpg,image/gif,application/xml,application/xhtml+xml,text/plain,text/javascript,publicprivatema\
    x-age=gzip,deflate,sdchcharset=utf-8charset=iso-8859-1,utf-,*,enq=0.";
