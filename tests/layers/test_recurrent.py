"""RNN and LSTM, beyond the two recorded cases."""

from dataclasses import replace

import numpy as np
import pytest

from grouphead.compiler.pipeline import Passes
from grouphead.ir.tensors import Tensor
from grouphead.layers.base import Operands
from grouphead.layers.recurrent import LSTM
from grouphead.spec.net import Phase
from tests.compiler.harness import ALL, results
from tests.compiler.test_pipeline import assert_same
from tests.compiler.test_templates import ON_A_CPU, count_compilations
from tests.layers.single import forward, net_of, randomize, run
from tests.nets import assert_close, inputs, layer, random
from tests.training import runs
from tests.training.jobs import write_job

_X, _STATIC = random(6, 2, 3), random(2, 5, seed=1)
_CONT = np.float32([[0, 0], [1, 1], [1, 1], [1, 0], [1, 1], [0, 1]])


def sigmoid(x):
    return 0.5 + 0.5 * np.tanh(x / 2)


def unit(c, drive, cont):
    i, f, o, g = np.split(drive, 4, axis=-1)
    c = cont[..., None] * sigmoid(f) * c + sigmoid(i) * np.tanh(g)
    return c, sigmoid(o) * np.tanh(c)


def test_lstm_with_a_static_input_and_exposed_states(device):
    h, c, cont = random(1, 2, 4, seed=2), random(1, 2, 4, seed=3), _CONT[1:]
    bottoms = (_X[1:], cont, _STATIC, h, c)
    options = {"num_output": 4, "expose_hidden": True, "tops": 3, "device": device}
    net = net_of("LSTM", *map(np.shape, bottoms), **options)
    w_x, bias, w_static, w_h = randomize(net)
    steps = []
    for x, goes_on in zip(_X[1:], cont, strict=True):
        drive = x @ w_x.T + bias + _STATIC @ w_static.T + (h * goes_on[:, None]) @ w_h.T
        c, h = unit(c, drive, goes_on)
        steps.append(h[0])
    for got, want in zip(run(net, *bottoms), (np.array(steps), h, c), strict=True):
        assert_close(got, want)


def test_rnn_with_a_static_input_and_an_exposed_state():
    h, cont = random(1, 2, 4, seed=2), _CONT[1:]
    bottoms = (_X[1:], cont, _STATIC, h)
    net = net_of("RNN", *map(np.shape, bottoms), num_output=4, expose_hidden=True, tops=2)
    w_x, bias, w_static, w_h, w_out, out_bias = randomize(net)
    steps = []
    for x, goes_on in zip(_X[1:], cont, strict=True):
        h = np.tanh(x @ w_x.T + bias + _STATIC @ w_static.T + (h * goes_on[:, None]) @ w_h.T)
        steps.append(np.tanh(h[0] @ w_out.T + out_bias))
    for got, want in zip(run(net, *bottoms), (np.array(steps), h), strict=True):
        assert_close(got, want)


def test_unit():
    bottoms = random(1, 2, 3), random(1, 2, 12, seed=1), np.float32([[0, 1]])
    for got, want in zip(forward("LSTMUnit", *bottoms, tops=2), unit(*bottoms), strict=True):
        assert_close(got, want)


@pytest.mark.parametrize("layer_type", ["RNN", "LSTM"])
def test_a_pass_goes_on_from_the_last(layer_type, device):
    net = net_of(layer_type, _X.shape, _CONT.shape, num_output=4, device=device)
    whole = run(net, _X, _CONT)
    pieces = [run(net, _X[piece], _CONT[piece]) for piece in np.split(np.arange(6), [1, 4])]
    assert_close(np.concatenate(pieces), whole)


def test_the_state_starts_as_zeros_and_moves_with_the_net():
    net = net_of("LSTM", _X.shape, _CONT.shape, num_output=4)
    first = run(net, _X[:2], np.ones((2, 2)))
    rest = run(net.to("cpu"), _X[2:], _CONT[2:])
    assert_close(np.concatenate([first, rest]), run(net, _X, _CONT))


