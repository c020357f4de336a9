//! Outlier detection by failures: ejects a backend that is ready, but fails a kind of request that its peers serve.
//!
//! This is Envoy's count of consecutive errors, with two changes, since a client can make its own requests fail. A
//! failure counts only once a like request has succeeded on a peer. And until a second client has met them, the failures
//! eject the backend for their own client alone. It is a state machine with no I/O and no clock of its own.

use std::fmt;
use std::hash::{BuildHasher, Hash, RandomState};
use std::sync::LazyLock;

use quick_cache::unsync::Cache;
use tokio::time::Instant;

use super::backend::{BackendId, WorkKind};
use super::timing::{FAILURE_EJECTION, FAILURE_MEMORY, LIKE_REQUEST_WINDOW};
use crate::pacing::Backoff;

const CONSECUTIVE_FAILURES: u32 = 3;
const MAX_ENTRIES: usize = 4096;

/// Secret, so that no client can pass for another.
static HASHER: LazyLock<RandomState> = LazyLock::new(RandomState::new);

/// Backends are ejected for each of these by itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct RequestKind {
    pub work: WorkKind,
    pub is_read: bool,
}

/// A request, as hashes.
#[derive(Clone, Copy)]
pub(crate) struct RequestShape {
    kind: RequestKind,
    client: u64,
    /// Equal for the same verb on the same resource.
    resource: u64,
    /// Equal where the client and the object are the same too.
    exact: u64,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum RequestOutcome {
    Served,
    /// A 401 or a 403, say. It shows a fault only if a peer serves this very client this very object.
    Refused,
    /// A 5xx, or no answer.
    Failed,
}

pub(super) struct FailureDetector {
    /// By `RequestShape::resource` or `exact`: the latest failure on each backend.
    failures: Cache<u64, Vec<RecentFailure>>,
    /// For one client, and with `None` for all.
    streaks: Cache<(BackendId, RequestKind, Option<u64>), Streak>,
    last_failure: Option<Instant>,
}

struct RecentFailure {
    backend: BackendId,
    client: u64,
    at: Instant,
    is_counted: bool,
}

/// The failures that have counted since a backend's last success.
#[derive(Clone, Copy)]
struct Streak {
    failures: u32,
    /// `None` once several clients have had them.
    only_client: Option<u64>,
    ejected_until: Instant,
    ejections: Backoff,
}

impl RequestShape {
    pub(crate) fn new(kind: RequestKind, client: impl Hash, resource: impl Hash, object: impl Hash) -> Self {
        let (client, resource) = (HASHER.hash_one(client), HASHER.hash_one((kind, resource)));
        Self { kind, client, resource, exact: HASHER.hash_one((client, resource, object)) }
    }
}

impl Default for FailureDetector {
    fn default() -> Self {
        Self { failures: Cache::new(MAX_ENTRIES), streaks: Cache::new(MAX_ENTRIES), last_failure: None }
    }
}

impl FailureDetector {
    /// Returns the backends that this has shown to fail the request's kind.
    pub(super) fn note(
        &mut self,
        now: Instant,
        backend: BackendId,
        request: RequestShape,
        outcome: RequestOutcome,
    ) -> Vec<BackendId> {
        let likeness = match outcome {
            RequestOutcome::Served => return self.note_success(now, backend, request),
            RequestOutcome::Refused => request.exact,
            RequestOutcome::Failed => request.resource,
        };
        let mut recent = self.failures.remove(&likeness).map(|(_, recent)| recent).unwrap_or_default();
        recent.retain(|failure| failure.backend != backend && now - failure.at < LIKE_REQUEST_WINDOW);
        recent.push(RecentFailure { backend, client: request.client, at: now, is_counted: false });
        self.failures.insert(likeness, recent);
        self.last_failure = Some(now);
        Vec::new()
    }

    fn note_success(&mut self, now: Instant, backend: BackendId, request: RequestShape) -> Vec<BackendId> {
        let mut counted = Vec::new();
        for likeness in [request.resource, request.exact] {
            let Some(mut recent) = self.failures.get_mut(&likeness) else { continue };
            recent.retain(|failure| now - failure.at < LIKE_REQUEST_WINDOW);
            // Where one backend both serves and fails such requests, the requests differ, and not the backends.
            if recent.iter().all(|failure| failure.backend != backend) {
                for failure in recent.iter_mut().filter(|failure| !failure.is_counted) {
                    failure.is_counted = true;
                    counted.push((failure.backend, failure.client));
                }
            }
        }
        for scope in [Some(request.client), None] {
            self.streaks.remove(&(backend, request.kind, scope));
        }
        counted.retain(|&(failing, client)| {
            self.count(now, (failing, request.kind, Some(client)), client);
            self.count(now, (failing, request.kind, None), client) == CONSECUTIVE_FAILURES
        });
        counted.into_iter().map(|(failing, _)| failing).collect()
    }

