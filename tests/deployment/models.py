"""Models on disk, and other programs that run exported ones."""

import json

import numpy as np
import pytest

import grouphead
from grouphead.formats.job_files import dump_job
from grouphead.formats.weights import write_weights

CLASSIFIER = [
    {"name": "conv", "type": "Convolution", "num_output": 4, "kernel_size": 3},
    {"name": "norm", "type": "BatchNorm"},
    {"name": "scale", "type": "Scale", "bias_term": True},
    {"name": "relu", "type": "ReLU"},
    {"name": "pool", "type": "Pooling", "kernel_size": 3, "stride": 2, "round_mode": "FLOOR"},
    {"name": "drop", "type": "Dropout"},
    {"name": "fc", "type": "InnerProduct", "num_output": 3},
    {"name": "loss", "type": "SoftmaxWithLoss", "bottom": ["fc", "label"]},
    {"name": "accuracy", "type": "Accuracy", "bottom": ["fc", "label"], "phase": "test"},
]


def declared(layers, **shapes):
    """The layers after an Input layer for each shape."""
    return [{"name": k, "type": "Input", "shape": [list(v)]} for k, v in shapes.items()] + layers


def random_weights(layers):
    net, rng = grouphead.Net(layers, device="reference"), np.random.default_rng(0)
    low = {layer.name: 0.5 if "BatchNorm" in layer.type else -0.5 for layer in net.layers}
    return {
        name: [np.float32(rng.uniform(low[name], low[name] + 1, blob.shape)) for blob in blobs]
        for name, blobs in net.params.items()
    }


def write_net(folder, layers):
    """The arguments that name a net with random weights, and that net itself."""
    weights = random_weights(layers)
    (folder / "net.yaml").write_text(json.dumps({"layers": layers}))
    write_weights(folder / "w.safetensors", weights)
    files = {"model": folder / "net.yaml", "weights": folder / "w.safetensors"}
    return files, grouphead.Net(layers, weights, device="reference")


def write_run(folder, data, sample=(3, 8, 8), layers=CLASSIFIER):
    """An output folder as a run leaves it, and its net, which takes transformed samples."""
    job = {"net": layers, "data": data, "batch_size": 2, "solver": {"base_lr": 1, "max_iter": 1}}
    (folder / "source.yaml").write_text(json.dumps(job))
    (folder / "run").mkdir()
    (folder / "run/job.yaml").write_text(dump_job(grouphead.load_job(folder / "source.yaml")))
    inputs = {"data": (1, *sample)}
    whole = declared(layers[:-2], **inputs)
    whole[1] = {"bottom": "data"} | whole[1]
    write_weights(folder / "run/weights.safetensors", weights := random_weights(whole))
    return folder / "run", grouphead.Net(whole, weights, device="reference")


def npz_source(folder, shape=(3, 8, 8), **transform):
    np.savez(folder / "set.npz", data=np.zeros((2, *shape), np.uint8), label=[0, 1])
    return {"format": "npz", "path": "set.npz", "transform": transform}


def pixels(*shape):
    return np.random.default_rng(1).integers(256, size=shape, dtype=np.uint8)


def softmax(scores):
    powers = np.exp(scores - scores.max(axis=1, keepdims=True))
    return powers / powers.sum(axis=1, keepdims=True)


def run_onnx(path, inputs):
    onnx, onnxruntime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")
    onnx.checker.check_model(path, full_check=True)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    results = session.run(
        None, {e.name: np.asarray(inputs[e.name], "f") for e in session.get_inputs()}
    )
    return {each.name: result for each, result in zip(session.get_outputs(), results, strict=True)}


def run_opencv(files, inputs, layer=""):
    """The first top of a layer, or of the last."""
    net = pytest.importorskip("cv2").dnn.readNetFromCaffe(*map(str, files))
    net.enableWinograd(False)
    for name, values in inputs.items():
        net.setInput(np.asarray(values, "f"), name)
    return net.forward(layer)


def free_axes(path):
    """For each input of an ONNX model, the axes that may have any length."""
    inputs = pytest.importorskip("onnx").load(path).graph.input
    dims = {each.name: each.type.tensor_type.shape.dim for each in inputs}
    return {name: [i for i, dim in enumerate(dims[name]) if dim.dim_param] for name in dims}
