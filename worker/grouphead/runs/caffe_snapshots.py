"""Checkpoints as Caffe's pair of files: a caffemodel, and a solverstate that names it."""

import logging
import math
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from grouphead.compiler.parameters import caffe_definition
from grouphead.compiler.weights import Weights
from grouphead.errors import InputError, Location
from grouphead.formats.caffe.paths import find_file
from grouphead.formats.caffe.solverstate import SolverState, read_solverstate, write_solverstate
from grouphead.formats.tensor_files import SIGNATURE_BYTES, is_safetensors
from grouphead.formats.weights import read_weights, write_weights
from grouphead.ir.shapes import describe
from grouphead.runs.caffe_log import CaffeLog
from grouphead.runs.checkpoint import HISTORY_KINDS, Checkpoint
from grouphead.runs.folder import OutputFolder
from grouphead.spec.base import Origin
from grouphead.spec.files import open_file
from grouphead.spec.job import JobSpec
from grouphead.spec.net import Phase
from grouphead.spec.schedule import rate_drops
from grouphead.training.replica import Replica

_STATE_SUFFIX = re.compile(r"\.solverstate(?=(\.h5)?$)")


def snapshot_paths(job: JobSpec, step: int, folder: Path = Path()) -> tuple[Path, Path]:
    """The caffemodel and the solverstate. A relative `snapshot_prefix` starts in `folder`."""
    stem = Path(f"{job.solver.snapshot_prefix}_iter_{step}").expanduser()
    suffix = ".h5" if job.solver.snapshot_format == "HDF5" else ""
    return folder / f"{stem}.caffemodel{suffix}", folder / f"{stem}.solverstate{suffix}"


def model_beside(state: Path) -> Path | None:
    """The caffemodel that goes with a solverstate by its name, if it has such a name."""
    name, count = _STATE_SUFFIX.subn(".caffemodel", state.name)
    return state.with_name(name) if count else None


def add_snapshot(
    replica: Replica, folder: OutputFolder, log: CaffeLog, checkpoint: Checkpoint, ends: bool
) -> None:
    """Follows a run's checkpoint, on its thread, and so reads only what no step changes."""
    solver, step = replica.job.solver, checkpoint.step
    is_wanted = not ends or solver.snapshot_after_train or solver.is_snapshot_due(step)
    if solver.snapshot_prefix and is_wanted and not checkpoint.is_timed:
        write_snapshot(replica, log, checkpoint, *snapshot_paths(replica.job, step, folder.path))
        # The snapshots are the record, so the checkpoints need not double it.
        folder.keep_newest_checkpoints(2, step)


def write_snapshot(
    replica: Replica, log: CaffeLog, checkpoint: Checkpoint, model: Path, state: Path
) -> None:
    """The solverstate comes last, so that one which exists has its weights."""
    solver, table, tensors = replica.job.solver, replica.net.parameters.table, checkpoint.tensors
    weights = {
        node.name: [tensors[f"weights/{use.entry.key}"].reshape(use.shape) for use in uses]
        for node, uses in table.uses.items()
    }
    # Caffe keeps a history for what is not learned, too.
    history = [
        tensors.get(f"{kind}/{entry.key}", np.zeros(entry.shape, np.float32))
        for kind in HISTORY_KINDS[: solver.history_count]
        for entry in table.entries
    ]
    model.parent.mkdir(parents=True, exist_ok=True)
    write_weights(model, weights, define=lambda: caffe_definition(replica.net.graph, table))
    drops = rate_drops(solver, max(checkpoint.step - 1, 0))
    write_solverstate(state, SolverState(checkpoint.step, str(model), history, drops))
    log.snapshot(model, state)


def read_snapshot(path: Path, job: JobSpec) -> Checkpoint:
    """From a solverstate of Caffe's, or from a checkpoint."""
    with open_file(path) as stream:
        if is_safetensors(stream.read(SIGNATURE_BYTES)):
            return Checkpoint.read(path)
    state, where = read_solverstate(path), Location(str(path))
    stored = dict(_stored_parameters(job, read_weights(_find_model(path, state))))
    kinds = HISTORY_KINDS[: job.solver.history_count]
    places = [(kind, key) for kind in kinds for key in stored]
    if len(state.history) != len(places):
        raise InputError(
            f"it has {len(state.history)} history blobs, but {job.solver.type} keeps "
            f"{len(places)} for the {len(stored)} parameters that this net finds in its "
            "caffemodel; resume with the net and solver type that wrote it, or start from the "
            "caffemodel as weights",
            where,
        )
    tensors = {f"weights/{key}": values for key, values in stored.items()}
    for (kind, key), history in zip(places, state.history, strict=True):
        if history.size != math.prod(stored[key].shape):
            raise InputError(
                f'the history of parameter "{key}" is {describe(history.shape)}, but its weights '
                f"are {describe(stored[key].shape)}; resume with the net and caffemodel that "
                "belong to it",
                where,
            )
        tensors[f"{kind}/{key}"] = history
    drops = rate_drops(job.solver, max(state.iter - 1, 0))
    if job.solver.lr_policy == "multistep" and state.current_step > drops:
        logging.getLogger("grouphead").warning(
            f"{where}: its learning rate had dropped {state.current_step} time(s), and Caffe would "
            f"go on from there; this run follows its own stepvalues, which give {drops} so far"
        )
    return Checkpoint(state.iter, tensors, {}, job.solver.type, where)


def _find_model(path: Path, state: SolverState) -> Path:
    """The one beside the state comes first: the stored path may since hold another run's."""
    beside = model_beside(path)
    if beside is not None and os.path.lexists(beside):
        return beside
    if not state.learned_net:
        raise InputError(
            "it names no caffemodel; put that beside it, under the same name", Location(str(path))
        )
    return find_file(state.learned_net, path, Origin(file=str(path)))


def _stored_parameters(job: JobSpec, weights: Weights) -> Iterator[tuple[str, NDArray[Any]]]:
    """The train net's parameters by key, in Caffe's order: a shared one at its first use alone."""
    shared: set[str] = set()
    for layer in job.layers_in(Phase.TRAIN):
        for index, values in enumerate(weights.get(layer.name, ())):
            name = layer.param[index].name if index < len(layer.param) else ""
            if name not in shared:
                yield f"{layer.name}/{index}", values
            if name:
                shared.add(name)
