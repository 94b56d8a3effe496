"""Runs the init net, and turns the predict net's operators into layers."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from grouphead.errors import InputError, suggest
from grouphead.formats.caffe.caffemodel import Weights
from grouphead.formats.caffe2 import image_operators, math_operators, shape_operators
from grouphead.formats.caffe2.constants import FOLDED, fold
from grouphead.formats.caffe2.netdef import Definition, read_definition
from grouphead.formats.caffe2.operator import Operator
from grouphead.formats.caffe2.step import Step
from grouphead.formats.caffe2.values import ShapeOf, Value
from grouphead.formats.translation.drafts import Computed, Draft, Unavailable, finish
from grouphead.formats.translation.operator import one_line_each
from grouphead.spec.files import StrPath
from grouphead.spec.net import NetSpec
from grouphead.spec.validation import validate

TRANSLATIONS: Mapping[str, Callable[[Step], Computed | list[Value]]] = {
    **image_operators.TRANSLATIONS,
    **math_operators.TRANSLATIONS,
    **shape_operators.TRANSLATIONS,
}

InputShapes = Mapping[str, Sequence[int] | None]


@dataclass(frozen=True)
class Translation:
    """An Input layer has no shape unless one is known. `outputs` may be read by later layers."""

    net: NetSpec
    weights: Weights
    outputs: tuple[str, ...]


def translate(
    init_net: StrPath, predict_net: StrPath, inputs: InputShapes | None = None
) -> Translation:
    """`inputs` names the blobs to feed, where the files leave that in doubt, and their shapes."""
    predict = read_definition(predict_net)
    _refuse_unsupported(predict)
    workspace = _run_init_net(read_definition(init_net))
    drafts = _input_layers(predict, workspace, inputs)
    names = {draft.tops[0]: draft.name for draft in drafts}
    workspace |= {name: blob for blob, name in names.items()}
    for op in predict.operators:
        _run(Step(op, [workspace[name] for name in op.inputs], drafts), workspace)
    # An input keeps its name, so a net that writes to that name gives its result a new one.
    taken = set(names.values())
    for name, value in workspace.items():
        if isinstance(value, Computed) and value not in names:
            names[value] = f"{name}#out" if name in taken else name
    layers, weights = finish(drafts, names)
    settings = {"name": predict.name, "layers": layers, "origin": predict.origin}
    declared = (workspace.get(name) for name in predict.external_outputs)
    outputs = tuple(names[value] for value in declared if isinstance(value, Computed))
    return Translation(validate(NetSpec, settings, predict.origin), weights, outputs)


def _refuse_unsupported(net: Definition) -> None:
    if not net.operators:
        raise InputError("the net has no operators; check the path", net.origin.locate())
    if all(op.type.endswith("Fill") for op in net.operators):
        raise InputError(
            "this is an init net, where the predict net was expected; swap the two files",
            net.origin.locate(),
        )
    unknown = [op for op in net.operators if op.type not in TRANSLATIONS and op.type not in FOLDED]
    if unknown:
        raise InputError(
            "these operators are not supported; remove them from the net, and do their work "
            "before or after it:" + one_line_each(unknown),
            net.origin.locate(),
        )


def _run_init_net(net: Definition) -> dict[str, Value]:
    """Init nets often make more than a predict net reads, such as queues and solvers' state."""
    workspace: dict[str, Value] = {}
    for op in net.operators:
        try:
            if op.type not in FOLDED:
                raise op.error("the predict net reads this, but only stored values can be loaded")
            if missing := [name for name in op.inputs if name not in workspace]:
                raise op.error(f'nothing makes its input "{missing[0]}"')
            _run(Step(op, [workspace[name] for name in op.inputs]), workspace)
        except InputError as error:
            workspace |= dict.fromkeys(op.outputs, Unavailable(error))
    return workspace


def _run(step: Step, workspace: dict[str, Value]) -> None:
    op = step.op
    if not op.outputs:
        raise op.error("it has no output")
    values = [step.value(index) for index in range(len(op.inputs))]
    constants = [value for value in values if isinstance(value, np.ndarray | ShapeOf)]
    results: Computed | list[Value]
    if op.type in FOLDED and len(constants) == len(values):
        results = [fold(op, constants)]
    elif op.type in TRANSLATIONS:
        results = TRANSLATIONS[op.type](step)
    else:
        raise op.error("it is supported on constants only, and not on what the net computes")
    made = [results] if isinstance(results, Computed) else results
    workspace |= zip(op.outputs, made, strict=False)
    for name in op.outputs[len(made) :]:
        # SpatialBN writes its running statistics back, and they stay as they were.
        if name not in op.inputs:
            workspace[name] = Unavailable(op.error(f'its output "{name}" is not computed'))


def _input_layers(
    net: Definition, workspace: Mapping[str, Value], given: InputShapes | None
) -> list[Draft]:
    reads = _first_reads(net.operators)
    for name in given or ():
        if name not in reads:
            message = f'the net has no input "{name}"; {suggest(name, reads)}'
            raise InputError(message, net.origin.locate())
    names = [
        name
        for name, (op, index) in reads.items()
        if name not in workspace
        or (name in given if given else _is_stand_in(workspace[name], op, index))
    ]
    # Caffe2's Predictor feeds the first external input, whatever the init net left in it.
    leading = [name for name, (_, index) in reads.items() if index == 0]
    names = names or [name for name in [*net.external_inputs, *leading] if name in leading][:1]
    drafts = []
    for name in names:
        shape = (given or {}).get(name) or _stand_in_shape(workspace.get(name))
        options = {"shape": [list(shape)]} if shape else {}
        drafts.append(Draft(name, "Input", (), [Computed(name)], options, net.origin))
    return drafts


def _first_reads(operators: Iterable[Operator]) -> dict[str, tuple[Operator, int]]:
    """The blobs that the net reads before it writes them, with their first reader and place."""
    reads: dict[str, tuple[Operator, int]] = {}
    written: set[str] = set()
    for op in operators:
        for index, name in enumerate(op.inputs):
            if name not in written:
                reads.setdefault(name, (op, index))
        written.update(op.outputs)
    return reads


def _is_stand_in(value: Value, reader: Operator, index: int) -> bool:
    """Exporters put something in each input: a lone zero, or whatever was fed last."""
    if reader.type in image_operators.TRANSLATIONS:
        return index == 0 or reader.type == "RoIPool"
    if not isinstance(value, np.ndarray) or value.size != 1 or value.dtype.kind != "f":
        return False
    return not value.any() and (value.shape == (1, 1) or (value.shape == (1,) and index == 0))


def _stand_in_shape(value: Value | None) -> Sequence[int]:
    return (
        value.shape if isinstance(value, np.ndarray) and value.size > 1 and value.ndim > 1 else ()
    )
