"""A node other than node 0: it finds that one, and is its agent until the job has ended."""

import os
import re
import shutil
import tempfile
import time
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from pathlib import Path
from queue import SimpleQueue

import grpc

from grouphead.errors import GroupheadError, InputError
from grouphead_api.connection import RETRY_SECONDS, Endpoint, bearer
from grouphead_api.v1 import nodes_pb2_grpc
from grouphead_api.v1.nodes_pb2 import AttendRequest, AttendResponse, Node, NodeEnding, NodeShare
from grouphead_service.agent.agent import Agent
from grouphead_service.agent.host import AgentSettings
from grouphead_service.disk import LOCK, locked_folder
from grouphead_service.errors import DeniedError, UnreachableError
from grouphead_service.tasks import in_background, on_a_thread

BEGUN = "node 0 has no place for this node now, so it waits for node 0's next start"

_BAD_CERTIFICATE = re.compile("CERTIFICATE_VERIFY_FAILED|Hostname Verification|not in peer cert")
"""gRPC has no status code for it."""

_PREFIX = "grouphead-node-"

_QUIET_SECONDS = 15.0
"""Nodes start in any order, so for this long it is no news that node 0 does not answer."""

_TWIN_SECONDS = 30.0
"""By then node 0 has found out that an earlier node of the same rank is dead."""


class Member:
    def __init__(self, endpoint: Endpoint, token: str, own: Node) -> None:
        self._endpoint, self._token, self._own = endpoint, token, own
        self._channel = endpoint.channel()
        self._requests = SimpleQueue[AttendRequest | None]()
        self._call: grpc._CallIterator[AttendResponse]

    def close(self) -> None:
        self._requests.put(None)
        self._channel.close()

    def attend(self, seconds: float, notice: Callable[[str], object]) -> AttendResponse:
        """Gives the first answer with a share or an ending. Node 0 may be away for `seconds`."""
        since, twin_since = time.monotonic(), None
        while True:
            was_admitted = False
            try:
                self._dial()
                for response in self._call:
                    if response.ListFields():
                        return response
                    was_admitted = True
                code, reason = grpc.StatusCode.UNAVAILABLE, "it hung up"
            except grpc.RpcError as error:
                code, reason = error.code(), str(error.details())
            now = time.monotonic()
            since = now if was_admitted else since
            twin_since = (twin_since or now) if code is grpc.StatusCode.ALREADY_EXISTS else None
            if twin_since and (now - twin_since >= _TWIN_SECONDS or now - since >= seconds):
                raise InputError(reason)
            if twin_since:
                notice(f"{reason}. This node takes its place if it turns out to be dead.")
            else:
                self._require_hope(code, reason)
            trouble = reason if reason == BEGUN else self._silence(reason)
            if now - since >= seconds:
                raise UnreachableError(f"{trouble}. It gave up after --node-timeout, {seconds:g} s")
            if reason == BEGUN or (now - since >= _QUIET_SECONDS and not twin_since):
                notice(trouble)
            time.sleep(RETRY_SECONDS)

    def work(self, share: NodeShare, host: AgentSettings) -> NodeEnding:
        """However it ends, the workers are gone by then."""
        with on_a_thread(self._as_agent(share, host)), suppress(grpc.RpcError):
            for response in self._call:
                if response.HasField("ending"):
                    return response.ending
        raise UnreachableError(f"node 0 was lost: it no longer answers at {self._endpoint.address}")

    def stop(self, force: bool) -> None:
        """Any thread may ask."""
        self._requests.put(AttendRequest(stop=force))

    def _dial(self) -> None:
        self._requests.put(None)
        self._requests = SimpleQueue()
        self._requests.put(AttendRequest(node=self._own))
        service = nodes_pb2_grpc.NodeServiceStub(self._channel)
        self._call = service.Attend(iter(self._requests.get, None), metadata=bearer(self._token))

    def _require_hope(self, code: grpc.StatusCode, reason: str) -> None:
        if code is grpc.StatusCode.UNAUTHENTICATED:
            raise DeniedError("node 0 has another token; give all nodes the same GROUPHEAD_TOKEN")
        if _BAD_CERTIFICATE.search(reason):
            raise InputError(
                f"node 0's certificate must have the name in {self._endpoint.address}, be in date, "
                f'and be from the issuer in "{self._endpoint.ca_file}" ({reason})'
            )
        if code is grpc.StatusCode.UNIMPLEMENTED:
            raise InputError(
                f"what answers at {self._endpoint.address} is not node 0 of a run; give --head a "
                "port that is free on node 0"
            )
        if code in (grpc.StatusCode.INVALID_ARGUMENT, grpc.StatusCode.PERMISSION_DENIED):
            raise InputError(reason)

    def _silence(self, reason: str) -> str:
        tls = "with" if self._endpoint.ca_file else "without"
        return (
            f"node 0 does not answer this node at {self._endpoint.address} ({reason}); it may be "
            f"yet to start, or have ended. If it runs, check --head, and that it runs {tls} TLS"
        )

    @asynccontextmanager
    async def _as_agent(self, share: NodeShare, host: AgentSettings) -> AsyncIterator[None]:
        async def run() -> None:
            try:
                # Its token is refused only by a later start of node 0, so ours is lost.
                with suppress(DeniedError):
                    await Agent(self._endpoint, share.agent_token, host).run()
            finally:
                self._call.cancel()

        async with in_background(run()):
            yield


@contextmanager
def work_folder() -> Iterator[Path]:
    """A temporary one. Those that killed nodes left go first, since each holds a checkpoint."""
    for lock in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*/{LOCK}"):
        with suppress(OSError, GroupheadError):
            facts = lock.parent.lstat()
            # A new one may be just about to be locked.
            if facts.st_uid == os.getuid() and time.time() - facts.st_mtime > _TWIN_SECONDS:
                with locked_folder(lock.parent, "node", "TMPDIR"):
                    shutil.rmtree(lock.parent)
    with (
        tempfile.TemporaryDirectory(prefix=_PREFIX) as name,
        locked_folder(Path(name), "node", "TMPDIR"),
    ):
        yield Path(name)
