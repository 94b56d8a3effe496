"""Every layer type against central differences in float64. The cases are in gradient_cases.py."""

import pytest

import grouphead
from tests.layers.gradient_cases import NO_GRADIENT, all_cases
from tests.layers.single import core_types


@pytest.mark.parametrize("case", all_cases(), ids=str)
def test_backward_is_the_derivative_of_forward(case):
    grouphead.check_gradients({"type": case.type}, case.arrays(), tolerance=1e-6, **case.options)


def test_every_type_has_a_case_or_no_gradient():
    checked = {case.type for case in all_cases()}
    exempt = set(NO_GRADIENT)
    assert checked | exempt == set(core_types())
    assert checked.isdisjoint(exempt)
