"""A server on a port of the pod `box`, and connections to it through `kubectl port-forward`."""

import contextlib
import hashlib
import os
import re
import socket
import socketserver
import threading
import time
from collections.abc import Iterator

from .kubectl import Kubectl
from .process import PATIENCE, Process, wait_for
from .proxy import free_port


class PodServer(socketserver.ThreadingTCPServer):
    """The pod shares our network, so a port of ours is one of its own."""

    daemon_threads = True
    request_queue_size = 128

    def __init__(self, handler: type[socketserver.BaseRequestHandler]) -> None:
        self.port = free_port()
        super().__init__(("127.0.0.1", self.port), handler)
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def __exit__(self, *_: object) -> None:
        self.shutdown()
        self.server_close()


@contextlib.contextmanager
def forwarded(kubectl: Kubectl, server: PodServer) -> Iterator[tuple[Process, int]]:
    """kubectl, and its local port."""
    with kubectl.start("port-forward", "--address=127.0.0.1", "box", f":{server.port}") as process:
        yield process, int(wait_for("a local port", lambda: re.search(r"127\.0\.0\.1:(\d+)", process.output()))[1])


class Checksums(contextlib.ExitStack):
    """Connections through one port-forward, 20 at a time. Each sends random bytes, and must get their digest back."""

    SIZE = 64 * 1024

    class Digest(socketserver.StreamRequestHandler):
        def handle(self) -> None:
            self.wfile.write(hashlib.sha256(self.rfile.read(Checksums.SIZE)).digest())

    def __init__(self, kubectl: Kubectl) -> None:
        super().__init__()
        self.kubectl, self._port = self.enter_context(forwarded(kubectl, self.enter_context(PodServer(self.Digest))))
        self.results: list[bool] = []
        self._stop = threading.Event()
        self._threads = [threading.Thread(target=self._repeat, daemon=True) for _ in range(20)]
        self.callback(self.finish)
        for thread in self._threads:
            thread.start()

    def finish(self) -> None:
        self._stop.set()
        for thread in self._threads:
            thread.join()

    def _repeat(self) -> None:
        while not self._stop.is_set():
            sent, answer = os.urandom(self.SIZE), b""
            with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", self._port), PATIENCE) as conn:
                conn.sendall(sent[:1000])
                # So that connections are open at every moment of a restart.
                time.sleep(1)
                conn.sendall(sent[1000:])
                answer = conn.makefile("rb").read(32)
            self.results.append(answer == hashlib.sha256(sent).digest())
            self._stop.wait(0 if answer else 1)
