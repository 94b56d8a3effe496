"""Rewrites recorded.npz. Run it with a Python that has PyTorch and timm."""

from collections import OrderedDict
from pathlib import Path

import numpy as np
import torch
from timm.optim import Lamb, Lars, param_groups_weight_decay
from timm.utils import ModelEmaV3
from torch import nn

STEPS = 6
LOSSES = [5, 4, 4, 4.5, 3, 3, 3, 3, 3, 3, 2, 2.5, 2.5, 2.5, 2.5]


def new_net():
    torch.manual_seed(0)
    layers = OrderedDict(
        hidden=nn.Linear(4, 5), tanh=nn.Tanh(), norm=nn.BatchNorm1d(5), scores=nn.Linear(5, 3)
    )
    net = nn.Sequential(layers)
    for values in (net.norm.running_mean, net.norm.running_var, net.norm.weight, net.norm.bias):
        nn.init.uniform_(values, 0.5, 1.5)
    return net


def blobs(case, net):
    norm = net.norm
    layers = {
        "hidden": [*net.hidden.parameters()],
        "norm": [norm.weight, norm.bias, norm.running_mean, norm.running_var],
        "scores": [*net.scores.parameters()],
    }
    return {
        f"{case}/{name}/{index}": values.detach().numpy().copy()
        for name, each in layers.items()
        for index, values in enumerate(each)
    }


def by_pattern(net):
    groups = [
        {"params": net.hidden.parameters(), "lr": 0.002},
        {"params": net.norm.parameters(), "lr": 0.002, "weight_decay": 0},
        {"params": net.scores.parameters(), "lr": 0.04},
    ]
    return torch.optim.AdamW(groups, weight_decay=0.5)


def frozen(net):
    net.norm.requires_grad_(False).eval()
    return sgd(net)


def sgd(net):
    return torch.optim.SGD(net.parameters(), 0.1, 0.9, weight_decay=0.1)


OPTIMISERS = {
    "lamb": lambda net: Lamb(param_groups_weight_decay(net, 0.1), 0.02, max_grad_norm=None),
    "lamb_all": lambda net: Lamb(
        net.parameters(), 0.02, weight_decay=0, always_adapt=True, max_grad_norm=0.2
    ),
    "lars": lambda net: Lars(param_groups_weight_decay(net, 0.1), 0.5, 0.9, trust_coeff=0.02),
    "patterns": by_pattern,
    "frozen": frozen,
    "ema": sgd,
}


def main():
    saved = blobs("start", new_net())
    data, label = torch.randn(12, 4), torch.arange(12) % 3
    for case, make in OPTIMISERS.items():
        net = new_net()
        optimiser, average = make(net), ModelEmaV3(net, foreach=False)
        for step in range(STEPS):
            optimiser.zero_grad()
            nn.functional.cross_entropy(net(data), label).backward()
            optimiser.step()
            # The warm-up is TensorFlow's. timm's own follows another curve.
            average.decay = min(0.3, (1 + step) / (10 + step)) if step else 0
            average.update(net)
        saved |= blobs(case, average.module if case == "ema" else net)
        if case == "ema":
            saved["ema_loss"] = nn.functional.cross_entropy(average.module(data), label).item()
    optimiser, rates = sgd(new_net()), []
    plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(
        optimiser, factor=0.5, patience=1, threshold=0, min_lr=0.005
    )
    for loss in LOSSES:
        plateau.step(loss)
        rates.append(optimiser.param_groups[0]["lr"])
    saved |= {"data": data.numpy(), "label": label.numpy(), "losses": LOSSES, "rates": rates}
    np.savez_compressed(Path(__file__).with_name("recorded.npz"), **saved)


if __name__ == "__main__":
    main()
