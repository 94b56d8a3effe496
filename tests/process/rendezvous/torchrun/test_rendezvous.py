"""`grouphead worker` with torchrun's variables set by hand. tests/deploy/ has torchrun itself."""

import json
import os
import signal

import pytest

from tests.process.rendezvous import ranks
from tests.process.rendezvous.loopback import isolated
from tests.process.rendezvous.torchrun import by_hand
from tests.service.cluster import until
from tests.service.conftest import held, unbroken
from tests.service.namespaces import ADDRESSES, namespaces
from tests.service.tiny_jobs import assert_same_to_rounding

__all__ = ["held", "namespaces", "unbroken"]

pytestmark = pytest.mark.slow

_HOLD_BESIDE_A_CHILD = """
fork = lambda: (os.fork() or tell(child=os.getpid()), hang())
self.shard or threading.Thread(target=fork).start()
tell(on=os.environ["FI_TCP_IFACE"])
hold()
"""


def test_one_run_outlasts_each_way_to_end_and_reaches_the_same_weights(namespaces, held, unbroken):
    """Each start costs seconds, so each is the retry of the ending before it."""
    apart = {"prefixes": list(namespaces.values()), "address": ADDRESSES["a"]}

    # Rank 0 is killed, and a child that its layer has forked must not hide that.
    held.write_layer(at_step_3=_HOLD_BESIDE_A_CHILD)
    with by_hand.start(held, "--resume-if-present", **apart) as (first, second):
        events = held.events(3)
        try:
            until(lambda: any(held.out.glob("checkpoints/step*")))
            first.kill()
            [survivor] = by_hand.finish([second], [3])
        finally:
            os.kill(next(each["child"] for each in events if "child" in each), signal.SIGKILL)
    assert [each["on"] for each in events if "on" in each] == ["cable", "cable"]
    [cause] = ranks.causes(survivor.stderr)
    assert "rank 0 on cpu failed some time after step" in cause

    # A layer raises on one rank, and both give the cause.
    held.write_layer(at_step_3=ranks.RAISE_ON_RANK_1)
    failed = by_hand.run(held, "--resume-if-present", codes=[1, 1])
    assert "Resuming tiny from step 2" in failed[0].stderr
    for each in failed:
        [cause] = ranks.causes(each.stderr)
        assert "rank 1 on cpu failed after step 3: layer" in cause
    assert "ZeroDivisionError" in (held.out / "logs/failure.txt").read_text()

    # One rank gets SIGTERM. It is as inside an srun, whose way to start MPI does not reach them.
    held.write_layer()
    env = {"TORCHELASTIC_RUN_ID": "none", "SLURM_STEP_NUM_TASKS": "5", "PMI_FD": "77"}
    with by_hand.start(held, "--resume", env=env) as processes:
        first, second = (event["shared_memory"] for event in held.events(2))
        assert first == second != []
        processes[1].send_signal(signal.SIGTERM)
        held.release()
        by_hand.finish(processes, [6, 6])

    # torchrun's restart resumes, though its command overwrites.
    env["TORCHELASTIC_RESTART_COUNT"] = "1"
    first, second = by_hand.run(held, "--overwrite", "--json", env=env, codes=[0, 0], **apart)
    assert "Resuming tiny from step" in first.stderr
    assert (json.loads(first.stdout)["attempt"], second.stdout, second.stderr) == (2, "", "")
    assert (held.out / "weights.safetensors").read_bytes() == unbroken(2)


def test_hosts_that_do_not_share_the_folder_are_told_so(tiny, namespaces):
    tiny.out.mkdir()
    apart = isolated(f'mount -t tmpfs own {tiny.out} && exec {" ".join(namespaces["b"])} "$@"')
    where = {"prefixes": [namespaces["a"], apart], "address": ADDRESSES["a"]}
    for each in by_hand.run(tiny, codes=[2, 2], **where):
        assert "does not see what rank 0 has written" in ranks.causes(each.stderr)[0]


def test_each_rank_takes_the_gpu_of_its_local_rank(held, unbroken, emulated_gpus):
    machine = emulated_gpus(2)
    held.write_layer(at_step_3=ranks.TELL_DEVICE)
    prefixes = [("env", "LOCAL_RANK=1"), ("env", "LOCAL_RANK=0")]
    by_hand.run(held, prefixes=prefixes, env=machine.env, codes=[0, 0])
    assert machine.touched() == {event["pid"]: {1 - event["rank"]} for event in held.events(2)}
    assert_same_to_rounding((held.out / "weights.safetensors").read_bytes(), unbroken(2))
