//! A connection's and a request's way through, in reading order:
//!
//! - `connection` reads what a client sends first, and passes it through or serves HTTP/1.1 or HTTP/2.
//! - `pipeline` takes each request through its phases to a backend.
//! - `response` is what streams back: a relayed body, a watch that can move, or a tunnel.
//!
//! The other files are what these share.

mod buffer_budget;
mod client_cert;
mod connection;
mod context;
mod downstream;
mod ended;
mod hop_by_hop;
mod identity;
mod listener;
mod pipeline;
mod refusal;
mod response;
mod rules;
mod saved_headers;
mod slots;
mod stage;
mod timing;
mod usage;

pub(crate) use connection::{Accepted, spawn};
pub(crate) use context::count_node_requests_hit;
pub(crate) use listener::{ListenerState, Routing};
pub(crate) use rules::{rules_in_force, rules_revision, update_rules};
