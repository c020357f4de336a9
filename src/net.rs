//! Sockets, the buffers that they borrow, HTTP bodies, and the relay between two streams.

mod batch;
pub mod body;
mod buffer;
pub mod descriptors;
pub mod relay;
mod roster;
pub mod sender;
mod socket;
mod splice;
mod task;

pub use batch::Batched;
pub use buffer::{BLOCK, Buffer};
pub use roster::{Member, Roster, Ticket};
pub use socket::{Socket, keep_alive, linger, peer_has_closed};
pub use splice::close_spare_pipes;
pub use task::{Guarded, Task};
