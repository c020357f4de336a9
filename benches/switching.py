"""How long the port is closed when one proxy leaves it to another. Run by benches/switch."""

import signal
import statistics
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from harness.old_proxy import TOOLS, Switch

ROUNDS = 10
# Between attempts to connect, and for the next proxy to settle. In seconds.
INTERVAL = 0.0005
SETTLING = 0.2


def closed_ms(switch: Switch, change: Callable[[], object]) -> float:
    """The longest time between two connections that succeeded, which is never less than the port was closed for."""
    done, opened = threading.Event(), []

    def knock() -> None:
        while not done.wait(INTERVAL):
            if switch.is_open():
                opened.append(time.monotonic())

    with ThreadPoolExecutor() as pool:
        pool.submit(knock)
        try:
            time.sleep(SETTLING / 4)
            change()
            time.sleep(SETTLING)
            switch.wait_open()
            time.sleep(SETTLING / 4)
        finally:
            done.set()
    return 1000 * max(later - earlier for earlier, later in zip(opened, opened[1:]))


def one_round(tool: str) -> tuple[float, float]:
    with Switch(tool) as switch:
        old = switch.start_old()
        switch.wait_open()
        apilb = switch.start_apilb()
        there = closed_ms(switch, lambda: switch.quit_old(old))
        apilb.expect("took the port")

        def go_back() -> None:
            apilb.popen.send_signal(signal.SIGQUIT)
            switch.start_old()

        return there, closed_ms(switch, go_back)


def main() -> None:
    print(f"The port is closed for, in {ROUNDS} rounds:")
    for tool in TOOLS:
        rounds = [one_round(tool) for _ in range(ROUNDS)]
        for name, times in zip((f"{tool} to apilb", f"apilb to {tool}"), zip(*rounds)):
            print(f"{name:18} median {statistics.median(times):5.1f} ms, longest {max(times):5.1f} ms", flush=True)


main()
