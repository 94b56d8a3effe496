"""Decides which of the host's files a sandboxed job may see, and which it may change.

A job chooses its own working folder. So what is safe cannot depend on which folders are opened for
writing, and rests only on what is hidden or guarded within them.
"""

import os
import site
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Self

from grouphead.host.environment import SHARED_MEMORY

_Access = Literal["write", "read", "none"]

_ROOT = Path("/")
_SHARED_FOLDERS = (Path("/tmp"), Path("/var/tmp"))
_SYSTEM = (
    *("/bin", "/boot", "/etc", "/lib", "/lib32", "/lib64", "/nix", "/proc", "/sbin", "/snap"),
    *("/sys", "/usr", "/var/cache", "/var/lib", "/var/spool"),
)
_KEYS = ("/etc/ssl/private", "/etc/pki/tls/private", "/etc/letsencrypt")
# Through these a job could have a program started outside. A read-only mount still lets it connect.
_SOCKETS = ("tmux-*", "ssh-*", ".X11-unix")
_KEPT_IN_RUN = (
    *("systemd/resolve", "resolvconf", "NetworkManager/resolv.conf", "nscd", "media", "nvidia*"),
    *("opengl-driver", "current-system"),
)
_OTHERS_SHARED_MEMORY = ("mpich_", "nccl-", "psm_", "sem.", "torch_", "cuda.")
_MOST_SHARED_ENTRIES = 64
_SEARCH_PATHS = ("PATH", "LD_LIBRARY_PATH", "LD_PRELOAD", "PYTHONPYCACHEPREFIX")
_PIP_PATHS = ("PIP_CONFIG_FILE", "PIP_CONSTRAINT", "PIP_FIND_LINKS")


@dataclass(frozen=True)
class Policy:
    """Nothing `hidden` can be read, and nothing `guarded` changed. All paths are real ones.

    In a home or a `closed` folder no name can be added or replaced, but its folders may be opened.
    """

    hidden: frozenset[Path]
    guarded: frozenset[Path]
    homes: frozenset[Path]
    closed: frozenset[Path]

    @classmethod
    def of_host(cls, secret: Iterable[Path], trusted: Iterable[Path], homes: list[Path]) -> Self:
        """`trusted` are files that the service reads, besides its code."""
        sockets = (path for name in _SOCKETS for path in _SHARED_FOLDERS[0].glob(name))
        logins = (home / name for home in homes for name in (".ssh", ".gnupg"))
        secret = [*secret, *map(Path, _KEYS), *sockets, *logins]
        trusted = [*trusted, *map(Path, _SYSTEM), *_code_folders()]
        closed = {each for path in (*secret, *trusted) for each in _holders_of_links(path)}
        # Whoever could make a missing folder of code would choose what is run.
        missing = (each.absolute() for each in _code_folders() if not os.path.lexists(each))
        closed |= {_real(nearest_existing(each)) for each in missing}
        return cls(_existing(secret), _existing(trusted), _existing(homes), frozenset(closed))

    def is_home(self, folder: Path) -> bool:
        return folder in self.homes or folder.parent == Path("/home") or folder == Path("/root")

    def may_write(self, folder: Path) -> bool:
        """A home's hidden files and folders say what its account runs, as `.profile` does."""
        line = (folder, *folder.parents)
        if any(each in self.hidden or each in self.guarded for each in line):
            return False
        if any(each.name.startswith(".") and self.is_home(each.parent) for each in line):
            return False
        if folder.parts[1:2] in (("dev",), ("run",)):
            return any(each in (SHARED_MEMORY, Path("/run/media")) for each in folder.parents)
        is_system = folder in (_ROOT, Path("/home"), Path("/var"))
        return not (is_system or folder in self.closed or self.is_home(folder))


