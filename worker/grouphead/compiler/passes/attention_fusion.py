"""Finds attention that is spelt as two products around a softmax, and makes one op of it.

From a product, the pass follows every op that reads its result, and writes down what each computes.
If that is attention, and nothing else needs any of it, the fused ops take their place in both
directions. Otherwise nothing changes.
"""

import heapq
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from grouphead.compiler.passes.attention_formula import (
    GRADIENT,
    PRODUCT,
    Drawn,
    Formula,
    OverRow,
    formula_of,
    softmax,
)
from grouphead.compiler.program import Listing, Program
from grouphead.ir import ops
from grouphead.ir.expressions import Constant, Expr, Position, replace_leaves, shape_of
from grouphead.ir.frames import extent
from grouphead.ir.ops.attention import lies_by_rows
from grouphead.ir.shapes import Shape
from grouphead.ir.tensors import Storage, Tensor
from grouphead.ir.views import expanded, reshaped, transposed

_Edits = dict[int, list[ops.Op]]


class _MismatchError(Exception):
    """These ops are not attention, or something else needs a part of it."""


def _require(condition: object) -> None:
    if not condition:
        raise _MismatchError


def fuse_attention(program: Program) -> Program:
    listing = Listing(program)
    edits: _Edits = {}
    for index, op in enumerate(listing.ops[: listing.backward_start]):
        if not isinstance(op, ops.MatMul) or op.accumulate or not listing.is_temporary(op.out):
            continue
        try:
            found = _Match(listing, index, op).edits()
        except _MismatchError:
            continue
        if edits.keys().isdisjoint(found):
            edits |= found
    return listing.rebuild(edits) if edits else program


@dataclass(frozen=True)
class _Product:
    """`out = value @ other`, or with the value `turned`, its transpose times `other`."""

    index: int
    out: Tensor
    value: Expr
    turned: bool
    other: Tensor
    accumulate: bool


