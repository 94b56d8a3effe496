"""`caffe.SGDSolver` and its kin, as scripts use them."""

import re

import h5py
import numpy as np
import pytest
from PIL import Image

from grouphead import InputError, TrainingError
from grouphead import pycaffe as caffe
from grouphead.pycaffe.coord_map import crop
from grouphead.pycaffe.proto import caffe_pb2
from tests.nets import assert_close, random
from tests.pycaffe.scripts import L, affine, dense, net_of, run_script, spec_with_inputs, write
from tests.recorded import CASES, arrays, assert_agrees
from tests.training.jobs import weights_of

X, Y = random(4, 3), random(4, 1, seed=1)


def solver_file(spec, **fields):
    settings = {"base_lr": 0.1, "lr_policy": "fixed", "max_iter": 4} | fields
    net = write("train.prototxt", spec.to_proto())
    return write("solver.prototxt", caffe_pb2.SolverParameter(net=net, **settings))


def regression(n=None):
    n = n or spec_with_inputs(data=X.shape, label=Y.shape)
    n.fc = dense(n.data, 1)
    n.loss = L.EuclideanLoss(n.fc, n.label)
    return n


def fed(solver):
    for net in (solver.net, *solver.test_nets):
        net.blobs["data"].data[...], net.blobs["label"].data[...] = X, Y
    return solver


def bias_gradient(net):
    return (affine(net, "fc", X) - Y).mean(axis=0)


def recorded(case):
    folder = CASES / "solve" / case
    solver = caffe.get_solver(str(folder / "solver.prototxt"))
    solver.net.copy_from(str(folder / "weights.caffemodel"))
    for name, values in arrays(folder / "input.npz").items():
        solver.net.blobs[name].data[...] = values
    want = arrays(folder / "expected.npz")
    return solver, {key[6:]: want[key] for key in want if key.startswith("param/")}


@pytest.mark.parametrize("rule", ["SGD", "Nesterov", "AdaGrad", "RMSProp", "AdaDelta", "Adam"])
def test_each_rule_ends_at_caffes_weights(rule):
    solver, want = recorded(rule.lower())
    assert type(solver) is getattr(caffe, f"{rule}Solver")
    solver.step(10)
    assert_agrees(weights_of(solver.net), want)


@pytest.mark.parametrize("case", ["batchnorm", "lr_step", "adam"])
def test_steps_made_by_hand_end_at_caffes_weights(case, mode):
    solver, want = recorded(case)
    assert solver.net.device == mode
    while solver.iter < solver.param.max_iter:
        solver.net.forward()
        solver.net.clear_param_diffs()
        solver.net.backward()
        solver.apply_update()
    assert_agrees(weights_of(solver.net), want)


def test_the_class_and_not_the_file_chooses_the_rule(caplog):
    solver = fed(caffe.SGDSolver(solver_file(regression(), type="Adam")))
    want = solver.net.params["fc"][1].data - 0.1 * bias_gradient(solver.net)
    solver.step(1)
    assert_close(solver.net.params["fc"][1].data, want)
    assert "the type is Adam, but SGDSolver trains with SGD" in caplog.text


def test_the_mode_and_not_the_file_chooses_the_device(emulator):
    assert caffe.get_solver(solver_file(regression(), solver_mode="GPU")).net.device == "cpu"


def test_the_files_seed_comes_before_the_scripts():
    def first_weight(script_seed, **fields):
        caffe.set_random_seed(script_seed)
        return caffe.SGDSolver(solver_file(regression(), **fields)).net.params["fc"][1].data[0]

    assert first_weight(1) == first_weight(1) != first_weight(2)
    assert first_weight(1, random_seed=0) == first_weight(2, random_seed=0)


def test_a_script_changes_the_rate_as_it_goes(mode):
    solver = fed(caffe.SGDSolver(solver_file(regression(), lr_policy="exp", gamma=0.5)))
    solver.step(1)
    solver.param.base_lr *= 4
    assert solver.lr == pytest.approx(0.2)
    bias = solver.net.params["fc"][1].data
    want = bias - 0.2 * bias_gradient(solver.net)
    solver.step(1)
    assert_close(bias, want)


def test_callbacks_feed_the_net_and_change_its_gradients(mode):
    solver = caffe.SGDSolver(solver_file(regression()))
    bias, bias_diff = (getattr(solver.net.params["fc"][1], part) for part in ("data", "diff"))
    solver.add_callback(lambda: fed(solver), lambda: np.multiply(bias_diff, -3, out=bias_diff))
    for _ in range(2):
        want = bias + 0.3 * bias_gradient(solver.net)
        solver.step(1)
        assert_close(bias, want)


