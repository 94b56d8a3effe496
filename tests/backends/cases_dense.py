"""Conformance cases for the ops that know nothing of images."""

import itertools
import math
from dataclasses import replace

import numpy as np

from grouphead.ir import ops
from grouphead.ir.expressions import (
    Constant,
    Function,
    Position,
    equal,
    exp,
    log,
    maximum,
    not_equal,
    where,
)
from grouphead.ir.shapes import channels_last_strides
from grouphead.ir.tensors import Tensor
from grouphead.ir.views import expanded, permuted, transposed
from tests.backends.harness import Case, fixed, normal

SPECIAL = np.array([np.nan, -np.inf, -100, -2.5, -2, -1, -0.5, -0.0, 0, 0.25, 1, 2, 3, 100, np.inf])


def tensor(name, *shape):
    return Tensor.new(name, shape)


def image(name, shape, channels_last):
    plain = Tensor.new(name, shape)
    return replace(plain, strides=channels_last_strides(shape)) if channels_last else plain


def shifted(name, *shape, by=3):
    """A contiguous tensor that starts off any vector boundary, within a larger storage."""
    size = math.prod(shape)
    return tensor(name, size + by + 2).narrow(0, by, size).reshape(*shape)


def special(rng, shape):
    return rng.choice(SPECIAL, shape)


def arity(function):
    name = function.name.lower()
    return {"where": 3, "erf": 1}.get(name) or getattr(np, name).nin


def _functions():
    """Each function, on every combination of the special values."""
    for function in Function:
        columns = np.array(list(itertools.product(SPECIAL, repeat=arity(function)))).T
        given = {tensor(f"x{at}", len(column)): fixed(column) for at, column in enumerate(columns)}
        op = ops.Map(tensor("out", columns.shape[1]), function(*given))
        yield Case(function.name.lower(), (op,), given)


def _copies():
    out, x = tensor("out", 5, 7), tensor("x", 5, 7)
    maps = {
        "fill": (out, Constant(-1.5)),
        "fill-zero": (shifted("out", 1031), Constant(0.0)),
        "fill-nan": (tensor("out", 3), where(tensor("x", 3) > 0, math.nan, -math.inf)),
        "fill-infinity": (out, Constant(math.inf)),
        "fill-strided": (tensor("out", 5, 9).narrow(1, 1, 7), Constant(2.0)),
        "copy": (out, x),
        "copy-scalar": (tensor("out"), tensor("x")),
        "copy-offsets": (shifted("out", 1027, by=1), shifted("x", 1027, by=2)),
        "copy-broadcast": (out, tensor("bias", 7)),
        "copy-transposed": (tensor("out", 67, 131), tensor("x", 131, 67).transpose()),
        "copy-every-third": (
            tensor("out", 11),
            replace(tensor("x", 33), shape=(11,), strides=(3,)),
        ),
        "copy-zero-stride": (out, replace(tensor("x", 7), shape=(5, 7), strides=(0, 1))),
        "copy-seven-axes": (tensor("out", *[2, 3] * 3, 2), tensor("x", *[2, 3] * 3, 2).transpose()),
    }
    shape = (3, 19, 9, 11)
    for source, target in itertools.product((False, True), repeat=2):
        name, whole = (
            f"{'nhwc' if source else 'nchw'}-to-{'nhwc' if target else 'nchw'}",
            (3, 26, 9, 11),
        )
        part = image("part", shape, source)
        maps[f"copy-{name}"] = (image("out", shape, target), part)
        maps[f"concat-{name}"] = (image("out", whole, target).narrow(1, 5, 19), part)
        maps[f"split-{name}"] = (
            image("out", shape, target),
            image("x", whole, source).narrow(1, 5, 19),
        )
    for name, operands in maps.items():
        yield Case(name, (ops.Map(*operands),))
    large = (5, 37, 21, 19)
    for name, last in [("nchw-to-nhwc", True), ("nhwc-to-nchw", False)]:
        op = ops.Map(image("out", large, last), image("x", large, not last))
        yield Case(f"copy-large-{name}", (op,))
        yield Case(f"copy-special-{name}", (op,), {op.expression: special})


