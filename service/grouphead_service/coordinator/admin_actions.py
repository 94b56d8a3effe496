"""What only admins do. Whoever offers these has had the guard check the caller's role."""

import logging

from grouphead.errors import InputError
from grouphead_service.auth.tokens import Caller
from grouphead_service.coordinator.coordinator import Coordinator
from grouphead_service.status import ROLE_NUMBERS, Role, TokenStatus

_LOG = logging.getLogger("grouphead_service")


class AdminActions:
    def __init__(self, coordinator: Coordinator) -> None:
        self._coordinator = coordinator
        self._tokens = coordinator.tokens
        self._store = coordinator.store

    async def create_token(
        self, caller: Caller, name: str, role: Role | None
    ) -> tuple[TokenStatus, str]:
        if role is None or role not in ROLE_NUMBERS:
            raise InputError("a token's role must be user, admin or agent")
        token, secret = self._tokens.create(name, role)
        await self._store.sync()
        _LOG.info("%s made %s token %s for %s", caller.name, token.role, token.id, token.name)
        return token, secret

    async def revoke_token(self, caller: Caller, id_or_name: str) -> list[TokenStatus]:
        revoked = self._tokens.revoke(id_or_name)
        await self._store.sync()
        for token in revoked:
            _LOG.info("%s revoked token %s of %s", caller.name, token.id, token.name)
        return revoked

    async def forget_host(self, name: str) -> None:
        self._coordinator.hosts.forget(name)
        await self._store.sync()