def test_an_input_that_a_layer_overwrites_is_filled_by_its_name(mode):
    n = spec_with_inputs(data=X.shape, label=Y.shape)
    n.squash = L.TanH(n.data, in_place=True)
    n.fc = dense(n.squash, 1)
    n.loss = L.EuclideanLoss(n.fc, n.label)
    solver = fed(caffe.SGDSolver(solver_file(n)))
    want = affine(solver.net, "fc", np.tanh(X))
    solver.step(1)
    assert_close(solver.net.blobs["fc"].data, want)


def test_a_gradient_that_is_not_finite_changes_no_weight():
    solver = fed(caffe.SGDSolver(solver_file(regression())))
    weights, before = solver.net.params["fc"][0], weights_of(solver.net)
    weights.diff[...] = np.nan
    with pytest.raises(TrainingError):
        solver.apply_update()
    assert solver.iter == 0
    assert np.array_equal(weights.data, before["fc/0"])


def test_a_snapshot_resumes_and_serves_a_deployed_net():
    file = solver_file(regression(), momentum=0.9, snapshot_prefix="model")
    first, second, deployed = (*(fed(caffe.SGDSolver(file)) for _ in "12"), net_of(regression()))
    first.share_weights(deployed)
    first.step(2)
    first.snapshot()
    first.step(2)
    second.solve("model_iter_2.solverstate")
    final = caffe.Net("train.prototxt", "model_iter_4.caffemodel", caffe.TEST)
    assert second.iter == 4
    assert_close(affine(final, "fc", X), deployed.forward(["fc"], data=X, label=Y)["fc"])


def test_memory_data_steps_through_the_arrays_that_it_is_given(mode):
    n = caffe.NetSpec()
    n.data, n.label = L.MemoryData(batch_size=2, channels=3, height=1, width=1, ntop=2)
    solver = caffe.SGDSolver(solver_file(regression(n)))
    for sign in (1, -1):
        solver.net.set_input_arrays(X[..., None, None], sign * Y[:, 0])
        for rows in ([0, 1], [2, 3], [0, 1]):
            want = ((affine(solver.net, "fc", X[rows]) - sign * Y[rows]) ** 2).sum() / 4
            solver.step(1)
            assert_close(solver.net.blobs["loss"].data, want)


def test_a_test_net_reads_on_only_when_its_data_layer_runs():
    with h5py.File("data.h5", "w") as file:
        file["data"], file["label"] = X, Y
    n = caffe.NetSpec()
    n.data, n.label = L.HDF5Data(source=write("list.txt", "data.h5"), batch_size=2, ntop=2)
    solver = caffe.get_solver(solver_file(regression(n), test_iter=[2], test_interval=9))
    (test_net,) = solver.test_nets
    for rows in ([0, 1], [2, 3], [0, 1]):
        test_net.forward()
        solver.net.params["fc"][1].data[...] += 1
        test_net.forward(start="fc")
        assert_close(test_net.blobs["fc"].data, affine(solver.net, "fc", X[rows]))


SEGMENTATION_LAYER = """
    import random
    import caffe
    import numpy as np
    from PIL import Image

    class Pairs(caffe.Layer):
        def setup(self, bottom, top):
            self.names = eval(self.param_str)["names"]
            self.idx = 0

        def reshape(self, bottom, top):
            self.label = np.array(Image.open(self.names[self.idx]))[np.newaxis] // 255
            top[0].reshape(1, *self.label.shape)
            top[1].reshape(1, *self.label.shape)

        def forward(self, bottom, top):
            top[0].data[...] = 2.0 * self.label - 1
            top[1].data[...] = self.label
            self.idx = random.randint(0, len(self.names) - 1)

        def backward(self, top, propagate_down, bottom):
            pass
"""


