"""Registers layer types, finds one by its name, and checks a layer against it."""

import functools
import importlib
import pkgutil
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TypeVar

import grouphead.layers
from grouphead.errors import InputError
from grouphead.formats.caffe.layer_types import explain_type
from grouphead.layers.base import ANY_NUMBER, LayerType
from grouphead.spec.net import LayerSpec
from grouphead.spec.validation import MAX_FAULTS, all_at_once, validate

_Type = TypeVar("_Type", bound=type[LayerType])

# By the name in lower case, since a net may write a type in any case.
_REGISTERED: dict[str, type[LayerType]] = {}

Decision = Callable[[LayerSpec, str | None, Sequence[LayerSpec]], LayerSpec]
"""From a layer as written, the net's fork and the net's layers, to the layer that is meant."""

_DECISIONS: dict[str, Decision] = {}


def register(layer_type: _Type) -> _Type:
    """Lets nets use a class, by its name, as a layer's type. Its subclasses are not affected."""
    taken = _REGISTERED.setdefault(layer_type.__name__.lower(), layer_type)
    if taken is not layer_type:
        raise TypeError(
            f"{layer_type.__module__}.{layer_type.__name__} cannot be registered as a layer type, "
            f"since {taken.__module__}.{taken.__name__} has that name; rename one of them"
        )
    return layer_type


def decides(name: str) -> Callable[[Decision], Decision]:
    """For a type on whose meaning forks disagree. It must leave its own results as they are."""

    def note(decision: Decision) -> Decision:
        _DECISIONS[name.lower()] = decision
        return decision

    return note


def as_meant(specs: Sequence[LayerSpec], fork: str | None) -> list[LayerSpec]:
    """The layers with types that have one meaning each. Of a type's faults, the first is raised."""
    _registered()
    return [
        decide(spec, fork, specs) if (decide := _DECISIONS.get(spec.type.lower())) else spec
        for spec in specs
    ]


@functools.cache
def _registered() -> Mapping[str, type[LayerType]]:
    """Imports each file of this package once, so that a new one needs no entry in a list."""
    for entry in pkgutil.walk_packages(grouphead.layers.__path__, "grouphead.layers."):
        importlib.import_module(entry.name)
    return _REGISTERED


def layer_types() -> Mapping[str, type[LayerType]]:
    return {each.__name__: each for each in _registered().values()}


def layer_type_of(spec: LayerSpec) -> type[LayerType] | None:
    return _registered().get(spec.type.lower())


def find_type(spec: LayerSpec) -> type[LayerType]:
    if layer_type := layer_type_of(spec):
        return layer_type
    raise spec.error(explain_type(spec.type, layer_types()), "type")


def create_layers(specs: Iterable[LayerSpec]) -> list[LayerType]:
    """Raises one error that lists every layer and option at fault."""
    layers: list[LayerType] = []
    faults: list[InputError] = []
    causes: set[str] = set()
    for spec in specs:
        for variant in _one_unknown_option_each(spec):
            try:
                layers.append(create_layer(variant))
            except InputError as fault:
                faults.append(fault)
                causes.add(fault.cause)
        if len(causes) > MAX_FAULTS:
            break
    if faults:
        raise all_at_once(faults)
    return layers


def _one_unknown_option_each(spec: LayerSpec) -> list[LayerSpec]:
    """Validation words one fault, so each unknown option gets a copy of the layer to itself."""
    layer_type = layer_type_of(spec)
    unknown = [key for key in spec.options if layer_type and key not in layer_type.model_fields]
    known = {key: spec.options[key] for key in spec.options.keys() - unknown}
    choices = (known | {key: spec.options[key]} for key in unknown[: MAX_FAULTS + 1])
    return [spec.model_copy(update={"options": options}) for options in choices] or [spec]


def create_layer(spec: LayerSpec) -> LayerType:
    return declared_layer(spec).implementation()


def declared_layer(spec: LayerSpec) -> LayerType:
    layer_type = find_type(spec)
    layer = validate(layer_type, spec.options, spec.origin, layer=spec.name)
    _check_count(spec, "bottom", len(spec.bottom), layer_type.bottom_count)
    _check_count(spec, "top", len(spec.top), layer_type.top_count)
    return layer


def _check_count(spec: LayerSpec, key: str, count: int, allowed: range) -> None:
    if count in allowed:
        return
    if allowed.stop == ANY_NUMBER.stop:
        wanted = f"at least {allowed.start}"
    else:
        wanted = " or ".join(map(str, allowed))
    raise spec.error(
        f'{spec.type} takes {wanted} {key}(s), but has {count}; list them under "{key}"', key
    )
