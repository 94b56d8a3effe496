"""Convolution, pooling and resizing."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any

from grouphead.formats.onnx import lengths
from grouphead.formats.onnx.lengths import Dims
from grouphead.formats.onnx.shape_operators import padded, with_length
from grouphead.formats.onnx.step import Step, Translation
from grouphead.formats.onnx.values import FLOAT, Blob, Value, Weight, is_static

_MOST_TAPS = 256


@dataclass(frozen=True)
class _Window:
    """Along one axis of `length` entries."""

    length: Any
    taps: int
    stride: int
    dilation: int
    before: Any
    after: Any

    @property
    def span(self) -> int:
        return (self.taps - 1) * self.dilation + 1

    def count(self, rounds_up: bool = False) -> Any:
        travel = self.length + self.before + self.after - self.span
        count = (travel + (self.stride - 1) * rounds_up) // self.stride + 1
        # No window may start past the image.
        most = (self.length + self.before - 1) // self.stride + 1
        may_pass = rounds_up and (
            not is_static((self.after,)) or self.span - self.after < self.stride
        )
        return lengths.call("min", count, most) if may_pass else count


def _windows(step: Step, kernel: Dims) -> list[_Window]:
    op, image, rank = step.op, step.value().shape[2:], len(kernel)
    if len(image) != rank or not rank:
        raise op.error(
            f"its kernel has {rank} axes, but its input has {len(image)} after the second"
        )
    step.net.samples.require_none(*step.value().shape[1:])
    strides, dilations = (op.integers(key) or [1] * rank for key in ("strides", "dilations"))
    pads, padding = op.integers("pads") or [0] * 2 * rank, op.text("auto_pad", "NOTSET")
    windows = []
    for each in zip(image, kernel, strides, dilations, pads[:rank], pads[rank:], strict=True):
        window = _Window(*each)
        if min(each[1:4]) < 1 or min(each[4:]) < 0:
            raise op.error(
                "its kernel, strides and dilations must be positive, and no pad negative"
            )
        if padding.startswith("SAME") and op.type != "ConvTranspose":
            reach = (window.length - 1) // window.stride * window.stride + window.span
            total = lengths.call("max", reach - window.length, 0)
            before, after = _halves(total, padding)
            window = replace(window, before=before, after=after)
        windows.append(window)
    return windows


def _halves(total: Any, padding: str) -> tuple[Any, Any]:
    halves = total // 2, total - total // 2
    return halves if padding == "SAME_UPPER" else halves[::-1]


def _is_even(windows: list[_Window]) -> bool:
    return all(each.before == each.after and isinstance(each.after, int) for each in windows)


def _with_margins(step: Step, x: Value, before: list[Any], after: list[Any], value: float) -> Any:
    return padded(step, x, (0, 0, *before), (0, 0, *after), value)


def _filters(step: Step) -> tuple[list[Any], dict[str, Any]]:
    """The weights and any bias, or nothing if the model computes them, and the layer's options."""
    weights = [step.weight(index) for index in (1, 2) if step.has(index) or index == 1]
    if any(x is None or (isinstance(x, Weight) and x.is_transposed) for x in weights):
        weights = []
    if not is_static(step.value(1).shape):
        step.net.samples.require_none(*step.value(1).shape)
        raise step.op.error("its weights must have a fixed shape")
    options = {
        "kernel_size": list(step.value(1).shape[2:]),
        "stride": step.op.integers("strides"),
        "dilation": step.op.integers("dilations"),
        "group": step.op.integer("group", 1),
        "bias_term": len(weights) > 1,
    }
    return weights, options


