"""What the cases share: one cluster, apilb processes before it, and clients. See docs/testing.md."""

from .api import Api, Watch
from .apiserver import Apiserver, Shutdown
from .cluster import Cluster, cluster
from .kubectl import Flavor, Kubectl
from .pki import CA, CORP_CA, PKI, issue_client
from .process import APILB, WORK, Process, note, run, wait_for
from .proxy import Mode, Proxy, free_port

__all__ = [
    "APILB", "CA", "CORP_CA", "PKI", "WORK",
    "Api", "Apiserver", "Cluster", "Flavor", "Kubectl", "Mode", "Process", "Proxy", "Shutdown", "Watch",
    "cluster", "free_port", "issue_client", "note", "run", "wait_for",
]  # fmt: skip
