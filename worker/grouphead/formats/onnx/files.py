"""Reads an .onnx file and its external data, as plain operators and arrays."""

import ast
import functools
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx.inliner
from google.protobuf.message import DecodeError
from onnx import external_data_helper, helper, numpy_helper

from grouphead.errors import InputError, Location
from grouphead.formats.onnx.values import FLOAT, Array, Dtype, shortest
from grouphead.formats.translation.operator import Operator
from grouphead.spec.base import Origin

OLDEST_OPSET = 7
_STANDARD = ("", "ai.onnx")
_LARGEST_FILE = 2**31
_MOST_NODES = 1_000_000
_Types = onnx.TensorProto


class UnsupportedTypeError(ValueError):
    """A float32 cannot stand in for values of some type."""


@dataclass(frozen=True, eq=False)
class Node(Operator):
    """An input or an output that is left out has no name.

    `module` is the one of PyTorch's whose code made the node, and `notes` is its metadata.
    """

    proto: Any
    opset: int
    module: str
    notes: Mapping[str, str]

    def real(self, key: str, default: float) -> float:
        return shortest(super().real(key, default))

    def remarks(self) -> list[str]:
        is_quantized = re.search("uantize|QLinear|Integer|NBits", self.type)
        return ["as in quantized models; use the float model"] * bool(is_quantized)


def load_model(path: Path, where: Location | None) -> Any:
    """With its external data read in, and its own functions replaced by their bodies."""
    try:
        if path.stat().st_size >= _LARGEST_FILE:
            raise InputError(f'"{path}" is over an ONNX file\'s limit of 2 GiB', where)
        content = path.read_bytes()
    except OSError as error:
        raise InputError(f'cannot read the model "{path}": {error.strerror}', where) from None
    if content.startswith(b"version https://git-lfs"):
        raise InputError(f'"{path}" only points to a file in Git LFS; run git lfs pull', where)
    try:
        model = onnx.ModelProto.FromString(content)
    except DecodeError:
        model = onnx.ModelProto()
    if not model.graph.output or not model.opset_import:
        raise InputError(f'"{path}" is not an ONNX model, or is cut short', where)
    if opset_of(model) < OLDEST_OPSET and any(_has_changed(x, model) for x in model.graph.node):
        raise InputError(
            f'"{path}" uses operator set {opset_of(model)}; export it for 13 or later', where
        )
    try:
        if model.functions and _count_inlined(model) > _MOST_NODES:
            raise RuntimeError(f"they make over {_MOST_NODES:,} nodes")
        model = onnx.inliner.inline_local_functions(model) if model.functions else model
    except (RuntimeError, onnx.checker.ValidationError) as error:
        raise InputError(f'the functions of "{path}" cannot be read: {error}', where) from None
    for tensor in _tensors(model.graph):
        if external_data_helper.uses_external_data(tensor):
            _read_external(tensor, path, where)
    return model


def opset_of(model: Any) -> int:
    return max((each.version for each in model.opset_import if each.domain in _STANDARD), default=0)


def _count_inlined(model: Any) -> int:
    bodies = {(each.domain, each.name, each.overload): each.node for each in model.functions}

    @functools.cache
    def called(key: tuple[str, str, str]) -> int:
        return count(bodies.get(key, ()))

    def count(nodes: Iterable[Any]) -> int:
        return sum(
            1
            + called((x.domain, x.op_type, x.overload))
            + sum(count(a.g.node) for a in x.attribute)
            for x in nodes
        )

    return count(model.graph.node)


def _has_changed(node: Any, model: Any) -> bool:
    """Whether its operator was defined anew between the model's set and the oldest that is read."""
    try:
        schema = onnx.defs.get_schema(str(node.op_type), OLDEST_OPSET)
    except onnx.defs.SchemaError:
        return True
    return schema.since_version > opset_of(model)


def _tensors(graph: Any) -> Iterator[Any]:
    yield from graph.initializer
    for attribute in (each for node in graph.node for each in node.attribute):
        yield attribute.t
        if attribute.HasField("g"):
            yield from _tensors(attribute.g)