def _conv(step: Step) -> Blob:
    x, (weights, options) = step.value(), _filters(step)
    count, depth, *kernel = step.value(1).shape
    windows = _windows(step, tuple(kernel))
    step.require_equal(
        x.shape[1], depth * options["group"], "its input's channels and its weights'"
    )
    if _is_even(windows):
        options["pad"] = [each.before for each in windows]
    else:
        x = _with_margins(step, x, [w.before for w in windows], [w.after for w in windows], 0.0)
    shape = (x.shape[0], count, *(each.count() for each in windows))
    if not weights:
        given = [step.value(index) for index in (1, 2) if step.has(index)]
        del options["bias_term"]
        return step.layer("DynamicConvolution", x, *given, shape=shape, num_output=count, **options)
    return step.layer("Convolution", x, shape=shape, weights=weights, num_output=count, **options)


def _conv_transpose(step: Step) -> Any:
    op, x, (weights, options) = step.op, step.value(), _filters(step)
    if not weights:
        raise op.error("its weights must be stored, but the model computes them")
    depth, count, *kernel = weights[0].shape
    windows, padding = _windows(step, tuple(kernel)), op.text("auto_pad", "NOTSET")
    step.require_equal(x.shape[1], depth, "its input's channels and its weights'")
    extras = op.integers("output_padding") or [0] * len(kernel)
    wanted = op.integers("output_shape")[-len(kernel) :]
    pads, sizes, before, after = [], [], [], []
    for axis, (window, extra) in enumerate(zip(windows, extras, strict=True)):
        whole, crops = (
            (window.length - 1) * window.stride + window.span,
            (window.before, window.after),
        )
        if wanted or padding.startswith("SAME"):
            total = whole + extra - (wanted[axis] if wanted else window.length * window.stride)
            if not isinstance(total, int):
                raise op.error("an output_shape needs an input of a fixed size")
            crops = _halves(total, padding) if total >= 0 else (0, total)
        pads.append(max(min(crops[0], crops[1] - extra), 0))
        sizes.append(whole - 2 * pads[-1])
        before.append(pads[-1] - crops[0])
        after.append(pads[-1] - crops[1] + extra)
    # What is added beyond the filters' reach gets the bias too.
    late, weights = (weights[1:], weights[:1]) if max(after) > 0 else ([], weights)
    options |= {"num_output": count * options["group"], "pad": pads, "bias_term": len(weights) > 1}
    shape = (x.shape[0], options["num_output"], *sizes)
    y = step.layer("Deconvolution", x, shape=shape, weights=weights, **options)
    y = _with_margins(step, y, before, after, 0.0)
    return step.layer("Bias", y, weights=late) if late else y


def _pool(step: Step) -> Any:
    op, x = step.op, step.value()
    windows, is_max = _windows(step, tuple(op.integers("kernel_shape"))), op.type == "MaxPool"
    rounds_up, counts_pads = bool(op.integer("ceil_mode", 0)), op.integer("count_include_pad", 0)
    if rounds_up and counts_pads and any(each.dilation > 1 for each in windows):
        raise op.error("dilations with both ceil_mode and count_include_pad are not supported")
    shape = (*x.shape[:2], *(each.count(rounds_up) for each in windows))
    before, after = [each.before for each in windows], [each.after for each in windows]
    options: dict[str, Any] = {
        "pool": "MAX" if is_max else "AVE",
        "kernel_size": [each.taps for each in windows],
        "stride": [each.stride for each in windows],
        "pad": before,
    }
    if not is_static((*before, *after)) or any(
        each.dilation > 1 or max(each.before, each.after) >= each.taps for each in windows
    ):
        return _pool_by_taps(step, windows, shape)
    is_like_caffe = len(windows) == 2 and _is_even(windows)
    is_like_caffe &= bool(is_max or counts_pads or not any(before))
    if is_like_caffe and not (rounds_up and any(each.taps < each.stride for each in windows)):
        return step.layer("Pooling", x, shape=shape, ceil_mode=rounds_up, **options)
    if rounds_up:
        return _pool_by_taps(step, windows, shape)
    options |= {"pad_after": after, "count_include_pad": bool(counts_pads)}
    return step.layer("PoolingND", x, shape=shape, **options)


