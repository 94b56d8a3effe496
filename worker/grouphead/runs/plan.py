"""All that happens before a run's workers start: the checks, and the choice of its folder."""

import itertools
import logging
import math
import os
import re
import shlex
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from pydantic import ValidationError

from grouphead.errors import InputError
from grouphead.formats.atomic import publish
from grouphead.formats.job_files import dump_job
from grouphead.formats.kept_code import RECORD
from grouphead.formats.weights import weights_step
from grouphead.formats.yaml_layers import layer_document, read_layers
from grouphead.runs import contents
from grouphead.runs.caffe_snapshots import snapshot_paths
from grouphead.runs.checkpoint import Checkpoint
from grouphead.runs.folder import OutputFolder
from grouphead.runs.locking import locked
from grouphead.runs.record import Record, with_split_kept
from grouphead.runs.report.page import write_report
from grouphead.runs.takeover import PendingStart
from grouphead.spec.base import Origin
from grouphead.spec.documents import Document
from grouphead.spec.files import StrPath, expand_path, read_text
from grouphead.spec.forks import FORKS
from grouphead.spec.job import JobSpec
from grouphead.spec.net import Phase
from grouphead.spec.schedule import describe_rate_jump
from grouphead.spec.solver import SolverSpec
from grouphead.spec.yaml_text import parse_yaml
from grouphead.training.control.checks import check_reach
from grouphead.training.preparation import preflight, with_epochs_counted

_LOG = logging.getLogger("grouphead")

_RUNS = Path("runs")
_DECIDING_FIELDS = ("seed", "batch_size", "shard_size", "normalize_over", "data")
"""Changing one of these on resume changes which samples come next, or how much each counts."""

_UPDATE_FIELDS = (
    *("type", "momentum", "momentum2", "rms_decay", "delta", "clip_gradients"),
    *("weight_decay", "regularization_type", "base_lr", "min_lr", "warmup_iter"),
    *("lr_policy", "gamma", "power", "stepsize", "stepvalue", "plateau_patience", "ema"),
    *("lr_mult", "decay_mult", "decay_biases_and_norms", "trust_coefficient"),
)
"""Those of the solver that decide an update. A `--set` of one is easily forgotten on a resume."""

_MOST_NAMED = 3
_PATH_KEYS = ("path", "masks", "data", "label", "root_folder", "mean_file", "source")


class RunPlan:
    """A checked `job` with its shard size settled, its `folder`, and the `step` it starts after.

    Once it has been open, `is_withdrawn` says that the folder's earlier run is as it was, and
    `logs` where the workers' logs are, if anywhere.
    """

    def __init__(self, job: JobSpec, folder: Path, step: int, *, is_new: bool, resumes: bool):
        self.job, self.folder, self.step = job, folder, step
        self.is_withdrawn = False
        self.logs: Path | None = None
        self._is_new, self._resumes = is_new, resumes
        self._start: Checkpoint | None = None
        self._seen = None if is_new else _versions(folder)
        self._changes_job = False

    def start_from(self, checkpoint: Checkpoint) -> None:
        """Makes another run's checkpoint the first of this one, in a folder that holds no run."""
        _check_resumable(self.job, checkpoint)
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
            raise InputError(f'another run has just written to "{self.folder}"; try again')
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
    job: JobSpec, out: StrPath | None = None, resume: bool = False, overwrite: bool = False
) -> RunPlan:
    """Raises InputError for all that can be known before a worker starts, and writes nothing."""
    if resume and overwrite:
        raise InputError("--resume continues a run and --overwrite replaces it; give only one")
    slug = re.sub(r"[^\w-]+", "-", job.name)[:60].strip("-") or "job"
    if out is not None:
        path = expand_path(out)
    else:
        path = _latest_run(slug) if resume else _RUNS / f"{slug}-{time.strftime('%Y%m%d-%H%M%S')}"
    folder, is_new = OutputFolder(path.absolute()), out is None and not resume
    try:
        plan = RunPlan(job, folder.path, 0, is_new=is_new, resumes=resume)
        if resume:
            job, plan.step, plan._changes_job = _resumed(job, folder)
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


def _latest_run(slug: str) -> Path:
    name = re.compile(re.escape(slug) + r"-[0-9]{8}-[0-9]{6}(\.[0-9]+)?")
    jobs = [path for path in _RUNS.glob("*/job.yaml") if name.fullmatch(path.parent.name)]
    if not jobs:
        raise InputError(
            f"there is no run of this job under {_RUNS}/ to resume; name it with --out"
        )
    return max(jobs, key=lambda path: path.stat().st_mtime_ns).parent


