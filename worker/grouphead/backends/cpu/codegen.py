"""From a loop to LLVM's IR, through the skeleton in fused_loop.ll.

The text follows from the expressions' structure alone. Lengths, strides and constants are
arguments, so that a new shape or value needs no new kernel.
"""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from enum import IntFlag
from operator import or_
from string import Template
from typing import Literal, NamedTuple

from grouphead.backends.cpu.jit import read_skeleton
from grouphead.backends.cpu.vectors import (
    DECLARATIONS,
    DOUBLES,
    FLOATS,
    INTEGERS,
    LANES,
    MASK,
    VectorCode,
)
from grouphead.backends.steps import Step
from grouphead.ir.expressions import Function

SIZES = ("parts", "units", "lanes", "rounds", "width")
"""A kernel takes an array of int64: a count of claims at zero, these, operands and constants.
Then come rows with a number for each counter: its step from lane to lane, and from round to round.
Each further axis has a row of steps too, with its length in front."""

MOST_TERMS = 128
"""The rounds of a unit, and the units of a line, so that sums in float32 stay short."""

_ELEMENTS_AHEAD = 512
_IOTA = f"<{', '.join(f'i32 {lane}' for lane in range(LANES))}>"
_ZERO = "zeroinitializer"
_POINTERS = f"<{LANES} x ptr>"


class Varies(IntFlag):
    """From what to what a value may change. Without either, it is the same everywhere."""

    BY_UNIT = 1
    BY_ROUND = 2


class Access(NamedTuple):
    """How an operand lies, and which counter has its offset."""

    lanes: Literal["same", "adjacent", "apart"]
    varies: Varies
    counter: int


def generate(steps: Sequence[Step], accesses: Sequence[Access], counters: int) -> str:
    """`accesses` has an entry for each operand."""
    return DECLARATIONS + "\n" + _Writer(steps, accesses, counters).text()


