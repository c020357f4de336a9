"""What a unit of work costs apilb, nginx and HAProxy, in their own CPU time and memory and in their clients' time.

  benches/compare                    every cost workload
  benches/compare request tcp-bulk   only these
  benches/compare formats            other encodings of watches, and execs over WebSocket
  benches/compare scale              every scale measurement
  benches/compare apiserver          in front of real apiservers; needs root
  benches/compare restart            what their restarts cost a controller manager; needs root

The load balancer has the last core to itself, and one worker. Clients and a stand-in backend use the other cores.
Keep the machine otherwise idle. Tables go to standard output, as Markdown, and progress to standard error.
"""

import argparse
import contextlib
import os
import resource
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from . import cost, drain, scale, tools
from .proxies import lineup
from .rig import Rig


def main() -> int:
    options = parse()
    names = [name for word in options.workloads or ["cost"] for name in GROUPS.get(word, [word])]
    with contextlib.suppress(KeyboardInterrupt), bench(options) as rig:
        print(f"{tools.describe(rig.programs)}\nRounds: {options.rounds}; each figure is their median.")
        if options.quick:
            print("This is a quick run, with a tenth of the work: its figures mean little.")
        if workloads := [name for name in names if name in cost.WORKLOADS]:
            cost.report(rig, workloads)
        for name in names:
            if name in scale.MEASUREMENTS:
                scale.MEASUREMENTS[name](rig)
            elif name == "drain":
                drain.report(rig, options.watches or drain.SIZES)
            elif script := IN_CLUSTER.get(name):
                rig.failures += run_in_cluster(script, rig.programs.apilb, is_named=bool(options.apilb)) != 0
        return 1 if rig.failures else 0
    return 1


@contextlib.contextmanager
def bench(options: argparse.Namespace) -> Iterator[Rig]:
    if len(os.sched_getaffinity(0)) < 2:
        sys.exit("error: the comparison needs two cores, one of them for the load balancer alone")
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most, 1 << 16), most))
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    programs = tools.find(options.apilb, options.nginx, options.haproxy)
    proxies = [proxy for proxy in lineup(programs) if not options.only or proxy.program in options.only]
    with tempfile.TemporaryDirectory(prefix="apilb-compare-") as folder:
        yield Rig(Path(folder), programs, proxies, options.rounds, shrink=10 if options.quick else 1)


def run_in_cluster(script: str, apilb: Path, is_named: bool) -> int:
    sys.stdout.flush()
    names = {"APILB": str(apilb), "APILB_CLUSTER_SCRIPT": str(tools.CHECKOUT / "benches" / script)}
    command: list[str | Path] = [tools.CHECKOUT / "tests/cluster/run", *sys.argv[1:]]
    if not is_named:
        command += ["--apilb", apilb]
    return subprocess.run(command, env=os.environ | names).returncode


IN_CLUSTER = {"apiserver": "real_apiservers.py", "restart": "restarts.py"}
GROUPS = {
    "cost": list(cost.COST),
    "formats": list(cost.FORMATS),
    "scale": [*scale.MEASUREMENTS, "drain"],
    "real": list(IN_CLUSTER),
}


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
    builds = "may be repeated, to compare builds; default: a release build of this checkout"
    parser.add_argument("--apilb", action="append", metavar="PATH", help=builds)
    current = f"may be repeated; default: Debian {tools.SUITE}'s"
    parser.add_argument("--nginx", action="append", metavar="PATH", help=current)
    parser.add_argument("--haproxy", action="append", metavar="PATH", help=f"{current}, and the one on PATH")
    options = parser.parse_args()
    if unknown := set(options.workloads) - set(GROUPS).union(*GROUPS.values()):
        parser.error(f"no workload is named {' or '.join(sorted(unknown))}\n{listing}")
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")
    return options
