"""NCCL's groups. As in NCCL, the process that makes an id listens for the ranks.

Here it also does their sums, in a thread.
"""

import json
import secrets
import threading
from contextlib import suppress
from multiprocessing.connection import Client, Listener

import ml_dtypes
import numpy as np

ID_BYTES = 128

_PATIENCE = 120
"""Seconds for which a rank whose peer has died hangs, as a real one would for ever."""


GARBAGE = 777.0
"""What an aborted collective leaves. It is finite, so no check for NaN can stand in for care."""

_NUMBERS = {4: np.float32, 2: ml_dtypes.bfloat16}

_link_is_broken = threading.Event()


def break_link():
    """Cuts this process off: no collective that it starts from now on ends, unless by an abort."""
    _link_is_broken.set()


def is_link_broken():
    return _link_is_broken.is_set()


class RefusedError(Exception):
    """The ranks disagree, or one is gone."""


def new_group():
    name = f"emulated-nccl-{secrets.token_hex(16)}"
    listener = Listener(f"\0{name}", backlog=64)
    threading.Thread(target=_serve, args=(listener,), daemon=True).start()
    return name.encode().ljust(ID_BYTES, b"\0")


class Member:
    """One rank. `card` tells its GPU from the others'."""

    def __init__(self, unique_id, size, rank, card):
        self.has_failed = False
        self.aborted = threading.Event()
        try:
            self._hub = Client("\0" + unique_id.rstrip(b"\0").decode())
        except (OSError, UnicodeError) as error:
            raise RefusedError("no live process made this id") from error
        self._ask({"size": size, "rank": rank, "card": card}, b"")

    def exchange(self, values, root):
        """The sum of all the ranks' values, or with a `root`, that rank's."""
        return np.frombuffer(self._ask(_request(values, root), values.tobytes()), values.dtype)

    def hang(self, values, root):
        """A collective over a broken link, whose error shows only once it runs.

        As NCCL's kernels do when they are aborted, it then gives the peers garbage and no error.
        """
        self.has_failed = True
        self.aborted.wait()
        garbage = np.full(values.size, GARBAGE, _NUMBERS[values.itemsize]).view(values.dtype)
        with suppress(OSError):
            _send(self._hub, _request(values, root), garbage.tobytes())
        return garbage

    def leave(self):
        self._hub.close()

    def _ask(self, request, payload):
        try:
            _send(self._hub, request, payload)
            refusal, reply = _receive(self._hub)
        except (EOFError, OSError) as error:
            threading.Event().wait(_PATIENCE)
            raise RefusedError("another rank is gone") from error
        if refusal:
            raise RefusedError(refusal)
        return reply


def _request(values, root):
    return {"count": values.size, "itemsize": values.itemsize, "root": root}


def _send(connection, header, payload):
    connection.send_bytes(json.dumps(header).encode() + b"\n" + payload)


def _receive(connection):
    header, _, payload = connection.recv_bytes().partition(b"\n")
    return json.loads(header), payload


def _serve(listener):
    joined = []
    try:
        with listener:
            while not joined or len(joined) < joined[0][0]["size"]:
                connection = listener.accept()
                joined.append((_receive(connection)[0], connection))
        joined.sort(key=lambda each: each[0]["rank"])
        requests, ranks = zip(*joined, strict=True)
        _answer(ranks, _check_group(requests), b"")
        while True:
            _answer(ranks, *_combine(*zip(*map(_receive, ranks), strict=True)))
    except (EOFError, OSError):
        for _, connection in joined:
            connection.close()


def _answer(ranks, refusal, payload):
    # Rank 0 comes last: its process, which is usually this one, may end once it has its answer.
    for connection in reversed(ranks):
        _send(connection, refusal, payload)


def _check_group(requests):
    size = len(requests)
    if [(each["rank"], each["size"]) for each in requests] != [(n, size) for n in range(size)]:
        return f"the ranks do not make one group: {requests}"
    return "Duplicate GPU detected" if len({each["card"] for each in requests}) < size else None


@np.errstate(all="ignore")
def _combine(requests, payloads):
    if any(request != requests[0] for request in requests):
        return f"the ranks are in different collectives: {requests}", b""
    if requests[0]["root"] is not None:
        return None, payloads[requests[0]["root"]]
    # As in a ring, each partial sum is rounded to the type that travels.
    dtype = _NUMBERS[requests[0]["itemsize"]]
    total = sum((np.frombuffer(payload, dtype) for payload in payloads), start=dtype(0))
    return None, total.tobytes()
