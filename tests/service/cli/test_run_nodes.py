"""`grouphead run --nodes`: one job on several nodes, which here share loopback."""

import json
import re
import signal
import socket
from argparse import Namespace
from contextlib import ExitStack

import numpy as np
import pytest

from grouphead import InputError
from grouphead_api.v1.nodes_pb2 import Node
from grouphead_service.cli.nodes import read_group
from grouphead_service.nodes.placement import divide
from tests import commands
from tests.service.cluster import make_certificate, until
from tests.service.namespaces import ADDRESSES
from tests.service.tiny_jobs import ENDLESS, job_spec, wait_until_gone

TOKEN = {"GROUPHEAD_TOKEN": "a-token-that-the-nodes-share"}


class Nodes:
    """Node 1 starts in an empty folder, where there is no job, and where `out` must stay unmade."""

    def __init__(self, job, stack):
        self._job, self._stack = job, stack
        self.elsewhere = job.folder / "elsewhere"
        self.elsewhere.mkdir()
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.head = f"127.0.0.1:{probe.getsockname()[1]}"

    def start(self, rank, *flags, env=TOKEN, **options):
        place = "--nodes", "2", "--node-rank", rank, "--head", self.head
        words = "run", "job.yaml", "--out", "out", "--json", *place, *flags
        folder = self.elsewhere if rank else self._job.folder
        started = commands.start_grouphead(*words, cwd=folder, env=env, **options)
        return self._stack.enter_context(started)

    def both(self, *flags):
        return [self.start(rank, *flags) for rank in (1, 0)][::-1]


@pytest.fixture
def nodes(held):
    with ExitStack() as stack:
        yield Nodes(held, stack)


def finished(processes, *codes):
    results = [commands.finish(each) for each in processes]
    assert tuple(each.returncode for each in results) == codes, [each.stderr for each in results]
    return results


@pytest.mark.slow
def test_a_repeated_command_outlasts_the_loss_of_either_node(nodes, held, unbroken):
    for lost in 1, 0:
        group = nodes.both("--resume-if-present")
        pids = [event["pid"] for event in held.events(2)]
        until(lambda: any(held.out.glob("checkpoints/step-*")))
        group[lost].kill()
        [left] = finished([group[1 - lost]], 3)
        assert re.search(rf"[Nn]ode {lost} .*was lost", left.stderr)
        wait_until_gone(pids)
    held.release()
    first, second = finished(nodes.both("--resume-if-present"), 0, 0)
    assert "Resuming tiny from step 2" in first.stderr
    assert [each["host"] for each in json.loads(first.stdout)["workers"]] == ["node-0", "node-1"]
    assert json.loads(second.stdout) == {"error": None}
    assert (held.out / "weights.safetensors").read_bytes() == unbroken(2)
    assert "step 9, train" in (held.out / "logs/rank-1.log").read_text()
    assert list(nodes.elsewhere.iterdir()) == []

    # Node 1 has exited for good, and a retry of node 0 must not wait for it.
    retry = nodes.start(0, "--resume-if-present")
    assert json.loads(retry.stdout.readline())["state"] == "succeeded"
    finished([retry, nodes.start(1)], 0, 0)
    assert (held.out / "weights.safetensors").read_bytes() == unbroken(2)


@pytest.mark.slow
def test_a_signal_to_any_node_checkpoints_a_run_that_has_replaced_another(nodes, held):
    held.release()
    assert held.run("--workers", 1).returncode == 0
    held.events(2)
    group = nodes.both("--overwrite", "--set", ENDLESS, "--set", "solver.snapshot=0")
    held.events(2)
    group[1].send_signal(signal.SIGTERM)
    stopped, _ = finished(group, 3, 6)
    assert re.search(r"Node 1 .* was told to stop", stopped.stderr)
    step = json.loads(stopped.stdout)["step"]
    assert [each.name for each in held.out.glob("checkpoints/*")] == [f"step-{step:06}.safetensors"]


@pytest.mark.slow
def test_bad_input_reaches_every_node_and_a_wrong_token_harms_only_its_own(nodes, held):
    (held.folder / "job.yaml").write_text("net: {layers: []}\nbatch_sise: 8\n")
    stranger = nodes.start(1, env={"GROUPHEAD_TOKEN": "another"})
    first = nodes.start(0)
    assert "node 0 has another token" in finished([stranger], 4)[0].stderr
    for result in finished([first, nodes.start(1)], 2, 2):
        assert 'job.yaml:2: unknown key "batch_sise"' in json.loads(result.stdout)["error"]


