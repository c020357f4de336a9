"""Finds the programs, installs those that are missing, and builds apilb."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[2]
CACHE = Path(os.environ.get("APILB_TOOLS") or Path(os.environ.get("XDG_CACHE_HOME", "~/.cache"), "apilb/tools"))
PACKAGES = {"h2load": "nghttp2-client", "node": "nodejs", "openssl": "openssl", "taskset": "util-linux"}
# The Debian suite that has current releases of both peers.
SUITE = "forky"


@dataclass(frozen=True)
class Peer:
    program: str
    path: Path
    version: tuple[int, ...]
    # Set where nginx's stream module is not built in.
    stream_module: Path | None = None

    @property
    def name(self) -> str:
        return f"{'HAProxy' if self.program == 'haproxy' else self.program} {'.'.join(map(str, self.version))}"


@dataclass(frozen=True)
class Programs:
    apilb: Path
    # By the name that each was given. They take turns with the rest, and get no ratio.
    other_builds: dict[str, Path]
    # The first is an nginx, which is also the stand-in backend.
    peers: list[Peer]


def find(apilb: list[str] | None, nginx: list[str] | None, haproxy: list[str] | None) -> Programs:
    os.environ["PATH"] += ":/usr/sbin:/sbin"
    install([package for program, package in PACKAGES.items() if not shutil.which(program)])
    peers = [find_nginx(which(path)) for path in nginx or [current("nginx")]]
    # An older HAProxy is the cheaper one in some workloads, so the machine's own runs too.
    haproxy = haproxy or [current("haproxy"), *filter(None, [shutil.which("haproxy")])]
    peers += [Peer("haproxy", path, version(r"version ([\d.]+)", output(path, "-v"))) for path in map(which, haproxy)]
    ours, *others = apilb or [str(build())]
    return Programs(which(ours), {name: which(name) for name in others}, peers)


def find_nginx(path: Path) -> Peer:
    built, module = output(path, "-V"), None
    if "--with-stream=dynamic" in built:
        module = Path(first(r"--modules-path=(\S+)", built) or "modules") / "ngx_stream_module.so"
        if (unpacked := path.parents[1] / "root").is_dir():
            module = unpacked / module.relative_to("/")
    return Peer("nginx", path, version(r"nginx/([\d.]+)", built), module)


def current(program: str) -> str:
    folder = CACHE.expanduser() / f"peers-{SUITE}"
    if not folder.is_dir():
        unpack_peers(folder)
    return str(folder / "bin" / program)


def unpack_peers(folder: Path) -> None:
    """With their own libraries and loader, so that the machine's packages stay as they are."""
    keys = Path("/usr/share/keyrings/debian-archive-keyring.gpg")
    targets = ("apt-get", "indextargets", "--format", "$(REPO_URI)", "Label: Debian")
    if not keys.exists() or not (mirror := first(r"(\S+)", output(*targets))):
        sys.exit(
            "error: no Debian mirror is known\nfix: run apt-get update, or name the peers with --nginx and --haproxy"
        )
    print(f"unpacking nginx and HAProxy of Debian {SUITE} in {folder}", file=sys.stderr)
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as name:
        scratch = Path(name)
        for part in ("lists/partial", "archives/partial", "peers/bin"):
            (scratch / part).mkdir(parents=True)
        (scratch / "sources.list").write_text(f"deb [signed-by={keys}] {mirror} {SUITE} main\n")
        (scratch / "status").touch()
        settings = (
            f"Dir::Etc::SourceList={scratch}/sources.list",
            "Dir::Etc::SourceParts=-",
            f"Dir::State::Lists={scratch}/lists",
            f"Dir::State::Status={scratch}/status",
            f"Dir::Cache={scratch}",
            "Debug::NoLocking=true",
            "APT::Sandbox::User=root",
        )
        apt = ["apt-get", "-qq", *(f"-o{setting}" for setting in settings)]
        subprocess.run([*apt, "update"], stdout=sys.stderr, check=True)
        download = ("install", "-y", "--download-only", "--no-install-recommends")
        subprocess.run([*apt, *download, "haproxy", "nginx", "libnginx-mod-stream"], stdout=sys.stderr, check=True)
        for package in scratch.glob("archives/*.deb"):
            subprocess.run(["dpkg-deb", "-x", package, scratch / "peers/root"], check=True)
        loader = folder / next((scratch / "peers").glob("root/usr/lib/*/ld-linux-*")).relative_to(scratch / "peers")
        for program in ("nginx", "haproxy"):
            words = (loader, "--library-path", loader.parent, folder / "root/usr/sbin" / program)
            (scratch / "peers/bin" / program).write_text(f'#!/bin/sh\nexec {shlex.join(map(str, words))} "$@"\n')
            (scratch / "peers/bin" / program).chmod(0o755)
        (scratch / "peers").rename(folder)


def describe(programs: Programs) -> str:
    processor = first(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()) or os.uname().machine
    return (
        f"{output(programs.apilb, '--version').strip()}; "
        f"{len(os.sched_getaffinity(0))} cores of {processor}, Linux {os.uname().release}."
    )


def version(pattern: str, text: str) -> tuple[int, ...]:
    if not (found := first(pattern, text)):
        sys.exit(f"error: this names no version of nginx or HAProxy: {text.strip()}")
    return tuple(map(int, found.split(".")))


def install(packages: list[str]) -> None:
    if not packages:
        return
    command = ["apt-get", "install", "-y", "-qq", "--no-install-recommends", *packages]
    if os.geteuid() != 0 or not shutil.which("apt-get"):
        sys.exit(f"error: programs are missing\nfix: on Debian or Ubuntu, sudo {' '.join(command)}")
    print(f"installing {' '.join(packages)}", file=sys.stderr)
    subprocess.run(["apt-get", "update", "-qq"], stdout=sys.stderr, check=True)
    subprocess.run(command, stdout=sys.stderr, env=os.environ | {"DEBIAN_FRONTEND": "noninteractive"}, check=True)


def build() -> Path:
    command = ["cargo", "build", "--locked", "--release", "--message-format=json-render-diagnostics"]
    built = subprocess.run(command, cwd=CHECKOUT, stdout=subprocess.PIPE, text=True)
    if built.returncode:
        sys.exit("error: apilb did not build")
    return next(Path(path) for line in built.stdout.splitlines() if (path := json.loads(line).get("executable")))


def which(program: str) -> Path:
    return Path(shutil.which(program) or sys.exit(f"error: {program} is not a program")).absolute()


def output(*command: str | Path) -> str:
    return subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, check=True).stdout


def first(pattern: str, text: str) -> str:
    found = re.search(pattern, text)
    return found[1] if found else ""
