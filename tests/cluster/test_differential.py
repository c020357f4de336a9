"""The same client does the same thing directly and through a terminating apilb, and the outcomes agree."""

import base64
import contextlib
import dataclasses
import gzip
import itertools
import json
import re
import ssl
import time
import unittest
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

from harness import CA, PKI, WORK, Api, Apiserver, Kubectl, Mode, Proxy, cluster, free_port, note, wait_for
from harness.cluster import DEFAULT
from harness.forge import CN, ORG, attribute, authority, is_ca, issue
from harness.pki import TOKEN
from harness.process import unique
from harness.wire import NAME, Http1, Http2, Request, Response, Tls

MAPS = f"{DEFAULT}/configmaps"
SMALL, LARGE = f"{MAPS}/differential", f"{MAPS}/differential-large"
CREATE = f"{MAPS}?dryRun=All"
POD = f"{DEFAULT}/pods/box"
PROXIED = f"{DEFAULT}/services/http:web:http/proxy"
WEBHOOKS = "/apis/admissionregistration.k8s.io/v1/validatingwebhookconfigurations"
BINDINGS = "/apis/rbac.authorization.k8s.io/v1/namespaces/kube-system/rolebindings"
REVIEW = "/apis/authentication.k8s.io/v1/selfsubjectreviews"
# How long a new client CA may take through apilb, once it works directly.
NEW_CA_SECONDS = 10
JSON = ("Content-Type", "application/json")
PROTOBUF = "application/vnd.kubernetes.protobuf"
NEW = b'{"metadata": {"name": "new"}}'
WEBSOCKET = [
    ("Connection", "Upgrade"),
    ("Upgrade", "websocket"),
    ("Sec-WebSocket-Version", "13"),
    ("Sec-WebSocket-Key", "AAAAAAAAAAAAAAAAAAAAAA=="),
]
SPDY = [("Connection", "Upgrade"), ("Upgrade", "SPDY/3.1")]
TLS12 = ssl.TLSVersion.TLSv1_2
CHANNEL = "v4.channel.k8s.io"
FRAMING = {"connection", "content-length", "transfer-encoding"}
VOLATILE_HEADERS = {"audit-id", "date", "expires", "last-modified"}
VOLATILE_TEXT = re.compile(rb'(?<="uid":")[^"]+|(?<="resourceVersion":")\d+|\d{4}-\d\d-\d\dT[\d:.]+Z|"\d+[sm]\w*"')
PLAIN_BOOKMARK = re.compile(rb'{"type":"BOOKMARK".*"metadata":{"resourceVersion":""}}}\n')


@dataclasses.dataclass(frozen=True)
class Credential:
    files: tuple | None = None
    headers: tuple = ()
    tls: Tls = Tls()


def certificate(name):
    return Credential((PKI / f"{name}.crt", PKI / f"{name}.key"))


def bearer(token, files=None):
    return Credential(files, (("Authorization", f"Bearer {token}"),))


def get(target, *headers):
    return Request("GET", target, headers)


def post(body=NEW, *headers, target=CREATE, **how):
    return Request("POST", target, headers or [JSON], body, **how)


def raw(*lines, body=b""):
    return "\r\n".join([*lines, "", ""]).encode("latin-1") + body


def credentials():
    ca, dev, zed = authority("ca"), attribute(ORG, "dev"), attribute(CN, "zed")
    expired, alice = issue(ca, dev, zed, years=(2000, 2001)).files(), certificate("alice").files
    yield "none", Credential()
    for name in ("admin", "alice", "v1cert", "kubelet"):
        yield name, certificate(name)
    yield "a user with no rights", Credential(issue(ca, zed).files())
    yield "a token", bearer(TOKEN)
    yield "a service account's token", bearer(service_account_token)
    yield "a wrong token", bearer("wrong")
    yield "a long wrong token", bearer("x" * 30_000)
    yield "a password", Credential(None, (("Authorization", "Basic YTpi"),))
    yield "a certificate and a wrong token", bearer("wrong", alice)
    yield "an expired certificate and a token", bearer(TOKEN, expired)
    yield "impersonation", Credential(alice, (("Impersonate-User", "a"), ("Impersonate-Extra-B%2Fc", "d")))
    yield "impersonating nobody", Credential(alice, (("Impersonate-User", "system:anonymous"),))
    yield "a group without a user", Credential(alice, (("Impersonate-Group", "a"),))
    yield "claimed headers", Credential(None, (("X-Remote-User", "admin"), ("X-Remote-Group", "system:masters")))


