"""All that happens before a run's workers start: the checks, and the choice of its folder."""

import itertools
import logging
import os
import re
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from grouphead.errors import FolderInUseError, InputError
from grouphead.formats.atomic import publish
from grouphead.formats.job_files import dump_job
from grouphead.runs import contents
from grouphead.runs.caffe_snapshots import snapshot_paths
from grouphead.runs.checkpoint import Checkpoint
from grouphead.runs.folder import OutputFolder
from grouphead.runs.locking import locked
from grouphead.runs.record import Record
from grouphead.runs.report.page import write_report
from grouphead.runs.resuming import check_resumable, has_steps_left, resumed
from grouphead.runs.takeover import PendingStart
from grouphead.spec.files import StrPath, expand_path
from grouphead.spec.job import JobSpec
from grouphead.training.preparation import preflight

_LOG = logging.getLogger("grouphead")

_RUNS = Path("runs")


class RunPlan:
    """A checked `job` with its shard size settled, its `folder`, and the `step` it starts after.

    Once it has been open, `is_withdrawn` says that the folder's earlier run is as it was, and
    `logs` where the workers' logs are, if anywhere.
    """

    def __init__(self, job: JobSpec, folder: Path, step: int, *, is_new: bool, resumes: bool):
        self.job, self.folder, self.step = job, folder, step
        self.has_steps_left = True
        self.is_withdrawn = False
        self.logs: Path | None = None
        self._is_new, self._resumes = is_new, resumes
        self._start: Checkpoint | None = None
        self._seen = None if is_new else _versions(folder)
        self._changes_job = False

    def start_from(self, checkpoint: Checkpoint) -> None:
        """Makes another run's checkpoint the first of this one, in a folder that holds no run."""
        check_resumable(self.job, checkpoint)
        self._start, self.step = checkpoint, checkpoint.step

    @contextmanager
    def open(self) -> Iterator[None]:
        """Makes the folder, gives it the job, and keeps other runs out meanwhile.

        What the folder holds is left as it is, until rank 0 has taken a step.
        """
        with ExitStack() as held:
            try:
                self._make_folder()
                held.enter_context(locked(self.folder))
                held.callback(self._close)
                self._prepare()
            except OSError as error:
                raise _unwritable(self.folder, error) from None
            yield

    def tidy_up(self, step: int, workers: int, on_gpus: bool) -> None:
        """Does for workers that were killed at `step` what they could not. The plan is open."""
        folder = OutputFolder(self.folder)
        if PendingStart(self.folder).exists or contents.is_half_replaced(self.folder):
            return
        # The disk may be what failed, and the run's own error says so.
        with suppress(OSError):
            folder.remove_unfinished()
            reported = folder.report.stat().st_mtime_ns if folder.report.exists() else 0
            if step > self.step and reported < folder.metrics.stat().st_mtime_ns:
                write_report(folder, self._counted_job(), step, workers, on_gpus)

    def _counted_job(self) -> JobSpec:
        """Only the workers may have known how many steps its epochs are."""
        with suppress(InputError):
            if not self.job.solver.is_length_known and (record := Record.read(self.folder)):
                solver = self.job.solver.model_copy(update={"max_iter": record.max_iter or 0})
                return self.job.model_copy(update={"solver": solver})
        return self.job

    def _make_folder(self) -> None:
        if not self._is_new:
            self.folder.mkdir(parents=True, exist_ok=True)
            return
        self.folder.parent.mkdir(parents=True, exist_ok=True)
        stem = self.folder.name
        for number in itertools.count(2):
            with suppress(FileExistsError):
                self.folder.mkdir()
                return
            self.folder = self.folder.with_name(f"{stem}.{number}")

    def _prepare(self) -> None:
        folder, pending = OutputFolder(self.folder), PendingStart(self.folder)
        if self._seen is not None and self._seen != _versions(self.folder):
            raise FolderInUseError(f'another run has just written to "{self.folder}"; try again')
        if self.job.solver.snapshot_prefix:
            self._check_snapshot_folder()
        if pending.replaces and self._resumes and contents.results(self.folder):
            _LOG.warning(
                "an --overwrite of this run was killed before its first step, so this resumes the "
                "run from before that"
            )
        pending.discard()
        folder.checkpoint_request.unlink(missing_ok=True)
        job, is_copy = dump_job(self.job).encode(), contents.has_copied_job(self.folder)
        replaces = not self._resumes or is_copy or contents.is_half_replaced(self.folder)
        if self._changes_job and self.step == self.job.solver.max_iter:
            pending.stage(folder.job.read_bytes(), replaces=False)
        elif self._start is None and (is_copy or contents.results(self.folder)):
            pending.stage(job, replaces=replaces)
            earlier = f"job-until-step-{self.step}.yaml"
            if self._changes_job and not (self.folder / contents.LOGS / earlier).exists():
                publish(pending.logs / earlier, folder.job.read_bytes())
        elif replaces:
            with contents.replacing(self.folder, job):
                # Without it, the job would pass for one that had been copied here.
                pending.logs.mkdir(exist_ok=True)
                (pending.logs / "rank-0.log").touch()
                if self._start is not None:
                    folder.save(self._start)
            self._start = None
        else:
            publish(folder.job, job)

    def _close(self) -> None:
        pending = PendingStart(self.folder)
        self.is_withdrawn = pending.withdraw()
        self.logs = pending.move_logs_out() if self.is_withdrawn else pending.logs
        self._seen = None

    def _check_snapshot_folder(self) -> None:
        """A folder that cannot be written to should show now, and not at the first snapshot."""
        folder = snapshot_paths(self.job, 0, self.folder)[0].parent
        try:
            nearest = next(filter(os.path.lexists, (folder, *folder.parents)))
            tempfile.TemporaryFile(dir=nearest).close()
        except OSError as error:
            raise InputError(
                f'cannot write snapshots to "{folder}": {error.strerror}; change snapshot_prefix',
                self.job.origin.locate("solver", "snapshot_prefix"),
            ) from None


