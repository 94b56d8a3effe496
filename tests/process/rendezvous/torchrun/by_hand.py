"""Ranks whose variables a script has set, with no torchrun."""

import socket
from contextlib import ExitStack, contextmanager

from tests import commands


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextmanager
def start(job, *flags, prefixes=((), ()), env=None, address="127.0.0.1"):
    """A rank for each of `prefixes`, by rank. Rank 0 starts last."""
    shared = {"WORLD_SIZE": str(len(prefixes)), "MASTER_ADDR": address}
    shared |= {"MASTER_PORT": str(free_port())} | (env or {})
    words = "worker", "job.yaml", "--out", job.out, *flags
    with ExitStack() as stack:
        started = [
            stack.enter_context(
                commands.start_grouphead(
                    *words, cwd=job.folder, env=shared | {"RANK": str(rank)}, prefix=prefix
                )
            )
            for rank, prefix in reversed(list(enumerate(prefixes)))
        ]
        yield started[::-1]


def finish(processes, codes):
    done = [commands.finish(process) for process in processes]
    assert [each.returncode for each in done] == codes, [each.stderr for each in done]
    return done


def run(job, *flags, codes, **options):
    with start(job, *flags, **options) as processes:
        return finish(processes, codes)
