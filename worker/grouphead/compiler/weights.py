"""Matches stored weights to a net's parameters, by layer name."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

from grouphead.compiler.parameters import ParameterTable, ParameterUse, StoredParameter
from grouphead.errors import InputError, Location
from grouphead.ir.shapes import Shape, describe
from grouphead.layers.base import ShapeError

Weights = Mapping[str, Sequence[NDArray[Any]]]
"""Each layer's parameters, under the layer's name."""


@dataclass(frozen=True)
class WeightReport:
    """Layer names: those that took stored weights, those that found none, and those left over."""

    loaded: tuple[str, ...]
    fresh: tuple[str, ...]
    unused: tuple[str, ...]

    def __str__(self) -> str:
        groups = {"loaded": self.loaded, "fresh": self.fresh, "unused": self.unused}
        return "\n".join(f"{key}: {', '.join(names) or '-'}" for key, names in groups.items())

    def of(self, layers: Collection[str]) -> "WeightReport":
        """As it would be if the stored weights had been only those of `layers`."""
        fresh = (*(name for name in self.loaded if name not in layers), *self.fresh)
        loaded, unused = ((n for n in each if n in layers) for each in (self.loaded, self.unused))
        return WeightReport(tuple(loaded), fresh, tuple(unused))

    def require_a_match(self, where: Location | None) -> None:
        if self.fresh and not self.loaded:
            raise InputError(
                f"no layer of these weights ({', '.join(self.unused[:8]) or 'none'}) has the name "
                f"of a layer of the net ({', '.join(self.fresh[:8])}); are they for another net?",
                where,
            )


def match_weights(
    table: ParameterTable, weights: Weights
) -> tuple[dict[StoredParameter, NDArray[Any]], WeightReport]:
    values = {}
    for node, uses in table.uses.items():
        if node.name not in weights:
            continue
        try:
            arrays = node.layer.from_stored(weights[node.name])
        except ShapeError as error:
            raise node.spec.error(str(error), error.option) from None
        pairs = [(use, arrays[use.index]) for use in uses if _is_stored(use, arrays)]
        missing = [use for use in uses[len(arrays) :] if _is_owner(use)]
        fit = all(fits(array.shape, use.shape) for use, array in pairs)
        if missing or len(arrays) > len(uses) or not fit:
            stored, wanted = [array.shape for array in arrays], [use.shape for use in uses]
            raise node.spec.error(
                f"the stored weights are ({', '.join(map(describe, stored))}), but the layer "
                f"needs ({', '.join(map(describe, wanted))}); to start it afresh, rename the layer"
            )
        values.update({use.entry: array for use, array in pairs})
    found = {
        node.name: all(use.entry in values for use in uses) for node, uses in table.uses.items()
    }
    return values, WeightReport(
        loaded=tuple(name for name in found if found[name]),
        fresh=tuple(name for name in found if not found[name]),
        unused=tuple(name for name, arrays in weights.items() if arrays and name not in found),
    )


def _is_stored(use: ParameterUse, arrays: Sequence[NDArray[Any]]) -> bool:
    # Caffe's HDF5 files hold a shared parameter under its owner alone.
    return use.index < len(arrays) and (arrays[use.index].size > 0 or _is_owner(use))


def _is_owner(use: ParameterUse) -> bool:
    return (use.node, use.index) == (use.entry.owner, use.entry.index)


def fits(stored: Shape, wanted: Shape) -> bool:
    # Old caffemodels pad every shape to four axes, with ones in front.
    return stored in (wanted, (1,) * (4 - len(wanted)) + wanted)
