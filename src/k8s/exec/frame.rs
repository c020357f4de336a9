//! What the tracker needs to know of a frame, in either protocol.

/// What a frame's first bytes say.
pub(super) enum Peek {
    Incomplete,
    Invalid,
    /// Its whole length.
    Frame(u64),
}

pub(super) enum Meaning<'a> {
    Other,
    /// A ping, or the answer to one.
    Ping,
    /// Holds the Status, or as much of it as is in this frame.
    FinalStatus(&'a [u8]),
    /// After this frame, the client expects no Status.
    Farewell,
}

/// Whether the client's next frame is a ping, or the answer to one.
pub(super) enum Ping {
    No,
    Incomplete,
    /// `pong` is the frame that answers it, unless it is an answer itself.
    Frame {
        length: usize,
        pong: Option<Vec<u8>>,
    },
}
