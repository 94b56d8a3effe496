"""Runs one layer on given bottoms."""

import numpy as np

import grouphead
from grouphead.layers.registry import layer_types
from tests.nets import inputs, layer


def core_types():
    """forks/test_coverage.py checks that those of layers/forks/ have their tests."""
    return {name: kind for name, kind in layer_types().items() if ".forks." not in kind.__module__}


def net_of(layer_type, /, *shapes, tops=1, device="reference", phase="test", **options):
    bottoms = {f"x{index}": shape for index, shape in enumerate(shapes)}
    names = [f"y{index}" for index in range(tops)]
    layers = [inputs(**bottoms), layer("it", layer_type, bottom=[*bottoms], top=names, **options)]
    return grouphead.Net(layers, device=device, phase=phase, force_backward=True, keep=())


def run(net, *bottoms):
    """The tops, or the only one."""
    given = {f"x{index}": np.asarray(each, np.float32) for index, each in enumerate(bottoms)}
    tops = [values for name, values in net.forward(given).items() if name not in given]
    return tops[0] if len(tops) == 1 else tops


def forward(layer_type, /, *bottoms, **options):
    return run(net_of(layer_type, *map(np.shape, bottoms), **options), *bottoms)


def randomize(net):
    """Gives the layer random parameters, and returns them."""
    rng = np.random.default_rng(7)
    for blob in net.params.get("it", ()):
        blob.data[...] = rng.normal(0, 0.5, blob.shape)
    return [blob.data.copy() for blob in net.params.get("it", ())]
