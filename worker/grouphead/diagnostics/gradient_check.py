"""The gradient checker, for users' own tests."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from grouphead.backends.reference.backend import ReferenceBackend
from grouphead.backends.selection import open_backend
from grouphead.diagnostics.differences import compare_gradients, make_repeatable, off_initial_values
from grouphead.diagnostics.harness import (
    BlobKey,
    Harness,
    LayerInputs,
    LayerUnderTest,
    Values,
    name_of,
)
from grouphead.errors import GroupheadError, InputError
from grouphead.formats.net_files import load_net
from grouphead.ir.shapes import describe
from grouphead.runtime.python.layer import Layer
from grouphead.spec.net import LayerSpec, Phase
from grouphead.traced.layer import TracedLayer


class GradientError(GroupheadError, AssertionError):
    """A layer's gradient is wrong, or could not be shown to be right."""

    def __init__(self, message: str, *, layer: str) -> None:
        super().__init__(f'layer "{layer}": {message}', layer=layer)


def check_gradients(
    layer: type[Layer | TracedLayer] | Mapping[str, Any],
    bottoms: np.ndarray[Any, Any] | Sequence[ArrayLike],
    /,
    *,
    tops: int = 1,
    check_bottoms: Collection[int] | None = None,
    check_tops: Collection[int] | None = None,
    parameters: Sequence[ArrayLike] | None = None,
    phase: str | int = "train",
    device: str | None = None,
    seed: int = 0,
    tolerance: float = 1e-3,
    samples: int = 100,
    **options: Any,
) -> None:
    """Raises `GradientError` unless `backward` agrees with central differences of `forward`.

    `layer` is a layer's class, or a layer as a job file writes it; `options`, such as `param_str`,
    are added to it. `bottoms` is a list of arrays, or one array. The learned parameters and the
    bottoms at `check_bottoms`, by default those of a floating-point type, are checked at up to
    `samples` elements each. The tops at `check_tops` get random diffs, or their `loss_weight` if
    one is given. The blobs are float64, unless a `device` is named to check its float32 passes.
    """
    __tracebackhide__ = True
    if samples < 1 or not 0 < tolerance < 1:
        raise InputError("give samples of 1 or more, and a tolerance between 0 and 1")
    if not 0 <= seed < 2**63:
        raise InputError(f"seed is {seed}; give a whole number from 0, and below 2**63")
    arrays = _numbers([bottoms] if isinstance(bottoms, np.ndarray) else bottoms, "bottoms")
    if check_bottoms is None:
        check_bottoms = [index for index, each in enumerate(arrays) if each.dtype.kind == "f"]
    spec = _spec(layer, options, tops, _chosen(check_bottoms, len(arrays), "check_bottoms"))
    named = dict(zip(spec.bottom, arrays, strict=True))
    shapes = {name: each.shape for name, each in named.items()}
    backend = ReferenceBackend(np.float64) if device is None else open_backend(device)
    harness = Harness(LayerUnderTest(spec, shapes, Phase.parse(phase), seed), backend)
    rng = np.random.default_rng([seed, 1])
    values = {name: each.astype(np.float64) for name, each in named.items()}
    point = LayerInputs(dict([*values.items(), *harness.parameters().items()]), harness.states())
    if parameters is None:
        point = off_initial_values(harness, point, rng)
    else:
        point = _with_parameters(point, parameters, spec)
    top_diffs = _top_diffs(harness, harness.forward(point), check_tops, rng)
    if not harness.differentiated or not any(diff.any() for diff in top_diffs):
        raise spec.error(
            "there is no gradient to check; give a top, and a floating-point bottom or a learned "
            "parameter"
        )
    if problem := _find_problem(harness, point, top_diffs, tolerance, samples):
        raise GradientError(problem, layer=spec.name)


def _find_problem(
    harness: Harness,
    point: LayerInputs,
    top_diffs: Sequence[Values],
    tolerance: float,
    samples: int,
) -> str | None:
    if not make_repeatable(harness, point):
        return (
            "two forward passes from the same bottoms differ; draw random numbers from np.random "
            "or random, which are seeded for each pass"
        )
    found = compare_gradients(harness, point, top_diffs, harness.differentiated, tolerance, samples)
    if found.mismatch:
        return str(found.mismatch)
    if found.undecided:
        return (
            f"finite differences settle no element of {name_of(found.undecided[0])}; choose values "
            "at which the layer is finite and smooth, or raise the tolerance"
        )
    return None


def _numbers(given: Sequence[ArrayLike], what: str) -> list[np.ndarray[Any, Any]]:
    try:
        arrays = [np.asarray(each) for each in given]
        if all(each.dtype.kind in "biuf" for each in arrays):
            return arrays
    except (TypeError, ValueError):
        pass
    raise InputError(f"{what} must be a list of arrays of real numbers")


def _chosen(indices: Collection[int], count: int, option: str) -> list[bool]:
    if not isinstance(indices, Collection) or not all(index in range(count) for index in indices):
        raise InputError(f"{option} is {indices!r}; give a list of indices below {count}")
    return [index in indices for index in range(count)]


def _spec(layer: object, options: Mapping[str, Any], tops: int, checked: list[bool]) -> LayerSpec:
    if isinstance(layer, type):
        layer = {"name": layer.__name__, "type": "Python", "layer": layer}
    if not isinstance(layer, Mapping):
        raise InputError('layer must be a Layer class, or a mapping such as {"type": "ReLU"}')
    defaults = {
        "name": layer.get("type", "layer"),
        "bottom": [f"bottom[{index}]" for index in range(len(checked))],
        "top": [f"top[{index}]" for index in range(tops)],
    }
    spec = load_net([{**defaults, **layer, **options}]).layers[0]
    if len(spec.bottom) != len(checked):
        raise spec.error(f"it has {len(spec.bottom)} bottom(s); give one array for each")
    if len(spec.loss_weight) not in (0, len(spec.top)):
        raise spec.error(f"give one loss_weight for each of its {len(spec.top)} top(s)")
    return spec.model_copy(update={"propagate_down": spec.propagate_down or tuple(checked)})


def _with_parameters(
    point: LayerInputs, parameters: Sequence[ArrayLike], spec: LayerSpec
) -> LayerInputs:
    arrays = _numbers(parameters, "parameters")
    wanted = [values.shape for key, values in point.blobs.items() if isinstance(key, int)]
    if [each.shape for each in arrays] != wanted:
        raise spec.error(f"its parameters are ({', '.join(map(describe, wanted))}); give those")
    given: dict[BlobKey, Values] = {i: each.astype(np.float64) for i, each in enumerate(arrays)}
    return point.with_blobs(given)


def _top_diffs(
    harness: Harness,
    tops: Sequence[Values],
    checked: Collection[int] | None,
    rng: np.random.Generator,
) -> list[Values]:
    if checked is None:
        checked = range(1 if harness.node.layer.is_loss else len(tops))
    weights = harness.subject.spec.loss_weight
    diffs = [
        np.full(top.shape, weights[index]) if weights else rng.normal(size=top.shape)
        for index, top in enumerate(tops)
    ]
    chosen = _chosen(checked, len(tops), "check_tops")
    return [diff * is_chosen for diff, is_chosen in zip(diffs, chosen, strict=True)]
