"""Two instances, each behind a real sshd, are drained, listed and blocked by one command each."""

import json
import os
import socket
import unittest

from harness import APILB, WORK, Kubectl, Mode, Process, Proxy, cluster, free_port, run, wait_for
from harness.proxy import BACKENDS

HOME = WORK / "ssh"
SOCKET = "/run/apilb/apilb.sock"
BOTH = ("--host", "lb1", "--host", "root@lb2")


class Host(Proxy):
    def __init__(self, name):
        self.folder = HOME / name
        super().__init__(Mode.TERMINATE, BACKENDS[:2])

    def settings(self):
        return super().settings().replace(f"/run/{self.config.stem}.sock", f"{self.folder}/apilb.sock")


def apilb(*words, check=True):
    env = {"PATH": f"{HOME}/client:{os.environ['PATH']}"}
    return run(APILB, *words, "--socket", SOCKET, env=env, check=check)


def answer(*words):
    return json.loads(apilb(*words, *BOTH, "--json").stdout)


class TwoHosts(unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        cluster().wait_ready()
        for folder in (HOME / "client", HOME / "bin", "/run/sshd", "/run/apilb"):
            os.makedirs(folder, exist_ok=True)
        for key in ("host", "user"):
            run("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", HOME / key)
        (HOME / "bin/apilb").symlink_to(APILB)
        (HOME / "known").write_text(f"lb {(HOME / 'host.pub').read_text()}")
        (HOME / "sshd").write_text(
            f"ListenAddress 127.0.0.1\nHostKey {HOME}/host\nAuthorizedKeysFile {HOME}/user.pub\nStrictModes no\n"
            f"PidFile none\nSetEnv PATH={HOME}/bin:/usr/bin:/bin\n"
        )
        ports = {name: free_port() for name in ("lb1", "lb2", "down")}
        (HOME / "config").write_text(
            "".join(f"Host {name}\nPort {port}\n" for name, port in ports.items())
            + f"Host *\nHostName 127.0.0.1\nHostKeyAlias lb\nUserKnownHostsFile {HOME}/known\nBatchMode yes\n"
            + f"IdentityFile {HOME}/user\nIdentitiesOnly yes\n"
        )
        # ssh finds the user's own file by the password database, so the suite's is given by a wrapper.
        (HOME / "client/ssh").write_text(f'#!/bin/sh\nexec /usr/bin/ssh -F {HOME}/config "$@"\n')
        (HOME / "client/ssh").chmod(0o755)
        cls.hosts = {name: cls.enterClassContext(Host(name)) for name in ("lb1", "lb2")}
        for name, host in cls.hosts.items():
            # Each sshd sees its own instance's socket at the usual path.
            start = f"mount --bind {host.folder} /run/apilb && exec /usr/sbin/sshd -De -f {HOME}/sshd -p {ports[name]}"
            cls.enterClassContext(Process("sshd", "unshare", "--mount", "sh", "-c", start))
            wait_for("sshd", lambda port=ports[name]: socket.create_connection(("127.0.0.1", port)).close() is None)

    def open_execs(self):
        shells = []
        for host in self.hosts.values():
            shells.append(self.enterContext(Kubectl(host.address).start("exec", "-i", "box", "--", "cat")))
            shells[-1].send("open\n")
            shells[-1].expect("open")
        return shells

    def test_drain_waits_for_all_and_undrain_brings_all_back(self):
        apilb("drain", BACKENDS[1], *BOTH)
        first, second = self.open_execs()
        self.assertTrue(answer("undrain", BACKENDS[1], "--wait")["changed"])
        self.addCleanup(apilb, "undrain", BACKENDS[0], "--wait", *BOTH)
        words = ("drain", BACKENDS[0], "--wait", "--socket", SOCKET, *BOTH)
        drain = self.enterContext(Process("drain", APILB, *words, env={"PATH": f"{HOME}/client"}))
        drain.expect("lb1: waiting: 1 still open")
        drain.expect("root@lb2: waiting: 1 still open")
        first.wait()
        rows = [line.split()[:3] for line in apilb("status", *BOTH).stdout.splitlines()]
        for host in BOTH[1::2]:
            self.assertIn([host, BACKENDS[0], "draining"], rows)
        self.assertTrue(drain.running())
        second.wait()
        self.assertEqual(drain.wait(), 0)
        self.assertEqual(drain.output().count("is drained: it is empty\n"), 2)

    def test_streams_and_top_give_one_table_and_close_finds_its_host(self):
        first, second = self.open_execs()
        streams = answer("streams")["streams"]
        self.assertEqual([(each["host"], each["pod"]) for each in streams], [("lb1", "box"), ("root@lb2", "box")])
        table = apilb("streams", *BOTH).stdout
        self.assertEqual((table.count("HOST"), table.count("user:alice")), (1, 2), table)
        wait_for("top", lambda: ("user:alice", 2) in [(row["who"], row["tunnels"]) for row in answer("top")["clients"]])
        self.assertEqual([host["changed"] for host in answer("close", streams[1]["id"])["hosts"]], [False, True])
        self.assertNotEqual(second.wait(), 0)
        self.assertEqual(first.wait(), 0)

    def test_block_reaches_all_and_a_host_that_is_down_is_named_and_fails_the_command(self):
        self.addCleanup(apilb, "unblock", "user:alice", *BOTH)
        done = apilb("block", "user:alice", "--host", "down", *BOTH, check=False)
        self.assertEqual(done.returncode, 1)
        self.assertRegex(done.stderr, "error: down: .*Connection refused")
        self.assertIn("check that `ssh down apilb bridge", done.stderr)
        for host in self.hosts.values():
            self.assertIn("blocked by the rule", Kubectl(host.address).attempt("get", "--raw", "/api").stderr)
        self.assertFalse(answer("block", "user:alice")["changed"])
