"""`caffe.Net` as scripts use it. Expected values are worked out in NumPy, or recorded by Caffe."""

import gc
from pathlib import Path

import h5py
import numpy as np
import pytest

from grouphead import InputError
from grouphead import pycaffe as caffe
from grouphead.pycaffe.proto import caffe_pb2
from tests.nets import assert_close, random
from tests.pycaffe.scripts import GAUSSIAN, L, affine, dense, net_of, spec_with_inputs, write
from tests.recorded import CASES, arrays, assert_agrees


def two_layers():
    n = spec_with_inputs(data=(2, 3))
    n.fc = dense(n.data, 4)
    n.relu = L.ReLU(n.fc, in_place=True)
    n.out = dense(n.relu, 2)
    return n


def regression():
    n = two_layers()
    n.target = L.Input(shape={"dim": (2, 2)})
    n.loss = L.EuclideanLoss(n.out, n.target, loss_weight=3)
    return n


def expected(net, x):
    return affine(net, "out", np.maximum(affine(net, "fc", x), 0))


def input_gradient(net, x, dy):
    (first, _), (second, _) = net.params.values()
    return ((dy @ second.data) * (affine(net, "fc", x) > 0)) @ first.data


def test_a_recorded_net_gives_what_caffe_gave(mode):
    case = CASES / "backward" / "fanout_inplace"
    net = caffe.Net(str(case / "net.prototxt"), str(case / "weights.caffemodel"), caffe.TRAIN)
    given = arrays(case / "input.npz")
    got = net.forward(x=given["x"])
    got["diff/x"] = net.backward(e=given["diff/e"], p=given["diff/p"])["x"]
    for name, blobs in net.params.items():
        got |= {f"grad/{name}/{index}": blob.diff for index, blob in enumerate(blobs)}
    assert_agrees(got, arrays(case / "expected.npz"), floor=1e-5)
    assert net.device == mode


def test_a_net_describes_itself():
    net = net_of(regression())
    assert (net.inputs, net.outputs) == (["data", "target"], ["loss"])
    assert list(net.blobs) == ["data", "fc", "out", "target", "loss"]
    assert list(net.params) == ["fc", "out"]
    assert list(net._layer_names) == ["data", "fc", "relu", "out", "target", "loss"]
    assert (net.top_names["relu"], net.bottom_names["loss"]) == (["fc"], ["out", "target"])
    assert (net._top_ids(2), net._bottom_ids(5), net._inputs) == ([1], [2, 3], [0, 3])
    assert list(net.blob_loss_weights.values()) == [0, 0, 0, 0, 3]
    assert net.layer_dict["relu"].type == "ReLU"
    assert net.layers[1].blobs[0].shape == (4, 3)
    assert isinstance(net.blobs["fc"], caffe.Blob)


def test_levels_and_stages_choose_layers():
    n = spec_with_inputs(data=(1, 1))
    n.high = L.TanH(n.data, include={"min_level": 1})
    n.staged = L.TanH(n.data, include={"stage": ["a", "b"]})
    n.training = L.TanH(n.data, include={"phase": caffe.TRAIN})
    file = write("net.prototxt", n.to_proto())
    assert caffe.Net(file, caffe.TEST, level=1, stages=["a"]).outputs == ["high"]
    assert caffe.Net(file, caffe.TRAIN, 0, ["a", "b"]).outputs == ["staged", "training"]


def test_results_are_the_blobs_own_arrays(mode):
    net = net_of(two_layers())
    result = net.forward(data=random(2, 3), blobs=["fc"])
    assert set(result) == {"out", "fc"}
    net.blobs["data"].data[...] = x = random(2, 3, seed=1)
    net.forward()
    assert_close(result["out"], expected(net, x))


def test_a_reshaped_input_takes_effect_in_the_next_pass(mode):
    net, x = net_of(two_layers()), random(5, 3)
    net.blobs["data"].reshape(*x.shape)
    assert_close(net.forward(data=x)["out"], expected(net, x))


