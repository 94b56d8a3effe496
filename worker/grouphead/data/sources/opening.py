"""Opens the source of samples that a job or a data layer describes."""

import os
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import TypeAdapter

from grouphead.data.masks import Masks
from grouphead.data.sources.arrays import ArraySource, read_idx
from grouphead.data.sources.base import Opening, Source
from grouphead.data.sources.cifar import CifarFiles
from grouphead.data.sources.npz import read_npz
from grouphead.data.sources.python import UserSource
from grouphead.data.sources.split import MEMBERS, held_out, part_of
from grouphead.spec import data as specs
from grouphead.spec.base import Origin
from grouphead.spec.boxes import AnnotatedSource
from grouphead.spec.pairs import ImagePairsSource

__all__ = ["Source", "open_part", "open_source", "reopen_source", "runs_user_code"]


def open_part(
    data: specs.DataSpec, part: str, seed: int, where: Origin, *, with_gaps: Collection[str] = ()
) -> Source | None:
    """A job's "train" or "test" data, if it has any. `seed` is the job's, and `where` its data."""
    spec, split = data.train if part == "train" else data.test_source, data.test
    if spec is None:
        return None
    source = open_source(spec, part_origin(data, part, where), with_gaps=with_gaps)
    if not isinstance(split, specs.Split):
        return source
    seed = seed if split.seed is None else split.seed
    is_held = held_out(source, split.split, seed, where.locate("test", "split"))
    return part_of(source, np.flatnonzero(is_held == (part == "test")))


def part_origin(data: specs.DataSpec, part: str, where: Origin) -> Origin:
    """A split's keys are written in the training data, but for a transform of its own."""
    if part == "train" or not isinstance(data.test, specs.Split):
        return where.at(part)
    train = where.at("train")
    own = {"transform": where.at("test", "transform")} if data.test.transform else {}
    return train.with_parts(train.parts | own)


def open_source(
    spec: specs.SourceSpec,
    where: Origin,
    *,
    in_layer: bool = False,
    as_caffe: bool = False,
    with_gaps: Collection[str] = (),
) -> Source:
    """`where` is the origin of `spec`, such as `job.origin.at("data", "train")`.

    `in_layer` is for a data layer: a list's paths start at the current folder, and a column stays
    one. With `as_caffe`, a list's labels are whole numbers, and images are decoded as by OpenCV.
    """
    source = _open(_with_full_transform(spec), where, in_layer, as_caffe, with_gaps)
    source.threads = source.threads if spec.threads is None else spec.threads
    if isinstance(spec, specs.StreamedSource):
        source.loaders, folder = spec.loaders, os.sep
        # A folder that is gone is the start of no path.
        with suppress(FileNotFoundError):
            folder = os.getcwd()  # noqa: PTH109
        source.opening = Opening(spec.model_dump(), where.model_dump(), folder)
    if isinstance(spec, specs.DecodedSource) and source.decodes and not in_layer:
        source.decoder = spec.decoder
    source.allow_gaps(with_gaps)
    return source


def reopen_source(opening: Opening, catalogue: Mapping[str, NDArray[Any]]) -> Source:
    """In a loader process."""
    whole = _reopen(opening, catalogue)
    return part_of(whole, catalogue[MEMBERS]) if MEMBERS in catalogue else whole


def _reopen(opening: Opening, catalogue: Mapping[str, NDArray[Any]]) -> Source:
    where = Origin(**opening.where)
    if "boxes" in opening.spec:
        from grouphead.data.sources.annotated import AnnotatedDatums

        return AnnotatedDatums(AnnotatedSource(**opening.spec), where, catalogue)
    if opening.spec["format"] == "image_pairs":
        from grouphead.data.sources.image_pairs import ImagePairs

        return ImagePairs(catalogue, ImagePairsSource(**opening.spec), where)
    spec = _with_full_transform(TypeAdapter(specs.SourceSpec).validate_python(opening.spec))
    if isinstance(spec, specs.ImageListSource | specs.ImageFolderSource):
        from grouphead.data.sources.image_files import ImageFiles

        return ImageFiles(catalogue, spec, where)
    if isinstance(spec, specs.ImageMaskSource):
        from grouphead.data.sources.image_masks import ImagesWithMasks

        masked = ImagesWithMasks(catalogue, spec, where)
        masked.move_masks(Masks(*opening.masks))
        return masked
    if isinstance(spec, specs.TarSource):
        from grouphead.data.sources.tar import TarShards

        return TarShards(catalogue, spec, where)
    if isinstance(spec, specs.LmdbSource):
        from grouphead.data.sources.lmdb import DatumSource

        source: Source = DatumSource(spec, where, catalogue)
    else:
        source = _open(spec, where, in_layer=False, as_caffe=False, with_gaps=opening.with_gaps)
        source.move_masks(Masks(*opening.masks))
    source.allow_gaps(opening.with_gaps)
    return source


def runs_user_code(spec: specs.SourceSpec) -> bool:
    """Whether opening the source imports the user's Python, which only a worker may do."""
    return isinstance(spec, specs.PythonSource)


def _with_full_transform(spec: specs.SourceSpec) -> specs.SourceSpec:
    return spec.model_copy(update={"transform": spec.full_transform})


def _open(
    spec: specs.SourceSpec,
    where: Origin,
    in_layer: bool,
    as_caffe: bool,
    with_gaps: Collection[str],
) -> Source:
    # The libraries behind some formats are slow to import.
    match spec:
        case specs.IdxSource():
            arrays = {"data": read_idx(spec.data, where.locate("data"))}
            if spec.label is not None:
                arrays["label"] = read_idx(spec.label, where.locate("label"))
            return ArraySource(arrays, spec.transform, where, with_gaps)
        case specs.NpzSource():
            stored = read_npz(spec.path, where.locate("path"))
            return ArraySource(stored, spec.transform, where, with_gaps)
        case specs.CifarSource():
            return CifarFiles(spec, where)
        case AnnotatedSource():
            from grouphead.data.sources.annotated import AnnotatedDatums

            return AnnotatedDatums(spec, where)
        case specs.LmdbSource():
            from grouphead.data.sources.lmdb import DatumSource

            return DatumSource(spec, where, as_caffe=as_caffe)
        case specs.Hdf5Source():
            from grouphead.data.sources.hdf5 import Hdf5Files

            return Hdf5Files(spec, where, in_layer)
        case ImagePairsSource():
            from grouphead.data.sources.image_pairs import open_image_pairs

            return open_image_pairs(spec, where)
        case specs.ImageListSource():
            from grouphead.data.sources.image_files import open_image_list

            return open_image_list(spec, where, in_layer, as_caffe)
        case specs.ImageFolderSource():
            from grouphead.data.sources.image_files import open_image_folder

            return open_image_folder(spec, where)
        case specs.ImageMaskSource():
            from grouphead.data.sources.image_masks import open_image_masks

            return open_image_masks(spec, where)
        case specs.TarSource():
            from grouphead.data.sources.tar import open_shards

            return open_shards(spec, where)
        case specs.TextSource():
            from grouphead.data.sources.text import Text

            return Text(spec, where)
        case specs.PythonSource():
            return UserSource(spec, where, with_gaps)
