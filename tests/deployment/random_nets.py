"""Small random nets with odd but legal options, of the layers that OpenCV has."""

import random

import numpy as np

from grouphead.compiler.graph import build_graph
from grouphead.compiler.shapes import infer_graph
from grouphead.errors import InputError
from grouphead.formats.net_files import load_net
from grouphead.spec.net import Phase
from tests.deployment.models import declared


def _window(r, most=4):
    if r.random() < 0.3:
        return {
            f"{key}_{side}": r.randint(low, high)
            for key, low, high in (("kernel", 1, most), ("stride", 1, 3), ("pad", 0, 1))
            for side in "hw"
        }
    return {
        "kernel_size": r.randint(1, most),
        "stride": r.choice([1, 1, 2, 3]),
        "pad": r.choice([0, 0, 1, 2]),
    }


def _convolution(r, shape):
    group = r.choice([1, 1, 2, *shape[1:2]])
    window = _window(r) if r.random() < 0.6 else {"kernel_size": 3, "pad": 1}
    sizes = {"group": group, "num_output": group * r.randint(1, 3)}
    return window | sizes | {"bias_term": r.random() < 0.6, "dilation": r.choice([1, 1, 1, 2])}


def _pooling(r, shape):
    window = {"global_pooling": True} if r.random() < 0.15 else _window(r, 5)
    return window | {"pool": r.choice(["MAX", "AVE"]), "ceil_mode": r.random() < 0.8}


def _axis(r, shape):
    return r.choice([1, r.randint(-len(shape), len(shape))])


def _span(r, shape):
    return {"axis": _axis(r, shape), "num_axes": r.choice([1, 1, 1, 0, 2, -1])}


def _line(r):
    return {"scale": r.choice([1, 1, -2, 0.5, 0]), "shift": r.choice([0, 0, 1.5])}


def _none(r, shape):
    return {}


def _flip(r):
    return r.random() < 0.5


