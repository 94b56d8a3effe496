"""Numbers that record what is done with them, so that one compilation serves many shapes.

Lowering and the passes run as usual, on lengths that are `Symbol`s. Arithmetic adds a step to a
`Tape`, and a comparison adds a guard. Any other look at the value, such as `range`, `int` or a
hash, *pins* it: the guard is then that it stays the same. A symbol is no subclass of `int`, so no
code can read it unrecorded. If a tape's guards hold for other lengths, the same code would have
taken the same path for them, and replaying the tape gives the numbers that it would have made.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import suppress
from typing import Any, TypeVar, cast

import numpy as np

_T = TypeVar("_T")
_Function = Callable[..., Any]
Getter = Callable[[Sequence[Any]], Sequence[Any]]


def getter(places: Sequence[int]) -> Getter:
    """Picks these items from a list. Unlike `itemgetter`, it gives a tuple however few they are."""
    if len(places) > 1:
        return operator.itemgetter(*places)
    return (lambda items: (items[places[0]],)) if places else lambda _: ()


class Tape:
    """A straight-line program over a list of values, which starts with the inputs.

    `author` names the code that is now being recorded, so that its pins can be told from others'.
    """

    def __init__(self, inputs: Iterable[int]) -> None:
        self._values: list[Any] = list(inputs)
        self.author: Hashable = None
        self._pinned_by: dict[int, Hashable] = {}
        self._inputs = len(self._values)
        self._steps: list[tuple[int, _Function, Getter, bool | None]] = []
        self._constants: dict[Hashable, int] = {}
        self._results: dict[Hashable, Any] = {}
        self._symbols = [Symbol(self, n, value) for n, value in enumerate(self._values)]

    @property
    def length(self) -> int:
        return len(self._steps)

    @property
    def values(self) -> Sequence[Any]:
        """As they were when recorded."""
        return self._values

    def inputs(self) -> list[int]:
        """Symbols, which pass for integers."""
        return cast(list[int], self._symbols[: self._inputs])

    def close(self) -> None:
        """Ends the recording. A symbol that some cache has kept is a constant from now on."""
        for symbol in self._symbols:
            symbol._tape = None
        self._symbols.clear()
        self._results.clear()
        self._constants.clear()

    def replay(self, inputs: Sequence[int]) -> Sequence[Any] | None:
        """The values for other inputs, or None if a guard fails."""
        values, failed = self._run(inputs)
        return values if failed is None else None

    def pinned_by(self, inputs: Sequence[int]) -> Hashable:
        """If the first guard that fails for these inputs is a pin, its author."""
        _, failed = self._run(inputs)
        return None if failed is None else self._pinned_by.get(failed)

    def _run(self, inputs: Sequence[int]) -> tuple[list[Any], int | None]:
        """Also gives the step that failed. One that raises would do so in the code itself too."""
        values, number = self._values.copy(), -1
        if len(inputs) != self._inputs:
            return values, number
        values[: self._inputs] = inputs
        with suppress(Exception):
            for number, (place, function, operands, expected) in enumerate(self._steps):
                if expected is None:
                    values[place] = function(*operands(values))
                elif function(*operands(values)) != expected:
                    return values, number
            return values, None
        return values, number

    def place(self, value: object) -> int:
        """Where a replay leaves a symbol, a constant, or a tuple of those."""
        if type(value) is Symbol:
            if value._tape is self:
                return value._place
            value = value._pinned()
        if type(value) is tuple and is_symbolic(value):
            return self.place(self.apply(_tuple_of, *value))
        key = value if type(value) is int else _identity(value)
        place = self._constants.get(key)
        if place is None:
            place = self._constants[key] = len(self._values)
            self._values.append(plain(value))
        return place

    def apply(self, function: _Function, *operands: object) -> Any:
        key: tuple[Any, ...] = (function, *map(self.place, operands))
        result = self._results.get(key)
        if result is None:
            pick = getter(key[1:])
            value = function(*pick(self._values))
            result = self._results[key] = Symbol(self, len(self._values), value)
            self._steps.append((len(self._values), function, pick, None))
            self._values.append(value)
            self._symbols.append(result)
        return result if result._tape else result._value

    def guard(self, test: _Function, left: Symbol, right: object) -> bool:
        key = (left._place, self.place(right), test)
        result: bool | None = self._results.get(key)
        if result is None:
            pick = getter(key[:2])
            result = self._results[key] = bool(test(*pick(self._values)))
            if test is _is_same:
                self._pinned_by[len(self._steps)] = self.author
            self._steps.append((0, test, pick, result))
        return result


def _tuple_of(*items: object) -> tuple[object, ...]:
    return items


def _identity(value: object) -> Any:
    """Tells 1 from 1.0, and zero from minus zero. The tape keeps other objects alive."""
    if type(value) is tuple:
        return tuple, *map(_identity, value)
    return (type(value), repr(value) if isinstance(value, int | float) else id(value))


def _is_same(a: object, b: object) -> bool:
    return repr(a) == repr(b) if isinstance(a, float) else a == b


_OPERANDS = (int, float, np.number)


def _arithmetic(function: _Function, neutral: int | None = None, swap: bool = False) -> _Function:
    def method(self: Symbol, other: Any) -> Any:
        if self._tape is None or not (type(other) is Symbol or isinstance(other, _OPERANDS)):
            # Such as a list that is repeated, or an expression that takes the number in.
            if self._tape is not None and not isinstance(other, Sequence | np.ndarray):
                return NotImplemented
            value = self._pinned()
            return function(other, value) if swap else function(value, other)
        if type(other) is Symbol and other._tape is None:
            other = other._value
        if type(other) is int and other == neutral and type(self._value) is int:
            return self
        apply = self._tape.apply
        return apply(function, other, self) if swap else apply(function, self, other)

    return method


def _comparison(test: _Function) -> _Function:
    def method(self: Symbol, other: Any) -> Any:
        if self._tape is None:
            return test(self._value, other)
        if type(other) is Symbol or isinstance(other, _OPERANDS):
            return self._tape.guard(test, self, other)
        return NotImplemented

    return method


def _unary(function: _Function) -> _Function:
    return lambda self, *more: computed(function, self, *more)


def _pinning(function: _Function) -> _Function:
    return lambda self, *more, **options: function(self._pinned(), *more, **options)


class Symbol:
    """A value on a tape. Once it is known to be a constant it leaves the tape, and acts as that."""

    __slots__ = ("_place", "_tape", "_value")

    def __init__(self, tape: Tape, place: int, value: Any) -> None:
        self._tape: Tape | None = tape
        self._place, self._value = place, value

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """So `isinstance` answers as for the value."""
        return type(self._value)

    def _pinned(self) -> Any:
        if self._tape is not None:
            self._tape.guard(_is_same, self, self._value)
            self._tape = None
        return self._value

    def __eq__(self, other: Any) -> Any:
        tape = self._tape
        if tape is None:
            return self._value == other
        if type(other) is not Symbol:
            if not isinstance(other, _OPERANDS):
                return self._pinned() == other if isinstance(other, type(self._value)) else False
        elif other._tape is tape and other._place == self._place and type(self._value) is int:
            return True
        if not tape.guard(operator.eq, self, other):
            return False
        # From here on, equal integers are one. That keeps the tape short.
        if type(self._value) is int:
            if type(other) is not Symbol or other._tape is not tape:
                self._tape = None
            elif type(other._value) is int:
                self._place = other._place = min(self._place, other._place)
        return True

    def __ne__(self, other: Any) -> Any:
        return not self == other

    def __bool__(self) -> bool:
        return bool(self != 0 if isinstance(self._value, _OPERANDS) else self._pinned())

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._pinned(), name)

    def __divmod__(self, other: Any) -> Any:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> Any:
        return other // self, other % self

    __add__, __radd__ = _arithmetic(operator.add, 0), _arithmetic(operator.add, 0, True)
    __sub__, __rsub__ = _arithmetic(operator.sub, 0), _arithmetic(operator.sub, None, True)
    __mul__, __rmul__ = _arithmetic(operator.mul, 1), _arithmetic(operator.mul, 1, True)
    __truediv__ = _arithmetic(operator.truediv)
    __rtruediv__ = _arithmetic(operator.truediv, None, True)
    __floordiv__ = _arithmetic(operator.floordiv, 1)
    __rfloordiv__ = _arithmetic(operator.floordiv, None, True)
    __mod__, __rmod__ = _arithmetic(operator.mod), _arithmetic(operator.mod, None, True)
    __pow__, __rpow__ = _arithmetic(operator.pow), _arithmetic(operator.pow, None, True)
    __lt__, __le__ = _comparison(operator.lt), _comparison(operator.le)
    __gt__, __ge__ = _comparison(operator.gt), _comparison(operator.ge)
    __neg__, __abs__, __round__ = _unary(operator.neg), _unary(abs), _unary(round)
    __floor__, __ceil__, __trunc__ = _unary(math.floor), _unary(math.ceil), _unary(math.trunc)
    __index__, __int__, __float__ = _pinning(operator.index), _pinning(int), _pinning(float)
    __hash__, __array__ = _pinning(hash), _pinning(np.array)
    __repr__, __str__, __format__ = _pinning(repr), _pinning(str), _pinning(format)
    __array_priority__ = 1
    """NumPy's numbers then leave arithmetic to the methods above."""


