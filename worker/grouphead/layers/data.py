"""Caffe's data layers: their options. The runtime opens the data, and only that gives shapes."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Literal, Self

import numpy as np
from pydantic import Field, field_validator, model_validator

from grouphead.ir.shapes import Shape
from grouphead.layers.base import ANY_NUMBER, LayerType, ShapeError
from grouphead.layers.external import as_list_of_shapes, shape_of_each_top
from grouphead.layers.fillers import Filler
from grouphead.layers.registry import register
from grouphead.spec.base import Count, Name, PositiveCount, Repeated, Upper
from grouphead.spec.data import (
    ChannelOrder,
    Hdf5Source,
    ImageListSource,
    LmdbSource,
    Readers,
    Side,
    SourceSpec,
    Transform,
    require_one_way_to_read_ahead,
)
from grouphead.spec.net import Phase


class DataLayer(LayerType):
    """Makes its tops from no bottom. `batch_size`, where it has one, is one shard."""

    bottom_count: ClassVar = range(1)
    top_count: ClassVar = ANY_NUMBER


class _Transforming(DataLayer, Transform):
    force_color: bool = False
    force_gray: bool = False

    @field_validator("mean_file", mode="before")
    @classmethod
    def _empty_is_none(cls, value: Any) -> Any:
        return value or None


class FileData(_Transforming):
    """A layer that reads `source`."""

    source: Name
    batch_size: PositiveCount
    shuffle: bool = False
    threads: Readers | None = None

    @abstractmethod
    def describe_source(self, tops: Sequence[str]) -> tuple[SourceSpec, Sequence[str]]:
        """The source as a job would give it, and its blob for each top."""

    def _shared_settings(self, **changes: Any) -> dict[str, Any]:
        transform = {key: getattr(self, key) for key in Transform.model_fields} | changes
        shared = {"path": self.source, "shuffle": self.shuffle, "threads": self.threads}
        return shared | {"transform": Transform(**transform)}


class _Streamed(FileData):
    loaders: Readers | None = None

    @model_validator(mode="after")
    def _reads_ahead_one_way(self) -> Self:
        require_one_way_to_read_ahead(self.threads, self.loaders)
        return self

    def _shared_settings(self, **changes: Any) -> dict[str, Any]:
        return super()._shared_settings(**changes) | {"loaders": self.loaders}


@register
class Data(_Streamed):
    """Reads an LMDB or a LevelDB of Datums. Encoded images are BGR. The second top is the label.

    `backend`, `rand_skip` and `prefetch` are accepted and ignored.
    """

    top_count: ClassVar = range(1, 3)
    backend: Upper[Literal["LEVELDB", "LMDB"]] | None = None
    force_encoded_color: bool = False
    rand_skip: Count = 0
    prefetch: Count = 4

    @model_validator(mode="after")
    def _forces_one_kind(self) -> Self:
        if self.force_color and self.force_gray:
            raise ValueError("it has both force_color and force_gray; keep one")
        return self

    def describe_source(self, tops: Sequence[str]) -> tuple[SourceSpec, Sequence[str]]:
        is_forced = self.force_color or self.force_gray or self.force_encoded_color
        is_color = not self.force_gray if is_forced else None
        spec = LmdbSource(format="lmdb", is_color=is_color, **self._shared_settings())
        return spec, ("data", "label")[: len(tops)]


@register
class ImageData(_Streamed):
    """Reads the images that `source` lists, each with a label, which is the second top."""

    top_count: ClassVar = range(1, 3)
    batch_size: PositiveCount = 1
    root_folder: str = ""
    is_color: bool = True
    channel_order: ChannelOrder = "bgr"
    new_height: Side = 0
    new_width: Side = 0
    rand_skip: Count = 0

    @model_validator(mode="after")
    def _has_one_size(self) -> Self:
        if bool(self.new_height) != bool(self.new_width):
            raise ValueError("give both new_height and new_width, or neither")
        if self.new_height and self.resize:
            raise ValueError("it has both new_height and resize; keep one")
        return self

    def describe_source(self, tops: Sequence[str]) -> tuple[SourceSpec, Sequence[str]]:
        as_caffe = {"resize": (self.new_height, self.new_width), "antialias": False}
        spec = ImageListSource(
            format="image_list",
            root_folder=self.root_folder or None,
            is_color=self.is_color,
            channel_order=self.channel_order,
            **self._shared_settings(**as_caffe if self.new_height else {}),
        )
        return spec, ("data", "label")[: len(tops)]


@register
class WindowData(FileData):
    """R-CNN's windows, drawn at random from those that `source` lists and warped to `crop_size`.

    The last `fg_fraction` of a batch have an overlap of at least `fg_threshold`. The others have
    one below `bg_threshold`, and the label 0. `context_pad` pixels of each side show what lies
    around the window, which `crop_mode: square` first widens. `cache_images` has no effect.
    """

    top_count: ClassVar = range(2, 3)
    crop_size: Annotated[Side, Field(ge=1)]
    fg_threshold: float = 0.5
    bg_threshold: float = 0.5
    fg_fraction: Annotated[float, Field(ge=0, le=1)] = 0.25
    context_pad: Count = 0
    crop_mode: str = "warp"
    cache_images: bool = False
    root_folder: str = ""

    @property
    def counts(self) -> tuple[int, int]:
        """The windows of background in a batch, and those of objects."""
        objects = int(np.float32(self.batch_size) * np.float32(self.fg_fraction))
        return self.batch_size - objects, objects

    @model_validator(mode="after")
    def _suits_windows(self) -> Self:
        if 2 * self.context_pad >= self.crop_size:
            raise ValueError(f"context_pad leaves nothing of crop_size {self.crop_size}; lower it")
        if self.resize or self.pad or self.shuffle or len(self.scale) > 1:
            raise ValueError("windows take no resize, pad or shuffle, and one scale; remove that")
        return self

    def describe_source(self, tops: Sequence[str]) -> tuple[SourceSpec, Sequence[str]]:
        """As it would treat whole images, which is what a prediction is given."""
        settings = self._shared_settings(resize=(self.crop_size,) * 2, antialias=False)
        return ImageListSource(format="image_list", **settings), ("data", "label")


@register
class HDF5Data(FileData):
    """Reads the HDF5 files that `source` lists. Each top is the dataset of its name."""

    def describe_source(self, tops: Sequence[str]) -> tuple[SourceSpec, Sequence[str]]:
        datasets = {top: top for top in tops}
        return Hdf5Source(format="hdf5", datasets=datasets, **self._shared_settings()), tops


@register
class MemoryData(_Transforming):
    """Steps through arrays that Python hands it. As in Caffe, they are not transformed."""

    top_count: ClassVar = range(2, 3)
    batch_size: PositiveCount
    channels: PositiveCount
    height: PositiveCount
    width: PositiveCount

    def top_shapes(self, bottoms: Sequence[Shape], top_count: int) -> Sequence[Shape]:
        return [(self.batch_size, self.channels, self.height, self.width), (self.batch_size,)]


@register
class DummyData(DataLayer):
    """Tops from fillers. `shape` and `data_filler` are each one for all tops, or one for each."""

    shape: tuple[tuple[Count, ...], ...] = ()
    data_filler: Repeated[Filler] = ()
    num: Repeated[Count] = ()
    channels: Repeated[Count] = ()
    height: Repeated[Count] = ()
    width: Repeated[Count] = ()

    _as_list_of_shapes = field_validator("shape", mode="before")(as_list_of_shapes)

    def top_shapes(self, bottoms: Sequence[Shape], top_count: int) -> Sequence[Shape]:
        if len(self.data_filler) not in (0, 1, top_count):
            raise ShapeError(
                f"there are {len(self.data_filler)} fillers for {top_count} top(s); "
                "give one for all of them, or one for each",
                "data_filler",
            )
        axes = (self.num, self.channels, self.height, self.width)
        if self.shape and not any(axes):
            return shape_of_each_top(self.shape, top_count)
        if self.shape or any(len(lengths) not in (1, top_count) for lengths in axes):
            raise ShapeError(
                "give either shape or all of num, channels, height and width: one for all the "
                "tops, or one for each",
                "shape",
            )
        return [tuple(lengths[top % len(lengths)] for lengths in axes) for top in range(top_count)]

    def is_random(self, phase: Phase) -> bool:
        return any(filler.type != "constant" for filler in self.data_filler)


@register
class HDF5Output(LayerType):
    """Adds each pass's two bottoms to the datasets `data` and `label` of a new file."""

    bottom_count: ClassVar = range(2, 3)
    top_count: ClassVar = range(1)
    file_name: Name

    def top_shapes(self, bottoms: Sequence[Shape], top_count: int) -> Sequence[Shape]:
        if bottoms[0][:1] != bottoms[1][:1]:
            raise ShapeError("its two bottoms must have the same number of samples")
        return []

    def is_differentiable(self, bottom: int) -> bool:
        return False