class Mounts:
    """Bubblewrap's arguments for one job, and the descriptors that they name, by `writable` folder.

    A folder is opened first and judged afterwards, since a running job could swap it for a link.
    """

    def __init__(self, policy: Policy, stack: ExitStack) -> None:
        self.writable: dict[Path, int] = {}
        self._policy, self._stack = policy, stack
        self._opened: dict[Path, int] = {}
        for folder in _SHARED_FOLDERS:
            self.open(folder)

    def open(self, folder: Path) -> bool:
        """Whether the job will be able to write there. In a home it can in the folders."""
        try:
            descriptor = os.open(folder, os.O_PATH | os.O_DIRECTORY)
        except (OSError, ValueError):
            return False
        self._stack.callback(os.close, descriptor)
        folder = Path(f"/proc/self/fd/{descriptor}").readlink()
        if self._policy.may_write(folder):
            self._opened[folder] = descriptor
            return True
        if self._policy.is_home(folder):
            with suppress(OSError):
                for each in folder.iterdir():
                    if not each.is_symlink():
                        self.open(each)
        return False

    def arguments(self, own: Mapping[Path, Path], devices: Iterable[Path]) -> list[str]:
        """`own` has the job's private files and folders, by the paths at which it finds them."""
        words: list[object] = ["--ro-bind", "/", "/", "--proc", "/proc", "--dev", "/dev"]
        words += ["--tmpfs", "/run", "--perms", "1777", "--tmpfs", SHARED_MEMORY]
        for path in devices:
            words += ["--dev-bind", path, path]
        for path in _still_shown():
            words += ["--ro-bind-try", path, path]
        covers = [Path("/run")]
        for path, access in self._table().items():
            if access == "write":
                self.writable[path] = self._opened[path]
                words += ["--bind-fd", self._opened[path], path]
            elif access == "read":
                words += ["--ro-bind-try", path, path]
            elif path.is_dir():
                words += ["--tmpfs", path]
                covers.append(path)
            elif not path.is_char_device():  # A token may have come from /dev/stdin.
                words += ["--ro-bind", os.devnull, path]
        for inside, outside in own.items():
            words += ["--dir", inside.parent, "--bind", outside, inside]
        for path in covers:
            words += ["--remount-ro", path]
        return list(map(str, words))

    def _table(self) -> dict[Path, _Access]:
        """Each folder comes before what lies in it, and only if that changes anything."""
        policy = self._policy
        wanted: dict[Path, _Access] = dict.fromkeys(self._opened, "write")
        wanted |= dict.fromkeys(policy.guarded | policy.homes | policy.closed, "read")
        wanted |= dict.fromkeys(policy.hidden, "none")
        table: dict[Path, _Access] = {}
        for path in sorted(wanted.keys() - {_ROOT}):
            above = next((each for each in path.parents if each in table), _ROOT)
            around, access = table.get(above, "read"), wanted[path]
            if access == around or (around == "none" and path not in policy.guarded):
                continue
            if around == "write":
                # A mount point cannot be renamed, so nothing can be moved out from under its cover.
                for each in reversed(path.parents[: path.parents.index(above)]):
                    if each in self._opened or self.open(each):
                        table[each] = "write"
            table[path] = access
        return table


def stop_importing_from_current_folder() -> None:
    """`python -m` does that, and jobs could then not be allowed to write there."""
    if not sys.flags.safe_path and Path(sys.path[0]) == Path.cwd():
        del sys.path[0]


def nearest_existing(path: Path) -> Path:
    return next(filter(os.path.lexists, (path, *path.parents)))


def _still_shown() -> Iterator[Path]:
    """Of the two folders that a job gets anew. People keep data sets in shared memory."""
    for pattern in _KEPT_IN_RUN:
        yield from Path("/run").glob(pattern)
    with suppress(OSError):
        found = [p for p in SHARED_MEMORY.iterdir() if not p.name.startswith(_OTHERS_SHARED_MEMORY)]
        found = [p for p in found if not p.is_symlink() and (p.is_dir() or p.is_file())]
        yield from sorted(found, key=Path.is_file)[:_MOST_SHARED_ENTRIES]


def _code_folders() -> Iterator[Path]:
    """Wherever the service or a worker finds programs, libraries, modules or packages."""
    yield from map(Path, (sys.prefix, sys.base_prefix, sys.executable, *sys.path))
    yield Path(site.getusersitepackages())
    for package in "grouphead", "grouphead_api", "grouphead_service":
        yield from map(Path, getattr(sys.modules.get(package), "__path__", ()))
    listed = [each for name in _SEARCH_PATHS for each in os.environ.get(name, "").split(":")]
    listed += [each for name in _PIP_PATHS for each in os.environ.get(name, "").split()]
    yield from (Path(each) for each in listed if each.startswith("/"))


def _holders_of_links(path: Path) -> Iterator[Path]:
    """No mount can keep a link from being replaced."""
    path = path.absolute()
    return (_real(each.parent) for each in (path, *path.parents) if os.path.islink(each))  # noqa: PTH114


def _existing(paths: Iterable[Path]) -> frozenset[Path]:
    return frozenset(filter(os.path.exists, map(_real, paths)))


def _real(path: Path) -> Path:
    return Path(os.path.realpath(path))
