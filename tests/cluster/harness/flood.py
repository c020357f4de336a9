"""One client that lists a large namespace from many nodes, as a faulty DaemonSet does."""

import enum
import functools
import http.client
import multiprocessing
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.sharedctypes import Synchronized
from typing import Self

from .api import NETWORK_ERRORS, tls_context
from .cluster import cluster
from .pki import issue_client

NAMESPACE = "/api/v1/namespaces/crowded"
OBJECTS = f"{NAMESPACE}/configmaps"
STREAMING = "?watch=1&sendInitialEvents=true&resourceVersionMatch=NotOlderThan&allowWatchBookmarks=true"
END_OF_STATE = b"k8s.io/initial-events-end"
USER_AGENT = "log-agent/v1"
UPGRADE = {
    "Connection": "Upgrade",
    "Upgrade": "websocket",
    "Origin": "https://localhost",
    "Sec-WebSocket-Version": "13",
    "Sec-WebSocket-Key": "A" * 22 + "==",
}


class Scenario(enum.Enum):
    # A service account's lists.
    LISTS = "lists"
    # Its streaming lists, with which client-go starts an informer.
    INFORMERS = "informers"
    # Lists with a certificate in system:masters, which Priority and Fairness exempts.
    MASTERS = "masters"
    # Lists of one name across all namespaces.
    NAME = "name"
    # Lists whose selector matches nothing.
    SELECTOR = "selector"
    # Pages of less than 1 MiB.
    PAGES = "pages"
    METRICS = "metrics"
    # Streaming lists over WebSocket.
    WEBSOCKET = "websocket"

    @property
    def path(self) -> str:
        return {
            Scenario.INFORMERS: OBJECTS + STREAMING,
            Scenario.WEBSOCKET: OBJECTS + STREAMING,
            Scenario.NAME: "/api/v1/configmaps?fieldSelector=metadata.name%3Dbundle",
            Scenario.SELECTOR: f"{OBJECTS}?labelSelector=absent",
            Scenario.PAGES: f"{OBJECTS}?limit=200",
            Scenario.METRICS: "/metrics",
        }.get(self, OBJECTS)

    @property
    def who(self) -> str:
        return "user:backup" if self is Scenario.MASTERS else "user:system:serviceaccount:crowded:agent"


@functools.cache
def prepare(objects: int) -> str:
    """Fills the namespace with ConfigMaps of 4 KB, and returns the service account's token."""
    apiserver = cluster().apiservers[0]
    api = apiserver.api()
    api.json("POST", "/api/v1/namespaces", {"metadata": {"name": "crowded"}})
    api.json("POST", f"{NAMESPACE}/serviceaccounts", {"metadata": {"name": "agent"}})
    binding = {
        "metadata": {"name": "crowded"},
        "roleRef": {"kind": "ClusterRole", "name": "cluster-admin"},
        "subjects": [{"kind": "ServiceAccount", "namespace": "crowded", "name": "agent"}],
    }
    api.json("POST", "/apis/rbac.authorization.k8s.io/v1/clusterrolebindings", binding)
    issue_client("backup", "/O=system:masters/CN=backup")
    data = {f"rule-{number}": "r" * 40 for number in range(80)}

    def fill(first: int) -> None:
        writer = apiserver.api()
        for number in range(first, objects, 4):
            writer.json("POST", OBJECTS, {"metadata": {"name": f"rules-{number}"}, "data": data})

    with ThreadPoolExecutor() as pool:
        list(pool.map(fill, range(4)))
    return str(api.json("POST", f"{NAMESPACE}/serviceaccounts/agent/token", {"spec": {}})["status"]["token"])


def prepare_bundles(namespaces: int) -> None:
    """Gives each of some new namespaces a ConfigMap of 40 KB with one name, as a CA bundle has."""
    api = cluster().apiservers[0].api()
    for number in range(namespaces):
        api.json("POST", "/api/v1/namespaces", {"metadata": {"name": f"team-{number}"}})
        bundle = {"metadata": {"name": "bundle"}, "data": {f"ca-{part}": "c" * 40 for part in range(800)}}
        api.json("POST", f"/api/v1/namespaces/team-{number}/configmaps", bundle)


class Flood:
    """Runs for the `with`, and at most `seconds`, in a process of its own, so that it slows no thread of the caller."""

    def __init__(self, address: str, scenario: Scenario, token: str, nodes: int, seconds: float) -> None:
        self.address, self.scenario, self.token = address, scenario, token
        context = multiprocessing.get_context("fork")
        self.served: Synchronized[int] = context.Value("i")
        self.refused: Synchronized[int] = context.Value("i")
        self._process = context.Process(target=self._run, args=(nodes, seconds))

    def __enter__(self) -> Self:
        self._process.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._process.kill()
        self._process.join()

    def _run(self, nodes: int, seconds: float) -> None:
        for node in range(1, nodes + 1):
            threading.Thread(target=self._list_for_ever, args=(node,), daemon=True).start()
        time.sleep(seconds)

    def _list_for_ever(self, node: int) -> None:
        by_certificate = self.scenario is Scenario.MASTERS
        context = tls_context("backup" if by_certificate else None)
        connection = http.client.HTTPSConnection(self.address, context=context, source_address=(f"127.0.1.{node}", 0))
        headers = {"User-Agent": USER_AGENT} | ({} if by_certificate else {"Authorization": f"Bearer {self.token}"})
        time.sleep(node / 100)
        while True:
            try:
                time.sleep(self._list(connection, headers))
            except NETWORK_ERRORS:
                connection.close()
                time.sleep(1)

    def _list(self, connection: http.client.HTTPSConnection, headers: dict[str, str]) -> float:
        """Returns how long to wait before the next."""
        upgrade = UPGRADE if self.scenario is Scenario.WEBSOCKET else {}
        connection.request("GET", self.scenario.path, headers=headers | upgrade)
        response = connection.getresponse()
        is_served = response.status in (101, 200)
        if is_served and STREAMING in self.scenario.path:
            tail, stream = b"", response.fp if upgrade else response
            while END_OF_STATE not in tail:
                if not (more := stream.read1(1 << 20)):
                    raise http.client.IncompleteRead(tail)
                tail = tail[-len(END_OF_STATE) :] + more
            connection.close()
        else:
            response.read()
        counter = self.served if is_served else self.refused
        with counter.get_lock():
            counter.value += 1
        return 0 if is_served else float(response.getheader("Retry-After", "1"))
