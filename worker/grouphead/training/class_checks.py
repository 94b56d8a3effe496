"""Whether the labels of the training data, the test data and the net mean the same classes.

Each function gives the text of its notices. None reads a sample.
"""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from grouphead.data.summary import counted, some_names
from grouphead.errors import InputError
from grouphead.ir.shapes import Shape
from grouphead.ir.wiring import Value
from grouphead.layers.classification import Labelled
from grouphead.training.data_fit import NetSource

_MANY_CLASSES = 20
_PART_NAME = re.compile(r"(train|test)(ing)?|val(id(ation)?)?|dev|eval", re.IGNORECASE)
_LABELS_COUNTED = 2**22
_UNSEEN_FACTOR = 4
"""A few samples may miss the last classes, but hardly three in four."""


def labels_of(each: NetSource) -> tuple[str | None, int | None]:
    """The blob that may hold class numbers, and the number that is no class."""
    for node in each.classifiers:
        assert isinstance(node.layer, Labelled)
        return each.data.blobs[node.bottoms[1]], node.layer.ignore_label
    labels = {value for value, blob in each.data.blobs.items() if blob == "label"}
    has_python_loss = any(
        (n.is_python or n.is_traced) and labels & {*n.bottoms} for n in each.graph.nodes
    )
    return ("label" if each.source.class_names or has_python_loss else None), None


def class_faults(each: NetSource, shapes: Mapping[Value, Shape]) -> Iterator[str]:
    """Of training data whose classes have names. `shapes` are those of the built net."""
    if not (names := each.source.class_names) or "label" not in each.read_blobs.values():
        return
    yield from _odd_names(each, names)
    seen, is_all = _count_labels(each)
    empty = [name for label, name in enumerate(names) if label not in seen]
    if each.classifiers and seen and is_all and empty:
        yield (
            f"{each.name} has no sample of {counted(len(empty), 'class')} "
            f"({some_names(empty)}), which the net therefore cannot learn; add samples, or "
            "remove the class"
        )
    told = set()
    for node in each.classifiers:
        assert isinstance(node.layer, Labelled)
        outputs = node.layer.classes([shapes[bottom] for bottom in node.bottoms[:2]])
        if outputs > len(names) and (scores := node.bottoms[0]) not in told:
            told.add(scores)
            yield (
                f'"{scores.name}" has {outputs:,} outputs, but {each.name} has only '
                f"{counted(len(names), 'class')} ({some_names(names)}); set num_output to "
                f"{len(names)}, or add the classes that are missing"
            )


def untested_classes(test: NetSource) -> Iterator[str]:
    """Of the test side of a split."""
    names, (seen, is_all) = test.source.class_names, _count_labels(test)
    if not (names and test.classifiers and seen and is_all):
        return
    present = np.unique(test.source.whole.known_labels("label")).tolist()
    if lacking := [name for i, name in enumerate(names) if i not in seen and i in present]:
        yield (
            f"the split holds out no sample of {counted(len(lacking), 'class')} "
            f"({some_names(lacking)}), which the test results therefore leave out; add samples, "
            "or raise the split"
        )


def unfitted_head(
    each: NetSource, shapes: Mapping[Value, Shape], sampled: NDArray[Any]
) -> Iterator[str]:
    """Labels with no names do not resize a pretrained model's head. `sampled` are a few of them."""
    model = each.graph.spec.made_from
    if not (model and model.head) or model.task == "language" or each.source.class_names:
        return
    seen, is_all = _count_labels(each)
    labels = sampled[np.isfinite(sampled) & (sampled != labels_of(each)[1])]
    most = int(max([*seen, labels.max(initial=-1)]))
    for node in each.classifiers[:1]:
        assert isinstance(node.layer, Labelled)
        outputs = node.layer.classes([shapes[bottom] for bottom in node.bottoms[:2]])
        if most >= 0 and outputs > (most + 1) * (1 if is_all else _UNSEEN_FACTOR):
            yield (
                f"the model has scores for {outputs:,} classes, but the labels "
                f"{'of' if is_all else 'read from'} {each.name} go only up to {most}; set "
                "net.classes to the number of your classes"
            )


