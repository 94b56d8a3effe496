"""`grouphead run` when a worker fails: one cause, and nothing left behind."""

import json
import os
import signal
from pathlib import Path

import pytest

from tests import commands
from tests.service.tiny_jobs import ENDLESS, wait_until_gone

# A daemon in a session of its own, which ignores SIGTERM, and whose parent has exited.
_LEAVE_A_DAEMON = """
subprocess.run("trap '' TERM; sleep 600 &", shell=True, start_new_session=True)
tell(rank=self.shard, shared_memory=shared_memory())
"""


def assert_nothing_is_left(tiny, events):
    files = {Path(name) for event in events for name in event["shared_memory"]}
    assert any("mpich" in file.name for file in files)
    assert [file for file in files if file.exists()] == []
    assert tiny.processes() == []


@pytest.mark.slow
def test_a_layers_error_is_the_one_cause(tiny):
    tiny.write_layer(at_step_3=_LEAVE_A_DAEMON + "if self.shard == 1: raise KeyError('[no] luck')")
    result = tiny.run("--json")
    assert result.returncode == 1
    assert result.stderr.count("error: rank") == 1
    assert 'error: rank 1 on cpu failed after step 3: layer "probe"' in result.stderr
    assert "in at_step_3" in result.stderr
    assert "KeyError: '[no] luck'" in result.stderr
    assert f"grouphead{os.sep}runtime" not in result.stderr
    status = json.loads(result.stdout)
    assert status["state"] == "failed"
    expected = {"kind": "error", "rank": 1, "device": "cpu", "layer": "probe", "step": 3}
    assert {key: status["failure"][key] for key in expected} == expected
    assert_nothing_is_left(tiny, tiny.events(1))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("death", "told"),
    [
        ("os.kill(os.getpid(), signal.SIGKILL)", ["was killed by SIGKILL"]),
        ("import ctypes; ctypes.string_at(0)", ["was killed by SIGSEGV", "in at_step_3"]),
        ("print('last words'); os._exit(0)", ["exited with status 0", "last words"]),
        ("os.kill(os.getppid(), signal.SIGKILL); hang()", ["lost its keeper"]),
    ],
)
def test_a_sudden_death_is_the_one_cause(tiny, death, told):
    tiny.write_layer(at_step_3=f"if self.shard == 1: tell(shared_memory=shared_memory()); {death}")
    result = tiny.run()
    assert result.returncode == 1
    assert result.stdout == ""
    assert result.stderr.count("error: rank") == 1
    assert "error: rank 1 on cpu failed some time after step" in result.stderr
    assert [words for words in told if words not in result.stderr] == []
    assert_nothing_is_left(tiny, tiny.events(1))


@pytest.mark.slow
def test_nothing_outlives_a_killed_run(tiny):
    tiny.write_layer(at_step_3=_LEAVE_A_DAEMON)
    with tiny.start("--set", ENDLESS) as process:
        events = tiny.events(2)
        pids = [each.pid for each in tiny.processes()]
        os.killpg(process.pid, signal.SIGKILL)
        assert commands.finish(process).returncode == -signal.SIGKILL
    # The command, its fork server, and for each rank a keeper, a worker and a daemon.
    assert len(pids) == 8
    wait_until_gone(pids)
    assert_nothing_is_left(tiny, events)


def test_a_wrong_shape_after_a_python_layer_is_bad_input(tiny):
    source = tiny.folder / "probe_layer.py"
    source.write_text(source.read_text().replace("reshape(*bottom[0].shape)", "reshape(3, 6)"))
    result = tiny.run()
    assert result.returncode == 2
    assert "job.yaml:7" in result.stderr
    assert "Traceback" not in result.stderr


@pytest.mark.slow
def test_workers_with_different_parameters_never_join(tiny):
    tiny.write_layer(setup="self.blobs.add_blob(2 + int(os.environ['PMI_RANK']))")
    result = tiny.run()
    assert result.returncode == 1
    assert "rank 1 on cpu failed while starting: its parameters differ" in result.stderr


@pytest.mark.slow
def test_a_start_that_hangs_meets_its_deadline(tiny):
    tiny.write_layer(setup="hang()")
    result = tiny.run("--start-timeout", "1")
    assert result.returncode == 1
    assert "did not build its net within 1 s" in result.stderr
    assert tiny.processes() == []


@pytest.mark.slow
def test_a_join_that_hangs_meets_its_deadline(tiny):
    tiny.write_layer(
        setup="""
        from grouphead.comm.mpi import MpiCommunicator
        if os.environ["PMI_RANK"] == "1":
            MpiCommunicator.__init__ = lambda self: hang()
        """
    )
    result = tiny.run("--join-timeout", "1")
    assert result.returncode == 1
    assert "could not exchange a value with its peers within 1 s" in result.stderr
    assert "Traceback" not in result.stderr
    assert tiny.processes() == []


@pytest.mark.slow
def test_a_step_that_hangs_meets_its_deadline(tiny):
    tiny.write_layer(at_step_3="hang()")
    result = tiny.run("--workers", "1", "--stall-timeout", "1")
    assert result.returncode == 1
    assert "did not finish a step within 1 s" in result.stderr
    assert tiny.processes() == []


@pytest.mark.slow
def test_a_frozen_rank_is_named_and_the_job_then_goes_on(tiny):
    tiny.write_layer(at_step_3="if self.shard: tell(); os.kill(os.getpid(), signal.SIGSTOP)")
    with tiny.start("--stall-timeout", "200") as process:
        pid = tiny.events(1)[0]["pid"]
        told = next(line for line in process.stderr if "rank " in line)
        os.kill(pid, signal.SIGCONT)
        assert told.startswith("note: ")
        assert f"rank 1 (process {pid}, on cpu" in told
        assert commands.finish(process).returncode == 0


@pytest.mark.slow
def test_a_long_evaluation_is_no_stall(tiny):
    source = tiny.folder / "probe_layer.py"
    slow = 'if self.phase == "test": threading.Event().wait(5)\n        if self.phase == "train"'
    source.write_text(source.read_text().replace('if self.phase == "train"', slow))
    result = tiny.run("--workers", "1", "--set", "solver.test_initialization=false")
    assert result.returncode == 0
    assert "rank 0" not in result.stderr
