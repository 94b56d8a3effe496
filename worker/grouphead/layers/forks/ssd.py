"""The layers of SSD, the single-shot detector.

Matching boxes and suppressing them are sequential, and give results of any length. So the layers
that do so have only their options here, and run as Python layers do.
"""

import functools
import math
from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, field_validator, model_validator

from grouphead.ir.expressions import Expr, Position, as_expression, clamp, equal, where
from grouphead.ir.ops import Map
from grouphead.ir.shapes import Shape, describe
from grouphead.layers.base import (
    DeclaredParameter,
    LayerType,
    Operands,
    Ops,
    ShapeError,
    require_image,
)
from grouphead.layers.data import Data
from grouphead.layers.external import Python
from grouphead.layers.fillers import Filler
from grouphead.layers.forks.formula import Formula
from grouphead.layers.forks.notes import note
from grouphead.layers.registry import decides, register
from grouphead.spec.base import Count, Name, PositiveCount, Repeated, Spec, Upper
from grouphead.spec.boxes import BOXES, AnnotatedSource, BoxAugmentation, Warp
from grouphead.spec.data import SourceSpec
from grouphead.spec.net import LayerSpec, Phase

CodeType = Upper[Literal["CORNER", "CENTER_SIZE", "CORNER_SIZE"]]

_Positive = Annotated[float, Field(gt=0)]
_Few = Field(max_length=16)


@register
class Normalize(Formula):
    """Divides by the Euclidean norm over the channels, and multiplies by a learned scale. From SSD.

    With `across_spatial` the norm is the whole sample's. With `channel_shared` there is one scale,
    and otherwise one for each channel.
    """

    across_spatial: bool = True
    channel_shared: bool = True
    scale_filler: Filler = Filler(value=1)
    eps: Annotated[float, Field(ge=0)] = 1e-10

    def parameters(self, bottoms: Sequence[Shape]) -> Sequence[DeclaredParameter]:
        if len(bottoms[0]) < 2:
            raise ShapeError(f"the bottom must have channels, but is {describe(bottoms[0])}")
        shape = () if self.channel_shared else bottoms[0][1:2]
        return [DeclaredParameter(shape, self.scale_filler)]

    def compute(self, xp: Any, phase: Phase, bottoms: Sequence[Any], params: Sequence[Any]) -> Any:
        (x,), (scale,) = bottoms, params
        axes = tuple(range(1, x.ndim if self.across_spatial else 2))
        norm = xp.sqrt(xp.sum(x * x, axis=axes, keepdims=True) + self.eps)
        return x / norm * scale.reshape(-1, *(1,) * (x.ndim - 2))


