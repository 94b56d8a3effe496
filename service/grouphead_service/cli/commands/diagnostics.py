"""Commands that look for faults and slow parts: `check`, `verify`, `time` and `doctor`."""

import math
import textwrap
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

import grouphead
from grouphead import front
from grouphead.errors import InputError
from grouphead_service.cli import options, output
from grouphead_service.cli.exit_codes import ExitCode

if TYPE_CHECKING:
    from grouphead.host.devices import HostDevice
    from grouphead.spec.job import JobSpec

_SAMPLES_LISTED = 200


def add_check_arguments(parser: ArgumentParser) -> None:
    options.add_job_arguments(parser)
    add = parser.add_argument
    add("--layers", action="store_true", help="audit each Python layer on the job's data")
    add(
        "--skip",
        action="append",
        default=[],
        metavar="LAYER",
        help="leave this layer out of the audit",
    )
    add("--decode", action="store_true", help="decode every image, and list the bad ones")
    add("--preview", metavar="FILE.png", help="draw the first training batch as the net gets it")


def execute_check(arguments: Namespace) -> ExitCode:
    from grouphead.host.devices import choose_devices, describe_workers
    from grouphead.host.environment import become_worker

    if arguments.skip and not arguments.layers:
        raise InputError("--skip leaves a layer out of the audit; add --layers")
    job = options.load_job(arguments)
    devices = choose_devices(job, arguments.gpus, output.notice)
    device = become_worker(devices, job.resources.threads)
    with output.prints_to_stderr():
        report = grouphead.check_job(
            job,
            device=device,
            audit=arguments.layers,
            skip=arguments.skip,
            decode=arguments.decode,
            preview=arguments.preview,
        )
    failed = [finding for finding in report.findings if finding.status == "failed"]
    layers = ", ".join(dict.fromkeys(f'"{finding.layer}"' for finding in failed))
    errors = [f"the audit failed for {layers}"] if failed else []
    if bad := sum(len(data.bad) for data in report.decoded):
        errors.append(
            f"{bad:,} bad sample(s) would stop a run; correct or remove them, or for damaged "
            "images in the job's data set on_damage: skip"
        )
    error = "; and ".join(errors) or None
    sizes = {"batch_size": job.batch_size, "shard_size": job.samples_per_shard}
    if arguments.json:
        settings = {"name": job.name, "device": devices[0].name, "workers": len(devices), **sizes}
        said = {"notices": output.shown_notices, "error": error}
        output.print_json(settings | asdict(report) | said)
    else:
        output.print_result(f"{job.name}: {describe_workers(devices)}")
        output.print_result(", ".join(f"{key} {size}" for key, size in sizes.items()))
        output.print_result("\n".join(_description(report)))
        if arguments.layers:
            output.print_result("\n".join(_audit(report.findings)))
        if arguments.decode:
            output.print_result("\n".join(_decoding(report)))
        if arguments.preview:
            output.print_result(f"\nPreview: {arguments.preview}")
    if error:
        output.say(f"error: {error}")
    return ExitCode.FAILED if error else ExitCode.SUCCESS


def _description(report: "front.JobReport") -> Iterator[str]:
    if report.sources:
        yield from ["", *map(str, report.sources)]
    for role, layers in report.nets.items():
        shown = [each for each in layers if role == "train" or each not in report.nets["train"]]
        if shown:
            yield f"\n{role} net" + (", where it differs" if len(shown) < len(layers) else "")
            yield from _indented([("layer", "type", "tops", "parameters"), *map(_row, shown)])
    yield f"\nParameters: {report.parameters:,}, of which {report.learned_parameters:,} are learned"
    parts = ", ".join(f"{purpose} {_bytes(size)}" for purpose, size in report.memory.items())
    yield f"Memory for each worker: {_bytes(sum(report.memory.values()))} ({parts})"
    if report.weights.loaded or report.weights.unused:
        yield "Weights, by layer:\n" + textwrap.indent(str(report.weights), "  ")
    else:
        yield "Weights: none are loaded, and all start fresh"


