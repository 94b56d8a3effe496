"""Maps and sums that work row by row, as one kernel. A row stays in the cache throughout.

The text follows from the expressions' structure alone. Lengths and constants are arguments.
"""

import functools
from collections.abc import Sequence
from string import Template

import numpy as np

from grouphead.backends.base import Buffers, Launch, Placer, Staged, view
from grouphead.backends.cpu.jit import OpenMpPool, compile_kernel, read_skeleton
from grouphead.backends.cpu.library import UnsupportedError
from grouphead.backends.cpu.vectors import (
    DECLARATIONS,
    DOUBLES,
    FLOATS,
    INTEGERS,
    LANES,
    MASK,
    VectorCode,
)
from grouphead.ir.expressions import (
    Apply,
    Constant,
    Expr,
    Function,
    Position,
    Shaped,
    leaves,
    nodes,
)
from grouphead.ir.ops import Map, Reduce, RowLoop
from grouphead.ir.rows import Traversal, outline, role_of, row_frame, traversals
from grouphead.ir.tensors import Tensor

_SIZES = ("parts", "block", "rows", "length", "padded")
"""A kernel takes an array of int64: two counters at zero, two arrays, these, and the operands."""

_FEWEST_ELEMENTS = 1 << 12
"""Below this NumPy is nearly as quick, and has nothing to compile."""

_ELEMENTS_PER_PART = 1 << 14
_FEWEST_ROWS_SUMMED = 64
"""A part's sums for the columns are float32. They are the same on any number of threads."""

_LONGEST_IN_FLOAT32 = 1 << 12
"""Longer rows are summed in float64."""

_WORTH_KEEPING = {Function.EXP, Function.LOG, Function.POWER, Function.TANH, Function.ERF}


