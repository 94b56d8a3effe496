"""What the translation of one of Caffe2's operators works with."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from grouphead.formats.caffe2.operator import Operator
from grouphead.formats.caffe2.values import Matrix, Value
from grouphead.formats.translation import drafts
from grouphead.formats.translation.drafts import Computed, Draft


class Step(drafts.Step[Operator, Value]):
    def blob(self, index: int = 0) -> Computed:
        """An input as a top. A constant gets a Parameter layer."""
        if isinstance(value := self.value(index), Computed):
            return value
        values, top = self.constant(index), Computed(self.op.inputs[index])
        options = {"shape": list(values.shape)}
        self.drafts.append(
            Draft(top.name, "Parameter", (), [top], options, self.op.origin, [values])
        )
        return top

    def blobs(self) -> list[Computed]:
        return [self.blob(index) for index in range(max(len(self.values), 1))]

    def constant(self, index: int, axes: int | None = None) -> NDArray[Any]:
        """An input that the files must give. With `axes`, it has at least so many."""
        value = self.value(index)
        if not isinstance(value, np.ndarray) or value.dtype == object:
            raise self.op.error(
                f'its input "{self.op.inputs[index]}" must be a constant, but the init net gives '
                "it no value; check that the two files belong together"
            )
        if axes is not None and (value.ndim < axes or not value.size):
            raise self.op.error(f'its input "{self.op.inputs[index]}" has shape {value.shape}')
        return value

    def add(
        self,
        layer_type: str,
        *bottoms: Computed,
        weights: Sequence[NDArray[Any]] = (),
        phase: str | None = None,
        **options: Any,
    ) -> Computed:
        """Appends a layer that has one top, and gives that."""
        is_matrix = layer_type == "InnerProduct" and options.get("axis") == 1
        top = (Matrix if is_matrix else Computed)(self.op.outputs[0])
        name, origin = self.op.name or top.name, self.op.origin
        self.drafts.append(Draft(name, layer_type, bottoms, [top], options, origin, weights, phase))
        return top
