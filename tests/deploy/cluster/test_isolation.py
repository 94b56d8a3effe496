"""A cluster leaves the machine as it was, and does not start where it might not."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from tests.deploy.cluster import isolation
from tests.deploy.cluster.launch import running
from tests.deploy.cluster.node import PAUSE_IMAGE
from tests.deploy.cluster.pods import pod
from tests.deploy.files import ROOT

pytestmark = pytest.mark.deploy

# Written out, so that one which is dropped from the isolation is still compared.
SETTINGS = """
    /proc/sys/vm/overcommit_memory /proc/sys/vm/panic_on_oom
    /proc/sys/kernel/panic /proc/sys/kernel/panic_on_oops
    /proc/sys/kernel/keys/root_maxkeys /proc/sys/kernel/keys/root_maxbytes
    /proc/sys/net/ipv4/ip_forward /proc/sys/net/ipv4/conf/all/route_localnet
    /proc/sys/net/netfilter/nf_conntrack_max /sys/module/nf_conntrack/parameters/hashsize
    /etc/hosts /etc/resolv.conf
""".split()  # noqa: SIM905
FOLDERS = """
    /etc/cni /opt/containerd /run/containerd /usr/libexec/kubernetes
    /var/lib/cni /var/lib/containerd /var/lib/kubelet /var/log/pods
""".split()  # noqa: SIM905


def settings():
    return {name: Path(name).read_text() for name in SETTINGS if Path(name).exists()}


# Read before any test runs, since the first cluster of a session would be the one to change them.
FIRST_SETTINGS = settings()


def machine():
    return {
        "cgroups": sorted(folder for folder, _, _ in os.walk("/sys/fs/cgroup")),
        "settings": settings(),
        "folders": {name: Path(name).stat().st_mtime for name in FOLDERS if Path(name).exists()},
        "mounts": Path("/proc/self/mountinfo").read_text(),
        "interfaces": socket.if_nameindex(),
        "routes": Path("/proc/net/route").read_text(),
        "name": socket.gethostname(),
    }


def test_the_machine_is_the_same_during_and_after_a_cluster_that_runs_a_pod(tmp_path):
    before = machine() | {"settings": FIRST_SETTINGS}
    with running(tmp_path / "cluster") as cluster, cluster.namespace() as namespace:
        namespace.apply(pod("idle", PAUSE_IMAGE, ["/pause", "-P"]))
        namespace.wait("pod/idle", "Ready")
        assert machine() == before
        # The kubelet did write its settings, but to the plain files.
        assert cluster.run(["cat", "/proc/sys/kernel/panic"]).stdout.strip() == "10"
    assert machine() == before
    assert cluster.run(["true"]).stderr == "The cluster has ended.\n"


def test_a_second_cluster_is_apart_and_ends_when_its_starter_is_killed(cluster, tmp_path):
    command = [sys.executable, "-m", "tests.deploy.cluster", tmp_path / "second"]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, text=True) as starter:
        try:
            assert starter.stdout.readline().startswith("Ready")
            processes = psutil.Process(starter.pid).children(recursive=True)
            assert {"etcd", "containerd", "kubelet"} <= {each.name() for each in processes}
            with cluster.namespace() as namespace:
                query = [tmp_path / "second/enter", "kubectl", "get", "namespaces"]
                listing = subprocess.check_output(query, text=True)
                assert "kube-system" in listing
                assert namespace.name not in listing
        finally:
            starter.kill()
    # The first is `unshare`, which waits for the rest. When it is reaped is up to the machine.
    assert not psutil.wait_procs(processes[1:], timeout=60)[1]


def refusal(code, folder):
    """The gaps that `code` is refused for. It runs in namespaces of its own, and starts nothing."""
    start = "import sys, pathlib; from tests.deploy.cluster.isolation import *"
    start += "; machine, folder = sys.argv[1], pathlib.Path(sys.argv[2])"
    command = [sys.executable, "-c", f"{start}\n{code}", isolation.describe(), folder]
    result = subprocess.run(
        [*isolation.UNSHARE, *command], cwd=ROOT, capture_output=True, text=True
    )
    assert result.returncode == 1
    first, *gaps = result.stderr.splitlines()
    assert first.startswith("Refusing to start Kubernetes")
    return gaps


def test_namespaces_alone_are_refused(tmp_path):
    gaps = refusal("check(machine)", tmp_path)
    assert "/var/lib is the machine's own" in gaps
    assert "/proc/sys/kernel/panic is the kernel's own" in gaps
    assert "/sys/fs/cgroup is writable" in gaps


def test_nothing_is_mounted_in_the_callers_namespaces(tmp_path):
    gaps = refusal("isolate(describe(), folder)", tmp_path)
    assert gaps == [f"{kind} is the machine's own" for kind in ("net", "mnt", "pid", "ipc", "uts")]
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("change", "gap"),
    [
        ("umount /proc/sys/vm/panic_on_oom", "/proc/sys/vm/panic_on_oom is the kernel's own"),
        ("umount /var/log", "/var/log is the machine's own"),
        ("ip route add default dev pods", "there is a route to default"),
        ("ip link add other up type bridge", "the interface other may lead out"),
    ],
)
def test_one_gap_is_enough_to_refuse(change, gap, tmp_path):
    code = f"isolate(machine, folder); subprocess.run({change.split()}); check(machine)"
    assert refusal(code, tmp_path) == [gap]


def test_a_missing_program_is_named_with_its_package(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    expected = r"kubelet \(from the package kubernetes-node\)"
    with pytest.raises(pytest.fail.Exception, match=expected), running(tmp_path / "cluster"):
        pass
