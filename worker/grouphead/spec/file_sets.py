"""The files that a path stands for: a file, a folder, or a pattern as a shell would expand it."""

import glob
import itertools
import os
import re
from collections.abc import Iterator
from pathlib import Path

from grouphead.errors import InputError, Location
from grouphead.spec.files import folder_entries, require_file

MAX_EXPANDED = 100_000

_BRACES = re.compile(r"\{([0-9]{1,18})\.\.([0-9]{1,18})\}|\{([^{}]*,[^{}]*)\}")
_WILDCARD = re.compile(r"[*?[]")


def matching_paths(pattern: Path, where: Location | None) -> list[Path]:
    """Each exists. Braces give their paths in order, and a wildcard its matches by name."""
    # What exists is no pattern, whatever characters its name has.
    start = next(filter(os.path.lexists, (pattern, *pattern.parents)), Path())
    rest = str(pattern.relative_to(start))
    names = list(itertools.islice(_without_braces(rest), MAX_EXPANDED + 1))
    if len(names) > MAX_EXPANDED:
        raise InputError(f'"{rest}" stands for over {MAX_EXPANDED:,} files; check it', where)
    found: list[Path] = []
    for name in names:
        if not _WILDCARD.search(name):
            found.append(start / name)
        elif matches := sorted(glob.glob(name, root_dir=start, recursive=True)):  # noqa: PTH207
            found += (start / each for each in matches)
        else:
            raise InputError(f'no file matches "{start / name}"; check the pattern', where)
    for path in itertools.filterfalse(os.path.isdir, found):
        require_file(path, where)
    return found


def find_files(folder: Path, where: Location | None = None) -> Iterator[Path]:
    """The files in a folder and those within it, by name, less the hidden ones."""
    seen: set[Path] = set()
    pending = [folder]
    while pending:
        # A link may lead back to a folder above it.
        if (real := (current := pending.pop()).resolve()) not in seen:
            seen.add(real)
            folders, files = folder_entries(current, where)
            yield from files
            pending += reversed(folders)


def _without_braces(text: str) -> Iterator[str]:
    if (found := _BRACES.search(text)) is None:
        yield text
        return
    first, last, listed = found.groups()
    if listed is None:
        is_padded = any(re.match("0[0-9]", end) for end in (first, last))
        width, step = is_padded * max(len(first), len(last)), 1 - 2 * (int(first) > int(last))
        words = (str(number).zfill(width) for number in range(int(first), int(last) + step, step))
    else:
        words = (word.strip() for word in listed.split(","))
    for word in words:
        yield from _without_braces(text[: found.start()] + word + text[found.end() :])
