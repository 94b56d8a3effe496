"""Layers that step through time.

Only the recurrence itself goes step by step, as a `Scan` in each direction. The projections of the
inputs, and the gradients of all weights, are single products over the whole sequence.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from grouphead.ir.expressions import Constant, Expr, equal, sigmoid, tanh, where
from grouphead.ir.ops import Map, MatMul, Reduce, Scan
from grouphead.ir.products import product
from grouphead.ir.shapes import Shape, describe
from grouphead.ir.tensors import Tensor
from grouphead.ir.views import transposed, with_rank
from grouphead.layers.base import DeclaredParameter, LayerType, Operands, Ops, ShapeError
from grouphead.layers.fillers import ZEROS, Filler
from grouphead.layers.products import InnerProduct
from grouphead.layers.registry import register
from grouphead.spec.base import PositiveCount

GATES = 4


class _Gates(NamedTuple):
    input: Expr
    forget: Expr
    output: Expr
    candidate: Expr

    @staticmethod
    def activated(drives: Sequence[Expr]) -> "_Gates":
        return _Gates(sigmoid(drives[0]), sigmoid(drives[1]), sigmoid(drives[2]), tanh(drives[3]))


@dataclass(frozen=True)
class _Cell:
    """The arithmetic of an LSTM's step, which takes the memory from `old` to `new`."""

    gates: _Gates
    cont: Tensor
    old: Tensor
    new: Tensor

    def forward(self, hidden: Tensor) -> Iterator[Map]:
        yield Map(self.new, self._remembered + self.gates.input * self.gates.candidate)
        yield Map(hidden, self.gates.output * tanh(self.new))

    def memory_diff(self, later: Tensor, dhidden: Expr) -> Expr:
        """That of the new memory, of which `later` is the part that bypasses the hidden state."""
        return later + dhidden * self.gates.output * (1 - tanh(self.new) * tanh(self.new))

    def old_diff(self, dmemory: Expr) -> Expr:
        return dmemory * (self.cont * self.gates.forget)

    def drive_diffs(self, ddrive: Tensor, dmemory: Expr, dhidden: Expr) -> Iterator[Map]:
        i, f, o, g = self.gates
        diffs = (
            dmemory * g * i * (1 - i),
            dmemory * self._remembered * (1 - f),
            dhidden * tanh(self.new) * o * (1 - o),
            dmemory * i * (1 - g * g),
        )
        return map(Map, _split(ddrive, GATES), diffs)

    @property
    def _remembered(self) -> Expr:
        return _continued(self.gates.forget * self.old, self.cont)


def _continued(state: Expr, cont: Tensor) -> Expr:
    """Unlike a plain product, this lets a new sequence start clean after a NaN."""
    return where(equal(cont, 0), 0, state * cont)


def _split(tensor: Tensor, parts: int) -> list[Tensor]:
    width = tensor.shape[2] // parts
    return [tensor.narrow(2, part * width, width) for part in range(parts)]


@register
class LSTMUnit(LayerType):
    """One step of an LSTM, from the memory, the gates' inputs and whether each stream goes on.

    The gates are input, forget, output and candidate. The tops are the memory and the hidden state.
    """

    bottom_count: ClassVar = range(3, 4)
    top_count: ClassVar = range(2, 3)

    def top_shapes(self, bottoms: Sequence[Shape], top_count: int) -> Sequence[Shape]:
        memory = bottoms[0]
        streams, width = (0, 0, *memory)[-2:]
        if list(bottoms) != [(1, streams, width), (1, streams, GATES * width), (1, streams)]:
            raise ShapeError(
                "the bottoms must be 1 x N x D, 1 x N x 4D and 1 x N, but are "
                + ", ".join(map(describe, bottoms))
            )
        return [memory, memory]

    def is_differentiable(self, bottom: int) -> bool:
        return bottom < 2

    def forward(self, io: Operands) -> Ops:
        yield from self._cell(io).forward(io.top[1])

    def backward(self, io: Operands) -> Ops:
        cell, (dc, dh) = self._cell(io), io.top_diff
        dmemory, (dold, ddrive, _) = io.scratch("memory diff", dc.shape), io.bottom_diff
        yield Map(dmemory, cell.memory_diff(dc, dh))
        if dold:
            yield Map(dold, cell.old_diff(dmemory))
        if ddrive:
            yield from cell.drive_diffs(ddrive, dmemory, dh)

    @staticmethod
    def _cell(io: Operands) -> _Cell:
        old, drive, cont = io.bottom
        gates = _Gates.activated(_split(drive, GATES))
        return _Cell(gates, cont.reshape(*cont.shape, 1), old, io.top[0])


