"""The way into nets from a caller's thread."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext

from grouphead.backends.base import Backend
from grouphead.host import scripts
from grouphead.runtime.executor import Executor
from grouphead.runtime.memory import refresh_held
from grouphead.runtime.python import generators


class Access:
    """Lets one thread at a time use the nets of one back end, with their device current."""

    def __init__(self, backend: Backend) -> None:
        self.executors: list[Executor] = []
        self._backend = backend
        self._lock = threading.RLock()
        self._restores: list[Callable[[], None]] = []

    @contextmanager
    def __call__(self) -> Iterator[None]:
        # Nets that are still being built may turn out to have Python layers.
        seeds = not self.executors or any(each.python_layers for each in self.executors)
        # Under `grouphead python` the layers draw from the script's generators, as in Caffe.
        seeds = seeds and scripts.group is None
        with (
            self._lock,
            self._backend.activate(),
            self._own_generators() if seeds else nullcontext(),
        ):
            yield
            if self._backend.device.is_gpu:
                for executor in self.executors:
                    refresh_held(executor.memories())

    @contextmanager
    def callers_generators(self) -> Iterator[None]:
        """For a call back to the script, whose random numbers go on from its own last ones."""
        if self._restores:
            self._restores[-1]()
        try:
            yield
        finally:
            if self._restores:
                self._restores[-1] = generators.keep()

    @contextmanager
    def _own_generators(self) -> Iterator[None]:
        """The global generators are seeded for each Python layer; the caller gets its own back."""
        self._restores.append(generators.keep())
        try:
            yield
        finally:
            self._restores.pop()()