@register
class PriorBox(LayerType):
    """SSD's default boxes for each cell of the first bottom, as shares of the second, the image.

    Each `min_size` gives a square, then with a `max_size` a larger square, then a box for each
    `aspect_ratio` and, with `flip`, its inverse. The top is 1 x 2 x (4 * boxes): the corners, and
    then their variances.
    """

    bottom_count: ClassVar = range(2, 3)
    min_size: Annotated[Repeated[_Positive], _Few, Field(min_length=1)]
    max_size: Repeated[_Positive] = ()
    aspect_ratio: Annotated[Repeated[_Positive], _Few] = ()
    flip: bool = True
    clip: bool = False
    variance: Repeated[_Positive] = (0.1,)
    img_size: PositiveCount | None = None
    img_h: PositiveCount | None = None
    img_w: PositiveCount | None = None
    step: _Positive | None = None
    step_h: _Positive | None = None
    step_w: _Positive | None = None
    offset: float = 0.5

    @model_validator(mode="after")
    def _agrees(self) -> Self:
        if len(self.max_size) not in (0, len(self.min_size)):
            raise ValueError("give one max_size for each min_size, or none")
        if any(most <= least for least, most in zip(self.min_size, self.max_size, strict=False)):
            raise ValueError("each max_size must be above its min_size")
        if len(self.variance) not in (1, 4):
            raise ValueError(f"there are {len(self.variance)} variances; give one, or four")
        for keys in (("img_size", "img_h", "img_w"), ("step", "step_h", "step_w")):
            both, height, width = (getattr(self, key) is not None for key in keys)
            if height != width or (both and height):
                raise ValueError("give either {}, or both {} and {}".format(*keys))
        return self

    def top_shapes(self, bottoms: Sequence[Shape], top_count: int) -> Sequence[Shape]:
        _, _, rows, columns = require_image(bottoms[0])
        if not (self.img_size or self.img_h):
            require_image(bottoms[1])
        if not rows * columns:
            raise ShapeError(f"the first bottom is {describe(bottoms[0])}, and so has no cells")
        return [(1, 2, rows * columns * len(self._sizes()) * 4)]

    def is_differentiable(self, bottom: int) -> bool:
        return False

    def forward(self, io: Operands) -> Ops:
        (rows, columns), sizes = io.bottom[0].shape[2:], self._sizes()
        height = self.img_h or self.img_size or io.bottom[1].shape[2]
        width = self.img_w or self.img_size or io.bottom[1].shape[3]
        y = (Position((rows, 1, 1, 1)) + self.offset) * (self.step_h or self.step or height / rows)
        x = (Position((columns, 1, 1)) + self.offset) * (
            self.step_w or self.step or width / columns
        )
        box, corner = Position((len(sizes), 1)), Position((4,))
        half_width, half_height = (_pick(box, [each[at] / 2 for each in sizes]) for at in (0, 1))
        side = where(corner < 2, -1, 1)
        corners: Expr = where(
            equal(corner, 0) + equal(corner, 2),
            (x + side * half_width) / width,
            (y + side * half_height) / height,
        )
        top = io.top[0].reshape(2, rows, columns, len(sizes), 4)
        is_variance = Position((2, 1, 1, 1, 1))
        corners = clamp(corners, 0, 1) if self.clip else corners
        yield Map(top, where(is_variance, _pick(corner, self.variance), corners))

    def _sizes(self) -> list[tuple[float, float]]:
        """The width and height of each of a cell's boxes. The fork rounds given sizes down."""
        ratios = [1.0]
        for ratio in self.aspect_ratio:
            if all(abs(ratio - known) >= 1e-6 for known in ratios):
                ratios += [ratio, 1 / ratio] if self.flip else [ratio]
        sizes: list[tuple[float, float]] = []
        for index, least in enumerate(map(int, self.min_size)):
            sides = [least, *(math.sqrt(least * int(m)) for m in self.max_size[index : index + 1])]
            sizes += [(side, side) for side in sides]
            sizes += [(least * math.sqrt(each), least / math.sqrt(each)) for each in ratios[1:]]
        return sizes


def _pick(index: Expr, values: Sequence[float], first: int = 0) -> Expr:
    if len(values) == 1:
        return as_expression(values[0])
    half = len(values) // 2
    low, high = _pick(index, values[:half], first), _pick(index, values[half:], first + half)
    return where(index < first + half, low, high)


class _OnHost(LayerType):
    """The class of the same name in `runs_in` gets the options as its `param_str`."""

    runs_in: ClassVar[str] = "grouphead.runtime.python.detections"

    def implementation(self) -> LayerType:
        name = type(self).__name__
        kind = _python_type(name, self.is_loss)
        return kind(module=self.runs_in, layer=name, param_str=self.model_dump_json())


@functools.cache
def _python_type(name: str, is_loss: bool) -> type[Python]:
    """Summaries and drawings show a layer under the name of its class."""
    return type(name, (Python,), {"__module__": __name__, "is_loss": is_loss})


class Suppression(Spec):
    """Of the `top_k` best boxes, drops each that overlaps a better one by over `nms_threshold`.

    While that threshold is above 0.5, each box that is kept multiplies it by `eta`.
    """

    nms_threshold: Annotated[float, Field(ge=0)] = 0.3
    top_k: int | None = None
    eta: Annotated[float, Field(gt=0, le=1)] = 1


