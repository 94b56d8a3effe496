"""A traced layer in a net: its parameters, tops and shapes, and the mistakes that it refuses."""

import inspect
import itertools
import json
import math
import random as python_random

import numpy as np
import pytest

import grouphead
from tests.nets import assert_close, inputs, layer, python, random
from tests.traced.harness import assert_like_numpy, forward, layer_of, net_of


class Gate(grouphead.TracedLayer):
    def setup(self, x):
        self.gain = self.add_param((x.shape[1],), filler=float(self.param_str or 1))

    def forward(self, x):
        return self.xp.tanh(x * self.gain[:, None, None])


def test_a_parameter_gets_its_gradient(device):
    x, dy = random(2, 3, 4, 5), random(2, 3, 4, 5, seed=1)
    net = net_of(Gate, x.shape, device=device, param_str="0.5")
    y = np.tanh(0.5 * x)
    assert_close(forward(net, x), y)
    assert_close(net.backward(y0=dy)["x0"], dy * (1 - y * y) * 0.5)
    assert_close(net.params["it"][0].diff, (dy * (1 - y * y) * x).sum((0, 2, 3)))


def test_it_is_one_segment_with_its_neighbours_and_works_in_place():
    layers = [inputs(x=(2, 3, 4, 5)), layer("relu", "ReLU"), python("gate", Gate, top="relu")]
    net = grouphead.Net([*layers, layer("y", "AbsVal")], device="cpu", keep=())
    x = random(2, 3, 4, 5)
    assert_close(net.forward(x=x)["y"], np.tanh(np.maximum(x, 0)))
    assert len(net._executor.parts) == 1


def test_the_net_shows_the_instance_with_its_parameters():
    net = net_of(Gate, (2, 3, 1, 1), param_str="2")
    twin = net.to("reference")
    shown = net.layers[1]
    assert isinstance(shown, Gate)
    assert (shown.name, shown.type, shown.param_str, shown.phase) == ("it", "Python", "2", "train")
    shown.blobs[0].data[...] = 0
    assert not forward(net, np.ones((2, 3, 1, 1))).any()
    assert twin.layers[1].blobs[0].data.tolist() == [2, 2, 2]
    with pytest.raises(TypeError, match=r"self\.gain is set after setup"):
        shown.gain = 3


def test_parameters_start_from_their_fillers_in_order():
    class Filled(grouphead.TracedLayer):
        def setup(self, x):
            self.add_param((), 3)
            self.add_param(400, {"type": "gaussian", "mean": 5, "std": 0.1})
            self.add_param((2, 2), np.eye(2))
            self.add_param((50, 12), "msra")
            self.add_param((50, 12))

        def forward(self, x):
            return x

    number, gaussian, given, msra, default = (b.data for b in net_of(Filled, (1,)).params["it"])
    assert (number.shape, number) == ((), 3)
    assert (gaussian.mean(), gaussian.std()) == pytest.approx((5, 0.1), abs=0.02)
    assert given.tolist() == [[1, 0], [0, 1]]
    assert (msra.var(), default.var()) == pytest.approx((2 / 12, 1 / 12), rel=0.2)


def test_several_tops_may_be_the_same_value_or_have_no_gradient():
    def function(xp, a, b):
        product = a @ b
        return product, product, xp.sum(product), a > 0

    a, b = random(2, 3), random(3, 2, seed=1)
    net = net_of(layer_of(function), a.shape, b.shape, tops=4)
    tops = net.forward(x0=a, x1=b)
    for name, want in zip(("y0", "y1", "y2", "y3"), function(np, a, b), strict=True):
        assert_close(tops[name], np.float32(want))
    ones = np.ones((2, 2))
    found = net.backward(y0=ones, y1=2 * ones, y2=np.array(4.0), y3=np.ones((2, 3)))
    assert_close(found["x0"], 7 * ones @ b.T)


