import numpy as np
import pytest

from grouphead.backends.cuda.binders import strided
from grouphead.backends.selection import open_backend
from grouphead.ir.expressions import Position
from grouphead.ir.ops import FusedLoop, Map, Reduce
from grouphead.ir.tensors import Tensor
from tests.backends.cpu.test_tiling import random_view
from tests.backends.harness import Case, Trial

pytestmark = pytest.mark.slow


def small_integers(rng, shape):
    return rng.integers(-3, 4, shape)


@pytest.mark.parametrize("seed", range(6))
def test_any_views_match_the_oracle(cuda_device, monkeypatch, seed):
    monkeypatch.setattr(strided, "_FEWEST_PACKED", 1)
    rng = np.random.default_rng(seed)
    shape = tuple(map(int, rng.choice([2, 4, 12, 16, 40], 3)))
    order = rng.permutation(3)
    x, y = (random_view(rng, shape, order) for _ in range(2))
    gate, out = (random_view(rng, shape, order, 0.5) for _ in range(2))
    sums = [out, Tensor.new("second", out.shape)][: seed % 3]
    members = [Map(y, x * gate + y), Map(x, y - Position(shape[1:]))]
    members += [Reduce(each, y * gate, accumulate=bool(k)) for k, each in enumerate(sums)]
    given = dict.fromkeys((x, y, gate, *sums), small_integers)
    Trial(open_backend(cuda_device), Case("views", (FusedLoop(tuple(members)),), given)).check(0)


@pytest.mark.parametrize("pitch", [8, 16], ids=["frame", "gaps"])
def test_an_expression_that_shares_its_parts_gives_code_of_its_own_size(cuda_device, pitch):
    x, total = Tensor.new("x", (4, pitch)).narrow(1, 0, 8), Tensor.new("total", ())
    value = x
    for _ in range(60):
        value = value * value
    backend = open_backend(cuda_device)
    with backend.activate():
        memory = {each.storage: backend.allocate(each.storage.size) for each in (x, total)}
        memory[x.storage].fill(-1)
        backend.bind(Reduce(total, value), memory)()
        assert memory[total.storage].get().tolist() == [32]
