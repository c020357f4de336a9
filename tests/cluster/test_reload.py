"""Execs, watches and steady requests outlive 20 reloads, a broken file and a handover."""

import unittest

from harness import Flavor, Kubectl, Mode, Proxy, cluster, wait_for
from harness.workload import Workload

RELOADS = 20


class ReloadsAndHandover(unittest.TestCase):
    maxDiff = None

    @classmethod
    def setUpClass(cls):
        cluster().wait_ready()
        cls.proxy = cls.enterClassContext(Proxy(Mode.TERMINATE))
        cls.load = cls.enterClassContext(Workload(cls.proxy.address))
        cls.typed = ""
        cls.execs = [
            cls.enterClassContext(Kubectl(cls.proxy.address, flavor=flavor).start("exec", "-i", "box", "--", "cat"))
            for flavor in Flavor
        ]
        cls.type_line("started")
        good, cls.first_pid = cls.proxy.config.read_text(), cls.proxy.status()["pid"]

        for reload in range(RELOADS):
            # Every other file lacks a backend, so that each reload changes something.
            cls.proxy.config.write_text(good if reload % 2 else good.replace(', "127.0.0.13:6443"', ""))
            cls.proxy.command("reload")
            wait_for(f"reload {reload} to take effect", lambda: cls.proxy.states().count("ready") == 2 + reload % 2)
            cls.type_line(f"reload {reload}.")
            cls.load.wait_for_progress(rounds=1)
        cls.pid_after_reloads = cls.proxy.status()["pid"]

        cls.proxy.config.write_text(good.replace("backends", "backnds"))
        cls.refusal = cls.proxy.command("reload", check=False)
        cls.type_line("broken file")
        cls.load.wait_for_progress()

        cls.proxy.config.write_text(good)
        cls.proxy.command("handover")
        cls.type_line("handover")
        cls.load.wait_for_progress()
        cls.load.finish()

    @classmethod
    def type_line(cls, line):
        cls.typed += f"{line}\n"
        for process in cls.execs:
            process.send(f"{line}\n")
            process.expect(line)

    def test_reloads_happen_in_the_same_process(self):
        self.assertEqual(self.pid_after_reloads, self.first_pid)

    def test_broken_file_is_refused_with_its_error(self):
        self.assertNotEqual(self.refusal.returncode, 0)
        self.assertIn("backnds", self.refusal.stderr)

    def test_new_process_serves_after_the_handover(self):
        wait_for("the new process", lambda: self.proxy.status()["pid"] != self.first_pid)
        self.assertEqual(Kubectl(self.proxy.address)("exec", "box", "--", "echo", "hi"), "hi")

    def test_execs_echo_each_line_once_and_exit_0(self):
        for process in self.execs:
            self.assertEqual((process.wait(), process.output()), (0, self.typed))

    def test_no_request_fails(self):
        self.assertEqual(self.load.failed_reads() + self.load.failed_writes(), [])
        self.assertEqual(self.load.lost_writes(), set())

    def test_watches_go_on_with_the_true_history(self):
        self.assertEqual(self.load.broken_watches() + self.load.wrong_histories(), [])
