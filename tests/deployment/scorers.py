"""Output folders whose nets have weights that were set by hand, so their answers are plain."""

import json

import numpy as np
from PIL import Image

import grouphead
from grouphead.formats.job_files import dump_job
from grouphead.formats.weights import write_weights

COLOURS = {"blue": (0, 0, 200), "green": (0, 200, 0), "red": (200, 0, 0)}

_JUDGES = [
    {"name": "loss", "type": "SoftmaxWithLoss", "bottom": ["scores", "label"]},
    {"name": "accuracy", "type": "Accuracy", "bottom": ["scores", "label"], "phase": "test"},
]
_BY_CHANNEL = {"name": "scores", "type": "Convolution", "num_output": 3, "kernel_size": 1}
SEGMENTER = [_BY_CHANNEL | {"bottom": "data"}, *_JUDGES]
CLASSIFIER = [{"name": "mean", "type": "Pooling", "pool": "AVE", "global_pooling": True}]
CLASSIFIER += [_BY_CHANNEL, *_JUDGES]
WEIGHTS = {"scores": [np.eye(3, dtype="f").reshape(3, 3, 1, 1), np.zeros(3, "f")]}
"""The score of class i is channel i, and images are read as BGR."""


def save(path, pixels):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.asarray(pixels, np.uint8)).save(path)
    return path


def paint(folder, files):
    """Plain images, by their paths: each of a colour's name, or of an RGB triple."""
    for name, colour in files.items():
        save(folder / name, np.full((4, 4, 3), COLOURS.get(colour, colour)))
    return folder


def job_file(folder, layers, data, **fields):
    solver = {"base_lr": 0, "max_iter": 1} | fields.pop("solver", {})
    job = {"net": layers, "data": data, "batch_size": 2, "solver": solver} | fields
    (folder / "source.yaml").write_text(json.dumps(job))
    return folder / "source.yaml"


def run_of(folder, layers, data, weights=WEIGHTS, **fields):
    job = grouphead.load_job(job_file(folder, layers, data, **fields))
    (folder / "run").mkdir()
    (folder / "run/job.yaml").write_text(dump_job(job.with_shards_settled()))
    write_weights(folder / "run/weights.safetensors", weights)
    return folder / "run"


def photos(folder, names=tuple(COLOURS)):
    """Training data with two images of each class."""
    files = {f"{name}/{n}.png": c for name, c in zip(names, COLOURS, strict=True) for n in (0, 1)}
    paint(folder / "photos", files)
    return {"format": "image_folder", "path": "photos", "transform": {"scale": 0.01}}
