"""The files that a service must keep from jobs, which it tells the other services of its host.

Those of one cluster learn them through their coordinator. Those of different clusters, and agents
that have yet to attach, find each other's lists in their state home.
"""

import fcntl
import os
import secrets
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from grouphead_service.disk import LOCK

_RUNNING = "running"
_LONGEST = 1 << 16


def state_home() -> Path:
    """It holds the default state and work folders."""
    return Path(
        os.environ.get("XDG_STATE_HOME") or Path("~/.local/state").expanduser(), "grouphead"
    )


@contextmanager
def announced(paths: Iterable[Path]) -> Iterator[None]:
    """A list counts while it is locked, so a killed service leaves none behind that does."""
    with ExitStack() as stack:
        # An account may have no home to write to.
        with suppress(OSError, RuntimeError):
            file = state_home() / _RUNNING / secrets.token_hex(8)
            file.parent.mkdir(parents=True, exist_ok=True)
            stream = stack.enter_context(file.open("xb", 0))
            stack.callback(file.unlink, missing_ok=True)
            fcntl.flock(stream, fcntl.LOCK_EX)
            stream.write(b"\0".join(bytes(path.absolute()) for path in paths))
        yield


def to_wire(paths: Iterable[Path]) -> list[bytes]:
    return [bytes(path.absolute()) for path in paths]


def found_here(told: Iterable[bytes]) -> set[Path]:
    """Another host's path may name a data set here, so a folder counts only if it is a service's.

    Hosts are not compared, since a shared file system shows a folder to more than its own.
    """
    paths = (Path(os.fsdecode(each)) for each in told)
    return {each for each in paths if os.path.isfile(each) or os.path.isfile(each / LOCK)}  # noqa: PTH113 (it never raises)


def of_all_services() -> Iterator[Path]:
    """Of this account's. Root's jobs could read those of other accounts too."""
    homes = [*Path("/home").glob("*/.local/state/grouphead")] if os.geteuid() == 0 else []
    with suppress(RuntimeError):
        homes.append(state_home())
    for home in homes:
        yield home
        for file in (home / _RUNNING).glob("[0-9a-f]" * 16):
            with suppress(OSError):
                yield from _listed_in(file)


def _listed_in(file: Path) -> list[Path]:
    with os.fdopen(os.open(file, os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW), "rb", 0) as stream:
        listed = stream.read(_LONGEST)
        try:
            fcntl.flock(stream, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return [Path(os.fsdecode(each)) for each in listed.split(b"\0") if each]
        if listed:
            file.unlink()
        return []