@Staged
def bind_rows(threads: OpenMpPool, op: RowLoop) -> Placer:
    frame = row_frame(op.members)
    if frame is None or frame.rows * frame.length < _FEWEST_ELEMENTS:
        raise UnsupportedError("the tensors are small, or do not make rows")
    members, actual = outline(op.members, frame)
    code = _cached_code(members, frame.length > _LONGEST_IN_FLOAT32)
    kernel, operands = compile_kernel(code.text), [actual[each] for each in code.operands]
    totals = [op.members[members.index(each)] for each in code.sums]
    block = max(_ELEMENTS_PER_PART // frame.length, _FEWEST_ROWS_SUMMED if totals else 1)
    parts, padded = -(-frame.rows // block), -(-frame.length // LANES) * LANES
    head = (0, 0, 0, 0, parts, block, frame.rows, frame.length, padded)
    shapes = (parts, len(totals), padded), (threads.count, len(code.kept), padded)

    def place(memory: Buffers) -> Launch:
        arrays = [
            view(each, memory) if isinstance(each, Tensor) else np.array(each.value, np.float32)
            for each in operands
        ]
        arguments = np.array([*head, *(each.ctypes.data for each in arrays)], np.int64)
        run = threads.bind(kernel, arguments, shared=parts > 1 and threads.count > 1)
        vars(run)["arrays"] = arrays  # The arguments hold only their addresses.
        outs = [view(each.out, memory).ravel("K") for each in totals]

        def launch() -> None:
            sums, kept = np.zeros(shapes[0], np.float32), np.empty(shapes[1], np.float32)
            arguments[:4] = 0, 0, sums.ctypes.data, kept.ctypes.data
            run()
            for index, (out, each) in enumerate(zip(outs, code.sums, strict=True)):
                total = sums[:, index, : out.size].sum(0, np.float64)
                out[...] = out + total if each.accumulate else total

        return launch

    return place


class _RowCode:
    """From an outline. The kernel takes each of `operands`, and leaves parts of each of `sums`.

    A row's own values are vectors too, with the same number in each lane.
    """

    def __init__(self, members: Sequence[Map | Reduce], is_long: bool) -> None:
        self.operands: dict[Expr, str] = {}
        self.sums = [x for x in members if isinstance(x, Reduce) and role_of(x.out) == "column"]
        self._is_long, self._code = is_long, VectorCode()
        self._row = self._code.lines
        self._of_row: dict[Expr, str] = {}
        self._of_lanes: dict[Expr, str] = {}
        self._at, self._is_masked = "", False
        planned = traversals(members)
        self.kept = self._costly_in_several(planned)
        self._ready: set[Expr] = set()
        fetched = [x for op in planned[0].along for x in op.reads() if role_of(x) == "full"]
        last = max(number for number, traversal in enumerate(planned) if traversal.along)
        for number, traversal in enumerate(planned):
            for each in traversal.before:
                self._conclude(each.out, self._value(each.expression))
            if traversal.along:
                # The next row comes from memory while this one is worked on in the cache.
                ahead = [*dict.fromkeys(fetched)] if number == min(last, 1) else []
                self._traversal(f"traversal{number}", traversal.along, ahead)
        names = ("sums", "kept", *_SIZES, *(name[1:] for name in self.operands.values()))
        self.text = Template(read_skeleton("row_loop.ll")).substitute(
            declarations=DECLARATIONS,
            row="\n".join(self._row),
            arguments="\n".join(
                f"%{name}.place = getelementptr i64, ptr %arguments, i64 {place}\n"
                f"%{name} = load {'i64' if name in _SIZES else 'ptr'}, ptr %{name}.place"
                for place, name in enumerate(names, 2)
            ),
        )

    def _costly_in_several(self, planned: Sequence[Traversal]) -> list[Expr]:
        """None if a map works in place, after which the same expression is another value."""
        members = [op for traversal in planned for op in traversal.along]
        if any(op.out in leaves(op.expression) for op in members):
            return []
        users: dict[Expr, set[int]] = {}
        for number, traversal in enumerate(planned):
            for node in (node for op in traversal.along for node in nodes(op.expression)):
                if isinstance(node, Apply) and node.function in _WORTH_KEEPING:
                    users.setdefault(node, set()).add(number)
        return [node for node, numbers in users.items() if len(numbers) > 1 and self._varies(node)]

    def _traversal(
        self, name: str, members: Sequence[Map | Reduce], ahead: Sequence[Tensor]
    ) -> None:
        totals = [x for x in members if isinstance(x, Reduce) and role_of(x.out) == "row"]
        running = {op.out: f"%{name}.running{k}" for k, op in enumerate(totals)}
        bodies, results = [], []
        for is_masked in (False, True):
            self._code.lines, self._of_lanes = [], {}
            self._at, self._is_masked = f"%{name}.at", is_masked
            for tensor in () if is_masked else ahead:
                address = self._address(tensor, self._emit(f"add i64 %start.next, {self._at}"))
                self._write(f"call void @llvm.prefetch.p0(ptr {address}, i32 0, i32 2, i32 1)")
            results.append({op.out: self._member(op, running.get(op.out)) for op in members})
            bodies.append("\n".join(self._code.lines))
        self._ready |= {node for node in self.kept if node in self._of_lanes}
        self._code.lines = self._row
        starts, ends = [], []
        for op in totals:
            total, kind, (plain, masked) = (
                running[op.out],
                self._kind(op),
                (x[op.out] for x in results),
            )
            starts.append(
                f"{total} = phi {kind} [{_neutral(op)}, %{name}.start], [{plain}, %{name}.plain]"
            )
            ends.append(
                f"{total}.all = phi {kind} [{total}, %{name}.rest], [{masked}, %{name}.masked]"
            )
        parts = {"running": "\n".join(starts), "totals": "\n".join(ends)}
        self._write(
            Template(read_skeleton("row_traversal.ll")).substitute(
                traversal=name, plain=bodies[0], masked=bodies[1], **parts
            )
        )
        for op in totals:
            self._conclude(op.out, self._across_lanes(op, f"{running[op.out]}.all"))

    def _member(self, op: Map | Reduce, running: str | None) -> str:
        """Gives the next value of a row's running total."""
        value = self._value(op.expression)
        if isinstance(op, Map):
            self._store(op.out, value)
        elif running is None:
            address = self._own_row("%sums", "%part", len(self.sums), self.sums.index(op))
            total = self._code.apply(Function.ADD, self._load(address), value)
            self._write(f"store {FLOATS} {total}, ptr {address}, align 4")
        else:
            if self._is_masked:
                value = self._emit(
                    f"select {MASK} %mask, {FLOATS} {value}, {FLOATS} {_neutral(op)}"
                )
            if self._kind(op) == DOUBLES:
                value = self._emit(f"fpext {FLOATS} {value} to {DOUBLES}")
            return self._combined(op, running, value)
        return value

    def _kind(self, op: Reduce) -> str:
        return DOUBLES if self._is_long and not op.maximum else FLOATS

    def _combined(self, op: Reduce, first: str, second: str) -> str:
        if op.maximum:
            return self._code.apply(Function.MAXIMUM, first, second)
        return self._emit(f"fadd {self._kind(op)} {first}, {second}")

    def _across_lanes(self, op: Reduce, total: str) -> str:
        kind = self._kind(op)
        for distance in (8, 4, 2, 1):
            order = ", ".join(f"i32 {lane ^ distance}" for lane in range(LANES))
            other = self._emit(f"shufflevector {kind} {total}, {kind} poison, {INTEGERS} <{order}>")
            total = self._combined(op, total, other)
        return self._emit(f"fptrunc {kind} {total} to {FLOATS}") if kind == DOUBLES else total

    def _conclude(self, out: Tensor, value: str) -> None:
        number = self._emit(f"extractelement {FLOATS} {value}, i32 0")
        self._write(f"store float {number}, ptr {self._address(out, '%row')}, align 4")
        self._of_row[out] = value

    def _store(self, out: Tensor, value: str) -> None:
        address = self._address(out, self._emit(f"add i64 %start, {self._at}"))
        if self._is_masked:
            arguments = f"{FLOATS} {value}, ptr {address}, i32 4, {MASK} %mask"
            self._write(f"call void @llvm.masked.store.v16f32.p0({arguments})")
        else:
            self._write(f"store {FLOATS} {value}, ptr {address}, align 4")
        # What was worked out from the tensor's old values is of no more use.
        if out in self._of_lanes:
            self._of_lanes = {k: v for k, v in self._of_lanes.items() if not isinstance(k, Apply)}
        self._of_lanes[out] = value

    def _value(self, node: Expr) -> str:
        """Writes it before the traversal if it is the same all along the row."""
        if known := self._of_row.get(node) or self._of_lanes.get(node):
            return known
        if self._varies(node):
            self._of_lanes[node] = value = self._along(node)
            return value
        outer, self._code.lines = self._code.lines, self._row
        if isinstance(node, Apply):
            value = self._code.apply(node.function, *map(self._value, node.operands))
        else:
            assert isinstance(node, Tensor | Constant)
            is_row = isinstance(node, Tensor) and role_of(node) == "row"
            number = self._emit(f"load float, ptr {self._address(node, '%row' if is_row else '0')}")
            value = self._code.splat(FLOATS, f"float {number}")
        self._code.lines, self._of_row[node] = outer, value
        return value

    def _along(self, node: Expr) -> str:
        if isinstance(node, Position):
            first = self._code.splat(INTEGERS, f"i32 {self._emit(f'trunc i64 {self._at} to i32')}")
            columns = self._emit(f"add {INTEGERS} {first}, %lane")
            return self._emit(f"sitofp {INTEGERS} {columns} to {FLOATS}")
        if isinstance(node, Tensor):
            start = "%start" if role_of(node) == "full" else "0"
            address = self._address(node, self._emit(f"add i64 {start}, {self._at}"))
            if not self._is_masked:
                return self._load(address)
            arguments = f"ptr {address}, i32 4, {MASK} %mask, {FLOATS} zeroinitializer"
            return self._emit(f"call {FLOATS} @llvm.masked.load.v16f32.p0({arguments})")
        assert isinstance(node, Apply)
        if node in self._ready:
            return self._load(self._kept_at(node))
        value = self._code.apply(node.function, *map(self._value, node.operands))
        if node in self.kept:
            self._write(f"store {FLOATS} {value}, ptr {self._kept_at(node)}, align 4")
        return value

    def _varies(self, node: Expr) -> bool:
        roles = (role_of(leaf) for leaf in leaves(node) if isinstance(leaf, Shaped))
        return any(role in ("full", "column") for role in roles)

    def _kept_at(self, node: Expr) -> str:
        return self._own_row("%kept", "%thread", len(self.kept), self.kept.index(node))

    def _own_row(self, array: str, owner: str, count: int, index: int) -> str:
        """The current place in row `index` of the `count` padded rows that each owner has."""
        outer, self._code.lines = self._code.lines, self._row
        row = self._emit(f"add i64 {self._emit(f'mul i64 {owner}, {count}')}, {index}")
        start = self._emit(f"mul i64 {row}, %padded")
        first = self._emit(f"getelementptr float, ptr {array}, i64 {start}")
        self._code.lines = outer
        return self._emit(f"getelementptr float, ptr {first}, i64 {self._at}")

    def _address(self, operand: Tensor | Constant, index: str) -> str:
        base = self.operands.setdefault(operand, f"%operand{len(self.operands)}")
        return self._emit(f"getelementptr float, ptr {base}, i64 {index}")

    def _load(self, address: str) -> str:
        return self._emit(f"load {FLOATS}, ptr {address}, align 4")

    def _emit(self, instruction: str) -> str:
        return self._code.emit(instruction)

    def _write(self, line: str) -> None:
        self._code.lines.append(line)


_cached_code = functools.lru_cache(maxsize=256)(_RowCode)


def _neutral(op: Reduce) -> str:
    return "splat (float 0xFFF0000000000000)" if op.maximum else "zeroinitializer"