class _Writer:
    """Computes each value in the outermost loop that can."""

    def __init__(self, steps: Sequence[Step], accesses: Sequence[Access], counters: int) -> None:
        self._steps, self._accesses, self._counters = steps, accesses, range(counters)
        self._code = VectorCode()
        self._emit = self._code.emit
        self._varies: list[int] = []
        for step in steps:
            own = accesses[step.operand].varies if step.action in ("load", "position") else 0
            self._varies.append(functools.reduce(or_, (self._varies[n] for n in step.values), own))
        self._names: dict[int, str] = {}
        self._stores = [step for step in steps if step.action == "store"]
        sums = [n for n, step in enumerate(steps) if step.action == "sum"]
        self._column_sums = [n for n in sums if self._access(n).varies & Varies.BY_ROUND]
        self._unit_sums = [n for n in sums if n not in self._column_sums]
        self._results = [step.values[0] for step in steps if step.action in ("store", "sum")]
        used = {
            x
            for n, step in enumerate(steps)
            if self._varies[n] & Varies.BY_UNIT
            for x in step.values
        }
        self._column_values = [
            n
            for n in sorted(used.union(self._results))
            if self._varies[n] == Varies.BY_ROUND and isinstance(steps[n].action, Function)
        ]
        self._columns = self._column_values + self._column_sums

    def text(self) -> str:
        parts: dict[str, Callable[[], object]] = {
            "arguments": self._arguments,
            "axis_counters": lambda: self._count("axis", "0, %line", "axis"),
            "axis_steps": self._axis_steps,
            "line_values": self._line_values,
            "unit_counters": lambda: self._count(
                "unit", "%axis.at{}.next, %line.ready", "unit.end"
            ),
            "unit_body": self._unit,
            "line_end": self._line_end,
        }
        texts = {}
        for name, write in parts.items():
            self._code.lines = []
            write()
            texts[name] = "\n".join(self._code.lines)
        return _skeleton().substitute(texts, most_terms=MOST_TERMS)

    def _access(self, number: int) -> Access:
        return self._accesses[self._steps[number].operand]

    def _write(self, line: str) -> None:
        self._code.lines.append(line)

    def _arguments(self) -> None:
        rows = (f"{row}{k}" for row in ("lane", "round.step") for k in self._counters)
        line = (None, *(f"unit.step{k}" for k in self._counters))
        operands = (f"operand{n}" for n in range(len(self._accesses)))
        constants = (f"constant{step.operand}" for step in self._steps if step.action == "constant")
        names = (None, *SIZES, *operands, *constants, *rows)
        self._write(f"%columns = alloca [{len(self._columns)} x {FLOATS}], i64 {MOST_TERMS + 1}")
        self._write(f"%axes = getelementptr i64, ptr %arguments, i64 {len(names)}")
        for place, name in enumerate((*names, *line)):
            if name:
                address = self._emit(f"getelementptr i64, ptr %arguments, i64 {place}")
                self._write(f"%{name} = load i64, ptr {address}")

    def _count(self, loop: str, start: str, end: str) -> None:
        for k in self._counters:
            self._write(
                f"%{loop}.at{k} = phi i64 [{start.format(k)}], [%{loop}.at{k}.next, %{end}]"
            )

    def _advance(self, loop: str, steps: str) -> None:
        for k in self._counters:
            self._write(f"%{loop}.at{k}.next = add i64 %{loop}.at{k}, %{steps}.step{k}")

    def _axis_steps(self) -> None:
        for k in self._counters:
            address = self._emit(f"getelementptr i64, ptr %axis.row, i64 {k + 1}")
            self._write(f"%axis.step{k} = mul i64 %axis.index, {self._load('i64', address)}")
        self._advance("axis", "axis")
        length = len(self._counters) + 1
        self._write(f"%axis.row.next = getelementptr i64, ptr %axis.row, i64 {length}")

    @contextmanager
    def _rounds(self, loop: str, start: str) -> Iterator[None]:
        """A loop over the rounds of the unit whose counters `start` names."""
        left = self._emit(f"sub i64 %rounds, {start.format(1)}")
        count = self._emit(f"call i64 @llvm.umin.i64(i64 {left}, i64 {MOST_TERMS})")
        self._write(f"br label %{loop}.begin\n{loop}.begin:\nbr label %{loop}\n{loop}:")
        self._write(f"%{loop}.left = phi i64 [{count}, %{loop}.begin], [%{loop}.more, %{loop}.end]")
        self._count(loop, f"{start}, %{loop}.begin", f"{loop}.end")
        yield
        self._write(f"br label %{loop}.end\n{loop}.end:")
        self._advance(loop, "round")
        self._write(f"%{loop}.more = sub i64 %{loop}.left, 1")
        goes = self._emit(f"icmp ne i64 %{loop}.more, 0")
        self._write(f"br i1 {goes}, label %{loop}, label %{loop}.done\n{loop}.done:")

    def _line_values(self) -> None:
        self._compute("line", [n for n in self._needed(self._results) if not self._varies[n]])
        if not self._columns:
            return
        outside = self._names.copy()
        with self._rounds("fill", "%axis.at{}.next"):
            self._compute("fill", self._needed(self._column_values))
            for n in self._columns:
                self._write(
                    f"store {FLOATS} {self._names.get(n, _ZERO)}, {self._column('fill', n)}"
                )
        self._names = outside

    def _unit(self) -> None:
        needed = self._needed(self._results)
        self._compute("unit", [n for n in needed if self._varies[n] == Varies.BY_UNIT])
        with self._rounds("round", "%unit.at{}"):
            for n in self._unit_sums:
                sources = f"[{_ZERO}, %round.begin], [%sum{n}.next, %round.end]"
                self._write(f"%sum{n} = phi {FLOATS} {sources}")
            self._round()
        for n in self._unit_sums:
            self._add_to_total("unit", n, f"%sum{n}.next")
        self._advance("unit", "unit")

    def _round(self) -> None:
        self._compute("round", self._needed(self._results, self._column_values))

        def results(mask: str | None) -> Iterable[str]:
            for step in self._stores:
                self._store(step.operand, self._names[step.values[0]], mask)
            for n in self._unit_sums:
                term = f"{FLOATS} {self._names[self._steps[n].values[0]]}"
                yield self._emit(f"select {_masked(mask)}, {term}, {FLOATS} {_ZERO}")

        terms = self._by_lanes("round", "stored", results)
        for n, term in zip(self._unit_sums, terms, strict=True):
            self._write(f"%sum{n}.next = fadd {FLOATS} %sum{n}, {term}")
        for n in self._column_sums:
            # What the lanes past the end add up is never read.
            column, term = self._column("round", n), self._names[self._steps[n].values[0]]
            total = self._emit(f"fadd {FLOATS} {self._emit(f'load {FLOATS}, {column}')}, {term}")
            self._write(f"store {FLOATS} {total}, {column}")
        for operand, access in enumerate(self._accesses):
            if access.lanes == "adjacent" and access.varies == Varies.BY_UNIT | Varies.BY_ROUND:
                ahead = self._emit(f"add i64 %round.at{access.counter}, {_ELEMENTS_AHEAD}")
                address = self._address(operand, ahead)
                self._write(f"call void @llvm.prefetch.p0(ptr {address}, i32 0, i32 2, i32 1)")

    def _line_end(self) -> None:
        if self._column_sums:
            with self._rounds("flush", "%axis.at{}.next"):
                for n in self._column_sums:
                    column = self._emit(f"load {FLOATS}, {self._column('flush', n)}")
                    self._add_to_total("flush", n, column)

    def _needed(self, results: Iterable[int], given: Sequence[int] = ()) -> list[int]:
        """The steps, in order, that have yet to be written for these results."""
        needed = set(results)
        for number in reversed(range(len(self._steps))):
            if number in needed and number not in self._names and number not in given:
                needed.update(self._steps[number].values)
        return sorted(needed - self._names.keys())

    def _compute(self, loop: str, numbers: Sequence[int]) -> None:
        """The reads come first, so that only they are written twice."""
        reads = [
            n
            for n in numbers
            if self._steps[n].action == "load" and self._access(n).lanes != "same"
        ]
        if reads:
            operands = [self._steps[n].operand for n in reads]
            names = self._by_lanes(
                loop, "loaded", lambda mask: [self._read(loop, each, mask) for each in operands]
            )
            self._names.update(zip(reads, names, strict=True))
        for n in numbers:
            if loop == "round" and n in self._column_values:
                self._names[n] = self._emit(f"load {FLOATS}, {self._column(loop, n)}")
            elif n not in self._names:
                self._names[n] = self._value(loop, self._steps[n])

    def _column(self, loop: str, number: int) -> str:
        indices = f"i64 %{loop}.left, i64 {self._columns.index(number)}"
        kind = f"[{len(self._columns)} x {FLOATS}]"
        return f"ptr {self._emit(f'getelementptr {kind}, ptr %columns, {indices}')}"

    def _by_lanes(
        self, loop: str, event: str, write: Callable[[str | None], Iterable[str]]
    ) -> list[str]:
        """Writes code once for a whole vector, and once with a mask for the end of the lanes' axis.

        Only AVX-512 has masks that cost nothing.
        """
        label = f"{loop}.{event}"
        left = self._emit(f"sub i64 %lanes, %{loop}.at0")
        is_whole = self._emit(f"icmp uge i64 {left}, {LANES}")
        self._write(f"br i1 {is_whole}, label %{label}.whole, label %{label}.masked, !prof !0")
        self._write(f"{label}.whole:")
        whole = list(write(None))
        self._write(f"br label %{label}\n{label}.masked:")
        masked = list(write(self._emit(f"icmp ugt {INTEGERS} {self._spread(left)}, {_IOTA}")))
        self._write(f"br label %{label}\n{label}:")
        return [
            self._emit(f"phi {FLOATS} [{one}, %{label}.whole], [{other}, %{label}.masked]")
            for one, other in zip(whole, masked, strict=True)
        ]

    def _value(self, loop: str, step: Step) -> str:
        if isinstance(step.action, Function):
            return self._code.apply(step.action, *(self._names[each] for each in step.values))
        if step.action == "store":
            return self._names[step.values[0]]
        if step.action == "constant":
            bits = self._spread(f"%constant{step.operand}")
            return self._emit(f"bitcast {INTEGERS} {bits} to {FLOATS}")
        access = self._accesses[step.operand]
        at = f"%{loop}.at{access.counter}" if access.varies else "0"
        if step.action == "position":
            index = self._emit(f"add {INTEGERS} {self._spread(at)}, {self._lane_offsets(access)}")
            return self._emit(f"sitofp {INTEGERS} {index} to {FLOATS}")
        number = self._load("float", self._address(step.operand, at))
        return self._code.splat(FLOATS, f"float {number}")

    def _read(self, loop: str, operand: int, mask: str | None) -> str:
        is_apart, target = self._target(loop, operand)
        if not mask and not is_apart:
            return self._emit(f"load {FLOATS}, {target}, align 4")
        callee = "gather.v16f32.v16p0" if is_apart else "load.v16f32.p0"
        arguments = f"{target}, i32 4, {_masked(mask)}, {FLOATS} {_ZERO}"
        return self._emit(f"call {FLOATS} @llvm.masked.{callee}({arguments})")

    def _store(self, operand: int, value: str, mask: str | None) -> None:
        is_apart, target = self._target("round", operand)
        if not mask and not is_apart:
            self._write(f"store {FLOATS} {value}, {target}, align 4")
        else:
            callee = "scatter.v16f32.v16p0" if is_apart else "store.v16f32.p0"
            arguments = f"{FLOATS} {value}, {target}, i32 4, {_masked(mask)}"
            self._write(f"call void @llvm.masked.{callee}({arguments})")

    def _target(self, loop: str, operand: int) -> tuple[bool, str]:
        """Whether each lane has an address of its own, and the address or addresses."""
        access = self._accesses[operand]
        first = f"ptr {self._address(operand, f'%{loop}.at{access.counter}')}"
        if access.lanes != "apart":
            return False, first
        all_ = self._emit(f"getelementptr float, {first}, {INTEGERS} {self._lane_offsets(access)}")
        return True, f"{_POINTERS} {all_}"

    def _add_to_total(self, loop: str, number: int, value: str) -> None:
        access = self._access(number)
        slot = self._emit(f"add i64 %part.sums, %{loop}.at{access.counter}")
        address = self._address(self._steps[number].operand, slot, "double")
        kind, term = DOUBLES, self._emit(f"fpext {FLOATS} {value} to {DOUBLES}")
        if access.lanes == "same":
            callee = "@llvm.vector.reduce.fadd.v16f64"
            term = self._emit(f"call reassoc double {callee}(double -0.0, {DOUBLES} {term})")
            kind = "double"
        total = self._emit(f"fadd {kind} {self._load(kind, address)}, {term}")
        self._write(f"store {kind} {total}, ptr {address}, align 4")

    def _lane_offsets(self, access: Access) -> str:
        return self._emit(f"mul {INTEGERS} {self._spread(f'%lane{access.counter}')}, {_IOTA}")

    def _spread(self, integer: str) -> str:
        return self._code.splat(INTEGERS, f"i32 {self._emit(f'trunc i64 {integer} to i32')}")

    def _address(self, operand: int, offset: str, kind: str = "float") -> str:
        base = self._emit(f"inttoptr i64 %operand{operand} to ptr")
        return self._emit(f"getelementptr {kind}, ptr {base}, i64 {offset}")

    def _load(self, kind: str, address: str) -> str:
        return self._emit(f"load {kind}, ptr {address}, align 4")


def _masked(mask: str | None) -> str:
    return f"{MASK} {mask or 'splat (i1 true)'}"


@functools.cache
def _skeleton() -> Template:
    return Template(read_skeleton("fused_loop.ll"))
