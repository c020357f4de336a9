//! Backends: their health, the choice among them, and connections to them.
//!
//! A `Pool` and its `Backend`s belong to the process. The pool's `manager` runs on the control thread, with a `health`
//! monitor and a `front_proxy` check for each backend. A `connection` belongs to the worker that made it.

mod admission;
mod backend;
mod balance;
pub(crate) mod connection;
pub(crate) mod dial;
mod discovery;
mod eligibility;
mod failing;
mod front_proxy;
mod health;
mod inspect;
mod latency;
mod manager;
mod membership;
mod observation;
mod outlier;
mod pool;
mod process;
mod protection;
mod resolve;
mod search_budget;
mod session;
mod settings;
mod slow_start;
mod stream_handle;
mod tcp;
pub(crate) mod timing;
mod tokens;
mod trust;
mod version;

pub(crate) use admission::{Read, ReadEnd, Ticket, name_control_socket};
pub(crate) use backend::{Backend, BackendId, BackendState, InFlightGuard, WorkKind};
pub(crate) use discovery::LOOP_CHECK_ALPN;
pub(crate) use eligibility::{PickHints, Tier, Unfit};
pub(crate) use failing::{RequestKind, RequestOutcome, RequestShape};
pub(crate) use inspect::{Inspection, inspect};
pub(crate) use manager::PoolManager;
pub(crate) use membership::DiscoveryReport;
pub(crate) use pool::Pool;
pub(crate) use process::FrontProxyVerdict;
pub(crate) use protection::{CostlyRead, Rejected};
pub(crate) use resolve::resolve;
pub(crate) use search_budget::SearchKey;
pub(crate) use stream_handle::StreamHandle;
pub(crate) use tokens::{Standing, TokenHash, TokenRecord, Tokens, Unnamed};
pub(crate) use trust::{ClientCas, Trust};
