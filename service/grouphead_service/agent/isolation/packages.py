"""A program that finds or builds the environment with a job's packages.

    python -m grouphead_service.agent.isolation.packages DESCRIPTOR OWNER PACKAGE...

It runs as the job's workers will, in their sandbox and with their cache, since installing a package
runs its code. On the socket DESCRIPTOR it answers with the environment's folder, and with a lock
that keeps the environment for as long as it is held.
"""

import fcntl
import hashlib
import importlib.metadata
import json
import os
import shutil
import site
import socket
import subprocess
import sys
import sysconfig
import tempfile
import time
import venv
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from grouphead.host.environment import cache_folder

VERSION = 1

_MOST_KEPT = 8
_MOST_BYTES = 20 << 30
_UNUSED_SECONDS = 30 * 24 * 3600
_NOT_SOURCE = (".*", "__pycache__", "build", "*.egg-info")
_COMPLETE = "complete"
"""The file that is written last. It holds the environment's size, and its time is the last use."""


def search_paths(folder: Path, inherited: Mapping[str, str]) -> dict[str, str]:
    """Workers keep Grouphead's own Python, beside which its native libraries are found."""
    first = {"PYTHONPATH": _site_packages(folder), "PATH": folder / "bin"}
    return {
        name: os.pathsep.join(filter(None, [str(path), inherited.get(name)]))
        for name, path in first.items()
    }


def provide(packages: Sequence[str], owner: str = "") -> tuple[Path, BinaryIO]:
    """Of several that want one environment, one builds it while the others wait."""
    root = cache_folder("environments").absolute()
    # Without a sandbox, all of a cluster's users have the one cache folder.
    root /= hashlib.sha256(owner.encode()).hexdigest()[:16]
    root.mkdir(0o700, parents=True, exist_ok=True)
    folder = root / _key(packages)
    # The locks' files stay, since one that was removed could be held twice.
    in_use = folder.with_suffix(".use").open("wb")
    fcntl.flock(in_use, fcntl.LOCK_SH)
    with folder.with_suffix(".build").open("wb") as building:
        fcntl.flock(building, fcntl.LOCK_EX)
        if (folder / _COMPLETE).exists():
            print(f"using the cached environment with {', '.join(packages)}")
            (folder / _COMPLETE).touch()
        else:
            shutil.rmtree(folder, ignore_errors=True)
            try:
                _build(folder, packages)
            except BaseException:
                shutil.rmtree(folder, ignore_errors=True)
                in_use.close()
                raise
    _prune(root)
    return folder, in_use


def _key(packages: Sequence[str]) -> str:
    """An environment adds to Grouphead's own, and so is outdated by any change to that."""
    installed = sorted(each.name for path in _own_sites() for each in path.glob("*.dist-info"))
    settings = sorted(item for item in os.environ.items() if item[0].startswith("PIP_"))
    sources = [_state(path) for path in map(_local, packages) if path]
    facts = [VERSION, sys.executable, sys.version, installed, settings, sorted(packages), sources]
    return hashlib.sha256(json.dumps(facts).encode()).hexdigest()[:32]


def _local(package: str) -> Path | None:
    return Path(package.partition("[")[0]) if package.startswith("/") else None


def _state(path: Path) -> list[tuple[str, int, int]]:
    files = [path] if path.is_file() else []
    for parent, folders, names in os.walk(path):
        ignored = shutil.ignore_patterns(*_NOT_SOURCE)(parent, folders + names)
        folders[:] = set(folders) - ignored
        files += (Path(parent, name) for name in set(names) - ignored)
    return sorted((str(p), p.stat().st_size, p.stat().st_ctime_ns) for p in files if p.exists())


def _build(folder: Path, packages: Sequence[str]) -> None:
    """pip sees what Grouphead has, so it adds only the rest, and cannot remove any of that."""
    venv.create(folder, symlinks=True)
    inherit = "".join(f"import site; site.addsitedir({str(path)!r})\n" for path in _own_sites())
    (_site_packages(folder) / "grouphead.pth").write_text(inherit)
    with tempfile.TemporaryDirectory() as scratch:
        constraints = Path(scratch, "needed-by-grouphead.txt")
        constraints.write_text("\n".join(_own_requirements()))
        wanted = [_copied(each, Path(scratch, str(i))) for i, each in enumerate(packages)]
        command = [str(folder / "bin" / "python"), "-P", "-m", "pip", "install", "--no-input"]
        command += ["--no-cache-dir", "--disable-pip-version-check", "--progress-bar=off"]
        command += ["--no-warn-script-location", "--no-user", f"--constraint={constraints}"]
        if code := subprocess.run([*command, "--", *wanted], cwd=scratch).returncode:
            raise SystemExit(code)
    size = sum(path.lstat().st_size for path in folder.rglob("*"))
    (partial := folder / "partial").write_text(str(size))
    partial.replace(folder / _COMPLETE)


def _copied(package: str, scratch: Path) -> str:
    """pip builds in a project's own folder, which a job may be unable to write to."""
    if (path := _local(package)) is None:
        return package
    if not path.exists():
        raise SystemExit(f'ERROR: "{path}" does not exist on this host; packages are not uploaded')
    if not path.is_dir():
        return package
    ignored = shutil.ignore_patterns(".venv", "__pycache__", "*.egg-info")
    shutil.copytree(path, scratch / path.name, symlinks=True, ignore=ignored)
    return f"{scratch / path.name}{package.removeprefix(package.partition('[')[0])}"


def _own_requirements() -> list[str]:
    """A job may have other versions of these, but only ones with which its workers still run."""
    with suppress(importlib.metadata.PackageNotFoundError):
        listed = importlib.metadata.requires("grouphead") or []
        return [each for each in listed if "extra ==" not in each and "[" not in each]
    return []


def _own_sites() -> list[Path]:
    user = [site.getusersitepackages()] if site.ENABLE_USER_SITE else []
    return [Path(each) for each in (*user, *site.getsitepackages()) if Path(each).is_dir()]


def _site_packages(folder: Path) -> Path:
    return Path(sysconfig.get_path("purelib", "venv", {"base": str(folder)}))


def _prune(root: Path) -> None:
    """Removes the least recently used beyond the limits, and what killed builds have left."""
    uses = {}
    for folder in filter(Path.is_dir, root.iterdir()):
        uses[folder] = 0.0, 0
        with suppress(OSError, ValueError):
            uses[folder] = (
                (folder / _COMPLETE).stat().st_mtime,
                int((folder / _COMPLETE).read_text()),
            )
    total = 0
    for place, folder in enumerate(sorted(uses, key=uses.__getitem__, reverse=True)):
        used, size = uses[folder]
        total += size
        if place >= _MOST_KEPT or total > _MOST_BYTES or time.time() - used > _UNUSED_SECONDS:
            with suppress(OSError), folder.with_suffix(".use").open("wb") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                (folder / _COMPLETE).unlink(missing_ok=True)
                shutil.rmtree(folder)


def _main(descriptor: str, owner: str, *packages: str) -> None:
    try:
        folder, lock = provide(packages, owner)
    except (OSError, RuntimeError) as error:
        fix = "mend that, or give the agent or `run` another GROUPHEAD_CACHE_DIR"
        raise SystemExit(f"ERROR: cannot make the environment: {error}; {fix}") from None
    with socket.socket(fileno=int(descriptor)) as connection, lock:
        socket.send_fds(connection, [bytes(folder)], [lock.fileno()])


if __name__ == "__main__":
    _main(*sys.argv[1:])
