//! The timings of backends and of the request path, each with its reason. Those of protection and of moves stand at
//! the top of their own modules, and the ones that operators set are in the configuration.

use std::time::Duration;

use crate::pacing::Backoff;

const fn millis(count: u64) -> Duration {
    Duration::from_millis(count)
}

const fn seconds(count: u64) -> Duration {
    Duration::from_secs(count)
}

// Tokens' names

/// How long a token's name and groups are believed before the apiserver is asked again.
pub(crate) const NAME_LIFETIME: Duration = seconds(600);
/// After a review that left the name or the groups unknown, as when an admission webhook is down.
pub(crate) const REVIEW_RETRY: Backoff = Backoff::new(seconds(5), NAME_LIFETIME);
/// A review keeps its turn at least this long, which with the number of turns is the rate limit.
pub(crate) const REVIEW_SPACING: Duration = millis(100);
/// Until a review that hangs, as behind a dead webhook, is backed up by another question. The second is for when a
/// request may be waiting for the name.
pub(crate) const REVIEW_PATIENCE: Duration = seconds(1);
pub(crate) const URGENT_REVIEW_PATIENCE: Duration = millis(200);
/// For a review and that other question together.
pub(crate) const REVIEW_TIMEOUT: Duration = seconds(5);
/// The longest that a request waits for a name. A cloud's token webhook can take a second, which the request would
/// otherwise spend at the apiserver.
pub(crate) const NAME_WAIT: Duration = millis(1500);

// The front-proxy check

/// An apiserver adds its identity headers to the ConfigMap about a second after it is ready.
pub(crate) const CONFIG_MAP_LAG: Duration = seconds(3);
