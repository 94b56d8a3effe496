"""Remembers on disk which cuDNN plan was fastest, so that later runs need not time them all."""

import hashlib
import json
import logging
import math
from dataclasses import asdict
from pathlib import Path
from typing import NamedTuple

from grouphead.backends.cuda.cudnn.plans import ConvProblem
from grouphead.formats.atomic import publish
from grouphead.host.environment import cache_folder

_FOLDER = "cudnn-plans-v1"
"""Another format, or another meaning of a key, takes another folder."""

_LONGEST_ENTRY = 1 << 14

_log = logging.getLogger("grouphead")


class CachedPlan(NamedTuple):
    """The winner of a timing. If `unfused`, `plan` leaves the problem's bias and ReLU to us.

    `milliseconds` is what it took. That is missing if the timing left any doubt, and from entries
    of the first release, which hold nothing but `plan`.
    """

    plan: str
    unfused: bool = False
    milliseconds: float | None = None


class PlanCache:
    """A file for each problem, replaced whole, so that any number of workers may share them.

    `setting` describes the card and the libraries. An entry is only a name among the plans that
    cuDNN offers anyway, so a missing, stale or damaged one costs no more than a new timing.
    """

    def __init__(self, **setting: object) -> None:
        self._setting = setting

    def get(self, problem: ConvProblem) -> CachedPlan | None:
        try:
            with self._path(problem).open("rb") as file:
                stored = json.loads(file.read(_LONGEST_ENTRY))
            name, time = stored["plan"], stored.get("milliseconds")
        except (OSError, RuntimeError, ValueError, LookupError, TypeError):
            return None
        if not isinstance(name, str):
            return None
        is_timed = isinstance(time, float) and 0 < time < math.inf
        return CachedPlan(name, stored.get("unfused") is True, time if is_timed else None)

    def put(self, problem: ConvProblem, entry: CachedPlan) -> None:
        try:
            path = self._path(problem)
            path.parent.mkdir(parents=True, exist_ok=True)
            publish(path, json.dumps(self._key(problem) | entry._asdict()).encode())
        except (OSError, RuntimeError) as error:
            _log.debug(f"a cuDNN plan is not cached: {error}")

    def _key(self, problem: ConvProblem) -> dict[str, object]:
        return {**self._setting, **asdict(problem)}

    def _path(self, problem: ConvProblem) -> Path:
        """A RuntimeError says that the user has no home folder."""
        digest = hashlib.sha256(json.dumps(self._key(problem), sort_keys=True).encode())
        return cache_folder(_FOLDER) / f"{digest.hexdigest()[:32]}.json"
