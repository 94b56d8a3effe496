"""Goes through a graph's nodes, and folds each or turns it into layers."""

from collections.abc import Mapping, Sequence
from typing import Any

import onnx

from grouphead.errors import InputError
from grouphead.formats.onnx import (
    element_operators,
    image_operators,
    matrix_operators,
    shape_operators,
)
from grouphead.formats.onnx.files import Node, UnsupportedTypeError, array_of, needed, nodes_of
from grouphead.formats.onnx.folding import fold
from grouphead.formats.onnx.initializers import Initializers
from grouphead.formats.onnx.lengths import TooLargeError
from grouphead.formats.onnx.net import Net
from grouphead.formats.onnx.step import Step, Translation
from grouphead.formats.onnx.values import Blob, Weight
from grouphead.formats.translation.drafts import Unavailable

TRANSLATIONS: Mapping[str, Translation] = {
    **element_operators.TRANSLATIONS,
    **image_operators.TRANSLATIONS,
    **matrix_operators.TRANSLATIONS,
    **shape_operators.TRANSLATIONS,
}
EXPANDED = ("Attention", "MeanVarianceNormalization", "RotaryEmbedding")
"""These are replaced by the operators with which the standard defines them."""

OPERATORS = frozenset((*TRANSLATIONS, *EXPANDED, "Constant", "If"))

_VIEWS = ("Identity", "Reshape", "Squeeze", "Transpose", "Unsqueeze")

Workspace = dict[str, Any]


class Translator:
    """A node that fails makes its outputs `Unavailable`, so that all faults are found at once."""

    def __init__(self, net: Net, initializers: Initializers) -> None:
        self.net, self._initializers = net, initializers
        self.unsupported: list[Node] = []
        net.tables = initializers.tables

    def run(self, nodes: Sequence[Node], workspace: Workspace) -> None:
        for op in nodes:
            try:
                results = self._results(op, workspace)
            except InputError as error:
                results = [Unavailable(error)] * len(op.outputs)
            except (MemoryError, RecursionError):
                results = [Unavailable(op.error("its result is too large"))] * len(op.outputs)
            except (UnsupportedTypeError, TooLargeError) as error:
                results = [Unavailable(op.error(str(error)))] * len(op.outputs)
            except (ValueError, TypeError, LookupError, ArithmeticError, AttributeError) as error:
                fault = op.error(f"it does not fit its inputs and attributes ({error})")
                results = [Unavailable(fault)] * len(op.outputs)
            for index, name in enumerate(op.outputs):
                is_made = index < len(results)
                lack = None if is_made else op.error(f'its output "{name}" is not supported')
                workspace[name] = Unavailable(lack) if lack else results[index]

    def _results(self, op: Node, workspace: Workspace) -> Sequence[Any]:
        if missing := [name for name in op.inputs if name and name not in workspace]:
            raise op.error(f'nothing before it makes its input "{missing[0]}"')
        stored = [
            self._initializers.as_read_by(op, index, workspace[name]) if name else None
            for index, name in enumerate(op.inputs)
        ]
        stored += self._initializers.lost_bias(op, stored)
        values = [x.array if isinstance(x, Weight) and x.is_doubtful else x for x in stored]
        # A doubtful weight may yet reach a layer that trains it.
        is_passed_on = op.type in _VIEWS and stored and stored[0] is not values[0]
        if not is_passed_on and (folded := fold(op, values)) is not None:
            return folded
        if op.type not in OPERATORS:
            self.unsupported.append(op)
            raise op.error("it is not supported")
        step = Step(op, values, self.net.drafts, net=self.net, stored=stored)
        for index in filter(step.has, range(len(values))):
            step.value(index)
        if op.type == "If":
            return self._branch(step, workspace)
        if op.type in EXPANDED:
            return self._expansion(step)
        made = TRANSLATIONS[op.type](step)
        results = made if isinstance(made, tuple) else (made,)
        for index, each in enumerate(results):
            if isinstance(each, Blob) and not any(each is value for value in values):
                self.net.makers.setdefault(each, (step, index))
        return results

    def _branch(self, step: Step, workspace: Workspace) -> list[Any]:
        op, (is_true,) = step.op, step.numbers(0)
        if not isinstance(is_true, int):
            step.net.samples.require_none(step.net.samples.count or 0)
            raise op.error("its branch depends on the shapes that are fed; export fixed ones")
        graph = op.arguments["then_branch" if is_true else "else_branch"]
        inner = workspace | {each.name: array_of(each) for each in graph.initializer}
        outputs = [each.name for each in graph.output]
        self.run(needed(nodes_of(graph.node, op.opset, op.origin), outputs), inner)
        return [inner[name] for name in outputs]

    def _expansion(self, step: Step) -> list[Any]:
        op, helper = step.op, onnx.helper
        schema: Any = onnx.defs.get_schema(op.type, op.opset)
        if schema.has_function:
            body = schema.function_body
        else:
            types = [
                helper.make_tensor_type_proto(
                    helper.np_dtype_to_tensor_dtype(each.dtype),
                    [n if isinstance(n, int) else None for n in each.shape],
                )
                if each is not None
                else onnx.TypeProto()
                for each in step.values
            ]
            given = op.proto.SerializeToString(), [each.SerializeToString() for each in types]
            body = onnx.FunctionProto.FromString(schema.get_context_dependent_function(*given))
        attributes = {name: each.default_value for name, each in schema.attributes.items()}
        attributes |= {each.name: each for each in op.proto.attribute}
        for node in body.node:
            node.name = "/".join(["", *filter(None, [op.module]), node.op_type])
            for each in (each for each in node.attribute if each.ref_attr_name):
                name = each.name
                each.CopyFrom(attributes[each.ref_attr_name])
                each.name = name
        inner = dict(zip(body.input, step.stored, strict=False))
        outputs = [
            inside if name else "" for inside, name in zip(body.output, op.outputs, strict=False)
        ]
        opset = max(each.version for each in body.opset_import)
        self.run(needed(nodes_of(body.node, opset, op.origin), outputs), inner)
        return [inner.get(name) for name in outputs]