def _resumed(job: JobSpec, folder: OutputFolder) -> tuple[JobSpec, int, bool]:
    """The job, the step that it goes on from, and whether it differs from the one that took it."""
    if contents.is_half_replaced(folder.path):
        return job, 0, False
    stored = _stored_job(folder)
    if stored is None:
        raise InputError(f'"{folder.path}" holds no run to resume; check --out, or drop --resume')
    stored["normalize_over"] = "batch" if stored.get("normalize_over") == "batch" else "shard"
    shard_size = stored.get("shard_size")
    if job.shard_size is None and isinstance(shard_size, int) and shard_size > 0:
        job = job.model_copy(update={"shard_size": shard_size})
    if job.normalize_over is None or job.origin.lacks("normalize_over"):
        job = job.model_copy(update={"normalize_over": stored["normalize_over"]})
    batch_size = stored.get("batch_size")
    if job.origin.lacks("batch_size") and isinstance(batch_size, int) and batch_size > 0:
        job = job.model_copy(update={"batch_size": batch_size})
    # It may have come from a variable that this shell lacks.
    fork = net.get("fork") if isinstance(net := stored.get("net"), dict) else None
    if job.net.fork is None and fork in FORKS:
        job = job.model_copy(update={"net": job.net.model_copy(update={"fork": fork})})
    if (job.batch_size, job.shard_size) == (batch_size, shard_size):
        _require_whole_shards(job)
    job = job.with_batch_settled()
    checkpoint = folder.newest_checkpoint()
    if checkpoint is None:
        if folder.weights.exists():
            raise _would_lose_weights(folder, "no checkpoint, so a resume would start from nothing")
        return job, 0, False
    with suppress(InputError):  # Rank 0 tells of a damaged record.
        job = with_split_kept(job, Record.read(folder.path))
    job = with_epochs_counted(job)
    if isinstance(batch_size, int) and 0 < batch_size != job.batch_size:
        _note_recounted_epochs(job, checkpoint.step, batch_size)
    _check_resumable(job, checkpoint)
    last_step = job.solver.max_iter if job.solver.is_length_known else math.inf
    if (trained := weights_step(folder.weights) or 0) > last_step:
        raise _would_lose_weights(
            folder,
            f"no sound checkpoint of their step {trained}, so a resume would go from step "
            f"{checkpoint.step} only to max_iter {job.solver.max_iter}",
        )
    job = _without_lost_weights(job)
    current = parse_yaml(dump_job(job), "the job").value
    if (folder.path / RECORD).exists():
        # Rank 0 compares what the files hold, so it does not matter where they lie.
        current["data"], stored["data"] = (
            _unplaced(each.get("data")) for each in (current, stored)
        )
    for each in (current, stored):
        _spell_out_split_seed(each)
    changed = [key for key in _DECIDING_FIELDS if _differ(current.get(key), stored.get(key))]
    changed += ["net.fork"] * (job.net.fork != fork)
    changed += _changed_layers(job, current, stored)[:_MOST_NAMED]
    frozen = net.get("freeze", []) if isinstance(net, dict) else []
    changed += ["net.freeze"] * (list(job.net.freeze) != frozen)
    before = _earlier_solver(stored, folder, job.solver) or job.solver
    moved = (key for key in _UPDATE_FIELDS if getattr(before, key) != getattr(job.solver, key))
    if changed := changed + [f"solver.{key}" for key in moved]:
        change = f"the job has changed in {', '.join(changed)}"
        if checkpoint.step < last_step:
            _LOG.warning(f"the resume is inexact, since {change}")
        else:
            _LOG.warning(f"{change}, but no step is left, so the folder keeps the job that trained")
    if jump := describe_rate_jump(before, job.solver, checkpoint.step):
        _LOG.warning(jump)
    return job, checkpoint.step, bool(changed)


def _note_recounted_epochs(job: JobSpec, step: int, earlier_batch: int) -> None:
    """Epochs are turned into steps of the present batch size, from the run's start."""
    if job.solver.epochs is None or not job.solver.steps_per_epoch:
        return
    counted = float(step / job.solver.steps_per_epoch)
    done = counted * earlier_batch / job.batch_size
    note = (
        f"the {step:,} steps so far were {done:.3g} epochs at batch_size {earlier_batch}, but are "
        f"recounted as {counted:.3g} at {job.batch_size}"
    )
    if (left := job.solver.epochs - done) > 0:
        note += f"; to train {left:.3g} more, set solver.epochs to {counted + left:.4g}"
    _LOG.warning(note)


