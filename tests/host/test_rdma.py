"""On a made-up /sys and /dev, with the files' words as the kernel writes them."""

import resource
import shutil

import pytest

from grouphead.diagnostics.doctor.checks import check_rdma
from grouphead.host import rdma

_PORT = "sys/class/infiniband/mlx5_0/ports/1"
_FILES = {
    f"{_PORT}/state": "4: ACTIVE\n",
    f"{_PORT}/link_layer": "InfiniBand\n",
    f"{_PORT}/rate": "400 Gb/sec (4X NDR)\n",
    "sys/class/infiniband/mlx5_1/ports/1/state": "1: DOWN\n",
    "sys/class/infiniband/mlx5_1/ports/1/link_layer": "Ethernet\n",
    "dev/infiniband/uverbs0": "",
    "proc/self/status": "CapPrm:\t0000000000004000\nCapEff:\t0000000000000000\nCapBnd:\tffff\n",
}


@pytest.fixture
def root(tmp_path, monkeypatch):
    for name, text in _FILES.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(rdma, "_count_devices", lambda: 2)
    monkeypatch.setattr(resource, "getrlimit", lambda _: (resource.RLIM_INFINITY,) * 2)
    return tmp_path


def warning(root):
    row = check_rdma(root)
    assert row.status == "warning"
    return row.message


def test_ports_are_listed(root):
    row = check_rdma(root)
    assert (row.status, row.message) == (
        "passed",
        "mlx5_0:1 (InfiniBand, 400 Gb/sec, active), mlx5_1:1 (Ethernet, unknown, down)",
    )
    assert [port["name"] for port in row.details["ports"]] == ["mlx5_0:1", "mlx5_1:1"]
    assert check_rdma(root / "dev").status == "skipped"


def test_a_container_without_the_device_files_is_told(root):
    shutil.rmtree(root / "dev")
    assert "give it to the container" in warning(root)


def test_a_port_that_no_subnet_manager_has_set_up_is_of_no_use(root):
    (root / _PORT / "state").write_text("2: INIT\n")
    assert "subnet manager" in warning(root)


@pytest.mark.parametrize(("count", "fix"), [(None, "install rdma-core"), (0, "has no driver")])
def test_missing_libraries_are_named(root, monkeypatch, count, fix):
    monkeypatch.setattr(rdma, "_count_devices", lambda: count)
    assert fix in warning(root)


def test_locked_memory_needs_a_high_limit_or_the_capability(root, monkeypatch):
    monkeypatch.setattr(resource, "getrlimit", lambda _: (8 << 20,) * 2)
    assert "only 8,192 KiB of memory may be locked" in warning(root)
    (root / "proc/self/status").write_text("CapEff:\t0000000000004000\n")
    assert check_rdma(root).status == "passed"
