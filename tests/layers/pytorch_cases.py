"""Layers beside what they are in PyTorch. Run with PyTorch, this file records its results."""

import json
from pathlib import Path
from typing import NamedTuple

import numpy as np

RECORDED = Path(__file__).with_suffix(".json")
LABELS = np.array([[0, 2], [1, 2], [3, 0]])
WEIGHTS = [0.02, 0.1, 0.3, 0.05]
"""Those of the labels add up to less than 1."""


class Pair(NamedTuple):
    """`theirs` takes torch.nn.functional, the bottoms and the parameters."""

    type: str
    options: dict
    shape: tuple
    parameters: list
    theirs: object


def _loss(reduction="mean", ours=None, **options):
    def theirs(f, x, labels):
        named = {key.replace("_label", "_index"): value for key, value in options.items()}
        return f.cross_entropy(x, labels, x.new_tensor(WEIGHTS), reduction=reduction, **named)

    mine = {"class_weight": WEIGHTS, "normalization": ours, **options}
    return Pair("SoftmaxWithLoss", mine, (3, 4, 2), [], theirs)


PAIRS = {
    "layer norm": Pair(
        "LayerNorm", {}, (2, 2, 3), [(3,), (3,)], lambda f, x, *p: f.layer_norm(x, [3], *p)
    ),
    "layer norm over two axes": Pair(
        "LayerNorm",
        {"axis": 1, "bias_term": False, "eps": 0.1},
        (2, 2, 3),
        [(2, 3)],
        lambda f, x, w: f.layer_norm(x, [2, 3], w, eps=0.1),
    ),
    "layer norm over channels": Pair(
        "LayerNorm",
        {"axis": 1, "num_axes": 1},
        (1, 3, 2, 2),
        [(3,), (3,)],
        lambda f, x, *p: f.layer_norm(x.movedim(1, -1), [3], *p).movedim(-1, 1),
    ),
    "rms norm": Pair("RMSNorm", {}, (2, 2, 3), [(3,)], lambda f, x, w: f.rms_norm(x, [3], w)),
    "group norm": Pair(
        "GroupNorm", {"groups": 2}, (2, 4, 2), [(4,), (4,)], lambda f, x, *p: f.group_norm(x, 2, *p)
    ),
    "gelu": Pair("GELU", {}, (12,), [], lambda f, x: f.gelu(x)),
    "gelu by tanh": Pair(
        "GELU", {"approximate": "tanh"}, (12,), [], lambda f, x: f.gelu(x, approximate="tanh")
    ),
    "class weights": _loss(),
    "class weights and an ignored class": _loss(ignore_label=2),
    "class weights and smoothing": _loss(ignore_label=1, label_smoothing=0.2),
    "class weights, summed": _loss("sum", "NONE"),
}


def numbers(shape, seed):
    return (2 * np.sin(np.arange(np.prod(shape, dtype=int)) * 1.7 + seed)).reshape(shape)


def operands(pair):
    """The bottoms, the parameters, and the top's diff."""
    is_loss = pair.type == "SoftmaxWithLoss"
    bottoms = [numbers(pair.shape, 0), *[LABELS] * is_loss]
    parameters = [numbers(shape, seed) for seed, shape in enumerate(pair.parameters, 1)]
    return bottoms, parameters, np.array(1.0) if is_loss else numbers(pair.shape, 5) ** 2


def _results(torch, pair):
    (x, *labels), parameters, dy = operands(pair)
    x, *parameters = (torch.tensor(each).float().requires_grad_() for each in (x, *parameters))
    y = pair.theirs(torch.nn.functional, x, *map(torch.tensor, labels), *parameters)
    y.backward(torch.tensor(dy).float())
    found = (y, x.grad, *(each.grad for each in parameters))
    return [[round(number, 7) for number in each.flatten().tolist()] for each in found]


if __name__ == "__main__":
    import torch

    rows = {"torch": torch.__version__} | {name: _results(torch, p) for name, p in PAIRS.items()}
    lines = (f"{json.dumps(name)}: {json.dumps(row)}" for name, row in rows.items())
    RECORDED.write_text("{\n" + ",\n".join(lines) + "\n}\n")