def handshakes():
    ca, user = authority("ca"), (attribute(ORG, "dev"), attribute(CN, "zed"))
    offers = [
        *(Tls(sni=name) for name in (None, NAME.upper(), "a_b.test", "a" * 63)),
        *(Tls(alpn=names.split()) for names in ("", "http/1.0 http/1.1", "spdy/3 http/1.1", "nonsense", "http/1.0")),
        *(Tls(curve=curve) for curve in ("prime256v1", "secp384r1")),
        *(Tls(version=TLS12, ciphers=f"ECDHE-RSA-{cipher}") for cipher in ("AES128-GCM-SHA256", "CHACHA20-POLY1305")),
    ]
    for offer in offers:
        yield str(offer), dataclasses.replace(certificate("alice"), tls=offer)
    for kind in ("ed25519", "P-521"):
        yield f"a key of kind {kind}", Credential(issue(ca, *user, kind=kind).files())
    yield "1,000 groups", Credential(issue(ca, *(attribute(ORG, f"group-{n}") for n in range(1000)), *user).files())


def handshakes_refused_by_apilb_alone():
    """The apiserver takes these. docs/troubleshooting.md lists them."""
    for offer in (Tls(sni="-a.test"), Tls(sni="a.1"), Tls(curve="secp521r1"), Tls(None, TLS12, "ECDHE-RSA-AES128-SHA")):
        yield Credential(tls=offer)
    yield Credential(issue(authority("ca"), attribute(CN, "zed"), kind="rsa1024").files())


def bad_certificates():
    ca, zed = authority("ca"), attribute(CN, "zed")
    expired = issue(ca, zed, years=(2000, 2001)).files()
    yield "expired", Credential(expired)
    yield "not yet valid", Credential(issue(ca, zed, years=(2199, 2200)).files())
    yield "self-signed", Credential(issue(None, zed).files())
    yield "with no name", Credential(issue(ca, attribute(ORG, "dev")).files())
    yield "expired, with a wrong token", bearer("wrong", expired)


def verbs():
    for method in ("GET", "HEAD", "OPTIONS", "TRACE", "PURGE", "get", "POST", "PUT", "PATCH"):
        for target in ("/version", f"{SMALL}?dryRun=All"):
            yield Request(method, target)
    yield post()
    yield post(b'{"metadata": {"name": "differential"}}')
    yield post(b'{"metadata": {"name": "new"}, "unknown": 1, "other": 2}')  # Draws two Warning headers.
    yield Request(
        "PUT", f"{SMALL}?dryRun=All", [JSON], b'{"metadata": {"name": "differential", "resourceVersion": "1"}}'
    )
    for kind, body in {
        "merge-patch+json": b'{"data": {"c": "d"}}',
        "json-patch+json": b"[]",
        "nonsense": b"{}",
    }.items():
        yield Request("PATCH", f"{SMALL}?dryRun=All", [("Content-Type", f"application/{kind}")], body)
    yield Request("DELETE", SMALL, [JSON], b'{"dryRun": ["All"]}')
    yield Request("DELETE", f"{MAPS}?dryRun=All&labelSelector=differential")


def paths():
    targets = [
        "/", "/api", "/apis/", "/readyz", "/livez?verbose", "/nothing", "/openapi/v3/api/v1?hash=stale", "/logs/",
        "//api", "/api//v1", "/api/./v1", "/api/v1/../v1", "/../version", "/version/", "/VERSION", "/%76ersion",
        "/api%2Fv1", "/version;a=b", "/version?", "/version??", "/version?%zz", "/version?a=b;c", "/%00", "/%ff",
        f"{MAPS}/missing", f"{MAPS}/a%20b", f"{MAPS}/a+b", f"{MAPS}/a:b@c", f"{MAPS}/[a]", f"{MAPS}/%2e%2e",
        f"{MAPS}?labelSelector=differential", f"{MAPS}?labelSelector=a+in+(b,c),!d", f"{MAPS}?limit=x",
        f"{MAPS}?fieldSelector=metadata.name%3Ddifferential", f"{MAPS}?continue=x", f"{SMALL}?pretty=true",
        f"{MAPS}?labelSelector=a%20in%20({'b,' * 20_000}c)", f"{POD}/log?tailLines=0", f"{POD}/log?container=missing",
        f"{POD}/exec?command=true", PROXIED, f"{PROXIED}/", f"{PROXIED}/missing", f"{PROXIED}//index.html",
        f"{DEFAULT}/services/missing/proxy/", "/api/v1/nodes/localhost/proxy/healthz",
    ]  # fmt: skip
    return map(get, targets)


