"""Records segmentation_cases.json: the rules of SegNet, PSPNet, NVCaffe and HED in plain PyTorch.

Run it with a Python that has PyTorch. `after` holds the parameters after a forward pass.
"""

import json
from pathlib import Path

import numpy as np
import torch
from torch.nn import functional

_RNG = np.random.default_rng(5)
_IMAGE, _CHANNELS = (2, 3, 2, 3), (1, 3, 1, 1)


def values(*shape):
    return torch.tensor(np.round(_RNG.normal(0, 1, shape) * 16) / 16, requires_grad=True)


def positive(*shape):
    return values(*shape).detach().abs() + 0.25


def record(name, kind, options, bottoms, params, top, phase="train", after=None, amend=None):
    dy = values(*top.shape).detach()
    top.backward(dy)
    if amend:
        amend(dy)

    def listed(tensors):
        return [None if t is None else np.round(t.detach().numpy(), 7).tolist() for t in tensors]

    return {
        "name": name,
        "type": kind,
        "options": options,
        "phase": phase,
        "bottoms": listed(bottoms),
        "params": listed(params),
        "after": listed(after or params),
        "top": listed([top, dy]),
        "gradients": listed(each.grad for each in (*bottoms, *params)),
    }


def segnet_bn():
    x, scale, shift = values(*_IMAGE), values(*_CHANNELS), values(*_CHANNELS)
    top = functional.batch_norm(x, None, None, scale.view(3), shift.view(3), True, eps=1e-9)
    yield record("learn", "BN", {"bn_mode": "LEARN"}, [x], [scale, shift], top, "test")
    x, scale, shift = values(*_IMAGE), values(*_CHANNELS), values(*_CHANNELS)
    top = x * scale + shift
    yield record("inference", "BN", {"bn_mode": "INFERENCE"}, [x], [scale, shift], top, "test")


def pspnet_bn(name, phase, frozen):
    x, scale, shift = values(*_IMAGE), values(*_CHANNELS), values(*_CHANNELS)
    params = after = [scale, shift, values(*_CHANNELS).detach(), positive(*_CHANNELS)]
    learns = phase == "train" and not frozen
    running = [None if learns else each.view(3) for each in params[2:]]
    top = functional.batch_norm(x, *running, scale.view(3), shift.view(3), learns, eps=0.01)
    if learns:
        variance, mean = torch.var_mean(x, (0, 2, 3), correction=0, keepdim=True)
        after = [scale, shift, params[2].lerp(mean, 0.25), params[3].lerp(variance, 0.25)]
    options = {"momentum": 0.75, "eps": 0.01, "frozen": frozen}
    return record(name, "BN", options, [x], params, top, phase, after)


def nvcaffe(name, phase, is_fresh=False):
    x, scale, bias = values(*_IMAGE), values(3), values(3)
    sums = [each * (not is_fresh) for each in (values(3).detach(), positive(3), torch.ones(1))]
    mean, variance = (each.clone() for each in sums[:2])
    momentum = 1 if is_fresh else 0.25
    top = functional.batch_norm(x, mean, variance, scale, bias, phase == "train", momentum, 1e-5)
    options = {"scale_bias": True, "moving_average_fraction": 0.75, "eps": 1e-9}
    after = [mean, variance, torch.ones(1), scale, bias]
    return record(name, "BatchNorm", options, [x], [*sums, scale, bias], top, phase, after)


def upsample(name, size, kernel, options):
    """Where windows overlap, the later value wins, and each has the pixel's gradient."""
    _, mask = functional.max_pool2d(values(2, 2, *size), kernel, 2, 0, 1, True, True)
    assert (kernel > 2) == any(len(plane.unique()) < plane.numel() for plane in mask.flatten(0, 1))
    x = values(*mask.shape)
    top = functional.max_unpool2d(x, mask, kernel, 2, output_size=size)
    return record(name, "Upsample", options, [x, mask], [], top)


def weighted(name, normalize):
    x, labels, weights = values(2, 3, 1, 3), torch.tensor([[[0, 3, 2]], [[2, 1, 3]]]), [0.5, 1, 4]
    loss = functional.cross_entropy(
        x, labels, torch.tensor(weights).double(), ignore_index=3, reduction="sum"
    )
    options = {"weight_by_label_freqs": True, "class_weighting": weights, "ignore_label": 3}
    options["normalize"] = normalize
    return record(name, "SoftmaxWithLoss", options, [x, labels], [], loss / (4 if normalize else 2))


def balanced():
    x = values(3, 1, 1, 5)
    target = torch.tensor([[1, 0, 0, 0, 0], [1, 1, 0.5, 0, 1], [0, 0, 0, 0, 0]]).view_as(x).double()
    weights = torch.tensor([[16, 4, 4, 4, 4], [5, 5, 0, 15, 5], [0] * 5]).view_as(x) / 20
    loss = functional.binary_cross_entropy_with_logits(x, target, weights, reduction="sum") / 3

    def amend(dy):
        x.grad[1, 0, 0, 2] = (x[1, 0, 0, 2].detach().sigmoid() - 0.5) * dy / 3

    kind = "BalancedSigmoidCrossEntropyLoss"
    return record("balanced", kind, {}, [x, target], [], loss, amend=amend)


def cases():
    yield from segnet_bn()
    yield pspnet_bn("pspnet_train", "train", False)
    yield pspnet_bn("pspnet_test", "test", False)
    yield pspnet_bn("pspnet_frozen", "train", True)
    yield nvcaffe("nvcaffe_train", "train")
    yield nvcaffe("nvcaffe_first", "train", is_fresh=True)
    yield nvcaffe("nvcaffe_test", "test")
    yield upsample("upsample", (4, 6), 2, {})
    yield upsample("upsample_size", (3, 5), 2, {"scale": 2, "upsample_h": 3, "upsample_w": 5})
    yield upsample("upsample_pad", (3, 4), 2, {"pad_out_h": True})
    yield upsample("upsample_overlap", (7, 7), 3, {"upsample_h": 7, "upsample_w": 7})
    yield weighted("weighted", True)
    yield weighted("weighted_by_batch", False)
    yield balanced()


if __name__ == "__main__":
    torch.set_num_threads(1)
    lines = ",\n".join(json.dumps(each, separators=(",", ":")) for each in cases())
    Path(__file__).with_suffix(".json").write_text(f"[\n{lines}\n]\n")
