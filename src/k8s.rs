//! k8s

pub mod spdy;
