"""`self.xp` of a traced layer: the array API standard, and a few functions that nets need."""

import difflib
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

import grouphead.traced.indexing  # noqa: F401
from grouphead.ir import ops
from grouphead.ir.shapes import Shape
from grouphead.ir.tensors import Tensor
from grouphead.traced import reductions
from grouphead.traced.arrays import (
    FUNCTIONS,
    USE_LAYER,
    Array,
    UntraceableError,
    as_dtype,
    asarray,
    broadcast,
    current_trace,
    new_tensor,
    promoted,
    record,
)
from grouphead.traced.manipulation import as_shape

_NO_KEY = Tensor.new("random key, which the net gives later", (3,))


class _Namespace:
    def __init__(self, name: str, members: Mapping[str, Any]) -> None:
        self.__name__ = name
        vars(self).update({key: each for key, each in members.items() if key[0] != "_"})

    def __getattr__(self, name: str) -> Any:
        close = difflib.get_close_matches(name, [*vars(self)], n=1, cutoff=0.75)
        fix = f"use {self.__name__}.{close[0]} if you meant that" if close else "do without it"
        raise AttributeError(f"a traced layer has no {self.__name__}.{name}; {fix}, or {USE_LAYER}")


def _drawn_shape(size: Any, *parameters: Any) -> Shape:
    """As in NumPy, each element of the result has a draw of its own."""
    needed = broadcast(*(asarray(each).shape for each in parameters))
    shape = needed if size is None else as_shape(size)
    if broadcast(shape, needed) != shape:
        raise ValueError(f"parameters of shape {needed} do not broadcast to the size {shape}")
    return shape


def _uniform(low: Any = 0.0, high: Any = 1.0, size: Any = None) -> Any:
    if current_trace().setup is None:
        raise UntraceableError(
            "self.xp.random draws anew in each pass, so call it in forward; to start a parameter "
            "at random, give it a filler"
        )
    if isinstance(low, tuple):
        raise TypeError("the first two arguments are the bounds; give the shape as size=")
    out = new_tensor("random", _drawn_shape(size, low, high))
    record(ops.Uniform(out, _NO_KEY, 0))
    return Array(out, out.shape) * (asarray(high) - low) + low


def _random(size: Any = None) -> Any:
    return _uniform(size=size)


def _standard_normal(size: Any = None) -> Any:
    """By the Box-Muller transform."""
    radius = XP.sqrt(-2 * XP.log1p(-_random(size)))
    return radius * XP.cos(_uniform(0, 2 * math.pi, size))


def _normal(loc: Any = 0.0, scale: Any = 1.0, size: Any = None) -> Any:
    if isinstance(loc, tuple):
        raise TypeError("the first two arguments are the mean and scale; give the shape as size=")
    return _standard_normal(_drawn_shape(size, loc, scale)) * scale + loc


def _dtype_of(given: Any) -> np.dtype[Any]:
    is_value = isinstance(given, Array | bool | int | float)
    return asarray(given).dtype if is_value else as_dtype(given)


_RANDOM = {
    "random": _random,
    "uniform": _uniform,
    "standard_normal": _standard_normal,
    "normal": _normal,
}
_LINALG = {
    **{name: FUNCTIONS[name] for name in ("matmul", "matrix_transpose", "tensordot", "vecdot")},
    "outer": reductions.outer,
    "vector_norm": reductions.vector_norm,
}

XP: Any = _Namespace(
    "self.xp",
    {
        **FUNCTIONS,
        **{name: np.dtype(name) for name in ("bool", "int32", "int64", "float32")},
        **{name: getattr(np, name) for name in ("e", "inf", "nan", "newaxis", "pi", "isdtype")},
        "finfo": lambda given: np.finfo(_dtype_of(given)),
        "iinfo": lambda given: np.iinfo(_dtype_of(given)),
        "result_type": lambda *given: promoted(*map(_dtype_of, given)),
        "can_cast": lambda given, to: np.can_cast(_dtype_of(given), as_dtype(to)),
        "linalg": _Namespace("self.xp.linalg", _LINALG),
        "random": _Namespace("self.xp.random", _RANDOM),
    },
)