@dataclass(frozen=True)
class _Timeline:
    """A layer's scratch memory, all of it steps x streams x columns."""

    io: Operands
    steps: int
    streams: int

    def sequence(self, name: str, width: int) -> Tensor:
        return self.io.scratch(name, (self.steps, self.streams, width))

    def carried(self, name: str, width: int) -> Tensor:
        """A single entry, which each step overwrites."""
        return self.io.scratch(name, (1, self.streams, width))

    def history(self, name: str, width: int) -> Tensor:
        """What each step starts from, and then what the last one leaves."""
        return self.io.scratch(name, (self.steps + 1, self.streams, width))

    def before(self, history: Tensor) -> Tensor:
        return history.narrow(0, 0, self.steps)

    def after(self, history: Tensor) -> Tensor:
        return history.narrow(0, 1, self.steps)

    @property
    def cont(self) -> Tensor:
        """A history that ends in ones, so that the last state is kept whole."""
        return self.history("cont", 1)


class _Recurrent(LayerType):
    """Each step adds a projection of the last hidden state to that of its input: its `drive`."""

    states: ClassVar[tuple[str, ...]]
    drives_per_output: ClassVar[int]

    num_output: PositiveCount
    weight_filler: Filler | None = None
    bias_filler: Filler = ZEROS
    expose_hidden: bool = False
    debug_info: bool = False

    def top_shapes(self, bottoms: Sequence[Shape], top_count: int) -> Sequence[Shape]:
        x, cont = bottoms[:2]
        if len(x) < 3 or cont != x[:2] or not x[0]:
            raise ShapeError(
                "the bottoms must be steps x streams x inputs and then steps x streams, with a "
                f"step or more, but are {describe(x)} and {describe(cont)}"
            )
        if len(bottoms) - self._exposed not in (2, 3) or top_count != 1 + self._exposed:
            raise ShapeError(
                f"with expose_hidden {str(self.expose_hidden).lower()}, it takes "
                f"{2 + self._exposed} bottoms, or one more for a static input, and "
                f"{1 + self._exposed} top(s)",
                "expose_hidden",
            )
        if self._has_static(bottoms) and (len(bottoms[2]) < 2 or bottoms[2][0] != x[1]):
            raise ShapeError(
                f"the static input needs a row for each of the {x[1]} stream(s), but is "
                f"{describe(bottoms[2])}"
            )
        state = (1, x[1], self.num_output)
        for given in bottoms[len(bottoms) - self._exposed :]:
            if given != state:
                raise ShapeError(f"a first state must be {describe(state)}, not {describe(given)}")
        return [(*cont, self.num_output), *[state] * self._exposed]

    def parameters(self, bottoms: Sequence[Shape]) -> Sequence[DeclaredParameter]:
        static = self._unbiased(1).parameters(bottoms[2:3]) if self._has_static(bottoms) else ()
        feedback = DeclaredParameter((self._width, self.num_output), self.weight_filler)
        return [*self._projection(self._width).parameters(bottoms[:1]), *static, feedback]

    def carries_state(self) -> bool:
        return not self.expose_hidden

    def state_shape(self, bottoms: Sequence[Shape]) -> Shape:
        # Streams come first, so that each keeps its state when the batch shrinks.
        return bottoms[0][1], len(self.states) * self.num_output

    def is_differentiable(self, bottom: int) -> bool:
        return bottom != 1

    def forward(self, io: Operands) -> Ops:
        time = _Timeline(io, *io.bottom[1].shape)
        yield from self._unbiased(2).forward(self._input_part(time))
        feedback = time.carried("feedback", self._width)
        terms = [time.sequence("drive", self._width), feedback, with_rank(io.param[1], 3)]
        if self._has_static(io.bottom):
            static = self._static_part(time)
            yield from self._unbiased(1).forward(static)
            terms += static.top
        yield Map(time.before(time.cont), io.bottom[1].reshape(time.steps, time.streams, 1))
        yield Map(time.cont.narrow(0, time.steps, 1), Constant(1))
        histories = self._histories(time)
        firsts: list[Expr] = [*self._ends(time, io.bottom)]
        firsts[0] = _continued(firsts[0], time.cont.narrow(0, 0, 1))
        yield from map(Map, (history.narrow(0, 0, 1) for history in histories), firsts)
        parts = zip(*(_split(term, self.drives_per_output) for term in terms), strict=True)
        drives = [sum(others, first) for first, *others in parts]
        kept, weights = histories[0], with_rank(io.param[self._feedback_index(io)], 3)
        keep = Map(time.after(kept), _continued(self._hidden(time), time.after(time.cont)))
        step = MatMul(feedback, time.before(kept), transposed(weights))
        yield Scan(time.steps, step, (*self._step(time, drives), keep))
        for history, last in zip(histories, self._ends(time, io.top), strict=True):
            yield Map(last, history.narrow(0, time.steps, 1))

    def backward(self, io: Operands) -> Ops:
        time, index = _Timeline(io, *io.bottom[1].shape), self._feedback_index(io)
        ddrive, diffs = time.sequence("drive diff", self._width), self._state_diffs(time)
        lasts: list[Expr] = [*io.top_diff[1:]] or [Constant(0)] * len(diffs)
        yield from map(Map, diffs, lasts)
        dhidden = self._hidden(time, " diff") + diffs[0] * time.after(time.cont)
        step = MatMul(diffs[0], ddrive, with_rank(io.param[index], 3))
        yield Scan(time.steps, step, tuple(self._step_backward(time, dhidden)), reverse=True)
        firsts = [diffs[0] * time.cont.narrow(0, 0, 1), *diffs[1:]]
        exposed = io.bottom_diff[len(io.bottom) - self._exposed :]
        yield from (Map(dx, diff) for dx, diff in zip(exposed, firsts, strict=False) if dx)
        if dfeedback := io.param_diff[index]:
            kept = time.before(self._histories(time)[0])
            yield from product(dfeedback, transposed(ddrive), kept, accumulate=True)
        yield from self._projection(self._width).backward(self._input_part(time))
        if self._has_static(io.bottom):
            static = self._static_part(time)
            yield Reduce(static.top_diff[0], ddrive)
            yield from self._unbiased(1).backward(static)

    def _hidden(self, time: _Timeline, part: str = "") -> Tensor:
        """Each step's hidden state, or the " diff" that it gets from above."""
        raise NotImplementedError

    def _step(self, time: _Timeline, drives: Sequence[Expr]) -> Iterator[Map]:
        """From a step's drives to its states."""
        raise NotImplementedError

    def _step_backward(self, time: _Timeline, dhidden: Expr) -> Iterator[Map]:
        """From the diffs of a step's states to that of its drive."""
        raise NotImplementedError

    @property
    def _width(self) -> int:
        return self.drives_per_output * self.num_output

    @property
    def _exposed(self) -> int:
        return len(self.states) * self.expose_hidden

    def _has_static(self, bottoms: Sequence[object]) -> bool:
        return len(bottoms) > 2 + self._exposed

    def _feedback_index(self, io: Operands) -> int:
        return 2 + self._has_static(io.bottom)

    def _histories(self, time: _Timeline) -> list[Tensor]:
        """That of the hidden state is already multiplied by `cont`, ready for the product."""
        return [time.history(name, self.num_output) for name in self.states]

    def _state_diffs(self, time: _Timeline) -> list[Tensor]:
        return [time.carried(f"{name} diff", self.num_output) for name in self.states]

    def _ends(self, time: _Timeline, blobs: Sequence[Tensor]) -> Sequence[Tensor]:
        """Where the states come from or go to: the last of these blobs, or the carried memory."""
        if state := time.io.state:
            return _split(with_rank(state, 3), len(self.states))
        return blobs[-self._exposed :]

    def _projection(self, width: int) -> InnerProduct:
        fillers = {"weight_filler": self.weight_filler, "bias_filler": self.bias_filler}
        return InnerProduct.model_validate({"num_output": width, "axis": 2, **fillers})

    def _unbiased(self, axis: int) -> InnerProduct:
        """A projection whose bias, if it has one, the cell adds."""
        return self._projection(self._width).model_copy(update={"axis": axis, "bias_term": False})

    def _input_part(self, time: _Timeline) -> Operands:
        top, diff = (time.sequence(name, self._width) for name in ("drive", "drive diff"))
        return time.io.part("input", top=[top], top_diff=[diff])

    def _static_part(self, time: _Timeline) -> Operands:
        io, shape = time.io, (1, time.streams, self._width)
        return io.part(
            "static",
            bottom=io.bottom[2:],
            bottom_diff=io.bottom_diff[2:],
            top=[io.scratch("static drive", shape)],
            top_diff=[io.scratch("static drive diff", shape)],
            param=io.param[2:],
            param_diff=io.param_diff[2:],
        )


