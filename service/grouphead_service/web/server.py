"""Serves an app on the event loop that is already running."""

import asyncio
import logging
import socket
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import replace

import uvicorn
from starlette.types import ASGIApp

from grouphead_service.addresses import Address, Certificate
from grouphead_service.errors import ServiceError


class _Server(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """They are the command's, whose jobs must checkpoint before anything stops."""
        yield


@asynccontextmanager
async def serving(
    app: ASGIApp, address: Address, certificate: Certificate | None
) -> AsyncIterator[str]:
    """Gives the URL. Port 0 asks for a free one."""
    config = uvicorn.Config(
        app,
        http="h11",
        ws="none",
        lifespan="off",
        log_config=None,
        # Anything lower would let strangers fill the log with malformed requests.
        log_level=logging.CRITICAL,
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=30,
        timeout_graceful_shutdown=1,
    )
    config.load()
    config.ssl = certificate.context() if certificate else None
    with _listening(address) as listener:
        server, place = _Server(config), replace(address, port=listener.getsockname()[1])
        running = asyncio.create_task(server.serve([listener]))
        try:
            yield f"{'https' if certificate else 'http'}://{place}/"
        finally:
            server.should_exit = True
            await running


def _listening(address: Address) -> socket.socket:
    try:
        family, *_, place = socket.getaddrinfo(address.host, address.port, type=socket.SOCK_STREAM)[
            0
        ]
        listener = socket.create_server(place, family=family)
    except OSError as error:
        cause = str(error.strerror).partition(" (")[0]
        raise ServiceError(
            f"cannot serve the dashboard on {address} ({cause}); choose another address"
        ) from None
    # Connections inherit it. Without it, each body would wait for its header's acknowledgement.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