@register
class MultiBoxLoss(_OnHost):
    """SSD's loss, from the predicted offsets, the class scores, the priors and the true boxes.

    Priors are matched with true boxes. The loss is that of the matched priors' offsets, plus that
    of the scores of those priors and of the hardest others. VALID divides by the shard's matches.
    """

    runs_in: ClassVar = "grouphead.runtime.python.multibox"
    bottom_count: ClassVar = range(4, 5)
    is_loss: ClassVar = True
    num_classes: PositiveCount
    loc_loss_type: Upper[Literal["L2", "SMOOTH_L1"]] = "SMOOTH_L1"
    conf_loss_type: Upper[Literal["SOFTMAX", "LOGISTIC"]] = "SOFTMAX"
    loc_weight: float = 1
    share_location: bool = True
    match_type: Upper[Literal["BIPARTITE", "PER_PREDICTION"]] = "PER_PREDICTION"
    overlap_threshold: float = 0.5
    use_prior_for_matching: bool = True
    background_label_id: Count = 0
    use_difficult_gt: bool = True
    do_neg_mining: bool | None = None
    neg_pos_ratio: Annotated[float, Field(ge=0)] = 3
    neg_overlap: float = 0.5
    code_type: CodeType = "CORNER"
    encode_variance_in_target: bool = False
    map_object_to_agnostic: bool = False
    ignore_cross_boundary_bbox: bool = False
    bp_inside: bool = False
    mining_type: Upper[Literal["NONE", "MAX_NEGATIVE", "HARD_EXAMPLE"]] = "MAX_NEGATIVE"
    nms_param: Suppression | None = None
    sample_size: PositiveCount = 64
    use_prior_for_nms: bool = False
    normalization: Upper[Literal["FULL", "VALID", "BATCH_SIZE", "NONE"]] | None = None
    normalize: bool = True
    ignore_label: int | None = None
    """Accepted and ignored, as in the fork."""

    @model_validator(mode="after")
    def _agrees(self) -> Self:
        mines, background = self.mining_type != "NONE", self.background_label_id
        if self.do_neg_mining not in (None, mines):
            raise ValueError(f"do_neg_mining contradicts mining_type {self.mining_type}; remove it")
        if not self.share_location and (mines or not self.use_prior_for_matching):
            raise ValueError(
                "share_location: false needs mining_type: NONE and use_prior_for_matching: true"
            )
        if background >= self.num_classes:
            raise ValueError(f"background_label_id must be below num_classes, {self.num_classes}")
        if background and self.conf_loss_type == "LOGISTIC":
            raise ValueError("conf_loss_type LOGISTIC needs a background_label_id of 0")
        if self.map_object_to_agnostic and (
            self.num_classes != 2 or background or not self.share_location
        ):
            raise ValueError(
                "map_object_to_agnostic needs num_classes: 2, background_label_id: 0 and "
                "share_location: true"
            )
        if mines and self.nms_param and self.nms_param.nms_threshold and not self.nms_param.top_k:
            raise ValueError("without a top_k, nms_param lets nothing be mined; give it one, or -1")
        return self


@decides("MultiBoxLoss")
def _noting_targets(spec: LayerSpec, _: str | None, __: Sequence[LayerSpec]) -> LayerSpec:
    kind, mining = (str(spec.options.get(key)).upper() for key in ("conf_loss_type", "mining_type"))
    if (kind, mining) == ("LOGISTIC", "NONE"):
        note(
            spec,
            "with a LOGISTIC loss and no mining, SSD's fork misplaces the targets of all but a "
            "batch's first image; here they are in place, so results differ",
        )
    return spec


class SavedOutput(Spec):
    """Where a solver's evaluations write their detections. With no folder they write none."""

    output_directory: str = ""
    output_name_prefix: str = ""
    output_format: Literal["", "VOC", "COCO", "ILSVRC"] = ""
    label_map_file: str = ""
    name_size_file: str = ""
    num_test_image: PositiveCount | None = None
    resize_param: Warp | None = None

    @model_validator(mode="after")
    def _is_complete(self) -> Self:
        for key in ("output_format", "label_map_file", "name_size_file"):
            if self.output_directory and not getattr(self, key):
                raise ValueError(f"output_directory needs {key}; add that, or remove it")
        return self


