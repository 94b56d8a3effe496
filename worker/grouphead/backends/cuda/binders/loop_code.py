"""From maps and sums over a frame to the macros of kernels/fused_loop.cu.

As in strided.py, the text holds no length and no constant.
"""

from collections.abc import Hashable, Iterable, Sequence
from typing import Literal, NamedTuple

from grouphead.backends.cuda.launching import blocks, c_type
from grouphead.ir.expressions import Apply, Constant, Expr, Function, leaves
from grouphead.ir.frames import LoopFrame
from grouphead.ir.ops import Map, PoolBackward, PoolForward, Reduce
from grouphead.ir.tensors import Tensor

_FUNCTIONS = {each: f"function::{each.name.lower()}" for each in Function}

_Varies = Literal["never", "by channel", "by element"]

_DEEPEST_FACTOR = 4
"""Products may share their parts, and then have very many factors."""


class _Value(NamedTuple):
    text: str
    varies: _Varies


class _Block:
    """Statements, in which each distinct value is worked out once."""

    def __init__(self) -> None:
        self.statements: list[str] = []
        self._names: dict[str, str] = {}

    def name(self, text: str) -> str:
        if text not in self._names:
            self._names[text] = f"v{len(self._names)}"
            self.statements.append(f"float {self._names[text]} = {text};")
        return self._names[text]