def unescaped_paths():
    """What curl sends when its user does not escape."""
    for text in ("\\", "^", "{", "|", "\xc3\xa9"):
        yield get(f"{MAPS}/a{text}b")
        yield get(f"{MAPS}?labelSelector=a{text}1")


def encodings():
    table, discovery = "as=Table;v=v1;g=meta.k8s.io", "as=APIGroupDiscoveryList;v=v2;g=apidiscovery.k8s.io"
    for accept in (PROTOBUF, "application/yaml", f"application/json;{table}", "application/cbor", "text/html", ""):
        yield get(SMALL, ("Accept", accept))
    for coding in ("gzip", "identity", "br, gzip;q=0.5"):
        yield get(LARGE, ("Accept-Encoding", coding))
    yield get("/api", ("Accept", f"application/json;{discovery}"))
    yield get("/openapi/v3/version", ("If-None-Match", "*"))
    yield get("/openapi/v3/version", ("Range", "bytes=0-9"))
    yield Request("HEAD", "/openapi/v3/version")
    yield Request("HEAD", f"{PROXIED}/")
    yield post(b"metadata: {name: new}", ("Content-Type", "application/yaml"))
    yield post(b"k8s\0\x0a\x0f\x0a\x02v1\x12\x09ConfigMap\x12\x07\x0a\x05\x0a\x03new", ("Content-Type", PROTOBUF))
    yield post(gzip.compress(NEW, mtime=0), JSON, ("Content-Encoding", "gzip"))


def bodies():
    for streamed in (False, True):
        for body in (b"", NEW, b"{", NEW + b" " * 2_000_000):
            yield post(body, streamed=streamed)
        yield Request("GET", SMALL, (), b"ignored", streamed)
    yield post(NEW, JSON, ("Trailer", "X-Sum"), streamed=True, trailers=[("X-Sum", "1")])
    yield post(NEW, streamed=True, trailers=[("X-Sum", "1")])
    yield post(NEW, JSON, ("Expect", "100-continue"))


def headers():
    odd = [
        [("X-A", "")], [("X-A", "\xe9\xff")], [("X-A", "a\tb")], [("X_a.b!", "c")], [("X-A", "a" * 900_000)],
        [(f"X-{number}", "a") for number in range(2000)], [("Cookie", "a=b"), ("Cookie", "c=d")],
        [("Accept", "text/html"), ("Accept", "application/json")], [("User-Agent", "\xe9")], [("TE", "trailers")],
        [("X-Forwarded-For", "nonsense")], [("Proxy-Authorization", "Basic YTpi")], [("Content-Length", "0")],
        [("Content-Length", "00")], [("Trailer", "Content-Length")], [("Expect", "100-continue")],
        [("Origin", "https://a.test")], [("Audit-ID", "mine")], [("Max-Forwards", "0")],
    ]  # fmt: skip
    yield from (get(SMALL, *fields) for fields in odd)
    for host in (f"{NAME}:6443", NAME.upper(), f"{NAME}.", f"{NAME}:", "[::1]:6443", "a_b", "other.test"):
        yield Request("GET", SMALL, authority=host)


