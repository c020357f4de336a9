"""An apilb process before the cluster."""

import contextlib
import enum
import itertools
import json
import os
import signal
import subprocess
import urllib.request
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from .pki import CA, CRL, PKI
from .process import APILB, PATIENCE, WORK, Process, run, unique, wait_for

BACKENDS = ("127.0.0.11:6443", "127.0.0.12:6443", "127.0.0.13:6443")
_ports = itertools.count(20000)
_direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def free_port() -> int:
    """The network is the suite's alone, and these ports lie below those that the kernel hands out."""
    return next(_ports)


class Mode(enum.Enum):
    TERMINATE = "terminate"
    PASSTHROUGH = "passthrough"


class Proxy:
    """Starts apilb with the usual file and waits until its backends are ready; `with` ends it.

    `more` is added to the end of the file. For another file altogether, override `settings`.
    """

    def __init__(
        self, mode: Mode, backends: Sequence[str] = BACKENDS, more: str = "", crl: bool = False, binary: Path = APILB
    ) -> None:
        self.mode, self.backends, self.crl = mode, backends, crl
        self.port = free_port()
        self.address = f"127.0.0.1:{self.port}"
        self.admin = f"127.0.0.1:{free_port()}"
        self.config = WORK / f"{unique('apilb')}.toml"
        self.config.write_text(self.settings() + more)
        self.process = Process(f"apilb-{mode.value}", binary, "run", "--config", self.config, "--log-format=json")
        wait_for(f"apilb (see {self.process.log})", lambda: not self.process.running() or self.status())
        assert self.process.running(), f"apilb did not start: {self.process.output()}"
        self.wait_ready()

    def __enter__(self) -> "Proxy":
        return self

    def __exit__(self, *_: object) -> None:
        with contextlib.suppress(OSError):
            os.kill(self.status()["pid"], signal.SIGKILL)  # After a handover, not the process that we started.
        self.process.kill()

    def settings(self) -> str:
        certificates = f"""certificates = [
    {{ cert = "{PKI}/apiserver.crt", key = "{PKI}/apiserver.key" }},
    {{ cert = "{PKI}/public.crt", key = "{PKI}/public.key", names = ["api.cluster.test"] }},
]"""
        return f"""workers = 2
control_socket = "/run/{self.config.stem}.sock"

[admin]
address = "{self.admin}"

[pools.api]
backends = {json.dumps(list(self.backends))}
ca = "{CA}"
client_ca = "{CA}"
{f'crl = "{CRL}"' if self.crl else ""}
front_proxy = {{ cert = "{PKI}/front-proxy-client.crt", key = "{PKI}/front-proxy-client.key" }}

[listeners.api]
address = "{self.address}"
mode = "{self.mode.value}"
pool = "api"
{certificates if self.mode is Mode.TERMINATE else ""}
"""

    def command(self, *words: str, check: bool = True) -> subprocess.CompletedProcess[str]:
        """Runs `apilb WORDS --config FILE`."""
        return run(APILB, *words, "--config", self.config, check=check)

    def status(self) -> Any:
        with _direct.open(f"http://{self.admin}/status", timeout=PATIENCE) as response:
            return json.load(response)

    def states(self) -> list[str]:
        return [backend["state"] for pool in self.status()["pools"] for backend in pool["backends"]]

    def wait_ready(self) -> None:
        wait_for(f"all backends to be ready (see {self.process.log})", lambda: set(self.states()) == {"ready"})

    def records(self) -> list[dict[str, Any]]:
        """What it has logged so far."""
        return [json.loads(line) for line in self.process.output().split("\n")[:-1]]