@pytest.mark.parametrize("layer_type", ["RNN", "LSTM"])
def test_a_new_sequence_forgets_a_nan(layer_type):
    net = net_of(layer_type, _X.shape, _CONT.shape, num_output=4)
    clean = run(net, _X, _CONT)
    assert np.isnan(run(net, _X * np.nan, _CONT)).all()
    np.testing.assert_array_equal(run(net, _X, _CONT), clean)


@pytest.mark.parametrize("phase", Phase)
@pytest.mark.parametrize("layer_type", ["RNN", "LSTM"])
def test_the_passes_change_nothing_around_a_recurrence(layer_type, phase, backend):
    """The convolutions bring channels-last blobs, and the second round starts from a state."""
    options = {"kernel_size": 1, "num_output": 3}
    net = [
        inputs(data=(4, 3, 5), cont=(4, 3), static=(3, 2)),
        layer("before", "Convolution", bottom="data", **options),
        layer("first", layer_type, bottom=["before", "cont", "static"], num_output=19),
        layer("second", layer_type, bottom=["first", "cont"], num_output=2),
        layer("after", "Convolution", **options, loss_weight=int(phase is Phase.TRAIN)),
    ]
    passes = replace(ALL, constants=phase is Phase.TEST)
    assert_same(results(net, passes, backend, phase), results(net, Passes(), phase=phase), 1e-4)


@pytest.mark.parametrize("layer_type", ["RNN", "LSTM"])
def test_sequences_of_any_length_share_one_compilation(layer_type):
    it = layer("it", layer_type, bottom=["data", "cont"], num_output=8, loss_weight=1)
    shapes = [
        [(steps, streams, 5), (steps, streams)] for steps, streams in [(7, 3), (40, 6), (2, 2)]
    ]
    net = [inputs(data=(7, 3, 5), cont=(7, 3)), it]
    assert count_compilations(net, ON_A_CPU, shapes) == (1, 3)


def endless_job(folder, **fields):
    """No sequence ever starts, so every pass depends on the one before."""
    layers = [
        layer("lstm", "LSTM", bottom=["data", "cont"], num_output=3),
        layer("loss", "EuclideanLoss", bottom=["lstm", "target"]),
    ]
    steps = {"data": random(24, 2, 4), "cont": np.ones((24, 2)), "target": random(24, 2, 3, seed=1)}
    return write_job(folder, layers, steps, **fields)


def test_saving_memory_never_recomputes_from_a_newer_state(tmp_path):
    for memory in ("normal", "low"):
        runs.run(endless_job(tmp_path, memory=memory), tmp_path / memory)
    low, normal = (runs.final_weights(tmp_path / memory)["lstm"] for memory in ("low", "normal"))
    for got, want in zip(low, normal, strict=True):
        assert_close(got, want)


def test_a_resumed_job_goes_on_from_the_stored_state(tmp_path):
    job = endless_job(tmp_path)
    runs.run(job, tmp_path / "whole", "cpu")
    assert not runs.run(job, tmp_path / "parts", "cpu", 5)[1]
    assert runs.run(job, tmp_path / "parts", "cpu", resume=True)[1]
    np.testing.assert_equal(*(runs.final_weights(tmp_path / out) for out in ("parts", "whole")))


def test_a_longer_sequence_has_no_more_ops():
    def count(steps):
        it, shapes = LSTM(num_output=4), [(steps, 2, 3), (steps, 2)]

        def tensors(shapes):
            return [Tensor.new("blob", shape) for shape in shapes]

        blobs = {"bottom": shapes, "top": it.top_shapes(shapes, 1)}
        blobs["param"] = [each.shape for each in it.parameters(shapes)]
        io = Operands(
            phase=Phase.TRAIN,
            statistics=(),
            random_key=None,
            random_stream=0,
            state=Tensor.new("state", it.state_shape(shapes)),
            **{
                name + part: tensors(each) for name, each in blobs.items() for part in ("", "_diff")
            },
        )
        return len([*it.forward(io), *it.backward(io)])

    assert count(1000) == count(2)


def test_a_gpu_launches_one_product_and_one_kernel_for_each_step_and_direction(emulator):
    def launches(steps):
        net = net_of("LSTM", (steps, 2, 3), (steps, 2), num_output=4, device="cuda")
        emulator.launches.clear()
        net.forward()
        net.backward()
        return len(emulator.launches)

    emulator.dry = True
    assert launches(13) - launches(3) == 10 * 2 * 2
