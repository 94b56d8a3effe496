"""Checkpoints, the output folder, and going on as if nothing had happened."""

import json
import logging
import shutil
import tracemalloc

import numpy as np
import pytest

from grouphead import InputError, Solver, load_job
from grouphead.comm.base import SingleCommunicator
from grouphead.formats.tensor_files import read_tensors, write_tensors
from grouphead.runs.checkpoint import decode, encode
from grouphead.runs.plan import plan_run
from grouphead.runs.trainer import Trainer
from tests.nets import layer
from tests.training.jobs import (
    CLASSIFIER,
    assert_same_weights,
    metrics,
    samples,
    train,
    user_layer,
    write_job,
)
from tests.training.runs import final_weights, run, without_times

RANDOM_NET = [layer("norm", "BatchNorm"), user_layer("gain", "Gain"), layer("drop", "Dropout")]


def test_a_request_in_the_folder_gets_a_checkpoint_and_changes_nothing(device, tmp_path):
    job, out = write_job(tmp_path), tmp_path / "out"
    run(job, tmp_path / "whole", device)
    with plan_run(load_job(job), out).open():
        (out / "checkpoint-now").touch()
        trainer = Trainer(load_job(job), out, device=device, rank=0, size=1)
        assert trainer.run(SingleCommunicator(), lambda: False)
    assert len(list((out / "checkpoints").iterdir())) == 2
    assert [row["step"] for row in metrics(out, "train")] == list(range(1, 13))
    np.testing.assert_equal(final_weights(out), final_weights(tmp_path / "whole"))


@pytest.mark.parametrize("stop_after", [1, 4, 5])
@pytest.mark.slow
def test_a_stopped_run_resumes_to_the_same_bits_and_rows(stop_after, device, tmp_path):
    solver = {"test_interval": 4, "snapshot": 8, "lr_policy": "poly", "power": 1}
    job = write_job(tmp_path, RANDOM_NET + CLASSIFIER, test=samples(5), solver=solver)
    whole, parts = tmp_path / "whole", tmp_path / "parts"
    assert run(job, whole, device)[1]

    trainer, finished = run(job, parts, device, stop_after)
    assert not finished
    assert trainer.step in (stop_after, stop_after + 1)
    assert run(job, parts, device, resume=True)[1]

    np.testing.assert_equal(final_weights(parts), final_weights(whole))
    for phase, steps in ("train", range(1, 13)), ("test", [4, 8, 12]):
        assert [row["step"] for row in metrics(whole, phase)] == list(steps)
        assert without_times(metrics(parts, phase)) == without_times(metrics(whole, phase))


@pytest.mark.slow
def test_a_run_resumes_on_another_number_of_workers_with_its_shard_size(tmp_path):
    job = write_job(tmp_path, RANDOM_NET + CLASSIFIER, shard_size=None)
    whole = train(job, "whole", "--workers", 2)
    train(job, "parts", "--workers", 2, "--set", "solver.max_iter=5")
    assert_same_weights(train(job, "parts", "--workers", 1, "--resume"), whole)


@pytest.mark.parametrize(("class_name", "is_exact"), [("SavedCursor", True), ("Cursor", False)])
def test_a_data_layer_resumes_exactly_or_says_that_it_does_not(
    class_name, is_exact, tmp_path, caplog
):
    source = {"bottom": [], "top": ["data", "label"], "param_str": str(tmp_path / "train.npz")}
    job = write_job(tmp_path, [user_layer("feed", class_name, **source), *CLASSIFIER], data={})
    run(job, tmp_path / "whole")
    run(job, tmp_path / "parts", stop_after=5)
    with caplog.at_level(logging.WARNING):
        run(job, tmp_path / "parts", resume=True)
    whole, parts = (final_weights(tmp_path / name)["hidden"][0] for name in ("whole", "parts"))
    assert np.array_equal(whole, parts) == is_exact
    assert ('resume is inexact: data layer "feed"' in caplog.text) != is_exact


