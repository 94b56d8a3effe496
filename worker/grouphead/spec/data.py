"""Where a job's samples come from."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from grouphead.spec.augmentation import Augmentation, Change, RandomResizedCrop, in_effect
from grouphead.spec.base import Lower, Name, Repeated, Spec

MAX_SIDE = 2**14
MAX_THREADS = 256

_CENTRAL_SHARE = 0.875
"""Of the shorter side. Nets that are trained on random resized crops are evaluated on this."""

ChannelOrder = Lower[Literal["bgr", "rgb"]]
Side = Annotated[int, Field(ge=0, le=MAX_SIDE)]

Readers = Annotated[int, Field(ge=0, le=MAX_THREADS)]

_Float32 = Annotated[float, Field(gt=-3.4e38, lt=3.4e38)]


class Transform(Spec):
    """What is done to the blob named `data`, in the order of these fields.

    `resize` is the shorter side, or a height and a width. Without `antialias` it is OpenCV's.
    Training crops and mirrors at random. Evaluation takes the centre, and does not mirror.
    """

    resize: Annotated[Repeated[Annotated[Side, Field(ge=1)]], Field(max_length=2)] = ()
    antialias: bool = True
    interpolation: Lower[Literal["bilinear", "bicubic"]] = "bilinear"
    pad: Side = 0
    crop_size: Side = 0
    mirror: bool = False
    mean_value: Repeated[_Float32] = ()
    mean_file: Name | None = None
    scale: Annotated[Repeated[_Float32], Field(min_length=1)] = (1,)

    @model_validator(mode="after")
    def _has_one_mean(self) -> Self:
        if self.mean_value and self.mean_file:
            raise ValueError("there is both a mean_file and a mean_value; keep one")
        return self

    def with_central_resize(self) -> Self:
        """For a net that is trained on random resized crops: its crop then shows the middle."""
        if self.resize or not self.crop_size:
            return self
        return self.model_copy(update={"resize": (round(self.crop_size / _CENTRAL_SHARE),)})


class AugmentedTransform(Transform):
    """What a source's `transform` and `augment` come to. It is never written in a job.

    Erasing and mixing are not in it, since they act on the net's device.
    """

    random_resized_crop: RandomResizedCrop | None
    changes: dict[str, Change]


class _Source(Spec):
    """`file_keys` names the fields that hold files' paths, and `folder_keys` those of folders.

    `threads` read ahead of the net. With none, each shard is read when it is needed.
    """

    file_keys: ClassVar[tuple[str, ...]] = ()
    folder_keys: ClassVar[tuple[str, ...]] = ()

    transform: Transform = Field(default_factory=Transform)
    augment: Repeated[Augmentation] = ()
    shuffle: bool = True
    threads: Readers | None = None

    @property
    def random_resized_crop(self) -> RandomResizedCrop | None:
        return next(filter(None, (each.random_resized_crop for each in self.augment)), None)

    @property
    def full_transform(self) -> Transform:
        """`transform`, with all that `augment` asks for.

        Evaluation has no random box to resize, and must see things at about the size they had.
        """
        transform = self.transform
        if any(each.mirror for each in self.augment):
            transform = transform.model_copy(update={"mirror": True})
        crop, changes = self.random_resized_crop, in_effect(self.augment, Change)
        if not (crop or changes):
            return transform
        settings = dict(transform.with_central_resize() if crop else transform)
        return AugmentedTransform.model_construct(
            **settings, random_resized_crop=crop, changes=changes
        )

    @model_validator(mode="after")
    def _augment_suits_the_transform(self) -> Self:
        for name in Augmentation.model_fields:
            if sum(bool(getattr(each, name)) for each in self.augment) > 1:
                raise ValueError(f"{name} is in augment twice; keep one")
        if self.transform.mirror and any(each.mirror for each in self.augment):
            raise ValueError("mirror is in both augment and transform; keep one")
        if self.random_resized_crop and not self.transform.crop_size:
            raise ValueError(
                "random_resized_crop takes its size from crop_size; add that to the transform"
            )
        if self.random_resized_crop and self.transform.pad:
            raise ValueError("random_resized_crop cuts from within the image; remove pad")
        return self


class StreamedSource(_Source):
    """`loaders` are processes that read ahead in place of threads."""

    loaders: Readers | None = None

    @model_validator(mode="after")
    def _reads_ahead_one_way(self) -> Self:
        require_one_way_to_read_ahead(self.threads, self.loaders)
        return self


class DecodedSource(StreamedSource):
    """With `decoder: gpu`, a worker's own GPU decodes and cuts the JPEGs.

    With `on_damage: skip`, an image that cannot be decoded does not stop the run.
    """

    decoder: Lower[Literal["cpu", "gpu"]] = "cpu"
    on_damage: Lower[Literal["stop", "skip"]] = "stop"

    @model_validator(mode="after")
    def _decodes_in_one_place(self) -> Self:
        if self.decoder == "gpu" and self.loaders:
            raise ValueError(
                "loaders decode on the CPU, unlike decoder: gpu; remove one of the two"
            )
        is_opencvs = self.transform.interpolation == "bicubic" and not self.transform.antialias
        if self.decoder == "gpu" and is_opencvs:
            raise ValueError(
                "decoder: gpu has only Pillow's bicubic filter; remove it, or antialias: false"
            )
        return self


def require_one_way_to_read_ahead(threads: int | None, loaders: int | None) -> None:
    if threads and loaders:
        raise ValueError("loaders read ahead in place of threads; remove one of the two")


class IdxSource(_Source):
    file_keys = ("data", "label")

    format: Literal["idx"]
    data: Name
    label: Name | None = None


class NpzSource(_Source):
    file_keys = ("path",)

    format: Literal["npz"]
    path: Name


class CifarSource(_Source):
    """With `coarse`, CIFAR-100's labels are its 20 groups of classes."""

    file_keys = ("path",)

    format: Literal["cifar"]
    path: Annotated[Repeated[Name], Field(min_length=1)]
    coarse: bool = False


