"""Programs under a real keeper."""

import asyncio
import sys
from pathlib import Path

import psutil
import pytest

from grouphead_service.agent.process import Exit, ProcessSpec, run_process
from tests import commands


def run(source, log, *, kill_at_start=False, leftovers=""):
    async def main():
        kill = asyncio.Event()

        def started(pid):
            if kill_at_start:
                kill.set()

        command = [sys.executable, "-c", source]
        program = ProcessSpec(command, commands.environment(), log, leftovers=leftovers)
        return await run_process(program, started, kill)

    return asyncio.run(main())


def test_an_exit_is_told_with_this_launchs_output_alone(tmp_path):
    log = tmp_path / "log"
    log.write_text("earlier\n")
    how = run("import os; os.write(1, b'out\\xff\\n'); os.write(2, b'err\\n'); os._exit(3)", log)
    assert how == Exit("exited with status 3", "The end of log:\nout\ufffd\nerr")
    assert log.read_bytes() == b"earlier\nout\xff\nerr\n"


def test_a_jobs_variables_reach_its_program_and_not_the_keeper(tmp_path):
    script = "echo $COLOUR; grep -zc ^COLOUR= /proc/$PPID/environ"
    spec = ProcessSpec(
        ["/bin/sh", "-c", script],
        commands.environment(),
        tmp_path / "log",
        variables={"COLOUR": "red"},
    )
    asyncio.run(run_process(spec, id, asyncio.Event()))
    assert spec.log.read_text() == "red\n0\n"


def test_a_kill_also_removes_the_leftovers(tmp_path):
    for name in "ours_1", "ours_2", "theirs":
        (tmp_path / name).touch()
    how = run(
        "import signal; signal.pause()",
        tmp_path / "log",
        kill_at_start=True,
        leftovers=f"{tmp_path}/ours_*",
    )
    assert how.description.startswith("was killed by SIGKILL")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["log", "theirs"]


def test_a_dead_programs_children_end_and_their_shared_memory_is_freed(tmp_path):
    source = """
import os, subprocess
from multiprocessing import shared_memory
block = shared_memory.SharedMemory(create=True, size=8)
daemon = subprocess.Popen(["sleep", "600"], start_new_session=True)
print(block.name, daemon.pid, flush=True)
os._exit(1)
"""
    run(source, tmp_path / "log")
    name, pid = (tmp_path / "log").read_text().split()[:2]
    assert not psutil.pid_exists(int(pid))
    assert not Path("/dev/shm", name).exists()


def test_a_log_that_cannot_be_opened_is_the_cause(tmp_path):
    assert run("", tmp_path).description.startswith("could not be started: [Errno 21]")


@pytest.mark.parametrize(("kills", "is_out_of_memory"), [(4, False), (5, True)])
def test_a_sigkill_is_for_want_of_memory_if_the_kernels_count_rose(
    tmp_path, monkeypatch, kills, is_out_of_memory
):
    counter = tmp_path / "vmstat"
    counter.write_text("oom 9\noom_kill 4\n")
    monkeypatch.setattr("grouphead.host.limits._PROC", tmp_path)
    source = f"""
import os, pathlib, signal
pathlib.Path({str(counter)!r}).write_text("oom 9\\noom_kill {kills}\\n")
os.kill(os.getpid(), signal.SIGKILL)
"""
    how = run(source, tmp_path / "log")
    assert how.out_of_memory is is_out_of_memory
    assert ("ran out of memory" in how.description) is is_out_of_memory
