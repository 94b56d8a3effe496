"""A net as its author declared it, whatever the file's format."""

from __future__ import annotations

import logging
from collections.abc import Iterable
from enum import IntEnum
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from grouphead.errors import InputError, suggest
from grouphead.spec.base import Lower, Name, Origin, Placed, Repeated, Spec, Upper
from grouphead.spec.forks import ForkName
from grouphead.spec.patterns import require_match

PhaseName = Lower[Literal["train", "test"]]

HUB_SCHEME = "hf://"
MAX_LAYERS = 10_000
# The keys that a layer of any type may have in YAML. All its other keys are options.
LAYER_KEYS = (
    "name",
    "type",
    "bottom",
    "top",
    "param",
    "loss_weight",
    "propagate_down",
    "include",
    "exclude",
    "phase",
    "run_phase",
)


def check_layer_count(count: int, origin: Origin) -> None:
    if count > MAX_LAYERS:
        raise InputError(
            f"the net has {count:,} layers, over the limit of {MAX_LAYERS:,}", origin.locate()
        )


class Phase(IntEnum):
    """Equal both to Caffe's number and to its own name, since layers compare it with either."""

    TRAIN = 0
    TEST = 1

    @classmethod
    def parse(cls, phase: str | int) -> Phase:
        for each in cls:
            if each == phase:
                return each
        raise InputError(f'unknown phase {phase!r}; use "train" or "test"')

    def __eq__(self, other: object) -> bool:
        return str(self) == other.lower() if isinstance(other, str) else int(self) == other

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return int(self)

    def __str__(self) -> str:
        return self.name.lower()


class NetState(Spec):
    """What decides which layers a net includes."""

    phase: PhaseName | None = None
    level: int = 0
    stage: Repeated[str] = ()


class StateRule(Spec):
    """Caffe's NetStateRule: it holds where all of its conditions do."""

    phase: PhaseName | None = None
    min_level: int | None = None
    max_level: int | None = None
    stage: Repeated[str] = ()
    not_stage: Repeated[str] = ()

    def holds(self, state: NetState) -> bool:
        return (
            self.phase in (None, state.phase)
            and (self.min_level is None or state.level >= self.min_level)
            and (self.max_level is None or state.level <= self.max_level)
            and set(self.stage) <= set(state.stage)
            and set(self.not_stage).isdisjoint(state.stage)
        )


class ParamSpec(Spec):
    """How one of a layer's parameters learns. Parameters of the same `name` are one.

    It starts from `values`, if they are given, and not from its filler.
    """

    name: str = ""
    share_mode: Upper[Literal["STRICT", "PERMISSIVE"]] = "STRICT"
    lr_mult: float | None = None
    decay_mult: float | None = None
    values: Repeated[float] | None = None


class LayerSpec(Placed):
    """One layer, with its bottoms and tops spelt out. Its type's own schema checks `options`.

    `phase` is the phase in which the layer runs whatever the net's is, as in a prototxt. In YAML,
    it is spelt `run_phase`, since `phase` there limits the layer to nets of that phase.
    """

    name: str
    type: Name
    bottom: Repeated[Name] = ()
    top: Repeated[Name] = ()
    param: Repeated[ParamSpec] = ()
    loss_weight: Repeated[float] = ()
    propagate_down: Repeated[bool] = ()
    include: Repeated[StateRule] = ()
    exclude: Repeated[StateRule] = ()
    phase: PhaseName | None = None
    options: dict[str, Any] = Field(default_factory=dict)

    @model_validator(mode="after")
    def _has_one_kind_of_rule(self) -> Self:
        if self.include and self.exclude:
            raise ValueError('it has both "include" and "exclude" rules; keep one kind')
        return self

    def is_included(self, state: NetState) -> bool:
        if self.include:
            return any(rule.holds(state) for rule in self.include)
        return not any(rule.holds(state) for rule in self.exclude)

    def error(self, message: str, *path: str | int) -> InputError:
        """An error about this layer, placed at one of its keys if `path` names one."""
        return InputError(message, self.origin.locate(*path), layer=self.name)


class ModelInfo(Spec):
    """The pretrained model that a net's layers came from, as a resolved job records it.

    `files` has the path of each small file that describes it, such as `config.json`.
    """

    source: Name
    task: Literal["classify", "language"] | None = None
    head: Name | None = None
    files: dict[Name, Name] = Field(default_factory=dict)


class NetSpec(Placed):
    """Layers in the order in which they run.

    `python_path` lists the folders in which Python layers' modules are sought first.
    `default_filler` fills the weights of layers that name no filler: Caffe's files mean zero.
    `fork` decides what a type means, where Caffe's forks disagree.
    `freeze` has patterns for the layers that do not learn.
    """

    name: str = ""
    layers: Annotated[tuple[LayerSpec, ...], Field(max_length=MAX_LAYERS)]
    state: NetState = Field(default_factory=NetState)
    force_backward: bool = False
    default_filler: Lower[Literal["xavier", "constant"]] = "xavier"
    python_path: Repeated[str] = ()
    fork: ForkName | None = None
    freeze: Repeated[Name] = ()
    made_from: ModelInfo | None = None

    @property
    def is_from_caffe(self) -> bool:
        """Caffe's files have this default, and it stays with them in jobs and output folders."""
        return self.default_filler == "constant"


def check_freeze(net: NetSpec) -> None:
    names = [layer.name for layer in net.layers]
    for index, pattern in enumerate(net.freeze):
        where = net.origin.locate("freeze", index)
        require_match("freeze", pattern.removeprefix("!"), names, where)


def note_unknown_stages(net: NetSpec, stages: Iterable[str]) -> None:
    """A misspelt stage would silently give another net."""
    rules = [rule for layer in net.layers for rule in (*layer.include, *layer.exclude)]
    known = dict.fromkeys(name for rule in rules for name in (*rule.stage, *rule.not_stage))
    for name in stages:
        if name not in known:
            advice = suggest(name, known) if known else "the net has no stages"
            logging.getLogger("grouphead").warning(f'no layer names the stage "{name}"; {advice}')
