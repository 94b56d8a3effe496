"""With no shard_size, a step's shards give what one pass over the whole batch would."""

import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import h5py
import numpy as np
import pytest

from grouphead import Solver, load_job
from grouphead.backends.selection import open_backend
from grouphead.comm.base import SingleCommunicator
from grouphead.runs.plan import plan_run
from grouphead.training.replica import Replica
from grouphead.training.step import Stepper
from tests.commands import run_grouphead
from tests.nets import assert_close, layer, random
from tests.training.batch_cases import (
    ARRAYS,
    CASES,
    IGNORED,
    descend,
    job_of,
    loss_at,
    mean,
    softmax,
    surprises,
)
from tests.training.jobs import (
    assert_same_weights,
    metrics,
    train,
    user_layer,
    weights_of,
    write_job,
)
from tests.training.runs import final_weights, run

MINED = "labels that a Python layer makes from the scores"


class ThreadRank(SingleCommunicator):
    """One of several workers that are threads. They start from the same seeded weights."""

    def __init__(self, rank, offers, barrier):
        self.rank, self.size, self._offers, self._barrier = rank, len(offers), offers, barrier
        self.exchanges = 0

    def all_reduce(self, buffer):
        self.exchanges += 1
        self._offers[self.rank] = buffer.copy()
        self._barrier.wait()
        buffer[...] = sum(self._offers)
        self._barrier.wait()


def on_threads(path, workers):
    """Rank 0's weights before and after the job, its steps' results, and its exchanges."""
    job, offers, barrier = load_job(path), [None] * workers, threading.Barrier(workers)
    replicas = [Replica(job, open_backend("reference")) for _ in range(workers)]
    start, errors = replicas[0].weights()["fc"][0], []

    def work(rank):
        stepper = Stepper(replicas[rank], ThreadRank(rank, offers, barrier))
        try:
            return [stepper.step()().results for _ in range(2)], stepper.communicator.exchanges
        except Exception as error:
            errors.append(error)
            barrier.abort()

    with ThreadPoolExecutor(workers) as threads:
        ends = list(threads.map(work, range(workers)))
    if errors:
        raise errors[0]
    results, exchanges = ends[0]
    return start, replicas[0].weights()["fc"][0], results, exchanges


def assert_descends(case, start, end, losses):
    want, want_losses = descend(partial(loss_at, case), start)
    assert np.abs(want - start).max() > 3e-3
    assert_close(end, want, 2e-5)
    assert_close(losses, want_losses)


def first_weights(job):
    return weights_of(Solver(job, device="reference").net)["fc/0"]


@pytest.mark.parametrize("workers", [4, 2], ids=["a shard each", "two shards each"])
@pytest.mark.parametrize("name", CASES)
@pytest.mark.slow
def test_workers_give_the_whole_batchs_update_and_loss(name, workers, tmp_path):
    start, end, results, _ = on_threads(job_of(tmp_path, CASES[name].layers, 4), workers)
    assert_descends(CASES[name], start, end, [each["loss"] for each in results])


@pytest.mark.parametrize(
    "name", [MINED, "losses that a layer adds up", "softmax NONE", "class weights"]
)
def test_one_device_gives_it_from_several_shards(name, device, tmp_path):
    solver = Solver(job_of(tmp_path, CASES[name].layers, 2), device=device, keep=())
    start = weights_of(solver.net)["fc/0"]
    losses = [solver.step()["loss"] for _ in range(2)]
    assert_descends(CASES[name], start, weights_of(solver.net)["fc/0"], losses)


def test_the_bias_is_what_caffe_recorded_for_one_batch(tmp_path):
    layers = [layer("fc", "InnerProduct", num_output=3, weight_filler="constant"), softmax()]
    arrays = {"data": random(8, 5), "label": np.array([0, 1, 0, 1, 255, 255, 255, 2])}
    data = {"train": {"format": "npz", "path": "train.npz", "shuffle": False}}
    settings = {"data": data, "shard_size": None, "resources": {"workers": 2}}
    job = write_job(tmp_path, layers, arrays, solver={"base_lr": 1}, **settings)
    solver = Solver(job, device="reference")
    solver.step()
    assert_close(solver.net.params["fc"][1].data, [0.06666664, 0.06666664, -0.13333336])


@pytest.mark.parametrize("workers", [1, 2, 4])
def test_a_logged_accuracy_is_over_the_batchs_labels(workers, tmp_path):
    accuracy = layer("accuracy", "Accuracy", bottom=["fc", "label"], ignore_label=IGNORED, top_k=3)
    start, _, results, _ = on_threads(job_of(tmp_path, [softmax(), accuracy], 4), workers)
    scores, labels = ARRAYS["data"][:8] @ start.T, ARRAYS["label"][:8]
    hits = (np.argsort(-scores)[:, :3] == labels[:, None]).any(1)[labels != IGNORED]
    assert 0 < hits.mean() < 1
    assert results[0]["accuracy"] == pytest.approx(hits.mean())


