"""The names and digests by which files travel between client, coordinator and agent."""

import hashlib
import re
from dataclasses import dataclass
from typing import BinaryIO, Self

from grouphead.errors import InputError
from grouphead_api.connection import CALL_SECONDS
from grouphead_api.v1 import jobs_pb2
from grouphead_service import limits

JOB = "job.yaml"
WEIGHTS = "weights.safetensors"
BEST = "best.safetensors"
METRICS = "metrics.jsonl"
RECORDS = ("record.json", "kept-code.zip")
CHECKPOINTS = "checkpoints"
LOGS = "logs"
TENSORBOARD = "tensorboard"

_CHECKPOINT = re.compile(CHECKPOINTS + r"/step-([0-9]{1,18})\.safetensors")
_LOG = re.compile(LOGS + r"/rank-([0-9]{1,9})\.log")
_SHA256 = re.compile(r"[0-9a-f]{64}")
_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f\ud800-\udfff]")
_PART_BYTES = 255
_SLOWEST_BYTES_PER_SECOND = 10 << 20


@dataclass(frozen=True)
class File:
    path: str
    size: int
    sha256: str

    @classmethod
    def measure(cls, path: str, stream: BinaryIO, size: int) -> Self:
        """Describes the first `size` bytes, so that a file which grows meanwhile does no harm."""
        digest, left = hashlib.sha256(), size
        while data := stream.read(min(left, limits.CHUNK_BYTES)):
            digest.update(data)
            left -= len(data)
        return cls(path, size, digest.hexdigest())

    def chunk(self, stream: BinaryIO, offset: int) -> jobs_pb2.Chunk:
        stream.seek(offset)
        data = stream.read(min(self.size - offset, limits.CHUNK_BYTES))
        if not data and offset < self.size:
            raise InputError(f'"{self.path}" changed while it was being sent; try again')
        return jobs_pb2.Chunk(size=self.size, sha256=self.sha256, offset=offset, data=data)

    @property
    def chunk_seconds(self) -> float:
        """A chunk's deadline. The answer to the last waits for the whole file to be checked."""
        return CALL_SECONDS + self.size / _SLOWEST_BYTES_PER_SECOND

    def to_message(self) -> jobs_pb2.File:
        return jobs_pb2.File(path=self.path, size=self.size, sha256=self.sha256)

    @classmethod
    def from_message(cls, message: jobs_pb2.File) -> Self:
        return cls(checked_path(message.path), message.size, checked_digest(message.sha256))


def checked_path(text: str) -> str:
    """A path that stays within any folder to which it is joined, if that holds no links."""
    parts = text.split("/")
    if _UNPRINTABLE.search(text):
        problem = "holds a control character, or is not UTF-8"
    elif any(part in ("", ".", "..") for part in parts):
        problem = 'must be relative, with no part that is empty, "." or ".."'
    elif len(parts) > limits.PATH_DEPTH:
        problem = f"is more than {limits.PATH_DEPTH} folders deep"
    elif (
        len(text.encode()) > limits.PATH_BYTES
        or max(map(len, map(str.encode, parts))) > _PART_BYTES
    ):
        problem = f"is longer than {limits.PATH_BYTES} bytes, or {_PART_BYTES} in one part"
    else:
        return text
    raise InputError(f"the path {text[:200]!r} {problem}")


def checked_digest(text: str) -> str:
    if not _SHA256.fullmatch(text):
        raise InputError(f"{text[:80]!r} is not a SHA-256 digest in lower-case hexadecimal")
    return text


def log_path(rank: int) -> str:
    return f"{LOGS}/rank-{rank}.log"


def log_rank(path: str) -> int | None:
    return int(found[1]) if (found := _LOG.fullmatch(path)) else None


def checkpoint_step(path: str) -> int | None:
    return int(found[1]) if (found := _CHECKPOINT.fullmatch(path)) else None


def only_grows(path: str) -> bool:
    """Whether a file of an output folder is added to, where the others are replaced whole."""
    return path == METRICS or path.startswith((f"{LOGS}/", f"{TENSORBOARD}/"))
