"""Describes a job's sources, and gives notice of data that is probably not what the user thinks.

Such data trains without an error, to a poor result. It may also be meant, so nothing is refused.
"""

import logging
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from grouphead.data.sources.base import EMPTY_DIGEST
from grouphead.data.summary import (
    SourceSummary,
    Statistics,
    Values,
    channel_order,
    describe_files,
    read_statistics,
    summarize,
)
from grouphead.data.transform import Preprocessor
from grouphead.ir.shapes import describe
from grouphead.runtime.python.metric import Metric
from grouphead.training import data_fit
from grouphead.training.class_checks import (
    class_differences,
    class_faults,
    labels_of,
    unfitted_head,
    untested_classes,
)
from grouphead.training.control.checks import frozen_at_random
from grouphead.training.data_fit import NetSource
from grouphead.training.dependence import note_traced_layers
from grouphead.training.preparation import net_roles
from grouphead.training.replica import Replica

_ENOUGH_SAMPLES = 6
_ENOUGH_VALUES = 32
"""With fewer, two parts of one data set often differ widely."""

_NORMALISED_BOUND = 16
"""No standardised image reaches this, and any image of bytes does."""

_TOLERANCE = 0.02
"""Lets 1/255 pass for 1/256, and a mean that was rounded for the exact one."""


class _Input(NamedTuple):
    """One blob of a source."""

    owner: NetSource
    blob: str
    seen: Statistics

    @property
    def preprocessor(self) -> Preprocessor:
        return self.owner.source.preprocessor


def review_data(replica: Replica) -> list[SourceSummary]:
    """Logs the notices as warnings. It reads a few samples of each source, and changes nothing."""
    summaries: dict[str, SourceSummary] = {}
    notices: list[str] = []
    trained: dict[str, _Input] = {}
    for (role, net), place in zip(replica.nets.items(), net_roles(replica.job), strict=True):
        sources = [data_fit.net_source(net.graph, part.data, role) for part in net.sources]
        for each in sources:
            labels, ignored = labels_of(each)
            seen = read_statistics(each.source, labels)
            summaries[each.name] = summarize(each.name, each.source, seen, labels, ignored)
            if role != "train" and each.source.whole is not each.source:
                # The files of a split are told of once, as the training data's.
                summaries[each.name] = replace(summaries[each.name], skipped={})
                notices += untested_classes(each)
            else:
                notices += data_fit.skipped_images(each)
            notices += data_fit.layout_faults(each)
            notices += [*data_fit.masks_left_behind(each), *data_fit.padding_faults(each)]
            if not each.is_layer:
                notices += data_fit.lost_transform(each, replica.job.layers_in(*place))
            inputs = {top.name: _Input(each, blob, seen) for top, blob in each.read_blobs.items()}
            if role == "train":
                notices += class_faults(each, net.built_shapes)
                notices += unfitted_head(each, net.built_shapes, seen.labels)
                notices += _normalised_twice(each, seen)
                trained |= inputs
                continue
            for top, tested in inputs.items():
                if top in trained and tested.blob == labels:
                    notices += class_differences(trained[top].owner, each)
                elif top in trained:
                    notices += _differences(trained[top], tested)
            if not each.is_layer and (own := [t.owner for t in trained.values()]):
                notices += _shared_samples(own[0], each)
        notices += data_fit.unpaired_layers(sources)
    notices += _misled_by_mixing(replica)
    if not replica.step:
        notices += frozen_at_random(replica.net.parameters.table, replica.net.weight_report)
    for notice in dict.fromkeys(notices):
        logging.getLogger("grouphead").warning(notice)
    nets = zip(net_roles(replica.job), replica.nets.values(), strict=True)
    note_traced_layers(replica.job, {role: (net.graph, net.built_shapes) for role, net in nets})
    return list(summaries.values())


def _shared_samples(train: NetSource, test: NetSource) -> Iterator[str]:
    ours, theirs = train.source, test.source
    if theirs.whole is not theirs:
        return
    effect = "so the test results say little about new data; hold some out with test: {split: 0.2}"
    tested = set(theirs.files())
    if tested and (shared := sorted(tested.intersection(ours.files()))):
        yield f"{test.name} shares {describe_files(shared)}, with {train.name}, {effect}"
    elif len(ours) == len(theirs) and ours.digest() == theirs.digest() != EMPTY_DIGEST:
        yield f"{test.name} has the same samples as {train.name}, {effect}"


def _misled_by_mixing(replica: Replica) -> Iterator[str]:
    """A metric does not run in training, and only its instance shows that a layer is one."""
    layers = replica.net.python_layers.items()
    idle = {node.name for node, layer in layers if isinstance(layer.instance, Metric)}
    return (notice for name, notice in replica.prepared[0].misled if name not in idle)


def _normalised_twice(each: NetSource, seen: Statistics) -> Iterator[str]:
    """A pretrained model's transform is for bytes, and the job does not show that it has one."""
    source, stored = each.source, seen.stored.get("data")
    if not (each.graph.spec.made_from and stored and stored.span) or source.decodes:
        return
    is_for_bytes = np.abs(source.preprocessor.scale).max() < 0.1
    if is_for_bytes and max(-stored.low, stored.high) < _NORMALISED_BOUND:
        yield (
            f"{each.name} has values {stored}, but its transform is for values from 0 to 255, so "
            f"the model gets {seen.fed['data']}; store them as such, or if they are already "
            "normalised as the model needs, set net.preprocess to false"
        )


def _differences(train: _Input, test: _Input) -> Iterator[str]:
    for compare in (_layout, _scale, _colours, _zoom):
        if difference := compare(train, test):
            yield f"{train.owner.name} and {test.owner.name} differ in {difference}"


