"""The parameter table: which parameters a net stores, who uses them, and how they learn."""

import hashlib
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from grouphead.compiler.graph import Graph, Node
from grouphead.errors import InputError
from grouphead.formats.caffe.definitions import net_definition
from grouphead.ir.shapes import Shape, describe
from grouphead.layers.base import DeclaredParameter
from grouphead.layers.fillers import Filler, GivenValues
from grouphead.spec.net import LayerSpec, ParamSpec


@dataclass(frozen=True, eq=False)
class StoredParameter:
    """One stored parameter. Its `owner` is the first layer that uses it.

    For running statistics, `retention` is the share that one pass through the whole net keeps.
    """

    owner: Node
    index: int
    shared_name: str
    shape: Shape
    filler: Filler
    lr_mult: float
    decay_mult: float
    retention: float | None

    @property
    def key(self) -> str:
        return f"{self.owner.name}/{self.index}"

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_learned(self) -> bool:
        return self.lr_mult != 0


@dataclass(frozen=True)
class ParameterUse:
    """A layer's parameter. Its shape differs from the entry's only under PERMISSIVE sharing."""

    node: Node
    index: int
    shape: Shape
    entry: StoredParameter

    def cannot_share(self, theirs: Shape) -> InputError:
        return self.node.spec.error(
            f"parameter {self.index} is {describe(self.shape)} in this net, but {describe(theirs)} "
            "in the one whose weights it shares; give both nets samples of one size"
        )


@dataclass(frozen=True)
class ParameterTable:
    """Entries are in the order of their first use. `uses` has the layers that have parameters."""

    entries: tuple[StoredParameter, ...]
    uses: Mapping[Node, Sequence[ParameterUse]]

    def digest(self) -> str:
        """Equal on two workers only if their flat buffers mean the same."""
        rows = [(e.key, e.shape, e.lr_mult, e.decay_mult, e.retention) for e in self.entries]
        return hashlib.sha256(repr(rows).encode()).hexdigest()


@dataclass(frozen=True)
class _Claim:
    node: Node
    index: int
    parameter: DeclaredParameter
    spec: ParamSpec


def build_table(
    graph: Graph, declared: Mapping[Node, Sequence[DeclaredParameter]]
) -> ParameterTable:
    groups: dict[object, list[_Claim]] = {}
    for claim in _claims(declared):
        groups.setdefault(claim.spec.name or (claim.node, claim.index), []).append(claim)
    default_filler = Filler(type=graph.spec.default_filler)
    entries = []
    found = {}
    for claims in groups.values():
        entries.append(_entry(claims, default_filler))
        for claim in claims:
            use = ParameterUse(claim.node, claim.index, claim.parameter.shape, entries[-1])
            found[claim.node, claim.index] = use
    uses = {
        node: [found[node, index] for index in range(len(parameters))]
        for node, parameters in declared.items()
        if parameters
    }
    return ParameterTable(tuple(entries), uses)


def caffe_definition(graph: Graph, table: ParameterTable) -> Any:
    """Less any layer that has no weights but the name of one that has, on which Caffe aborts."""
    taken = {node.name for node in table.uses}
    weighted = {node.position for node in table.uses}
    layers = [n.spec for n in graph.nodes if n.position in weighted or n.name not in taken]
    return net_definition(graph.spec.name, graph.phase, layers)


def require_distinct_names(layers_with_parameters: Iterable[LayerSpec]) -> None:
    names = set()
    for spec in layers_with_parameters:
        if spec.name in names:
            raise spec.error(
                "another layer with parameters has the same name, under which both would store "
                "their weights; rename one of them",
                "name",
            )
        names.add(spec.name)


def _claims(declared: Mapping[Node, Sequence[DeclaredParameter]]) -> Iterator[_Claim]:
    require_distinct_names(node.spec for node, parameters in declared.items() if parameters)
    for node, parameters in declared.items():
        specs = node.spec.param
        if len(specs) > len(parameters):
            raise node.spec.error(
                f'"param" has {len(specs)} item(s), but the layer has {len(parameters)} '
                "parameter(s); remove the extra ones",
                "param",
            )
        for index, parameter in enumerate(parameters):
            yield _Claim(node, index, parameter, specs[index] if specs[index:] else ParamSpec())


def _entry(claims: Sequence[_Claim], default_filler: Filler) -> StoredParameter:
    owner = claims[0]
    for claim in claims[1:]:
        _check_sharing(owner, claim)
    kept = [c.node.layer.retention(c.node.phase) for c in claims if c.parameter.is_statistic]
    lr_mult = _multiplier(claims, "lr_mult", 0 if kept else 1)
    if kept and (lr_mult or len(kept) < len(claims)):
        raise owner.node.spec.error(
            "running statistics cannot be learned; set their lr_mult to 0, and put a Scale layer "
            "after this one to learn a scale and a shift",
            "param",
            owner.index,
        )
    # What two layers share cannot stay as it is in only one of them.
    if any(claim.node.is_frozen for claim in claims):
        lr_mult = 0
    return StoredParameter(
        owner=owner.node,
        index=owner.index,
        shared_name=owner.spec.name,
        shape=owner.parameter.shape,
        filler=_given_values(owner) or owner.parameter.filler or default_filler,
        lr_mult=lr_mult,
        decay_mult=_multiplier(claims, "decay_mult", 1),
        retention=math.prod(kept) if kept else None,
    )


def _given_values(claim: _Claim) -> Filler | None:
    values, shape = claim.spec.values, claim.parameter.shape
    if values is not None and len(values) != math.prod(shape):
        raise claim.node.spec.error(
            f"parameter {claim.index} is {describe(shape)}, but {len(values):,} value(s) are "
            f"written for it; give {math.prod(shape):,}",
            "param",
            claim.index,
        )
    return None if values is None else GivenValues(values=values)


def _check_sharing(owner: _Claim, claim: _Claim) -> None:
    theirs, ours = owner.parameter.shape, claim.parameter.shape
    is_permissive = claim.spec.share_mode == "PERMISSIVE"
    if theirs != ours and not (is_permissive and math.prod(theirs) == math.prod(ours)):
        raise claim.node.spec.error(
            f'shared parameter "{claim.spec.name}" is {describe(ours)} here, but '
            f'{describe(theirs)} in layer "{owner.node.name}"; make the layers match',
            "param",
            claim.index,
        )


def _multiplier(claims: Sequence[_Claim], key: str, default: float) -> float:
    given = [(claim, getattr(claim.spec, key)) for claim in claims]
    given = [(claim, value) for claim, value in given if value is not None]
    for claim, value in given:
        if value != given[0][1]:
            raise claim.node.spec.error(
                f'shared parameter "{claim.spec.name}" has {key} {value:g} here, but '
                f'{given[0][1]:g} in layer "{given[0][0].node.name}"; make them equal',
                "param",
                claim.index,
            )
    return given[0][1] if given else default
