"""How every party dials a coordinator and shows its token, and what an agent tells a worker."""

from dataclasses import dataclass
from pathlib import Path

import grpc

ADDRESS_VARIABLE = "GROUPHEAD_ADDRESS"
WORKER_TOKEN_VARIABLE = "GROUPHEAD_WORKER_TOKEN"
WORKER_CA_VARIABLE = "GROUPHEAD_WORKER_CA"
WORKER_OUTPUT_VARIABLE = "GROUPHEAD_WORKER_OUTPUT"
WORKER_INPUTS_VARIABLE = "GROUPHEAD_WORKER_INPUTS"
WORKER_KEPT_VARIABLE = "GROUPHEAD_WORKER_CHECKPOINTS_KEPT"
WORKER_SANDBOX_VARIABLE = "GROUPHEAD_WORKER_SANDBOX"

MAX_MESSAGE_BYTES = 32 << 20

CALL_SECONDS = 30.0
"""The deadline of a call that waits for nobody but the coordinator."""

RETRY_SECONDS = 0.25
"""The pause before a call that did not get through is made again."""

NO_ANSWER = (
    grpc.StatusCode.UNAVAILABLE,
    grpc.StatusCode.DEADLINE_EXCEEDED,
    # A call may get these if the server or the link goes beneath it. A coordinator sends neither.
    grpc.StatusCode.CANCELLED,
    grpc.StatusCode.UNKNOWN,
)

COMMON_OPTIONS = (
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    # A cut link closes no socket, so a stream would wait on it for ever.
    ("grpc.keepalive_time_ms", 10_000),
    ("grpc.keepalive_timeout_ms", 10_000),
    ("grpc.http2.ping_timeout_ms", 10_000),
    ("grpc.http2.max_pings_without_data", 0),
)

_CHANNEL_OPTIONS = (
    *COMMON_OPTIONS,
    # Otherwise gRPC sends even loopback calls, tokens and all, to the host in `http_proxy`.
    ("grpc.enable_http_proxy", 0),
    # By default the pause grows to two minutes, in which a restarted coordinator gives a host up.
    ("grpc.initial_reconnect_backoff_ms", 250),
    ("grpc.max_reconnect_backoff_ms", 1_000),
    ("grpc.dns_min_time_between_resolutions_ms", 1_000),
)


@dataclass(frozen=True)
class Endpoint:
    """`address` is HOST:PORT. With `ca_file`, the coordinator is dialled by TLS."""

    address: str
    ca_file: Path | None = None

    def channel(self) -> grpc.Channel:
        if credentials := self._credentials():
            return grpc.secure_channel(self._target, credentials, _CHANNEL_OPTIONS)
        return grpc.insecure_channel(self._target, _CHANNEL_OPTIONS)

    def aio_channel(self) -> grpc.aio.Channel:
        if credentials := self._credentials():
            return grpc.aio.secure_channel(self._target, credentials, _CHANNEL_OPTIONS)
        return grpc.aio.insecure_channel(self._target, _CHANNEL_OPTIONS)

    @property
    def _target(self) -> str:
        return f"dns:///{self.address}"

    def _credentials(self) -> grpc.ChannelCredentials | None:
        return self.ca_file and grpc.ssl_channel_credentials(self.ca_file.read_bytes())


def bearer(token: str) -> tuple[tuple[str, str], ...]:
    """The metadata that every call carries."""
    return (("authorization", f"Bearer {token}"),)
