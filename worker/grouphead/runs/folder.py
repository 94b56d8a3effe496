"""The files of one run."""

import json
import logging
import math
import re
import shlex
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from grouphead.errors import InputError, TrainingError
from grouphead.formats.atomic import publish, publish_all, remove_partial_files
from grouphead.formats.tensor_files import DAMAGE_ADVICE
from grouphead.formats.weights import read_weights
from grouphead.runs.checkpoint import Checkpoint, NewerFormatError, is_timed

_CHECKPOINT_NAME = re.compile(r"step-([0-9]+)\.safetensors")


@dataclass(frozen=True)
class OutputFolder:
    path: Path

    @property
    def job(self) -> Path:
        return self.path / "job.yaml"

    @property
    def weights(self) -> Path:
        return self.path / "weights.safetensors"

    @property
    def best(self) -> Path:
        return self.path / "best.safetensors"

    @property
    def metrics(self) -> Path:
        return self.path / "metrics.jsonl"

    @property
    def checkpoints(self) -> Path:
        return self.path / "checkpoints"

    @property
    def tensorboard(self) -> Path:
        return self.path / "tensorboard"

    @property
    def report(self) -> Path:
        return self.path / "report.html"

    @property
    def trace(self) -> Path:
        return self.path / "logs" / "trace.json"

    @property
    def caffe_log(self) -> Path:
        return self.path / "logs" / "caffe.log"

    @property
    def checkpoint_request(self) -> Path:
        """Whoever makes this file asks the running job for a checkpoint."""
        return self.path / "checkpoint-now"

    @property
    def write_marker(self) -> Path:
        """It exists while rank 0 of several takes a checkpoint, empty until the write begins."""
        return self.path / ".writing-checkpoint"

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Words a failure to write in the midst of a run."""
        try:
            yield
        except OSError as error:
            raise TrainingError(
                f'cannot write to "{error.filename or self.path}": {error.strerror}; make room, '
                "and resume from the last checkpoint"
            ) from None

    def save(self, checkpoint: Checkpoint) -> None:
        self.checkpoints.mkdir(parents=True, exist_ok=True)
        checkpoint.write(self._checkpoint_of(checkpoint.step))

    def remove_unfinished(self, *others: Path) -> None:
        """Clears away what a run left that was killed while it wrote, in `others` too."""
        self.write_marker.unlink(missing_ok=True)
        for folder in self.path, self.checkpoints, self.trace.parent, *others:
            remove_partial_files(folder)

    def newest_checkpoint(self) -> Checkpoint | None:
        """A damaged one is passed over with a notice, unless all are."""
        passed: list[InputError] = []
        for path in self._newest_first():
            try:
                checkpoint = Checkpoint.read(path)
            except NewerFormatError:
                raise
            except InputError as error:
                passed.append(error)
                continue
            for each in passed:
                logging.getLogger("grouphead").warning(f"using an earlier checkpoint: {each}")
            return checkpoint
        if not passed:
            return None
        fix = "start again with --overwrite"
        with suppress(InputError):
            read_weights(self.weights)
            setting = shlex.quote(f"weights={self.weights}")
            fix = f"train on from the run's weights, with another --out and --set {setting}"
        cause = str(passed[0]).removesuffix(f"; {DAMAGE_ADVICE}")
        raise InputError(f"no checkpoint is sound: {cause}. Put a sound copy back, or {fix}")

    def keep_newest_checkpoints(self, count: int, step: int, only_timed: bool = False) -> None:
        """Counts back from that of `step`, since any later one is a damaged one that was passed."""
        paths, newest = self._newest_first(), self._checkpoint_of(step)
        paths = paths[paths.index(newest) :] if newest in paths else []
        for path in [path for path in paths if not only_timed or is_timed(path)][count:]:
            path.unlink(missing_ok=True)

    def read_metrics(self) -> Iterator[dict[str, Any]]:
        with self.metrics.open("rb") as lines:
            yield from filter(None, map(_parse_row, lines))

    def has_test_row(self, step: int) -> bool:
        with suppress(FileNotFoundError), self.metrics.open("rb") as lines:
            rows = filter(None, (_parse_row(line) for line in lines if b'"test"' in line))
            return any(row["step"] == step and row.get("phase") == "test" for row in rows)
        return False

    def rewind_metrics(self, step: int) -> None:
        """Drops the rows after `step`, and a line that a crash cut short."""

        def kept() -> Iterator[bytes]:
            with suppress(FileNotFoundError), self.metrics.open("rb") as lines:
                for line in lines:
                    if (row := _parse_row(line)) and row["step"] <= step:
                        yield line.rstrip() + b"\n"

        self.path.mkdir(parents=True, exist_ok=True)
        publish_all(self.metrics, kept())

    def save_trace(self, trace: Mapping[str, Any]) -> None:
        self.trace.parent.mkdir(exist_ok=True)
        publish(self.trace, json.dumps(trace).encode())

    def append_caffe_log(self, line: str) -> None:
        with self.writing():
            self.caffe_log.parent.mkdir(exist_ok=True)
            with self.caffe_log.open("a", encoding="utf-8", errors="backslashreplace") as stream:
                stream.write(f"{line}\n")

    def append_metrics(self, row: Mapping[str, Any]) -> None:
        with self.metrics.open("a", encoding="utf-8") as stream:
            stream.write(_format_row(row))

    def _checkpoint_of(self, step: int) -> Path:
        return self.checkpoints / f"step-{step:06d}.safetensors"

    def _newest_first(self) -> list[Path]:
        return list(self.checkpoints_by_step().values())

    def checkpoints_by_step(self) -> dict[int, Path]:
        """The newest comes first."""
        names = (_CHECKPOINT_NAME.fullmatch(path.name) for path in self.checkpoints.glob("*"))
        steps = sorted(((int(name[1]), name[0]) for name in names if name), reverse=True)
        return {step: self.checkpoints / name for step, name in steps}


def _parse_row(line: bytes) -> dict[str, Any] | None:
    try:
        row = json.loads(line)
    except ValueError:
        return None
    return row if isinstance(row, dict) and isinstance(row.get("step"), int) else None


def _format_row(row: Mapping[str, Any]) -> str:
    """JSON has no NaN or infinity, so those are null."""
    plain = {
        k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in row.items()
    }
    return json.dumps(plain) + "\n"