def watches():
    watch = f"{MAPS}?labelSelector=differential&timeoutSeconds=1&watch"
    initial = "sendInitialEvents=true&resourceVersionMatch=NotOlderThan"
    for rest in ("=true", "", "=false", "=1&resourceVersion=0", "=1&resourceVersion=x", f"=1&{initial}",
                 f"=1&{initial}&allowWatchBookmarks=true", "=1&sendInitialEvents=true", "=1&resourceVersion=1",
                 f"=1&resourceVersion={version}", f"=1&resourceVersion={version}&allowWatchBookmarks=false",
                 "=1&resourceVersion=99999999999999999999", "=1&resourceVersion=-1"):  # fmt: skip
        yield get(watch + rest)
    for accept in (PROTOBUF, "application/json;as=Table;v=v1;g=meta.k8s.io", "application/yaml"):
        yield get(f"{watch}=1", ("Accept", accept))
    yield get(f"{watch}=1&pretty=true")
    yield get(f"{watch}=1&resourceVersion={version}&pretty=true")
    yield get(f"{watch}=1", ("Accept-Encoding", "gzip"))
    yield get("/api/v1/watch/namespaces/default/configmaps/differential?timeoutSeconds=1")
    yield get("/api/v1/missing?watch=1")


def upgrades():
    run = f"{POD}/exec?command=true&stdout=true"
    token = base64.urlsafe_b64encode(TOKEN.encode()).decode().rstrip("=")
    for offer in (
        CHANNEL,
        "v5.channel.k8s.io",
        "v9.nonsense",
        f"base64url.bearer.authorization.k8s.io.{token}, {CHANNEL}",
    ):
        yield get(run, *WEBSOCKET, ("Sec-WebSocket-Protocol", offer))
    for offers in ([CHANNEL], ["v9.nonsense", CHANNEL], ["v9.nonsense"], []):
        yield Request("POST", run, [*SPDY, *(("X-Stream-Protocol-Version", offer) for offer in offers)], b"")
    yield get(run, *WEBSOCKET[:2])
    yield get(f"{DEFAULT}/pods/missing/exec?command=true&stdout=true", *WEBSOCKET)
    yield Request("POST", f"{POD}/portforward", [*SPDY, ("X-Stream-Protocol-Version", "portforward.k8s.io")], b"")
    yield get(f"{MAPS}?watch=1", *WEBSOCKET, ("Origin", f"https://{NAME}"))
    yield get(f"{POD}/log", *WEBSOCKET, ("Origin", f"https://{NAME}"))
    yield get(SMALL, *WEBSOCKET)
    yield get(SMALL, ("Connection", "Upgrade, HTTP2-Settings"), ("Upgrade", "h2c"), ("HTTP2-Settings", ""))
    yield get(SMALL, ("Connection", "Upgrade"))
    yield get(SMALL, ("Upgrade", "websocket"))
    yield post(NEW, JSON, *SPDY)


def odd_http1():
    line, host, token = f"GET {SMALL} HTTP/1.1", f"Host: {NAME}", f"Authorization: Bearer {TOKEN}"
    create = (f"POST {CREATE} HTTP/1.1", host, token, "Content-Type: application/json")
    chunked, length = "Transfer-Encoding: chunked", f"Content-Length: {len(NEW)}"
    chunks = b"%x\r\n%s\r\n0\r\n\r\n" % (len(NEW), NEW)
    yield raw(f"GET {SMALL} HTTP/1.0", token)
    yield raw(f"GET {SMALL} HTTP/1.0", token, "Connection: keep-alive")
    yield raw(f"GET {LARGE} HTTP/1.0", token, "Connection: keep-alive")
    yield raw(f"GET https://{NAME}{SMALL} HTTP/1.1", host, token)
    yield raw(f"GET http://other.test{SMALL} HTTP/1.1", host, token)
    yield raw("OPTIONS * HTTP/1.1", host)
    yield raw(line, host, token, "Connection: close")
    yield raw(line, host, token, "Connection: keep-alive", "Keep-Alive: timeout=5")
    yield raw(line, host, token, "TE: gzip")
    yield raw(line, host, token, "X-A:  padded  ")
    yield raw(line, "Host:", token)
    yield raw(line, host, token) + raw("GET /nothing HTTP/1.1", host, token)
    yield raw(line, host, token).replace(b"\r", b"")
    yield raw(*create, length, length, body=NEW)
    yield raw(*create, "Transfer-Encoding: CHUNKED", body=chunks)
    yield raw(*create, chunked, body=chunks.replace(b"\r\n", b";a=b\r\n", 1))


