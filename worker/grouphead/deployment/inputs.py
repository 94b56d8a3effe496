"""What a model knows about each of its inputs, from the data that it was trained on."""

import functools
import logging
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from grouphead.compiler.graph import Node
from grouphead.compiler.shapes import infer
from grouphead.data.sources.opening import open_source
from grouphead.data.summary import read_statistics
from grouphead.data.transform import Preprocessor
from grouphead.errors import InputError
from grouphead.formats.caffe.paths import find_layer_files
from grouphead.ir.shapes import Shape, describe
from grouphead.layers.data import FileData
from grouphead.runtime.input.sources import source_origin
from grouphead.spec.base import Origin
from grouphead.spec.data import ImageSource, SourceSpec, Transform

_MAX_SAMPLE_VALUES = 2**28
_IMAGE_FORMATS = ("cifar", "image_folder", "image_list", "image_mask", "leveldb", "lmdb", "tar")


@dataclass(frozen=True)
class ModelInput:
    """`find_sample` gives the shape of a sample before the transform, if that can be known.

    `batch` is the number of samples that the net was declared with. `channel_order` is only a
    guess, unless `from_images` says that the model's data was stored as images. `first_sample`
    is the shape that a Python data layer began with, which may give each sample another.
    `find_sizes_vary` tells whether the data had images of several sizes, and `stored_range` has
    its least and greatest value. A model file that `lacks_transform` does not say how it was fed.
    """

    find_sample: Callable[[], Shape | None] = lambda: None
    batch: int = 1
    transform: Transform = field(default_factory=Transform)
    where: Origin = field(default_factory=Origin)
    is_color: bool = True
    channel_order: str = "bgr"
    from_images: bool = False
    classes: tuple[str, ...] = ()
    first_sample: Shape | None = None
    find_sizes_vary: Callable[[], bool] = lambda: False
    stored_range: tuple[float, float] | None = None
    lacks_transform: bool = False

    @functools.cached_property
    def is_only_cropped(self) -> bool:
        """Whether evaluation took a crop from images of any size, and resized none."""
        spec = self.transform
        return bool(spec.crop_size) and not spec.resize and self.find_sizes_vary()

    @functools.cached_property
    def sample(self) -> Shape | None:
        shape = self.find_sample()
        if shape and (min(shape) < 1 or math.prod(shape) > _MAX_SAMPLE_VALUES):
            raise InputError(
                f"a sample of {describe(shape)} is empty, or past the limit of "
                f"{_MAX_SAMPLE_VALUES:,} values; give another --shape"
            )
        return shape

    def preprocessor(self, sample: Shape) -> Preprocessor:
        return Preprocessor(self.transform, {"data": sample}, self.where)


def input_from_source(
    spec: SourceSpec, blob: str, batch: int, where: Origin, *, layer: Node | None = None
) -> ModelInput:
    as_caffe = layer is not None and layer.is_from_caffe
    opened = functools.partial(open_source, in_layer=layer is not None, as_caffe=as_caffe)

    def find_sample() -> Shape | None:
        as_stored = spec.model_copy(update={"transform": Transform(), "augment": ()})
        try:
            return opened(as_stored, where).shapes.get(blob)
        except InputError:
            # A model is often used far from its training data.
            return None

    def find_sizes_vary() -> bool:
        try:
            return blob in read_statistics(opened(spec, where), None).varying
        except InputError:
            return False

    # A database's images are Caffe's, and so BGR. Arrays come from other tools, which use RGB.
    order = "bgr" if spec.format in ("lmdb", "leveldb") else "rgb"
    return ModelInput(
        find_sample,
        batch,
        spec.full_transform if blob == "data" else Transform(),
        where,
        is_color=getattr(spec, "is_color", None) is not False,
        channel_order=getattr(spec, "channel_order", order),
        from_images=spec.format in _IMAGE_FORMATS,
        classes=spec.classes if isinstance(spec, ImageSource) else (),
        find_sizes_vary=find_sizes_vary,
    )


def input_from_layer(node: Node, top: str) -> ModelInput:
    layer, origin, index = node.layer, node.spec.origin, node.spec.top.index(top)
    if isinstance(layer, FileData):
        starts = [Path(), Path(origin.file or "").parent]
        layer = layer.model_copy(update=find_layer_files(node.spec, starts))
        spec, blobs = layer.describe_source(node.spec.top)
        where = source_origin(node)
        return input_from_source(spec, blobs[index], layer.batch_size, where, layer=node)
    if node.is_python:
        logging.getLogger("grouphead").warning(
            f'"{top}" came from the Python layer "{node.name}"; prepare it as that layer did'
        )
        return ModelInput()
    shape = infer(node, [])[0][index]
    return ModelInput(lambda: shape[1:], shape[0]) if shape and shape != (0,) else ModelInput()