def _expressions():
    out, x, y = (tensor(name, 5, 7) for name in ("out", "x", "y"))
    long, other = tensor("long", 70001), tensor("other", 70001)
    halves = tensor("halves", 4, 6)
    maps = {
        "outer": (out, tensor("column", 5, 1) * tensor("row", 7)),
        "broadcast-result": (tensor("out", 3, 5, 7), tensor("column", 5, 1) + tensor("scalar")),
        "constants-only": (out, Function.DIVIDE(1, 3) + Function.GREATER(2, 1)),
        "exact-constant": (out, x * 1.2345678e-7),
        "negative-constants": (out, -(x - -2.0) / -0.5),
        "predicates-as-reals": (out, ((x > 0) + (y > 0)) - (x >= y) * -(y < 1) + exp(x > 1)),
        "where-of-predicates": (out, where(x, y > 0, x > 1) + where(y, y > 0, x > 0)),
        "position": (out, Position((5, 7)) + 100 * Position((5, 1)) + 1000 * Position((7,))),
        "position-transposed": (tensor("out", 7, 5).transpose(), Position((5, 7))),
        "position-long": (long, Position(long.shape) - other),
        "in-place": (x, maximum(x, 0) + x * 0.25 * (x < 0) * y),
        "in-place-strided": (x.narrow(1, 1, 3), x.narrow(1, 1, 3) * 2 + y.narrow(1, 4, 3)),
        "in-place-long": (long, (long + other) * long - long * 0.5),
        "in-place-chain": (long, ((other - 0.5) * tensor("scalar") + long) / 3 * long),
        "one-storage": (halves.narrow(1, 0, 3), halves.narrow(1, 3, 3) * 2),
        "mixed-layouts": (out, x * tensor("y", 7, 5).transpose() + shifted("z", 5, 7)),
    }
    for name, operands in maps.items():
        yield Case(name, (ops.Map(*operands),))
    labels = tensor("labels", 5, 1)
    one_hot = ops.Map(out, (x - equal(Position((1, 7)), labels)) * not_equal(labels, 3))
    yield Case("one-hot", (one_hot,), {labels: lambda rng, shape: rng.integers(0, 7, shape)})


def _layer_idioms():
    """The expressions for which a back end is likely to have a path of its own."""
    for layout, shape in [
        ("nchw", (5, 37, 21, 19)),
        ("nhwc", (5, 37, 21, 19)),
        ("flat", (67, 501)),
    ]:
        x, y, dy = (image(name, shape, layout == "nhwc") for name in ("x", "y", "dy"))
        per_channel = (1, shape[1], *[1] * (len(shape) - 2))
        gamma, beta = tensor("gamma", *per_channel), tensor("beta", *per_channel)
        for name, op in {
            "relu": ops.Map(y, maximum(x, 0)),
            "relu-in-place": ops.Map(x, maximum(x, 0)),
            "relu-backward": ops.Map(x, dy * (y > 0)),
            "relu-backward-in-place": ops.Map(dy, dy * (y > 0)),
            "add": ops.Map(y, x + dy),
            "add-in-place": ops.Map(y, x + y),
            "bias": ops.Map(y, y + beta),
            "scale-backward": ops.Map(x, dy * gamma),
            "scale": ops.Map(y, x * gamma + beta),
        }.items():
            given = dict.fromkeys((x, y, dy, gamma, beta), special)
            yield Case(f"{name}-{layout}", (op,))
            yield Case(f"{name}-{layout}-special", (op,), given)
        given = {dy: normal(0.5), x: normal(0.5)}
        yield Case(f"dbeta-{layout}", (ops.Reduce(beta, dy, accumulate=True),), given)
        yield Case(f"dgamma-{layout}", (ops.Reduce(gamma, dy * x, accumulate=True),), given)


def _reductions():
    x, wide, tall = tensor("x", 5, 7, 9), tensor("x", 3, 20011), tensor("x", 20011, 3)
    long, strided = shifted("x", 300007), tensor("x", 9, 11, 5).narrow(1, 2, 7).transpose()
    sums = {
        "everything": (tensor("out"), x),
        "everything-with-rank": (tensor("out", 1, 1, 1), x),
        "nothing": (tensor("out", 5, 7, 9), x),
        "scalar": (tensor("out"), tensor("x")),
        "first": (tensor("out", 1, 7, 9), x),
        "middle": (tensor("out", 5, 1, 9), x),
        "last": (tensor("out", 5, 7, 1), x),
        "first-and-last": (shifted("out", 1, 7, 1), x),
        "long": (tensor("out"), long),
        "long-rows": (tensor("out", 3, 1), wide),
        "many-columns": (tensor("out", 1, 20011), wide),
        "long-columns": (tensor("out", 1, 3), tall),
        "many-rows": (tensor("out", 20011, 1), tall),
        "strided": (tensor("out", 11, 1, 5).narrow(0, 1, 9).transpose(), strided),
        "broadcast": (tensor("out", 5, 1, 1), tensor("a", 5, 1, 9) * tensor("b", 7, 1)),
        "count": (tensor("out"), x > 1),
        "count-long": (tensor("out"), long > 1),
        "positions": (tensor("out", 5, 1), Position((5, 7))),
        "picked": (tensor("out", 5, 1, 9), where(equal(Position((7, 1)), 3), log(x * x + 1), 0)),
    }
    for (name, operands), accumulate in itertools.product(sums.items(), (False, True)):
        op = ops.Reduce(*operands, accumulate)
        # Terms of one sign, so that a sum's size says how large its rounding may be.
        given = {operand: normal(1, 0.3) for _, operand in op.operands()}
        yield Case(f"{name}{'-accumulate' * accumulate}", (op,), given)
    rows = [[1, np.nan, 2], [1, np.inf, 2], [np.inf, 1, -np.inf], [1, 2, 3]]
    x = tensor("x", 4, 3)
    yield Case("special", (ops.Reduce(tensor("out", 4, 1), x),), {x: fixed(rows)})


