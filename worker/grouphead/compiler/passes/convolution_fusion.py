"""Takes into a convolution what follows it: a frozen BatchNorm, a Scale, a ReLU."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from grouphead.compiler.passes.constants import constant_storages
from grouphead.compiler.program import Listing, Program
from grouphead.ir.expressions import Apply, Constant, Expr, Function, leaves, shape_of, substitute
from grouphead.ir.ops import ConvForward, Map, Op, Reduce
from grouphead.ir.tensors import Tensor


def fuse_convolutions(program: Program, *, folds_once: bool = False) -> Program:
    """With `folds_once`, what depends on weights alone will be taken out of the pass."""
    return _absorb_maps(_fold(program, folds_once))


def _fold(program: Program, folds_once: bool) -> Program:
    """Where all who read a result first scale and shift its channels alike, the weights do that."""
    listing = Listing(program)
    constants = constant_storages(program, listing) if folds_once else set()
    results = {op.y.storage for op in listing.ops if isinstance(op, ConvForward)}
    before: dict[int, list[Op]] = {}
    moved: list[int] = []
    for index, op in enumerate(listing.ops):
        if not isinstance(op, ConvForward) or op.relu or not listing.is_temporary(op.y):
            continue
        # Weights that may change are folded in each pass. That pays if they are fewer.
        is_free = op.weights.storage in constants
        if not is_free and op.weights.size > op.y.size:
            continue

        def is_fixed(part: Expr, y: Tensor = op.y, is_free: bool = is_free) -> bool:
            read = {leaf.storage for leaf in leaves(part) if isinstance(leaf, Tensor)}
            is_ready = read <= constants if is_free else read.isdisjoint(results)
            return is_ready and _is_per_channel(part, y)

        places = sorted(listing.readers[op.y.storage])
        readers = [each for i in places if isinstance(each := listing.ops[i], Map | Reduce)]
        if not readers or len(readers) < len(places) or index < listing.backward_start <= places[0]:
            continue
        line = _common_line([reader.expression for reader in readers], op.y, is_fixed)
        if line == op.y or listing.changes(op.reads(), index, places[0]):
            continue
        operands = [leaf for leaf in leaves(line) if isinstance(leaf, Tensor)]
        if len(places) > 1 and listing.changes(operands, places[0] - 1, places[-1]):
            continue
        for place, reader in zip(places, readers, strict=True):
            expression = substitute(reader.expression, {line: op.y})
            listing.change_inputs(place, replace(reader, expression=expression))
        before.setdefault(places[0], []).extend(_folded(op, line))
        moved.append(index)
    replaced: dict[int, Sequence[Op]] = {i: [*ops, listing.ops[i]] for i, ops in before.items()}
    return listing.rebuild(replaced | dict.fromkeys(moved, ()))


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


def _folded(op: ConvForward, line: Expr) -> list[Op]:
    channels = op.y.shape[1]
    factor, bias = (Tensor.new(name, (channels,)) for name in ("folded factor", "folded bias"))
    start = Constant(0) if op.bias is None else op.bias.per_channel(op.y)
    slope, term = _coefficients(line, op.y, start)
    shift = Map(bias.per_channel(op.y), term)
    if slope == Constant(1):
        return [shift, replace(op, bias=bias)]
    rows = (channels, op.weights.size // channels)
    weights = Tensor.new("folded weights", rows)
    return [
        Map(factor.per_channel(op.y), slope),
        shift,
        Map(weights, op.weights.reshape(*rows) * factor.reshape(channels, 1)),
        replace(op, weights=weights.reshape(*op.weights.shape), bias=bias),
    ]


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
    for index, op in enumerate(listing.ops):
        if not isinstance(op, ConvForward) or op.relu or not listing.is_temporary(op.y):
            continue
        readers = listing.readers[op.y.storage]
        if len(readers) != 1 or not isinstance(reader := listing.ops[later := min(readers)], Map):
            continue
        relu = reader.expression == Function.MAXIMUM(op.y, 0)
        fits = reader.out.shape == op.y.shape and reader.out.is_whole
        can_wait = not listing.changes(op.reads(), index, later)
        if (relu or reader.expression == op.y) and fits and can_wait:
            replaced[index], replaced[later] = (), [replace(op, y=reader.out, relu=relu)]
    return listing.rebuild(replaced)
