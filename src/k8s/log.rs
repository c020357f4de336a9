//! Followed container logs: what the client has of one, and where that ends in another response for the same log.
//!
//! A log has no versions, so its lines' timestamps stand in for them. They are not sorted, and need not differ, so they
//! only say where to look: a digest of the bytes proves the place. See `ReadLogs` in k8s.io/cri-client.

mod cursor;
mod lines;
mod query;
#[cfg(test)]
mod tests;

pub(crate) use cursor::{Anchor, LogCursor, Misread, Search, Seeker};
pub(crate) use lines::{Block, BlockReader};
pub(crate) use query::{LogQuery, Window};
