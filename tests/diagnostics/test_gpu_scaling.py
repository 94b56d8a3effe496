"""The arithmetic of the estimate in docs/performance.md, against cases worked by hand."""

import pytest

from benchmarks.gpu_scaling import Bucket, Link, ring_seconds, step_seconds

_SLOW = Link(rate=1e9, latency=1e-3)


def test_a_ring_goes_at_the_pace_of_its_slowest_link():
    assert ring_seconds(3e9, 8, _SLOW) == pytest.approx(14 * (3e9 / 8 / 300e9 + 2e-6))
    # 30 hops of a sixteenth each, of which one in eight is between hosts.
    latency = (7 * 2e-6 + 1e-3) / 8
    assert ring_seconds(16e9, 16, _SLOW) == pytest.approx(30 * (1 + latency))


def test_only_what_outlasts_the_backward_pass_adds_to_a_step():
    each = ring_seconds(4e8, 16, _SLOW)
    early, last = Bucket(10**8, 0, ready=0.5), Bucket(10**8, 0, ready=1)
    assert step_seconds(3, [early, last], 16, _SLOW, False) == pytest.approx(3 + each)
    assert step_seconds(3, [early, early, last], 16, _SLOW, False) == pytest.approx(2 + 3 * each)
