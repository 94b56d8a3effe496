"""Cases for what only GPUs have: bfloat16 and integers, and the kernels' widths and tiles."""

from dataclasses import replace

from grouphead.ir import ops
from grouphead.ir.expressions import Constant, maximum, where
from grouphead.ir.ops import LoopWithEpilogue, PooledMap, UnpooledLoop
from grouphead.ir.tensors import Dtype
from tests.backends.cases import CASES
from tests.backends.cases_attention import bfloat16_attention_cases
from tests.backends.cases_dense import image, shifted, special, tensor
from tests.backends.cases_image import pooling_cases
from tests.backends.harness import Case, fixed, normal

_BY_NAME = {case.name: case for case in CASES}


def narrowed(case, names):
    """The case, with the storages of these names in bfloat16."""
    return _retyped(case, names, "bfloat16", Dtype.BFLOAT16)


def _retyped(case, names, label, dtype):
    twins = {s: replace(s, dtype=dtype) for s in case.storages if s.name in names.split()}

    def change(each):
        return replace(each, storage=twins.get(each.storage, each.storage))

    return Case(
        f"{case.name}-{label}-{names.replace(' ', '-')}",
        tuple(op.with_tensors(change) for op in case.ops),
        {change(each): draw for each, draw in case.given.items()},
    )


def whole_numbers(rng, shape):
    return rng.integers(-1, 2, shape)


def _loops():
    for shape in ("even-nhwc", "even-nchw", "ragged-nhwc", "wide-nhwc"):
        yield narrowed(_BY_NAME[f"FusedLoop-gradients-{shape}"], "x y dy dx")
    yield narrowed(_BY_NAME["FusedLoop-gradients-even-nhwc"], "y dx mean")
    yield narrowed(_BY_NAME["LoopWithEpilogue-wide-nhwc"], "x")
    yield narrowed(_BY_NAME["FusedLoop-unaligned"], "y")
    yield narrowed(_BY_NAME["FusedLoop-excitation-even-nhwc"], "x dy dx")
    yield _retyped(_BY_NAME["RowLoop-normalization-even"], "other", "bits", Dtype.BIT)
    for shape in ("even", "ragged", "long"):
        yield narrowed(_BY_NAME[f"RowLoop-normalization-{shape}"], "x other s y")
        yield narrowed(_BY_NAME[f"RowLoop-softmax-{shape}"], "x y")
    for name, x in [("packed", tensor("x", 4096)), ("off-by-2", shifted("x", 4096, by=2))]:
        copy = (ops.Map(tensor("y", 4096), x),)
        yield narrowed(Case(f"Map-{name}", copy), "y")
        yield narrowed(Case(f"Map-special-{name}", copy, {x: special}), "x y")


def _strided():
    x, y = tensor("x", 7, 9, 5).narrow(1, 2, 6), tensor("y", 7, 6, 5)
    yield narrowed(Case("Map-strided", (ops.Map(y, x * x),)), "x y")
    total = ops.Reduce(tensor("total", 7, 1, 5), x * x)
    yield narrowed(Case("Reduce-strided", (total,)), "x")


def _transpositions():
    shapes = [(2, 3, 41, 37), (3, 250, 3, 3), (2, 70, 9, 11), (1, 1100, 2, 1), (2, 2, 35, 31)]
    for shape in shapes:
        for last in (False, True):
            x, y = image("x", shape, not last), image("y", shape, last)
            name = f"{'x'.join(map(str, shape))}-to-{'nhwc' if last else 'nchw'}"
            copy = Case(f"Map-transposes-{name}", (ops.Map(y, x),))
            add = Case(f"Map-adds-{name}", (ops.Map(y, y + x),))
            yield from (copy, add, narrowed(copy, "y"), narrowed(add, "x"))


def _in_bytes(case):
    return _retyped(case, "choices", "bytes", Dtype.UINT8)


def _eighths(low, high):
    """Float32 works on these exactly, so that the oracle meets the same signs and ties."""
    return lambda rng, shape: rng.integers(8 * low, 8 * high, shape) / 8


def _masks():
    def case(name, shape, last):
        x, y, dy, dx, mask = (image(each, shape, last) for each in ("x", "y", "dy", "dx", "mask"))
        gain, total = (tensor(each, 1, shape[1], 1, 1) for each in ("gain", "total"))
        forward = ops.FusedLoop((ops.Map(y, maximum(x * gain, 0)), ops.Map(mask, y > 0)))
        backward = ops.FusedLoop((ops.Map(dx, dy * mask), ops.Reduce(total, dx * gain)))
        given = {x: _eighths(-1, 1), gain: _eighths(-2, 2), dy: _eighths(1, 4)}
        whole = Case(f"FusedLoop-mask-{name}", (forward, backward), given)
        return _retyped(whole, "mask", "bits", Dtype.BIT)

    for each in (case("nhwc", (3, 24, 9, 11), True), case("nchw", (3, 5, 12, 14), False)):
        yield from (each, narrowed(each, "x y dy dx"))
    # No thread has a whole byte's elements here, so the mask takes a launch of its own.
    yield case("odd-channels", (4, 7, 3, 6), True)
    x, y, mask = tensor("x", 1048), shifted("y", 1048, by=1), tensor("mask", 1048)
    unaligned = Case(
        "FusedLoop-mask-unaligned", (ops.FusedLoop((ops.Map(y, x), ops.Map(mask, x > 0))),)
    )
    special_values = Case("Map-mask-special", (ops.Map(mask, x > 0),), {x: special})
    for each in (unaligned, special_values):
        yield _retyped(each, "mask", "bits", Dtype.BIT)
    yield _retyped(Case("Map-fill", (ops.Map(mask, Constant(255)),)), "mask", "bytes", Dtype.UINT8)


