"""One short seed of the robustness test finds nothing, and its checker finds each planted fault."""

import dataclasses
import unittest

from harness import note
from harness.api import CLEAN_END, Event
from harness.workload import Outcome
from robustness import checker, schedule, trial
from robustness.checker import History, Outage, Watched
from robustness.schedule import Fault

# All faults but one, and both actions, with little calm in between: about a minute.
SEED, STEPS = 218083, 6


class Robustness(unittest.TestCase):
    maxDiff = None

    def test_one_short_seed(self):
        history = trial.run(schedule.draw(SEED, STEPS), lambda line: note(f"Robustness: {line}"))
        note(f"Robustness: {history.summary()}")
        self.assertEqual(checker.check(history), {})
        self.assertGreater(min(len(history.requests), len(history.changes)), 100)


def request(method, status, at, version=0, user="alice"):
    return Outcome(method, "/items/a", status, "", at, at + 1, user, "a", version)


ADDED, MODIFIED, DELETED = (Event(kind, "a", 5 + at) for at, kind in enumerate(["ADDED", "MODIFIED", "DELETED"]))
CREATE = request("POST", 201, at=0, version=5)
SOUND = History(
    outages=[Outage(Fault.KILL, 10, 20), Outage(Fault.FORGET_TOKENS, 25, 30), Outage(Fault.STOP, 60, 70)],
    returns=[20, 30, 70],
    requests=[
        CREATE,
        request("GET", 200, at=0.5, version=4),
        request("GET", 200, at=2, version=5),
        request("PATCH", 502, at=9.5),
        request("GET", 401, at=26, user="token"),
    ],
    changes=[ADDED, MODIFIED],
    watches=[
        Watched("open", [ADDED, MODIFIED], [ADDED, MODIFIED]),
        Watched("ended in the hasty restart", [ADDED], [ADDED, MODIFIED], CLEAN_END, 26),
    ],
    log_seen="1\n2\n3\n",
    log_due="1\n2",
    log_is_open=True,
)


def with_request(*more):
    return {"requests": [*SOUND.requests, *more]}


def with_watch(seen, ended=None, at=0):
    return {"watches": [Watched("planted", seen, [ADDED, MODIFIED, DELETED], ended, at)]}


PLANTED = {
    checker.writes_happen_once: {
        "lost": {"changes": [MODIFIED]},
        "done twice": {"changes": [ADDED, ADDED, MODIFIED]},
        "done twice with no answer": {"changes": [ADDED, MODIFIED, MODIFIED]},
        "refused but done": with_request(request("PATCH", 401, at=26, user="token")),
        "sent twice": with_request(request("POST", 409, at=12)),
    },
    checker.consistent_reads_never_go_back: {
        "before a write": {"requests": [CREATE, request("GET", 200, at=2, version=4)]},
        "before a read": with_request(request("GET", 200, at=4, version=9), request("GET", 200, at=6, version=8)),
    },
    checker.watches_see_each_version_once_and_in_order: {
        "gap": with_watch([ADDED, DELETED]),
        "repeat": with_watch([ADDED, MODIFIED, MODIFIED, DELETED]),
        "out of order": with_watch([MODIFIED, ADDED, DELETED]),
        "open and behind": with_watch([ADDED, MODIFIED]),
        "gap before its end": with_watch([MODIFIED], CLEAN_END, at=26),
    },
    checker.watches_stay_open: {
        "in the first crash": with_watch([ADDED], CLEAN_END, at=12),
        "in a restart after a rest": with_watch([ADDED], CLEAN_END, at=65),
        "aborted": with_watch([ADDED], "IncompleteRead", at=26),
    },
    checker.only_documented_requests_fail: {
        "a read in a crash": with_request(request("GET", 502, at=12)),
        "a write in a graceful stop": with_request(request("DELETE", 502, at=65)),
        "a write with no answer": with_request(request("DELETE", None, at=12)),
        "a certificate where tokens are refused": with_request(request("GET", 401, at=26)),
        "a token where none is refused": with_request(request("GET", 401, at=12, user="token")),
    },
    checker.a_followed_log_has_each_byte_once: {
        "repeat": {"log_seen": "1\n1\n2\n"},
        "behind": {"log_seen": "1\n"},
        "cut": {"log_is_open": False},
    },
}


class RobustnessChecker(unittest.TestCase):
    def test_a_sound_history_passes(self):
        self.assertEqual(checker.check(SOUND), {})

    def test_each_property_can_fail(self):
        for holds in checker.PROPERTIES:
            for fault, change in PLANTED[holds].items():
                with self.subTest(holds.__name__, fault=fault):
                    self.assertIn(holds.__name__, checker.check(dataclasses.replace(SOUND, **change)))
