"""Patterns of layer names, as in `net.freeze` and `solver.lr_mult`."""

from collections.abc import Collection, Sequence
from fnmatch import fnmatchcase

from grouphead.errors import InputError, Location, suggest


def matches(pattern: str, name: str) -> bool:
    """As in a shell. A pattern also covers the names below it, so "block1" has "block1.conv"."""
    wholes = [name, *(name[:end] for end, each in enumerate(name) if each in "./")]
    return any(whole == pattern or fnmatchcase(whole, pattern) for whole in wholes)


def is_selected(patterns: Sequence[str], name: str) -> bool:
    """The last pattern that matches decides, and one with a leading "!" says no.

    A list that begins with such an exception starts from all names.
    """
    for pattern in reversed(patterns):
        if matches(pattern.removeprefix("!"), name):
            return not pattern.startswith("!")
    return bool(patterns) and patterns[0].startswith("!")


def require_match(key: str, pattern: str, names: Collection[str], where: Location | None) -> None:
    if not any(matches(pattern, name) for name in names):
        raise InputError(
            f'{key}: no layer matches "{pattern}"; {suggest(pattern, dict.fromkeys(names))}', where
        )
