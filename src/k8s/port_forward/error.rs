//! Why one side of a port-forward cannot go on.

use crate::k8s::spdy;

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    #[error("it closed its WebSocket")]
    Closed,
    #[error("it does not speak SPDY/3.1")]
    NotSpdy,
    #[error("it sent a WebSocket frame that has no place in a tunnel")]
    WebSocket,
    #[error("it sent bad SPDY: {0}")]
    Spdy(#[from] spdy::Error),
    #[error("it opened a stream whose id is not odd and rising")]
    StreamId,
    #[error("it has more than {0} connections open at once")]
    TooManyStreams(usize),
    #[error("it sent a flood of pings")]
    TooManyPings,
    #[error("it sends far more than is being read")]
    Overflow,
}
