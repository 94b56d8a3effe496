"""Where a pod finds each file of a job: at the same path as on this machine.

So the paths that only users' code or a list of images knows need no rewriting. What lies under a
mount comes from its claim or from the image. The rest, and all code, travels in ConfigMaps.
"""

import itertools
import os
import re
from collections import deque
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from grouphead.errors import InputError
from grouphead.spec.files import open_file
from grouphead_service import limits, transfer
from grouphead_service.cli import output
from grouphead_service.files.bundle import included

if TYPE_CHECKING:
    from grouphead.front import NamedPath, PortableJob

JOB_FILE = Path("/grouphead/job.yaml")
OUTPUT = Path("/output")
SECRET = Path("/run/secrets/grouphead")
SCRATCH = Path("/tmp")
SHARED_MEMORY = Path("/dev/shm")

# A ConfigMap holds 1 MiB, and `kubectl apply` takes 256 KiB. In base64, this leaves some over.
_FILE_BYTES = 1 << 20
_SMALL_BYTES = 180 << 10
_ALL_BYTES = 4 << 20
_FILES = 500

_MOVED_CODE = JOB_FILE.with_name("code")
_SYSTEM = "/bin /dev /etc /lib /proc /sys /usr/bin /usr/lib /usr/local/bin /usr/local/lib"
_TAKEN = (JOB_FILE.parent, OUTPUT, SECRET, *map(Path, _SYSTEM.split()))
_MOST_NAMED = 4
_ENTRIES_SEARCHED = 20_000
_SECRET_NAME = re.compile(r"(?i)(.*[_.])?(token|secret|password|(api|access|tls)[_.]key)")


@dataclass(frozen=True)
class Mount:
    """A `folder` of a claim, at `path`. With no `claim`, the image has that path."""

    claim: str | None
    path: Path | None
    folder: str = ""


@dataclass(frozen=True)
class PodFiles:
    """`carried` has the content of each file that travels, by its path in the pod."""

    mounts: Sequence[Mount]
    carried: dict[Path, bytes]
    working_folder: Path


def with_real_paths(mounts: Iterable[Mount]) -> list[Mount]:
    """A job's paths have this machine's links resolved, and those in users' code do not."""
    found: dict[Path | None, Mount] = {}
    for mount in mounts:
        for path in (mount.path, mount.path and mount.path.resolve()):
            if found.setdefault(path, replace(mount, path=path)) != replace(mount, path=path):
                place = f'at "{path}"' if path else "with no path"
                raise InputError(f"--data: two volumes are {place}; give each a path of its own")
        if mount.claim and mount.path and not _is_free(mount.path):
            raise InputError(f'--data: the pod needs "{mount.path}" itself; choose another folder')
    return list(found.values())


def place_files(
    job: "PortableJob", given: Sequence[Mount], include: Sequence[str], default_claim: str
) -> PodFiles:
    _require_writable(job)
    # Every pod has the output's claim, and so the weights of earlier runs.
    read = [e for e in job.paths if e.kind != "written" and not e.path.is_relative_to(OUTPUT)]
    mounts = _with_data_mounted(read, given, default_claim)

    def moved(folder: Path) -> Path:
        """No file can be added to a volume that is read-only."""
        is_closed = any(_is_mounted(path, mounts) for path in job.modules.get(folder, ()))
        return Path(f"{_MOVED_CODE}{folder}") if is_closed else folder

    sources = {each.path: each.path for each in read if not _is_mounted(each.path, mounts)}
    if data := [each.path for each in read if each.kind == "data" and each.path in sources]:
        output.notice(f"the data is small, so the manifests hold it: {_some(data)}")
    for folder, paths in job.modules.items():
        sources |= {moved(folder) / path.relative_to(folder): path for path in paths}
    for path in itertools.islice(included(include, follows_links=True), _FILES + 1):
        beside = [moved(f) / path.relative_to(f) for f in job.modules if path.is_relative_to(f)]
        places = [each for each in (path, *beside) if not _is_mounted(each, mounts)]
        if not places:
            raise InputError(f'--include: "{path}" comes from a volume; put it there instead')
        sources |= dict.fromkeys(places, path)
    fix = "put some on a volume and name it with --data, or install them in the image"
    limits.require_at_most(len(sources), _FILES, "files in the manifests", fix)
    carried = {JOB_FILE: job.text(moved).encode()}
    limits.require_at_most(
        len(carried[JOB_FILE]),
        _FILE_BYTES,
        "bytes in the job with its net",
        "keep weights and tables in files of their own",
    )
    carried |= {place: _content(sources[place]) for place in sorted(sources)}
    for place, content in carried.items():
        if place.is_relative_to(_MOVED_CODE) and place.suffix == ".py" and b"__file__" in content:
            _check_moved_module(sources[place], job, [*sources.values()])
    _note_secrets(job, sources, carried)
    _note_links_off_volumes(read, mounts)
    _note_files_left_behind(job.mentions.paths, [*sources.values()], mounts)
    size = sum(map(len, carried.values()))
    limits.require_at_most(size, _ALL_BYTES, "bytes of files in the manifests", fix)
    if absent := [each.path for each in read if not each.is_here]:
        output.notice(f"the pods will check what this machine lacks: {_some(absent)}")
    return PodFiles(mounts, carried, _working_folder(read, mounts))


