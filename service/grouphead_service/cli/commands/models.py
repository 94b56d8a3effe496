"""Commands that read or write a model: `draw`, `predict`, `export` and `import`."""

import math
import os
import re
import sys
import time
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import grouphead
from grouphead import front
from grouphead.errors import InputError
from grouphead_service.cli import options, output
from grouphead_service.cli.exit_codes import ExitCode

_LINE_SECONDS = 10.0
_CLASSES_LISTED = 10


def add_draw_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("model", type=Path, metavar="MODEL", help="a job, output folder, or YAML or prototxt net")
    add(
        "--out",
        type=Path,
        metavar="FILE",
        help="a .svg, .png, .pdf or .dot (default: NAME-net.svg)",
    )
    add(
        "--phase",
        type=str.lower,
        choices=("train", "test"),
        default="train",
        help="the net to draw",
    )
    add("--set", action="append", default=[], metavar="a.b=v", help="change a field of the job")
    add("--json", action="store_true", help="print the outcome as one JSON value")


def execute_draw(arguments: Namespace) -> ExitCode:
    with output.prints_to_stderr():
        path = front.draw_picture(arguments.model, arguments.out, arguments.phase, arguments.set)
    if arguments.json:
        output.print_json({"path": str(path), "error": None})
    else:
        output.print_result(str(path))
    return ExitCode.SUCCESS


def add_predict_arguments(parser: ArgumentParser) -> None:
    add_model_arguments(parser)
    add = parser.add_argument
    given = parser.add_mutually_exclusive_group(required=True).add_argument
    given(
        "--input",
        type=Path,
        nargs="+",
        action="extend",
        metavar="IN",
        help="an npz or npy file, images and folders of them, or .txt files to continue",
    )
    given(
        "--prompt", action="append", metavar="TEXT", help="a text for a language model to continue"
    )
    add(
        "--out",
        metavar="OUT",
        help="a .csv for the labels, a folder/ for masks, or an .npz for all outputs "
        "(default: print the labels)",
    )
    add("--device", default="auto", metavar="D", help="auto, cpu, cuda or cuda:N")
    add("--batch-size", type=options.count, metavar="N", help="the samples in one pass")
    add(
        "--channel-order",
        type=str.lower,
        choices=("bgr", "rgb"),
        help="the order in which the model takes an image's colours (default: as it was trained)",
    )
    add = parser.add_argument_group("text").add_argument
    add(
        "--tokens",
        type=options.count,
        default=50,
        metavar="N",
        help="how many to add (default: 50)",
    )
    add(
        "--temperature",
        type=float,
        default=0,
        metavar="T",
        help="above 0, draw each token in place of taking the likeliest",
    )
    add("--seed", type=options.whole_number, default=0, metavar="N", help="decides those draws")


def execute_predict(arguments: Namespace) -> ExitCode:
    if arguments.prompt or all(path.suffix.lower() == ".txt" for path in arguments.input):
        return _continue_texts(arguments)
    out = None if arguments.out is None else Path(arguments.out)
    wants_labels = out is None or out.suffix.lower() == ".csv"
    with output.prints_to_stderr(), _progress() as show:
        results = grouphead.predict(
            arguments.model,
            arguments.input,
            out=arguments.out,
            labels=wants_labels,
            device=arguments.device,
            batch_size=arguments.batch_size,
            channel_order=arguments.channel_order,
            progress=show,
            **_model_settings(arguments),
        )
    shapes = {name: values.shape for name, values in results.items()}
    outcome: dict[str, object] = {"out": out and str(out), "arrays": shapes}
    if wants_labels:
        files = results["files"].tolist() if "files" in results else range(len(results["class"]))
        rows = list(
            zip(files, results["class"].tolist(), results["probability"].tolist(), strict=True)
        )
        outcome["labels"] = [
            {"file": file, "class": name, "probability": None if math.isnan(share) else share}
            for file, name, share in rows
        ]
        lines = [_label_table(rows)] if out is None else [f"Wrote {out}", *_class_lines(rows)]
    elif "masks" in results and results["masks"].dtype.kind == "U":
        outcome["masks"] = masks = results["masks"].tolist()
        lines = [f"Wrote {masks[0]}" + f" and {len(masks) - 1:,} more" * (len(masks) > 1)]
    else:
        lines = [f"Wrote {out}", *_shape_lines(shapes)]
    if arguments.json:
        output.print_json(outcome | {"error": None})
    else:
        output.print_result("\n".join(lines))
    return ExitCode.SUCCESS


def _label_table(rows: Sequence[tuple[object, str, float]]) -> str:
    cells = ([file, name, f"{share:.4f}"] for file, name, share in rows)
    return output.table(["file", "class", "probability"], cells, 1)


def _class_lines(rows: Sequence[tuple[object, str, float]]) -> list[str]:
    counts = Counter(" ".join(name.split()) or "-" for _, name, _ in rows)
    lines = [f"  {name}: {count:,}" for name, count in counts.most_common(_CLASSES_LISTED)]
    return lines + [f"  and {len(counts) - len(lines):,} more classes"] * (len(counts) > len(lines))


def _continue_texts(arguments: Namespace) -> ExitCode:
    if arguments.out is not None:
        raise InputError("text is printed; to save it, send stdout to a file in place of --out")
    settings = {key: getattr(arguments, key) for key in ("tokens", "temperature", "seed", "device")}
    with output.prints_to_stderr():
        prompts = arguments.prompt or arguments.input
        texts = front.continue_texts(arguments.model, arguments.weights, prompts, **settings)
    if arguments.json:
        rows = [{"prompt": prompt, "text": text} for prompt, text in texts]
        output.print_json({"texts": rows, "error": None})
    else:
        output.print_result("\n\n".join(prompt + text for prompt, text in texts))
    return ExitCode.SUCCESS


