"""The normalisations, GELU, DropPath, Constant and class weights."""

import json

import numpy as np
import pytest

import grouphead
from tests.layers.pytorch_cases import PAIRS, RECORDED, operands
from tests.layers.single import forward, net_of, run
from tests.nets import assert_close, inputs, layer, random
from tests.spec.refusals import refusal


@pytest.mark.parametrize("device", ["reference", "cpu"])
@pytest.mark.parametrize("name", PAIRS)
def test_values_and_gradients_are_pytorchs(name, device):
    pair = PAIRS[name]
    bottoms, parameters, dy = operands(pair)
    net = net_of(pair.type, *map(np.shape, bottoms), device=device, **pair.options)
    blobs = net.params.get("it", ())
    assert [blob.shape for blob in blobs] == pair.parameters
    for blob, values in zip(blobs, parameters, strict=True):
        blob.data[...] = values
    got = [run(net, *bottoms), net.backward(y0=dy)["x0"], *(blob.diff for blob in blobs)]
    for ours, theirs in zip(got, json.loads(RECORDED.read_text())[name], strict=True):
        np.testing.assert_allclose(np.ravel(ours), theirs, rtol=1e-5, atol=5e-6)


@pytest.mark.parametrize(
    ("layer_type", "options"), [("LayerNorm", {}), ("RMSNorm", {}), ("GroupNorm", {"groups": 1})]
)
def test_weights_start_as_ones_and_biases_as_zeros(layer_type, options):
    starts = [blob.data.tolist() for blob in net_of(layer_type, (2, 2), **options).params["it"]]
    assert starts == [[1, 1], [0, 0]][: 1 if layer_type == "RMSNorm" else 2]


def test_a_large_mean_costs_a_layer_norm_no_digits(device):
    x = (random(64, 260) + 1e5).astype(np.float32)
    x[0] = 12345.678
    exact = x.astype(np.float64)
    want = (exact - exact.mean(1, keepdims=True)) / np.sqrt(exact.var(1, keepdims=True) + 1e-5)
    np.testing.assert_allclose(forward("LayerNorm", x, device=device), want, atol=5e-6)


def test_drop_path_drops_whole_samples_in_training_alone():
    x = np.ones((400, 2, 3))
    net = net_of("DropPath", x.shape, phase="train", dropout_ratio=0.2)
    y = run(net, x)
    assert {tuple(sample.ravel()) for sample in y} == {(0,) * 6, (1.25,) * 6}
    assert (y == 0).mean() == pytest.approx(0.2, abs=0.06)
    np.testing.assert_array_equal(net.backward(y0=x)["x0"], y)
    np.testing.assert_array_equal(forward("DropPath", x, dropout_ratio=0.2), x)


@pytest.mark.parametrize(
    ("options", "want"),
    [
        ({"values": 3}, 3),
        ({"values": [1, 2]}, [1, 2]),
        ({"values": 3, "shape": [2, 1]}, [[3], [3]]),
        ({"values": [1, 2, 3, 4], "shape": [2, 2]}, [[1, 2], [3, 4]]),
        ({"learn": True, "shape": [2]}, [0, 0]),
    ],
)
def test_a_constant_gives_its_values_once_or_for_each_sample(options, want):
    alone = grouphead.Net([layer("it", "Constant", **options)], device="cpu")
    assert alone.forward()["it"].tolist() == want
    assert forward("Constant", np.ones((3, 5)), **options).tolist() == [want] * 3


def test_a_class_token_follows_the_batch_size():
    token = layer("token", "Constant", bottom="x", shape=[1, 4], learn=True, filler="gaussian")
    layers = [inputs(x=(2, 3, 4)), token, layer("y", "Concat", bottom=["token", "x"])]
    net = grouphead.Net(layers, device="cpu", force_backward=True, keep=())
    (learned,), x, dy = net.params["token"], random(5, 3, 4), random(5, 4, 4)
    y = net.forward(x=x)["y"]
    assert_close(y, np.concatenate([np.tile(learned.data, (5, 1, 1)), x], 1))
    net.backward(y=dy)
    assert_close(learned.diff, dy[:, :1].sum(0))


@pytest.mark.parametrize(
    ("layer_type", "shapes", "options", "cause"),
    [
        ("LayerNorm", [(2, 3)], {"axis": 2}, "axis 2 does not exist"),
        ("LayerNorm", [(2, 3)], {"num_axes": 2}, "num_axes is 2, but a bottom of 2 x 3 has 1"),
        ("RMSNorm", [(2, 3)], {"num_axes": 0}, "num_axes is 0"),
        ("GroupNorm", [(2, 6)], {"groups": 4}, "6 channels do not make 4 equal groups"),
        ("GroupNorm", [(6,)], {"groups": 2}, "needs samples and channels"),
        ("Constant", [(2,)], {}, "give its values, or learn: true"),
        ("Constant", [(2,)], {"filler": "gaussian"}, "only a learned blob has a filler"),
        ("Constant", [(2,)], {"learn": True, "values": 1}, "starts from a filler"),
        ("Constant", [(2,)], {"shape": [3], "values": [1, 2]}, "needs 3 value(s)"),
        ("SoftmaxWithLoss", [(2, 3), (2,)], {"class_weight": [1, 2]}, "class_weight lists 2"),
        ("SoftmaxWithLoss", [(2, 2), (2,)], {"class_weight": [1, -2]}, "class_weight"),
    ],
)
def test_a_mistake_is_named(layer_type, shapes, options, cause):
    assert cause in refusal(net_of, layer_type, *shapes, **options)


@pytest.mark.parametrize(("labels", "want"), [([0, 0], 0), ([1, 7], np.nan)])
def test_labels_of_no_weight_give_no_loss_and_one_of_no_class_gives_nan(labels, want):
    loss = forward("SoftmaxWithLoss", np.ones((2, 2)), labels, class_weight=[0, 1])
    np.testing.assert_equal(loss, want)


@pytest.mark.parametrize("layer_type", ["LayerNorm", "RMSNorm", "Softmax"])
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_bad_number_spoils_its_own_row_alone(layer_type, bad):
    x = random(300, 19)
    x[7, 18] = bad
    y = forward(layer_type, x, device="cpu")
    assert np.flatnonzero(np.isnan(y).any(1)).tolist() == [7]


@pytest.mark.parametrize(
    ("score", "label", "want"),
    # As in Caffe, no probability counts as less than the smallest normal float32.
    [(np.nan, 1, np.nan), (0, 2000, np.nan), (-np.inf, 0, 126 * np.log(2)), (200, 0, 0)],
)
def test_a_loss_over_a_vocabulary_at_its_extremes(score, label, want):
    x = np.zeros((4, 2000))
    x[:, 0] = score
    got = forward("SoftmaxWithLoss", x, [label] * 4, device="cpu")
    np.testing.assert_allclose(got, want, rtol=1e-6)


@pytest.mark.parametrize(
    ("layer_type", "options"),
    [
        ("LayerNorm", {}),
        ("RMSNorm", {}),
        ("GroupNorm", {"groups": 2}),
        ("DropPath", {}),
        ("Constant", {"shape": [4, 3], "learn": True}),
    ],
)
def test_a_batch_may_have_no_rows(layer_type, options):
    net = net_of(layer_type, (2, 4, 3), device="cpu", phase="train", **options)
    assert run(net, np.zeros((0, 4, 3))).shape == (0, 4, 3)
    net.backward()
    assert not any(blob.diff.any() for blob in net.params.get("it", ()))
