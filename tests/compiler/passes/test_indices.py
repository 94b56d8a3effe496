"""Ids stay exact in bfloat16 nets, and masks take a bit or a byte."""

from dataclasses import replace

import numpy as np
import pytest

import grouphead
from grouphead.backends.selection import open_backend
from grouphead.compiler.passes.indices import holding_indices
from grouphead.compiler.pipeline import Passes
from grouphead.compiler.program import all_ops
from grouphead.errors import InputError
from grouphead.ir import ops
from grouphead.ir.expressions import Position, equal, not_equal, trunc, where
from grouphead.ir.tensors import Dtype, Tensor
from tests.compiler.harness import ALL_ON_A_GPU, Unfusing, compiled, results
from tests.compiler.test_pipeline import assert_same
from tests.nets import inputs, layer, python
from tests.traced.harness import layer_of


def test_an_argmax_that_feeds_a_product_still_names_its_row(cuda_device):
    """The ids lie between two products, in one blob with features, as narrowed values do."""
    net = [
        inputs(data=(256, 256)),
        layer("scores", "InnerProduct", num_output=512, bias_term=False),
        layer("best", "ArgMax", axis=1),
        layer("both", "Concat", bottom=["best", "scores"]),
        layer("next", "InnerProduct", num_output=256),
        layer("cut", "Slice", bottom="both", top=["ids", "rest"], slice_point=[1]),
        layer("hush", "Silence", bottom="rest", top=[]),
        layer("rows", "Embed", bottom="ids", input_dim=512, num_output=1, bias_term=False),
    ]
    net = grouphead.Net(net, device=cuda_device, precision="bfloat16", keep=())
    net.params["scores"][0].data = np.eye(512, 256, -256)
    net.params["rows"][0].data = np.arange(512).reshape(512, 1)
    rows = net.forward(data=np.eye(256))["rows"]
    np.testing.assert_array_equal(rows.ravel(), np.arange(256, 512))


def _argmax(xp, scores, ids):
    return xp.argmax(scores, axis=1, keepdims=True) + 0 * scores


def _chosen(xp, scores, ids):
    return xp.where(scores > 0, ids, scores)


def _counted(xp, scores, ids):
    return xp.where(scores > 0, xp.arange(256) + 256, scores)


def _shuffled(xp, scores, ids):
    both = xp.concat([scores, ids + 0 * scores], axis=1)
    return xp.reshape(xp.permute_dims(xp.reshape(both, (256, 2, 256)), (1, 0, 2))[1], (256, 256))


USES = {
    "take": lambda xp, ids: xp.take(xp.arange(512), xp.reshape(ids, (-1,)), axis=0),
    "equal": lambda xp, ids: xp.sum((ids[..., None] == xp.arange(512)) * xp.arange(512), axis=2),
}


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("make", [_argmax, _chosen, _counted, _shuffled])
def test_a_traced_layers_ids_are_not_narrowed_between_two_products(make, use):
    def net(*users):
        return [
            inputs(data=(256, 256), ids=(256, 256)),
            layer("scores", "InnerProduct", bottom="data", num_output=256),
            python("made", layer_of(make), bottom=["scores", "ids"]),
            layer("next", "InnerProduct", num_output=256, bias_term=False),
            *users,
        ]

    def narrowed(layers):
        program, _ = compiled(layers, Passes(bfloat16=True))
        return {each.name for each in program.own_storages() if each.is_bfloat16}

    assert "made data" in narrowed(net())
    assert "made data" not in narrowed(net(python("used", layer_of(USES[use]), bottom="made")))


def test_indices_are_followed_both_ways_but_not_through_a_comparison():
    a, b, c, d, table = (Tensor.new(name, (1, 8, 1)) for name in ("a", "b", "c", "d", "table"))

    def exact(*listed):
        return "".join(sorted(each.name for each in holding_indices(listed)))

    places = Position(a.shape)
    assert exact(ops.Map(a, b + c), ops.Gather(table, a, d)) == "abc"
    assert exact(ops.Map(a, where(b > 0, c, 0)), ops.ScatterAdd(d, a, table)) == "ac"
    assert exact(ops.Gather(b, c, a), ops.Map(d, equal(a, places))) == "abc"
    assert exact(ops.Map(a, b * 1000), ops.Map(c, trunc(a))) == "ab"
    assert exact(ops.Map(a, where(b > 0, places, 0)), ops.Map(c, a), ops.Map(d, c > 300)) == "ac"
    assert exact(ops.Map(a, d + 1), ops.TopK(a, b, c)) == "c"
    assert exact(ops.Map(a, places / 8), ops.Map(b, a * c)) == "a"
    assert exact(ops.Map(a, b * not_equal(c, 0)), ops.Map(d, a - equal(places, 3))) == ""


@pytest.mark.parametrize(
    ("shapes", "last"),
    [
        ({"data": (2,)}, layer("large", "Embed", input_dim=2**24 + 1, num_output=1)),
        ({"data": (1, 2**24 + 1)}, layer("large", "ArgMax")),
        ({"x": (1, 2**24 + 1), "y": (1,)}, layer("large", "SoftmaxWithLoss", bottom=["x", "y"])),
    ],
    ids=["Embed", "ArgMax", "SoftmaxWithLoss"],
)
def test_more_places_than_float32_can_number_are_refused(shapes, last):
    with pytest.raises(InputError, match=r'"large".* 16,777,217 places.* up to 16,777,216'):
        compiled([inputs(**shapes), last], Passes())


def test_the_last_place_that_float32_can_number_is_allowed():
    program, _ = compiled([inputs(data=(1, 2**24)), layer("large", "ArgMax")], Passes())
    assert program.forward


def dropping(first, shape):
    return [
        inputs(data=shape),
        layer("first", **first),
        layer("drop", "Dropout", dropout_ratio=0.3),
        layer("second", **first),
        layer("loss", "Reduction", operation="SUMSQ", loss_weight=1),
    ]


DROPOUTS = {
    "rows": dropping({"type": "InnerProduct", "num_output": 7}, (3, 5)),
    "images": dropping({"type": "Convolution", "num_output": 6, "kernel_size": 1}, (2, 4, 5, 3)),
}


@pytest.mark.parametrize(("name", "dtype"), [("rows", Dtype.BIT), ("images", Dtype.UINT8)])
def test_dropout_stores_no_random_numbers(name, dtype):
    program, _ = compiled(DROPOUTS[name], ALL_ON_A_GPU)
    assert {each.dtype for each in program.own_storages() if "noise" in each.name} == {dtype}
    assert_same(
        results(DROPOUTS[name], ALL_ON_A_GPU, Unfusing()), results(DROPOUTS[name], Passes()), 1e-12
    )


@pytest.mark.parametrize("name", ["rows", pytest.param("images", marks=pytest.mark.slow)])
def test_a_gpu_drops_the_same_elements(cuda_device, name):
    passes = replace(ALL_ON_A_GPU, poison=False)
    got = results(DROPOUTS[name], passes, open_backend(cuda_device))
    assert_same(got, results(DROPOUTS[name], Passes()), 1e-4)


def test_with_little_memory_a_cpu_draws_the_numbers_again():
    passes = Passes(fuse=True, recompute=True, reuse="full", poison=True)
    program, _ = compiled(DROPOUTS["rows"], passes)
    first, second = (
        {x.storage for op in all_ops(each) for x in op.reads() if "noise" in x.storage.name}
        for each in (program.forward, program.backward)
    )
    assert len(first) == len(second) == 1
    assert first != second
    assert_same(results(DROPOUTS["rows"], passes), results(DROPOUTS["rows"], Passes()), 1e-12)
