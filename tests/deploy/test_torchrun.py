"""`grouphead worker` under the real torchrun, which listens on every interface of its namespace."""

import os
import signal
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

from tests import commands
from tests.process.rendezvous import ranks
from tests.process.rendezvous.slurm import running_slurm
from tests.process.rendezvous.torchrun.by_hand import finish
from tests.service.conftest import held, tiny
from tests.service.namespaces import ADDRESSES, namespaces

__all__ = ["held", "namespaces", "tiny"]

pytestmark = pytest.mark.deploy

_PYTHON = os.environ.get("PEER") or Path(__file__).parents[2] / ".venv-peer/bin/python"
_FOUR = "--set", "shard_size=2", "--set", "solver.snapshot=2", *ranks.MOMENTUM

_DIE_ONCE = """
if self.shard == 3 and not os.path.exists("died"):
    while not os.path.exists("out/checkpoints/step-000002.safetensors"):
        threading.Event().wait(0.02)
    open("died", "w").close()
    os.kill(os.getpid(), 9)
"""


@contextmanager
def torchrun(prefix, job, options, *flags, env=None):
    worker = sys.executable, "-Pm", "grouphead_service", "worker", "job.yaml", "--out", "out"
    agent = _PYTHON, "-m", "torch.distributed.run", *options.split(), "--no-python"
    with subprocess.Popen(
        [*prefix, *agent, *worker, *flags],
        cwd=job.folder,
        env=commands.environment({"OMP_NUM_THREADS": None} | (env or {})),
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    ) as process:
        try:
            yield process
        finally:
            process.terminate()


@pytest.mark.parametrize(
    "meeting",
    [
        "--node-rank {node} --master-addr {head}",
        "--rdzv-backend c10d --rdzv-endpoint {head} --rdzv-conf is_host={first} --local-addr {own}",
    ],
    ids=["static", "c10d"],
)
def test_two_nodes_outlast_a_killed_rank_and_end_at_the_weights_of_a_run(namespaces, tiny, meeting):
    expected = ranks.unbroken_weights(tiny, "--workers", "4", *_FOUR)
    tiny.write_layer(at_step_3=_DIE_ONCE)
    with ExitStack() as stack:
        agents = []
        for node, (name, prefix) in enumerate(namespaces.items()):
            own = meeting.format(
                node=node, first=not node, head=ADDRESSES["a"], own=ADDRESSES[name]
            )
            options = f"--nnodes 2 --nproc-per-node 2 --max-restarts 2 {own}"
            started = torchrun(prefix, tiny, options, "--overwrite", *_FOUR)
            agents.append(stack.enter_context(started))
        told = "".join(each.stderr for each in finish(agents, [0, 0]))
    assert "Resuming tiny from step 2: 4 rank(s)" in told
    assert ranks.weights(tiny.out) == expected


def test_a_stopped_torchrun_leaves_a_checkpoint_that_only_a_flag_resumes(namespaces, held):
    inside, options = namespaces["a"], "--standalone --local-addr localhost --nproc-per-node 2"
    with torchrun(inside, held, options) as agent:
        held.events(2)
        agent.send_signal(signal.SIGTERM)
        for _ in range(2):
            next(line for line in agent.stderr if "closing signal SIGTERM" in line)
        held.release()
        assert "with a checkpoint" in agent.stderr.read()
    # The restart of a new launch must not take the earlier one's run for its own.
    options = "--master-addr localhost --nproc-per-node 2"
    with torchrun(inside, held, f"{options} --max-restarts 1") as agent:
        assert finish([agent], [1])[0].stderr.count("holds another run") == 2
    for step in "", "9":
        with torchrun(inside, held, options, "--resume-if-present") as agent:
            assert f"Resuming tiny from step {step}" in finish([agent], [0])[0].stderr
    held.write_layer(at_step_3="pass")
    assert held.run("--out", "unbroken").returncode == 0
    assert ranks.weights(held.out) == ranks.weights(held.folder / "unbroken")


@pytest.mark.parametrize(("chosen", "threads"), [(None, "4"), ("1", "1")])
def test_only_the_users_own_thread_count_stands(namespaces, tiny, chosen, threads):
    tiny.write_layer(at_step_3="tell(threads=os.environ['OMP_NUM_THREADS'])")
    env = {"OMP_NUM_THREADS": chosen, "SLURM_CPUS_PER_TASK": "8", "OMP_WAIT_POLICY": "passive"}
    options, flags = "--nproc-per-node 2", ("--set", "resources.threads=null")
    with torchrun(namespaces["a"], tiny, options, *flags, env=env) as agent:
        finish([agent], [0])
    assert [event["threads"] for event in tiny.events(2)] == [threads] * 2


def test_each_rank_takes_an_emulated_gpu_of_its_own(namespaces, tiny, emulated_gpus):
    machine = emulated_gpus(2)
    tiny.write_layer(at_step_3=ranks.TELL_DEVICE)
    with torchrun(namespaces["a"], tiny, "--nproc-per-node 2", env=machine.env) as agent:
        finish([agent], [0])
    assert machine.touched() == {event["pid"]: {event["rank"]} for event in tiny.events(2)}
    assert ranks.weights(tiny.out) == ranks.unbroken_weights(tiny, env=machine.env)


def test_torchruns_that_srun_has_started_train_one_job(tiny, tmp_path_factory):
    agent = f"{_PYTHON} -m torch.distributed.run --nnodes 2 --node-rank $SLURM_PROCID --no-python"
    task = f"{agent} grouphead worker job.yaml --out out"
    with running_slurm(tmp_path_factory.mktemp("slurm")) as slurm:
        done = slurm.call("srun", "--mpi=pmi2", "-n2", "sh", "-c", task, cwd=tiny.folder)
    assert done.stderr.count("Training tiny: 2 rank(s)") == 1
    assert "a job of its own" not in done.stderr
    assert ranks.weights(tiny.out) == ranks.unbroken_weights(tiny)