def _layout(train: _Input, test: _Input) -> str | None:
    """A layer with a weight for each input takes the same values in any order."""
    ours, theirs = (each.owner.source.shapes[each.blob] for each in (train, test))
    lengths = [[length for length in shape if length != 1] for shape in (ours, theirs)]
    if lengths[0] == lengths[1] or sorted(lengths[0]) != sorted(lengths[1]):
        return None
    # Photos are upright or on their side, and a net may take both.
    if ours[0] == theirs[0] and any(each.owner.source.decodes for each in (train, test)):
        return None
    return (
        f'layout: a sample of "{train.blob}" is {describe(ours)} in one and {describe(theirs)} in '
        "the other; store both with their axes in one order, the channels first"
    )


def _scale(train: _Input, test: _Input) -> str | None:
    """Settings may differ to make up for what is stored, so the values have the last word."""
    if not all(each.blob in each.seen.fed for each in (train, test)):
        return None
    stored = [each.seen.stored[each.blob] for each in (train, test)]
    fed = [each.seen.fed[each.blob] for each in (train, test)]
    samples = min(train.seen.samples, test.seen.samples)
    are_decoded = train.owner.source.decodes and test.owner.source.decodes
    ranges = f'"{train.blob}" has values {fed[0]} in one and {fed[1]} in the other'
    if not are_decoded and _are_unlike(stored[0], stored[1], samples):
        if _are_unlike(fed[0], fed[1], samples):
            return f"scale: {ranges}; store both alike, or make up for it in the transform"
        return None
    if train.blob != "data" or test.blob != "data":
        return None
    span = max(values.span for values in stored)
    ours, theirs = train.preprocessor, test.preprocessor
    differs = {
        "scale": not _are_close(ours.scale, theirs.scale, _TOLERANCE * np.abs(ours.scale).max()),
        "mean": not _are_close(_means(ours), _means(theirs), _TOLERANCE * span),
    }
    if keys := " and ".join(key for key in differs if differs[key]):
        return f"their transform's {keys}: {ranges}; give both the same {keys}"
    return None


def _are_unlike(first: Values, second: Values, samples: int) -> bool:
    if min(first.count, second.count) < _ENOUGH_VALUES or not (first.span and second.span):
        return False
    small, large = sorted((first, second), key=lambda values: values.span)
    factor = 4 if samples >= _ENOUGH_SAMPLES else 32
    if large.span > factor * small.span and large.spread > factor * small.spread:
        return True
    if samples < _ENOUGH_SAMPLES:
        return False
    is_centred_alone = any(
        a.negative > 0.25 and b.low >= 0 for a, b in ((small, large), (large, small))
    )
    return is_centred_alone or abs(first.mean - second.mean) > large.span


def _are_close(ours: NDArray[np.float32], theirs: NDArray[np.float32], within: float) -> bool:
    """Of values for each channel. Samples of other shapes may have other numbers of channels."""
    if ours.shape != theirs.shape:
        return bool(abs(ours.mean() - theirs.mean()) <= within)
    return bool(np.abs(ours - theirs).max() <= within)


def _means(preprocessor: Preprocessor) -> NDArray[np.float32]:
    if (image := preprocessor.mean_image) is None:
        return preprocessor.mean
    if pad := preprocessor.spec.pad:
        image = image[:, pad:-pad, pad:-pad]
    means: NDArray[np.float32] = image.reshape(len(preprocessor.mean), -1).mean(axis=1)
    return means


def _colours(train: _Input, test: _Input) -> str | None:
    ours, theirs = (
        channel_order(each.owner.source) if each.blob == "data" else None for each in (train, test)
    )
    if ours and theirs:
        if ours == theirs:
            return None
        return (
            f"colour order: one is {ours.upper()} and the other {theirs.upper()}; give both the "
            "same channel_order"
        )
    # An array does not say. But few data sets are as red as they are blue.
    first, second = _tint(train), _tint(test)
    if first * second < 0 and abs(first + second) < max(abs(first), abs(second)) / 2:
        return (
            f'colour order, it seems: the first and third channels of "{train.blob}" are swapped; '
            "store both alike, or set channel_order, which for image files is bgr by default"
        )
    return None


def _tint(each: _Input) -> float:
    """The first channel less the third, over the values' spread. It is 0 if it may be chance."""
    tints = each.seen.tints.get(each.blob)
    if tints is None or len(tints) < _ENOUGH_SAMPLES:
        return 0
    mean, spread = float(tints.mean()), each.seen.stored[each.blob].spread
    is_certain = abs(mean) > max(3 * tints.std(ddof=1) / math.sqrt(len(tints)), _TOLERANCE * spread)
    return mean / spread if is_certain and spread else 0


def _zoom(train: _Input, test: _Input) -> str | None:
    """A crop of a large photo is a small part of it, unless the photo is resized first."""
    ours, theirs = train.preprocessor, test.preprocessor
    are_images = train.blob == test.blob == "data" and all(
        len(each.stored_shape) == 3 for each in (ours, theirs)
    )
    if not are_images or not (ours.resizes or theirs.resizes):
        return None
    sides, factor, fix = [min(each.resized_shape[1:]) for each in (ours, theirs)], 1.5, "a resize"
    if ours.resizes and theirs.resizes:
        # Testing on somewhat larger images is a common trick, and a random box has any scale.
        if ours.random_box or ours.shapes != theirs.shapes:
            return None
        factor, fix = 2, "the same resize"
    if max(sides) < factor * min(sides):
        return None
    return (
        f"resize: before any crop, an image's shorter side is {sides[0]} pixels in one and "
        f"{sides[1]} in the other; give both {fix}"
    )
