import math

import pytest

from grouphead.runs.curves import Curve, Series, spread


@pytest.mark.parametrize(
    ("length", "starts"), [(0, []), (3, [0, 1, 2]), (5, [0, 2, 4]), (12, [0, 3, 6, 9])]
)
def test_stretches_cover_all_and_are_no_more_than_asked(length, starts):
    assert [*spread(length, 4)] == starts


def test_a_point_leaves_out_rows_that_are_not_finite():
    curve = Curve.of(Series(range(800), [math.nan, math.nan, 3, math.nan, *[1, 2] * 398]))
    assert math.isnan(curve.mean[0])
    assert (curve.mean[1:3].tolist(), curve.low[2], curve.high[2]) == ([3, 1.5], 1, 2)
