"""What each command's exit status means."""

from enum import IntEnum

from grouphead.errors import GroupheadError, InputError, LostRankError, TokenError
from grouphead_service.errors import DeniedError, NotFoundError, UnreachableError


class ExitCode(IntEnum):
    SUCCESS = 0
    FAILED = 1
    BAD_INPUT = 2
    UNREACHABLE = 3
    DENIED = 4
    NOT_FOUND = 5
    CANCELLED = 6
    TIME_LIMIT = 7
    """Only of `run --nodes` and under torchrun, where a cancelled job is one to start again."""


_BY_ERROR = {
    InputError: ExitCode.BAD_INPUT,
    UnreachableError: ExitCode.UNREACHABLE,
    LostRankError: ExitCode.UNREACHABLE,
    DeniedError: ExitCode.DENIED,
    TokenError: ExitCode.DENIED,
    NotFoundError: ExitCode.NOT_FOUND,
}


def for_error(error: GroupheadError) -> ExitCode:
    codes = (code for kind, code in _BY_ERROR.items() if isinstance(error, kind))
    return next(codes, ExitCode.FAILED)