    /// Returns the streak's length.
    fn count(&mut self, now: Instant, key: (BackendId, RequestKind, Option<u64>), client: u64) -> u32 {
        let new = Streak { failures: 0, only_client: Some(client), ejected_until: now, ejections: FAILURE_EJECTION };
        let mut streak = self.streaks.get(&key).copied().unwrap_or(new);
        streak.failures = streak.failures.saturating_add(1);
        streak.only_client.take_if(|only| *only != client);
        let is_proof = streak.failures >= CONSECUTIVE_FAILURES && (key.2.is_some() || streak.only_client.is_none());
        if is_proof && streak.ejected_until <= now {
            streak.ejected_until = now + streak.ejections.next_pause();
        }
        self.streaks.insert(key, streak);
        streak.failures
    }

    /// When an ejection ends, the next request there is the trial: it clears the streak, or brings a longer ejection.
    pub(super) fn is_ejected(&self, now: Instant, backend: BackendId, request: RequestShape) -> bool {
        let streaks = [Some(request.client), None].map(|scope| self.streaks.get(&(backend, request.kind, scope)));
        streaks.into_iter().flatten().any(|streak| now < streak.ejected_until)
    }

    /// A kind of request that this backend keeps failing.
    pub(super) fn failing_kind(&self, backend: BackendId) -> Option<RequestKind> {
        let mut kinds =
            WorkKind::ALL.into_iter().flat_map(|work| [true, false].map(|is_read| RequestKind { work, is_read }));
        kinds.find(|kind| {
            self.streaks.peek(&(backend, *kind, None)).is_some_and(|streak| streak.failures >= CONSECUTIVE_FAILURES)
        })
    }

    /// Forgets all once nothing has failed for a while. Returns whether anything is left to keep track of.
    pub(super) fn tick(&mut self, now: Instant) -> bool {
        if self.last_failure.is_some_and(|last| now - last >= FAILURE_MEMORY) {
            *self = Self::default();
        }
        self.last_failure.is_some()
    }
}

impl fmt::Display for RequestKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let requests = match self.work {
            WorkKind::Request if self.is_read => "reads",
            WorkKind::Request => "writes",
            WorkKind::Watch => "watches",
            WorkKind::Stream => "logs",
            WorkKind::Tunnel | WorkKind::Connection => "execs and port-forwards",
        };
        write!(f, "it fails {requests} that other backends serve")
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::RequestOutcome::{Failed, Refused, Served};
    use super::*;

    fn read(client: usize) -> RequestShape {
        RequestShape::new(RequestKind { work: WorkKind::Request, is_read: true }, client, "pods", "a")
    }

    /// A minute of 100 requests a second, round-robin among three backends. Returns how many each backend got.
    fn spread(clients: usize, mut outcome: impl FnMut(usize, u64, Duration) -> RequestOutcome) -> [usize; 3] {
        let (mut detector, start, mut counts) = (FailureDetector::default(), Instant::now(), [0; 3]);
        let (mut backends, mut random) = ((0..3).cycle(), fastrand::Rng::with_seed(1));
        for age in (0..6000).map(|nth| nth * Duration::from_millis(10)) {
            let (now, client) = (start + age, random.usize(..clients));
            let backend = backends.find(|id| !detector.is_ejected(now, BackendId(*id), read(client))).unwrap();
            detector.note(now, BackendId(backend), read(client), outcome(client, backend, age));
            counts[backend as usize] += 1;
        }
        counts
    }

    #[test]
    fn a_backend_that_fails_gets_only_trials_until_it_recovers() {
        for (clients, failure, most) in [(1, Failed, 12), (1, Refused, 12), (5, Refused, 30), (100_000, Failed, 12)] {
            let counts = spread(clients, |_, backend, _| if backend == 0 { failure } else { Served });
            assert!(counts[0] <= most, "{clients} clients: {counts:?}");
        }
        let counts = spread(5, |_, backend, age| if backend == 0 && age.as_secs() < 10 { Failed } else { Served });
        assert!(counts[0] > 1400, "{counts:?}");
    }

    #[test]
    fn requests_that_fail_on_every_backend_eject_none() {
        for failure in [Failed, Refused] {
            let counts = spread(10, |client, _, _| if client == 0 { Served } else { failure });
            assert!(counts.iter().all(|count| *count > 1900), "{counts:?}");
        }
    }

    #[test]
    fn one_clients_failures_eject_a_backend_for_nobody_else() {
        let (mut detector, now) = (FailureDetector::default(), Instant::now());
        for _ in 0..100 {
            detector.note(now, BackendId(0), read(1), Failed);
            detector.note(now, BackendId(1), read(1), Served);
        }
        assert_eq!([1, 2].map(|client| detector.is_ejected(now, BackendId(0), read(client))), [true, false]);
    }
}
