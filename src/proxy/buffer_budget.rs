//! Bounds the memory of responses that wait for their clients, for each connection and for the process.
//!
//! A response holds about 1 MiB at most, but a client can ask for thousands and read none. HTTP/2 cannot take back a window that
//! it has granted, so past the bound responses are cut: those that stand still first, and heavy connections' first.

use std::cell::Cell;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use super::timing::{BRIEF_STALL, LONG_STALL, SHORT_RESPONSE_TIMEOUT};
use crate::telemetry::metrics::Shed;

/// A connection that holds no more than this is one paused command, such as `kubectl logs -f | less`.
const LIGHT_CONNECTION: usize = 2 << 20;

static PROCESS_BYTES: AtomicUsize = AtomicUsize::new(0);

/// What one connection's responses hold.
#[derive(Default)]
pub(crate) struct ConnBuffers(Cell<usize>);

#[derive(Clone, Copy)]
pub(crate) struct Usage {
    pub connection: usize,
    pub process: usize,
    /// `limits.buffer_bytes`.
    pub limit: usize,
}

/// A response that waits for its client.
#[derive(Clone, Copy)]
pub(crate) struct Waiting {
    pub is_short: bool,
    /// Since the client last took a noticeable part.
    pub stalled_for: Duration,
    /// It holds more than when it was last looked at.
    pub has_grown: bool,
}

impl ConnBuffers {
    /// Records that a response which held `before` now holds `after`.
    pub(crate) fn update(&self, before: usize, after: usize, limit: usize) -> Usage {
        self.0.update(|held| held - before + after);
        let change = after.wrapping_sub(before);
        Usage {
            connection: self.0.get(),
            process: PROCESS_BYTES.fetch_add(change, Relaxed).wrapping_add(change),
            limit,
        }
    }
}

/// Why this response must be cut, if it must.
pub(crate) fn excess(response: Waiting, usage: Usage) -> Option<Shed> {
    let Usage { connection, process, limit } = usage;
    let Waiting { is_short, stalled_for, has_grown } = response;
    let connection_over = |eighths: usize| connection > (limit / 8 * eighths).max(LIGHT_CONNECTION);
    let process_over = |eighths: usize| process > limit / 8 * eighths;
    let is_paused_command = !is_short && connection <= LIGHT_CONNECTION;
    if is_short && stalled_for >= SHORT_RESPONSE_TIMEOUT {
        Some(Shed::Deadline)
    } else if connection_over(2) && stalled_for >= LONG_STALL || connection_over(4) && has_grown {
        Some(Shed::Connection)
    } else if process_over(5) && stalled_for >= LONG_STALL && !is_paused_command
        || process_over(6) && (stalled_for >= BRIEF_STALL && !is_paused_command || connection_over(1) && has_grown)
        || process_over(7) && stalled_for >= BRIEF_STALL
        || process_over(8) && has_grown
    {
        Some(Shed::Process)
    } else {
        None
    }
}

pub(crate) fn explanation(reason: Shed) -> &'static str {
    match reason {
        Shed::Deadline => "its client has not read it for a minute",
        Shed::Connection => "its connection leaves too much unread, by limits.buffer_bytes",
        Shed::Process => "the unread responses of all clients are near limits.buffer_bytes",
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn verdict(is_short: bool, seconds: u64, has_grown: bool, connection: usize, process: usize) -> Option<Shed> {
        let response = Waiting { is_short, stalled_for: Duration::from_secs(seconds), has_grown };
        excess(response, Usage { connection: connection << 20, process: process << 20, limit: 256 << 20 })
    }

    #[test]
    fn a_paused_log_outlives_any_time_and_any_one_other_connection() {
        assert_eq!(verdict(false, 1_000_000, true, 1, 130), None);
        assert_eq!(verdict(false, 1_000_000, false, 1, 220), None);
        assert_eq!(verdict(false, 2, false, 1, 230), Some(Shed::Process));
    }

    #[test]
    fn a_short_response_gets_a_minute_while_there_is_room() {
        assert_eq!([59, 60].map(|seconds| verdict(true, seconds, false, 1, 1)), [None, Some(Shed::Deadline)]);
    }

    #[test]
    fn what_stands_still_goes_before_what_is_being_read() {
        assert_eq!([0, 2].map(|seconds| verdict(true, seconds, true, 100, 100)), [None, Some(Shed::Connection)]);
        assert_eq!([0, 2].map(|seconds| verdict(true, seconds, true, 1, 200)), [None, Some(Shed::Process)]);
    }

    #[test]
    fn heavy_connections_stop_growing_while_there_is_still_room_for_light_ones() {
        assert_eq!([40, 4].map(|connection| verdict(true, 0, true, connection, 200)), [Some(Shed::Process), None]);
    }

    #[test]
    fn nothing_grows_past_the_bounds() {
        assert_eq!(verdict(false, 0, true, 129, 129), Some(Shed::Connection));
        assert_eq!(verdict(false, 0, true, 1, 257), Some(Shed::Process));
    }
}
