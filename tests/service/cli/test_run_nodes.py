"""`grouphead run --nodes`: one job on several nodes, which here share loopback."""

import json
import os
import re
import signal
import socket
import tempfile
from argparse import Namespace
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import numpy as np
import pytest

from grouphead import InputError
from grouphead_api.connection import Endpoint
from grouphead_api.v1.nodes_pb2 import Node
from grouphead_service import Client
from grouphead_service.addresses import Address, Certificate
from grouphead_service.cli.nodes import read_group
from grouphead_service.errors import DeniedError, UnreachableError
from grouphead_service.nodes.head import open_head
from grouphead_service.nodes.member import Member, work_folder
from grouphead_service.nodes.placement import divide
from grouphead_service.settings import CoordinatorSettings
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

    # Node 1 has exited for good, and a retry of node 0 must not fail for want of it.
    retry = nodes.start(0, "--resume-if-present", "--node-timeout", "0.1")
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


def test_node_0_turns_away_whoever_is_not_of_this_start_and_its_token_submits_nothing(nodes):
    address, token = Address.parse(nodes.head), TOKEN["GROUPHEAD_TOKEN"]

    def attend(**facts):
        node = Node(**{"rank": 1, "nodes": 6, "version": "1"} | facts)
        with closing(Member(Endpoint(nodes.head), token, node)) as member:
            return member.attend(0.01, print).ending.message

    own, ranks = Node(nodes=6, version="1"), iter([3, 4, 5])
    with open_head(own, CoordinatorSettings(), address, None, token) as (embedded, head):
        for facts, clash in [
            ({"version": "2"}, "has Grouphead 2, but node 0 has 1"),
            ({"nodes": 9}, "has --nodes 9, but node 0 has --nodes 6"),
            ({"words": ["--set seed=1"]}, "has --set seed=1, but node 0 does not"),
        ]:
            with pytest.raises(InputError, match=clash):
                attend(rank=next(ranks), **facts)
            with pytest.raises(InputError, match=clash):
                embedded.call(head.gather(60))
        with pytest.raises(DeniedError), Client(nodes.head, token) as client:
            list(client.jobs())
        with ThreadPoolExecutor(1) as thread:
            thread.submit(embedded.call, head.end(0, "finished", awaits_absent=True))
            assert attend() == "finished"
            # Its script has gone on to the next job, which this node 0 has not trained.
            with pytest.raises(UnreachableError, match="next start"):
                attend()
            assert attend(rank=2) == "finished"


@pytest.mark.parametrize("name", ["IP:127.0.0.1", "DNS:elsewhere"])
def test_a_certificate_that_cannot_be_trusted_is_bad_input(nodes, tmp_path, name):
    chain, key = make_certificate(tmp_path / "own", name)
    issuer = chain if "DNS" in name else make_certificate(tmp_path / "other", name)[0]
    place = Address.parse(nodes.head), Certificate(chain, key), "token"
    member = Member(Endpoint(nodes.head, issuer), "token", Node(rank=1, nodes=2))
    refusal = pytest.raises(InputError, match="node 0's certificate must have the name")
    with open_head(Node(nodes=2), CoordinatorSettings(), *place), closing(member), refusal:
        member.attend(60, print)


def test_a_node_clears_away_only_the_folders_of_dead_ones(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    (dead := tmp_path / "grouphead-node-dead").mkdir()
    (dead / "lock").touch()
    with work_folder() as live:
        for folder in dead, live:
            os.utime(folder, (0, 0))
        with work_folder() as new:
            assert set(tmp_path.iterdir()) == {live, new}


def group_of(flags=(None, None, None), **variables):
    arguments = Namespace(**dict(zip(("nodes", "node_rank", "head"), flags, strict=True)))
    group = read_group(arguments, {f"PET_{name}": value for name, value in variables.items()})
    return group.nodes, group.rank, group.head and str(group.head)


def test_flags_win_over_torchrun_s_variables():
    theirs = {"NNODES": "4:4", "NODE_RANK": " 3", "MASTER_ADDR": "fd00::1"}
    assert group_of(**theirs) == (4, 3, "[fd00::1]:29500")
    assert group_of((2, 0, "a:1"), **theirs, MASTER_PORT="7") == (2, 0, "a:1")
    assert group_of((1, None, None), **theirs) == (1, 0, None)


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
