"""What real Python layers do, on every device. Expected values are worked out in NumPy."""

import gc
import logging
import random as global_random
import tracemalloc

import numpy as np
import pytest

import grouphead
from grouphead import InputError, LayerError, Net
from grouphead.formats.net_files import load_net
from tests.nets import assert_close, inputs, layer, python, random
from tests.training.jobs import write_job

keeps = pytest.mark.parametrize("keep", ["all", ()], ids=["all kept", "compiled"])


class SameShape(grouphead.Layer):
    def reshape(self, bottom, top):
        for each in top:
            each.reshape(*bottom[0].shape)


class Gain(SameShape):
    """Plain NumPy, and assigns its diffs."""

    def setup(self, bottom, top):
        self.blobs.add_blob(1)
        self.blobs[0].data[...] = float(self.param_str or 3)

    def forward(self, bottom, top):
        self.x = bottom[0].data.copy()
        top[0].data[...] = self.x * self.blobs[0].data

    def backward(self, top, propagate_down, bottom):
        self.blobs[0].diff[...] = (top[0].diff * self.x).sum()
        bottom[0].diff[...] = top[0].diff * self.blobs[0].data


class AddingGain(Gain):
    def backward(self, top, propagate_down, bottom):
        self.blobs[0].diff += (top[0].diff * self.x).sum()
        bottom[0].diff += top[0].diff * self.blobs[0].data


class HoardingGain(Gain):
    """Takes every array once, in setup, and never asks again."""

    part = ""

    def setup(self, bottom, top):
        super().setup(bottom, top)
        self.reshape(bottom, top)
        self.held = [
            getattr(blob, self.part + name)
            for blob in (bottom[0], top[0], self.blobs[0])
            for name in ("data", "diff")
        ]

    def forward(self, bottom, top):
        x, _, y, _, gain, _ = self.held
        y[...] = x * gain

    def backward(self, top, propagate_down, bottom):
        x, dx, _, dy, gain, dgain = self.held
        dgain[...] = (dy * x).sum()
        dx[...] = dy * gain


class DeviceHoardingGain(HoardingGain):
    part = "device_"


class PortableGain(Gain):
    def forward(self, bottom, top):
        top[0].device_data[...] = bottom[0].device_data * self.blobs[0].device_data

    def backward(self, top, propagate_down, bottom):
        self.blobs[0].device_diff[...] = self.xp.sum(top[0].device_diff * bottom[0].device_data)
        bottom[0].device_diff[...] = top[0].device_diff * self.blobs[0].device_data


class KeepPositive(grouphead.Layer):
    """Keeps the rows that start with a positive number, and learns how many only in forward."""

    def reshape(self, bottom, top):
        top[0].reshape(1, bottom[0].shape[1])

    def forward(self, bottom, top):
        self.rows = bottom[0].data[:, 0] > 0
        top[0].reshape(self.rows.sum(), bottom[0].shape[1])
        top[0].data[...] = bottom[0].data[self.rows]

    def backward(self, top, propagate_down, bottom):
        bottom[0].diff[self.rows] = top[0].diff


class HalfSquares(grouphead.Layer):
    def reshape(self, bottom, top):
        top[0].reshape(1)

    def forward(self, bottom, top):
        top[0].data[0] = (bottom[0].data ** 2).sum() / 2

    def backward(self, top, propagate_down, bottom):
        bottom[0].diff[...] = bottom[0].data * top[0].diff[0]


class DeafHalfSquares(HalfSquares):
    def backward(self, top, propagate_down, bottom):
        bottom[0].diff[...] = bottom[0].data


@keeps
@pytest.mark.parametrize("gain", [Gain, AddingGain, HoardingGain, DeviceHoardingGain, PortableGain])
def test_gradients_add_up_over_fan_out_and_passes(gain, keep, device):
    layers = [
        inputs(x=(2, 3)),
        python("gain", gain),
        layer("sum", "Eltwise", bottom=["gain", "x"]),
    ]
    net = Net(layers, device=device, keep=keep, force_backward=True)
    total = 0
    for seed, value in enumerate([3, 5, -2]):
        x, dy = random(2, 3, seed=seed), random(2, 3, seed=seed + 9)
        net.params["gain"][0].data[...] = value
        assert_close(net.forward(x=x)["sum"], (value + 1) * x)
        assert_close(net.backward(sum=dy)["x"], (value + 1) * dy)
        total += (x * dy).sum()
        assert_close(net.params["gain"][0].diff, [total])


