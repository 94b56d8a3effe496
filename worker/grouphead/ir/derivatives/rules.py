"""The derivative of each op. A new op adds a function here, and a line to `RULES`."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from grouphead.ir import ops
from grouphead.ir.algebra import ZERO
from grouphead.ir.derivatives.elementwise import Gradient, differentiate
from grouphead.ir.derivatives.reverse import ReversePass, Rule
from grouphead.ir.expressions import Apply, Expr, equal, leaves, substitute, where
from grouphead.ir.frames import extent
from grouphead.ir.products import product
from grouphead.ir.tensors import Tensor
from grouphead.ir.views import transposed

_Ops = Iterator[ops.Op]


def _map(op: ops.Map, back: ReversePass) -> None:
    has_result = isinstance(op.expression, Apply) and back.has_result(op.out)
    seed = Gradient(back.gradient_term(op.out), back.is_masked(op.out))
    _pass_through(op, seed, back, back.result(op.out) if has_result else None)


def _reduce(op: ops.Reduce, back: ReversePass) -> _Ops:
    seed = Gradient(back.gradient_term(op.out), back.is_masked(op.out))
    if op.maximum:
        # As in PyTorch's `amax`, equal maxima share the gradient evenly.
        terms = _as_read(op.expression, op, back)
        is_largest = equal(terms, back.result(op.out))
        ties, share = (Tensor.new(name, op.out.shape) for name in ("ties", "share of each tie"))
        yield ops.Reduce(ties, is_largest)
        yield ops.Map(share, back.gradient(op.out) / ties)
        seed = Gradient(share, seed.masked).only(is_largest)
    _pass_through(op, seed, back)


def _pass_through(
    op: ops.Map | ops.Reduce, seed: Gradient, back: ReversePass, result: Tensor | None = None
) -> None:
    for tensor, gradient in differentiate(op.expression, seed, back.wants).items():
        back.add(tensor, _as_read(gradient.value, op, back, result), extent(op), gradient.masked)


def _as_read(
    expression: Expr, op: ops.Map | ops.Reduce, back: ReversePass, result: Tensor | None = None
) -> Expr:
    """With the op's inputs as it read them, and its `result` not computed again."""
    known: dict[Expr, Expr] = {op.expression: result} if result else {}
    # Only what is still needed is asked for, since an input that is gone must be computed again.
    needed = leaves(substitute(expression, dict.fromkeys(known, ZERO)))
    inputs = [x for x in needed if isinstance(x, Tensor) and x in leaves(op.expression)]
    return substitute(expression, known | {x: back.value(x) for x in inputs})


def _matmul(op: ops.MatMul, back: ReversePass) -> _Ops:
    dy = back.gradient(op.out)
    if back.wants(op.b):
        a = transposed(back.value(op.a))
        db, adds = back.target(op.b)
        yield from product(db, a, dy, adds)
    if back.wants(op.a):
        b = transposed(back.value(op.b))
        da, adds = back.target(op.a)
        yield from product(da, dy, b, adds)


def _softmax(op: ops.SoftmaxForward, back: ReversePass) -> _Ops:
    y, dy = back.result(op.y), back.gradient(op.y)
    overlap = Tensor.new("overlap", (y.shape[0], 1, y.shape[2]))
    yield ops.Reduce(overlap, dy * y)
    back.add(op.x, (dy - overlap) * y)


def _attention(op: ops.AttentionForward, back: ReversePass) -> _Ops:
    inputs = (op.query, op.key, op.value)
    query, key, value = map(back.value, inputs)
    done = replace(op, query=query, key=key, value=value, bias=op.bias and back.value(op.bias))
    done = replace(done, out=back.result(op.out), notes=back.result(op.notes))
    dquery, dkey, dvalue = (back.fresh(x) or Tensor.new("unused diff", x.shape) for x in inputs)
    dscores = Tensor.new("scores diff", op.scores_shape) if back.wants(op.bias) else None
    dout = back.gradient(op.out)
    yield done.backward(dout=dout, dquery=dquery, dkey=dkey, dvalue=dvalue, dscores=dscores)
    if op.bias and dscores:
        back.add(op.bias, dscores)


