//! Tests that drive the `apilb` binary from outside, a module a topic.

mod access_log;
mod demo;
mod drain;
mod endurance;
mod exec_streams;
mod fidelity;
mod handover;
mod health;
mod identity;
mod identity_check;
mod import;
mod lifetime;
mod limits;
mod metrics;
mod mocks;
mod proxy_protocol;
mod reload;
mod replay;
mod resolving;
mod rotation;
mod routing;
mod sharing;
mod silence;
mod support;
mod upgrades;
mod watches;
