//! Tests that drive the `apilb` binary from outside, a module a topic.

mod import;
mod mocks;
mod support;
