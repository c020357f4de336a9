//! The timings of clients' connections and requests, each with its reason. Those of backends are in upstream/timing.rs.

use std::time::Duration;

use crate::pacing::{millis, seconds};

// Clients' connections

/// In some protocols the server speaks first. Where names are routed too, this much silence means one of those.
pub(crate) const SERVER_FIRST_TIMEOUT: Duration = seconds(3);
/// For a plain HTTP request on a TLS port, and again for our answer to it.
pub(crate) const PLAIN_HTTP_TIMEOUT: Duration = seconds(1);
/// A certificate that is not valid yet can become so.
pub(crate) const NOT_YET_VALID_RETRY: Duration = seconds(1);
/// Longer than the 90 s after which Go's clients close an idle connection themselves.
pub(crate) const CLIENT_IDLE_TIMEOUT: Duration = seconds(120);
/// A draining connection's next response closes it. Closing it sooner could cross a request on the wire.
pub(crate) const DRAINING_IDLE_TIMEOUT: Duration = seconds(2);
/// Well under the idle timeouts of cloud load balancers.
pub(crate) const CLIENT_PING_INTERVAL: Duration = seconds(15);
/// h2 resets a stream whose upload is unfinished when its last handle goes, and curl then loses the response. So after
/// an error, which can come before the upload's end, the stream stays this long.
pub(crate) const UPLOAD_LINGER: Duration = millis(500);

// Limits on a client

/// How long a watch waits for another to prove their token.
pub(crate) const TOKEN_GATE_TIMEOUT: Duration = seconds(1);
/// A request that is cancelled later than this cannot be part of a quick succession.
pub(crate) const YOUNG_REQUEST: Duration = seconds(5);
/// A connection that cancels more than one young request in each of these, for long, shares backend connections no more.
pub(crate) const CANCEL_INTERVAL: Duration = millis(125);
/// While a connection keeps cancelling, its requests wait this long, so that most end before they cost a backend anything.
pub(crate) const IMPATIENT_DELAY: Duration = millis(100);
/// How long a short response may stay unread. An apiserver gives up after this long too. Watches and logs may stay paused.
pub(crate) const SHORT_RESPONSE_TIMEOUT: Duration = seconds(60);
/// A response that has stood still for this long is cut when memory is short. A client that reads takes milliseconds.
pub(crate) const LONG_STALL: Duration = seconds(2);
/// A response that has stood still for this long is cut when memory is very short.
pub(crate) const BRIEF_STALL: Duration = millis(250);
