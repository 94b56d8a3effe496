import numpy as np
import pytest
from PIL import Image

import grouphead
from grouphead.errors import InputError
from grouphead.formats import fine_tuning, pretrained
from grouphead.formats.job_files import dump_job
from grouphead.runs.plan import plan_run
from grouphead.runs.sweep_plan import plan_sweep

JOB = """\
name: tiny
net:
  - {name: scores, type: InnerProduct, bottom: data, num_output: 2}
  - {name: misfit, type: SoftmaxWithLoss, bottom: [scores, label]}
  - {name: accuracy, type: Accuracy, bottom: [scores, label], phase: test}
data:
  train: {format: npz, path: samples.npz}
  test: {format: npz, path: samples.npz}
batch_size: 4
solver: {base_lr: 0.1, max_iter: 100}
"""


@pytest.fixture
def plan(tmp_path):
    np.savez(tmp_path / "samples.npz", data=np.eye(40, dtype="float32"), label=np.arange(40) % 2)
    (tmp_path / "job.yaml").write_text(JOB)

    def planned(parameters, *changes, metric="accuracy", more=""):
        text = f"job: job.yaml\nmetric: {metric}\nparameters:\n  {parameters}\n{more}"
        (tmp_path / "sweep.yaml").write_text(text)
        return plan_sweep(tmp_path / "sweep.yaml", changes)

    return planned


def test_a_trial_is_the_job_that_set_would_make(plan, tmp_path):
    space = "{solver.momentum: [0, 0.9], batch_size: [4, 8], solver.epochs: [2]}"
    trials = plan(space, "seed=3").trials
    assert [each.job.solver.max_iter for each in trials] == [20, 10, 20, 10]
    for number, trial in enumerate(trials, 1):
        changes = [f"{key}={value}" for key, value in trial.parameters.items()]
        job = grouphead.load_job(tmp_path / "job.yaml", [*changes, "seed=3", f"name=tiny-{number}"])
        assert dump_job(type(job).from_wire(trial.job.to_wire())) == dump_job(plan_run(job).job)


def test_the_goal_follows_the_layer_unless_the_file_says(plan):
    cases = ("accuracy", ""), ("misfit", ""), ("loss", ""), ("loss", "goal: Maximize")
    goals = [plan("seed: [1]", metric=metric, more=more).goal for metric, more in cases]
    assert goals == ["max", "min", "min", "max"]


@pytest.mark.parametrize(
    ("change", "interval"),
    [
        ("seed=1", 12),
        ("solver.test_interval=50", 50),
        ("solver.epochs=1", 2),
        ("solver.epochs=9", 0),
    ],
)
def test_halving_adds_evaluations_to_a_job_that_has_too_few(plan, change, interval):
    (trial,) = plan("solver.base_lr: [1]", change, more="halving: true").trials
    assert trial.job.solver.test_interval == interval


@pytest.mark.parametrize(
    ("parameters", "changes", "options", "message"),
    [
        ("solver.base_rl: [1]", (), {}, r'sweep.yaml:4: .*did you mean "base_lr"'),
        ("solver.momentum: [0.9, 1.5]", (), {}, r"yaml:4: .*\n.*trial 2, with solver.momentum=1.5"),
        ("net.layers.score.num_output: [2]", (), {}, r'sweep.yaml:4: .*did you mean "scores"'),
        ("net.layers.scores.num_outputs: [2]", (), {}, r'did you mean "num_output"'),
        ("batch_size: [4, 5]", ["resources.workers=2"], {}, "trial 2, with batch_size=5"),
        ("seed: [1]", (), {"metric": "acuracy"}, r'yaml:2: metric: .*did you mean "accuracy"'),
        ("seed: [1]", ["data.test=null"], {}, "nothing to evaluate"),
        ("seed: [1]", ["seed=2"], {}, "seed is swept"),
        ("seed: [1]", ["solver.test_interval=100"], {"more": "halving: true"}, "only near its end"),
    ],
)
def test_a_fault_in_any_trial_is_found(plan, parameters, changes, options, message):
    with pytest.raises(InputError, match=message):
        plan(parameters, *changes, **options)


@pytest.mark.slow
def test_a_pretrained_model_is_read_and_stored_once(tmp_path, monkeypatch):
    from tests.formats.hub.models import write_model

    monkeypatch.setenv("GROUPHEAD_CACHE_DIR", str(tmp_path / "cache"))
    (tmp_path / "model").mkdir()
    write_model(tmp_path / "model", "vit")
    for name in "ab":
        (tmp_path / "photos" / name).mkdir(parents=True)
        Image.new("RGB", (32, 32)).save(tmp_path / "photos" / name / "1.png")
    source = "{format: image_folder, path: photos}"
    (tmp_path / "job.yaml").write_text(
        f"net: {{pretrained: model}}\ndata: {{train: {source}, test: {source}}}\n"
        "batch_size: 2\nsolver: {base_lr: 0.1, epochs: 2}\n"
    )
    calls = []
    for module, name in (pretrained, "read_pretrained"), (fine_tuning, "_cached"):
        real = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *given, f=real: calls.append(f) or f(*given))
    space = {"solver.base_lr": [0.1, 0.2], "seed": [1, 2]}
    trials = plan_sweep(
        {"job": tmp_path / "job.yaml", "metric": "loss", "parameters": space}
    ).trials
    assert (len(trials), len(calls), len({each.job.weights for each in trials})) == (4, 2, 1)
