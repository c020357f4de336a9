"""Each cause of a failed handshake, staged with real peers. The manual must quote what the other end shows."""

import contextlib
import json
import socket
import unittest
from pathlib import Path

from harness import CA, CORP_CA, PKI, WORK, Mode, Process, Proxy, cluster, etcd, free_port, run, wait_for
from harness.forge import CLIENT_AUTH, CN, SERVER_AUTH, attribute, authority, dns_names, issue, usages
from harness.process import APILB, unique

MANUAL = (Path(__file__).parents[2] / "docs/troubleshooting.md").read_text()
APISERVER = "127.0.0.11:6443"
PAST, FUTURE = (2000, 2001), (2199, 2200)


class Custom(Proxy):
    """One backend, and only the given keys. It is not waited for, since most of these never become ready."""

    def __init__(self, pool, listener='mode = "passthrough"', top=""):
        self.parts = pool, listener, top
        super().__init__(Mode.PASSTHROUGH)

    def settings(self):
        pool, listener, top = self.parts
        head = f'admin.address = "{self.admin}"\n{top}'
        return f'{head}\n[pools.a]\n{pool}\n[listeners.a]\naddress = "{self.address}"\n{listener}\n'

    def wait_ready(self):
        pass


def serving(files=(PKI / "apiserver.crt", PKI / "apiserver.key"), more="", top=""):
    listener = f'mode = "terminate"\ncertificates = [{{ cert = "{files[0]}", key = "{files[1]}" }}]\n{more}'
    front_proxy = f'front_proxy = {{ cert = "{PKI}/front-proxy-client.crt", key = "{PKI}/front-proxy-client.key" }}'
    return ready(Custom(f'backends = "{APISERVER}"\nca = "{CA}"\nclient_ca = "{CA}"\n{front_proxy}', listener, top))


def ready(proxy):
    Proxy.wait_ready(proxy)
    return proxy


def server_certificate(*extensions, **fields):
    return issue(
        authority("ca"), attribute(CN, "staged"), extensions=[dns_names("localhost"), *extensions], **fields
    ).files()


def kubectl(url, *flags):
    return [
        "kubectl",
        "--kubeconfig=/dev/null",
        f"--cache-dir={WORK}/{unique('cache')}",
        f"--server={url}",
        *flags,
        "get",
        "ns",
    ]


def curl(url, *flags):
    return ["curl", "-sS", "--noproxy", "*", *flags, f"{url}/version"]


def s_client(proxy, *flags):
    return ["openssl", "s_client", "-connect", proxy.address, *flags]


@contextlib.contextmanager
def listening(name, command):
    """Runs `command(address)`, and gives that address once it accepts."""
    port = free_port()
    with Process(name, *command(f"127.0.0.1:{port}")):
        wait_for(f"{name} to listen", lambda: socket.create_connection(("127.0.0.1", port)).close() is None)
        yield f"127.0.0.1:{port}"


def s_server(files, *flags):
    return listening(
        "s_server",
        lambda at: ["openssl", "s_server", "-www", "-accept", at, "-cert", files[0], "-key", files[1], *flags],
    )


class Staging(unittest.TestCase):
    def setUp(self):
        cluster().wait_ready()

    def record(self, proxy, side, cause, message="", fix=""):
        def found():
            return [
                r
                for r in proxy.records()
                if (r.get("side"), r.get("cause")) == (side, cause) and message in r["message"]
            ]

        try:
            record = wait_for("the record", found, seconds=20)[0]
        except AssertionError:
            self.fail(f"no {side} {cause} with {message!r} in:\n{proxy.process.output()[-3000:]}")
        self.assertIn(fix, record["fix"])
        return record

    def shows(self, command, error):
        done = run(*command, check=False)
        self.assertIn(error, done.stdout + done.stderr)
        self.assertTrue(error in MANUAL, f"the manual does not quote {error!r}")


