//! What the process tells its operator: logs and metrics.

pub mod access;
pub mod handshakes;
pub mod log;
pub mod metrics;
mod throttle;

pub use throttle::Throttle;
