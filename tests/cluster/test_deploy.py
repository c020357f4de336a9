"""The files in deploy/, used as docs/deploy.md and docs/each-node.md say. tests/package/run tries the systemd unit."""

import contextlib
import json
import shutil
import unittest
from pathlib import Path

from harness import APILB, CA, WORK, Kubectl, Process, cluster, node, run, wait_for
from harness.pki import kubeconfig
from harness.proxy import BACKENDS

DEPLOY = Path(__file__).parents[2] / "deploy"
EXAMPLE_BACKENDS = ("192.0.2.11:6443", "192.0.2.12:6443", "192.0.2.13:6443")


class StaticPod(unittest.TestCase):
    def start_kubelet(self, command):
        cluster().kubelet.kill()
        cluster().kubelet = Process("kubelet", *command)

    def test_a_kubelet_that_has_no_other_way_to_the_cluster_runs_it(self):
        direct = Kubectl(cluster().apiservers[0].address, "admin")
        node.import_apilb_image()
        folder = WORK / "etc-apilb"
        folder.mkdir()
        config = (DEPLOY / "static-pod/apilb.toml").read_text()
        (folder / "apilb.toml").write_text(config.replace(json.dumps(EXAMPLE_BACKENDS), json.dumps(BACKENDS)))
        manifest = (DEPLOY / "static-pod/apilb.yaml").read_text().replace("{ path: /etc/apilb,", f"{{ path: {folder},")

        usual = cluster().kubelet.popen.args
        cluster().kubelet.kill()
        (node.STATIC_PODS / "apilb.yaml").write_text(manifest)
        self.addCleanup(cluster().wait_for_pod, "box")
        self.addCleanup(self.start_kubelet, usual)
        self.addCleanup((node.STATIC_PODS / "apilb.yaml").unlink)
        self.start_kubelet([*usual, f"--kubeconfig={kubeconfig('127.0.0.1:7443', 'kubelet')}"])

        pod = ("--namespace=kube-system", "pod/apilb-localhost")
        ready = ("wait", "--timeout=5s", "--for=condition=Ready", *pod)
        wait_for("the static pod to be ready", lambda: direct.attempt(*ready).returncode == 0, seconds=120, every=1)
        through = Kubectl("127.0.0.1:7443")
        self.assertEqual(through("exec", "box", "--", "echo", "hi"), "hi")

        shutil.copy(CA, folder / "ca.crt")
        (folder / "apilb.toml").write_text((folder / "apilb.toml").read_text().replace("#   ca =", "ca ="))
        through("exec", *pod, "--", "apilb", "reload", "--config=/etc/apilb/apilb.toml")
        status = json.loads(through("exec", *pod, "--", "apilb", "status", "--config=/etc/apilb/apilb.toml", "--json"))
        self.assertIn("/etc/apilb/ca.crt", json.dumps(status))
        container = json.loads(direct("get", *pod, "--output=json"))["status"]["containerStatuses"][0]
        self.assertEqual(container["restartCount"], 0)
        sockets = Path("/run/kubelet/pods").glob("*/volumes/*/run/apilb.sock")
        self.assertEqual([socket.stat().st_uid for socket in sockets], [65532])


class Host:
    """A network namespace on the bridge, with the example's apilb and keepalived."""

    def __init__(self, number, stack):
        self.name = f"lb{number}"
        self.inside = ("ip", "netns", "exec", self.name)
        run("ip", "netns", "add", self.name)
        stack.callback(run, "ip", "netns", "delete", self.name)
        run("ip", "link", "add", self.name, "up", "master", "pair", "type", "veth", "peer", "eth0", "netns", self.name)
        for command in (f"address add 192.0.2.{number}/24 dev eth0", "link set eth0 up", "link set lo up"):
            run("ip", "-n", self.name, *command.split())
        self.start_apilb(stack)
        stack.enter_context(
            self.start("keepalived", "--dont-fork", "--log-console", "--no-syslog", "--vrrp", "--use-file",
                       shutil.copyfile(DEPLOY / "keepalived/keepalived.conf", WORK / f"{self.name}.conf"))
        )  # fmt: skip

    def start(self, *command):
        """Each program gets a /run of its own, and a PID namespace that ends with it."""
        script = 'mount -t tmpfs tmpfs /run && mkdir /run/apilb && exec "$@"'
        return Process(self.name, *self.inside, "unshare", "--pid", "--kill-child", "sh", "-c", script, "-", *command)

    def start_apilb(self, stack):
        self.apilb = stack.enter_context(self.start(APILB, "run", "--config", DEPLOY / "keepalived/apilb.toml"))
        self.apilb.expect("serving")

    def holds_address(self):
        return "192.0.2.10/" in run("ip", "-n", self.name, "address", "show", "eth0").stdout


class KeepalivedPair(unittest.TestCase):
    def test_the_address_follows_a_living_apilb(self):
        cluster()
        stack = self.enterContext(contextlib.ExitStack())
        run("ip", "link", "add", "pair", "up", "type", "bridge")
        stack.callback(run, "ip", "link", "delete", "pair")
        for ours, real in zip(EXAMPLE_BACKENDS, BACKENDS):
            run("ip", "address", "add", f"{ours.split(':')[0]}/24", "dev", "pair")
            stack.enter_context(Process("relay", APILB, "run", "--listen", ours, "--backend", real))
        hosts = [Host(number, stack) for number in (2, 3)]
        kubectl = Kubectl("192.0.2.10:7443")
        name = "--tls-server-name=kubernetes"

        def holder(other_than=None):
            def settled():
                holders = [host for host in hosts if host.holds_address()]
                return len(holders) == 1 and holders[0] is not other_than and holders[0]

            found = wait_for("one host to hold the address", settled)
            ask = ("get", "--raw=/version", name, "--request-timeout=1s")
            wait_for("an answer at the address", lambda: kubectl.attempt(*ask).returncode == 0)
            return found

        first = holder()
        first.apilb.kill()
        second = holder(other_than=first)
        self.assertEqual(kubectl("exec", name, "box", "--", "echo", "hi"), "hi")

        first.start_apilb(stack)
        run("ip", "-n", second.name, "link", "set", "eth0", "down")
        self.assertIs(holder(other_than=second), first)
        self.assertEqual(kubectl("exec", name, "box", "--", "echo", "hi"), "hi")


class Package(unittest.TestCase):
    def test_it_holds_the_binary_the_unit_the_manual_and_completions(self):
        root = WORK / "unpacked"
        package = run(DEPLOY / "debian/build", APILB, WORK, env={"DPKG_DEB_COMPRESSOR_TYPE": "none"}).stdout.strip()
        run("dpkg-deb", "--extract", package, root)
        self.assertEqual(run(root / "usr/bin/apilb", "--version").stdout, run(APILB, "--version").stdout)
        self.assertIn("Type=notify", (root / "lib/systemd/system/apilb.service").read_text())
        manual = run(
            "man", "--warnings", "--local-file", root / "usr/share/man/man1/apilb.1.gz", env={"MANWIDTH": "200"}
        )
        self.assertEqual(manual.stderr, "")
        self.assertIn("--allow-unrestricted", manual.stdout)
        complete = 'source "$0"; COMP_WORDS=(apilb hand); COMP_CWORD=1; _apilb apilb hand apilb; echo "${COMPREPLY[@]}"'
        offered = run("bash", "-c", complete, root / "usr/share/bash-completion/completions/apilb").stdout
        self.assertEqual(offered.split(), ["handover"])