class Clients(Staging):
    def test_plain_http(self):
        with serving() as proxy:
            self.shows(curl(f"http://{proxy.address}"), "This port speaks HTTPS, and the request was plain HTTP")
            command = kubectl(f"http://{proxy.address}")
            self.shows(command, "the server rejected our request for an unknown reason")
            self.shows([*command[:-1], "--raw=/version"], "This port speaks HTTPS, and the request was plain HTTP")
            self.record(proxy, "client", "plain_http", fix=f"https://{proxy.address}")

    def test_other_first_bytes(self):
        with serving() as proxy:
            self.shows(curl(f"https://{proxy.address}", "--haproxy-protocol"), "curl: (35)")
            self.record(proxy, "client", "unexpected_proxy_protocol", fix="proxy_protocol_from")
            run("curl", "-sS", f"dict://{proxy.address}/d:word", check=False)
            self.record(proxy, "client", "not_tls", fix="the right port")

    def test_a_stall(self):
        with serving(top='timeouts.handshake = "2s"') as proxy, socket.create_connection(("127.0.0.1", proxy.port)):
            self.record(proxy, "client", "timeout", fix="timeouts.handshake")

    def test_nothing_shared(self):
        with serving() as proxy:
            self.shows(s_client(proxy, "-tls1_1", "-cipher", "DEFAULT:@SECLEVEL=0"), "alert handshake failure")
            self.record(proxy, "client", "no_shared_version", "offered TLS 1.1")
            self.shows(s_client(proxy, "-tls1_2", "-cipher", "AES128-SHA"), "alert handshake failure")
            self.record(proxy, "client", "no_shared_cipher", "TLS_RSA_WITH_AES_128_CBC_SHA")
            self.shows(s_client(proxy, "-alpn", "imap"), "no application protocol")
            self.record(proxy, "client", "no_shared_alpn", "imap")
        with serving(more='min_tls_version = "1.3"') as proxy:
            self.shows(curl(f"https://{proxy.address}", "--tls-max", "1.2"), "alert protocol version")
            self.record(proxy, "client", "no_shared_version", "only TLS 1.3", "min_tls_version")

    def test_kubectl_and_curl_refuse_our_certificate(self):
        wrong_name = issue(authority("ca"), attribute(CN, "staged"), extensions=[dns_names("other.test")]).files()
        cases = [
            (server_certificate(), CORP_CA, "does not trust that issuer",
             "x509: certificate signed by unknown authority", "unable to get local issuer certificate"),
            (wrong_name, CA, "not valid for localhost",
             "x509: certificate is valid for", "no alternative certificate subject name matches"),
            (server_certificate(years=PAST), CA, "which expired at",
             "x509: certificate has expired or is not yet valid", "certificate has expired"),
            (server_certificate(years=FUTURE), CA, "not valid until",
             "x509: certificate has expired or is not yet valid", "certificate is not yet valid"),
        ]  # fmt: skip
        for files, trusted, reason, *errors in cases:
            clients = (
                lambda url: kubectl(url, f"--certificate-authority={trusted}", "--token=x"),
                lambda url: curl(url, "--cacert", trusted),
            )
            for client, error in zip(clients, errors):
                with self.subTest(error), serving(files) as proxy:
                    self.shows(client(f"https://localhost:{proxy.port}"), error)
                    record = self.record(proxy, "client", "peer_rejected_certificate", reason)
                    self.assertEqual((record["our_subject"], record["our_issuer"]), ("CN=staged", "CN=kubernetes"))

    def test_we_refuse_kubectls_certificate(self):
        ca, name = authority("ca"), attribute(CN, "zed")
        cases = {
            "unknown_authority": issue(authority("etcd/ca"), name),
            "expired": issue(ca, name, years=PAST),
            "not_yet_valid": issue(ca, name, years=FUTURE),
            "wrong_usage": issue(ca, name, extensions=[usages(SERVER_AUTH)]),
        }
        with serving() as proxy:
            for cause, certificate in cases.items():
                with self.subTest(cause):
                    cert, key = certificate.files()
                    flags = f"--certificate-authority={CA}", f"--client-certificate={cert}", f"--client-key={key}"
                    self.shows(kubectl(f"https://{proxy.address}", *flags), "You must be logged in to the server")
                    self.assertEqual(self.record(proxy, "client", cause)["their_subject"], "CN=zed")

    def test_passthrough_sees_a_refusal_by_either_end(self):
        clients = {
            "probably refused": lambda url: kubectl(url, f"--certificate-authority={CORP_CA}", "--token=x"),
            "UnknownCA": lambda url: curl(url, "--cacert", CORP_CA),
        }
        for message, client in clients.items():
            with self.subTest(message), ready(Custom(f'backends = "{APISERVER}"')) as proxy:
                run(*client(f"https://{proxy.address}"), check=False)
                self.assertEqual(
                    self.record(proxy, "client", "peer_rejected_certificate", message)["backend"], APISERVER
                )
                run(*s_client(proxy, "-tls1_1", "-cipher", "DEFAULT:@SECLEVEL=0"), check=False)
                self.record(proxy, "backend", "no_shared_version", "the client offered TLS 1.1")


