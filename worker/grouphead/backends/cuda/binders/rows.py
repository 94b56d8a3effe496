"""Maps and sums that work row by row, as the macros of kernels/row_loop.cu.

As in elementwise.py, the text holds no length and no constant.
"""

import functools
from collections.abc import Hashable, Sequence

import numpy as np

from grouphead.backends.base import Buffers, Placer, Staged, place_in_order
from grouphead.backends.cuda.binders.elementwise import bind_map, bind_reduce
from grouphead.backends.cuda.binders.loops import widest_pack
from grouphead.backends.cuda.gpu import Gpu, for_each_alignment
from grouphead.backends.cuda.launching import (
    THREADS,
    Kernel,
    ThreadTeams,
    blocks,
    c_type,
    element_count,
    power_of_two,
    structure,
)
from grouphead.ir.expressions import Apply, Constant, Expr, Position
from grouphead.ir.ops import Map, Reduce, RowLoop
from grouphead.ir.rows import RowFrame, Traversal, outline, role_of, row_frame, traversals
from grouphead.ir.tensors import Dtype, Tensor

_ELEMENTS_HELD = 8
"""Of each value, in a thread's registers. With twice that, a processor may hold only one block."""

_MOST_TURNS = 8

_SUMMING_BLOCKS = 2
"""For each processor. Each block's sums down the columns are written, and read again."""


@Staged
def bind_rows(gpu: Gpu, op: RowLoop) -> Placer:
    frame = row_frame(op.members)
    if frame is None:
        return place_in_order([_apart(gpu, each) for each in op.members])
    return for_each_alignment(op, functools.partial(_prepare, gpu, op, frame))