@register
class RNN(_Recurrent):
    """`h = tanh(W x + b + V h)`, giving `tanh(U h + c)`. Bottoms and state are as for LSTM."""

    bottom_count: ClassVar = range(2, 5)
    top_count: ClassVar = range(1, 3)
    states: ClassVar = ("hidden",)
    drives_per_output: ClassVar = 1

    def parameters(self, bottoms: Sequence[Shape]) -> Sequence[DeclaredParameter]:
        readout = self._projection(self.num_output).parameters([(1, 1, self.num_output)])
        return [*super().parameters(bottoms), *readout]

    def forward(self, io: Operands) -> Ops:
        yield from super().forward(io)
        yield from self._projection(self.num_output).forward(self._readout_part(io))
        yield Map(io.top[0], tanh(io.top[0]))

    def backward(self, io: Operands) -> Ops:
        readout, y = self._readout_part(io), io.top[0]
        yield Map(readout.top_diff[0], io.top_diff[0] * (1 - y * y))
        yield from self._projection(self.num_output).backward(readout)
        yield from super().backward(io)

    def _hidden(self, time: _Timeline, part: str = "") -> Tensor:
        return time.sequence(f"readout's input{part}", self.num_output)

    def _step(self, time: _Timeline, drives: Sequence[Expr]) -> Iterator[Map]:
        yield Map(self._hidden(time), tanh(drives[0]))

    def _step_backward(self, time: _Timeline, dhidden: Expr) -> Iterator[Map]:
        h = self._hidden(time)
        yield Map(time.sequence("drive diff", self._width), dhidden * (1 - h * h))

    def _readout_part(self, io: Operands) -> Operands:
        time = _Timeline(io, *io.bottom[1].shape)
        return io.part(
            "readout",
            bottom=[self._hidden(time)],
            bottom_diff=[self._hidden(time, " diff")],
            top_diff=[time.sequence("readout diff", self.num_output)],
            param=io.param[-2:],
            param_diff=io.param_diff[-2:],
        )


