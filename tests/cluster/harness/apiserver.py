"""One kube-apiserver, and the ways to break it."""

import contextlib
import enum
import json
import re
import signal
import subprocess
import threading
import time
from collections.abc import Iterator

from . import etcd
from .api import Api
from .pki import CA, NODE_ADDRESS, PKI, TOKEN_FILE
from .process import LOGS, WORK, Process, run, wait_for

# What a kubelet gives a static pod between SIGTERM and SIGKILL.
GRACE_SECONDS = 30
AUDIT_POLICY = {
    "apiVersion": "audit.k8s.io/v1",
    "kind": "Policy",
    "omitStages": ["RequestReceived"],
    "rules": [{"level": "Metadata", "userGroups": ["dev", "system:serviceaccounts:audited"]}, {"level": "None"}],
}


class Shutdown(enum.Enum):
    """The flags that decide how an apiserver stops."""

    # /readyz fails 5 s before the port closes.
    ANNOUNCED = (
        "--shutdown-delay-duration=5s",
        "--shutdown-send-retry-after",
        "--shutdown-watch-termination-grace-period=2s",
    )
    # The port closes at once, and open watches linger.
    KUBEADM = ("--shutdown-delay-duration=0s",)


class Apiserver:
    process: Process

    def __init__(self, number: int) -> None:
        self.name = f"apiserver{number}"
        self.host = f"127.0.0.1{number}"
        self.address = f"{self.host}:6443"
        self.audit_log = LOGS / f"{self.name}-audit.log"
        self.shutdown = Shutdown.ANNOUNCED

    def start(self, *flags: str) -> None:
        """Starts it, with `self.shutdown` and any more flags, and waits until it is ready."""
        policy = WORK / f"{self.name}-audit.json"
        policy.write_text(json.dumps(AUDIT_POLICY))
        self.process = Process(
            self.name, "kube-apiserver", f"--bind-address={self.host}", f"--advertise-address={NODE_ADDRESS}",
            "--endpoint-reconciler-type=none", "--service-cluster-ip-range=10.96.0.0/12",
            f"--etcd-servers=https://{etcd.ADDRESS}", f"--etcd-cafile={PKI}/etcd/ca.crt",
            f"--etcd-certfile={PKI}/apiserver-etcd-client.crt", f"--etcd-keyfile={PKI}/apiserver-etcd-client.key",
            f"--tls-cert-file={PKI}/apiserver.crt", f"--tls-private-key-file={PKI}/apiserver.key",
            f"--tls-sni-cert-key={PKI}/public.crt,{PKI}/public.key:api.cluster.test",
            f"--client-ca-file={CA}", f"--token-auth-file={TOKEN_FILE}", "--authorization-mode=Node,RBAC",
            f"--requestheader-client-ca-file={PKI}/front-proxy-ca.crt",
            "--requestheader-allowed-names=front-proxy-client", "--requestheader-username-headers=X-Remote-User",
            "--requestheader-group-headers=X-Remote-Group", "--requestheader-extra-headers-prefix=X-Remote-Extra-",
            f"--kubelet-client-certificate={PKI}/apiserver-kubelet-client.crt",
            f"--kubelet-client-key={PKI}/apiserver-kubelet-client.key", "--kubelet-preferred-address-types=InternalIP",
            "--service-account-issuer=https://kubernetes.default.svc", f"--service-account-key-file={PKI}/sa.pub",
            f"--service-account-signing-key-file={PKI}/sa.key", "--disable-admission-plugins=ServiceAccount",
            f"--audit-policy-file={policy}", f"--audit-log-path={self.audit_log}",
            "--feature-gates=CBORServingAndStorage=true", *self.shutdown.value, *flags,
        )  # fmt: skip
        wait_for(f"{self.name} to start", lambda: not self.process.running() or self.ready(), seconds=180, every=0.25)
        assert self.process.running(), f"{self.name} did not start: {self.process.output()[-2000:]}"

    def ready(self) -> bool:
        return self.api().call("GET", "/readyz")[0] == 200

    def stop(self) -> None:
        self.process.popen.terminate()
        self.wait_until_stopped()

    def wait_until_stopped(self) -> None:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(GRACE_SECONDS)
        self.process.kill()

    @contextlib.contextmanager
    def killed(self) -> Iterator[None]:
        self.process.kill()
        try:
            yield
        finally:
            self.start()

    @contextlib.contextmanager
    def frozen(self) -> Iterator[None]:
        """Its kernel still acknowledges packets and accepts connections, but nothing answers."""
        self.process.popen.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self.process.popen.send_signal(signal.SIGCONT)

    @contextlib.contextmanager
    def slowed(self) -> Iterator[None]:
        """It runs for only a fifth of each half second, so each answer is late."""
        over = threading.Event()

        def throttle() -> None:
            while not over.wait(0.1):
                with self.frozen():
                    time.sleep(0.4)

        thread = threading.Thread(target=throttle)
        thread.start()
        try:
            yield
        finally:
            over.set()
            thread.join()

    @contextlib.contextmanager
    def cut_off(self) -> Iterator[None]:
        """Packets to and from its address vanish."""
        rules = f"type filter hook input priority 0; ip daddr {self.host} drop; ip saddr {self.host} drop;"
        run("nft", f"table ip {self.name} {{ chain cut {{ {rules} }}; }}")
        try:
            yield
        finally:
            run("nft", f"delete table ip {self.name}")

    def api(self) -> Api:
        """The administrator's client, straight to this apiserver."""
        return Api(self.address)

    def open_watches(self, resource: str) -> int:
        """How many watches of `resource` within a namespace it serves now, by its own count."""
        gauge = rf'^apiserver_longrunning_requests{{.*resource="{resource}",scope="(?!cluster).*"WATCH".*}} (\d+)$'
        return sum(map(int, re.findall(gauge, self.api().call("GET", "/metrics")[1].decode(), re.MULTILINE)))

    def requests_served(self, path: str) -> int:
        """How many requests under `path` its audit log holds from the group `dev`."""
        return self.audit_log.read_text().count(f'"requestURI":"{path}')
