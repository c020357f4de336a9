"""The cost workloads: a load balancer's CPU time for a unit of work, its memory for a stream, or its client's wait."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from .proxies import Proxy
from .rig import LARGE, LARGE_MIB, SMALL, Backend, Rig, Server, print_head, print_row, rounded


def request(rig: Rig, proxy: Server) -> float:
    return requests_cpu(rig, proxy, SMALL, 60_000 // rig.shrink, "--clients=32", "--max-concurrent-streams=4")


def request_wait(rig: Rig, proxy: Server) -> float:
    count = 10_000 // rig.shrink
    rig.h2load(proxy, SMALL, count // 10)
    began = time.monotonic()
    rig.h2load(proxy, SMALL, count)
    return (time.monotonic() - began) * 1e6 / count


def request_http1(rig: Rig, proxy: Server) -> float:
    return requests_cpu(rig, proxy, SMALL, 40_000 // rig.shrink, "--clients=32", "--h1")


def write(rig: Rig, proxy: Server) -> float:
    options = ("--clients=16", "--max-concurrent-streams=4", f"--data={rig.folder}/body")
    return requests_cpu(rig, proxy, "/api/v1/namespaces/default/events", 15_000 // rig.shrink, *options)


def large_list(rig: Rig, proxy: Server) -> float:
    return requests_cpu(rig, proxy, LARGE, 400 // rig.shrink, "--clients=4") / LARGE_MIB


def requests_cpu(rig: Rig, proxy: Server, path: str, count: int, *options: str) -> float:
    rig.h2load(proxy, path, count // 10, *options)  # Opens the connections to the backend.
    before = proxy.cpu_us()
    rig.h2load(proxy, path, count, *options)
    return (proxy.cpu_us() - before) / count


def handshake(rig: Rig, proxy: Server) -> float:
    count, before = 600 // rig.shrink, proxy.cpu_us()
    rig.h2load(proxy, SMALL, count, f"--clients={count}", "--rate=2", "--rate-period=10ms")
    return (proxy.cpu_us() - before) / count


def events(client: str, count: int, rig: Rig, proxy: Server) -> float:
    return streams_cpu(rig, proxy, client, count // rig.shrink, 3 / rig.shrink)


def log(rig: Rig, proxy: Server) -> float:
    return streams_cpu(rig, proxy, "log", 200 // rig.shrink)


def exec_open(rig: Rig, proxy: Server) -> float:
    return streams_cpu(rig, proxy, "open", 600 // rig.shrink)


def echo(rig: Rig, proxy: Server, client: str = "echo") -> float:
    return streams_cpu(rig, proxy, client, 50, 2 / rig.shrink)


def echo_wait(rig: Rig, proxy: Server) -> float:
    count, seconds = 8, 2 / rig.shrink
    with rig.streams(proxy, "echo", count, seconds) as work:
        return count * seconds * 1e6 / work()


def bulk(rig: Rig, proxy: Server, client: str = "bulk") -> float:
    return streams_cpu(rig, proxy, client, 1 / rig.shrink) / 1000


def streams_cpu(rig: Rig, proxy: Server, client: str, *numbers: float) -> float:
    with rig.streams(proxy, client, *numbers) as work:
        before = proxy.cpu_us()
        units = work()
        return (proxy.cpu_us() - before) / units


def memory(client: str, count: int, rig: Rig, proxy: Server) -> float:
    count, before = count // rig.shrink, proxy.memory_kib()
    with rig.streams(proxy, client, count, 2 / rig.shrink) as work:
        work()
        return (proxy.memory_kib() - before) / count


@dataclass(frozen=True)
class Workload:
    unit: str
    backend: Backend
    measure: Callable[[Rig, Server], float]
    terminates: bool = True
    bulk: bool = False
    tries_alternatives: bool = False
    # HAProxy speaks HTTP/1.1 to the backend too. Over HTTP/2, none of h2load's requests through 2.6 succeeds.
    only_http1: bool = False

    def trial(self, rig: Rig, proxy: Proxy) -> list[float]:
        with rig.backend(self.backend) as backend, rig.proxy(proxy, backend.port, bulk=self.bulk) as running:
            return [self.measure(rig, running)]


COST = {
    "request": Workload("CPU µs a 2 KiB GET", Backend.FILES, request),
    "request-wait": Workload(
        "µs that a lone client waits for a GET", Backend.FILES, request_wait, tries_alternatives=True
    ),
    "request-http1": Workload("CPU µs a 2 KiB GET over HTTP/1.1", Backend.FILES, request_http1, only_http1=True),
    "write": Workload("CPU µs a 4 KiB POST", Backend.STREAMS, write),
    "list": Workload("CPU µs a MiB of 4 MiB lists", Backend.FILES, large_list, bulk=True),
    "handshake": Workload("CPU µs a new connection and GET", Backend.FILES, handshake, tries_alternatives=True),
    "watch-event": Workload("CPU µs a 1 KiB event", Backend.STREAMS, partial(events, "watch", 1000)),
    "watch-memory": Workload("KiB an open watch", Backend.STREAMS, partial(memory, "watch", 2000)),
    "log": Workload("CPU µs a MiB of a followed log", Backend.STREAMS, log, bulk=True),
    "exec-open": Workload("CPU µs a new exec", Backend.STREAMS, exec_open),
    "exec-echo": Workload("CPU µs a keystroke and its echo", Backend.STREAMS, echo),
    "exec-wait": Workload("µs a round trip, with 8 busy execs", Backend.STREAMS, echo_wait),
    "exec-bulk": Workload("CPU ms a GiB", Backend.STREAMS, bulk, bulk=True),
    "exec-memory": Workload("KiB an idle exec", Backend.STREAMS, partial(memory, "hold", 1500)),
    "tcp-echo": Workload("CPU µs a keystroke and its echo", Backend.STREAMS, echo, terminates=False),
    "tcp-wait": Workload("µs a round trip, with 8 busy execs", Backend.STREAMS, echo_wait, terminates=False),
    "tcp-bulk": Workload("CPU ms a GiB", Backend.STREAMS, bulk, terminates=False, bulk=True),
    "tcp-memory": Workload("KiB an idle connection", Backend.STREAMS, partial(memory, "hold", 1500), terminates=False),
}
FORMATS = {
    **{
        f"watch-{name}": Workload("CPU µs a 1 KiB event", Backend.STREAMS, partial(events, f"watch:{name}", 1000))
        for name in ("protobuf", "table", "gzip")
    },
    "watch-large": Workload("CPU µs a 256 KiB event", Backend.STREAMS, partial(events, "watch:large", 200), bulk=True),
    "websocket-echo": Workload(
        "CPU µs a keystroke and its echo", Backend.STREAMS, partial(echo, client="echo:websocket")
    ),
    "websocket-bulk": Workload("CPU ms a GiB", Backend.STREAMS, partial(bulk, client="bulk:websocket"), bulk=True),
}
WORKLOADS = COST | FORMATS


def report(rig: Rig, names: list[str]) -> None:
    print_comparison_head(rig)
    for name in names:
        workload = WORKLOADS[name]
        among = rig.terminating if workload.terminates else rig.passthrough
        if workload.only_http1:
            among = [(proxy.alternatives or (proxy,))[0] for proxy in among]
        medians = rig.best_medians if workload.tries_alternatives else rig.medians
        print_comparison(among, {name: workload.unit}, medians(name, among, partial(workload.trial, rig)))


def print_comparison_head(rig: Rig) -> None:
    print_head("Workload", "Unit", *(proxy.name for proxy in rig.terminating), "apilb ÷ best peer")


def print_comparison(among: Sequence[Proxy], units: dict[str, str], medians: list[list[float]]) -> None:
    """A row for each of a trial's figures, which `units` names in their order."""
    for index, (name, unit) in enumerate(units.items()):
        shown = [rounded(figures[index]) if figures else "failed" for figures in medians]
        row = {proxy: figures[index] for proxy, figures in zip(among, medians) if figures}
        ours = row.get(among[0]) if among[0].program == "apilb" else None
        # Without every peer's figure, the best is not known.
        peers = [row.get(proxy, 0) for proxy in among if proxy.program != "apilb"]
        best = min(peers, default=0)
        print_row(name, unit, *shown, f"{ours / best:.2f}" if ours and best > 0 else "")
