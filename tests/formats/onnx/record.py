"""Exports small models with both of PyTorch's exporters, and records what PyTorch gives for them.

Run it with a Python that has PyTorch and onnxscript: `python tests/formats/onnx/record.py`.
"""

import copy
from pathlib import Path

import numpy as np
import onnx
import torch
from torch import nn
from torch.nn import functional

FOLDER = Path(__file__).parent / "recorded"
RATE, DECAY, STEPS = 0.1, 0.01, 3


class Convolutional(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(
            nn.Conv2d(3, 4, 3, 2, 1), nn.PReLU(4), nn.BatchNorm2d(4, momentum=0.3)
        )
        self.down = nn.Sequential(
            nn.MaxPool2d(3, 2, ceil_mode=True),
            nn.Conv2d(4, 4, 3, padding=1, groups=2),
            nn.GroupNorm(2, 4),
        )
        self.up = nn.Sequential(
            nn.ConvTranspose2d(4, 4, 3, 2, 1, 1), nn.GroupNorm(2, 4), nn.Hardswish()
        )
        self.gate, self.fc = nn.Conv2d(8, 1, 1), nn.Linear(8, 5)
        self.register_buffer("mean", torch.rand(3, 1, 1))
        nn.init.zeros_(self.fc.bias)

    def forward(self, x):
        x = self.stem(x - self.mean)
        y = functional.interpolate(self.up(self.down(x)), x.shape[2:], mode="bilinear")
        x = torch.cat([x, y], 1)
        return self.fc((x * self.gate(x).sigmoid()).mean((2, 3)))


class Vision(nn.Module):
    def __init__(self):
        super().__init__()
        self.patches, self.token = nn.Conv2d(3, 8, 4, 4), nn.Parameter(torch.randn(1, 1, 8))
        layer = nn.TransformerEncoderLayer(8, 2, 12, 0, "gelu", batch_first=True, norm_first=True)
        # The copies start with equal weights, which the exporters store once.
        self.blocks = nn.Sequential(layer, copy.deepcopy(layer))
        self.head = nn.Linear(8, 5)

    def forward(self, x):
        x = self.patches(x).flatten(2).transpose(1, 2)
        x = torch.cat([self.token.expand(x.shape[0], -1, -1), x], 1)
        return self.head(self.blocks(x)[:, 0])


class RootMeanSquare(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(8))

    def forward(self, x):
        return self.weight * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6))


class Language(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.places = nn.Embedding(11, 8), nn.Embedding(20, 8)
        self.first, self.second = RootMeanSquare(), RootMeanSquare()
        self.qkv, self.mix, self.head = nn.Linear(8, 24), nn.Linear(8, 8), nn.Linear(8, 11, False)
        self.head.weight = self.words.weight

    def forward(self, ids):
        samples, length = ids.shape
        x = self.words(ids) + self.places(torch.arange(length))
        parts = self.qkv(self.first(x)).split(8, 2)
        heads = (each.view(samples, length, 2, 4).transpose(1, 2) for each in parts)
        y = functional.scaled_dot_product_attention(*heads, is_causal=True)
        x = x + functional.gelu(self.mix(y.transpose(1, 2).flatten(2)), approximate="tanh")
        return self.head(self.second(x))


MODELS = {"convolutional": Convolutional, "vision": Vision, "language": Language}


def samples(name, count, extra=0):
    if name == "language":
        return torch.randint(11, (count, 6 + extra))
    return torch.randn(count, 3, 12 + 4 * extra, 12 + 8 * extra)


def export(model, name, variant):
    """Batch sizes and lengths are free in a `dynamic` variant."""
    path, is_dynamic = FOLDER / f"{name}-{variant}.onnx", "dynamic" in variant
    x = samples(name, 1 if variant == "script-fixed" else 2)
    axes = (
        {0: "batch", 1: "length"} if name == "language" else {0: "batch", 2: "rows", 3: "columns"}
    )
    if variant.startswith("dynamo"):
        axes = dict.fromkeys(axes, torch.export.Dim.DYNAMIC)
        options = {"dynamic_shapes": (axes,) if is_dynamic else None, "external_data": False}
    else:
        mode = torch.onnx.TrainingMode.TRAINING if is_dynamic else torch.onnx.TrainingMode.EVAL
        options = {"dynamo": False, "opset_version": 14, "training": mode}
        options |= {"dynamic_axes": {"x": axes} if is_dynamic else None}
        options |= {"do_constant_folding": not is_dynamic}
    torch.onnx.export(copy.deepcopy(model).eval(), (x,), path, input_names=["x"], **options)
    saved = onnx.load(path)
    for node in saved.graph.node:
        # The rest is long, and has the paths of the files that made each node.
        kept = [each for each in node.metadata_props if each.key.endswith(("fx_node", "scopes"))]
        node.ClearField("metadata_props")
        node.metadata_props.extend(kept)
    for tensor in saved.graph.initializer:
        # An export in training mode takes a pass, which moves these.
        if "running" in tensor.name:
            tensor.raw_data = model.state_dict()[tensor.name].numpy().tobytes()
    onnx.save(saved, path)


def results(model, name):
    x, other = samples(name, 4), samples(name, 3, extra=1)
    found = {"data": x, "other": other, "other scores": model.eval()(other), "scores": model(x)}
    found["label"] = labels = torch.randint(5, found["scores"].shape[:-1])
    solver, losses = torch.optim.SGD(model.parameters(), RATE, weight_decay=DECAY), []
    for _ in range(STEPS):
        solver.zero_grad()
        losses.append(functional.cross_entropy(model.train()(x).flatten(0, -2), labels.flatten()))
        losses[-1].backward()
        solver.step()
    found |= {"losses": torch.stack(losses), "trained scores": model.eval()(x)}
    return {f"{name}/{key}": np.float32(each.detach().numpy()) for key, each in found.items()}


def main():
    arrays = {}
    for name, kind in MODELS.items():
        torch.manual_seed(0)
        model = kind()
        for variant in ("script-dynamic", "script-fixed", "dynamo-dynamic", "dynamo-fixed"):
            export(model, name, variant)
        arrays |= results(model, name)
    np.savez_compressed(FOLDER / "results.npz", **arrays)


if __name__ == "__main__":
    main()
