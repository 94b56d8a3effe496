import math
import re
from html.parser import HTMLParser

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from grouphead import load_job
from grouphead.runs.curves import Curve, Series
from grouphead.runs.report.charts import HEIGHT, chart
from grouphead.runs.report.page import render_report
from tests.training.jobs import samples, write_job


class Page(HTMLParser):
    def __init__(self, job, rows):
        super().__init__()
        self.elements, self.texts = [], []
        self.source = render_report(job, rows, workers=2, on_gpus=False).decode()
        self.feed(self.source)

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, dict(attributes)))

    def handle_data(self, text):
        self.texts += [text.strip()] if text.strip() else []

    def figure(self, label):
        return self.texts[self.texts.index(label) + 1]

    def lines(self):
        return [found["d"] for _, found in self.elements if found.get("class") == "line"]


def job_of(folder, steps=4, **fields):
    return load_job(write_job(folder, solver={"max_iter": steps}, **fields))


def row(step, phase="train", **values):
    return {"step": step, "phase": phase, "time": 100 + step / 2, "lr": 0.1, **values}


def test_figures_and_curves_are_those_of_the_rows(tmp_path):
    rows = [row(1, loss=5), row(2, loss=2.5), row(4, loss=0), row(4, "test", loss=1, accuracy=0.75)]
    page = Page(job_of(tmp_path, test=samples()), rows)
    assert (page.figure("test loss"), page.figure("test accuracy")) == ("1", "0.75")
    assert page.figure("samples/s, median") == "16"  # Batches of 8, at two steps a second.
    assert page.figure("batch_size") == "8"
    # The plot is 400 by 200, for steps 0 to 4 and losses 0 to 5.
    assert page.lines()[:2] == ["M100,0 200,100 400,200", "M400,160"]
    assert "no test data" not in page.source


def test_users_text_stays_text_and_nothing_is_loaded(tmp_path):
    text = '"><script src=x></script></pre>{{ 7 * 7 }}&amp;'
    page = Page(job_of(tmp_path, name=text), [row(1, **{text: 1, "\udc80": 2})])
    assert page.texts.count(text) == 2  # The heading, and the chart's.
    assert not [
        tag for tag, found in page.elements if tag == "script" or {"src", "href"} & {*found}
    ]


def test_a_run_with_no_rows_says_what_to_set(tmp_path):
    page = Page(job_of(tmp_path, steps=0), [])
    assert {"solver.display", "data.test"} <= set(page.texts)


def test_a_line_breaks_where_a_value_is_not_finite(tmp_path):
    losses = [5, 0, None, 5]
    page = Page(job_of(tmp_path), [row(n, loss=v, bad=math.nan) for n, v in enumerate(losses, 1)])
    assert page.lines()[:2] == ["M100,0 200,200M400,0", ""]
    assert {"1 not finite", "4 not finite"} <= set(page.texts)
    assert page.figure("train bad") == "not finite"


def test_a_point_keeps_the_mean_and_extremes_of_its_rows():
    values = np.tile([1.0, 2, 6, np.nan], 400)
    curve = Curve.of(Series(np.arange(1600.0), values))
    assert curve.steps[:2].tolist() == [1.5, 5.5]
    assert (set(curve.mean), set(curve.low), set(curve.high)) == ({3}, {1}, {6})


@pytest.mark.parametrize("count", [20_000, pytest.param(1_000_000, marks=pytest.mark.slow)])
def test_many_rows_make_a_small_page_that_shows_one_spike(tmp_path, count):
    rows = (row(step, loss=50 if step == 777 else 1) for step in range(1, count + 1))
    page = Page(job_of(tmp_path, count), rows)
    assert len(page.source) < 60_000
    band = next(found["d"] for _, found in page.elements if found.get("class") == "band")
    assert len(re.findall(",0[ Z]", band)) == 1


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(st.floats(width=32, allow_infinity=False), min_size=1, max_size=5), st.booleans())
def test_any_values_fall_within_the_chart(values, from_zero):
    series = Series(np.arange(float(len(values))), np.array(values))
    drawn = chart("", {"train": series}, len(values), from_zero=from_zero)
    heights = [y for _, y, _, _ in drawn.lines[0].dots]
    assert len(heights) == np.isfinite(values).sum()
    assert all(0 <= y <= HEIGHT for y in heights)
    assert 2 <= len({label for _, label in drawn.y.labels}) <= 8
