"""Workers that `run` forks are as good as new processes, and it can do without them."""

import asyncio
import os
import signal
import subprocess
import sys

import psutil
import pytest

from grouphead_service.agent.fork_server import running_fork_server
from grouphead_service.agent.process import ProcessSpec, run_process
from tests import commands

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux has a fork server")


@pytest.mark.slow
def test_a_forked_worker_has_its_own_threads_and_streams(tiny):
    tiny.write_layer(
        at_step_3="""
        import psutil, threadpoolctl
        tell(
            is_forked="fork_server" in " ".join(psutil.Process().cmdline()),
            threads=sorted({each["num_threads"] for each in threadpoolctl.threadpool_info()}),
            streams=[os.readlink(f"/proc/self/fd/{n}").rpartition("/")[2] for n in range(3)],
        )
        """
    )
    result = tiny.run("--set=resources.threads=2")
    assert result.returncode == 0, result.stderr
    events = sorted(tiny.events(2), key=lambda event: event["streams"])
    for rank, event in enumerate(events):
        assert event["is_forked"]
        assert event["threads"] == [2]
        assert event["streams"] == ["null", f"rank-{rank}.log", f"rank-{rank}.log"]
    assert tiny.processes() == []


def test_the_server_loads_no_library_that_a_worker_must_set_up_first():
    source = "import grouphead.process.preloaded; print(open('/proc/self/maps').read())"
    maps = subprocess.check_output([sys.executable, "-c", source], env=commands.environment())
    assert b"numpy" in maps
    assert [
        name for name in (b"dnnl", b"gomp", b"libmpi", b"cupy", b"libcuda") if name in maps
    ] == []


def test_the_server_leaves_the_gpu_alone_where_its_libraries_are_installed(two_gpus):
    source = "import grouphead.process.preloaded, sys; print(*sys.modules)"
    environment = commands.environment(two_gpus.env)
    loaded = subprocess.check_output([sys.executable, "-c", source], env=environment, text=True)
    assert "grouphead.runs.trainer" in loaded.split()
    assert not {"cupy", "cudnn", "cuda", "pynvml", "torch"}.intersection(loaded.split())


def run(server, log, *, killed=False, **variables):
    """The command is what runs if the server is not used."""

    async def main():
        kill = asyncio.Event()
        if killed:
            kill.set()
        command = [sys.executable, "-c", "raise SystemExit(7)"]
        spec = ProcessSpec(command, os.environ | variables, log, fork_server=server)
        return (await run_process(spec, lambda _: None, kill)).description

    return asyncio.run(main())


def server_process():
    return max(psutil.Process().children(), key=psutil.Process.create_time)


def test_a_server_that_dies_with_a_request_waiting_is_done_without(tmp_path, monkeypatch):
    with running_fork_server() as server:
        process, request = server_process(), server.request
        process.suspend()
        monkeypatch.setattr(server, "request", lambda *a: (request(*a), process.kill())[0])
        assert run(server, tmp_path / "log") == "exited with status 7"
        assert server.is_used
        assert run(server, tmp_path / "log") == "exited with status 7"


@pytest.mark.parametrize("variables", [{"PYTHONHASHSEED": "12"}, dict.fromkeys("AB", "x" * 99_000)])
def test_an_environment_that_the_server_cannot_take_gets_a_new_process(tmp_path, variables):
    with running_fork_server() as server:
        process = server_process()
        assert run(server, tmp_path / "log", **variables) == "exited with status 7"
    assert not process.is_running()


def test_a_frozen_server_does_not_hold_up_a_kill(tmp_path):
    with running_fork_server() as server:
        (process := server_process()).send_signal(signal.SIGSTOP)
        assert run(server, tmp_path / "log", killed=True) == "was not started"
    assert not process.is_running()
