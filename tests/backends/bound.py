"""Finds out which ops a back end is given."""

from contextlib import contextmanager
from unittest import mock


@contextmanager
def bound_ops(backend):
    """A list that gets each op of a segment, whenever that is bound to buffers."""
    bound, prepare = [], backend.prepare

    def noting(op):
        place = prepare(op)
        return lambda memory: bound.append(op) or place(memory)

    with mock.patch.object(backend, "prepare", noting):
        yield bound
