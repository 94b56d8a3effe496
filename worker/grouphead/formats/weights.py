"""A net's parameters by layer name, in a safetensors file or a caffemodel, binary or HDF5."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from grouphead.errors import InputError
from grouphead.formats.atomic import publish
from grouphead.formats.caffe.caffemodel import Weights, encode_caffemodel, read_caffemodel
from grouphead.formats.caffe.hdf5 import MAX_BLOBS, is_hdf5, read_hdf5_weights, write_hdf5_weights
from grouphead.formats.tensor_files import glance_at, is_safetensors, read_tensors, write_tensors
from grouphead.spec.files import StrPath, expand_path, open_file

__all__ = [
    "FINISHED_EARLY",
    "Weights",
    "checkpoint_weights",
    "finished_early_at",
    "read_weights",
    "weights_step",
    "write_weights",
]

FINISHED_EARLY = "finished_early"
"""A key in the header of the weights of a run that ran out of patience."""

_VERSION_KEY, _VERSION = "grouphead_weights_version", "1"
_CHECKPOINT_VERSIONS = ("1", "2", "3")
_CHECKPOINT_KEY = "grouphead_checkpoint_version"
_KEY = re.compile(r"(.*)/(0|[1-9][0-9]{0,8})", re.DOTALL)
_TEXT = re.compile(rb"[\t\n\r -~\x80-\xff]{8,}|(\xff\xfe|\xfe\xff).*", re.DOTALL)
_OTHER_KINDS = {
    rb"PK\x03\x04": "a zip archive, as from PyTorch or NumPy; convert its weights to safetensors",
    rb"\x1f\x8b": "compressed with gzip; unpack it first",
    rb"\x93NUMPY": "a single NumPy array; give a .safetensors or .caffemodel file",
    rb"\x80[\x02-\x05]": "a Python pickle; convert its weights to safetensors",
    rb"\x08.{1,5}\x12.*\.caffemodel": "a solver state; give the caffemodel that was saved with it",
    rb".*\x22.(GivenTensor\w*|Constant)Fill\x2a": (
        "a Caffe2 init net; load it with its predict net, through Net.from_caffe2"
    ),
}


def read_weights(path: StrPath) -> Weights:
    """Each layer's float32 blobs, in order. The file's content decides its format."""
    with open_file(path) as stream:
        start = stream.read(256)
        stream.seek(0)
        if is_safetensors(start):
            return _from_safetensors(path)
        if is_hdf5(path):
            return read_hdf5_weights(path)
        if kind := _other_kind(start):
            raise InputError(f'cannot read weights from "{path}": it is {kind}')
        return read_caffemodel(stream, str(path))


def weights_step(path: StrPath) -> int | None:
    """After how many steps a run wrote the file, if it says so. Only the header is read."""
    try:
        with glance_at(path) as file:
            return int((file.metadata() or {})["step"])
    except (KeyError, ValueError):
        return None


def finished_early_at(path: StrPath) -> int | None:
    """The step at which the run that wrote the file ran out of patience, if it did."""
    try:
        with glance_at(path) as file:
            said = file.metadata() or {}
        return int(said["step"]) if FINISHED_EARLY in said else None
    except (KeyError, ValueError):
        return None


def write_weights(
    path: StrPath,
    weights: Mapping[str, Sequence[NDArray[Any]]],
    step: int | None = None,
    define: Callable[[], Any] = lambda: None,
    notes: Mapping[str, str] | None = None,
) -> None:
    """Publish a caffemodel, binary or HDF5, if the suffix says so, and otherwise safetensors.

    `define` gives the net's NetParameter, which only a binary caffemodel holds. `notes` go into the
    header of a safetensors file.
    """
    path = expand_path(path)
    if path.suffix.lower() == ".caffemodel":
        publish(path, encode_caffemodel(weights, define()))
        return
    if path.suffix.lower() in (".h5", ".hdf5"):
        write_hdf5_weights(path, weights)
        return
    tensors = {
        f"{layer}/{index}": np.asarray(blob, np.float32)
        for layer, blobs in weights.items()
        for index, blob in enumerate(blobs)
    }
    metadata = {_VERSION_KEY: _VERSION} | ({} if step is None else {"step": str(step)})
    write_tensors(path, tensors, metadata | dict(notes or {}))


def checkpoint_weights(keys: Iterable[str]) -> dict[str, str]:
    """For each `<layer>/<i>`, its key in a checkpoint: that of its average, if it has one."""
    parts = [key.partition("/") for key in keys]
    return {
        name: f"{kind}/{name}"
        for wanted in ("weights", "average")
        for kind, _, name in parts
        if kind == wanted
    }


def _other_kind(start: bytes) -> str | None:
    if not start:
        return "empty; download or copy it again"
    if _TEXT.fullmatch(start):
        return "text, such as a prototxt or a web page; give a .safetensors or .caffemodel file"
    kinds = (kind for sign, kind in _OTHER_KINDS.items() if re.match(sign, start, re.DOTALL))
    return next(kinds, None)


def _from_safetensors(path: StrPath) -> Weights:
    tensors, metadata = read_tensors(path)
    is_checkpoint = _CHECKPOINT_KEY in metadata
    if is_checkpoint:
        tensors = {name: tensors[key] for name, key in checkpoint_weights(tensors).items()}
    version = metadata.get(_CHECKPOINT_KEY if is_checkpoint else _VERSION_KEY, _VERSION)
    readable = _CHECKPOINT_VERSIONS if is_checkpoint else (_VERSION,)
    if version not in readable:
        raise InputError(
            f'"{path}" has format version {version}, but this Grouphead reads {readable[-1]}; '
            "upgrade Grouphead"
        )
    layers: dict[str, dict[int, NDArray[np.float32]]] = {}
    for key, tensor in tensors.items():
        if not (found := _KEY.fullmatch(key)):
            raise InputError(
                f'"{path}" has the key "{key}"; name each tensor <layer>/<index>, as in "conv1/0"'
            )
        with np.errstate(over="ignore", invalid="ignore"):
            layers.setdefault(found[1], {})[int(found[2])] = tensor.astype(np.float32, copy=False)
    for layer, blobs in layers.items():
        if is_checkpoint and max(blobs) < MAX_BLOBS:
            # As in HDF5, a shared parameter is stored under its owner alone.
            blobs |= {i: np.zeros(0, np.float32) for i in range(max(blobs)) if i not in blobs}
        if missing := set(range(len(blobs))) - set(blobs):
            raise InputError(
                f'"{path}" has "{layer}/{max(blobs)}" but no "{layer}/{min(missing)}"; '
                "number each layer's blobs from 0, with no gap"
            )
    return {layer: [blobs[index] for index in sorted(blobs)] for layer, blobs in layers.items()}
