"""What a card punishes only sometimes, or only on some of its models."""

import re
from dataclasses import replace

import numpy as np
import pytest

from grouphead.backends.selection import open_backend
from grouphead.data.batches import Epochs, Turn
from grouphead.data.sources.arrays import ArraySource, StoredArray
from grouphead.ir import ops
from grouphead.ir.expressions import maximum
from grouphead.runtime.input.prefetcher import Prefetcher
from grouphead.runtime.slot import Slot
from grouphead.spec.base import Origin
from grouphead.spec.data import Transform
from tests.backends.cases import CASES
from tests.backends.cases_dense import tensor
from tests.backends.cuda.binders.test_cases import results
from tests.backends.cuda.cases import GPU_CASES, narrowed
from tests.backends.cuda.test_backend import ONE_OF_EACH
from tests.backends.harness import Case, Trial, fixed
from tests.emulator import rounding

ALL_CASES = (*CASES, *GPU_CASES)


def moved(case, by=1):
    """The case with its numbers further on in their storages, and so off their boundaries."""
    twins = {
        storage: replace(storage, shape=(storage.size + by,))
        for storage in case.storages
        if not storage.is_integer
    }

    def move(each):
        if each.storage not in twins:
            return each
        return replace(each, storage=twins[each.storage], offset=each.offset + by)

    given = {move(each): draw for each, draw in case.given.items()}
    return replace(case, ops=tuple(op.with_tensors(move) for op in case.ops), given=given)


def over(cases):
    return pytest.mark.parametrize("case", cases, ids=lambda case: case.name)


@pytest.mark.slow
@over([each for each in ALL_CASES if each in ONE_OF_EACH or re.search("even|pack", each.name)])
def test_tensors_may_start_off_a_boundary(cuda_device, case):
    """These have lengths that packs divide, so only the address can rule packs out."""
    Trial(open_backend(cuda_device), moved(case)).check(seed=0)


@pytest.mark.slow
@over([case for case in ALL_CASES if not re.match("Conv(?!.*4d)|MatMul", case.name)])
def test_no_kernel_has_a_race(emulator, case):
    emulator.seeks_races = True
    Trial(open_backend("cuda"), case).check(seed=0)


def hard_to_round(count):
    """Ties, their neighbours and the extremes, and then any other bits of normal numbers."""
    rng = np.random.default_rng(0)
    upper = rng.integers(0x0080, 0x7F80, count) | rng.integers(2, size=count) << 15
    lower = rng.choice([0, 0x7FFF, 0x8000, 0x8001, 0xFFFF, *rng.integers(1 << 16, size=3)], count)
    values = (upper << 16 | lower).astype(np.uint32).view(np.float32)
    values[:6] = np.nan, 1, np.finfo(np.float32).max, -np.inf, -0.0, np.nan
    return values


@pytest.fixture(params=["emulated", "emulated sm_75", pytest.param("gpu", marks=pytest.mark.gpu)])
def any_card(request):
    """Before sm_80, numbers.cuh has plain code in place of its instructions."""
    if request.param != "gpu":
        request.getfixturevalue("emulator").architecture = 750 if "75" in request.param else 900
    return open_backend("cuda")


@pytest.mark.parametrize("count", [4096, 4095], ids=["in pairs", "singly"])
def test_each_number_is_rounded_to_bfloat16_in_its_own_place(any_card, count):
    x, y, given = tensor("x", count), tensor("y", count), hard_to_round(count)
    case = narrowed(Case("rounding", (ops.Map(y, x),), {x: fixed(given)}), "y")
    np.testing.assert_array_equal(results(any_card, case)["y"], rounding.to_bfloat16(given))


def test_a_maximum_passes_a_nan_on_from_either_side(any_card):
    a, b, y = (tensor(name, 6) for name in "aby")
    given = {a: fixed([np.nan, 1, np.nan, -np.inf, 2, -3]), b: fixed([1, np.nan, np.nan, -5, 1, 4])}
    got = results(any_card, Case("maximum", (ops.Map(y, maximum(a, b)),), given))["y"]
    np.testing.assert_array_equal(got, [np.nan, np.nan, np.nan, -5, 2, 4])


class Grows(ArraySource):
    """Each shard is wider than the last, and is filled with its number."""

    def __init__(self):
        super().__init__({"label": StoredArray(np.arange(64), "", None)}, Transform(), Origin())
        self.threads = 0

    def read(self, indices, key):
        [raw] = super().read(indices, key)
        raw.blobs["label"] = np.full((1, width_of(indices[0])), indices[0], np.float32)
        return [raw]


def width_of(shard):
    return 256 << int(shard)


def test_shards_that_grow_are_not_copied_into_memory_that_the_net_still_uses(cuda_device):
    backend, kept = open_backend(cuda_device), []
    with backend.activate():
        slot = Slot.new(backend)
        loader = Prefetcher(Epochs(Grows(), 0, 1, shuffle=False), {"label": slot}, backend)
        for shard in range(8):
            # The pool gets this back while the net's stream has yet to write to it.
            backend.allocate(1 << 22).fill(-1)
            loader.load(Turn(shard, 0, 1), None)
            kept.append(backend.download_later(slot.data.values()))
    for shard, values in enumerate(kept):
        np.testing.assert_array_equal(values(), np.full(width_of(shard), shard))
