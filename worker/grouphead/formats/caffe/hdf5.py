"""Caffe's HDF5 files. h5py is slow to import, so it is loaded only for such a file."""

import functools
import io
import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from grouphead.errors import InputError
from grouphead.formats.atomic import publish
from grouphead.formats.caffe.caffemodel import Weights
from grouphead.spec.files import StrPath, open_file

_SIGNATURE = b"\x89HDF\r\n\x1a\n"

MAX_BLOBS = 1000
_MAX_VALUES = 2**31 - 1


def is_hdf5(path: StrPath) -> bool:
    with open_file(path) as stream:
        return stream.read(len(_SIGNATURE)) == _SIGNATURE


@contextmanager
def reading_hdf5(path: StrPath, kind: str) -> Iterator[Any]:
    """The open file. Whatever is missing from it or damaged in it becomes an InputError."""
    import h5py

    with open_file(path) as stream:
        try:
            with h5py.File(stream, "r") as file:
                yield file
        except InputError:
            raise
        except (OSError, LookupError, ValueError, TypeError, AttributeError, RuntimeError):
            raise InputError(
                f'"{path}" is truncated or damaged, or is not {kind}; check the path, or download '
                "or copy it again"
            ) from None


@contextmanager
def writing_hdf5(path: StrPath) -> Iterator[Any]:
    """An empty file, which is published at `path` once it is complete."""
    import h5py

    content = io.BytesIO()
    with h5py.File(content, "w") as file:
        yield file
    publish(path, content.getvalue())


def read_hdf5_weights(path: StrPath) -> Weights:
    """Caffe stores a shared parameter under its first user alone.

    The other users' lists end early, or hold an empty array in its place.
    """
    layers: dict[str, dict[int, NDArray[np.float32]]] = {}

    def collect(key: str, item: Any) -> None:
        if not hasattr(item, "dtype"):
            return
        # A slash in a layer's name nests its group.
        layer, _, index = key.rpartition("/")
        if not 0 <= int(index) < MAX_BLOBS or item.size > _MAX_VALUES:
            raise ValueError(key)
        with np.errstate(over="ignore", invalid="ignore"):
            layers.setdefault(layer, {})[int(index)] = np.asarray(item, np.float32)

    with reading_hdf5(path, "a caffemodel") as file:
        if not hasattr(file.get("data"), "visititems"):
            raise InputError(
                f'"{path}" is an HDF5 file with no group "data", and so no caffemodel; it may be '
                "a solver state, a data set or another framework's weights, so check the path"
            )
        file["data"].visititems(collect)
    return {
        name: [blobs.get(index, np.zeros(0, np.float32)) for index in range(max(blobs) + 1)]
        for name, blobs in layers.items()
    }


def write_hdf5_weights(path: StrPath, weights: Mapping[str, Sequence[NDArray[Any]]]) -> None:
    _check_names(tuple(weights))
    with writing_hdf5(path) as file:
        data = file.create_group("data")
        for layer, blobs in weights.items():
            for index, values in enumerate(blobs):
                data.require_group(layer)[str(index)] = np.asarray(values, np.float32)


@functools.cache
def _check_names(layers: tuple[str, ...]) -> None:
    """HDF5 takes a name for a path. A run that saves many times is told once."""
    for layer in layers:
        above, _, last = layer.rpartition("/")
        if (
            {"", "."} & set(layer.split("/"))
            or "\0" in layer
            or (above in layers and last.isdigit())
        ):
            raise InputError(
                "an HDF5 file cannot hold this name; rename the layer, or save a binary caffemodel",
                layer=layer,
            )
    if nested := [layer for layer in layers if "/" in layer]:
        logging.getLogger("grouphead").warning(
            f"Caffe cannot load HDF5 weights for the {len(nested)} layer(s) with a slash in their "
            f'name, such as "{nested[0]}", though Grouphead can; for Caffe, save in binary form'
        )