@pytest.mark.parametrize("workers", [1, 2])
def test_a_batch_with_no_label_that_counts_changes_nothing(workers, tmp_path):
    job = job_of(tmp_path, [softmax()], 2, ARRAYS | {"label": np.full(16, IGNORED)})
    start, end, results, _ = on_threads(job, workers)
    assert (end == start).all()
    assert results == [{"loss": 0}] * 2


@pytest.mark.parametrize(
    ("fields", "shards"),
    [
        ({"shard_size": 2}, 4),
        ({"normalize_over": "shard"}, 2),
        ({"shard_size": 2, "normalize_over": "batch"}, 1),
    ],
)
def test_a_job_can_choose_what_it_normalises_over(fields, shards, tmp_path):
    def loss(weights, rows):
        data, labels = ARRAYS["data"], ARRAYS["label"]
        pieces = np.split(rows, shards)
        return np.mean([mean(surprises(data[each] @ weights.T, labels[each])) for each in pieces])

    start, end, _, _ = on_threads(job_of(tmp_path, [softmax()], 2, **fields), 2)
    assert_close(end, descend(loss, start)[0])


class TestANetWithItsOwnDataLayer:
    """Its two passes of four samples are those of Caffe's recorded case, cut in halves."""

    WHOLE, HALVES = [1 / 15, 1 / 15, -2 / 15], [-1 / 12, -1 / 12, 1 / 6]
    NET = """
    layer { name: "data" type: "HDF5Data" top: "data" top: "label"
            hdf5_data_param { source: "list.txt" batch_size: 4 } }
    layer { name: "fc" type: "InnerProduct" bottom: "data" top: "fc"
            inner_product_param { num_output: 3 } }
    layer { name: "loss" type: "SoftmaxWithLoss" bottom: "fc" bottom: "label" top: "loss"
            loss_param { ignore_label: 255 } }
    """

    @pytest.fixture
    def folder(self, tmp_path):
        with h5py.File(tmp_path / "data.h5", "w") as file:
            file["data"], file["label"] = random(8, 5), np.float32([0, 1, 0, 1, 255, 255, 255, 2])
        (tmp_path / "list.txt").write_text(str(tmp_path / "data.h5"))
        (tmp_path / "net.prototxt").write_text(self.NET)
        (tmp_path / "solver.prototxt").write_text(
            'net: "net.prototxt" base_lr: 1 lr_policy: "fixed" max_iter: 1 iter_size: 2'
        )
        (tmp_path / "job.yaml").write_text(
            "net: net.prototxt\nbatch_size: 8\nsolver: {base_lr: 1, max_iter: 1}\n"
        )
        return tmp_path

    @pytest.mark.parametrize(("name", "want"), [("job.yaml", WHOLE), ("solver.prototxt", HALVES)])
    def test_only_a_yaml_job_spans_the_batch(self, name, want, folder):
        run(folder / name, folder / "out", device="reference")
        assert_close(final_weights(folder / "out")["fc"][1], want)
        again = Solver(folder / "out/job.yaml", device="reference")
        again.step()
        assert_close(again.net.params["fc"][1].data, want)

    @pytest.mark.slow
    def test_two_workers_under_a_caffe_solver_are_two_of_caffes_gpus(self, folder):
        solver = folder / "solver.prototxt"
        solver.write_text(solver.read_text().replace("iter_size: 2", "solver_mode: CPU"))
        assert_close(train(solver, "out", "--workers", 2)["fc/1"], self.HALVES)

    def test_a_resume_keeps_the_meaning_that_the_run_began_with(self, folder, caplog):
        job, out = folder / "job.yaml", folder / "out"
        text = job.read_text()
        job.write_text(text + "shard_size: 4\n")
        run(job, out, device="reference")
        job.write_text(text)
        assert not plan_run(load_job(job), out, resume=True).job.spans_batch
        assert "inexact" not in caplog.text
        assert plan_run(load_job(job, ["normalize_over=batch"]), out, resume=True).job.spans_batch
        assert "has changed in normalize_over" in caplog.text


def test_only_a_job_that_must_count_pays_for_it(tmp_path):
    def exchanges(*layers, **fields):
        return on_threads(job_of(tmp_path, layers, 2, **fields), 2)[3] / 2

    plain = layer("plain", "SoftmaxWithLoss", bottom=["fc", "classes"])
    same = user_layer("same", "SameShape", bottom="fc", top="fc")
    accuracy = layer("accuracy", "Accuracy", bottom=["fc", "label"], ignore_label=IGNORED)
    least = exchanges(plain, shard_size=4)
    assert exchanges(same, plain, softmax(normalization="NONE")) == least
    assert exchanges(softmax(), shard_size=4) == least
    assert exchanges(softmax(), accuracy, CASES["sigmoid VALID"].layers[0] | {"name": "x"}) == (
        least + 1
    )
    solver = Solver(job_of(tmp_path, [softmax(), accuracy], 2), device="reference", keep=())
    assert len(solver._replica.net.parts) == 1


