"""Which files of a folder a run wrote, and how they make way for another run's.

A folder may hold its owner's files too, even in logs/ and checkpoints/, so no tree is ever removed.
The agent and the client use this module, so it loads no library.
"""

import logging
import os
import re
import shutil
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from grouphead.errors import InputError
from grouphead.formats.atomic import publish, spare_name, sync_folder
from grouphead.spec.files import read_text

JOB = "job.yaml"
LOGS = "logs"
FAILURE = "failure.txt"

REPLACING = ".replacing"
"""While this file exists, the folder's run has been given up, whatever is still left of it."""

RANK_LOG = r"rank-[0-9]+\.log"
_RANK_LOGS = f"logs/{RANK_LOG}"
_CHECKPOINTS = r"checkpoints/step-[0-9]+\.safetensors"
_RESULTS = (r"metrics\.jsonl", r"weights\.safetensors")
_REPORT = r"report\.html"
_RECORD = r"record\.json"
_OPTIONAL = (r"best\.safetensors", r"logs/caffe\.log", r"logs/trace\.json")
_OTHERS = (
    r"logs/failure\.txt",
    r"logs/job-until-step-[0-9]+\.yaml",
    r"logs/slurm-[0-9]+\.txt",
    r"logs/torchrun\.json",
    r"tensorboard/events\.out\.tfevents\.[0-9]+",
    r"kept-code(\.[0-9]+)?\.zip",
)
_SUBFOLDERS = ("checkpoints", "tensorboard", LOGS)

_SIGNATURES = {
    "metrics.jsonl": rb'\A(\{"step": [0-9]+, "phase"|\0|\Z)',
    "weights.safetensors": rb'"grouphead_weights_version"',
    "best.safetensors": rb'"best_output"',
    "report.html": rb" Grouphead</title>",
    "rank-0.log": rb" INFO (rank 0 of|failed)|\A\Z",
    "caffe.log": rb"\A(I[0-9 :.]+ \w+\.cpp:0\]|\0|\Z)",
    "record.json": rb'\A(\{\s*"format_version"|\0|\Z)',
    "trace.json": rb'\A\{"format_version"',
}
"""People and other tools use these names too. A crash may leave a growing file empty or zeroed."""

_SIGNATURE_BYTES = 1 << 16
_RESOLVED_JOB = re.compile(r"""^[^#\n]*\bformat_version['"]? *:""", re.MULTILINE)


def run_files(folder: Path) -> list[Path]:
    """All that a run has written there. Its job.yaml is not among them."""
    if not (is_half_replaced(folder) or _has_traces(folder)):
        return []
    is_sure = is_half_replaced(folder) or _find(folder, _CHECKPOINTS)
    results = [path for path in _find(folder, *_RESULTS) if is_sure or _is_signed(path)]
    return [
        *(path for path in _find(folder, _REPORT) if is_sure or results or _is_signed(path)),
        *filter(_is_signed, _find(folder, _RECORD, *_OPTIONAL)),
        *_find(folder, *_OTHERS, _RANK_LOGS, _CHECKPOINTS),
        *results,
    ]


def is_run_file(path: Path) -> bool:
    """Whether it, or what it links to, is part of a run, in whichever folder."""
    places = {path.parent.resolve() / path.name, path.resolve()}
    # A run's subfolder may itself be a link.
    for folder in {each for place in (path.absolute(), *places) for each in place.parents[:2]}:
        with suppress(OSError):
            if (files := run_files(folder)) and any(
                each.parent.resolve() / each.name in places for each in (folder / JOB, *files)
            ):
                return True
    return False


def results(folder: Path) -> list[Path]:
    """A run that failed while starting has none."""
    return [] if is_half_replaced(folder) else _find(folder, _CHECKPOINTS, *_RESULTS)


def is_half_replaced(folder: Path) -> bool:
    return os.path.lexists(folder / REPLACING)


