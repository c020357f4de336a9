"""Inflicts a schedule on the cluster and on an apilb of its own, and records what the clients see."""

import contextlib
import json
import random
import threading
import time
from collections.abc import Callable, Iterator

from harness import Api, Apiserver, Kubectl, Mode, Proxy, cluster, wait_for
from harness.api import NETWORK_ERRORS, Encoding
from harness.workload import ALL, CONFIGMAPS, WIDGETS, Outcome, Workload

from .checker import History, Outage, Watched
from .schedule import Action, Fault, Step

# Seconds between two new watches.
WATCH_INTERVAL = 1.5
MISCONFIGURATIONS = {
    Fault.FORGET_TOKENS: "--token-auth-file=",
    Fault.DISTRUST_PROXY: "--requestheader-client-ca-file=",
}


class Clients(Workload):
    """The steady workload, with consistent lists for reads, and with new watches all the time."""

    def read(self, api: Api) -> None:
        self.call(api, "GET", random.choice([CONFIGMAPS, WIDGETS]).path(self.namespace))

    def open_watches(self, address: str, over: threading.Event) -> None:
        while not over.wait(WATCH_INTERVAL):
            began, resource = time.monotonic(), random.choice([CONFIGMAPS, WIDGETS])
            version = max(self.version, *(outcome.version for outcome in self.outcomes[-20:]))
            try:
                self.watch(address, resource, ALL, version, random.choice([Encoding.JSON, Encoding.TABLE]), "alice")
            except (AssertionError, *NETWORK_ERRORS) as error:
                self.outcomes.append(Outcome("GET", "a new watch", None, repr(error), began, time.monotonic()))


@contextlib.contextmanager
def inflicted(fault: Fault, apiserver: Apiserver) -> Iterator[None]:
    """The apiserver is as it was when the `with` ends."""
    with contextlib.ExitStack() as mend:
        match fault:
            case Fault.STOP:
                apiserver.process.popen.terminate()
                mend.callback(apiserver.start)
                mend.callback(apiserver.wait_until_stopped)
            case Fault.KILL:
                mend.enter_context(apiserver.killed())
            case Fault.FREEZE:
                mend.enter_context(apiserver.frozen())
            case Fault.CUT:
                mend.enter_context(apiserver.cut_off())
            case Fault.DELAY:
                mend.enter_context(apiserver.slowed())
            case Fault.FORGET_TOKENS | Fault.DISTRUST_PROXY:
                mend.enter_context(apiserver.killed())
                apiserver.start(MISCONFIGURATIONS[fault])
                mend.callback(apiserver.process.kill)
        yield


def act(step: Step, proxy: Proxy, usual_file: str) -> None:
    if step.action is Action.HANDOVER:
        proxy.command("handover")
    elif step.action is Action.RELOAD:
        kept = [address for index, address in enumerate(proxy.backends) if index != step.left_out]
        proxy.config.write_text(usual_file.replace(json.dumps(list(proxy.backends)), json.dumps(kept)))
        proxy.command("reload")


def run(schedule: list[Step], report: Callable[[str], None]) -> History:
    cluster().wait_ready()
    outages, returns = [], []
    with Proxy(Mode.TERMINATE) as proxy, Clients(proxy.address) as clients:
        log = clients.enter_context(Kubectl(proxy.address).start("logs", "--follow", "box"))
        wait_for("the log's first line", log.output)
        over = threading.Event()
        clients.callback(over.set)
        opener = threading.Thread(target=clients.open_watches, args=(proxy.address, over))
        opener.start()
        usual_file = proxy.config.read_text()
        for step in schedule:
            time.sleep(step.calm)
            began, victim = time.monotonic(), cluster().apiservers[step.victim]
            report(f"{time.strftime('%T', time.gmtime())} ({began:.1f}) {step}")
            process = victim.process
            with inflicted(step.fault, victim):
                time.sleep(step.lasts * step.action_at)
                act(step, proxy, usual_file)
                time.sleep(step.lasts * (1 - step.action_at))
            if step.action is Action.RELOAD:
                proxy.config.write_text(usual_file)
                proxy.command("reload")
            proxy.wait_ready()
            outages.append(Outage(step.fault, began, time.monotonic()))
            if victim.process is not process or step.action is Action.RELOAD:
                returns.append(time.monotonic())

        over.set()
        opener.join()
        clients.wait_for_progress()
        clients.finish()
        log_due = Kubectl(cluster().apiservers[0].address)("logs", "box")
        with contextlib.suppress(AssertionError):  # A log that stays behind is the checker's to report.
            wait_for("the log's last line", lambda: not log.running() or len(log.output()) >= len(log_due))
        changes = [event for history in clients.histories.values() for event in history.events()]
        watches = [
            Watched(watch.description, seen, due, watch.ended, watch.ended_at)
            for watch, seen, due in clients.seen_and_due()
        ]
        return History(outages, returns, clients.outcomes, changes, watches, log.output(), log_due, log.running())
