"""Layers as YAML writes them: options beside the wiring, and wiring that may be left out."""

from collections.abc import Sequence
from typing import Any

from grouphead.errors import InputError, suggest
from grouphead.formats.caffe.layer_types import DATA_LAYER_TYPES, SINK_LAYER_TYPES
from grouphead.spec.base import Spec
from grouphead.spec.documents import Document
from grouphead.spec.net import (
    LAYER_KEYS,
    LayerSpec,
    NetSpec,
    PhaseName,
    StateRule,
    check_layer_count,
)
from grouphead.spec.validation import describe, validate

_PHASES: tuple[PhaseName, ...] = ("train", "test")

_NO_DEFAULT_BOTTOM = DATA_LAYER_TYPES | {"constant"}
"""A bottom would give a Constant another axis, so it has one only if it names one."""

_ALWAYS: tuple[tuple[StateRule, ...], ...] = ((), ())


class _PhaseKeys(Spec):
    phase: PhaseName | None = None
    run_phase: PhaseName | None = None


class _Producers:
    """The last top of one phase, and the conditions of the unbroken run of layers that write it."""

    def __init__(self, first: str) -> None:
        self._top, self._conditions = first, {_ALWAYS}

    def add(self, layer: LayerSpec) -> None:
        if layer.top[0] != self._top:
            self._top, self._conditions = layer.top[0], set()
        self._conditions.add(_conditions(layer))

    def top_for(self, layer: LayerSpec) -> str:
        """One of those layers must be in the net whenever `layer` is."""
        if self._conditions.isdisjoint([_ALWAYS, _conditions(layer)]):
            raise layer.error(
                "the layer before it depends on the net's stage or level; give it a bottom"
            )
        return self._top


def read_listed_net(document: Document) -> NetSpec:
    """A net that lists its layers. Its paths stay as they were written."""
    if isinstance(document.value, list):
        document = Document({}, document.origin.with_parts({})).with_item("layers", document)
    if not isinstance(document.value, dict):
        raise document.error(
            f'a net must be a mapping with "layers" or "builder", not {describe(document.value)}'
        )
    if "origin" in document.value:
        raise document.error('unknown key "origin"; remove it', "origin")
    settings = document.with_text("name", "python_path").value
    settings["origin"] = document.origin.without("layers")
    if "layers" in settings:
        settings["layers"] = read_layers(document.at("layers"))
    return validate(NetSpec, settings, document.origin)


def read_layers(document: Document, first_bottom: str = "data") -> list[LayerSpec]:
    """The layers of a list, with every bottom and top spelt out."""
    if not isinstance(document.value, list) or not document.value:
        given = "empty" if document.value == [] else describe(document.value)
        raise document.error(
            f'layers must be a list, not {given}; begin each layer with "- name: ..."'
        )
    check_layer_count(len(document.value), document.origin)
    layers: list[LayerSpec] = []
    producers = {phase: _Producers(first_bottom) for phase in _PHASES}
    for index in range(len(document.value)):
        layer = _read_layer(document.at(index), index)
        is_wired = "bottom" in layer.model_fields_set or layer.type.lower() in _NO_DEFAULT_BOTTOM
        for each in [layer] if is_wired else _after_previous(layer, producers, first_bottom):
            layers.append(each)
            for phase in _phases_of(each) if each.top else ():
                producers[phase].add(each)
    return layers


def layer_document(layer: LayerSpec) -> Document:
    """What `read_layers` reads back as `layer`, wherever in the list it stands."""
    shared = layer.model_dump(
        mode="json", exclude_defaults=True, exclude={"origin", "options", "bottom", "top"}
    )
    if "phase" in shared:
        shared["run_phase"] = shared.pop("phase")
    wiring = {"bottom": _lone_or_list(layer.bottom), "top": _lone_or_list(layer.top)}
    written = {"name": layer.name, "type": layer.type} | wiring | layer.options | shared
    return Document(written, layer.origin)