def test_what_setup_computes_serves_every_shape():
    class Masked(grouphead.TracedLayer):
        def setup(self, x):
            self.mask = self.xp.tril(self.xp.ones((x.shape[1], x.shape[1])))
            self.scale = self.xp.exp(self.add_param((), filler=math.log(2)))

        def forward(self, x):
            return x @ self.mask * self.scale

    net = net_of(Masked, (2, 3))
    for rows in (2, 5, 1):
        x = random(rows, 3)
        assert_close(forward(net, x), x @ np.tri(3) * 2)
    net.backward(y0=np.ones((1, 3)))
    assert_close(net.params["it"][0].diff, (x @ np.tri(3) * 2).sum())


def test_new_shapes_need_no_new_trace_unless_the_code_takes_another_path():
    traced = []

    def function(xp, x):
        traced.append(xp)
        n, c, h, w = x.shape
        assert all(isinstance(each, int) for each in x.shape)
        groups = xp.reshape(x, (n, 2, c // 2 * h * w))
        y = xp.reshape(groups - xp.sum(groups, axis=2, keepdims=True) / (h * w), x.shape)
        return y * 2 if h > 6 else y

    net = net_of(layer_of(function), (2, 4, 2, 2), device="cpu")
    counts = []
    for side in (2, 3, 4, 5, 6, 7):
        assert_like_numpy(function, random(2, 4, side, 2), net=net)
        counts.append(traced.count(grouphead.TracedLayer.xp))
    assert counts[1] == counts[4] < counts[5]


@pytest.mark.parametrize(
    "use",
    [
        lambda xp, n: np.arange(n) * np.sqrt(n) + math.log(n) + np.prod((n, 2)),
        lambda xp, n: len(json.dumps(n * 4)) + n.bit_length() + {3: 1, 4: 2}.get(n, 0),
        lambda xp, n: sum(range(n)) + len([0] * n) + int(f"{n}") + n**-0.5 + round(n / 2),
        lambda xp, n: (
            xp.arange(n)[::-1] + xp.linspace(0, 1, n) + xp.eye(n)[n // 2] + xp.full((), n)
        ),
    ],
)
def test_a_length_is_an_integer_to_any_code_as_shapes_change(use):
    def function(xp, x):
        return x * use(xp, x.shape[1])

    net = net_of(layer_of(function), (2, 2))
    for length in (2, 3, 4, 5):
        assert_like_numpy(function, random(2, length), net=net)


class KeepPositive(grouphead.Layer):
    def forward(self, bottom, top):
        rows = bottom[0].data[bottom[0].data[:, 0] > 0]
        top[0].reshape(*rows.shape)
        top[0].data[...] = rows

    reshape = forward


def test_it_follows_a_python_layer_that_may_leave_no_rows():
    squares = layer_of(lambda xp, x: xp.mean(xp.sum(x * x, axis=1)))
    layers = [inputs(x=(3, 2)), python("keep", KeepPositive), python("loss", squares)]
    net = grouphead.Net(layers, device="cpu")
    for x, want in (([[1, 2], [-1, 9], [3, 0]], 7), ([[-1, 0]] * 3, 0), ([[2, 0]] * 3, 4)):
        assert net.forward(x=np.float32(x))["loss"] == want


class Noisy(grouphead.TracedLayer):
    def forward(self, x):
        if self.phase == "test":
            return x, x
        keep = self.xp.random.random(x.shape) >= 0.25
        return x * keep / 0.75, x + self.xp.random.normal(1, 2, x.shape)


def test_random_numbers_are_new_in_each_pass_and_known_to_backward():
    x = np.ones(20_000, np.float32)
    net = net_of(Noisy, x.shape, tops=2)
    first = forward(net, x)
    tops = net.forward(x0=x)
    assert np.mean(tops["y0"] == 0) == pytest.approx(0.25, abs=0.02)
    assert (tops["y1"].mean(), tops["y1"].std()) == pytest.approx((2, 2), abs=0.05)
    assert np.abs(np.corrcoef([first, tops["y0"], tops["y1"]]) - np.eye(3)).max() < 0.03
    assert_close(net.backward(y0=x, y1=0 * x)["x0"], tops["y0"])
    assert_close(forward(net_of(Noisy, x.shape, tops=2, phase="test"), x), x)


@pytest.mark.parametrize(
    ("draw", "deviation"),
    [
        (lambda xp, x: xp.random.normal(x, 2), 2),
        (lambda xp, x: xp.random.normal(1, 2 * x), 2),
        (lambda xp, x: xp.random.uniform(x - 3, x + 3), 3**0.5),
    ],
)
def test_arrays_as_parameters_get_a_draw_for_each_element(draw, deviation):
    x = np.ones((200, 100))
    drawn = forward(net_of(layer_of(draw), x.shape), x)
    assert (drawn.mean(), drawn.std()) == pytest.approx((1, deviation), abs=0.05)


def test_setup_may_draw_constants_which_every_net_then_shares():
    class Features(grouphead.TracedLayer):
        def setup(self, x):
            self.directions = np.random.normal(size=(3, 4))

        def forward(self, x):
            return x @ self.directions

    before = np.random.get_state()[1].copy()
    first, second = (forward(net_of(Features, (3, 3)), np.eye(3)) for _ in range(2))
    assert first.std() > 0.3
    assert np.array_equal(first, second)
    assert np.array_equal(np.random.get_state()[1], before)


def test_the_gradient_checker_takes_the_class():
    grouphead.check_gradients(Gate, [random(2, 3, 2, 2)], param_str="0.7", tolerance=1e-6)
    detached = layer_of(lambda xp, x: x * xp.stop_gradient(x))
    with pytest.raises(grouphead.GradientError):
        grouphead.check_gradients(detached, [random(3)])


def test_a_long_chain_that_reuses_its_values_compiles():
    def function(xp, x):
        for _ in range(150):
            x = x + xp.sin(x) * xp.tanh(x) * 0.01
        return x

    assert_like_numpy(function, random(3))


class Stateful(grouphead.TracedLayer):
    def setup(self, x):
        self.count, self.seen, self.table = 0, [], np.zeros(3)
        self.rng, self.gain = np.random.default_rng(0), self.add_param(3)

    def mistake(self, x):
        raise NotImplementedError

    def forward(self, x):
        self.mistake(x)
        return x


def _count(self, x):
    self.count += 1


def _change_a_parameter(self, x):
    self.gain[0] = 1


def _change_a_table(self, x):
    self.table[0] += 1


def _assign_at_indices(self, x):
    x[[0, 1]] = 0


@pytest.mark.parametrize(
    ("mistake", "cause"),
    [
        (lambda self, x: 1 if x.sum() > 0 else 2, "branches on a value"),
        (lambda self, x: max(x, 0), "branches on a value"),
        (lambda self, x: float(x[0, 0]), "as a Python number"),
        (lambda self, x: math.exp(x[0, 0]), "as a Python number"),
        (lambda self, x: range(x[0, 0]), "as a Python number"),
        (lambda self, x: x[: x[0, 0]], "as a Python number"),
        (lambda self, x: x.sum().item(), ".item asks for values"),
        (lambda self, x: x.data, ".data asks for values"),
        (lambda self, x: np.tanh(x), "passes an array to NumPy"),
        (lambda self, x: np.mean(x), "passes an array to NumPy"),
        (lambda self, x: np.array([x, x]), "passes an array to NumPy"),
        (lambda self, x: np.eye(3)[x], "passes an array to NumPy"),
        (lambda self, x: np.float32(x[0, 0]), "a traced array has a shape and no values"),
        (lambda self, x: x[x > 0], "a shape that depends on values"),
        (lambda self, x: self.xp.sort(x), "has no self.xp.sort"),
        (lambda self, x: self.xp.float64, "has no self.xp.float64"),
        (lambda self, x: x.astype(np.uint8), "has no uint8"),
        (lambda self, x: x.cumsum(), "call self.xp.cumsum"),
        (lambda self, x: self.step, "one trace serves every pass"),
        (lambda self, x: np.random.rand(3), "draws a random number"),
        (lambda self, x: python_random.random() < 0.5, "draws a random number"),
        (lambda self, x: self.rng.normal(), "changes self.rng"),
        (lambda self, x: self.seen.append(x), "changes self.seen"),
        (_count, "self.count is set after setup"),
        (_change_a_table, "changes self.table"),
        (_change_a_parameter, "changes an array that setup made"),
        (_assign_at_indices, "takes values only at"),
    ],
)
def test_what_cannot_be_traced_names_the_line_and_points_to_layer(mistake, cause):
    with pytest.raises(grouphead.LayerError) as raised:
        net_of(type("Wrong", (Stateful,), {"mistake": mistake}), (2, 3))
    lines, first = inspect.getsourcelines(mistake)
    message = str(raised.value)
    assert message.startswith(f'{__file__}:{first + len(lines) - 1}: layer "it": ')
    assert cause in message
    assert "grouphead.Layer" in message


def _change_a_view(xp, x):
    row = x[0]
    row += 1
    return x * 2


def _floats_into_integers(xp, x):
    counts = xp.arange(3)
    counts += x[0]
    return counts


_CALLS, _STASH = itertools.count(), []


def _keep_an_array(xp, x):
    _STASH.append(x)
    return _STASH[0] + x


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda xp, x: x + x.T, r"shapes \(2, 3\) and \(3, 2\) do not broadcast"),
        (lambda xp, x: x @ x, "do not multiply"),
        (lambda xp, x: x.reshape(4, -1), "cannot be reshaped"),
        (lambda xp, x: x.sum(axis=2), "axis 2 is out of range"),
        (lambda xp, x: x[2], "index 2 is out of range"),
        (lambda xp, x: x[:, [0, 3]], "index 3 is out of range"),
        (lambda xp, x: xp.concat([x, x[0]]), "cannot be joined"),
        (lambda xp, x: xp.sum(x, dim=1), "sum.. got an unexpected keyword argument 'dim'"),
        (lambda xp, x: xp.arctan(x), "use self.xp.atan if you meant that"),
        (lambda xp, x: (x > 0) + (x < 1), "not for booleans"),
        (lambda xp, x: x & 1, "take booleans and integers"),
        (lambda xp, x: xp.random.uniform(x.shape), "give the shape as size="),
        (lambda xp, x: xp.random.normal(x, 1, size=3), "do not broadcast to the size"),
        (lambda xp, x: xp.ones((2**16, 2**16)) * x[0, 0], "past the limit"),
        (lambda xp, x: None, r"returns 0 array\(s\), but the layer has 1 top"),
        (lambda xp, x: (x, x), r"returns 2 array\(s\), but the layer has 1 top"),
        (lambda xp, x: "x", "expected an array of real numbers"),
        (lambda xp, x: x * next(_CALLS), "two instances of Traced compute different things"),
        (lambda xp, x: x * np.random.default_rng().normal(size=3), "an unseeded generator"),
        (_change_a_view, "shares its elements with another"),
        (_floats_into_integers, "does not fit in place"),
        (_keep_an_array, "left from another call"),
    ],
)
def test_other_mistakes_name_their_cause(function, cause):
    with pytest.raises(grouphead.InputError, match=cause):
        net_of(layer_of(function), (2, 3))