def _row(layer: "front.LayerSummary") -> Sequence[str]:
    tops = (
        front.describe_shape(shape)
        if name in (layer.name, "")
        else f"{name}: {front.describe_shape(shape)}"
        for name, shape in layer.tops.items()
    )
    return (
        layer.name,
        layer.type,
        ", ".join(tops),
        ", ".join(map(front.describe_shape, layer.parameters)),
    )


def _decoding(report: "front.JobReport") -> Iterator[str]:
    if not report.decoded:
        yield "\nThe job has no image files and no LMDB to decode."
    for data in report.decoded:
        kinds = {"bad": data.bad, "skipped": data.skipped, "doubtful": data.doubtful}
        found = ", ".join(f"{len(each):,} {kind}" for kind, each in kinds.items() if each)
        yield f"\nDecoded {data.name}: {data.samples:,} samples, {found or 'all sound'}"
        for kind, messages in kinds.items():
            yield from (f"  {kind}: {message}" for message in messages[:_SAMPLES_LISTED])
            if rest := len(messages[_SAMPLES_LISTED:]):
                yield f"  {kind}: {rest:,} more, which --json lists"


def _audit(findings: Sequence["front.Finding"]) -> Iterator[str]:
    if not findings:
        yield "\nThere is no Python layer to audit."
        return
    yield "\nAudit"
    yield from _indented([_finding_row(finding) for finding in findings])
    counts = Counter(finding.status for finding in findings)
    yield ", ".join(f"{status}: {count}" for status, count in counts.items())


def _finding_row(finding: "front.Finding") -> Sequence[str]:
    layer = finding.layer if finding.phase == "train" else f"{finding.layer} ({finding.phase})"
    status = finding.status.upper() if finding.status in ("warning", "failed") else finding.status
    return layer, finding.check, status, finding.message


def _indented(rows: Sequence[Sequence[str]]) -> Iterator[str]:
    return (f"  {line}" for line in output.aligned(rows))


def _bytes(count: int) -> str:
    power = min(int(math.log(max(count, 1), 1024)), 3)
    return f"{count / 1024**power:.1f} {' KMG'[power]}iB" if power else f"{count} B"


def add_verify_arguments(parser: ArgumentParser) -> None:
    options.add_job_arguments(parser)
    add = parser.add_argument
    add("--steps", type=options.count, default=3, metavar="K", help="steps to compare (default: 3)")
    add(
        "--tolerance",
        type=_tolerance,
        default=1e-4,
        metavar="T",
        help="the largest relative difference that counts as rounding (default: %(default)g)",
    )


def execute_verify(arguments: Namespace) -> ExitCode:
    from grouphead.host.devices import choose_devices, describe_workers
    from grouphead_service.cli.local_runs import train_quietly

    def choose(trial: "JobSpec") -> list["HostDevice"]:
        devices = choose_devices(trial, arguments.gpus, output.notice)
        output.say(f"Verifying {job.name}: {describe_workers(devices)}, against one")
        output.say(f"batch_size {job.batch_size}, shard_size {job.samples_per_shard}")
        return devices

    job = options.load_job(arguments)
    with output.prints_to_stderr():
        found = front.verify_job(job, arguments.steps, arguments.tolerance, choose, train_quietly)
    steps, error = found.steps, found.error
    if arguments.json:
        rows = [{"step": s.step, "loss": s.loss, "distance": s.distance} for s in steps]
        settings = {"name": job.name, "workers": found.workers, "shard_size": job.samples_per_shard}
        output.print_json(settings | {"steps": rows, "layer": found.layer, "error": error})
    else:
        for each in steps:
            distance = "" if each.distance is None else f", largest difference {each.distance:.1e}"
            output.print_result(f"step {each.step}: loss {output.number(each.loss)}{distance}")
        if not error:
            output.print_result(f"{found.workers} workers match one.")
    if error:
        output.say(f"error: {error}")
    return ExitCode.FAILED if error else ExitCode.SUCCESS


def _tolerance(text: str) -> float:
    try:
        if 0 < (value := float(text)) < 1:
            return value
    except ValueError:
        pass
    raise ArgumentTypeError(f"{text!r} is not a number between 0 and 1")


