"""Records small_cases.json: each fork's rule in plain PyTorch, with gradients by autograd.

Run it with a Python that has PyTorch. Where a fork's gradient is no derivative, its rule is here.
"""

import json
import math
from pathlib import Path

import numpy as np
import torch
from torch.nn import functional

_RNG = np.random.default_rng(4)
_REGIONS = [
    [0, 0, 0, 19, 15],
    [1, 2.5, 3.5, 13.4, 9],
    [1, 9, 9, 2, 2],
    [0, 12, 6, 40, 30],
    [0, -9, -5, 3, 3],
    [1, 30, 30, 40, 40],
]


def values(*shape, scale=1):
    return torch.tensor(np.round(_RNG.normal(0, scale, shape) * 16) / 16, requires_grad=True)


def fixed(listed):
    return torch.tensor(listed, dtype=torch.float64)


def psroi(x, regions, scale, depth, side):
    top = torch.zeros(len(regions), depth, side, side, dtype=x.dtype)
    for r, (image, *corners) in enumerate(regions.tolist()):
        x1, y1, x2, y2 = (math.copysign(math.floor(abs(each) + 0.5), each) for each in corners)

        def pixels(first, last, number, length):
            size = max((last + 1 - first) * scale, 0.1) / side
            low, high = number * size + first * scale, (number + 1) * size + first * scale
            return slice(*np.clip([math.floor(low), math.ceil(high)], 0, length))

        for d, i, j in np.ndindex(depth, side, side):
            own = x[int(image), (d * side + i) * side + j]
            inside = own[pixels(y1, y2, i, x.shape[2]), pixels(x1, x2, j, x.shape[3])]
            if inside.numel():
                top[r, d, i, j] = inside.mean()
    return top


def record(kind, options, bottoms, params, top, amend=None):
    dy = values(*top.shape).detach()
    top.backward(dy)
    if amend:
        amend(dy)

    def listed(tensors):
        return [None if t is None else np.round(t.detach().numpy(), 7).tolist() for t in tensors]

    return {
        "type": kind,
        "options": options,
        "bottoms": listed(bottoms),
        "params": listed(params),
        "top": listed([top, dy]),
        "gradients": listed(each.grad for each in (*bottoms, *params)),
    }


def center_loss():
    x, labels, centres = values(6, 3, 1, 1), fixed([2, 0, 2, 3, 2, 0]), values(5, 3)

    def amend(_):
        for label in range(5):
            own = x.flatten(1)[labels == label]
            centres.grad[label] = (centres[label] - own).sum(0).detach() / (len(own) + 1)

    loss = (x.flatten(1) - centres[labels.long()]).square().sum() / 2 / 6
    return record("CenterLoss", {"num_output": 5}, [x, labels], [centres], loss, amend)


def margin(name, m):
    """By the angle, as in the paper, where the fork has polynomials."""
    weights, labels, mix = values(3, 2), fixed([0, 1, 2] * 4), 3 * (1 + 0.5 * 3) ** -2
    x, unit = values(12, 2), functional.normalize(weights.detach()).requires_grad_()
    own = unit[labels.long()].detach()
    length = x.norm(dim=1).detach().requires_grad_()
    product = (x * own).sum(1).detach().requires_grad_()
    angle = torch.acos(product / length)
    k = torch.floor(angle * m / math.pi).detach()
    wide = length * ((-1) ** k * torch.cos(m * angle) - 2 * k)
    assert m == 1 or len(set(k.tolist())) == m
    plain, is_own = x @ unit.T, functional.one_hot(labels.long()).bool()
    top = torch.where(is_own, ((wide + mix * product) / (1 + mix)).detach()[:, None], plain)

    def amend(dy):
        by_product, by_length = torch.autograd.grad(wide.sum(), [product, length])
        pair = functional.normalize(torch.stack([by_product, by_length / length], 1)).detach()
        direction = pair[:, :1] * own + pair[:, 1:] * x.detach()
        x.grad += dy[is_own][:, None] * (direction + mix * own) / (1 + mix)
        weights.grad = dy.T @ x.detach()

    options = {"num_output": 3, "margin": name, "base": 3, "gamma": 0.5, "power": 2, "iteration": 2}
    return record("MarginInnerProduct", options, [x, labels], [weights], top, amend)


def cases():
    x = values(2, 6, 1, 2)
    yield record("ShuffleChannel", {"group": 3}, [x], [], functional.channel_shuffle(x, 3))
    a, x, y = values(2, 3, 1, 1), values(2, 3, 2, 2), values(2, 3, 2, 2)
    yield record("Axpy", {}, [a, x, y], [], torch.addcmul(y, a, x))
    x = fixed([[-1, 0, 0.5, 5.5, 6, 7]]).requires_grad_()
    yield record("ReLU6", {}, [x], [], functional.relu6(x))
    x = values(2, 3)
    yield record("Dropout", {"dropout_ratio": 0.25, "scale_train": False}, [x], [], x * 0.75)
    x, filters, bias = values(1, 2, 3, 4), values(2, 1, 3, 3), values(2)
    options = {"num_output": 2, "group": 2, "kernel_size": 3, "pad": 1, "stride": 2}
    top = functional.conv2d(x, filters, bias, 2, 1, groups=2)
    yield record("DepthwiseConvolution", options, [x], [filters, bias], top)
    x, regions = values(2, 8, 4, 5), fixed(_REGIONS)
    options = {"spatial_scale": 0.25, "output_dim": 2, "group_size": 2}
    yield record("PSROIPooling", options, [x, regions], [], psroi(x, regions, 0.25, 2, 2))
    yield center_loss()
    yield from (
        margin(name, m) for m, name in enumerate(("SINGLE", "DOUBLE", "TRIPLE", "QUADRUPLE"), 1)
    )


if __name__ == "__main__":
    lines = ",\n".join(json.dumps(each, separators=(",", ":")) for each in cases())
    Path(__file__).with_suffix(".json").write_text(f"[\n{lines}\n]\n")
