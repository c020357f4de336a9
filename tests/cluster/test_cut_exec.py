"""An exec whose apiserver dies must fail. Left alone, kubectl over SPDY exits 0."""

import re
import subprocess
import unittest

from harness import Flavor, Kubectl, Mode, Proxy, cluster

# Each says its process id on stderr once it runs.
SCRIPTS = {
    "quiet": "echo pid $$ runs >&2; exec sleep inf",
    "printing": "echo pid $$ runs >&2; while head -c 300000 /dev/zero; do sleep 0.02; done",
}


class KilledApiserver(unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        victim = cluster().apiservers[1]
        proxy = cls.enterClassContext(Proxy(Mode.TERMINATE, [victim.address]))
        cls.execs = {
            (flavor, name): cls.start(proxy.address, flavor, script)
            for flavor in Flavor
            for name, script in SCRIPTS.items()
        }
        cls.direct = cls.start(victim.address, Flavor.SPDY, SCRIPTS["quiet"])
        started = [*cls.execs.values(), cls.direct]
        for process in started:
            process.expect(" runs")
        pids = [re.search(r"pid (\d+) runs", process.output())[1] for process in started]
        with victim.killed():
            Kubectl(cluster().apiservers[0].address).attempt("exec", "box", "--", "kill", *pids)
            for process in started:
                process.wait()
        cluster().wait_ready()

    @classmethod
    def start(cls, address, flavor, script):
        kubectl = Kubectl(address, flavor=flavor)
        return cls.enterClassContext(kubectl.start("exec", "box", "--", "sh", "-c", script, stdout=subprocess.DEVNULL))

    def assert_fails_with_the_reason(self, flavor):
        for name in SCRIPTS:
            with self.subTest(name):
                process = self.execs[flavor, name]
                self.assertEqual(process.wait(), 1, process.output())
                self.assertIn("apilb", process.output())

    def test_spdy_exec_exits_0_without_apilb(self):
        self.assertEqual(self.direct.wait(), 0, self.direct.output())

    def test_websocket_exec_exits_1(self):
        self.assert_fails_with_the_reason(Flavor.WEBSOCKET)

    def test_spdy_exec_exits_1(self):
        self.assert_fails_with_the_reason(Flavor.SPDY)

    def test_kubectl_1_23_exec_exits_1(self):
        self.assert_fails_with_the_reason(Flavor.OLD)