def test_counting_ahead_leaves_no_trace_in_layers_that_keep_state(tmp_path):
    """Every label counts here, so normalising each shard by itself is the oracle."""
    np.savez(tmp_path / "all.npz", data=random(12, 4), label=np.arange(12) % 3)
    source = {"bottom": [], "top": ["data", "label"], "param_str": str(tmp_path / "all.npz")}
    layers = [
        user_layer("data", "SavedCursor", **source),
        layer("norm", "BatchNorm", bottom="data", moving_average_fraction=0.5),
        layer("sequence", "Reshape", shape=[1, 2, 4]),
        layer("goes on", "DummyData", shape=[[1, 2]], data_filler={"value": 1}),
        layer("rnn", "RNN", bottom=["sequence", "goes on"], num_output=3),
        layer("rows", "Reshape", shape=[2, 3]),
        user_layer("gain", "Gain"),
        layer("drop", "Dropout", dropout_ratio=0),
        layer("zeros", "Power", scale=0),
        user_layer("mined", "MinesLabels", bottom=["zeros", "label"]),
        softmax(bottom=["drop", "mined"]),
    ]
    ends = []
    for scope in ("shard", "batch"):
        job = write_job(tmp_path, layers, data={}, normalize_over=scope)
        solver = Solver(job, device="reference", keep=())
        solver.step(2)
        assert (solver.net.layer("data").position, solver.net.layer("mined").passes) == (16, 8)
        ends.append(weights_of(solver.net))
    assert_same_weights(*ends, 1e-6)


@pytest.mark.parametrize(
    "noisy",
    [
        layer("noisy", "Dropout"),
        layer("noisy", "DropPath", dropout_ratio=0.5),
        layer("noisy", "Attention", bottom=["map"] * 3, dropout_ratio=0.5),
        layer("noisy", "Pooling", pool="STOCHASTIC", kernel_h=1, kernel_w=2),
    ],
    ids=["dropout", "drop path", "attention", "pooling"],
)
def test_random_layers_draw_what_they_would_for_the_whole_batch(noisy, tmp_path):
    shaped = [layer("p", "Sigmoid"), layer("map", "Reshape", shape=[0, 1, 1, 6])]
    layers = [*shaped, noisy, layer("flat", "Flatten"), softmax(bottom=["flat", "label"])]
    start, whole, _, _ = on_threads(job_of(tmp_path, layers, 1), 1)
    assert np.abs(whole - start).max() > 1e-3
    assert_close(on_threads(job_of(tmp_path, layers, 4), 2)[1], whole, 1e-6)


@pytest.mark.parametrize("name", CASES)
def test_the_test_loss_is_that_of_all_the_data_at_once(name, tmp_path):
    """The shards of 3 leave a short one. A plain sum is given for a batch of 12 of the 16."""
    job = job_of(tmp_path, CASES[name].layers, 4, batch_size=12)
    solver = Solver(job, device="reference", keep=())
    want = loss_at(CASES[name], weights_of(solver.net)["fc/0"], slice(16))
    is_sum = "NONE" in name or name == "sum of squares"
    assert solver.evaluate()["loss"] == pytest.approx(want * (12 / 16 if is_sum else 1), rel=1e-5)


def test_a_compiled_test_net_combines_the_means_over_all_the_data(device, tmp_path):
    case = CASES["losses that a layer adds up"]
    solver = Solver(job_of(tmp_path, case.layers, 4), device=device, keep=())
    want = loss_at(case, weights_of(solver.net)["fc/0"], slice(16))
    assert [solver.evaluate()["loss"] for _ in range(2)] == pytest.approx([want] * 2, rel=1e-5)


def test_a_pass_between_steps_is_normalised_by_itself(tmp_path):
    solver = Solver(job_of(tmp_path, [softmax()], 2), device="reference")
    solver.step()
    solver.net.forward()
    blobs = solver.net.blobs
    want = mean(surprises(blobs["fc"].data, blobs["label"].data.astype(int)))
    assert blobs["loss"].data == pytest.approx(want)


@pytest.mark.slow
def test_real_workers_give_it_and_so_does_a_resume_on_fewer(tmp_path):
    job = job_of(tmp_path, CASES[MINED].layers, 4)
    train(job, "out", "--set", "solver.max_iter=1")
    end = train(job, "out", "--resume", "--workers", 2)["fc/0"]
    losses = [row["loss"] for row in metrics(tmp_path / "out", "train")]
    assert_descends(CASES[MINED], first_weights(job), end, losses)


@pytest.mark.slow
@pytest.mark.parametrize("shard_size", [4, 2])
def test_two_gpus_give_it(shard_size, two_gpus, tmp_path):
    job = job_of(tmp_path, CASES[MINED].layers, 2, shard_size=shard_size, normalize_over="batch")
    end = train(job, "out", "--gpus", two_gpus.gpus, env=two_gpus.env)["fc/0"]
    losses = [row["loss"] for row in metrics(tmp_path / "out", "train")]
    assert_descends(CASES[MINED], first_weights(job), end, losses)


@pytest.mark.slow
def test_verify_agrees(tmp_path):
    job = job_of(tmp_path, CASES[MINED].layers, 2)
    done = run_grouphead("verify", job)
    assert done.returncode == 0, done.stderr
    assert f"loss {loss_at(CASES[MINED], first_weights(job), slice(8)):.4f}" in (
        done.stdout + done.stderr
    )