def add_time_arguments(parser: ArgumentParser) -> None:
    options.add_job_arguments(parser)
    add = parser.add_argument
    add("--steps", type=options.count, default=10, metavar="K", help="steps to time (default: 10)")
    add("--trace", type=Path, metavar="FILE", help="write a Chrome trace of those steps")


def execute_time(arguments: Namespace) -> ExitCode:
    from grouphead.host.devices import choose_devices, describe_workers
    from grouphead_service.cli.local_runs import train_quietly

    def choose(trial: "JobSpec") -> list["HostDevice"]:
        devices = choose_devices(trial, arguments.gpus, output.notice)
        output.say(f"Timing {job.name}: {describe_workers(devices)}")
        return devices

    job = options.load_job(arguments)
    step, trace, workers = front.time_job(job, arguments.steps, choose, train_quietly)
    if arguments.json:
        output.print_json({"name": job.name, "workers": workers} | asdict(step))
    else:
        _print_times(step, job.batch_size)
    if arguments.trace:
        try:
            arguments.trace.expanduser().write_bytes(trace)
        except OSError as error:
            raise InputError(
                f'cannot write to "{arguments.trace}": {error.strerror}; choose another --trace'
            ) from None
    return ExitCode.SUCCESS


def _print_times(step: "front.StepTime", batch_size: int) -> None:
    total = sum(step.phases.values())

    def cells(*seconds: float) -> list[str]:
        return [*(f"{each * 1e3:.3f}" for each in seconds), f"{sum(seconds) / total:.1%}"]

    rows = []
    for layer in step.layers:
        seconds = [layer.seconds.get(phase, 0) for phase in ("backward", "host copies")]
        forward = sum(layer.seconds.get(phase, 0) for phase in ("data", "forward"))
        rows.append([layer.name, layer.type, *cells(forward, *seconds)])
    header = ("layer", "type", "forward ms", "backward ms", "copies ms", "share")
    output.print_result(output.table(header, rows, numbers=4) + "\n")
    rows = [[phase, *cells(each)] for phase, each in {**step.phases, "step": total}.items()]
    output.print_result(output.table(("phase", "ms", "share"), rows, numbers=2) + "\n")
    output.print_result(f"{batch_size / total:.0f} samples/s")


def add_doctor_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--device", type=options.device, metavar="D", help="check only cpu, or only cuda")
    add("--gpus", type=options.gpu_ids, metavar="0,2", help="check only these GPUs")
    add(
        "--timeout",
        type=options.seconds,
        default=120,
        metavar="S",
        help="seconds that the CPU's workers have, and then the GPUs' (default: %(default)g)",
    )
    add("--json", action="store_true", help="print the outcome as one JSON value")


def _check_sandbox() -> tuple[bool, str]:
    """Whether a cluster's jobs would have one here, and what follows from that."""
    import tempfile

    from grouphead_service.agent.isolation import sandbox

    with tempfile.TemporaryDirectory(prefix="grouphead-doctor-") as folder:
        problem = sandbox.Sandboxes(Path(folder)).problem()
    found = sandbox.what_is_open(problem) if problem else sandbox.what_is_closed()
    return problem is None, f"in a cluster, {found}"


def execute_doctor(arguments: Namespace) -> ExitCode:
    from grouphead_service.cli.local_runs import train_quietly

    if arguments.gpus and arguments.device == "cpu":
        raise InputError("--gpus chooses GPUs to check, and --device cpu leaves them out; give one")
    kind = "cuda" if arguments.gpus else arguments.device or "auto"
    rows = []
    sandbox = _check_sandbox()
    for row in front.check_machine(kind, arguments.gpus, arguments.timeout, train_quietly, sandbox):
        rows.append(row)
        if not arguments.json:
            status = row.status.upper() if row.status in ("warning", "failed") else row.status
            output.print_result(f"{row.device:8}{row.check:15}{status:9}{row.message}")
    failed = ", ".join(f"{row.check} ({row.device})" for row in rows if row.status == "failed")
    error = f"these checks failed: {failed}" if failed else None
    if arguments.json:
        output.print_json({"checks": [asdict(row) for row in rows], "error": error})
    if error:
        output.say(f"error: {error}")
    return ExitCode.FAILED if error else ExitCode.SUCCESS