OPTIONS = {
    "Convolution": _convolution,
    "Deconvolution": _convolution,
    "Pooling": _pooling,
    "InnerProduct": lambda r, s: {
        "num_output": r.randint(1, 4),
        "axis": _axis(r, s),
        "transpose": _flip(r),
        "bias_term": _flip(r),
    },
    "BatchNorm": lambda r, s: {"eps": r.choice([1e-5, 0.1]), "use_global_stats": r.random() < 0.9},
    "Scale": lambda r, s: _span(r, s) | {"bias_term": _flip(r)},
    "Bias": _span,
    "ReLU": lambda r, s: {"negative_slope": r.choice([0, 0, 0.1, -0.5, 2])},
    "PReLU": lambda r, s: {"channel_shared": _flip(r)},
    "ELU": lambda r, s: {"alpha": r.choice([1, 0.3, 0])},
    "Power": lambda r, s: _line(r) | {"power": r.choice([1, 1, 2, 3, 0])},
    "Exp": lambda r, s: _line(r) | {"base": r.choice([-1, 2, 0.5])},
    "Log": lambda r, s: {"base": r.choice([-1, 2]), "shift": 20, "scale": r.choice([1, -1])},
    "Clip": lambda r, s: {"min": r.choice([0, -0.2, -100]), "max": r.choice([0.3, 6])},
    "Swish": lambda r, s: {"beta": r.choice([1, 2])},
    "Dropout": lambda r, s: {"scale_train": _flip(r)},
    **dict.fromkeys(("AbsVal", "BNLL", "Sigmoid", "TanH", "Split"), _none),
    "Softmax": lambda r, s: {"axis": _axis(r, s)},
    "LRN": lambda r, s: {
        "local_size": r.choice([1, 3, 5]),
        "alpha": r.choice([1, 5]),
        "beta": r.choice([0.75, 2]),
        "k": r.choice([1, 2]),
        "norm_region": r.choice(["ACROSS_CHANNELS", "WITHIN_CHANNEL"]),
    },
    "MVN": lambda r, s: {
        "normalize_variance": _flip(r),
        "across_channels": _flip(r),
        "eps": r.choice([1e-9, 1e-9, 0.1]),
    },
    "Eltwise": lambda r, s: r.choice(
        [{}, {"operation": "PROD"}, {"operation": "MAX"}, {"coeff": [r.choice([1, 2]), -1]}]
    ),
    "Concat": lambda r, s: {"axis": _axis(r, s)},
    "Slice": lambda r, s: {"axis": _axis(r, s), "slice_point": r.choice([[], [1]])},
    "Crop": lambda r, s: {"axis": r.choice([2, _axis(r, s)]), "offset": r.choice([[], [0], [1]])},
    "Flatten": lambda r, s: {"axis": _axis(r, s), "end_axis": r.choice([-1, -1, -2, 2])},
    "Reshape": lambda r, s: (
        {"shape": r.choice([[0, -1], [-1], [0, 0, -1], [0, -1, 1, 1], [1, -1], [0, 2, -1, 0]])}
        | r.choice([{}, _span(r, s)])
    ),
    "Tile": lambda r, s: {"axis": _axis(r, s), "tiles": r.randint(1, 3)},
}
FORK_OPTIONS = {
    "ReLU6": lambda r, s: {"negative_slope": r.choice([0, 0, 0.1])},
    "ShuffleChannel": lambda r, s: {"group": r.randint(1, 3)},
    "Permute": lambda r, s: {"order": r.sample(range(len(s)), r.randint(0, len(s)))},
    "Normalize": lambda r, s: {
        "across_spatial": _flip(r),
        "channel_shared": _flip(r),
        "eps": r.choice([1e-10, 0.1]),
    },
    "Interp": lambda r, s: r.choice(
        [{"zoom_factor": 2}, {"shrink_factor": 2}, {"height": r.randint(1, 9), "width": 4}]
    ),
    "PriorBox": lambda r, s: {
        "min_size": r.choice([[2], [2.5], [2, 3]]),
        "aspect_ratio": r.choice([[], [2], [2, 0.5], [1, 3]]),
        "flip": _flip(r),
        "clip": _flip(r),
        **r.choice([{}, {"max_size": [4.5]}, {"step": 2}, {"img_size": 20}, {"offset": 0.25}]),
        **r.choice([{}, {"variance": [0.1, 0.1, 0.2, 0.2]}]),
    },
}
_OFTEN = ("Convolution", "Convolution", "Deconvolution", "BatchNorm", "Scale", "Eltwise", "ReLU")
_TWO_BOTTOMS = {"Eltwise": 1, "Concat": 0.9, "Crop": 1, "PriorBox": 1, "Scale": 0.25, "Bias": 0.2}
_IN_PLACE = ("BatchNorm", "Dropout", "ELU", "PReLU", "ReLU", "Scale", "Sigmoid", "TanH", "Power")


def random_net(seed, options=OPTIONS | FORK_OPTIONS):
    """The layers, and values for the input."""
    r = random.Random(seed)
    shape = (r.randint(1, 2), r.choice([1, 2, 3, 4, 4]), r.randint(1, 7), r.randint(2, 7))
    layers, shapes, last = declared([], data=shape), {"data": shape}, "data"
    for number in range(r.randint(1, 5)):
        for _ in range(20):
            kind = r.choice(_OFTEN if r.random() < 0.4 else list(options))
            bottom = [last if r.random() < 0.85 else r.choice(list(shapes))]
            if r.random() < _TWO_BOTTOMS.get(kind, 0):
                bottom.insert(r.randint(0, 1), r.choice(list(shapes)))
            name = f"{kind.lower()}{number}"
            top = [name, f"{name}b"] if kind in ("Slice", "Split") else [name]
            if kind in _IN_PLACE and len(bottom) == 1 and bottom != ["data"] and _flip(r):
                top = bottom
            layer = {"name": name, "type": kind, "bottom": bottom, "top": top}
            layer |= options[kind](r, shapes[bottom[0]])
            found = _shapes([*layers, layer])
            if found and all(each and 0 < np.prod(each) < 5000 for each in found.values()):
                layers, shapes, last = [*layers, layer], found, r.choice(top)
                break
    return layers, np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def _shapes(layers):
    try:
        graph = build_graph(load_net(layers), Phase.TEST)
        known = infer_graph(graph).shapes
    except InputError:
        return None
    return {name: known[value] for name, value in graph.named.items()}
