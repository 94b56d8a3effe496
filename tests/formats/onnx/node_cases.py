"""Runs the cases with which the onnx package tests an implementation of each operator.

`python -m tests.formats.onnx.node_cases` prints the counts that the manual gives.
"""

import re
import tempfile
import warnings
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper

import grouphead
from grouphead.errors import InputError
from grouphead.formats.onnx.translation import OPERATORS

RANDOM = re.compile(r"test_(bernoulli|training_dropout(_default)?$)")
"""These expect the numbers that NumPy draws."""

LIMITS = {
    "types": "values of the type",
    "narrow integers": "may wrap around",
    "shapes from values": "must follow from constants",
    "sequences": "must be a tensor",
    "empty axes": "on an empty axis",
    "further outputs": "its output .* is not supported",
    "options": "not supported|is supported on|cannot crop|needs fmod",
}
"""The kinds of refusal that the manual lists, by their messages."""


def claimed_cases():
    """The `expanded` ones test an operator's definition, and not an implementation."""
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings(action="ignore"):
        cases = collect_testcases(None)
    return [
        case
        for case in cases
        if [each.op_type in OPERATORS for each in case.model.graph.node] == [True]
        and "_expanded" not in case.name
        and not RANDOM.match(case.name)
    ]


def outcome(case, path):
    """It is "passed", "wrong", or the message of the refusal.

    Each case runs with all its inputs fed, and again with all but the first stored, as a model
    has its weights and shapes. It passes if one way is right and the other is not wrong.
    """
    inputs, wanted = ([*map(_as_array, each)] for each in case.data_sets[0])
    found = []
    for fed in sorted({len(inputs), min(len(inputs), 1)}):
        try:
            pairs = zip(_outputs(case.model, inputs, fed, path), wanted, strict=True)
            found.append("passed" if all(_agrees(case, *each) for each in pairs) else "wrong")
        except InputError as error:
            found.append(str(error))
    return next((each for each in ("wrong", "passed") if each in found), found[0])


def kind_of(outcome):
    return next((kind for kind, text in LIMITS.items() if re.search(text, outcome)), outcome)


def _as_array(value):
    return numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value


def _outputs(original, inputs, fed, path):
    model = onnx.ModelProto.FromString(original.SerializeToString())
    for declared, value in list(zip(model.graph.input, inputs, strict=False))[fed:]:
        if isinstance(value, np.ndarray | np.generic):
            model.graph.initializer.append(
                numpy_helper.from_array(np.asarray(value), declared.name)
            )
    onnx.save(model, path)
    net = grouphead.Net(path, device="reference")
    blobs = net.forward({name: np.float32(x) for name, x in zip(net.inputs, inputs, strict=False)})
    names = [each.name for each in model.graph.output]
    return [blobs[name] for name in (names if names[1:] else ["scores"])]


def _agrees(case, got, wanted):
    """The net computes in float32, so a narrower type's own rounding is allowed for."""
    wanted = np.asarray(wanted)
    rounding = {"float16": 2**-9, "bfloat16": 2**-6}.get(wanted.dtype.name, 0)
    limits = max(case.rtol, rounding), max(case.atol, 1e-6)
    fits = got.shape == wanted.shape
    return fits and np.allclose(got, wanted.astype(np.float32), *limits, equal_nan=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        outcomes = [outcome(case, Path(folder, "case.onnx")) for case in claimed_cases()]
    print(f"onnx {onnx.__version__}: {len(OPERATORS)} operators, {len(outcomes)} cases")
    for kind, count in Counter(map(kind_of, outcomes)).most_common():
        print(count, kind)
