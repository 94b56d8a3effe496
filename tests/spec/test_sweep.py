import math

import pytest

from grouphead.errors import InputError
from grouphead.spec.sweep import HalvingSpec, expand, read_sweep
from grouphead.spec.yaml_text import parse_yaml


def document_of(parameters, more=""):
    text = f"job: job.yaml\nmetric: accuracy\nparameters: {{{parameters}}}\n{more}"
    return parse_yaml(text, "sweep.yaml")


def trials(parameters, more=""):
    document = document_of(parameters, more)
    found = expand(read_sweep(document), document.at("parameters"))
    return [tuple(change.value.value for change in each.values()) for each in found]


def test_a_grid_has_every_combination_in_order():
    assert trials("a: [1e-2, x], b: [[1, 2], null], c: 5") == [
        (0.01, [1, 2], 5),
        (0.01, None, 5),
        ("x", [1, 2], 5),
        ("x", None, 5),
    ]


def test_draws_are_seeded_and_more_trials_only_add_to_them():
    space = "a: {uniform: [0, 1]}, b: [1, 2]"
    assert trials(space, "trials: 9")[:4] == trials(space, "trials: 4\nseed: 0")
    assert not set(trials(space, "trials: 9")) & set(trials(space, "trials: 9\nseed: 1"))


def test_each_range_is_even_on_its_own_scale():
    space = "a: {uniform: [0.999, 1]}, b: {log_uniform: [1e-5, 1e-1]}, c: {integers: [1, 4]}"
    a, b, c = zip(*trials(space, "trials: 1000"), strict=True)
    quarters = [
        [min(int((x - 0.999) * 4000), 3) for x in a],
        [min(math.floor(math.log10(x)) + 5, 3) for x in b],
        [x - 1 for x in c],
    ]
    for each in quarters:
        assert set(each) == {0, 1, 2, 3}
        # Three and a half standard deviations of a binomial count.
        assert [each.count(index) for index in range(4)] == pytest.approx([250] * 4, abs=48)
    assert {type(x) for x in c} == {int}
    assert all(x == float(f"{x:.4g}") for x in b)


def test_no_trial_is_drawn_twice(caplog):
    assert len(set(trials("a: [1, 2, 3], b: {integers: [1, 4]}", "trials: 11"))) == 11
    assert not caplog.text
    assert trials("a: {integers: [-1, 1]}", "trials: 20") == [(-1,), (0,), (1,)]
    assert "the parameters make 3" in caplog.text


@pytest.mark.parametrize(
    ("text", "halving"),
    [("", None), ("no", None), ("true", HalvingSpec()), ("{factor: 2}", HalvingSpec(factor=2))],
)
def test_halving_is_a_switch_or_a_mapping(text, halving):
    assert read_sweep(document_of("a: [1]", f"halving: {text}")).halving == halving


@pytest.mark.parametrize(
    ("parameters", "more", "message"),
    [
        ("a: {loguniform: [1, 2]}", "", ':3: a: "loguniform" .* did you mean "log_uniform"'),
        ("solver: {base_lr: [1, 2]}", "", "written with dots"),
        ("a: {uniform: [1, 2]}", "", "needs a number of trials"),
        ("a: {uniform: [2, 1]}", "trials: 2", "is not below"),
        ("a: {uniform: [1, 2, 3]}", "trials: 2", "takes two numbers"),
        ("a: {uniform: [1, .inf]}", "trials: 2", "finite"),
        ("a: {log_uniform: [0, 1]}", "trials: 2", "above 0"),
        ("a: {integers: [1, 2.5]}", "trials: 2", "whole number"),
        ("a: []", "", "has no values"),
        ("a: '1, 2'", "", "in brackets"),
        ("a: [0.1, 1e-1]", "", "twice"),
        ("a: [.nan]", "", "not finite"),
        ("a: [1], a.b: [2]", "", "set the same thing"),
        ("a..b: [1]", "", "not a job's key"),
        ("a: [1]", "trials: 1001", ":4: trials must be at most 1,000"),
        (", ".join(f"k{i}: [1, 2]" for i in range(10)), "", "1,024 trials"),
        ("a: [1]", "halving: often", ":4: halving must be true or false"),
        ("a: [1]", "trails: 3", 'did you mean "trials"'),
    ],
)
def test_a_fault_is_named_with_its_line(parameters, more, message):
    with pytest.raises(InputError, match=message) as caught:
        trials(parameters, more)
    assert str(caught.value).startswith("sweep.yaml:")


def test_what_a_job_reads_as_text_is_kept_as_it_was_typed():
    found = trials("environment.variables.X: [010, 1.10, 1.1, yes, 1e3, null]")
    assert found == [("010",), ("1.10",), ("1.1",), ("yes",), ("1e3",), (None,)]
    nested = trials("environment: [{variables: {X: 1.10}}], tags: [[07]], solver.gamma: [1.10]")
    assert nested == [({"variables": {"X": "1.10"}}, ["07"], 1.1)]
