"""What a test net computes from its weights is computed once, and is never stale."""

import gc

import numpy as np
import pytest

from grouphead import Layer, Net, Solver, pycaffe
from grouphead.runtime import constants
from grouphead.runtime.net import entered
from tests.nets import assert_close, inputs, layer, python, random
from tests.training.jobs import write_job

X = random(2, 3, 4, 4)
BODY = [
    layer("conv", "Convolution", num_output=4, kernel_size=1, param=[{"name": "filters"}]),
    layer("norm", "BatchNorm", eps=0.01),
    layer("scale", "Scale", bias_term=True),
    layer("relu", "ReLU"),
]
LAYERS = [inputs(data=X.shape), *BODY]


def weights(seed):
    shapes = {"conv": [(4, 3, 1, 1), (4,)], "norm": [(4,), (4,), (1,)], "scale": [(4,), (4,)]}
    rng = np.random.default_rng(seed)
    drawn = {name: [rng.uniform(0.5, 1.5, s) for s in each] for name, each in shapes.items()}
    drawn["conv"][0] -= 1
    return drawn


def expected(weights, x=X):
    (filters, bias), (mean, variance, count), (gain, shift) = (
        weights[name] for name in ("conv", "norm", "scale")
    )
    y = np.einsum("oi,nihw->nhwo", filters[:, :, 0, 0], x) + bias
    y = (y - mean / count) / np.sqrt(variance / count + 0.01) * gain + shift
    return np.maximum(y, 0).transpose(0, 3, 1, 2)


def stored(net):
    """Read past the arrays that users get, since a loan by itself may count as a change."""
    with entered(net) as executor:
        return executor.parameters.by_layer()


def assert_follows(net, weights, x=X):
    assert_close(net.forward(data=x)["relu"], expected(weights, x))


def warmed(device, keep=(), layers=LAYERS):
    """A net that has run often enough to have been captured."""
    net = Net(layers, weights(0), device=device, keep=keep)
    for _ in range(4):
        net.forward(data=X)
    return net


@pytest.fixture
def made(monkeypatch):
    """Grows by one for each value that is computed."""
    runs, in_order = [], constants.in_order
    monkeypatch.setattr(
        constants, "in_order", lambda each: in_order([*each, lambda: runs.append(1)])
    )
    return runs


def test_values_are_made_once_for_all_passes_and_shapes(device, made):
    net = warmed(device)
    assert len(made) == 2  # The filters and the bias.
    for shape in [(1, 3, 4, 4), X.shape, (2, 3, 3, 2)]:
        assert_follows(net, weights(0), random(*shape))
    assert len(made) == 2


def test_only_what_depends_on_a_changed_weight_is_made_again(device, made):
    net, new = warmed(device), weights(0)
    new["scale"][1] += 1
    net.params["scale"][1].data[...] += 1
    for _ in range(3):
        assert_follows(net, new)
    assert len(made) == 2 + 1


def test_one_copy_of_the_weights_is_kept_and_none_while_training(device):
    wide = [inputs(data=(1, 64, 2, 2)), {**BODY[0], "num_output": 64}, *BODY[1:]]
    held = {}
    for phase in ("test", "train"):
        net = Net(wide, device=device, keep=(), phase=phase)
        for batch in (3, 2, 1):
            net.forward(data=random(batch, 64, 2, 2))
        with entered(net) as executor:
            held[phase] = executor.segments[0].constants.nbytes // executor.backend.dtype.itemsize
    assert held == {"test": 64 * 64 + 64, "train": 0}


@pytest.mark.parametrize("keep", [(), "all"])
def test_each_parameter_can_be_assigned(device, keep):
    net, current = warmed(device, keep), weights(0)
    for name, arrays in weights(1).items():
        for index, values in enumerate(arrays):
            net.params[name][index].data[...] = current[name][index] = values
            assert_follows(net, current)


@pytest.mark.parametrize("part", ["data", "device_data"])
@pytest.mark.slow
def test_a_view_taken_earlier_can_be_written_at_any_time(device, part):
    net, current = Net(LAYERS, weights(0), device=device, keep=()), weights(0)
    row = getattr(net.params["conv"][0], part).reshape(4, 3)[1]
    for value in (1, 2, 3):
        assert_follows(net, current)
        assert_follows(net, current)
        row[...] = current["conv"][0][1] = value
    del row
    gc.collect()
    assert_follows(net, current)


def test_passes_are_quick_again_once_a_view_is_dropped(device, made):
    net = warmed(device)
    view = net.params["conv"][0].data
    net.forward(data=X)
    del view
    net.forward(data=X)
    made.clear()
    assert_follows(net, weights(0))
    assert not made


def test_loaded_weights_reach_every_shape(device, tmp_path):
    net, other = warmed(device), random(1, 3, 4, 4)
    assert_follows(net, weights(0), other)
    net.load(weights(1))
    assert_follows(net, weights(1))
    Net(LAYERS, weights(2), device="reference").save(tmp_path / "w.safetensors")
    assert_follows(net, weights(1), other)
    net.load(tmp_path / "w.safetensors")
    assert_follows(net, weights(2), other)
    assert_follows(net, weights(2))


