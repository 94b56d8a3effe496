import numpy as np
import pytest

from grouphead.backends.base import view
from grouphead.backends.cpu import depthwise
from grouphead.ir import ops
from tests.backends.cases_dense import image, tensor
from tests.backends.cpu.test_tiling import ThreeThreads
from tests.backends.oracles import ORACLES


@pytest.mark.parametrize("seed", range(24))
def test_the_weights_gradient_is_exact_for_any_geometry(monkeypatch, seed):
    monkeypatch.setattr(depthwise, "_PRODUCTS_PER_THREAD", 1 << 12)
    rng = np.random.default_rng(seed)
    kernel, stride, pad, dilation = (
        rng.integers(low, high, 2) for low, high in ((1, 6), (1, 4), (0, 5), (1, 3))
    )
    reach = (kernel - 1) * dilation + 1
    size = rng.integers(np.maximum(reach - 2 * pad, 1), 11)
    channels, windows = int(rng.choice([16, 19, 32, 40])), (size + 2 * pad - reach) // stride + 1
    x, dy = (image("image", (2, channels, *each.tolist()), True) for each in (size, windows))
    dweights = tensor("dweights", channels, 1, *kernel.tolist())
    dbias = tensor("dbias", channels) if seed % 3 == 0 else None
    geometry = ops.ConvGeometry(*(tuple(x.tolist()) for x in (stride, pad, dilation)), channels)
    op = ops.ConvBackwardWeights(geometry, x, dy, dweights, dbias, channels_last=True)
    memory = {t.storage: rng.integers(-3, 4, t.size).astype(np.float32) for _, t in op.operands()}
    launch = depthwise.bind_weights_gradient(ThreeThreads(), op, memory)
    for _ in range(2):
        expected = ORACLES[type(op)](op, lambda t: view(t, memory).astype(np.float64))
        launch()
        for out, values in expected.items():
            np.testing.assert_array_equal(view(out, memory), values)
