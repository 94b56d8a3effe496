"""Calls a traced layer's `setup` and `forward`, and makes a program of what they record."""

import functools
import inspect
import itertools
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from grouphead.errors import InputError, LayerError, Location
from grouphead.ir import ops
from grouphead.ir.derivatives.reverse import needed_for
from grouphead.ir.forms import take_apart
from grouphead.ir.shapes import Shape
from grouphead.ir.tensors import Storage, Tensor
from grouphead.layers.base import Operands, Ops
from grouphead.spec.net import LayerSpec, Phase
from grouphead.traced import purity
from grouphead.traced.arrays import (
    USE_LAYER,
    Array,
    Trace,
    UntraceableError,
    active_trace,
    asarray,
    current_trace,
    new_tensor,
    record,
)
from grouphead.traced.layer import TracedContext, TracedLayer
from grouphead.traced.namespace import XP
from grouphead.user_code.loading import last_place, message_of, user_traceback

_Result = TypeVar("_Result")

_DRAW_SHIFT = 48
"""A layer's draws are numbered in the bits of its random stream that no layer's name sets."""


class TracingError(LayerError, InputError):
    """It arises as the net is compiled, so another try would end alike."""

    def __init__(self, message: str, where: Location | None, layer: str, frames: str = "") -> None:
        InputError.__init__(self, message, where, layer=layer)
        self.user_traceback = frames


@dataclass(frozen=True)
class TracedProgram:
    """`forward` at one set of shapes. Storages other than those named here are scratch memory."""

    bottoms: Sequence[Tensor]
    parameters: Sequence[Tensor]
    tops: Sequence[Tensor]
    ops: Sequence[ops.Op]
    detached: frozenset[Storage]

    def ops_on(self, io: Operands) -> Ops:
        ours = (*self.bottoms, *self.parameters, *self.tops)
        theirs = (*io.bottom, *io.param, *io.top)
        places = {x.storage: y.storage for x, y in zip(ours, theirs, strict=True)}
        draws = itertools.count()

        def placed(tensor: Tensor) -> Tensor:
            if (own := tensor.storage) not in places:
                name, detached = f"{own.name} {len(places)}", own in self.detached
                places[own] = io.scratch(name, own.shape, detached=detached).storage
            return replace(tensor, storage=places[own])

        for op in self.ops:
            if isinstance(op, ops.Uniform):
                stream = io.random_stream | next(draws) << _DRAW_SHIFT
                yield replace(io, random_stream=stream).draw_uniform(placed(op.out))
            else:
                yield op.with_tensors(placed)


def trace_function(
    function: Callable[[Any, Sequence[Array], Sequence[Array]], Sequence[Any]],
    bottom_shapes: Sequence[Shape],
    parameter_shapes: Sequence[Shape],
) -> TracedProgram:
    """For a built-in layer, whose function from `xp`, bottoms and parameters needs no checks."""
    bottoms = [Tensor.new("bottom", shape) for shape in bottom_shapes]
    parameters = [Tensor.new("parameter", shape) for shape in parameter_shapes]
    tops: list[Tensor] = []
    outer = active_trace.set(trace := Trace(setup=Trace()))
    try:
        arrays = ([Array(each, each.shape) for each in kind] for kind in (bottoms, parameters))
        for each in function(XP, *arrays):
            tops.append(_as_top(asarray(each), tops))
    finally:
        active_trace.reset(outer)
    needed = needed_for(trace.ops, {top.storage for top in tops})
    return TracedProgram(bottoms, parameters, tops, needed, frozenset(trace.detached))


