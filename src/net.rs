//! Sockets, the buffers that they borrow, HTTP bodies, and the relay between two streams.

mod batch;
pub(crate) mod body;
mod buffer;
pub(crate) mod descriptors;
mod published;
pub(crate) mod relay;
pub(crate) mod sender;
mod socket;
mod splice;
mod task;

pub(crate) use batch::BatchedWriter;
pub(crate) use buffer::{BLOCK, Buffer, free_spare_blocks};
pub(crate) use published::Published;
pub(crate) use socket::{
    DownstreamTls, Socket, UpstreamTls, fix_unread, keep_alive, limit_unsent, linger, max_unread, peer_has_closed,
    unlimit_unsent,
};
pub(crate) use splice::close_spare_pipes;
pub(crate) use task::{Guarded, Task, spawn_task};
