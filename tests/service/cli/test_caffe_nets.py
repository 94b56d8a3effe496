"""`grouphead caffe test`, `time` and `device_query`."""

import re

import pytest

from grouphead import Solver
from grouphead_service.cli.main import main
from tests.commands import run_grouphead
from tests.recorded import CASES
from tests.service.cli.test_caffe_train import NUMBER, messages
from tests.training.caffe_files import NET, TEST, scored, write_project
from tests.training.jobs import weights_of


@pytest.fixture
def weights(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    net = Solver(write_project(tmp_path), device="cpu").net
    net.save("w.caffemodel")
    return weights_of(net)


def test_test_prints_each_batch_and_the_means(weights, capsys):
    flags = "-model", "net.prototxt", "-weights", "w.caffemodel", "--iterations=2"
    assert main(["caffe", "test", *flags, "-solver", "s"]) == 0
    stderr = capsys.readouterr().err
    assert "-solver has no effect on caffe test" in stderr
    lines = messages(stderr)
    lines = lines[lines.index("Running for 2 iterations.") + 1 :]
    first, second, both = (scored(weights, TEST, r) for r in (range(3), range(3, 6), range(6)))
    want = {f"Batch {i}, {k} =": v for i, s in enumerate((first, second)) for k, v in s.items()}
    want |= {"Loss:": both["loss"], "accuracy =": both["accuracy"], "loss =": both["loss"]}
    got = dict(re.match(r"(.*?[=:]) (\S+)", line).groups() for line in lines)
    assert {key: float(value) for key, value in got.items()} == pytest.approx(want, 1e-4)
    assert NUMBER.sub("N", lines[-1]) == "loss = N (* 1 = N loss)"


def test_a_stage_selects_layers_and_an_output_of_many_numbers_has_a_line_for_each(
    weights, tmp_path, capsys
):
    extra = 'layer { name: "p" type: "Softmax" bottom: "scores" top: "p" include { stage: "a" } }'
    (tmp_path / "net.prototxt").write_text(NET + extra)
    flags = "-model net.prototxt -weights w.caffemodel -iterations 3 -stage a,b"
    assert main(["caffe", "test", *flags.split()]) == 0
    stderr = capsys.readouterr().err
    assert re.findall(r'no layer names the stage "(.)"', stderr) == ["b"]
    means = [float(line[4:]) for line in messages(stderr) if line[:4] == "p = "]
    assert (len(means), sum(means)) == (9, pytest.approx(3, 1e-4))


@pytest.mark.parametrize(
    ("flags", "layers"),
    [
        (["-model", "net.prototxt"], "data hidden tanh scores loss"),
        (["-model", "net.prototxt", "-phase", "TEST"], "data hidden tanh scores loss accuracy"),
        (["-model", str(CASES / "backward" / "softmax" / "net.prototxt")], None),
    ],
)
def test_time_lists_every_layer_both_ways(flags, layers, weights, capsys):
    assert main(["caffe", "time", *flags, "-iterations", "2"]) == 0
    lines = messages(capsys.readouterr().err)
    rows = [re.fullmatch(r" *(\S+)\t(\w+): \S+ ms\.", line) for line in lines if "\t" in line]
    names = layers.split() if layers else [row[1] for row in rows[::2]]
    assert [row.groups() for row in rows] == [
        (n, w) for n in names for w in ("forward", "backward")
    ]
    assert [line.partition(":")[0] for line in lines[-5:]] == [
        *("Average Forward pass", "Average Backward pass", "Average Forward-Backward"),
        *("Total Time", "*** Benchmark ends ***"),
    ]


@pytest.mark.slow
def test_a_net_runs_on_the_gpu_that_is_named_and_on_no_other(weights, emulated_gpus):
    machine = emulated_gpus(2)
    flags = "-model", "net.prototxt", "-weights", "w.caffemodel", "-iterations", 1, "-gpu", 1
    for action, line in ("test", "Loss: "), ("time", "Average Forward pass: "):
        done = run_grouphead("caffe", action, *flags, env=machine.env)
        assert line in done.stderr
    assert [sorted(cards) for cards in machine.touched().values()] == [[1], [1]]


def test_device_query_describes_the_gpus_and_refuses_an_absent_one(emulated_gpus):
    env = emulated_gpus(2).env
    lines = messages(run_grouphead("caffe", "device_query", "-gpu", 1, env=env).stderr)
    assert lines[:3] == [
        "Querying GPUs 1",
        f"{'Device id:':31}1",
        f"{'Major revision number:':31}9",
    ]
    done = run_grouphead("caffe", "device_query", "-gpu", "0,2", env=env)
    assert (done.returncode, done.stderr) == (
        2,
        "error: -gpu: there is no GPU 2; the ids are 0, 1\n",
    )


def test_device_query_says_so_where_there_is_no_gpu(monkeypatch, capsys):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert main(["caffe", "device_query"]) == 0
    assert "There is no GPU to query" in capsys.readouterr().err
