"""A net that takes images and gives each class's score."""

from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import ArrayLike

from grouphead.errors import InputError
from grouphead.pycaffe.io import Transformer, images
from grouphead.pycaffe.net import Net
from grouphead.spec.files import StrPath


class Classifier(Net):
    """Images are resized to `image_dims`, by default the input's own size, and cropped to it.

    The other options are those of `io.Transformer`.
    """

    def __init__(
        self,
        model_file: StrPath,
        pretrained_file: StrPath,
        image_dims: images.Size | None = None,
        mean: ArrayLike | None = None,
        input_scale: float | None = None,
        raw_scale: float | None = None,
        channel_swap: Sequence[int] | None = None,
    ) -> None:
        super().__init__(model_file, "test", weights=pretrained_file)
        self.transformer = input_transformer(
            self, model_file, mean, input_scale, raw_scale, channel_swap
        )
        self.crop_dims = np.array(self.blobs[self.inputs[0]].shape[2:])
        self.image_dims = self.crop_dims if image_dims is None else image_dims

    def predict(self, inputs: Iterable[ArrayLike], oversample: bool = True) -> images.Pixels:
        """A row for each image: the mean over its ten crops, or the centre crop's result."""
        resized = [images.resize_image(image, self.image_dims) for image in inputs]
        crops = (
            list(images.oversample(resized, self.crop_dims))
            if oversample
            else [images.crop(image, self.crop_dims, 0.5, 0.5) for image in resized]
        )
        name = self.inputs[0]
        batch = np.array([self.transformer.preprocess(name, each) for each in crops])
        scores: images.Pixels = self.forward_all(None, **{name: batch})[self.outputs[0]]
        return scores.reshape(len(resized), 10, -1).mean(axis=1) if oversample else scores


def input_transformer(
    net: Net,
    model_file: StrPath,
    mean: ArrayLike | None,
    input_scale: float | None,
    raw_scale: float | None,
    channel_swap: Sequence[int] | None,
) -> Transformer:
    if len(net.inputs) != 1 or len(net.blobs[net.inputs[0]].shape) != 4:
        raise InputError(
            f'"{model_file}" does not have a single input of four axes; give the deploy '
            "version of a net that takes images"
        )
    name, shape = net.inputs[0], net.blobs[net.inputs[0]].shape
    transformer = Transformer({name: shape})
    transformer.set_transpose(name, (2, 0, 1))
    if channel_swap is not None:
        transformer.set_channel_swap(name, channel_swap)
    if raw_scale is not None:
        transformer.set_raw_scale(name, raw_scale)
    if mean is not None:
        transformer.set_mean(name, mean)
    if input_scale is not None:
        transformer.set_input_scale(name, input_scale)
    return transformer
