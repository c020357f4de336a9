"""The cluster that all cases share. A case that breaks it mends it."""

import functools
from concurrent.futures import ThreadPoolExecutor

from . import etcd, node, pki
from .apiserver import Apiserver, Shutdown
from .kubectl import Kubectl
from .process import wait_for
from .proxy import Mode, Proxy

DEFAULT = "/api/v1/namespaces/default"


class Cluster:
    """etcd, three apiservers, an apilb in each mode, and a kubelet behind the terminating one.

    The pod `box` logs a line a second and serves HTTP on 8080, also as the service `web`. The group `dev`
    (the users alice, v1cert and token) may do everything, and its requests are in the audit logs.
    """

    def __init__(self) -> None:
        pki.create()
        self.etcd = etcd.start()
        self.containerd = node.start_containerd()
        self.apiservers = [Apiserver(number) for number in (1, 2, 3)]
        self.apiservers[0].start()  # The first fills the empty etcd; the others would only collide with it.
        with ThreadPoolExecutor() as pool:
            list(pool.map(Apiserver.start, self.apiservers[1:]))
        self._seed()
        self.proxies = {mode: Proxy(mode) for mode in Mode}
        self.kubelet = node.start_kubelet(self.proxies[Mode.TERMINATE].address)
        self.wait_for_pod("box")

    def wait_for_pod(self, name: str) -> None:
        kubectl = Kubectl(self.apiservers[0].address, "admin")
        wait_for(
            f"the kubelet, behind apilb, to run the pod {name} (see {self.kubelet.log})",
            lambda: kubectl.attempt("exec", name, "--", "true").returncode == 0,
            seconds=120,
            every=0.5,
        )
        # An exec works before the kubelet has reported the pod's phase, which doctor and loadtest go by.
        wait_for(f"the pod {name} to be Running", lambda: "Running" in kubectl("get", "pod", name), seconds=60)

    def wait_ready(self) -> None:
        for proxy in self.proxies.values():
            proxy.wait_ready()

    def use(self, shutdown: Shutdown) -> None:
        """Restarts each apiserver that runs with other shutdown flags."""
        for apiserver in self.apiservers:
            if apiserver.shutdown is not shutdown:
                with apiserver.killed():
                    apiserver.shutdown = shutdown
        self.wait_ready()

    def _seed(self) -> None:
        api = self.apiservers[0].api()
        wait_for("the default namespace", lambda: api.call("GET", DEFAULT)[0] == 200)
        binding = {
            "metadata": {"name": "dev"},
            "roleRef": {"kind": "ClusterRole", "name": "cluster-admin"},
            "subjects": [{"kind": "Group", "name": "dev"}],
        }
        api.json("POST", "/apis/rbac.authorization.k8s.io/v1/clusterrolebindings", binding)
        api.json("POST", f"{DEFAULT}/pods", node.pod("box", "httpd -p 8080 -h /www; while date; do sleep 1; done"))
        web = {"metadata": {"name": "web"}}
        api.json("POST", f"{DEFAULT}/services", {**web, "spec": {"ports": [{"name": "http", "port": 80}]}})
        box = {"ip": pki.NODE_ADDRESS, "targetRef": {"kind": "Pod", "name": "box", "namespace": "default"}}
        subset = {"addresses": [box], "ports": [{"name": "http", "port": 8080}]}
        api.json("POST", f"{DEFAULT}/endpoints", {**web, "subsets": [subset]})


@functools.cache
def cluster() -> Cluster:
    return Cluster()
