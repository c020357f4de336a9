"""What the cases share: one cluster, apilb processes before it, and clients. See docs/testing.md.

The cluster has:

- Three apiservers, `127.0.0.11:6443` to `127.0.0.13:6443`, with kubeadm's PKI. They serve `api.cluster.test` from a
  second CA. Their etcd is at `127.0.0.1:2379`, and requires a client certificate.
- One apilb that terminates TLS, and one that passes it through. Cases may start more.
- A kubelet, which reaches the apiservers only through the terminating apilb. There is no scheduler.
- The busybox pod `box`. It logs a line a second and serves HTTP on 8080, also as the service `web`.
- The user `admin`; and in the group `dev`, `alice`, `v1cert` (X.509 v1 with OpenSSL before 3.2) and `token`.

A file of cases starts with a line that says what it shows. It runs in Debian's Python, with the standard library and
this package:

    class OneBackend(unittest.TestCase):
        def test_exec_works(self):
            with Proxy(Mode.TERMINATE, [cluster().apiservers[0].address]) as proxy:
                self.assertEqual(Kubectl(proxy.address)("exec", "box", "--", "echo", "hi"), "hi")

All cases share one cluster, so leave it as you found it; `Apiserver.killed()`, `frozen()` and `cut_off()` restore it at
the end of their `with`. Wait with `wait_for`, not with a sleep. A restart takes seconds, so do it once in `setUpClass`
and assert many things about it. A case marked `expectedFailure` fails the run once it passes. A Debian package that a
case needs goes in tests/cluster/install.
"""

from .api import Api, Watch
from .apiserver import Apiserver, Shutdown
from .cluster import Cluster, cluster
from .kubectl import Flavor, Kubectl
from .pki import CA, CORP_CA, PKI, issue_client
from .process import APILB, WORK, Process, note, run, wait_for
from .proxy import Mode, Proxy, free_port

__all__ = [
    "APILB", "CA", "CORP_CA", "PKI", "WORK",
    "Api", "Apiserver", "Cluster", "Flavor", "Kubectl", "Mode", "Process", "Proxy", "Shutdown", "Watch",
    "cluster", "free_port", "issue_client", "note", "run", "wait_for",
]  # fmt: skip
