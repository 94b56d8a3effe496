"""What a coordinator takes, and its clients therefore send. docs/security.md lists these."""

import re

from grouphead.errors import InputError

CHUNK_BYTES = 2 << 20

SPEC_BYTES = 16 << 20
YAML_BYTES = 4 << 20
SWEEP_BYTES = 30 << 20
INPUT_FILES = 5_000
INPUT_BYTES = 16 << 30
OUTPUT_FILES = 1_000
OUTPUT_FILE_BYTES = 64 << 30
LOG_BYTES = 256 << 20
SERIES = 200

PATH_BYTES = 1_024
PATH_DEPTH = 32
NAME_CHARACTERS = 256
PRIORITY = 1_000
RESTARTS = 1_000

QUEUED_JOBS = 100_000
PAGE_JOBS = 200
HOST_DEVICES = 1_024
OPEN_CALLS = 1_000
WORKER_CALLS_PER_SECOND = 50

_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._@-]{0,99}")


def checked_name(text: str, what: str) -> str:
    """The name of a user or a host. It is safe as a file's name."""
    if not _NAME.fullmatch(text):
        raise InputError(
            f"{text[:120]!r} cannot be {what}; use up to 100 ASCII letters, digits and . _ @ -, "
            "beginning with a letter or digit"
        )
    return text


def require_at_most(amount: int, limit: int, what: str, fix: str) -> None:
    if amount > limit:
        raise InputError(f"{what}: {amount:,}, and the limit is {limit:,}; {fix}")
