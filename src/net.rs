//! Sockets, the buffers that they borrow, and the relay between two of them.

mod buffer;
mod socket;

pub use buffer::Buffer;
pub use socket::Socket;
