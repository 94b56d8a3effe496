"""Finds the best or the newest weights in an output folder, however its run ended."""

import logging
from pathlib import Path

import numpy as np

from grouphead.errors import InputError
from grouphead.formats.atomic import spare_name
from grouphead.formats.digests import has_digest
from grouphead.formats.tensor_files import glance_at
from grouphead.formats.weights import (
    FINISHED_EARLY,
    Weights,
    checkpoint_weights,
    read_weights,
    weights_step,
)
from grouphead.runs.best import read_best
from grouphead.runs.folder import OutputFolder
from grouphead.spec.files import open_file
from grouphead.spec.solver import SolverSpec

_LOG = logging.getLogger("grouphead")


def chosen_weights(
    folder: OutputFolder, solver: SolverSpec, max_iter: int, choice: str | None
) -> tuple[Path, Weights]:
    """`choice` is "best" or "last". Without one, a job with `keep_best` gives its best."""
    if choice == "last" or not (choice or solver.keep_best):
        return newest_weights(folder, max_iter)
    if not folder.best.exists():
        cause = "no evaluation has given one" if solver.keep_best else "it has no solver.keep_best"
        if choice:
            raise InputError(f'"{folder.path}" has no {folder.best.name}, since {cause}')
        _LOG.warning(f"using the last weights, since the folder has no {folder.best.name}")
        return newest_weights(folder, max_iter)
    try:
        weights = read_weights(folder.best)
    except InputError as error:
        raise InputError(f"{error}. For the last weights, give --weights last") from None
    best = read_best(folder.path)
    score = f", which had {best.output} {best.value:.4g} at step {best.step}" if best else ""
    if not choice:
        _LOG.warning(f'using "{folder.best}"{score}; for the last weights, give --weights last')
    return folder.best, weights


def newest_weights(folder: OutputFolder, max_iter: int) -> tuple[Path, Weights]:
    """A notice says so if they are not those of a finished run, or a damaged file was passed."""
    checkpoints, has_weights = folder.checkpoints_by_step(), folder.weights.exists()
    own_step = weights_step(folder.weights) if has_weights else -1
    if own_step is None:
        # Release 0.1.0 recorded no step, and nor do users. Files' times do not survive a copy.
        own = _own_weights(folder)
        own_step = next((step for step, path in checkpoints.items() if _holds(path, own)), None)
    for step, path in checkpoints.items():
        if own_step is None or (step == own_step and _differ_by_edit(folder.weights, path)):
            _LOG.warning(
                f'using "{folder.weights}", which differs from the checkpoint of step {step}; for '
                f'that, give --weights "{path}"'
            )
        if own_step is None or step <= own_step:
            break
        try:
            weights = read_weights(path)
        except InputError as error:
            _LOG.warning(f"using earlier weights: {error}")
            continue
        _LOG.warning(
            f'using "{path}", which has the newest weights: those of step {step} of {max_iter}'
        )
        return path, weights
    if not has_weights:
        raise InputError(
            f'"{folder.path}" has no {folder.weights.name} and no sound checkpoint, since its run '
            "has not finished; resume it, or give --weights"
        )
    if own_step is not None and own_step < max_iter and _is_unfinished(folder.weights):
        _LOG.warning(
            f"the run has not finished: these weights are of step {own_step} of {max_iter}"
        )
    return folder.weights, _own_weights(folder)


def set_other_weights_aside(folder: OutputFolder, step: int) -> None:
    """For a resume from `step`: weights that it would not come to again keep another name."""
    path, checkpoint = folder.weights, folder.checkpoints_by_step().get(step)
    for later_step, passed in folder.checkpoints_by_step().items():
        if later_step > step and _has_lost_metadata(passed):
            aside = passed.rename(spare_name(passed))
            _LOG.warning(f'"{passed}" is kept as {aside.name}')
    if checkpoint is None or not path.is_file():
        return
    if (later := weights_step(path) or 0) > step:
        cause = f"is of step {later}"
    elif _differ_by_edit(path, checkpoint):
        cause = "has other values"
    else:
        return
    aside = path.rename(spare_name(path))
    _LOG.warning(
        f'the resume goes on from the checkpoint of step {step}, but "{path}" {cause}; that file '
        f"is kept as {aside.name}"
    )


def _is_unfinished(path: Path) -> bool:
    """Of weights from before `max_iter`."""
    with glance_at(path) as file:
        said = file.metadata() or {}
    return "step" in said and FINISHED_EARLY not in said


def _has_lost_metadata(path: Path) -> bool:
    try:
        with glance_at(path) as file:
            return not file.metadata()
    except InputError:
        return False


def _differ_by_edit(weights: Path, checkpoint: Path) -> bool:
    """Of two files that stand for the same step. Whoever edits one removes its digest."""
    try:
        with open_file(weights) as one, open_file(checkpoint) as other:
            if has_digest(one) and has_digest(other):
                return False
        return not _holds(checkpoint, read_weights(weights))
    except InputError:
        return True


def _own_weights(folder: OutputFolder) -> Weights:
    try:
        return read_weights(folder.weights)
    except InputError as error:
        if newest := next(iter(folder.checkpoints_by_step().values()), None):
            raise InputError(f'{error}. For the checkpoint, give --weights "{newest}"') from None
        raise


def _holds(checkpoint: Path, weights: Weights) -> bool:
    """It reads up to the first difference. A shared blob is there under its owner alone."""
    blobs = {f"{name}/{i}": b for name, each in weights.items() for i, b in enumerate(each)}
    try:
        with glance_at(checkpoint) as file:
            stored = checkpoint_weights(file.keys())
            keys = blobs.keys() & stored
            pairs = ((file.get_tensor(stored[key]).astype(np.float32), blobs[key]) for key in keys)
            return bool(keys or not blobs) and all(a.tobytes() == b.tobytes() for a, b in pairs)
    except (InputError, TypeError):
        return False