def odd_http2():
    """What other proxies send when they translate from HTTP/1.1."""
    yield Request("GET", SMALL, scheme="http")
    yield Request("GET", SMALL, authority="")
    yield Request("GET", SMALL, [("Host", NAME)], authority="")
    yield Request("GET", SMALL, [("Host", "other.test")])
    yield Request("GET", SMALL, [("X-A", " padded ")])
    yield Request("OPTIONS", "*")


def malformed_http1():
    line, host, token = f"GET {SMALL} HTTP/1.1", f"Host: {NAME}", f"Authorization: Bearer {TOKEN}"
    create = (f"POST {CREATE} HTTP/1.1", host, token, "Content-Type: application/json")
    for first in ("nonsense", "GET /version", "GET /version HTTP/3.0", "GET /a b HTTP/1.1",
                  "GET /\x01 HTTP/1.1", "G(T / HTTP/1.1", f"CONNECT {NAME}:443 HTTP/1.1"):  # fmt: skip
        yield raw(first, host, token)
    for field in (host, "X-A : b", "no colon", "X-A: \0", "X-A: a\rb", "X-A: " + "a" * 1_200_000):
        yield raw(line, host, token, field)
    yield raw(line, "Host: a b", token)
    yield raw(line, "Host: a@b", token)
    for fields in (["Content-Length: -1"], ["Content-Length: +29"], ["Content-Length: 29", "Content-Length: 28"],
                   ["Transfer-Encoding: gzip"], ["Transfer-Encoding: chunked"]):  # fmt: skip
        yield raw(*create, *fields, body=NEW + b"\r\n")


def refused_by_go_alone():
    """hyper parses these, so apilb has to refuse them itself."""
    host, token = f"Host: {NAME}", f"Authorization: Bearer {TOKEN}"
    yield raw("GET version HTTP/1.1", host, token)
    yield raw(f"GET {SMALL} HTTP/1.1", host, token, "Expect: nonsense")
    create = (f"POST {CREATE} HTTP/1.1", host, token, "Content-Type: application/json")
    yield raw(*create, "Transfer-Encoding: gzip, chunked", body=b"%x\r\n%s\r\n0\r\n\r\n" % (len(NEW), NEW))


def bad_escapes():
    return [get("/%zz"), get("/a%"), get("/a%2"), post(target="/%zz")]


def refused_by_apilb_alone():
    """The apiserver takes these. docs/troubleshooting.md lists them."""
    for target in ("/version?a<1", "/version?a>1", '/version?a"', "/version?\xe9", "/version?a=" + "b" * 66_000):
        yield raw(f"GET {target} HTTP/1.1", f"Host: {NAME}")
    yield raw("GET /version HTTP/1.2", f"Host: {NAME}")
    yield raw("GET /version HTTP/1.1", f"Host: {NAME}", "X-A: a", " folded")
    yield raw("GET /version HTTP/1.1", "Host: a%41")


def malformed_http2():
    for target in ("", "version", "/a\x01"):
        yield get(target)
    for field in (("Connection", "close"), ("Transfer-Encoding", "chunked"), ("TE", "gzip"), ("X A", "b"),
                  ("X-A", "a\nb"), (":path", "/"), ("Upgrade", "websocket")):  # fmt: skip
        yield get(SMALL, field)
    yield Request("GET", SMALL, scheme="")
    yield get(f"https://{NAME}/%zz")
    for length in ("1", "100"):
        yield post(NEW, JSON, ("Content-Length", length), streamed=True)


def outcome(address, client, credential, request):
    if isinstance(request, Request):
        request = dataclasses.replace(request, headers=[*credential.headers, *request.headers])
    try:
        with client(address, credential.files, credential.tls) as connection:
            response = connection.send(request)
            reusable = response.status != 101 and connection.reusable()
    except (ssl.SSLError, ConnectionResetError, BrokenPipeError):
        response, reusable = Response(), False
    fields = {}
    for name, value in response.headers:
        if name not in FRAMING:
            fields.setdefault(name, []).append("" if name in VOLATILE_HEADERS else value)
    body = gzip.decompress(response.body) if fields.get("content-encoding") == ["gzip"] else response.body
    if fields.get("content-type") == ["application/cbor"]:
        body = bytes(sorted(body))  # The apiserver shuffles the keys.
    body = VOLATILE_TEXT.sub(b"", body)
    if "allowWatchBookmarks=true" in getattr(request, "target", ""):
        body = PLAIN_BOOKMARK.sub(b"", body)  # The apiserver sends these when it likes.
    # A gateway error would blame the apiserver, and clients send the request again.
    refused = response.status is None or response.status >= 400 and response.status not in (502, 503, 504)
    seen = {"status": response.status, "refused": refused, "complete": response.complete, "reusable": reusable}
    return {**seen, "body": body, **fields}