@pytest.mark.slow
def test_nodes_meet_over_tls_by_torchrun_s_variables_and_compare_their_data(
    namespaces, held, unbroken, tmp_path
):
    certificate, key = make_certificate(tmp_path / "tls", f"IP:{ADDRESSES['a']}")
    variables = TOKEN | {"PET_NNODES": "2", "PET_MASTER_ADDR": ADDRESSES["a"], "WORLD_SIZE": "2"}
    held.release()

    def run(*flags, stale=None):
        swap = 'mount --bind "$0" samples.npz && exec "$@"'
        own_disk = ("unshare", "--mount", "sh", "-c", swap, stale) if stale else ()
        with ExitStack() as stack:
            group = [
                stack.enter_context(
                    held.start(
                        *flags,
                        env=variables | {"PET_NODE_RANK": str(rank), "RANK": str(rank)},
                        prefix=(*namespaces[name], *(own_disk if rank else ())),
                    )
                )
                for rank, name in enumerate(ADDRESSES)
            ]
            return [commands.finish(each) for each in group]

    assert "needs TLS" in run("--node-timeout", "0.1")[0].stderr
    tls = "--tls-cert", certificate, "--tls-key", key
    with np.load(held.folder / "samples.npz") as samples:
        np.savez(tmp_path / "stale.npz", data=samples["data"], label=1 - samples["label"])
    for result in run(*tls, stale=tmp_path / "stale.npz"):
        assert result.returncode == 2, result.stderr
        assert "the data differs between rank 0 and rank 1" in result.stderr
    assert [each.returncode for each in run(*tls)] == [0, 0]
    assert (held.out / "weights.safetensors").read_bytes() == unbroken(2)


@pytest.mark.slow
def test_each_node_s_gpu_joins_one_nccl_group(nodes, held, emulated_gpus):
    env = emulated_gpus(2).env
    held.write_layer(at_step_3="pass")
    assert held.run("--out", "local", env=env).returncode == 0
    group = [nodes.start(rank, "--gpus", 1 - rank, env=env | TOKEN) for rank in (0, 1)]
    workers = json.loads(finished(group, 0, 0)[0].stdout)["workers"]
    assert [each["device"] for each in workers] == ["cuda:1", "cuda:0"]
    ours, local = (held.folder / name / "weights.safetensors" for name in ("out", "local"))
    assert ours.read_bytes() == local.read_bytes()


def group_of(flags=(None, None, None), **variables):
    arguments = Namespace(**dict(zip(("nodes", "node_rank", "head"), flags, strict=True)))
    group = read_group(arguments, {f"PET_{name}": value for name, value in variables.items()})
    return group.nodes, group.rank, group.head and str(group.head)


def test_flags_win_over_torchrun_s_variables():
    theirs = {"NNODES": "4:4", "NODE_RANK": " 3", "MASTER_ADDR": "fd00::1"}
    assert group_of(**theirs) == (4, 3, "[fd00::1]:29500")
    assert group_of((2, 0, "a:1"), **theirs, MASTER_PORT="7") == (2, 0, "a:1")
    assert group_of((1, None, None)) == (1, 0, None)


@pytest.mark.parametrize(
    ("flags", "variables", "cause"),
    [
        ((None, 0, "a:1"), {"NNODES": "1:4"}, "a fixed number"),
        ((None, 0, "a:1"), {"NNODES": "two"}, "PET_NNODES is 'two'"),
        ((2, 2, "a:1"), {}, "count from 0, up to 1"),
        ((2, None, "a:1"), {}, "Give --node-rank"),
        ((2, 1, None), {}, "where is node 0"),
        ((2, 1, "0.0.0.0:7"), {}, "cannot dial"),
        ((2, 1, "a"), {}, "not an address"),
    ],
)
def test_a_place_that_is_unclear_is_refused(flags, variables, cause):
    with pytest.raises(InputError, match=cause):
        group_of(flags, **variables)


def shares(gpus, **resources):
    """`gpus` has a word for each node, with a letter for each of its GPUs."""
    nodes = [
        Node(rank=rank, host="h", gpus=[{"uuid": each} for each in word])
        for rank, word in enumerate(gpus)
    ]
    job = job_spec(**resources).model_copy(update={"shard_size": 1})
    return [(share.workers, share.on_gpus) for share in divide(job, nodes)]


def test_workers_are_spread_evenly_and_over_the_gpus_that_there_are():
    assert shares(["", "", ""], workers=8) == [(3, False), (3, False), (2, False)]
    assert shares(["ab", "c"], workers=2, device="cpu") == [(1, False)] * 2
    assert shares(["abcd", "efg"], workers=8, min_workers=2) == [(2, True)] * 2


@pytest.mark.parametrize(
    ("gpus", "workers", "cause"),
    [
        (["a", ""], 2, r"node 1 \(h\) needs 1 GPU"),
        (["", "a"], 2, r"node 0 \(h\) needs 1 GPU"),
        (["ab", "ab"], 2, "would both take the GPU a"),
        (["a", "b", "c"], 2, "too few for 3 nodes"),
    ],
)
def test_nodes_that_cannot_hold_the_job_are_named(gpus, workers, cause):
    with pytest.raises(InputError, match=cause):
        shares(gpus, workers=workers)
