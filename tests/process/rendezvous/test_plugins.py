"""NCCL's plug-ins that share a launched rank's libfabric with MPI."""

import os
import threading
from unittest.mock import Mock

import pytest

from grouphead.host import links
from grouphead.host.devices import HostDevice
from grouphead.process.rendezvous import binding
from grouphead.process.rendezvous.launcher import LauncherRendezvous

_ON_LIBFABRIC = b"\0libfabric.so.1\0"


@pytest.fixture
def bind(monkeypatch, tmp_path):
    """Gives the provider that MPI would start with, and the notices."""
    monkeypatch.setattr(links, "_LOADER_CACHE", tmp_path / "ld.so.cache")
    monkeypatch.setattr(binding, "visible_gpus", lambda: [Mock(HostDevice, uuid="GPU-0")])

    def bind(size=2, device=None, **variables):
        site = {"LD_LIBRARY_PATH": f"/absent:{tmp_path}", "NCCL_CONF_FILE": os.devnull}
        monkeypatch.setattr(os, "environ", site | variables)
        place, console = binding.RankPlacement(0, size, 0, 1), Mock()
        options = Mock(device=device, gpus=None)
        LauncherRendezvous(place, options, console, threading.Event()).bind()
        return os.environ.get("FI_PROVIDER"), [call.args[0] for call in console.notice.mock_calls]

    return bind


def test_our_provider_does_not_hide_a_plugins_network(bind, tmp_path):
    (tmp_path / "libfabric.so.1").touch()
    (tmp_path / "libnccl-net.so").write_bytes(b"\0libibverbs.so.1\0")
    (tmp_path / "libnccl-net-ofi.so").write_bytes(_ON_LIBFABRIC)
    for name in ("ofi", "other,ofi", "libnccl-net-ofi.so", f"{tmp_path}/libnccl-net-ofi.so"):
        assert bind(NCCL_NET_PLUGIN=name) == (None, [])
    assert bind(NCCL_NET_PLUGIN="ofi", FI_PROVIDER="efa") == ("efa", [])
    assert bind() == bind(NCCL_NET_PLUGIN="none") == ("tcp", [])
    assert bind(1, NCCL_NET_PLUGIN="ofi") == bind(2, "cpu", NCCL_NET_PLUGIN="ofi") == ("tcp", [])


def test_a_plugin_that_would_get_mpis_libfabric_is_named(bind, tmp_path):
    (plugin := tmp_path / "libnccl-net.so").write_bytes(_ON_LIBFABRIC)
    (tmp_path / "ld.so.cache").write_bytes(b"\0/lib/libc.so.6\0" + bytes(plugin) + b"\0")
    provider, (notice,) = bind(LD_LIBRARY_PATH="")
    assert provider == "tcp"
    assert f"{plugin} will get MPI's libfabric" in notice