def test_shared_weights_may_change_through_either_net(device):
    net, owner = warmed(device), Net(LAYERS, weights(1), device=device, keep=())
    net.share_with(owner)
    assert_follows(net, weights(1))
    owner.load(weights(2))
    assert_follows(net, weights(2))
    assert_follows(owner, weights(2))
    view, current = net.params["scale"][0].data, weights(2)
    for value in (2, 3):
        view[...] = current["scale"][0][...] = value
        assert_follows(owner, current)
        assert_follows(net, current)


def test_running_statistics_that_another_net_gathers(device):
    net, training = warmed(device), Net(LAYERS, device=device, keep=(), phase="train")
    training.share_with(net)
    for _ in range(2):
        before = stored(net)["norm"][0]
        training.forward(data=X + 1)
        assert (stored(net)["norm"][0] != before).all()
        assert_follows(net, stored(net))


@pytest.mark.parametrize("width", [7, 130])
def test_a_products_weights_at_any_number_of_rows(device, width):
    product = layer("conv", "InnerProduct", num_output=4)
    net = Net([inputs(data=(1, width)), product, *BODY[1:]], device=device, keep=())
    for seed in range(2):
        current = weights(seed)
        matrix = current["conv"][0] = random(4, width, seed=seed)
        net.load(current)
        current["conv"][0] = matrix[:, :, None, None]
        for rows in (1, 5, 70, 300):
            x = random(rows, width)
            assert_close(
                net.forward(data=x)["relu"], expected(current, x[..., None, None])[..., 0, 0]
            )


def test_weights_that_were_cast_to_bfloat16(cuda_device, made):
    net = Net(LAYERS, weights(0), device=cuda_device, keep=(), precision="bfloat16")
    for seed in range(2):
        net.load(weights(seed))
        made.clear()
        for _ in range(3):
            # The image, the filters, the bias and the result are each rounded to 8 bits.
            assert_close(net.forward(data=X)["relu"], expected(weights(seed)), 2**-6)
        assert len(made) == 2


def test_net_surgery_through_pycaffe(tmp_path):
    (tmp_path / "net.prototxt").write_text(
        'input: "data" input_shape { dim: [1, 1, 2, 2] } layer { name: "y" type: "Convolution" '
        'bottom: "data" top: "y" convolution_param { num_output: 1 kernel_size: 2 } }'
    )
    net = pycaffe.Net(str(tmp_path / "net.prototxt"), pycaffe.TEST)
    net.blobs["data"].data[...] = 1
    held = net.params["y"][0].data
    for value in (1, 2):
        held[...] = value
        assert net.forward()["y"].item() == 4 * value
    del held
    net.layers[-1].blobs[0].data.flat[0] = 10
    assert net.forward()["y"].item() == 16
    net.save(str(tmp_path / "net.caffemodel"))
    net.params["y"][0].data[...] = 0
    assert net.forward()["y"].item() == 0
    net.copy_from(str(tmp_path / "net.caffemodel"))
    assert net.forward()["y"].item() == 16


class Doubler(Layer):
    """Doubles its parameter in each pass, through a view that it may have kept."""

    def setup(self, bottom, top):
        self.blobs.add_blob(4, 3, 1, 1)
        self.kept = None

    def reshape(self, bottom, top):
        top[0].reshape(*bottom[0].shape)

    def forward(self, bottom, top):
        view = self.blobs[0].data if self.kept is None else self.kept
        view *= 2
        self.kept = view if self.param_str == "keep" else None
        top[0].data[...] = bottom[0].data


@pytest.mark.parametrize("param_str", ["drop", "keep"])
def test_a_python_layer_that_writes_to_a_shared_weight(device, param_str):
    doubler = python("doubler", Doubler, param=[{"name": "filters"}], param_str=param_str)
    net = Net([LAYERS[0], doubler, *BODY], weights(0), device=device, keep=())
    current = weights(0)
    for _ in range(3):
        current["conv"][0] *= 2
        assert_follows(net, current)


def solver_of(folder, device):
    rest = [
        layer("scores", "InnerProduct", num_output=2),
        layer("loss", "SoftmaxWithLoss", bottom=["scores", "label"]),
    ]
    arrays = {"data": random(8, 3, 4, 4), "label": np.arange(8) % 2}
    layers = [{**BODY[0], "bottom": "data"}, *BODY[1:], *rest]
    job = write_job(folder, layers, arrays, test=arrays, batch_size=4)
    return Solver(job, device=device, keep=["relu"])


def assert_evaluates(solver, net):
    solver.evaluate()
    got, x = solver.test_net.blobs["relu"].data, solver.test_net.blobs["data"].data
    assert_close(got, expected(stored(solver.net), x), 1e-4)
    assert_close(net.forward(data=X)["relu"], expected(stored(solver.net)), 1e-4)


def test_a_solvers_steps_and_a_restored_snapshot(device, tmp_path, made):
    solver, net = solver_of(tmp_path, device), warmed(device)
    net.share_with(solver.net)
    solver.step()
    snapshot = solver.snapshot(tmp_path / "early")
    for _ in range(2):
        assert_evaluates(solver, net)
        solver.step()
    assert_evaluates(solver, net)
    solver.restore(snapshot)
    assert_evaluates(solver, net)
    made.clear()
    net.forward(data=X)
    assert not made