def test_a_fully_convolutional_net_learns_from_images_of_several_sizes(mode):
    write("pairs.py", SEGMENTATION_LAYER)
    names = ["8.png", "12.png"]
    for name, height in zip(names, (8, 12), strict=True):
        halves = np.arange(height).repeat(10).reshape(height, 10) < height // 2
        Image.fromarray(np.uint8(255) * halves).save(name)
    n = caffe.NetSpec()
    n.data, n.label = L.Python(
        module="pairs", layer="Pairs", param_str=str({"names": names}), ntop=2
    )
    n.conv = L.Convolution(n.data, num_output=2, kernel_size=2, stride=2, pad=2)
    upsampling = {"num_output": 2, "kernel_size": 4, "stride": 2, "bias_term": False}
    n.up = L.Deconvolution(n.conv, convolution_param=upsampling, param=[{"lr_mult": 0}])
    n.score = crop(n.up, n.data)
    n.loss = L.SoftmaxWithLoss(n.score, n.label)
    solver = caffe.SGDSolver(solver_file(n, iter_size=2, test_iter=[1], test_interval=99))
    kernel = np.outer([1, 3, 3, 1], [1, 3, 3, 1]) / 16
    solver.net.params["up"][0].data[range(2), range(2), :, :] = kernel
    solver.step(3)
    (test_net,), heights = solver.test_nets, set()
    test_net.share_with(solver.net)
    for _ in range(8):
        test_net.forward()
        labels = test_net.blobs["label"].data[0, 0]
        assert np.array_equal(test_net.blobs["score"].data[0].argmax(0), labels)
        heights.add(len(labels))
    assert heights == {8, 12}
    assert_close(solver.net.params["up"][0].data[1, 1], kernel)


@pytest.mark.parametrize(("level", "is_shown"), [("0", True), ("2", False)])
@pytest.mark.slow
def test_a_script_sees_caffes_log_unless_it_quietens_glog(level, is_shown):
    solver_file(regression(), display=1)
    script = f"""
        import os, sys
        os.environ["GLOG_minloglevel"] = "{level}"
        sys.stderr = sys.stdout
        from grouphead import pycaffe as caffe
        caffe.SGDSolver("solver.prototxt").step(1)
    """
    assert ("Iteration 0, lr = 0.1" in " ".join(run_script(script))) == is_shown


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda s: s.net.set_input_arrays(X, Y), "no MemoryData layer"),
        (lambda s: setattr(s.param, "base_lr", -1), "from 0 up"),
        (lambda s: setattr(s.param, "max_iter", 9), "max_iter cannot change"),
        (lambda s: setattr(s.param, "momentum", "high"), "momentum"),
        (lambda s: (s.net.params["fc"][1].reshape(5), s.snapshot()), "was resized"),
    ],
)
def test_misuse_names_the_fix(call, cause):
    solver = caffe.SGDSolver(solver_file(regression(), test_iter=[1], test_interval=9))
    with pytest.raises((InputError, AttributeError), match=cause):
        call(solver)


def normalised(**options):
    n = spec_with_inputs(data=X.shape, label=Y.shape)
    n.bn = L.BatchNorm(n.data, moving_average_fraction=0.5, **options)
    n.fc = dense(n.bn, 1)
    n.loss = L.EuclideanLoss(n.fc, n.label)
    return n


def test_every_forward_pass_moves_the_statistics_whoever_makes_it(mode):
    tests = {"test_iter": [1], "test_interval": 9}
    solver = fed(caffe.SGDSolver(solver_file(normalised(use_global_stats=False), **tests)))
    means, _, count = solver.net.params["bn"]
    solver.net.forward()
    solver.net.backward()
    assert count.data[0] == 1
    assert not means.diff.any()
    solver.step(1)  # The test net's pass, and then the step's.
    assert count.data[0] == 1.75
    assert_close(means.data, 1.75 * X.mean(axis=0))


def test_a_step_that_is_not_finite_leaves_the_statistics(mode):
    solver = fed(caffe.SGDSolver(solver_file(normalised())))
    solver.step(1)
    solver.net.blobs["data"].data[0] = np.nan
    with pytest.raises(TrainingError, match='layer "data"'):
        solver.step(1)
    assert_close(solver.net.params["bn"][0].data, X.mean(axis=0))


@pytest.mark.parametrize("width", [3, 40_000])
def test_after_a_step_a_diff_holds_the_update(mode, width):
    n = regression(spec_with_inputs(data=(4, width), label=Y.shape))
    solver = caffe.SGDSolver(solver_file(n, momentum=0.5, weight_decay=0.1, iter_size=2))
    solver.net.blobs["label"].data[...] = Y
    weights = solver.net.params["fc"][0]
    first, diff = weights.data.copy(), weights.diff
    solver.step(2)
    assert_close(diff, 0.5 * 0.01 * first + 0.01 * 0.99 * first)


