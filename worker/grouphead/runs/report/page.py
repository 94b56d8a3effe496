"""Puts the report together. It has no scripts, and loads nothing from elsewhere."""

import math
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from typing import Any

import numpy as np

from grouphead.errors import InputError
from grouphead.formats.atomic import publish
from grouphead.formats.job_files import dump_job
from grouphead.formats.weights import finished_early_at
from grouphead.ir.shapes import describe
from grouphead.runs.best import best_matrix, read_best
from grouphead.runs.curves import Series, read_series
from grouphead.runs.folder import OutputFolder
from grouphead.runs.record import Record, SourceRecord
from grouphead.runs.report.charts import HEIGHT, WIDTH, Chart, chart
from grouphead.runs.report.classes import view_of
from grouphead.spec.data import SourceSpec, Split
from grouphead.spec.job import JobSpec
from grouphead.spec.net import Phase
from grouphead.training.control.validation import Best
from grouphead.training.totals.matrix import Matrix

_MAX_OUTPUTS = 24


def write_report(
    folder: OutputFolder,
    job: JobSpec,
    step: int,
    workers: int,
    on_gpus: bool,
    matrix: Matrix | None = None,
    matrix_step: int = 0,
) -> None:
    """`matrix` is the latest. That of the best weights is shown in its place, if there is one."""
    best, record = read_best(folder.path) if job.solver.keep_best else None, None
    with suppress(InputError):
        record = Record.read(folder.path)
    if best and (kept := best_matrix(folder, matrix.source if matrix else None)):
        matrix, matrix_step = kept, best.step
    rows, stopped_at = folder.read_metrics(), step if step < job.solver.max_iter else None
    page = render_report(
        job,
        rows,
        workers=workers,
        on_gpus=on_gpus,
        stopped_at=stopped_at,
        is_out_of_patience=stopped_at is not None and _is_out_of_patience(folder, step),
        best=best,
        record=record,
        matrix=matrix,
        matrix_step=matrix_step,
    )
    publish(folder.report, page)


def _is_out_of_patience(folder: OutputFolder, step: int) -> bool:
    with suppress(InputError, OSError):
        return finished_early_at(folder.weights) == step
    return False


def render_report(
    job: JobSpec,
    rows: Iterable[Mapping[str, Any]],
    *,
    workers: int,
    on_gpus: bool,
    stopped_at: int | None = None,
    is_out_of_patience: bool = False,
    best: Best | None = None,
    record: Record | None = None,
    matrix: Matrix | None = None,
    matrix_step: int = 0,
) -> bytes:
    import jinja2  # Here, to keep it off the path to the first step.

    series = read_series(rows)
    times, rates = series.pop("time", {}), series.pop("lr", {})
    names = sorted(series, key=lambda name: name != "loss")
    outputs = {name: series[name] for name in names[:_MAX_OUTPUTS]}
    speed = times["train"].rate(job.batch_size) if "train" in times else None
    speed = speed if speed is not None and speed.values else None
    pages = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    pages.filters.update(number=_number, brief=_brief)
    page = pages.get_template("page.html").render(
        job=job,
        workers=workers,
        on_gpus=on_gpus,
        stopped_at=stopped_at,
        is_out_of_patience=is_out_of_patience,
        figures=_figures(outputs, times, speed, best),
        charts=_charts(outputs, speed, rates.get("train"), job.solver.max_iter),
        date=_date(times),
        best=best or _best_of(series),
        data=[_data_row(job, source) for source in (record.sources if record else ())],
        classes=matrix and view_of(matrix),
        matrix_step=matrix_step,
        has_training_rows="train" in times,
        left_out=len(names) - len(outputs),
        job_text=dump_job(job),
        width=WIDTH,
        height=HEIGHT,
    )
    return page.encode(errors="backslashreplace")


def _date(times: Mapping[str, Series]) -> str:
    """Of the last row. Its reader may be in another time zone than the worker was."""
    known = filter(math.isfinite, (series.values[-1] for series in times.values()))
    return f"{datetime.fromtimestamp(max(known, default=time.time()), UTC):%Y-%m-%d at %H:%M} UTC"


