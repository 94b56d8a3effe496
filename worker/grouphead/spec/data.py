"""Where a job's samples come from."""

import re
from collections import Counter
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from grouphead.spec.augmentation import Augmentation, Change, RandomResizedCrop, in_effect
from grouphead.spec.base import Lower, Name, Repeated, Seed, Spec

MAX_SIDE = 2**14
MAX_THREADS = 256

IGNORE_LABEL = 255
"""In a mask, the pixels that are of no class."""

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
    centering: Lower[Literal["floor", "even"]] = "floor"
    mirror: bool = False
    mean_value: Repeated[_Float32] = ()
    mean_file: Name | None = None
    scale: Annotated[Repeated[_Float32], Field(min_length=1)] = (1,)

    @model_validator(mode="after")
    def _has_one_mean(self) -> Self:
        if self.mean_value and self.mean_file:
            raise ValueError("there is both a mean_file and a mean_value; keep one")
        return self

    def central_offset(self, slack: int) -> int:
        """Half of an odd slack is rounded down, as in Caffe, or to even, as in torchvision."""
        return slack // 2 if self.centering == "floor" else round(slack / 2)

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
    channel_order: ChannelOrder = "bgr"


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


def _mask_value(given: Any) -> Any:
    if isinstance(given, list | tuple) and [type(each) for each in given] == [int] * 3:
        given = "#" + "".join(f"{each:02x}" for each in given)
    if re.fullmatch("#[0-9a-f]{6}", text := str(given).lower()):
        return text
    if re.fullmatch("[0-9]{1,5}", text) and int(text) < 2**16:
        return int(text)
    raise ValueError(
        'write a number from 0 to 65535, or a colour such as [255, 0, 0] or "#ff0000" in quotes'
    )


_MaskValue = Annotated[int | str, BeforeValidator(_mask_value)]


class ImageMaskSource(ImageSource):
    """An image in `path` and its mask in `masks` have one name, but for the two suffixes.

    `mask_values` says how each class is stored, where that is not as its label: as a number, or as
    a colour such as "#ff0000". The `ignore_values` are fed as 255.
    """

    folder_keys = ("path", "masks")

    format: Literal["image_mask"]
    path: Name
    masks: Name
    image_suffix: str = ""
    mask_suffix: str = ""
    mask_values: Repeated[_MaskValue] = ()
    ignore_values: Repeated[_MaskValue] = ()

    @model_validator(mode="after")
    def _suits_masks(self) -> Self:
        if self.decoder == "gpu":
            raise ValueError("images with masks are decoded on the CPU; remove decoder")
        values = [*self.mask_values, *self.ignore_values]
        if twice := [value for value, count in Counter(values).items() if count > 1]:
            raise ValueError(f"the mask value {twice[0]} is listed twice; list each once")
        if self.classes and self.mask_values and len(self.classes) != len(self.mask_values):
            raise ValueError(
                f"there are {len(self.classes)} classes, but {len(self.mask_values)} mask_values; "
                "give one value for each class, the background too"
            )
        return self


class TarSource(ImageSource):
    """WebDataset's shards. Each `path` is a file, a folder of them, or a pattern.

    `image` and `label` are the endings of a sample's members, where several might be meant. A
    label in JSON is the field `label_key`.
    """

    file_keys = ("path",)

    format: Literal["tar"]
    path: Annotated[Repeated[Name], Field(min_length=1)]
    image: Name | None = None
    label: Name | None = None
    label_key: Name = "label"


class TextSource(StreamedSource):
    """Each `path` is a file, a folder of them, or a pattern. A sample is `length` tokens.

    `tokenizer` is a tokenizer.json. Without one, the tokens are the bytes of the text in UTF-8.
    """

    file_keys = ("path", "tokenizer")

    format: Literal["text"]
    path: Annotated[Repeated[Name], Field(min_length=1)]
    length: Annotated[int, Field(ge=1, le=2**24)]
    tokenizer: Name | None = None

    @model_validator(mode="after")
    def _keeps_its_ids(self) -> Self:
        if self.augment or self.transform != Transform():
            raise ValueError("text has no transform or augment, which are for images; remove it")
        return self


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


def _split_or_source(source: Any) -> Any:
    is_split = isinstance(source, dict) and "split" in source and "format" not in source
    return source | {"format": "held_out"} if is_split else _lower_format(source)


_AnySource = (
    IdxSource
    | NpzSource
    | CifarSource
    | LmdbSource
    | Hdf5Source
    | ImageListSource
    | ImageFolderSource
    | ImageMaskSource
    | TarSource
    | TextSource
    | PythonSource
)
SourceSpec = Annotated[_AnySource, Field(discriminator="format"), BeforeValidator(_lower_format)]


class Split(Spec):
    """Test data that is held out of the training data. `seed` is the job's by default."""

    format: Literal["held_out"] = "held_out"
    split: float
    seed: Seed | None = None
    transform: Transform | None = None

    @field_validator("split")
    @classmethod
    def _is_a_share(cls, share: float) -> float:
        if not 0 < share < 1:
            raise ValueError("give the share of the samples to hold out, such as 0.2 for 20%")
        return share


class DataSpec(Spec):
    """`train` and `test` may be absent from a job whose net has data layers of its own.

    Their relative paths start at `folder`. A job that has been read has absolute ones, and none.
    """

    folder: Name | None = None
    train: SourceSpec | None = None
    test: (
        Annotated[
            _AnySource | Split, Field(discriminator="format"), BeforeValidator(_split_or_source)
        ]
        | None
    ) = None

    @property
    def test_source(self) -> SourceSpec | None:
        """For a split, the source of which the test data is a part, as evaluation reads it."""
        test, train = self.test, self.train
        if not isinstance(test, Split):
            return test
        assert train is not None
        transform = (test.transform or train.transform).model_copy(update={"mirror": False})
        source = train.model_copy(update={"transform": transform, "augment": ()})
        return resized_like(source, train)

    @model_validator(mode="after")
    def _has_what_it_splits(self) -> Self:
        if isinstance(self.test, Split):
            if self.train is None:
                raise ValueError("test.split takes its samples from data.train; add that")
            if isinstance(self.train, TextSource) and self.test.transform:
                raise ValueError("text has no transform, which is for images; remove the test's")
        return self


def resized_like(test: SourceSpec, train: SourceSpec) -> SourceSpec:
    """A crop alone would show a test image at another scale than `predict` and training do."""
    if not train.random_resized_crop:
        return test
    transform = test.transform
    if not transform.resize and transform.crop_size == train.transform.crop_size:
        transform = transform.model_copy(update={"resize": train.transform.resize})
    return test.model_copy(update={"transform": transform.with_central_resize()})
