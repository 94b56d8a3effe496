"""A folder of images, and one with a mask for each, which gives every pixel a class."""

import functools
import itertools
import os
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from grouphead.data.images import BadImageError, read_encoded_file, stored_turn, why_unread
from grouphead.data.mask_files import MaskRule, StoredMask, UnclearMaskError, decode_mask
from grouphead.data.masks import Masks
from grouphead.data.notes import Notes
from grouphead.data.randomness import Indices, SampleKey
from grouphead.data.sources.base import DamagedImageError, LabelRule, SkippedFile, Stored, spread
from grouphead.data.sources.image_files import ImageFiles, catalogue_of_names, name_in
from grouphead.errors import InputError, Location
from grouphead.formats.image_lists import composed
from grouphead.ir.shapes import describe
from grouphead.spec.base import Origin
from grouphead.spec.data import IGNORE_LABEL, ImageMaskSource
from grouphead.spec.file_sets import find_files
from grouphead.spec.files import IMAGE_SUFFIXES

_SURVEYED = 32
_SKIP = "set on_damage: skip to leave such images out"
_PALETTES_DIFFER = (
    "numbers its palette's colours differently from another mask; list the colour of each class in "
    "mask_values"
)
_UNCLEAR_WHITE = (
    "has only 0 and 255, but {}, so 255 may be a class or the lack of one; save all masks with "
    "their labels, or set mask_values: [0, 255] or ignore_values: [255]"
)


