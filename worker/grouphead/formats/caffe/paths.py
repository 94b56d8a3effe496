"""Finds the files that Caffe's solvers and layers name."""

import logging
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from grouphead.spec.base import Origin
from grouphead.spec.files import absolute_path, expand_path, require_file
from grouphead.spec.net import LayerSpec, NetSpec

PATH_OPTIONS = {
    "annotateddata": ("source", "mean_file"),
    "detectionevaluate": ("name_size_file",),
    "data": ("source", "mean_file"),
    "hdf5data": ("source", "mean_file"),
    **dict.fromkeys(
        ("denseimagedata", "imagedata", "imagelabelmapdata", "imagesegdata"),
        ("source", "mean_file", "root_folder"),
    ),
    "infogainloss": ("source",),
    "windowdata": ("source", "mean_file", "root_folder"),
}


def find_layer_files(layer: LayerSpec, starts: Sequence[Path]) -> dict[str, str]:
    """Each path option that leads somewhere from one of `starts`, as an absolute path."""
    found = {}
    for key in PATH_OPTIONS.get(layer.type.lower(), ()):
        written = layer.options.get(key)
        if written and isinstance(written, str):
            paths = (expand_path(written, start) for start in starts)
            if path := next(filter(os.path.exists, paths), None):
                found[key] = absolute_path(path)
    return found


def with_files_found(net: NetSpec, starts: Sequence[Path]) -> NetSpec:
    """A net that reads the same files from any folder. Paths that lead nowhere stay as written."""
    layers = tuple(
        layer.model_copy(update={"options": layer.options | found})
        if (found := find_layer_files(layer, starts))
        else layer
        for layer in net.layers
    )
    return net.model_copy(update={"layers": layers})


def find_file(written: str, named_in: Path, origin: Origin) -> Path:
    """The absolute path as Caffe finds it, from the current folder, or else near `named_in`."""
    path = expand_path(written)
    if not os.path.lexists(path):
        found = next((each for each in _near(path, named_in) if os.path.lexists(each)), None)
        if found is not None and found != named_in.parent / path:
            logging.getLogger("grouphead").warning(
                f'{origin.locate() or named_in}: there is no "{written}"; using "{found}"'
            )
        path = found or path
    require_file(path, origin.locate())
    return Path(absolute_path(path))


def with_data_found(net: NetSpec, named_in: Path) -> NetSpec:
    return with_files_found(net, [Path(), *_roots(named_in)])


def snapshot_prefix(written: str, solver: Path) -> Path:
    """As in Caffe, the solver file's name serves where the prefix is absent or is a folder."""
    if not written:
        return solver.parent.resolve() / solver.stem
    prefix = expand_path(written)
    if written.endswith("/") or os.path.isdir(prefix):  # noqa: PTH112 (it never raises)
        prefix /= solver.stem
    candidates = (prefix, *(root / prefix for root in _roots(solver)))
    found = next((each for each in candidates if os.path.lexists(each.parent)), prefix)
    return Path(absolute_path(found))


def _near(path: Path, file: Path) -> Iterator[Path]:
    """First from the folders in which Caffe may have been run, and then as if all were moved."""
    if not path.is_absolute():
        yield from (root / path for root in _roots(file))
    yield from (file.parent.joinpath(*path.parts[cut:]) for cut in range(1, len(path.parts)))


def _roots(file: Path) -> list[Path]:
    """The file's folder, and those above it as far as Caffe's own examples lie below its root."""
    return [file.parent, *file.parent.resolve().parents[:4]]
