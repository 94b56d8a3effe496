"""The folder in which `serve` keeps all that it knows."""

import logging
import os
import re
import secrets
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import psutil

from grouphead.errors import InputError
from grouphead.spec.files import read_text
from grouphead_service.coordinator.coordinator import Coordinator
from grouphead_service.disk import locked_folder
from grouphead_service.files.storage import JobFiles
from grouphead_service.settings import CoordinatorSettings
from grouphead_service.status import Role
from grouphead_service.store.database import Store

_LOG = logging.getLogger("grouphead_service")

ADMIN_TOKEN = "admin.token"

_SESSION_KEY = "session.key"
_GIVEN_AGENT_TOKEN = "agent-token-file"
_SHORTEST_TOKEN = 32
_NETWORK_FILE_SYSTEMS = re.compile(
    r"nfs4?|cifs|smb3|lustre|gpfs|beegfs|ceph|afs|fuse\.(sshfs|glusterfs|ceph-fuse)"
)


@contextmanager
def open_coordinator(folder: Path, settings: CoordinatorSettings) -> Iterator[Coordinator]:
    """The coordinator as it was when it last stopped, however that came about."""
    _warn_if_on_network(folder)
    with locked_folder(folder, "coordinator", "--state"):
        try:
            files = JobFiles(folder)
            # SQLite gives its log the permissions of this file.
            os.close(os.open(folder / "store.db", os.O_WRONLY | os.O_CREAT, 0o600))
        except OSError as error:
            raise InputError(f'cannot write to "{folder}": {error.strerror}') from None
        with closing(Store(folder / "store.db")) as store:
            coordinator = Coordinator(store, settings, files)
            if (folder / ADMIN_TOKEN).exists():
                coordinator.tokens.adopt(_read_token(folder / ADMIN_TOKEN), "admin", Role.ADMIN)
            yield coordinator


async def publish_admin_token(coordinator: Coordinator, folder: Path) -> None:
    """The file appears whole and already valid, so whoever waits for it can use it at once."""
    if (folder / ADMIN_TOKEN).exists():
        return
    _, secret = coordinator.tokens.create("admin", Role.ADMIN)
    await coordinator.store.sync()
    _write_secret(folder / ADMIN_TOKEN, secret)


def accept_agent_token(coordinator: Coordinator, path: Path) -> None:
    """Earlier ones stay valid, since agents that are being replaced must send their checkpoints."""
    tokens, fix = coordinator.tokens, "make a new one with `openssl rand -hex 32`"
    tokens.adopt(secret := _read_token(path, fix), _GIVEN_AGENT_TOKEN, Role.AGENT)
    if (caller := tokens.identify(secret)) is None:
        # Users still need the coordinator, and other agents may have other tokens.
        _LOG.warning('the token in "%s" has been revoked, and stays so; %s', path, fix)
        return
    if caller.role is not Role.AGENT:
        raise InputError(f'"{path}" holds the {caller.role} token of "{caller.name}"; {fix}')
    for token in tokens.valid():
        if token.name == _GIVEN_AGENT_TOKEN and token.id != caller.token_id:
            _LOG.warning(
                "an earlier token of --agent-token-file is still valid; once no agent uses it, "
                "run `grouphead token revoke %s`",
                token.id,
            )


def session_key(folder: Path) -> bytes:
    """It signs the dashboard's cookies, which thus outlast a restart."""
    if not (path := folder / _SESSION_KEY).exists():
        _write_secret(path, secrets.token_urlsafe(32))
    return _read_token(path).encode()


def _warn_if_on_network(folder: Path) -> None:
    """SQLite's log needs shared memory and working locks, which those do not promise."""
    place = Path(os.path.realpath(folder))
    # Of two mounts at one point, the later hides the earlier.
    kinds = {Path(each.mountpoint): each.fstype for each in psutil.disk_partitions(all=True)}
    kind = next((kinds[each] for each in (place, *place.parents) if each in kinds), "")
    if _NETWORK_FILE_SYSTEMS.fullmatch(kind):
        _LOG.warning(
            'the state folder "%s" is on a network file system (%s), where its database can be '
            "corrupted and every call waits for the network; put --state on a local disk",
            folder,
            kind,
        )


def _write_secret(path: Path, secret: str) -> None:
    part = path.with_name(f".{path.name}.partial")
    part.unlink(missing_ok=True)
    with os.fdopen(os.open(part, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w") as stream:
        print(secret, file=stream, flush=True)
        os.fsync(stream.fileno())
    part.replace(path)


def _read_token(path: Path, fix: str = "delete it, and a new token is written") -> str:
    secret = read_text(path).strip()
    if len(secret) < _SHORTEST_TOKEN or not secret.isascii() or len(secret.split()) > 1:
        raise InputError(
            f'"{path}" must hold one word of at least {_SHORTEST_TOKEN} random ASCII characters; '
            + fix
        )
    return secret
