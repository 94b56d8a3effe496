"""No pass changes a result. The expected values are those of float64 with every pass off."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

from grouphead.backends.base import Numerics
from grouphead.backends.reference.backend import ReferenceBackend
from grouphead.backends.selection import open_backend
from grouphead.compiler.pipeline import Passes
from grouphead.compiler.program import all_ops
from grouphead.spec.net import Phase
from tests.compiler.harness import ALL, ALL_ON_A_GPU, Unfusing, compiled, results
from tests.compiler.random_nets import random_net, random_residual_net
from tests.nets import inputs, layer

SWITCHES = [
    ALL,
    replace(ALL, recompute=False),
    replace(ALL, channels_last=False, reuse="repeatable"),
    replace(ALL, fuse=False),
]
GPU_SWITCHES = [
    replace(ALL_ON_A_GPU, recompute=False),
    ALL_ON_A_GPU,
    *(
        replace(ALL_ON_A_GPU, recompute=False, reuse="repeatable", **{switch: False})
        for switch in ("fuse", "channels_last", "integers", "accumulate", "wide_loops", "epilogues")
    ),
]


def assert_same(got, want, tolerance):
    assert got.keys() == want.keys()
    # Some gradients cancel to nothing, so an error is measured against the largest of them all.
    gradients = max((abs(v).max() for key, v in want.items() if key.endswith("diff")), default=0)
    for key, wanted in want.items():
        scale = gradients if key.endswith("diff") else abs(wanted).max()
        assert np.isfinite(wanted).all()
        np.testing.assert_allclose(got[key], wanted, 0, tolerance * scale, err_msg=key)


@pytest.mark.parametrize("seed", range(60))
@pytest.mark.slow
def test_random_nets_agree_under_any_switches(seed):
    net, keep = random_net(seed)
    phase = Phase.TEST if seed % 4 == 3 else Phase.TRAIN
    if seed % 8 == 7:
        net = [{key: value for key, value in each.items() if key != "loss_weight"} for each in net]
    want = results(net, Passes(), phase=phase, keep=keep)
    for passes in SWITCHES:
        assert_same(results(net, passes, phase=phase, keep=keep), want, 1e-9)
    assert_same(results(net, GPU_SWITCHES[seed % 2], Unfusing(), phase, keep), want, 1e-9)


def residual_seeds(count, quick):
    return [*range(quick), *(pytest.param(n, marks=pytest.mark.slow) for n in range(quick, count))]


@pytest.mark.parametrize("seed", residual_seeds(48, quick=12))
@pytest.mark.slow
def test_random_residual_nets_agree_under_a_gpus_switches(seed):
    net, keep = random_residual_net(seed)
    want = results(net, Passes(), keep=keep)
    for passes in (GPU_SWITCHES[0], GPU_SWITCHES[1 + seed % 7]):
        assert_same(results(net, passes, Unfusing(), keep=keep), want, 1e-9)


def test_nothing_is_added_to_a_gradient_that_an_earlier_layer_still_needs():
    def convolution(name, bottom, **options):
        return layer(name, "Convolution", bottom=bottom, num_output=8, kernel_size=1, **options)

    net = [
        inputs(data=(2, 3, 4, 4)),
        convolution("early", "data"),
        convolution("start", "data"),
        convolution("branch", "start"),
        layer("sum", "Eltwise", bottom=["early", "start", "branch"]),
        convolution("last", "sum", loss_weight=1),
    ]
    assert_same(results(net, GPU_SWITCHES[0], Unfusing()), results(net, Passes()), 1e-9)


def patterns(net, passes):
    """The names of the ops and of the kinds of storage that the passes bring in."""
    program, _ = compiled(net, passes)
    found = {type(op).__name__ for op in all_ops(program.forward + program.backward)}
    return found | {f"{storage.bits} bits" for storage in program.own_storages()}


NEW_PATTERNS = {"MatMul", "PooledMap", "UnpooledLoop", "1 bits", "8 bits"}


@pytest.mark.slow
def test_the_random_residual_nets_meet_every_pattern():
    met = Counter(
        name for n in range(12) for name in patterns(random_residual_net(n)[0], GPU_SWITCHES[0])
    )
    assert min(met[name] for name in NEW_PATTERNS) >= 4


@pytest.mark.slow
@pytest.mark.parametrize(
    ("seed", "precision", "recompute"), [(9, "bfloat16", False), (11, "tf32", True)]
)
def test_a_residual_net_agrees_with_its_unfused_self(cuda_device, seed, precision, recompute):
    """Forward gives the same bits, so no ReLU or pooling flips, and only backward's sums round."""
    net, _ = random_residual_net(seed)
    options = {"recompute": recompute, "bfloat16": precision == "bfloat16", "epilogues": True}
    fused, plain = replace(ALL_ON_A_GPU, **options), replace(ALL, **options)
    assert patterns(net, fused) - patterns(net, plain) >= NEW_PATTERNS
    backend = open_backend(cuda_device, Numerics(precision, deterministic=True))
    got, want = results(net, fused, backend), results(net, plain, backend)
    assert_same(got, want, 4 * 2**-8 if precision == "bfloat16" else 1e-5)
    output = net[-1]["top"]
    np.testing.assert_array_equal(got[output], want[output])


@pytest.mark.parametrize("seed", [1, 2, *(pytest.param(n, marks=pytest.mark.slow) for n in (3, 4))])
def test_random_nets_agree_on_every_back_end(seed, backend):
    net, keep = random_net(seed, smooth=True, size=4 if backend.device.is_gpu else 32)
    assert_same(results(net, ALL, backend, keep=keep), results(net, Passes(), keep=keep), 1e-4)


@pytest.mark.parametrize("kind", [{"type": "LRN"}, {"type": "Pooling", "kernel_size": 2}])
@pytest.mark.parametrize("reshaped", ["bottom", "top"])
def test_layers_that_keep_notes_agree_beside_a_reshape(kind, reshaped, backend):
    """Of a blob and its diff, one is then a view that cannot be channels-last."""
    if reshaped == "bottom":
        before = [layer("fc", "InnerProduct", num_output=128)]
        before.append(layer("image", "Reshape", shape=[2, 8, 4, 4]))
    else:
        before = [layer("conv", "Convolution", num_output=8, kernel_size=1)]
    after = [layer("flat", "Flatten")] * (reshaped == "top")
    after.append(layer("loss", "Reduction", operation="SUMSQ", loss_weight=1))
    net = [inputs(data=(2, 3, 4, 4)), *before, {"name": "noting", **kind}, *after]
    assert_same(results(net, ALL, backend), results(net, Passes()), 1e-4)


@pytest.mark.parametrize("outlier", [0, 1e4])
def test_one_pass_moments_keep_their_precision_far_from_zero(outlier):
    def far(rng, shape):
        values = 4096 + rng.integers(-8, 8, shape) / 4
        values[0, :, 0, 0] += outlier
        return values

    net = [inputs(data=(32, 2, 20, 20)), layer("norm", "BatchNorm")]
    got = results(net, ALL, ReferenceBackend(np.float32), draw=far)
    np.testing.assert_allclose(got["norm/1"], results(net, Passes(), draw=far)["norm/1"], 1e-5)
