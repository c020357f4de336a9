"""The test bench: certificates, a backend, a load balancer before it, clients, and the gauges."""

import base64
import contextlib
import enum
import functools
import json
import math
import os
import re
import resource
import socket
import statistics
import subprocess
import sys
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from . import proxies
from .proxies import Command, Proxy, Setup
from .tools import Programs

SMALL, LARGE = "/api/v1/namespaces/default/configmaps/small", "/api/v1/pods"
LARGE_MIB = 4
ACCOUNT = "system:serviceaccount:default:bench"
# How a backend tells apilb whose the token is.
REVIEW = {"status": {"userInfo": {"username": ACCOUNT, "groups": ["system:serviceaccounts", "system:authenticated"]}}}
HERE = Path(__file__).parent
# Seconds before any client gives up.
PATIENCE = 300
# Sends a script a line, and returns the numbers of its answer.
Ask = Callable[[str], list[float]]


class Unfinished(Exception):
    """The work was not done, so there is no figure."""


class Backend(enum.Enum):
    # nginx, with a 2 KiB answer and a 4 MiB one.
    FILES = enum.auto()
    # stand-in.js, with watches, logs, writes and echoing tunnels.
    STREAMS = enum.auto()


@dataclass(frozen=True)
class Server:
    """A running backend or load balancer. Its gauges count its children too."""

    pid: int
    port: int

    def cpu_us(self, named: str = "") -> float:
        """Of the threads whose name starts with `named`."""
        threads = (thread for process in self._family for thread in process.glob("task/*"))
        chosen = (thread for thread in threads if (thread / "comm").read_text().startswith(named))
        return sum(int((thread / "schedstat").read_text().split()[0]) for thread in chosen) / 1e3

    def memory_kib(self) -> float:
        statuses = "".join((process / "status").read_text() for process in self._family)
        return sum(map(int, re.findall(r"RssAnon:\s+(\d+)", statuses)))

    @functools.cached_property
    def _family(self) -> list[Path]:
        family = []
        for stat in Path("/proc").glob("[0-9]*/stat"):
            with contextlib.suppress(OSError):  # Other processes come and go.
                if str(self.pid) in (stat.parent.name, stat.read_text().rpartition(")")[2].split()[1]):
                    family.append(stat.parent)
        return family


