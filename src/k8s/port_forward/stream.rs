//! One stream of a port-forward. Each local connection is a pair of them: one for its data, and one for its error.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use super::peer::{Headers, Peer};
use crate::k8s::spdy::Frame;

/// A stream with more bytes of headers than this is not sent a second time. kubectl's have about 60.
const MAX_KEPT_HEADER_BYTES: usize = 1024;
/// Longer text on an error stream passes without being judged. containerd's is about 300 bytes.
pub(super) const MAX_ERROR_BYTES: usize = 2048;
/// The status of a RST_STREAM.
pub(super) const CANCEL: u32 = 5;

/// One of our sessions with a backend.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct LinkId(pub(super) u64);

pub(super) struct Stream {
    pub is_error: bool,
    /// Of its `requestid`, which it shares with its partner.
    pub request: u64,
    /// The client's id of the pair's other stream.
    pub partner: Option<u32>,
    pub link: LinkId,
    /// Its id on that link. It is the client's, unless that link had already seen a higher one.
    pub link_stream: u32,
    /// Kept for as long as the pair can be sent to another backend: until that answers its data stream.
    pub headers: Option<Headers>,
    /// The client has a SYN_REPLY for it.
    pub replied: bool,
    pub client_finished: bool,
    pub backend_finished: bool,
    /// An error stream's text, which is held until it is whole. `None` where the bytes pass as they come.
    pub held: Option<Vec<u8>>,
}

impl Stream {
    pub(super) fn new(headers: &Headers, link: LinkId) -> Self {
        let is_error = header(headers, "streamtype") == Some("error");
        let size: usize =
            headers.iter().map(|(name, value)| size_of::<(String, String)>() + name.len() + value.len()).sum();
        Self {
            is_error,
            request: BuildHasherDefault::<DefaultHasher>::new().hash_one(header(headers, "requestid")),
            partner: None,
            link,
            link_stream: 0,
            headers: (size <= MAX_KEPT_HEADER_BYTES).then(|| headers.clone()),
            replied: false,
            client_finished: false,
            backend_finished: false,
            held: is_error.then(Vec::new),
        }
    }

    pub(super) fn awaits(&self, other: &Self) -> bool {
        self.partner.is_none() && self.request == other.request && self.is_error != other.is_error
    }

    /// Ends it for the client, with no backend's help. An error stream gets `text`, at which kubectl exits.
    pub(super) fn abort(&self, id: u32, text: &[u8], client: &mut Peer) {
        if !self.replied {
            let block = client.header_block(&Headers::new());
            client.send(&Frame::SynReply { stream: id, fin: false, block });
        }
        if self.is_error && !self.backend_finished {
            client.send_data(id, true, text);
        } else if !self.is_error {
            client.send(&Frame::Reset { stream: id, status: CANCEL });
        }
    }
}

pub(super) fn header<'a>(headers: &'a Headers, name: &str) -> Option<&'a str> {
    headers.iter().find(|(key, _)| key == name).map(|(_, value)| &**value)
}

/// Whether a runtime's text says that the pod broke off this one connection, in Go's words for ECONNRESET and EPIPE.
/// A refused connection or a missing pod is not of this kind: scripts rely on kubectl's exit at those.
pub(super) fn concerns_one_connection(text: &[u8]) -> bool {
    let says = |words: &str| memchr::memmem::find(text, words.as_bytes()).is_some();
    (says("connection reset by peer") || says("broken pipe")) && !says("connection refused")
}
