"""The comparison in front of real apiservers. benches/compare runs this in the cluster suite's namespaces."""

import os
import sys
import time
from functools import partial

from comparison import cost
from comparison.main import bench, parse
from comparison.proxies import Proxy
from comparison.rig import Rig
from harness import cluster, flood
from real_keys import use_cluster_keys

POD = "/api/v1/namespaces/default/pods/box"
OBJECTS = 1000


def main() -> int:
    with bench(parse()) as rig:
        # The cluster's processes inherit this, which keeps them off the load balancer's core.
        os.sched_setaffinity(0, rig.cpus[:-1])
        flood.prepare(OBJECTS // rig.shrink)
        use_cluster_keys(rig)
        cost.print_comparison_head(rig)
        units = {"apiserver-request": "CPU µs a GET of a pod", "apiserver-wait": "µs that a lone client waits for it"}
        cost.print_comparison(rig.terminating, units, rig.best_medians("pod", rig.terminating, partial(pod, rig)))
        units = {"apiserver-list": "CPU µs a MiB of lists"}
        cost.print_comparison(rig.terminating, units, rig.best_medians("lists", rig.terminating, partial(lists, rig)))
        return 1 if rig.failures else 0


def pod(rig: Rig, proxy: Proxy) -> list[float]:
    count = 1500 // rig.shrink
    cpu_us, wall_us, _ = measure(rig, proxy, POD, count, bulk=False)
    return [cpu_us / count, wall_us / count]


def lists(rig: Rig, proxy: Proxy) -> list[float]:
    cpu_us, _, mib = measure(rig, proxy, flood.OBJECTS, 30, bulk=True)
    return [cpu_us / mib]


def measure(rig: Rig, proxy: Proxy, path: str, count: int, bulk: bool) -> tuple[float, float, float]:
    """The load balancer's CPU µs, the client's µs, and the MiB that it got."""
    backends = [apiserver.address for apiserver in cluster().apiservers]
    with (
        rig.proxy(proxy, *backends, bulk=bulk, certificate_users=True) as running,
        rig.script("user.js", running.port, path, count) as ask,
    ):
        before, began = running.cpu_us(), time.monotonic()
        [received] = ask("")
        return running.cpu_us() - before, (time.monotonic() - began) * 1e6, received / 2**20


sys.exit(main())
