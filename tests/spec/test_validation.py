from typing import Literal

import pytest
from pydantic import Field

from grouphead.spec.base import PositiveCount, Repeated, Spec, Upper
from grouphead.spec.data import DataSpec
from grouphead.spec.solver import SolverSpec
from grouphead.spec.validation import validate
from grouphead.spec.yaml_text import parse_yaml
from tests.spec.refusals import refusal


class Filler(Spec):
    std: float = 1


class Options(Spec):
    num_output: PositiveCount
    kernel_size: Repeated[PositiveCount] = ()
    pool: Upper[Literal["MAX", "AVE"]] = "MAX"
    bias_term: bool = True
    filler: Filler | None = None
    fillers: Repeated[Filler] = ()
    label: str = Field(default="a", min_length=1)


def read(model, text, **keywords):
    document = parse_yaml(text, "job.yaml")
    return validate(model, document.value, document.origin, **keywords)


def test_values_are_read_as_people_type_them():
    text = '{num_output: "1e3", kernel_size: "5", pool: ave, bias_term: no, filler: {std: "1e-2"}}'
    assert read(Options, text) == Options(
        num_output=1000, kernel_size=(5,), pool="AVE", bias_term=False, filler=Filler(std=0.01)
    )


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("kernal_size: 3", 'unknown option "kernal_size"; did you mean "kernel_size"?'),
        ("botom: data", 'unknown option "botom"; did you mean "bottom"?'),
        ("filler: {sdt: 1}", 'unknown option "sdt" in filler; did you mean "std"?'),
        ("fillers: {sdt: 1}", 'unknown option "sdt" in fillers; did you mean "std"?'),
        ("fillers: [{}, {x: 1}]", 'unknown option "x" in fillers[1]; choose from std'),
        ("pool: average", 'pool cannot be "average"; did you mean "AVE"?'),
        ("kernel_size: [3, 0]", "kernel_size[1] must be at least 1, not 0"),
        ("kernel_size: 2.5", "kernel_size must be a whole number, not 2.5"),
        ("kernel_size: true", "kernel_size must be a number, not true"),
        ("fillers: [{std: true}]", "fillers[0].std must be a number, not true"),
        ("filler: {std: .nan}", "filler.std must be a finite number, not NaN"),
        ("filler: xavier", 'filler must be a mapping of "key: value" pairs, not "xavier"'),
        ("bias_term: maybe", 'bias_term must be true or false, not "maybe"'),
        ("label: {a: 1}", "label must be text, not a mapping; write it in quotes"),
        ("kernel_size:", "kernel_size is empty; give it a value, or remove it"),
        ("label: ''", "label is empty; give it a value"),
        (
            "pooling_param: {pool: MAX}",
            'unknown option "pooling_param"; write its fields directly in the layer, beside "type"',
        ),
    ],
)
def test_a_fault_has_its_line_cause_and_fix(line, message):
    refused = refusal(read, Options, f"num_output: 1\n{line}", layer="conv2")
    assert refused == f'job.yaml:2: layer "conv2": {message}'


def test_a_misspelt_key_is_reported_and_not_its_absence():
    assert 'did you mean "num_output"?' in refusal(read, Options, "num_outputs: 1")
    assert refusal(read, Options, "pool: MAX") == 'job.yaml:1: key "num_output" is missing; add it'


def test_a_missing_space_is_named():
    assert "with a space after the colon" in refusal(read, Options, "{num_output:1}")


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("{format: nzp}", 'train.format cannot be "nzp"; did you mean "npz"?'),
        (
            "{path: a}",
            'train needs a "format"; choose from idx, npz, cifar, lmdb, leveldb, hdf5, '
            "image_list, image_folder, image_mask, tar, text, python",
        ),
        ("{format: npz}", 'key "path" in train is missing; add it'),
        (
            "{format: NPZ, path: a, label: b}",
            'unknown key "label" in train; choose from augment, format, path, shuffle, threads, '
            "transform",
        ),
    ],
)
def test_a_source_is_checked_against_its_own_format(source, message):
    assert refusal(read, DataSpec, f"\ntrain: {source}") == f"job.yaml:2: {message}"


def test_a_validator_speaks_for_itself():
    assert refusal(read, SolverSpec, "{base_lr: 1, max_iter: 1, lr_policy: exp}") == (
        'job.yaml:1: lr_policy "exp" needs gamma; add it'
    )