@contextmanager
def _progress() -> Iterator[Callable[[int, int], None]]:
    """A bar on a terminal, and elsewhere a line every few seconds and at the end."""
    if sys.stderr.isatty() and os.environ.get("TERM") != "dumb":
        from rich import console, progress

        columns = (
            progress.BarColumn(24),
            progress.MofNCompleteColumn(),
            progress.TimeRemainingColumn(),
        )
        terminal = console.Console(stderr=True, markup=False, emoji=False, soft_wrap=True)
        with progress.Progress(*columns, console=terminal, redirect_stdout=False) as bar:
            task = bar.add_task("", total=None)
            yield lambda done, total: bar.update(task, completed=done, total=total)
        return
    due = time.monotonic() + _LINE_SECONDS

    def show(done: int, total: int) -> None:
        nonlocal due
        if done == total or time.monotonic() >= due:
            output.say(f"{done}/{total} samples")
            due = time.monotonic() + _LINE_SECONDS

    yield show


def add_export_arguments(parser: ArgumentParser) -> None:
    add_model_arguments(parser)
    add = parser.add_argument
    add("--to", type=str.lower, choices=("caffe", "onnx", "hub"), required=True, help="the format")
    add(
        "--out",
        type=Path,
        required=True,
        metavar="PATH",
        help="the ONNX file, or a folder; for Caffe also the name of either of its two files",
    )


def execute_export(arguments: Namespace) -> ExitCode:
    with output.prints_to_stderr():
        settings = _model_settings(arguments)
        done = grouphead.export(arguments.model, arguments.out, to=arguments.to, **settings)
    files = list(map(str, done.files))
    if arguments.json:
        shapes = {"inputs": done.inputs, "outputs": done.outputs}
        output.print_json({"files": files, **shapes, "error": None})
    else:
        lines = _shape_lines(done.inputs, "input ")
        lines += _shape_lines(done.outputs, "output ")
        output.print_result(
            "\n".join([f"Wrote {(', ' if files[2:] else ' and ').join(files)}", *lines])
        )
    return ExitCode.SUCCESS


def add_import_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("source", type=Path, metavar="SOLVER_OR_NET", help="a prototxt")
    add("--out", type=Path, required=True, metavar="DIR", help="the folder for the YAML files")
    add(
        "--weights",
        action="append",
        metavar="W",
        help="a caffemodel to start from; can be repeated",
    )
    add(
        "--workers",
        type=options.count,
        default=1,
        metavar="N",
        help="the GPUs that Caffe trained on, each with a batch of its own (default: 1)",
    )
    add("--overwrite", action="store_true", help="replace the YAML files that the folder holds")
    add("--json", action="store_true", help="print the files and batch sizes as one JSON value")


def execute_import(arguments: Namespace) -> ExitCode:
    from grouphead.front.caffe import import_files

    given = arguments.source, arguments.out, arguments.weights, arguments.workers
    paths, sizes = import_files(*given, overwrite=arguments.overwrite, say=output.say)
    if arguments.json:
        output.print_json({"files": list(map(str, paths)), **sizes})
    else:
        output.print_result("\n".join(map(str, paths)))
    return ExitCode.SUCCESS


def add_model_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    # No Path, which would drop a slash from hf://.
    add("model", metavar="MODEL", help="an output folder, a net file, hf://OWNER/NAME or an .onnx")
    add(
        "--weights",
        type=Path,
        metavar="W",
        help="the weights, or Caffe2's init net; for an output folder, also `best` or `last`",
    )
    add(
        "--blobs",
        type=options.names,
        action="extend",
        default=[],
        metavar="a,b",
        help="the blobs to output",
    )
    add(
        "--shape",
        type=_shape,
        action="append",
        default=[],
        metavar="[INPUT=]C,H,W",
        help="a sample's shape before the transform, in place of the model's own",
    )
    add(
        "--stage",
        type=options.names,
        action="extend",
        default=[],
        metavar="a,b",
        help="stages to add to the net's, such as deploy",
    )
    add("--level", type=int, metavar="N", help="a level in place of the net's")
    add("--transform", metavar="YAML", help="a transform in place of the model's; {} for none")
    add("--json", action="store_true", help="print the outcome as one JSON value")


def _model_settings(arguments: Namespace) -> dict[str, Any]:
    """The keyword arguments that the engine's `predict` and `export` share."""
    shapes, text = dict(arguments.shape), arguments.transform
    if None in shapes and len(shapes) > 1:
        raise InputError("name the input in each --shape, as in --shape data=3,224,224")
    return {
        "weights": arguments.weights,
        "blobs": arguments.blobs,
        "stage": arguments.stage,
        "level": arguments.level,
        "shape": shapes.get(None, shapes),
        "transform": None if text is None else front.parse_mapping(text, "--transform"),
    }


def _shape_lines(shapes: Mapping[str, Sequence[int]], prefix: str = "") -> list[str]:
    return [f"  {prefix}{name}: {front.describe_shape(shape)}" for name, shape in shapes.items()]


def _shape(text: str) -> tuple[str | None, list[int]]:
    name, _, lengths = text.rpartition("=")
    words = re.split(r"[\s,xX]+", lengths.strip(" ()[],")) if lengths or not name else []
    if not all(re.fullmatch(r"[1-9][0-9]{0,8}", word) for word in words):
        raise ArgumentTypeError(f"{text!r} is not a shape, such as 3,224,224")
    return name or None, list(map(int, words))
