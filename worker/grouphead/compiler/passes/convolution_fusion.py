"""Takes into a convolution what follows it: a frozen BatchNorm, a Scale, a sum, a ReLU.

A matrix product with constant weights takes the first two.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from grouphead.compiler.passes.constants import constant_storages
from grouphead.compiler.program import Listing, Program
from grouphead.ir.expressions import Apply, Constant, Expr, Function, leaves, shape_of, substitute
from grouphead.ir.ops import ConvForward, Map, MatMul, Op, Reduce
from grouphead.ir.tensors import Storage, Tensor


def fuse_convolutions(program: Program, *, folds_once: bool = False) -> Program:
    """With `folds_once`, what depends on weights alone will be taken out of the pass."""
    return _absorb_maps(_fold(program, folds_once))


@dataclass(frozen=True)
class _Linear:
    """A convolution or a product, by the ops at `places`: `y` is weights times input, plus bias."""

    op: ConvForward | MatMul
    places: tuple[int, ...]
    y: Tensor
    weights: Tensor
    bias: Expr


def _fold(program: Program, folds_once: bool) -> Program:
    """Where all who read a result first scale and shift its channels alike, the weights do that."""
    listing = Listing(program)
    constants = constant_storages(program, listing) if folds_once else set()
    linears = list(_linears(listing, constants))
    results = {each.y.storage for each in linears}
    before: dict[int, list[Op]] = {}
    moved: list[int] = []
    for linear in linears:
        y, index = linear.y, linear.places[-1]
        is_free = linear.weights.storage in constants

        def is_fixed(part: Expr, y: Tensor = y, is_free: bool = is_free) -> bool:
            read = {leaf.storage for leaf in leaves(part) if isinstance(leaf, Tensor)}
            is_ready = read <= constants if is_free else read.isdisjoint(results)
            return is_ready and _is_per_channel(part, y)

        places = sorted(listing.readers[y.storage] - {index})
        readers = [each for i in places if isinstance(each := listing.ops[i], Map | Reduce)]
        if not readers or len(readers) < len(places) or index < listing.backward_start <= places[0]:
            continue
        line = _common_line([reader.expression for reader in readers], y, is_fixed)
        inputs = [tensor for tensor in linear.op.reads() if tensor != y]
        if line == y or places[0] < index or listing.changes(inputs, index, places[0]):
            continue
        # Weights that may change are folded in each pass. That pays if they are fewer. This test
        # comes late, since a shape for which it turns out otherwise is compiled anew.
        if not is_free and linear.weights.size > y.size:
            continue
        operands = [leaf for leaf in leaves(line) if isinstance(leaf, Tensor)]
        if len(places) > 1 and listing.changes(operands, places[0] - 1, places[-1]):
            continue
        for place, reader in zip(places, readers, strict=True):
            expression = substitute(reader.expression, {line: y})
            listing.change_inputs(place, replace(reader, expression=expression))
        before.setdefault(places[0], []).extend(_folded(linear, line))
        moved += linear.places
    replaced: dict[int, Sequence[Op]] = {i: [*ops, listing.ops[i]] for i, ops in before.items()}
    return listing.rebuild(replaced | dict.fromkeys(moved, ()))


def _linears(listing: Listing, constants: set[Storage]) -> Iterator[_Linear]:
    for index, op in enumerate(listing.ops):
        if isinstance(op, ConvForward) and not op.relu and listing.is_temporary(op.y):
            bias = Constant(0) if op.bias is None else op.bias.per_channel(op.y)
            yield _Linear(op, (index,), op.y, op.weights, bias)
        if not isinstance(op, MatMul) or op.b.storage not in constants:
            continue
        y, fill = op.out, listing.ops[index - 1]
        places = (index - 1, index) if op.accumulate else (index,)
        is_plain = len(y.shape) == len(op.b.shape) == 2 and listing.is_own(y) and y.is_whole
        if not is_plain or listing.changes([y], -1, places[0] - 1):
            continue
        if listing.changes([y], index, len(listing.ops)):
            continue
        if not op.accumulate:
            yield _Linear(op, places, y, op.b, Constant(0))
        elif isinstance(fill, Map) and fill.out == y and isinstance(fill.expression, Tensor):
            bias = fill.expression
            if bias.storage in constants and _is_per_channel(bias, y):
                yield _Linear(op, places, y, op.b, bias)


def _common_line(expressions: Sequence[Expr], y: Tensor, is_fixed: Callable[[Expr], bool]) -> Expr:
    """The largest `factor * y + term`, however it is spelt, through which alone they read `y`."""
    users: dict[Expr, set[Apply]] = {}
    unvisited = list(expressions)
    while unvisited:
        if isinstance(node := unvisited.pop(), Apply):
            for operand in node.operands:
                unvisited += [operand] * (operand not in users)
                users.setdefault(operand, set()).add(node)
    line: Expr = y
    if any(
        isinstance(x, Tensor) and x.storage is y.storage and x != y for x in (*users, *expressions)
    ):
        return line
    while line not in expressions and len(users.get(line, ())) == 1:
        (user,) = users[line]
        if user.function in (Function.ADD, Function.MULTIPLY) and user.operands[1] == line:
            other = user.operands[0]
        elif user.function in _LINEAR and user.operands[0] == line:
            other = user.operands[1]
        else:
            break
        if not is_fixed(other):
            break
        line = user
    return line


_LINEAR = (Function.ADD, Function.SUBTRACT, Function.MULTIPLY, Function.DIVIDE)


def _folded(linear: _Linear, line: Expr) -> Iterator[Op]:
    op, y, weights = linear.op, linear.y, linear.weights
    channels = y.shape[1]
    factor, bias = (Tensor.new(name, (channels,)) for name in ("folded factor", "folded bias"))
    slope, term = _coefficients(line, y, linear.bias)
    yield Map(bias.per_channel(y), term)
    if slope != Constant(1):
        yield Map(factor.per_channel(y), slope)
        # A row for each channel, as most layers store them.
        shape = (channels, weights.size // channels)
        rows = Tensor.new("folded weights", shape)
        is_product = isinstance(op, MatMul)
        given = weights.transpose() if is_product else weights.reshape(*shape)
        yield Map(rows, given * factor.reshape(channels, 1))
        weights = rows.transpose() if is_product else rows.reshape(*weights.shape)
    if isinstance(op, MatMul):
        yield from (Map(y, bias), replace(op, b=weights, accumulate=True))
    else:
        yield replace(op, weights=weights, bias=bias)


def _coefficients(line: Expr, y: Tensor, bias: Expr) -> tuple[Expr, Expr]:
    """For each channel, the factor on the convolution less its bias, and the term added to that."""
    if not isinstance(line, Apply):
        return Constant(1), bias
    varying, fixed = line.operands if y in leaves(line.operands[0]) else line.operands[::-1]
    factor, term = _coefficients(varying, y, bias)
    if line.function in (Function.ADD, Function.SUBTRACT):
        return factor, line.function(term, fixed)
    return line.function(factor, fixed), line.function(term, fixed)


def _is_per_channel(expression: Expr, y: Tensor) -> bool:
    lengths = list(enumerate(reversed(shape_of(expression)), 1))
    fits = (n == 1 or (place == len(y.shape) - 1 and n == y.shape[1]) for place, n in lengths)
    return len(lengths) <= len(y.shape) and all(fits)


def _absorb_maps(program: Program) -> Program:
    """A convolution does the work of the one map that reads it, if that is a copy or a ReLU."""
    listing = Listing(program)
    replaced: dict[int, Sequence[Op]] = {}
    for index, op, later, reader in _with_one_map(listing):
        relu = reader.expression == Function.MAXIMUM(op.y, 0)
        if relu or reader.expression == op.y:
            replaced[index], replaced[later] = (), [replace(op, y=reader.out, relu=relu)]
    return listing.rebuild(replaced)


def fuse_post_ops(program: Program) -> Program:
    """Gives a convolution a ReLU with a ceiling, and a sum whose other term it may overwrite."""
    listing = Listing(program)
    replaced: dict[int, Sequence[Op]] = {}
    overwritten: dict[Storage, int] = {}
    renamed: dict[Storage, Storage] = {}
    for index, op, later, reader in _with_one_map(listing):
        fused, rest = _with_activation(replace(op, y=reader.out), reader.expression)
        if later in replaced or any(overwritten.get(x.storage, later) < later for x in op.reads()):
            continue
        if rest != op.y:
            term = _other_term(rest, op.y)
            if term is None or not _can_overwrite(listing, term, fused, later):
                continue
            fused = replace(fused, accumulate=True)
            overwritten[term.storage], renamed[fused.y.storage] = later, term.storage
        listing.forget_reads(index)
        listing.change_inputs(later, fused)
        replaced[index], replaced[later] = (), [fused]

    def in_place(tensor: Tensor) -> Tensor:
        while tensor.storage in renamed:
            tensor = replace(tensor, storage=renamed[tensor.storage])
        return tensor

    for index, each in enumerate(listing.ops):
        if replaced.get(index) != () and any(x.storage in renamed for _, x in each.operands()):
            replaced[index] = [each.with_tensors(in_place)]
    return listing.rebuild(replaced)


def _with_one_map(listing: Listing) -> Iterator[tuple[int, ConvForward, int, Map]]:
    """Each convolution that one map alone reads, and that could run in that map's place."""
    for index, op in enumerate(list(listing.ops)):
        if not isinstance(op, ConvForward) or op.relu or not listing.is_temporary(op.y):
            continue
        readers = listing.readers[op.y.storage]
        if len(readers) == 1 and isinstance(reader := listing.ops[later := min(readers)], Map):
            fits = reader.out.shape == op.y.shape and reader.out.is_whole
            if fits and not listing.changes(op.reads(), index, later):
                yield index, op, later, reader


