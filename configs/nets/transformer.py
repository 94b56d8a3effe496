"""Builders of transformers. A builder returns a job's list of layers."""

from typing import Any

Layers = list[dict[str, Any]]

_STD = 0.02
_NO_DECAY = {"decay_mult": 0}


def gpt(
    vocabulary: int = 256,
    length: int = 64,
    width: int = 128,
    depth: int = 2,
    heads: int = 4,
    dropout: float = 0,
) -> Layers:
    """GPT-2's design (Radford et al., 2019). Its smallest is `gpt(50257, 1024, 768, 12, 12)`.

    `data` holds `length` token ids for each sample, and `label` the id that follows each of them.
    The scores come from the same weights as the tokens' vectors.
    """
    shared = {"bias_term": False, "weight_filler": _normal(_STD), "param": [{"name": "tokens"}]}
    table = {"input_dim": vocabulary, "num_output": width, **shared}
    layers = [
        {"name": "tokens", "type": "Embed", "bottom": "data", **table},
        {"name": "places", "type": "Constant", **_learned(length, width)},
        {"name": "sum", "type": "Bias", "bottom": ["tokens", "places"]},
        *_dropout("sum", "Dropout", dropout),
    ]
    # The branches start smaller in a deeper net, so that their sum does not grow with it.
    options = {"causal": True, "gelu": "tanh", "dropout": dropout, "std": _STD / (2 * depth) ** 0.5}
    for block in range(1, depth + 1):
        layers += _block(f"block{block}", layers[-1]["name"], width, heads, **options)
    return [
        *layers,
        _norm("norm"),
        {"name": "scores", "type": "InnerProduct", "axis": -1, "num_output": vocabulary, **shared},
        *_judges(axis=-1),
    ]


def vit(
    size: int = 224,
    patch: int = 16,
    width: int = 768,
    depth: int = 12,
    heads: int = 12,
    classes: int = 1000,
    drop_path: float = 0,
) -> Layers:
    """A vision transformer (Dosovitskiy et al., 2021) for square images. The default is ViT-B/16.

    The chance of dropping a branch rises from zero in the first block to `drop_path` in the last.
    """
    if size % patch:
        raise ValueError(f"patches of {patch} pixels do not tile an image of {size}")
    window = {"num_output": width, "kernel_size": patch, "stride": patch}
    layers = [
        {"name": "patches", "type": "Convolution", "bottom": "data", **window},
        {"name": "flat", "type": "Flatten", "axis": 2},
        {"name": "tokens", "type": "Permute", "order": [0, 2, 1]},
        {"name": "class", "type": "Constant", "bottom": "tokens", **_learned(1, width)},
        {"name": "sequence", "type": "Concat", "bottom": ["class", "tokens"]},
        {"name": "places", "type": "Constant", **_learned((size // patch) ** 2 + 1, width)},
        {"name": "sum", "type": "Bias", "bottom": ["sequence", "places"]},
    ]
    for block in range(depth):
        chance = drop_path * block / max(depth - 1, 1)
        layers += _block(f"block{block + 1}", layers[-1]["name"], width, heads, drop_path=chance)
    return [
        *layers,
        {"name": "first", "type": "Narrow", "stop": 1},
        _norm("norm"),
        _linear("scores", classes) | {"axis": 1},
        *_judges(axis=1),
    ]


def _block(
    name: str,
    bottom: str,
    width: int,
    heads: int,
    *,
    causal: bool = False,
    gelu: str = "none",
    dropout: float = 0,
    drop_path: float = 0,
    std: float = _STD,
) -> Layers:
    """Attention and then two products, each as a residual branch that starts with a LayerNorm."""
    attention = {"num_heads": heads, "causal": causal, "dropout_ratio": dropout}
    branches = {
        f"{name}.attention": (3 * width, {"type": "Attention", **attention}),
        f"{name}.mlp": (4 * width, {"type": "GELU", "approximate": gelu}),
    }
    layers: Layers = []
    for branch, (inner, middle) in branches.items():
        layers += [
            _norm(f"{branch}.norm") | {"bottom": bottom},
            _linear(f"{branch}.in", inner),
            {"name": branch, **middle},
            _linear(f"{branch}.out", width, std),
            *_dropout(branch, "Dropout", dropout),
            *_dropout(branch, "DropPath", drop_path),
        ]
        terms, bottom = [bottom, layers[-1]["name"]], f"{branch}.sum"
        layers.append({"name": bottom, "type": "Eltwise", "bottom": terms})
    return layers


def _norm(name: str) -> dict[str, Any]:
    return {"name": name, "type": "LayerNorm", "param": [_NO_DECAY, _NO_DECAY]}


def _linear(name: str, outputs: int, std: float = _STD) -> dict[str, Any]:
    weights = {"weight_filler": _normal(std), "param": [{}, _NO_DECAY]}
    return {"name": name, "type": "InnerProduct", "axis": -1, "num_output": outputs, **weights}


def _dropout(after: str, kind: str, chance: float) -> Layers:
    layer = {"name": f"{after}.{kind.lower()}", "type": kind, "dropout_ratio": chance}
    return [layer] if chance else []


def _learned(*shape: int) -> dict[str, Any]:
    return {"shape": list(shape), "learn": True, "filler": _normal(_STD), "param": [_NO_DECAY]}


def _normal(std: float) -> dict[str, Any]:
    return {"type": "gaussian", "std": std}


def _judges(axis: int) -> Layers:
    labelled = {"bottom": ["scores", "label"], "axis": axis}
    return [
        {"name": "loss", "type": "SoftmaxWithLoss", **labelled},
        {"name": "accuracy", "type": "Accuracy", "phase": "test", **labelled},
    ]
