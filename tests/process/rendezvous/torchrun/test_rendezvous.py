"""`grouphead worker` with torchrun's variables set by hand. tests/deploy/ has torchrun itself."""

import json
import os
import signal

import pytest

from tests import commands
from tests.process.rendezvous import ranks
from tests.process.rendezvous.loopback import isolated
from tests.process.rendezvous.torchrun import by_hand
from tests.service.cluster import until
from tests.service.conftest import held, unbroken
from tests.service.namespaces import ADDRESSES, namespaces

__all__ = ["held", "namespaces", "unbroken"]

pytestmark = pytest.mark.slow


def test_a_restart_resumes_though_its_command_overwrites(held, unbroken):
    # As inside an srun, whose own way to start MPI does not reach torchrun's ranks.
    env = {"TORCHELASTIC_RUN_ID": "none", "SLURM_STEP_NUM_TASKS": "5", "PMI_FD": "77"}
    with by_hand.start(held, "--overwrite", env=env) as processes:
        first, second = (event["shared_memory"] for event in held.events(2))
        assert first == second != []
        processes[1].send_signal(signal.SIGTERM)
        held.release()
        by_hand.finish(processes, [6, 6])
    env["TORCHELASTIC_RESTART_COUNT"] = "1"
    first, second = by_hand.run(held, "--overwrite", "--json", env=env, codes=[0, 0])
    assert "Resuming tiny from step" in first.stderr
    assert (json.loads(first.stdout)["attempt"], second.stdout, second.stderr) == (2, "", "")
    assert (held.out / "weights.safetensors").read_bytes() == unbroken(2)


def test_two_hosts_lose_a_rank_and_a_retry_finishes(namespaces, held, unbroken):
    held.write_layer(at_step_3="tell(rank=self.shard, on=os.environ['FI_TCP_IFACE']); hold()")
    where = {"prefixes": list(namespaces.values()), "address": ADDRESSES["a"]}
    with by_hand.start(held, "--resume-if-present", **where) as processes:
        assert [event["on"] for event in held.events(2)] == ["cable", "cable"]
        until(lambda: any(held.out.glob("checkpoints/step*")))
        processes[1].kill()
        survivor, _ = by_hand.finish(processes, [3, -9])
    [cause] = ranks.causes(survivor.stderr)
    assert "rank 1 on cpu failed some time after step" in cause
    held.release()
    first, _ = by_hand.run(held, "--resume-if-present", codes=[0, 0], **where)
    assert "Resuming tiny from step 2" in first.stderr
    assert (held.out / "weights.safetensors").read_bytes() == unbroken(2)


def test_a_failure_ends_every_rank_with_its_cause(tiny):
    tiny.write_layer(at_step_3=ranks.RAISE_ON_RANK_1)
    for each in by_hand.run(tiny, codes=[1, 1]):
        [cause] = ranks.causes(each.stderr)
        assert "rank 1 on cpu failed after step 3: layer" in cause
    assert "ZeroDivisionError" in (tiny.out / "logs/failure.txt").read_text()


def test_a_layers_child_does_not_hide_the_death_of_rank_0(tiny):
    fork = "lambda: (os.fork() or tell(), hang())"
    tiny.write_layer(at_step_3=f"self.shard or threading.Thread(target={fork}).start() or hang()")
    with by_hand.start(tiny) as (first, second):
        child = tiny.events(1)[0]["pid"]
        try:
            first.kill()
            done = commands.finish(second, timeout=60)
        finally:
            os.kill(child, signal.SIGKILL)
    assert done.returncode == 3
    assert "rank 0 on cpu failed some time after" in ranks.causes(done.stderr)[0]


def test_hosts_that_do_not_share_the_folder_are_told_so(tiny, namespaces):
    tiny.out.mkdir()
    apart = isolated(f'mount -t tmpfs own {tiny.out} && exec {" ".join(namespaces["b"])} "$@"')
    where = {"prefixes": [namespaces["a"], apart], "address": ADDRESSES["a"]}
    for each in by_hand.run(tiny, codes=[2, 2], **where):
        assert "does not see what rank 0 has written" in ranks.causes(each.stderr)[0]


def test_each_rank_takes_the_gpu_of_its_local_rank(tiny, emulated_gpus):
    machine = emulated_gpus(2)
    tiny.write_layer(at_step_3=ranks.TELL_DEVICE)
    prefixes = [("env", "LOCAL_RANK=1"), ("env", "LOCAL_RANK=0")]
    by_hand.run(tiny, prefixes=prefixes, env=machine.env, codes=[0, 0])
    assert machine.touched() == {event["pid"]: {1 - event["rank"]} for event in tiny.events(2)}
    assert ranks.weights(tiny.out) == ranks.unbroken_weights(tiny, env=machine.env)
