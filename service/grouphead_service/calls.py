"""How a client makes its requests, and repeats a call that gets no answer."""

import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import grpc

from grouphead.errors import GroupheadError, InputError, suggest
from grouphead_api.connection import CALL_SECONDS, NO_ANSWER, RETRY_SECONDS, Endpoint, bearer
from grouphead_api.v1 import jobs_pb2
from grouphead_service import errors, limits
from grouphead_service.transfer import File

if TYPE_CHECKING:
    from grouphead.spec.job import JobSpec

_Message = TypeVar("_Message")
_Response = TypeVar("_Response")

_ERRORS: dict[grpc.StatusCode, type[GroupheadError]] = {
    grpc.StatusCode.INVALID_ARGUMENT: InputError,
    grpc.StatusCode.FAILED_PRECONDITION: errors.StateError,
    grpc.StatusCode.ALREADY_EXISTS: errors.TakenError,
    grpc.StatusCode.RESOURCE_EXHAUSTED: errors.BusyError,
    grpc.StatusCode.UNAUTHENTICATED: errors.DeniedError,
    grpc.StatusCode.PERMISSION_DENIED: errors.DeniedError,
    grpc.StatusCode.NOT_FOUND: errors.NotFoundError,
}

_FIRST_CONTACT_SECONDS = 1.0


class RetryingChannel:
    """A coordinator that has once answered is waited for, for `patience` seconds at a time."""

    def __init__(self, endpoint: Endpoint, token: str, patience: float) -> None:
        self.channel = endpoint.channel()
        self._endpoint = endpoint
        self._metadata = bearer(token)
        self._patience = patience
        self._has_answered = False

    def unary(
        self,
        method: Callable[..., _Response],
        request: object,
        *,
        seconds: float = CALL_SECONDS,
        repeatable: bool = True,
    ) -> _Response:
        """A call that is not `repeatable` may have taken effect though it raises."""
        since = time.monotonic()
        while True:
            try:
                response = method(request, seconds, self._metadata)
            except grpc.RpcError as error:
                self._pause_or_raise(error, since, repeatable)
            else:
                self._has_answered = True
                return response

    def stream(
        self,
        method: Callable[..., Iterator[_Response]],
        request: object,
        timeout: float | None = None,
    ) -> Iterator[_Response]:
        """The caller keeps `request` asking for what has not yet come. May raise TimeoutError."""
        end = None if timeout is None else time.monotonic() + timeout
        since = None
        while True:
            call: Any = method(request, end and max(end - time.monotonic(), 0), self._metadata)
            try:
                for response in call:
                    self._has_answered, since = True, None
                    yield response
                return
            except grpc.RpcError as error:
                if end is not None and time.monotonic() >= end:
                    raise TimeoutError from None
                since = since or time.monotonic()
                self._pause_or_raise(error, since, repeatable=True)
            finally:
                call.cancel()

    def _pause_or_raise(self, error: grpc.RpcError, since: float, repeatable: bool) -> None:
        code, reason, waited = error.code(), str(error.details()), time.monotonic() - since
        trailers: dict[str, Any] = dict(error.trailing_metadata() or ())  # type: ignore[arg-type]
        if waited + (pause := float(trailers.get("retry-after", "inf"))) < self._patience:
            time.sleep(pause)
        elif code not in NO_ANSWER:
            raise _ERRORS.get(code, errors.ServiceError)(reason) from None
        elif repeatable and waited < self._allowance:
            time.sleep(RETRY_SECONDS)
        else:
            tls = "has the certificate expected" if self._endpoint.ca_file else "needs no --tls-ca"
            raise errors.UnreachableError(
                f"no answer from a coordinator at {self._endpoint.address} ({reason}); check the "
                f"address, that it is running, and that it {tls}"
            ) from None

    @property
    def _allowance(self) -> float:
        return self._patience if self._has_answered else min(self._patience, _FIRST_CONTACT_SECONDS)


@dataclass(frozen=True)
class SubmitOptions:
    priority: int
    restarts: int | None
    start_timeout: float | None
    stall_timeout: float | None


def job_request(
    spec: "JobSpec", inputs: Iterable[File], options: SubmitOptions, key: str = ""
) -> jobs_pb2.SubmitJobRequest:
    if spec.normalize_over == "shard" and spec.shard_size:
        # It goes without saying, and hosts of the first release do not know the key.
        said = spec.model_fields_set - {"normalize_over"}
        spec = type(spec).model_construct(**{name: getattr(spec, name) for name in said})
    request = message(
        jobs_pb2.SubmitJobRequest,
        spec=spec.to_wire(),
        inputs=[file.to_message() for file in inputs],
        working_folder=working_folder(),
        priority=options.priority,
        key=key,
        restarts=options.restarts,
        start_seconds=options.start_timeout,
        stall_seconds=options.stall_timeout,
    )
    size = len(request.spec.encode())
    limits.require_at_most(size, limits.SPEC_BYTES, "the job's bytes", "use a smaller net")
    return request


def working_folder() -> str:
    """Empty if it has been removed."""
    with suppress(FileNotFoundError):
        return str(Path.cwd()).encode(errors="replace").decode()
    return ""


def message(kind: type[_Message], **fields: Any) -> _Message:
    try:
        return kind(**fields)
    except (TypeError, ValueError) as error:
        raise InputError(f"an argument is of the wrong type, or out of range: {error}") from None


def one_of(given: str, choices: Iterable[str], what: str) -> str:
    if (word := given.strip().lower()) not in (names := list(choices)):
        raise InputError(f"{given!r} is not {what}; {suggest(word, names)}")
    return word


def limit_or_zero(parse: Callable[[object], float], given: object) -> float | None:
    """As a request to resume has it: 0 lifts the limit, and None keeps it."""
    if given is None:
        return None
    try:
        return 0 if is_none(given) else parse(given)
    except ValueError as error:
        raise InputError(str(error)) from None


def is_none(value: object) -> bool:
    return isinstance(value, str) and value.strip().lower() == "none"
