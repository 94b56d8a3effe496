"""Notes on layers that may not mean what their author meant."""

import functools
import logging

from grouphead.spec.net import LayerSpec


def note(spec: LayerSpec, message: str) -> None:
    _log_once(str(spec.error(message)))


@functools.cache
def _log_once(message: str) -> None:
    """A net's graph is built many times."""
    logging.getLogger("grouphead").warning(message)
