"""Walks a forward pass from its end, and gathers the gradient of each storage.

A gradient has its value's layout, so a view of the one is a view of the other. Each value that a
storage held gets a storage of its own for its gradient, which leaves the passes free to fuse.
"""

import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from grouphead.ir.algebra import ZERO, factored, folded, total
from grouphead.ir.derivatives.history import History
from grouphead.ir.derivatives.regions import Region, repeats_elements, whole
from grouphead.ir.expressions import Expr, Function, nodes, shape_of
from grouphead.ir.frames import covers
from grouphead.ir.ops import Map, Op, Reduce
from grouphead.ir.shapes import Shape, broadcast_shapes
from grouphead.ir.tensors import Storage, Tensor
from grouphead.ir.views import with_rank

Rule = Callable[[Any, "ReversePass"], Iterable[Op] | None]
"""Given an op, passes the gradients of its outputs on to its inputs, and yields what that takes."""

_SHORT_FORMULA = 8


@dataclass(frozen=True)
class Destination:
    """Where an input's gradient goes. Unless it `adds`, the storage is overwritten."""

    storage: Storage
    adds: bool = False


@dataclass
class _Sum:
    """The gradient of one value, as far as it is known.

    Views of `storage` that ops have `filled` never overlap. The `pending` terms are still to be
    added, so that those of one view take one map. `masked` is as in `elementwise.Gradient`.
    """

    storage: Storage
    is_set: bool = False
    filled: Region = field(default_factory=Region)
    filled_size: int = 0
    last_filled: Tensor | None = None
    pending: dict[tuple[int | None, Tensor], list[Expr]] = field(default_factory=dict)
    first_write: int | None = None
    masked: bool = False
    formula: Expr | None = None

    def put_off(self, view: Tensor, term: Expr) -> None:
        # All views of a storage have one hash. Offsets tell them apart, but a symbol has no hash.
        if type(view.offset) is int:
            key = (None if (None, view) in self.pending else view.offset), view
        else:
            key = next((each for each in self.pending if each[1] == view), (None, view))
        self.pending.setdefault(key, []).append(term)

    def start_from(self, other: Storage, value: Storage) -> None:
        self.put_off(whole(value), _in(other, whole(value)))


