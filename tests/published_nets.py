"""Checks published Caffe nets: python -m tests.published_nets TABLE FOLDER [MODEL...]

TABLE has the tab-separated columns model, kind (deploy or train), repository and path. Each net is
FOLDER/repository/path, with its Python layers, ported to Python 3, somewhere in FOLDER/repository.

A deploy net must give finite outputs that depend on its input. A train net must take steps with a
finite loss, in which its first and last learned layers change. Nets get random weights, and only
their data layers are changed: to small batches of made-up samples. Each row runs in a new process.
"""

import argparse
import csv
import importlib
import multiprocessing
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
from PIL import Image

import grouphead
from grouphead.data.sources.databases import create_database
from grouphead.formats.caffe import messages
from grouphead.formats.net_files import load_net
from grouphead.spec.job import JobSpec
from tests.data.files import datum, encoded, pixels, write_lmdb

_FORKS = {"HED": "hed"}
_IMAGE_SIZES = {"SegNet": (360, 480), "CenterLoss": (112, 96), "SphereFace": (112, 96)}
_SAMPLES, _STEPS = 4, 2


def check(row, folder, device):
    """What was seen. It raises if that is not enough."""
    root = folder / row["repository"]
    net = load_net({"path": root / row["path"], "fork": _FORKS.get(row["model"])})
    modules = {each.options["module"] for each in net.layers if each.type == "Python"}
    homes = {
        str(file.parents[module.count(".")])
        for module in modules
        for file in root.glob(f"*/**/{module.replace('.', '/')}.py")
    }
    sys.path[:0] = homes
    net = net.model_copy(update={"default_filler": "xavier"})
    if row["kind"] == "deploy":
        return _forward(net, device)
    with tempfile.TemporaryDirectory() as scratch:
        return _train(net, Path(scratch), _IMAGE_SIZES.get(row["model"], (64, 96)), device)


def _forward(spec, device):
    net, results = grouphead.Net(spec, device=device, phase="test", keep=()), []
    for layer in spec.layers:
        if layer.type == "BatchNorm":
            _, variance, count = net.params[layer.name]
            variance.data[...], count.data[...] = 1, 1
        elif layer.type == "BN" and len(blobs := net.params[layer.name]) == 4:
            blobs[3].data[...] = 1
    for seed in range(2):
        shape = net.blobs["data"].shape
        inputs = {"data": np.random.default_rng(seed).normal(size=shape)}
        inputs |= {"im_info": [[*shape[2:], 1]]} if "im_info" in net.inputs else {}
        results.append({name: np.array(each) for name, each in net.forward(inputs).items()})
        assert all(np.isfinite(each).all() for each in results[-1].values()), "not finite"
    first, second = results
    assert any(not np.array_equal(first[name], second[name]) for name in first), "constant outputs"
    return ", ".join(f"{name} {'x'.join(map(str, each.shape))}" for name, each in first.items())


def _train(spec, folder, size, device):
    for index in range(_SAMPLES):
        Image.fromarray(pixels(*size, 3, seed=index)).save(folder / f"{index}.png")
    layers = tuple(_with_made_up_data(each, folder, size) for each in spec.layers)
    job = JobSpec(
        net=spec.model_copy(update={"layers": layers}),
        solver={"base_lr": 1e-3, "max_iter": _STEPS, "clip_gradients": 10},
        batch_size=next((n.options["batch_size"] for n in layers if "batch_size" in n.options), 1),
    )
    if takes_regions := layers[0].options.get("layer") == "RoIDataLayer":
        settings = importlib.import_module("fast_rcnn.config").cfg.TRAIN
        settings.HAS_RPN, settings.IMS_PER_BATCH, settings.SCALES = True, 1, (320,)
    solver = grouphead.Solver(job.with_batch_settled(), device=device, keep=())
    if takes_regions:
        _give_regions(solver.net.layers[0], folder, size)
    learned = [
        solver.net.params[each.name][0]
        for each in layers
        if each.type in ("Convolution", "InnerProduct")
        and (not each.param or each.param[0].lr_mult != 0)
    ]
    before = [(blob, blob.data.copy()) for blob in (learned[0], learned[-1])]
    losses = [solver.step()["loss"] for _ in range(_STEPS)]
    assert all(not np.array_equal(blob.data, old) for blob, old in before), "weights stood still"
    return "loss " + ", ".join(f"{loss:.4g}" for loss in losses)


def _with_made_up_data(layer, folder, size):
    if "source" not in layer.options:
        return layer
    source = Path(tempfile.mkdtemp(dir=folder), "source")
    options = {"source": str(source), "batch_size": min(layer.options["batch_size"], 2)}
    if layer.type == "Data":
        _write_leveldb(source, [datum(pixels(2, 28, 28, seed=n), n % 2) for n in range(_SAMPLES)])
    elif layer.type == "AnnotatedData":
        write_lmdb(source, [_annotated(size, index) for index in range(_SAMPLES)])
        labels = source.with_name("labels.prototxt")
        labels.write_text("".join(f'item {{ name: "{n}" label: {n} }}\n' for n in range(21)))
        options["label_map_file"] = str(labels)
    else:
        top = {"ImageData": None, "ImageLabelmapData": 256}.get(layer.type, 11)
        for index in range(_SAMPLES if top else 0):
            mask = np.uint8(np.int32(pixels(*size, seed=index)) % top)
            Image.fromarray(mask).save(folder / f"mask{index}.png")
        labels = [f"{folder}/mask{n}.png" if top else n for n in range(_SAMPLES)]
        source.write_text("".join(f"{folder}/{n}.png {each}\n" for n, each in enumerate(labels)))
        options |= {"root_folder": "", "new_height": 0, "new_width": 0}
    return layer.model_copy(update={"options": layer.options | options})


def _write_leveldb(path, records):
    with create_database(path, "leveldb") as put:
        for index, record in enumerate(records):
            put(b"%08d" % index, record)


def _annotated(size, index):
    box = {"xmin": 0.1 * index, "ymin": 0.2, "xmax": 0.7, "ymax": 0.9}
    return messages.AnnotatedDatum(
        datum={"data": encoded(pixels(*size, 3, seed=index)), "encoded": True},
        type="BBOX",
        annotation_group=[{"group_label": index + 1, "annotation": [{"bbox": box}]}],
    ).SerializeToString()


def _give_regions(layer, folder, size):
    """What py-faster-rcnn's training script does for its data layer."""
    entry = {"flipped": False, "height": size[0], "width": size[1], "gt_classes": np.array([3])}
    boxes = np.array([[20, 10, 60, 50]])
    layer.set_roidb(
        [entry | {"image": f"{folder}/{n}.png", "boxes": boxes} for n in range(_SAMPLES)]
    )


def _outcome(*arguments):
    try:
        return "ok", check(*arguments)
    except Exception as error:
        return "FAILED", f"{type(error).__name__}: {error}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("models", nargs="*")
    parser.add_argument("--device", default="cpu")
    given = parser.parse_args()
    with given.table.open(newline="") as file:
        rows = list(csv.DictReader(file, delimiter="\t"))
    if unknown := set(given.models) - {row["model"] for row in rows}:
        parser.error(f"the table has no {', '.join(sorted(unknown))}")
    failures = 0
    for row in (each for each in rows if each["model"] in (given.models or [each["model"]])):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            verdict, seen = pool.submit(_outcome, row, given.folder, given.device).result()
        print(verdict, row["model"], row["kind"], seen, sep="\t", flush=True)
        failures += verdict != "ok"
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
