//! The connections that carry clients' traffic to backends. Each belongs to the worker that made it.

mod conn_pool;
mod connect;
mod http1;
mod http2;
mod replay_body;
mod stall;

pub(crate) use conn_pool::{
    Checkout, OwnerId, PoolKey, Sharing, UpstreamBody, open, replace_idle, sweep, try_checkout, upgraded,
};
pub(crate) use connect::passthrough;
pub(crate) use replay_body::{ReplayBody, ReplayReader};
pub(crate) use stall::until_suspect;