def setUpModule():
    global service_account_token, version
    api = cluster().apiservers[0].api()

    def create(path, item):
        created = api.json("POST", path, item)
        unittest.addModuleCleanup(api.json, "DELETE", f"{path}/{item['metadata']['name']}")
        return created

    version = create(MAPS, {"metadata": {"name": "differential-large"}, "data": {"a": "b" * 500_000}})
    version = version["metadata"]["resourceVersion"]
    create(MAPS, {"metadata": {"name": "differential", "labels": {"differential": ""}}, "data": {"a": "b"}})
    create(f"{DEFAULT}/serviceaccounts", {"metadata": {"name": "differential"}})
    service_account_token = api.json("POST", f"{DEFAULT}/serviceaccounts/differential/token", {})["status"]["token"]
    # As docs/security.md advises.
    role = {"kind": "Role", "name": "extension-apiserver-authentication-reader"}
    subjects = [{"kind": "User", "name": "system:apilb"}]
    create(BINDINGS, {"metadata": {"name": "differential"}, "roleRef": role, "subjects": subjects})


class Comparing(unittest.TestCase):
    """`direct` and `proxied` are the two addresses."""

    count = 0

    def compare(self, requests, clients=(Http1, Http2), users=("alice", "token"), only=None, at_once=2):
        """Sends each request with each client as each user. `only` names the fields of the outcome that must agree."""
        known = {"alice": certificate("alice"), "token": bearer(TOKEN), "none": Credential()}
        users = users if isinstance(users, dict) else {name: known[name] for name in users}

        def difference(case):
            request, client, name = case
            direct, proxied = (outcome(to, client, users[name], request) for to in (self.direct, self.proxied))
            # To keep a connection open is no worse, unless the client needs a new one to show a better certificate.
            if not direct["reusable"] and not (users[name].files and direct["status"] == 401):
                direct["reusable"] = proxied["reusable"]
            pairs = {field: (direct.get(field), proxied.get(field)) for field in only or sorted({*direct, *proxied})}
            unlike = [f"\n    {field}: {brief(a)} directly, {brief(b)}" for field, (a, b) in pairs.items() if a != b]
            return unlike and f"{client.__name__}, {name}: {brief(request)}{''.join(unlike)}"

        cases = list(itertools.product(requests, clients, users))
        with ThreadPoolExecutor(at_once) as pool:
            differences = list(filter(None, pool.map(difference, cases)))
        Comparing.count += len(cases)
        if differences:
            self.fail("\n".join([f"{len(differences)} of {len(cases)} outcomes differ:", *differences]))


def brief(value):
    text = re.sub(r"(..?)\1{20,}", r"\1...", repr(value).replace(TOKEN, "TOKEN"))
    return text if len(text) < 500 else f"{text[:250]} ... {text[-250:]}"


