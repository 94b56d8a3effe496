"""All of Caffe's protobuf messages and top-level enums, by the names that `caffe_pb2` has."""

from importlib.resources import files
from typing import Any

from google.protobuf.internal.enum_type_wrapper import EnumTypeWrapper

from grouphead.formats.caffe import forks
from grouphead.formats.protobuf_schema import build_schema, message_class

DESCRIPTOR = build_schema(
    "caffe", files(__package__).joinpath("caffe.schema").read_text(encoding="utf-8") + forks.SCHEMA
)

_ENUMS = DESCRIPTOR.enum_types_by_name
_NAMES: dict[str, Any] = {
    **{name: message_class(DESCRIPTOR, name) for name in DESCRIPTOR.message_types_by_name},
    **{name: EnumTypeWrapper(enum) for name, enum in _ENUMS.items()},
    **{value.name: value.number for enum in _ENUMS.values() for value in enum.values},
}

__all__ = ["DESCRIPTOR", *_NAMES]


def __getattr__(name: str) -> Any:
    if name not in _NAMES:
        raise AttributeError(f'Caffe\'s schema has no message or enum "{name}"')
    return _NAMES[name]
