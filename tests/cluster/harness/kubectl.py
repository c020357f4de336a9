"""Real kubectl, in the three ways that it speaks to a pod."""

import enum
import subprocess
from pathlib import Path
from typing import IO

from .pki import kubeconfig
from .process import TOOLS, WORK, Process, Word, run


class Flavor(enum.Enum):
    WEBSOCKET = "websocket"
    SPDY = "spdy"
    # kubectl 1.23, which knows only SPDY.
    OLD = "old"


class Kubectl:
    """`server` is an address or a kubeconfig. With an address, `user` is "token" or the name of a certificate."""

    def __init__(self, server: str | Path, user: str = "alice", flavor: Flavor = Flavor.WEBSOCKET) -> None:
        self.kubeconfig = server if isinstance(server, Path) else kubeconfig(server, user)
        program = TOOLS / ("old" if flavor is Flavor.OLD else "k8s") / "bin/kubectl"
        self.command = (program, f"--kubeconfig={self.kubeconfig}", f"--cache-dir={WORK}/kubectl-cache")
        websockets = str(flavor is Flavor.WEBSOCKET).lower()
        self.env = {"KUBECTL_REMOTE_COMMAND_WEBSOCKETS": websockets, "KUBECTL_PORT_FORWARD_WEBSOCKETS": websockets}

    def __call__(self, *words: Word, stdin: bytes = b"") -> str:
        """The output of a command that must succeed."""
        return run(*self.command, *words, stdin=stdin, env=self.env).stdout.strip()

    def attempt(self, *words: Word) -> subprocess.CompletedProcess[str]:
        return run(*self.command, *words, env=self.env, check=False)

    def start(self, *words: Word, stdin: IO[bytes] | int = subprocess.PIPE, stdout: int | None = None) -> Process:
        return Process(f"kubectl-{words[0]}", *self.command, *words, env=self.env, stdin=stdin, stdout=stdout)
