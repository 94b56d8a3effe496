"""Takes out of forward the work that depends only on weights, or on nothing."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from grouphead.compiler.parameters import ParameterUse
from grouphead.compiler.program import Listing, Program, Recipe
from grouphead.ir.expressions import Apply, Constant, Expr, leaves, shape_of, substitute
from grouphead.ir.ops import Map, Op, Reduce
from grouphead.ir.tensors import Storage, Tensor


def constant_storages(program: Program, listing: Listing) -> set[Storage]:
    """The weights that the program leaves be, and its own storages that follow from those alone."""
    found = {
        storage
        for storage, ref in program.blob_refs.items()
        if isinstance(ref.blob, ParameterUse)
        and ref.part == "data"
        and not listing.changes([Tensor((), storage, ())], -1, len(listing.ops))
    }
    writers = _writers(listing)
    for storage, places in writers.items():
        # Whoever reads it between two writes needs a value that is then lost.
        sees_one_value = all(i > places[-1] or i in places for i in listing.readers[storage])
        is_own = storage not in program.blob_refs
        if is_own and sees_one_value and places[-1] < listing.backward_start:
            found.add(storage)
    unvisited = list(range(listing.backward_start))
    while unvisited:
        op = listing.ops[unvisited.pop()]
        if any(tensor.storage not in found for _, tensor in op.operands()):
            for storage in found.intersection(tensor.storage for tensor in op.writes()):
                found.remove(storage)
                unvisited += [*listing.readers[storage], *writers[storage]]
    return found


def hoist_constants(program: Program) -> Program:
    program = _store_constant_parts(program)
    listing = Listing(program)
    constants, writers = constant_storages(program, listing), _writers(listing)
    hoisted = {index for storage in constants for index in writers.get(storage, ())}

    def recipe(storage: Storage, *, packable: bool) -> Recipe:
        needed: set[int] = set()
        unvisited = list(writers.get(storage, ()))
        while unvisited:
            if (index := unvisited.pop()) not in needed:
                needed.add(index)
                for _, tensor in listing.ops[index].operands():
                    unvisited += writers.get(tensor.storage, ())
        return Recipe(storage, tuple(listing.ops[index] for index in sorted(needed)), packable)

    recipes: dict[Storage, Recipe] = {}
    replaced: dict[int, Sequence[Op]] = dict.fromkeys(hoisted, ())
    for index, op in enumerate(listing.ops):
        if index in hoisted:
            continue
        for name, tensor in op.operands():
            if tensor.storage not in constants:
                continue
            if name == op.packable and index < listing.backward_start:
                # Other ops may need the same values as they are, so these get a name of their own.
                alias = replace(tensor, storage=replace(tensor.storage))
                recipes[alias.storage] = recipe(tensor.storage, packable=True)
                replaced[index] = [replace(op, **{name: alias})]
            elif tensor.storage in writers and tensor.storage not in recipes:
                recipes[tensor.storage] = recipe(tensor.storage, packable=False)
    return replace(listing.rebuild(replaced), constants=recipes)


def _writers(listing: Listing) -> dict[Storage, list[int]]:
    writers = defaultdict(list)
    for index, op in enumerate(listing.ops):
        for tensor in op.writes():
            writers[tensor.storage].append(index)
    return dict(writers)


def _store_constant_parts(program: Program) -> Program:
    """Gives a map of its own to each constant part of an expression, such as 1 / sqrt(v)."""
    listing = Listing(program)
    constants = constant_storages(program, listing)
    replaced: dict[int, Sequence[Op]] = {}
    for index, op in enumerate(listing.ops[: listing.backward_start]):
        if isinstance(op, Map | Reduce) and op.out.storage not in constants:
            parts = _constant_parts(op.expression, constants, set())
            if stored := {part: Tensor.new("constant", shape_of(part)) for part in parts}:
                rest = replace(op, expression=substitute(op.expression, dict(stored.items())))
                replaced[index] = [*(Map(out, part) for part, out in stored.items()), rest]
    return listing.rebuild(replaced)


def _constant_parts(expression: Expr, constants: set[Storage], seen: set[Expr]) -> Iterator[Expr]:
    """The largest ones, of those that take no more memory than a tensor that they read."""
    if not isinstance(expression, Apply) or expression in seen:
        return
    seen.add(expression)
    shaped = [leaf for leaf in leaves(expression) if not isinstance(leaf, Constant)]
    if all(isinstance(leaf, Tensor) and leaf.storage in constants for leaf in shaped):
        shape = shape_of(expression)
        if any(isinstance(x, Tensor) and x.is_whole and x.shape == shape for x in shaped):
            yield expression
            return
    for operand in expression.operands:
        yield from _constant_parts(operand, constants, seen)
