"""Starts a cluster, and ends it."""

import contextlib
import shutil
import subprocess
import sys
from pathlib import Path

from tests.deploy.cluster import isolation, node
from tests.deploy.cluster.client import Cluster
from tests.deploy.files import ROOT
from tests.deploy.programs import require

_PACKAGES = {
    "catatonit": ["catatonit"],
    "containerd": ["containerd", "ctr"],
    "containernetworking-plugins": [str(node.CNI_PLUGINS / "bridge")],
    "coredns": ["coredns"],
    "etcd": ["etcd"],
    "iproute2": ["ip"],
    "iptables": ["iptables"],
    "kubernetes-client": ["kubectl"],
    "kubernetes-helm": ["helm"],
    "kubernetes-node": ["kubelet", "kube-proxy"],
    "kubernetes-server": ["kube-apiserver", "kube-controller-manager", "kube-scheduler"],
    "openssl": ["openssl"],
    "runc": ["runc"],
    "util-linux": ["findmnt", "nsenter", "setpriv", "unshare"],
}

# The process id may be another's by the time that this is run, hence the first test.
_ENTER = """#!/bin/sh
# Runs a command in the cluster's namespaces.
if [ "$(readlink /proc/{pid}/ns/pid)" != "{namespace}" ]; then
    echo "The cluster has ended." >&2
    exit 1
fi
exec nsenter --target {pid} {flags} setpriv --pdeathsig TERM env --chdir="$PWD" \\
    KUBECONFIG={kubeconfig} KUBECACHEDIR=/run/kubectl HELM_CACHE_HOME=/run/helm "$@"
"""


@contextlib.contextmanager
def running(folder):
    """A cluster that keeps its files in `folder`, which it makes. Only the logs are left there."""
    require(**{program: package for package, each in _PACKAGES.items() for program in each})
    folder = folder.resolve()
    folder.mkdir(parents=True)
    command = [sys.executable, "-m", node.__name__, folder, isolation.describe()]
    errors = folder / "errors.log"
    with errors.open("w") as log:
        process = subprocess.Popen(
            [*isolation.UNSHARE, *command],
            cwd=ROOT,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            # Ctrl-C must leave it up for the tests' own teardown.
            start_new_session=True,
        )
    try:
        if process.stdout.readline() != b"ready\n":
            raise RuntimeError(f"Kubernetes did not start. See {folder}/log.\n{errors.read_text()}")
        _write_enter(folder / "enter", process.pid)
        yield Cluster(folder)
    finally:
        process.communicate()
        for name in ("lib", "volumes"):
            shutil.rmtree(folder / name, ignore_errors=True)


def _write_enter(script, unshare):
    pid = int(Path(f"/proc/{unshare}/task/{unshare}/children").read_text())
    script.write_text(
        _ENTER.format(
            pid=pid,
            namespace=Path(f"/proc/{pid}/ns/pid").readlink(),
            flags=" ".join(isolation.NAMESPACES.values()),
            kubeconfig=node.KUBECONFIG,
        )
    )
    script.chmod(0o755)
