"""Looks into a step layer by layer: for its first NaN or infinity, or for `debug_info`."""

import logging
import struct
from collections.abc import Iterable
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from grouphead.comm.base import Communicator, all_gather
from grouphead.compiler.graph import Node
from grouphead.errors import BadSampleError, TrainingError
from grouphead.layers.classification import Labelled
from grouphead.runtime.executor import Executor
from grouphead.runtime.input.sources import blobs_with_gaps
from grouphead.runtime.memory import SyncedMemory
from grouphead.runtime.slot import Slot
from grouphead.training.feed import Feed


class _Kind(IntEnum):
    """Listed from the surest finding to none."""

    DATA = 0
    WEIGHT = 1
    FORWARD = 2
    BACKWARD = 3
    GRADIENT = 4
    UNMASKED = 5
    NONE = 6


class _Fault(NamedTuple):
    kind: int
    shard: int
    position: int


_NO_FAULT = _Fault(_Kind.NONE, 0, 0)
_RATE_ADVICE = "if the loss was growing, lower base_lr or set clip_gradients"


def explain_halt(
    net: Executor, feed: Feed, step: int, own: range, total: int, communicator: Communicator
) -> TrainingError:
    """Runs the step again, one layer at a time. All ranks call this, and get the same error."""
    # A layer with a state of its own may not fail twice, so first note what the step left behind.
    left_behind = _in_last_pass(net, own[-1])
    transparent = net.transparent()
    fault = _NO_FAULT
    for shard in own:
        feed.repeat(step, shard, total)
        if (fault := _replay(transparent, shard)) != _NO_FAULT:
            break
    gathered = all_gather(struct.pack("6q", *fault, *left_behind), communicator, net.backend)
    rows = [struct.unpack("6q", each) for each in gathered]
    # Ranks hold the shards in order, so this is the fault that a single worker would meet first.
    fault = next((_Fault(*row[:3]) for row in rows if row[:3] != _NO_FAULT), _NO_FAULT)
    if fault == _NO_FAULT:
        fault = min(_Fault(*row[3:]) for row in rows)
    return _error(net, fault, step)


def _replay(net: Executor, shard: int) -> _Fault:
    parameters, nodes = net.parameters, net.graph.nodes
    with_gaps, gap = blobs_with_gaps([node.spec for node in nodes]), _NO_FAULT
    for node in nodes:
        own = [parameters.slots[use] for use in parameters.table.uses.get(node, ())]
        if not _are_finite(slot.data for slot in own):
            return _Fault(_Kind.WEIGHT, shard, node.position)
        for slot in own:
            slot.diff.fill(0)
        gives_samples = not node.bottoms and (node.is_input or node.is_data or node.is_python)
        inherits = gap != _NO_FAULT and not _are_finite(net.slots[b].data for b in node.bottoms)
        # Samples are already back in place, and a layer that only writes them out has done so.
        if not (gives_samples or node.is_data):
            net.forward(range(node.position, node.position + 1))
        if bad := {top.name for top in node.tops if not _are_finite([net.slots[top].data])}:
            kind = _Kind.DATA if gives_samples else _Kind.FORWARD
            if inherits and node.is_python and not bad <= with_gaps:
                return _Fault(_Kind.UNMASKED, shard, node.position)
            fault = gap if inherits else _Fault(kind, shard, node.position)
            # A gap in the data is at fault only if no layer masks it.
            if fault.kind != _Kind.DATA or not bad <= with_gaps:
                return fault
            gap = fault
    net.seed_losses()
    for node in net.gradients.layers:
        net.backward(range(node.position, node.position + 1))
        if not _are_finite(_diffs(net, node)):
            return _Fault(_Kind.BACKWARD, shard, node.position)
    return _NO_FAULT


def _in_last_pass(net: Executor, shard: int) -> _Fault:
    for node in net.graph.nodes:
        if not _are_finite(net.slots[top].data for top in node.tops if top in net.slots):
            return _Fault(_Kind.FORWARD, shard, node.position)
    for node in net.gradients.layers:
        if not _are_finite(_diffs(net, node)):
            return _Fault(_Kind.GRADIENT, shard, node.position)
    return _NO_FAULT


def _diffs(net: Executor, node: Node) -> list[SyncedMemory]:
    uses = net.parameters.table.uses.get(node, ())
    writers = net.gradients.writers
    written = [b for b in node.bottoms if b in net.slots and node.position in writers.get(b, ())]
    return [net.slots[b].diff for b in written] + [net.parameters.slots[u].diff for u in uses]


def _are_finite(memories: Iterable[SyncedMemory]) -> bool:
    return all(np.isfinite(memory.read()).all() for memory in memories)


def _error(net: Executor, fault: _Fault, step: int) -> TrainingError:
    stopped = f"training stopped at step {step + 1}, before the update"
    if fault.kind == _Kind.NONE:
        return TrainingError(f"{stopped}: the gradient is too large for float32; {_RATE_ADVICE}")
    node = net.graph.nodes[fault.position]
    found, advice = {
        _Kind.DATA: (f"shard {fault.shard} of its data", "correct the samples or the transform"),
        _Kind.WEIGHT: ("its weights", _RATE_ADVICE),
        _Kind.FORWARD: (f"its forward pass on shard {fault.shard}", _RATE_ADVICE),
        _Kind.BACKWARD: (f"its backward pass on shard {fault.shard}", _RATE_ADVICE),
        _Kind.UNMASKED: (
            f"its forward pass on shard {fault.shard}, to which the data gives one",
            "mask that value, or correct the samples",
        ),
        _Kind.GRADIENT: ("its gradient", _RATE_ADVICE),
    }[_Kind(fault.kind)]
    if isinstance(node.layer, Labelled):
        advice = f"check that every label is a class number or the ignore_label; {advice}"
    elif node.is_python and node.bottoms:
        advice = f"check its divisions, logarithms and roots; {advice}"
    # Of finite scores, such a layer makes a NaN only for a label that is no class.
    is_label = fault.kind == _Kind.FORWARD and isinstance(node.layer, Labelled)
    is_sample = is_label or fault.kind in (_Kind.DATA, _Kind.UNMASKED)
    return (BadSampleError if is_sample else TrainingError)(
        f'layer "{node.name}": {stopped}: the first NaN or infinity is in {found}; {advice}',
        layer=node.name,
    )


def log_magnitudes(net: Executor, step: int, num_shards: int) -> None:
    """Logs the size of each layer's data and gradients.

    Tops are those of this worker's last shard; parameters' gradients are the step's means.
    """
    for node in net.graph.nodes:
        for top in node.tops:
            has_gradient = top in net.gradients.writers or top in net.losses
            label = f'step {step}, layer "{node.name}", top "{top.name}"'
            _log(label, net.slots[top], 1 if has_gradient else None)
        for use in net.parameters.table.uses.get(node, ()):
            label = f'step {step}, layer "{node.name}", param {use.index}'
            _log(label, net.parameters.slots[use], num_shards if use.entry.is_learned else None)


def _log(label: str, slot: Slot, passes: int | None) -> None:
    """The diff is a sum over so many passes, or else is no gradient."""
    diff = f", diff {_mean_absolute(slot.diff) / passes:g}" if passes else ""
    logging.getLogger("grouphead").info(f"{label}: data {_mean_absolute(slot.data):g}{diff}")


def _mean_absolute(memory: SyncedMemory) -> float:
    return float(np.abs(memory.read()).sum(dtype=np.float64)) / max(memory.size, 1)
