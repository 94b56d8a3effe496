"""The files that a coordinator keeps: what users upload, and each job's output folder.

It makes no symbolic links, so a path that `checked_path` allows cannot lead out of its folder.
"""

import asyncio
import os
import shutil
import time
from collections.abc import AsyncIterator, Iterable
from contextlib import suppress
from pathlib import Path

from grouphead.errors import InputError
from grouphead_service import limits, transfer
from grouphead_service.errors import NotFoundError
from grouphead_service.files.uploads import Uploads
from grouphead_service.store.database import Store
from grouphead_service.store.records import Job

_UNUSED_SECONDS = 3600.0


class JobFiles:
    """Inputs are named by their digests, so a sweep stores its starting weights once. Each user
    has their own, so that knowing a digest gives nobody another's file.
    """

    def __init__(self, root: Path) -> None:
        self._inputs, self._jobs, incoming = (
            root / name for name in ("inputs", "jobs", "incoming")
        )
        for folder in self._inputs, self._jobs, incoming:
            folder.mkdir(0o700, exist_ok=True)
        self.uploads = Uploads(incoming)

    def input(self, owner: str, sha256: str) -> Path:
        return self._inputs / owner / transfer.checked_digest(sha256)

    def claim_inputs(self, owner: str, digests: Iterable[str]) -> dict[str, int]:
        """The sizes of those that are here, each of which is then kept for at least an hour."""
        sizes = {}
        for sha256 in digests:
            with suppress(FileNotFoundError):
                os.utime(path := self.input(owner, sha256))
                sizes[sha256] = path.stat().st_size
        return sizes

    def share_inputs(self, files: Iterable[transfer.File], owner: str, other: str) -> None:
        """An upload never changes, so a second name for it will do for a copy."""
        for file in files:
            (target := self.input(other, file.sha256)).parent.mkdir(exist_ok=True)
            with suppress(FileExistsError, FileNotFoundError):
                target.hardlink_to(self.input(owner, file.sha256))

    def output(self, job: Job, path: str) -> Path:
        return self._jobs / job.id / transfer.checked_path(path)

    def size(self, job: Job, path: str) -> int | None:
        try:
            return self.output(job, path).stat().st_size
        except (FileNotFoundError, NotADirectoryError):
            return None

    def outputs(self, job: Job) -> dict[str, int]:
        """Sizes by path."""
        folder = self._jobs / job.id
        paths = (str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())
        return {path: size for path in sorted(paths) if (size := self.size(job, path)) is not None}

    def bytes_of(self, job_id: str) -> int:
        total = 0
        for folder, _, names in os.walk(self._jobs / job_id):
            for name in names:
                with suppress(FileNotFoundError):
                    total += Path(folder, name).stat().st_size
        return total

    def prune_checkpoints(self, job: Job) -> None:
        """Removes those that the job's record does not name."""
        kept = {self.output(job, each.file.path) for each in job.checkpoints}
        for path in set(self.output(job, transfer.CHECKPOINTS).glob("step-*.safetensors")) - kept:
            path.unlink(missing_ok=True)

    def remove_outputs(self, job_id: str) -> None:
        shutil.rmtree(self._jobs / job_id, ignore_errors=True)

    async def keep_tidy(self, store: Store) -> None:
        while True:
            await self.tidy(store, time.time() - _UNUSED_SECONDS)
            await asyncio.sleep(_UNUSED_SECONDS)

    async def tidy(self, store: Store, before: float) -> None:
        """Removes the inputs that no job names, and parts of files, if last used `before`."""
        for path in await asyncio.to_thread(self._uploaded):
            is_part = path.parent == self.uploads.folder
            with suppress(OSError):
                is_old = path.stat().st_mtime < before
                if is_old and (is_part or not store.needs_input(path.parent.name, path.name)):
                    path.unlink()
            await asyncio.sleep(0)

    def _uploaded(self) -> list[Path]:
        return [*self._inputs.glob("*/*"), *self.uploads.folder.glob("*")]


async def read_chunks(path: Path, offset: int, name: str) -> AsyncIterator[tuple[bytes, str]]:
    """At least one chunk, each with the file's version. An error calls the file `name`."""
    if offset < 0:
        raise InputError(f"the offset is {offset}; it must be 0 or more")
    try:
        stream = path.open("rb")
    except (FileNotFoundError, IsADirectoryError, NotADirectoryError):
        raise NotFoundError(f'the job has no file "{name}"') from None
    with stream:
        facts = os.fstat(stream.fileno())
        stream.seek(min(offset, facts.st_size))
        # A file system may reuse a number at once, but only a file that grows keeps its time.
        version = f"{facts.st_ino}" + ("" if transfer.only_grows(name) else f"-{facts.st_mtime_ns}")
        while True:
            data = await asyncio.to_thread(stream.read, limits.CHUNK_BYTES)
            yield data, version
            if len(data) < limits.CHUNK_BYTES:
                return