class ReversePass:
    """A rule calls the public methods with the tensors of its op."""

    def __init__(
        self,
        forward: Sequence[Op],
        seeds: Mapping[Storage, Storage],
        wanted: Mapping[Storage, Destination],
        kept: Collection[Storage],
        detached: Collection[Storage],
    ) -> None:
        self._forward, self._wanted = forward, wanted
        self._ops: list[Op] = []
        self._zeroed: dict[int, list[Storage]] = {}
        self._history = History(forward, kept, self._ops.append)
        self._varying = _varying(forward, wanted, detached)
        self._time = len(forward)
        self._sums = {each: _Sum(to.storage, is_set=to.adds) for each, to in wanted.items()}
        self._gradients: dict[Storage, _Sum] = {}
        self._shares: list[tuple[Tensor, Tensor]] = []
        for storage, seed in seeds.items():
            self._sum(storage).start_from(seed, storage)

    def run(self, rules: Mapping[type[Op], Rule]) -> list[Op]:
        for op in reversed(self._forward):
            self._time -= 1
            self._take_gradients(op)
            if self._gradients and self._varying[self._time]:
                if type(op) not in rules:
                    raise NotImplementedError(
                        f"{type(op).__name__} has no derivative; give it a rule in "
                        "grouphead.ir.derivatives.rules, or its layer a backward"
                    )
                for each in rules[type(op)](op, self) or ():
                    self._ops.append(each)
                while self._shares:
                    self.add(*self._shares.pop())
        for storage in self._wanted:
            self._settle(self._sums[storage])
        ops: list[Op] = []
        for index in range(len(self._ops) + 1):
            ops += (Map(whole(each), ZERO) for each in self._zeroed.get(index, ()))
            ops += self._ops[index : index + 1]
        return needed_for(ops, {each.storage for each in self._wanted.values()})

    def wants(self, tensor: Tensor | None) -> bool:
        """Whether an input depends on anything whose gradient is wanted."""
        return tensor is not None and tensor.storage in self._varying[self._time]

    def value(self, tensor: Tensor) -> Tensor:
        """An input, as the op read it."""
        return self._history.value(tensor, self._time)

    def result(self, tensor: Tensor) -> Tensor:
        """An output, as the op left it."""
        return self._history.value(tensor, self._time + 1)

    def has_result(self, tensor: Tensor) -> bool:
        """Whether `result` costs nothing."""
        return self._history.survives(tensor, self._time + 1)

    def has_gradient(self, tensor: Tensor) -> bool:
        return tensor.storage in self._gradients

    def gradient(self, tensor: Tensor) -> Tensor:
        """That of an output, with the same strides. It is only to be read."""
        if not self.has_gradient(tensor):
            self._gradients[tensor.storage] = zeros = _Sum(_gradient_storage(tensor.storage))
            self._settle(zeros)
        return _in(self._gradients[tensor.storage].storage, tensor)

    def gradient_term(self, tensor: Tensor) -> Expr:
        """As `gradient`. But a lone number, such as a loss's, is worked out where it is read."""
        formula = self._gradients[tensor.storage].formula
        return self.gradient(tensor) if formula is None else formula

    def is_masked(self, tensor: Tensor) -> bool:
        """Whether zeros in an output's gradient may stand for a branch that was not taken."""
        return self._gradients[tensor.storage].masked

    def add(self, tensor: Tensor, term: Expr, extent: Shape = (), masked: bool = False) -> None:
        """Adds to an input's gradient the term, summed over the axes that the input lacks.

        The term is first broadcast to `extent`.
        """
        extent = broadcast_shapes(extent, tensor.shape, shape_of(term))
        if not math.prod(extent):
            return
        view, gathered = _unrepeated(tensor, len(extent)), self._sum(tensor.storage)
        gathered.masked |= masked
        own = _padded(shape_of(term), len(extent))
        axes = [*zip(extent, view.shape, own, strict=True)]
        repeats = math.prod(length for length, kept, has in axes if kept == has == 1)
        term = folded(Function.MULTIPLY, term, repeats)
        if summed := [at - len(axes) for at, (_, kept, has) in enumerate(axes) if kept == 1 != has]:
            is_direct = tensor.storage in self._wanted and not repeats_elements(view)
            if is_direct and all(has == kept or kept == 1 for _, kept, has in axes):
                out, adds = self._claim(gathered, view)
                self._ops.append(Reduce(_last_axes(out, len(shape_of(term))), term, adds))
                return
            # Without its factors a sum waits for fewer others, and may share their pass.
            term, finish = factored(term, summed)
            shape = shape_of(term)
            sums = tuple(1 if at in summed else shape[at] for at in range(-len(shape), 0))
            result = Tensor.new(f"sum for {gathered.storage.name}", sums)
            self._ops.append(Reduce(result, term))
            term = finish(result)
        if len(shape_of(term)) <= len(tensor.shape):
            view = _last_axes(view, len(tensor.shape))
        self._defer(gathered, view, term)

    def fresh(self, tensor: Tensor) -> Tensor | None:
        """A tensor with an input's strides, for one op to overwrite with its share of the gradient.

        None if that is not wanted.
        """
        if not self.wants(tensor):
            return None
        if self._is_unwritten(self._sum(tensor.storage), tensor):
            return self.target(tensor)[0]
        return self._share(tensor)

    def target(self, tensor: Tensor) -> tuple[Tensor, bool]:
        """As `fresh`, for an op that can also add to its output. Also tells whether it must."""
        gathered = self._sum(tensor.storage)
        gathered.masked |= any(each.masked for each in self._gradients.values())
        return (
            (self._share(tensor), False)
            if repeats_elements(tensor)
            else self._claim(gathered, tensor)
        )

    def running_total(self, tensor: Tensor) -> Tensor:
        """As `target`, for an op that can only add to its output."""
        out, adds = self.target(tensor)
        if not adds:
            self._ops.append(Map(out, ZERO))
        return out

    def _take_gradients(self, op: Op) -> None:
        """Completes those of the op's outputs, and starts those of the values that it replaced."""
        views = [each for each in op.writes() if each.storage in self._sums and each.size]
        if changed := [each.storage for each in views if each.storage in self._wanted]:
            raise ValueError(f'backward cannot be derived: forward writes to "{changed[0].name}"')
        self._gradients = {}
        for storage in dict.fromkeys(each.storage for each in views):
            self._gradients[storage] = done = self._sums.pop(storage)
            is_own = not self._borrow(done)
            self._settle(done)
            written = [each for each in views if each.storage is storage]
            if not op.adds_to_outputs and any(map(covers, written)):
                continue
            rest = self._sum(storage)
            rest.masked = done.masked
            lost = [each for each in written if self._history.was_written(each, self._time)]
            if is_own and not lost:
                # No earlier op can have read these elements, so their gradient stays as it is.
                self._sums[storage] = done
            elif op.adds_to_outputs or not lost:
                rest.start_from(done.storage, storage)
            else:
                self._ops.append(Map(whole(rest.storage), _in(done.storage, whole(storage))))
                self._ops += (Map(_in(rest.storage, each), ZERO) for each in lost)
                rest.is_set = True

    def _borrow(self, gathered: _Sum) -> bool:
        """A sum whose only term is all of another gradient needs no memory of its own."""
        if gathered.is_set or gathered.last_filled:
            return False
        match [*gathered.pending.items()]:
            case [((_, view), [Tensor() as term])]:
                alike = term.storage.shape == view.storage.shape and _in(view.storage, term) == view
                if alike and covers(view):
                    gathered.storage, gathered.is_set, gathered.pending = term.storage, True, {}
                    return True
        return False

    def _settle(self, gathered: _Sum) -> None:
        for (_, view), terms in gathered.pending.items():
            out, adds = self._claim(gathered, view)
            self._ops.append(Map(out, value := total([out] * adds + terms)))
            is_short = not adds and view.storage.size == 1 and len(nodes(value)) <= _SHORT_FORMULA
            gathered.formula = value if is_short else None
        gathered.pending = {}
        if gathered.filled_size != gathered.storage.size:
            self._start_from_zeros(gathered)
        gathered.is_set = True

    def _claim(self, gathered: _Sum, view: Tensor) -> tuple[Tensor, bool]:
        """The view of the sum for the next op to write, and whether that op must add."""
        if gathered.first_write is None:
            gathered.first_write = len(self._ops)
        gathered.formula = None
        adds = not self._is_unwritten(gathered, view)
        if not adds:
            gathered.filled, gathered.last_filled = gathered.filled.including(view), view
            gathered.filled_size += view.size
        elif view != gathered.last_filled and gathered.filled_size != gathered.storage.size:
            self._start_from_zeros(gathered)
        return _in(gathered.storage, view), adds

    def _start_from_zeros(self, gathered: _Sum) -> None:
        if not gathered.is_set:
            place = len(self._ops) if gathered.first_write is None else gathered.first_write
            self._zeroed.setdefault(place, []).append(gathered.storage)
            gathered.is_set = True

    def _defer(self, gathered: _Sum, view: Tensor, term: Expr) -> None:
        if not repeats_elements(view):
            gathered.put_off(view, term)
            return
        # Windows that overlap, which one map could not add up. Each step of an axis takes its own.
        stored = Tensor.new(f"windows of {gathered.storage.name}", view.shape)
        self._ops.append(Map(stored, term))
        length, axis = min((length, axis) for axis, length in enumerate(view.shape) if length > 1)
        for index in range(length):
            self._defer(gathered, view.narrow(axis, index, 1), stored.narrow(axis, index, 1))

    def _sum(self, storage: Storage) -> _Sum:
        if storage not in self._sums:
            self._sums[storage] = _Sum(_gradient_storage(storage))
        return self._sums[storage]

    @staticmethod
    def _is_unwritten(gathered: _Sum, view: Tensor) -> bool:
        return not gathered.is_set and not gathered.filled.meets(view)

    def _share(self, tensor: Tensor) -> Tensor:
        """Other memory, which is added to the input's gradient once the rule has written it."""
        share = _in(_gradient_storage(tensor.storage), tensor)
        if repeats_elements(tensor):
            share = Tensor.new(share.storage.name, tensor.shape)
        self._shares.append((tensor, share))
        return share


