"""`grouphead worker` under MPICH's mpiexec."""

import json
import os
import shlex
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests import commands
from tests.process.rendezvous import ranks
from tests.process.rendezvous.loopback import isolated
from tests.service.tiny_jobs import wait_until_gone

_MPIEXEC = Path(sys.executable).with_name("mpiexec")


@contextmanager
def start(tiny, *flags, env=None):
    worker = [sys.executable, "-Pm", "grouphead_service", "worker", "job.yaml", "--out", tiny.out]
    with subprocess.Popen(
        [*isolated(f'exec {shlex.quote(str(_MPIEXEC))} -n 2 "$@"'), *worker, *flags],
        cwd=tiny.folder,
        env=commands.environment(env),
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def run(tiny, *flags, env=None):
    with start(tiny, *flags, env=env) as process:
        return commands.finish(process)


@pytest.mark.slow
def test_sigterm_and_resume_end_at_the_weights_of_an_unbroken_run(tiny):
    tiny.write_layer(setup="print('noise')", at_step_3=ranks.AWAIT_SIGTERM)
    with start(tiny, *ranks.MOMENTUM) as process:
        for event in tiny.events(2):
            assert event["memory"]
            assert list(Path(f"/proc/{event['pid']}/root/dev/shm").iterdir()) == []
        process.send_signal(signal.SIGTERM)
        stopped = commands.finish(process)
    assert stopped.returncode == 6, stopped.stderr
    resumed = run(tiny, *ranks.MOMENTUM, "--resume", "--json")
    assert resumed.returncode == 0, resumed.stderr
    outcome = json.loads(resumed.stdout)
    assert (outcome["state"], outcome["step"], len(outcome["workers"])) == ("succeeded", 30, 2)
    assert outcome["max_iter"] == 30
    assert ranks.weights(tiny.out) == ranks.unbroken_weights(tiny, *ranks.MOMENTUM)


@pytest.mark.parametrize(
    ("layer", "flags", "code", "cause"),
    [
        ({"at_step_3": ranks.RAISE_ON_RANK_1}, [], 1, "rank 1 on cpu failed after step 3: layer"),
        ({}, ["--set", "solver.max_itr=3"], 2, 'did you mean "max_iter"'),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [
                ({"at_step_3": "1 / 0"}, [], 1, "ZeroDivisionError"),
                ({"at_step_3": "if self.shard: hang()"}, ["--stall-timeout=5"], 1, "no step has"),
                (
                    {"setup": "if os.environ['PMI_RANK'] == '1': hang()"},
                    ["--start-timeout=15"],
                    1,
                    "rank 1 on cpu failed while starting: took over 15 s",
                ),
                (
                    {"setup": "self.blobs.add_blob(1 + int(os.environ['PMI_RANK']))"},
                    [],
                    1,
                    "ranks 0 and 1 built nets with different parameters",
                ),
            ]
        ),
    ],
)
@pytest.mark.slow
def test_a_failure_ends_the_group_with_one_cause(tiny, layer, flags, code, cause):
    tiny.write_layer(**layer)
    done = run(tiny, *flags)
    assert done.returncode == code, done.stderr
    [told] = ranks.causes(done.stderr)
    assert cause in told


@pytest.mark.slow
@pytest.mark.parametrize(
    ("left", "code"),
    [
        ("os.fork() or hang()", 0),
        ("multiprocessing.get_context('fork').Process(target=hang).start()", 0),
        ("os.fork() or hang(); 1 / 0", 1),
        ("os.fork() or hang(); self.shard and os.kill(os.getpid(), 9)", 9),
        ("os.system('sleep 600 &'); self.shard and os.kill(os.getpid(), 9)", 9),
    ],
)
def test_a_layers_child_holds_up_neither_its_rank_nor_the_launcher(tiny, left, code):
    tiny.write_layer(at_step_3=left)
    done = run(tiny, env={"TINY_JOB": tiny._mark})
    assert done.returncode == code, done.stderr
    wait_until_gone(each.pid for each in tiny.processes())


@pytest.mark.slow
@pytest.mark.parametrize("call", ["os._exit(0)", "__import__('ctypes').CDLL(None).exit(0)"])
def test_a_rank_that_exits_early_is_no_success(tiny, call):
    tiny.write_layer(at_step_3=f"if self.shard: {call}")
    done = run(tiny)
    assert done.returncode not in (0, 6)
    [told] = ranks.causes(done.stderr)
    assert told.startswith("error: rank 1 was ended by a call of")
    assert "probe_layer.py:28" in told


@pytest.mark.slow
def test_a_frozen_rank_is_named_and_the_job_then_goes_on(tiny):
    freeze = "if self.shard: tell(); os.kill(os.getpid(), signal.SIGSTOP)"
    tiny.write_layer(at_step_3=freeze)
    with start(tiny, "--stall-timeout=200") as process:
        pid = tiny.events(1)[0]["pid"]
        told = next(line for line in process.stderr if line.startswith(("note: after", "error")))
        os.kill(pid, signal.SIGCONT)
        assert told.startswith(f"note: after step 3, rank 1 (process {pid}, on cpu")
        assert commands.finish(process).returncode == 0


def test_a_rank_that_is_killed_takes_the_other_along(tiny):
    tiny.write_layer(setup="tell()", at_step_3="if self.shard: os.kill(os.getpid(), 9)")
    assert run(tiny).returncode not in (0, 6)
    wait_until_gone(event["pid"] for event in tiny.events(4))


@pytest.mark.slow
def test_each_rank_is_bound_to_its_gpu_before_a_builder_runs(tiny, emulated_gpus):
    machine = emulated_gpus(3)
    tiny.write_layer(at_step_3=ranks.TELL_DEVICE)
    (tiny.folder / "build.py").write_text(
        "import os, yaml\n"
        "assert os.environ['CUDA_VISIBLE_DEVICES'].startswith('GPU-')\n"
        "def net(): return yaml.safe_load(open('job.yaml'))['net']\n"
    )
    env = machine.env | {"CUDA_VISIBLE_DEVICES": "2,0"}
    done = run(tiny, "--set", "net={builder: 'build:net'}", env=env)
    assert done.stdout.endswith("accuracy 1.0000\n"), done.stderr
    cards = {event["pid"]: {(2, 0)[event["rank"]]} for event in tiny.events(2)}
    assert machine.touched() == cards


@pytest.mark.slow
def test_ranks_share_a_gpu_only_when_told_to(tiny, emulated_gpus):
    env = emulated_gpus(1).env
    refused = run(tiny, env=env)
    assert refused.returncode == 2
    assert "ranks 0 and 1 would share cuda:0" in ranks.causes(refused.stderr)[0]
    assert run(tiny, "--gpus", "0,0", env=env).returncode == 0
