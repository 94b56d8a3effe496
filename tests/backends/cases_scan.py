"""Conformance cases for recurrences."""

from grouphead.ir.expressions import tanh
from grouphead.ir.ops import Map, MatMul, Scan
from grouphead.ir.views import transposed
from tests.backends.cases_dense import tensor
from tests.backends.harness import Case, normal


def _scan(steps, rows, width, reverse):
    """Each step reads what the last one wrote: in a history, in a carried entry and in place."""
    history, halves = tensor("history", steps + 1, rows, width), tensor("x", steps, rows, 2 * width)
    last, following = history.narrow(0, 0, steps), history.narrow(0, 1, steps)
    fed, carried = tensor("fed", 1, rows, width), tensor("carried", 1, rows, width)
    x, gate = (halves.narrow(2, start, width) for start in (0, width))
    weights = tensor("weights", 1, width, width)
    cell = (
        Map(gate, tanh(gate + fed * 0.25 + tensor("bias", 1, 1, width))),
        Map(following, gate * tensor("cont", steps, rows, 1) + carried * 0.5),
        Map(carried, carried * gate + x),
    )
    step = MatMul(fed, following, weights) if reverse else MatMul(fed, last, transposed(weights))
    op = Scan(steps, step, cell, reverse)
    # Terms of one sign, so that a result's size says how large its rounding may be.
    return op, dict.fromkeys(op.reads(), normal(0.5, 0.1)) | {weights: normal(1 / width, 0.01)}


def scan_cases():
    for sizes in [(1, 1, 2), (5, 3, 7), (4, 2, 32), (3, 67, 83)]:
        for reverse in (False, True):
            op, given = _scan(*sizes, reverse)
            yield Case("x".join(map(str, sizes)) + "-reverse" * reverse, (op,), given)
