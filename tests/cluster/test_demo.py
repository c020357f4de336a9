"""Real kubectl against `apilb demo`."""

import json
import random
import re
import shlex
import unittest
from pathlib import Path

from harness import APILB, WORK, Flavor, Kubectl, Process, run, wait_for


class Demo(unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        demo = cls.enterClassContext(Process("demo", APILB, "demo", "--json", env={"TMPDIR": str(WORK)}))
        demo.expect("}\n")
        cls.report = json.loads(re.search(r"^\{.*", demo.output(), re.MULTILINE)[0])
        cls.kubectls = {flavor: Kubectl(Path(cls.report["kubeconfig"]), flavor=flavor) for flavor in Flavor}
        cls.kubectl = cls.kubectls[Flavor.WEBSOCKET]

    def test_curl_verifies_it(self):
        version = run(
            "curl", "-fsS", "--noproxy", "*", "--cacert", self.report["ca"], self.report["server"] + "/version"
        )
        self.assertIn("stand-in", version.stdout)

    def test_whoami(self):
        self.assertRegex(self.kubectl("auth", "whoami"), r"Username +demo-admin\n")
        self.assertRegex(self.kubectl("auth", "whoami", "--context=token"), r"Username +demo-token\n")

    def test_get_and_describe(self):
        self.assertRegex(self.kubectl("get", "pods"), r"^NAME +STATUS +AGE\nbox +Running +\d+s$")
        self.assertRegex(self.kubectl("get", "cm", "-A"), r"kube-system +extension-apiserver-authentication")
        self.assertRegex(self.kubectl("describe", "pod", "box"), r"Status: +Running")
        self.assertIn('pods "absent" not found', self.kubectl.attempt("get", "pod", "absent").stderr)

    def test_a_watch_shows_each_change_of_a_configmap(self):
        with self.kubectl.start("get", "configmaps", "--watch", "--output-watch-events") as watch:
            watch.expect("kube-root-ca.crt")
            self.kubectl("create", "configmap", "hello", "--from-literal=a=1", "--save-config")
            applied = {
                "apiVersion": "v1",
                "kind": "ConfigMap",
                "metadata": {"name": "hello"},
                "data": {"b": "2", "c": ""},
            }
            self.kubectl("apply", "--filename=-", stdin=json.dumps(applied).encode())
            self.assertEqual(json.loads(self.kubectl("get", "cm", "hello", "-o=json"))["data"], applied["data"])
            self.kubectl("delete", "configmap", "hello", "--dry-run=server")
            self.kubectl("delete", "configmap", "hello")
            rows = wait_for("the deletion", lambda: re.search(r"DELETED.*\n", watch.output()) and watch.output())
        changes = [row.split()[:3] for row in rows.splitlines()[2:]]
        self.assertEqual(changes, [["ADDED", "hello", "1"], ["MODIFIED", "hello", "2"], ["DELETED", "hello", "2"]])

    def test_logs(self):
        self.assertEqual(self.kubectl("logs", "--tail=3", "box").count("box is running"), 3)
        with self.kubectl.start("logs", "--follow", "--tail=0", "box") as logs:
            logs.expect("box is running")

    def test_exec(self):
        text = random.Random(1).randbytes(1_000_000).hex()
        for flavor, kubectl in self.kubectls.items():
            with self.subTest(flavor.value):
                self.assertEqual(kubectl("exec", "box", "--", "echo", "hello", "there"), "hello there")
                self.assertTrue(kubectl("exec", "-i", "box", "--", "cat", stdin=text.encode()) == text)
                refused = kubectl.attempt("exec", "box", "--", "sh")
                self.assertEqual(refused.returncode, 127)
                self.assertIn("no shell", refused.stderr)

    def test_exec_in_a_terminal_ends_with_ctrl_d(self):
        for flavor, kubectl in self.kubectls.items():
            command = shlex.join(map(str, (*kubectl.command, "exec", "-v=6", "-it", "box", "--", "cat")))
            terminal = Process("script", "script", "-qfec", command, "/dev/null", env=kubectl.env)
            with self.subTest(flavor.value), terminal:
                terminal.expect("101 Switching")
                terminal.send("typed\r")
                terminal.expect("typed\n")
                terminal.send("\x04")
                wait_for("kubectl's end", lambda: not terminal.running())
                self.assertEqual(terminal.wait(), 0)

    def test_port_forward(self):
        for flavor, kubectl in self.kubectls.items():
            with (
                self.subTest(flavor.value),
                kubectl.start("port-forward", "--address=127.0.0.1", "box", ":8080") as forward,
            ):
                forward.expect("-> 8080")
                url = "http://" + re.search(r"127\.0\.0\.1:\d+", forward.output())[0]
                self.assertEqual(run("curl", "-fsS", "--noproxy", "*", url, url).stdout, "hello\n" * 2)
