"""The base class of layers that were written for Caffe."""

from enum import IntEnum

from grouphead.runtime.python import layer


class _PhaseName(str):
    """It also equals the name in lower case, which `grouphead.Layer` gives."""

    __slots__ = ()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, str) and other in (self.upper(), self.lower())

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = str.__hash__


class Phase(IntEnum):
    """As the engine's, it equals its number and its name. It is written in capitals."""

    TRAIN = 0
    TEST = 1

    def __eq__(self, other: object) -> bool:
        return self.name == other.upper() if isinstance(other, str) else int(self) == other

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return int(self)

    def __str__(self) -> str:
        return _PhaseName(self.name)


class _GivenPhase:
    def __get__(self, instance: layer.Layer | None, owner: type) -> Phase:
        return Phase(vars(layer.Layer)["phase"].__get__(instance, owner))


class Layer(layer.Layer):
    """A `grouphead.Layer` that gets Caffe's rules where the two differ.

    It too may have `forward_gpu`, `backward_gpu`, `state_dict` and `load_state_dict`.
    """

    _as_caffe = True

    phase = _GivenPhase()  # type: ignore[assignment]