@keeps
def test_in_place_the_bottom_is_the_top(keep, device):
    class Checked(Gain):
        def reshape(self, bottom, top):
            assert bottom[0] is top[0]

    layers = [
        inputs(x=(4,)),
        layer("y", "TanH"),
        python("gain", Checked, top="y"),
        layer("z", "ReLU"),
    ]
    net, x = Net(layers, device=device, keep=keep, force_backward=True), random(4)
    assert_close(net.forward(x=x)["z"], np.maximum(3 * np.tanh(x), 0))
    assert_close(net.backward(z=np.ones(4))["x"], 3 * (x > 0) / np.cosh(x) ** 2)


def test_one_blob_as_two_bottoms_gets_both_gradients_unless_told_not_to(device):
    class Product(SameShape):
        def forward(self, bottom, top):
            top[0].data[...] = bottom[0].data * bottom[1].data
            top[1].data[...] = bottom[0].data

        def backward(self, top, propagate_down, bottom):
            self.asked = propagate_down
            bottom[0].diff[...] = top[0].diff * bottom[1].data + top[1].diff
            bottom[1].diff[...] = top[0].diff * bottom[0].data

    x = random(3)
    for flags, want in ([True, True], 2 * x + 0.5), ([False, True], x):
        product = python("p", Product, bottom=["x", "x"], top=["a", "b"], loss_weight=[1, 0.5])
        net = Net([inputs(x=(3,)), product | {"propagate_down": flags}], device=device)
        net.forward(x=x)
        assert_close(net.backward()["x"], want)
        assert net.layer("p").asked == flags


@keeps
def test_tops_change_shape_in_forward_down_to_no_rows(keep, device):
    layers = [
        inputs(x=(5, 3)),
        python("kept", KeepPositive),
        layer("fc", "InnerProduct", num_output=2, bias_term=False),
        python("loss", HalfSquares, loss_weight=0.5),
    ]
    net = Net(layers, device=device, keep=keep, force_backward=True)
    weights = net.params["fc"][0].data.copy()
    for rows in (2, 5, 0, 1, 0, 2):
        x = np.abs(random(5, 3, seed=rows))
        x[rows:, 0] = -1
        net.clear_param_diffs()
        net.forward(x=x)
        y = x[:rows] @ weights.T
        assert_close(net.loss, (y**2).sum() / 4)
        assert_close(net.backward()["x"], np.vstack([y @ weights / 2, np.zeros((5 - rows, 3))]))
        assert_close(net.params["fc"][0].diff, y.T @ x[:rows] / 2)


@pytest.mark.slow
def test_memory_stays_bounded_when_every_pass_has_a_new_shape(monkeypatch):
    monkeypatch.setattr("grouphead.runtime.shape_cache._MOST_BYTES", 4 << 20)
    layers = [
        inputs(x=(1, 64)),
        python("gain", Gain),
        layer("fc", "InnerProduct", num_output=64),
        layer("relu", "ReLU"),
        layer("out", "InnerProduct", num_output=2),
    ]
    net = Net(layers, device="cpu", keep=(), force_backward=True)

    def memory_after(row_counts):
        for rows in row_counts:
            net.forward(x=np.ones((rows, 64)))
            net.backward()
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    try:
        early, late = memory_after(range(400, 380, -1)), memory_after(range(380, 230, -1))
    finally:
        tracemalloc.stop()
    assert late < 1.25 * early


@pytest.mark.parametrize("gain", [Gain, HoardingGain])
def test_a_parameter_is_shared_with_a_built_in_layer(gain, device):
    layers = [
        inputs(x=(2, 1)),
        layer("scale", "Scale", filler={"value": 2}, param={"name": "w"}),
        python("gain", gain, param={"name": "w"}),
    ]
    net, x = Net(layers, device=device, force_backward=True), random(2, 1)
    assert_close(net.forward(x=x)["gain"], 4 * x)
    net.backward(gain=np.ones((2, 1)))
    assert_close(net.params["scale"][0].diff, [4 * x.sum()])


def test_a_frozen_parameter_gets_no_gradient_and_a_zero_loss_gives_none(device):
    layers = [
        inputs(x=(3,)),
        python("learned", Gain),
        python("frozen", Gain, param={"lr_mult": 0}),
        python("loss", HalfSquares, loss_weight=1),
        python("off", DeafHalfSquares, bottom="learned", loss_weight=0),
    ]
    net, x = Net(layers, device=device), random(3)
    net.forward(x=x)
    net.backward()
    assert_close(net.params["learned"][0].diff, [27 * (x**2).sum()])
    assert not net.params["frozen"][0].diff.any()


