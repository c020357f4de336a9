//! What Kubernetes' protocols mean: request classes, identity headers, Status, watch, log and exec framing. No I/O.

pub mod exec;
pub mod identity;
pub(crate) mod jwt;
pub(crate) mod list;
pub(crate) mod log;
pub(crate) mod manifest;
mod parameters;
pub(crate) mod pod_stream;
pub mod port_forward;
pub mod request;
pub(crate) mod review;
pub mod spdy;
pub(crate) mod status;
pub(crate) mod version;
pub mod watch;
