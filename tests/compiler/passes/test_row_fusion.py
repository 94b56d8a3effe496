"""What works row by row passes over memory once in each direction, and gives the same results."""

from dataclasses import replace

import numpy as np
import pytest

import grouphead
from grouphead.backends.selection import open_backend
from grouphead.compiler.passes.row_fusion import fuse_rows
from grouphead.compiler.pipeline import Passes
from grouphead.compiler.program import LayerOps, Program, all_ops
from grouphead.ir import ops
from grouphead.ir.expressions import exp, maximum, tanh
from grouphead.ir.ops import Map, Reduce, RowLoop
from grouphead.ir.tensors import Tensor
from tests.compiler.harness import ALL, compiled, results
from tests.nets import assert_close, inputs, layer, python, random

SHAPE = (16, 17, 24)
SIZE = 16 * 17 * 24


def product(name, outputs=24, **options):
    return layer(name, "InnerProduct", axis=-1, num_output=outputs, bias_term=False, **options)


def between_products(*layers):
    return [inputs(data=SHAPE), product("first"), *layers, product("last", 2, loss_weight=1)]


def trips(stages, size=SIZE):
    """For each kernel of maps and sums, how many whole activations it reads or writes."""
    counts = (
        len({tensor.storage for _, tensor in op.operands() if tensor.size == size})
        for op in all_ops(stages)
        if isinstance(op, Map | Reduce | ops.Loop | ops.SoftmaxForward)
    )
    return [count for count in counts if count]


class TracedNorm(grouphead.TracedLayer):
    def setup(self, x):
        self.weight = self.add_param(x.shape[-1:], filler=1.0)

    def forward(self, x):
        xp, over_rows = self.xp, {"axis": -1, "keepdims": True}
        return (x - xp.mean(x, **over_rows)) / xp.sqrt(xp.var(x, **over_rows) + 1e-5) * self.weight


class TracedLogSoftmax(grouphead.TracedLayer):
    def forward(self, x):
        shifted = x - self.xp.max(x, axis=-1, keepdims=True)
        return shifted - self.xp.log(self.xp.sum(self.xp.exp(shifted), axis=-1, keepdims=True))


RESIDUAL = [product("branch"), layer("sum", "Eltwise", bottom=["first", "branch"])]
NETS = {
    "LayerNorm": ([layer("it", "LayerNorm")], [2], [3]),
    "RMSNorm": ([layer("it", "RMSNorm")], [2], [3]),
    "MVN": ([layer("it", "MVN"), layer("flat", "Flatten", axis=2)], [2], [3]),
    # Between two bare products it would be attention. Backward needs the probabilities.
    "Softmax": ([layer("it", "Softmax", axis=-1), layer("twice", "Power", scale=2)], [3], [3]),
    # Scale's backward reads its bottom, which is therefore stored.
    "Standardize and Scale": (
        [layer("it", "Standardize"), layer("scale", "Scale", axis=2, bias_term=True)],
        [3],
        [4],
    ),
    "a traced layer norm": ([python("it", TracedNorm)], [2], [3]),
    "a traced log-softmax": ([python("it", TracedLogSoftmax)], [2], [3]),
    # Backward needs the sum, which is written too. The shortcut's gradient is added later.
    "after a residual sum": ([*RESIDUAL, layer("it", "LayerNorm")], [4], [3, 3]),
}


@pytest.mark.parametrize("name", NETS)
def test_each_direction_is_one_kernel(name):
    layers, forward, backward = NETS[name]
    program, _ = compiled(between_products(*layers), Passes(fuse=True))
    assert (trips(program.forward), trips(program.backward)) == (forward, backward)


def assert_same_results(net, device):
    got = results(net, replace(ALL, recompute=False), open_backend(device))
    for key, want in results(net, Passes()).items():
        assert_close(got[key], want, 2e-5)


@pytest.mark.parametrize("name", NETS)
def test_the_results_are_those_without_passes(name):
    assert_same_results(between_products(*NETS[name][0]), "cpu")


@pytest.mark.slow
@pytest.mark.parametrize("name", NETS)
def test_the_results_on_a_gpu(name, cuda_device):
    assert_same_results(between_products(*NETS[name][0]), cuda_device)


def test_a_layer_norm_over_channels_follows_the_images_layout():
    def convolution(name, **options):
        return layer(name, "Convolution", num_output=24, kernel_size=3, pad=1, **options)

    norm = layer("it", "LayerNorm", axis=1, num_axes=1)
    flat = layer("flat", "Pooling", pool="AVE", global_pooling=True, loss_weight=1)
    net = [inputs(data=(4, 3, 17, 4)), convolution("first"), norm, convolution("last"), flat]
    program, _ = compiled(net, Passes(fuse=True, channels_last=True))
    assert (trips(program.forward), trips(program.backward)) == ([2], [3])
    assert_same_results(net, "cpu")


def test_a_loss_over_a_vocabulary_reads_its_scores_twice_and_stores_no_probabilities():
    loss = layer("loss", "SoftmaxWithLoss", bottom=["scores", "label"], axis=-1)
    net = [inputs(data=(4, 16, 8), label=(4, 16)), product("scores", 50_000), loss]
    program, _ = compiled(net, Passes(fuse=True))
    assert trips(program.forward, 64 * 50_000) == [1]
    assert trips(program.backward, 64 * 50_000) == [2]


