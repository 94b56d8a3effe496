"""oneDNN's convolutions, and its changes of layout.

A convolution's weights are reordered from Caffe's layout to the kernel's: at each launch, unless
they are constant.
"""

import functools
from collections.abc import Mapping

import numpy as np

from grouphead.backends.base import (
    Buffers,
    HostArray,
    Launch,
    Packable,
    Placer,
    Staged,
    aligned,
    in_order,
    view,
)
from grouphead.backends.cpu.engine import Attributes, Engine, PrimitiveDescriptor, views
from grouphead.backends.cpu.library import ArgumentRole, Dims, Enumerator, UnsupportedError
from grouphead.backends.cpu.loops import FEWEST_ELEMENTS
from grouphead.ir import ops
from grouphead.ir.frames import is_dense
from grouphead.ir.tensors import Tensor


class _Problem:
    """One convolution as oneDNN describes it, and a plan for each of its three passes."""

    def __init__(
        self, engine: Engine, geometry: ops.ConvGeometry, x: Tensor, weights: Tensor, y: Tensor
    ) -> None:
        if len(geometry.stride) > 3:
            raise UnsupportedError("oneDNN convolves over three axes at most")
        if geometry.groups > 1:
            weights = weights.reshape(
                geometry.groups, y.shape[1] // geometry.groups, *weights.shape[1:]
            )
        self._engine, self._caffe_weights = engine, weights
        self._x, self._y = engine.layout(x), engine.layout(y)
        self._weights = engine.any_layout(weights.shape)
        self.caffe_weights = engine.layout(weights)
        gaps = Dims(*(dilation - 1 for dilation in geometry.dilation))
        self._window = (Dims(*geometry.stride), gaps, Dims(*geometry.pad), Dims(*geometry.pad))

    def forward(self, bias: Tensor | None, attributes: Attributes) -> PrimitiveDescriptor:
        layouts = (self._x, self._weights, bias and self._engine.layout(bias), self._y)
        kind = (Enumerator.FORWARD_TRAINING, Enumerator.CONVOLUTION_DIRECT)
        problem = (*kind, *layouts, *self._window)
        return self._engine.plan("convolution_forward", *problem, attributes=attributes)

    def backward_data(self) -> PrimitiveDescriptor:
        return self._backward("convolution_backward_data", self._x, self._weights, self._y)

    def backward_weights(self, bias: Tensor | None) -> PrimitiveDescriptor:
        layouts = (self._x, self._weights, bias and self._engine.layout(bias), self._y)
        return self._backward("convolution_backward_weights", *layouts)

    def after_reorder(
        self, plan: PrimitiveDescriptor, tensors: Mapping[ArgumentRole, Tensor | None]
    ) -> Placer:
        weights = self._caffe_weights

        @functools.cache
        def reordering() -> tuple[PrimitiveDescriptor, HostArray]:
            reorder = self._engine.reorder(self.caffe_weights, plan.layout(ArgumentRole.WEIGHTS))
            return reorder, self._engine.staging.take(plan.size(ArgumentRole.WEIGHTS))

        def place(memory: Buffers) -> Launch:
            arrays = views(tensors, memory)
            if isinstance(constant := memory[weights.storage], Packable):
                return plan.bind({**arrays, ArgumentRole.WEIGHTS: plan.packed(weights, constant)})
            reorder, staged = reordering()
            copy = reorder.bind({ArgumentRole.SRC: view(weights, memory), ArgumentRole.DST: staged})
            return in_order([copy, plan.bind({**arrays, ArgumentRole.WEIGHTS: staged})])

        return place

    def _backward(self, kind: str, *layouts: object) -> PrimitiveDescriptor:
        """The last argument is a forward plan as a hint, of which convolutions make no use."""
        return self._engine.plan(kind, Enumerator.CONVOLUTION_DIRECT, *layouts, *self._window, None)


@Staged
def bind_forward(engine: Engine, op: ops.ConvForward) -> Placer:
    problem = _Problem(engine, op.geometry, op.x, op.weights, op.y)
    tensors = {ArgumentRole.SRC: op.x, ArgumentRole.BIAS: op.bias, ArgumentRole.DST: op.y}
    plan = problem.forward(op.bias, Attributes(op.accumulate, op.ceiling, op.relu))
    return problem.after_reorder(plan, tensors)


@Staged
def bind_backward_data(engine: Engine, op: ops.ConvBackwardData) -> Placer:
    problem = _Problem(engine, op.geometry, op.dx, op.weights, op.dy)
    tensors = {ArgumentRole.DIFF_DST: op.dy, ArgumentRole.DIFF_SRC: op.dx}
    return problem.after_reorder(problem.backward_data(), tensors)


@Staged
def bind_backward_weights(engine: Engine, op: ops.ConvBackwardWeights) -> Placer:
    problem = _Problem(engine, op.geometry, op.x, op.dweights, op.dy)
    plan = problem.backward_weights(op.dbias)
    size, filters = aligned(plan.size(ArgumentRole.DIFF_WEIGHTS)), op.dweights.shape[0]
    staged = engine.staging.take(size + filters)
    reorder = engine.reorder(
        plan.layout(ArgumentRole.DIFF_WEIGHTS), problem.caffe_weights, add=True
    )

    def place(memory: Buffers) -> Launch:
        arrays = views({ArgumentRole.SRC: op.x, ArgumentRole.DIFF_DST: op.dy}, memory)
        arrays[ArgumentRole.DIFF_WEIGHTS] = staged
        additions = [
            reorder.bind({ArgumentRole.SRC: staged, ArgumentRole.DST: view(op.dweights, memory)})
        ]
        if op.dbias is not None:
            dbias, term = view(op.dbias, memory), staged[size : size + filters]
            arrays[ArgumentRole.DIFF_BIAS] = term
            additions.append(functools.partial(np.add, dbias, term, dbias))
        return in_order([plan.bind(arrays), *additions])

    return place


@Staged
def bind_reorder(engine: Engine, op: ops.Map) -> Placer:
    """A change from one dense layout to another."""
    out, source = op.out, op.expression
    if out.size < FEWEST_ELEMENTS or len(out.shape) > len(Dims()) or not is_dense(out):
        raise UnsupportedError("the output is small, or has gaps")
    if not isinstance(source, Tensor) or source.shape != out.shape or not is_dense(source):
        raise UnsupportedError("the map is no copy of a dense tensor")
    plan = engine.reorder(engine.layout(source), engine.layout(out))
    return lambda memory: plan.bind(
        views({ArgumentRole.SRC: source, ArgumentRole.DST: out}, memory)
    )