class Ordinary(Comparing):
    @classmethod
    def setUpClass(cls):
        cluster().wait_ready()
        cls.direct, cls.proxied = cluster().apiservers[0].address, cluster().proxies[Mode.TERMINATE].address

    def test_credentials(self):
        self.compare([get(SMALL), get("/readyz"), post(b"{}", target=REVIEW)], users=dict(credentials()))

    def test_bad_certificates(self):
        self.compare([get(SMALL)], users=dict(bad_certificates()), only=["status", "reusable"])

    def test_handshakes(self):
        self.compare([get(SMALL)], [Http1], dict(handshakes()))

    def test_verbs(self):
        self.compare(verbs())

    def test_paths(self):
        self.compare(paths())

    def test_unescaped_paths(self):
        self.compare(unescaped_paths(), users=["alice"])

    def test_encodings(self):
        self.compare(encodings())

    def test_bodies(self):
        self.compare(bodies())

    def test_a_body_that_is_too_large(self):
        self.compare([post(b" " * 4_000_000), post(b" " * 4_000_000, streamed=True)], users=["alice", "none"])

    def test_headers(self):
        self.compare(headers())

    def test_watches(self):
        self.compare(watches(), users=["alice"], at_once=24)

    def test_upgrades(self):
        self.compare(upgrades(), [Http1], ["alice", "token", "none"])

    def test_odd_http1(self):
        self.compare(odd_http1(), [Http1], ["none"])

    def test_odd_http2(self):
        self.compare(odd_http2(), [Http2])

    def test_malformed_http1(self):
        self.compare(malformed_http1(), [Http1], ["none"], only=["refused"])

    def test_malformed_http2(self):
        self.compare(malformed_http2(), [Http2], ["alice"], only=["refused"])

    def test_bad_pseudo_headers(self):
        requests = [Request("GET", SMALL, scheme=scheme) for scheme in ("ftp", "httpss")]
        requests.append(Request("GET", SMALL, authority=f"user@{NAME}"))
        self.compare(requests, [Http2], ["alice"], only=["refused"])

    def test_bad_escapes(self):
        self.compare(bad_escapes(), only=["refused"])

    def test_what_only_go_refuses(self):
        self.compare(refused_by_go_alone(), [Http1], ["none"], only=["refused"])

    def test_what_only_apilb_refuses(self):
        cases = [(Credential(), request) for request in refused_by_apilb_alone()]
        cases += [(user, get("/version")) for user in handshakes_refused_by_apilb_alone()]
        for case in cases:
            with self.subTest(brief(case)):
                direct, proxied = (outcome(to, Http1, *case) for to in (self.direct, self.proxied))
                self.assertEqual((direct["status"], proxied["refused"]), (200, True))

    def test_odd_requests_cut_no_other_clients_log(self):
        with OneBackend(self.direct) as proxy, Kubectl(proxy.address).start("logs", "-f", "--tail=0", "box") as logs:
            logs.expect("UTC")
            more = [
                *odd_http2(),
                post(streamed=True, trailers=[("Content-Length", "1"), ("Host", "a")]),
            ]
            for request in (*malformed_http2(), *bad_escapes(), *headers(), *verbs(), *bodies(), *more):
                outcome(proxy.address, Http2, certificate("alice"), request)
            lines = logs.output().count("UTC")
            wait_for("two more lines", lambda: not logs.running() or logs.output().count("UTC") >= lines + 2)
            self.assertTrue(logs.running(), logs.output())

    def test_a_certificate_that_expires_on_an_open_connection(self):
        # Long enough for the first requests on a busy machine.
        end = datetime.now(UTC).replace(microsecond=0) + timedelta(seconds=8)
        files = issue(authority("ca"), attribute(CN, "zed"), not_after=end).files()
        clients = [self.enterContext(kind(to, files)) for to in (self.direct, self.proxied) for kind in (Http1, Http2)]
        self.assertEqual([client.send(get("/api")).status for client in clients], [200] * 4)
        wait_for("the certificate to expire", lambda: datetime.now(UTC) > end + timedelta(seconds=1))
        after = [(client.send(get("/api")).status, client.reusable()) for client in clients]
        self.assertEqual(after[:2], [(401, True), (401, False)])
        # apilb closes an HTTP/1.1 connection too, so that its client can show a renewed certificate.
        self.assertEqual(after[2:], [(401, False), (401, False)])


