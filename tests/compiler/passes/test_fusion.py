"""The fused programs move no more memory than a count by hand says that they must."""

from dataclasses import replace

import pytest

from grouphead.backends.selection import open_backend
from grouphead.compiler.passes.inlining import inline_maps
from grouphead.compiler.passes.loop_fusion import fuse_epilogues
from grouphead.compiler.pipeline import Passes
from grouphead.compiler.program import LayerOps, Program, all_ops
from grouphead.ir import ops
from grouphead.ir.expressions import Function, functions
from grouphead.ir.ops import LoopWithEpilogue, Map, Reduce
from grouphead.ir.tensors import Tensor
from grouphead.spec.net import Phase
from tests.compiler.harness import ALL, ALL_ON_A_GPU, compiled, results
from tests.compiler.random_nets import random_net
from tests.compiler.test_pipeline import assert_same
from tests.nets import inputs, layer

FUSED = Passes(fuse=True, reuse="full")
SHAPE = (16, 4, 8, 8)
SIZE = 16 * 4 * 8 * 8


def convolution(name, **options):
    return layer(name, "Convolution", num_output=4, kernel_size=1, **options)


def normalized(name):
    scale = layer(f"{name} scale", "Scale", bias_term=True)
    return [convolution(name, bias_term=False), layer(f"{name} norm", "BatchNorm"), scale]


def block(name, bottom):
    total = layer(f"{name} sum", "Eltwise", bottom=[bottom, f"{name} scale"])
    return [*normalized(name), total, layer(f"{name} relu", "ReLU")]


def net(*layers, loss_weight=1):
    return [inputs(data=SHAPE), *layers, convolution("last", loss_weight=loss_weight)]


def trips(stages):
    """How many whole activations the maps and sums read or write."""
    count = 0
    for op in all_ops(stages):
        if isinstance(op, ops.Map | ops.Reduce | ops.Loop):
            count += len({tensor.storage for _, tensor in op.operands() if tensor.size == SIZE})
    return count


def test_normalization_scale_and_relu():
    program, _ = compiled(net(*normalized("a"), layer("relu", "ReLU")), FUSED)
    # Forward reads x for the moments, then x to write y.
    assert trips(program.forward) == 1 + 2
    # Backward reads x and dy for the sums, then both to write dx.
    assert trips(program.backward) == 2 + 3


def test_a_residual_block_adds_its_shortcut_and_nothing_else():
    def count(blocks):
        layers = [each for n in range(blocks) for each in block(str(n), f"{n - 1} relu")]
        program, _ = compiled(net(convolution("stem"), layer("-1 relu", "ReLU"), *layers), FUSED)
        return trips(program.forward), trips(program.backward)

    (forward, backward), (more_forward, more_backward) = count(2), count(3)
    assert more_forward - forward == 1 + 3
    # Two gradients, y and x give the masked gradient and its sums; that and x give dx.
    assert more_backward - backward == 5 + 3


def gated():
    squeeze = layer("mean", "Pooling", pool="AVE", global_pooling=True)
    gate = [layer("excite", "InnerProduct", num_output=4), layer("gate", "Sigmoid")]
    scale = layer("gated", "Scale", bottom=["swish", "gate"], axis=0)
    return net(*normalized("a"), layer("swish", "Swish"), squeeze, *gate, scale)


@pytest.mark.parametrize("passes", [ALL, ALL_ON_A_GPU], ids=["cpu", "gpu"])
def test_a_squeeze_and_excitation_gate_adds_two_trips_each_way(passes):
    program, _ = compiled(
        gated(), replace(passes, recompute=False, poison=False, channels_last=False)
    )
    assert not any(isinstance(op, ops.PoolBackward) for op in all_ops(program.backward))
    # The moments; x gives y and its means; y gives the gated result.
    assert trips(program.forward) == 1 + 2 + 2
    # dy and y give the gate's gradient; dy and x give swish's, and its sums; that and x give dx.
    assert trips(program.backward) == 2 + 3 + 3


def test_a_gate_gives_what_the_plain_program_does(device):
    passes = ALL_ON_A_GPU if device.startswith("cuda") else ALL
    expected = results(gated(), Passes(), open_backend("reference"))
    assert_same(results(gated(), passes, open_backend(device)), expected, 1e-4)


