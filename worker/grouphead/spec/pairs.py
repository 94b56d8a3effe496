"""A list of images with a mask for each, as the forks' data layers describe it."""

from typing import Literal

from grouphead.spec.data import ImageListSource


class ImagePairsSource(ImageListSource):
    """It is never written in a job. Its transform only resizes and normalises.

    After that resizing comes a scaling by one of `scale_factors`, and then `crop` and `mirror`.
    With `pads`, an image that is smaller than `crop` is padded with the mean, and its mask with
    `ignore_label`. Without `centres`, the crop is random in the test phase too.

    `labels` says what follows each image's path: a file of classes or of edges, one class for all
    pixels, or nothing. A mask is `mask_divisor` times smaller than its image. If it `gives_sizes`,
    the blob `data_dim` has each image's stored height and width, up to those of the sample.
    """

    format: Literal["image_pairs"]  # type: ignore[assignment]
    labels: Literal["classes", "edges", "number", "none"] = "classes"
    mask_divisor: int = 1
    scale_factors: tuple[float, ...] = ()
    crop: tuple[int, int] | None = None
    pads: bool = False
    centres: bool = False
    gives_sizes: bool = False
    mirror: bool = False
    ignore_label: int = 255