def tape_of(value: object) -> Tape | None:
    if type(value) is Symbol:
        return value._tape
    if type(value) is tuple:
        for each in value:
            if type(each) is not int and (tape := tape_of(each)) is not None:
                return tape
    return None


def is_symbolic(value: object) -> bool:
    """Whether a number, or any in a tuple, may differ in a replay."""
    return tape_of(value) is not None


def plain(value: Any) -> Any:
    """A number or a tuple without symbols, which are pinned."""
    if type(value) is tuple:
        return tuple([each if type(each) is int else plain(each) for each in value])
    return value._pinned() if type(value) is Symbol else value


def computed(function: Callable[..., _T], *operands: Any) -> _T:
    """`function(*operands)`, as one step that each replay takes again on plain numbers.

    Operands are numbers, tuples of them, or constants. The function depends on nothing else.
    """
    tape = tape_of(operands)
    return function(*plain(operands)) if tape is None else cast(_T, tape.apply(function, *operands))


def cached_by_shape(function: Callable[[tuple[int, ...]], _T]) -> Callable[[tuple[int, ...]], _T]:
    """In place of `lru_cache`, which would hash the lengths and so pin them."""
    cached = functools.lru_cache(maxsize=256)(function)

    @functools.wraps(function)
    def call(shape: tuple[int, ...]) -> _T:
        if Symbol not in map(type, shape):
            return cached(shape)
        if (tape := tape_of(shape)) is None:
            return cached(plain(shape))
        key = (call, *map(tape.place, shape))
        if key not in tape._results:
            tape._results[key] = function(shape)
        return cast(_T, tape._results[key])

    return call


def distinct(items: Iterable[_T]) -> list[_T]:
    """In place of a set, since hashing a shape pins its lengths."""
    found: list[_T] = []
    for item in items:
        if item not in found:
            found.append(item)
    return found