@pytest.mark.parametrize(("kind", "times"), [("Sigmoid", 2), ("BNLL", 1)])
def test_a_function_is_computed_again_only_if_that_is_quicker_than_memory(kind, times):
    doubled = layer("doubled", "Power", scale=2)
    square = layer("square", "Power", bottom="f", power=2)
    last = convolution("other", bottom="doubled")
    layers = [
        convolution("a"),
        layer("f", kind),
        doubled,
        square,
        last,
        convolution("b", bottom="square"),
    ]
    program, _ = compiled(net(*layers, loss_weight=0), Passes())
    maps = [op for op in all_ops(inline_maps(program).forward) if isinstance(op, Map)]
    assert sum(Function.EXP in functions(op.expression) for op in maps) == times


def test_a_value_that_only_its_own_loop_reads_is_not_stored():
    branches = [layer("one", "TanH"), layer("two", "Power", bottom="f", scale=2)]
    ends = [convolution("b", bottom="one"), convolution("c", bottom="two")]
    program, _ = compiled(
        net(convolution("a"), layer("f", "BNLL"), *branches, *ends, loss_weight=0), FUSED
    )
    assert trips(program.forward) == 1 + 2


ON_A_GPU = replace(ALL_ON_A_GPU, recompute=False, poison=False)


def moved(layers, passes):
    """The bytes that all ops pass over, products too, in activations of 16 x 8 x 8 x 8 floats."""
    program, _ = compiled([inputs(data=SHAPE), *layers, convolution("last", loss_weight=1)], passes)
    total = 0
    for op in all_ops(program.forward + program.backward):
        written = set(op.writes())
        # A loop takes its members' results from registers.
        read = set(op.reads()) - (set() if isinstance(op, ops.MatMul) else written)
        total += sum(x.size * x.storage.bits / 32 for x in (*read, *written) if x.size >= SIZE / 2)
    return total / (2 * SIZE)


def wide(name, bottom):
    first = layer(name, "Convolution", num_output=8, kernel_size=1, bias_term=False, bottom=bottom)
    return [first, *normalized(name)[1:]]


def residual(count, projected=False):
    layers = wide("stem", "data")
    for n in range(count):
        start = shortcut = layers[-1]["name"]
        if projected:
            layers, shortcut = [*layers, *wide(f"{n} across", start)], f"{n} across scale"
        total = layer(f"{n} sum", "Eltwise", bottom=[shortcut, f"{n} scale"])
        layers += [*wide(str(n), start), total, layer(f"{n} relu", "ReLU")]
    return layers


def saved_by(switch, layers, passes=ON_A_GPU):
    return moved(layers, replace(passes, **{switch: False})) - moved(layers, passes)


def test_a_mask_takes_the_place_of_a_residual_relus_output():
    alone = replace(ON_A_GPU, accumulate=False)
    # One bit is written and read, where 32 were read.
    assert saved_by("integers", residual(3), alone) == 3 * (1 - 2 / 32)


def test_every_second_block_adds_to_its_shortcuts_gradient():
    def saved(count):
        return saved_by("accumulate", residual(count))

    # The masked sum is not written. Its two further readers read the mask too.
    assert saved(7) - saved(3) == 2 * (1 - 2 / 32)


def test_two_normalizations_that_feed_one_sum_share_their_passes():
    alone = replace(ON_A_GPU, accumulate=False)
    block = moved(residual(3, projected=True), alone) - moved(residual(2, projected=True), alone)
    convolutions, forward, mask = 2 * 3 * 2, 2 + 3, 2 / 32
    # Two gradients and both inputs give the masked sum; that and both inputs give two gradients.
    assert block == convolutions + forward + mask + 5 + 5


def test_a_pooling_stores_neither_its_input_nor_that_inputs_gradient():
    pool = layer("pool", "Pooling", kernel_size=3, stride=2)
    layers = [*wide("stem", "data"), layer("relu", "ReLU"), pool]
    # Two writes and three reads go. The pooled gradient and its choices are read once more.
    assert saved_by("fuse_pooling", layers) == 5 - (1 + 1 / 4) / 4


