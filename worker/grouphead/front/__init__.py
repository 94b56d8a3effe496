"""What the command line asks of the engine beyond its public names. It is private.

Each function imports what it needs when it is called, so that help and the commands of a cluster
start at once, and so that a rank masks its GPU before any library loads.
"""

import os
import signal
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from grouphead.errors import InputError, TrainingError
from grouphead.process.rendezvous.base import RankConsole as RankConsole
from grouphead.process.rendezvous.base import RankOptions as RankOptions

if TYPE_CHECKING:
    from grouphead.deployment.portable_jobs import NamedPath as NamedPath
    from grouphead.deployment.portable_jobs import PortableJob as PortableJob
    from grouphead.diagnostics.audit.recording import Finding as Finding
    from grouphead.diagnostics.doctor.checks import CheckResult
    from grouphead.diagnostics.job_check import JobReport as JobReport
    from grouphead.diagnostics.job_check import LayerSummary as LayerSummary
    from grouphead.diagnostics.timing import StepTime as StepTime
    from grouphead.diagnostics.trials import Train
    from grouphead.diagnostics.verify.verification import StepComparison
    from grouphead.host.devices import HostDevice
    from grouphead.runs.plan import RunPlan as RunPlan
    from grouphead.runs.tester import EvaluationResult as EvaluationResult
    from grouphead.spec.job import JobSpec

ChooseDevices = Callable[["JobSpec"], Sequence["HostDevice"]]


def load_job_to_train(path: Path, changes: Sequence[str], may_resume: bool) -> "JobSpec":
    from grouphead.formats import job_files

    return job_files.load_job_to_train(path, changes, may_resume)


def load_portable_job(
    path: Path, changes: Sequence[str], workers: int, elsewhere: Sequence[Path]
) -> "PortableJob":
    from grouphead.deployment.portable_jobs import PortableJob

    return PortableJob.load(path, changes, workers, elsewhere)


def plan_run(
    job: "JobSpec",
    out: Path | None = None,
    resume: bool = False,
    overwrite: bool = False,
    resume_if_present: bool = False,
) -> "RunPlan":
    """Makes the checks that need no worker, and chooses the output folder. It writes nothing."""
    from grouphead.runs import plan

    return plan.plan_run(job, out, resume, overwrite, resume_if_present)


def run_rank(options: RankOptions, open_console: Callable[[], RankConsole]) -> int:
    """Makes this process one of its launcher's ranks, or the only one. Gives the exit code."""
    from grouphead.process.signals import stop_on_signal

    stop = stop_on_signal()
    from grouphead.process.rank import Rank
    from grouphead.process.rendezvous.binding import read_placement
    from grouphead.process.rendezvous.launcher import LauncherRendezvous
    from grouphead.process.rendezvous.torchrun.variables import Torchrun

    rendezvous: LauncherRendezvous
    if given := Torchrun.read(os.environ):
        from grouphead.process.rendezvous.torchrun.rendezvous import HubGroup, TorchrunRendezvous

        group = HubGroup(given, options, stop)
        rendezvous = TorchrunRendezvous(group, options, open_console(), stop)
    else:
        rendezvous = LauncherRendezvous(read_placement(os.environ), options, open_console(), stop)
    code = Rank(rendezvous).run()
    # Python drops handlers as it exits, and srun signals the other ranks once one has exited.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    return code


def time_job(
    job: "JobSpec", steps: int, choose: ChooseDevices, train: "Train"
) -> tuple["StepTime", bytes, int]:
    """The mean of so many steps, their Chrome trace, and the number of workers."""
    from grouphead.diagnostics.timing import Timing

    with tempfile.TemporaryDirectory(prefix="grouphead-time-") as scratch:
        timing = Timing(job, Path(scratch), steps)
        devices = choose(timing.job)
        if failure := train(timing.job, timing.folder, devices, None):
            raise (InputError if failure.kind == "input" else TrainingError)(str(failure))
        return timing.read(), timing.trace.read_bytes(), len(devices)