# The input's shape, the output's height and width, kernel, stride and pad.
_FUSED_POOLINGS = {
    "padded": ((2, 16, 8, 7), (4, 4), (3, 3), (2, 2), (1, 1)),
    "ceil-mode": ((2, 16, 8, 10), (4, 5), (3, 3), (2, 2), (0, 0)),
    "floor-mode": ((3, 24, 8, 10), (3, 4), (3, 3), (2, 2), (0, 0)),
    "odd-channels": ((2, 5, 8, 6), (5, 4), (3, 3), (2, 2), (1, 1)),
    "gaps-and-empty-windows": ((2, 6, 5, 6), (3, 3), (1, 2), (3, 3), (0, 0)),
}


def fused_pooling(name, draw=None):
    """An affine map, a leaky ReLU and a pooling; then the gradient's sums, and a map of it."""
    shape, windows, kernel, stride, pad = _FUSED_POOLINGS[name]
    x, a, da, dx = (image(each, shape, True) for each in ("x", "a", "da", "dx"))
    y, dy, choices = (image(each, (*shape[:2], *windows), True) for each in ("y", "dy", "choices"))
    gain, bias, total, mean = (
        tensor(each, 1, shape[1], 1, 1) for each in ("gain", "bias", "total", "mean")
    )
    geometry, line = ops.PoolGeometry("max", kernel, stride, pad), x * gain + bias
    source = ops.Map(a, where(line > 0, line, line * 0.25))
    unpool = ops.PoolBackward(geometry, dy, da, choices, channels_last=True)
    fused = (
        PooledMap(source, ops.PoolForward(geometry, a, y, choices, channels_last=True)),
        UnpooledLoop(
            unpool, LoopWithEpilogue((ops.Reduce(total, da * gain), ops.Map(mean, total * 0.5)), 1)
        ),
        UnpooledLoop(unpool, ops.FusedLoop((ops.Map(dx, da * x),))),
    )
    # Beside so large a bias, values that differ in float32 often tie in bfloat16.
    given = {x: draw or _eighths(-1, 1), gain: _eighths(-1, 1), bias: _eighths(-30, 30)}
    return _in_bytes(Case(f"PooledMap-{name}", fused, given | {dy: _eighths(16, 32)}))


def _fused_poolings():
    for name in _FUSED_POOLINGS:
        yield fused_pooling(name)
        if name in ("padded", "ceil-mode", "floor-mode"):
            yield narrowed(fused_pooling(name), "x a y dy da dx")


def _poolings():
    for case in pooling_cases("packs", True, (2, 16, 8, 7), (4, 4), (3, 3), (2, 2), (1, 1)):
        yield replace(case, name=f"Pool-{case.name}")
        if "exposed" not in case.name:
            yield narrowed(_in_bytes(case), "x y dy dx")
            yield narrowed(case, "x dx")
    for name in ("max-ties-overlapping-nhwc", "max-empty-windows-nchw"):
        yield _in_bytes(_BY_NAME[f"PoolForward-{name}"])
    yield narrowed(_BY_NAME["PoolForward-mean-global-nchw"], "x y dy dx")


def _products():
    for name in ("lenet", "lenet-relu", "same-no-bias", "groups", "4d"):
        for layout in ("nchw", "nhwc"):
            case = _BY_NAME[f"ConvForward-{name}-{layout}"]
            # A sum may be rounded before its bias is added. Small whole numbers pass that exactly.
            given = dict.fromkeys(case.ops[0].reads(), whole_numbers)
            yield narrowed(replace(case, given=given), "x y weights bias")
    for name in ("stem-nhwc", "4d-nchw"):
        yield narrowed(_BY_NAME[f"ConvBackwardData-{name}"], "x y weights")
    a, b, out = tensor("a", 9, 24), tensor("b", 17, 24), tensor("out", 9, 17)
    for accumulate, names in [(False, "a b out"), (True, "a b"), (True, "a b out")]:
        product = ops.MatMul(out, a, b.transpose(), accumulate)
        yield narrowed(
            Case(f"MatMul{'-adds' * accumulate}", (product,), dict.fromkeys((a, b), normal(1))),
            names,
        )


def _drawn_masks():
    key = tensor("key", 3)
    for size, dtype in [(2056, Dtype.BIT), (2056, Dtype.UINT8), (19, Dtype.UINT8)]:
        for joined in (False, True):
            draw = ops.Uniform(tensor("mask", size), key, 5, joined, at_least=0.3)
            case = Case(f"Uniform-{size}{'-joined' * joined}", (draw,), {key: fixed([7, 9, 3])})
            yield _retyped(case, "mask", dtype.name.lower(), dtype)


GPU_CASES = (
    *_drawn_masks(),
    *_loops(),
    *_strided(),
    *_transpositions(),
    *_poolings(),
    *_masks(),
    *_fused_poolings(),
    *_products(),
    *(replace(case, name=f"Attention-{case.name}") for case in bfloat16_attention_cases()),
)
