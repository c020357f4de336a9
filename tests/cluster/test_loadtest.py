"""docs/loadtest.md on the real cluster: the search finds nginx's limit, and the Job's results merge."""

import json
import socket
import unittest
from pathlib import Path

from harness import APILB, CA, WORK, Kubectl, Process, cluster, free_port, node, run, wait_for
from harness.pki import kubeconfig

DEPLOY = Path(__file__).parents[2] / "deploy"
NAMESPACE = "--namespace=apilb-loadtest"
# Thresholds that a busy machine does not break by itself.
PATIENT = ("--timeout=30s", "--max-p99=20s", "--max-first-echo-p99=20s", "--max-bystander-p99=20s")


class Search(unittest.TestCase):
    def test_it_finds_the_limit_conn_of_nginx(self):
        address = f"127.0.0.1:{free_port()}"
        (WORK / "limited.conf").write_text(f"""load_module /usr/lib/nginx/modules/ngx_stream_module.so;
            daemon off; master_process off; pid {WORK}/limited.pid; events {{}}
            stream {{
              limit_conn_zone $server_port zone=all:1m;
              server {{ listen {address}; limit_conn all 7; proxy_pass {cluster().apiservers[0].address}; }}
            }}""")
        self.enterContext(Process("nginx", "/usr/sbin/nginx", "-e", "stderr", "-c", WORK / "limited.conf"))
        wait_for(address, lambda: socket.create_connection(tuple(address.split(":"))).close() is None)
        done = run(APILB, "loadtest", "--kubeconfig", Kubectl(address).kubeconfig, "--pod=box", "--find-limit",
                   "--duration=200ms", "--json", *PATIENT)  # fmt: skip
        limit = json.loads(done.stdout)["limit"]
        # The bystander has the seventh connection.
        self.assertEqual((limit["value"], limit["reached"], limit["phase"]), (6, True, "tls"), limit)


class Job(unittest.TestCase):
    def apply(self, name, changes):
        """This cluster has no scheduler and no pod network."""
        text = (DEPLOY / "loadtest" / name).read_text()
        placed = "\n    spec:\n      nodeName: localhost\n      hostNetwork: true\n"
        for old, new in {"\n    spec:\n": placed, **changes}.items():
            self.assertIn(old, text)
            text = text.replace(old, new)
        self.kubectl("apply", "--filename=-", stdin=text.encode())

    def test_its_generators_pass_with_their_own_rights_and_their_logs_merge(self):
        address = cluster().apiservers[0].address
        self.kubectl = Kubectl(address, "admin")
        node.import_apilb_image()
        self.enterContext(Process(
            "controller-manager", "kube-controller-manager", f"--kubeconfig={kubeconfig(address, 'admin')}",
            "--secure-port=0", "--leader-elect=false", f"--root-ca-file={CA}",
            "--controllers=deployment,replicaset,job,root-ca-cert-publisher,garbagecollector",
        ))  # fmt: skip
        self.addCleanup(self.kubectl, "delete", NAMESPACE, "deployments,jobs", "--all", "--cascade=foreground")
        self.apply("pods.yaml", {"busybox:1.37": node.IMAGE, "replicas: 3": "replicas: 1", "8080": str(free_port())})
        ready = "--for=jsonpath={.status.readyReplicas}=1"
        self.kubectl("wait", NAMESPACE, ready, "deployment/target", "--timeout=55s")
        self.apply("job.yaml", {
            "kubernetes.default.svc": address, ": 4\n": ": 2\n",
            "--streams=25, --ramp=2, --duration=60s": "--streams=3, --duration=1s, --rate=0",
        })  # fmt: skip
        self.kubectl("wait", NAMESPACE, "--for=condition=Complete", "job/generator", "--timeout=55s")

        logs = WORK / "generators.log"
        logs.write_text(self.kubectl("logs", NAMESPACE, "--selector=app=generator", "--tail=-1"))
        merged = json.loads(run(APILB, "loadtest", "--merge", logs, "--json").stdout)
        self.assertEqual((merged["ok"], merged["streams"]["opened"]), (True, 6))
        self.assertEqual(merged["nodes"]["localhost"]["phases_ms"]["start"]["count"], 6)
