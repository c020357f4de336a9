//! Who causes the load, for `apilb top` and the status page.
//!
//! Each worker keeps its own accounts, with no lock, and adds them to the process's table once a second.

mod accounts;
mod report;
mod sketch;
mod table;
mod usage;

pub(crate) use accounts::{Charge, OpenStream, charge, publish, report};
pub(crate) use report::{ClientReport, TopReport, TrafficReport};
pub(crate) use usage::{OpenKind, Traffic};
