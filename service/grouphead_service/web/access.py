"""Who a browser is, and whether its request really came from our own pages."""

import hashlib
import hmac
import ipaddress
import re
import time
from collections.abc import Collection
from dataclasses import dataclass

from starlette.requests import Request
from starlette.responses import Response

from grouphead_service.auth.guard import Guard
from grouphead_service.auth.tokens import Caller, Tokens
from grouphead_service.errors import DeniedError

SESSION_SECONDS = 30 * 86_400

_HOST = re.compile(r"(?:\[([0-9a-f:.]+)\]|([a-z0-9._-]+?)\.?)(?::[0-9]{1,5})?")
_SESSION = re.compile(r"(([0-9a-f]{1,64})\.([0-9]{1,12}))\.([0-9a-f]{64})")


@dataclass(frozen=True)
class Access:
    """A session is a cookie with a token's id and an end, signed with `key`. Nothing is stored.

    The cookie does not hold the token, since browsers send it to every port of the host.
    `names` are those by which browsers may ask for this host. With `anyone`, there is no login.
    """

    tokens: Tokens
    guard: Guard
    key: bytes
    names: Collection[str] = ()
    anyone: Caller | None = None

    def knows_host(self, request: Request) -> bool:
        """Another site can point its own name at us, but it cannot own an IP address's pages."""
        if not (found := _HOST.fullmatch(request.headers.get("host", "").lower())):
            return False
        try:
            ipaddress.ip_address(name := found[1] or found[2])
        except ValueError:
            return name == "localhost" or name in (each.lower() for each in self.names)
        return True

    def caller(self, request: Request) -> Caller | None:
        if self.anyone is not None:
            return self.anyone
        if "authorization" in request.headers:
            scheme, _, token = request.headers["authorization"].partition(" ")
            return self.tokens.identify(token) if scheme.lower() == "bearer" else None
        found = _SESSION.fullmatch(_cookie(request))
        if found and hmac.compare_digest(found[4], self._signature("session", found[1])):
            return self.tokens.holder(found[2]) if time.time() < int(found[3]) else None
        return None

    def log_in(self, caller: Caller, request: Request, response: Response) -> None:
        claim = f"{caller.token_id}.{int(time.time()) + SESSION_SECONDS}"
        session = f"{claim}.{self._signature('session', claim)}"
        _set_cookie(request, response, session, SESSION_SECONDS)

    def log_out(self, request: Request, response: Response) -> None:
        _set_cookie(request, response, "", 0)

    def form_token(self, request: Request) -> str:
        return self._signature("form", _cookie(request))

    def require_own_form(self, request: Request, token: str) -> None:
        """A browser never adds an Authorization header by itself, so that needs no more proof."""
        is_right = hmac.compare_digest(token.encode(), self.form_token(request).encode())
        if not (is_right or "authorization" in request.headers):
            raise DeniedError("this form is from another login; reload its page, and try again")

    def _signature(self, purpose: str, text: str) -> str:
        message = f"{purpose} {text}".encode(errors="replace")
        return hmac.new(self.key, message, hashlib.sha256).hexdigest()


def require_same_origin(request: Request) -> None:
    """SameSite alone would trust the host's other ports, on which any job can listen."""
    headers = request.headers
    if "sec-fetch-site" in headers:
        is_ours = headers["sec-fetch-site"] in ("same-origin", "none")
    else:
        is_ours = (
            "origin" not in headers or headers["origin"].partition("://")[2] == headers["host"]
        )
    if not is_ours:
        raise DeniedError("this request came from another site's page")


def _cookie_name(request: Request) -> str:
    """With the port, so that two dashboards on one host do not log each other out."""
    prefix = "__Host-" if request.scope["scheme"] == "https" else ""
    return f"{prefix}grouphead-{request.scope['server'][1]}"


def _cookie(request: Request) -> str:
    return request.cookies.get(_cookie_name(request), "")


def _set_cookie(request: Request, response: Response, value: str, seconds: int) -> None:
    # Behind a proxy, only the browser knows that it uses TLS.
    is_secure = "https" in (request.scope["scheme"], request.headers.get("origin", "")[:5])
    response.set_cookie(
        _cookie_name(request), value, seconds, secure=is_secure, httponly=True, samesite="lax"
    )
