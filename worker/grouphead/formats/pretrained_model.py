"""What the reader of a model's files gives, whatever their format."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from grouphead.formats.caffe.caffemodel import Weights
from grouphead.spec.data import Transform
from grouphead.spec.net import NetSpec


@dataclass(frozen=True)
class Pretrained:
    """A net that starts with an Input layer for each input, and has no loss.

    A lone input is named `data` and a lone output `scores`. A classifier's scores are (samples,
    classes), and a language model's (samples, length, vocabulary).

    `head` is the InnerProduct or Convolution whose `num_output` is the number of classes. If it
    has no stored weights, its filler makes them. `preprocessing` is that of evaluation, for RGB
    bytes. `files` are the small ones that say what the model is, such as `config.json` and
    `tokenizer.json`, by their names. `other_heads` have a score for each class too, as in DeiT.
    A model that `has_positions` takes no image of another size than its Input, and no longer text.

    A model that Grouphead exported has an `own_channel_order`, and `normalizes` its input if its
    run had a mean or a scale. `fixed_scalars` may have been parameters, but do not train.
    """

    net: NetSpec
    weights: Weights
    outputs: tuple[str, ...] = ("scores",)
    task: Literal["classify", "language"] | None = None
    head: str | None = None
    class_names: tuple[str, ...] = ()
    preprocessing: Transform | None = None
    files: Mapping[str, Path] = field(default_factory=dict)
    other_heads: tuple[str, ...] = ()
    has_positions: bool = False
    own_channel_order: str | None = None
    normalizes: bool = False
    fixed_scalars: tuple[str, ...] = ()
