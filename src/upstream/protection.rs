//! Overload protection: costly reads wait in a fair queue, behind an adaptive concurrency limit for each backend.
//!
//! These are state machines with no I/O and no clock of their own. `distress` says when a backend has too much to do,
//! `bic` how many costly reads it then takes at once, `costs` which reads are costly, and `fair_queue` who is next.
//! `gate` puts them together, and upstream/admission.rs connects the gate to a pool.

mod bic;
mod costs;
mod distress;
mod episode;
mod fair_queue;
mod gate;
#[cfg(test)]
mod simulation;

pub(crate) use costs::Costs;
pub(crate) use episode::{Announcement, Episode};
pub(crate) use gate::{CostlyRead, Gate, ReadId, Rejected, Timing, Waiter};
