"""What a unit of work costs apilb, nginx and HAProxy, each in its own CPU time and memory.

  benches/compare                    every cost workload
  benches/compare request tcp-bulk   only these
  benches/compare scale              every scale measurement

The load balancer has the last core to itself, and one worker. Clients and a stand-in backend use the other cores.
Keep the machine otherwise idle. Tables go to standard output, as Markdown, and progress to standard error.
"""

import argparse
import contextlib
import os
import resource
import signal
import sys
import tempfile
from pathlib import Path

from . import cost, drain, scale, tools
from .proxies import PROXIES
from .rig import Rig


def main() -> int:
    options = parse()
    names = [name for word in options.workloads or ["cost"] for name in GROUPS.get(word, [word])]
    if len(os.sched_getaffinity(0)) < 2:
        sys.exit("error: the comparison needs two cores, one of them for the load balancer alone")
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most, 1 << 16), most))
    signal.signal(signal.SIGTERM, signal.default_int_handler)

    programs = tools.find(options.apilb, options.nginx, options.haproxy)
    with contextlib.suppress(KeyboardInterrupt), tempfile.TemporaryDirectory(prefix="apilb-compare-") as folder:
        proxies = [proxy for proxy in PROXIES if not options.only or proxy.program in options.only]
        rig = Rig(Path(folder), programs, proxies, options.rounds, shrink=10 if options.quick else 1)
        print(f"{tools.describe(programs)}\nRounds: {options.rounds}; each figure is their median.")
        if options.quick:
            print("This is a quick run, with a tenth of the work: its figures mean little.")
        if workloads := [name for name in names if name in cost.WORKLOADS]:
            cost.report(rig, workloads)
        for name in names:
            if name in scale.MEASUREMENTS:
                scale.MEASUREMENTS[name](rig)
            elif name == "drain":
                drain.report(rig, options.watches or drain.SIZES)
        return 1 if rig.failures else 0
    return 1


GROUPS = {"cost": list(cost.WORKLOADS), "scale": [*scale.MEASUREMENTS, "drain"]}


def parse() -> argparse.Namespace:
    listing = "\n".join(f"{group}: {' '.join(names)}" for group, names in GROUPS.items())
    parser = argparse.ArgumentParser(
        prog="benches/compare",
        description=__doc__,
        epilog=listing,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help="a name or a group from the list below")
    parser.add_argument("--rounds", type=int, default=3, metavar="N", help="default: 3")
    parser.add_argument("--quick", action="store_true", help="a tenth of the work, to see that it runs")
    parser.add_argument("--watches", type=int, action="append", metavar="N", help="for drain; default: 10000, 100000")
    parser.add_argument("--only", action="append", choices=["apilb", "nginx", "haproxy"], help="may be repeated")
    parser.add_argument("--apilb", metavar="PATH", help="default: a release build of this checkout")
    parser.add_argument("--nginx", metavar="PATH", help="default: the one on PATH")
    parser.add_argument("--haproxy", metavar="PATH", help="default: the one on PATH")
    options = parser.parse_args()
    if unknown := set(options.workloads) - {*GROUPS, *GROUPS["cost"], *GROUPS["scale"]}:
        parser.error(f"no workload is named {' or '.join(sorted(unknown))}\n{listing}")
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")
    return options