def _varying(
    forward: Sequence[Op], wanted: Collection[Storage], detached: Collection[Storage]
) -> list[set[Storage]]:
    """For each op, those of its inputs that depend on the wanted ones."""
    varying, found = set(wanted), []
    for op in forward:
        is_cut = any(each.storage in detached for each in op.writes())
        found.append(set() if is_cut else {each.storage for each in op.reads()} & varying)
        for tensor in op.writes():
            if found[-1]:
                varying.add(tensor.storage)
            elif covers(tensor) and tensor.storage not in wanted:
                varying.discard(tensor.storage)
    return found


def needed_for(ops: Sequence[Op], results: set[Storage]) -> list[Op]:
    """The ops without those on which the results do not depend."""
    needed, kept = set(results), []
    for op in reversed(ops):
        if any(tensor.storage in needed for tensor in op.writes()):
            needed.update(tensor.storage for tensor in op.reads())
            kept.append(op)
    return kept[::-1]


def _gradient_storage(storage: Storage) -> Storage:
    return Storage(f"{storage.name} diff", storage.shape)


def _in(storage: Storage, view: Tensor) -> Tensor:
    return replace(view, storage=storage)


def _padded(shape: Shape, rank: int) -> Shape:
    return (1,) * (rank - len(shape)) + shape


def _unrepeated(tensor: Tensor, rank: int) -> Tensor:
    """With `rank` axes, and one entry along each that only repeats its elements."""
    lengths = (n if stride else 1 for n, stride in zip(tensor.shape, tensor.strides, strict=True))
    return with_rank(replace(tensor, shape=tuple(lengths)), rank)


def _last_axes(tensor: Tensor, rank: int) -> Tensor:
    """The others have one entry each."""
    first = len(tensor.shape) - rank
    return replace(tensor, shape=tensor.shape[first:], strides=tensor.strides[first:])