class Tracer:
    """One instance of a user's class. It is set up with the first shapes that it is traced for."""

    def __init__(self, cls: type[TracedLayer], spec: LayerSpec, param_str: str, phase: Phase):
        self._class, self._spec = cls, spec
        self.context = TracedContext(spec.name, param_str, phase)
        self.instance = cls.__new__(cls)
        self._last: tuple[object, TracedProgram] | None = None

    def trace(self, shapes: Sequence[Shape]) -> TracedProgram:
        """Shapes may hold symbols, and the program then holds for all that their tape does."""
        # Symbols count as the same only if they are, since comparing them would tie their values.
        key = [[n if type(n) is int else ("symbol", id(n)) for n in shape] for shape in shapes]
        if (last := self._last) is None or last[0] != key:
            trace = self._first_trace if last is None else self._checked_forward
            last = self._last = key, trace(shapes)
        return last[1]

    def _first_trace(self, shapes: Sequence[Shape]) -> TracedProgram:
        self._check_class()
        self._set_up(shapes)
        program = self._checked_forward(shapes)
        # Each worker, each test net and each later use of the weights has an instance of its own.
        twin = Tracer(self._class, self._spec, self.context.param_str, self.context.phase)
        twin._set_up(shapes)
        if _outline(twin._forward(shapes)) != _outline(program):
            raise self._error(
                f"two instances of {self._class.__name__} compute different things, as from an "
                "unseeded generator, a clock or a global count, and a trace would freeze one of "
                f"them; draw from self.xp.random, or {USE_LAYER}",
                self._place_of("forward"),
            )
        return program

    def _check_class(self) -> None:
        name = self._class.__name__
        if self._class.forward is TracedLayer.forward:
            raise self._error(f'{name} has no method "forward"; define it')
        if not self._spec.bottom:
            raise self._error(f"a traced layer needs a bottom; for a data layer, {USE_LAYER}")
        for hook in ("backward", "backward_gpu", "forward_gpu", "state_dict", "load_state_dict"):
            if hasattr(self._class, hook):
                raise self._error(
                    f"{name}.{hook} would never be called, since a traced layer has only setup and "
                    f"forward; remove it, or {USE_LAYER}",
                    self._place_of(hook),
                )
        for hook in ("setup", "forward"):
            try:
                inspect.signature(getattr(self.instance, hook)).bind(*self._spec.bottom)
            except TypeError:
                raise self._error(
                    f"{name}.{hook} must take one argument for each bottom, and there are "
                    f"{len(self._spec.bottom)}: {', '.join(self._spec.bottom)}",
                    self._place_of(hook),
                ) from None

    def _set_up(self, shapes: Sequence[Shape]) -> None:
        def setup() -> None:
            self._class.__init__(self.instance)
            self.instance.setup(*(Array(each, each.shape) for each in self._unreadable))

        # An earlier try, with other shapes, may have failed half way.
        self.context = replace(self.context, parameters={}, is_set_up=False)
        self.instance, self._setup = self._class.__new__(self._class), Trace()
        self.instance._grouphead_context = self.context
        self._unreadable = [Tensor.new("bottom in setup", shape) for shape in shapes]
        # Not by the job's seed, which a net that only loads the weights does not have.
        with purity.seeded_generators(zlib.crc32(self._spec.name.encode())):
            self._call("setup", self._setup, setup)
        self.context.is_set_up = True
        self._attributes = purity.attributes_of(self.instance)

    def _checked_forward(self, shapes: Sequence[Shape]) -> TracedProgram:
        if name := self._changed_attribute():
            raise self._error(
                f"self.{name} has changed since setup, but what was compiled before still has the "
                f"old value; to keep state, {USE_LAYER}"
            )
        generators, again = purity.global_generators(), functools.partial(self._forward, shapes)
        program = again()
        if name := self._changed_attribute():
            state = functools.partial(purity.attributes_of, self.instance)
            raise self._error(
                f"this changes self.{name}, but forward is compiled and does not run again in each "
                f"pass; to keep state, {USE_LAYER}",
                purity.line_that_changes(state, again) or self._place_of("forward"),
            )
        if purity.global_generators() != generators:
            # Another thread may have drawn from them, but hardly at one line each time.
            places = {purity.line_that_changes(purity.global_generators, again) for _ in range(3)}
            if len(places) == 1 and None not in places:
                raise self._error(
                    "this draws a random number, which every pass would then share; draw from "
                    f"self.xp.random, or {USE_LAYER}",
                    places.pop(),
                )
        return program

    def _changed_attribute(self) -> str | None:
        now, then = purity.attributes_of(self.instance), self._attributes
        return next((name for name in now | then if now.get(name) != then.get(name)), None)

    def _forward(self, shapes: Sequence[Shape]) -> TracedProgram:
        trace = Trace(setup=self._setup)
        bottoms = [Tensor.new("bottom", shape) for shape in shapes]
        tops: list[Tensor] = []

        def forward() -> None:
            result = self.instance.forward(*(Array(each, each.shape) for each in bottoms))
            results = result if isinstance(result, tuple | list) else [result]
            if (count := 0 if result is None else len(results)) != len(self._spec.top):
                raise UntraceableError(
                    f"forward returns {count} array(s), but the layer has {len(self._spec.top)} "
                    "top(s); return one for each"
                )
            for each in results[:count]:
                tops.append(_as_top(asarray(each), tops))

        self._call("forward", trace, forward)
        needed = needed_for([*self._setup.ops, *trace.ops], {top.storage for top in tops})
        if any(
            x.storage is y.storage for op in needed for x in op.reads() for y in self._unreadable
        ):
            raise self._error(
                "forward uses an array that setup made from a bottom, which there has a shape and "
                f"no values; compute it in forward, or {USE_LAYER}",
                self._place_of("setup"),
            )
        detached = frozenset(self._setup.detached | trace.detached)
        return TracedProgram(bottoms, list(self.context.parameters), tops, needed, detached)

    def _call(self, hook: str, trace: Trace, function: Callable[[], _Result]) -> _Result:
        outer = active_trace.set(trace)
        try:
            return function()
        except (Exception, SystemExit) as error:
            where = last_place(error) or self._place_of(hook)
            raise self._error(_explain(error, hook), where, user_traceback(error)) from error
        finally:
            active_trace.reset(outer)

    def _place_of(self, hook: str) -> Location | None:
        code = getattr(inspect.unwrap(getattr(self._class, hook)), "__code__", None)
        return code and Location(code.co_filename, code.co_firstlineno)

    def _error(self, message: str, where: Location | None = None, frames: str = "") -> TracingError:
        where = where or self._spec.origin.locate("layer")
        return TracingError(message, where, self._spec.name, frames)


