"""Which initializers train, and which of their uses are one parameter.

Both of PyTorch's exporters store equal tensors once, although they are separate parameters. The
older one leaves an Identity node for each of the others. The newer one leaves nothing in the graph,
but its metadata still says which parameters each node read.
"""

import math
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from grouphead.formats.onnx.files import Node, names_in, notes_of
from grouphead.formats.onnx.values import Array, Value, Weight

_SIGNATURE = "pkg.torch.export.ExportedProgram.graph_signature"
_FOLDED_FROM = "pkg.onnxscript.optimizer.folded_from"
_REWRITTEN_BY = "pkg.onnxscript.rewriter.rule_name"
_LARGEST_MERGED = 1024
_HIGHEST_MASKING = -100
_BUFFER = re.compile(r"(.*\.)?(running_mean|running_var|inv_freq)")
"""The older exporter's files tell these from parameters only by their usual names."""

_MADE_UP = re.compile(r".*(onnx::.*|\bval_\d+|_v_\d+|_output_\d+)|\d+")
_OWN_TRANSFORM = re.compile(r"\d+:.*_transformed_*/constant:\d+")
"""The mean and scale that Grouphead's exports have inside, which would learn far too fast."""


def is_made_up(name: str) -> bool:
    """Whether an exporter chose the name, and not the model's author."""
    return bool(_MADE_UP.fullmatch(name))


def _is_mask(array: Array) -> bool:
    """No weight is infinite, near its type's lowest, or only zeros and one very low number."""
    low = array.min()
    if low <= _HIGHEST_MASKING and ((array == low) | (array == 0)).all() and array.max() == 0:
        return True
    return not -np.finfo(array.dtype).max / 2 < low <= array.max() < np.inf


