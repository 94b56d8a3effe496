import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from grouphead.backends.selection import open_backend
from grouphead.comm import base


@pytest.mark.parametrize(("size", "length"), [(2, 1), (3, 2048), (3, 2049), (32, 65)])
def test_messages_are_gathered_whole_through_a_bounded_buffer(size, length, monkeypatch):
    monkeypatch.setattr(base, "_GATHERED_AT_ONCE", 1024)
    backend, terms, sums = open_backend("cpu"), [None] * size, []
    barrier = threading.Barrier(size, lambda: sums.append(np.sum(terms, 0)), timeout=60)

    class Rank(base.SingleCommunicator):
        def __init__(self, rank):
            self.rank, self.size = rank, size

        def all_reduce(self, buffer):
            terms[self.rank] = buffer
            barrier.wait()
            buffer[...] = sums[-1]

    messages = [np.random.default_rng(rank).bytes(length) for rank in range(size - 1)]
    messages.append(b"\xff" * length)
    with ThreadPoolExecutor(size) as pool:
        results = pool.map(lambda r: base.all_gather(messages[r], Rank(r), backend), range(size))
        assert list(results) == [messages] * size
    assert max(each.size for each in sums) <= 1024