def _matmuls():
    sizes = [(1, 1, 1), (1, 7, 5), (5, 7, 1), (5, 1, 7), (3, 5, 7), (67, 301, 131)]
    for (rows, inner, columns), *flags in itertools.product(sizes, *[(False, True)] * 3):
        flip_a, flip_b, accumulate = flags
        a = shifted("a", inner, rows).transpose() if flip_a else shifted("a", rows, inner)
        b = tensor("b", columns, inner).transpose() if flip_b else tensor("b", inner, columns)
        op = ops.MatMul(shifted("out", rows, columns, by=1), a, b, accumulate)
        name = f"{rows}x{inner}x{columns}-{'nt'[flip_a]}{'nt'[flip_b]}{'-accumulate' * accumulate}"
        yield Case(name, (op,))
    a = tensor("a", 9, 17)
    yield Case("with-itself", (ops.MatMul(tensor("out", 9, 9), a, a.transpose()),))
    for (name, operands), accumulate in itertools.product(_batches().items(), (False, True)):
        yield Case(f"{name}{'-accumulate' * accumulate}", (ops.MatMul(*operands, accumulate),))


def heads(name, part, parts, width):
    """Of 2 samples of 5 rows, each `parts` x 3 heads x `width`, one part as (2, 3, 5, width)."""
    rows = tensor(name, 2, 5, 3 * parts, width).narrow(2, 3 * part, 3)
    return permuted(rows, (0, 2, 1, 3))


def _batches():
    def gaps(name, rows, columns):
        return tensor(name, rows, columns + 3).narrow(1, 2, columns)

    a, b, out = tensor("a", 2, 3, 5, 7), tensor("b", 2, 3, 7, 4), tensor("out", 2, 3, 5, 4)
    wide, scores = tensor("wide", 2, 3, 5, 8), tensor("scores", 2, 3, 5, 5)
    stepped = replace(tensor("a", 350), shape=a.shape, strides=(175, 70, 7, 1))
    return {
        "pitches": (gaps("out", 5, 4), gaps("a", 7, 5).transpose(), gaps("b", 7, 4)),
        "pitches-vectors": (gaps("out", 5, 1), gaps("a", 5, 7), gaps("b", 7, 1)),
        "pitches-row": (
            gaps("out", 4, 1).transpose(),
            gaps("a", 7, 1).transpose(),
            gaps("b", 7, 4),
        ),
        "by-columns": (tensor("out", 4, 5).transpose(), tensor("a", 5, 7), tensor("b", 7, 4)),
        "batch": (out, a, b),
        "batch-turned": (transposed(tensor("out", 2, 3, 7, 7)), transposed(a), a),
        "batch-shared": (out, tensor("a", 5, 7), b),
        "batch-repeated": (out, a, expanded(tensor("b", 7, 4), b.shape)),
        "batch-outer": (out, tensor("a", 2, 1, 5, 8), tensor("b", 3, 8, 4)),
        # Every second matrix of five, and windows that overlap.
        "batch-stepped": (out, stepped, b),
        "batch-windows": (out, replace(a, strides=(14, 7, 7, 1)), b),
        "batch-alike": (out, tensor("a", 5, 7), tensor("b", 7, 4)),
        "batch-dots": (tensor("out", 6, 1, 1), tensor("a", 6, 1, 7), tensor("b", 6, 7, 1)),
        "heads": (heads("out", 0, 1, 8), wide, tensor("b", 2, 3, 8, 8)),
        "heads-scores": (scores, heads("qkv", 0, 3, 8), transposed(heads("qkv", 1, 3, 8))),
        "heads-odd": (heads("out", 1, 3, 7), transposed(scores), heads("qkv", 2, 3, 7)),
    }


