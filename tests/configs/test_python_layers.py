"""The examples of configs/python-layers."""

import re
from pathlib import Path

import numpy as np
import pytest

import grouphead
from tests.backends.cuda.test_nvrtc import compile_for
from tests.configs.test_shipped_jobs import accuracy_of
from tests.nets import assert_close, inputs, layer, random
from tests.training.jobs import assert_same_weights, train, weights_of, write_job

FOLDER = Path(__file__).parents[2] / "configs" / "python-layers"
JOBS = sorted(path.name for path in FOLDER.glob("*.yaml"))

X, LABELS = 3 * random(5, 60), np.array([0, 59, 7, 7, 2])


def example(module, **settings):
    name = module.title().replace("_", "")
    return layer(module, "Python", module=module, layer=name, **settings)


def focal_loss(_):
    p = (np.exp(X) / np.exp(X).sum(axis=1, keepdims=True))[range(5), LABELS]
    return np.mean(-((1 - p) ** 1.5) * np.log(p))


EXAMPLES = {
    "focal_loss": ({"param_str": "1.5", "bottom": ["x", "label"], "loss_weight": 3}, focal_loss),
    "layer_norm": ({}, lambda _: (X - X.mean(1, keepdims=True)) / X.std(1, keepdims=True)),
    "mish": ({}, lambda _: X * (1 - 2 / (1 + (1 + np.exp(X)) ** 2))),
    "linear": ({"param_str": "7"}, lambda net: X @ net.params["linear"][0].data),
}


def net_around(module, device):
    layers = [inputs(x=X.shape, label=LABELS.shape), example(module, **EXAMPLES[module][0])]
    spec = {"layers": layers, "python_path": str(FOLDER)}
    return grouphead.Net(spec, device=device, force_backward=True)


@pytest.mark.parametrize("module", EXAMPLES)
def test_a_layer_computes_its_formula_and_its_gradient(module, device):
    (settings, formula), net = EXAMPLES[module], net_around(module, device)
    assert_close(net.forward(x=X, label=LABELS)[module], formula(net))
    bottoms = [X[:3, :4] / 3, LABELS[:3] % 4] if "bottom" in settings else [X[:3, :4] / 3]
    options = {key: value for key, value in settings.items() if key != "bottom"}
    grouphead.check_gradients(type(net.layer(module)), bottoms, device=device, **options)


@pytest.mark.parametrize("module", ["layer_norm", "linear", "mish"])
def test_a_gpu_example_copies_nothing_and_takes_a_bottom_of_no_rows(module, cuda_device):
    net = net_around(module, cuda_device)
    built = vars(net.host_copies[module]).copy()
    for rows in (5, 0):
        net.clear_param_diffs()
        top = net.forward(x=X[:rows])[module]
        assert net.backward({module: np.ones_like(top)})["x"].shape == (rows, 60)
    assert vars(net.host_copies[module]) == built
    assert not any(blob.diff.any() for blob in net.params.get(module, []))


@pytest.mark.nvidia
def test_the_kernels_compile_with_nvrtc_and_take_a_count_and_pointers():
    ptx, report = compile_for("sm_80", (FOLDER / "mish.cu").read_text())
    assert "warning" not in report
    for name, pointers in (("forward", 2), ("backward", 3)):
        types = re.findall(rf"\.param \.(\w+)[^,\n]* mish_{name}_param_\d", ptx)
        assert types == ["u32", *["u64"] * pointers]


@pytest.mark.parametrize("job", JOBS)
@pytest.mark.slow
def test_a_job_takes_the_same_steps_on_a_gpu_and_on_the_cpu(job, cuda_device):
    on_cpu, on_gpu = (grouphead.Solver(FOLDER / job, device=d) for d in ("cpu", cuda_device))
    start = weights_of(on_cpu.net)
    assert on_gpu.step(2) == pytest.approx(on_cpu.step(2), rel=1e-4)
    end = weights_of(on_cpu.net)
    assert all(np.abs(end[key] - start[key]).max() > 3e-4 for key in end)
    assert_same_weights(weights_of(on_gpu.net), end, 1e-5)


def test_the_data_layer_changes_size_and_tests_on_every_image_once():
    solver, sizes = grouphead.Solver(FOLDER / "varying-size.yaml", device="cpu"), set()
    labels = []
    for _ in range(4):
        solver.step()
        sizes.add(solver.net.blobs["data"].shape)
    assert len(sizes) > 2
    data_layer = solver.test_net.layer("digits")
    load = data_layer.forward
    data_layer.forward = lambda bottom, top: (load(bottom, top), labels.extend(top[1].data))
    solver.evaluate()
    assert labels == np.load(FOLDER.parent / "digits/data/test.npz")["label"].tolist()


@pytest.mark.slow
@pytest.mark.parametrize("job", JOBS)
def test_a_job_learns_on_two_workers(job, tmp_path):
    assert accuracy_of(FOLDER / job, tmp_path, "--workers", 2) >= 0.94


@pytest.mark.gpu
@pytest.mark.parametrize("job", JOBS)
def test_a_job_learns_on_a_gpu(job, tmp_path):
    env = {"CUDA_VISIBLE_DEVICES": None}
    assert accuracy_of(FOLDER / job, tmp_path, "--device", "cuda", env=env) >= 0.94


@pytest.mark.slow
def test_all_kinds_mix_in_one_net_on_two_gpus(two_gpus, tmp_path):
    layers = [
        example("linear", param_str="6"),
        example("layer_norm"),
        example("mish"),
        layer("scores", "InnerProduct", num_output=3),
        example("focal_loss", bottom=["scores", "label"], loss_weight=0.5),
    ]
    job = write_job(tmp_path, net={"layers": layers, "python_path": str(FOLDER)})
    alone = grouphead.Solver(job, device="reference")
    alone.solve()
    weights = train(job, "out", "--gpus", two_gpus.gpus, env=two_gpus.env)
    assert_same_weights(weights, weights_of(alone.net))
