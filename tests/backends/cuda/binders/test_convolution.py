"""The ways round cuDNN, and its cache. The conformance suite covers the way through it."""

import json
import sys
from dataclasses import replace

import pytest

from grouphead.backends.base import Numerics, in_order
from grouphead.backends.cuda.cudnn import handle as cudnn_handle
from grouphead.backends.cuda.cudnn import plans as cudnn_plans
from grouphead.backends.cuda.cudnn import timing
from grouphead.backends.selection import open_backend
from grouphead.compiler.graph import build_graph
from grouphead.errors import DeviceError
from grouphead.formats.net_files import load_net
from grouphead.ir import ops
from grouphead.ir.tensors import Storage, Tensor
from grouphead.runtime.executor import BuildOptions, Executor
from grouphead.spec.net import Phase
from tests.backends.cases import CASES
from tests.backends.harness import Case, Trial
from tests.nets import inputs, layer

CONVOLUTIONS = [case for case in CASES if case.name.startswith("Conv")]


def forward(samples=2):
    x, weights = Tensor.new("x", (samples, 3, 6, 6)), Tensor.new("weights", (4, 3, 3, 3))
    geometry = ops.ConvGeometry((1, 1), (0, 0), (1, 1), 1)
    return ops.ConvForward(geometry, x, weights, None, Tensor.new("y", (samples, 4, 4, 4)))


@pytest.mark.parametrize("case", CONVOLUTIONS, ids=lambda case: case.name)
@pytest.mark.slow
def test_own_kernels_match_the_oracle(cuda_device, monkeypatch, case):
    monkeypatch.setattr(cudnn_plans, "build_plans", lambda *_: iter(()))
    Trial(open_backend(cuda_device), case).check(seed=0)


def test_a_missing_plan_gives_one_warning_and_the_right_result(emulator, monkeypatch, caplog):
    monkeypatch.setattr(cudnn_plans, "build_plans", lambda *_: iter(()))
    backend = open_backend("cuda")
    for _ in range(2):
        Trial(backend, Case("no plan", (forward(),))).check(seed=0)
    assert caplog.messages == [
        "cuDNN has no fprop plan for 2 x 3 x 6 x 6 with 4 x 3 x 3 x 3; using a slower kernel"
    ]


def test_a_view_that_cudnn_would_find_misaligned_works(cuda_device):
    op = forward()
    shifted = replace(op.x, storage=Storage("x", (op.x.size + 1,)), offset=1)
    Trial(open_backend(cuda_device), Case("shifted", (replace(op, x=shifted),))).check(seed=0)


def test_recent_plans_are_reused_and_old_ones_dropped(emulator, monkeypatch):
    planned, build = [], cudnn_plans.build_plans

    def build_and_note(*given):
        planned.append(given[3].shapes[0][0])
        return build(*given)

    monkeypatch.setattr(cudnn_plans, "build_plans", build_and_note)
    monkeypatch.setattr(cudnn_handle, "_CACHED_PLANS", 2)
    backend = open_backend("cuda")
    trials = [Trial(backend, Case("cached", (forward(n),))) for n in (1, 2, 1, 3, 1, 2)]
    assert planned == [1, 2, 3, 2]
    trials[1].check(seed=0)


def launched(emulator, op):
    emulator.dry = True
    trial = Trial(open_backend("cuda"), Case("counted", (op,)))
    emulator.launches.clear()
    trial.run(trial.inputs(seed=0))
    return [launch.name for launch in emulator.launches]


def test_bias_and_relu_are_cudnns_where_it_plans_them_and_otherwise_ours(emulator, caplog):
    op = replace(forward(), relu=True)
    assert launched(emulator, replace(op, bias=Tensor.new("bias", (4,)))) == ["cuDNN"]
    assert launched(emulator, op) == ["cuDNN", "fused_loop"]
    assert not caplog.messages
    emulator.dry = False
    Trial(open_backend("cuda"), Case("no bias", (op,))).check(seed=0)


@pytest.mark.parametrize("binds_all_first", [True, False])
def test_launches_share_one_workspace_or_a_few_that_double(emulator, binds_all_first):
    emulator.dry = True
    backend, launches = open_backend("cuda"), []
    largest, pool = forward(600), backend.xp.get_default_memory_pool()
    with backend.activate():
        buffers = {name: backend.allocate(tensor.size) for name, tensor in largest.operands()}
        before = pool.used_bytes()
        for op in map(forward, range(20, 601, 20)):
            memory = {tensor.storage: buffers[name] for name, tensor in op.operands()}
            launches.append(backend.bind(op, memory))
            if not binds_all_first:
                launches[-1]()
        in_order(launches)()
        # The stand-in asks for as much as the input takes.
        share = (pool.used_bytes() - before) / (4 * largest.x.size)
    assert 1 <= share < (1.01 if binds_all_first else 2.2)


def test_a_failure_of_cudnn_is_a_device_error(emulator):
    op = forward()
    wrong = replace(op, y=Tensor.new("y", (2, 4, 5, 5)))
    with pytest.raises(DeviceError, match='"cuda:1" failed in cuDNN: CUDNN_STATUS_BAD_PARAM'):
        Trial(open_backend("cuda:1"), Case("wrong", (wrong,)))


@pytest.mark.parametrize("precision", ["float32", "tf32", "bfloat16"])
def test_a_net_tells_its_engines_and_whether_they_use_tensor_cores(cuda_device, precision):
    options = {"num_output": 64, "kernel_size": 3}
    layers = [inputs(data=(32, 64, 16, 16)), layer("conv", "Convolution", **options)]
    backend = open_backend(cuda_device, Numerics(precision, deterministic=True))
    with backend.activate():
        Executor(build_graph(load_net(layers), Phase.TEST), backend, BuildOptions(())).reshape()
    [(problem, plan)] = backend.convolution_plans().items()
    assert (problem.kind, problem.precision, problem.bias) == ("fprop", precision, True)
    assert plan.name.startswith("eng")
    assert plan.tensor_cores == (precision != "float32")


def test_timing_borrows_random_numbers(cuda_device):
    backend = open_backend(cuda_device)
    with backend.activate():
        values = timing.borrow_random(backend.staging(1).gpu.context, 200_000, bfloat16=False)
        numbers = backend.download(values)
    assert (numbers.mean(), numbers.std()) == pytest.approx((0, 1), abs=0.02)


def test_timing_on_the_device_stores_a_winner_that_is_right(
    cuda_device, monkeypatch, tmp_path, caplog
):
    monkeypatch.setenv("GROUPHEAD_CACHE_DIR", str(tmp_path))
    backend = open_backend(cuda_device)
    if engine := getattr(sys.modules["cudnn"], "_Engine", None):
        monkeypatch.setattr("cudnn._ENGINES", (engine("eng1"), engine("eng2")))
    op = replace(forward(), bias=Tensor.new("bias", (4,)), relu=True)
    Trial(backend, Case("timed", (op,))).check(seed=0)
    [plan] = backend.convolution_plans().values()
    [entry] = (json.loads(path.read_text()) for path in tmp_path.glob("cudnn-plans-v1/*"))
    assert (entry["plan"], entry["unfused"]) == (plan.name, not plan.problem.bias)
    assert not caplog.messages
