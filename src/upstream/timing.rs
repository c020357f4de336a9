//! The timings of backends, each with its reason. Those of protection, moves and discovery stand at the top of their
//! own modules, those of clients in proxy/timing.rs, and the ones that operators set in the configuration.

use std::time::Duration;

use crate::pacing::{Backoff, HalfLife, millis, seconds};

// Probes

/// However many signs of trouble there are, probes are at least this far apart, unless protection is measuring.
pub(crate) const MIN_PROBE_INTERVAL: Duration = millis(100);
/// How long a caller waits for a fresh probe. A silent backend is known after half of it.
pub(crate) const PROBE_NOW_TIMEOUT: Duration = seconds(3);
/// A backend that shows signs of life gets this long to answer before it counts as unready.
pub(crate) const SLOW_PROBE_TIMEOUT: Duration = seconds(10);
/// For the answer to an abandoned probe, once a later one has been answered.
pub(crate) const LATE_PROBE_TIMEOUT: Duration = millis(250);
/// Between a probe's tries of its other identity, while both are refused.
pub(crate) const PROBE_IDENTITY_RETRY: Duration = seconds(10);
/// A starting apiserver refuses a probe without a credential just as it will when it is ready, and forbids all else
/// until it has read its RBAC rules. Clients do not retry a 403, so after an outage it gets this long.
pub(crate) const REFUSED_PROBE_GRACE: Duration = seconds(10);
/// An apiserver opens its port long before it answers a handshake. So where we saw the port open, a stalled handshake
/// is reported only after this long.
pub(crate) const HANDSHAKE_GRACE: Duration = seconds(60);
/// Until a stalled handshake is reported for a backend that has never answered, which may be starting too.
pub(crate) const FIRST_HANDSHAKE_GRACE: Duration = seconds(10);
/// For an instance on a node, which is one of thousands.
pub(crate) const THIN_PROBE_INTERVAL: Duration = seconds(10);
/// Between such an instance's pings. With `health.timeout` and the delay before a cut, this frees a silent backend's
/// clients within 6 s.
pub(crate) const THIN_PING_INTERVAL: Duration = millis(1800);
/// How long a new connection waits for fresh probes. A healthy apiserver needs a few milliseconds.
pub(crate) const THIN_REFRESH_TIMEOUT: Duration = millis(250);
/// For asking in plain HTTP what a port is that drops a ClientHello. A request may be waiting to go elsewhere.
pub(crate) const PLAIN_HTTP_TIMEOUT: Duration = millis(500);
/// No client waits for `check --live`, so a busy backend gets longer than `health.timeout`.
pub(crate) const INSPECTION_TIMEOUT: Duration = seconds(5);
/// For `/version`, which Priority and Fairness can hold.
pub(crate) const VERSION_TIMEOUT: Duration = seconds(5);
/// A backend's version is asked at each sign of a restart. This is for a restart that left none.
pub(crate) const VERSION_INTERVAL: Duration = seconds(3600);
/// After `/version` has given no answer.
pub(crate) const VERSION_RETRY: Backoff = Backoff::new(seconds(1), VERSION_INTERVAL);

// Membership

/// The pool manager's tick. The pace of every command is given for this interval.
pub(crate) const RECONCILE_INTERVAL: Duration = millis(100);
/// Between lookups of backends' names, since the system's resolver tells no TTL.
pub(crate) const RESOLVE_INTERVAL: Duration = seconds(2);
/// A start and a reload wait for the resolver, so it gets little time.
pub(crate) const LOOKUP_TIMEOUT: Duration = seconds(3);
/// Backends that become ready within this time of each other share the load from the start, with no slow start.
pub(crate) const SAME_START: Duration = seconds(1);
/// A backend that has just returned has cold caches, so its share grows over this time.
pub(crate) const SLOW_START: Duration = seconds(4);

// The front-proxy check

/// For a connection, and for an answer that the verdict needs.
pub(crate) const CHECK_STEP_TIMEOUT: Duration = seconds(5);
/// For the review and for the ConfigMap while users wait, which they do for `VERDICT_TIMEOUT` in all.
pub(crate) const URGENT_CHECK_STEP_TIMEOUT: Duration = seconds(1);
/// A certificate user's call waits this long, over all its attempts, for front-proxy checks, which usually take milliseconds.
pub(crate) const VERDICT_TIMEOUT: Duration = seconds(3);
/// Between checks of a backend that has passed, so that a changed ConfigMap is found.
pub(crate) const CHECK_INTERVAL: Duration = seconds(60);
/// Between checks of a backend that has failed, which an operator is probably mending.
pub(crate) const REFUSED_CHECK_INTERVAL: Duration = seconds(2);
/// The least time between two checks, since clients' 401s ask for them too.
pub(crate) const MIN_CHECK_INTERVAL: Duration = seconds(1);
/// The least time between two checks while users wait for a verdict.
pub(crate) const URGENT_CHECK_INTERVAL: Duration = millis(50);
/// The first wait before an unread ConfigMap is tried again. Each later wait is as long as all before it.
pub(crate) const CONFIG_MAP_RETRY: Duration = millis(250);
/// How long users wait for a starting apiserver to let us read its ConfigMap. It takes about a second.
pub(crate) const RBAC_STARTUP: Duration = seconds(2);
/// An apiserver closes an idle connection after 90 s. The next check comes sooner, unless the apiserver is overloaded.
pub(crate) const SENTINEL_KEEP_ALIVE: Duration = seconds(75);
/// An apiserver adds its identity headers to the ConfigMap about a second after it is ready.
pub(crate) const CONFIG_MAP_LAG: Duration = seconds(3);

