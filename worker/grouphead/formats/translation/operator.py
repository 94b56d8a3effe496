"""One operator of a graph, with its arguments."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from grouphead.errors import InputError
from grouphead.spec.base import Origin

LARGEST = float(np.finfo(np.float32).max)


@dataclass(frozen=True, eq=False)
class Operator:
    """An argument that the type does not read is ignored."""

    type: str
    name: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    arguments: Mapping[str, Any]
    origin: Origin

    def __contains__(self, key: str) -> bool:
        return key in self.arguments

    def __str__(self) -> str:
        return f'{self.type} that makes "{self.outputs[0]}"' if self.outputs else self.type

    def error(self, message: str) -> InputError:
        return InputError(f"the {self}: {message}", self.origin.locate())

    def real(self, key: str, default: float) -> float:
        """Infinity becomes the largest float32, since layers' options are finite."""
        value = self.arguments.get(key, default)
        if not isinstance(value, int | float) or value != value:
            raise self.error(f'"{key}" must be a number')
        return max(-LARGEST, min(float(value), LARGEST))

    def integer(self, key: str, default: int) -> int:
        value = self.arguments.get(key, default)
        if not isinstance(value, int | float) or value % 1 != 0:
            raise self.error(f'"{key}" must be a whole number')
        return int(value)

    def integers(self, key: str) -> list[int]:
        value = np.atleast_1d(self.arguments.get(key, np.zeros(0, int)))
        if value.dtype.kind != "i":
            raise self.error(f'"{key}" must be a list of whole numbers')
        return [int(each) for each in value]

    def text(self, key: str, default: str) -> str:
        value = self.arguments.get(key, default.encode())
        if not isinstance(value, bytes):
            raise self.error(f'"{key}" must be text')
        return value.decode(errors="replace")

    def remarks(self) -> list[str]:
        """What to say of it where it is not supported."""
        return []


def one_line_each(unsupported: Iterable[Operator]) -> str:
    """For an error that lists every type of operator at fault, by its first use."""
    by_type: dict[str, list[Operator]] = {}
    for op in unsupported:
        by_type.setdefault(op.type, []).append(op)
    return "".join(map(_line, by_type.values()))


def _line(ops: Sequence[Operator]) -> str:
    first, line = ops[0], ops[0].origin.line
    notes = [f"line {line}"] * (line is not None) + [f"and {len(ops) - 1} more"] * (len(ops) > 1)
    return "\n  " + ", ".join([f"the {first}", *notes, *first.remarks()])
