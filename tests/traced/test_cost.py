"""A traced layer asks no more of a GPU than a built-in one. A benchmark times it on a CPU."""

import pytest

import grouphead
from benchmarks.gpu_counts import _bytes_moved
from benchmarks.traced_layers import CASES, step
from grouphead.backends.selection import open_backend
from grouphead.ir import ops
from tests.backends.bound import bound_ops
from tests.backends.cuda.test_nvrtc import compile_and_check, recorded_launches
from tests.nets import assert_close, inputs, layer, python, random
from tests.traced.harness import layer_of, net_of

each_case = pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)


def outcome(case, backend, traced):
    with backend.activate():
        executor = case.build(backend, traced=traced, shape=(6, 40))
        step(executor)
        named, slots = executor.graph.named, executor.slots
        diffs = [
            slot.diff.read() for slot in (slots[named["x"]], *executor.parameters.slots.values())
        ]
        return [slots[named["it"]].get_data(), *diffs]


@pytest.mark.slow
@each_case
def test_it_computes_what_its_baseline_does(case, backend):
    want = outcome(case, open_backend("reference"), traced=False)
    for pair in zip(outcome(case, backend, traced=True), want, strict=True):
        assert_close(*pair)


def launches_and_bytes(case, machine, traced):
    backend = open_backend("cuda")
    with backend.activate():
        executor = case.build(backend, traced=traced)
        for _ in range(4):
            machine.launches.clear()
            machine.calls.clear()
            step(executor)
    assert machine.calls["synchronization"] == machine.calls["allocation"] == 0
    return len(machine.launches), sum(_bytes_moved(*launch) for launch in machine.launches)


@each_case
def test_it_takes_no_more_launches_or_bytes(case, emulator):
    emulator.dry = True
    built_in, traced = (launches_and_bytes(case, emulator, each) for each in (False, True))
    assert traced[0] <= 1.1 * built_in[0]
    assert traced[1] <= 1.1 * built_in[1]


def between_convolutions(middle, **options):
    convolution = {"num_output": 16, "kernel_size": 3, "pad": 1}
    first, last = (layer(name, "Convolution", **convolution) for name in ("first", "last"))
    layers = [inputs(x=(4, 8, 6, 6)), first, layer("norm", "BatchNorm"), middle, last]
    return grouphead.Net(layers, phase="train", keep=(), force_backward=True, **options)


SWISH = python("middle", layer_of(lambda xp, x: x * xp.sigmoid(x)))


def test_between_convolutions_it_is_fused_narrowed_and_captured_as_a_built_in_layer_is(emulator):
    emulator.dry, found = True, []
    for middle in (layer("middle", "Swish"), SWISH):
        net = between_convolutions(middle, device="cuda", precision="bfloat16")
        with bound_ops(net._executor.backend) as bound:
            for _ in range(4):
                emulator.calls.clear()
                net.forward()
        assert emulator.calls["graph"] == 1
        stored = [x.storage for op in bound for x in op.writes() if x.size == 4 * 16 * 6 * 6]
        last = [op for op in bound if isinstance(op, ops.ConvForward)][-1]
        assert last.x.storage.is_bfloat16
        found.append((len(bound), sum(each.nbytes for each in stored)))
    assert all(traced <= built_in for built_in, traced in zip(*found, strict=True))


@pytest.mark.slow
def test_in_bfloat16_it_stays_near_float32(cuda_device):
    x, dy, results = random(4, 8, 6, 6), random(4, 16, 6, 6, seed=1), []
    for options in ({"device": "reference"}, {"device": cuda_device, "precision": "bfloat16"}):
        net = between_convolutions(SWISH, **options)
        results.append((net.forward(x=x)["last"], net.backward(last=dy)["x"]))
    for want, got in zip(*results, strict=True):
        assert_close(got, want, 0.02)


@pytest.mark.nvidia
def test_its_kernels_compile_with_nvrtc_and_stay_in_registers():
    with recorded_launches() as launches:
        backend = open_backend("cuda")
        with backend.activate():
            for case in CASES:
                step(case.build(backend, traced=True))
        # The longest formula of all the functions, and a maximum that is not along rows.
        longest = layer_of(lambda xp, x: xp.max(xp.atan2(x, x[:, ::-1]), axis=0))
        net = net_of(longest, (5, 7, 3), device="cuda")
        net.backward(y0=net.forward()["y0"])
    assert len(compile_and_check(launches, "sm_80")) > 8
