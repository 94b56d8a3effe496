import os

import pytest

from grouphead_service.agent.isolation import packages
from tests.service.agent.isolation.boxes import write_wheel


@pytest.fixture
def built(tmp_path, monkeypatch):
    """What was built, by a stand-in for pip. Other tests run the real one."""
    calls = []

    def build(folder, wanted):
        calls.append(wanted)
        folder.mkdir()
        (folder / "complete").write_text("1000")

    monkeypatch.setenv("GROUPHEAD_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(packages, "_build", build)
    return calls


def provided(wanted, owner="ann"):
    folder, lock = packages.provide(wanted, owner)
    lock.close()
    return folder


def test_an_environment_is_built_again_only_for_another_user_or_a_changed_file(built, tmp_path):
    wheel = str(write_wheel(tmp_path, 1))
    assert provided([wheel, "a"]) == provided(["a", wheel]) != provided([wheel, "a"], "bob")
    assert len(built) == 2
    write_wheel(tmp_path, 1000)
    provided([wheel, "a"])
    assert len(built) == 3


@pytest.mark.parametrize(("limit", "value"), [("_MOST_KEPT", 2), ("_MOST_BYTES", 2500)])
def test_the_least_recently_used_go_unless_a_job_has_them(built, monkeypatch, limit, value):
    held, lock = packages.provide(["held"], "ann")
    folders = [held, provided(["old"]), provided(["new"])]
    for age, folder in enumerate(reversed(folders), 1):
        os.utime(folder / "complete", (0, folder.stat().st_mtime - age))
    monkeypatch.setattr(packages, limit, value)
    with lock:
        folders.append(provided(["newest"]))
    assert [folder.exists() for folder in folders] == [True, False, True, True]
