"""Weights in Caffe's binary form."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, BinaryIO

import numpy as np
from google.protobuf.message import DecodeError
from numpy.typing import NDArray

from grouphead.errors import InputError
from grouphead.formats.protobuf_schema import build_schema, float_array, message_class

Weights = dict[str, list[NDArray[np.float32]]]

# The most that a protobuf message can hold.
MAX_CAFFEMODEL_BYTES = 2**31 - 1

# Only the fields that hold weights. Forks give the other numbers meanings of their own, and under
# Caffe's whole schema their files could fail to parse.
_SCHEMA = build_schema(
    "weights",
    """
    message Net
      1 name bytes  # so that it is written first, as in Caffe's files
      100 layer Layer repeated
      2 layers V1Layer repeated
    message Layer
      1 name bytes
      7 blobs Blob repeated
    message V1Layer
      4 name bytes
      6 blobs Blob repeated
      1 layer V0Layer
    message V0Layer
      1 name bytes
      50 blobs Blob repeated
    message Blob
      7 shape Shape
      5 data float packed
      8 double_data double packed
      1 num int32
      2 channels int32
      3 height int32
      4 width int32
      10 raw_data_type int32  # this and the next are where NVIDIA's fork keeps its numbers
      12 raw_data bytes
    message Shape
      1 dim int64 packed
    message PackedBlob  # the same bytes as Blob, so that floats are written without a loop
      5 data bytes
    """,
)
_Net = message_class(_SCHEMA, "Net")
_Blob = message_class(_SCHEMA, "Blob")
_PackedBlob = message_class(_SCHEMA, "PackedBlob")
_LEGACY_AXES = ("num", "channels", "height", "width")
_RAW_TYPES = {0: "<f8", 1: "<f4", 2: "<f2"}
# The tags of NetParameter's fields, with one of which every caffemodel begins.
_FIRST_BYTES = b"\x0a\x12\x1a\x20\x28\x32\x38\x42\xa2"


def read_caffemodel(stream: BinaryIO, file: str) -> Weights:
    """The blobs of each layer that has any, from the current, V1 or V0 form."""
    net = _parse(stream, file)
    layers = [*net.layer, *(each.layer if each.HasField("layer") else each for each in net.layers)]
    if not layers:
        raise _foreign(file)
    weights = {}
    layers = [each for each in layers if each.blobs]
    names = distinct_names([each.name.decode(errors="replace") for each in layers])
    for name, layer in zip(names, layers, strict=True):
        weights[name] = [
            _array(blob, f'blob {index} of layer "{name}" in "{file}"')
            for index, blob in enumerate(layer.blobs)
        ]
    return weights


def distinct_names(names: Sequence[str]) -> list[str]:
    """Of layers that share a name the last keeps it, as in pycaffe, and the others are numbered."""
    counts, seen, distinct = Counter(names), Counter[str](), []
    for name in names:
        seen[name] += 1
        distinct.append(name if seen[name] == counts[name] else f"{name}#{seen[name]}")
    return distinct


def encode_caffemodel(
    weights: Mapping[str, Sequence[NDArray[Any]]], definition: Any = None
) -> bytes:
    """`definition` is the net's NetParameter, or None where only the weights are known."""
    size = sum(4 * blob.size + 2**10 for blobs in weights.values() for blob in blobs)
    if size > MAX_CAFFEMODEL_BYTES:
        raise InputError("these weights are over a caffemodel's limit of 2 GiB; use .safetensors")
    net = _Net.FromString(definition.SerializeToString() if definition else b"")
    layers = {layer.name.decode(): layer for layer in net.layer}
    for name, blobs in weights.items():
        layer = layers[name] if name in layers else net.layer.add(name=name.encode())
        for values in blobs:
            layer.blobs.add().MergeFromString(encode_blob(values))
    encoded: bytes = net.SerializeToString()
    return encoded


def encode_blob(values: NDArray[Any]) -> bytes:
    """A serialised BlobProto."""
    shape = _Blob(shape={"dim": values.shape})
    packed = _PackedBlob(data=np.asarray(values, "<f4").tobytes())
    encoded: bytes = shape.SerializeToString() + packed.SerializeToString()
    return encoded


def decode_blob(encoded: bytes, subject: str) -> NDArray[np.float32]:
    """From a serialised BlobProto. It raises DecodeError for what is not one."""
    return _array(_Blob.FromString(encoded), subject)


def _parse(stream: BinaryIO, file: str) -> Any:
    if stream.read(1) not in _FIRST_BYTES:
        raise _foreign(file)
    if stream.seek(0, 2) > MAX_CAFFEMODEL_BYTES:
        raise InputError(f'"{file}" is over a caffemodel\'s limit of 2 GiB; use .safetensors')
    stream.seek(0)
    try:
        return _Net.FromString(stream.read())
    except DecodeError:
        raise InputError(
            f'"{file}" is truncated or damaged, or is not a caffemodel; download or copy it again'
        ) from None


def _foreign(file: str) -> InputError:
    return InputError(f'"{file}" is neither a caffemodel nor a safetensors file; check the path')


def _array(blob: Any, subject: str) -> NDArray[np.float32]:
    is_legacy = any(blob.HasField(axis) for axis in _LEGACY_AXES)
    shape = tuple(getattr(blob, axis) for axis in _LEGACY_AXES) if is_legacy else blob.shape.dim
    with np.errstate(over="ignore", invalid="ignore"):
        values = _values(blob)
    is_shape = len(shape) <= 32 and all(0 <= size < 2**31 for size in shape)
    if not is_shape or math.prod(shape) != values.size or math.prod(filter(None, shape)) >= 2**31:
        raise InputError(
            f"{subject} has shape {tuple(shape[:33])} but {values.size:,} values; "
            "the file is damaged, so download or copy it again"
        )
    return values.reshape(tuple(shape))


def _values(blob: Any) -> NDArray[np.float32]:
    if numbers := blob.double_data or blob.data:
        return float_array(numbers)
    raw, dtype = blob.raw_data, np.dtype(_RAW_TYPES.get(blob.raw_data_type, "<f8"))
    return np.frombuffer(raw, dtype, len(raw) // dtype.itemsize).astype(np.float32)
