"""The suite's kubelet reaches the apiservers only through the terminating apilb, with its client certificate."""

import json
import unittest

from harness import Kubectl, Mode, cluster, wait_for


class Kubelet(unittest.TestCase):
    def setUp(self):
        self.kubectl = Kubectl(cluster().proxies[Mode.TERMINATE].address)

    def test_it_registers_and_runs_the_pod(self):
        self.kubectl("wait", "--timeout=50s", "--for=condition=Ready", "node/localhost", "pod/box")

    def test_it_renews_its_lease(self):
        def renewed():
            lease = self.kubectl("get", "lease/localhost", "-n=kube-node-lease", "--ignore-not-found", "-o=json")
            return lease and json.loads(lease)["spec"]["renewTime"]

        first = wait_for("the node's lease", renewed, every=1)
        wait_for("a renewal of the node's lease", lambda: renewed() > first, every=1)