def test_a_torn_checkpoint_and_a_torn_row_leave_the_rest_usable(tmp_path, caplog):
    job, out = write_job(tmp_path, solver={"snapshot": 5}), tmp_path / "out"
    run(job, out)
    want, rows = final_weights(out), metrics(out, "train")
    for path in (out / "checkpoints" / "step-000012.safetensors", out / "metrics.jsonl"):
        path.write_bytes(path.read_bytes()[:-20])
    assert plan_run(load_job(job), out, resume=True).step == 10
    run(job, out, resume=True)
    np.testing.assert_equal(final_weights(out), want)
    assert without_times(metrics(out, "train")) == without_times(rows)
    assert "using an earlier checkpoint" in caplog.text


def test_resuming_a_finished_run_reports_its_result_and_adds_no_row(tmp_path):
    job, out = write_job(tmp_path, test=samples(5)), tmp_path / "out"
    first, again = run(job, out)[0], run(job, out, resume=True)[0]
    assert again.test_results == first.test_results != {}
    assert len(metrics(out, "test")) == 1


def test_a_checkpoint_of_a_later_release_or_another_net_is_refused(tmp_path):
    job, out = write_job(tmp_path, solver={"snapshot": 5}), tmp_path / "out"
    run(job, out)
    path = out / "checkpoints" / "step-000012.safetensors"
    other = Solver(load_job(job, ["net.layers.hidden.num_output=6"]), device="cpu")
    with pytest.raises(InputError, match=r'"hidden/0" is 5 x 4 in this checkpoint, but 6 x 4'):
        other.restore(path)
    tensors, metadata = read_tensors(path)
    write_tensors(path, tensors, metadata | {"grouphead_checkpoint_version": "99"})
    with pytest.raises(InputError, match=r"format 99.*upgrade"):
        plan_run(load_job(job), out, resume=True)


def test_state_survives_as_json_and_arrays():
    state = {
        "order": np.arange(3)[::-1],
        "rng": np.random.RandomState(1).get_state(),
        (1, "key"): [None, True, 2**80, -0.5, np.float32(2), b"\0", {3}],
    }
    arrays = {}
    back = decode(json.loads(json.dumps(encode(state, arrays))), arrays)
    np.testing.assert_equal(back, state)
    assert [type(item) for item in back[1, "key"]] == [type(item) for item in state[1, "key"]]


def test_state_that_cannot_be_stored_is_refused_before_the_first_step(tmp_path):
    job = write_job(tmp_path, [user_layer("odd", "KeepsAFile"), *CLASSIFIER])
    with pytest.raises(InputError, match=r'"odd": state_dict holds module'):
        run(job, tmp_path / "out")
    assert not (tmp_path / "out" / "metrics.jsonl").exists()


def test_a_resume_on_other_samples_says_so(tmp_path, caplog):
    run(write_job(tmp_path), tmp_path / "out", stop_after=2)
    plan_run(load_job(tmp_path / "job.yaml", ["data.train.threads=2"]), tmp_path / "out", True)
    assert "inexact" not in caplog.text
    plan_run(load_job(write_job(tmp_path, seed=9, batch_size=4)), tmp_path / "out", resume=True)
    assert "inexact, since the job has changed in seed, batch_size" in caplog.text
    job = write_job(tmp_path, solver={"type": "Nesterov", "base_lr": 1, "snapshot": 3})
    plan_run(load_job(job), tmp_path / "out", resume=True)
    assert caplog.messages[-1].endswith("has changed in solver.type, solver.base_lr")


def test_a_resume_needs_the_starting_weights_only_until_it_has_a_checkpoint(tmp_path, caplog):
    run(write_job(tmp_path, seed=3), tmp_path / "first")
    job, out = write_job(tmp_path, weights="first/weights.safetensors"), tmp_path / "out"
    run(job, tmp_path / "whole")
    run(job, out, stop_after=2)
    shutil.rmtree(tmp_path / "first")
    early = tmp_path / "early"
    shutil.copytree(out, early, ignore=shutil.ignore_patterns("*.safetensors"))
    with pytest.raises(InputError, match=r"first/weights\.safetensors"):
        run(job, early, resume=True)
    run(job, out, resume=True)
    assert "are gone, so only the checkpoint is used" in caplog.text
    np.testing.assert_equal(final_weights(out), final_weights(tmp_path / "whole"))


