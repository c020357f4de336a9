"""Running programs, and waiting for things to happen."""

import itertools
import os
import subprocess
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import IO, Self, TypeVar

APILB = Path(os.environ["APILB"])
TOOLS = Path(os.environ["APILB_TOOLS"])
WORK = Path(os.environ["APILB_CLUSTER_DIR"])
LOGS = WORK / "log"
# Seconds before any wait gives up. Only a failing case waits so long.
PATIENCE = 60.0
NOTES: list[str] = []

Word = str | int | Path
T = TypeVar("T")
_serial = itertools.count(1)


def run(
    *command: Word, stdin: bytes = b"", env: Mapping[str, str] | None = None, check: bool = True
) -> subprocess.CompletedProcess[str]:
    """Runs a command to its end. With `check`, a failure raises with what the command said."""
    words = [str(word) for word in command]
    done = subprocess.run(words, input=stdin, env={**os.environ, **(env or {})}, capture_output=True, timeout=PATIENCE)
    stdout, stderr = (stream.decode(errors="replace") for stream in (done.stdout, done.stderr))
    if check and done.returncode:
        raise AssertionError(f"{' '.join(words)[:300]} exited {done.returncode}: {stdout[-1000:]}{stderr[-2000:]}")
    return subprocess.CompletedProcess(words, done.returncode, stdout, stderr)


class Process:
    """A program in the background. Both of its outputs go to `log`; `with` ends it."""

    def __init__(
        self,
        name: str,
        *command: Word,
        env: Mapping[str, str] | None = None,
        stdin: IO[bytes] | int = subprocess.PIPE,
        stdout: int | None = None,
    ) -> None:
        LOGS.mkdir(exist_ok=True)
        self.log = LOGS / f"{unique(name)}.log"
        with self.log.open("ab") as log:
            self.popen = subprocess.Popen(
                [str(word) for word in command],
                env={**os.environ, **(env or {})},
                stdin=stdin,
                stdout=log if stdout is None else stdout,
                stderr=log,
                bufsize=0,
            )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()

    def running(self) -> bool:
        return self.popen.poll() is None

    def output(self) -> str:
        return self.log.read_text(errors="replace")

    def send(self, text: str) -> None:
        assert self.popen.stdin
        self.popen.stdin.write(text.encode())

    def expect(self, text: str) -> None:
        """Waits until the program has printed `text`."""
        wait_for(f"{text!r} in {self.log}", lambda: not self.running() or text in self.output())
        assert text in self.output(), f"{self.log.stem} ended without printing {text!r}: {self.output()[-2000:]}"

    def wait(self, seconds: float = PATIENCE) -> int:
        """Closes the program's input and returns its exit code."""
        if self.popen.stdin:
            self.popen.stdin.close()
        return self.popen.wait(seconds)

    def kill(self) -> None:
        self.popen.kill()
        self.wait()


def wait_for(what: str, probe: Callable[[], T | None], seconds: float = PATIENCE, every: float = 0.1) -> T:
    """Returns the first true result of `probe`. A network error counts as "not yet"."""
    deadline, last = time.monotonic() + seconds, ""
    while True:
        try:
            if result := probe():
                return result
        except OSError as error:
            last = f" (last error: {error!r})"
        if time.monotonic() > deadline:
            raise AssertionError(f"waited {seconds:.0f} s for {what}{last}")
        time.sleep(every)


def unique(name: str) -> str:
    return f"{name}-{next(_serial)}"


def note(figure: str) -> None:
    """Prints a figure at the end of the run. Times are reported this way, not asserted: the machine may be busy."""
    NOTES.append(figure)
