"""The cluster's one node: containerd, a kubelet, and a busybox image built here."""

import functools
import hashlib
import json
import os
import shutil
from pathlib import Path

from .pki import CA, NODE_ADDRESS, kubeconfig
from .process import APILB, LOGS, WORK, Process, run, wait_for

IMAGE = "cluster.test/busybox:1"
STATIC_PODS = WORK / "manifests"

CONTAINERD = f"""
version = 2
root = "/run/containerd-root"
[plugins."io.containerd.internal.v1.opt"]
path = "/run/containerd-opt"
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{IMAGE}"
disable_apparmor = true
disable_cgroup = true
restrict_oom_score_adj = true
containerd.snapshotter = "native"
cni.conf_dir = "/run/cni"
"""

KUBELET = {
    "apiVersion": "kubelet.config.k8s.io/v1beta1",
    "kind": "KubeletConfiguration",
    "featureGates": {"KubeletInUserNamespace": True},
    "authentication": {"x509": {"clientCAFile": str(CA)}, "webhook": {"enabled": False}},
    "authorization": {"mode": "AlwaysAllow"},
    "containerRuntimeEndpoint": "unix:///run/containerd/containerd.sock",
    "staticPodPath": str(STATIC_PODS),
    "podLogsDir": str(LOGS / "pods"),
    "volumePluginDir": "/run/kubelet/plugins",
    "cgroupsPerQOS": False,
    "enforceNodeAllocatable": [],
    "failSwapOn": False,
    "makeIPTablesUtilChains": False,
    "localStorageCapacityIsolation": False,
    "evictionHard": {"memory.available": "1Mi"},
    "imageGCHighThresholdPercent": 100,
    "oomScoreAdj": 0,
    "resolvConf": "",
}


def start_containerd() -> Process:
    Path("/run/cni").mkdir()
    Path("/run/cni/lo.conf").write_text(json.dumps({"cniVersion": "0.4.0", "name": "lo", "type": "loopback"}))
    (WORK / "containerd.toml").write_text(CONTAINERD)
    containerd = Process("containerd", "containerd", "--config", WORK / "containerd.toml")
    archive = _busybox_image()
    wait_for(f"containerd (see {containerd.log})", lambda: run("ctr", "version", check=False).returncode == 0)
    import_image(archive)
    return containerd


def import_image(archive: Path) -> None:
    run("ctr", "--namespace=k8s.io", "images", "import", "--snapshotter=native", archive)


@functools.cache
def import_apilb_image() -> None:
    """Builds the Containerfile, with the binary under test in place of the stage that compiles."""
    source, folder, name = Path(__file__).parents[3] / "deploy/container", WORK / "container", "localhost/apilb:0.1.0"
    run(source / "gather", APILB, folder / "build/out")
    buildah = ("buildah", f"--root={folder}/storage", f"--runroot={folder}/run", "--storage-driver=vfs")
    run(*buildah, "build", "--pull-never", f"--build-context=build={folder}/build", f"--tag={name}",
        "--file", source / "Containerfile", source)  # fmt: skip
    run(*buildah, "push", name, f"docker-archive:{folder}/image.tar:{name}")
    import_image(folder / "image.tar")
    shutil.rmtree(folder)


def start_kubelet(apiserver: str) -> Process:
    STATIC_PODS.mkdir()
    (LOGS / "pods").mkdir()
    (WORK / "kubelet.json").write_text(json.dumps(KUBELET))
    return Process(
        "kubelet", "kubelet", f"--config={WORK}/kubelet.json", f"--kubeconfig={kubeconfig(apiserver, 'kubelet')}",
        "--root-dir=/run/kubelet", "--cert-dir=/run/kubelet/pki", f"--node-ip={NODE_ADDRESS}",
    )  # fmt: skip


def pod(name: str, script: str) -> dict[str, object]:
    """A pod that runs a shell script. There is no scheduler and no pod network, so it names the node and uses its."""
    container = {"name": name, "image": IMAGE, "imagePullPolicy": "Never", "command": ["sh", "-c", script]}
    spec = {"nodeName": "localhost", "hostNetwork": True, "terminationGracePeriodSeconds": 1}
    return {"metadata": {"name": name}, "spec": {**spec, "containers": [{**container, "stdin": True}]}}


def _busybox_image() -> Path:
    folder = WORK / "image"
    root = folder / "root"
    for name in ("bin", "tmp", "www"):
        (root / name).mkdir(parents=True)
    shutil.copy("/bin/busybox", root / "bin")
    for applet in set(run("/bin/busybox", "--list").stdout.split()) - {"busybox"}:
        os.symlink("busybox", root / "bin" / applet)
    (root / "www/index.html").write_text("hello\n")
    run("tar", "-C", root, "-cf", folder / "layer.tar", ".")

    digest = hashlib.sha256((folder / "layer.tar").read_bytes()).hexdigest()
    config = {
        "architecture": run("dpkg", "--print-architecture").stdout.strip(),
        "os": "linux",
        "config": {"Env": ["PATH=/bin"], "Cmd": ["sleep", "inf"]},
        "rootfs": {"type": "layers", "diff_ids": [f"sha256:{digest}"]},
    }
    manifest = [{"Config": "config.json", "RepoTags": [IMAGE], "Layers": ["layer.tar"]}]
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "manifest.json").write_text(json.dumps(manifest))
    run("tar", "-C", folder, "-cf", folder / "image.tar", "manifest.json", "config.json", "layer.tar")
    return folder / "image.tar"
