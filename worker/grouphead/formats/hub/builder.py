"""Writes PyTorch's modules as layers, and takes their weights from a model's tensors.

A layer has its module's name. Each parameter has its tensor's key as its `name`, and the tensor's
shape, which is all that an export needs to know.
"""

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from numpy.typing import NDArray

from grouphead.formats.hub.repository import CONFIG, Repository
from grouphead.formats.pretrained_model import Pretrained
from grouphead.formats.tensor_files import Tensors
from grouphead.spec.base import Origin
from grouphead.spec.data import Transform
from grouphead.spec.net import LayerSpec, NetSpec, ParamSpec, check_layer_count

_ACTIVATIONS: dict[str, tuple[str, dict[str, Any]]] = {
    "relu": ("ReLU", {}),
    "relu6": ("ReLU6", {}),
    "gelu": ("GELU", {}),
    "gelu_new": ("GELU", {"approximate": "tanh"}),
    "gelu_fast": ("GELU", {"approximate": "tanh"}),
    "gelu_pytorch_tanh": ("GELU", {"approximate": "tanh"}),
    "quick_gelu": ("Swish", {"beta": 1.702}),
    "silu": ("Swish", {}),
    "swish": ("Swish", {}),
    "sigmoid": ("Sigmoid", {}),
}

_FRESH_CLASSES = 2
"""Of a head that the file lacks, as in transformers. A job replaces it."""


