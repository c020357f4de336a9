"""The scale measurements: latency, round trips, more workers, options, ten times the streams, and a burst."""

import contextlib
import statistics
import subprocess
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial

from .cost import request
from .proxies import Proxy, apilb
from .rig import (
    LARGE,
    LARGE_MIB,
    PATIENCE,
    SMALL,
    Backend,
    Rig,
    Server,
    Unfinished,
    expect_success,
    print_head,
    print_row,
    rounded,
)

CLIENTS, RATE_EACH = 10, 100
BULK_MIB_A_SECOND = 100
FEW, MANY = 1000, 10_000
BURST = 5000
Trial = Callable[[Proxy], Sequence[float]]
Medians = Callable[[str, Sequence[Proxy], Trial], list[list[float]]]


def latency(rig: Rig) -> None:
    """Each trial takes the same percentiles straight from the backend, and subtracts them."""

    def trial(beside_bulk: bool, proxy: Proxy) -> list[float]:
        with rig.backend(Backend.FILES) as backend, rig.proxy(proxy, backend.port) as running:
            direct, proxied = (percentiles(rig, server, beside_bulk) for server in (backend, running))
        return [*direct, *(through - without for through, without in zip(proxied, direct))]

    columns = ("Direct p50, µs", "Direct p99, µs", "Added p50, µs", "Added p99, µs")
    print_head(f"{CLIENTS * RATE_EACH:,} GETs of 2 KiB a second", "Through", *columns)
    for label, beside_bulk in (("alone", False), (f"beside {BULK_MIB_A_SECOND} MiB/s of lists", True)):
        rows(rig, label, rig.terminating, partial(trial, beside_bulk), rig.best_medians)