def _gather(op: ops.Gather, back: ReversePass) -> _Ops:
    if back.wants(op.x):
        yield ops.ScatterAdd(back.gradient(op.y), back.value(op.indices), back.running_total(op.x))


def _scatter_add(op: ops.ScatterAdd, back: ReversePass) -> _Ops:
    if back.wants(op.x):
        indices, picked = back.value(op.indices), Tensor.new("picked", op.x.shape)
        yield ops.Gather(back.gradient(op.y), indices, picked)
        place = indices.reshape(indices.size, 1)
        back.add(op.x, where((place > -1) * (place < op.y.shape[1]), picked, 0))


def _convolution(op: ops.ConvForward, back: ReversePass) -> _Ops:
    assert not op.relu, "only passes, which come later, merge a ReLU"
    dy = back.gradient(op.y)
    if back.wants(op.weights):
        dbias = back.running_total(op.bias) if op.bias and back.wants(op.bias) else None
        dweights = back.running_total(op.weights)
        yield ops.ConvBackwardWeights(op.geometry, back.value(op.x), dy, dweights, dbias)
    elif op.bias and back.wants(op.bias):
        back.add(op.bias.per_channel(dy), dy)
    if dx := back.fresh(op.x):
        yield ops.ConvBackwardData(op.geometry, dy, back.value(op.weights), dx)


def _deconvolution(op: ops.ConvBackwardData, back: ReversePass) -> _Ops:
    gradient = back.gradient(op.dx)
    if back.wants(op.weights):
        dweights = back.running_total(op.weights)
        yield ops.ConvBackwardWeights(op.geometry, gradient, back.value(op.dy), dweights, None)
    if share := back.fresh(op.dy):
        yield ops.ConvForward(op.geometry, gradient, back.value(op.weights), None, share)


def _pooling(op: ops.PoolForward, back: ReversePass) -> _Ops:
    if back.has_gradient(op.y) and (dx := back.fresh(op.x)):
        choices = op.choices and back.result(op.choices)
        yield ops.PoolBackward(op.geometry, back.gradient(op.y), dx, choices, op.exposed)


def _normalization(op: ops.Normalize, back: ReversePass) -> _Ops:
    x, mean, variance = back.value(op.x), back.result(op.mean), back.result(op.variance)
    if back.has_gradient(op.y) and (dx := back.fresh(op.x)):
        yield ops.NormalizeBackward(x, mean, variance, back.gradient(op.y), dx, op.eps)
    share = mean.size / max(x.size, 1)
    if back.has_gradient(op.mean):
        back.add(op.x, back.gradient(op.mean).per_channel(x) * share)
    if back.has_gradient(op.variance):
        dvariance = back.gradient(op.variance).per_channel(x)
        back.add(op.x, (x - mean.per_channel(x)) * (dvariance * (2 * share)))


def _local_response(op: ops.LrnForward, back: ReversePass) -> _Ops:
    if dx := back.fresh(op.x):
        x, scale, y = back.value(op.x), back.result(op.scale), back.result(op.y)
        yield ops.LrnBackward(op.rule, x, scale, y, back.gradient(op.y), dx)


def _region_max(op: ops.RegionMax, back: ReversePass) -> _Ops:
    if dx := back.fresh(op.x):
        images, rows, columns = map(back.value, (op.images, op.rows, op.columns))
        dy, choices = back.gradient(op.y), back.result(op.choices)
        yield ops.RegionMaxBackward(dy, images, rows, columns, choices, dx)


RULES: Mapping[type[ops.Op], Rule] = {
    ops.Map: _map,
    ops.Reduce: _reduce,
    ops.MatMul: _matmul,
    ops.SoftmaxForward: _softmax,
    ops.AttentionForward: _attention,
    ops.Gather: _gather,
    ops.ScatterAdd: _scatter_add,
    ops.ConvForward: _convolution,
    ops.ConvBackwardData: _deconvolution,
    ops.PoolForward: _pooling,
    ops.Normalize: _normalization,
    ops.LrnForward: _local_response,
    ops.RegionMax: _region_max,
}
"""`Uniform` and `Load` read nothing that has a gradient, and so need no rule."""
