"""Steady readers, writers and watchers of one namespace, and a record of all that they noticed."""

import contextlib
import functools
import itertools
import json
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from .api import NETWORK_ERRORS, Api, Encoding, Event, Watch
from .cluster import cluster
from .etcd import History
from .process import unique, wait_for

READERS = 9
# Seconds between one client's requests.
PAUSE = 0.1
GROUP = "cluster.test"
USERS = ("token", "alice")


@dataclass(frozen=True)
class Resource:
    plural: str
    kind: str
    custom: bool = False

    def path(self, namespace: str) -> str:
        return f"{f'/apis/{GROUP}' if self.custom else '/api'}/v1/namespaces/{namespace}/{self.plural}"

    def etcd_prefix(self, namespace: str) -> str:
        return f"/registry/{f'{GROUP}/' if self.custom else ''}{self.plural}/{namespace}/"

    def item(self, name: str) -> dict[str, object]:
        metadata = {"name": name, "labels": {"chosen": str(is_chosen(name)).lower()}}
        return {"apiVersion": f"{GROUP}/v1" if self.custom else "v1", "kind": self.kind, "metadata": metadata}


# The first two are busy. The others are written once, at the very end.
CONFIGMAPS, WIDGETS = Resource("configmaps", "ConfigMap"), Resource("widgets", "Widget", custom=True)
SECRETS, GADGETS = Resource("secrets", "Secret"), Resource("gadgets", "Gadget", custom=True)
RESOURCES = (CONFIGMAPS, WIDGETS, SECRETS, GADGETS)
WRITERS = (CONFIGMAPS, CONFIGMAPS, WIDGETS)


def is_chosen(name: str) -> bool:
    return not name.endswith(tuple("13579"))


SELECTORS: dict[str, Callable[[str], bool]] = {
    "": lambda _: True,
    "labelSelector=chosen%3Dtrue": is_chosen,
    "fieldSelector=metadata.name%3Dlast": lambda name: name == "last",
}
ALL, BY_LABEL, BY_NAME = SELECTORS
WATCHES = [
    *((CONFIGMAPS, encoding, selector) for encoding in Encoding for selector in (ALL, ALL, BY_LABEL, BY_NAME)),
    *((WIDGETS, encoding, selector) for encoding in (Encoding.JSON, Encoding.TABLE) for selector in (ALL, BY_LABEL)),
    *((SECRETS, encoding, ALL) for encoding in Encoding),
    *((GADGETS, encoding, ALL) for encoding in (Encoding.JSON, Encoding.TABLE)),
]


class Outcome(NamedTuple):
    method: str
    path: str
    # None when no whole answer came.
    status: int | None
    detail: str
    began: float
    ended: float
    user: str | None = None
    # The object that a write is for, and the resourceVersion in a successful answer, or 0.
    name: str = ""
    version: int = 0

    @property
    def failed(self) -> bool:
        return self.status not in (200, 201)


