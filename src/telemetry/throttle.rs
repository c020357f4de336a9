//! Keeps a warning that traffic can trigger from flooding the log.

use std::time::{Duration, Instant};

use crate::net::Guarded;

const INTERVAL: Duration = Duration::from_secs(5);

pub(crate) struct Throttle(Guarded<(Option<Instant>, u64)>);

impl Throttle {
    pub(crate) const fn new() -> Self {
        Self(Guarded::new((None, 0)))
    }

    /// Counts an event. If it is time to log, returns the number of events since the last line, this one included.
    pub(crate) fn due(&self) -> Option<u64> {
        let (logged, count) = &mut *self.0.lock();
        *count += 1;
        logged.is_none_or(|logged| logged.elapsed() >= INTERVAL).then(|| {
            *logged = Some(Instant::now());
            std::mem::take(count)
        })
    }
}