class Rig:
    def __init__(self, folder: Path, programs: Programs, chosen: list[Proxy], rounds: int, shrink: int) -> None:
        self.folder, self.programs, self.rounds, self.shrink = folder, programs, rounds, shrink
        self.terminating = [proxy for proxy in chosen if proxy.terminates]
        self.passthrough = [proxy for proxy in chosen if not proxy.terminates]
        self.failures = 0
        self.cpus = sorted(os.sched_getaffinity(0))
        # HAProxy does not start if it could run out of descriptors, its pipes for splicing included.
        self.most_connections = (resource.getrlimit(resource.RLIMIT_NOFILE)[0] - 500) * 2 // 5
        self.log = folder / "servers.log"
        self.token = pod_token()
        self._make_files()

    def medians(
        self, what: str, among: Sequence[Proxy], trial: Callable[[Proxy], Sequence[float]]
    ) -> list[list[float]]:
        """For each proxy, the median of each of the trial's figures; none if a trial failed.

        Proxies take turns within a round, so that a drift in the machine's speed falls on all alike.
        """
        results: list[list[Sequence[float]]] = [[] for _ in among]
        for number in range(1, self.rounds + 1):
            for proxy, result in zip(among, results):
                print(f"{what}: {proxy.name}, round {number}", file=sys.stderr)
                self.log.write_text("")
                try:
                    result.append(trial(proxy))
                except (Unfinished, subprocess.TimeoutExpired) as error:
                    print(
                        f"error: {proxy.name} did not finish: {error}\n{self.log.read_text()[-1000:]}", file=sys.stderr
                    )
                    self.failures += 1
                    result.append(())
        return [[statistics.median(figures) for figures in zip(*result)] for result in results]

    def best_medians(
        self, what: str, among: Sequence[Proxy], trial: Callable[[Proxy], Sequence[float]]
    ) -> list[list[float]]:
        """As `medians`, but each figure is the least among a proxy's alternatives."""
        groups = [(proxy, *proxy.alternatives) for proxy in among]
        medians = iter(self.medians(what, [proxy for group in groups for proxy in group], trial))
        return [[min(figures) for figures in zip(*[next(medians) for _ in group])] for group in groups]

    @contextlib.contextmanager
    def backend(self, kind: Backend, event_seconds: float = 0.2) -> Iterator[Server]:
        nginx = self.programs.peers[0]
        setup = Setup(self.folder, free_port(), backends=[], workers=1, connections=4000)
        command: Command = ["node", HERE / "stand-in.js", self.folder, str(setup.port), str(event_seconds)]
        if kind is Backend.FILES:
            server = f"""
  default_type application/json;
  server {{
    {proxies.nginx_listen(nginx, setup)}
    http2_max_concurrent_streams 100;
    location = {LARGE} {{ alias {self.folder}/large; }}
    location ~ /selfsubjectreviews$ {{ return 201 '{json.dumps(REVIEW)}'; }}
    location / {{ add_header Audit-Id $request_id; return 200 "{"x" * 2048}"; }}
  }}"""
            http = proxies.nginx_http_block(setup, server)
            command = proxies.nginx(nginx, setup, "files", http, "master_process off;")
        with self._serving(command, self.cpus[:-1], setup.port) as running:
            yield running

    @contextlib.contextmanager
    def proxy(
        self,
        proxy: Proxy,
        *backends: int | str,
        workers: int = 1,
        pinned: bool = True,
        connections: int = 7000,
        bulk: bool = False,
        certificate_users: bool = False,
        failover: bool = False,
    ) -> Iterator[Server]:
        """Each backend is an address, or a port on 127.0.0.1."""
        addresses = [f"127.0.0.1:{each}" if isinstance(each, int) else each for each in backends]
        connections = min(connections, self.most_connections)
        setup = Setup(self.folder, free_port(), addresses, workers, connections, bulk, certificate_users, failover)
        with self._serving(proxy.command(setup), self.cpus[-1:] if pinned else self.cpus, setup.port) as running:
            time.sleep(0.5)  # Its first health check.
            yield running

    def h2load_command(self, server: Server, path: str, *options: str) -> Command:
        url = f"https://127.0.0.1:{server.port}{path}"
        return self.beside(["h2load", *options, f"--header=authorization: Bearer {self.token}", url])

    def h2load(self, server: Server, path: str, count: int, *options: str) -> None:
        command = self.h2load_command(server, path, f"--requests={count}", *options)
        report = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE)
        expect_success(report.stdout + report.stderr, count)

    @contextlib.contextmanager
    def streams(self, server: Server, client: str, *numbers: float) -> Iterator[Callable[[], float]]:
        """Runs a client of streams.js until its streams are open, and holds them for the `with`.

        Yields a function that has the client do its work, and returns how many units that was.
        """
        with self.script("streams.js", server.port, client, *numbers) as ask:
            yield lambda: ask("")[0]

    @contextlib.contextmanager
    def script(self, name: str, port: int, *arguments: str | float, nice: int = 0) -> Iterator[Ask]:
        """Runs one of the Node.js scripts until it prints that it is ready, and ends it after the `with`."""
        command: Command = ["nice", f"-n{nice}", "node", HERE / name, self.folder, str(port), *map(str, arguments)]
        pipe = subprocess.PIPE
        with (
            self.log.open("a") as log,
            subprocess.Popen(self.beside(command), stdin=pipe, stdout=pipe, stderr=log, text=True) as process,
        ):

            def answer() -> list[float]:
                assert process.stdout
                if not (line := process.stdout.readline()):
                    raise Unfinished(f"{name} {arguments[0]} ended")
                return [float(word) for word in line.split()]

            def ask(line: str) -> list[float]:
                with contextlib.suppress(BrokenPipeError):
                    assert process.stdin
                    os.write(process.stdin.fileno(), f"{line}\n".encode())
                return answer()

            try:
                answer()
                yield ask
            finally:
                process.kill()

    def beside(self, command: Command) -> Command:
        """Keeps a command off the load balancer's core."""
        return pin(self.cpus[:-1], command)

    @contextlib.contextmanager
    def _serving(self, command: Command, cpus: list[int], port: int) -> Iterator[Server]:
        with self.log.open("a") as log:
            process = subprocess.Popen(pin(cpus, command), stdout=log, stderr=log)
        try:
            deadline = time.monotonic() + 30
            while not listens(port):
                if process.poll() is not None or time.monotonic() > deadline:
                    raise Unfinished(f"{command[0]} did not start")
                time.sleep(0.05)
            yield Server(process.pid, port)
        finally:
            process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(3)
            process.kill()
            process.wait()

    def _make_files(self) -> None:
        """Keys are RSA 2048, as kubeadm's are."""
        leaf = ("-addext", "basicConstraints=CA:FALSE", "-CA", "ca.crt", "-CAkey", "ca.key", "-addext")
        for name, options in {
            "ca": (),
            "server": (*leaf, "subjectAltName=DNS:kubernetes,DNS:localhost,IP:127.0.0.1"),
            "front-proxy": (*leaf, "extendedKeyUsage=clientAuth"),
        }.items():
            request = f"req -x509 -newkey rsa:2048 -nodes -days 90 -subj /CN={name} -keyout {name}.key -out {name}.crt"
            subprocess.run(["openssl", *request.split(), *options], cwd=self.folder, capture_output=True, check=True)
        self.bundle_keys()
        (self.folder / "large").write_text("x" * (LARGE_MIB << 20))
        (self.folder / "body").write_text("x" * 4096)
        (self.folder / "token").write_text(self.token)
        (self.folder / "review.json").write_text(json.dumps(REVIEW))

    def bundle_keys(self) -> None:
        """HAProxy takes a certificate and its key from one file."""
        for name in ("server", "front-proxy"):
            both = "".join((self.folder / f"{name}.{part}").read_text() for part in ("crt", "key"))
            (self.folder / f"{name}.pem").write_text(both)


