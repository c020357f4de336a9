//! When protection is worth a line in the log: once as it starts to hold requests, and once when that is over.

use std::time::Duration;

use tokio::time::Instant;

/// A shorter hold is usual when a controller starts, and nobody notices it.
const NOTICEABLE: Duration = Duration::from_secs(1);
/// Longer than a flood pauses between its retries.
const OVER_AFTER: Duration = Duration::from_secs(10);

#[derive(Default)]
pub(crate) struct Episode {
    holding_since: Option<Instant>,
    /// When the announced one began, and when it was last seen to go on.
    announced: Option<(Instant, Instant)>,
}

#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Announcement {
    Began,
    Ended { lasted: Duration },
}

impl Episode {
    pub(crate) fn tick(&mut self, now: Instant, is_holding: bool) -> Option<Announcement> {
        self.holding_since = is_holding.then(|| self.holding_since.unwrap_or(now));
        if let Some(since) = self.holding_since.filter(|since| now - *since >= NOTICEABLE) {
            let began = self.announced.map(|(began, _)| began);
            self.announced = Some((began.unwrap_or(since), now));
            return began.is_none().then_some(Announcement::Began);
        }
        let (began, last) = self.announced.take_if(|(_, last)| now - *last >= OVER_AFTER)?;
        Some(Announcement::Ended { lasted: last - began })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_with_pauses_is_one_episode_and_a_brief_wait_is_none() {
        let (mut episode, start) = (Episode::default(), Instant::now());
        let mut tick = |seconds, is_holding| episode.tick(start + Duration::from_secs(seconds), is_holding);
        assert_eq!([tick(0, true), tick(1, true)], [None, Some(Announcement::Began)]);
        assert_eq!([tick(9, false), tick(10, true), tick(20, true), tick(29, false)], [None, None, None, None]);
        assert_eq!(tick(30, false), Some(Announcement::Ended { lasted: Duration::from_secs(20) }));
    }
}