def _pool_by_taps(step: Step, windows: list[_Window], shape: Dims) -> Any:
    """Along one axis after another, with a strided slice for each tap."""
    y, is_max = step.value(), step.op.type == "MaxPool"
    if any(each.taps > _MOST_TAPS for each in windows):
        raise step.op.error(f"with these options, a kernel over {_MOST_TAPS} is not supported")
    for axis, (window, count) in enumerate(zip(windows, shape[2:], strict=True), 2):
        reach, zeros = (count - 1) * window.stride + 1, (0,) * len(shape)
        after = lengths.call("max", reach + window.span - 1 - window.before - window.length, 0)
        before, after = (with_length(zeros, axis, each) for each in (window.before, after))
        y = padded(step, y, before, after, -math.inf if is_max else 0.0)
        starts = range(0, window.span, window.dilation)
        slices = (f"{{0}}[{':, ' * axis}{n}:{n} + {{1}}:{window.stride}]" for n in starts)
        taps = f"stack([{', '.join(slices)}])"
        if is_max:
            template = f"max({taps}, 0)"
        else:
            place = f"arange({{2}}) * {window.stride} + asarray({list(starts)})[:, None]"
            counted = f"sum(logical_and({place} >= {{3}}, {place} < {{4}}), 0)"
            template = f"sum({taps}, 0) / {counted}[:{', None' * (len(shape) - 1 - axis)}]"
        low, high = window.before, window.before + window.length
        bounds = (
            (0, high + window.after) if step.op.integer("count_include_pad", 0) else (low, high)
        )
        y = step.formula(
            template, y, reach, count, *bounds, shape=with_length(y.shape, axis, count)
        )
    return y


def global_pool(step: Step, x: Value, pool: str) -> Blob:
    shape = (*x.shape[:2], *[1] * (len(x.shape) - 2))
    layer_type = "Pooling" if len(shape) == 4 else "PoolingND"
    return step.layer(layer_type, x, shape=shape, pool=pool, global_pooling=True)


def _lrn(step: Step) -> Blob:
    op, x = step.op, step.value()
    if len(x.shape) != 4 or not op.integer("size", 0) % 2:
        raise op.error("it needs an input with 4 axes, and an odd size")
    step.net.samples.require_none(x.shape[1])
    numbers = {
        "alpha": op.real("alpha", 1e-4),
        "beta": op.real("beta", 0.75),
        "k": op.real("bias", 1),
    }
    return step.layer("LRN", x, local_size=op.integer("size", 0), **numbers)


def _resize(step: Step) -> Any:
    op, y, samples = step.op, step.value(), step.net.samples
    if op.integer("antialias", 0) or op.integer("exclude_outside", 0):
        raise op.error("antialias and exclude_outside are not supported")
    if op.text("keep_aspect_ratio_policy", "stretch") != "stretch":
        raise op.error("keep_aspect_ratio_policy is not supported")
    axes = [step.axis(each, len(y.shape)) for each in op.integers("axes")] or range(len(y.shape))
    sizes = step.numbers(3) if step.has(3) else []
    changes = {}
    for axis, given in zip(axes, sizes or step.static(2 if op.opset > 10 else 1), strict=True):
        old = y.shape[axis]
        if not sizes and given != 1:
            scale = Fraction(given)
            changes[axis] = lengths.floor(old * scale), scale.numerator, scale.denominator
        elif sizes and samples.as_exported([given]) != samples.as_exported([old]):
            ratio = lengths.quotient(given, old)
            is_plain = isinstance(ratio, int | Fraction)
            changes[axis] = given, *(ratio.as_integer_ratio() if is_plain else (given, old))
    factors = [changes.get(axis, (0, 1, 1))[1:] for axis in range(len(y.shape))]
    are_whole = all(isinstance(times, int) and by == 1 for times, by in factors)
    if are_whole and _is_repetition(step) and len(factors) == 4 and factors[:2] == [(1, 1)] * 2:
        shape = tuple(n * times for n, (times, _) in zip(y.shape, factors, strict=True))
        scales = {"height_scale": factors[2][0], "width_scale": factors[3][0]}
        return step.layer("Resize", y, shape=shape, **scales)
    for axis in sorted(changes, reverse=True):
        y = _resampled(step, y, axis, *changes[axis])
    return y


