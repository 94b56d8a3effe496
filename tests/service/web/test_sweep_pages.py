import re

import pytest

from grouphead_service.sweep_status import TrialStatus
from grouphead_service.web.sweep_pages import plots
from tests.service.staged_sweeps import complete, submit_sweep, sweep_request
from tests.service.staging import Host


def plot_of(values):
    trials = [TrialStatus(None, {"x": x}, index / 10) for index, x in enumerate(values)]
    (plot,) = plots(trials, ["x"])
    return plot, {str(trial.parameters["x"]): x for x, _, trial in plot.dots}


def test_rates_get_a_logarithmic_axis_and_even_values_a_linear_one():
    plot, places = plot_of([1e-5, 1e-4, 1e-3, 1e-2, 1e-1])
    assert (plot.is_x_logarithmic, sorted(places.values())) == (True, [0, 100, 200, 300, 400])
    plot, places = plot_of([1, 25, 50, 75, 100])
    assert (plot.is_x_logarithmic, places["25"], places["100"]) == (False, 100, 400)


@pytest.mark.parametrize(
    ("values", "labels"),
    [
        ([0.01, 0, 1e-4], ["0", "0.0001", "0.01"]),
        (["b", True, [1], None], ["[1]", "b", "null", "true"]),
    ],
)
def test_a_few_values_are_shown_by_name(values, labels):
    assert [label for _, label in plot_of(values)[0].x] == labels


def test_extreme_values_are_drawn_or_left_out():
    assert len(plot_of([10**30, 1, 2, 3, 4])[1]) == len(plot_of([10**400, 1, 2, 3, 4])[1]) == 5
    assert plots([TrialStatus(None, {"x": 1}, float("nan"))], ["x"]) == []


def test_a_sweeps_page(server, visit):
    marked = {"solver.type": "<i>secret</i>"}
    request = sweep_request(marked, {"solver.type": "SGD"}, {}, name="<b>rates</b>")
    sweep, (first, second, _) = submit_sweep(server, request)
    ann, bob = visit("ann"), visit("bob")
    assert "The plots appear with the first test result" in ann.get(f"/sweeps/{sweep}").text
    host = Host(server, devices=["cpu"])
    complete(host, first, (90, 0.5))
    complete(host, second, (90, 0.75))
    page = ann.get(f"/sweeps/{sweep}")
    assert re.findall('id="job-(.*?)"', page.source)[:2] == [second, first]
    assert "accuracy by solver.type" in page.text
    assert "<i>secret</i>" in page.text
    assert not re.search("<i>|<b>rates", page.source)
    assert "secret" not in bob.get(f"/sweeps/{sweep}").source
    for path in "/", "/sweeps", f"/jobs/{first}":
        assert f'href="/sweeps/{sweep}"' in bob.get(path).source
    assert bob.post(f"/sweeps/{sweep}/cancel").status == 403
    assert ann.post(f"/sweeps/{sweep}/delete").status >= 400
    assert ann.post(f"/sweeps/{sweep}/cancel", force="1").status == 303
    assert ann.get("/sweeps/s0000").status == 404
