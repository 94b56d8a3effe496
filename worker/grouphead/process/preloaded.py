"""A worker that is forked from a process which has imported this module.

That process does not know the job, and so has set no GPU and no count of threads. Nothing here may
load a library that reads those once, such as CuPy, oneDNN or MPI. NumPy's BLAS is told afterwards.
"""

import os
import runpy
import sys

import numpy as np

import grouphead.backends.cpu.backend
import grouphead.process.rank
import grouphead.process.rendezvous.coordinator
import grouphead.runs.trainer  # noqa: F401


def run() -> None:
    """Makes this process what `python -m grouphead.process` would be."""
    # OpenMP's variable may list a count for each level of nesting.
    threads = os.environ["OPENBLAS_NUM_THREADS"].partition(",")[0].strip()
    if threads.isdecimal() and int(threads) > 1:
        from threadpoolctl import threadpool_limits

        threadpool_limits(int(threads))
    # Python seeds its own generator again after a fork, and NumPy does not.
    np.random.seed()
    del sys.argv[1:]
    runpy.run_module("grouphead.process", run_name="__main__", alter_sys=True)
