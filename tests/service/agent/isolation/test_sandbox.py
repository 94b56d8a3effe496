"""The walls, tried on files and processes that each test makes."""

import asyncio
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from grouphead.errors import InputError
from grouphead_service.agent.isolation import private_paths, sandbox
from grouphead_service.agent.isolation.mounts import Mounts, Policy
from grouphead_service.agent.isolation.sandbox import Request, Sandboxes
from grouphead_service.agent.process import ProcessSpec, run_process
from grouphead_service.cli.commands import daemons
from tests.service.agent.isolation.boxes import answer, require_sandbox


@pytest.fixture
def lab(tmp_path, monkeypatch):
    """A project that holds a state folder, a key and some of the service's code, and a home."""
    files = ("project/deep/state/admin.token", "project/key.pem", "project/lib/code/module.py")
    for name in (*files, "project/deep/state/work/other/weights", "home/.profile", "home/a/data"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("text")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.delenv("XDG_STATE_HOME", raising=False)
    monkeypatch.syspath_prepend(tmp_path / "project/lib/code")
    state = tmp_path / "project/deep/state"
    require_sandbox(state / "work")
    return Sandboxes(state / "work", secret=[state, tmp_path / "project/key.pem"])


def wrong(sandboxes, allowed, refused, **request):
    checks = [*allowed, *refused]
    found, _ = answer(sandboxes, f"[{', '.join(checks)}]", **request)
    return [
        check for check, could in zip(checks, found, strict=True) if could != (check in allowed)
    ]


def test_a_working_folder_opens_nothing_that_lies_hidden_in_it(lab, tmp_path):
    (tmp_path / "beside").mkdir()
    (tmp_path / "beside/admin.token").write_text("text")
    with (
        subprocess.Popen(["cat"], stdin=subprocess.PIPE) as neighbour,
        private_paths.announced([tmp_path / "beside"]),
    ):
        allowed = ["writes('project/new')", "writes('project/deep/new')", "reads('home/a/data')"]
        allowed += ["reads('project/lib/code/module.py')", "writes('/dev/shm/new')"]
        allowed += ["len(os.listdir('/proc/self/fd')) == 4"]
        refused = [
            "reads('project/deep/state/admin.token')",
            "reads('project/deep/state/work/other/weights')",
            "reads('project/key.pem')",
            "reads('beside/admin.token')",
            "writes('project/deep/state/new')",
            "writes('project/lib/code/module.py')",
            "writes('project/lib/code/new.py')",
            "writes('home/a/data')",
            "can(os.unlink, 'project/key.pem')",
            "can(os.rename, 'project/deep', 'project/moved')",
            "can(os.rename, 'project/lib', 'project/moved')",
            f"can(os.kill, {neighbour.pid}, 0)",
            f"reads('/proc/{neighbour.pid}/environ')",
        ]
        assert wrong(lab, allowed, refused, working_folder=str(tmp_path / "project")) == []
    assert (tmp_path / "project/new").exists()


def test_in_a_home_only_the_ordinary_folders_are_opened(lab, tmp_path):
    allowed = ["writes('home/a/data')", "writes('home/snapshots/new')"]
    refused = ["writes('home/.profile')", "writes('home/.bashrc')"]
    request = {"working_folder": str(tmp_path / "home"), "snapshot_prefix": "~/snapshots/lenet"}
    assert wrong(lab, allowed, refused, **request) == []


def test_no_job_can_name_what_others_run_as_its_own(lab, tmp_path, monkeypatch):
    home, project = tmp_path / "home", tmp_path / "project"
    (project / "link").symlink_to(project / "lib/code")
    policy = Policy.of_host(lab.secret, (), [home])
    closed = ["/", "/etc/cron.d", "/usr/local", "/home", "/home/ann", "/home/ann/.ssh", "/dev"]
    closed += [sys.prefix, home, home / ".config/pip", project / "deep/state/work"]
    assert [each for each in closed if policy.may_write(Path(each))] == []
    assert all(map(policy.may_write, (project, Path("/home/ann/cats"), Path("/dev/shm/cats"))))
    assert not Policy.of_host((), [project / "link/cert"], [home]).may_write(project)
    monkeypatch.setenv("LD_LIBRARY_PATH", f"{project}/lib/absent")
    assert not Policy.of_host((), (), [home]).may_write(project / "lib")
    request = {"working_folder": f"{project}/link", "snapshot_prefix": f"{project}/link/net"}
    could, notices = answer(lab, "writes('project/link/new.py')", **request)
    assert (could, len(notices)) == (False, 1)
    assert "change snapshot_prefix" in notices[0]


def test_nothing_runs_if_a_folder_is_swapped_for_a_link_as_it_is_mounted(
    lab, tmp_path, monkeypatch
):
    (working := tmp_path / "home/a b\\é/code").mkdir(parents=True)
    assert answer(lab, f"writes({str(working / 'new')!r})", working_folder=str(working))[0]
    arguments = Mounts.arguments

    def then_swap(*given):
        words = arguments(*given)
        working.parent.rename(tmp_path / "home/moved")
        working.parent.symlink_to("../project/lib")
        return words

    monkeypatch.setattr(Mounts, "arguments", then_swap)
    with pytest.raises(InputError, match="was moved or replaced"):
        answer(lab, "0", working_folder=str(working))


def test_a_cache_is_its_users_alone_and_temporary_files_are_their_jobs(lab):
    paths = "[os.environ[name] + '/mark' for name in ('XDG_CACHE_HOME', 'TMPDIR')]"
    assert answer(lab, f"list(map(writes, {paths}))", owner="ann")[0] == [True, True]
    assert answer(lab, f"list(map(reads, {paths}))", owner="ann")[0] == [True, False]
    assert answer(lab, f"list(map(reads, {paths}))", owner="bob")[0] == [False, False]


def test_a_job_that_suspends_its_keeper_still_ends_with_all_that_it_started(lab, monkeypatch):
    monkeypatch.setattr(sandbox, "_KEEPERS_SECONDS", 0)

    async def run():
        kill, log, pids = asyncio.Event(), lab.work_folder / "log", []
        script = "setsid sleep 1000 & read _ < gate; kill -STOP $PPID; echo stopped; wait"
        os.mkfifo("gate")
        async with lab.running(Request(lab.work_folder, ()), kill, print) as box:
            spec = ProcessSpec(["/bin/sh", "-c", script], os.environ, log, sandbox=box)
            running = asyncio.create_task(run_process(spec, pids.append, kill))
            while not pids:
                await asyncio.sleep(0.01)
            # As a service manager would, and the sandbox must outlast it.
            os.kill(box.pid, signal.SIGTERM)
            await asyncio.to_thread(Path("gate").write_text, "\n")
            while not log.read_text():
                await asyncio.sleep(0.01)
            # Only now, since a process has no command line in the midst of its exec.
            assert psutil.Process(pids[0]).cmdline()[-1] == script
            processes = box.processes()
            kill.set()
            await running
        return processes

    processes = asyncio.run(run())
    assert len(processes) == 5
    assert not any(each.is_running() for each in processes)


def test_a_list_of_private_paths_counts_only_while_its_service_runs(lab, tmp_path):
    stale = private_paths.state_home() / "running" / ("0" * 16)
    with private_paths.announced([tmp_path / "live"]):
        stale.write_bytes(bytes(tmp_path / "dead"))
        found = set(private_paths.of_all_services())
    assert (tmp_path / "live" in found, tmp_path / "dead" in found) == (True, False)
    assert list(stale.parent.iterdir()) == []


@pytest.mark.parametrize("program", [None, "echo 'No permissions to make namespace' >&2; exit 1"])
def test_without_a_sandbox_auto_says_what_is_open_and_on_refuses(program, monkeypatch, caplog):
    with tempfile.TemporaryDirectory() as name:
        folder, cause = Path(name), "not installed" if program is None else "No permissions"
        if program:
            (folder / "bwrap").write_text(f"#!/bin/sh\n{program}\n")
            (folder / "bwrap").chmod(0o755)
        monkeypatch.setenv("PATH", name)
        monkeypatch.setattr(sys, "path", sys.path[:])
        assert bool(shutil.which("bwrap")) == bool(program)
        flags = SimpleNamespace(sandbox="auto", hide=None, run_as=None)
        assert daemons._sandboxes(flags, folder, (), ()) is None
        assert "any job can read tokens" in caplog.text
        assert cause in caplog.text
        flags.sandbox = "on"
        with pytest.raises(InputError, match=f"--sandbox on needs a sandbox, but .*{cause}"):
            daemons._sandboxes(flags, folder, (), ())


def test_what_the_coordinator_names_stays_hidden_unless_it_is_only_a_namesake(
    lab, tmp_path, caplog
):
    for name in "far/lock", "far/admin.token", "data/train.npz", "far.key":
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("text")
    told = [bytes(tmp_path / name) for name in ("far", "far.key", "data", "absent")]
    refused = ["reads('far/admin.token')", "reads('far.key')", "writes('far/new')"]
    caplog.set_level("INFO", "grouphead_service")
    for private in told, ():
        request = {"private": private, "working_folder": str(tmp_path / "far")}
        assert wrong(lab, ["reads('data/train.npz')"], refused, **request) == []
    logged = {each.args[0].name for each in caplog.records if "also hides" in each.msg}
    assert logged == {"far", "far.key"}


def test_a_job_on_cpus_has_the_rdma_devices_and_no_gpu(lab, tmp_path, monkeypatch):
    (tmp_path / "infiniband").mkdir()
    (tmp_path / "nvidia0").touch()
    monkeypatch.setattr(sandbox, "_DEVICES", tmp_path)
    with ExitStack() as stack:
        words, _ = lab._command(Request(lab.work_folder, ()), stack, print)
    devices = [path for flag, path in pairwise(words) if flag == "--dev-bind"]
    assert devices == [str(tmp_path / "infiniband")]
    # The libraries find the devices through /sys.
    assert answer(lab, "sorted(os.listdir('/sys/class'))")[0] == sorted(
        path.name for path in Path("/sys/class").iterdir()
    )
