import numpy as np
import pytest

from grouphead.backends.selection import open_backend
from grouphead.ir.ops import ScatterAdd
from tests.backends.cases_dense import tensor
from tests.backends.harness import Case, Trial, fixed
from tests.emulator import kernels


def scattering(ids, entries, inner=4, **given):
    rows, table = tensor("rows", 1, len(ids), inner), tensor("table", 1, entries, inner)
    indices = tensor("indices", len(ids))
    draws = {rows: given["rows"], table: fixed(0)} if given else {}
    return Case("scatter", (ScatterAdd(rows, indices, table),), {indices: fixed(ids)} | draws)


def table_after(backend, case):
    trial = Trial(backend, case)
    return Trial.unguarded(trial.run(trial.inputs(seed=0))[case.ops[0].y.storage])


@pytest.mark.slow
@pytest.mark.parametrize("ids", [np.arange, np.zeros], ids=["all distinct", "all the same"])
def test_scatter_add_touches_memory_in_proportion_to_its_ids(emulator, ids):
    emulator.seeks_races = True

    def accesses(count):
        before = kernels.accesses()
        table_after(open_backend("cuda"), scattering(ids(count), 8192))
        return kernels.accesses() - before

    few, many = accesses(1024), accesses(8192)
    # Quadratic work would give 64.
    assert 6 * few < many <= 8 * few


def test_no_thread_adds_more_than_a_chunk_of_one_common_id(cuda_device):
    """Added one after another to 2**24, every 1 would be lost."""
    terms = np.ones((1, 2048, 4))
    terms[0, 0] = 2**24
    case = scattering(np.zeros(2048), 1, rows=fixed(terms))
    assert (table_after(open_backend(cuda_device), case) >= 2**24 + 2048 - 34).all()


def test_scatter_add_repeats_bit_for_bit(cuda_device):
    case = scattering(np.random.default_rng(0).zipf(1.3, 1500) % 300, 300)
    first, *others = (table_after(open_backend(cuda_device), case) for _ in range(3))
    assert all(np.array_equal(first, each) for each in others)


@pytest.mark.slow
def test_ids_that_take_several_rounds_and_three_digits(cuda_device):
    ids = np.random.default_rng(0).zipf(1.1, 70_001) * 7919 % 70_000
    case = scattering(ids, 70_000, inner=1, rows=fixed(np.arange(70_001).reshape(1, -1, 1) % 5))
    want = np.bincount(ids, np.arange(70_001) % 5, minlength=70_000)
    np.testing.assert_array_equal(table_after(open_backend(cuda_device), case), want)