@pytest.mark.parametrize(
    ("loss", "scale", "notices"), [(HalfSquares, 4, 0), (DeafHalfSquares, 1, 1)]
)
def test_a_loss_that_ignores_its_weight_is_reported_and_not_rescaled(loss, scale, notices, caplog):
    layers = [inputs(x=(3,)), python("loss", loss, loss_weight=4)]
    net, x = Net(layers, device="reference", force_backward=True), random(3)
    with caplog.at_level(logging.WARNING):
        for _ in range(2):
            net.forward(x=x)
            assert_close(net.backward()["x"], scale * x)
    assert sum("never reads top.diff" in message for message in caplog.messages) == notices


def test_hooks_are_called_as_caffe_calls_them(device):
    calls = []

    class Recorder(grouphead.Layer):
        pass

    for hook in ("setup", "reshape", "forward", "backward", "forward_gpu", "backward_gpu"):
        setattr(Recorder, hook, lambda *_, hook=hook: calls.append(hook))
    net = Net([inputs(x=(1,)), python("r", Recorder)], device=device, force_backward=True)
    net.forward()
    net.backward()
    suffix = "_gpu" if device.startswith("cuda") else ""
    assert calls == ["setup", "reshape", "reshape", f"forward{suffix}", f"backward{suffix}"]


def test_hooks_run_on_the_nets_stream(cuda_device):
    class Asks(SameShape):
        def forward(self, bottom, top):
            self.streams = self.xp.cuda.get_current_stream().ptr, self.device.stream.ptr

    net = Net([inputs(x=(1,)), python("asks", Asks)], device=cuda_device)
    net.forward()
    current, own = net.layer("asks").streams
    assert current == own != 0


def test_host_copies_are_none_for_a_portable_layer_and_one_per_blob_for_numpy(cuda_device):
    layers = [
        inputs(x=(2, 3)),
        layer("a", "TanH"),
        python("portable", PortableGain),
        python("numpy", Gain),
        layer("b", "TanH"),
    ]
    net = Net(layers, device=cuda_device, force_backward=True)

    def counts_after_a_pass(seed):
        net.forward(x=random(2, 3, seed=seed))
        net.backward(b=random(2, 3, seed=seed))
        return {name: np.array([c.to_host, c.to_device]) for name, c in net.host_copies.items()}

    first, second = counts_after_a_pass(1), counts_after_a_pass(2)
    assert first["portable"].tolist() == second["portable"].tolist() == [0, 0]
    # Down: the bottom's data and the top's diff. Up: the top's data and the two diffs it wrote.
    assert (second["numpy"] - first["numpy"]).tolist() == [2, 3]


def test_a_layers_own_attributes_hide_the_engines():
    class Legacy(SameShape):
        def __init__(self, layer_param):
            self.step = 10

        def forward(self, bottom, top):
            self.step += 1
            top[0].data[...] = self.step, self.shard, self.phase == "test", self.phase == 1

    net = Net([inputs(x=(4,)), python("y", Legacy)], device="reference")
    assert [net.forward()["y"].tolist() for _ in range(2)] == [[11, 0, 1, 1], [12, 0, 1, 1]]


def test_global_generators_follow_the_seed_and_are_given_back():
    class Noise(grouphead.Layer):
        def forward(self, bottom, top):
            top[0].reshape(2)
            top[0].data[...] = global_random.random(), np.random.rand()

    def draws(seed):
        net = Net([python("y", Noise, bottom=[])], device="reference", seed=seed)
        return np.array([net.forward()["y"] for _ in range(2)])

    np.random.seed(5)
    first, again, other = draws(1), draws(1), draws(2)
    assert np.array_equal(first, again)
    assert len({*first.flat, *other.flat}) == 8
    assert np.random.rand() == np.random.RandomState(5).rand()


def test_an_exception_names_the_layer_and_shows_only_the_users_frames():
    class Divides(SameShape):
        def forward(self, bottom, top):
            return 1 / 0

    net = Net([inputs(x=(1,)), python("odd", Divides)], device="reference")
    with pytest.raises(LayerError, match='"odd": forward raised ZeroDivisionError') as caught:
        net.forward()
    assert "return 1 / 0" in caught.value.user_traceback
    assert "python_layer.py" not in caught.value.user_traceback


def test_a_missing_backward_is_named_when_it_is_needed():
    class ForwardOnly(SameShape):
        def forward(self, bottom, top):
            pass

    net = Net([inputs(x=(1,)), python("y", ForwardOnly)], device="reference", force_backward=True)
    net.forward()
    with pytest.raises(LayerError, match='"y": a gradient is needed, but ForwardOnly') as caught:
        net.backward()
    assert caught.value.user_traceback == ""


