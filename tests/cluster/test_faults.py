"""Drills: apiservers restart, crash and go silent under steady load. Each class is one fault, inflicted once."""

import contextlib
import time
import unittest

from harness import Flavor, Kubectl, Mode, Process, Shutdown, Watch, cluster, node, note, wait_for
from harness.forwarding import Checksums
from harness.pki import kubeconfig
from harness.process import unique
from harness.workload import CONFIGMAPS, WRITERS, Resource, Workload

LEASES = "/apis/coordination.k8s.io/v1/namespaces"
ACCOUNTS = Resource("serviceaccounts", "ServiceAccount")


class Drill:
    maxDiff = None
    # A write in flight may have been applied, so it fails and is not replayed. A writer has one at a time.
    writes_that_may_fail = len(WRITERS)

    @classmethod
    def setUpClass(cls):
        cls.proxy = cluster().proxies[Mode.TERMINATE]
        cls.prepare()
        cls.other_watches = [apiserver.open_watches("configmaps") for apiserver in cluster().apiservers]
        # The apiservers close this drill's watches a moment after its end, and the next one must not count them.
        cls.addClassCleanup(cls.settle, lambda: [-sum(cls.count_watches())], at_least=0)
        cls.load = cls.enterClassContext(Workload(cls.proxy.address))
        cls.inflict()
        cluster().wait_ready()
        cls.request_shares = cls.settle(cls.measure_request_shares, at_least=28)
        cls.watch_counts = cls.settle(cls.count_watches, at_least=2)
        cls.load.finish()
        note(
            f"{cls.__name__}: {len(cls.load.outcomes)} requests, {len(cls.load.failed_reads())} failed reads, "
            f"{len(cls.load.failed_writes())} failed writes, slowest read {cls.load.slowest_read():.1f} s; "
            f"afterwards {cls.request_shares} % of requests and {cls.watch_counts} watches"
        )

    @classmethod
    def prepare(cls):
        cluster().wait_ready()

    @staticmethod
    def settle(measure, at_least):
        """The first measurement in which each backend has its share, or the last one before we give up."""
        seen = []
        with contextlib.suppress(AssertionError):
            wait_for("load to return", lambda: seen.append(measure()) or min(seen[-1]) >= at_least, every=1)
        return seen[-1]

    @classmethod
    def measure_request_shares(cls):
        path = f"{CONFIGMAPS.path(cls.load.namespace)}/first"
        before = [apiserver.requests_served(path) for apiserver in cluster().apiservers]
        cls.load.wait_for_progress()
        served = [apiserver.requests_served(path) - then for apiserver, then in zip(cluster().apiservers, before)]
        return [100 * count // sum(served) for count in served]

    @classmethod
    def count_watches(cls):
        counts = [apiserver.open_watches("configmaps") for apiserver in cluster().apiservers]
        return [count - other for count, other in zip(counts, cls.other_watches)]

    def test_no_read_fails(self):
        self.assertEqual(self.load.failed_reads(), [])

    def test_no_write_fails_but_those_in_flight(self):
        self.assertLessEqual(len(self.load.failed_writes()), self.writes_that_may_fail, self.load.failed_writes())

    def test_no_write_is_replayed(self):
        self.assertEqual(self.load.replayed_writes(), [])

    def test_no_acknowledged_write_is_lost(self):
        self.assertEqual(self.load.lost_writes(), set())

    def test_no_watch_breaks(self):
        self.assertEqual(self.load.broken_watches(), [])

    def test_each_watch_sees_the_true_history(self):
        self.assertEqual(self.load.wrong_histories(), [])

    def test_each_backend_regains_its_share_of_requests(self):
        self.assertGreaterEqual(min(self.request_shares), 28, self.request_shares)

    def test_each_backend_regains_watches(self):
        self.assertGreaterEqual(min(self.watch_counts), 2, self.watch_counts)


class Rolling(Drill):
    """Apiservers with the flags `shutdown` come back with the flags `then`, ready for the next class."""

    writes_that_may_fail = 0

    @classmethod
    def prepare(cls):
        cluster().use(cls.shutdown)

    @classmethod
    def inflict(cls):
        cls.kubectl = Kubectl(cls.proxy.address)
        cls.load.create(ACCOUNTS, "before")
        cls.quiet = cls.enterClassContext(cls.kubectl.start("get", ACCOUNTS.plural, "-w", f"-n={cls.load.namespace}"))
        cls.quiet.expect("before")
        cls.start_controller_manager()
        cls.kubectl("wait", "--timeout=50s", "--for=condition=Ready", "node/localhost")
        cls.ready_before = cls.node_ready()
        cls.forwards = {
            flavor: cls.enterClassContext(Checksums(Kubectl(cls.proxy.address, flavor=flavor)))
            for flavor in (Flavor.WEBSOCKET, Flavor.SPDY)
        }

        for apiserver in cluster().apiservers:
            apiserver.stop()
            apiserver.shutdown = cls.then
            apiserver.start()
            # The pause between nodes of a brisk upgrade.
            time.sleep(3)
            cls.proxy.wait_ready()
        for forward in cls.forwards.values():
            forward.finish()

    @classmethod
    def start_controller_manager(cls):
        cls.lease_name = unique("controller-manager")
        manager = Process(
            "controller-manager", "kube-controller-manager", f"--kubeconfig={kubeconfig(cls.proxy.address, 'admin')}",
            "--secure-port=0", "--controllers=node-lifecycle-controller",
            f"--leader-elect-resource-name={cls.lease_name}",
        )  # fmt: skip
        cls.manager = cls.enterClassContext(manager)
        cls.manager.expect("successfully acquired lease")
        cls.lease_before = cls.lease()

    @classmethod
    def lease(cls):
        return cluster().apiservers[0].api().json("GET", f"{LEASES}/kube-system/leases/{cls.lease_name}")["spec"]

    @staticmethod
    def node_ready():
        conditions = cluster().apiservers[0].api().json("GET", "/api/v1/nodes/localhost")["status"]["conditions"]
        return [(each["status"], each["lastTransitionTime"]) for each in conditions if each["type"] == "Ready"]

    def test_quiet_kubectl_watch_lives_on_and_prints_no_extra_row(self):
        self.load.create(ACCOUNTS, "after")
        self.quiet.expect("after")
        self.assertEqual([row.split()[0] for row in self.quiet.output().splitlines()], ["NAME", "before", "after"])

    def test_each_connection_through_a_port_forward_arrives_whole(self):
        for flavor, forward in self.forwards.items():
            with self.subTest(flavor):
                note(
                    f"{flavor.value}: {sum(forward.results)} of {len(forward.results)} forwarded connections were whole"
                )
                self.assertGreaterEqual(len(forward.results), 200)
                self.assertEqual(forward.results.count(False), 0)
                self.assertTrue(forward.kubectl.running(), forward.kubectl.output()[-2000:])

    def test_controller_manager_keeps_its_lease(self):
        renewed = self.lease()["renewTime"]
        wait_for("a renewal of the lease", lambda: not self.manager.running() or self.lease()["renewTime"] > renewed)
        self.assertTrue(self.manager.running(), self.manager.output()[-2000:])
        self.assertEqual(self.lease() | {"renewTime": None}, self.lease_before | {"renewTime": None})

    def test_node_stays_ready_and_runs_a_new_pod(self):
        name = unique("after-restart")
        cluster().apiservers[0].api().json("POST", "/api/v1/namespaces/default/pods", node.pod(name, "sleep inf"))
        self.addCleanup(self.kubectl, "delete", "pod", name, "--wait=false")
        cluster().wait_for_pod(name)
        self.assertEqual(self.node_ready(), self.ready_before)


class RollingAnnounced(Rolling, unittest.TestCase):
    shutdown, then = Shutdown.ANNOUNCED, Shutdown.KUBEADM


class RollingKubeadm(Rolling, unittest.TestCase):
    shutdown, then = Shutdown.KUBEADM, Shutdown.ANNOUNCED


class Outage(Drill):
    """The second apiserver fails, and is mended only once every client has got on without it."""

    @classmethod
    def inflict(cls):
        victim = cluster().apiservers[1]
        target = f"{ACCOUNTS.path(cls.load.namespace)}?watch=1"
        cls.passthrough = []

        def add_watches():
            for _ in range(9):
                cls.passthrough.append(Watch(cluster().proxies[Mode.PASSTHROUGH].address, target))
                cls.addClassCleanup(cls.passthrough[-1].close)
            return victim.open_watches(ACCOUNTS.plural)

        # It may still be in its slow start after the last drill.
        cls.on_victim = wait_for("a watch on the victim", add_watches, every=2)

        with cls.fault(victim):
            began = time.monotonic()
            cls.load.create(ACCOUNTS, "during")
            with contextlib.suppress(AssertionError):
                wait_for("passthrough", lambda: all(watch.ended or watch.saw("during") for watch in cls.passthrough))
            note(f"{cls.__name__}: passthrough clients were freed after {time.monotonic() - began:.1f} s")
            cls.freed = sum(watch.ended is not None for watch in cls.passthrough)
            cls.load.wait_for_progress()

    def test_passthrough_frees_the_clients_of_that_backend_and_no_others(self):
        self.assertEqual(self.freed, self.on_victim)


class Kill(Outage, unittest.TestCase):
    fault = staticmethod(lambda apiserver: apiserver.killed())


class Cut(Outage, unittest.TestCase):
    fault = staticmethod(lambda apiserver: apiserver.cut_off())


class Freeze(Outage, unittest.TestCase):
    fault = staticmethod(lambda apiserver: apiserver.frozen())
