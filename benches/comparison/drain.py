"""What it takes apilb to hold very many watches, and to move a third of them off a backend that is drained."""

import contextlib
import subprocess
import time
from dataclasses import astuple, dataclass, field, fields
from functools import partial

from .proxies import APILB_CONFIG, Proxy, lineup
from .rig import PATIENCE, Ask, Rig, Server, Unfinished, free_port, print_head, print_row, rounded

SIZES = [10_000, 100_000]
GETS_A_SECOND = 200
CALM_SECONDS = 4


@dataclass(frozen=True)
class Figures:
    each: float = field(metadata={"row": "KiB a watch"})
    held: float = field(metadata={"row": "Memory before the drain, MiB"})
    peak: float = field(metadata={"row": "Peak memory in the drain, MiB"})
    opening: float = field(metadata={"row": "CPU µs a watch, until all are open"})
    moved: float = field(metadata={"row": "Watches on the drained backend"})
    seconds: float = field(metadata={"row": "Seconds until it has none"})
    control: float = field(metadata={"row": "Control thread's CPU ms in the drain"})
    calm_control: float = field(metadata={"row": "The same, for as long before it"})
    workers: float = field(metadata={"row": "Worker's CPU ms in the drain"})
    calm_workers: float = field(metadata={"row": "The same, for as long before it"})


# In the order of a trial's latencies, which follow its figures.
LATENCIES = ["before the drain", "before it, direct", "in the drain", "in it, direct"]


def report(rig: Rig, sizes: list[int]) -> None:
    counts = [max(1, size // rig.shrink) for size in sizes]
    broken: dict[int, list[int]] = {count: [] for count in counts}
    columns = []
    for count in counts:
        [figures] = rig.medians(
            f"drain of {count:,}", lineup(rig.programs)[:1], partial(trial, rig, count, broken[count])
        )
        columns.append(cells(figures, sum(broken[count])))
        rig.failures += any(broken[count])
    rows = [each.metadata["row"] for each in fields(Figures)]
    rows += [f"GET {when}: median / p99 / max, ms" for when in LATENCIES]
    print_head("Drain", *(f"{count:,} watches" for count in counts))
    for index, row in enumerate([*rows, "Watches that broke, in all rounds"]):
        print_row(row, *(column[index] if column else "failed" for column in columns))


def cells(figures: list[float], broken: int) -> list[str]:
    single = len(fields(Figures))
    millis = [rounded(micros / 1000) for micros in figures[single:]]
    latencies = [" / ".join(millis[at : at + 3]) for at in range(0, len(millis), 3)]
    return [*map(rounded, figures[:single]), *latencies, f"{broken:,}"] if figures else []


def trial(rig: Rig, count: int, broken: list[int], proxy: Proxy) -> list[float]:
    with contextlib.ExitStack() as stack:

        def start(port: int, part: str, amount: int, nice: int = 0) -> Ask:
            return stack.enter_context(rig.script("drain.js", port, part, amount, nice=nice))

        backends = {}
        for _ in range(3):
            port = free_port()
            backends[port] = start(port, "serve", count)
        drained, staying, _ = backends
        apilb = stack.enter_context(rig.proxy(proxy, *backends))
        idle_kib, idle_us = apilb.memory_kib(), apilb.cpu_us()
        # Its work must not delay the bystanders, with which it shares a core.
        watches = start(apilb.port, "watch", count, nice=19)
        opening_us = apilb.cpu_us() - idle_us
        bystanders = [start(port, "ask", GETS_A_SECOND) for port in (apilb.port, staying)]

        def latencies() -> list[float]:
            return [micros for bystander in bystanders for micros in bystander("")]

        latencies()
        calm = Stopwatch(apilb)
        time.sleep(CALM_SECONDS / rig.shrink)
        calm_seconds, calm_control, calm_workers = calm.read()
        held_kib, [moved], before = apilb.memory_kib(), backends[drained]("count"), latencies()

        draining = Stopwatch(apilb)
        peak_kib = drain(rig, apilb, drained, backends[drained])
        seconds, control, workers = draining.read()
        during = latencies()

        watches("mark")
        for backend in backends.values():
            backend("bookmark")
        broken.append(int(watches("missing")[0]))

    figures = Figures(
        each=(held_kib - idle_kib) / count,
        held=held_kib / 1024,
        peak=peak_kib / 1024,
        opening=opening_us / count,
        moved=moved,
        seconds=seconds,
        control=control,
        calm_control=calm_control * seconds / calm_seconds,
        workers=workers,
        calm_workers=calm_workers * seconds / calm_seconds,
    )
    return [*astuple(figures), *before, *during]


def drain(rig: Rig, apilb: Server, port: int, backend: Ask) -> float:
    """Returns when the backend itself counts no watch, with apilb's peak memory in KiB until then."""
    options = ("--config", rig.folder / APILB_CONFIG, f"--timeout={PATIENCE}s")
    command = rig.beside([rig.programs.apilb, "drain", f"127.0.0.1:{port}", *options])
    with rig.log.open("a") as log, subprocess.Popen(command, stdout=log, stderr=log) as process:
        try:
            peak, deadline = apilb.memory_kib(), time.monotonic() + PATIENCE
            while left := backend("count")[0]:
                if process.poll() or time.monotonic() > deadline:
                    raise Unfinished(f"the drain left {left:,.0f} watches")
                time.sleep(0.05)
                peak = max(peak, apilb.memory_kib())
            return peak
        finally:
            process.kill()


class Stopwatch:
    def __init__(self, apilb: Server) -> None:
        self.apilb = apilb
        self.began = self._now()

    def read(self) -> list[float]:
        """The seconds since its start, and the CPU ms of the control thread and of the workers."""
        return [now - then for now, then in zip(self._now(), self.began)]

    def _now(self) -> list[float]:
        return [time.monotonic(), self.apilb.cpu_us("control") / 1000, self.apilb.cpu_us("worker") / 1000]
