"""Small models in the hub's layout. record.py stored their configs, shapes and results.

Their weights follow from their keys, so none are stored. The recorder imports this too.
"""

import functools
import json
import math
import zlib
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

RECORDED = Path(__file__).with_name("recorded.npz")
STEPS, RATE, SAMPLES = 3, 0.002, 4


def generator(*words):
    return np.random.default_rng(zlib.crc32(" ".join(words).encode()))


def tensor_for(key, shape):
    if key.endswith("num_batches_tracked"):
        return np.zeros(shape, np.int64)
    noise = generator(key).uniform(-1, 1, shape).astype(np.float32)
    if len(shape) > 1:
        return noise * np.float32(math.sqrt(3 / math.prod(shape[1:])))
    return noise / 4 if key.endswith(("bias", "running_mean")) else 1 + noise / 2


def batch_for(sample, classes, step):
    """Images and their classes, or else tokens and the tokens that should follow them."""
    random = generator("batch", str(step))
    if len(sample) == 1:
        return random.integers(classes, size=(2, SAMPLES, *sample))
    images = random.normal(size=(SAMPLES, *sample)).astype(np.float32)
    return images, random.integers(classes, size=SAMPLES)


def picture():
    return generator("picture").integers(256, size=(61, 83, 3), dtype=np.uint8)


def movement(key, tensor):
    """How far a tensor is from where it began, and how far in one random direction."""
    change = np.float64(tensor) - tensor_for(key, tensor.shape)
    return np.linalg.norm(change), np.sum(
        change * generator(key, "probe").normal(size=change.shape)
    )


@functools.cache
def recorded(name):
    with np.load(RECORDED) as file:
        return json.loads(file[name].tobytes())


def recorded_names():
    with np.load(RECORDED) as file:
        return list(file)


def tensors_of(case):
    return {key: tensor_for(key, tuple(shape)) for key, shape in case["shapes"].items()}


def write_model(folder, name, tensors=None, **changes):
    """`changes` are made to config.json."""
    case = recorded(name)
    folder.mkdir(parents=True, exist_ok=True)
    for file, content in case["files"].items():
        (folder / file).write_text(json.dumps(content | (changes if file == "config.json" else {})))
    save_file(tensors_of(case) if tensors is None else tensors, folder / "model.safetensors")
    return folder
