from types import SimpleNamespace

import psutil
import pytest

from grouphead_service.coordinator.state_folder import open_coordinator
from grouphead_service.settings import CoordinatorSettings


@pytest.mark.parametrize(
    ("name", "kind"),
    [("home/state", "nfs4"), ("link/state", "nfs4"), ("home/local/state", None), ("homes", None)],
)
def test_only_a_folder_on_the_network_is_warned_of(tmp_path, monkeypatch, caplog, name, kind):
    (tmp_path / "home").mkdir()
    (tmp_path / "link").symlink_to("home")
    home = tmp_path.resolve() / "home"
    mounts = [("/", "ext4"), (home, "autofs"), (home, "nfs4"), (home / "local", "xfs")]
    listed = [SimpleNamespace(mountpoint=str(point), fstype=each) for point, each in mounts]
    monkeypatch.setattr(psutil, "disk_partitions", lambda all: listed)
    with open_coordinator(tmp_path / name, CoordinatorSettings()):
        warning = f'"{tmp_path / name}" is on a network file system ({kind})'
        assert [warning in each for each in caplog.messages] == ([True] if kind else [])
