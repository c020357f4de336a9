"""Puts the comparison's load balancers in front of the cluster suite's apiservers."""

import shutil

from comparison.rig import Rig
from harness import PKI, issue_client

# The rig's name for each of the cluster's certificates.
CERTIFICATES = {"ca": "ca", "server": "apiserver", "front-proxy": "front-proxy-client", "user": "bench"}


def use_cluster_keys(rig: Rig) -> None:
    """The user `bench` may do everything, and its requests are in the audit logs."""
    issue_client("bench", "/O=dev/CN=bench")
    for ours, theirs in CERTIFICATES.items():
        for part in ("crt", "key"):
            shutil.copy(PKI / f"{theirs}.{part}", rig.folder / f"{ours}.{part}")
    rig.bundle_keys()