class ImagesWithMasks(ImageFiles):
    """The catalogue also has `mask_names` and `mask_bounds`, and what a survey of the masks found:
    whether they `are_binary`, and whether they `are_wide`, with labels that no byte holds."""

    def __init__(self, catalogue: Mapping[str, NDArray[Any]], spec: ImageMaskSource, where: Origin):
        super().__init__(catalogue, spec, where)
        self._masks_named_at = where.locate("masks")
        self._mask_names = {key: catalogue[f"mask_{key}"] for key in ("names", "bounds")}
        self._seen: dict[int, NDArray[Any]] = {}
        if "are_binary" not in catalogue:
            self._catalogue = {**catalogue, **self._survey(spec)}
        self._rule = MaskRule(spec, bool(self._catalogue["are_binary"][0]))
        self.shapes["label"] = self.stored_shapes["label"] = self.stored_shapes["data"][1:]
        self.move_masks(Masks({"label": IGNORE_LABEL}, are_cut=True))

    def check_labels(self, blob: str, classes: int, ignore_label: int | None) -> None:
        for index, labels in self._seen.items() if blob == "label" else ():
            if fault := LabelRule(blob, classes, ignore_label).first_fault(labels):
                raise self._fault(index, fault[1], blob)
        super().check_labels(blob, classes, ignore_label)

    def _gather(self, indices: Indices, key: SampleKey) -> Iterator[Stored]:
        for index in indices.tolist():
            image = self._image(index, self.notes)
            labels = self._labelled(self._rule, index, self._mask(index, image, self.notes))
            labels = labels.astype(np.float32) if self._catalogue["are_wide"][0] else labels
            yield {"data": image[np.newaxis], "label": labels[np.newaxis]}

    def _excerpts(self) -> Iterator[bytes | NDArray[Any]]:
        yield from super()._excerpts()
        for index in spread(len(self), _SURVEYED):
            with suppress(InputError):
                yield read_encoded_file(name_in(self._mask_names, index))

    def _fault(self, index: int, cause: str, blob: str) -> InputError:
        if blob != "label":
            return super()._fault(index, cause, blob)
        if cause.startswith(f"has label {IGNORE_LABEL},"):
            cause = (
                f"has pixels of no class, whose label is {IGNORE_LABEL}; give ignore_label: "
                f"{IGNORE_LABEL} to the loss and to each other layer that reads the labels"
            )
        elif cause.startswith("has label"):
            cause = cause.partition(";")[0] + (
                "; change num_output, or list the value that stands for each class in mask_values"
            )
        path = name_in(self._mask_names, index)
        return InputError(f'the sample at index {index}: "{path}" {cause}', self._masks_named_at)

    def _mask(self, index: int, image: NDArray[np.uint8], notes: Notes | None) -> StoredMask:
        path, own = name_in(self._mask_names, index), self._locate(index)[0]
        doubt = functools.partial(notes.about_image, f'"{path}"') if notes else lambda _: None
        content = read_encoded_file(path, self._masks_named_at, doubt, self._made)
        try:
            mask = decode_mask(content, image.shape[1:], stored_turn(own), doubt)
        except BadImageError as error:
            cause = str(error)
        else:
            if mask.values.shape == image.shape[1:]:
                return mask
            cause = (
                f'is {describe(mask.values.shape)}, but its image "{own}" is '
                f"{describe(image.shape[1:])}; give both one size"
            )
        raise DamagedImageError(self._fault(index, cause, "label").cause, self._masks_named_at)

    def _labelled(self, rule: MaskRule, index: int, mask: StoredMask) -> NDArray[Any]:
        try:
            return rule.labels(mask)
        except UnclearMaskError as error:
            raise self._fault(index, str(error), "label") from None

    def _survey(self, spec: ImageMaskSource) -> dict[str, NDArray[Any]]:
        """One mask cannot tell whether its 255 is a class or the lack of one."""
        rules = {are_binary: MaskRule(spec, are_binary) for are_binary in (False, True)}
        is_open = not (spec.mask_values or IGNORE_LABEL in spec.ignore_values)
        white: list[int] = []
        numbered: dict[int, NDArray[Any]] = {}
        colours: dict[int, int] = {}
        for index, mask in self._some_masks():
            if is_open and mask.is_black_and_white:
                white += [index] * (mask.levels[-1] > 0)
                continue
            numbered[index] = np.unique(self._labelled(rules[False], index, mask))
            for level in mask.levels if is_open and mask.palette is not None else ():
                assert mask.palette is not None
                if colours.setdefault(level, int(mask.palette[level])) != mask.palette[level]:
                    raise self._fault(index, _PALETTES_DIFFER, "label")
        found = {label for labels in numbered.values() for label in labels.tolist()}
        if white and (found <= {0, 1} if found else len(spec.classes) > 2):
            other = "other masks have 0 and 1" if found else "there are more than two classes"
            raise self._fault(white[0], _UNCLEAR_WHITE.format(other), "label")
        are_binary = bool(white) and not found
        self._seen = numbered | {index: np.array([1 if are_binary else 255]) for index in white}
        are_wide = max([*found, len(spec.classes) - 1, len(spec.mask_values) - 1]) > 255
        return {"are_binary": np.array([are_binary]), "are_wide": np.array([are_wide])}

    def _some_masks(self) -> Iterator[tuple[int, StoredMask]]:
        """From all over the data. If those are blank, the others follow until one is not."""
        first, has_shapes = spread(len(self), _SURVEYED), False
        for count, index in enumerate(itertools.chain(first, range(len(self)))):
            if has_shapes and count >= len(first):
                return
            try:
                mask = self._mask(index, self._image(index), None)
            except DamagedImageError as error:
                if self.skips_damage:
                    continue
                error.args = (f"{error}, or {_SKIP}",)
                raise
            has_shapes |= bool(mask.values.any())
            yield index, mask


