"""Tokens, and whom they stand for."""

import hashlib
import secrets
import time
from collections.abc import Callable
from dataclasses import dataclass

from grouphead_service import limits
from grouphead_service.errors import DeniedError, NotFoundError, StateError
from grouphead_service.status import JobStatus, Role, TokenStatus
from grouphead_service.store.database import Store
from grouphead_service.store.records import AttemptId, Job, Sweep
from grouphead_service.sweep_status import SweepStatus


@dataclass(frozen=True)
class Caller:
    """A worker's token also names its attempt and rank, so that it can speak for no other."""

    role: Role
    name: str
    token_id: str = ""
    attempt: AttemptId | None = None
    rank: int = 0

    def owns(self, work: Job | JobStatus | Sweep | SweepStatus) -> bool:
        return self.role is Role.ADMIN or self.name == work.owner

    def require_ownership(self, work: Job | Sweep, verb: str) -> None:
        if not self.owns(work):
            name = f"{'job' if isinstance(work, Job) else 'sweep'} {work.id}"
            raise DeniedError(f"{name} is {work.owner}'s; only they or an admin may {verb} it")


class Tokens:
    """`on_revoke` is given the id of each token that is revoked."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._load()
        self._unstored: dict[str, Caller] = {}
        self.on_revoke: Callable[[str], None] = lambda _: None

    def identify(self, secret: str) -> Caller | None:
        digest = _digest(secret)
        if token := self._valid.get(digest):
            return Caller(token.role, token.name, token.id)
        if worker := self._store.worker(digest):
            attempt, rank = worker
            return Caller(Role.WORKER, f"{attempt.job_id}/{rank}", attempt=attempt, rank=rank)
        return self._unstored.get(digest)

    def holder(self, token_id: str) -> Caller | None:
        """Of a token that is still valid."""
        token = self._by_id.get(token_id)
        return Caller(token.role, token.name, token.id) if token else None

    def valid(self) -> list[TokenStatus]:
        return list(self._valid.values())

    def create(self, name: str, role: Role) -> tuple[TokenStatus, str]:
        secret = _new_secret()
        self.adopt(secret, name, role)
        return self._valid[_digest(secret)], secret

    def adopt(self, secret: str, name: str, role: Role) -> None:
        """Makes a token of a secret from elsewhere, unless it is one or has been."""
        name = limits.checked_name(name, "a token's name")
        token = TokenStatus(secrets.token_hex(6), name, role, time.time())
        self._store.add_token(_digest(secret), token)
        self._load()

    def create_for_this_process(self, name: str, role: Role, secret: str | None = None) -> str:
        """It is not listed, and is valid only as long as this coordinator lives."""
        secret = secret or _new_secret()
        self._unstored[_digest(secret)] = Caller(role, name)
        return secret

    def create_for_worker(self, attempt: AttemptId, rank: int) -> str:
        secret = _new_secret()
        self._store.add_worker_token(_digest(secret), attempt, rank)
        return secret

    def revoke(self, id_or_name: str) -> list[TokenStatus]:
        chosen = [token for token in self.valid() if id_or_name in (token.id, token.name)]
        if not chosen:
            raise NotFoundError(f'there is no token with the id or name "{id_or_name[:100]}"')
        admins = {token for token in self.valid() if token.role is Role.ADMIN}
        if admins and admins.issubset(chosen):
            raise StateError("that would leave no admin; first create another admin's token")
        self._store.revoke_tokens([token.id for token in chosen])
        self._load()
        for token in chosen:
            self.on_revoke(token.id)
        return chosen

    def _load(self) -> None:
        self._valid = self._store.tokens()
        self._by_id = {token.id: token for token in self._valid.values()}


def _new_secret() -> str:
    # The prefix lets scanners find one that has leaked, and keeps it from passing for a flag.
    return f"grouphead_{secrets.token_urlsafe(32)}"


def _digest(secret: str) -> str:
    """All that is stored of a token. With 256 random bits it needs no salt, nor a slow hash."""
    return hashlib.sha256(secret.encode(errors="replace")).hexdigest()
