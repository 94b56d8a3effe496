"""`grouphead caffe train`, through the real command."""

import re
import signal

import numpy as np
import pytest
import safetensors.numpy

from grouphead import Solver
from grouphead.formats.weights import read_weights
from grouphead_service.cli.main import main
from tests.commands import finish, run_grouphead, start_grouphead
from tests.recorded import CASES, arrays, assert_agrees
from tests.training.caffe_files import TEST, TRAIN, scored, write_project
from tests.training.jobs import assert_same_weights, weights_of

GLOG_LINE = re.compile(r"^I\d{4} \d\d:\d\d:\d\d\.\d{6} +\d+ \w+\.cpp:\d+\] (.*)$", re.MULTILINE)
NUMBER = re.compile(r"(?<== )[\d.e+-]+")


def messages(stderr):
    return GLOG_LINE.findall(stderr)


def caffe_train(solver, *flags, env=None):
    done = run_grouphead("caffe", "train", "-solver", solver, *flags, cwd=solver.parent, env=env)
    assert done.returncode == 0, done.stderr
    return done


def wait_for(words, process):
    assert any(words in line for line in iter(process.stderr.readline, ""))


def snapshot_weights(path):
    return {f"{name}/{i}": w for name, ws in read_weights(path).items() for i, w in enumerate(ws)}


