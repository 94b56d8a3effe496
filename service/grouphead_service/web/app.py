"""The ASGI app. Every page lies behind the same guard as a gRPC call."""

import asyncio
import hashlib
import math
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from importlib import resources
from typing import Any
from urllib.parse import parse_qsl, quote

import grpc
from starlette.datastructures import MutableHeaders
from starlette.requests import ClientDisconnect, Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route, Router
from starlette.types import Message, Receive, Scope, Send

from grouphead.errors import InputError
from grouphead_service import limits
from grouphead_service.auth.guard import RefusedError, status_of
from grouphead_service.auth.tokens import Caller
from grouphead_service.errors import NotFoundError
from grouphead_service.status import Role
from grouphead_service.web.access import Access, require_same_origin
from grouphead_service.web.visits import TEMPLATES, Page, Visit, go_to

_HEADERS = {
    "content-security-policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
        "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "x-content-type-options": "nosniff",
    "x-frame-options": "DENY",
    "referrer-policy": "same-origin",
    "cross-origin-resource-policy": "same-origin",
    "cache-control": "no-store",
}
_ERRORS = {
    grpc.StatusCode.INVALID_ARGUMENT: (400, "That cannot be done"),
    grpc.StatusCode.PERMISSION_DENIED: (403, "Not allowed"),
    grpc.StatusCode.NOT_FOUND: (404, "Not found"),
    grpc.StatusCode.FAILED_PRECONDITION: (409, "Not now"),
    grpc.StatusCode.ALREADY_EXISTS: (409, "Already taken"),
    grpc.StatusCode.RESOURCE_EXHAUSTED: (429, "Over a limit"),
    grpc.StatusCode.UNAVAILABLE: (503, "Not available"),
}
_ASSETS = {"style.css": "text/css", "script.js": "text/javascript", "icon.svg": "image/svg+xml"}
_OWN_PATH = re.compile(r"/(?!/)[A-Za-z0-9._~%/?&=+@:,*-]*")
_LOGIN_BYTES = 8 << 10
_FORM_SECONDS = 60

_NOBODY = Caller(Role.USER, "")
_METHOD = "Dashboard"
"""What the coordinator's metrics call our requests."""