class TestOutputFolder:
    def test_a_run_that_never_started_is_in_nobodys_way(self, tmp_path):
        with pytest.raises(InputError, match="Gian"):
            run(write_job(tmp_path, [user_layer("gain", "Gian"), *CLASSIFIER]), tmp_path / "out")
        run(write_job(tmp_path), tmp_path / "out")
        assert metrics(tmp_path / "out", "train")[-1]["step"] == 12

    def test_another_run_is_replaced_only_when_asked(self, tmp_path):
        job, out = write_job(tmp_path, solver={"snapshot": 5}), tmp_path / "out"
        run(job, out)
        (out / "notes.txt").write_text("mine")
        with pytest.raises(InputError, match=r"holds another run.*--overwrite"):
            run(job, out)
        run(write_job(tmp_path, solver={"max_iter": 3}), out, overwrite=True)
        assert [path.name for path in (out / "checkpoints").iterdir()] == [
            "step-000003.safetensors"
        ]
        assert (out / "notes.txt").read_text() == "mine"

    def test_the_users_own_files_are_never_replaced(self, tmp_path):
        job = write_job(tmp_path)
        with pytest.raises(InputError, match=r"job\.yaml\" is not from a run"):
            run(job, tmp_path, overwrite=True)
        run(job, tmp_path / "out")
        job = write_job(tmp_path, weights="out/weights.safetensors")
        with pytest.raises(InputError, match=r"would delete the job's starting weights"):
            run(job, tmp_path / "out", overwrite=True)

    def test_two_runs_cannot_share_a_folder(self, tmp_path):
        job = load_job(write_job(tmp_path))
        first, second = (plan_run(job, tmp_path / "out") for _ in range(2))
        with first.open(), pytest.raises(InputError, match=r"another run is using"), second.open():
            pass

    def test_by_default_each_run_gets_a_new_folder_and_resume_takes_the_last(
        self, tmp_path, monkeypatch
    ):
        monkeypatch.chdir(tmp_path)
        job = write_job(tmp_path, name="../a b")
        with pytest.raises(InputError, match=r"no run of this job"):
            run(job, None, resume=True)
        run(job, None)
        run(job, None, stop_after=2)
        assert [path.name[:4] for path in (tmp_path / "runs").iterdir()] == ["a-b-"] * 2
        assert plan_run(load_job(job), resume=True).step == 2


@pytest.mark.parametrize(
    ("policy", "max_iter", "notice"),
    [
        # 0.1 (1 + cos(3 pi / 4)) / 2 and 0.1 (1 + cos(pi / 2)) / 2
        ({"lr_policy": "cosine"}, 8, "jump from 0.0146 to 0.05 after step 4"),
        ({"lr_policy": "poly", "power": 1}, 16, "jump from 0.025 to 0.075 after step 4"),
        ({"lr_policy": "cosine"}, 4, None),
        ({"lr_policy": "cosine", "warmup_iter": 6}, 8, None),
        ({"lr_policy": "exp", "gamma": 0.5}, 8, None),
    ],
)
def test_a_longer_schedule_says_that_the_rate_jumps(policy, max_iter, notice, tmp_path, caplog):
    job = write_job(tmp_path, solver=policy | {"max_iter": 4})
    run(job, tmp_path / "out")
    plan_run(load_job(job, [f"solver.max_iter={max_iter}"]), tmp_path / "out", resume=True)
    assert notice in caplog.text if notice else "learning rate" not in caplog.text


def test_so_does_one_that_was_edited_in_the_folders_own_job(tmp_path, caplog):
    run(write_job(tmp_path, solver={"lr_policy": "cosine", "max_iter": 4}), tmp_path / "out")
    job = tmp_path / "out/job.yaml"
    job.write_text(job.read_text().replace("max_iter: 4", "max_iter: 8"))
    plan_run(load_job(job), tmp_path / "out", resume=True)
    assert "jump from 0.0146 to 0.05 after step 4" in caplog.text


