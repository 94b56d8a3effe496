import importlib.util

import pytest

from grouphead.errors import InputError
from grouphead.host import devices as device_choice
from grouphead.host.devices import CPU, HostDevice
from grouphead_service.cli import output
from tests.service.tiny_jobs import job_spec

GPUS = [HostDevice(f"cuda:{index}", f"GPU-{index}", "Card") for index in range(3)]


@pytest.fixture
def choose(monkeypatch):
    def choose(gpus, ids=None, cupy=True, **resources):
        job = job_spec(**resources)
        with monkeypatch.context() as patch:
            patch.setattr(device_choice, "visible_gpus", lambda: GPUS[:gpus])
            patch.setattr(importlib.util, "find_spec", lambda name: object() if cupy else None)
            return device_choice.choose_devices(job, ids, output.notice)

    return choose


def test_auto_takes_gpus_where_there_are_any(choose):
    assert choose(3, workers=2) == GPUS[:2]
    assert choose(1, workers=2, min_workers=1) == GPUS[:1]
    assert choose(0, workers=2, min_workers=1) == [CPU, CPU]
    assert choose(3, workers=2, device="cpu") == [CPU, CPU]


def test_auto_says_why_it_leaves_gpus_idle(choose, capsys):
    output.notice.cache_clear()
    assert choose(2, cupy=False) == [CPU]
    assert "CuPy is not installed, so the job runs on the CPU" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("machine", "message"),
    [
        ({"gpus": 0}, "asks for a GPU"),
        ({"gpus": 2, "cupy": False}, "cuda12 or cuda13 extra"),
        ({"gpus": 1, "workers": 2}, "needs 2 workers.*only 1 GPU"),
        ({"gpus": 3, "ids": [1], "workers": 2}, "needs 2 workers.*only 1 GPU"),
        ({"gpus": 2, "ids": [2]}, "no GPU 2; the ids.* are 0, 1"),
    ],
)
def test_cuda_never_falls_back(choose, machine, message):
    with pytest.raises(InputError, match=message):
        choose(device="cuda", **machine)


def test_the_choice_in_words():
    assert device_choice.describe_workers([CPU]) == "1 worker on cpu"
    assert device_choice.describe_workers(GPUS[::2]) == "2 workers on cuda:0 (Card), cuda:2 (Card)"


def test_a_wrong_share_of_the_cores_is_bad_input(choose, monkeypatch):
    monkeypatch.setenv("GROUPHEAD_CPU_SHARE", "50%")
    with pytest.raises(InputError, match="GROUPHEAD_CPU_SHARE"):
        choose(0)