class LoopCode:
    """`parameters` are the kernel's first arguments.

    `held` counts the numbers that a thread keeps for each of its channels. The input of a forward
    `pool` is worked out and not stored. The output of a backward one is gathered where it is read,
    and the kernel then takes the pooling's geometry after `parameters`.
    """

    def __init__(
        self,
        frame: LoopFrame,
        members: Sequence[Map | Reduce],
        epilogue: Sequence[Map | Reduce] = (),
        pool: PoolForward | PoolBackward | None = None,
    ) -> None:
        self.parameters: list[Tensor | Constant] = []
        self._frame, self._pool = frame, pool
        self._packs: list[str] = []
        self._loaded: list[Tensor] = []
        self._declarations: dict[Hashable, tuple[str, str]] = {}
        self._prepare, self._compute, self._finish = _Block(), _Block(), _Block()
        self._fixed: dict[str, int] = {}
        self._latest: dict[Hashable, _Value] = {}
        self._values: dict[Expr, _Value] = {}
        self._finished: dict[Expr, str] = {}
        self._loads: list[str] = []
        self._stores: list[str] = []
        self._results: dict[Hashable, str] = {}
        self._own_scalars = {_elements(each.out) for each in epilogue if each.out.size == 1}
        self._maps = 0
        self._terms: dict[str, int] = {}
        sums = []
        for member in members:
            if isinstance(member, Map):
                self._map(member)
            else:
                sums.append((member, *self._sum(member.expression)))
        self._latest.clear()
        for member, number, factors in sums:
            total = " * ".join([f"totals[{number}]", *map(self._in_epilogue, factors)])
            before = f"{self._in_epilogue(member.out)} + " if member.accumulate else ""
            self._conclude(member.out, before + total)
        for member in epilogue:
            self._conclude(member.out, self._in_epilogue(member.expression))

    @property
    def sums(self) -> int:
        return len(self._terms)

    @property
    def held(self) -> int:
        return len(self._fixed) + self.sums

    def loading(self, width: int) -> int:
        """The registers that one turn's reads fill."""
        return sum(blocks(width * each.storage.bits, 32) for each in self._loaded)

    @property
    def definitions(self) -> str:
        kept = [f"fixed[{number}] = {name};" for name, number in self._fixed.items()]
        declarations = [f"{kind} {name}," for kind, name in self._declarations.values()]
        declarations += ["Geometry windows,"] * isinstance(self._pool, PoolBackward)
        macros = {
            "FIXED": [str(len(self._fixed))],
            "MAPS": [str(self._maps)],
            "SUMS": [str(self.sums)],
            "PARAMETERS": declarations,
            "PREPARE(fixed, column, lane)": self._prepare.statements + kept,
            "INPUTS": self._packs,
            "LOAD(in, place)": self._loads,
            "COMPUTE(in, i, fixed, values, sums)": self._compute.statements,
            "STORE(values, place)": self._stores,
            "FINISH(totals, channel)": [*self._finish.statements, *self._results.values()],
        }
        return "".join(f"#define {name} {' '.join(body)}\n" for name, body in macros.items())

    def _map(self, member: Map) -> None:
        out, value = member.out, self._in_loop(self._value(member.expression))
        values, stored = f"values[{self._maps}]", _as_stored(out, value)
        self._maps += 1
        self._latest[_elements(out)] = _Value(stored, "by element")
        self._values.clear()
        if isinstance(self._pool, PoolForward):
            # Rounding decides which values tie.
            self._compute.statements.append(f"{values}[i] = {stored};")
            return
        store = "store_bits" if out.storage.bits == 1 else "store"
        self._compute.statements.append(f"{values}[i] = {value};")
        self._stores.append(f"{store}({self._parameter(out, 'out')}, place, {values});")

    def _sum(self, expression: Expr) -> tuple[int, list[Expr]]:
        """The number of a running sum, and the factors that are left to apply to its total.

        Sums that differ only by such factors share their registers and their arithmetic.
        """
        varying, factors = self._factored(expression)
        assert varying is not None
        term = self._value(varying).text
        if term not in self._terms:
            self._compute.statements.append(f"sums[{self.sums}] += {term};")
            self._terms[term] = self.sums
        return self._terms[term], factors

    def _factored(self, node: Expr, depth: int = _DEEPEST_FACTOR) -> tuple[Expr | None, list[Expr]]:
        """A product's part that varies by element, if any, and its other factors."""
        if not any(isinstance(x, Tensor) and self._frame.role(x) == "full" for x in leaves(node)):
            return None, [node]
        if not isinstance(node, Apply) or node.function is not Function.MULTIPLY or not depth:
            return node, []
        (left, ours), (right, theirs) = (self._factored(x, depth - 1) for x in node.operands)
        return left * right if left and right else left or right, ours + theirs

    def _value(self, node: Expr) -> _Value:
        if isinstance(node, Constant):
            return _Value(self._parameter(node, "constant"), "never")
        if isinstance(node, Tensor):
            return self._read(node)
        assert isinstance(node, Apply)
        if node not in self._values:
            self._values[node] = self._apply(node)
        return self._values[node]

    def _apply(self, node: Apply) -> _Value:
        operands = [self._value(operand) for operand in node.operands]
        if any(each.varies == "by element" for each in operands):
            return _Value(
                self._compute.name(_call(node, map(self._in_loop, operands))), "by element"
            )
        return _Value(self._prepare.name(_call(node, (x.text for x in operands))), "by channel")

    def _read(self, tensor: Tensor) -> _Value:
        role = self._frame.role(tensor)
        if role != "full":
            source = self._parameter(tensor, "in")
            text = f"load<LANES>({source}, column)[lane]" if role == "channel" else f"{source}[0]"
            return _Value(self._prepare.name(text), "by channel")
        if _elements(tensor) not in self._latest:
            name, pool = f"pack{len(self._packs)}", self._pool
            if isinstance(pool, PoolBackward) and tensor.storage is pool.dx.storage:
                text = self._gather(name, pool)
            else:
                text = self._load(name, tensor)
            self._latest[_elements(tensor)] = _Value(self._compute.name(text), "by element")
        return self._latest[_elements(tensor)]

    def _load(self, name: str, tensor: Tensor) -> str:
        is_mask = tensor.storage.bits == 1
        kind, load = (
            ("Bits", "load_bits") if is_mask else (f"Pack<{c_type(tensor)}, WIDTH>", "load")
        )
        self._packs.append(f"{kind} {name};")
        self._loads.append(f"in.{name} = {load}<WIDTH>({self._parameter(tensor, 'in')}, place);")
        self._loaded.append(tensor)
        return f"in.{name}[i]"

    def _gather(self, name: str, pool: PoolBackward) -> str:
        assert pool.choices is not None
        rows, columns = map(blocks, pool.geometry.kernel, pool.geometry.stride)
        dy, choices = (self._parameter(each, "in") for each in (pool.dy, pool.choices))
        self._packs.append(f"Unpooled<{c_type(pool.dy)}, WIDTH, {rows}, {columns}> {name};")
        self._loads.append(f"in.{name}.gather({dy}, {choices}, windows, place);")
        self._loaded += [pool.dy, pool.choices] * (rows * columns)
        return _as_stored(pool.dx, f"in.{name}[i]")

    def _in_loop(self, value: _Value) -> str:
        if value.varies != "by channel":
            return value.text
        return f"fixed[{self._fixed.setdefault(value.text, len(self._fixed))}]"

    def _in_epilogue(self, node: Expr) -> str:
        if isinstance(node, Constant):
            return self._parameter(node, "constant")
        if isinstance(node, Apply):
            if node not in self._finished:
                text = _call(node, map(self._in_epilogue, node.operands))
                self._finished[node] = self._finish.name(text)
            return self._finished[node]
        assert isinstance(node, Tensor)
        if known := self._latest.get(_elements(node)):
            return known.text
        text = f"{self._parameter(node, 'in')}[{'channel' if node.size > 1 else 0}]"
        if _elements(node) in self._own_scalars:
            # The first channel's thread writes it, so no other may read it.
            text = f"channel == 0 ? float({text}) : 0"
        return self._finish.name(text)

    def _conclude(self, out: Tensor, text: str) -> None:
        """All of a channel's results are written last, so that its reads overlap."""
        value, target = self._finish.name(_as_stored(out, text)), self._parameter(out, "out")
        self._latest[_elements(out)] = _Value(value, "by channel")
        self._finished.clear()
        guard = "if (channel == 0) " if out.size == 1 else ""
        self._results[_elements(out)] = f"{guard}{target}[channel] = {value};"

    def _parameter(self, leaf: Tensor | Constant, use: Literal["in", "out", "constant"]) -> str:
        # Unlike the numbers themselves, their texts tell zero from minus zero and match a NaN.
        key = (use, _elements(leaf) if isinstance(leaf, Tensor) else repr(leaf.value))
        if key not in self._declarations:
            qualifier = "const " if use == "in" else ""
            kind = f"{qualifier}{c_type(leaf)}*" if isinstance(leaf, Tensor) else "float"
            self._declarations[key] = kind, f"{use}{len(self.parameters)}"
            self.parameters.append(leaf)
        return self._declarations[key][1]


def _elements(tensor: Tensor) -> Hashable:
    """Equal for views that differ only by axes of length 1."""
    return tensor.storage, tensor.offset, tensor.size


def _call(node: Apply, operands: Iterable[str]) -> str:
    return f"{_FUNCTIONS[node.function]}({', '.join(operands)})"


def _as_stored(out: Tensor, text: str) -> str:
    if out.storage.bits == 1:
        return f"function::not_equal({text}, 0)"
    return f"rounded({text})" if out.storage.is_bfloat16 else text