def _uses_setups_bottom(self, x):
    self.gain = x[0, :, 0, 0] * 2


@pytest.mark.parametrize(
    ("members", "cause"),
    [
        ({"backward": lambda self: None}, "Wrong.backward would never be called"),
        ({"forward": lambda self, bottom, top: None}, "one argument for each bottom"),
        ({"forward": grouphead.TracedLayer.forward}, 'has no method "forward"'),
        ({"forward": lambda self, x: self.add_param(1)}, "only in setup"),
        ({"setup": lambda self, x: self.add_param(1, "gausian")}, 'did you mean "gaussian"'),
        ({"setup": lambda self, x: self.add_param(3, [1, 2])}, "cannot fill one of"),
        ({"setup": lambda self, x: self.xp.random.random(3)}, "call it in forward"),
        ({"setup": _uses_setups_bottom}, "an array that setup made from a bottom"),
    ],
)
def test_a_wrong_class_is_refused(members, cause):
    with pytest.raises(grouphead.InputError, match=cause):
        net_of(type("Wrong", (Gate,), members), (2, 3, 1, 1))


def test_an_attribute_that_was_changed_from_outside_is_noticed_at_the_next_trace():
    net = net_of(type("Idle", (Stateful,), {"mistake": lambda self, x: None}), (2, 3))
    forward(net, random(2, 3))
    net.layers[1].table[0] = 5
    with pytest.raises(grouphead.LayerError, match=r"self\.table has changed since setup"):
        forward(net, random(4, 3))
