import functools
import os
import socket
import sys
from contextlib import contextmanager

import numpy as np

from tests.emulator import collectives, memory, queues
from tests.emulator.machine import MisuseError, machine

available = True

NCCL_SUM = 0
NCCL_FLOAT32 = 7
NCCL_BFLOAT16 = 9

_DTYPES = {NCCL_FLOAT32: np.float32, NCCL_BFLOAT16: np.uint16}

_INVALID_USAGE = 5
_REMOTE_ERROR = 6
_MESSAGES = {
    _INVALID_USAGE: "NCCL_ERROR_INVALID_USAGE: invalid usage",
    _REMOTE_ERROR: "NCCL_ERROR_REMOTE_ERROR: remote process exited or there was a network error",
}


class NcclError(RuntimeError):
    def __init__(self, status):
        super().__init__(_MESSAGES[status])
        self.status = status


def get_version():
    return 22809


def get_unique_id():
    return collectives.new_group()


class NcclCommunicator:
    def __init__(self, ndev, commId, rank):
        if not isinstance(commId, bytes) or len(commId) != collectives.ID_BYTES:
            raise ValueError(f"commId length {len(commId)} != {collectives.ID_BYTES}.")
        self._card = machine.current()
        card = f"{os.environ.get('NCCL_HOSTID')}/{self._card.uuid}"
        _log_file()
        with _refusals():
            self._member = collectives.Member(commId, ndev, rank, card)
        link = f"Channel 00/0 : {rank}[0] -> {(rank + 1) % ndev}[0]"
        via = "[send] via NET/Socket/0" if "NCCL_HOSTID" in os.environ else "via P2P/CUMEM"
        _log("INFO", f"{link} {via}")

    def allReduce(self, sendbuf, recvbuf, count, datatype, op, stream):
        if op != NCCL_SUM:
            raise MisuseError(f"only sums are emulated, not operation {op}")
        self._submit(sendbuf, recvbuf, count, datatype, None, stream)

    def broadcast(self, sendbuff, recvbuff, count, datatype, root, stream):
        self._submit(sendbuff, recvbuff, count, datatype, root, stream)

    def check_async_error(self):
        self._require_member()
        if self._member.has_failed:
            raise NcclError(_REMOTE_ERROR)

    def abort(self):
        member, self._member = self._member, None
        if member:
            member.aborted.set()

    def destroy(self):
        if self._member:
            self._member.leave()
        self._member = None

    def _submit(self, source, target, count, datatype, root, stream):
        self._require_member()
        if datatype not in _DTYPES:
            raise MisuseError(f"only float32 and bfloat16 are emulated, not type {datatype}")
        queue = queues.find(stream)
        machine.require_current(self._card, "the communicator")
        machine.require_current(queue.card, "NCCL's stream")
        source, target = (
            memory.floats(each, [count], "NCCL's buffer", dtype=_DTYPES[datatype])
            for each in (source, target)
        )

        member, is_cut_off = self._member, collectives.is_link_broken()

        def run():
            if is_cut_off or member.aborted.is_set():
                target[...] = member.hang(source, root)
                return
            self._require_member()
            with _refusals():
                target[...] = member.exchange(source, root)

        # No peer can be helped by running it early, so the host blocks where it would on a card.
        queue.has_collectives = not is_cut_off
        queue.submit(run)

    def _require_member(self):
        if self._member is None:
            raise MisuseError("the communicator has been destroyed")


@functools.cache
def _log_file():
    """With its level. As in NCCL, the variables are read once."""
    level, name = os.environ.get("NCCL_DEBUG"), os.environ.get("NCCL_DEBUG_FILE")
    return level, open(name, "w") if level and name else sys.stdout  # noqa: PTH123


def _log(level, text):
    chosen, file = _log_file()
    if chosen in (level, "INFO"):
        print(f"{socket.gethostname()}:1:1 [0] NCCL {level} {text}", file=file, flush=True)


@contextmanager
def _refusals():
    try:
        yield
    except collectives.RefusedError as error:
        _log("WARN", error)
        raise NcclError(_INVALID_USAGE) from error
