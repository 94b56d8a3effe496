"""Attention, a head and 32 queries at a time, so that the scores stay in the cache.

A head's pass is a list of calls of the routines in attention.ll, which the kernel makes for every
head of every sample. Backward works the weights out again, so that a thread needs memory only in
proportion to the keys. With `causal`, keys that none of a tile's queries sees are skipped.
"""

import math
from dataclasses import dataclass, replace

import numpy as np

from grouphead.backends.base import Buffers, HostArray, Launch, Placer, Staged, view
from grouphead.backends.cpu.attention_code import TILE, WORDS, kernel_text, routines
from grouphead.backends.cpu.jit import OpenMpPool, compile_kernel, float_bits
from grouphead.backends.cpu.library import UnsupportedError
from grouphead.backends.cpu.vectors import LANES
from grouphead.ir.ops import AttentionBackward, AttentionOp
from grouphead.ir.tensors import Tensor
from grouphead.ir.views import expanded

FEWEST_SCORES = 1 << 12
"""Below this NumPy is nearly as quick, and has nothing to compile."""

_SCORES_PER_THREAD = 1 << 12

_FLOAT = 4

_SCRATCH, _ZEROS = "scratch", "zeros"


@dataclass(frozen=True)
class _Word:
    """An argument: the address of `base`, a field of the op, plus what grows with the unit."""

    value: int
    per_sample: int = 0
    per_head: int = 0
    base: str | None = None


@dataclass(frozen=True)
class _Matrix:
    """Where a matrix starts, and the bytes from one of its rows, or columns, to the next."""

    start: _Word
    pitch: int
    step: int = _FLOAT

    def at(self, row: int, column: int = 0) -> "_Matrix":
        value = self.start.value + row * self.pitch + column * self.step
        return replace(self, start=replace(self.start, value=value))

    def transposed(self) -> "_Matrix":
        return _Matrix(self.start, self.step, self.pitch)


