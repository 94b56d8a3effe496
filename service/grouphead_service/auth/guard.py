"""The gate before every handler: it checks the token and the rate, and gives errors their codes."""

import asyncio
import errno
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Mapping
from contextlib import aclosing, asynccontextmanager
from contextvars import ContextVar
from typing import Any

import grpc

from grouphead.errors import GroupheadError, InputError
from grouphead_service import errors, limits
from grouphead_service.auth.tokens import Caller, Tokens
from grouphead_service.status import Role

Context = grpc.aio.ServicerContext[Any, Any]

CALLER: ContextVar[Caller] = ContextVar("caller")
"""Who made the call that is being handled."""

_LOG = logging.getLogger("grouphead_service")

_CODES: dict[type[Exception], grpc.StatusCode] = {
    errors.StateError: grpc.StatusCode.FAILED_PRECONDITION,
    errors.TakenError: grpc.StatusCode.ALREADY_EXISTS,
    InputError: grpc.StatusCode.INVALID_ARGUMENT,
    errors.NotFoundError: grpc.StatusCode.NOT_FOUND,
    errors.DeniedError: grpc.StatusCode.PERMISSION_DENIED,
    errors.BusyError: grpc.StatusCode.RESOURCE_EXHAUSTED,
    errors.StaleAttemptError: grpc.StatusCode.ABORTED,
    errors.UnreachableError: grpc.StatusCode.UNAVAILABLE,
}
_CLASHES = (errno.EEXIST, errno.EISDIR, errno.ENOTDIR, errno.ENAMETOOLONG)

# A status travels in a header, and a client drops one of over 8 KiB.
_DETAIL_CHARACTERS = 600

_BURST_SECONDS = 5.0
_REMEMBERED = 10_000


class RefusedError(Exception):
    """`pause` is the seconds after which the call would be taken, if it was over the rate."""

    def __init__(self, code: grpc.StatusCode, reason: str, pause: float = 0) -> None:
        super().__init__(reason)
        self.code, self.pause = code, pause


class RateLimiter:
    """Each call books `1 / per_second` of its caller's time, up to a few seconds ahead."""

    def __init__(self, per_second: float, clock: Callable[[], float] = time.monotonic) -> None:
        self.per_second = per_second
        self._clock = clock
        self._booked_until: dict[str, float] = {}

    def pause_for(self, caller: str) -> float:
        """The seconds until a call would be taken, or else 0, and it is."""
        now = self._clock()
        booked = max(self._booked_until.get(caller, now), now)
        if booked - now > _BURST_SECONDS:
            return booked - now - _BURST_SECONDS
        if len(self._booked_until) > _REMEMBERED:
            self._booked_until = {each: t for each, t in self._booked_until.items() if t > now}
        self._booked_until[caller] = booked + 1 / self.per_second
        return 0.0


