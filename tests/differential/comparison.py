"""Runs a program on both sides, finds the first difference, and shrinks a program that has one."""

import contextlib
import copy
import json
import os
import subprocess
import tempfile
from unittest import mock

import numpy as np

from grouphead import pycaffe
from grouphead.pycaffe import defaults
from tests.differential import interpreter, limits

TOLERANCE = 1e-4
"""Of an array's largest value, or of 1 if that is more."""


@contextlib.contextmanager
def bvlc_caffe(python):
    """Gives a function from a program to its outcome under that Python's Caffe."""
    environment = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
    with subprocess.Popen(
        [python, "-B", interpreter.__file__],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        env=environment | {"GLOG_minloglevel": "2", "OPENBLAS_NUM_THREADS": "1"},
    ) as process:

        def run(program):
            print(json.dumps(program), file=process.stdin, flush=True)
            return interpreter.decode(process.stdout.readline())

        yield run


def run_ours(program, device):
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.chdir(folder),
        mock.patch.object(defaults, "device_name", return_value=device),
    ):
        return interpreter.run(pycaffe, program)


def difference(expected, actual):
    """The first one between two outcomes, in words, or None."""
    (theirs, _), (ours, error) = expected, actual
    for (label, wanted), (our_label, found) in zip(theirs, ours, strict=False):
        if label != our_label:
            return error or f"Caffe saw {label}, and Grouphead {our_label}"
        if wanted.shape != found.shape:
            return f"{label}: the shape is {wanted.shape} in Caffe, and {found.shape} in Grouphead"
        if wanted.tobytes() == found.tobytes():
            continue
        bound = TOLERANCE * np.abs(wanted[np.isfinite(wanted)]).max(initial=1)
        wrong = np.flatnonzero(~np.isclose(found, wanted, rtol=0, atol=bound, equal_nan=True))
        if wrong.size:
            shown = wrong[:4]
            return (
                f"{label}: {wrong.size} of {wanted.size} differ; at {shown}, Caffe has "
                f"{wanted.ravel()[shown]}, and Grouphead {found.ravel()[shown]}"
            )
    if error or len(theirs) != len(ours):
        return error or f"Caffe saw {len(theirs)} arrays, and Grouphead {len(ours)}"
    return None


def shrink(program, fails):
    """Drops calls, layers and options for as long as the program `fails`."""
    while True:
        smaller = (each for each in _smaller(program) if not limits.broken_by(each))
        found = next(filter(fails, smaller), None)
        if found is None:
            return program
        program = found


def _smaller(program):
    calls, layers = program["calls"], program["net"]["layer"]
    for count in range(1, len(calls) - 1):
        yield program | {"calls": calls[:count], "looks": "always"}
    for index in reversed(range(1, len(calls))):
        yield program | {"calls": calls[:index] + calls[index + 1 :]}
    for index in reversed(range(len(layers))):
        if without := _without_layer(program, index):
            yield without
    for index, layer in enumerate(layers):
        for key in {"propagate_down", "loss_weight", "param"}.intersection(layer):
            plainer = copy.deepcopy(program)
            del plainer["net"]["layer"][index][key]
            yield plainer


def _without_layer(program, index):
    """Its readers, and the calls that name its tops, get its first bottom instead."""
    layers = program["net"]["layer"]
    gone, rest = layers[index], layers[:index] + layers[index + 1 :]
    if not rest or any(gone["name"] in given.values() for _, given in program["calls"]):
        return None
    text = json.dumps(program | {"net": program["net"] | {"layer": rest}})
    for top in gone["top"] if gone.get("bottom") else ():
        text = text.replace(f'"{top}"', f'"{gone["bottom"][0]}"')
    return json.loads(text)
