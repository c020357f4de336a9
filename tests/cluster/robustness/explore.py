"""Runs one seed, or random ones for some minutes. `tests/cluster/explore` starts this inside the cluster."""

import argparse
import functools
import random
import sys
import time

from robustness import checker, schedule, trial
from robustness.schedule import Fault

# Violations shown of each property.
SHOWN = 5


def main() -> int:
    parser = argparse.ArgumentParser(
        prog="tests/cluster/explore", description="The robustness test: see docs/testing.md."
    )
    choice = parser.add_mutually_exclusive_group(required=True)
    choice.add_argument("--seed", type=int, help="run this seed once")
    choice.add_argument("--minutes", type=float, help="start random seeds for this long")
    parser.add_argument("--steps", type=int, choices=range(1, len(Fault) + 1), default=len(Fault), help="faults a seed")
    options, report = parser.parse_args(), functools.partial(print, flush=True)
    deadline, passed, failed = time.monotonic() + 60 * (options.minutes or 0), 0, list[int]()
    while not (passed or failed) or time.monotonic() < deadline:
        seed = random.randrange(10**6) if options.seed is None else options.seed
        report(f"seed {seed}")
        history = trial.run(schedule.draw(seed, options.steps), lambda line: report(f"  {line}"))
        violations = checker.check(history)
        for name, found in violations.items():
            report(f"  VIOLATED {len(found)} times: {name}", *found[:SHOWN], sep="\n    ")
        report(f"  {'FAILED' if violations else 'passed'}: {history.summary()}")
        passed += not violations
        failed += [seed] if violations else []
    report(f"{passed} seeds passed, {len(failed)} failed", *failed)
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
