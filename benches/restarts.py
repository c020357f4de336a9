"""What the apiservers' restarts cost a controller manager's informers, behind each load balancer.

benches/compare runs this in the cluster suite's namespaces.
"""

import contextlib
import json
import re
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from comparison.main import bench, parse
from comparison.proxies import Proxy
from comparison.rig import Rig, Server, Unfinished, print_head, print_row, rounded
from harness import Api, Apiserver, Process, cluster, flood
from harness.pki import kubeconfig
from harness.process import unique
from real_keys import use_cluster_keys

OBJECTS = 3000
REPLICA_SETS = "/apis/apps/v1/namespaces/default/replicasets"
# Seconds from an apiserver's return to the next one's stop, and to the end of a trial.
PAUSE, SETTLE = 5, 10
# Seconds after which a change that the controller has not seen ends the trial.
PATIENCE = 90


class Trial:
    """Keeps changing a ReplicaSet, past the load balancer, and times how long the controller takes to answer."""

    def __init__(self) -> None:
        self.apiservers = cluster().apiservers
        self.name, self.longest = unique("probe"), 0.0
        self._cpu_us = {each.process.popen.pid: -cpu_us(each) for each in self.apiservers}
        # Guards the choice of an apiserver that stays up.
        self._staying, self._lock = self.apiservers[0].api(), threading.Lock()
        labels = {"app": self.name}
        template = {"metadata": {"labels": labels}, "spec": {"containers": [{"name": "a", "image": "a"}]}}
        spec = {"replicas": 0, "selector": {"matchLabels": labels}, "template": template}
        self._staying.json("POST", REPLICA_SETS, {"metadata": {"name": self.name}, "spec": spec})

    def change(self) -> float:
        began, path = time.monotonic(), f"{REPLICA_SETS}/{self.name}"
        with self._lock:
            changed = self._staying.json("PATCH", path, {"spec": {"minReadySeconds": int(began * 10) % 10**6}})
        while time.monotonic() - began < PATIENCE:
            time.sleep(0.05)
            with self._lock:
                if (
                    self._staying.json("GET", path)["status"].get("observedGeneration")
                    == changed["metadata"]["generation"]
                ):
                    break
        return time.monotonic() - began

    @contextlib.contextmanager
    def changing(self) -> Iterator[None]:
        over = threading.Event()

        def repeat() -> None:
            while not over.wait(0.2):
                self.longest = max(self.longest, self.change())

        with ThreadPoolExecutor() as pool:
            repeating = pool.submit(repeat)
            try:
                yield
            finally:
                over.set()
            repeating.result()

    def restart(self, number: int, stop: Callable[[Apiserver], None]) -> None:
        leaving = self.apiservers[number]
        with self._lock:
            self._staying = Api(self.apiservers[number - 1].address)
        self._cpu_us[leaving.process.popen.pid] += cpu_us(leaving)
        stop(leaving)
        leaving.start()
        self._cpu_us[leaving.process.popen.pid] = -cpu_us(leaving)

    def cpu_seconds(self) -> float:
        """What the apiservers have used while ready, and so without the cost of starting and stopping."""
        return (sum(self._cpu_us.values()) + sum(map(cpu_us, self.apiservers))) / 1e6


def cpu_us(apiserver: Apiserver) -> float:
    return Server(apiserver.process.popen.pid, 0).cpu_us()


def lists() -> int:
    """How many lists, streaming ones included, the controller manager has been served so far."""
    lines = (line for each in cluster().apiservers for line in each.audit_log.read_text().splitlines())
    entries = (json.loads(line) for line in lines if '"username":"bench"' in line and line.endswith("}"))
    return sum(
        entry["responseStatus"]["code"] == 200
        and (entry["verb"] == "list" or entry["stage"] == "ResponseStarted" and "sendInitial" in entry["requestURI"])
        for entry in entries
    )


def received_mib(process: Process) -> float:
    return int(re.findall(r"rchar: (\d+)", Path(f"/proc/{process.popen.pid}/io").read_text())[0]) / 2**20


def measure(rig: Rig, stop: Callable[[Apiserver], None], proxy: Proxy) -> list[float]:
    backends = [apiserver.address for apiserver in cluster().apiservers]
    with (
        rig.proxy(proxy, *backends, pinned=False, certificate_users=True, failover=True) as running,
        Process(
            "controller-manager", "kube-controller-manager", "--secure-port=0", "--leader-elect=false",
            f"--kubeconfig={kubeconfig(f'127.0.0.1:{running.port}', 'bench')}", "--kube-api-qps=100",
        ) as manager,
    ):  # fmt: skip
        if Trial().change() >= PATIENCE:
            raise Unfinished(f"the controller manager did not start: {manager.output()[-1000:]}")
        time.sleep(PAUSE)
        lists_before, mib_before, trial = lists(), received_mib(manager), Trial()
        with trial.changing():
            for number in range(len(backends)):
                time.sleep(PAUSE if number else 0)
                trial.restart(number, stop)
            time.sleep(SETTLE)
        return [lists() - lists_before, received_mib(manager) - mib_before, trial.cpu_seconds(), trial.longest]


def main() -> int:
    with bench(parse()) as rig:
        flood.prepare(OBJECTS // rig.shrink)
        use_cluster_keys(rig)
        among = [*rig.terminating, *rig.passthrough]
        stops: dict[str, Callable[[Apiserver], None]] = {
            "restarts": Apiserver.stop,
            "crashes": lambda apiserver: apiserver.process.kill(),
        }
        print_head("Each in turn", "Through", "Relists", "MiB read", "Apiservers' CPU, s", "Longest lag, s")
        for label, stop in stops.items():
            for proxy, figures in zip(among, rig.medians(label, among, partial(measure, rig, stop))):
                name = proxy.name if proxy.terminates else f"{proxy.name}, passthrough"
                print_row(label, name, *([f"{figures[0]:.0f}", *map(rounded, figures[1:])] if figures else ["failed"]))
        return 1 if rig.failures else 0


sys.exit(main())
