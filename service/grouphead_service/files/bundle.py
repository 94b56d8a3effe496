"""The files that go with a job to a coordinator: its code and starting weights, but no data."""

import logging
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from grouphead.errors import InputError
from grouphead.spec.files import StrPath, absolute_path, expand_path, open_file
from grouphead.spec.job import JobSpec
from grouphead.user_code.files import job_code, shown_entries
from grouphead_service import limits, transfer
from grouphead_service.transfer import File


def gather(
    job: JobSpec, include: Iterable[StrPath] = (), known: dict[Path, File] | None = None
) -> list[File]:
    """Each `path` is the absolute one, less its first "/". Jobs may share what is `known`."""
    paths = dict.fromkeys(Path(each).absolute() for each in (*job.weight_files, *job.model_files))
    for path in _chosen(job, include):
        paths[path] = None
        limits.require_at_most(
            len(paths),
            limits.INPUT_FILES,
            "files to upload",
            "keep the job's modules in a folder of their own, and install libraries on the hosts",
        )
    sizes = {path: _size(path) for path in paths}
    total = sum(sizes.values())
    limits.require_at_most(total, limits.INPUT_BYTES, "bytes to upload", "leave data sets out")
    known = {} if known is None else known
    known |= {path: _measure(path, size) for path, size in sizes.items() if path not in known}
    return [known[path] for path in sizes]


def _chosen(job: JobSpec, include: Iterable[StrPath]) -> Iterator[Path]:
    for part, code in job_code(job).items():
        # The builder has run already, and goes along only so that the job's results keep it.
        files = code.imported() if part == "builder" else code.nearby()
        yield from (file.path for file in files if file.folder in code.folders)
    yield from included(include)


def included(include: Iterable[StrPath], *, follows_links: bool = False) -> Iterator[Path]:
    """The files that `--include` names. With `follows_links`, also under each link's own name."""
    for each in include:
        path = Path(absolute_path(expand_path(each)))
        real = path.resolve() if path.is_dir() else path
        for top in dict.fromkeys([real, path if follows_links else real]):
            yield from _everything_in(top, follows_links)


def _everything_in(path: Path, follows_links: bool) -> Iterator[Path]:
    if not path.is_dir():
        yield path
        return
    for entry in shown_entries(path):
        inner = Path(entry)
        if entry.is_file() or entry.is_dir(follow_symlinks=False):
            yield from _everything_in(inner, follows_links)
        elif entry.is_dir():
            is_loop = any(up.resolve().is_relative_to(inner.resolve()) for up in inner.parents)
            if follows_links and not is_loop:
                yield from _everything_in(inner, follows_links)
            elif not is_loop:
                logging.getLogger("grouphead").warning(
                    f'--include leaves out "{inner}", which is a link to a folder; if the job '
                    "needs it, replace the link with a copy"
                )


def _size(path: Path) -> int:
    with open_file(path) as stream:
        return os.fstat(stream.fileno()).st_size


def _measure(path: Path, size: int) -> File:
    try:
        name = transfer.checked_path(str(path).removeprefix("/"))
    except InputError as error:
        raise InputError(f"cannot upload a file: {error}; rename it") from None
    with open_file(path) as stream:
        return File.measure(name, stream, size)