def _softmaxes():
    for shape in [(1, 1, 1), (64, 10, 1), (3, 1, 5), (2, 1031, 1), (3, 21, 67), (1031, 3, 1)]:
        op = ops.SoftmaxForward(shifted("x", *shape), shifted("y", *shape, by=1))
        yield Case("x".join(map(str, shape)), (op,), {op.x: normal(0, 3)})
    for inner in (1, 5):
        op = ops.SoftmaxForward(tensor("x", 4, 19, inner), tensor("y", 4, 19, inner))
        yield Case(f"large-{inner}", (op,), {op.x: normal(1000)})
        yield Case(f"small-{inner}", (op,), {op.x: normal(-1000)})
    op = ops.SoftmaxForward(tensor("x", 3, 3, 1), tensor("y", 3, 3, 1))
    rows = [[0, -np.inf, 1], [-200, 0, 200], [1, np.nan, 2]]
    yield Case("special", (op,), {op.x: fixed(np.reshape(rows, (3, 3, 1)))})


def _uniforms():
    key = tensor("key", 3)
    given = {key: lambda rng, shape: rng.integers(0, 2**64, shape, np.uint64)}
    for shape, stream in [((), 0), ((7,), 1), ((8,), 2), ((3, 3), 2**64 - 1), ((5, 2003), 2**40)]:
        op = ops.Uniform(shifted("out", *shape), key, stream)
        yield Case(str(op.out.size), (op,), given)
    # In the last, the skipped numbers push the end into another block of threads.
    for size, shard in [(1, 5), (3, 2), (16, 3), (20, 1), (37, 0), (2047, 1), (16389, 3)]:
        op = ops.Uniform(tensor("out", size), key, 3, joined=True)
        words = np.array([7, 9, shard], np.uint64)
        yield Case(f"joined-{size}", (op,), {key: lambda rng, shape, words=words: words})
    yield Case("zero-key", (ops.Uniform(tensor("out", 17), key, 0),), {key: fixed(0)})


def _updates():
    names = ("weights", "gradient", "history", "second_history")
    *flat, second = (tensor(name, 80003) for name in names)
    controls = tensor("controls", 5)
    schedule, scale, halt = (controls.narrow(0, *place) for place in ((0, 3), (3, 1), (4, 1)))
    spans = (
        ops.Span(1, 2, 1.0, 0.1),
        ops.Span(2, 133, 2.0, 0.0),
        ops.Span(192, 70001, 0.5, 0.25),
        ops.Span(70016, 70100, 0.0, 0.5),
        ops.Span(79000, 80003, 1.0, 0.125),
    )
    sgd = ops.UpdateWeights("sgd", *flat, None, schedule, scale, halt, spans, 0.9)
    adam = replace(sgd, rule="adam", second_history=second, momentum2=0.999)
    given = {schedule: normal([0.3, 0.7, 0.2], 0.03), scale: normal(0.5, 0.05), halt: fixed(0)}
    given[second] = _squares
    squares = {sgd.history: _squares}
    whole_numbers = {sgd.weights: lambda rng, shape: rng.integers(-2, 3, shape)}
    rules = [
        (sgd, given),
        (replace(sgd, rule="nesterov"), given),
        (replace(sgd, rule="adagrad"), given | squares),
        (replace(sgd, rule="rmsprop"), given | squares),
        (replace(adam, rule="adadelta"), given | squares),
        (adam, given),
    ]
    for op, drawn in rules:
        yield Case(f"{op.rule}-l2", (op,), drawn)
        yield Case(f"{op.rule}-l1", (replace(op, l1=True),), drawn | whole_numbers)
        yield Case(f"{op.rule}-halt", (op,), drawn | {halt: fixed(1), op.gradient: special})
    for op in (sgd, adam):
        yield Case(f"{op.rule}-decoupled", (replace(op, decoupled=True),), given)
        yield Case(f"{op.rule}-no-momentum", (replace(op, momentum=0.0),), given)
    yield Case("no-spans", (replace(sgd, spans=()),), given)
    many = tuple(ops.Span(64 * index, 64 * index + 37, index % 3, 0.5) for index in range(301))
    yield Case("many-spans", (replace(sgd, spans=many),), given | whole_numbers)
    for value in (-2, np.nan):
        yield Case(f"halt-{value}", (sgd,), given | {halt: fixed(value), sgd.gradient: special})


def _squares(rng, shape):
    return rng.uniform(0.25, 2, shape)


def dense_cases():
    elementwise = (_functions, _copies, _expressions, _layer_idioms, _reductions)
    for family in (*elementwise, _matmuls, _softmaxes, _uniforms, _updates):
        yield from family()