def _sampling(step: Step) -> tuple[str, str, str]:
    op, is_old = step.op, step.op.opset < 11
    return (
        op.text("mode", "nearest"),
        op.text("coordinate_transformation_mode", "asymmetric" if is_old else "half_pixel"),
        op.text("nearest_mode", "floor" if is_old else "round_prefer_floor"),
    )


def _is_repetition(step: Step) -> bool:
    return _sampling(step) in (
        ("nearest", "asymmetric", "floor"),
        ("nearest", "half_pixel", "round_prefer_floor"),
    )


def _resampled(step: Step, x: Value, axis: int, new: Any, times: Any, by: Any) -> Blob:
    """New entry i lies at `(i * a + b) / c` among the old, where all three are whole numbers."""
    (mode, placing, rounding), old = _sampling(step), x.shape[axis]
    is_single = 1 - lengths.call("min", new - 1, 1)
    centred = (2 * by, by - times, 2 * times)
    lines = {
        "half_pixel": centred,
        "pytorch_half_pixel": (2 * by, (by - times) * (1 - is_single), 2 * times),
        "half_pixel_symmetric": (2 * by, by - times + old * times - new * by, 2 * times),
        "asymmetric": (by, 0, times),
        "align_corners": (old - 1, 0, lengths.call("max", new - 1, 1)),
    }
    if placing not in lines:
        raise step.op.error(f'the coordinate_transformation_mode "{placing}" is not supported')
    (a, b, c), shape = lines[placing], with_length(x.shape, axis, new)
    if mode == "nearest":
        # Half a unit keeps a quotient from being rounded across a whole number.
        shifts = {"floor": 1, "ceil": 4 * c - 1, "round_prefer_ceil": 2 * c + 1}
        shift = shifts.get(rounding, 2 * c - 1)
        template = f"take({{}}, clip(floor((arange({{}}) * {{}} + {{}}) / {{}}), 0, {{}}), {axis})"
        return step.formula(template, x, new, 4 * a, 4 * b + shift, 4 * c, old - 1, shape=shape)
    place = step.formula("(arange({}) * {} + {}) / {}", new, a, b, c, shape=(new,), dtype=FLOAT)
    t, k = f"({{1}} - floor({{1}}))[:{', None' * (len(shape) - 1 - axis)}]", "{3}"
    if mode == "linear":
        shares = {0: f"(1 - {t})", 1: t}
    elif mode == "cubic":
        near = f"((({k} + 2) * $ - ({k} + 3)) * $ * $ + 1)"
        far = f"((($ - 5) * $ + 8) * $ - 4) * {k}"
        distances = {-1: f"(1 + {t})", 0: t, 1: f"(1 - {t})", 2: f"(2 - {t})"}
        shares = {n: (near if n in (0, 1) else far).replace("$", d) for n, d in distances.items()}
    else:
        raise step.op.error(f'the mode "{mode}" is not supported')
    terms = (
        f"take({{0}}, clip(floor({{1}}) + {n}, 0, {{2}}), {axis}) * ({w})"
        for n, w in shares.items()
    )
    slope = step.op.real("cubic_coeff_a", -0.75)
    return step.formula(" + ".join(terms), x, place, old - 1, slope, shape=shape)


TRANSLATIONS: Mapping[str, Translation] = {
    "AveragePool": _pool,
    "Conv": _conv,
    "ConvTranspose": _conv_transpose,
    "GlobalAveragePool": lambda step: global_pool(step, step.value(), "AVE"),
    "GlobalMaxPool": lambda step: global_pool(step, step.value(), "MAX"),
    "LRN": _lrn,
    "MaxPool": _pool,
    "Resize": _resize,
}
