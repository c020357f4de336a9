"""What one client's flood does to everybody else. benches/storm runs this in the cluster suite's namespaces."""

import argparse
import re
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import bursts
from bursts import Burst
from harness import Api, Apiserver, Mode, Proxy, cluster, flood
from harness.api import NETWORK_ERRORS

NODES = 150
# Seconds after which a small request counts as failed. A leader gives up renewing its lease about then.
DEADLINE = 5.0
# Each bystander's user, and what it asks for five times a second.
BYSTANDERS = [
    ("admin", "/api/v1/namespaces/default/pods"),
    ("kubelet", "/apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases/localhost"),
    ("alice", "/api/v1/namespaces/default/services/web"),
    ("token", f"{flood.OBJECTS}?limit=50"),
]


class Unprotected(Proxy):
    def settings(self) -> str:
        return super().settings().replace("[pools.api]\n", "[pools.api]\nprotect = false\n")


def main() -> None:
    parser = argparse.ArgumentParser(prog="benches/storm")
    names = [each.value for each in (*flood.Scenario, *Burst)]
    parser.add_argument("names", nargs="*", default=names)
    parser.add_argument("--seconds", type=int, default=20)
    parser.add_argument("--objects", type=int, default=3000)
    options = parser.parse_args()
    if options.seconds < 1 or options.objects < 1:
        parser.error("--seconds and --objects must be at least 1")
    if unknown := set(options.names) - set(names):
        parser.error(f"there is no {min(unknown)}; choose from {', '.join(names)}")
    token = flood.prepare(options.objects)
    if scenarios := [each for each in flood.Scenario if each.value in options.names]:
        run_floods(scenarios, token, options.seconds, options.objects)
    if chosen := [each for each in Burst if each.value in options.names]:
        run_bursts(chosen)


def run_floods(scenarios: list[flood.Scenario], token: str, seconds: int, objects: int) -> None:
    print("| Flood | Protection | Others' median, ms | p95, ms | Failed | Lists served | Refused | Growth, MiB |")
    print("|---" * 8 + "|")
    for scenario in scenarios:
        if scenario is flood.Scenario.NAME:
            flood.prepare_bundles(objects // 10)
        for protection, kind in (("off", Unprotected), ("on", Proxy)):
            restart_apiservers()
            with kind(Mode.TERMINATE) as proxy:
                figures = trial(proxy.address, scenario, token, seconds)
            print("|", " | ".join([scenario.value, protection, *figures]), "|", flush=True)


def run_bursts(chosen: list[Burst]) -> None:
    print("| Burst | Lists | Directly, ms | Through apilb, ms | Failed |")
    print("|---" * 5 + "|")
    for burst in chosen:
        if burst is Burst.FAR:
            bursts.move_etcd_away()
            restart_apiservers()
        paths = burst.paths(f"{flood.OBJECTS}?limit=50")
        direct = statistics.median(bursts.send(each.address, paths)[0] for each in cluster().apiservers)
        with Proxy(Mode.TERMINATE) as proxy:
            through, failed = bursts.send(proxy.address, paths)
        print(f"| {burst.value} | {len(paths)} | {direct * 1000:,.0f} | {through * 1000:,.0f} | {failed} |", flush=True)


def restart_apiservers() -> None:
    """So that no trial inherits another's heap or backlog. The list waits for each one's cache to fill."""
    for apiserver in cluster().apiservers:
        apiserver.process.kill()
    with ThreadPoolExecutor() as pool:
        list(pool.map(Apiserver.start, cluster().apiservers))
    for apiserver in cluster().apiservers:
        apiserver.api().json("GET", f"{flood.OBJECTS}?resourceVersion=0")


def trial(address: str, scenario: flood.Scenario, token: str, seconds: int) -> list[str]:
    before = peak = apiservers_mib()
    with flood.Flood(address, scenario, token, NODES, seconds + DEADLINE) as running, ThreadPoolExecutor(128) as pool:
        idle: list[list[Api]] = [[] for _ in BYSTANDERS]
        started, asked = time.monotonic(), []
        # On a schedule, so that a slow answer does not thin out the requests that would have been slow too.
        for tick in range(1, 5 * seconds + 1):
            for (user, path), connections in zip(BYSTANDERS, idle):
                api = connections.pop() if connections else Api(address, user, timeout=DEADLINE)
                asked.append(pool.submit(ask, api, path, connections))
            peak = max(peak, apiservers_mib())
            time.sleep(max(0, started + tick / 5 - time.monotonic()))
        served, refused = running.served.value, running.refused.value
    times = [each.result() for each in asked]
    percentiles = statistics.quantiles(times, n=20, method="inclusive")
    milliseconds = [f"{percentiles[index] * 1000:,.0f}" for index in (9, 18)]
    failed = f"{times.count(DEADLINE)} of {len(times)}"
    return [*milliseconds, failed, str(served), str(refused), f"{peak - before:.0f}"]


def ask(api: Api, path: str, idle: list[Api]) -> float:
    """The seconds that it took; DEADLINE for any failure."""
    began = time.monotonic()
    try:
        status, _ = api.call("GET", path)
    except NETWORK_ERRORS:
        return DEADLINE
    idle.append(api)
    return min(time.monotonic() - began, DEADLINE) if status == 200 else DEADLINE


def apiservers_mib() -> float:
    statuses = "".join(Path(f"/proc/{each.process.popen.pid}/status").read_text() for each in cluster().apiservers)
    return sum(map(int, re.findall(r"RssAnon:\s+(\d+)", statuses))) / 1024


main()
