"""A link between GPUs that breaks in the midst of a run, wherever the host is then waiting."""

import json
import threading
from contextlib import closing

import pytest

from grouphead import DeviceError, load_job
from grouphead.backends.selection import open_backend
from grouphead.comm.nccl import NcclCommunicator, new_unique_id
from tests.emulator import collectives
from tests.process.rendezvous import test_mpiexec
from tests.service.cluster import Cluster
from tests.service.tiny_jobs import TinyJob
from tests.training.jobs import metrics

_BREAK = "from tests.emulator.collectives import break_link; break_link()"
_CAUSE = "NCCL failed on rank 1 (NCCL_ERROR_REMOTE_ERROR"
_FLAGS = ("--set", "solver.display=1", "--set", "solver.snapshot=2", "--json")
_BREAK_ONCE = """
mark = {path!r}
if self.shard == 1 and not os.path.exists(mark):
    open(mark, "w").close()
    from tests.emulator.collectives import break_link
    break_link()
"""

# What rank 1's layer does in its fourth step, and the steps that both ranks can then finish.
_WAITS = {
    "host mirror": (_BREAK, 3),
    "own get": (
        f"{_BREAK}; import cupy; self.forward = lambda bottom, top: cupy.ones(1).get()",
        3,
    ),
    "step's result": (f"{_BREAK}; self.forward = self.backward = lambda *_: None", 3),
    "all-gather": (
        "from grouphead.training import replica as a; gather = a.any_rank\n"
        "    from tests.emulator.collectives import break_link\n"
        "    a.any_rank = lambda *arguments: break_link() or gather(*arguments)",
        4,
    ),
}


@pytest.fixture
def tiny(tmp_path):
    with closing(TinyJob(tmp_path)) as job:
        yield job


def assert_lost_cleanly(tiny, result, good_steps):
    assert result.returncode == 1, result.stderr
    assert result.stderr.count("error: rank") == 1
    assert _CAUSE in result.stderr
    failure = json.loads(result.stdout)["failure"]
    assert (failure["kind"], failure["rank"]) == ("lost", 1)
    # The host reads a step's result only once it has queued the next.
    steps = [row["step"] for row in metrics(tiny.out, "train")]
    assert steps in (list(range(1, good_steps)), list(range(1, good_steps + 1)))
    assert [each.name for each in (tiny.out / "checkpoints").iterdir()] == [
        "step-000002.safetensors"
    ]
    assert not (tiny.out / "weights.safetensors").exists()


@pytest.mark.parametrize(
    "wait", [next(iter(_WAITS)), *(pytest.param(w, marks=pytest.mark.slow) for w in [*_WAITS][1:])]
)
@pytest.mark.slow
def test_run_ends_with_the_cause_and_keeps_nothing_from_after_it(wait, tiny, emulated_gpus):
    code, good_steps = _WAITS[wait]
    tiny.write_layer(at_step_3=f"if self.shard == 1:\n    {code}")
    assert_lost_cleanly(tiny, tiny.run(*_FLAGS, env=emulated_gpus(2).env), good_steps)
    assert tiny.processes() == []


@pytest.mark.slow
def test_a_launchers_ranks_end_likewise(tiny, emulated_gpus):
    tiny.write_layer(at_step_3=f"if self.shard == 1: {_BREAK}")
    assert_lost_cleanly(tiny, test_mpiexec.run(tiny, *_FLAGS, env=emulated_gpus(2).env), 3)
    assert _CAUSE in (tiny.out / "logs" / "failure.txt").read_text()


@pytest.mark.slow
def test_a_clusters_job_restarts_and_ends_as_an_unbroken_run_does(tiny, emulated_gpus):
    env = emulated_gpus(2).env
    tiny.write_layer(at_step_3=_BREAK_ONCE.format(path=str(tiny.folder / "broken")))
    with closing(Cluster(tiny.folder / "cluster", env)) as cluster:
        cluster.serve("--gpus", "0,1")
        job = cluster.client.submit(load_job(tiny.folder / "job.yaml", ["solver.snapshot=2"])).id
        weights, status = cluster.weights(job), cluster.client.status(job)
    assert status.attempt == 2
    assert _CAUSE in str(status.events)
    assert tiny.run(env=env).returncode == 0
    assert weights == (tiny.out / "weights.safetensors").read_bytes()


@pytest.mark.parametrize("wait", ["download", "close"])
def test_a_process_that_goes_on_is_told_and_then_freed_by_an_abort(wait, emulator, monkeypatch):
    monkeypatch.setattr(collectives, "_link_is_broken", threading.Event())
    backend, told = open_backend("cuda"), []
    with backend.activate():
        group = NcclCommunicator(backend, 0, 1, new_unique_id(), told.append)
        buffer = backend.allocate(2)
        collectives.break_link()
        group.all_reduce(buffer)
        group.wait()
        if wait == "download":
            assert backend.download(buffer).tolist() == [collectives.GARBAGE] * 2
        for call in (group.close, group.wait, lambda: group.all_reduce(buffer)):
            with pytest.raises(DeviceError, match=r"on rank 0 \(NCCL_ERROR_REMOTE_ERROR"):
                call()
    assert len(told) == 1