def percentiles(rig: Rig, server: Server, beside_bulk: bool) -> tuple[float, float]:
    log, count = rig.folder / "latency.log", 6 * CLIENTS * RATE_EACH // rig.shrink
    log.write_text("")
    # A client may have 20 requests open, so only a stall of 200 ms holds back the requests behind it.
    clients = (f"--clients={CLIENTS}", "--max-concurrent-streams=20")
    rig.h2load(server, SMALL, 2000, *clients)  # Opens the connections to the backend.
    pace = (*clients, "--rate=1", "--rate-period=1ms", f"--rps={RATE_EACH}")
    with bulk_transfer(rig, server, seconds=6 / rig.shrink + 0.5) if beside_bulk else contextlib.nullcontext():
        rig.h2load(server, SMALL, count, *pace, f"--log-file={log}")
    requests = sorted(tuple(map(int, line.split())) for line in log.read_text().splitlines())
    # The first sixth waits for handshakes.
    cuts = statistics.quantiles((micros for _, _, micros in requests[count // 6 :]), n=100)
    return cuts[49], cuts[98]


@contextlib.contextmanager
def bulk_transfer(rig: Rig, server: Server, seconds: float) -> Iterator[None]:
    """One more client fetches 4 MiB lists. Its rate is fixed too, so that each load balancer carries the same load."""
    rate = BULK_MIB_A_SECOND / LARGE_MIB
    count, began = round(seconds * rate), time.monotonic()
    command = rig.h2load_command(server, LARGE, f"--requests={count}", f"--rps={rate}")
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as bulk:
        try:
            yield
            expect_success(bulk.communicate(timeout=PATIENCE)[0], count)
            if time.monotonic() - began > seconds * 1.1 + 0.5:
                raise Unfinished("the bulk transfer fell behind its rate")
        finally:
            bulk.kill()


def echo(rig: Rig) -> None:
    """Each exec sends again as soon as its echo is back, so any delay shows as fewer round trips."""
    seconds = 2 / rig.shrink

    def trial(count: int, proxy: Proxy) -> list[float]:
        with rig.backend(Backend.STREAMS) as backend, rig.proxy(proxy, backend.port) as running:
            with rig.streams(running, "echo", count, seconds) as work:
                before = running.cpu_us()
                trips = work()
                return [trips / seconds, (running.cpu_us() - before) / trips]

    print_head("Execs that echo", "Through", "Round trips a second", "CPU µs a round trip")
    for count in (1, 50):
        rows(rig, str(count), rig.terminating, partial(trial, count))


def workers(rig: Rig) -> None:
    """The load balancer may use any core here. With fewer than four, it competes with the clients and the backend."""

    def trial(count: int, proxy: Proxy) -> list[float]:
        requests, options = 100_000 // rig.shrink, ("--clients=32", "--max-concurrent-streams=4")
        with (
            rig.backend(Backend.FILES) as backend,
            rig.proxy(proxy, backend.port, workers=count, pinned=False) as running,
        ):
            rig.h2load(running, SMALL, requests // 10, *options)
            before, began = running.cpu_us(), time.monotonic()
            rig.h2load(running, SMALL, requests, *options)
            return [requests / (time.monotonic() - began), (running.cpu_us() - before) / requests]

    print_head("Workers", "Through", "GETs a second", "CPU µs a GET")
    for count in (1, 2, 4):
        rows(rig, str(count), rig.terminating, partial(trial, count))


def options(rig: Rig) -> None:
    """What apilb's own settings add to `request`. No rule matches the client."""
    kinds = ("user:u{}", "group:g{}", "address:10.{}.0.0/16", "agent:a{}")
    rules = [kinds[number % 4].format(number // 4) for number in range(1000)]
    settings = {"defaults": "", "access log": '[log]\naccess = "access.log"', "1,000 block rules": f"block = {rules}"}
    among = [
        Proxy(name, "apilb", True, partial(apilb, rig.programs.apilb, True, settings=lines))
        for name, lines in settings.items()
    ]

    def trial(proxy: Proxy) -> list[float]:
        with rig.backend(Backend.FILES) as backend, rig.proxy(proxy, backend.port) as running:
            return [request(rig, running)]

    print_head("Through", "With", "CPU µs a GET")
    rows(rig, "apilb", among, trial)


def streams(rig: Rig) -> None:
    """Every figure is for one stream, so it should not rise with their number."""

    def trial(client: str, count: int, proxy: Proxy) -> list[float]:
        with rig.backend(Backend.STREAMS, event_seconds=1) as backend:
            with rig.proxy(proxy, backend.port, connections=MANY + 2000) as running:
                memory, before = running.memory_kib(), running.cpu_us()
                with rig.streams(running, client, count, 3) as work:
                    opened = running.cpu_us()
                    work()
                    return [(running.memory_kib() - memory) / count, (opened - before) / count]

    # An exec takes two descriptors, so a low `ulimit -Hn` allows fewer of them. The table says how many there were.
    execs = min(MANY, rig.most_connections // 1000 * 1000)
    for client, kind, many in (("watch", "Watches", MANY), ("hold", "Idle execs", execs)):
        print_head(kind, "Through", "KiB each", "CPU µs each, until all are open")
        for count in (FEW // rig.shrink, many // rig.shrink):
            rows(rig, f"{count:,}", rig.terminating, partial(trial, client, count))


def burst(rig: Rig) -> None:
    """Memory that the allocator keeps is not lost if the next burst uses it again, so there are two."""
    count, rest = BURST // rig.shrink, 15 / rig.shrink

    def trial(proxy: Proxy) -> list[float]:
        with (
            rig.backend(Backend.STREAMS, event_seconds=1) as backend,
            rig.proxy(proxy, backend.port, connections=MANY) as running,
        ):
            kib = [running.memory_kib()]
            for _ in range(2):
                with rig.streams(running, "watch", count, 0), rig.streams(running, "hold", count, 0):
                    kib.append(running.memory_kib())
                time.sleep(rest)
                kib.append(running.memory_kib())
        return [each / 1024 for each in kib]

    later = f"{rest:g} s after"
    print_head("Memory, MiB", "Through", "Idle", "First burst", later, "Second burst", later)
    rows(rig, f"{count:,} watches and {count:,} execs", rig.terminating, trial)


def rows(rig: Rig, label: str, among: Sequence[Proxy], trial: Trial, medians: Medians | None = None) -> None:
    for proxy, figures in zip(among, (medians or rig.medians)(label, among, trial)):
        print_row(label, proxy.name, *(map(rounded, figures) if figures else ["failed"]))


MEASUREMENTS = {
    "latency": latency,
    "echo": echo,
    "workers": workers,
    "options": options,
    "streams": streams,
    "burst": burst,
}
