"""The one suite that every back end must pass."""

from dataclasses import dataclass

import numpy as np
import pytest

from grouphead.backends.reference.backend import ReferenceBackend
from grouphead.errors import DeviceError
from grouphead.ir import ops
from grouphead.ir.expressions import Function
from tests.backends.cases import CASES
from tests.backends.harness import TOLERANCES, Trial
from tests.backends.oracles import FORMULAS, ORACLES

WITH_INTEGERS = {ops.PooledMap, ops.UnpooledLoop}
OP_SET = {
    value
    for value in vars(ops).values()
    if isinstance(value, type) and issubclass(value, ops.Op) and hasattr(value, "outputs")
} - WITH_INTEGERS


def over(cases):
    return pytest.mark.parametrize("case", cases, ids=lambda case: case.name)


@over(CASES)
def test_op_matches_its_oracle(backend, case):
    trial = Trial(backend, case)
    # New inputs under the same launches show up whatever was kept from binding or from a run.
    trial.check(seed=0)
    trial.check(seed=1)


@over(CASES)
def test_reference_is_as_exact_as_float64(case):
    Trial(ReferenceBackend(np.float64), case).check(seed=0)


@over([case for case in CASES if case.name.startswith(("Reduce-long", "LoopWithEpilogue"))])
def test_sums_repeat_exactly(backend, case):
    trial = Trial(backend, case)
    inputs = trial.inputs(seed=0)
    first, second = trial.run(inputs), trial.run(inputs)
    out = case.steps[0].out.storage
    assert first[out].tobytes() == second[out].tobytes()


def test_suite_covers_every_op_and_function():
    assert {type(op) for case in CASES for op in case.ops} == OP_SET
    assert (
        set(ORACLES)
        == set(TOLERANCES)
        == OP_SET - {ops.FusedLoop, ops.RowLoop, ops.LoopWithEpilogue}
    )
    assert set(FORMULAS) == set(Function)
    assert len({case.name for case in CASES}) == len(CASES)


def test_table_holds_every_op(backend):
    """Those with integers in them have their cases in cuda/cases.py."""
    with_integers = WITH_INTEGERS if backend.stores_integers else set()
    assert set(backend.binders) == OP_SET | with_integers


def test_unknown_op_is_refused(backend):
    @dataclass(frozen=True)
    class Teleport(ops.Op):
        outputs = ()

    with backend.activate(), pytest.raises(DeviceError, match="cannot run Teleport"):
        backend.bind(Teleport(), {})


@pytest.mark.parametrize("dtype", [None, np.uint64])
@pytest.mark.parametrize("size", [0, 1, 1031])
def test_buffers_start_as_zeros(backend, size, dtype):
    with backend.activate():
        values = backend.download(backend.allocate(size, dtype))
    np.testing.assert_array_equal(values, np.zeros(size, dtype or backend.dtype), strict=True)


def test_copies_and_arithmetic_keep_their_order(backend):
    values = np.arange(6, dtype=backend.dtype)
    with backend.activate():
        buffer = backend.allocate(6)
        backend.upload(buffer, values)
        values.fill(-1)
        early = backend.download_later(buffer)
        with backend.activate():
            buffer[:2].fill(9)
        buffer[2:4] += buffer[4:]
        late = backend.download_later(buffer)
        assert late().tolist() == [9, 9, 6, 8, 4, 5]
        assert early().tolist() == [0, 1, 2, 3, 4, 5]


def test_sums_down_the_columns_repeat_exactly(backend):
    (case,) = (case for case in CASES if case.name == "RowLoop-normalization-even")
    trial = Trial(backend, case)
    inputs = trial.inputs(seed=0)
    first, second = trial.run(inputs), trial.run(inputs)
    assert all(first[each].tobytes() == second[each].tobytes() for each in first)