def _with_activation(op: ConvForward, expression: Expr) -> tuple[ConvForward, Expr]:
    """The op with the ReLU that the expression ends in, if it does, and what that is applied to."""
    match expression:
        case Apply(
            Function.MAXIMUM, (Apply(Function.MINIMUM, (inner, Constant(top))), Constant(0))
        ) | Apply(
            Function.MINIMUM, (Apply(Function.MAXIMUM, (inner, Constant(0))), Constant(top))
        ) if top > 0:
            return replace(op, relu=True, ceiling=top), inner
        case Apply(Function.MAXIMUM, (inner, Constant(0))):
            return replace(op, relu=True), inner
    return op, expression


def _other_term(expression: Expr, y: Tensor) -> Tensor | None:
    match expression:
        case Apply(Function.ADD, (Tensor() as first, Tensor() as second)) if y in (first, second):
            term = second if first == y else first
            return None if term.storage is y.storage else term
    return None


def _can_overwrite(listing: Listing, term: Tensor, op: ConvForward, place: int) -> bool:
    """Whether the op's result can have the term's storage, from `place` on."""
    return (
        listing.is_temporary(term)
        and listing.is_temporary(op.y)
        and term.shape == term.storage.shape == op.y.shape == op.y.storage.shape
        and max(listing.readers[term.storage]) == place
        and all(tensor.storage is not term.storage for tensor in op.reads())
    )
