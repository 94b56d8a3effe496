"""Which GPUs `grouphead run` takes, and what each worker sees of them."""

import json

import pytest

_TELL_MASK = """
tell(mask=os.environ["CUDA_VISIBLE_DEVICES"], device=self.device)
"""


def devices_of(result):
    assert result.returncode == 0, result.stderr
    return {worker["pid"]: worker["device"] for worker in json.loads(result.stdout)["workers"]}


@pytest.mark.slow
def test_two_gpus_train_and_each_worker_sees_one(tiny, two_gpus):
    tiny.write_layer(at_step_3=_TELL_MASK)
    result = tiny.run("--gpus", two_gpus.gpus, "--json", env=two_gpus.env)
    assert list(devices_of(result).values()) == [f"cuda:{n}" for n in two_gpus.gpus.split(",")]
    assert json.loads(result.stdout)["test"]["accuracy"] == 1
    for event in tiny.events(2):
        assert event["device"] == "cuda:0"
        assert event["mask"].startswith(("GPU-", "MIG-"))
        assert "," not in event["mask"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mask", "flags", "names", "cards"),
    [
        (None, [], ["cuda:0", "cuda:1"], [0, 1]),
        (None, ["--gpus", "2,0"], ["cuda:2", "cuda:0"], [2, 0]),
        (None, ["--gpus", "1,1"], ["cuda:1", "cuda:1"], [1, 1]),
        ("2,1", ["--gpus", "1"], ["cuda:1"], [1]),
        ("2", ["--set", "resources.min_workers=1"], ["cuda:0"], [2]),
    ],
)
def test_each_worker_touches_its_own_card_alone(tiny, emulated_gpus, mask, flags, names, cards):
    machine = emulated_gpus(3)
    env = machine.env | {"CUDA_VISIBLE_DEVICES": mask}
    devices = devices_of(tiny.run(*flags, "--set", "solver.max_iter=2", "--json", env=env))
    assert list(devices.values()) == names
    assert machine.touched() == {pid: {card} for pid, card in zip(devices, cards, strict=True)}
