//! A connection's and a request's way through.

pub mod handshake;
pub mod opening;
