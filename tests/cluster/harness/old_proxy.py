"""A real nginx or HAProxy before the cluster, and apilb with the file that is imported from its own."""

import contextlib
import signal
import socket
from collections.abc import Iterator

from .process import APILB, WORK, Process, run, unique, wait_for
from .proxy import BACKENDS, free_port

TOOLS = ("nginx", "haproxy")


class Switch:
    """One port, which the two take in turn. `with` ends all that it has started."""

    def __init__(self, tool: str) -> None:
        self.tool, self.port, self.stack = tool, free_port(), contextlib.ExitStack()
        self.address = f"127.0.0.1:{self.port}"
        self.file = WORK / unique(tool)
        if tool == "nginx":
            servers = " ".join(f"server {backend};" for backend in BACKENDS)
            self.file.write_text(
                f"load_module /usr/lib/nginx/modules/ngx_stream_module.so; pid {self.file}.pid; events {{}}\n"
                f"stream {{ upstream api {{ {servers} }} server {{ listen {self.address}; proxy_pass api; }} }}\n"
            )
        else:
            servers = "".join(f" server s{index} {backend}\n" for index, backend in enumerate(BACKENDS))
            self.file.write_text(
                "global\n maxconn 100\ndefaults\n mode tcp\n timeout connect 10s\n"
                f"listen api\n bind {self.address}\n{servers}"
            )

    def __enter__(self) -> "Switch":
        return self

    def __exit__(self, *_: object) -> None:
        self.stack.close()

    def start_old(self) -> Process:
        """With a master process, as its unit starts it."""
        words = ("-e", "stderr", "-g", "daemon off;", "-c") if self.tool == "nginx" else ("-W", "-db", "-f")
        old = Process(self.tool, f"/usr/sbin/{self.tool}", *words, self.file)
        self.stack.callback(old.wait)
        self.stack.callback(old.popen.terminate)  # SIGKILL would leave its workers behind.
        return old

    def quit_old(self, old: Process) -> None:
        old.popen.send_signal(signal.SIGQUIT if self.tool == "nginx" else signal.SIGUSR1)

    def start_apilb(self) -> Process:
        """Returns once it is ready and waits for the port."""
        config = self.file.with_suffix(".toml")
        imported = run(APILB, "import", self.tool, self.file).stdout
        config.write_text(imported.replace("/run/apilb/apilb.sock", f"/run/{config.stem}.sock"))
        apilb = self.stack.enter_context(Process("apilb-switch", APILB, "run", "--config", config, "--wait-for-port"))
        apilb.expect(" serving ")
        return apilb

    def wait_open(self) -> None:
        wait_for(f"{self.address} to be open", lambda: self.is_open())

    def is_open(self) -> bool:
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0

    @contextlib.contextmanager
    def refusals_held(self) -> Iterator[None]:
        """The rule of docs/import.md, with which a client that meets the closed port tries again."""
        rule = f"tcp sport {self.port} tcp flags rst tcp sequence 0 drop"
        run("nft", f"table inet switch {{ chain out {{ type filter hook output priority 0; {rule}; }}; }}")
        try:
            yield
        finally:
            run("nft", "delete table inet switch")
