import collections
import gc
import os
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from llvmlite import binding

from grouphead.backends.cpu import backend as cpu
from grouphead.backends.cpu import library
from grouphead.backends.cpu.backend import CpuBackend
from grouphead.backends.cpu.engine import Scratch
from tests.backends.cases import CASES
from tests.backends.harness import Trial

BY_NAME = {case.name: case for case in CASES}

HOT = [
    "ConvForward-one-channel-nhwc",
    "ConvForward-lenet-nhwc",
    "ConvForward-depthwise-nhwc",
    "ConvBackwardData-lenet-nhwc",
    "ConvBackwardData-groups-nhwc",
    "ConvBackwardWeights-one-channel-nhwc",
    "ConvBackwardWeights-lenet-nhwc",
    "ConvBackwardWeights-dilated-nhwc",
    "PoolForward-max-halving-nhwc",
    "PoolForward-max-ceil-mode-nhwc",
    "PoolForward-mean-ceil-mode-nhwc",
    "PoolForward-mean-padded-nhwc",
    "Normalize-3x48x5x7-nhwc",
    "SoftmaxForward-64x10x1",
    "MatMul-67x301x131-nt-accumulate",
    "MatMul-batch",
    "MatMul-heads-scores-accumulate",
    "Map-copy-large-nchw-to-nhwc",
    "Map-copy-large-nhwc-to-nchw",
]
GENERATED = [
    "Uniform-joined-16389",
    "Gather-wide-rows",
    "ScatterAdd-wide-rows",
    "UpdateWeights-sgd-l2",
    "FusedLoop-moments-wide-nhwc",
    "FusedLoop-gradients-ragged-nchw",
    "Map-relu-nhwc",
    "Map-relu-backward-in-place-flat",
    "Map-bias-flat",
    "Map-scale-nhwc",
    "Map-in-place-chain",
]


class Counting:
    """Passes calls on to the library, and counts those that succeed."""

    def __init__(self, onednn):
        self._onednn = onednn
        self.calls = collections.Counter()

    def __getattr__(self, name):
        if not name.startswith("dnnl_"):
            return getattr(self._onednn, name)

        def call(*arguments):
            result = getattr(self._onednn, name)(*arguments)
            self.calls[name] += 1
            return result

        return call


@pytest.fixture
def calls(onednn, monkeypatch):
    counting = Counting(onednn)
    monkeypatch.setattr(cpu, "_load_once", lambda: counting)
    return counting.calls


@pytest.mark.parametrize("name", HOT)
def test_hot_ops_run_on_onednn(calls, name):
    backend, case = CpuBackend(), BY_NAME[name]
    assert backend.prefers_channels_last
    memory = {storage: backend.allocate(storage.size) for storage in case.storages}
    for op in case.ops:
        launch = backend.bind(op, memory)
        calls.clear()
        launch()
        assert set(calls) in ({"dnnl_primitive_execute"}, {"dnnl_sgemm"})


def test_a_scan_packs_its_weights_once_and_then_has_a_product_for_each_step(calls):
    Trial(CpuBackend(), BY_NAME["Scan-5x3x7"]).check(seed=0)
    assert calls["dnnl_primitive_execute"] == 1 + 5


def test_lrn_runs_on_onednn_where_it_has_both_kernels(calls):
    backend, case = CpuBackend(), BY_NAME["LrnForward-alexnet-nhwc"]
    if not binding.get_host_cpu_features().get("avx512bw"):
        pytest.skip("oneDNN's backward kernel needs AVX-512")
    Trial(backend, case).check(seed=0)
    # The backward pass repeats the forward one.
    assert calls["dnnl_primitive_execute"] == 3


@pytest.mark.parametrize("name", GENERATED)
def test_large_maps_sums_and_updates_are_one_generated_kernel(name):
    backend, case = CpuBackend(), BY_NAME[name]
    memory = {storage: backend.allocate(storage.size) for storage in case.storages}
    for op in case.ops:
        assert backend.bind(op, memory).__module__.startswith("grouphead.backends.cpu.")


