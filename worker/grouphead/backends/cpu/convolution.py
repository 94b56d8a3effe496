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
from grouphead.backends.cpu.engine import (
    Attributes,
    ChosenLayout,
    Engine,
    PrimitiveDescriptor,
    views,
)
from grouphead.backends.cpu.library import ArgumentRole, Dims, Enumerator, UnsupportedError
from grouphead.backends.cpu.loops import FEWEST_ELEMENTS
from grouphead.ir import ops
from grouphead.ir.frames import is_dense
from grouphead.ir.tensors import Tensor


class _Staging:
    """Weights or their gradient in a kernel's layout, and the copy from or to Caffe's.

    Images of other sizes mostly get the same layout, and then share the copies. After the `size`
    reals of the weights, the block has room for a bias's gradient.
    """

    def __init__(
        self,
        engine: Engine,
        weights: Tensor,
        chosen: ChosenLayout,
        size: int,
        role: ArgumentRole,
        filters: int,
    ) -> None:
        self._engine, self._is_gradient = engine, role == ArgumentRole.DIFF_WEIGHTS
        self.size = aligned(size)
        self.block = engine.staging.take(self.size + filters)
        if self._is_gradient:
            self._reorder = engine.reorder(chosen.handle, engine.layout(weights), add=True)
        else:
            self._reorder = engine.reorder(engine.layout(weights), chosen.handle)

    def bind(self, caffes: HostArray) -> Launch:
        source, target = (self.block, caffes) if self._is_gradient else (caffes, self.block)
        return self._engine.shared(
            (self, caffes.ctypes.data),
            lambda: self._reorder.bind({ArgumentRole.SRC: source, ArgumentRole.DST: target}),
        )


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
        self._filters = y.shape[1]
        self._x, self._y = engine.layout(x), engine.layout(y)
        self._weights = engine.any_layout(weights.shape)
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
        staging: list[_Staging] = []

        def place(memory: Buffers) -> Launch:
            arrays = views(tensors, memory)
            if isinstance(constant := memory[weights.storage], Packable):
                return plan.bind({**arrays, ArgumentRole.WEIGHTS: plan.packed(weights, constant)})
            if not staging:
                staging.append(self.staging(plan, ArgumentRole.WEIGHTS))
            arrays[ArgumentRole.WEIGHTS] = staging[0].block
            return in_order([staging[0].bind(view(weights, memory)), plan.bind(arrays)])

        return place

    def staging(self, plan: PrimitiveDescriptor, role: ArgumentRole) -> "_Staging":
        weights, chosen = self._caffe_weights, ChosenLayout(plan, role)
        return self._engine.shared(
            (weights.shape, weights.strides, role, chosen),
            lambda: _Staging(self._engine, weights, chosen, plan.size(role), role, self._filters),
        )

    def _backward(self, kind: str, *layouts: object) -> PrimitiveDescriptor:
        """The last argument is a forward plan as a hint, of which convolutions make no use."""
        return self._engine.plan(kind, Enumerator.CONVOLUTION_DIRECT, *layouts, *self._window, None)


@Staged
def bind_forward(engine: Engine, op: ops.ConvForward) -> Placer:
    problem = _Problem(engine, op.geometry, op.x, op.weights, op.y)
    tensors = {ArgumentRole.SRC: op.x, ArgumentRole.BIAS: op.bias, ArgumentRole.DST: op.y}

    def prepare(quick: bool) -> Placer:
        attributes = Attributes(op.accumulate, op.ceiling, op.relu, quick)
        return problem.after_reorder(problem.forward(op.bias, attributes), tensors)

    exact, quick = prepare(False), functools.cache(lambda: prepare(True))

    def place(memory: Buffers) -> Launch:
        # An exact ReLU adds little to a training step, but up to half to a small convolution.
        is_inference = isinstance(memory[op.weights.storage], Packable)
        return (quick() if op.relu and is_inference else exact)(memory)

    return place


@Staged
def bind_backward_data(engine: Engine, op: ops.ConvBackwardData) -> Placer:
    problem = _Problem(engine, op.geometry, op.dx, op.weights, op.dy)
    tensors = {ArgumentRole.DIFF_DST: op.dy, ArgumentRole.DIFF_SRC: op.dx}
    return problem.after_reorder(problem.backward_data(), tensors)


@Staged
def bind_backward_weights(engine: Engine, op: ops.ConvBackwardWeights) -> Placer:
    problem = _Problem(engine, op.geometry, op.x, op.dweights, op.dy)
    plan = problem.backward_weights(op.dbias)
    staging = problem.staging(plan, ArgumentRole.DIFF_WEIGHTS)

    def place(memory: Buffers) -> Launch:
        arrays = views({ArgumentRole.SRC: op.x, ArgumentRole.DIFF_DST: op.dy}, memory)
        arrays[ArgumentRole.DIFF_WEIGHTS] = staging.block
        additions = [staging.bind(view(op.dweights, memory))]
        if op.dbias is not None:
            dbias, term = view(op.dbias, memory), staging.block[staging.size :][: op.dbias.size]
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
