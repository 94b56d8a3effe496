"""A net that scores windows of images, as R-CNN does."""

import importlib
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from grouphead.errors import InputError
from grouphead.pycaffe.classifier import input_transformer
from grouphead.pycaffe.io import images
from grouphead.pycaffe.net import Net
from grouphead.spec.files import StrPath


class Detector(Net):
    """A window is (top, left, bottom, right), and is warped to the size of the net's input.

    With `context_pad`, so many pixels at each edge of that input show what lies around the window.
    The other options are those of `io.Transformer`.
    """

    def __init__(
        self,
        model_file: StrPath,
        pretrained_file: StrPath,
        mean: ArrayLike | None = None,
        input_scale: float | None = None,
        raw_scale: float | None = None,
        channel_swap: Sequence[int] | None = None,
        context_pad: int | None = None,
    ) -> None:
        super().__init__(model_file, "test", weights=pretrained_file)
        self.transformer = input_transformer(
            self, model_file, mean, input_scale, raw_scale, channel_swap
        )
        self.configure_crop(context_pad)

    def configure_crop(self, context_pad: int | None) -> None:
        name = self.inputs[0]
        channels, height, width = self.blobs[name].shape[1:]
        if context_pad and not (height == width and 0 < 2 * context_pad < width):
            raise InputError(
                f"context_pad {context_pad} needs a square input that is over twice as wide, but "
                f"the net's is {height} x {width}"
            )
        self.context_pad, self.crop_dims = context_pad, np.array([height, width, channels])
        # Beyond an image's edge lies the colour that preprocessing turns into zero.
        blank = self.transformer.deprocess(name, np.zeros((channels, height, width)))
        self.crop_mean = blank.reshape(self.crop_dims)

    def detect_windows(
        self, images_windows: Iterable[tuple[StrPath, Iterable[ArrayLike]]]
    ) -> list[dict[str, Any]]:
        """For each window, its `filename`, the `window` and the net's `prediction`."""
        name, found, batch = self.inputs[0], [], []
        for filename, windows in images_windows:
            image = images.load_image(filename)
            for window in windows:
                batch.append(self.transformer.preprocess(name, self.crop(image, window)))
                found.append({"filename": filename, "window": window})
        scores = self.forward_all(None, **{name: np.array(batch)})[self.outputs[0]] if batch else ()
        return [each | {"prediction": row} for each, row in zip(found, scores, strict=True)]

    def detect_selective_search(self, image_fnames: Iterable[StrPath]) -> list[dict[str, Any]]:
        """As in Caffe, the windows come from a package that needs MATLAB."""
        search = importlib.import_module("selective_search_ijcv_with_python")
        paths = [str(Path(each).absolute()) for each in image_fnames]
        windows = search.get_windows(paths, cmd="selective_search_rcnn")
        return self.detect_windows(zip(paths, windows, strict=True))

    def crop(self, im: images.Pixels, window: ArrayLike) -> images.Pixels:
        first, last = np.asarray(window).reshape(2, 2)
        if not self.context_pad:
            return _between(im, first, last)
        side = int(self.crop_dims[0])
        half = (last - first + 1) / 2
        reach = half * side / (side - 2 * self.context_pad)
        first, last = np.round(first + half - reach), np.round(first + half + reach)
        zoom = side / (last - first + 1)
        start = np.round(np.maximum(-first, 0) * zoom).astype(int)
        first, last = np.clip([first, last], 0, im.shape[:2])
        size = np.minimum(np.round((last - first + 1) * zoom).astype(int), side - start)
        canvas: images.Pixels = self.crop_mean.copy()
        _between(canvas, start, start + size)[...] = images.resize_image(
            _between(im, first, last), size.tolist()
        )
        return canvas


def _between(image: images.Pixels, first: Any, last: Any) -> images.Pixels:
    part = image[int(first[0]) : int(last[0]), int(first[1]) : int(last[1])]
    if not part.size:
        raise InputError(
            f"the window from {first} to {last} has no pixel of its image; give it as top, left, "
            "bottom and right"
        )
    return part