@register
class DetectionOutput(_OnHost):
    """SSD's detections, from the predicted offsets, the class probabilities and the priors.

    The top is 1 x 1 x detections x 7. A row has the sample's place in the batch, the class, the
    score, and the left, top, right and bottom as shares of the image. If a batch has no detection,
    each sample gets a row with its place and then -1. `nms_param` has `nms_threshold` (0.3),
    `top_k` and `eta` (1).
    """

    bottom_count: ClassVar = range(3, 5)
    num_classes: PositiveCount
    share_location: bool = True
    background_label_id: int = 0
    nms_param: Suppression | None = None
    code_type: CodeType = "CORNER"
    variance_encoded_in_target: bool = False
    keep_top_k: int = -1
    confidence_threshold: float | None = None
    save_output_param: SavedOutput | None = None
    visualize: bool = False
    visualize_threshold: float | None = None
    save_file: str = ""

    def top_shapes(self, bottoms: Sequence[Shape], top_count: int) -> Sequence[Shape]:
        """Before any pass, which is all that an export needs."""
        return [(1, 1, 1, 7)]

    @field_validator("visualize")
    @classmethod
    def _shows_nothing(cls, given: bool) -> bool:
        if given:
            raise ValueError("visualize is not supported; remove it")
        return given


@register
class DetectionEvaluate(_OnHost):
    """Marks each detection as right or wrong, from which a solver gets the mean average precision.

    The bottoms are a DetectionOutput's top and the true boxes. With `name_size_file`, whose lines
    give each test image's name, height and width, overlaps are in pixels, as in PASCAL VOC. That
    needs `batch_size`, which is by default the data layer's.
    """

    bottom_count: ClassVar = range(2, 3)
    num_classes: PositiveCount
    background_label_id: Count = 0
    overlap_threshold: _Positive = 0.5
    evaluate_difficult_gt: bool = True
    name_size_file: Name | None = None
    batch_size: PositiveCount | None = None
    resize_param: Warp | None = None

    @model_validator(mode="after")
    def _can_find_sizes(self) -> Self:
        if self.name_size_file and not self.batch_size:
            raise ValueError("name_size_file needs the true boxes to come from AnnotatedData")
        return self


@decides("DetectionEvaluate")
def _with_batch_size(spec: LayerSpec, fork: str | None, specs: Sequence[LayerSpec]) -> LayerSpec:
    """Neither bottom shows how many images there are, since some may have no row."""
    for other in specs:
        if "batch_size" in other.options and {*spec.bottom[1:]} & {*other.top}:
            options = {"batch_size": other.options["batch_size"]} | spec.options
            return spec.model_copy(update={"options": options})
    return spec


@register
class AnnotatedData(Data, BoxAugmentation):
    """Reads an LMDB of AnnotatedDatum messages, and samples windows of their images. From SSD.

    The second top is 1 x 1 x boxes x 8. A row has the sample's place in the batch, the class, the
    instance, the left, top, right and bottom, and whether it is difficult. A batch with no box has
    one row of -1. As in the fork, `label_map_file` is not read.
    """

    label_map_file: str = ""
    anno_type: Upper[Literal["BBOX"]] = "BBOX"

    @model_validator(mode="after")
    def _moves_boxes(self) -> Self:
        if self.resize or self.pad:
            raise ValueError("resize and pad would not move the boxes; use resize_param")
        if self.mean_file and (self.expand_param or self.mirror):
            raise ValueError(
                "mean_file is not supported with expand_param or mirror; use mean_value"
            )
        return self

    def describe_source(self, tops: Sequence[str]) -> tuple[SourceSpec, Sequence[str]]:
        plain, _ = super().describe_source(tops)
        transform = plain.transform
        if warp := self.resize_param:
            resized = {"resize": (warp.height, warp.width), "antialias": False}
            transform = transform.model_copy(update=resized)
        boxes = BoxAugmentation(**{key: getattr(self, key) for key in BoxAugmentation.model_fields})
        spec = AnnotatedSource.model_validate(dict(plain, transform=transform, boxes=boxes))
        return spec, ("data", BOXES)[: len(tops)]
