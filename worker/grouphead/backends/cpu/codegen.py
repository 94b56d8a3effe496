"""From a loop to LLVM's IR, through the skeleton in fused_loop.ll.

The text follows from the expressions' structure alone. Lengths, strides and constants are
arguments, so that a new shape or value needs no new kernel.
"""

import functools
from collections.abc import Callable, Iterable, Sequence
from importlib import resources
from string import Template
from typing import Literal, NamedTuple

from grouphead.backends.cpu.jit import OpenMpPool as OpenMpPool
from grouphead.backends.cpu.jit import compile_kernel as compile_kernel
from grouphead.backends.cpu.vectors import (
    DECLARATIONS,
    DOUBLES,
    FLOATS,
    INTEGERS,
    LANES,
    MASK,
    VectorCode,
)
from grouphead.ir.expressions import Function

SIZES = ("parts", "units", "lanes", "rounds", "block", "width")
"""A kernel takes an array of int64: a count of claims at zero, these, and the operands. Then come
rows with a number for each counter: its start, its step from lane to lane, and from round to round.
Each further axis has a row of steps too, with its length in front."""

_IOTA = f"<{', '.join(f'i32 {lane}' for lane in range(LANES))}>"
_ZERO = "zeroinitializer"
_POINTERS = f"<{LANES} x ptr>"


class Access(NamedTuple):
    """How an operand lies: from lane to lane, and whether it `moves` from round to round.

    `counter` has its offset, and `ahead` that of what should be fetched for later.
    """

    lanes: Literal["same", "adjacent", "apart"]
    moves: bool
    counter: int
    ahead: int | None = None


class Step(NamedTuple):
    """Gives a value, which later steps name by its number. Stores and sums give none."""

    action: Function | Literal["constant", "position", "load", "store", "sum"]
    values: tuple[int, ...] = ()
    operand: int = -1


def generate(steps: Sequence[Step], accesses: Sequence[Access | None], counters: int) -> str:
    """`accesses` has an entry for each operand, which is None for a constant."""
    return DECLARATIONS + "\n" + _Writer(steps, accesses, counters).text()


class _Writer:
    """Computes a value in each round only if something that moves goes into it."""

    def __init__(
        self, steps: Sequence[Step], accesses: Sequence[Access | None], counters: int
    ) -> None:
        self._steps, self._counters, self._operands = steps, range(counters), len(accesses)
        self._accesses = {n: access for n, access in enumerate(accesses) if access}
        self._code = VectorCode()
        self._emit = self._code.emit
        self._moves: list[bool] = []
        for step in steps:
            access = self._accesses.get(step.operand)
            is_moving = access is not None and access.moves
            self._moves.append(is_moving or any(self._moves[each] for each in step.values))
        self._names: dict[int, str] = {}
        self._sums = [step for step in steps if step.action == "sum"]

    def text(self) -> str:
        parts: dict[str, Callable[[], object]] = {
            "arguments": self._arguments,
            "axis_counters": lambda: self._count("axis", "%start{}, %line", "axis"),
            "axis_steps": self._axis_steps,
            "unit_counters": lambda: self._count("unit", "%axis.at{}.next, %axis", "unit.end"),
            "unit_values": lambda: self._values("unit"),
            "round_counters": self._round_counters,
            "round_values": self._round,
            "unit_end": self._unit_end,
        }
        texts = {}
        for name, write in parts.items():
            self._code.lines = []
            write()
            texts[name] = "\n".join(self._code.lines)
        return _skeleton().substitute(texts)

    def _write(self, line: str) -> None:
        self._code.lines.append(line)

    def _arguments(self) -> None:
        rows = (f"{row}{k}" for row in ("start", "lane", "round.step") for k in self._counters)
        line = (None, *(f"unit.step{k}" for k in self._counters))
        names = (None, *SIZES, *(f"operand{n}" for n in range(self._operands)), *rows)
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

    def _advance(self, loop: str) -> None:
        for k in self._counters:
            self._write(f"%{loop}.at{k}.next = add i64 %{loop}.at{k}, %{loop}.step{k}")

    def _axis_steps(self) -> None:
        for k in self._counters:
            address = self._emit(f"getelementptr i64, ptr %axis.row, i64 {k + 1}")
            self._write(f"%axis.step{k} = mul i64 %axis.index, {self._load('i64', address)}")
        self._advance("axis")
        length = len(self._counters) + 1
        self._write(f"%axis.row.next = getelementptr i64, ptr %axis.row, i64 {length}")

    def _round_counters(self) -> None:
        self._count("round", "%unit.at{}, %unit.loaded", "round.stored")
        for step in self._sums:
            total = f"%sum{step.operand}"
            sources = f"[{_ZERO}, %unit.loaded], [{total}.next, %round.stored]"
            self._write(f"{total} = phi {FLOATS} {sources}")

    def _values(self, loop: str) -> None:
        """The reads come first, so that only they are written twice."""
        steps = [
            (number, step)
            for number, step in enumerate(self._steps)
            if self._moves[number] == (loop == "round") and step.action not in ("store", "sum")
        ]
        reads = {
            number: step.operand
            for number, step in steps
            if step.action == "load" and self._accesses[step.operand].lanes != "same"
        }
        names = self._by_lanes(
            loop, "loaded", lambda mask: [self._read(loop, each, mask) for each in reads.values()]
        )
        self._names.update(zip(reads, names, strict=True))
        for number, step in steps:
            if number not in reads:
                self._names[number] = self._value(loop, step)

    def _round(self) -> None:
        self._values("round")

        def results(mask: str | None) -> Iterable[str]:
            for step in self._steps:
                if step.action == "store":
                    self._store(step.operand, self._names[step.values[0]], mask)
            for step in self._sums:
                term = f"{FLOATS} {self._names[step.values[0]]}"
                yield self._emit(f"select {_masked(mask)}, {term}, {FLOATS} {_ZERO}")

        for step, term in zip(self._sums, self._by_lanes("round", "stored", results), strict=True):
            self._write(f"%sum{step.operand}.next = fadd {FLOATS} %sum{step.operand}, {term}")
        for operand, access in self._accesses.items():
            if access.ahead:
                address = self._address(operand, f"%round.at{access.ahead}")
                self._write(f"call void @llvm.prefetch.p0(ptr {address}, i32 0, i32 2, i32 1)")
        self._advance("round")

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
        if step.action == "constant":
            bits = self._spread(f"%operand{step.operand}")
            return self._emit(f"bitcast {INTEGERS} {bits} to {FLOATS}")
        access = self._accesses[step.operand]
        at = f"%{loop}.at{access.counter}"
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

    def _unit_end(self) -> None:
        for step in self._sums:
            access = self._accesses[step.operand]
            slot = self._emit(f"add i64 %part.sums, %unit.at{access.counter}")
            address = self._address(step.operand, slot, "double")
            kind, term = DOUBLES, self._emit(f"fpext {FLOATS} %sum{step.operand}.next to {DOUBLES}")
            if access.lanes == "same":
                callee = "@llvm.vector.reduce.fadd.v16f64"
                term = self._emit(f"call reassoc double {callee}(double -0.0, {DOUBLES} {term})")
                kind = "double"
            total = self._emit(f"fadd {kind} {self._load(kind, address)}, {term}")
            self._write(f"store {kind} {total}, ptr {address}, align 4")
        self._advance("unit")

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
    return Template(resources.files(__package__).joinpath("fused_loop.ll").read_text())