@pytest.mark.slow
def test_it_reaches_caffes_recorded_weights(tmp_path):
    case = CASES / "solve" / "iter_size_clip"
    flags = f"--solver={case / 'solver.prototxt'}", f"-weights={case / 'weights.caffemodel'}"
    done = run_grouphead("caffe", "train", *flags, "-out", tmp_path, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert "Global batch: 16 (batch_size 8 x iter_size 2 x 1 device(s))" in messages(done.stderr)
    assert "loaded: conv, fc1, fc2" in messages(done.stderr)
    got = safetensors.numpy.load_file(tmp_path / "weights.safetensors")
    recorded = arrays(case / "expected.npz")
    assert_agrees(got, {k[6:]: v for k, v in recorded.items() if k.startswith("param/")})


@pytest.mark.slow
def test_its_log_is_caffes_and_its_snapshot_resumes(tmp_path):
    fields = {"test_iter": 1, "test_interval": 4, "display": 2, "max_iter": 4, "snapshot": 3}
    fields |= {"lr_policy": '"multistep"', "gamma": 0.5, "stepvalue": 2, "solver_mode": "GPU"}
    solver = write_project(tmp_path, snapshot_prefix='"s"', test_compute_loss="true", **fields)
    done = caffe_train(solver, "-log_dir", "logs")
    assert "note: the solver asks for GPU 0, which this machine does not have" in done.stderr
    lines = messages(done.stderr)
    assert lines == messages((tmp_path / "logs" / "caffe.INFO").read_text())
    lines = lines[lines.index("Solving small") :]

    tested = ["Test loss: N", "    Test net output #0: accuracy = N"]
    tested += ["    Test net output #1: loss = N (* 1 = N loss)"]

    def shown(step):
        yield f"Iteration {step} (N iter/s, Ns/2 iters), loss = N"
        yield "    Train net output #0: loss = N (* 1 = N loss)"

    def saved(step):
        yield f"Snapshotting to binary proto file {tmp_path}/s_iter_{step}.caffemodel"
        yield f"Snapshotting solver state to binary proto file {tmp_path}/s_iter_{step}.solverstate"

    figures = re.compile(r"(?:(?<== )|(?<=loss: )|(?<=\()|(?<=iter/s, ))[\d.][\d.e+-]*")
    assert [figures.sub("N", line) for line in lines] == [
        *("Solving small", "Learning Rate Policy: multistep"),
        *("Iteration 0, Testing net (#0)", *tested, *shown(0), "Iteration 0, lr = N"),
        *(*shown(2), "MultiStep Status: Iteration 2, step = N", "Iteration 2, lr = N"),
        *(*saved(3), *saved(4), "Iteration 4, loss = N"),
        *("Iteration 4, Testing net (#0)", *tested, "Optimization Done."),
    ]

    def values(pattern):
        return [float(NUMBER.search(line)[0]) for line in lines if re.search(pattern, line)]

    start = weights_of(Solver(solver, device="cpu").net)
    end = snapshot_weights(tmp_path / "s_iter_4.caffemodel")
    assert values("lr =") == [0.1, 0.05]
    assert values("^Iteration [04].*loss =") == pytest.approx(
        [scored(start, TRAIN, range(4))["loss"], scored(end, TRAIN, range(16, 20))["loss"]], 1e-4
    )
    assert values("Test net output") == pytest.approx(
        [
            scored(weights, TEST, rows)[name]
            for weights, rows in [(start, range(3)), (end, range(3, 6))]
            for name in ("accuracy", "loss")
        ],
        1e-4,
    )

    (tmp_path / "s_iter_4.caffemodel").unlink()
    resumed = messages(caffe_train(solver, "-snapshot", "s_iter_3.solverstate").stderr)
    np.testing.assert_equal(snapshot_weights(tmp_path / "s_iter_4.caffemodel"), end)
    assert resumed[-7:] == [lines[-7], *lines[-6:]]


@pytest.mark.slow
def test_each_gpu_adds_a_batch_as_iter_size_does(tmp_path, emulated_gpus):
    fields = {"test_iter": 3, "test_interval": 6, "test_initialization": "false"}
    twin = Solver(write_project(tmp_path / "twin", iter_size=2, **fields), device="reference")
    twin.solve()
    done = caffe_train(write_project(tmp_path, **fields), "-gpu", "all", env=emulated_gpus(2).env)
    assert "Using GPUs 0, 1" in messages(done.stderr)
    weights = snapshot_weights(tmp_path / "solver_iter_6.caffemodel")
    assert_same_weights(weights, weights_of(twin.net))
    loss = re.search(r"Test net output #1: loss = (\S+)", done.stderr)[1]
    assert float(loss) == pytest.approx(twin.test_results["loss"], 1e-4)


@pytest.mark.parametrize(
    ("flags", "snapshots", "stops"),
    [
        ((), signal.SIGHUP, signal.SIGINT),
        pytest.param(
            ("-sigint_effect", "snapshot", "--sighup_effect=stop"),
            signal.SIGINT,
            signal.SIGHUP,
            marks=pytest.mark.slow,
        ),
    ],
)
@pytest.mark.slow
def test_one_signal_takes_a_snapshot_and_the_other_stops(flags, snapshots, stops, tmp_path):
    solver = write_project(tmp_path, max_iter=10**9, base_lr=0.001, display=200)
    with start_grouphead("caffe", "train", "-solver", solver, *flags, cwd=tmp_path) as process:
        wait_for("Iteration 0", process)
        process.send_signal(snapshots)
        wait_for("Snapshotting solver state", process)
        wait_for("lr = ", process)
        process.send_signal(stops)
        wait_for("Optimization stopped early.", process)
        assert finish(process).returncode == 6
    assert len(list(tmp_path.glob("solver_iter_*.solverstate"))) == 2


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "caffe train needs -solver"),
        ("-solver solver.prototxt -gpu 0", "-gpu asks for a GPU, but none is visible"),
        ("-solver solver.prototxt -weights a -snapshot b", "give only one"),
        ("-solver solver.prototxt -snapshot train.h5", "is not a solverstate"),
        ("-solver solver.prototxt -weights gone", '"gone" does not exist'),
        ("-solver net.prototxt", "this is a net, where a solver was expected"),
    ],
)
def test_bad_input_is_refused_and_leaves_no_folder(flags, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(write_project(tmp_path).parent)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert main(["caffe", "train", *flags.split()]) == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "runs").exists()


@pytest.mark.slow
def test_two_gpus_take_a_snapshot_together_and_stop_in_an_endless_test(tmp_path, emulated_gpus):
    fields = {"test_iter": 10**9, "test_interval": 300, "test_initialization": "false"}
    solver = write_project(tmp_path, max_iter=10**9, display=1, **fields)
    flags, env = ("-solver", solver, "-gpu", "0,1", "-out", "out"), emulated_gpus(2).env
    with start_grouphead("caffe", "train", *flags, cwd=tmp_path, env=env) as process:
        wait_for("Iteration 0", process)
        process.send_signal(signal.SIGHUP)
        wait_for("Testing net", process)
        process.send_signal(signal.SIGINT)
        wait_for("Test interrupted.", process)
        assert finish(process).returncode == 6
    assert (tmp_path / "solver_iter_300.solverstate").exists()
