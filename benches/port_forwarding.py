"""A port-forward's speed and memory. benches/port-forward runs this in the cluster suite's namespaces."""

import argparse
import contextlib
import socket
import socketserver
import statistics
import struct
import time
import zlib
from pathlib import Path

from harness import Flavor, Kubectl, Mode, Proxy, cluster
from harness.api import tls_context
from harness.forwarding import PodServer, forwarded
from harness.process import APILB

MIB = 2**20
BULK_MIB = 200
ROUND_TRIPS = 1000
IDLE = 200
UNITS = ("MiB/s down", "MiB/s up", "µs a round trip")


class Serve(socketserver.StreamRequestHandler):
    """`d` asks for a download, and `u` comes before an upload. Each is then echoed, as any other byte is."""

    disable_nagle_algorithm = True

    def handle(self) -> None:
        while command := self.rfile.read(1):
            for _ in range(BULK_MIB if command in b"du" else 0):
                if command == b"d":
                    self.wfile.write(bytes(MIB))
                else:
                    self.rfile.read(MIB)
            self.wfile.write(command)


def speeds(proxy: Proxy, server: PodServer, flavor: Flavor) -> list[float]:
    with (
        forwarded(Kubectl(proxy.address, flavor=flavor), server) as (_, port),
        socket.create_connection(("127.0.0.1", port)) as conn,
    ):
        conn.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        reader = conn.makefile("rb")

        def seconds(command: bytes) -> float:
            began = time.monotonic()
            conn.sendall(command)
            for _ in range(BULK_MIB if command in b"du" else 0):
                if command == b"d":
                    reader.read(MIB)
                else:
                    conn.sendall(bytes(MIB))
            assert reader.read(1) == command
            return time.monotonic() - began

        round_trip = statistics.median(seconds(b"x") for _ in range(ROUND_TRIPS))
        return [BULK_MIB / seconds(b"d"), BULK_MIB / seconds(b"u"), round_trip * 1e6]


def idle_session(proxy: Proxy, server: PodServer) -> socket.socket:
    """A SPDY session with one quiet connection. So many kubectls would not fit in memory."""
    conn = tls_context("alice").wrap_socket(
        socket.create_connection(("127.0.0.1", proxy.port)), server_hostname="127.0.0.1"
    )
    conn.sendall(
        b"POST /api/v1/namespaces/default/pods/box/portforward HTTP/1.1\r\nHost: api\r\nConnection: Upgrade\r\n"
        b"Upgrade: SPDY/3.1\r\nX-Stream-Protocol-Version: portforward.k8s.io\r\n\r\n"
    )
    assert conn.recv(4096).startswith(b"HTTP/1.1 101")
    deflate = zlib.compressobj()
    for stream, kind in ((1, "error"), (3, "data")):
        texts = ("streamtype", kind, "port", str(server.port), "requestid", "0")
        block = struct.pack(">I", 3) + b"".join(struct.pack(">I", len(text)) + text.encode() for text in texts)
        payload = struct.pack(">I6x", stream) + deflate.compress(block) + deflate.flush(zlib.Z_SYNC_FLUSH)
        conn.sendall(struct.pack(">II", 0x80030001, len(payload)) + payload)
    conn.sendall(struct.pack(">II", 3, 1) + b"x")
    received = b""
    while not received.endswith(b"\1x"):
        received += (piece := conn.recv(4096))
        assert piece
    return conn


def idle_kib(proxy: Proxy, server: PodServer) -> float:
    def resident_kib() -> int:
        time.sleep(1)
        return int(Path(f"/proc/{proxy.status()['pid']}/status").read_text().split("RssAnon:")[1].split()[0])

    with contextlib.ExitStack() as sessions:
        sizes = []
        for count in (IDLE // 10, IDLE):
            for _ in range(count):
                sessions.enter_context(idle_session(proxy, server))
            sizes.append(resident_kib())
        return (sizes[1] - sizes[0]) / IDLE


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("others", nargs="*", type=Path)
    args = parser.parse_args()
    binaries, backends = [Path(APILB), *args.others], [cluster().apiservers[0].address]
    print("| Protocol | Unit |", " | ".join(binary.name for binary in binaries), "|")
    print("|---|---|" + "---:|" * len(binaries))
    with contextlib.ExitStack() as stack:
        server = stack.enter_context(PodServer(Serve))
        proxies = [stack.enter_context(Proxy(Mode.TERMINATE, backends, binary=binary)) for binary in binaries]
        print("| spdy | KiB when idle |", " | ".join(f"{idle_kib(proxy, server):.0f}" for proxy in proxies), "|")
        for flavor in (Flavor.WEBSOCKET, Flavor.SPDY):
            rounds = [[speeds(proxy, server, flavor) for proxy in proxies] for _ in range(args.rounds)]
            for at, unit in enumerate(UNITS):
                medians = [statistics.median(figures[at] for figures in trials) for trials in zip(*rounds)]
                print(
                    f"| {flavor.value} | {unit} |", " | ".join(f"{median:.0f}" for median in medians), "|", flush=True
                )


main()
