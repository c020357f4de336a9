//! The one table of open work, and the commands by which that is moved or ended.
//!
//! Each client connection, request and pooled backend connection has an `Entry`, listed on its worker. Other threads
//! never touch the table: they ask the workers to `visit` it. So a request takes no lock to be listed.

mod command;
mod denial;
mod ids;
mod placement;
mod table;
mod visit;

pub(crate) use command::{Command, CutReason};
pub(crate) use denial::{Denial, DenialEffect, RuleHits, RuleId};
pub(crate) use ids::{BackendId, WorkKind};
pub(crate) use placement::{Mobility, Placement, Topic};
pub(crate) use table::{Entry, Work, open, sample};
pub(crate) use visit::{Listed, list, review, send_to, serve_visits, visit};