class _Match:
    """All tensors are seen with four axes, as the attention ops take them."""

    def __init__(self, listing: Listing, start: int, first: ops.MatMul) -> None:
        *batch, queries, keys = first.out.shape
        _require(queries > 1 and keys > 1)
        self._listing, self._start, self._first = listing, start, first
        self._batch = (math.prod(batch[:-1]), math.prod(batch[-1:]))
        self._shape = (*self._batch, queries, keys)
        self._values: dict[Storage, Expr] = {first.out.storage: PRODUCT}
        self._edits: _Edits = {start: []}

    def edits(self) -> _Edits:
        listing = self._listing
        products, others = self._follow(range(listing.backward_start))
        _require(len(products) == 1 and not others and not products[0].turned)
        formula = formula_of(products[0].value)
        if formula is None:
            raise _MismatchError
        query, key = self._heads(self._first.a), self._heads(transposed(self._first.b))
        forward = self._fuse_forward(formula, query, key, products[0])
        if any(map(listing.is_read_in_backward, self._values)):
            self._fuse_backward(formula, forward, (query, key, products[0].other))
        # The op reads these again in backward.
        reads = [x for index in self._edits for x in listing.ops[index].reads()]
        outside = [x for x in reads if x.storage not in self._values]
        for tensor in outside:
            readers = listing.readers[tensor.storage] & self._edits.keys()
            if min(readers) < listing.backward_start:
                _require(not listing.changes([tensor], min(readers), len(listing.ops)))
        if formula.noise and listing.readers[formula.noise.out.storage] <= self._edits.keys():
            self._edits[listing.ops.index(formula.noise)] = []
        return self._edits

    def _fuse_forward(
        self, formula: Formula, query: Tensor, key: Tensor, second: _Product
    ) -> ops.AttentionForward:
        steps: list[ops.Op] = []

        def by_rows(tensor: Tensor) -> Tensor:
            if lies_by_rows(tensor):
                return tensor
            steps.append(ops.Map(copy := Tensor.new("by rows", tensor.shape), tensor))
            return copy

        bias, noise = None, formula.noise
        if isinstance(formula.bias, Tensor) and formula.bias.shape[3] > 1:
            bias = by_rows(formula.bias)
        elif not isinstance(formula.bias, Constant) or formula.bias.value != 0:
            bias = Tensor.new("bias", (1, 1, 1, *shape_of(formula.bias)[:-1], self._shape[3])[-4:])
            steps.append(ops.Map(bias, formula.bias))
        _require(not self._listing.changes([second.out], second.index, len(self._listing.ops)))
        is_direct = lies_by_rows(second.out) and not second.accumulate
        op = ops.AttentionForward(
            query=by_rows(query),
            key=by_rows(key),
            value=by_rows(second.other),
            out=second.out if is_direct else Tensor.new("attended", second.out.shape),
            notes=Tensor.new("notes", (*self._shape[:3], 1)),
            scale=formula.scale,
            bias=bias,
            dropout_ratio=formula.dropout_ratio,
            random_key=noise.key if noise else None,
            stream=noise.stream if noise else 0,
            joined=noise.joined if noise else False,
        )
        self._edits[second.index] = [*steps, op, *_delivery(second, op.out)]
        return op

    def _fuse_backward(
        self, formula: Formula, forward: ops.AttentionForward, inputs: tuple[Tensor, ...]
    ) -> None:
        listing, (query, key, value) = self._listing, inputs
        backward = range(listing.backward_start, len(listing.ops))
        douts = [*self._seed_gradient(value, backward)]
        products, others = self._follow(backward)
        gradients: dict[str, _Product] = {}
        for each in products:
            if formula.is_gradient(each.value, formula.scale):
                _require(_is_same(each.other, query if each.turned else key))
                name = "dkey" if each.turned else "dquery"
            else:
                _require(each.turned and formula.is_weights(each.value))
                douts.append(each.other)
                name = "dvalue"
            _require(gradients.setdefault(name, each) is each)
        _require(douts and all(_is_same(each, douts[0]) for each in douts))
        dscores = Tensor.new("scores diff", self._shape) if others else None
        for index in others:
            op = listing.ops[index]
            inside = [x for _, x in op.operands() if x.storage in self._values]
            _require(not listing.changes(inside, index - 1, len(listing.ops)))
            self._edits[index] = [self._reading(dscores, op, formula)]
        place = min(index for index in self._edits if index in backward)
        last = max(self._edits)
        _require(not listing.changes(douts[:1], place - 1, last))
        targets = {}
        for name, tensor in (("dquery", query), ("dkey", key), ("dvalue", value)):
            targets[name] = Tensor.new(name, tensor.shape)
            if product := gradients.get(name):
                if self._can_write_early(product, place, [*gradients.values()]):
                    targets[name] = product.out
                self._edits[product.index] = [*_delivery(product, targets[name])]
        dout = douts[0] if lies_by_rows(douts[0]) else Tensor.new("dout", douts[0].shape)
        copies = [ops.Map(dout, douts[0])] * (dout is not douts[0])
        self._edits[place][:0] = [*copies, forward.backward(dout=dout, dscores=dscores, **targets)]

    def _seed_gradient(self, value: Tensor, backward: range) -> Iterator[Tensor]:
        """Notes the product that gives the weights' gradient, and yields the `dout` that it reads.

        Of several with these values, it is the last before the first op that reads the weights, or
        else the one just after. A wrong choice fails the check of the formula.
        """
        listing = self._listing
        readers = (index for each in self._values for index in listing.readers[each])
        first = min(index for index in readers if index in backward)
        found = [
            (abs(index - first), index, op)
            for index in listing.readers[value.storage]
            if index in backward and isinstance(op := listing.ops[index], ops.MatMul)
            if not op.accumulate and listing.is_temporary(op.out) and self._is_scores(op.out)
            if _is_same(self._heads(transposed(op.b)), value)
        ]
        if found:
            _, index, op = min(found, key=lambda each: each[:2])
            self._values[op.out.storage], self._edits[index] = GRADIENT, []
            yield self._heads(op.a)

    def _follow(self, direction: range) -> tuple[list[_Product], list[int]]:
        """Notes what the readers of the values compute. Gives the products, and other readers."""
        listing = self._listing
        waiting = sorted({index for each in self._values for index in listing.readers[each]})
        products, others = [], []
        while waiting:
            index = heapq.heappop(waiting)
            if index not in direction or index in self._edits:
                continue
            op, self._edits[index] = listing.ops[index], []
            if isinstance(op, ops.MatMul):
                products.append(self._product(index, op))
            elif result := self._result(op):
                storage, self._values[storage] = result
                for reader in listing.readers[storage]:
                    heapq.heappush(waiting, reader)
            else:
                others.append(index)
        return products, others

    def _result(self, op: ops.Op) -> tuple[Storage, Expr] | None:
        """What the op stores, if that is a temporary with a value for each score or each row."""
        if not isinstance(op, ops.Map | ops.Reduce | ops.SoftmaxForward):
            return None
        (out,) = op.writes()
        if not (self._listing.is_temporary(out) or self._is_sum_in_steps(out)):
            return None
        try:
            if isinstance(op, ops.SoftmaxForward):
                _require(op.x.shape[1:] == (self._shape[3], 1))
                return out.storage, softmax(self._value(op.x, op.x.shape))
            value = self._value(op.expression, extent(op))
            if isinstance(op, ops.Map):
                _require(self._lies_as_scores(out, out.shape))
                return out.storage, value
            _require(out.shape and self._lies_as_scores(out, extent(op)))
            _require(out.size < math.prod(extent(op)))
            _require(out.storage in self._values or not op.accumulate)
            total = OverRow(value, op.maximum)
            return out.storage, self._values[out.storage] + total if op.accumulate else total
        except _MismatchError:
            return None

    def _is_sum_in_steps(self, out: Tensor) -> bool:
        """A derivative makes one such of each value that had several readers."""
        listing = self._listing
        if not (listing.is_own(out) and out.is_whole and out.size == math.prod(self._shape[:3])):
            return False
        steps = [op for op in listing.ops if any(x.storage is out.storage for x in op.writes())]
        adds = [op.accumulate if isinstance(op, ops.Reduce) else None for op in steps]
        return adds[0] is False and all(adds[1:])

    def _value(self, expression: Expr, shape: Shape) -> Expr:
        """An expression that an op computes over `shape`, in terms of the products."""

        def value_of(leaf: Expr) -> Expr:
            if isinstance(leaf, Position):
                _require((1, 1, *shape)[-4:] == self._shape and len(shape) <= 4)
            if not isinstance(leaf, Tensor):
                return leaf
            if leaf.storage in self._values:
                _require(self._lies_as_scores(leaf, shape))
                return self._values[leaf.storage]
            writer = self._listing.sole_writer(leaf)
            draw = None if writer is None else self._listing.ops[writer]
            view = self._over_scores(leaf, shape)
            if isinstance(draw, ops.Uniform) and view.shape == self._shape and view.is_whole:
                return Drawn(draw)
            return view

        return replace_leaves(expression, value_of)

    def _over_scores(self, tensor: Tensor, shape: Shape) -> Tensor:
        """A tensor that broadcasts to `shape`, as one that broadcasts to the scores."""
        wanted = [
            x for x in (self._shape, (*self._shape[:3], 1)) if math.prod(x) == math.prod(shape)
        ]
        view = reshaped(expanded(tensor, shape), wanted[0]) if wanted else None
        if view is None:
            raise _MismatchError
        axes = [(n, stride) if n > 1 and stride else (1, 0) for n, stride in _axes(view)]
        return replace(view, shape=tuple(n for n, _ in axes), strides=tuple(s for _, s in axes))

    def _lies_as_scores(self, tensor: Tensor, shape: Shape) -> bool:
        """Whether it is all of a storage that has a number for each score or each row, in order."""
        view = self._over_scores(tensor, shape)
        return view.is_whole and view.shape[:3] == self._shape[:3]

    def _is_scores(self, stack: Tensor) -> bool:
        is_sized = stack.size == math.prod(self._shape)
        return is_sized and stack.is_whole and stack.shape[-2:] == self._shape[2:]

    def _product(self, index: int, op: ops.MatMul) -> _Product:
        out, a, b = op.out, op.a, op.b
        if b.storage in self._values:
            out, a, b = transposed(out), transposed(b), transposed(a)
        _require(a.storage in self._values and b.storage not in self._values)
        _require(self._is_scores(a) or self._is_scores(transposed(a)))
        _require(a.shape[:-2] == out.shape[:-2] and len([*op.operands()]) == 3)
        value, turned = self._values[a.storage], not self._is_scores(a)
        heads = [self._heads(expanded(x, (*out.shape[:-2], *x.shape[-2:]))) for x in (out, b)]
        return _Product(index, heads[0], value, turned, heads[1], op.accumulate)

    def _heads(self, stack: Tensor) -> Tensor:
        if math.prod(stack.shape[:-2]) != math.prod(self._batch):
            batch = self._first.out.shape[:-2]
            lengths = zip(stack.shape[-3::-1], batch[::-1], strict=False)
            _require(len(stack.shape) <= len(batch) + 2 and all(a in (1, b) for a, b in lengths))
            stack = expanded(stack, (*batch, *stack.shape[-2:]))
        view = reshaped(stack, (*self._batch, *stack.shape[-2:]))
        if view is None:
            raise _MismatchError
        return view

    def _reading(self, dscores: Tensor | None, op: ops.Op, formula: Formula) -> ops.Op:
        """An op that gives a bias its gradient, reading that of the scores from the fused op."""
        assert dscores is not None
        inside = {x.storage for x in op.reads() if x.storage in self._values}
        if all(x.size == dscores.size and formula.is_gradient(self._values[x]) for x in inside):
            return op.with_tensors(
                lambda x: replace(x, storage=dscores.storage) if x.storage in inside else x
            )
        if not isinstance(op, ops.Map | ops.Reduce) or math.prod(extent(op)) != dscores.size:
            raise _MismatchError
        _require(formula.is_gradient(self._value(op.expression, extent(op))))
        return replace(op, expression=dscores.reshape(*extent(op)))

    def _can_write_early(self, product: _Product, place: int, products: list[_Product]) -> bool:
        """Whether the fused op, at `place`, may itself write what the product did."""
        out, listing = product.out, self._listing
        own = {each.index for each in products if not each.accumulate}
        is_untouched = all(
            index in own or all(x.storage is not out.storage for _, x in op.operands())
            for index, op in enumerate(listing.ops[place : product.index], place)
        )
        is_plain = lies_by_rows(out) and not product.accumulate
        return is_plain and listing.is_own(out) and is_untouched


def _delivery(product: _Product, result: Tensor) -> Iterator[ops.Op]:
    if result is not product.out:
        yield ops.Map(product.out, product.out + result if product.accumulate else result)


def _axes(tensor: Tensor) -> Iterator[tuple[int, int]]:
    return zip(tensor.shape, tensor.strides, strict=True)


def _is_same(first: Tensor, second: Tensor) -> bool:
    """The stride of an axis of length 1 means nothing."""
    strides = zip(_axes(first), second.strides, strict=True)
    is_alike = all(length == 1 or own == other for (length, own), other in strides)
    return is_alike and replace(first, strides=second.strides) == second