@register
class LSTM(_Recurrent):
    """Long short-term memory over steps x streams x inputs.

    The second bottom is 0 where a sequence starts, and 1 elsewhere. A third is a static input, with
    a row for each stream. Each pass goes on from the state that the net's last pass left; with
    `expose_hidden`, the states come from further bottoms and go to further tops instead, and
    unlike in Caffe, gradients flow through them. Each worker carries its own state, so start each
    shard with zeros in the second bottom if the worker count must not change the result.
    """

    bottom_count: ClassVar = range(2, 6)
    top_count: ClassVar = range(1, 4)
    states: ClassVar = ("hidden", "memory")
    drives_per_output: ClassVar = GATES

    def _hidden(self, time: _Timeline, part: str = "") -> Tensor:
        return time.io.top_diff[0] if part else time.io.top[0]

    def _step(self, time: _Timeline, drives: Sequence[Expr]) -> Iterator[Map]:
        yield from map(Map, self._gates(time), _Gates.activated(drives))
        yield from self._cell(time).forward(self._hidden(time))

    def _step_backward(self, time: _Timeline, dhidden: Expr) -> Iterator[Map]:
        cell, later = self._cell(time), self._state_diffs(time)[1]
        dmemory = cell.memory_diff(later, dhidden)
        yield from cell.drive_diffs(time.sequence("drive diff", self._width), dmemory, dhidden)
        yield Map(later, cell.old_diff(dmemory))

    def _gates(self, time: _Timeline) -> list[Tensor]:
        """They take the place of their drives."""
        return _split(time.sequence("drive", self._width), GATES)

    def _cell(self, time: _Timeline) -> _Cell:
        gates, memory = _Gates(*self._gates(time)), self._histories(time)[1]
        return _Cell(gates, time.before(time.cont), time.before(memory), time.after(memory))
