"""`grouphead run` under Ctrl-C and SIGTERM."""

import json
import os
import pty
import re
import shlex
import signal
from contextlib import suppress

import psutil
import pytest

from tests import commands
from tests.service.tiny_jobs import ENDLESS


def ctrl_c(tiny, process):
    os.killpg(process.pid, signal.SIGINT)


def terminate_every_process(tiny, process):
    for each in tiny.processes():
        with suppress(psutil.NoSuchProcess):
            each.terminate()


@pytest.mark.parametrize("interrupt", [ctrl_c, terminate_every_process])
@pytest.mark.slow
def test_a_signal_checkpoints_and_says_how_to_go_on(tiny, interrupt):
    tiny.write_layer(at_step_3="tell()")
    with tiny.start("--set", ENDLESS, "--json") as process:
        tiny.events(2)
        interrupt(tiny, process)
        stopped = commands.finish(process)
    status = json.loads(stopped.stdout)
    step = status["step"]
    assert (stopped.returncode, status["state"], status["error"]) == (6, "cancelled", None)
    assert f"Stopped at step {step}, with a checkpoint" in stopped.stderr
    assert tiny.processes() == []

    advice = shlex.split(re.search(r"grouphead (run .*)", stopped.stderr)[1])
    resumed = commands.run_grouphead(*advice, f"--set=solver.max_iter={step + 2}", cwd=tiny.folder)
    assert resumed.returncode == 0, resumed.stderr
    assert f"Resuming tiny from step {step}:" in resumed.stderr


def test_a_second_ctrl_c_stops_at_once(tiny):
    tiny.write_layer(at_step_3="tell(); hang()")
    with tiny.start("--stop-timeout", "1000") as process:
        tiny.events(1)
        (partial := tiny.out / ".0123456789abcdef.partial").touch()
        (own := tiny.out / ".notes.partial").touch()
        ctrl_c(tiny, process)
        assert any("Ctrl-C again" in line for line in process.stderr)
        ctrl_c(tiny, process)
        result = commands.finish(process)
    assert result.returncode == 6
    assert "without a new checkpoint" in result.stderr
    assert (partial.exists(), own.exists()) == (False, True)
    assert tiny.processes() == []


@pytest.mark.slow
def test_a_stop_that_hangs_meets_its_deadline(tiny):
    tiny.write_layer(at_step_3="tell(); hang()")
    with tiny.start("--stop-timeout", "0.5") as process:
        tiny.events(1)
        process.terminate()
        result = commands.finish(process)
    assert result.returncode == 6
    assert "did not stop within 0.5 s" in result.stderr
    assert f"run job.yaml --stop-timeout 0.5 --out {tiny.out} --resume" in result.stderr
    assert tiny.processes() == []


def test_ctrl_c_does_not_wait_for_a_start(tiny):
    tiny.write_layer(setup="tell(); hang()")
    with tiny.start("--stop-timeout", "1000") as process:
        tiny.events(1)
        ctrl_c(tiny, process)
        result = commands.finish(process)
    assert result.returncode == 6
    assert "Stopped at step 0, without a new checkpoint" in result.stderr
    assert tiny.processes() == []


@pytest.mark.slow
def test_the_checkpoint_is_written_though_the_reader_of_our_output_has_gone(tiny):
    tiny.write_layer(at_step_3="tell()")
    with tiny.start("--set", ENDLESS) as process:
        tiny.events(2)
        process.stderr.close()
        ctrl_c(tiny, process)
        assert process.wait(commands.TIMEOUT) == 6
    assert any((tiny.out / "checkpoints").iterdir())


@pytest.mark.slow
def test_a_terminal_that_closes_costs_no_training(tiny):
    tiny.write_layer(at_step_3="tell()")
    ours, theirs = pty.openpty()
    env = {"TERM": "xterm"}
    with tiny.start("--set", ENDLESS, "--json", env=env, stderr=theirs) as process:
        os.close(theirs)
        tiny.events(2)
        os.close(ours)
        process.send_signal(signal.SIGHUP)
        result = commands.finish(process)
    step = json.loads(result.stdout)["step"]
    assert result.returncode == 6
    assert [path.stem for path in (tiny.out / "checkpoints").iterdir()] == [f"step-{step:06d}"]


@pytest.mark.slow
def test_a_run_that_is_stopped_at_once_still_has_a_report(tiny):
    tiny.write_layer(at_step_3="tell(); hang()")
    with tiny.start("--set", "solver.display=1") as process:
        tiny.events(2)
        assert any(line.startswith("step ") for line in process.stderr)
        process.terminate()
        assert any("Ctrl-C again" in line for line in process.stderr)
        process.terminate()
        assert process.wait(commands.TIMEOUT) == 6
    assert re.search("Stopped after [1-3] of 30 steps on 2", (tiny.out / "report.html").read_text())
