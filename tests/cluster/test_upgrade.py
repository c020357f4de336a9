"""A proxy further out may put `close` before `Upgrade` in `Connection`. At the kubelet, that breaks every exec."""

import http.client
import socket
import unittest

from harness import Mode, cluster
from harness.api import tls_context
from harness.process import PATIENCE

EXEC = "/api/v1/namespaces/default/pods/box/exec?command=echo&command=upgraded&stdout=true"
SPDY = ("POST", "Upgrade: SPDY/3.1", "X-Stream-Protocol-Version: v4.channel.k8s.io", "Content-Length: 0")
WEBSOCKET = (
    "GET",
    "Upgrade: websocket",
    "Sec-WebSocket-Version: 13",
    "Sec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==",
    "Sec-WebSocket-Protocol: v4.channel.k8s.io",
)
SPELLINGS = (
    ["Connection: close", "Connection: Upgrade"],
    ["Connection: close, Upgrade"],
    ["connection: keep-alive,UPGRADE"],
)


def messages(stream):
    """A WebSocket's messages up to its close. These are short enough for a length of one byte."""
    while (head := stream.read(2))[:1] == b"\x82":
        yield stream.read(head[1])


class ConnectionHeader(unittest.TestCase):
    def upgrade(self, address, protocol, connection):
        """The status, the headers, and the stream after them."""
        host, port = address.split(":")
        plain = socket.create_connection((host, int(port)), PATIENCE)
        tls = self.enterContext(tls_context("alice").wrap_socket(plain, server_hostname=host))
        method, *headers = protocol
        tls.sendall(
            "\r\n".join([f"{method} {EXEC} HTTP/1.1", f"Host: {address}", *connection, *headers, "\r\n"]).encode()
        )
        stream = self.enterContext(tls.makefile("rb"))
        return int(stream.readline().split()[1]), http.client.parse_headers(stream), stream

    def test_it_fails_without_apilb(self):
        status, _, stream = self.upgrade(cluster().apiservers[0].address, SPDY, SPELLINGS[0])
        self.assertEqual(status, 400)
        self.assertIn(b"missing upgrade headers", stream.read1())

    def test_spdy_upgrades(self):
        for connection in SPELLINGS:
            with self.subTest(connection):
                status, headers, _ = self.upgrade(cluster().proxies[Mode.TERMINATE].address, SPDY, connection)
                self.assertEqual(
                    (status, headers.get_all("Connection"), headers["Upgrade"]), (101, ["Upgrade"], "SPDY/3.1")
                )

    def test_websocket_runs_the_command(self):
        for connection in SPELLINGS:
            with self.subTest(connection):
                status, headers, stream = self.upgrade(cluster().proxies[Mode.TERMINATE].address, WEBSOCKET, connection)
                self.assertEqual((status, headers.get_all("Connection")), (101, ["Upgrade"]))
                self.assertIn(b"\x01upgraded\n", list(messages(stream)))