def _read_external(tensor: Any, model: Path, where: Location | None) -> None:
    """The library would refuse links, of which the hub's cache is made."""
    entries = {each.key: each.value for each in tensor.external_data}
    name = Path(entries.get("location", ""))
    file, homes = model.parent / name, (model.parent.resolve(), model.resolve().parent)
    subject = f'"{model}" keeps the values of "{tensor.name}" in "{name}"'
    try:
        if name.is_absolute() or not any(map(file.resolve().is_relative_to, homes)):
            raise InputError(f"{subject}, which is outside its folder; move it there", where)
        if not file.is_file():
            raise InputError(f"{subject}, which is missing; copy it to the same folder", where)
        size, start = file.stat().st_size, int(entries.get("offset", 0))
        length = int(entries.get("length", size - start))
        if not 0 <= start <= start + length <= size:
            raise InputError(f"{subject}, which is cut short; copy it again", where)
        with file.open("rb") as stream:
            stream.seek(start)
            tensor.raw_data = stream.read(length)
    except (OSError, ValueError) as error:
        if isinstance(error, InputError):
            raise
        raise InputError(f"{subject}, which cannot be read ({error})", where) from None
    tensor.data_location = _Types.DEFAULT


def dtype_of(number: int) -> Dtype:
    if number == _Types.BFLOAT16:
        return FLOAT
    name = _Types.DataType.Name(number) if number in _Types.DataType.values() else str(number)
    if not re.fullmatch(r"FLOAT|FLOAT16|DOUBLE|BOOL|U?INT(8|16|32|64)", name):
        raise UnsupportedTypeError(f"values of the type {name.lower()} are not supported")
    return np.dtype(helper.tensor_dtype_to_np_dtype(number))


def array_of(tensor: Any) -> Array:
    dtype = dtype_of(tensor.data_type)
    return numpy_helper.to_array(tensor).astype(dtype, copy=False)


def notes_of(message: Any) -> dict[str, str]:
    # Protobuf gives bytes for text that is no UTF-8.
    return {each.key: str(each.value) for each in message.metadata_props}


def nodes_of(protos: Iterable[Any], opset: int, origin: Origin) -> list[Node]:
    return [
        Node(
            proto.op_type if proto.domain in _STANDARD else f"{proto.domain}.{proto.op_type}",
            str(proto.name),
            tuple(proto.input),
            tuple(proto.output),
            {each.name: helper.get_attribute_value(each) for each in proto.attribute},
            origin,
            proto,
            opset,
            _module(proto),
            notes_of(proto),
        )
        for proto in protos
    ]


def names_in(note: str) -> list[str]:
    """PyTorch writes a list of names as Python does."""
    try:
        return [str(each) for each in ast.literal_eval(note)]
    except (ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
        return []


def _module(proto: Any) -> str:
    """From `['', 'a', 'a.0', 'a.0.b', 'conv2d']`, or from the older exporter's `/a/a.0/b/Conv`."""
    if scopes := names_in(notes_of(proto).get("pkg.torch.onnx.name_scopes", "")):
        return "".join(scopes[-2:-1])
    parts: list[str] = []
    start, *path = str(proto.name).split("/")
    for part in () if start else path[:-1]:
        if parts and part.startswith(f"{parts[-1]}."):
            parts.pop()
        parts.append(part)
    return ".".join(parts)


def needed(nodes: Sequence[Node], outputs: Iterable[str]) -> list[Node]:
    wanted, found = set(outputs), []
    for node in reversed(nodes):
        if wanted.intersection(filter(None, node.outputs)):
            found.append(node)
            wanted.update(_reads(node.proto))
    return found[::-1]


def _reads(proto: Any) -> Iterator[str]:
    yield from proto.input
    for graph in (each.g for each in proto.attribute):
        yield from (each.name for each in graph.output)
        yield from (name for node in graph.node for name in _reads(node))