class LmdbSource(DecodedSource):
    """Its files say which kind it is. Encoded images keep their channels without `is_color`."""

    folder_keys = ("path",)

    format: Literal["lmdb", "leveldb"]
    path: Name
    is_color: bool | None = None


class Hdf5Source(_Source):
    """`path` is an HDF5 file or a list of them. `datasets` gives each blob's, if not by name."""

    file_keys = ("path",)

    format: Literal["hdf5"]
    path: Name
    datasets: dict[Name, Name] = Field(default_factory=dict)


class ImageSource(DecodedSource):
    """A class's label is the place of its name in `classes`."""

    is_color: bool = True
    channel_order: ChannelOrder = "bgr"
    classes: Repeated[Name] = ()

    @model_validator(mode="after")
    def _classes_differ(self) -> Self:
        if len(set(self.classes)) < len(self.classes):
            raise ValueError("a name is in classes twice; list each once")
        return self


class ImageListSource(ImageSource):
    """A column is given by its header, or by its place from 1."""

    file_keys = ("path",)
    folder_keys = ("root_folder",)

    format: Literal["image_list"]
    path: Name
    root_folder: Name | None = None
    path_column: Name | None = None
    label_column: Name | None = None


class ImageFolderSource(ImageSource):
    """A folder for each class."""

    folder_keys = ("path",)

    format: Literal["image_folder"]
    path: Name


class PythonSource(StreamedSource):
    """`source(**args)` in `module` makes an object with a length and `sample(index, rng)`."""

    format: Literal["python"]
    module: Name
    source: Name
    args: dict[str, Any] = Field(default_factory=dict)
    python_path: Repeated[Name] = ()


def _lower_format(source: Any) -> Any:
    if isinstance(source, dict) and isinstance(source.get("format"), str):
        return source | {"format": source["format"].lower()}
    return source


SourceSpec = Annotated[
    IdxSource
    | NpzSource
    | CifarSource
    | LmdbSource
    | Hdf5Source
    | ImageListSource
    | ImageFolderSource
    | PythonSource,
    Field(discriminator="format"),
    BeforeValidator(_lower_format),
]


class DataSpec(Spec):
    """`train` and `test` may be absent from a job whose net has data layers of its own.

    Their relative paths start at `folder`. A job that has been read has absolute ones, and none.
    """

    folder: Name | None = None
    train: SourceSpec | None = None
    test: SourceSpec | None = None