def plan_run(
    job: JobSpec,
    out: StrPath | None = None,
    resume: bool = False,
    overwrite: bool = False,
    resume_if_present: bool = False,
) -> RunPlan:
    """Raises InputError for all that can be known before a worker starts, and writes nothing.

    `resume_if_present` is for a command that is repeated unattended, so it resumes no other job.
    """
    if resume and overwrite:
        raise InputError("--resume continues a run and --overwrite replaces it; give only one")
    slug = re.sub(r"[^\w-]+", "-", job.name)[:60].strip("-") or "job"
    path = None if out is None else expand_path(out)
    if path is None and (resume or resume_if_present):
        path = _latest_run(slug)
    if path is None and resume:
        raise InputError(
            f"there is no run of this job under {_RUNS}/ to resume; name it with --out"
        )
    is_new = path is None
    folder = OutputFolder((path or _RUNS / f"{slug}-{time.strftime('%Y%m%d-%H%M%S')}").absolute())
    try:
        results = contents.results(folder.path) if resume_if_present and not is_new else []
        # A try that saved nothing starts again, and its job may have been mended since.
        is_retry = any(each != folder.metrics for each in results)
        resume, overwrite = resume or is_retry, overwrite or results == [folder.metrics]
        plan = RunPlan(job, folder.path, 0, is_new=is_new, resumes=resume)
        if resume:
            job, plan.step, plan._changes_job = resumed(job, folder, is_retry)
            plan.has_steps_left = has_steps_left(job, folder, plan.step)
        if not is_new:
            _require_nothing_foreign(job, folder)
        if not (is_new or resume):
            _require_free(job, folder, overwrite)
    except OSError as error:
        raise _unwritable(folder.path, error) from None
    plan.job = preflight(job, is_trained=plan.step > 0).with_shards_settled()
    return plan


def _versions(folder: Path) -> dict[Path, int]:
    """The checks come before the lock, and hold only while no other run has added a result."""
    versions = {}
    for path in contents.results(folder):
        with suppress(FileNotFoundError):
            versions[path] = path.stat().st_mtime_ns
    return versions


def _latest_run(slug: str) -> Path | None:
    name = re.compile(re.escape(slug) + r"-[0-9]{8}-[0-9]{6}(\.[0-9]+)?")
    jobs = [path for path in _RUNS.glob("*/job.yaml") if name.fullmatch(path.parent.name)]
    return max(jobs, key=lambda path: path.stat().st_mtime_ns).parent if jobs else None


def _require_nothing_foreign(job: JobSpec, folder: OutputFolder) -> None:
    wanted = {
        folder.caffe_log: job.solver.caffe_log,
        folder.trace: job.trace,
        folder.best: job.solver.keep_best,
    }
    if foreign := contents.find_foreign(folder.path, [path for path in wanted if wanted[path]]):
        raise InputError(
            f'"{foreign}" is not from a run, and a run would replace it; move it, or choose '
            "another --out"
        )


def _require_free(job: JobSpec, folder: OutputFolder, overwrite: bool) -> None:
    if contents.results(folder.path) and not overwrite:
        raise InputError(
            f'"{folder.path}" holds another run; continue it with --resume, replace it with '
            "--overwrite, or choose another --out"
        )
    contents.require_nothing_borrowed(folder.path)
    doomed = {path.resolve() for path in contents.run_files(folder.path)}
    if any(Path(path).resolve() in doomed for path in job.weight_files):
        raise InputError(
            "--overwrite would delete the job's starting weights; choose another --out"
        )


def _unwritable(folder: Path, error: OSError) -> InputError:
    return InputError(f'cannot write to "{folder}": {error.strerror}; choose another --out')
