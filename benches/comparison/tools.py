"""Finds the programs, installs those that are missing, and builds apilb."""

import json
import os
import re
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[2]
PACKAGES = {
    "nginx": "nginx",
    "haproxy": "haproxy",
    "h2load": "nghttp2-client",
    "node": "nodejs",
    "openssl": "openssl",
    "taskset": "util-linux",
}


@dataclass(frozen=True)
class Programs:
    apilb: Path
    nginx: Path
    haproxy: Path
    nginx_version: tuple[int, ...]
    # Set where the stream module is not built in.
    nginx_stream_module: Path | None


def find(apilb: str | None, nginx: str | None, haproxy: str | None) -> Programs:
    os.environ["PATH"] += ":/usr/sbin:/sbin"
    given = {"apilb": apilb, "nginx": nginx, "haproxy": haproxy}
    for name, path in given.items():
        if path and not shutil.which(path):
            sys.exit(f"error: --{name} {path} is not a program")
    install([package for program, package in PACKAGES.items() if not shutil.which(given.get(program) or program)])

    nginx_path = which(nginx or "nginx")
    built = output(nginx_path, "-V")
    module = None
    if "--with-stream=dynamic" in built:
        module = Path(first(r"--modules-path=(\S+)", built) or "modules") / "ngx_stream_module.so"
        install([] if module.exists() else ["libnginx-mod-stream"])
    version = tuple(map(int, first(r"nginx/([\d.]+)", built).split(".")))
    return Programs(which(apilb) if apilb else build(), nginx_path, which(haproxy or "haproxy"), version, module)


def describe(programs: Programs) -> str:
    nginx = ".".join(map(str, programs.nginx_version))
    haproxy = first(r"version (\S+)", output(programs.haproxy, "-v"))
    processor = first(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()) or os.uname().machine
    return (
        f"{output(programs.apilb, '--version').strip()}, nginx {nginx}, HAProxy {haproxy}; "
        f"{len(os.sched_getaffinity(0))} cores of {processor}, Linux {os.uname().release}."
    )


def install(packages: list[str]) -> None:
    if not packages:
        return
    command = ["apt-get", "install", "-y", "-qq", "--no-install-recommends", *packages]
    if os.geteuid() != 0 or not shutil.which("apt-get"):
        sys.exit(f"error: programs are missing\nfix: on Debian or Ubuntu, sudo {' '.join(command)}")
    print(f"installing {' '.join(packages)}", file=sys.stderr)
    subprocess.run(["apt-get", "update", "-qq"], stdout=sys.stderr, check=True)
    subprocess.run(command, stdout=sys.stderr, env=os.environ | {"DEBIAN_FRONTEND": "noninteractive"}, check=True)
    # Debian starts what it installs, and nobody asked for a web server on port 80.
    if (services := {"nginx", "haproxy"} & set(packages)) and Path("/run/systemd/system").exists():
        subprocess.run(["systemctl", "disable", "--now", *services], stdout=sys.stderr, check=True)


def build() -> Path:
    command = ["cargo", "build", "--locked", "--release", "--message-format=json-render-diagnostics"]
    built = subprocess.run(command, cwd=CHECKOUT, stdout=subprocess.PIPE, text=True)
    if built.returncode:
        sys.exit("error: apilb did not build")
    return next(Path(path) for line in built.stdout.splitlines() if (path := json.loads(line).get("executable")))


def which(program: str) -> Path:
    return Path(shutil.which(program) or sys.exit(f"error: {program} is not on PATH")).absolute()


def output(*command: str | Path) -> str:
    return subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, check=True).stdout


def first(pattern: str, text: str) -> str:
    found = re.search(pattern, text)
    return found[1] if found else ""