class Initializers:
    def __init__(self, model: Any, nodes: Sequence[Node]) -> None:
        graph, self._is_from_pytorch = model.graph, model.producer_name == "pytorch"
        signature = notes_of(graph).get(_SIGNATURE, "").partition("# outputs")[0]
        listed = re.findall(r"^(\w+): (\w+) target='(.*?)'", signature, re.MULTILINE)
        self._kinds = {name: kind for _, kind, name in listed}
        self._parameters = {alias: name for alias, kind, name in listed if kind == "PARAMETER"}
        self._sources = {
            each.name: names_in(notes[_FOLDED_FROM])
            for each in graph.value_info
            if _FOLDED_FROM in (notes := notes_of(each))
        }
        self.tables = {x.input[0] for x in graph.node if x.op_type == "Gather" and x.input}
        self._readers = {
            name: node for node in nodes[::-1] if node.type != "Identity" for name in node.inputs
        }
        self._stored: dict[str, Weight | Array] = {}
        self._copies: dict[tuple[Any, ...], Weight] = {}
        self._taken = {each.name for each in graph.initializer}

    def add(self, name: str, array: Array) -> Weight | Array:
        self._stored[name] = value = self._classified(name, array)
        return value

    def normalize(self) -> bool:
        return any(map(_OWN_TRANSFORM.fullmatch, self._stored))

    def scalars(self) -> list[str]:
        """Those of one value that the model reads, and that were parameters or may have been."""
        return [
            name
            for name, each in self._stored.items()
            if name in self._readers and each.dtype.kind == "f" and math.prod(each.shape) == 1
            if (
                self._made_of(name)
                if self._kinds
                else self._is_from_pytorch and not is_made_up(name)
            )
        ]

    def _classified(self, name: str, array: Array) -> Weight | Array:
        if array.dtype.kind != "f" or not array.ndim or not array.size or _is_mask(array):
            return array
        if _OWN_TRANSFORM.fullmatch(name) or (not self._kinds and _BUFFER.fullmatch(name)):
            return array
        if not self._kinds:
            return self._tied(name, array) or Weight(name, array, is_doubtful=array.size == 1)
        if parameters := self._made_of(name):
            own = parameters[0] if len(parameters) == 1 else name
            if own != name and (tied := self._as_view_of(own, array) or self._tied(name, array)):
                return tied
            return Weight(self._unused(own) if own != name else name, array, False, array.size == 1)
        is_known = name in self._kinds or name in self._sources
        return array if is_known else Weight(name, array, is_doubtful=True)

    def _made_of(self, name: str) -> list[str]:
        return [x for x in self._sources.get(name, [name]) if self._kinds.get(x) == "PARAMETER"]

    def _as_view_of(self, name: str, array: Array) -> Weight | None:
        """A parameter may be stored both as it is and transposed, as in a tied autoencoder."""
        if isinstance(whole := self._stored.get(name), Weight) and array.ndim == 2:
            is_turned = np.array_equal(whole.stored, array.T) and np.ptp(array)
            return replace(whole, is_transposed=True) if is_turned else None
        return None

    def _is_called_again(self, identity: Node) -> bool:
        """The older exporter calls a module `name_1` when it runs for the second time."""
        first, later = (self._readers.get(x) for x in (identity.inputs[0], identity.outputs[0]))
        if not (first and later and first.module and is_made_up(identity.outputs[0])):
            return False
        return re.sub(r"_\d+(?=\.|$)", "", later.module) == first.module != later.module

    def _tied(self, name: str, array: Array) -> Weight | None:
        """A language model's head may be its embedding, which the exporter stored transposed."""
        if not (self._is_from_pytorch and is_made_up(name) and array.ndim == 2 and np.ptp(array)):
            return None
        for each in self._stored.values():
            if isinstance(each, Weight) and each.name in self.tables:
                is_like = np.array_equal(each.stored[0], array[:, 0])
                if is_like and np.array_equal(each.stored, array.T):
                    return replace(each, is_transposed=True)
        return None

    def as_read_by(self, node: Node, index: int, value: Value) -> Any:
        """The parameter that an input stands for in this node, if others have the same values."""
        if self._stored.get(node.inputs[index]) is not value:
            return value
        if node.type == "Identity" and isinstance(value, Weight):
            is_copy = self._is_from_pytorch and not self._kinds and not self._is_called_again(node)
            return (
                Weight(node.outputs[0], value.array, False, value.is_doubtful) if is_copy else value
            )
        # A convolution that has taken in a BatchNorm has that one's metadata.
        has_other_notes = index == 1 and "FuseBatchNorm" in node.notes.get(_REWRITTEN_BY, "")
        is_small = value.dtype.kind == "f" and math.prod(value.shape) <= _LARGEST_MERGED
        if self._kinds and is_small and not has_other_notes:
            return self._unmerged(node, index, value)
        return value

    def _unmerged(self, node: Node, index: int, value: Any) -> Any:
        name, read = node.inputs[index], self._read_in_pytorch(node)
        is_bias = index == 2 or node.type == "Add"
        fitting = [each for each in read if each.endswith("bias") == is_bias]
        meant = fitting or read
        if set(meant) & set(self._made_of(name)):
            return value
        if not isinstance(value, Weight):
            # A parameter of ones or zeros may have been merged into a buffer or a constant.
            takes_weights = node.type.endswith(("Normalization", "Conv", "Gemm")) and index in (
                1,
                2,
            )
            if not (fitting and value.ndim == 1 and (takes_weights or node.type == "Add")):
                return value
            value = Weight(name, value)
        key = (name, node.module, is_bias, *meant, *filter(self._stored.__contains__, node.inputs))
        if key not in self._copies:
            wish = meant[0] if meant else f"{node.module or node.name}.{name.split('.')[-1]}"
            self._copies[key] = (
                value
                if not meant and self._is_at_home(value, node)
                else Weight(self._unused(wish), value.array, False, value.is_doubtful and not meant)
            )
        return self._copies[key]

    def lost_bias(self, node: Node, inputs: Sequence[Any]) -> list[Weight]:
        """The newer exporter leaves out a bias that is all zeros."""
        if node.type not in ("Conv", "ConvTranspose", "Gemm") or len(inputs) != 2:
            return []
        names = [each for each in self._read_in_pytorch(node) if each.endswith("bias")]
        if len(names) != 1 or not isinstance(weights := inputs[1], Weight):
            return []
        is_first = node.type == "Conv" or node.integer("transB", 0)
        count = weights.shape[0] if is_first else weights.shape[1] * node.integer("group", 1)
        return [Weight(names[0], np.zeros(count, weights.dtype))]

    def _read_in_pytorch(self, node: Node) -> list[str]:
        aliases = re.findall(r"%(\w+)", node.notes.get("pkg.torch.onnx.fx_node", ""))
        return [self._parameters[each] for each in aliases if each in self._parameters]

    def _is_at_home(self, weight: Weight, node: Node) -> bool:
        is_used = any(each is weight for each in self._copies.values())
        return not is_used and weight.name.startswith(node.module)

    def _unused(self, wish: str) -> str:
        name, number = wish, 1
        while name in self._taken:
            name = f"{wish}#{(number := number + 1)}"
        self._taken.add(name)
        return name
