//! A load balancer for Kubernetes apiservers. The product is the `apilb` command: see the README.
//!
//! A module imports only from those listed after it in ARCHITECTURE.md.

// Without the feature, what `internals` opens would be reported too.
#![cfg_attr(feature = "internals", warn(unreachable_pub))]

mod acl;
mod cli;
mod client;
mod config;
mod demo;
mod disk;
mod doctor;
mod failure;
mod import;
mod init;
mod k8s;
mod kubeconfig;
mod loadtest;
mod net;
mod pacing;
mod proxy;
mod server;
mod telemetry;
mod text;
mod tls;
mod upstream;
mod who;
mod work;
mod yaml;

#[cfg(feature = "internals")]
#[doc(hidden)]
pub mod internals;

pub use cli::main;
