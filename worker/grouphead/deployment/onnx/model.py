"""A whole net as an ONNX model whose batch size is free."""

import itertools
import json
import logging
import math
from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple

import onnx

from grouphead.compiler.graph import Node
from grouphead.compiler.shapes import infer
from grouphead.deployment.models import FrozenNet, refuse_layers
from grouphead.deployment.onnx import attention, elements, images, recurrence, shapes
from grouphead.deployment.onnx.builder import (
    Builder,
    Converter,
    InexpressibleError,
    Length,
    Lengths,
    SizeBoundError,
    describe_tensor,
)
from grouphead.deployment.onnx.traced import convert_ops
from grouphead.errors import InputError
from grouphead.ir.shapes import Shape
from grouphead.ir.wiring import Value
from grouphead.layers.forks.formula import Formula
from grouphead.layers.registry import find_type

CONVERTERS: Mapping[str, Converter] = {
    **attention.CONVERTERS,
    **elements.CONVERTERS,
    **images.CONVERTERS,
    **recurrence.CONVERTERS,
    **shapes.CONVERTERS,
    "Expression": convert_ops,
    "PriorBox": convert_ops,
    "Python": convert_ops,
}

_IR_VERSION, _OPERATOR_SET = 7, 13
_MAX_WEIGHT_BYTES = 2**31 - 2**24
_MOST_TRIALS = 256

_Axis = tuple[Value, int]


class _Growth(NamedTuple):
    """What an axis stands for, and how many times longer it is made in a trial."""

    kind: str
    factor: int


_BATCH, _TIME = _Growth("batch", 2), _Growth("time", 3)
_OTHER_FACTORS = (5, 7, 11, 13, 17, 19, 23, 29, 31, 37, 41, 43, 47)
_TRIAL_COUNTS = (
    *((11, 14, 23), (14, 22, 13), (17, 11, 26), (22, 19, 34), (26, 34, 17), (38, 26, 22)),
    *((134, 11, 19), (13, 134, 14), (1030, 17, 11), (19, 1030, 13), (16_390, 13, 17)),
)
"""The lengths of the free axes in each trial. None is likely to be that of a fixed axis too."""


def onnx_file(frozen: FrozenNet) -> bytes:
    nodes = [node for node in frozen.graph.nodes if not node.is_input]
    kinds = {node: find_type(node.spec).__name__ for node in nodes}
    if sum(each.nbytes for blobs in frozen.weights.values() for each in blobs) > _MAX_WEIGHT_BYTES:
        raise InputError("the weights are over an ONNX file's limit of 2 GiB")
    cause = "the net works for one batch size only"
    if axes := _free_axes(frozen, is_recurrent=not {"RNN", "LSTM"}.isdisjoint(kinds.values())):
        try:
            return _model(frozen, kinds, axes)
        except SizeBoundError as error:
            cause = f'layer "{error}" can be exported for one batch size only'
    content = _model(frozen, kinds, {})
    logging.getLogger("grouphead").warning(f"{cause}, so the exported model has that size")
    return content


def _model(frozen: FrozenNet, kinds: Mapping[Node, str], axes: Mapping[_Axis, _Growth]) -> bytes:
    graph = frozen.graph
    model = onnx.ModelProto(
        ir_version=_IR_VERSION,
        producer_name="grouphead",
        doc_string="\n".join(frozen.notes),
        opset_import=[{"domain": "", "version": _OPERATOR_SET}],
        graph={"name": graph.spec.name or "net"},
    )
    if frozen.classes:
        model.metadata_props.add(key="classes", value=json.dumps(list(frozen.classes)))
    lengths = _lengths(frozen, axes)
    converters = {node: _converter(node, kind) for node, kind in kinds.items()}
    several, smallest = (
        _trial_shapes(frozen, axes) if convert_ops in converters.values() else ([], [])
    )
    names = {value: value.name for value in graph.inputs}
    causes = []
    for node, converter in converters.items():
        builder = Builder(
            model.graph,
            f"{node.position}:{node.name}",
            [names.get(bottom, "") for bottom in node.bottoms],
            [lengths[bottom] for bottom in node.bottoms],
            [lengths[top] for top in node.tops],
            frozen.weights.get(node, ()),
            node.phase,
            [[each[bottom] for bottom in node.bottoms] for each in several],
            [[each[bottom] for bottom in node.bottoms] for each in smallest],
        )
        try:
            tops = converter(node.layer, builder)
            names |= zip(node.tops, [tops] if isinstance(tops, str) else tops, strict=False)
        except InexpressibleError as error:
            causes.append((node.name, str(error)))
        except SizeBoundError:
            raise SizeBoundError(node.name) from None
    refuse_layers(causes, "ONNX")
    _declare(model.graph, frozen, names, lengths, axes)
    content: bytes = model.SerializeToString()
    return content


def _converter(node: Node, kind: str) -> Converter:
    return CONVERTERS.get(kind, convert_ops if isinstance(node.layer, Formula) else _refuse)


def _refuse(layer: Any, _: Builder) -> str:
    raise InexpressibleError(f"it has nothing like {type(layer).__name__}")


