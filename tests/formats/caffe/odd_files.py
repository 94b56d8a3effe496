"""Runs the odd nets and solvers of `odd_files.jsonl`, under Grouphead or under BVLC Caffe.

To add one, write a line with its "net" or "solver", and run this file with Caffe's Python, from an
empty folder. That records the "result" of every line again.
"""

import json
from pathlib import Path

import numpy as np
from PIL import Image

CASES = Path(__file__).resolve().with_name("odd_files.jsonl")

_TRAINED = """net_param {
  layer { name: "in" type: "Input" top: "a" top: "b"
          input_param { shape { dim: 4 dim: 3 } shape { dim: 4 } } }
  layer { name: "fc" type: "InnerProduct" bottom: "a" top: "fc"
          inner_product_param { num_output: 2 } }
  layer { name: "loss" type: "SoftmaxWithLoss" bottom: "fc" bottom: "b" top: "loss" }
} solver_mode: CPU snapshot_prefix: "snap" """


def cases():
    return [json.loads(line) for line in CASES.read_text(encoding="utf-8").splitlines()]


def result(caffe, case):
    """For each output, or each trained parameter: its shape, and some sums over its values."""
    for name, text in case.get("files", {}).items():
        Path(name).write_text(text)
    for name, mode in case.get("images", {}).items():
        values = (np.arange(9 * 12 * 4) ** 3 % 251).astype(np.uint8).reshape(9, 12, 4)
        image = Image.fromarray(values)
        (image.convert("RGB").convert("P", dither=0) if mode == "P" else image.convert(mode)).save(
            name
        )
    text = case["net"] if "net" in case else _TRAINED + case["solver"]
    Path("case.prototxt").write_text(text, encoding="utf-8")
    if "net" in case:
        net = _filled(caffe.Net("case.prototxt", caffe.TEST), "blobs" in text)
        net._forward(0, len(net.layers) - 1)
        blobs = [net._blobs[index] for index in net._outputs]
    else:
        solver = caffe.get_solver("case.prototxt")
        _filled(solver.net, False)
        solver.step(4)
        blobs = solver.net.params["fc"]
    return [[list(blob.data.shape), _sums(blob.data)] for blob in blobs]


def _wave(shape, shift):
    return np.sin(1.7 * np.arange(int(np.prod(shape))) + shift).reshape(shape)


def _filled(net, keeps_weights):
    for place, index in enumerate(net._inputs):
        data = net._blobs[index].data
        is_label = place and data.ndim <= 2
        labels = np.arange(data.size).reshape(data.shape) % 2
        data[...] = labels if is_label else _wave(data.shape, place)
    for layer in [] if keeps_weights else net.layers:
        for place, blob in enumerate(layer.blobs):
            blob.data[...] = _wave(blob.data.shape, place) + 1.1
    return net


def _sums(data):
    values = data.ravel().astype(float)
    weights = [np.ones(values.size), np.cos(np.arange(values.size)), np.sign(values)]
    return [float(f"{values @ each:.7g}") for each in weights]


if __name__ == "__main__":
    import caffe

    lines = [json.dumps(dict(case, result=result(caffe, case))) for case in cases()]
    CASES.write_text("\n".join(lines) + "\n", encoding="utf-8")