def _explain(error: BaseException, hook: str) -> str:
    # NumPy wraps what an array raises as it is put into one of NumPy's own.
    for each in (error, error.__cause__):
        if isinstance(each, UntraceableError):
            return str(each)
    if isinstance(error, TypeError) and "__array_ufunc__" in str(error):
        return (
            "this passes an array to NumPy, but a traced array has a shape and no values; call the "
            f"function of self.xp, or {USE_LAYER}"
        )
    return f"{hook} raised {type(error).__name__}: {message_of(error)}"


def _as_top(array: Array, taken: Sequence[Tensor]) -> Tensor:
    """A whole storage of the values. The op that made them writes it, where it can."""
    trace, values = current_trace(), array.dense()
    made = {tensor.storage for op in trace.ops for tensor in op.writes()} - trace.detached
    if values.is_whole and values.storage in made - {each.storage for each in taken}:
        return values
    top = new_tensor("top", array.shape)
    record(ops.Map(top, values))
    return top


def _outline(program: TracedProgram) -> list[Any]:
    """Equal for programs that compute the same."""
    numbers: dict[Storage, int] = {}
    for tensor in (*program.bottoms, *program.parameters, *program.tops):
        numbers[tensor.storage] = len(numbers)
    outline = []
    for op in program.ops:
        form, lengths, storages = take_apart(op)
        places = [numbers.setdefault(each, len(numbers)) for each in storages]
        outline.append((form.parts, lengths, places))
    return outline