@pytest.mark.parametrize("smoothing", [0, 0.1])
def test_a_loss_over_a_vocabulary_is_the_cross_entropy(smoothing, device):
    classes, weights = 1100, np.linspace(0.5, 2, 1100)
    x, labels = 3 * random(2, 3, classes) + 50, np.array([[0, 1099, -1], [5, 600, 5]])
    options = {"ignore_label": -1, "label_smoothing": smoothing, "class_weight": weights.tolist()}
    loss = layer("loss", "SoftmaxWithLoss", bottom=["x", "label"], axis=-1, **options)
    layers = [inputs(x=x.shape, label=labels.shape), loss]
    net = grouphead.Net(layers, device=device, keep=(), force_backward=True)
    logs = x - np.logaddexp.reduce(x.astype(np.float64), -1, keepdims=True)
    is_label, counts = np.arange(classes) == labels[..., None], labels[..., None] >= 0
    targets = (is_label * (1 - smoothing) + smoothing / classes) * weights * counts
    targets /= (is_label * weights).sum()
    assert net.forward(x=x, label=labels)["loss"] == pytest.approx(-(targets * logs).sum(), 1e-5)
    assert_close(net.backward()["x"], np.exp(logs) * targets.sum(-1, keepdims=True) - targets)


def kinds(*members):
    program = fuse_rows(Program((LayerOps(0, members),), (), {}, {}))
    return [len(op.members) if isinstance(op, RowLoop) else 0 for op in all_ops(program.forward)]


def test_no_op_joins_that_would_see_another_rows_work():
    x, y, z = (Tensor.new(name, (8, 8)) for name in "xyz")
    rows, columns = Tensor.new("rows", (8, 1)), Tensor.new("columns", (1, 8))
    start = Reduce(rows, x), Map(y, x - rows), Reduce(columns, y)
    assert kinds(*start, Map(z, y * y)) == [3]
    assert kinds(*start, Map(z, y - columns)) == [3, 0]
    assert kinds(*start, Map(z, y - rows.transpose())) == [3, 0]
    assert kinds(*start, Map(z, y + y.transpose())) == [3, 0]
    assert kinds(*start, Map(x, y * y)) == [3, 0]
    assert kinds(*start, Map(z, x - columns), Map(Tensor.new("w", (8, 8)), y * z)) == [3, 0, 0]


def random_ops(rng, rows, length):
    """Maps and sums that read and overwrite each other's results, at times through other views."""
    shapes = {"full": (rows, length), "row": (rows, 1), "column": (1, length), "scalar": (1, 1)}
    pool = {role: [Tensor.new(role, shape)] for role, shape in shapes.items()}

    def operand(*roles):
        tensors = pool[rng.choice(roles)]
        tensor = tensors[-1] if rng.random() < 0.6 else tensors[rng.integers(len(tensors))]
        return (
            tensor.transpose()
            if rows == length and len(roles) > 2 and rng.random() < 0.1
            else tensor
        )

    def expression(first, *others):
        a, b = operand(first), operand(first, *others)
        return [tanh(a) * b, a - b, maximum(a, b), exp(-a * a) + b][rng.integers(4)]

    for kind in rng.choice(["full", "full", "sum", "sum", "maximum", "row", "column"], 9):
        terms = expression("row", "scalar") if kind == "row" else expression(*shapes)
        role = kind if kind in shapes else "row"
        is_new = rng.random() < 0.8
        out = Tensor.new(role, shapes[role]) if is_new else operand(role)
        if any(
            x.storage is out.storage and (x != out or kind != "full")
            for x in Map(out, terms).reads()
        ):
            out, is_new = Tensor.new(role, shapes[role]), True
        pool[role] += [out] * is_new
        if kind in ("full", "row"):
            yield Map(out, terms)
        elif kind == "maximum":
            yield Reduce(out, terms, maximum=True)
        else:
            yield Reduce(out, tanh(terms) * 0.01, accumulate=not is_new)


def after_running(listed, storages, device):
    backend, rng = open_backend(device), np.random.default_rng(0)
    with backend.activate():
        memory = {storage: backend.allocate(storage.size) for storage in storages}
        for buffer in memory.values():
            backend.upload(buffer, rng.normal(size=buffer.size).astype(np.float32))
        for op in listed:
            backend.bind(op, memory)()
        return {storage: backend.download(buffer) for storage, buffer in memory.items()}


def check_random_ops(seed, device):
    rng = np.random.default_rng(seed)
    plain = tuple(random_ops(rng, *[(70, 70), (300, 19), (6, 4500)][seed % 3]))
    fused = fuse_rows(Program((LayerOps(0, plain),), (), {}, {})).forward[0].ops
    storages = [*dict.fromkeys(x.storage for op in plain for _, x in op.operands())]
    got, want = after_running(fused, storages, device), after_running(plain, storages, "reference")
    for tensor in (tensor for op in fused for tensor in op.writes()):
        assert_close(got[tensor.storage], want[tensor.storage], 1e-4)
    return sum(isinstance(op, RowLoop) for op in fused)


def test_random_maps_and_sums_keep_their_results():
    assert sum(check_random_ops(seed, "cpu") for seed in range(12)) >= 8


@pytest.mark.slow
def test_random_maps_and_sums_keep_their_results_on_a_gpu(cuda_device):
    assert sum(check_random_ops(seed, cuda_device) for seed in range(3)) >= 2
