//! SPDY/3.1 frames, which carry `exec`, `attach` and `port-forward`. No I/O; serves a client and a server alike.
//!
//! Kubernetes uses a part of the protocol: it has no flow control, and sends headers only to open a stream.

mod frame;
mod headers;
mod reader;
#[cfg(test)]
mod tests;

pub use frame::*;
pub use headers::{HeaderReader, HeaderWriter};
pub(crate) use reader::{FrameReader, Piece};