def test_a_net_with_no_loss_learns_from_the_scripts_gradient(caplog):
    n = spec_with_inputs(data=X.shape)
    n.fc = dense(n.data, 1)
    file = solver_file(n, display=1)
    write("train.prototxt", f"force_backward: true\n{n.to_proto()}")
    solver = caffe.SGDSolver(file)
    assert "learns only from diffs that the script sets" in caplog.text
    want = solver.net.params["fc"][1].data - 0.1 * Y.sum()
    solver.net.blobs["fc"].diff[...] = Y
    solver.step(1)
    assert_close(solver.net.params["fc"][1].data, want)


def test_the_logged_loss_has_the_weight_that_the_script_gives_it(caplog):
    solver = fed(caffe.SGDSolver(solver_file(regression(), display=1, average_loss=5)))
    caplog.set_level("INFO", "grouphead")
    for weight in (1, 3):
        want = weight * ((affine(solver.net, "fc", X) - Y) ** 2).sum() / 8
        solver.net.blobs["loss"].diff[...] = weight
        solver.step(1)
        assert float(re.findall(r"iters\), loss = (\S+)", caplog.text)[-1]) == pytest.approx(
            want, rel=1e-4
        )


def test_steps_and_passes_read_on_from_each_other_and_a_restore_goes_back():
    with h5py.File("data.h5", "w") as file:
        file["data"], file["label"] = random(9, 3), np.arange(9.0)[:, None]
    n = caffe.NetSpec()
    n.data, n.label = L.HDF5Data(source=write("list.txt", "data.h5"), batch_size=1, ntop=2)
    solver = caffe.SGDSolver(solver_file(regression(n), iter_size=2, snapshot_prefix="model"))
    rows = []
    solver.net.after_backward(lambda at: at or rows.append(solver.net.blobs["label"].data.item()))
    solver.step(1)
    solver.snapshot()
    assert solver.net.forward(["label"])["label"] == 2
    solver.step(1)
    solver.restore("model_iter_1.solverstate")
    solver.step(1)
    assert rows == [0, 1, 3, 4, 2, 3]


def test_two_solvers_train_one_set_of_weights(mode):
    file = solver_file(regression(), snapshot_prefix="model")
    first, second = (fed(caffe.SGDSolver(file)) for _ in "12")
    second.net.share_with(first.net)
    for solver in (second, first, second):
        want = first.net.params["fc"][1].data - 0.1 * bias_gradient(first.net)
        solver.step(1)
        assert_close(first.net.params["fc"][1].data, want)
    second.snapshot()
    saved = caffe.Net("train.prototxt", "model_iter_2.caffemodel", caffe.TEST)
    assert_close(saved.params["fc"][1].data, want)


def test_backward_needs_no_forward_where_it_reads_only_blobs(mode):
    n = spec_with_inputs(data=X.shape, label=Y.shape)
    net = fed(caffe.SGDSolver(solver_file(regression(n)))).net
    net.blobs["fc"].diff[...] = Y
    net.backward(start="fc", end="fc")
    assert_close(net.params["fc"][0].diff, Y.T @ X)


def test_a_script_changes_the_decay_and_the_clipping_as_it_goes(mode):
    solver = fed(caffe.SGDSolver(solver_file(regression(), iter_size=2)))
    weights, bias = solver.net.params["fc"]
    solver.param.weight_decay = np.float32(0.5)
    want = 0.1 * (bias_gradient(solver.net) + 0.5 * bias.data)
    solver.step(1)
    assert_close(bias.diff, want)
    solver.param.weight_decay, solver.param.clip_gradients = 0, 0.01
    solver.step(1)
    assert np.linalg.norm(np.append(weights.diff, bias.diff)) == pytest.approx(0.1 * 0.01 / 2)


def test_a_callback_draws_on_from_the_scripts_own_random_numbers():
    write("pairs.py", SEGMENTATION_LAYER)
    Image.new("L", (2, 2)).save("image.png")
    n = caffe.NetSpec()
    names = str({"names": ["image.png"]})
    n.data, n.label = L.Python(module="pairs", layer="Pairs", param_str=names, ntop=2)
    n.loss = L.EuclideanLoss(dense(n.data, 4), n.label)
    solver, drawn = caffe.SGDSolver(solver_file(n)), []
    solver.add_callback(*[lambda: drawn.append(np.random.random())] * 2)
    np.random.seed(3)
    solver.step(1)
    solver.step(2)
    assert [*drawn, np.random.random()] == np.random.RandomState(3).random(7).tolist()