def _declare(
    graph: Any,
    frozen: FrozenNet,
    names: Mapping[Value, str],
    lengths: Mapping[Value, Lengths],
    free_axes: Mapping[_Axis, _Growth],
) -> None:
    """Axes have one name only if their lengths go together: runtimes plan their memory by that."""
    free: dict[Length, str] = {}
    for value, axis in sorted(free_axes, key=lambda each: frozen.graph.inputs.index(each[0])):
        growth = free_axes[value, axis]
        name = f"{value.name}_{growth.kind}" if growth.kind in free.values() else growth.kind
        free.setdefault(lengths[value][axis], name)

    def dims(value: Value) -> list[dict[str, Any]]:
        return [
            {"dim_param": free.setdefault(each, f"length{len(free)}")}
            if each.varies
            else {"dim_value": each.declared}
            for each in lengths[value]
        ]

    for value in frozen.graph.inputs:
        describe_tensor(graph.input, value.name, dims(value))
    for name in frozen.outputs:
        value = frozen.graph.named[name]
        # A name stands for one tensor, so an input that is changed in place needs a second.
        output = f"{name}_out" if name in (each.name for each in graph.input) else name
        graph.node.add(op_type="Identity", input=[names[value]], output=[output])
        describe_tensor(graph.output, output, dims(value))


def _free_axes(frozen: FrozenNet, is_recurrent: bool) -> dict[_Axis, _Growth]:
    """The inputs' axes that may grow. Two have the same factor only if the net needs that."""
    shapes = {value: frozen.shapes[value] for value in frozen.graph.inputs}
    batches = {(value, 0): _BATCH for value, shape in shapes.items() if shape}
    trials = [_sequence_axes(shapes), batches] if is_recurrent else [batches]
    # An input that is no batch, such as a scale for each channel, has to stay as it is.
    trials = [*trials, *(dict.fromkeys(part, _BATCH) for part in _parts(batches)[::-1])]
    axes = next((trial for trial in trials if _infer(frozen, trial) is not None), {})
    factors = list(_OTHER_FACTORS)
    for growth in (_TIME, _BATCH):
        for part in _parts([axis for axis in axes if axes[axis] == growth]):
            shared = {axis for axis in axes if axes[axis] == growth}
            if factors and set(part) < shared:
                trial = axes | dict.fromkeys(part, growth._replace(factor=factors[0]))
                if _infer(frozen, trial) is not None:
                    axes = trial
                    del factors[0]
    return axes


def _parts(axes: Collection[_Axis]) -> list[tuple[_Axis, ...]]:
    """The ways to choose some but not all, with the fewest and the last first."""
    ways = (itertools.combinations(list(axes)[::-1], count) for count in range(1, len(axes)))
    return list(itertools.islice(itertools.chain.from_iterable(ways), _MOST_TRIALS))


def _sequence_axes(shapes: Mapping[Value, Shape]) -> dict[_Axis, _Growth]:
    """A recurrent net's input is a sequence of steps x streams, a first state, or static."""
    sequence, axes = next(iter(shapes.values()))[:2], dict[_Axis, _Growth]()
    for value, shape in shapes.items():
        is_state = shape[:2] == (1, *sequence[1:])
        growths = {0: _TIME, 1: _BATCH} if shape[:2] == sequence else {int(is_state): _BATCH}
        axes |= {(value, axis): each for axis, each in growths.items() if axis < len(shape)}
    return axes


def _lengths(frozen: FrozenNet, axes: Mapping[_Axis, _Growth]) -> dict[Value, Lengths]:
    """Shapes are inferred again for larger inputs, which shows the axes that grow with them."""
    other = _infer(frozen, axes) or frozen.shapes
    return {value: tuple(map(Length, s, other[value])) for value, s in frozen.shapes.items()}


def _trial_shapes(
    frozen: FrozenNet, axes: Mapping[_Axis, _Growth]
) -> tuple[list[Mapping[Value, Shape]], list[Mapping[Value, Shape]]]:
    """All shapes at several lengths of the free axes; and at the least, and as declared."""
    if not axes:
        return [frozen.shapes], []
    declared = {axis: frozen.shapes[axis[0]][axis[1]] for axis in axes}
    groups = {
        each: [declared[axis] for axis in axes if axes[axis] == each] for each in axes.values()
    }

    def with_counts(counts: Iterable[int]) -> dict[Value, Shape] | None:
        count = dict(zip(groups, counts, strict=False))
        units = {axis: declared[axis] // math.gcd(*groups[each]) for axis, each in axes.items()}
        return _infer_at(frozen, {axis: units[axis] * count[each] for axis, each in axes.items()})

    several = [with_counts(itertools.cycle(counts)) for counts in _TRIAL_COUNTS]
    least = [with_counts(itertools.repeat(count)) for count in (1, 2)]
    return [*filter(None, several)], [*filter(None, least), frozen.shapes]


def _infer(frozen: FrozenNet, axes: Mapping[_Axis, _Growth]) -> dict[Value, Shape] | None:
    grown = {(x, axis): frozen.shapes[x][axis] * each.factor for (x, axis), each in axes.items()}
    return _infer_at(frozen, grown)


def _infer_at(frozen: FrozenNet, lengths: Mapping[_Axis, int]) -> dict[Value, Shape] | None:
    """All shapes, if the net can take inputs of these lengths with the weights that it has."""
    found = {
        value: tuple(lengths.get((value, i), n) for i, n in enumerate(frozen.shapes[value]))
        for value in frozen.graph.inputs
    }
    for node in (each for each in frozen.graph.nodes if not each.is_input):
        try:
            tops, parameters = infer(node, [found[bottom] for bottom in node.bottoms])
        except InputError:
            return None
        stored = frozen.weights.get(node, ())
        if [each.shape for each in parameters] != [each.shape for each in stored]:
            return None
        found |= zip(node.tops, tops, strict=True)
    return found
