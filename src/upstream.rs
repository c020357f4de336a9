//! Backends: their health, the choice among them, and connections to them.
//!
//! A `Pool` and its `Backend`s belong to the process. Its `Keeper` runs on the control thread; connections belong to
//! the worker that made them.

mod backend;
mod balance;
mod connect;
pub mod connections;
pub mod dial;
mod evenness;
mod front_proxy;
mod health;
mod http1;
mod http2;
mod inspect;
mod keeper;
mod lease;
mod pool;
mod probe;
mod resolve;
mod settings;
mod tokens;
mod upload;
mod witness;

pub use backend::{Backend, State, Verdict};
pub use balance::Wish;
pub use connect::passthrough;
pub use front_proxy::{Anchors, Trust};
pub use inspect::{Inspection, inspect};
pub use keeper::Keeper;
pub use lease::{Holder, Lease, Load, Order, Reason, Use};
pub use pool::Pool;
pub use resolve::{Addresses, resolve};
pub use upload::{Recording, Upload};

type Tls = tokio_rustls::client::TlsStream<crate::net::Socket>;
