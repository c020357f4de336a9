"""HTTP/1.1 clients of the Kubernetes API that never retry, so that every failure shows."""

import contextlib
import enum
import functools
import http.client
import json
import select
import socket
import ssl
import threading
import time
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from .pki import CA, PKI, TOKEN
from .process import PATIENCE

NETWORK_ERRORS = (OSError, http.client.HTTPException)
CLEAN_END = "the response ended"


@functools.cache
def tls_context(user: str | None) -> ssl.SSLContext:
    context = ssl.create_default_context(cafile=CA)
    if user not in (None, "token"):
        context.load_cert_chain(PKI / f"{user}.crt", PKI / f"{user}.key")
    return context


class Api:
    """One kept-alive connection. `user` is "token", the name of a certificate, or None for anonymous."""

    def __init__(self, address: str, user: str | None = "admin", timeout: float | None = PATIENCE) -> None:
        self.user = user
        self.connection = http.client.HTTPSConnection(address, context=tls_context(user), timeout=timeout)
        self.headers = {"Authorization": f"Bearer {TOKEN}"} if user == "token" else {}

    def __del__(self) -> None:
        self.connection.close()

    def call(
        self, method: str, path: str, body: object = None, headers: Mapping[str, str] | None = None
    ) -> tuple[int, bytes]:
        if self.connection.sock and select.select([self.connection.sock], [], [], 0)[0]:
            self.connection.close()  # It was closed while idle, and any client dials again.
        kind = "application/merge-patch+json" if method == "PATCH" else "application/json"
        payload = None if body is None else json.dumps(body)
        try:
            self.connection.request(method, path, payload, {"Content-Type": kind, **self.headers, **(headers or {})})
            response = self.connection.getresponse()
            return response.status, response.read()
        except NETWORK_ERRORS:
            self.connection.close()
            raise

    def json(self, method: str, path: str, body: object = None) -> Any:
        """The answer to a request that must succeed."""
        status, answer = self.call(method, path, body)
        assert 200 <= status < 300, f"{method} {path}: {status} {answer[:500]!r}"
        return json.loads(answer)


class Event(NamedTuple):
    type: str
    name: str
    version: int


class Encoding(enum.Enum):
    JSON = "application/json"
    TABLE = "application/json;as=Table;v=v1;g=meta.k8s.io"
    PROTOBUF = "application/vnd.kubernetes.protobuf"


class Watch:
    """One watch response, read in the background and never opened again. `ended` says why it is over."""

    def __init__(self, address: str, target: str, encoding: Encoding = Encoding.JSON, user: str = "token") -> None:
        self.description = f"{encoding.name} watch of {target} as {user}"
        self.events: list[Event] = []
        self.ended: str | None = None
        self.ended_at = 0.0
        self._api = Api(address, user)
        self._api.connection.request("GET", target, headers={"Accept": encoding.value, **self._api.headers})
        self._socket = self._api.connection.sock
        response = self._api.connection.getresponse()
        assert response.status == 200, f"{self.description}: {response.status} {response.read()!r}"
        self._socket.settimeout(None)
        self._reader = threading.Thread(target=self._read, args=(response, encoding), daemon=True)
        self._reader.start()

    def saw(self, name: str) -> bool:
        return any(event.name == name for event in self.events)

    def close(self) -> None:
        with contextlib.suppress(OSError):
            socket.socket.shutdown(self._socket, socket.SHUT_RDWR)  # Below TLS, which the reader is using.
        self._reader.join()
        self._api.connection.close()

    def _read(self, response: http.client.HTTPResponse, encoding: Encoding) -> None:
        try:
            for event in _protobuf_events(response) if encoding is Encoding.PROTOBUF else _json_events(response):
                self.events.append(event)
            ended = CLEAN_END
        except (*NETWORK_ERRORS, ValueError, LookupError) as error:
            ended = repr(error)
        self.ended_at, self.ended = time.monotonic(), ended


def _json_events(response: http.client.HTTPResponse) -> Iterator[Event]:
    for line in response:
        event = json.loads(line)
        item = event["object"]
        if event["type"] == "ERROR":
            raise ValueError(f"ERROR event: {item}")
        metadata = item["rows"][0]["object"]["metadata"] if item.get("rows") else item["metadata"]
        yield Event(event["type"], metadata.get("name", ""), int(metadata["resourceVersion"]))


def _protobuf_events(response: http.client.HTTPResponse) -> Iterator[Event]:
    while length := response.read(4):
        event = _fields(response.read(int.from_bytes(length, "big")))
        item = _fields(_fields(event[2])[1].removeprefix(b"k8s\0"))[2]
        if event[1] == b"ERROR":
            raise ValueError(f"ERROR event: {item!r}")
        metadata = _fields(_fields(item)[1])
        yield Event(event[1].decode(), metadata[1].decode(), int(metadata[6]))


def _fields(message: bytes) -> dict[int, bytes]:
    """A protobuf message's length-delimited fields, by number. Kubernetes' only other kind is the varint."""
    fields, at = {}, 0
    while at < len(message):
        key, at = _varint(message, at)
        value, at = _varint(message, at)
        if key & 7 == 2:
            fields[key >> 3] = message[at : at + value]
            at += value
    return fields


def _varint(message: bytes, at: int) -> tuple[int, int]:
    value = shift = 0
    while message[at] & 0x80:
        value |= (message[at] & 0x7F) << shift
        at, shift = at + 1, shift + 7
    return value | message[at] << shift, at + 1
