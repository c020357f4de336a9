"""From real nginx and HAProxy to apilb and back, as docs/import.md says.

Open execs finish. No kubectl fails, given that page's nft rule: without it, one that meets the closed port is refused.
"""

import signal
import threading
import unittest
from concurrent.futures import ThreadPoolExecutor

from harness import Kubectl, cluster, wait_for
from harness.old_proxy import Switch


class Switching(unittest.TestCase):
    def test_nginx(self):
        self.there_and_back("nginx")

    def test_haproxy(self):
        self.there_and_back("haproxy")

    def there_and_back(self, tool):
        cluster().wait_ready()
        switch = self.enterContext(Switch(tool))
        kubectl, runs, done = Kubectl(switch.address), [], threading.Event()

        def loop():
            while not done.is_set():
                runs.append(kubectl.attempt("get", "pod", "box"))

        def more_runs():
            count = len(runs)
            wait_for("three more runs of kubectl", lambda: len(runs) >= count + 3)

        def open_exec():
            shell = self.enterContext(kubectl.start("exec", "-i", "box", "--", "cat"))
            shell.send("open\n")
            shell.expect("open")
            return shell

        def finish(shell, proxy):
            """The proxy that has left the port carries its exec to the end, and then exits."""
            more_runs()
            self.assertTrue(proxy.running())
            shell.send("finished\n")
            shell.expect("finished")
            self.assertEqual((shell.wait(), proxy.wait()), (0, 0))
            more_runs()

        old = switch.start_old()
        switch.wait_open()
        self.enterContext(switch.refusals_held())
        looping = self.enterContext(ThreadPoolExecutor()).submit(loop)
        self.addCleanup(done.set)

        shell, apilb = open_exec(), switch.start_apilb()
        more_runs()
        switch.quit_old(old)
        apilb.expect("took the port")
        finish(shell, old)

        shell = open_exec()
        apilb.popen.send_signal(signal.SIGQUIT)
        apilb.expect("the ports are free")
        switch.start_old()
        finish(shell, apilb)

        done.set()
        looping.result()
        self.assertEqual([run.stderr for run in runs if run.returncode], [])
