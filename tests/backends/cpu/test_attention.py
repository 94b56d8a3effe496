"""The CPU's own attention kernel, also on cases that are small enough to be left to NumPy."""

import random
import threading

import pytest

from grouphead.backends.cpu import attention, attention_code
from grouphead.backends.cpu import backend as cpu
from grouphead.backends.cpu.jit import OpenMpPool
from tests.backends.cases_attention import attention_case, attention_cases
from tests.backends.harness import Trial


class ThreeThreads(OpenMpPool):
    def __init__(self, library):
        super().__init__(library)
        self.count = 3

    def bind(self, kernel, arguments, shared):
        def launch():
            count = self.count if shared else 1
            team = [threading.Thread(target=kernel, args=[arguments.ctypes]) for _ in range(count)]
            for step in (threading.Thread.start, threading.Thread.join):
                for thread in team:
                    step(thread)

        return launch


@pytest.fixture
def backend(monkeypatch):
    monkeypatch.setattr(attention, "FEWEST_SCORES", 0)
    monkeypatch.setattr(attention, "_SCORES_PER_THREAD", 1)
    monkeypatch.setattr(cpu, "OpenMpPool", ThreeThreads)
    monkeypatch.setattr(cpu, "BINDERS", dict.fromkeys(cpu.BINDERS))
    return cpu.CpuBackend()


@pytest.mark.parametrize("case", [*attention_cases()], ids=lambda case: case.name)
def test_it_matches_the_oracle(backend, case):
    trial = Trial(backend, case)
    trial.check(seed=0)
    trial.check(seed=1)


def random_case(seed):
    rng = random.Random(seed)
    sizes = (*rng.choices([1, 2], k=2), *rng.choices([1, 2, 15, 16, 17, 32, 33, 64, 70], k=4))
    options = {"causal": rng.random() < 0.5}
    if rng.random() < 0.5:
        options["bias"] = (*(rng.choice([1, length]) for length in sizes[:3]), sizes[3])
        options["learns"] = rng.random() < 0.5
    if rng.random() < 0.5:
        options |= {"dropout_ratio": 0.4, "joined": rng.random() < 0.5}
    return attention_case(f"random-{seed}", sizes, **options)


def test_random_sizes_and_options_with_nans_left_in_the_scratch_memory(backend, monkeypatch):
    shared = ThreeThreads(None).scratch(1 << 18)
    monkeypatch.setattr(ThreeThreads, "scratch", lambda _, size: shared)
    for seed in range(30):
        shared.fill(float("nan"))
        Trial(backend, random_case(seed)).check(seed=0)


def test_the_kernel_for_processors_with_fewer_registers(backend, monkeypatch):
    monkeypatch.setattr(attention_code, "has_wide_vectors", lambda: False)
    monkeypatch.setattr(attention, "kernel_text", attention_code.kernel_text.__wrapped__)
    Trial(backend, attention_case("odd", (1, 2, 35, 37, 9, 33), causal=True)).check(seed=0)


def test_memory_grows_with_the_keys_and_not_with_the_scores(backend, monkeypatch):
    asked = []
    monkeypatch.setattr(ThreeThreads, "scratch", lambda _, size: asked.append(size))
    for sizes in [(2, 2, 64, 256, 16, 16), (64, 8, 256, 256, 16, 16), (2, 2, 64, 512, 16, 16)]:
        backend.prepare(attention_case("sized", sizes, dropout_ratio=0.1).ops[1])
    assert asked[0] == asked[1] < asked[2] < 2 * asked[0]
