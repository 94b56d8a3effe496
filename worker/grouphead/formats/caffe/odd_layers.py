"""Layers that Caffe accepts, and a YAML net would not, rewritten as ones that mean the same."""

import logging
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from grouphead.formats.caffe.caffemodel import distinct_names
from grouphead.spec.net import LayerSpec

# Beside its type. A filler ignores all of its other fields.
_READ_BY_FILLER = {
    "constant": ("value",),
    "uniform": ("min", "max"),
    "gaussian": ("mean", "std", "sparse"),
    "xavier": ("variance_norm",),
    "msra": ("variance_norm",),
    "positive_unitball": (),
    "bilinear": (),
}
_BOUNDS = {"Clip": ("min", "max"), "Threshold": ("threshold",)}
_LARGEST = float(np.finfo(np.float32).max)

_WITH_WEIGHTS = frozenset(
    "BatchNorm Bias Convolution Deconvolution Embed InnerProduct LSTM Parameter PReLU RNN "  # noqa: SIM905
    "Scale".split()
)
# Caffe's code for these writes to the top before it has read all of the bottom.
_NEVER_IN_PLACE = ("Convolution", "Deconvolution", "Eltwise", "InnerProduct", "LRN", "Pooling")


def plain_layers(layers: Sequence[LayerSpec]) -> list[LayerSpec]:
    """Ordinary layers stay as they are. A note tells of each whose result may not be Caffe's."""
    return _named_apart([_plain(layer) for layer in layers])


def _plain(layer: LayerSpec) -> LayerSpec:
    options = dict(layer.options)
    for key in _unread_and_odd(layer):
        del options[key]
    for key, value in options.items():
        if key == "data_filler":
            options[key] = [_plain_filler(each) for each in value]
        elif key.endswith("filler") and isinstance(value, dict):
            options[key] = _plain_filler(value)
        elif key in _BOUNDS.get(layer.type, ()) and math.isinf(value):
            options[key] = math.copysign(_LARGEST, value)
    ratio = options.get("dropout_ratio", 0)
    if layer.type == "Dropout" and options.get("scale_train", True) and not 0 <= ratio < 1:
        options["dropout_ratio"] = 0
        _note(
            layer,
            f"dropout_ratio {ratio:g} is not from 0 to below 1, so nothing is dropped, as in "
            "Caffe's test phase; Caffe cannot train with it",
        )
    if _overwrites_its_bottom(layer):
        _note(
            layer,
            f"in Caffe, {layer.type} in place overwrites values that it has yet to read; here it "
            "does not, so the results may differ",
        )
    return layer if options == layer.options else layer.model_copy(update={"options": options})


def _unread_and_odd(layer: LayerSpec) -> Iterator[str]:
    """The options that this layer never reads, and whose values it could not use."""
    options, unread = layer.options, set[str]()
    if not options.get("bias_term", layer.type != "Scale"):
        unread.add("bias_filler")
    if layer.type in ("Scale", "Bias") and len(layer.bottom) > 1:
        unread |= {"filler", "num_axes"}
    if layer.type == "Im2col":
        unread |= {"weight_filler", "bias_filler", "group"}
    for key in unread & options.keys():
        if key.endswith("filler"):
            is_odd = options[key].get("type", "constant") not in _READ_BY_FILLER
        else:
            is_odd = options[key] < (1 if key == "group" else -1)
        if is_odd:
            yield key
    sides = {"kernel_h", "kernel_w"} & options.keys()
    if layer.type == "Pooling" and "kernel_size" in options and len(sides) == 1:
        yield from sides


def _plain_filler(filler: dict[str, Any]) -> dict[str, Any]:
    read = _READ_BY_FILLER.get(filler.get("type", "constant").lower(), tuple(filler))

    def is_odd(key: str, value: Any) -> bool:
        least = {"std": 0, "sparse": -1}.get(key, -math.inf)
        return not isinstance(value, str) and not (math.isfinite(value) and value >= least)

    return {key: value for key, value in filler.items() if key in read or not is_odd(key, value)}


def _overwrites_its_bottom(layer: LayerSpec) -> bool:
    if layer.type == "Eltwise" and layer.options.get("operation") == "PROD":
        return False
    is_in_place = any(top == bottom for top, bottom in zip(layer.top, layer.bottom, strict=False))
    return is_in_place and layer.type in _NEVER_IN_PLACE


def _named_apart(layers: list[LayerSpec]) -> list[LayerSpec]:
    """Weights are stored by name, so layers that have them, and run together, need their own."""
    groups: dict[object, list[int]] = {}
    for index, layer in enumerate(layers):
        is_given = layer.type in ("Scale", "Bias") and len(layer.bottom) > 1
        if layer.type in _WITH_WEIGHTS and (not is_given or layer.options.get("bias_term")):
            groups.setdefault((layer.include, layer.exclude), []).append(index)
    for indices in groups.values():
        names = [layers[index].name for index in indices]
        counts = Counter(names)
        for index, name in zip(indices, distinct_names(names), strict=True):
            if name != (layer := layers[index]).name:
                _note(
                    layer,
                    f"{counts[layer.name]} layers with weights have this name, so this one is "
                    f'called "{name}" here; Caffe would load all their weights into the first',
                )
                layers[index] = layer.model_copy(update={"name": name})
    return layers


def _note(layer: LayerSpec, message: str) -> None:
    logging.getLogger("grouphead").warning(str(layer.error(message)))
