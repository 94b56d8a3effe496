"""A sample of the programs, with what BVLC Caffe 1.0 gave. CONTRIBUTING.md says how to record."""

import functools
import json
import lzma

import pytest

from tests.differential import comparison, interpreter, programs
from tests.differential.__main__ import SAMPLE, SOLVER_SAMPLE

_QUICK = {"reference": 16, "cpu": 6}


@functools.cache
def recorded(sample=SAMPLE):
    lines = lzma.decompress(sample.read_bytes()).decode().splitlines()
    return list(zip(map(json.loads, lines[::2]), lines[1::2], strict=True))


def check(sample, device):
    for program, outcome in sample:
        found = comparison.difference(
            interpreter.decode(outcome), comparison.run_ours(program, device)
        )
        assert found is None, f"seed {program['seed']}: {found}\n{programs.describe(program)}"


@pytest.mark.parametrize("kind", _QUICK)
def test_the_first_programs_agree_with_caffe(kind):
    check(recorded()[: _QUICK[kind]], kind)


@pytest.mark.slow
def test_all_programs_agree_with_caffe():
    check(recorded(), "cpu")


@pytest.mark.slow
def test_programs_agree_with_caffe_on_a_gpu(cuda_device):
    check(recorded()[:3], cuda_device)


def test_the_first_solvers_agree_with_caffe():
    check(recorded(SOLVER_SAMPLE)[:4], "reference")


@pytest.mark.slow
def test_all_solvers_agree_with_caffe():
    check(recorded(SOLVER_SAMPLE), "cpu")


@pytest.mark.slow
def test_solvers_agree_with_caffe_on_a_gpu(cuda_device):
    check(recorded(SOLVER_SAMPLE)[:2], cuda_device)


def test_a_difference_is_found_and_its_program_shrunk():
    program, outcome = recorded()[0]
    seen, _ = interpreter.decode(outcome)
    label, values = seen[-1]
    assert label in comparison.difference((seen, None), ([*seen[:-1], (label, values + 9)], None))
    assert comparison.difference((seen, None), (seen[:-1], None))
    last = program["net"]["layer"][-1]["name"]
    small = comparison.shrink(program, lambda each: last in repr(each["net"]))
    assert len(small["calls"]) == 1
    assert [layer["name"] for layer in small["net"]["layer"]] == [last]


def test_a_seed_always_gives_the_same_program():
    assert programs.generate(7) == programs.generate(7) != programs.generate(8)