def _lone_or_list(names: Sequence[str]) -> Any:
    return names[0] if len(names) == 1 else list(names)


def _read_layer(document: Document, index: int) -> LayerSpec:
    if not isinstance(document.value, dict):
        raise document.error(
            f"layers[{index}] must be a mapping with a name and a type, "
            f"not {describe(document.value)}"
        )
    written = document.with_text("name", "bottom", "top", "param_str").value
    name = written.get("name")
    if not isinstance(name, str | int | float):
        raise document.error(f"layers[{index}] has no name; {_advise('name', written)}", "name")
    name, origin = str(name), document.origin
    if written.get("type") is None:
        raise InputError(
            f"it has no type; {_advise('type', written)}", origin.locate("type"), layer=name
        )
    settings = {key: value for key, value in written.items() if key in LAYER_KEYS}
    phase_keys = {key: settings.pop(key) for key in _PhaseKeys.model_fields if key in settings}
    phases = validate(_PhaseKeys, phase_keys, origin, layer=name)
    settings.setdefault("top", () if str(written["type"]).lower() in SINK_LAYER_TYPES else name)
    settings |= {
        "phase": phases.run_phase,
        "options": {key: value for key, value in written.items() if key not in LAYER_KEYS},
        "origin": origin,
    }
    layer = validate(LayerSpec, settings, origin, layer=name)
    if phases.phase is None:
        return layer
    if phases.phase not in _phases_of(layer):
        raise layer.error(f"its rules leave it out of phase {phases.phase}; remove one", "phase")
    return _only_in(layer, phases.phase)


def _advise(key: str, written: dict[str, Any]) -> str:
    others = [each for each in written if each not in LAYER_KEYS]
    if any(each.startswith(f"{key}:") for each in others):
        return f'put a space after "{key}:"'
    misspelt = next((each for each in others if suggest(each, [key]).endswith("?")), None)
    return f'write "{key}" for "{misspelt}"' if misspelt else f'add "{key}: ..."'


def _after_previous(
    layer: LayerSpec, producers: dict[PhaseName, _Producers], first: str
) -> list[LayerSpec]:
    """`layer`, reading the previous layer's top: once for each phase, if they differ in that."""
    bottoms = {phase: producers[phase].top_for(layer) for phase in _phases_of(layer)}
    if len(set(bottoms.values())) <= 1:
        return [layer.model_copy(update={"bottom": (next(iter(bottoms.values()), first),)})]
    return [
        _only_in(layer, phase).model_copy(update={"bottom": (bottom,)})
        for phase, bottom in bottoms.items()
    ]


def _conditions(layer: LayerSpec) -> tuple[tuple[StateRule, ...], ...]:
    """The layer's include and exclude rules that ask for more than a phase."""
    return tuple(
        tuple(rule for rule in rules if not _is_phase_alone(rule))
        for rules in (layer.include, layer.exclude)
    )


def _is_phase_alone(rule: StateRule) -> bool:
    return rule == StateRule(phase=rule.phase)


def _phases_of(layer: LayerSpec) -> list[PhaseName]:
    """The phases in which some stage and level include the layer."""
    if layer.include:
        allowed = {rule.phase for rule in layer.include}
        return [phase for phase in _PHASES if allowed & {None, phase}]
    barred = {rule.phase for rule in layer.exclude if _is_phase_alone(rule)}
    return [phase for phase in _PHASES if not barred & {None, phase}]


def _only_in(layer: LayerSpec, phase: PhaseName) -> LayerSpec:
    if layer.exclude:
        other = StateRule(phase="test" if phase == "train" else "train")
        return layer.model_copy(update={"exclude": (*layer.exclude, other)})
    rules = [rule for rule in layer.include or [StateRule()] if rule.phase in (None, phase)]
    include = tuple(rule.model_copy(update={"phase": phase}) for rule in rules)
    return layer.model_copy(update={"include": include})