def _prepare(gpu: Gpu, op: RowLoop, frame: RowFrame, memory: Buffers) -> Placer:
    element_count(frame.rows * frame.length)
    packed = [
        tensor
        for member in op.members
        for name, tensor in member.operands()
        if frame.roles[tensor] == "full" or (frame.roles[tensor] == "column" and name != "out")
    ]
    width = widest_pack(frame.length, packed, memory) if packed else 1
    packs, most = frame.length // width, min(2 * _ELEMENTS_HELD // width, _MOST_TURNS)
    team = min(power_of_two(blocks(frame.length, _ELEMENTS_HELD)), THREADS)
    is_long = packs > team * most
    apart = [each for each in op.members if is_long and frame.roles[each.out] == "column"]
    members, actual = outline([each for each in op.members if each not in apart], frame)
    code = _cached_code(members, is_long)
    macros = {"WIDTH": width, "TURNS": min(blocks(packs, team), most), "LONG": int(is_long)}
    parts = blocks(frame.rows, THREADS // team)
    if code.sums:
        parts = min(parts, gpu.processors * _SUMMING_BLOCKS)
    arguments = [
        *(actual[each] for each in code.parameters),
        *gpu.scratch(parts * code.sums * frame.length),
    ]

    def bind(name: str, grid: int, *own: object) -> Placer:
        kernel = Kernel.of("row_loop.cu", name, code.definitions, **macros)
        return gpu.prepare_kernel(kernel, (grid,), *arguments, *own)

    launches = [bind("row_loop", parts, *map(np.uint32, (frame.rows, packs, team)))]
    if code.sums:
        teams = ThreadTeams.plan(frame.length, parts, adjacent=False)
        sizes = np.uint32(parts), np.uint32(frame.length), structure(teams)
        launches.append(bind("add_columns", teams.blocks(frame.length), *sizes))
    return place_in_order([*launches, *(_apart(gpu, each) for each in apart)])


def _apart(gpu: Gpu, member: Map | Reduce) -> Placer:
    if isinstance(member, Map):
        return bind_map.prepare(gpu, member)
    return bind_reduce.prepare(gpu, member)


_ELEMENT = "[turn][i]"
"""Ends the text of each value that varies along the row."""


class _RowCode:
    """Works out each distinct value once: for a row, or if rows are long, for a traversal."""

    def __init__(self, members: Sequence[Map | Reduce], is_long: bool) -> None:
        self.parameters: list[Tensor | Constant] = []
        self._declarations: dict[Hashable, tuple[str, str]] = {}
        self._values: dict[Expr, str] = {}
        self._row: list[str] = []
        self._loads: list[str] = []
        self._elements: list[str] = []
        self._finish: list[str] = []
        self._names = 0
        for traversal in traversals(members):
            self._traversal(traversal)
            if is_long:
                self._values = {k: v for k, v in self._values.items() if not v.endswith(_ELEMENT)}

    @property
    def sums(self) -> int:
        return len(self._finish)

    @functools.cached_property
    def definitions(self) -> str:
        macros = {
            "PARAMETERS": [f"{kind} {name}," for kind, name in self._declarations.values()],
            "ROW": self._row,
            "SUMS": [str(self.sums)],
            "FINISH": self._finish,
        }
        return "".join(f"#define {name} {' '.join(body)}\n" for name, body in macros.items())

    def _traversal(self, traversal: Traversal) -> None:
        for each in traversal.before:
            self._row.append(self._conclude(each.out, self._value(each.expression)))
        self._loads, self._elements = [], []
        stores, after = [], []
        for op in traversal.along:
            value = self._value(op.expression)
            if isinstance(op, Map):
                stores.append(self._store(op.out, value))
            elif role_of(op.out) == "column":
                self._elements.append(f"sums[{self.sums}]{_ELEMENT} += {value};")
                out = f"{self._parameter(op.out, 'out')}[column]"
                self._finish.append(f"{out} = {f'{out} + ' * op.accumulate}totals[{self.sums}];")
            else:
                combine = "function::maximum" if op.maximum else "function::add"
                total = self._per_row("-__int_as_float(0x7f800000)" if op.maximum else "0")
                self._elements.append(f"{total} = {combine}({total}, {value});")
                after.append(f"{total} = across<{combine}>(team, {total});")
                after.append(self._conclude(op.out, total))
        if traversal.along:
            # All the reads come first, so that they are under way together.
            self._row += ["EACH_ROUND {", "EACH_PACK {", *self._loads, "}", "EACH_PACK {"]
            self._row += ["EACH_ELEMENT {", *self._elements, "}", *stores, "}", "}", *after]

    def _conclude(self, out: Tensor, value: str) -> str:
        self._values[out] = _as_stored(out, value)
        return f"if (leads) {self._parameter(out, 'out')}[row] = {value};"

    def _store(self, out: Tensor, value: str) -> str:
        value = self._per_element(_as_stored(out, value))
        # What was worked out from the tensor's old values is of no more use.
        if out in self._values:
            self._values = {k: v for k, v in self._values.items() if not isinstance(k, Apply)}
        self._values[out] = value
        return f"store({self._parameter(out, 'out')}, start + place, {value.removesuffix('[i]')});"

    def _value(self, node: Expr) -> str:
        if isinstance(node, Constant):
            return self._parameter(node, "constant")
        if node not in self._values:
            self._values[node] = self._read(node) if isinstance(node, Tensor) else self._apply(node)
        return self._values[node]

    def _apply(self, node: Expr) -> str:
        if isinstance(node, Position):
            return self._per_element("float(place * WIDTH + i)")
        assert isinstance(node, Apply)
        operands = [self._value(each) for each in node.operands]
        call = f"function::{node.function.name.lower()}({', '.join(operands)})"
        varies = any(each.endswith(_ELEMENT) for each in operands)
        return self._per_element(call) if varies else self._per_row(call)

    def _read(self, tensor: Tensor) -> str:
        source, role = self._parameter(tensor, "in"), role_of(tensor)
        if role in ("row", "scalar"):
            return self._per_row(f"{source}[{'row' if role == 'row' else 0}]")
        is_mask = tensor.storage.dtype is Dtype.BIT
        name = self._name()
        self._row.append(
            f"{'Bits' if is_mask else f'Pack<{c_type(tensor)}, WIDTH>'} {name}[TURNS];"
        )
        place = "start + place" if role == "full" else "place"
        self._loads.append(f"{name}[turn] = load{'_bits' * is_mask}<WIDTH>({source}, {place});")
        return name + _ELEMENT

    def _per_row(self, text: str) -> str:
        name = self._name()
        self._row.append(f"float {name} = {text};")
        return name

    def _per_element(self, text: str) -> str:
        name = self._name()
        self._row.append(f"float {name}[TURNS][WIDTH];")
        self._elements.append(f"{name}{_ELEMENT} = {text};")
        return name + _ELEMENT

    def _name(self) -> str:
        self._names += 1
        return f"v{self._names}"

    def _parameter(self, leaf: Tensor | Constant, use: str) -> str:
        key = use, leaf
        if key not in self._declarations:
            qualifier = "const " if use == "in" else ""
            kind = f"{qualifier}{c_type(leaf)}*" if isinstance(leaf, Tensor) else "float"
            self._declarations[key] = kind, f"{use}{len(self.parameters)}"
            self.parameters.append(leaf)
        return self._declarations[key][1]


_cached_code = functools.lru_cache(maxsize=256)(_RowCode)


def _as_stored(out: Tensor, text: str) -> str:
    return f"rounded({text})" if out.storage.is_bfloat16 else text
