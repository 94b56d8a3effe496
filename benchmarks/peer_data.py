"""A job's samples for PyTorch, on the device: words, or bytes with their channels last."""

import json
import os
import random
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset, RandomSampler

from benchmarks.sizes import changing_images

Batch = tuple[torch.Tensor, torch.Tensor]

_MOST_LOADERS = 16


def batches(job: Path, size: int, device: str) -> Callable[[], Batch]:
    train = json.loads(job.read_text()).get("data", {}).get("train")
    if train is None:
        samples = changing_images()
        return lambda: _on_device(*next(samples), device)
    if train["format"] == "image_folder":
        return _from_photos(Photos(Path(train["path"]), train["transform"]), size, device)
    with np.load(job.with_name(train["path"])) as data:
        inputs, labels = _on_device(data["data"], data["label"], device)

    def draw() -> Batch:
        chosen = torch.randint(len(labels), (size,), device=device)
        return inputs[chosen], labels[chosen]

    return draw


def _on_device(inputs: np.ndarray, labels: np.ndarray, device: str) -> Batch:
    if inputs.ndim == 4:
        inputs = np.ascontiguousarray(inputs.transpose(0, 2, 3, 1))
    return torch.tensor(inputs, device=device), torch.tensor(labels, device=device)


class Photos(Dataset):
    """Does with Pillow what torchvision's Resize, RandomCrop and RandomHorizontalFlip do."""

    def __init__(self, folder: Path, transform: dict[str, int]) -> None:
        classes = enumerate(sorted(folder.iterdir()))
        self._files = [(path, label) for label, each in classes for path in sorted(each.iterdir())]
        self._shorter_side, self._crop = transform["resize"], transform["crop_size"]

    def __len__(self) -> int:
        return len(self._files)

    def __getitem__(self, index: int) -> tuple[np.ndarray, int]:
        path, label = self._files[index]
        with Image.open(path) as file:
            image = file.convert("RGB")
        width, height = (side * self._shorter_side // min(image.size) for side in image.size)
        left, top = (random.randint(0, side - self._crop) for side in (width, height))
        image = image.resize((width, height), Image.Resampling.BILINEAR)
        image = image.crop((left, top, left + self._crop, top + self._crop))
        if random.random() < 0.5:
            image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
        return np.array(image), label


def _from_photos(photos: Photos, size: int, device: str) -> Callable[[], Batch]:
    """One endless epoch, so that the loaders never drain and start again."""
    loader = DataLoader(
        photos,
        size,
        sampler=RandomSampler(photos, replacement=True, num_samples=1 << 30),
        num_workers=min(len(os.sched_getaffinity(0)), _MOST_LOADERS),
        pin_memory=device != "cpu",
    )
    loaded = iter(loader)

    def draw() -> Batch:
        images, labels = next(loaded)
        return images.to(device, non_blocking=True), labels.to(device, non_blocking=True)

    return draw
