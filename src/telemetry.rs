//! What the process tells its operator: logs, metrics and who causes the load.

pub(crate) mod access;
pub(crate) mod clients;
mod exposition;
pub(crate) mod handshakes;
mod histogram;
pub(crate) mod log;
pub(crate) mod metrics;
pub(crate) mod panics;
pub(crate) mod pod_streams;
mod responses;
mod throttle;

pub(crate) use exposition::Exposition;
pub(crate) use histogram::DurationHistogram;
pub(crate) use responses::{RequestResult, ResponseMetrics};
pub(crate) use throttle::Throttle;
