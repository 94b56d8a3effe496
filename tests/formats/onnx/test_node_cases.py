"""Every operator that is claimed, on ONNX's own cases."""

from pathlib import Path

import pytest

from grouphead.formats.onnx.translation import OPERATORS
from tests.formats.onnx.node_cases import LIMITS, claimed_cases, kind_of, outcome

_SHAPED_BY_VALUES = {"ConstantOfShape", "If", "Range", "SplitToSequence"}
"""Their cases feed what a net must know beforehand, or give what it cannot. Models test these."""


@pytest.mark.slow
def test_each_case_passes_or_is_refused_for_a_known_limit(tmp_path):
    outcomes = {
        (case.model.graph.node[0].op_type, case.name): outcome(case, tmp_path / "case.onnx")
        for case in claimed_cases()
    }
    others = {key: each for key, each in outcomes.items() if each != "passed"}
    assert {key: each for key, each in others.items() if kind_of(each) not in LIMITS} == {}
    passing = {kind for kind, _ in outcomes.keys() - others.keys()}
    assert {kind for kind, _ in outcomes} - passing <= _SHAPED_BY_VALUES
    assert len(outcomes) - len(others) > 600


def test_the_manual_lists_the_operators():
    page = (Path(__file__).parents[3] / "docs/onnx-models.md").read_text()
    table = page.partition("## Operators")[2].partition("\n\n|")[2].partition("\n\n")[0]
    listed = [name for row in table.splitlines()[2:] for name in row.split("|")[2].split(",")]
    assert sorted(map(str.strip, listed)) == sorted(OPERATORS)
    assert f"{len(OPERATORS)} operators" in page
