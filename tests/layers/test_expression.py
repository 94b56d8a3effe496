"""The layers that compute a formula, and that check shapes."""

import numpy as np
import pytest

import grouphead
from tests.spec.refusals import refusal

_A, _B = np.float32([[1, -2, 3], [4, 5, -6]]), np.float32([1, 0, 2])


def net_of(layer, phase="test"):
    inputs = {"name": "in", "type": "Input", "top": ["a", "b"], "shape": [[2, 3], [3]]}
    layers = [inputs, {"name": "y", "bottom": ["a", "b"], **layer}]
    return grouphead.Net(layers, device="reference", phase=phase)


@pytest.mark.parametrize(
    ("formula", "phase", "want"),
    [
        ("where(x1, x0, -inf)", "test", [[1, -np.inf, 3], [4, -np.inf, -6]]),
        ("sum(x0[:, 1:] * (x1[1:] > 1), axis=1) / x0.shape[0]", "test", [1.5, -3]),
        ("reshape(x0, (minimum(x1.shape[0], 5), -1))[::2]", "test", [[1, -2], [5, -6]]),
        ("diff(x0, n=1000000000)", "test", [[], []]),
        ("x1 if training else -x1", "train", [1, 0, 2]),
        ("x1 if training else -x1", "test", [-1, 0, -2]),
    ],
)
def test_a_formula_means_what_it_does_in_numpy(formula, phase, want):
    net = net_of({"type": "Expression", "formula": formula}, phase)
    assert net.forward(a=_A, b=_B)["y"].tolist() == want


@pytest.mark.parametrize(
    ("formula", "cause"),
    [
        ("x0 +", "cannot be read as a formula"),
        ("x0 ** 2", "call pow"),
        ("x0.dtype", "a formula has no .dtype"),
        ("[x for x in x0]", "a formula has no ListComp"),
        ("open('file')", "a formula has no 'file'"),
        ("print(x0)", 'there is no function "print"'),
        ("x0 if training else x1", "one shape in training, and another in tests"),
        ("x2", "there is no bottom x2"),
        ("stack(zeros(100000000))", "takes 100,000,000 rows one by one"),
        ("zeros(1000000000)[::-1]", "can index up to 16,777,216 entries"),
        ("linspace(0, 1, 1000000000)", 'there is no function "linspace"'),
        ("[1] * 5", "a list takes no arithmetic"),
        ("x0 + x1[1:]", "fails for 2 x 3 and 3: the shapes (2, 3) and (2,) do not broadcast"),
    ],
)
def test_a_bad_formula_is_refused_with_its_cause(formula, cause):
    assert cause in refusal(net_of, {"type": "Expression", "formula": formula})


def test_required_shapes_are_checked_whenever_they_change():
    net = net_of({"type": "RequireShape", "top": [], "shape": [[2, "n"], ["n"]], "reason": "so"})
    net.forward(a=np.ones((2, 5)), b=np.ones(5))
    message = refusal(net.forward, a=np.ones((2, 5)), b=np.ones(4))
    assert "it needs 2 x n and n, but is given 2 x 5 and 4; so" in message
    assert "is given 3 x 4 and 4" in refusal(net.forward, a=np.ones((3, 4)), b=np.ones(4))
