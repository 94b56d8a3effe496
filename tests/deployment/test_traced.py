"""Traced layers, exported to ONNX, give in onnxruntime what the same code gives in NumPy."""

import json

import numpy as np
import pytest

import grouphead
from tests.deployment.models import declared, free_axes, run_onnx, write_net
from tests.nets import assert_close, random
from tests.spec.refusals import refusal
from tests.traced import test_functions
from tests.traced.harness import NUMPY, layer_of
from tests.traced.test_random_programs import bottoms_of, program, seeds


class Gate(grouphead.TracedLayer):
    def setup(self, x):
        self.gain = self.add_param((x.shape[1],), filler=1.0)

    def forward(self, x):
        return self.xp.tanh(x * self.gain[:, None, None]), x.sum(axis=1)


@pytest.fixture
def exported(tmp_path, monkeypatch):
    def export(function, *shapes, to="onnx"):
        monkeypatch.setitem(globals(), "Current", layer_of(function))
        inputs = {f"x{index}": shape for index, shape in enumerate(shapes)}
        layer = {"name": "y", "type": "Python", "module": __name__, "layer": "Current"}
        layers = declared([layer | {"bottom": [*inputs]}], **inputs)
        (tmp_path / "net.yaml").write_text(json.dumps(layers))
        return grouphead.export(tmp_path / "net.yaml", tmp_path / "net.onnx", to=to).files[0]

    return export


def assert_runs_like_numpy(path, function, *arrays):
    arrays = [np.float32(each).astype(float) for each in arrays]
    found = run_onnx(path, {f"x{index}": each for index, each in enumerate(arrays)})["y"]
    want = np.asarray(function(NUMPY, *(each.copy() for each in arrays)), float)
    assert found.shape == want.shape
    assert_close(found, want, 2e-5)


def assert_exports(exported, function, first, *others):
    path = exported(function, *map(np.shape, (first, *others)))
    assert_runs_like_numpy(path, function, first, *others)
    if free_axes(path)["x0"] and not others:
        # Some of the cases pick the second sample.
        for samples in (3, 7):
            assert_runs_like_numpy(path, function, np.resize(first, (samples, *first.shape[1:])))


@pytest.mark.parametrize("index", seeds(len(test_functions.CASES), quick=0))
def test_each_function_of_arrays(exported, index):
    assert_exports(exported, test_functions.CASES[index], random(2, 3, 4))


def test_each_function_of_elements(exported):
    def function(xp, x):
        results = [getattr(xp, name)(x) for name in test_functions.ANYWHERE]
        for name, (low, high) in test_functions.WITHIN.items():
            results.append(getattr(xp, name)(xp.sigmoid(x) * (high - low) + low))
        return xp.stack([xp.astype(each, xp.float32) for each in results], axis=1)

    assert_exports(exported, function, np.random.default_rng(0).uniform(-1.4, 1.4, (2, 9)))


def test_small_numbers_keep_their_digits(exported):
    x = np.float32([[0, 1e-12, -3e-7, 1e-3, 0.7, 30]])
    path = exported(lambda xp, x: xp.concat([xp.log1p(x), xp.expm1(x)], axis=1), x.shape)
    want = np.concatenate([np.log1p(x), np.expm1(x)], axis=1)
    np.testing.assert_allclose(run_onnx(path, {"x0": x})["y"], want, rtol=1e-6)


@pytest.mark.parametrize("seed", seeds(40, quick=3))
def test_random_programs(exported, seed):
    assert_exports(exported, program(seed), *bottoms_of(seed))


@pytest.mark.parametrize("declared_samples", [1, 4])
@pytest.mark.parametrize(
    "function",
    [
        lambda xp, x: xp.reshape(x, (len(x), -1))[:, 1::5],
        lambda xp, x: x - xp.mean(x, axis=0) * x.shape[0] ** -0.5,
        lambda xp, x: xp.softmax(x @ x.mT) @ xp.concat([x, x[..., :1]], axis=2),
        lambda xp, x: xp.reshape(x, (-1, 12)) @ xp.reshape(x, (-1, 12)).T + xp.eye(len(x)),
    ],
)
def test_the_batch_size_stays_free(exported, function, declared_samples):
    path = exported(function, (declared_samples, 3, 4))
    for samples in (1, 2, 5):
        assert_runs_like_numpy(path, function, random(samples, 3, 4))


@pytest.mark.parametrize(
    "function",
    [
        lambda xp, x: xp.stack([each * 2 for each in x]),
        lambda xp, x: x * 2 if len(x) > 1 else x,
        lambda xp, x: x * 2 if len(x) == 3 else x,
        lambda xp, x: x * (len(x) // 2),
        lambda xp, x: x / min(x.shape[0], 40),
        lambda xp, x: x * 2 if len(x) > 500 else x,
        lambda xp, x: x * np.log(len(x)),
    ],
)
@pytest.mark.slow
def test_a_layer_that_differs_with_the_batch_size_fixes_it(exported, function, caplog):
    path = exported(function, (3, 4))
    assert free_axes(path) == {"x0": []}
    assert 'layer "y" can be exported for one batch size only' in caplog.text
    assert_runs_like_numpy(path, function, random(3, 4))


def test_an_index_out_of_range_gives_nan(exported):
    path = exported(lambda xp, x, at: xp.take(x, at[0], axis=1), (1, 3), (1, 4))
    found = run_onnx(path, {"x0": [[5, 6, 7]], "x1": [[2, -1, 3, -4]]})["y"]
    np.testing.assert_array_equal(found, [[7, 7, np.nan, np.nan]])


def test_parameters_and_two_tops_between_other_layers(tmp_path):
    gate = {"type": "Python", "module": __name__, "layer": "Gate", "top": ["gated", "sum"]}
    layers = [{"name": "relu", "type": "ReLU"}, {"name": "gate", **gate}]
    files, net = write_net(tmp_path, declared(layers, data=(2, 3, 4, 5)))
    grouphead.export(**files, out=tmp_path / "net.onnx", to="onnx")
    x = random(6, 3, 4, 5)
    found, gain = run_onnx(tmp_path / "net.onnx", {"data": x}), net.params["gate"][0].data
    assert_close(found["gated"], np.tanh(x.clip(0) * gain[:, None, None]), 1e-6)
    assert_close(found["sum"], x.clip(0).sum(axis=1), 1e-6)


def test_what_cannot_be_exported_is_named(exported):
    noisy = refusal(exported, lambda xp, x: x + xp.random.uniform(size=x.shape), (2, 3))
    assert 'layer "y": it draws random numbers even in the test phase' in noisy
    for_caffe = refusal(exported, lambda xp, x: x, (2, 3), to="caffe")
    assert 'layer "y": it is a traced layer, which only ONNX can hold' in for_caffe
