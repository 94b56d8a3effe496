"""`grouphead verify`, with real workers."""

import json
import re
from pathlib import Path

import pytest

from tests.commands import run_grouphead
from tests.diagnostics import user_layers
from tests.diagnostics.jobs import around, as_data, planted, write_job
from tests.nets import layer
from tests.training.jobs import CLASSIFIER, samples

slow = pytest.mark.slow

# The first bias has a gradient of zero, whose rounding Adam turns into whole steps.
SOUND = [
    layer("first", "InnerProduct", num_output=4),
    layer("norm", "BatchNorm"),
    layer("drop", "Dropout"),
    planted("CountsForItsLog", "logs"),
    *around("Noise"),
    planted("KeepPositive", "rows", bottom="scores"),
    planted("Elementwise", "penalty", top="rows", loss_weight=0.3),
]


def verify(job, *flags, env=None):
    done = run_grouphead("verify", job, "--json", *flags, env=env)
    return done.returncode, json.loads(done.stdout)


@pytest.mark.slow
def test_a_sound_job_matches_and_leaves_nothing_behind(tmp_path):
    solver = {"type": "Adam", "snapshot_prefix": "caffe", "test_interval": 1}
    job = write_job(tmp_path, SOUND, solver=solver, test=samples(3), batch_size=16, shard_size=4)
    before = set(tmp_path.iterdir())
    done = run_grouphead("verify", job, "--workers", 2, cwd=tmp_path, env={"TMPDIR": str(tmp_path)})
    assert done.returncode == 0, done.stderr
    assert re.fullmatch(r"(step \d: loss .*\n){3}2 workers match one.\n", done.stdout)
    assert set(tmp_path.iterdir()) == before


@slow
def test_a_cursor_matches_on_four_workers_at_the_shard_size_that_they_would_take(tmp_path):
    job = write_job(tmp_path, as_data("Cursor"), shard_size=None)
    code, result = verify(job, "--workers", 4, "--steps", 5)
    assert (code, result["shard_size"], result["layer"]) == (0, 2, None)
    assert [each["step"] for each in result["steps"]] == [1, 2, 3, 4, 5]
    assert max(each["distance"] for each in result["steps"]) < 1e-5


@pytest.mark.parametrize(
    ("layers", "cause"),
    [
        (around("RemembersTheLastStep"), "step 2, in the forward pass on shard 0"),
        pytest.param(
            around("SumsItsGradients"), "backward pass on shard 2, .* parameter 1", marks=slow
        ),
        pytest.param(around("NeedsShardZero"), "but not on 2: .* AttributeError", marks=slow),
        pytest.param(around("SavedRunningMean"), 'shard 2, top "planted"', marks=slow),
        pytest.param(around("CountsInItsClass"), 'shard 2, top "planted"', marks=slow),
        pytest.param(around("OwnGenerator"), 'shard 0, top "planted"', marks=slow),
        pytest.param(around("DecaysItsOwnWeights"), 'shard 2, top "planted"', marks=slow),
        pytest.param(as_data("ShardedCursor"), 'shard 2, top "data"', marks=slow),
    ],
)
@pytest.mark.slow
def test_the_first_layer_that_differs_is_named(layers, cause, tmp_path):
    code, result = verify(write_job(tmp_path, layers), "--workers", 2)
    assert (code, result["layer"]) == (1, "planted")
    assert re.search(cause, result["error"])


@slow
def test_a_source_that_differs_is_named(tmp_path):
    source = {"format": "python", "module": "user_layers", "source": "SamplesByProcess"}
    source["python_path"] = str(Path(user_layers.__file__).parent)
    code, result = verify(write_job(tmp_path, CLASSIFIER, data={"train": source}), "--workers", 2)
    assert (code, result["layer"]) == (1, "(data)")


@slow
@pytest.mark.parametrize(("layers", "culprit"), [(SOUND, None), (around("RunningMean"), "planted")])
def test_on_gpus(layers, culprit, two_gpus, tmp_path):
    job = write_job(tmp_path, [*layers, planted("GpuOnly", "gpu", bottom="scores", loss_weight=1)])
    code, result = verify(job, "--gpus", two_gpus.gpus, env=two_gpus.env)
    assert (code, result["layer"]) == (int(bool(culprit)), culprit), result


@pytest.mark.parametrize(
    ("name", "flags", "code", "cause"),
    [
        ("Clip", [], 2, "give --workers 2 or more"),
        pytest.param("Clipp", ["--workers", 2], 2, 'did you mean "Clip"', marks=slow),
        pytest.param(
            "RaisesInBackward",
            ["--workers", 2],
            1,
            '^layer "planted": backward raised KeyError',
            marks=slow,
        ),
    ],
)
def test_a_fault_of_the_job_is_not_blamed_on_the_workers(name, flags, code, cause, tmp_path):
    exit_code, result = verify(write_job(tmp_path, around(name)), *flags)
    assert exit_code == code
    assert re.search(cause, result["error"])
