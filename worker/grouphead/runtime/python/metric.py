"""The base class of users' metrics, and how their sums are added up."""

import reprlib
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from numpy.typing import NDArray

from grouphead.errors import InputError
from grouphead.ir.shapes import describe
from grouphead.runtime.blob import Blob
from grouphead.runtime.python.layer import Layer

Sums = dict[str, NDArray[Any]]


class Metric(Layer):
    """A figure over a whole evaluation, which is the same for any batch size and worker count.

    Define `sums` and `result`, and declare the class as a layer of type Python with one top.
    `setup` may read `param_str`. It does nothing in a training step. In a net that you run by hand,
    its top has the result for that batch alone.
    """

    _mode: Literal["alone", "summed", "idle"] = "alone"
    _latest: Sums

    if TYPE_CHECKING:
        sums: Any
    else:

        def sums(self, *bottoms):
            """From one batch, as a NumPy array for each bottom, to a dict of numbers or arrays.

            The engine adds up each entry over all batches and workers, in int64 or float64.
            """
            raise InputError(f'{type(self).__name__} has no method "sums"; define it')

    def result(self, sums: Mapping[str, Any]) -> Any:
        """From the sums over the whole evaluation to a number, or a dict of numbers."""
        raise InputError(f'{type(self).__name__} has no method "result"; define it')

    def reshape(self, bottom: list[Blob], top: list[Blob]) -> None:
        if len(top) != 1:
            raise InputError(
                f"a metric has one top, but this has {len(top)}; to give several figures, return "
                "a dict from result"
            )
        for method in ("sums", "result"):
            if getattr(type(self), method) is getattr(Metric, method):
                raise InputError(f'{type(self).__name__} has no method "{method}"; define it')
        top[0].reshape(())

    def forward(self, bottom: list[Blob], top: list[Blob]) -> None:
        if self._mode == "idle":
            return
        self._latest = self._sums_of(bottom)
        if self._mode == "alone":
            figures = figures_of(self, self._latest)
            top[0].reshape(() if "" in figures else (len(figures),))
            top[0].data[...] = np.reshape(list(figures.values()), top[0].shape)

    def backward(self, top: list[Blob], propagate_down: list[bool], bottom: list[Blob]) -> None:
        raise InputError(
            "a metric has no gradient; remove its loss_weight, or write the loss as a layer"
        )

    def _sums_of(self, bottom: Sequence[Blob]) -> Sums:
        # Copies, since other layers read the same blobs.
        given = self.sums(*(np.array(blob.data) for blob in bottom))
        if not isinstance(given, Mapping) or not all(isinstance(key, str) for key in given):
            raise InputError(
                f"sums returned {_kind_of(given)}; return a dict of numbers or arrays by name, "
                'such as {"hits": hits, "count": len(label)}'
            )
        return {key: _widened(key, value) for key, value in given.items()}


def add_sums(total: Sums, more: Sums) -> None:
    """An entry that a batch lacks counts as zero."""
    for key, values in more.items():
        if key in total and total[key].shape != values.shape:
            raise InputError(
                f'the sum "{key}" is {describe(total[key].shape)} for one batch and '
                f"{describe(values.shape)} for another; sum over the samples, so that its shape "
                "does not depend on the batch"
            )
        total[key] = np.asarray(total[key] + values) if key in total else values


def figures_of(metric: Metric, sums: Sums) -> dict[str, float]:
    """By their names below the top's. A lone number has none, and a list's are `name/index`."""
    given = metric.result({key: values.copy()[()] for key, values in sums.items()})
    figures = {}
    for key, value in given.items() if isinstance(given, Mapping) else [("", given)]:
        numbers = _as_numbers(value)
        if numbers is None or numbers.ndim > 1:
            raise InputError(
                f"result returned {_kind_of(value)}{f' for {key!r}' * (key != '')}; return a "
                "number, or a dict of numbers"
            )
        if not numbers.ndim:
            figures[str(key)] = float(numbers)
        for index, number in enumerate(numbers if numbers.ndim else ()):
            figures[f"{key}/{index}".removeprefix("/")] = float(number)
    return figures


def _widened(key: str, value: object) -> NDArray[Any]:
    if (numbers := _as_numbers(value)) is None:
        raise InputError(
            f'sums returned {_kind_of(value)} for "{key}"; give a number or an array of numbers'
        )
    return numbers.astype(np.float64 if numbers.dtype.kind == "f" else np.int64, order="C")


def _as_numbers(value: object) -> NDArray[Any] | None:
    try:
        numbers = np.asarray(value)
    except (TypeError, ValueError):
        return None
    return numbers if numbers.dtype.kind in "biuf" else None


def _kind_of(value: object) -> str:
    if isinstance(value, Mapping) and not all(isinstance(key, str) for key in value):
        return "a dict whose keys are not all text"
    if isinstance(value, np.ndarray) and value.ndim:
        return f"an array of {describe(value.shape)} of {value.dtype}"
    return reprlib.repr(value)
