"""The command that scores a trained model: `evaluate`."""

import math
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import grouphead
from grouphead import front
from grouphead_service.cli import options, output
from grouphead_service.cli.exit_codes import ExitCode

if TYPE_CHECKING:
    from grouphead.host.devices import HostDevice
    from grouphead.spec.job import JobSpec

_CLASSES_SHOWN = 20
_ERRORS_SHOWN = 10


def add_evaluate_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="an output folder, or a job file or Caffe solver file")
    add("--weights", type=Path, metavar="W", help="a file, or a folder's best or last")
    add(
        "--set",
        action="append",
        default=[],
        metavar="a.b=v",
        help="change a field of the job, as in data.test=DIR",
    )
    add("--workers", type=options.count, metavar="N", help="divide the data among N workers")
    add("--device", type=options.device, default="auto", metavar="D", help="auto, cpu or cuda")
    add("--gpus", type=options.gpu_ids, metavar="0,2", help="the GPUs to take, one for each worker")
    add("--json", action="store_true", help="print the outcome as one JSON value")


def execute_evaluate(arguments: Namespace) -> ExitCode:
    def choose(job: "JobSpec") -> list["HostDevice"]:
        from grouphead.host.devices import choose_devices

        return choose_devices(job, arguments.gpus, output.notice)

    given = arguments.model, arguments.set
    # These would contradict each other here as they do for `run`.
    options.job_changes(arguments)
    workers = arguments.workers or len(arguments.gpus or "1")
    with output.prints_to_stderr():
        if workers == 1 and not arguments.gpus:
            found = grouphead.evaluate(*given, weights=arguments.weights, device=arguments.device)
        else:
            from grouphead_service.cli.local_runs import run_as_is

            kind = "cuda" if arguments.gpus else arguments.device
            found = front.evaluate_on(*given, arguments.weights, workers, kind, choose, run_as_is)
    if arguments.json:
        output.print_json(_as_json(found))
    else:
        output.print_result("\n".join(_lines(found)))
    return ExitCode.SUCCESS


def _as_json(found: "front.EvaluationResult") -> dict[str, object]:
    confusion = found.confusion
    return {
        "test": {name: x if math.isfinite(x) else None for name, x in found.results.items()},
        "classes": list(found.classes),
        "confusion": None if confusion is None else confusion.tolist(),
        "by_class": found.by_class,
        "error": None,
    }


def _lines(found: "front.EvaluationResult") -> Iterator[str]:
    """The results are as `run` prints them."""
    for name in sorted(found.results, key=lambda name: name != "loss"):
        yield f"{' '.join(name.split())} {output.number(found.results[name])}"
    if (matrix := found._matrix) is None:
        return
    names, errors, rows = matrix.classes, matrix.errors, matrix.by_class()
    yield f"\n{errors[:, 2].sum():,} of {matrix.total:,} {matrix.unit}s are wrong."
    if len(names) <= _CLASSES_SHOWN:
        counts = matrix.among(range(len(names)))[:, :-1].tolist()
        yield "A row is a true class, and a column is the class that the net chose.\n"
        # Long names would make the table too wide, so then the rows' numbers head the columns.
        is_short = sum(map(len, names)) <= 60
        titles = [name if is_short else f"{at} {name}" for at, name in enumerate(names)]
        header = ["", *(names if is_short else map(str, range(len(names))))]
        header[1:] = [" ".join(name.split()) for name in header[1:]]
        lines = ([title, *row] for title, row in zip(titles, counts, strict=True))
        yield output.table(header, lines, len(names))
    else:
        pairs = ([names[a], names[b], n] for a, b, n in errors[:_ERRORS_SHOWN].tolist())
        yield f"These are the commonest errors and the worst of the {len(names):,} classes.\n"
        yield output.table(["true class", "taken for", f"{matrix.unit}s"], pairs, 1)
        rows = sorted(rows, key=lambda row: (row.f1, -row.labels))[:_ERRORS_SHOWN]
    figures = ([row.name, row.labels, *(f"{x:.4f}" for x in row[2:])] for row in rows)
    header = ["class", f"{matrix.unit}s", "precision", "recall", "f1", "iou"]
    yield "\n" + output.table(header, figures, 5)
