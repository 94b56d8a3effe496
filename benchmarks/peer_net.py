"""The same net in PyTorch, as its users would write it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

Layer = dict[str, Any]


class PeerNet(nn.Module):
    """From a workload's layers. BatchNorm and the Scale after it are one module."""

    def __init__(self, layers: list[Layer]) -> None:
        super().__init__()
        self.steps = nn.ModuleList(map(_module, layers))
        owners: dict[str, Tensor] = {}
        for layer, step in zip(layers, self.steps, strict=True):
            if shared := next(iter(layer["shared"]), ""):
                module = step[-1] if isinstance(step, nn.Sequential) else step
                module.weight = owners.setdefault(shared, nn.init.normal_(module.weight, std=0.02))
        last_reader = {name: i for i, layer in enumerate(layers) for name in layer["bottom"]}
        self.wiring = [
            (layer["bottom"], layer["top"][0], [b for b in layer["bottom"] if last_reader[b] == i])
            for i, layer in enumerate(layers)
        ]

    def forward(self, data: Tensor, label: Tensor) -> Tensor:
        # Each batch of text starts its streams afresh, which nn.LSTM does unasked.
        blobs = {"data": data, "label": label, "cont": label}
        for step, (bottoms, top, finished) in zip(self.steps, self.wiring, strict=True):
            result = step(*[blobs[name] for name in bottoms])
            for name in finished:
                del blobs[name]
            blobs[top] = result
        return blobs["loss"]


class _Call(nn.Module):
    def __init__(self, function: Callable[..., Tensor]) -> None:
        super().__init__()
        self.function = function

    def forward(self, *bottoms: Tensor) -> Tensor:
        return self.function(*bottoms)


class _Bias(nn.Module):
    def __init__(self, shape: list[int]) -> None:
        super().__init__()
        self.bias = nn.Parameter(0.02 * torch.randn(shape))

    def forward(self, x: Tensor) -> Tensor:
        return x + self.bias


class _Constant(_Bias):
    def forward(self) -> Tensor:
        return self.bias


class _Lstm(nn.LSTM):
    def forward(self, x: Tensor, _goes_on: Tensor) -> Tensor:
        return super().forward(x)[0]


def _module(layer: Layer) -> nn.Module:
    return _with_weights(layer) if layer["parameters"] else _without_weights(layer)


def _window(layer: Layer) -> tuple[int, int, int]:
    return layer["kernel_size"], layer.get("stride", 1), layer.get("pad", 0)


def _with_weights(layer: Layer) -> nn.Module:
    shape, outputs = layer["parameters"][0], layer.get("num_output")
    bias = layer.get("bias_term", True)
    match layer["type"]:
        case "Convolution" | "Deconvolution":
            kind = nn.Conv2d if layer["type"] == "Convolution" else nn.ConvTranspose2d
            groups = layer.get("group", 1)
            return kind(layer["input"][0], outputs, *_window(layer), groups=groups, bias=bias)
        case "InnerProduct":
            flatten = nn.Flatten(layer.get("axis", 1))
            return nn.Sequential(flatten, nn.Linear(shape[1], outputs, bias=bias))
        case "BatchNorm":
            return nn.BatchNorm2d(layer["input"][0])
        case "Scale":
            return nn.Identity()
        case "Bias":
            return _Bias(shape)
        case "Constant":
            return _Constant(shape)
        case "Embed":
            return nn.Embedding(*shape)
        case "LayerNorm":
            return nn.LayerNorm(shape)
        case "LSTM":
            return _Lstm(shape[1], outputs)
    raise ValueError(f"the peer has no {layer['type']}")


def _without_weights(layer: Layer) -> nn.Module:
    match layer["type"]:
        case "Pooling" if layer.get("global_pooling"):
            return nn.AdaptiveAvgPool2d(1)
        case "Pooling":
            kind = nn.MaxPool2d if layer["pool"] == "MAX" else nn.AvgPool2d
            return kind(*_window(layer), ceil_mode=layer.get("round_mode") != "FLOOR")
        case "ReLU":
            # In place, it would write to a view of a Linear's result, for which autograd copies.
            return nn.ReLU(inplace=len(layer["input"]) != 2)
        case "Clip":
            return nn.Hardtanh(layer["min"], layer["max"], inplace=True)
        case "Swish":
            return nn.SiLU(inplace=True)
        case "GELU":
            return nn.GELU(layer.get("approximate", "none"))
        case "Sigmoid":
            return nn.Sigmoid()
        case "Dropout":
            return nn.Dropout(layer["dropout_ratio"])
        case "LRN":
            return nn.LocalResponseNorm(layer["local_size"], layer["alpha"], layer["beta"])
        case "Eltwise" if len(layer["input"]) == 3:
            return _Call(lambda shortcut, path: path.add_(shortcut))
        case "Eltwise" | "Bias":
            return _Call(torch.add)
        case "Scale":
            return _Call(lambda image, gate: image * gate[:, :, None, None])
        case "Concat":
            return _Call(lambda *parts: torch.cat(parts, 1))
        case "Permute":
            return _Call(lambda x: x.permute(layer["order"]))
        case "Crop":
            return _Call(lambda x, like: _crop(x, like, layer["offset"]))
        case "Attention":
            return _Call(lambda x: _attend(x, layer["num_heads"], layer.get("causal", False)))
        case "SoftmaxWithLoss" if layer.get("axis", 1) == 1:
            return nn.CrossEntropyLoss()
        case "SoftmaxWithLoss":
            return _Call(lambda x, y: functional.cross_entropy(x.flatten(0, -2), y.flatten()))
    raise ValueError(f"the peer has no {layer['type']}")


def _crop(x: Tensor, like: Tensor, start: int) -> Tensor:
    return x[:, :, start : start + like.shape[2], start : start + like.shape[3]]


def _attend(packed: Tensor, heads: int, causal: bool) -> Tensor:
    parts = (each.unflatten(2, (heads, -1)).transpose(1, 2) for each in packed.chunk(3, dim=2))
    mixed = functional.scaled_dot_product_attention(*parts, is_causal=causal)
    return mixed.transpose(1, 2).flatten(2)
