"""Bursts of lists on a healthy cluster, which protection must not slow. benches/flooding.py runs them."""

import asyncio
import enum
import multiprocessing
import time
from concurrent.futures import ThreadPoolExecutor

from harness import Api, cluster, etcd

# Seconds each way, for an etcd that is 150 ms away.
ETCD_DELAY = 0.075
FAR_ETCD_PORT = 2479


class Burst(enum.Enum):
    # A controller starts, and lists each kind once.
    KINDS = "kinds"
    # 150 replicas start, and each lists one page of the same kind.
    REPLICAS = "replicas"
    # As KINDS, with an etcd that is far away.
    FAR = "far"

    def paths(self, page: str) -> list[str]:
        if self is Burst.REPLICAS:
            return [page] * 150
        api = cluster().apiservers[0].api()
        groups = api.json("GET", "/apis")["groups"]
        versions = [f"/apis/{group['preferredVersion']['groupVersion']}" for group in groups]
        return [
            f"{version}/{kind['name']}?limit=5"
            for version in ["/api/v1", *versions]
            for kind in api.json("GET", version)["resources"]
            if "watch" in kind["verbs"]
        ]


def send(address: str, paths: list[str]) -> tuple[float, int]:
    """The seconds that all lists took, on connections that were open already, and how many got no 200."""
    connections = [Api(address, "alice") for _ in paths]
    for api in connections:
        api.call("GET", "/version")
    time.sleep(2)
    with ThreadPoolExecutor(len(paths)) as pool:
        began = time.monotonic()
        statuses = list(pool.map(lambda api, path: api.call("GET", path)[0], connections, paths))
        return time.monotonic() - began, len(paths) - statuses.count(200)


def move_etcd_away() -> None:
    """Apiservers that start from now on reach etcd through a slow relay, which ends with this process."""
    multiprocessing.get_context("fork").Process(target=lambda: asyncio.run(relay(etcd.ADDRESS)), daemon=True).start()
    etcd.ADDRESS = f"127.0.0.1:{FAR_ETCD_PORT}"


async def relay(target: str) -> None:
    async def pump(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        loop = asyncio.get_running_loop()
        try:
            while data := await reader.read(1 << 20):
                loop.call_later(ETCD_DELAY, writer.write, data)
        finally:
            loop.call_later(ETCD_DELAY, writer.close)

    async def serve(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        host, port = target.split(":")
        far_reader, far_writer = await asyncio.open_connection(host, port)
        await asyncio.gather(pump(reader, far_writer), pump(far_reader, writer), return_exceptions=True)

    await (await asyncio.start_server(serve, "127.0.0.1", FAR_ETCD_PORT)).serve_forever()