def _spell_out_split_seed(resolved: dict[str, object]) -> None:
    test = data.get("test") if isinstance(data := resolved.get("data"), dict) else None
    if isinstance(test, dict) and "split" in test and test.get("seed") is None:
        test["seed"] = resolved.get("seed", 0)


def _without_lost_weights(job: JobSpec) -> JobSpec:
    if not (lost := [path for path in job.weight_files if not Path(path).exists()]):
        return job
    _LOG.warning(f'the starting weights "{lost[0]}" are gone, so only the checkpoint is used')
    left = tuple(path for path in job.weight_files if path not in lost)
    return job.model_copy(update={"weights": left or None})


def _earlier_solver(
    stored: dict[str, object], folder: OutputFolder, now: SolverSpec
) -> SolverSpec | None:
    try:
        solver = SolverSpec.model_validate(stored.get("solver"))
        if now.steps_per_epoch:
            solver = solver.with_epoch_of(now.steps_per_epoch)
    except (ValidationError, OverflowError):
        return None
    with suppress(InputError):  # Rank 0 tells of a damaged record.
        if (record := Record.read(folder.path)) and record.max_iter:
            return solver.model_copy(update={"max_iter": record.max_iter})
    return solver


def _changed_layers(job: JobSpec, *resolved: dict[str, object]) -> list[str]:
    """Those of the train net that differ between two resolved jobs."""
    state, nets = job.net_in(Phase.TRAIN).state, []
    for net in (each.get("net") for each in resolved):
        try:
            layers = read_layers(Document(isinstance(net, dict) and net.get("layers"), Origin()))
        except InputError:
            return []  # The folder's job has been edited, and no longer says.
        trained = (layer for layer in layers if layer.is_included(state))
        nets.append({each.name: _unplaced(layer_document(each).value) for each in trained})
    now, before = nets
    return [f'layer "{name}"' for name in now | before if now.get(name) != before.get(name)]


def _would_lose_weights(folder: OutputFolder, lack: str) -> InputError:
    return InputError(
        f'"{folder.path}" has trained weights but {lack}, and replace them; to train on from '
        f"them, use another --out and --set {shlex.quote(f'weights={folder.weights}')}"
    )


def _require_whole_shards(job: JobSpec) -> None:
    """A data layer fixes its shard's size, but a job's own `data` can be cut anew."""
    share, rest = divmod(job.batch_size, job.resources.workers)
    can_cut = job.data.train is not None and not rest
    cutting = f", or add --set shard_size={share}, which makes the resume inexact"
    job.require_whole_shards(cutting if can_cut else "")


def _unplaced(written: object, key: str = "") -> object:
    """A resolved job's `data` or one of its layers, with only the last name of each path."""
    if key == "python_path":
        return None
    if isinstance(written, dict) and key not in ("args", "datasets"):
        return {name: _unplaced(value, name) for name, value in written.items()}
    if isinstance(written, list):
        return [_unplaced(each, key) for each in written]
    return Path(written).name if isinstance(written, str) and key in _PATH_KEYS else written


def _differ(ours: object, theirs: object) -> bool:
    """The number of threads or loaders changes no sample, nor does skipping where it would stop."""
    if isinstance(ours, dict) and isinstance(theirs, dict):
        keys = (ours.keys() | theirs.keys()) - {"threads", "loaders", "on_damage"}
        return any(_differ(ours.get(key), theirs.get(key)) for key in keys)
    return ours != theirs


def _check_resumable(job: JobSpec, checkpoint: Checkpoint) -> None:
    checkpoint.check_solver(job.solver.type)
    check_reach(job, checkpoint.step)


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


def _stored_job(folder: OutputFolder) -> dict[str, object] | None:
    """The resolved job that a run left, as plain values: the files that it names may have moved."""
    if not folder.job.is_file():
        return None
    stored = parse_yaml(read_text(folder.job), str(folder.job)).value
    return stored if isinstance(stored, dict) and "format_version" in stored else None


def _unwritable(folder: Path, error: OSError) -> InputError:
    return InputError(f'cannot write to "{folder}": {error.strerror}; choose another --out')
