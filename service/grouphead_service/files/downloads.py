"""Makes a folder of this machine a job's output folder."""

import os
import shutil
from collections.abc import Callable, Collection, Iterator
from pathlib import Path

from grouphead.errors import InputError
from grouphead.formats.digests import fails_digest
from grouphead.runs import contents
from grouphead.runs.locking import locked
from grouphead.runs.takeover import PendingStart
from grouphead_api.v1 import jobs_pb2
from grouphead_service import limits, transfer
from grouphead_service.disk import sync_path
from grouphead_service.errors import NotFoundError, ServiceError

Reader = Callable[[str], Iterator[jobs_pb2.ReadFileResponse]]

_STAGING = ".downloading"
_HEAD_BYTES = 16


def download(paths: Collection[str], read: Reader, folder: Path, overwrite: bool) -> list[str]:
    """Gives the paths written. Nothing in `folder` changes until all have arrived.

    A damaged file is an error. The others are still written, unless they would replace a run.
    """
    paths, staging = [*map(transfer.checked_path, paths)], folder / _STAGING
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with locked(folder):
            _require_free(folder, paths, overwrite)
            shutil.rmtree(staging, ignore_errors=True)  # Of a download that was killed.
            try:
                written = [path for path in paths if _fetch(path, read, staging / path)]
                damaged = [path for path in written if _is_damaged(staging, path)]
                if damaged and contents.results(folder):
                    raise _damage(damaged, "nothing was changed; download into another folder")
                _move_in(staging, [path for path in written if path not in damaged], folder)
            finally:
                shutil.rmtree(staging, ignore_errors=True)
    except OSError as error:
        raise InputError(f'cannot write to "{folder}": {error.strerror}') from None
    if damaged:
        raise _damage(damaged, f'the other files are in "{folder}"')
    return written


def _holds_weights(path: str) -> bool:
    return path in (transfer.WEIGHTS, transfer.BEST) or transfer.checkpoint_step(path) is not None


def _is_damaged(staging: Path, path: str) -> bool:
    """Weights and checkpoints carry a digest, unless a crash has emptied or zeroed that too."""
    with (staging / path).open("rb") as stream:
        return (_holds_weights(path) and not any(stream.read(_HEAD_BYTES))) or fails_digest(stream)


def _damage(paths: Collection[str], outcome: str) -> ServiceError:
    return ServiceError(
        f"the coordinator's copy is damaged, and does not match its digest: {', '.join(paths)}; "
        f"{outcome}"
    )


def _require_free(folder: Path, paths: Collection[str], overwrite: bool) -> None:
    is_unfinished = contents.is_half_replaced(folder)
    holds_run = is_unfinished or contents.run_files(folder) or contents.has_copied_job(folder)
    targets = [folder / path for path in paths]
    in_the_way = [
        contents.find_foreign(folder),
        *(target for target in targets if target.is_dir() or (target.exists() and not holds_run)),
        *(each for target in targets for each in target.parents if each.is_file()),
    ]
    if foreign := next(filter(None, in_the_way), None):
        raise InputError(
            f'"{foreign}" is not from a run, and would be lost; move it, or choose another folder'
        )
    if holds_run and not (overwrite or is_unfinished):
        raise InputError(f'"{folder}" holds a run; replace it with --overwrite, or choose another')
    has_trained = transfer.METRICS in paths or any(map(_holds_weights, paths))
    if contents.results(folder) and not has_trained:
        raise InputError(
            f'the job has only logs so far, and "{folder}" would lose its results; choose another'
        )
    contents.require_nothing_borrowed(folder)


def _move_in(staging: Path, paths: Collection[str], folder: Path) -> None:
    """A job may write files of any name, so one that is in the way may be the user's own."""
    others, old = [path for path in paths if path != transfer.JOB], set(contents.run_files(folder))
    for path in others:
        sync_path(staging / path)
        target = folder / path
        if target not in old and os.path.lexists(target) and not _begins(target, staging / path):
            contents.set_aside(target)
    job = (staging / transfer.JOB).read_bytes() if transfer.JOB in paths else None
    PendingStart(folder).discard()
    with contents.replacing(folder, job):
        for path in others:
            (folder / path).parent.mkdir(parents=True, exist_ok=True)
            (folder / path).unlink(missing_ok=True)
            shutil.move(staging / path, folder / path)


def _begins(old: Path, new: Path) -> bool:
    """Whether `new` holds all of `old`, as it does if an earlier download brought that."""
    if not old.is_file():
        return False
    with old.open("rb") as ours, new.open("rb") as theirs:
        pieces = iter(lambda: ours.read(limits.CHUNK_BYTES), b"")
        return all(piece == theirs.read(len(piece)) for piece in pieces)


def _fetch(path: str, read: Reader, target: Path) -> bool:
    """A running job may replace a file while a broken stream is resumed, or prune it."""
    target.parent.mkdir(parents=True, exist_ok=True)
    while True:
        versions = set()
        try:
            with target.open("wb") as stream:
                for response in read(path):
                    stream.write(response.data)
                    versions.add(response.version)
        except NotFoundError:
            if transfer.checkpoint_step(path) is None:
                raise
            target.unlink()
            return False
        if len(versions) == 1:
            return True
