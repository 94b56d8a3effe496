"""Writes torchvision.npz, under a Python that has torchvision.

For each case it holds the checksum of every image that torchvision can make of `picture`. It also
has the mean boxes of erasing and cutmix, and PyTorch's losses for mixed targets.
"""

import zlib
from pathlib import Path

import numpy as np
from PIL import Image

RECORDED = Path(__file__).with_name("torchvision.npz")

_WARP = {"degrees": [25, 25], "scale": [0.8, 0.8], "shear": [10, 10]}
_SMOOTH = {"interpolation": "bilinear", "fill": 90}
_FACTORS = {"brightness": [1.3] * 2, "contrast": [0.6] * 2, "saturation": [1.7] * 2}

CASES = {
    "flip": ("vertical_flip", {}),
    "rotation": ("rotation", {"degrees": [20, 20]}),
    "smooth rotation": ("rotation", {"degrees": [-70, -70]} | _SMOOTH),
    "affine": ("affine", _WARP | {"translate": [0.05, 0.1]}),
    "smooth affine": ("affine", _WARP | _SMOOTH),
    "jitter": ("color_jitter", _FACTORS | {"hue": [-0.2, -0.2]}),
    "rand_augment": ("rand_augment", {"num_ops": 1}),
    "strong rand_augment": ("rand_augment", {"num_ops": 1, "magnitude": 26}),
    "trivial_augment": ("trivial_augment", {}),
}

MIXED = {
    "scores": np.random.RandomState(0).randn(4, 3).astype(np.float32),
    "labels": np.array([0, 2, 2, 1]),
    "share": 0.3,
    "cases": {
        "plain": {},
        "smoothed": {"label_smoothing": 0.1},
        "weighted": {"label_smoothing": 0.2, "class_weight": [0.5, 1, 3]},
    },
}


def picture(channels):
    """Channels first, in RGB. It lacks black and white, and has enough pixels to be equalised."""
    return np.random.RandomState(0).randint(20, 200, (channels, 21, 34)).astype(np.uint8)


def checksum(image):
    return zlib.crc32(np.ascontiguousarray(image, np.uint8).tobytes())


def every_image():
    from torchvision import transforms

    kinds = {
        "vertical_flip": transforms.RandomVerticalFlip,
        "rotation": transforms.RandomRotation,
        "affine": transforms.RandomAffine,
        "color_jitter": transforms.ColorJitter,
        "rand_augment": transforms.RandAugment,
        "trivial_augment": transforms.TrivialAugmentWide,
    }
    found = {}
    for case, (name, settings) in CASES.items():
        if method := settings.get("interpolation"):
            settings = settings | {"interpolation": transforms.InterpolationMode(method)}
        transform = kinds[name](**settings)
        for channels in (1, 3):
            image = Image.fromarray(picture(channels).transpose(1, 2, 0).squeeze())
            count = 12000 if name == "trivial_augment" else 600
            made = (np.atleast_3d(transform(image)).transpose(2, 0, 1) for _ in range(count))
            found[f"{case}, {channels}"] = np.unique([*map(checksum, made)]).astype(np.uint32)
    return found


def mean_boxes():
    import torch
    from torchvision.transforms import v2

    images, erased, pasted = [torch.zeros(2, 3, 12, 40)], [], []
    erasing, cutmix = v2.RandomErasing(), v2.CutMix(alpha=0.5)
    for _ in range(20000):
        box = erasing.make_params(images)
        is_erased = box["v"] is not None and float(torch.rand(1)) < erasing.p
        edges = [box["i"], box["j"], box["i"] + box["h"], box["j"] + box["w"]]
        erased.append(np.multiply(edges, is_erased))
        box = cutmix.make_params(images)
        left, top, right, bottom = box["box"]
        pasted.append([1 - box["lam_adjusted"], top, left, bottom, right])
    return {"erased": np.mean(erased, axis=0), "pasted": np.mean(pasted, axis=0)}


def mixed_losses():
    import torch

    found, own = {}, torch.eye(3)[MIXED["labels"]]
    targets = own.lerp(own.roll(-1, 0), MIXED["share"])
    for case, options in MIXED["cases"].items():
        scores = torch.tensor(MIXED["scores"], requires_grad=True)
        weight = torch.tensor(options["class_weight"]) if "class_weight" in options else None
        loss = torch.nn.functional.cross_entropy(
            scores, targets, weight, label_smoothing=options.get("label_smoothing", 0)
        )
        loss.backward()
        found |= {f"loss, {case}": loss.detach(), f"gradient, {case}": scores.grad.sum(0)}
    return found


if __name__ == "__main__":
    import torch

    torch.manual_seed(0)
    np.savez_compressed(RECORDED, **every_image(), **mean_boxes(), **mixed_losses())
