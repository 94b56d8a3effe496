"""Conformance cases for groups of maps and sums, large enough for the back ends' fast code."""

from grouphead.ir.expressions import Function, Position, exp, maximum, sigmoid, sqrt, tanh
from grouphead.ir.ops import FusedLoop, LoopWithEpilogue, Map, Reduce
from tests.backends.cases_dense import arity, image, shifted, special, tensor
from tests.backends.harness import Case, normal

_SHAPES = {
    "narrow": (9, 3, 25, 27),
    "even": (4, 16, 16, 18),
    "ragged": (5, 37, 9, 11),
    "wide": (3, 528, 3, 4),
    "long-planes": (1, 2, 91, 97),
    "tiny": (2, 4, 1, 3),
}


def _positive(rng, shape):
    return rng.uniform(0.5, 2, shape)


def _on_images(name, shape, last):
    x, y, dy, dx = (image(each, shape, last) for each in ("x", "y", "dy", "dx"))
    first, second, mean, spread = (
        tensor(each, 1, shape[1], 1, 1) for each in ("first", "second", "mean", "spread")
    )
    total, gain = tensor("total"), tensor("gain")
    # Terms of one sign, since a sum that cancels has no relative precision.
    given = dict.fromkeys((x, dy, mean, spread, gain, second), _positive) | {y: normal()}
    shifted_x = x + mean
    loops = {
        "moments": [Reduce(first, shifted_x), Reduce(second, shifted_x * shifted_x)],
        "gradients": [
            Map(dx, dy * (y > 0)),
            Reduce(first, dx + gain),
            Reduce(second, dx * shifted_x / sqrt(spread + 1e-5), accumulate=True),
            Reduce(total, dx * x),
        ],
        "maps": [Map(dx, maximum(x * spread + mean, 2)), Map(dy, dy * dx), Map(x, dy + x)],
    }
    if name == "ragged":
        loops["costly"] = [Map(dx, exp(x) * mean), Reduce(first, dx)]
    for label, members in loops.items():
        yield Case(
            f"{label}-{name}-{'nhwc' if last else 'nchw'}", (FusedLoop(tuple(members)),), given
        )


def _epilogues(name, shape, last):
    x = image("x", shape, last)
    first, second, mean, spread = (
        tensor(each, 1, shape[1], 1, 1) for each in ("first", "second", "mean", "spread")
    )
    running, passes, gain = shifted("running", shape[1]), tensor("passes", 1), tensor("gain")
    epilogue = (
        Map(mean, first * gain),
        Map(spread, second / mean),
        Map(running, running * 0.9 + spread.reshape(shape[1])),
        Map(passes, passes * 0.9 + 1),
    )
    loop = LoopWithEpilogue(
        (Reduce(first, x), Reduce(second, x * x, accumulate=True), *epilogue), 4
    )
    given = dict.fromkeys((x, second, running, passes, gain), _positive)
    yield Case(f"{name}-{'nhwc' if last else 'nchw'}", (loop,), given)


def _flat():
    x, y, total = shifted("x", 70_001), shifted("y", 70_001, by=1), tensor("total")
    yield Case("unaligned", (FusedLoop((Map(y, x * x), Reduce(total, y))),))
    operands = [tensor(f"x{index}", 16_403) for index in range(3)]
    maps = [Map(tensor(each.name, 16_403), each(*operands[: arity(each)])) for each in Function]
    for start in range(0, len(maps), 6):
        loop = FusedLoop(tuple(maps[start : start + 6]))
        yield Case(f"special-values-{start}", (loop,), dict.fromkeys(operands, special))


def _gates(name, shape, last):
    """Squeeze and excitation: a mean and a gate for each sample and channel."""
    x, y, dy, dx = (image(each, shape, last) for each in ("x", "y", "dy", "dx"))
    first, second, spread = (
        tensor(each, 1, shape[1], 1, 1) for each in ("first", "second", "spread")
    )
    gate, pooled = (tensor(each, *shape[:2], 1, 1) for each in ("gate", "pooled"))
    given = dict.fromkeys((x, dy, gate, pooled, spread, second), _positive)
    loops = {
        "squeeze": [Map(y, x * sigmoid(x * spread)), Reduce(pooled, y * 0.25)],
        "excitation": [
            Map(dx, (dy * gate + pooled) * sigmoid(x / sqrt(spread))),
            Reduce(first, dx),
            Reduce(second, dx * x, accumulate=True),
        ],
    }
    for label, members in loops.items():
        yield Case(
            f"{label}-{name}-{'nhwc' if last else 'nchw'}", (FusedLoop(tuple(members)),), given
        )


def _slices(name, rows, width):
    """An LSTM's cell, whose gates are the quarters of each row."""
    gates, cell, hidden = (
        tensor("gates", rows, 4 * width),
        tensor("c", rows, width),
        tensor("h", rows, 2 * width),
    )
    i, f, o, g = (gates.narrow(1, k * width, width) for k in range(4))
    members = (
        Map(cell, sigmoid(f) * cell + sigmoid(i) * tanh(g)),
        Map(hidden.narrow(1, width, width), sigmoid(o) * tanh(cell) + Position((rows, 1))),
    )
    yield Case(f"cell-{name}", (FusedLoop(members),), dict.fromkeys((i, f, o, g, cell), _positive))


def loop_cases():
    yield from _gates("even", _SHAPES["even"], last=False)
    yield from _gates("even", _SHAPES["even"], last=True)
    yield from _gates("ragged", _SHAPES["ragged"], last=True)
    yield from _slices("even", 129, 128)
    yield from _slices("ragged", 23, 37)
    for name, shape in _SHAPES.items():
        yield from _on_images(name, shape, last=False)
        yield from _on_images(name, shape, last=True)
        if name in ("even", "ragged", "wide"):
            yield from _epilogues(name, shape, last=False)
            yield from _epilogues(name, shape, last=True)
    yield from _flat()