def test_an_image_climbs_the_gradient_of_an_inner_blob(mode):
    net, x = net_of(two_layers(), force_backward=True), random(2, 3)
    source, target = net.blobs["data"], net.blobs["fc"]
    source.data[...] = x
    for _ in range(2):
        net.forward(end="relu")
        target.diff[:] = target.data
        net.backward(start="relu")
        source.data[:] += 0.1 * source.diff
        x = x + 0.1 * np.maximum(affine(net, "fc", x), 0) @ net.params["fc"][0].data
    assert_close(source.data, x)


def test_parameter_diffs_add_up_until_they_are_cleared(mode):
    net, x, target = net_of(regression()), random(2, 3), random(2, 2, seed=1)
    net.forward(data=x, target=target)
    bias_diff, once = net.params["out"][1].diff, 3 * (expected(net, x) - target).mean(axis=0)
    net.backward()
    net.backward(loss=np.array(6))
    assert_close(bias_diff, 3 * once)
    net.clear_param_diffs()
    assert not bias_diff.any()


def test_passes_by_position_give_the_weighted_loss():
    net, x = net_of(regression()), random(2, 3)
    net.blobs["data"].data[...] = x
    assert net._forward(0, 3) == 0
    assert_close(net._forward(4, 5), 3 * (expected(net, x) ** 2).sum() / 4)


@pytest.mark.parametrize("count", [1, 4, 5])
def test_any_number_of_samples_goes_through_in_batches(count, mode):
    net, x, dy = net_of(two_layers(), force_backward=True), random(count, 3), random(count, 2)
    assert_close(net.forward_all(data=x)["out"], expected(net, x))
    blobs, diffs = net.forward_backward_all(blobs=["fc"], data=x, out=dy)
    assert_close(blobs["fc"], np.maximum(affine(net, "fc", x), 0))
    assert_close(diffs["data"], input_gradient(net, x, dy))


def test_callbacks_surround_each_layer_and_may_change_its_blobs():
    net, calls, x = net_of(two_layers(), force_backward=True), [], random(2, 3)
    net.before_forward(lambda layer: calls.append(f"f{layer}"))
    net.after_forward(lambda layer: layer == 3 and net.blobs["out"].data.fill(7))
    net.after_backward(lambda layer: calls.append(f"b{layer}"))
    assert (net.forward(data=x)["out"] == 7).all()
    assert_close(net.backward(out=np.ones((2, 2)))["data"], input_gradient(net, x, np.ones((2, 2))))
    assert calls == ["f0", "f1", "f2", "f3", "b3", "b2", "b1", "b0"]


def test_surgery_turns_an_inner_product_into_a_convolution(mode):
    n = spec_with_inputs(data=(1, 2, 3, 3))
    n.fc = dense(n.data, 4)
    net = net_of(n)
    n = spec_with_inputs(data=(1, 2, 3, 5))
    n.conv = L.Convolution(n.data, num_output=4, kernel_size=3, weight_filler=GAUSSIAN)
    sliding, x = net_of(n), random(1, 2, 3, 5)
    for old, new in zip(net.params["fc"], sliding.params["conv"], strict=True):
        new.data.flat = old.data.flat
    sliding.save("sliding")
    scores = caffe.Net("net.prototxt", caffe.TEST, weights="sliding").forward(data=x)["conv"]
    assert_close(scores[:, :, 0, 2], affine(net, "fc", x[..., 2:]))


def test_weights_are_saved_in_caffes_two_formats():
    net = net_of(two_layers())
    net.save("binary")
    net.save_hdf5("hdf5")
    layers = caffe_pb2.NetParameter.FromString(Path("binary").read_bytes()).layer
    assert [each.type for each in layers] == ["Input", "InnerProduct", "ReLU", "InnerProduct"]
    stored = layers[1]
    assert_close(caffe.io.blobproto_to_array(stored.blobs[0]), net.params[stored.name][0].data)
    with h5py.File("hdf5") as file:
        assert_close(file["data/out/1"][...], net.params["out"][1].data)
    for load in (lambda other: other.copy_from("binary"), lambda other: other.load_hdf5("hdf5")):
        load(other := net_of(two_layers()))
        assert_close(other.forward(data=random(2, 3))["out"], expected(net, random(2, 3)))


