//! Slow start: a backend that has just returned has cold caches, so its share of new work grows over some seconds.

use super::timing::SLOW_START;
use std::time::Duration;

/// The whole of a backend's weight, in percent.
pub(crate) const FULL_SHARE: i64 = 100;

/// From a tenth to `FULL_SHARE`, linearly.
pub(crate) fn share(since_return: Duration) -> i64 {
    ((since_return.div_duration_f32(SLOW_START) * FULL_SHARE as f32) as i64).clamp(FULL_SHARE / 10, FULL_SHARE)
}