def _check_moved_module(module: Path, job: "PortableJob", carried: Sequence[Path]) -> None:
    cause = f'"{module}" lies on a volume, so the pods run a copy from another folder'
    beside = (path for path in job.mentions.paths if path.is_relative_to(module.parent))
    if lost := [path for path in beside if _is_small(path) and path not in carried]:
        raise InputError(
            f"{cause}, where it would not find {_some(lost)} beside itself; name that with "
            "--include, or mount only the data's own folder"
        )
    output.notice(
        f"{cause}; if it opens files beside itself, name them with --include, or use whole paths"
    )


def _note_secrets(
    job: "PortableJob", sources: dict[Path, Path], carried: dict[Path, bytes]
) -> None:
    variables = job.spec.environment.variables if job.spec.environment else ()
    secret = [Path(name) for name in variables if _SECRET_NAME.fullmatch(name)]
    for place, path in sources.items():
        if _SECRET_NAME.fullmatch(path.name) or b"PRIVATE KEY-----" in carried[place]:
            secret.append(path)
    if secret:
        output.notice(
            f"whoever can read the namespace's ConfigMaps can read {_some(secret)}; keep secrets "
            "in a Secret, and name it with --env-secret"
        )


def _note_links_off_volumes(read: Sequence["NamedPath"], mounts: Sequence[Mount]) -> None:
    """A class or a folder of shards that is such a link would just be missing from the data."""
    due, links, room = (
        deque(e.path for e in read if _is_mounted(e.path, mounts)),
        [],
        _ENTRIES_SEARCHED,
    )
    while due and room:
        with suppress(OSError), os.scandir(due.popleft()) as entries:
            for entry in itertools.islice(entries, room):
                room -= 1
                if entry.is_dir(follow_symlinks=False):
                    due.append(Path(entry))
                elif entry.is_symlink() and not _is_mounted(Path(entry).resolve(), mounts):
                    links.append(Path(entry))
    if links:
        output.notice(
            f"the data has links that lead off its volume: {_some(sorted(links))}; the claim must "
            "hold copies in their place, as `rsync --copy-links` makes, or the pods will lack them"
        )


def _note_files_left_behind(
    mentioned: Sequence[Path], carried: Sequence[Path], mounts: Sequence[Mount]
) -> None:
    if at_home := [path for path in mentioned if not path.is_absolute()]:
        output.notice(
            f'your code may read {_some(at_home)}, but "~" is {SCRATCH} in a pod; write the whole '
            "path, and name it with --include or --data"
        )
    there = [*carried, *(mount.path for mount in mounts if mount.path)]
    left = [
        path
        for path in mentioned
        if path.is_absolute() and _is_free(path) and not _is_mounted(path, mounts)
        if not any(each.is_relative_to(path) for each in there)
    ]
    if outermost := [path for path in left if {*left}.isdisjoint(path.parents)]:
        output.notice(
            f"your code may read {_some(outermost)}, which the pods will not have; name what it "
            "needs with --include, or mount it with --data CLAIM:PATH"
        )