class Hardened(Comparing):
    """A fourth apiserver refuses anonymous requests. apilb starts once a webhook on all resources is down."""

    @classmethod
    def setUpClass(cls):
        cls.client_ca = WORK / "hardened-client-ca.crt"
        cls.client_ca.write_text(CA.read_text())
        apiserver = Apiserver(4)
        apiserver.start("--anonymous-auth=false", f"--client-ca-file={cls.client_ca}")
        cls.addClassCleanup(apiserver.process.kill)
        cls.direct, cls.api = apiserver.address, apiserver.api()

        with OneBackend(cls.direct) as proxy:
            # By then apilb has read the apiserver's list of CAs.
            wait_for("certificate users to get through", lambda: Api(proxy.address).call("GET", SMALL)[0] == 200)
            cls.newcomer_status = cls.add_client_ca(proxy)

        rule = {"operations": ["*"], "apiGroups": ["*"], "apiVersions": ["*"], "resources": ["*/*"]}
        webhook = {
            "name": "down.cluster.test",
            "clientConfig": {"url": f"https://127.0.0.1:{free_port()}"},
            "rules": [rule],
            "failurePolicy": "Fail",
            "sideEffects": "None",
            "admissionReviewVersions": ["v1"],
        }
        cls.api.json("POST", WEBHOOKS, {"metadata": {"name": "down"}, "webhooks": [webhook]})
        cls.addClassCleanup(cls.remove_webhook)
        wait_for("the webhook to refuse writes", lambda: cls.api.call("POST", CREATE, json.loads(NEW))[0] == 500)
        cls.proxied = cls.enterClassContext(OneBackend(cls.direct)).address

    @classmethod
    def remove_webhook(cls):
        cls.api.json("DELETE", f"{WEBHOOKS}/down")
        for address in (*(each.address for each in cluster().apiservers), cluster().proxies[Mode.TERMINATE].address):
            wait_for("writes to work again", lambda: Api(address).call("POST", CREATE, json.loads(NEW))[0] == 201)

    @classmethod
    def add_client_ca(cls, proxy):
        """Adds a CA to apilb, then to the apiserver. Returns what its user gets through apilb by the deadline."""
        ca = issue(None, attribute(CN, unique("next-ca")), extensions=[is_ca()])
        user = Credential(issue(ca, attribute(CN, "newcomer")).files())

        def add_to(bundle):
            staged = bundle.with_suffix(".new")
            staged.write_text(bundle.read_text() + ca.files()[0].read_text())
            staged.replace(bundle)

        def status(address):
            return outcome(address, Http2, user, get("/api"))["status"]

        add_to(proxy.client_ca)
        proxy.command("reload")
        time.sleep(3)  # An operator's pause, in which apilb reads the apiserver's list of CAs, still without this one.
        add_to(cls.client_ca)
        wait_for("the new CA's user to work directly", lambda: status(cls.direct) == 200, seconds=90)
        with contextlib.suppress(AssertionError):
            wait_for("it to work through apilb", lambda: status(proxy.address) == 200, NEW_CA_SECONDS, every=0.25)
        return status(proxy.address)

    def test_a_new_client_ca_works_soon_after_it_does_directly(self):
        self.assertEqual(self.newcomer_status, 200)

    def requests(self):
        return [get(SMALL), get("/readyz"), post(), post(b"{}", target=REVIEW), get(f"{PROXIED}/")]

    def assert_certificates_work(self):
        """Fails early, since a request that waits for a backend takes seconds."""
        self.compare([get(SMALL)], [Http2], ["alice"])

    def test_tokens_and_anonymous_clients(self):
        self.compare(self.requests(), users={name: user for name, user in credentials() if not user.files})

    def test_certificates(self):
        self.assert_certificates_work()
        self.compare(self.requests(), users={name: user for name, user in credentials() if user.files})

    def test_upgrades(self):
        self.assert_certificates_work()
        self.compare(upgrades(), [Http1], ["alice", "token", "none"])

    def test_kubectl(self):
        self.assert_certificates_work()
        for words in (["get", "cm", "differential", "-o=yaml"], ["logs", "box", "--tail=0"], ["auth", "whoami"],
                      ["exec", "box", "--", "true"]):  # fmt: skip
            with self.subTest(words):
                direct, proxied = (Kubectl(address).attempt(*words) for address in (self.direct, self.proxied))
                self.assertEqual(*[(done.returncode, done.stdout, done.stderr) for done in (direct, proxied)])


class OneBackend(Proxy):
    """It has one worker, so all its clients share the connections to that backend."""

    def __init__(self, backend):
        self.client_ca = WORK / f"{unique('client-ca')}.crt"
        self.client_ca.write_text(CA.read_text())
        super().__init__(Mode.TERMINATE, [backend])

    def settings(self):
        text = super().settings().replace("workers = 2", "workers = 1")
        return text.replace(f'client_ca = "{CA}"', f'client_ca = "{self.client_ca}"')


def tearDownModule():
    note(f"differential: {Comparing.count} requests compared")