class Dashboard:
    """`folder` is what `grouphead web` shows, and is empty for a cluster."""

    def __init__(self, access: Access, pages: Sequence[Page], folder: str = "") -> None:
        self._access, self._turn = access, asyncio.Lock()
        static = resources.files(__package__) / "static"
        self._assets = {name: (static / name).read_bytes() for name in _ASSETS}
        version = hashlib.sha256(b"".join(self._assets.values())).hexdigest()[:12]
        self._shared = {"folder": folder, "version": version, "has_login": access.anyone is None}
        pages = [*pages, Page("/logout", self._log_out, "POST"), Page("/{rest:path}", _nothing)]
        self._router = Router(
            [
                *(Route(f"/static/{name}", self._asset) for name in _ASSETS),
                Route("/login", self._log_in, methods=["GET", "POST"]),
                *(Route(each.path, _Guarded(self, each), methods=[each.method]) for each in pages),
            ]
        )
        # Compiling one at its first visit would hold up the coordinator.
        for template in (resources.files(__package__) / "templates").iterdir():
            TEMPLATES.get_template(template.name)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                for name, value in _HEADERS.items():
                    headers.setdefault(name, value)
            await send(message)

        if self._access.knows_host(Request(scope)):
            await self._router(scope, receive, send_with_headers)
        else:
            advice = "This dashboard does not answer to that name. Start it with --web-name NAME.\n"
            await PlainTextResponse(advice, 400)(scope, receive, send_with_headers)

    async def serve(self, page: Page, request: Request, send: Send) -> None:
        """The answer is sent within the guard, so revoking a token ends even its downloads."""
        access, caller, response = self._access, None, None
        try:
            caller = access.guard.check(access.caller(request), page.roles, _METHOD)
            async with access.guard.admitted(caller):
                form = {}
                if page.method == "POST":
                    form = await _read_form(request, 3 * limits.YAML_BYTES + _LOGIN_BYTES)
                    access.require_own_form(request, form.get("csrf", ""))
                # Many requests that come at once would otherwise all run before any gRPC call.
                async with self._turn:
                    await asyncio.sleep(0)
                response = await page.answer(self._visit(request, caller, form))
                await response(request.scope, request.receive, send)
        except ClientDisconnect:
            pass
        except Exception as error:
            explanation = await self._explain(error, request, caller or access.caller(request))
            # An answer that has begun can only be broken off.
            if response is None:
                await explanation(request.scope, request.receive, send)

    def _visit(self, request: Request, caller: Caller | None, form: Mapping[str, str]) -> Visit:
        shared: dict[str, Any] = {
            "me": caller if caller and caller.role in (Role.USER, Role.ADMIN) else None,
            "csrf": self._access.form_token(request),
            "path": request.scope["path"],
        }
        return Visit(request, caller or _NOBODY, form, self._shared | shared, self._turn)

    async def _explain(self, error: Exception, request: Request, caller: Caller | None) -> Response:
        code, reason = status_of(error)
        if code is grpc.StatusCode.UNAUTHENTICATED:
            query = request.scope["query_string"].decode("latin-1")
            here = quote(request.scope["path"]) + (query and f"?{query}")
            problem = reason if "authorization" in request.headers else ""
            return await self._login_page(
                request, here if request.method == "GET" else "/", problem
            )
        status, heading = _ERRORS.get(code, (500, "Something went wrong"))
        visit = self._visit(request, caller, {})
        response = await visit.page("error.html", status, heading=heading, reason=reason)
        if isinstance(error, RefusedError) and error.pause:
            response.headers["retry-after"] = str(math.ceil(error.pause))
        return response

    async def _login_page(self, request: Request, then: str, problem: str) -> Response:
        visit = self._visit(request, None, {})
        status = 200 if request.scope["path"] == "/login" and not problem else 401
        response = await visit.page("login.html", status, then=then, problem=problem)
        response.headers["www-authenticate"] = "Bearer"
        return response

    async def _log_in(self, request: Request) -> Response:
        access, then = self._access, "/"
        if access.anyone is not None:
            return go_to("/")
        if request.method != "POST":
            return await self._login_page(request, then, "")
        try:
            form = await _read_form(request, _LOGIN_BYTES)
            then = form["then"] if _OWN_PATH.fullmatch(form.get("then", "")) else "/"
            caller = access.tokens.identify(form.get("token", "").strip())
            caller = access.guard.check(caller, (Role.USER, Role.ADMIN), _METHOD)
        except RefusedError as refusal:
            return await self._login_page(request, then, str(refusal))
        except ClientDisconnect:
            return Response(status_code=400)
        except Exception as error:
            return await self._explain(error, request, None)
        access.log_in(caller, request, response := go_to(then))
        return response

    async def _log_out(self, visit: Visit) -> Response:
        self._access.log_out(visit.request, response := go_to("/login"))
        return response

    async def _asset(self, request: Request) -> Response:
        """Pages ask for it with its version, so a browser may keep it."""
        name = request.scope["path"].rpartition("/")[2]
        headers = {"cache-control": "max-age=31536000, immutable"}
        return Response(self._assets[name], headers=headers, media_type=_ASSETS[name])


class _Guarded:
    """Starlette takes an object, unlike a function, for an app that sends its own answer."""

    def __init__(self, dashboard: Dashboard, page: Page) -> None:
        self._dashboard, self._page = dashboard, page

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._dashboard.serve(self._page, Request(scope, receive), send)


async def _nothing(visit: Visit) -> Response:
    raise NotFoundError("there is no page at this address")


async def _read_form(request: Request, limit: int) -> dict[str, str]:
    require_same_origin(request)
    body = bytearray()
    with suppress(TimeoutError, ValueError):
        async with asyncio.timeout(_FORM_SECONDS):
            async for chunk in request.stream():
                body += chunk
                if len(body) > limit:
                    raise ValueError
        return dict(parse_qsl(body.decode(), keep_blank_values=True, max_num_fields=100))
    raise InputError(f"the form is over the limit of {limit:,} bytes, or did not arrive whole")
