"""Makes protobuf message classes from a compact table, with no compiler and no generated code.

message Blob                      a message, or more of one; its fields follow, indented
  1 name string = unnamed         number, name, type, and an optional default
  2 data float packed             `repeated`, `packed` or `required` may follow the type
enum Blob.Kind                    an enum, which follows the message that holds it
  DENSE=0 SPARSE=1
"""

from typing import Any

import numpy as np
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.descriptor import FileDescriptor
from numpy.typing import NDArray

_Field = descriptor_pb2.FieldDescriptorProto
_LABELS = {
    "optional": _Field.LABEL_OPTIONAL,
    "required": _Field.LABEL_REQUIRED,
    "repeated": _Field.LABEL_REPEATED,
    "packed": _Field.LABEL_REPEATED,
}


def build_schema(package: str, table: str) -> FileDescriptor:
    """The table's descriptors, in a pool of their own, so that no other copy can clash with it."""
    file = descriptor_pb2.FileDescriptorProto(name=f"{package}.proto", package=package)
    messages: dict[str, descriptor_pb2.DescriptorProto] = {}
    current: Any = None
    for line in table.splitlines():
        match line.partition("#")[0].split():
            case []:
                pass
            case ["message", name]:
                if name not in messages:
                    messages[name] = file.message_type.add(name=name)
                current = messages[name]
            case ["enum", name]:
                owner, _, short_name = name.rpartition(".")
                enums = (messages[owner] if owner else file).enum_type
                known = [each for each in enums if each.name == short_name]
                current = known[0] if known else enums.add(name=short_name)
            case [number, name, kind, *rest] if number.isdigit():
                current.field.append(_field(package, int(number), name, kind, rest))
            case values:
                for name, _, number in (value.partition("=") for value in values):
                    current.value.add(name=name, number=int(number))
    pool = descriptor_pool.DescriptorPool()
    schema: FileDescriptor = pool.AddSerializedFile(file.SerializeToString())
    return schema


def message_class(schema: FileDescriptor, name: str) -> Any:
    return message_factory.GetMessageClass(schema.message_types_by_name[name])


def is_repeated(field: Any) -> bool:
    """Protobuf 5 has only `label`, and protobuf 7 only `is_repeated`."""
    if hasattr(field, "is_repeated"):
        return bool(field.is_repeated)
    return bool(field.label == _Field.LABEL_REPEATED)


def float_array(numbers: Any) -> NDArray[np.float32]:
    """A repeated field's values. Before protobuf 7, `asarray` would first make a list of them."""
    if hasattr(numbers, "__array__"):
        return np.asarray(numbers).astype(np.float32, copy=False)
    return np.fromiter(numbers, np.float32, len(numbers))


def _field(package: str, number: int, name: str, kind: str, rest: list[str]) -> _Field:
    label = rest[0] if rest and rest[0] != "=" else "optional"
    field = _Field(name=name, number=number, label=_LABELS[label])
    if kind[0].isupper():
        field.type_name = f".{package}.{kind}"
    else:
        field.type = _Field.Type.Value(f"TYPE_{kind.upper()}")
    if label == "packed":
        field.options.packed = True
    if "=" in rest:
        field.default_value = rest[-1]
    return field
