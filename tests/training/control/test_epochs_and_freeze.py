import json

import numpy as np
import pytest

from grouphead import InputError, Solver, load_job
from grouphead.runs.checkpoint import Checkpoint
from grouphead.runs.plan import plan_run
from grouphead.spec.patterns import is_selected
from grouphead.training.step import plan_buckets
from tests.nets import layer
from tests.training.jobs import CLASSIFIER, metrics, samples, weights_of, write_job
from tests.training.runs import final_weights, run


def epochs_job(folder, **solver):
    """21 samples in batches of 8."""
    return write_job(folder, test=samples(6), solver={"max_iter": None} | solver)


def test_each_epoch_ends_with_the_step_that_takes_its_last_sample(tmp_path):
    job = epochs_job(
        tmp_path, epochs=4, warmup_epochs=1, lr_policy="multistep", gamma=0.5, step_epochs=[2, 3]
    )
    run(job, tmp_path / "out")
    assert [row["step"] for row in metrics(tmp_path / "out", "test")] == [3, 6, 8, 11]
    rates = [row["lr"] for row in metrics(tmp_path / "out", "train")]
    assert rates == pytest.approx([0.1 / 3, 0.2 / 3, *[0.1] * 4, *[0.05] * 2, *[0.025] * 3])
    again = plan_run(load_job(tmp_path / "out" / "job.yaml", ["solver.epochs=8"])).job
    assert again.solver.max_iter == 21


def test_a_resume_raises_the_epochs(tmp_path, caplog):
    parts, whole = tmp_path / "parts", tmp_path / "whole"
    run(epochs_job(tmp_path, epochs=1.5, warmup_epochs=1), parts)
    run(epochs_job(tmp_path, epochs=3, warmup_epochs=1), parts, resume=True)
    run(tmp_path / "job.yaml", whole)
    np.testing.assert_equal(final_weights(parts), final_weights(whole))
    assert "inexact" not in caplog.text
    with pytest.raises(InputError, match="at step 8, past the end of 2 epochs, at step 6"):
        run(epochs_job(tmp_path, epochs=2), parts, resume=True)


def test_a_setting_replaces_the_same_one_in_the_other_unit(tmp_path):
    assert Solver(load_job(write_job(tmp_path), ["solver.epochs=2"]))._spec.max_iter == 6
    job = write_job(tmp_path, solver={"test_interval": 5})
    assert load_job(job, ["solver.epochs=2"]).solver.test_interval == 0
    assert load_job(job, ["solver.test_interval=4", "solver.epochs=2"]).solver.test_interval == 4
    solver = load_job(epochs_job(tmp_path, epochs=9), ["solver.max_iter=2"]).solver
    assert (solver.epochs, solver.max_iter) == (None, 2)


def test_data_layers_that_cannot_be_counted_need_an_epoch_size(tmp_path):
    made_up = layer("data", "DummyData", top=["data", "label"], shape=[[2, 4], [2]])
    job = write_job(tmp_path, [made_up, *CLASSIFIER], data=None)
    with pytest.raises(InputError, match=r"give it as solver\.epoch_size"):
        plan_run(load_job(job, ["solver.epochs=2"]))
    changes = ["solver.epochs=2", "solver.epoch_size=20"]
    assert plan_run(load_job(job, changes)).job.solver.max_iter == 5


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (["solver={base_lr: 1, max_iter: 3, epochs: 2}"], "epochs stands in for max_iter"),
        (["solver.epochs=2e9"], "use fewer"),
        (["solver.step_epochs=2"], "step_epochs is one number for"),
        (["net.freeze=[tanh, hiden]"], 'freeze: no layer matches "hiden"; did you mean "hidden"'),
        (["net.freeze='*'"], 'nothing to learn.*"!scores"'),
        (["solver.lr_mult.score=2"], 'lr_mult: no layer matches "score"'),
        (["solver.keep_best=los"], 'no "los"; did you mean "loss"'),
        (["solver.patience=2", "data.test=null"], "patience .* nothing to evaluate"),
        (["solver.lr_policy=plateau", "solver.gamma=2"], "between 0 and 1"),
    ],
)
def test_a_mistake_shows_before_any_worker_starts(changes, message, tmp_path):
    with pytest.raises(InputError, match=message):
        plan_run(load_job(write_job(tmp_path, test=samples(6)), changes))


@pytest.mark.parametrize(
    ("patterns", "chosen"),
    [
        (["conv1"], ["conv1", "conv1/bn"]),
        (["layer1.*", "a[0]"], ["layer1.0.conv1", "a[0]"]),
        (["conv*", "!conv1"], ["conv10"]),
        (["!conv*"], ["layer1.0.conv1", "a[0]"]),
    ],
)
def test_patterns(patterns, chosen):
    names = ["conv1", "conv1/bn", "conv10", "layer1.0.conv1", "a[0]"]
    assert [name for name in names if is_selected(patterns, name)] == chosen


@pytest.mark.parametrize("form", ["path", "builder"])
def test_frozen_weights_have_no_gradient_history_or_exchange(form, tmp_path):
    (tmp_path / "net.yaml").write_text(json.dumps(CLASSIFIER))
    (tmp_path / "frozen_net.py").write_text(f"def build(): return {CLASSIFIER!r}")
    net = {form: "net.yaml" if form == "path" else "frozen_net:build", "freeze": "hidden"}
    solver = Solver(write_job(tmp_path, net=net, solver={"weight_decay": 0.1}), device="cpu")
    before, replica = weights_of(solver.net), solver._replica
    solver.step(2)
    after = weights_of(solver.net)
    assert [key for key in before if (before[key] != after[key]).any()] == ["scores/0", "scores/1"]
    assert [node.name for node in replica.net.gradients.layers] == ["loss", "scores"]
    first_frozen = min(at for entry, at in replica.flat.offsets.items() if not entry.is_learned)
    assert replica.history.size == max(b.stop for b in plan_buckets(replica.flat)) == first_frozen
    assert "history/hidden/0" not in Checkpoint.of(replica).tensors


def test_a_frozen_batch_norm_uses_its_stored_statistics_whatever_its_options_say(tmp_path):
    layers = [layer("norm", "BatchNorm", use_global_stats=False), *CLASSIFIER]
    job = load_job(write_job(tmp_path, layers), ["net.freeze=norm"])
    with pytest.raises(InputError, match="no stored statistics"):
        plan_run(job)
    solver = Solver(job, device="cpu")
    for blob, value in zip(solver.net.params["norm"], (2, 8, 2), strict=True):
        blob.data[...] = value
    solver.step()
    blobs = solver.net.blobs
    np.testing.assert_allclose(blobs["norm"].data, (blobs["data"].data - 1) / 2, atol=1e-5)
    assert [blob.data[0] for blob in solver.net.params["norm"]] == [2, 8, 2]
