"""Every gradient case again: amid other layers on each device, and in memory that starts as NaN."""

import numpy as np
import pytest

import grouphead
from grouphead.backends.base import view
from grouphead.backends.reference.backend import ReferenceBackend
from grouphead.compiler.program import RANDOM_KEY
from grouphead.ir.tensors import Tensor
from grouphead.layers.base import Operands
from grouphead.layers.registry import layer_types
from grouphead.spec.net import LAYER_KEYS, Phase
from tests.layers.gradient_cases import all_cases
from tests.layers.single import net_of, run
from tests.nets import assert_close, inputs, layer, random

_CHECKER_KEYS = ("tops", "check_bottoms", "check_tops", "parameters", *LAYER_KEYS)

each_case = pytest.mark.parametrize(
    "case", [case for case in all_cases() if case.bottoms and case.type != "Python"], ids=str
)


def own_options(case):
    return {key: value for key, value in case.options.items() if key not in _CHECKER_KEYS}


def both_passes(case, device, keep):
    """Poolings that change nothing stand before images, so that those may change their layout."""
    bottoms = {f"x{index}": each.astype(np.float32) for index, each in enumerate(case.arrays())}
    layers, names = [inputs(**{name: each.shape for name, each in bottoms.items()})], []
    for name, values in bottoms.items():
        names.append(f"{name} pooled" if values.ndim == 4 else name)
        if values.ndim == 4:
            layers.append(layer(names[-1], "Pooling", bottom=name, pool="AVE", kernel_size=1))
    tops = [f"y{index}" for index in range(case.options.get("tops", 1))]
    layers.append(layer("it", case.type, bottom=names, top=tops, **own_options(case)))
    layers += [layer(f"{top} after", "Power", bottom=top, scale=2) for top in tops]
    weights = (
        {"it": list(map(np.array, given))} if (given := case.options.get("parameters")) else None
    )
    phase = case.options.get("phase", "train")
    net = grouphead.Net(layers, weights, device=device, keep=keep, phase=phase, force_backward=True)
    results = net.forward(bottoms)
    diffs = net.backward({name: random(*values.shape) for name, values in results.items()})
    return [*results.values(), *diffs.values(), *(blob.diff for blob in net.params.get("it", ()))]


def assert_agrees_with_the_reference(case, device):
    pairs = zip(both_passes(case, device, ()), both_passes(case, "reference", "all"), strict=True)
    for got, want in pairs:
        assert_close(got, want)


@each_case
def test_compiled_for_the_cpu(case):
    assert_agrees_with_the_reference(case, "cpu")


@pytest.mark.slow
@each_case
def test_compiled_for_a_gpu(case, cuda_device):
    assert_agrees_with_the_reference(case, cuda_device)


class Uninitialized(dict):
    def __missing__(self, storage):
        return self.setdefault(storage, np.full(storage.size, np.nan, np.float32))

    def holding(self, values):
        tensor = Tensor.new("given", np.shape(values))
        view(tensor, self)[...] = values
        return tensor


@each_case
def test_nothing_is_read_before_it_is_written(case):
    it, memory = layer_types()[case.type](**own_options(case)), Uninitialized()
    if it.implementation() is not it:
        pytest.skip("it emits no ops")
    memory[RANDOM_KEY.storage] = np.zeros(3, np.uint64)
    shapes, count = [each.shape for each in case.arrays()], case.options.get("tops", 1)
    tops, owned = it.top_shapes(shapes, count)[:count], [p.shape for p in it.parameters(shapes)]

    def ones(shapes):
        return [memory.holding(np.ones(shape)) for shape in shapes]

    io = Operands(
        phase=Phase.parse(case.options.get("phase", "train")),
        bottom=list(map(memory.holding, case.arrays())),
        top=[Tensor.new("top", shape) for shape in tops],
        param=ones(owned),
        statistics=ones(p.shape for p in it.parameters(shapes) if p.is_statistic),
        random_key=RANDOM_KEY,
        random_stream=0,
        state=ones([it.state_shape(shapes)])[0] if it.carries_state() else None,
        top_diff=ones(tops),
        bottom_diff=[
            Tensor.new("diff", shape) if it.is_differentiable(index) else None
            for index, shape in enumerate(shapes)
        ],
        param_diff=ones(owned),
    )
    for op in (*it.forward(io), *it.backward(io)):
        ReferenceBackend().bind(op, memory)()
    for tensor in filter(None, [*io.top, *io.bottom_diff, *io.param_diff]):
        assert np.isfinite(view(tensor, memory)).all()


_IMAGE = (2, 3, 4, 4)


@pytest.mark.parametrize(
    ("layer_type", "shapes", "options", "top"),
    [
        ("PReLU", [_IMAGE], {}, (0, 3, 4, 4)),
        ("LRN", [_IMAGE], {}, (0, 3, 4, 4)),
        ("MVN", [_IMAGE], {}, (0, 3, 4, 4)),
        ("Flatten", [_IMAGE], {}, (0, 48)),
        ("Reshape", [_IMAGE], {"shape": [0, -1, 2]}, (0, 24, 2)),
        ("Reshape", [_IMAGE], {"shape": [-1, 6]}, (0, 6)),
        ("Tile", [_IMAGE], {"tiles": 2}, (0, 6, 4, 4)),
        ("Reduction", [_IMAGE], {"operation": "MEAN"}, ()),
        ("ArgMax", [_IMAGE], {"out_max_val": True}, (0, 2, 1, 1)),
        ("Im2col", [_IMAGE], {"kernel_size": 3, "pad": 1}, (0, 27, 4, 4)),
        ("Deconvolution", [_IMAGE], {"num_output": 2, "kernel_size": 2}, (0, 2, 5, 5)),
        ("SPP", [_IMAGE], {"pyramid_height": 2, "pool": "STOCHASTIC"}, (0, 15)),
        ("Interp", [_IMAGE], {"zoom_factor": 2}, (0, 3, 7, 7)),
        ("ROIPooling", [_IMAGE, (2, 5)], {"pooled_h": 2, "pooled_w": 2}, (0, 3, 2, 2)),
        ("Embed", [(2,)], {"input_dim": 3, "num_output": 4}, (0, 4)),
        ("BatchReindex", [_IMAGE, (2,)], {}, (0, 3, 4, 4)),
        ("Filter", [_IMAGE, (2,)], {}, (0, 3, 4, 4)),
        ("HingeLoss", [(2, 3), (2,)], {}, ()),
        ("MultinomialLogisticLoss", [(2, 3), (2,)], {}, ()),
        ("SigmoidCrossEntropyLoss", [(2, 3), (2, 3)], {}, ()),
        ("SmoothL1Loss", [(2, 3), (2, 3)], {}, ()),
        ("ContrastiveLoss", [(2, 3), (2, 3), (2,)], {}, ()),
    ],
)
def test_a_batch_may_have_no_rows(layer_type, shapes, options, top):
    net = net_of(layer_type, *shapes, device="cpu", **options)
    result = run(net, *(np.zeros((0, *shape[1:])) for shape in shapes))
    np.testing.assert_array_equal(result, np.zeros(top, np.float32), strict=True)
    net.backward()
    assert not any(blob.diff.any() for blob in net.params.get("it", ()))