def class_differences(train: NetSource, test: NetSource) -> Iterator[str]:
    ours, theirs = train.source.class_names, test.source.class_names
    if ours and theirs:
        for label, (first, second) in enumerate(zip(ours, theirs, strict=False)):
            if first != second and (second in ours or first in theirs):
                yield (
                    f'label {label} is "{first}" in {train.name}, but "{second}" in '
                    f"{test.name}; give both the same classes"
                )
                return
    elif ours:
        yield from _renumbered(train, ours, test)
    elif theirs:
        yield from list(_renumbered(test, theirs, train)) or _too_few_names(train, test, theirs)
    elif train.classifiers and test.classifiers:
        yield from _untrained_labels(train, test)


def _count_labels(each: NetSource) -> tuple[Counter[int], bool]:
    """How often each class occurs in the labels that are quick to read, and whether that is all."""
    blob, ignored = labels_of(each)
    try:
        known = each.source.known_labels(blob) if blob else np.empty(0)
    except InputError:
        return Counter(), False  # A bad sample stops nothing before its turn.
    known = known[: _LABELS_COUNTED // max(known[:1].size, 1)]
    pairs = zip(*np.unique(known, return_counts=True), strict=True)
    counts = {int(x): int(count) for x, count in pairs if float(x).is_integer() and x != ignored}
    return Counter(counts), len(known) == len(each.source)


def _odd_names(each: NetSource, names: Sequence[str]) -> Iterator[str]:
    if _MANY_CLASSES < len(names) == len(each.source):
        yield (
            f'each image in {each.name} has a class of its own, such as "{names[0]}"; check that '
            "those are its labels"
        )
    if len(names) > 1 and all(map(_PART_NAME.fullmatch, names)):
        yield (
            f"the classes of {each.name} ({some_names(names)}) seem to be the parts of a data set; "
            "give data.train and data.test each its own folder, with the classes' folders in it"
        )
    spellings: dict[str, str] = {}
    for name in names:
        loosely = re.sub(r"[\s_]|\.$", "", unicodedata.normalize("NFKC", name).casefold())
        # Letters are classes in both cases, and 1_11 is not 11_1.
        is_word = sum(map(str.isalpha, name)) > 1
        if is_word and (other := spellings.setdefault(loosely, name)) != name:
            yield f'in {each.name}, "{other}" and "{name}" are two classes; spell each one alike'
            return


def _renumbered(named: NetSource, names: Sequence[str], other: NetSource) -> Iterator[str]:
    """Names that are numerals get labels as any names do, and stored jobs rely on that.

    `other` has numbers, which may have been made in the same way, so nothing is refused.
    """
    if not all(re.fullmatch(r"\d{1,9}", name) for name in names):
        return
    numbers, (seen, _) = list(map(int, names)), _count_labels(other)
    moved = [label for label, number in enumerate(numbers) if label != number]
    # Folders that count from 1 suit labels that count from 0.
    is_ranked = numbers == sorted(numbers) and max(seen, default=0) < len(numbers)
    if not moved or (is_ranked and not seen.keys() <= set(numbers)):
        return
    yield (
        f'in {named.name}, class "{names[moved[0]]}" gets label {moved[0]}, its place among the '
        f"names ({some_names(names)}), but {other.name} keeps the numbers that it has, so the two "
        f"seem to disagree; set classes in {named.name} to the name of each label, from 0 up"
    )


def _too_few_names(train: NetSource, test: NetSource, names: Sequence[str]) -> Iterator[str]:
    if (most := max(_count_labels(train)[0], default=0)) >= len(names):
        yield (
            f"{train.name} has labels up to {most}, but {test.name} numbers its "
            f"{counted(len(names), 'class')} ({some_names(names)}) afresh from 0; set classes in "
            f"{test.name} to the name of each training label, from 0 up"
        )


def _untrained_labels(train: NetSource, test: NetSource) -> Iterator[str]:
    (ours, is_all), (theirs, _) = _count_labels(train), _count_labels(test)
    unseen = sorted(theirs.keys() - ours.keys())
    if not (is_all and ours and unseen):
        return
    # Rare classes, such as words, are missing by chance about as often as they occur just once.
    by_chance = sum(count == 1 for count in ours.values()) / ours.total()
    if sum(theirs[label] for label in unseen) / theirs.total() <= 3 * by_chance:
        return
    fix = "add samples, or number the classes alike in both"
    if abs(shift := min(ours) - min(theirs)) == 1 and max(ours) - max(theirs) == shift:
        fix = (
            f"one seems to count from {min(ours)} and the other from {min(theirs)}, so renumber one"
        )
    yield (
        f"{train.name} has no sample of {counted(len(unseen), 'label')} "
        f"({some_names(list(map(str, unseen)))}) that {test.name} has; {fix}"
    )