@dataclass(frozen=True)
class Verdict:
    """If the workers did not match one, `error` says how, and `layer` is at fault."""

    workers: int
    steps: Sequence["StepComparison"]
    layer: str | None = None
    error: str | None = None


def verify_job(
    job: "JobSpec", steps: int, tolerance: float, choose: ChooseDevices, train: "Train"
) -> Verdict:
    """Has several workers take so many steps, and repeats those as one worker in this process."""
    from grouphead.diagnostics.verify.verification import Verification
    from grouphead.host.environment import become_worker

    with tempfile.TemporaryDirectory(prefix="grouphead-verify-") as scratch:
        verification = Verification(job, Path(scratch), steps)
        devices = choose(verification.job)
        failure = train(verification.job, verification.folder, devices, None)
        # An error here is the job's own, whatever the number of workers.
        compared = [*verification.compare(become_worker(devices, job.resources.threads), tolerance)]
    workers, last = len(devices), compared[-1]
    if found := last.difference:
        error = (
            f'layer "{found.layer}" is the first that differs on {workers} workers: at step '
            f"{last.step}, {found.message}"
        )
        return Verdict(workers, compared, found.layer, error)
    if failure:
        error = f"the job runs on one worker, but not on {workers}: {failure}"
        return Verdict(workers, compared, failure.layer, error)
    return Verdict(workers, compared)


def evaluate_on(
    model: str,
    changes: Sequence[str],
    weights: Path | None,
    workers: int,
    device: str,
    choose: ChooseDevices,
    run: "Train",
) -> "EvaluationResult":
    """As `grouphead.evaluate`, with the data divided among workers."""
    from grouphead.deployment.evaluating import carrier_of, job_to_evaluate, result_in

    job = job_to_evaluate(model, changes, weights)
    with tempfile.TemporaryDirectory(prefix="grouphead-evaluate-") as scratch:
        carrier = carrier_of(job, Path(scratch), workers, device)
        if failure := run(carrier, Path(scratch), choose(carrier), None):
            raise (InputError if failure.kind == "input" else TrainingError)(failure.message)
        return result_in(Path(scratch))


def continue_texts(
    model: str, weights: Path | None, prompts: Sequence[str | Path], **settings: Any
) -> list[tuple[str, str]]:
    """Each prompt, which may be in a file, and what follows it. The settings are `generate`'s."""
    from grouphead.data.tokens import text_pieces
    from grouphead.deployment.generation import continuations
    from grouphead.deployment.models import open_model

    texts = [p if isinstance(p, str) else "".join(text_pieces([p], None)) for p in prompts]
    return list(
        zip(texts, continuations(open_model(model, weights), texts, **settings), strict=True)
    )


def check_machine(
    kind: str,
    gpu_ids: Sequence[int] | None,
    seconds: float,
    train: "Train",
    sandbox: tuple[bool, str],
) -> Iterator["CheckResult"]:
    from grouphead.diagnostics.doctor import checks

    return checks.check_machine(kind, gpu_ids, seconds, train, sandbox)


def draw_picture(model: Path, out: Path | None, phase: str, overrides: Sequence[str]) -> Path:
    from grouphead.diagnostics.drawing import write_picture

    return write_picture(model, out, phase, overrides)


def job_schema() -> str:
    from grouphead.diagnostics.job_schema import job_schema_text

    return job_schema_text()


def parse_mapping(text: str, flag: str) -> Any:
    """YAML as a job file would have it, with or without the braces."""
    from grouphead.spec.yaml_text import parse_yaml

    return parse_yaml(text if text.lstrip().startswith("{") else f"{{{text}}}", flag).value


def describe_shape(shape: Sequence[int]) -> str:
    from grouphead.ir.shapes import describe

    return describe(tuple(shape))