def open_image_masks(spec: ImageMaskSource, where: Origin) -> ImagesWithMasks:
    skipped: list[SkippedFile] = []
    images, masks = _listed(spec, where, skipped)
    # Two trees of folders need not be alike, as long as no name occurs twice.
    has_twins = any(len({_stem(name) for name in side}) < len(side) for side in (images, masks))

    def by_key(names: Sequence[str], folder: str, suffix: str, key: str) -> dict[str, str]:
        found: dict[str, str] = {}
        for name in names:
            stem = _stem(name).removesuffix(composed(suffix))
            stem = f"{composed(name.rpartition('/')[0])}/{stem}" if has_twins else stem
            if found.setdefault(stem, name) != name:
                raise InputError(
                    f'"{found[stem]}" and "{name}" in "{folder}" differ only in their endings, so '
                    "images and masks cannot be paired by name; remove or rename one",
                    where.locate(key),
                )
        return found

    image_of = by_key(images, spec.path, spec.image_suffix, "path")
    mask_of = by_key(masks, spec.masks, spec.mask_suffix, "masks")
    lone = [f"{spec.path}/{name}" for key, name in image_of.items() if key not in mask_of]
    if len(lone) == len(images) or (lone and spec.on_damage != "skip"):
        raise _without_masks(lone, image_of, mask_of, spec, where.locate("masks"))
    skipped += (SkippedFile(path, "an image with no mask", True) for path in lone)
    skipped += (
        SkippedFile(f"{spec.masks}/{name}", "a mask with no image", True)
        for key, name in mask_of.items()
        if key not in image_of
    )
    keys = [key for key in image_of if key in mask_of]
    catalogue = catalogue_of_names(f"{spec.path}/{image_of[key]}" for key in keys)
    of_masks = catalogue_of_names(f"{spec.masks}/{mask_of[key]}" for key in keys)
    catalogue |= {f"mask_{key}": of_masks[key] for key in ("names", "bounds")}
    source = ImagesWithMasks(catalogue, spec, where)
    source.class_names, source.skipped = spec.classes or None, skipped
    return source


def _listed(
    spec: ImageMaskSource, where: Origin, skipped: list[SkippedFile]
) -> tuple[list[str], list[str]]:
    """The images and the masks, each as seen from its folder. One folder may lie in the other."""

    def within(folder: str, other: str, key: str) -> Iterator[str]:
        inner = f"{other}/" if other.startswith(f"{folder}/") else "\0"
        for path in find_files(Path(folder), where.locate(key)):
            if str(path).startswith(inner):
                continue
            if unread := why_unread(path):
                skipped.append(unread)
            else:
                yield str(path).removeprefix(f"{folder}/")

    images = list(within(spec.path, spec.masks, "path"))
    is_shared = os.path.samefile(spec.path, spec.masks)  # noqa: PTH121
    if is_shared and not spec.mask_suffix:
        raise InputError(
            "the images and the masks are in one folder; say in mask_suffix how a mask's name "
            "ends, such as _mask",
            where.locate("masks"),
        )
    masks = images if is_shared else list(within(spec.masks, spec.path, "masks"))
    masks = [name for name in masks if _stem(name).endswith(composed(spec.mask_suffix))]
    images = sorted(set(images) - set(masks)) if is_shared else images
    for key, folder, names in (("path", spec.path, images), ("masks", spec.masks, masks)):
        if not names:
            suffix = spec.mask_suffix * (key == "masks")
            wanted = f'image whose name ends in "{suffix}"' if suffix else "images"
            raise InputError(f'"{folder}" holds no {wanted}; check {key}', where.locate(key))
    return images, masks


def _stem(name: str) -> str:
    """Some tools call the mask of a.jpg a.jpg.png."""
    stem = name.rpartition("/")[2]
    while stem.lower().endswith(IMAGE_SUFFIXES):
        stem = stem.rpartition(".")[0]
    return composed(stem)


def _without_masks(
    lone: Sequence[str],
    images: Collection[str],
    masks: Iterable[str],
    spec: ImageMaskSource,
    where: Location | None,
) -> InputError:
    first, fix = next(iter(images)), f"add it, or {_SKIP}"
    if len(lone) == len(images):
        # The shortest, since 1 begins both 1_mask and 10_mask.
        rests = (mask.removeprefix(first) for mask in masks if mask.startswith(first))
        rest = min(rests, key=len, default="")
        fix = "give each mask its image's name, or say in mask_suffix and image_suffix what differs"
        fix = f'set mask_suffix: "{rest}{spec.mask_suffix}"' if rest else fix
    count = f" ({len(lone):,} of the {len(images):,} images have none)" * (len(lone) > 1)
    return InputError(f'"{lone[0]}" has no mask in "{spec.masks}"{count}; {fix}', where)
