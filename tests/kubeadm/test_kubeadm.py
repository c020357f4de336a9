"""docs/each-node.md and docs/deploy.md, followed from empty hosts. tests/kubeadm/run starts this."""

import contextlib
import json
import unittest

import images
from hosts import Host

from harness import wait_for

EXAMPLES = "/usr/share/doc/apilb/deploy"
KUBEADM = "kubeadm.k8s.io/v1beta4"


def init(host, endpoint):
    """Returns the command that joins a worker."""
    timeouts = {"kubeletHealthCheck": "60s", "controlPlaneComponentHealthCheck": "120s"}
    documents = [
        {"apiVersion": KUBEADM, "kind": "InitConfiguration", "timeouts": timeouts},
        {
            "apiVersion": KUBEADM,
            "kind": "ClusterConfiguration",
            "controlPlaneEndpoint": endpoint,
            "kubernetesVersion": images.VERSION,
            "imageRepository": images.REPOSITORY,
            "etcd": {"local": {"imageTag": images.ETCD_TAG}},
            "dns": {"disabled": True},
        },
        {
            "apiVersion": "kubelet.config.k8s.io/v1beta1",
            "kind": "KubeletConfiguration",
            "featureGates": {"KubeletInUserNamespace": True},
            "cgroupDriver": "cgroupfs",
            "cgroupsPerQOS": False,
            "enforceNodeAllocatable": ["none"],
            "failSwapOn": False,
            "oomScoreAdj": 0,
            "evictionHard": {"memory.available": "1Mi"},
            "imageGCHighThresholdPercent": 100,
        },
        {
            "apiVersion": "kubeproxy.config.k8s.io/v1alpha1",
            "kind": "KubeProxyConfiguration",
            "mode": "nftables",
            "oomScoreAdj": 0,
            # The table's size is the kernel's, not this host's.
            "conntrack": {"maxPerCore": 0},
        },
    ]
    host.write("/kubeadm.yaml", "\n---\n".join(map(json.dumps, documents)))
    host("kubeadm init --config /kubeadm.yaml")
    return host("kubeadm token create --print-join-command")


class Scenario(unittest.TestCase):
    def setUp(self):
        self.stack = self.enterContext(contextlib.ExitStack())

    def host(self, name, number):
        host = Host(name, number, self.stack)
        host.load(images.node(), *([images.control_plane()] if name.startswith("cp") else []))
        return host

    def assert_works(self, admin, worker, pod):
        """The scheduler places a new pod, the worker's kubelet runs it, and its kube-proxy serves the Service."""
        settings = json.dumps({"spec": {"hostNetwork": True}})
        admin.wait_for(f"kubectl run {pod} --image={images.BUSYBOX} --overrides='{settings}'")
        admin(f"kubectl wait --timeout=120s --for=condition=Ready pod/{pod}")
        self.assertEqual(admin(f"kubectl get pod {pod} --output=jsonpath={{.spec.nodeName}}"), worker.name)
        self.assertEqual(admin(f"kubectl exec {pod} -- echo hi"), "hi")
        worker.wait_for("curl -fs --max-time 2 --cacert /etc/kubernetes/pki/ca.crt https://10.96.0.1/readyz")


class EachNode(Scenario):
    def wait_until_served_by(self, host, *servers):
        def ready():
            return {backend["address"] for backend in host.pool()["backends"] if backend["state"] == "ready"}

        wanted = {f"{server.address}:6443" for server in servers}
        wait_for(f"{host.name} to have just {wanted} ready", lambda: ready() == wanted, every=1)

    def test_a_cluster_grows_from_one_seed_and_outlives_it(self):
        first, second, worker = self.host("cp1", 11), self.host("cp2", 12), self.host("worker", 21)
        for host in (first, second, worker):
            host(f"""sed -e 's/^#   discover/discover/' -e 's/^backends.*/backends = ["{first.address}"]/' \\
                    {EXAMPLES}/static-pod/apilb.toml >/etc/apilb/apilb.toml
                install -D -m 644 -t /etc/systemd/system/apilb.service.d {EXAMPLES}/systemd/discover.conf
                systemctl daemon-reload && systemctl enable --now apilb""")
        join = init(first, "127.0.0.1:7443")
        worker(join)
        self.assert_works(first, worker, "joined")

        key = first("kubeadm init phase upload-certs --upload-certs --config /kubeadm.yaml").split()[-1]
        second(f"{join} --control-plane --certificate-key {key}")
        for host in (first, second, worker):
            self.wait_until_served_by(host, first, second)
            self.assertEqual(host.pool()["discovery"]["problems"], [])

        # From the package to the static pod, which the kubelet starts with no way to the cluster.
        worker.load(images.apilb())
        worker(f"""systemctl disable --now apilb
            cd {EXAMPLES}/static-pod
            kubectl patch --local -f apilb.yaml --patch-file discover.yaml -o yaml >/apilb.yaml
            install -D -m 644 /apilb.yaml /etc/kubernetes/manifests/apilb.yaml""")
        self.wait_until_served_by(worker, first, second)

        first("rm /etc/kubernetes/manifests/kube-apiserver.yaml")
        for host in (first, worker):
            self.wait_until_served_by(host, second)
        first("systemctl restart apilb")
        pod = worker("pgrep -x apilb")
        worker(f"kill -KILL {pod}")
        worker.wait_for(f"pgrep -x apilb | grep -vx {pod}")
        for host in (first, worker):
            self.wait_until_served_by(host, second)
        self.assert_works(first, worker, "without-the-seed")


class VirtualAddress(Scenario):
    def test_a_worker_joins_through_termination(self):
        first, worker = self.host("cp1", 11), self.host("worker", 21)
        first(f"apilb init kubeadm --write --keepalived 192.0.2.10 --backend {first.address}")
        join = init(first, "192.0.2.10:7443")
        first("apilb init kubeadm --write")
        worker(join)
        self.assert_works(first, worker, "joined")
        first.wait_for("apilb top --json | grep -q group:system:nodes")

        # The control plane's own instance discovers as its own user, and may write the state file under its unit.
        first("""kubectl create role apilb-discover --verb=get --resource=endpoints --resource-name=kubernetes
            kubectl create rolebinding apilb-discover --role=apilb-discover --user=system:apilb
            sed -i '/^.pools.api.$/a discover = { state_file = "/var/lib/apilb/api.json" }' /etc/apilb/apilb.toml
            systemctl reload apilb""")
        first.wait_for(f"grep -q {first.address}:6443 /var/lib/apilb/api.json")


if __name__ == "__main__":
    unittest.main(verbosity=2)