@pytest.mark.parametrize("name", HOT + GENERATED)
def test_launch_holds_its_buffers_and_handles_and_then_frees_them(calls, name):
    backend, case = CpuBackend(), BY_NAME[name]
    memory = {storage: backend.allocate(storage.size) for storage in case.storages}
    launches = [backend.bind(op, memory) for op in case.ops]
    allocations = [weakref.ref(buffer.base) for buffer in memory.values()]
    del memory
    assert all(allocation() is not None for allocation in allocations)
    assert not calls["dnnl_memory_destroy"] + calls["dnnl_primitive_destroy"]

    del launches, backend
    assert all(allocation() is None for allocation in allocations)
    created = sum(
        n for function, n in calls.items() if "_create" in function or "_clone" in function
    )
    assert created == sum(count for function, count in calls.items() if "_destroy" in function)


def test_engine_is_destroyed_last_even_in_a_cycle(calls):
    cycle = [Trial(CpuBackend(), BY_NAME["ConvForward-lenet-nhwc"])]
    cycle.append(cycle)
    calls.clear()
    del cycle
    gc.collect()
    assert list(calls)[-1] == "dnnl_engine_destroy"


def test_scratch_is_shared_while_held_and_freed_afterwards():
    scratch = Scratch()
    first = scratch.take(1000)
    assert scratch.take(10) is first
    assert scratch.take(5000).size >= 5000
    held = weakref.ref(first)
    del first
    assert held() is None


def test_back_ends_run_at_once_in_threads_that_did_not_bind_them(onednn):
    names = ["ConvBackwardWeights-lenet-nhwc", "ConvBackwardData-lenet-nhwc"]
    trials = [Trial(CpuBackend(), BY_NAME[name]) for name in names]
    inputs = [trial.inputs(seed=0) for trial in trials]
    alone = [trial.run(state) for trial, state in zip(trials, inputs, strict=True)]
    together = threading.Barrier(2, timeout=60)

    def repeat(trial, state):
        together.wait()
        return [trial.run(state) for _ in range(30)]

    with ThreadPoolExecutor(2) as pool:
        for expected, runs in zip(alone, pool.map(repeat, trials, inputs), strict=True):
            for run in runs:
                np.testing.assert_equal(list(run.values()), list(expected.values()))


def test_numpy_takes_over_with_one_notice(monkeypatch, caplog, tmp_path, request):
    broken = tmp_path / "libdnnl.so.3"
    broken.write_text("not a library")
    monkeypatch.setattr(library, "_candidates", lambda: [str(broken)])
    cpu._load_once.cache_clear()
    request.addfinalizer(cpu._load_once.cache_clear)

    first, second = CpuBackend(), CpuBackend()

    (notice,) = caplog.records
    assert (notice.name, notice.levelname) == ("grouphead", "WARNING")
    assert "NumPy" in notice.message
    assert str(broken) in notice.message
    assert first.device == "cpu"
    assert not first.prefers_channels_last
    for name in HOT:
        Trial(second, BY_NAME[name]).check(seed=0)


@pytest.mark.slow
@pytest.mark.parametrize(("isa", "threads"), [("ALL", 1), ("ALL", 3), ("AVX2", 2), ("SSE41", 1)])
def test_suite_passes_on_other_instruction_sets_and_thread_counts(onednn, request, isa, threads):
    """oneDNN reads both settings once, so each needs a process of its own."""
    settings = {
        "ONEDNN_MAX_CPU_ISA": isa,
        "OMP_NUM_THREADS": str(threads),
        "OMP_WAIT_POLICY": "passive",
    }
    files = ["tests/backends/test_conformance.py", "tests/backends/cpu/test_random_ops.py"]
    result = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "-k", "cpu", *files],
        cwd=request.config.rootpath,
        env=os.environ | settings,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout
