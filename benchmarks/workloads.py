"""The jobs that are timed: the nets of configs/ and of nets.py, on random data."""

import json
import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import numpy as np

import grouphead
from benchmarks import nets
from grouphead.compiler.graph import Graph, Node, build_graph
from grouphead.compiler.shapes import KnownShapes, infer_graph

_NETS = Path(__file__).parents[1] / "configs" / "nets"
_BATCHES_OF_DATA = 4
_ADAMW = {"type": "AdamW", "base_lr": 1e-4, "momentum2": 0.95, "weight_decay": 0.1}


@dataclass(frozen=True)
class Workload:
    """`batches` and `steps`, the number of steps in one turn, are for a CPU and then for a GPU.

    `image` is the shape of a sample, which for text is its length. A net of "changing sizes" has
    its own data layer. PyTorch runs `peer_net`, if the same net is better spelt another way there.
    """

    net: str | dict[str, Any]
    image: tuple[int, ...]
    classes: int
    batches: tuple[int, int]
    steps: tuple[int, int]
    task: Literal["classes", "masks", "changing sizes", "text", "streams of text"] = "classes"
    peer_net: dict[str, Any] | None = None
    solver: dict[str, Any] = field(default_factory=dict)

    def write(self, folder: Path, batch: int, **settings: Any) -> Path:
        """Writes a job, its data, and for the peer its layers as plain values."""
        folder.mkdir(exist_ok=True)
        if "data" not in settings and self.task != "changing sizes":
            np.savez(folder / "data.npz", **self._samples(batch * _BATCHES_OF_DATA))
            transform = {"transform": {"scale": 2**-8}} if len(self.image) > 1 else {}
            settings["data"] = {"train": {"format": "npz", "path": "data.npz", **transform}}
        solver = {"base_lr": 0.001, "momentum": 0.9, "weight_decay": 5e-4, "max_iter": 10**9}
        solver |= self.solver
        job = {"batch_size": batch, **settings, "solver": solver | settings.get("solver", {})}
        path = folder / "job.yaml"
        path.write_text(json.dumps({"net": self.peer_net or self.net} | job))
        (folder / "layers.json").write_text(json.dumps(self.layers(path)))
        path.write_text(json.dumps({"net": self.net} | job))
        return path

    def write_from_photos(self, folder: Path, batch: int, photos: Path, **settings: Any) -> Path:
        """As `write`, for a job that resizes, crops and mirrors JPEGs as ImageNet's recipes do."""
        side = self.image[-1]
        transform = {"resize": side * 256 // 224, "crop_size": side, "mirror": True, "scale": 2**-8}
        train = {"format": "image_folder", "path": str(photos), "transform": transform}
        return self.write(folder, batch, data={"train": train}, **settings)

    def layers(self, job: Path) -> list[dict[str, Any]]:
        """Each training layer's options, wiring and arithmetic for one sample."""
        shapes = {name: each.shape for name, each in self._samples(1).items()}
        net = grouphead.load_job(job).net
        if self.task == "changing sizes":
            net = net.model_copy(update={"layers": net.layers[1:]})
        graph = build_graph(net, grouphead.Phase.TRAIN, shapes)
        known = infer_graph(graph)
        return [
            {
                **node.spec.options,
                **node.spec.model_dump(include={"name", "type", "bottom", "top"}),
                "input": known.shapes[node.bottoms[0]][1:] if node.bottoms else (),
                "parameters": [each.shape for each in known.parameters[node]],
                "shared": [each.name for each in node.spec.param],
                "operations": _operations(node, graph, known),
            }
            for node in graph.nodes[1:]
        ]

    def _samples(self, count: int) -> dict[str, np.ndarray]:
        rng, shape = np.random.default_rng(0), (count, *self.image)
        if self.task in ("text", "streams of text"):
            words = {name: rng.integers(self.classes, size=shape) for name in ("data", "label")}
            goes_on = np.broadcast_to(np.arange(shape[1]) > 0, shape).astype(np.uint8)
            return words if self.task == "text" else words | {"cont": goes_on}
        labels = (count,) if self.task == "classes" else (count, *self.image[1:])
        return {
            "data": rng.integers(256, size=shape, dtype=np.uint8),
            "label": rng.integers(self.classes, size=labels),
        }


def _operations(node: Node, graph: Graph, known: KnownShapes) -> int:
    """The multiplications and additions of a layer's products, forward and backward."""
    top = known.shapes[node.tops[0]]
    weights = [math.prod(each.shape) for each in known.parameters[node]]
    match node.spec.type:
        case "Convolution":
            products = math.prod(top[2:]) * weights[0]
        case "Deconvolution":
            products = math.prod(known.shapes[node.bottoms[0]][2:]) * weights[0]
        case "InnerProduct":
            products = math.prod(top[:-1]) * weights[0]
        case "LSTM":
            products = math.prod(top[:-1]) * (weights[0] + weights[2])
        case "Attention":
            products = 2 * top[1] * math.prod(top)
        case _:
            return 0
    return 2 * products * (2 if node.bottoms[0] in graph.inputs else 3)


def _built(function: str, depth: int) -> dict[str, Any]:
    return {"builder": f"resnet:{function}", "args": {"depth": depth}, "python_path": str(_NETS)}


def _language(layers: nets.Layers, words: int, length: int, batch: int, **more: Any) -> Workload:
    return Workload({"layers": layers}, (length,), words, (batch, 8 * batch), (2, 20), **more)


def gpt(vocabulary: int = 50_257, length: int = 1024, **sizes: float) -> Workload:
    """By default GPT-2 small."""
    args = {"vocabulary": vocabulary, "length": length, "width": 768, "depth": 12, "heads": 12}
    net = {"builder": "transformer:gpt", "args": args | sizes, "python_path": str(_NETS)}
    return Workload(net, (length,), vocabulary, (1, 16), (1, 5), "text", solver=_ADAMW)


def small_gpt(**sizes: float) -> Workload:
    """At two samples, the smallest that a GPU treats just as it does GPT-2."""
    return gpt(1027, 128, **{"width": 256, "depth": 1, "heads": 4} | sizes)


def _classifier(name: str, batches: tuple[int, int]) -> Workload:
    net = {"pretrained": f"hf://{name}", "classes": 10, "preprocess": False}
    return Workload(net, _PHOTO, 10, batches, (1, 10), solver=_ADAMW)


_PHOTO = (3, 224, 224)
_ENCODER = {"words": 256, "width": 256, "heads": 4, "depth": 4}

WORKLOADS = {
    "lenet": Workload(str(_NETS / "lenet.yaml"), (1, 28, 28), 10, (64, 64), (20, 500)),
    "cifar10_quick": Workload(
        str(_NETS / "cifar10_quick.yaml"), (3, 32, 32), 10, (100, 100), (5, 200)
    ),
    "resnet20": Workload(_built("cifar", 20), (3, 32, 32), 10, (128, 128), (2, 100)),
    "resnet50": Workload(_built("imagenet", 50), _PHOTO, 1000, (16, 256), (1, 10)),
    "mobilenet_v2": Workload({"layers": nets.mobilenet_v2()}, _PHOTO, 1000, (8, 256), (1, 10)),
    "efficientnet_b0": Workload(
        {"layers": nets.efficientnet_b0()}, _PHOTO, 1000, (8, 256), (1, 10)
    ),
    "googlenet": Workload({"layers": nets.googlenet()}, _PHOTO, 1000, (8, 256), (1, 10)),
    "unet": Workload({"layers": nets.unet()}, (1, 128, 128), 2, (2, 64), (1, 10), "masks"),
    "fcn": Workload({"layers": nets.fcn()}, (3, 144, 144), 21, (1, 1), (3, 20), "changing sizes"),
    # The sizes of Karpathy et al., 2015, for letters, and of Zaremba et al., 2014, for words.
    "lstm": _language(nets.lstm(256, 256), 256, 50, 50, task="streams of text"),
    "lstm_words": _language(nets.lstm(10_000, 200), 10_000, 20, 20, task="streams of text"),
    "transformer": _language(nets.transformer(**_ENCODER), 256, 128, 16, task="text"),
    "gpt2": gpt(),
    "transformer_spelt": _language(
        nets.transformer(**_ENCODER, spelt_out=True),
        *(256, 128, 16),
        task="text",
        peer_net={"layers": nets.transformer(**_ENCODER)},
    ),
}

FINE_TUNING = {
    "hub_resnet18": _classifier("timm/resnet18.a1_in1k", (16, 256)),
    "hub_vit": _classifier("google/vit-base-patch16-224", (4, 64)),
    "hub_distilgpt2": Workload(
        {"pretrained": "hf://distilbert/distilgpt2"},
        *((128,), 50_257, (4, 64), (1, 10), "text"),
        solver=_ADAMW,
    ),
}
"""These are downloaded, and their peer needs timm and transformers."""
