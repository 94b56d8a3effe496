"""A start that waits beside the run which its folder holds, until it has taken a step.

The command leaves the new job under a hidden name, and the workers log in a hidden folder. Rank 0
moves them into place after the first step. The agent uses this module, so it loads no library.
"""

import os
import re
import shutil
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from grouphead.formats.atomic import publish, remove_partial_files
from grouphead.runs import contents
from grouphead.runs.contents import FAILURE, JOB, LOGS, RANK_LOG

_TO_OVERWRITE = ".starting-anew.yaml"
_TO_RESUME = ".starting-again.yaml"
_LOGS = ".starting-logs"


@dataclass(frozen=True)
class PendingStart:
    """Whoever removes the hidden job decides its fate, so no start is both taken up and dropped."""

    folder: Path

    @property
    def exists(self) -> bool:
        return bool(self.markers)

    @property
    def markers(self) -> list[str]:
        """The names of the files by which a rank knows of it."""
        return [name for name in (_TO_OVERWRITE, _TO_RESUME) if self._has(name)]

    @property
    def replaces(self) -> bool:
        """Whether the run in the folder is to go, and so is not one to continue."""
        return self._has(_TO_OVERWRITE)

    @property
    def logs(self) -> Path:
        """The folder in which the workers now log."""
        return next(filter(Path.is_dir, self._log_places), self.folder / LOGS)

    def stage(self, job: bytes, *, replaces: bool) -> None:
        inner, outer = self._log_places
        logs = inner if inner.parent.is_dir() else outer
        logs.mkdir()
        if not replaces:
            # The workers keep their logs open, so each must be a file that can be moved into place.
            for log in (self.folder / LOGS).glob("*"):
                if re.fullmatch(RANK_LOG, log.name):
                    shutil.copyfile(log, logs / log.name)
        publish(self.folder / (_TO_OVERWRITE if replaces else _TO_RESUME), job)

    def take_over(self, *, replaces: bool) -> None:
        staged = self.folder / (_TO_OVERWRITE if replaces else _TO_RESUME)
        if replaces:
            job = staged.read_bytes()
            contents.keep_copied_job(self.folder, job)
            staged.replace(self.folder / contents.REPLACING)
            with contents.replacing(self.folder, job):
                self._move_logs()
        else:
            staged.replace(self.folder / JOB)
            (self.folder / LOGS / FAILURE).unlink(missing_ok=True)
            self._move_logs()

    def withdraw(self) -> bool:
        """True if there was a start to withdraw. It can then no longer take the folder over."""
        for name in _TO_OVERWRITE, _TO_RESUME:
            with suppress(OSError):
                (self.folder / name).unlink()
                return True
        return False

    def move_logs_out(self) -> Path | None:
        """Of a start that was withdrawn. Gives the new place, if there were any and it had room."""
        place = None
        with suppress(OSError):
            if (logs := self.logs).name == _LOGS and any(logs.iterdir()):
                scratch = tempfile.mkdtemp(prefix="grouphead-logs-")
                place = Path(shutil.copytree(logs, scratch, dirs_exist_ok=True))
        self.discard()
        return place

    def discard(self) -> None:
        self.withdraw()
        # A start that was killed may have been writing one of those.
        remove_partial_files(self.folder)
        for path in self._log_places:
            # All at once, or a failing rank could find the folder without the first one's failure.
            gone = path.with_name(f"{_LOGS}-discarded")
            shutil.rmtree(gone, ignore_errors=True)
            with suppress(OSError):
                path = path.rename(gone)
            shutil.rmtree(path, ignore_errors=True)

    @property
    def _log_places(self) -> tuple[Path, Path]:
        """logs/ may be a link to another file system, to which no open file could be moved."""
        return self.folder / LOGS / _LOGS, self.folder / _LOGS

    def _has(self, name: str) -> bool:
        # NFS may answer a `stat` from its cache, but it checks a folder as that is opened.
        try:
            return name in os.listdir(self.folder)  # noqa: PTH208
        except FileNotFoundError:
            return False

    def _move_logs(self) -> None:
        staged, logs = self.logs, self.folder / LOGS
        logs.mkdir(exist_ok=True)
        for path in sorted(staged.iterdir()):
            path.replace(logs / path.name)
        self.discard()
