"""Cuts a net where user code runs or data enters, and finds the values that user code can touch."""

import itertools
from bisect import bisect_right
from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal

from grouphead.compiler.graph import Graph, Node
from grouphead.errors import InputError, suggest
from grouphead.ir.wiring import Value

Keep = Literal["all"] | Collection[str]


@dataclass(frozen=True)
class Partition:
    """Each part is one Python or data layer, or a segment: a run of others that binds as one.

    A visible value is an ordinary blob with its own memory. The rest belong to the compiler.
    """

    parts: tuple[tuple[Node, ...], ...]
    visible: frozenset[Value]


def partition(graph: Graph, keep: Keep) -> Partition:
    nodes = [node for node in graph.nodes if not node.is_input]
    states = frozenset(
        each for node in nodes for each in (node.state, node.factor, node.step) if each
    )
    if keep == "all":
        everything = frozenset(top for node in graph.nodes for top in node.tops)
        return Partition(tuple((node,) for node in nodes), everything | states)
    parts: list[tuple[Node, ...]] = []
    cuts = sorted(graph.cuts)
    for (runs_alone, _), run in itertools.groupby(
        nodes, lambda node: (node.runs_alone, bisect_right(cuts, node.position))
    ):
        members = tuple(run)
        parts += [(node,) for node in members] if runs_alone else [members]
    visible = {*graph.inputs, *graph.outputs, *graph.losses, *states}
    visible |= {graph.named[value.name] for value in graph.inputs}
    visible |= {_named(graph, name) for name in ([keep] if isinstance(keep, str) else keep)}
    for part in parts:
        made = {top for node in part for top in node.tops}
        visible |= {bottom for node in part for bottom in node.bottoms} - made
        if part[0].runs_alone:
            visible |= made
    return Partition(tuple(parts), frozenset(visible))


def _named(graph: Graph, name: str) -> Value:
    if name not in graph.named:
        raise InputError(
            f'cannot keep blob "{name}", which is not in the net; {suggest(name, graph.named)}'
        )
    return graph.named[name]
