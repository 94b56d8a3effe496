"""A user's traced layer as the compiler sees it: a layer type like any other."""

import copy
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any, ClassVar, Self

from pydantic import InstanceOf

from grouphead.errors import InputError
from grouphead.ir import ops
from grouphead.ir.shapes import Shape
from grouphead.layers.base import (
    ANY_NUMBER,
    SUM,
    DeclaredParameter,
    Divisor,
    LayerType,
    Operands,
    Ops,
    ShapeError,
)
from grouphead.layers.external import Python
from grouphead.spec.net import LayerSpec, Phase
from grouphead.traced.layer import TracedLayer
from grouphead.traced.samples import SampleUse, find_sample_use
from grouphead.traced.tracer import Tracer, TracingError
from grouphead.user_code.loading import import_user_object


class Traced(LayerType):
    """What it does with the samples is known only after `following_samples`."""

    bottom_count: ClassVar = ANY_NUMBER
    top_count: ClassVar = range(ANY_NUMBER.stop)
    tracer: InstanceOf[Tracer]
    use: InstanceOf[SampleUse] | None = None

    def following_samples(
        self, bottoms: Sequence[Shape], *, has_factor: bool, passed_on: Collection[int] = ()
    ) -> Self:
        draws = any(isinstance(op, ops.Uniform) for op in self.tracer.trace(bottoms).ops)
        try:
            use = find_sample_use(self.tracer.trace, bottoms, passed_on)
        except InputError:
            use = SampleUse(mixes=True)  # It takes only one number of samples.
        if use.divisor == SUM and not has_factor:
            use = SampleUse(mixes=True)
        return self.model_copy(update={"use": replace(use, is_random=draws)})

    def instance_over(self, blobs: list[Any]) -> TracedLayer:
        """The user's object, for a net whose parameters these are."""
        instance = copy.copy(self.tracer.instance)
        vars(instance)["_grouphead_context"] = replace(self.tracer.context, blobs=blobs)
        return instance

    def top_shapes(self, bottoms: Sequence[Shape], top_count: int) -> Sequence[Shape]:
        try:
            return [top.shape for top in self.tracer.trace(bottoms).tops]
        except TracingError as error:
            if (0,) in bottoms:
                raise ShapeError(f"it cannot be traced ({error})") from None
            raise

    def parameters(self, bottoms: Sequence[Shape]) -> Sequence[DeclaredParameter]:
        self.tracer.trace(bottoms)
        return list(self.tracer.context.parameters.values())

    def has_parameters(self, bottom_count: int) -> bool:
        return bool(self.tracer.context.parameters)

    def divisor(self) -> Divisor | None:
        return self.use.divisor if self.use else None

    def mixes_samples(self, phase: Phase) -> bool:
        return self.use is not None and self.use.mixes

    def is_random(self, phase: Phase) -> bool:
        return self.use is not None and self.use.is_random

    def forward(self, io: Operands) -> Ops:
        return self.tracer.trace([bottom.shape for bottom in io.bottom]).ops_on(io)


def as_traced(
    layer: LayerType, spec: LayerSpec, phase: Phase, python_path: Sequence[str]
) -> Traced | None:
    """None unless it is a Python layer whose class is a `TracedLayer`."""
    if not isinstance(layer, Python):
        return None
    found = layer.layer
    if isinstance(found, str):
        try:
            found = import_user_object(layer.module, found, python_path, None)
        except InputError:
            # The net says why in its turn, unless an earlier layer's setup has made it importable.
            return None
    if not (isinstance(found, type) and issubclass(found, TracedLayer)):
        return None
    return Traced(tracer=Tracer(found, spec, layer.param_str, phase))
