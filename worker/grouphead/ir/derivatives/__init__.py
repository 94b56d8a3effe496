"""Reverse-mode derivatives: from the ops of a forward pass to those of its backward pass."""

from collections.abc import Collection, Iterable, Mapping

from grouphead.ir.derivatives.reverse import Destination, ReversePass
from grouphead.ir.derivatives.rules import RULES
from grouphead.ir.ops import Op
from grouphead.ir.tensors import Storage

__all__ = ["Destination", "derive"]


def derive(
    forward: Iterable[Op],
    seeds: Mapping[Storage, Storage],
    wanted: Mapping[Storage, Destination],
    kept: Collection[Storage],
    detached: Collection[Storage] = (),
) -> list[Op]:
    """The ops that turn `seeds`, the gradients of results, into those of the `wanted` inputs.

    A gradient lies as its value does. The storages that are `kept`, and those that forward only
    reads, still hold what forward left in them. Any other value that is needed is computed again.
    Those that are `detached` count as constants.
    """
    return ReversePass(list(forward), seeds, wanted, kept, detached).run(RULES)