def _with_data_mounted(
    read: Sequence["NamedPath"], given: Sequence[Mount], default_claim: str
) -> list[Mount]:
    """A claim with no path stands for the folder in which the data lies."""
    mounts = [mount for mount in given if mount.path]
    unplaced = next((mount for mount in given if not mount.path), None)
    left = [each for each in read if not _is_mounted(each.path, mounts)]
    lacking = [each for each in left if not _can_travel(each, has_volume=bool(mounts))]
    if unplaced:
        lacking += [each for each in left if each.kind != "other"]
        if not lacking:
            raise InputError(
                f"--data {unplaced.claim}: the job does not say where it belongs; write "
                f"--data {unplaced.claim}:FOLDER"
            )
    if not lacking:
        return mounts
    paths = [each.path for each in lacking]
    folder = Path(os.path.commonpath([_folder_of(path) for path in paths]))
    # What a folder of this machine lacks is more likely misspelt than on a claim that nobody named.
    misspelt = [
        e for e in lacking if not e.is_here and e.path.parent.is_dir() and e.path.parent.name
    ]
    is_doubtful = misspelt or any(mount.claim for mount in mounts)
    if not _is_free(folder) or (is_doubtful and not unplaced):
        first = (misspelt or lacking)[0]
        cause = "cannot travel in the manifests" if first.is_here else "is not on this machine"
        if first.path.is_symlink():
            cause = f'is a link to "{first.path.resolve()}"'
        raise InputError(
            f'"{first.path}" {cause}, and is on no volume; check the path, or mount a claim that '
            f"holds it, as in --data CLAIM:{_folder_of(first.path)}",
            first.where,
        )
    mount = replace(unplaced or Mount(default_claim, None), path=folder)
    held = _some(each.path.relative_to(folder) for each in left if _is_mounted(each.path, [mount]))
    output.notice(
        f'the claim {Path(str(mount.claim), mount.folder)} stands for "{folder}", so it must hold '
        f"{held}; --data CLAIM:FOLDER changes that"
    )
    return [*mounts, mount]


def _folder_of(path: Path) -> Path:
    """The folder that holds a path, or all that a pattern matches."""
    plain = (each for each in path.parents if each.exists() or not {*"*?[{"} & {*str(each)})
    folder = next(plain)
    return path if not _is_free(folder) and not path.suffix and not path.is_file() else folder


def _can_travel(named: "NamedPath", has_volume: bool) -> bool:
    return _is_small(named.path) and named.kind != "sample" and (named.kind != "list" or has_volume)


def _is_small(path: Path) -> bool:
    return path.is_file() and path.stat().st_size <= _SMALL_BYTES


def _is_mounted(path: Path, mounts: Iterable[Mount]) -> bool:
    return any(mount.path and path.is_relative_to(mount.path) for mount in mounts)


def _is_free(folder: Path) -> bool:
    """Whether a volume there would leave the pod's own files in sight."""
    hides = any(each.is_relative_to(folder) for each in (*_TAKEN, SCRATCH))
    return not hides and not any(map(folder.is_relative_to, _TAKEN))


def _require_writable(job: "PortableJob") -> None:
    for each in (each for each in job.paths if each.kind == "written"):
        if not Path(os.path.normpath(OUTPUT / "run" / each.path)).is_relative_to(OUTPUT):
            is_prefix = Path(job.spec.solver.snapshot_prefix or "").name == each.path.name
            fix = f"checkpoints/{each.path.name}" if is_prefix else OUTPUT / each.path.name
            raise InputError(
                f'a pod cannot write to "{each.path}"; give a path on the output\'s volume, such '
                f'as "{fix}"',
                each.where,
            )


def _content(path: Path) -> bytes:
    try:
        transfer.checked_path(str(path).removeprefix("/"))
    except InputError as error:
        raise InputError(f"cannot mount a file in a pod: {error}; rename it") from None
    if any(map(path.is_relative_to, _TAKEN)):
        raise InputError(f'"{path}" lies in a folder that the pod needs itself; move it')
    with open_file(path) as stream:
        content = stream.read(_FILE_BYTES + 1)
    if len(content) > _FILE_BYTES:
        raise InputError(
            f'"{path}" is over the 1 MiB that a ConfigMap holds; put it on a volume and name that '
            "with --data, or install it in the image"
        )
    return content


def _working_folder(read: Sequence["NamedPath"], mounts: Sequence[Mount]) -> Path:
    """This one, unless it is on a volume that may lack it, where no pod could start."""
    folder = Path.cwd()
    if not any(each.path.is_relative_to(folder) for each in read) and read:
        above = (m.path for m in mounts if m.claim and m.path and folder.is_relative_to(m.path))
        folder = max(above, default=folder)
    return SCRATCH if any(map(folder.is_relative_to, _TAKEN)) else folder


def _some(paths: Iterable[Path]) -> str:
    names = [f'"{path}"' for path in dict.fromkeys(paths)]
    more = len(names) - _MOST_NAMED
    return ", ".join(names[:_MOST_NAMED]) + f" and {more} more" * (more > 0)