@Staged
def bind_attention(threads: OpenMpPool, op: AttentionOp) -> Placer:
    samples, heads, _, keys = op.scores_shape
    scores = math.prod(op.scores_shape)
    if scores < FEWEST_SCORES:
        raise UnsupportedError("there are few scores")
    head = _HeadPass(op)
    table, bases = head.table()
    shared = min(threads.count, samples * heads, scores // _SCORES_PER_THREAD) > 1
    scratch = threads.scratch(head.scratch_bytes // _FLOAT * (threads.count if shared else 1))
    zeros = np.zeros(max(keys, op.key.shape[3], op.value.shape[3]), np.float32)
    kernel = compile_kernel(kernel_text())

    def place(memory: Buffers) -> Launch:
        arrays = {name: view(tensor, memory) for name, tensor in op.operands()}
        arrays |= {_SCRATCH: scratch, _ZEROS: zeros}
        arguments = np.concatenate([[0, 0, samples * heads, heads, len(table)], table.ravel()])
        for name, places in bases.items():
            arguments[-table.size :][places] += arrays[name].ctypes.data
        run = threads.bind(kernel, arguments, shared)

        def launch(_kept_alive: object = arrays) -> None:
            arguments[:2] = 0
            run()

        return launch

    return place


class _HeadPass:
    """The calls that do one head. In scratch memory, both sides of a matrix are whole tiles."""

    def __init__(self, op: AttentionOp) -> None:
        self.scratch_bytes = 0
        self._op = op
        self._calls: list[list[_Word]] = []
        self._buffers: dict[str, _Matrix] = {}
        queries, self._keys = op.scores_shape[2:]
        self._width, self._value_width = op.key.shape[3], op.value.shape[3]
        self._key = self._packed("key", 0, self._keys)
        self._value = self._packed("value", 0, self._keys)
        # The last tile sees the most keys, so it comes first and starts their gradients' sums.
        starts = range(0, queries, TILE)[::-1]
        for start in starts:
            count = min(TILE, queries - start)
            if isinstance(op, AttentionBackward):
                self._backward(start, count, adds=start != starts[0])
            else:
                self._forward(start, count)
        if isinstance(op, AttentionBackward):
            seen = self._seen(starts[0])
            for name, factor in (("dkey", op.scale), ("dvalue", 1)):
                width, gradient = getattr(op, name).shape[3], self._field(name)
                self._copy(gradient, self._buffers[name], seen, width, factor)
                self._clear(gradient.at(seen), self._keys - seen, width)

    def table(self) -> tuple[HostArray, dict[str, list[int]]]:
        """As the kernel takes it, and the flat places to which each base's address is added."""
        table = np.zeros((len(self._calls), 4, WORDS), np.int64)
        bases: dict[str, list[int]] = {}
        for number, words in enumerate(self._calls):
            table[number, :, : len(words)] = np.transpose(
                [
                    (x.value, x.per_sample, x.per_head, self.scratch_bytes * (x.base == _SCRATCH))
                    for x in words
                ]
            )
            for place, word in enumerate(words):
                if word.base:
                    bases.setdefault(word.base, []).append(number * 4 * WORDS + place)
        return table, bases

    def _forward(self, start: int, count: int) -> None:
        seen = self._seen(start)
        weights = self._weights(self._packed("query", start, count), start, count)
        if factors := self._dropout(start, count):
            self._call("multiply", weights.start, factors.start, seen)
        self._result("out", start, count, weights, self._value, 1)

    def _backward(self, start: int, count: int, adds: bool) -> None:
        op, seen = self._op, self._seen(start)
        query, dout = self._packed("query", start, count), self._packed("dout", start, count)
        weights, factors = self._weights(query, start, count), self._dropout(start, count)
        across = self._buffer("dout, transposed", self._value_width, TILE)
        self._copy(across, dout, count, self._value_width, routine="transpose")
        gradient = self._buffer("gradient", self._keys, TILE)
        self._product(gradient, self._value, across, (seen, self._value_width, TILE))
        if factors:
            self._call("multiply", gradient.start, factors.start, seen)
        self._call("softmax_gradient", gradient.start, weights.start, seen)
        if factors:
            self._call("multiply", weights.start, factors.start, seen)
        dvalue = self._buffer("dvalue", self._keys, self._value_width)
        self._product(dvalue, weights, dout, (seen, count, self._value_width), adds)
        dkey = self._buffer("dkey", self._keys, self._width)
        self._product(dkey, gradient, query, (seen, count, self._width), adds)
        self._result("dquery", start, count, gradient, self._key, op.scale)
        if isinstance(op, AttentionBackward) and op.dscores:
            dscores = self._field("dscores").at(start)
            self._copy(dscores, gradient, seen, count, routine="transpose")
            self._clear(dscores.at(0, seen), count, self._keys - seen)

    def _weights(self, query: _Matrix, start: int, count: int) -> _Matrix:
        """The softmax of a tile's scores, with a row for each key."""
        op, seen = self._op, self._seen(start)
        across = self._buffer("query, transposed", self._width, TILE)
        scores = self._buffer("scores", self._keys, TILE)
        self._copy(across, query, count, self._width, op.scale, "transpose")
        if op.bias:
            self._copy(scores, self._field("bias").at(start), count, seen, routine="transpose")
        self._product(scores, self._key, across, (seen, self._width, TILE), op.bias is not None)
        for lane in range(0, count, LANES):
            last = start + lane if op.causal else seen
            self._call("softmax", scores.at(0, lane).start, seen, last)
        return scores

    def _dropout(self, start: int, count: int) -> _Matrix | None:
        """The factors of a tile's weights, which lie as those do."""
        op, seen = self._op, self._seen(start)
        if not op.random_key:
            return None
        _, heads, queries, keys = op.scores_shape
        drawn = self._buffer("drawn", TILE, keys + 2 * LANES).at(0, LANES)
        self._call(
            "draw",
            *(drawn.start, drawn.pitch, count, seen),
            _Word(0, base="random_key"),
            int(np.uint64(op.stream).astype(np.int64)),
            math.prod(op.scores_shape) * op.joined,
            _Word(start * keys, heads * queries * keys, queries * keys),
            *(keys, float_bits(op.dropout_ratio), float_bits(1 / (1 - op.dropout_ratio))),
        )
        factors = self._buffer("factors", keys, TILE)
        self._copy(factors, drawn, count, seen, routine="transpose")
        return factors

    def _result(
        self, name: str, start: int, count: int, weights: _Matrix, rows: _Matrix, factor: float
    ) -> None:
        """For each of a tile's queries, the weighted sum of the keys' rows."""
        width = getattr(self._op, name).shape[3]
        sums = self._buffer(name, TILE, width)
        self._product(sums, weights.transposed(), rows, (count, self._seen(start), width))
        self._copy(self._field(name).at(start), sums, count, width, factor)

    def _seen(self, start: int) -> int:
        return min(self._keys, start + TILE) if self._op.causal else self._keys

    def _packed(self, name: str, start: int, count: int) -> _Matrix:
        """Rows of a head, side by side. Where they lie, they may all fall in a few cache sets."""
        width = getattr(self._op, name).shape[3]
        packed = self._buffer(name, count, width)
        self._copy(packed, self._field(name).at(start), count, width)
        return packed

    def _field(self, name: str) -> _Matrix:
        tensor: Tensor = getattr(self._op, name)
        tensor = expanded(tensor, (*self._op.scores_shape[:2], *tensor.shape[2:]))
        per_sample, per_head, pitch, _ = (_FLOAT * stride for stride in tensor.strides)
        return _Matrix(_Word(0, per_sample, per_head, name), pitch * (tensor.shape[2] > 1))

    def _buffer(self, name: str, rows: int, columns: int) -> _Matrix:
        if name not in self._buffers:
            pitch = _FLOAT * (columns + -columns % TILE)
            self._buffers[name] = _Matrix(_Word(self.scratch_bytes, base=_SCRATCH), pitch)
            self.scratch_bytes += pitch * (rows + -rows % TILE)
        return self._buffers[name]

    def _product(
        self, out: _Matrix, a: _Matrix, b: _Matrix, sizes: tuple[int, int, int], adds: bool = False
    ) -> None:
        rows, terms, columns = sizes
        for column in range(0, columns, TILE):
            self._call(
                "product",
                *(out.at(0, column).start, out.pitch, a.start, a.pitch, a.step),
                *(b.at(0, column).start, b.pitch, rows, terms, adds),
            )

    def _copy(
        self,
        out: _Matrix,
        x: _Matrix,
        rows: int,
        columns: int,
        factor: float = 1,
        routine: str = "copy",
    ) -> None:
        self._call(
            routine, out.start, out.pitch, x.start, x.pitch, rows, columns, float_bits(factor)
        )

    def _clear(self, out: _Matrix, rows: int, columns: int) -> None:
        if rows and columns:
            self._copy(out, _Matrix(_Word(0, base=_ZEROS), 0), rows, columns)

    def _call(self, routine: str, *arguments: _Word | int) -> None:
        words = ([*routines()].index(routine), *arguments)
        self._calls.append([x if isinstance(x, _Word) else _Word(int(x)) for x in words])
