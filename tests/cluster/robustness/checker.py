"""Judges what the clients saw against etcd's own history, and against what docs/faults.md promises.

- Each acknowledged write happened once, a refused one did not, and none was sent twice.
- No consistent list was older than an answer that came before it.
- Each watch saw every version once and in order, and the log every byte.
- No request failed and no watch ended, but for those that the page names, and tokens that a misconfigured apiserver
  refused.
"""

import bisect
import itertools
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from harness.api import CLEAN_END, Event
from harness.workload import Outcome

from .schedule import Fault

CHANGES = {"POST": "ADDED", "PATCH": "MODIFIED", "DELETE": "DELETED"}
# These faults can take a write that is in flight, so that its result is unknown.
ABRUPT = set(Fault) - {Fault.STOP, Fault.DELAY}
# "Leave about 10 s between one apiserver's return and the next one's restart."
REST_SECONDS = 10
# For apilb to notice a fault or its end, and to act on it.
NOTICE_SECONDS = 6


@dataclass(frozen=True)
class Outage:
    """From the start of a fault until that apiserver is ready again."""

    fault: Fault
    began: float
    ended: float

    def touches(self, began: float, ended: float) -> bool:
        return self.began <= ended and began <= self.ended + NOTICE_SECONDS


@dataclass(frozen=True)
class Watched:
    """One watch response, and the events that etcd has for its selector after its first version."""

    description: str
    seen: list[Event]
    due: list[Event]
    # Why it ended before the trial did, and when.
    ended: str | None = None
    ended_at: float = 0.0


@dataclass(frozen=True)
class History:
    """All times are those of `time.monotonic`."""

    outages: list[Outage]
    # When an apiserver came back with no watch history, or came back into apilb's file.
    returns: list[float]
    requests: list[Outcome]
    # Each change in etcd. No two objects have the same name.
    changes: list[Event]
    watches: list[Watched]
    # What `kubectl logs -f` printed, what the container wrote until shortly before, and whether kubectl still ran.
    log_seen: str
    log_due: str
    log_is_open: bool

    def summary(self) -> str:
        failed, ended = sum(each.failed for each in self.requests), sum(bool(each.ended) for each in self.watches)
        return f"{failed} of {len(self.requests)} requests failed, and {ended} of {len(self.watches)} watches ended"


def writes_happen_once(history: History) -> Iterator[str]:
    """An acknowledged write is in etcd once, a refused one is not there, and none is sent twice."""
    stored = Counter((change.type, change.name) for change in history.changes)
    for write in (request for request in history.requests if request.method != "GET"):
        times = stored[CHANGES[write.method], write.name]
        allowed = {0} if write.status in (401, 429, 503) else {0, 1} if write.failed else {1}
        if times not in allowed:
            yield f"etcd has it {times} times: {write}"
        # Each name is created once and deleted at most once, so only a second copy can meet these.
        if write.status in (404, 409):
            yield f"it met its own first copy: {write}"


def consistent_reads_never_go_back(history: History) -> Iterator[str]:
    """A list with no resourceVersion is at least as new as every answer that had come when it was sent."""
    answered = sorted((request for request in history.requests if request.version), key=lambda request: request.ended)
    ends = [request.ended for request in answered]
    newest = [0, *itertools.accumulate((request.version for request in answered), max)]
    for read in answered:
        known = newest[bisect.bisect_left(ends, read.began)]
        if read.method == "GET" and read.version < known:
            yield f"version {known} was known before {read}"


def watches_see_each_version_once_and_in_order(history: History) -> Iterator[str]:
    """A watch that has ended need only be right up to its end."""
    for watch in history.watches:
        due = watch.due[: len(watch.seen)] if watch.ended else watch.due
        if pair := next((pair for pair in itertools.zip_longest(watch.seen, due) if pair[0] != pair[1]), None):
            yield f"{watch.description} had {pair[0]} where etcd had {pair[1]}"


def watches_stay_open(history: History) -> Iterator[str]:
    """One may end, cleanly, where an apiserver fails so soon after another's return that none has its history."""
    hasty = [
        outage
        for outage in history.outages
        if any(outage.began - REST_SECONDS < returned <= outage.began for returned in history.returns)
    ]
    for watch in history.watches:
        is_excused = watch.ended == CLEAN_END and any(each.touches(watch.ended_at, watch.ended_at) for each in hasty)
        if watch.ended and not is_excused:
            yield f"{watch.description} ended at {watch.ended_at:.1f}: {watch.ended}"


def only_documented_requests_fail(history: History) -> Iterator[str]:
    """Writes that an abrupt fault caught in flight, and requests whose token an apiserver itself refused."""
    for request in (request for request in history.requests if request.failed):
        faults = {outage.fault for outage in history.outages if outage.touches(request.began, request.ended)}
        is_caught = request.method != "GET" and request.status in (502, 504) and faults & ABRUPT
        is_refused = request.status == 401 and request.user == "token" and Fault.FORGET_TOKENS in faults
        if not (is_caught or is_refused):
            yield str(request)


def a_followed_log_has_each_byte_once(history: History) -> Iterator[str]:
    if not history.log_is_open:
        yield f"kubectl logs -f ended with {history.log_seen[-300:]!r}"
    elif not history.log_seen.startswith(history.log_due):
        pairs = itertools.zip_longest(history.log_seen.splitlines(), history.log_due.splitlines())
        yield "it had {!r} where the container wrote {!r}".format(*next(pair for pair in pairs if pair[0] != pair[1]))


PROPERTIES: list[Callable[[History], Iterator[str]]] = [
    writes_happen_once,
    consistent_reads_never_go_back,
    watches_see_each_version_once_and_in_order,
    watches_stay_open,
    only_documented_requests_fail,
    a_followed_log_has_each_byte_once,
]


def check(history: History) -> dict[str, list[str]]:
    """The properties that do not hold, each with its violations."""
    return {holds.__name__: found for holds in PROPERTIES if (found := list(holds(history)))}