class Backends(Staging):
    def named(self, pool, cause, message="", fix=""):
        """Both the running process and `check --live` must name the cause."""
        with self.subTest(cause), Custom(pool) as proxy:
            self.record(proxy, "backend", cause, message, fix)
            done = run(APILB, "check", "--live", "--json", "--config", proxy.config, check=False)
            checks = json.loads(done.stdout)["backends"][0]["checks"]
            self.assertIn(cause, [check["cause"] for check in checks], checks)
            self.assertEqual(done.returncode, 1)

    def test_the_apiserver(self):
        pool = f'backends = "{APISERVER}"\n'
        self.named(pool + f'ca = "{CORP_CA}"', "unknown_authority", "CN=kube-apiserver", "the pool's ca")
        self.named(
            pool + f'ca = "{CA}"\nserver_name = "other.test"', "name_mismatch", "kubernetes.default", "server_name"
        )
        self.named(pool + 'health.scheme = "http"', "tls_expected", fix="health.scheme")

    def test_etcd(self):
        def pool(ca="etcd/ca", client=None, scheme="https"):
            pair = f', cert = "{PKI}/{client}.crt", key = "{PKI}/{client}.key"' if client else ""
            health = f'health = {{ scheme = "{scheme}", path = "/health"{pair} }}'
            return f'kind = "tcp"\nbackends = "{etcd.ADDRESS}"\nca = "{PKI}/{ca}.crt"\n{health}'

        good = "etcd/healthcheck-client"
        self.named(pool(scheme="http"), "tls_expected", fix="health.scheme")
        self.named(pool(), "certificate_required", fix="health.cert")
        self.named(pool(ca="ca", client=good), "unknown_authority", "CN=etcd-ca")
        self.named(pool(client="alice"), "peer_rejected_certificate", "CN=alice", "--trusted-ca-file")
        with ready(Custom(pool(client=good))) as proxy:
            proxy.command("check", "--live")
            run("etcdctl", f"--endpoints=https://{proxy.address}", f"--cacert={PKI}/etcd/ca.crt",
                f"--cert={PKI}/{good}.crt", f"--key={PKI}/{good}.key", "endpoint", "health")  # fmt: skip

    def test_plain_servers(self):
        def plain_etcd(at):
            urls = [f"--{kind}-client-urls=http://{at}" for kind in ("listen", "advertise")]
            peers = f"--listen-peer-urls=http://127.0.0.1:{free_port()}"
            return ["etcd", f"--data-dir=/run/{unique('etcd')}", peers, *urls]

        servers = {
            "etcd": plain_etcd,
            "httpd": lambda at: ["busybox", "httpd", "-f", "-p", at, "-h", "/run"],
            "python": lambda at: ["python3", "-m", "http.server", "-d", "/run", "-b", *at.split(":")],
        }
        for name, command in servers.items():
            with self.subTest(name), listening(name, command) as address:
                self.named(f'backends = "{address}"', "plain_http", fix="TLS port")

    def test_openssl_servers(self):
        good = server_certificate()
        cases = [
            (server_certificate(years=PAST), [], "expired"),
            (server_certificate(years=FUTURE), [], "not_yet_valid"),
            (server_certificate(usages(CLIENT_AUTH)), [], "wrong_usage"),
            (good, ["-tls1_1", "-cipher", "DEFAULT:@SECLEVEL=0"], "no_shared_version"),
            (good, ["-tls1_2", "-cipher", "ECDHE-ECDSA-AES128-SHA"], "no_shared_cipher"),
            (good, ["-alpn", "imap"], "no_shared_alpn"),
            (good, ["-tls1_2", "-Verify", "1"], "certificate_required"),
            (good, ["-tls1_3", "-Verify", "1"], "certificate_required"),
        ]
        for files, flags, cause in cases:
            with s_server(files, *flags) as address:
                self.named(f'backends = "{address}"\nca = "{CA}"\nserver_name = "localhost"', cause)

    def test_a_silent_port(self):
        with socket.create_server(("127.0.0.1", free_port())) as silent:
            self.named(f'backends = "127.0.0.1:{silent.getsockname()[1]}"', "timeout", fix="frozen")


class Live(Staging):
    def test_a_sound_cluster_passes_in_both_modes(self):
        for proxy in cluster().proxies.values():
            self.assertIn("3 of 3 backends passed", proxy.command("check", "--live").stdout)

    def test_it_shows_the_certificate_of_each_passthrough_name(self):
        for trusted, code in ((CORP_CA, 0), (CA, 1)):
            routes = f"""routes = [
                {{ names = "api.cluster.test", trusted_by = "{trusted}" }},
                {{ names = "api-int.cluster.test", trusted_by = "{CA}" }},
            ]"""
            with Custom(f'backends = "{APISERVER}"', routes) as proxy:
                done = proxy.command("check", "--live", check=False)
                self.assertEqual(done.returncode, code, done.stdout)
                self.assertIn('api.cluster.test gets "CN=public" from issuer "CN=corp-ca"', done.stdout)
                self.assertIn('api-int.cluster.test gets "CN=kube-apiserver" from issuer "CN=kubernetes"', done.stdout)
