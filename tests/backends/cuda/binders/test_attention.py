"""Which way attention takes on a GPU. Its values are checked with the other ops', in test_cases."""

import pytest

from grouphead.backends.base import Numerics
from grouphead.backends.selection import open_backend
from grouphead.ir.tensors import Dtype
from tests.backends.cases_attention import attention_case, bfloat16_attention_cases
from tests.backends.harness import Trial

CASES = {case.name: case for case in bfloat16_attention_cases()}


def fused_passes(backend):
    plans = backend._gpu.cudnn.attention_plans
    return [problem for problem, plan in plans.items() if plan]


@pytest.mark.parametrize("name", CASES)
def test_cudnn_gets_all_that_it_can_do(cuda_device, name):
    backend = open_backend(cuda_device)
    with backend.activate():
        runtime = backend.xp.cuda.runtime
        if runtime.getDeviceProperties(runtime.getDevice())["major"] < 8:
            pytest.skip("cuDNN's attention needs an Ampere card")
    Trial(backend, CASES[name])
    # It has no backward pass for a bias that learns.
    expected = {"odd-width": 0, "learned-bias": 1}.get(name, 2)
    assert len(fused_passes(backend)) == expected


@pytest.mark.parametrize("name", ["fused-dropout", "fused-key-padding", "odd-width"])
def test_a_captured_graph_keeps_its_scalars_lengths_and_tables(cuda_device, name):
    backend = open_backend(cuda_device)
    trial = Trial(backend, CASES[name])
    replay = backend.combine(trial._launches)
    trial._launches = [replay]
    for seed in range(4):
        trial.check(seed)
    assert replay._graph is not None


def test_products_take_over_where_cudnn_has_no_plan(emulator, monkeypatch):
    monkeypatch.setattr("cudnn._ENGINES", ())
    backend = open_backend("cuda")
    Trial(backend, CASES["fused-key-padding"]).check(seed=0)
    assert not emulator.engines


@pytest.mark.parametrize("deterministic", [False, True])
def test_a_shape_that_has_not_repeated_is_not_compiled_for(emulator, deterministic):
    backend = open_backend("cuda", Numerics("bfloat16", deterministic))
    with backend.planning(timed=False):
        trial = Trial(backend, CASES["fused-dropout"])
    trial.check(seed=0)
    assert len(fused_passes(backend)) == 2 * deterministic


def test_deterministic_attention_repeats_exactly(cuda_device):
    backend = open_backend(cuda_device, Numerics("bfloat16", deterministic=True))
    case = attention_case("long", (1, 2, 300, 300, 16, 16), causal=True, dtype=Dtype.BFLOAT16)
    trial = Trial(backend, case)
    inputs = trial.inputs(seed=0)
    first, second = trial.run(inputs), trial.run(inputs)
    assert all(first[each].tobytes() == second[each].tobytes() for each in first)
    assert all(problem.deterministic for problem in fused_passes(backend))


def test_the_scores_that_products_need_count_as_workspace_once(emulator):
    backend, sizes = open_backend("cuda"), (2, 4, 128, 128, 8, 8)
    ops = [op for _ in range(3) for op in attention_case("block", sizes).ops]
    with backend.activate():
        assert backend.workspace_bytes(ops) == 2 * 4 * (2 * 4 * 128 * 128)


def test_forward_and_backward_hold_no_more_than_was_counted(emulator):
    backend, case = open_backend("cuda"), attention_case("block", (1, 1, 256, 256, 8, 8))
    with backend.activate():
        memory = {storage: backend.allocate(storage.size) for storage in case.storages}
        assert backend._gpu.cublas
        pool = backend.xp.get_default_memory_pool()
        before = pool.used_bytes()
        launches = [place(memory) for place in [*map(backend.prepare, case.ops)]]
        assert len(launches) == 2
        assert pool.used_bytes() - before <= backend.workspace_bytes(case.ops)
