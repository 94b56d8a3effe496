"""The unrolled parts of attention.ll. One kernel serves every attention op, of any size."""

import functools
import re
from collections.abc import Callable, Iterator
from string import Template

from grouphead.backends.cpu.jit import has_wide_vectors, read_skeleton
from grouphead.backends.cpu.uniform import philox
from grouphead.backends.cpu.vectors import DECLARATIONS, FLOATS, INTEGERS, LANES, MASK, VectorCode
from grouphead.ir.expressions import Function

TILE = 2 * LANES
"""The queries that are worked on together, and the columns of a product."""

WORDS = 12
"""A call's routine and arguments."""

_ROW = f"<{TILE} x float>"


@functools.cache
def _skeleton() -> str:
    return read_skeleton("attention.ll")


@functools.cache
def routines() -> dict[str, list[str]]:
    """The types of each one's arguments. A call names a routine by its place here."""
    found = re.findall(r"define internal void @(\w+)\(([^)]*)\)", _skeleton())
    return {name: [each.split()[0] for each in arguments.split(",")] for name, arguments in found}


@functools.cache
def kernel_text() -> str:
    code = VectorCode()

    def written(write: Callable[[VectorCode], object]) -> str:
        code.lines = []
        write(code)
        return "\n".join(code.lines)

    # A block's sums fill half of the registers.
    rows = range(8 if has_wide_vectors() else 2)
    exp_result = code.apply(Function.EXP, "%exponent")
    return Template(_skeleton()).substitute(
        exp="\n".join(code.lines),
        exp_result=exp_result,
        declarations=DECLARATIONS,
        lanes=_integers(range(LANES)),
        block_rows=len(rows),
        **{name: "\n".join(lines) for name, lines in _product(rows).items()},
        factors=_splat("%factors", FLOATS, "float %factor"),
        row_mask=_mask("%row"),
        column_mask=_mask("%column"),
        square=written(_square),
        philox=written(philox),
        dispatch=written(_dispatch),
    )


def _integers(values: Iterator[int] | range) -> str:
    return f"<{', '.join(f'i32 {each}' for each in values)}>"


def _splat(name: str, kind: str, number: str) -> str:
    lanes = kind.split()[0]
    return (
        f"{name}.one = insertelement {kind} poison, {number}, i32 0\n"
        f"{name} = shufflevector {kind} {name}.one, {kind} poison, {lanes} x i32> zeroinitializer"
    )


def _mask(index: str) -> str:
    """Which of the 16 from `%row` or `%column` on exist."""
    return (
        f"{index}.left = sub i64 {index}s, {index}\n"
        f"{index}.narrow = trunc i64 {index}.left to i32\n"
        f"{_splat(f'{index}.all', INTEGERS, f'i32 {index}.narrow')}\n"
        f"{index}.mask = icmp sgt {INTEGERS} {index}.all, {_integers(range(LANES))}"
    )


def _product(rows: range) -> dict[str, list[str]]:
    return {
        "product_start": [
            f"%row{i} = add i64 %row, {i}\n"
            f"%a{i}.offset = mul i64 %row{i}, %a.pitch\n"
            f"%a{i} = getelementptr i8, ptr %a, i64 %a{i}.offset\n"
            f"%out{i}.offset = mul i64 %row{i}, %out.pitch\n"
            f"%out{i} = getelementptr i8, ptr %out, i64 %out{i}.offset\n"
            f"%old{i} = load {_ROW}, ptr %out{i}, align 4\n"
            f"%start{i} = select i1 %is.added, {_ROW} %old{i}, {_ROW} zeroinitializer"
            for i in rows
        ],
        "product_sums": [
            f"%sum{i} = phi {_ROW} [%start{i}, %block], [%sum{i}.next, %term]" for i in rows
        ],
        "product_term": [
            f"%a{i}.at = getelementptr i8, ptr %a{i}, i64 %a.at\n"
            f"%number{i} = load float, ptr %a{i}.at\n"
            f"{_splat(f'%left{i}', _ROW, f'float %number{i}')}\n"
            f"%sum{i}.next = call {_ROW} @llvm.fmuladd.v32f32"
            f"({_ROW} %left{i}, {_ROW} %right, {_ROW} %sum{i})"
            for i in rows
        ],
        "product_store": [f"store {_ROW} %sum{i}.next, ptr %out{i}, align 4" for i in rows],
    }


def _square(code: VectorCode) -> None:
    """Interleaving the first half of the rows with the second, four times over, transposes them."""

    def line(matrix: str, index: str, along: str, k: int) -> str:
        """The arguments of a masked access to line `index + k` of a matrix."""
        number = code.emit(f"add i64 {index}, {k}")
        offset = code.emit(f"mul i64 {number}, {matrix}.pitch")
        start = code.emit(f"getelementptr i8, ptr {matrix}, i64 {offset}")
        address = code.emit(f"getelementptr float, ptr {start}, i64 {along}")
        exists = code.emit(f"icmp ult i64 {number}, {index}s")
        mask = code.emit(f"select i1 {exists}, {MASK} {along}.mask, {MASK} zeroinitializer")
        return f"ptr {address}, i32 4, {MASK} {mask}"

    load = f"call {FLOATS} @llvm.masked.load.v16f32.p0"
    lines = [
        code.emit(f"{load}({line('%x', '%row', '%column', k)}, {FLOATS} zeroinitializer)")
        for k in range(LANES)
    ]
    half = LANES // 2
    orders = [_integers(at + k // 2 + k % 2 * LANES for k in range(LANES)) for at in (0, half)]
    for _ in range(half.bit_length()):
        lines = [
            code.emit(f"shufflevector {FLOATS} {upper}, {FLOATS} {lower}, {INTEGERS} {order}")
            for upper, lower in zip(lines[:half], lines[half:], strict=True)
            for order in orders
        ]
    for k, each in enumerate(lines):
        scaled = code.apply(Function.MULTIPLY, each, "%factors")
        place = line("%out", "%column", "%row", k)
        code.lines.append(f"call void @llvm.masked.store.v16f32.p0({FLOATS} {scaled}, {place})")


def _dispatch(code: VectorCode) -> None:
    def loaded(row: int, place: int) -> str:
        address = code.emit(f"getelementptr i64, ptr %entry.at, i64 {row * WORDS + place}")
        return code.emit(f"load i64, ptr {address}")

    def argument(place: int, kind: str) -> str:
        word = loaded(0, place)
        for row, index in enumerate(("%sample", "%head", "%thread"), 1):
            growth = code.emit(f"mul i64 {loaded(row, place)}, {index}")
            word = code.emit(f"add i64 {word}, {growth}")
        if kind == "float":
            word = code.emit(f"bitcast i32 {code.emit(f'trunc i64 {word} to i32')} to float")
        elif kind == "ptr":
            word = code.emit(f"inttoptr i64 {word} to ptr")
        return f"{kind} {word}"

    cases = " ".join(f"i64 {k}, label %call.{name}" for k, name in enumerate(routines()))
    code.lines.append(f"switch i64 {loaded(0, 0)}, label %done [{cases}]")
    for name, kinds in routines().items():
        code.lines.append(f"call.{name}:")
        arguments = ", ".join([argument(place, kind) for place, kind in enumerate(kinds, 1)])
        code.lines += [f"call void @{name}({arguments})", "br label %called"]
