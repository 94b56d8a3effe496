"""The passes, in order."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from grouphead.compiler.graph import Node
from grouphead.compiler.lowering import LoweringContext, lower
from grouphead.compiler.passes.accumulation import accumulate_gradients
from grouphead.compiler.passes.attention_fusion import fuse_attention
from grouphead.compiler.passes.canonical import (
    decompose_normalization,
    decompose_softmax,
    drop_empty,
    separate_versions,
)
from grouphead.compiler.passes.constants import hoist_constants
from grouphead.compiler.passes.convolution_fusion import fuse_convolutions, fuse_post_ops
from grouphead.compiler.passes.inlining import inline_maps, recompute_activations
from grouphead.compiler.passes.integers import store_integers
from grouphead.compiler.passes.layout import use_channels_last
from grouphead.compiler.passes.loop_fusion import fuse_epilogues, fuse_loops
from grouphead.compiler.passes.memory_plan import MemoryPlan, Reuse, plan_memory, poison_freed
from grouphead.compiler.passes.padding import pad_channels
from grouphead.compiler.passes.pooling_fusion import fuse_poolings
from grouphead.compiler.passes.precision import use_bfloat16
from grouphead.compiler.passes.row_fusion import fuse_rows
from grouphead.compiler.passes.views import use_views
from grouphead.compiler.passes.vocabularies import pad_rows
from grouphead.compiler.program import Program
from grouphead.ir.shapes import Shape
from grouphead.ir.wiring import Value


@dataclass(frozen=True)
class Passes:
    """The switches of the optional passes. None of them changes a result beyond rounding."""

    fuse: bool = False
    recompute: bool = False
    channels_last: bool = False
    vocabularies: bool = False
    bfloat16: bool = False
    pad: bool = False
    integers: bool = False
    accumulate: bool = False
    wide_loops: bool = False
    epilogues: bool = False
    fuse_pooling: bool = False
    constants: bool = False
    post_ops: bool = False
    reuse: Reuse = "none"
    poison: bool = False


def compile_segment(
    nodes: Sequence[Node], incoming: Mapping[Value, Shape], plan: LoweringContext, passes: Passes
) -> tuple[Program, MemoryPlan]:
    program = compile_program(nodes, incoming, plan, passes)
    return program, plan_memory(program, passes.reuse)


def compile_program(
    nodes: Sequence[Node], incoming: Mapping[Value, Shape], plan: LoweringContext, passes: Passes
) -> Program:
    program = drop_empty(lower(nodes, incoming, plan))
    if passes.fuse:
        program = fuse_attention(separate_versions(decompose_normalization(program)))
        program = decompose_softmax(program)
        program = fuse_convolutions(inline_maps(program), folds_once=passes.constants)
        program = use_views(program)
    if passes.post_ops:
        program = fuse_post_ops(program)
    if passes.recompute:
        program = recompute_activations(program)
    if passes.channels_last:
        program = use_channels_last(program)
    if passes.vocabularies:
        program = pad_rows(program)
    if passes.bfloat16:
        program = use_bfloat16(program)
    if passes.pad:
        program = pad_channels(program)
    if passes.integers:
        program = store_integers(program)
    if passes.accumulate:
        program = accumulate_gradients(program)
    if passes.constants:
        program = hoist_constants(program)
    if passes.fuse:
        program = fuse_loops(fuse_rows(program), wide=passes.wide_loops)
    if passes.epilogues:
        program = fuse_epilogues(program)
    if passes.fuse_pooling:
        program = fuse_poolings(program)
    return poison_freed(program, passes.reuse) if passes.poison else program