@pytest.mark.parametrize(
    ("workers", "advice", "followed"),
    [
        (3, "2 or 4 worker(s)", "resources.workers=4"),
        (
            8,
            "4 worker(s), or add --set shard_size=1, which makes the resume inexact",
            "shard_size=1",
        ),
    ],
)
def test_the_advice_on_workers_that_do_not_fit_can_be_followed(workers, advice, followed, tmp_path):
    job, out = write_job(tmp_path, solver={"max_iter": 1}), tmp_path / "out"
    run(job, out)
    with pytest.raises(InputError) as refusal:
        plan_run(load_job(job, [f"resources.workers={workers}"]), out, resume=True)
    assert str(refusal.value).endswith(f"resume with {advice}")
    assert plan_run(load_job(job, [f"resources.workers={workers}", followed]), out, True).step == 1


@pytest.mark.slow
def test_a_resume_holds_little_of_its_metrics_in_memory(tmp_path):
    job, out = write_job(tmp_path, solver={"max_iter": 1}), tmp_path / "out"
    run(job, out)
    path = out / "metrics.jsonl"
    rows = path.read_bytes() * 15_000
    path.write_bytes(rows)
    tracemalloc.start()
    try:
        run(job, out, resume=True)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert path.read_bytes() == rows
    assert peak < 2 * len(rows)


def test_a_repeated_command_starts_then_resumes_and_takes_no_other_job_s_run(tmp_path):
    job, out = write_job(tmp_path), tmp_path / "out"

    def planned(*changes):
        plan = plan_run(load_job(job, changes), out, resume_if_present=True)
        return plan.step, plan.has_steps_left

    assert planned() == (0, True)
    step = run(job, out, stop_after=4)[0].step
    assert planned() == planned("resources.workers=2") == (step, True)
    assert planned(f"solver.max_iter={step}") == (step, False)
    for change in "solver.base_lr=0.003", "name=other", f"weights={out / 'weights.safetensors'}":
        with pytest.raises(InputError, match=f"a job that differs in {change.split('=')[0]}; "):
            planned(change)


def test_a_retry_knows_its_data_and_weights_by_what_they_hold(tmp_path, caplog):
    job, out = write_job(tmp_path, solver={"max_iter": 1}), tmp_path / "out"
    run(job, tmp_path / "a")
    run(write_job(tmp_path, solver={"max_iter": 2}), tmp_path / "b")
    write_job(tmp_path, solver={"max_iter": 1})
    (copy := tmp_path / "copy").mkdir()
    shutil.copy(tmp_path / "train.npz", copy)
    first, moved = f"weights={tmp_path}/a/weights.safetensors", f"data.train.path={copy}/train.npz"

    def retry(*changes, **choice):
        plan = plan_run(load_job(job, changes), out, **(choice or {"resume_if_present": True}))
        with plan.open():
            trainer = Trainer(plan.job, out, device="cpu", rank=0, size=1)
            trainer.run(SingleCommunicator(), lambda: False)
        return plan.step

    assert (retry(first), retry(first, moved)) == (0, 1)
    with pytest.raises(InputError, match="differs in weights; "):
        retry(first.replace("/a/", "/b/"))
    with np.load(tmp_path / "train.npz") as old:
        np.savez(copy / "train.npz", **{**old, "data": old["data"] + 1})
    with pytest.raises(InputError, match=r"differs in the samples of data\.train; "):
        retry(first, moved)
    retry(first, moved, resume=True)
    assert "data.train changed after the run finished" in caplog.text


def test_a_retry_of_a_try_that_saved_nothing_takes_the_mended_job(tmp_path):
    job, out = write_job(tmp_path, solver={"max_iter": 1}, shard_size=None), tmp_path / "out"
    run(job, out)
    shutil.rmtree(out / "checkpoints")
    (out / "weights.safetensors").unlink()
    mended = load_job(job, ["resources.workers=2"])
    plan = plan_run(mended, out, resume_if_present=True)
    assert (plan.step, plan.job.shard_size) == (0, mended.batch_size // 2)