def pod_token() -> str:
    """Has the claims and the length of a pod's, about 1,200 bytes. Its signature is random."""
    issuer = "https://kubernetes.default.svc.cluster.local"
    bound = {kind: {"name": "bench-5c7b9d6f48-k2w7p", "uid": str(uuid.uuid4())} for kind in ("node", "pod")}
    account = {"name": "bench", "uid": str(uuid.uuid4())}
    times = {"exp": 4_000_000_000, "iat": int(time.time()), "nbf": int(time.time())}
    claims = {"aud": [issuer], "iss": issuer, "jti": str(uuid.uuid4()), "sub": ACCOUNT}
    kubernetes = {"kubernetes.io": {"namespace": "default", **bound, "serviceaccount": account}}
    head = {"alg": "RS256", "kid": base64.urlsafe_b64encode(os.urandom(32)).decode()}
    parts = [json.dumps(part, separators=(",", ":")).encode() for part in (head, claims | times | kubernetes)]
    return ".".join(base64.urlsafe_b64encode(part).decode().rstrip("=") for part in (*parts, os.urandom(256)))


def expect_success(h2load_report: str, count: int) -> None:
    if f"status codes: {count} 2xx" not in h2load_report or f" {count} succeeded" not in h2load_report:
        raise Unfinished(" ".join(re.findall(r"^(?:requests|status codes):.*", h2load_report, re.M)) or h2load_report)


def pin(cpus: list[int], command: Command) -> Command:
    return ["taskset", "--cpu-list", ",".join(map(str, cpus)), *command]


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


def listens(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def print_head(*columns: str) -> None:
    print()
    print_row(*columns)
    print("|---" * len(columns) + "|")


def print_row(*cells: str) -> None:
    print("|", " | ".join(cells), "|", flush=True)


def rounded(figure: float) -> str:
    """Three digits are more than the rounds agree on."""
    return f"{figure:,.{max(0, 2 - math.floor(math.log10(max(abs(figure), 1))))}f}"
