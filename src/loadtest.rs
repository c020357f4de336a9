//! Opens exec or port-forward streams on a schedule, holds them, and verifies every byte that comes back.
//!
//! `run` makes one `LoadReport`. `search` and `rounds` are series of such runs, and `merge` adds reports up.

mod bystander;
mod chart;
mod diagnosis;
mod echo;
mod histogram;
mod html;
mod load_run;
mod measure;
mod merge;
mod pattern;
mod plan;
mod recorder;
mod report;
mod rounds;
mod run;
mod saturation;
mod search;
mod stream;
mod table;
mod verdict;

pub(crate) use html::{before_after_page, rounds_page, run_page};
pub(crate) use load_run::{Interrupts, LoadTarget};
pub(crate) use measure::changes;
pub(crate) use merge::merge_generators;
pub(crate) use plan::{LoadPlan, duration};
pub(crate) use report::LoadReport;
pub(crate) use rounds::compare_servers;
pub(crate) use run::run;
pub(crate) use search::find_limit;
pub(crate) use table::{before_after_text, rounds_text, run_text};
