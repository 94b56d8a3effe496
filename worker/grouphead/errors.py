"""The errors that Grouphead raises on purpose. A message names the thing, cause and fix."""

import difflib
from collections.abc import Iterable
from dataclasses import dataclass

SMALLER_SHARDS = "a smaller shard_size (with normalize_over: batch)"
"""Advice for a lack of memory. A shard_size alone would change a job that has an ignore_label."""


@dataclass(frozen=True)
class Location:
    """A place in a user's file."""

    file: str
    line: int | None = None

    def __str__(self) -> str:
        return self.file if self.line is None else f"{self.file}:{self.line}"


class GroupheadError(Exception):
    """The base of all of Grouphead's errors. `layer` names the layer at fault, if one is."""

    def __init__(self, message: str, *, layer: str | None = None) -> None:
        super().__init__(message)
        self.layer = layer


class InputError(GroupheadError, ValueError):
    """A file, option or argument is wrong, and trying again cannot help. Commands exit 2."""

    def __init__(
        self, message: str, where: Location | None = None, *, layer: str | None = None
    ) -> None:
        subject = "" if layer is None else f'layer "{layer}": '
        place = "" if where is None else f"{where}: "
        super().__init__(place + subject + message, layer=layer)
        self.where, self.cause = where, message


class FolderInUseError(InputError):
    """Another run has the output folder, and may be an earlier start that is about to end."""


class DeviceError(GroupheadError, RuntimeError):
    """A device, its driver or one of its libraries is missing, too old or failing."""


class LayerError(GroupheadError, RuntimeError):
    """A Python layer raised. `user_traceback` holds the user's frames and none of ours."""

    def __init__(self, message: str, *, layer: str, user_traceback: str) -> None:
        super().__init__(f'layer "{layer}": {message}', layer=layer)
        self.user_traceback = user_traceback


class TrainingError(GroupheadError, RuntimeError):
    """Training cannot go on: a value is not finite, replicas differ, or a result can't be saved."""


class BadSampleError(TrainingError):
    """A sample is not finite, or has no class. The weights are sound, and worth saving."""


class PeerError(TrainingError):
    """Another rank has failed, and is about to say why."""


class LostRankError(TrainingError):
    """A rank never came, or its forerunner has yet to go. Another try may do better."""


class TokenError(GroupheadError):
    """Two ranks do not have the same token."""


def suggest(word: str, choices: Iterable[str]) -> str:
    """The end of a message about an unknown name: the likeliest choice, or else all of them."""
    by_lower_case = {choice.lower(): choice for choice in choices}
    close = difflib.get_close_matches(word.lower(), by_lower_case, n=1)
    if close:
        return f'did you mean "{by_lower_case[close[0]]}"?'
    if not by_lower_case:
        return "there are none to choose from"
    names = sorted(by_lower_case.values())
    return f"choose from {', '.join(names[:40])}{', ...' if len(names) > 40 else ''}"
