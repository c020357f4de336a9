"""Certificates that kubeadm would not make: a PKI like that of RKE2 and k3s, and a backend with a short RSA key."""

import json
import socket
import unittest
from pathlib import Path

from harness import APILB, PKI, WORK, Apiserver, Kubectl, Mode, Process, Proxy, cluster, free_port, run, wait_for
from harness.pki import TOKEN

EXAMPLE = Path(__file__).parents[2] / "config/rke2-terminate.toml"
TLS = WORK / "rke2"
BACKEND = "127.0.0.14:6443"


def issue(name, subject, ca=None, *extensions):
    """As RKE2 does, on P-256, and with the CA's certificate after the leaf."""
    signer = ("-CA", TLS / f"{ca}.crt", "-CAkey", TLS / f"{ca}.key", "-addext", "basicConstraints=CA:FALSE")
    more = [word for extension in extensions for word in ("-addext", extension)]
    made = run("openssl", "req", "-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes",
               "-subj", subject, "-keyout", TLS / f"{name}.key", *(signer if ca else ()), *more)  # fmt: skip
    (TLS / f"{name}.crt").write_text(made.stdout + ((TLS / f"{ca}.crt").read_text() if ca else ""))


class Example(Proxy):
    """The example, with the suite's addresses in place of its own."""

    def settings(self):
        text = EXAMPLE.read_text().replace("/var/lib/rancher/rke2/server/tls", str(TLS))
        for old, new in {
            '"10.0.0.11:6443", "10.0.0.12:6443", "10.0.0.13:6443"': f'"{BACKEND}"',
            '"10.0.0.11:9345", "10.0.0.12:9345", "10.0.0.13:9345"': f'"{BACKEND}"',
            "/run/apilb/apilb.sock": f"/run/{self.config.stem}.sock",
            "127.0.0.1:7444": self.admin,
            "0.0.0.0:7443": self.address,
            "0.0.0.0:9346": f"127.0.0.1:{free_port()}",
        }.items():
            assert old in text, old
            text = text.replace(old, new)
        return text


class ThreeAuthorities(unittest.TestCase):
    def kubectl(self, address, name, user):
        server = {"server": f"https://{address}", "certificate-authority": f"{TLS}/server-ca.crt"}
        config = {
            "current-context": "a",
            "clusters": [{"name": "a", "cluster": server}],
            "users": [{"name": "a", "user": user}],
            "contexts": [{"name": "a", "context": {"cluster": "a", "user": "a"}}],
        }
        (TLS / f"{name}.kubeconfig").write_text(json.dumps(config))
        return Kubectl(TLS / f"{name}.kubeconfig")

    def forget_authorities(self):
        """Each apiserver adds its CAs to this ConfigMap, and makes it anew when it is gone."""
        admin = Kubectl(cluster().apiservers[0].address, "admin")
        target = ("--namespace=kube-system", "configmap/extension-apiserver-authentication")
        admin("delete", *target, "--wait=false")
        wait_for("the ConfigMap", lambda: admin.attempt("get", *target).returncode == 0)

    def test_the_example_terminates_for_an_apiserver_that_refuses_anonymous_requests(self):
        cluster()
        TLS.mkdir()
        for ca in ("server-ca", "client-ca", "request-header-ca"):
            issue(ca, f"/CN=rke2-{ca}@1")
        names = "subjectAltName=DNS:kubernetes,IP:127.0.0.1"
        issue("serving-kube-apiserver", "/CN=kube-apiserver", "server-ca", names, "extendedKeyUsage=serverAuth")
        issue("client-auth-proxy", "/CN=system:auth-proxy", "request-header-ca", "extendedKeyUsage=clientAuth")
        issue("dana", "/O=dev/CN=dana", "client-ca", "extendedKeyUsage=clientAuth")
        issue("stranger", "/O=system:masters/CN=stranger", "server-ca", "extendedKeyUsage=clientAuth")
        # It shares etcd, and so the pod, with the others. The harness's own client needs kubeadm's CA and certificate.
        (TLS / "both.crt").write_text((TLS / "client-ca.crt").read_text() + (PKI / "ca.crt").read_text())
        serving = f"{TLS}/serving-kube-apiserver"
        self.addCleanup(self.forget_authorities)
        apiserver = Apiserver(4)
        apiserver.start(
            "--anonymous-auth=false", f"--client-ca-file={TLS}/both.crt",
            f"--tls-sni-cert-key={serving}.crt,{serving}.key:kubernetes",
            f"--requestheader-client-ca-file={TLS}/request-header-ca.crt",
            "--requestheader-allowed-names=system:auth-proxy",
        )  # fmt: skip
        self.addCleanup(apiserver.process.kill)
        proxy = self.enterContext(Example(Mode.TERMINATE))

        def holder(name):
            files = {"client-certificate": f"{TLS}/{name}.crt", "client-key": f"{TLS}/{name}.key"}
            return self.kubectl(proxy.address, name, files)

        whoami = ("auth", "whoami", "--output=jsonpath={.status.userInfo.username}")
        wait_for("dana to be known", lambda: holder("dana").attempt(*whoami).stdout == "dana")
        self.assertEqual(holder("dana")("exec", "box", "--", "echo", "hi"), "hi")
        self.assertEqual(self.kubectl(proxy.address, "token", {"token": TOKEN})(*whoami), "carol")
        self.assertIn("logged in", holder("stranger").attempt("get", "--raw=/api").stderr)

        # Only a probe that is authenticated sees a shutdown before the port closes.
        apiserver.process.popen.terminate()
        wait_for("the shutdown to show", lambda: proxy.states()[0] == "draining")
        self.assertIn("shutting down", json.dumps(proxy.status()["pools"][0]["backends"][0]))


class ShortKey(unittest.TestCase):
    def test_a_backend_with_1024_bits_verifies_over_tls_1_2_and_is_named_over_1_3(self):
        cert, key = WORK / "short.crt", WORK / "short.key"
        run("openssl", "req", "-x509", "-newkey", "rsa:1024", "-nodes", "-subj", "/CN=short",
            "-addext", "subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", cert)  # fmt: skip
        for version, passes in (("-tls1_2", True), ("-tls1_3", False)):
            port = free_port()
            flags = ("-accept", f"127.0.0.1:{port}", "-cert", cert, "-key", key, "-cipher", "DEFAULT:@SECLEVEL=0")
            self.enterContext(Process("short-key", "openssl", "s_server", "-www", version, *flags))
            wait_for("the server", lambda port=port: socket.create_connection(("127.0.0.1", port)).close() is None)
            pool = f'kind = "tcp"\nbackends = "127.0.0.1:{port}"\nca = "{cert}"\nhealth.path = "/"'
            (WORK / "short.toml").write_text(f'listeners.a.address = "127.0.0.1:0"\n[pools.a]\n{pool}')
            done = run(APILB, "check", "--live", "--config", WORK / "short.toml", check=False)
            self.assertEqual((done.returncode == 0, "1024 bits" in done.stdout), (passes, not passes), done.stdout)