class Guard(grpc.aio.ServerInterceptor):
    """`roles` says whom each service takes: None means anyone, and one not listed takes nobody.

    `on_call` is given the name, outcome and seconds of each call with one answer, and each refusal.
    """

    def __init__(
        self, tokens: Tokens, calls_per_second: float, roles: Mapping[str, Collection[Role] | None]
    ) -> None:
        self._tokens = tokens
        self._rates = dict.fromkeys((Role.USER, Role.ADMIN), RateLimiter(calls_per_second))
        self._rates[Role.WORKER] = RateLimiter(limits.WORKER_CALLS_PER_SECOND)
        self._roles = roles
        self._open: dict[str, dict[asyncio.Timeout, Caller]] = {}
        self._is_closed = False
        self.on_call: Callable[[str, grpc.StatusCode, float], None] = lambda *_: None
        tokens.on_revoke = self._dismiss

    def close(self) -> None:
        """Tells all who wait, and all who still come, to try again later."""
        self._is_closed = True
        self._dismiss()

    async def intercept_service(
        self,
        continuation: Callable[[grpc.HandlerCallDetails], Awaitable[Any]],
        handler_call_details: grpc.HandlerCallDetails,
    ) -> Any:
        service, _, method = handler_call_details.method.removeprefix("/").partition("/")
        handler = await continuation(handler_call_details)
        roles = self._roles.get(service, ())
        if handler is None or roles is None:
            return handler
        header = str(dict(handler_call_details.invocation_metadata).get("authorization", ""))
        scheme, _, token = header.partition(" ")
        caller = self._tokens.identify(token) if scheme.lower() == "bearer" else None
        try:
            caller = self.check(caller, roles, method)
        except RefusedError as refusal:
            return _refusing(refusal)
        return self._on_behalf_of(caller, method, handler)

    def check(self, caller: Caller | None, roles: Collection[Role], method: str) -> Caller:
        """Counts a call against its caller's rate, or raises RefusedError."""
        if caller is None:
            reason = "the token is missing, wrong or revoked"
            refusal = RefusedError(grpc.StatusCode.UNAUTHENTICATED, reason)
        elif caller.role not in roles:
            reason = f"a token with the {caller.role} role does not allow this call"
            refusal = RefusedError(grpc.StatusCode.PERMISSION_DENIED, reason)
        elif (rates := self._rates.get(caller.role)) and (pause := rates.pause_for(caller.name)):
            reason = f"over the limit of {rates.per_second:g} calls a second; slow down"
            refusal = RefusedError(grpc.StatusCode.RESOURCE_EXHAUSTED, reason, pause)
        else:
            return caller
        self.on_call(method, refusal.code, 0.0)
        raise refusal

    def _on_behalf_of(self, caller: Caller, method: str, handler: Any) -> Any:
        async def unary(request: object, context: Context) -> object:
            begun, code = time.perf_counter(), grpc.StatusCode.OK
            try:
                async with self.admitted(caller):
                    return await handler.unary_unary(request, context)
            except Exception as error:
                code, reason = status_of(error)
                await context.abort(code, reason)
            finally:
                self.on_call(method, code, time.perf_counter() - begun)

        async def stream(request: object, context: Context) -> None:
            # Closed here, and not by the collector, so that a peer's leaving is seen at once.
            responses = aclosing((handler.stream_stream or handler.unary_stream)(request, context))
            try:
                async with self.admitted(caller), responses as each:
                    async for response in each:
                        await _write(context, response)
            except Exception as error:
                await context.abort(*status_of(error))

        codecs = handler.request_deserializer, handler.response_serializer
        if handler.request_streaming:
            return grpc.stream_stream_rpc_method_handler(stream, *codecs)
        if handler.response_streaming:
            return grpc.unary_stream_rpc_method_handler(stream, *codecs)
        return grpc.unary_unary_rpc_method_handler(unary, *codecs)

    @asynccontextmanager
    async def admitted(self, caller: Caller) -> AsyncIterator[None]:
        """Runs a call that `check` has let in, and ends it if its token is revoked."""
        # A request may come long after its headers, when the token is no longer valid.
        if self._is_closed or (caller.token_id and self._tokens.holder(caller.token_id) is None):
            raise self._dismissal()
        calls = self._open.setdefault(caller.name, {})
        if len(calls) >= limits.OPEN_CALLS and caller.role is not Role.AGENT:
            raise errors.BusyError(f"over the limit of {limits.OPEN_CALLS:,} open calls")
        CALLER.set(caller)
        try:
            async with asyncio.timeout(None) as scope:
                calls[scope] = caller
                yield
        except TimeoutError:
            raise self._dismissal() from None
        finally:
            del calls[scope]
            if not calls:
                del self._open[caller.name]

    def _dismiss(self, token_id: str | None = None) -> None:
        """Ends the open calls of one token, or of all."""
        for calls in self._open.values():
            for scope, caller in calls.items():
                if token_id in (None, caller.token_id) and not scope.expired():
                    scope.reschedule(0)

    def _dismissal(self) -> Exception:
        if self._is_closed:
            return errors.UnreachableError("the coordinator is stopping")
        return RefusedError(grpc.StatusCode.UNAUTHENTICATED, "the token has been revoked")


def _refusing(refusal: RefusedError) -> Any:
    async def refuse(requests: object, context: Context) -> None:
        trailers = (("retry-after", f"{refusal.pause:.3f}"),) if refusal.pause else ()
        await context.abort(refusal.code, str(refusal), trailers)

    # A streaming handler suits any method, and runs before a request has been read.
    return grpc.stream_stream_rpc_method_handler(refuse)


async def _write(context: Context, response: object) -> None:
    try:
        await context.write(response)
    except grpc.aio.InternalError:
        raise errors.UnreachableError("the caller has gone") from None


def status_of(error: Exception) -> tuple[grpc.StatusCode, str]:
    if isinstance(error, RefusedError):
        return error.code, str(error)
    if isinstance(error, OSError) and error.errno in _CLASHES:
        return grpc.StatusCode.INVALID_ARGUMENT, f"that path cannot be used: {error.strerror}"
    if isinstance(error, OSError):
        return grpc.StatusCode.RESOURCE_EXHAUSTED, f"the coordinator's disk: {error.strerror}"
    if isinstance(error, GroupheadError):
        for kind, code in _CODES.items():
            if isinstance(error, kind):
                return code, str(error)[:_DETAIL_CHARACTERS]
    _LOG.error("a call failed", exc_info=error)
    return grpc.StatusCode.INTERNAL, "the coordinator failed; its log has the cause"