def test_a_chain_of_maps_is_one():
    chain = [layer("a", "Scale"), layer("b", "Sigmoid"), layer("c", "Dropout"), layer("d", "Bias")]
    program, memory = compiled([inputs(data=SHAPE), *chain], FUSED, Phase.TEST)
    assert [type(op) for op in all_ops(program.forward)] == [ops.Map]
    assert memory.size == 0


def test_relu_joins_its_convolution():
    program, _ = compiled(net(convolution("a"), layer("relu", "ReLU")), FUSED)
    assert [op.relu for op in all_ops(program.forward)] == [True, False]


def test_inference_folds_normalization_into_the_weights():
    layers = net(*normalized("a"), layer("relu", "ReLU"), loss_weight=0)
    assert trips(compiled(layers, FUSED, Phase.TEST)[0].forward) == 0


def test_frozen_layers_get_no_gradients():
    frozen = convolution("frozen", param=[{"lr_mult": 0}] * 2)
    program, _ = compiled(net(frozen, layer("relu", "ReLU")), FUSED)
    assert [type(op) for op in all_ops(program.backward)] == [ops.ConvBackwardWeights]


@pytest.mark.parametrize(
    ("phase", "recompute", "per_layer"),
    [(Phase.TEST, False, 0), (Phase.TRAIN, False, 2), (Phase.TRAIN, True, 1)],
)
def test_activations_held_for_each_further_layer(phase, recompute, per_layer):
    def activations(depth):
        layers = [x for n in range(depth) for x in (*normalized(str(n)), layer(f"r{n}", "ReLU"))]
        layers = net(*layers, loss_weight=int(phase == Phase.TRAIN))
        return compiled(layers, replace(FUSED, recompute=recompute), phase)[1].size / SIZE

    assert (activations(24) - activations(4)) / 20 == pytest.approx(per_layer, abs=0.1)


WITH_EPILOGUES = replace(ALL, epilogues=True)


def test_a_batchnorms_forward_pass_is_three_launches():
    net = [inputs(data=(4, 8, 5, 5)), layer("norm", "BatchNorm"), layer("relu", "ReLU")]
    program, _ = compiled(net, Passes(fuse=True, epilogues=True))
    assert [type(op) for op in all_ops(program.forward)] == [Reduce, LoopWithEpilogue, Map]


X, TOTAL, GAIN = Tensor.new("x", (5, 4)), Tensor.new("total", (1, 4)), Tensor.new("gain", (1,))
OUT, LONG = Tensor.new("out", (1, 4)), Tensor.new("long", (1, 8))


@pytest.mark.parametrize(
    ("maps", "joined"),
    [
        ([Map(OUT, TOTAL * GAIN), Map(OUT, OUT + 1)], 2),
        ([Map(GAIN, GAIN + 1)], 0),
        ([Map(OUT, TOTAL), Map(OUT.narrow(1, 0, 1), GAIN)], 1),
        ([Map(LONG.narrow(1, 0, 4), TOTAL), Map(OUT, LONG.narrow(1, 2, 4))], 1),
        ([Map(LONG.narrow(1, 0, 1), GAIN), Map(OUT, TOTAL * LONG.narrow(1, 0, 1))], 1),
        ([Map(OUT, TOTAL * TOTAL.narrow(1, 3, 1))], 0),
    ],
    ids=["chain", "input of the loop", "part", "shifted", "new scalar", "another channel's sum"],
)
def test_a_map_joins_only_if_each_channel_can_go_alone(maps, joined):
    program = Program((LayerOps(0, (Reduce(TOTAL, X * GAIN), *maps)),), (), {}, {})
    assert len(fuse_epilogues(program).forward[0].ops) == 1 + len(maps) - joined


@pytest.mark.parametrize("seed", [5, *(pytest.param(n, marks=pytest.mark.slow) for n in (6, 7))])
def test_random_nets_agree_on_a_gpu(cuda_device, seed):
    net, keep = random_net(seed, smooth=True, size=4)
    got = results(net, WITH_EPILOGUES, open_backend(cuda_device), keep=keep)
    assert_same(got, results(net, Passes(), keep=keep), 1e-4)