def test_shared_weights_outlive_the_net_that_owned_them(mode):
    first, second, x = net_of(two_layers()), net_of(two_layers()), random(2, 3)
    second.share_with(first)
    first.params["out"][1].data[...] = 5
    want = expected(first, x)
    del first
    gc.collect()
    assert_close(second.forward(data=x)["out"], want)


def test_a_seed_fixes_each_following_net():
    def two_nets(seed):
        caffe.set_random_seed(seed)
        return [net_of(two_layers()).params["fc"][0].data[0, 0] for _ in range(2)]

    assert two_nets(3) == two_nets(3)
    assert len({*two_nets(3), *two_nets(4)}) == 4


def test_the_setters_move_no_net_that_exists(emulator):
    before = net_of(two_layers())
    caffe.set_device(1)
    assert (caffe.get_mode(), caffe.get_device()) == (caffe.CPU, 1)
    caffe.set_mode_gpu()
    after, blob = net_of(two_layers()), caffe.Blob([2, 3])
    assert caffe.get_mode() == caffe.GPU
    caffe.set_mode_cpu()
    assert (before.device, after.device, blob.device) == ("cpu", "cuda:1", "cuda:1")
    assert blob._gpu_diff_ptr == blob.device_diff.data.ptr
    assert_close(after.forward(data=random(2, 3))["out"], expected(after, random(2, 3)))


def test_the_timer_spans_start_to_stop(mode, monkeypatch):
    timer, clock = caffe.Timer(), iter([2.0, 2.5])
    with monkeypatch.context() as patch:
        patch.setattr("time.perf_counter", lambda: next(clock))
        timer.start()
        timer.stop()
    assert timer.ms == 500


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda net: net.forward(data=random(1, 3)), "reshape the blob first, or use forward_all"),
        (lambda net: net.forward(dta=random(2, 3)), "the net's inputs are data"),
        (lambda net: net.forward(blobs=["fc1"]), 'did you mean "fc"'),
        (lambda net: net.forward(start="out", end="fc"), "swap start and end"),
        (lambda net: net.forward_all(), "at least one"),
        (lambda net: net._forward(0, 9), "numbered from 0 to 3"),
        (lambda net: net.copy_from("net.prototxt"), "it is text"),
        (lambda net: caffe.Net("net.prototxt", 2), "unknown phase"),
        (lambda net: caffe.set_device(-1), "from 0 up"),
    ],
)
def test_misuse_names_the_fix(call, cause):
    with pytest.raises(InputError, match=cause):
        call(net_of(two_layers()))


class Weighted(caffe.Layer):
    def setup(self, bottom, top):
        self.blobs.add_blob(1)
        top[0].reshape(1)


@pytest.mark.parametrize(
    "assignment",
    [
        "net.params['fc'][1] = other",
        "net.params['fc'][:] = [other]",
        "net.params['fc'] = [other]",
        "net.params['fc'].append(other)",
        "net.layer_dict['fc'].blobs[1] = other",
        "net.layer_dict['own'].blobs[0] = other",
        "net.blobs['x'] = other",
        "net.blobs.update(x=other)",
    ],
)
def test_a_blob_that_the_net_would_not_use_cannot_be_assigned(assignment):
    spec = spec_with_inputs(x=[1, 2])
    spec.fc = dense(spec.x, 2)
    spec.own = L.Python(spec.fc, module=__name__, layer="Weighted")
    net = net_of(spec)
    before = [*net.params["fc"], *net.layer_dict["own"].blobs, net.blobs["x"]]
    with pytest.raises(InputError, match=r"blob.data\[...\] = other.data"):
        exec(assignment, {"net": net, "other": caffe.Blob([2])})
    assert [*net.params["fc"], *net.layer_dict["own"].blobs, net.blobs["x"]] == before
    net.params.copy()["fc"] = net.params["fc"].copy().pop()
