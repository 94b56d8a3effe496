"""Fits a job to the run that it resumes, and says where the two differ."""

import logging
import math
import shlex
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from pydantic import ValidationError

from grouphead.data.sources.opening import runs_user_code
from grouphead.errors import InputError
from grouphead.formats.job_files import dump_job
from grouphead.formats.kept_code import RECORD
from grouphead.formats.weights import finished_early_at, weights_step
from grouphead.formats.yaml_layers import layer_document, read_layers
from grouphead.runs import contents
from grouphead.runs.checkpoint import Checkpoint
from grouphead.runs.folder import OutputFolder
from grouphead.runs.record import Record, weight_digests, with_split_kept
from grouphead.spec.base import Origin
from grouphead.spec.documents import Document
from grouphead.spec.files import read_text
from grouphead.spec.forks import FORKS
from grouphead.spec.job import JobSpec
from grouphead.spec.net import Phase
from grouphead.spec.schedule import describe_rate_jump
from grouphead.spec.solver import SolverSpec
from grouphead.spec.yaml_text import parse_yaml
from grouphead.training.control.checks import check_reach
from grouphead.training.preparation import prepare, with_epochs_counted

_LOG = logging.getLogger("grouphead")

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


def resumed(job: JobSpec, folder: OutputFolder, is_retry: bool) -> tuple[JobSpec, int, bool]:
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
    job = with_split_kept(job, _sound_record(folder))
    job = with_epochs_counted(job)
    if isinstance(batch_size, int) and 0 < batch_size != job.batch_size:
        _note_recounted_epochs(job, checkpoint.step, batch_size)
    check_resumable(job, checkpoint)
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
    was_narrowed = stored.get("all_reduce_precision") == "bfloat16"
    changed += ["all_reduce_precision"] * (job.narrows_gradients != was_narrowed)
    changed += ["net.fork"] * (job.net.fork != fork)
    changed += _changed_layers(job, current, stored)[:_MOST_NAMED]
    frozen = net.get("freeze", []) if isinstance(net, dict) else []
    changed += ["net.freeze"] * (list(job.net.freeze) != frozen)
    before = _earlier_solver(stored, folder, job.solver) or job.solver
    moved = (key for key in _UPDATE_FIELDS if getattr(before, key) != getattr(job.solver, key))
    changed += [f"solver.{key}" for key in moved]
    if is_retry:
        _require_same_job(job, folder, changed, current, stored)
    if changed:
        change = f"the job has changed in {', '.join(changed)}"
        if checkpoint.step < last_step:
            _LOG.warning(f"the resume is inexact, since {change}")
        else:
            _LOG.warning(f"{change}, but no step is left, so the folder keeps the job that trained")
    if jump := describe_rate_jump(before, job.solver, checkpoint.step):
        _LOG.warning(jump)
    return job, checkpoint.step, bool(changed)


def _require_same_job(
    job: JobSpec,
    folder: OutputFolder,
    changed: list[str],
    current: dict[str, object],
    stored: dict[str, object],
) -> None:
    others = [key for key in ("name", "precision") if current.get(key) != stored.get(key)]
    if changed := others + changed or list(_changed_files(job, folder)):
        raise InputError(
            f'"{folder.path}" holds the run of a job that differs in {", ".join(changed)}; choose '
            "another --out, or go on from that run all the same with --resume"
        )


def _changed_files(job: JobSpec, folder: OutputFolder) -> Iterator[str]:
    """By what they hold, since each try may have its own copy of them."""
    if (record := _sound_record(folder)) is None:
        return
    # Starting weights may have been cleared away since, which makes no other job of it.
    if job.weights and record.start is not None and record.start != weight_digests(job):
        yield "weights"
    for phase, spec in (Phase.TRAIN, job.data.train), (Phase.TEST, job.data.test_source):
        if spec and not runs_user_code(spec) and (was := record.find(str(phase), None)):
            data = prepare(job, phase).data
            source = data and data.shards.source
            if source and (len(source), source.digest()) != (was.samples, was.digest):
                yield f"the samples of {was.title}"


def _sound_record(folder: OutputFolder) -> Record | None:
    with suppress(InputError):  # Rank 0 tells of a damaged one.
        return Record.read(folder.path)
    return None


def has_steps_left(job: JobSpec, folder: OutputFolder, step: int) -> bool:
    before = _earlier_solver(_stored_job(folder) or {}, folder, job.solver) if step else None
    if before is None:
        return True
    # Only the workers can count the epochs of a user's source, and the run has their count.
    is_counted = not job.solver.is_length_known and before.epochs == job.solver.epochs
    if 0 < (before if is_counted else job.solver).max_iter <= step:
        return False
    return before.patience != job.solver.patience or finished_early_at(folder.weights) != step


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
    if (record := _sound_record(folder)) and record.max_iter:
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


def check_resumable(job: JobSpec, checkpoint: Checkpoint) -> None:
    checkpoint.check_solver(job.solver.type)
    check_reach(job, checkpoint.step)


def _stored_job(folder: OutputFolder) -> dict[str, object] | None:
    """The resolved job that a run left, as plain values: the files that it names may have moved."""
    if not folder.job.is_file():
        return None
    stored = parse_yaml(read_text(folder.job), str(folder.job)).value
    return stored if isinstance(stored, dict) and "format_version" in stored else None