// Outlier detection

/// Answers count for less as they age.
pub(crate) const LATENCY_HALF_LIFE: HalfLife = HalfLife(seconds(4));
/// Until a slow backend's next trial, which makes one request slow.
pub(crate) const SLOW_EJECTION: Backoff = Backoff::new(seconds(2), seconds(8));
/// A backend is ejected once it has been slow for this long, which is longer than a garbage collection.
pub(crate) const SLOW_FOR: Duration = seconds(1);
/// A backend that is slow again this soon after its return goes on with its longer ejections.
pub(crate) const SLOW_RELAPSE: Duration = seconds(60);
/// For a slow backend's trial to be taken, for its answer, and for requests that hang there from before.
pub(crate) const TRIAL_TIMEOUT: Duration = seconds(10);
/// How soon after a failure a like request must succeed on a peer. A client's retry comes within this time.
pub(crate) const LIKE_REQUEST_WINDOW: Duration = seconds(10);
/// Each trial of a failing backend costs a client a request, so they become rare.
pub(crate) const FAILURE_EJECTION: Backoff = Backoff::new(seconds(2), seconds(16));
/// With no failure in a pool for this long, requests stop taking the detector's lock. It outlasts an ejection.
pub(crate) const FAILURE_MEMORY: Duration = seconds(30);

// Connections to backends

/// How long a connection may take to open while the probes call its backend unreachable.
pub(crate) const UNREACHABLE_TIMEOUT: Duration = seconds(1);
/// An apiserver closes an idle connection after 90 s. Closing first means that no request meets that close.
pub(crate) const BACKEND_IDLE_TIMEOUT: Duration = seconds(60);
/// The idle time of a connection that serves one client, which may be gone.
pub(crate) const PRIVATE_IDLE_TIMEOUT: Duration = seconds(2);
/// A cancelled stream's handler runs on for a moment. Go's server counts it against the stream limit meanwhile: it
/// queues later requests, and closes the connection when 400 wait (`scheduleHandler`). So the slot stays taken this long.
pub(crate) const CANCELLED_SLOT_REST: Duration = seconds(5);
/// How often a connection looks whether it has read anything, which is cheaper than a timer for each read.
pub(crate) const STALL_CHECK_INTERVAL: Duration = millis(500);
/// A connection that has been silent for this long is pinged.
pub(crate) const STALL_PING_AFTER: Duration = millis(1500);
/// From that ping until the connection takes no new requests and its reads go elsewhere, which harms nobody if it
/// wakes up.
pub(crate) const STALL_RETIRE_AFTER: Duration = seconds(2);
/// From a connection's retirement until it is closed, which fails its writes.
pub(crate) const STALL_CLOSE_AFTER: Duration = seconds(6);

// "Not here"

/// A resource that appears on one backend is found within this time.
pub(crate) const MAX_SEARCH_PAUSE: Duration = seconds(4);
/// After a vain search, before the same client's next for the same resource.
pub(crate) const SEARCH_PAUSES: Backoff = Backoff::new(millis(500), MAX_SEARCH_PAUSE);
/// The steady rate of vain searches for a client that asks for ever new resources.
pub(crate) const VAIN_SEARCH_INTERVAL: Duration = millis(500);
/// For the few bytes of an answer that decide what becomes of the request.
pub(crate) const PEEK_TIMEOUT: Duration = seconds(1);
/// For the APIService that tells whether a write can be sent again. The client waits meanwhile.
pub(crate) const API_SERVICE_TIMEOUT: Duration = seconds(2);

// Tokens' names

/// How long a token's name and groups are believed before the apiserver is asked again.
pub(crate) const NAME_LIFETIME: Duration = seconds(600);
/// After a review that left the name or the groups unknown, as when an admission webhook is down.
pub(crate) const REVIEW_RETRY: Backoff = Backoff::new(seconds(5), NAME_LIFETIME);
/// A review keeps its turn at least this long, which with the number of turns is the rate limit.
pub(crate) const REVIEW_SPACING: Duration = millis(100);
/// Until a review that hangs, as behind a dead webhook, is backed up by an impersonation; and then until it is given up.
pub(crate) const REVIEW_PATIENCE: Duration = seconds(1);
/// The same for a review that a request may be waiting for.
pub(crate) const URGENT_REVIEW_PATIENCE: Duration = millis(200);
/// For a review and that impersonation together.
pub(crate) const REVIEW_TIMEOUT: Duration = seconds(5);
/// The longest that a request waits for a name. A cloud's token webhook can take a second, which the request would
/// otherwise spend at the apiserver.
pub(crate) const NAME_WAIT: Duration = millis(1500);