class Workload(contextlib.ExitStack):
    """Runs from its creation until `finish`; `with` cleans up. Half of its clients use a certificate."""

    def __init__(self, address: str) -> None:
        super().__init__()
        self.namespace = unique("load")
        self.outcomes: list[Outcome] = []
        self._acknowledged: set[tuple[str, str]] = set()
        self.done = threading.Event()
        self._progress = [0] * (READERS + len(WRITERS))
        self.callback(self.done.set)

        _define_custom_resources()
        direct = cluster().apiservers[0].api()
        direct.json("POST", "/api/v1/namespaces", {"metadata": {"name": self.namespace}})
        for resource in RESOURCES:
            self._wait_until_served(resource)
        self.version = max(self.create(resource, "first") for resource in RESOURCES)

        self.histories = {
            resource: self.enter_context(History(resource.etcd_prefix(self.namespace), self.version))
            for resource in RESOURCES
        }
        self.watches: dict[Watch, tuple[Resource, str, int]] = {}
        for (resource, encoding, selector), user in zip(WATCHES, itertools.cycle(USERS)):
            self.watch(address, resource, selector, self.version, encoding, user)

        jobs = [self.read] * READERS + [functools.partial(self._write, resource) for resource in WRITERS]
        self._clients = [
            threading.Thread(target=self._repeat, args=(index, job, Api(address, USERS[index % 2])), daemon=True)
            for index, job in enumerate(jobs)
        ]
        for client in self._clients:
            client.start()
        self.wait_for_progress()

    def watch(
        self, address: str, resource: Resource, selector: str, version: int, encoding: Encoding, user: str
    ) -> None:
        target = f"{resource.path(self.namespace)}?watch=1&resourceVersion={version}&{selector}"
        watch = Watch(address, target.rstrip("&"), encoding, user)
        self.callback(watch.close)
        self.watches[watch] = resource, selector, version

    def create(self, resource: Resource, name: str) -> int:
        """Writes an object straight to the first apiserver, and returns its version."""
        created = cluster().apiservers[0].api().json("POST", resource.path(self.namespace), resource.item(name))
        return int(created["metadata"]["resourceVersion"])

    def wait_for_progress(self, rounds: int = 6) -> None:
        """Waits until no client is stuck: each has done more rounds, and each busy watch has had a new event."""
        goals = [done + rounds for done in self._progress]
        wait_for("each client to get answers", lambda: all(map(int.__ge__, self._progress, goals)), seconds=120)
        marker = f"{unique('marker')}-chosen"
        for resource in set(WRITERS):
            self.create(resource, marker)
        for watch, (resource, selector, _) in self.watches.items():
            if resource in WRITERS and SELECTORS[selector](marker):
                wait_for(f"{marker} on the {watch.description}", lambda: watch.ended or watch.saw(marker))

    def finish(self) -> None:
        """Stops the clients, writes one last object of each resource, and waits until the watches have it."""
        self.done.set()
        for client in self._clients:
            client.join()
        for resource, history in self.histories.items():
            self.create(resource, "last")
            wait_for("etcd's history", lambda: any(event.name == "last" for event in history.events()))
        with contextlib.suppress(AssertionError):  # A watch that lacks it shows among the wrong histories.
            wait_for("the last event", lambda: all(watch.ended or watch.saw("last") for watch in self.watches))

    def failed_reads(self) -> list[Outcome]:
        return [outcome for outcome in self.outcomes if outcome.method == "GET" and outcome.failed]

    def failed_writes(self) -> list[Outcome]:
        return [outcome for outcome in self.outcomes if outcome.method != "GET" and outcome.failed]

    def replayed_writes(self) -> list[Outcome]:
        """Each name is created once and deleted at most once, so only a second copy meets 409 or 404."""
        return [outcome for outcome in self.failed_writes() if outcome.status in (404, 409)]

    def lost_writes(self) -> set[tuple[str, str]]:
        stored = {(event.type, event.name) for history in self.histories.values() for event in history.events()}
        return self._acknowledged - stored

    def slowest_read(self) -> float:
        return max(outcome.ended - outcome.began for outcome in self.outcomes if outcome.method == "GET")

    def broken_watches(self) -> list[str]:
        return [f"{watch.description}: {watch.ended}" for watch in self.watches if watch.ended]

    def seen_and_due(self) -> Iterator[tuple[Watch, list[Event], list[Event]]]:
        """Each watch, with the events that it got and those that etcd has for it."""
        truths = {resource: _through_last(history.events()) for resource, history in self.histories.items()}
        for watch, (resource, selector, version) in self.watches.items():
            due = [event for event in truths[resource] if event.version > version and SELECTORS[selector](event.name)]
            yield watch, _through_last(watch.events), due

    def wrong_histories(self) -> list[str]:
        """The watches whose events are not etcd's, each once and in order. A broken one need only be right so far."""
        wrong = []
        for watch, seen, due in self.seen_and_due():
            pairs = zip(seen, due) if watch.ended else itertools.zip_longest(seen, due)
            if difference := next((pair for pair in pairs if pair[0] != pair[1]), None):
                wrong.append(f"{watch.description} had {difference[0]} where etcd had {difference[1]}")
        return wrong

    def _wait_until_served(self, resource: Resource) -> None:
        """An apiserver starts a custom resource's watch cache at the first request, and has no history before it."""
        target = f"{resource.path(self.namespace)}?resourceVersion=0"
        for apiserver in cluster().apiservers:
            wait_for(f"{apiserver.name} to serve {target}", lambda: apiserver.api().call("GET", target)[0] == 200)

    def _repeat(self, index: int, job: Callable[[Api], None], api: Api) -> None:
        while not self.done.wait(PAUSE):
            job(api)
            self._progress[index] += 1

    def read(self, api: Api) -> None:
        self.call(api, "GET", f"{CONFIGMAPS.path(self.namespace)}/first")

    def _write(self, resource: Resource, api: Api) -> None:
        name, path = unique("item"), resource.path(self.namespace)
        steps = (
            ("ADDED", "POST", path, resource.item(name)),
            ("MODIFIED", "PATCH", f"{path}/{name}", {"metadata": {"annotations": {"changed": "yes"}}}),
            ("DELETED", "DELETE", f"{path}/{name}", None),
        )
        for change, method, target, body in steps:
            if self.call(api, method, target, body, name).failed:
                return
            self._acknowledged.add((change, name))
            time.sleep(PAUSE)

    def call(self, api: Api, method: str, path: str, body: object = None, name: str = "") -> Outcome:
        began, status, version = time.monotonic(), None, 0
        try:
            status, answer = api.call(method, path, body)
            detail = answer[:300].decode(errors="replace")
            if status < 300:
                version = int(json.loads(answer)["metadata"].get("resourceVersion", 0))
        except NETWORK_ERRORS as error:
            detail = repr(error)
        outcome = Outcome(method, path, status, detail, began, time.monotonic(), api.user, name, version)
        self.outcomes.append(outcome)
        return outcome


def _through_last(events: list[Event]) -> list[Event]:
    """A write that a broken apiserver held may still land after `last`, and not all have heard of it yet."""
    return events[: next((at + 1 for at, event in enumerate(events) if event.name == "last"), len(events))]


@functools.cache
def _define_custom_resources() -> None:
    version = {"name": "v1", "served": True, "storage": True, "schema": {"openAPIV3Schema": {"type": "object"}}}
    for resource in (WIDGETS, GADGETS):
        names = {"plural": resource.plural, "kind": resource.kind}
        definition = {
            "metadata": {"name": f"{resource.plural}.{GROUP}"},
            "spec": {"group": GROUP, "scope": "Namespaced", "names": names, "versions": [version]},
        }
        cluster().apiservers[0].api().json(
            "POST", "/apis/apiextensions.k8s.io/v1/customresourcedefinitions", definition
        )
