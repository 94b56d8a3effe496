"""A compiled segment with its lengths left open, which new shapes fill in without compiling."""

import itertools
import logging
import sys
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from grouphead.compiler.graph import Node
from grouphead.compiler.lowering import LoweringContext
from grouphead.compiler.passes.memory_plan import Reuse, allocations, lay_out
from grouphead.compiler.pipeline import Passes, compile_program
from grouphead.compiler.program import RANDOM_KEY, BlobRef, LayerOps, Program, Recipe, all_ops
from grouphead.ir.forms import Form, take_apart
from grouphead.ir.ops import Op
from grouphead.ir.shapes import Shape
from grouphead.ir.symbols import Getter, Tape, getter, plain
from grouphead.ir.tensors import Storage
from grouphead.ir.wiring import Value


@dataclass(frozen=True, eq=False)
class OpenOp:
    """`numbers` picks from a replay's values, and `buffers` from a list in the template's order."""

    form: Form
    numbers: Getter
    buffers: Getter


@dataclass(frozen=True)
class OpenPass:
    """Forward or backward: each layer's position and ops.

    They read the `padded` blobs, and write those at these places in the template's `blobs`.
    """

    stages: Sequence[tuple[int, Sequence[OpenOp]]]
    padded: Sequence[BlobRef]
    written: Sequence[int]


@dataclass(frozen=True)
class Sizes:
    """All that differs between the shapes that a template serves. Sizes and offsets count reals."""

    values: Sequence[Any]
    top_shapes: Sequence[tuple[Value, Shape]]
    blobs: Sequence[int]
    own: Sequence[int]
    offsets: Sequence[int]
    arena: int

    @property
    def nbytes(self) -> int:
        return 48 * (len(self.values) + len(self.offsets))


class Template:
    """Buffers come in this order: `blobs`, the program's own, constants, the random key, and None.

    The last stands for what a fused op does not store.
    """

    def __init__(self, program: Program, reuse: Reuse, tape: Tape) -> None:
        own, self._events = allocations(program, reuse)
        self.blobs = list(program.blob_refs.values())
        storages = (*program.blob_refs, *own, *program.constants, RANDOM_KEY.storage)
        order = {storage: place for place, storage in enumerate(storages)}
        self._recipes = [_open(recipe, tape, order) for recipe in program.constants.values()]
        self._fixed_recipes: dict[OpenOp, tuple[Recipe, list[Storage]]] = {}
        self.forward, self.backward = (
            _open_pass(program, stages, tape, order)
            for stages in (program.forward, program.backward)
        )
        stages = (*self.forward.stages, *self.backward.stages)
        self.ops = [op for _, ops in stages for op in ops]
        made = {tensor.storage for op in all_ops(program.forward) for tensor in op.writes()}
        read = {tensor.storage for op in all_ops(program.backward) for tensor in op.reads()}
        self.saves = not (made & read).isdisjoint(own)
        """Whether backward needs more of forward than its blobs."""
        self._tape, self._tops = tape, list(program.top_shapes)
        self._top_shapes = getter([tape.place(shape) for shape in program.top_shapes.values()])
        self._own, self._blobs = (
            getter([tape.place(storage.reals) for storage in storages])
            for storages in (own, program.blob_refs)
        )

    @property
    def nbytes(self) -> int:
        """Roughly, as measured with tracemalloc."""
        return 300 * self._tape.length + 1500 * len(self.ops)

    def sizes(self, shapes: Sequence[Shape]) -> Sizes | None:
        """None if the compiler would decide anything otherwise for these shapes, or refuse them."""
        values = self._tape.replay(_as_inputs(shapes))
        return None if values is None else self._sizes(values)

    def pinned_by(self, shapes: Sequence[Shape]) -> Hashable:
        """The `code_of` a layer, if it is that layer's pin which rules these shapes out."""
        return self._tape.pinned_by(_as_inputs(shapes))

    def first_sizes(self) -> Sizes:
        """For the shapes with which it was compiled."""
        return self._sizes(self._tape.values)

    def recipes(self, sizes: Sizes) -> tuple[list[Recipe], dict[Storage, int], int]:
        """Those of the constants, and the places in `blobs` of the weights that they read.

        Last come the bytes of those that change with the shapes.
        """
        recipes, weights, nbytes = [], {}, 0
        for each in self._recipes:
            numbers = each.numbers(sizes.values)
            recipe, storages = self._fixed_recipes.get(each) or each.form.build(numbers)
            if numbers:
                nbytes += recipe.out.nbytes
            else:
                self._fixed_recipes[each] = recipe, storages
            recipes.append(recipe)
            places = zip(storages, each.buffers(range(sys.maxsize)), strict=True)
            weights.update({storage: n for storage, n in places if n < len(self.blobs)})
        return recipes, weights, nbytes

    def _sizes(self, values: Sequence[Any]) -> Sizes:
        tops, own = list(zip(self._tops, self._top_shapes(values), strict=True)), self._own(values)
        return Sizes(values, tops, self._blobs(values), own, *lay_out(self._events, own))


def compile_template(
    nodes: Sequence[Node],
    incoming: Mapping[Value, Shape],
    plan: LoweringContext,
    passes: Passes,
    *,
    general: bool,
) -> Template:
    """One that is not `general` serves only these shapes, and is quicker to make."""
    tape = Tape(_as_inputs(list(incoming.values())))
    try:
        inputs = iter(tape.inputs())
        shapes = {v: tuple(itertools.islice(inputs, plain(next(inputs)))) for v in incoming}
        if not general:
            shapes = {value: plain(shape) for value, shape in shapes.items()}
        return Template(compile_program(nodes, shapes, plan, passes), passes.reuse, tape)
    except Exception:
        if not general:
            raise
        # Some code takes nothing but true integers. Any other error comes again below.
        logging.getLogger("grouphead").debug("cannot record the lengths", exc_info=True)
    finally:
        tape.close()
    if tape.author is not None and tape.author not in plan.plain:
        plan = replace(plan, plain=plan.plain | {tape.author})
        return compile_template(nodes, incoming, plan, passes, general=True)
    return compile_template(nodes, incoming, plan, passes, general=False)


def _as_inputs(shapes: Sequence[Shape]) -> list[int]:
    return [number for shape in shapes for number in (len(shape), *shape)]


def _open_pass(
    program: Program, stages: tuple[LayerOps, ...], tape: Tape, order: Mapping[Storage, int]
) -> OpenPass:
    read = {tensor.storage for op in all_ops(stages) for tensor in op.reads()}
    written = {tensor.storage for op in all_ops(stages) for tensor in op.writes()}
    return OpenPass(
        [(stage.position, [_open(op, tape, order) for op in stage.ops]) for stage in stages],
        [ref for each, ref in program.blob_refs.items() if ref.part == "padded" and each in read],
        [n for n, each in enumerate(program.blob_refs) if each in written],
    )


def _open(op: Op | Recipe, tape: Tape, order: Mapping[Storage, int]) -> OpenOp:
    form, numbers, storages = take_apart(op)
    places = [order.get(storage, len(order)) for storage in storages]
    return OpenOp(form, getter([tape.place(number) for number in numbers]), getter(places))