def has_copied_job(folder: Path) -> bool:
    """Whether its job.yaml came from elsewhere, as the lack of any other trace of a run shows."""
    return os.path.lexists(folder / JOB) and not (is_half_replaced(folder) or _has_traces(folder))


def find_foreign(folder: Path, optional: Collection[Path] = ()) -> Path | None:
    """A file that a run would replace or add to, but that is not from the folder's run.

    `optional` are those of best.safetensors, caffe.log and trace.json that the new run writes.
    """
    if os.path.lexists(job := folder / JOB) and not _is_resolved(job):
        return job
    own = set(run_files(folder))
    named = _find(folder, *_RESULTS, _CHECKPOINTS, _REPORT, _RECORD, _RANK_LOGS, *_OTHERS)
    named += filter(os.path.lexists, optional)
    return next((path for path in named if path not in own), None)


def require_nothing_borrowed(folder: Path) -> None:
    """What lies behind a link into another run's folder is not this one's to remove."""
    for link in (folder / name for name in _SUBFOLDERS):
        home = link.resolve().parent
        if link.is_symlink() and home != folder.resolve() and _is_resolved(home / JOB):
            raise InputError(
                f'"{link}" is a link into the run in "{home}", which would lose its files; remove '
                "the link, or choose another folder"
            )


@contextmanager
def replacing(folder: Path, new_job: bytes | None) -> Iterator[None]:
    """Removes the folder's run and writes `new_job`. The caller then adds what goes with that.

    A kill at any point leaves the old run whole, or the new one, or a folder that counts as empty.
    """
    job = folder / JOB
    keep_copied_job(folder, new_job)
    publish(folder / REPLACING)
    old = run_files(folder)
    for path in old:
        path.unlink()
    for path in (folder / name for name in _SUBFOLDERS):
        if old and path.is_dir():
            # Or a power cut might bring an old checkpoint back, beside the new job.
            sync_folder(path)
            with suppress(OSError):
                path.rmdir()
    if new_job is None:
        job.unlink(missing_ok=True)
    else:
        # It is never missing meanwhile, since the user's command may name it.
        publish(job, new_job)
    yield
    (folder / REPLACING).unlink()
    sync_folder(folder)


def keep_copied_job(folder: Path, new_job: bytes | None) -> None:
    """Its owner may have edited it."""
    if has_copied_job(folder) and (folder / JOB).read_bytes() != new_job:
        set_aside(folder / JOB)


def set_aside(path: Path) -> None:
    """Copies a file that is about to be replaced, and says so."""
    aside = spare_name(path)
    shutil.copy2(path, aside, follow_symlinks=False)
    logging.getLogger("grouphead").warning(f'the "{path}" that was there is kept as {aside.name}')


def _has_traces(folder: Path) -> bool:
    """A download of a job that failed as it started has logs, but no job.yaml."""
    if not _is_resolved(folder / JOB):
        return _is_signed(folder / LOGS / "rank-0.log") and not _find(folder, _CHECKPOINTS)
    signed = filter(_is_signed, _find(folder, *_RESULTS))
    return any(signed) or bool(_find(folder, _RANK_LOGS, _CHECKPOINTS))


def _find(folder: Path, *patterns: str) -> list[Path]:
    found = []
    for pattern in patterns:
        home, _, name = pattern.rpartition("/")
        with suppress(FileNotFoundError, NotADirectoryError):
            paths = (path for path in (folder / home).iterdir() if re.fullmatch(name, path.name))
            found += sorted(paths)
    return found


def _is_resolved(job: Path) -> bool:
    """Its owner may have edited it, and saved it in another encoding."""
    with suppress(InputError):
        return job.is_file() and _RESOLVED_JOB.search(read_text(job)) is not None
    return False


def _is_signed(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as stream:
        return re.search(_SIGNATURES[path.name], stream.read(_SIGNATURE_BYTES)) is not None
