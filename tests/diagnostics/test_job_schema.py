"""configs/job.schema.json, as a validator other than the job loader sees it."""

import json
from pathlib import Path

import pytest
from jsonschema import Draft7Validator

import grouphead
from grouphead.errors import InputError
from grouphead.formats.job_files import dump_job
from grouphead.layers.registry import create_layers
from grouphead.spec.yaml_text import parse_yaml
from tests.commands import run_grouphead

_CONFIGS = Path(__file__).parents[2] / "configs"
_PUBLISHED = (_CONFIGS / "job.schema.json").read_text()
_VALIDATOR = Draft7Validator(json.loads(_PUBLISHED))
_JOBS = [path for path in sorted(_CONFIGS.rglob("*.yaml")) if "\nsolver:" in path.read_text()]


def faults(text):
    return [fault.message for fault in _VALIDATOR.iter_errors(parse_yaml(text, "job").value)]


def job_with(layer="type: ReLU", solver="", more=""):
    return (
        f"net: {{layers: [{{name: a, {layer}}}]}}\nbatch_size: 4\n"
        f"solver: {{base_lr: 1e-2, max_iter: 1, {solver}}}\n{more}"
    )


def loads(text, folder):
    (folder / "job.yaml").write_text(text)
    (folder / "a.npz").touch()
    try:
        create_layers(grouphead.load_job(folder / "job.yaml").net.layers)
    except InputError:
        return False
    return True


def test_the_published_schema_is_current():
    is_current = run_grouphead("schema").stdout == _PUBLISHED
    assert is_current, "configs/job.schema.json is out of date; run `make generated`"
    Draft7Validator.check_schema(json.loads(_PUBLISHED))


@pytest.mark.parametrize("path", _JOBS, ids=lambda path: f"{path.parent.name}/{path.name}")
def test_every_shipped_job_is_valid(path):
    assert faults(path.read_text()) == []


def test_a_resolved_job_is_valid():
    assert faults(dump_job(grouphead.load_job(_CONFIGS / "digits/job.yaml"))) == []


@pytest.mark.parametrize(
    ("text", "is_valid"),
    [
        (job_with("type: pooling, pool: max, kernel_size: [2, 3]"), True),
        (job_with("type: InnerProduct, num_output: 2, weight_filler: msra, param: {}"), True),
        (job_with("type: Reshape, shape: {dim: [0, -1]}, run_phase: TEST"), True),
        (job_with("type: Input, shape: [2, 3]"), True),
        (job_with("type: Python, module: m, layer: L, param_str: 0.5"), True),
        (job_with(solver="type: adam", more="resources:\nname: 7"), True),
        (job_with(more="data: {train: {format: NPZ, path: a.npz}}"), True),
        (job_with("type: Convolution, num_output: 2, kernal_size: 3"), False),
        (job_with("type: Convolution, kernel_size: 3"), False),
        (job_with("type: ReLU, num_output: 2"), False),
        (job_with("type: Pooling, pool: MEDIAN, kernel_size: 2"), False),
        (job_with("type: Relu7"), False),
        (job_with(solver="momentum: 1.5"), False),
        (job_with(solver="momentum: 1.5, unusual_values: true"), True),
        (job_with(more="data: {train: {format: npz, data: a.npz}}"), False),
        (job_with(more="origin: {}"), False),
    ],
)
def test_the_schema_and_the_loader_agree(text, is_valid, tmp_path):
    assert loads(text, tmp_path) == is_valid
    assert (faults(text) == []) == is_valid
