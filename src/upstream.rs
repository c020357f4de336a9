//! Backends: their health, the choice among them, and connections to them.

pub mod dial;