def test_a_shape_that_the_next_layer_cannot_take_is_bad_input():
    class Widens(grouphead.Layer):
        def reshape(self, bottom, top):
            top[0].reshape(1, 2 + self.step)

        def forward(self, bottom, top):
            pass

    layers = [python("x", Widens, bottom=[]), layer("fc", "InnerProduct", num_output=4)]
    net = Net(layers, device="reference")
    net.forward()
    with pytest.raises(InputError, match='"fc": a bottom of 1 x 3 needs weights of 4 x 3'):
        net.forward()


def test_a_class_that_is_no_layer_is_refused():
    with pytest.raises(InputError, match=r"class dict\(grouphead.Layer\)"):
        Net([inputs(x=(1,)), python("y", dict)], device="reference")


def test_a_top_that_was_never_shaped_is_named():
    class Forgetful(grouphead.Layer):
        def forward(self, bottom, top):
            pass

    with pytest.raises(InputError, match=r'"lazy" has no shape yet.*setup or reshape'):
        Net(
            [inputs(x=(2, 3)), python("lazy", Forgetful), layer("fc", "InnerProduct", num_output=2)]
        )


@pytest.mark.parametrize("gain", [Gain, HoardingGain, DeviceHoardingGain])
def test_a_script_reaches_the_nets_parameters_through_the_layer(gain, device):
    net = Net([inputs(x=(2,)), python("y", gain)], device=device, force_backward=True)
    (blob,) = net.layer("y").blobs

    blob.data[...] = 5
    assert_close(net.forward(x=[1, 2])["y"], [5, 10])
    net.backward(y=[1, 1])
    net.backward(y=[1, 1])
    assert_close(blob.diff, [6])

    net.params["y"][0].data[...] = 7
    assert_close(blob.data, [7])


@pytest.mark.parametrize("change", ["replace", "add"])
def test_parameters_cannot_change_after_setup(change):
    class Fickle(Gain):
        def forward(self, bottom, top):
            if change == "replace":
                self.blobs.pop()
            self.blobs.add_blob(1)

    with pytest.raises(InputError, match="added or replaced only in setup"):
        Net([inputs(x=(2,)), python("y", Fickle)], device="cpu").forward()


def test_blobs_that_are_assigned_and_so_would_not_learn_are_refused():
    class Assigning(Gain):
        def setup(self, bottom, top):
            self.blobs = [grouphead.Blob(1)]

    with pytest.raises(InputError, match="nothing in it would learn"):
        Net([inputs(x=(2,)), python("y", Assigning)], device="cpu")


class Penalty(grouphead.Layer):
    """Passes its bottom on in place, and gives the sum as a second top."""

    def reshape(self, bottom, top):
        top[1].reshape(1)

    def forward(self, bottom, top):
        top[1].data[0] = bottom[0].data.sum()

    def backward(self, top, propagate_down, bottom):
        bottom[0].diff[...] = top[0].diff + top[1].diff[0]


@pytest.mark.parametrize("driver", ["script", "solver"])
def test_an_in_place_top_that_gets_no_gradient_has_a_diff_of_zero(driver, device, tmp_path):
    layers = [
        inputs(x=(2,)),
        python("y", Gain),
        python("penalty", Penalty, top=["y", "sum"], loss_weight=[0, 1]),
    ]
    job = write_job(tmp_path, data=None, batch_size=2)
    job = grouphead.load_job(job).model_copy(update={"net": load_net(layers)})
    solver = grouphead.Solver(job, device=device)
    net = solver.net
    net.blobs["x"].data = [1, 2]
    for _ in range(3):
        if driver == "solver":
            solver.step()
        else:
            net.clear_param_diffs()
            net.forward()
            net.backward()
        assert_close(net.params["y"][0].diff, [3])


def test_the_host_sees_each_write_through_a_device_array_of_the_same_hook(device):
    class Alternating(SameShape):
        def forward(self, bottom, top):
            y = top[0].device_data
            y[...] = bottom[0].device_data
            first = top[0].data[0]
            y *= 2
            top[0].data[0] = -first

    net = Net([inputs(x=(2,)), python("y", Alternating)], device=device)
    assert_close(net.forward(x=[1, 2])["y"], [-1, 4])


def test_the_host_sees_each_write_through_a_device_array_that_a_script_keeps(device):
    net = Net([inputs(x=(2,)), python("y", Gain)], device=device)
    blob = net.blobs["x"]
    kept = blob.device_data
    assert_close(blob.data, [0, 0])

    kept[...] = 2
    blob.data[0] = 1
    assert_close(net.forward()["y"], [3, 6])
    kept[...] = 4
    assert_close(net.forward()["y"], [12, 12])