def _best_of(series: Mapping[str, Mapping[str, Series]]) -> Best | None:
    """For a job that names no output to watch: of an accuracy, or else of the loss."""
    names = [name for name in series if "acc" in name.rpartition("/")[2].lower()]
    for name in (*names, "loss"):
        if (tests := series.get(name, {}).get("test")) and len(tests.values) > 1:
            values = np.array(tests.values) * (-1 if name == "loss" else 1)
            if not np.isnan(values).all():
                at, is_loss = int(np.nanargmax(values)), name == "loss"
                return Best(
                    name, tests.values[at], int(tests.steps[at]), "min" if is_loss else "max"
                )
    return None


def _data_row(job: JobSpec, source: SourceRecord) -> dict[str, str]:
    spec = job.data.train if source.net == "train" else job.data.test
    if source.layer is not None:
        layers = job.layers_in(Phase.TRAIN if source.net == "train" else Phase.TEST)
        paths = (each.options.get("source") for each in layers if each.name == source.layer)
        told = " ".join(map(str, [f'layer "{source.layer}"', *filter(None, paths)]))
    elif isinstance(spec, Split):
        told = f"{spec.split:.0%} of that, held out"
    else:
        told = " ".join(_parts_of(spec))
    shapes = (source.fed_shapes or source.shapes).items()
    return {
        "net": source.net,
        "source": told,
        "shapes": ", ".join(
            f"{blob} {describe(shape)}" if shape else blob for blob, shape in shapes
        ),
        "samples": "" if source.samples is None else f"{source.samples:,}",
        "classes": f"{len(source.classes):,}" if source.classes else "",
    }


def _parts_of(spec: SourceSpec | None) -> Iterator[str]:
    """Its format, and where it lies."""
    values = {} if spec is None else spec.model_dump()
    for key in ("format", "path", "data", "module", "source"):
        if isinstance(value := values.get(key), tuple):
            yield value[0] + f" and {len(value) - 1:,} more" * (len(value) > 1)
        elif value:
            yield value


def _figures(
    outputs: Mapping[str, Mapping[str, Series]],
    times: Mapping[str, Series],
    speed: Series | None,
    best: Best | None,
) -> list[tuple[str, str]]:
    """Each output's last value: from the test data, if it was ever evaluated.

    A run that keeps its `best` weights shows their test results, as its confusion matrix does.
    """
    figures = []
    for name, by_phase in outputs.items():
        phase = "test" if "test" in by_phase else "train"
        series, label, at = by_phase[phase], f"{phase} {name}", -1
        if best and phase == "test" and best.step in series.steps[:-1]:
            label, at = f"{label}, at step {best.step:,}", list(series.steps).index(best.step)
        figures.append((label, _number(series.values[at])))
    if speed is not None:
        figures.append(("samples/s, median", _number(float(np.median(speed.values)))))
        span = np.ptp(np.concatenate([series.values for series in times.values()]))
        if math.isfinite(span):
            figures.append(("from first row to last", str(timedelta(seconds=math.ceil(span)))))
    return figures


def _charts(
    outputs: Mapping[str, Mapping[str, Series]], speed: Series | None, lr: Series | None, steps: int
) -> list[Chart]:
    charts = [chart(name, by_phase, steps, from_zero=False) for name, by_phase in outputs.items()]
    for title, series in (("samples per second", speed), ("learning rate", lr)):
        if series is not None:
            charts.append(chart(title, {"train": series}, steps, from_zero=True))
    return charts


def _brief(count: int) -> str:
    """A count of pixels would not fit in a cell."""
    for size, unit in ((10**9, "G"), (10**6, "M"), (10**3, "k")):
        if count >= 10 * size:
            return f"{count / size:.0f}{unit}"
    return str(count)


def _number(value: float) -> str:
    if not math.isfinite(value):
        return "not finite"
    return f"{value:,.0f}" if 1e3 <= abs(value) < 1e9 else f"{value:.4g}"
