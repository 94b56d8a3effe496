"""What the operator of a coordinator chooses. `--help` reads it, so it imports nothing heavy."""

import math
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Deadlines:
    """The seconds for which an attempt may stay in each phase, or a `host` silent.

    `stall` is for one step, with the evaluation and checkpoint that follow it.
    """

    start: float = 600.0
    join: float = 120.0
    stop: float = 120.0
    leave: float = 5.0
    kill: float = 30.0
    stall: float = math.inf
    collect: float = 3600.0
    host: float = 10.0


@dataclass(frozen=True)
class Sharing:
    """How users take turns. Device time counts half as much after `half_life` seconds.

    Before one job preempts another for its share, it has waited and the other has run for
    `turn_seconds`.
    """

    preempt: bool = False
    turn_seconds: float = 600.0
    half_life: float = 86400.0


@dataclass(frozen=True)
class CoordinatorSettings:
    """The defaults are those of `serve`. `calls_per_second` is for each user."""

    deadlines: Deadlines = field(default_factory=lambda: Deadlines(stall=1800.0))
    restarts: int = 3
    checkpoint_seconds: float | None = 600.0
    checkpoints_kept: int = 3
    calls_per_second: float = 200.0
    sharing: Sharing = field(default_factory=Sharing)