class Builder:
    """Each method that adds layers takes the blob to read, and gives the blob that they write."""

    def __init__(self, repository: Repository) -> None:
        self.repository = repository
        where = repository.where
        self._origin = Origin(file=where.file, line=where.line) if where else Origin()
        self._layers: list[LayerSpec] = []
        self._weights: dict[str, list[NDArray[Any]]] = {}
        self._used: set[str] = set()
        self._heads: list[str] = []

    @cached_property
    def tensors(self) -> Tensors:
        """Not fetched until they are needed, so that an unknown variant costs no download."""
        return self.repository.tensors()

    def add_prefix(self, prefix: str) -> None:
        """A transformers model that was saved with no head has none before its keys."""
        if not any(key.startswith(prefix) for key in self.tensors):
            self.tensors = {prefix + key: tensor for key, tensor in self.tensors.items()}

    def ignore(self, pattern: str) -> None:
        self._used |= set(filter(re.compile(pattern).fullmatch, self.tensors))

    def has(self, module: str) -> bool:
        return f"{module}.weight" in self.tensors

    def numbered(self, start: str, count: int | None = None) -> list[str]:
        """`start` with the number of each such module. `count` is what the config says."""
        numbers = {key[len(start) :].split(".")[0] for key in self.tensors if key.startswith(start)}
        found = sum(each.isdecimal() for each in numbers)
        if count not in (None, found):
            raise self.repository.error(
                f'its weights have {found} of "{start}N", but its {CONFIG} says {count}; '
                "copy both from the same model"
            )
        return [f"{start}{index}" for index in range(max(found, 1))]

    def shape(self, key: str, axes: int) -> tuple[int, ...]:
        if key not in self.tensors:
            raise self.repository.unsupported(
                f'its weights have no "{key}", so they are incomplete or of another architecture'
            )
        tensor = self.tensors[key]
        if not tensor.size:
            raise self.repository.error(
                f'"{key}" holds no floats of 16 bits or more; give a model that is not quantised'
            )
        if tensor.ndim != axes:
            raise self.repository.unsupported(f'"{key}" has {tensor.ndim} axes, and not {axes}')
        return tuple(tensor.shape)

    def add(
        self,
        name: str,
        kind: str,
        bottom: str | Sequence[str],
        keys: Sequence[str] = (),
        **options: Any,
    ) -> str:
        """A layer whose parameters are the tensors `keys`, which `shape` has checked."""
        check_layer_count(len(self._layers) + 1, self._origin)
        self._layers.append(
            LayerSpec(
                name=name,
                type=kind,
                bottom=(bottom,) if isinstance(bottom, str) else tuple(bottom),
                top=(name,),
                param=tuple(ParamSpec(name=key) for key in keys),
                options=options,
                origin=self._origin,
            )
        )
        # A shared parameter is stored once, and a new head's not at all.
        if any(key in self.tensors and key not in self._used for key in keys):
            self._weights[name] = [self.tensors[key] for key in keys]
        self._used.update(keys)
        return name

    def input(self, *shape: int) -> str:
        return self.add("data", "Input", (), shape=[1, *shape])

    def parameter(self, name: str, key: str, axes: int, for_each_of: Sequence[str] = ()) -> str:
        shape = list(self.shape(key, axes))
        return self.add(name, "Constant", for_each_of, [key], shape=shape, learn=True)

    def convolution(
        self, name: str, x: str, stride: int = 1, pad: int | None = None, group: int = 1
    ) -> str:
        """Unless `pad` is given, it is half of the kernel."""
        outputs, _, *kernel = self.shape(f"{name}.weight", 4)
        if kernel[0] != kernel[1]:
            raise self.repository.unsupported(f'the kernel of "{name}" is not square')
        keys = self._keys(name)
        options = {"stride": stride, "pad": kernel[0] // 2 if pad is None else pad, "group": group}
        options |= {"num_output": outputs, "kernel_size": kernel[0], "bias_term": len(keys) > 1}
        return self.add(name, "Convolution", x, keys, **options)

    def depthwise(self, name: str, x: str, stride: int = 1, pad: int | None = None) -> str:
        return self.convolution(name, x, stride, pad, self.shape(f"{name}.weight", 4)[0])

    def linear(self, name: str, x: str, axis: int = -1, transpose: bool = False) -> str:
        outputs, keys = self.shape(f"{name}.weight", 2)[transpose], self._keys(name)
        options = {"axis": axis, "transpose": transpose, "bias_term": len(keys) > 1}
        return self.add(name, "InnerProduct", x, keys, num_output=outputs, **options)

    def head(self, name: str, x: str) -> str:
        """A classifier, which is made afresh if the file has none."""
        self._heads.append(name)
        filler = {"type": "gaussian", "std": 0.01}
        classes, keys = _FRESH_CLASSES, [f"{name}.weight", f"{name}.bias"]
        if any(key in self.tensors for key in keys):
            classes, keys = self.shape(keys[0], 2)[0], self._keys(name)
        options = {"num_output": classes, "bias_term": len(keys) > 1, "weight_filler": filler}
        return self.add(name, "InnerProduct", x, keys, **options)

    def batch_norm(self, name: str, x: str, eps: float = 1e-5, momentum: float = 0.1) -> str:
        parts = ("weight", "bias", "running_mean", "running_var")
        keys = [self._vector(f"{name}.{part}") for part in parts]
        self._used.add(f"{name}.num_batches_tracked")
        return self.add(name, "BatchNormalization", x, keys, eps=eps, momentum=momentum)

    def layer_norm(self, name: str, x: str, eps: float, axis: int = -1) -> str:
        keys = [self._vector(f"{name}.{part}") for part in ("weight", "bias")]
        return self.add(name, "LayerNorm", x, keys, eps=eps, axis=axis, num_axes=1)

    def layer_scale(self, name: str, x: str, key: str, axis: int) -> str:
        """Nothing, unless there is such a tensor."""
        if key not in self.tensors:
            return x
        return self.add(name, "Scale", x, [self._vector(key)], axis=axis)

    def activation(self, name: str, x: str, function: str) -> str:
        if function == "hard_swish":
            gate = self.activation(f"{name}.gate", x, "hard_sigmoid")
            return self.add(name, "Eltwise", (x, gate), operation="PROD")
        if function == "hard_sigmoid":
            line = self.add(f"{name}.line", "Power", x, scale=1 / 6, shift=0.5)
            return self.add(name, "Clip", line, min=0, max=1)
        if function not in _ACTIVATIONS:
            raise self.repository.unsupported(f'Grouphead has no activation "{function}"')
        kind, options = _ACTIVATIONS[function]
        return self.add(name, kind, x, **options)

    def dropout(self, name: str, x: str, rate: float, kind: str = "Dropout") -> str:
        return self.add(name, kind, x, dropout_ratio=rate) if rate else x

    def drop_path(self, name: str, x: str, rate: float) -> str:
        return self.dropout(name, x, rate, "DropPath")

    def sum(self, name: str, *terms: str) -> str:
        return self.add(name, "Eltwise", terms)

    def global_pool(self, name: str, x: str) -> str:
        return self.add(name, "Pooling", x, pool="AVE", global_pooling=True)

    def squeeze_excite(
        self, name: str, x: str, convolutions: Sequence[str], functions: Sequence[str]
    ) -> str:
        """Weighs each channel by what two convolutions make of the channels' means."""
        gate = self.global_pool(f"{name}.pool", x)
        for part, function in zip(convolutions, functions, strict=True):
            gate = self.convolution(f"{name}.{part}", gate)
            gate = self.activation(f"{name}.{part}.act", gate, function)
        return self.add(f"{name}.scale", "Arithmetic", (x, gate), operation="MULTIPLY")

    def classifier(self, names: Sequence[str], preprocessing: Transform | None) -> Pretrained:
        head, *others = self._heads
        fits = head in self._weights and len(names) == len(self._weights[head][0])
        return replace(
            self.finish(),
            task="classify",
            head=head,
            other_heads=tuple(others),
            class_names=tuple(names) if fits else (),
            preprocessing=preprocessing,
        )

    def finish(self) -> Pretrained:
        if unused := sorted(self.tensors.keys() - self._used):
            more = f" and {len(unused) - 1} more" if unused[1:] else ""
            raise self.repository.unsupported(
                f'its weights have "{unused[0]}"{more}, for which the architecture that Grouphead '
                "builds has no place"
            )
        *layers, last = self._layers
        layers.append(last.model_copy(update={"top": ("scores",)}))
        net = NetSpec(layers=tuple(layers), origin=self._origin)
        return Pretrained(net, self._weights, files=self.repository.small_files())

    def _keys(self, module: str) -> list[str]:
        bias = f"{module}.bias"
        return [f"{module}.weight", *([self._vector(bias)] if bias in self.tensors else [])]

    def _vector(self, key: str) -> str:
        self.shape(key, 1)
        return key


def rising(rate: float, count: int) -> list[float]:
    """Stochastic depth's rate for each of so many blocks: from nothing up to `rate`."""
    return [rate * index / max(count - 1, 1) for index in range(count)]
