"""The job that a Caffe solver file describes."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from grouphead.errors import InputError
from grouphead.formats.caffe.net_merging import merge_nets
from grouphead.formats.caffe.nets import net_from_message
from grouphead.formats.caffe.paths import find_file, snapshot_prefix, with_data_found
from grouphead.formats.caffe.prototxt import Parsed, is_solver_text, plain_fields, read_solver
from grouphead.formats.caffe.solver_values import solver_values
from grouphead.formats.net_files import SearchPath, read_net
from grouphead.spec.base import Origin, PositiveCount, Spec
from grouphead.spec.documents import Document
from grouphead.spec.files import StrPath, expand_path, read_text
from grouphead.spec.job import JobSpec
from grouphead.spec.net import NetSpec, NetState, Phase, note_unknown_stages
from grouphead.spec.solver import SolverSpec, StateChange
from grouphead.spec.validation import validate

_log = logging.getLogger("grouphead")

_TRAIN_NET_FIELDS = ("net", "net_param", "train_net", "train_net_param")


class _Passes(Spec):
    iter_size: PositiveCount


@dataclass(frozen=True)
class SolverJob:
    """`job` is for one device. `gpu` is the GPU that the file asks for, if it asks for one."""

    job: JobSpec
    gpu: int | None

    def on_devices(self, count: int) -> JobSpec:
        """As in Caffe, each device adds a batch of its own."""
        job = self.job
        settings = dict(job) | {
            "batch_size": job.batch_size * count,
            "resources": job.resources.model_copy(update={"workers": count}),
        }
        return validate(JobSpec, settings, job.origin)


def is_caffe_solver(path: StrPath) -> bool:
    """Whether a file is a solver, and not a job or a net, whatever its name."""
    if Path(path).suffix.lower() in (".yaml", ".yml", ".json"):
        return False
    return is_solver_text(read_text(path))


def load_caffe_solver(
    path: StrPath,
    weights: Sequence[str] | None = None,
    state: StateChange | None = None,
    repeats: int = 1,
) -> SolverJob:
    """`weights` replace those that the file names, and `state` adds to its `train_state`.

    `repeats` multiplies its `iter_size`.
    """
    path = expand_path(path)
    parsed = read_solver(path)
    message, origin = parsed.message, parsed.origin
    _tell_of_unused_fields(parsed)
    if repeats > 1:
        message.iter_size *= repeats
    iter_size = validate(_Passes, {"iter_size": message.iter_size}, origin).iter_size
    net, states = _read_nets(parsed, path, state or StateChange())
    solver = validate(SolverSpec, _solver_settings(parsed, path) | states, origin)
    mode = plain_fields(message).get("solver_mode")
    settings = {
        "name": net.name or path.stem,
        "seed": max(message.random_seed, 0),
        "net": net,
        "weights": _find_weights(parsed, path, weights),
        "solver": solver,
        "resources": {"device": "cpu" if mode == "CPU" else "auto"},
        "origin": origin.with_parts({"solver": origin, "weights": origin.at("weights")}),
    }
    job = with_caffe_batch(validate(JobSpec, settings, origin), iter_size)
    _tell_of_hidden_gradients(job)
    return SolverJob(job, max(message.device_id, 0) if mode == "GPU" else None)


def with_caffe_batch(job: JobSpec, iter_size: int) -> JobSpec:
    """Unless the job gives its sizes, each worker takes `iter_size` of the net's batches a step."""
    # Where only a Python layer knows its batch, a pass counts as one sample.
    shard_size = job.shard_size or next(iter(job.layer_batches(inputs=True)), 1)
    batch_size = job.batch_size or shard_size * iter_size * job.resources.workers
    sizes = {"batch_size": batch_size, "shard_size": shard_size}
    return validate(JobSpec, dict(job) | sizes, job.origin)


def describe_batch(job: JobSpec) -> str:
    """How the global batch follows from a solver's files, on which Caffe's forks disagree."""
    devices = job.resources.workers
    factors = f"iter_size {job.num_shards // devices} x {devices} device(s)"
    if not job.layer_batches(inputs=True):
        return f"Global batch: {job.batch_size} x the data layer's own ({factors})"
    return f"Global batch: {job.batch_size} (batch_size {job.shard_size} x {factors})"


def _solver_settings(parsed: Parsed, path: Path) -> dict[str, Any]:
    prefix = snapshot_prefix(parsed.message.snapshot_prefix, path)
    return solver_values(parsed) | {"snapshot_prefix": str(prefix), "caffe_log": True}


def _tell_of_unused_fields(parsed: Parsed) -> None:
    message, origin = parsed.message, parsed.origin
    if message.snapshot_diff:
        _log.warning(f"{origin.locate('snapshot_diff')}: snapshots hold no diffs, only weights")
    if not message.layer_wise_reduce:
        _log.warning(
            f"{origin.locate('layer_wise_reduce')}: layer_wise_reduce: false is not needed, since "
            "a shared weight's gradient is exchanged after its last use"
        )


def _tell_of_hidden_gradients(job: JobSpec) -> None:
    layers = job.layers_in(Phase.TRAIN)
    read = {name for layer in layers if layer.type != "Silence" for name in layer.bottom}
    computed = {
        top for each in layers if each.bottom or each.type == "Parameter" for top in each.top
    }
    for layer in layers:
        if layer.options.get("expose_hidden"):
            tops = layer.top[1:]
            if read.intersection(tops) or computed.intersection(layer.bottom[-len(tops) :]):
                cause = "gradients flow through its hidden states, which they do not in Caffe"
                _log.warning(str(layer.error(cause, "expose_hidden")))


def _find_weights(
    parsed: Parsed, path: Path, given: Sequence[str] | None
) -> str | tuple[str, ...] | None:
    if given is not None:
        named = [(each, Origin()) for each in given]
    else:
        named = [
            (each.strip(), parsed.origin.at("weights", index))
            for index, listed in enumerate(parsed.message.weights)
            for each in listed.split(",")
        ]
    files = tuple(str(find_file(each, path, origin)) for each, origin in named if each)
    return files[0] if len(files) == 1 else files or None


def _read_nets(parsed: Parsed, path: Path, flags: StateChange) -> tuple[NetSpec, dict[str, Any]]:
    """The job's net, and the `train_state` and `test_state` that select its layers."""
    message = parsed.message
    train_field = _train_net_field(parsed)
    train = _read_net(parsed, path, train_field)
    tests = [
        _read_net(parsed, path, field, index)
        for field in ("test_net_param", "test_net")
        for index in range(len(getattr(message, field)))
    ]
    if train_field in ("net", "net_param"):
        tests += [train] * (len(message.test_iter) - len(tests))
    _check_test_counts(parsed, len(tests))
    written = [plain_fields(each) for each in (message.train_state, *message.test_state)]
    written += [{}] * (1 + len(tests) - len(written))
    changes = [StateChange(level=w.get("level"), stage=w.get("stage", ())) for w in written]
    note_unknown_stages(train, flags.stage)
    level = changes[0].level if flags.level is None else flags.level
    changes[0] = StateChange(level=level, stage=changes[0].stage + flags.stage)
    nets, roles = [train, *tests], ["train"] + ["test"] * len(tests)
    states: list[NetState] = []
    for net, change, fields, role in zip(nets, changes, written, roles, strict=True):
        phase = fields.get("phase", net.state.phase or role).lower()
        states.append(change.applied_to(net.state).model_copy(update={"phase": phase}))
    if all(net is train for net in nets) and [state.phase for state in states] == roles:
        test_states = changes[1:] if message.test_state else []
        return train, {"train_state": changes[0], "test_state": test_states}
    merged, test_states = merge_nets(list(zip(nets, states, strict=True)))
    return merged, {"train_state": StateChange(), "test_state": test_states}


def _train_net_field(parsed: Parsed) -> str:
    given = [field for field in _TRAIN_NET_FIELDS if parsed.message.HasField(field)]
    if not given:
        raise InputError('the solver names no net; add net: "FILE"', parsed.origin.locate())
    if len(given) > 1:
        raise InputError(
            f"{' and '.join(given)} each give a net to train; keep one",
            parsed.origin.locate(given[-1]),
        )
    return given[0]


def _read_net(parsed: Parsed, path: Path, field: str, *index: int) -> NetSpec:
    value, origin = getattr(parsed.message, field), parsed.origin.at(field, *index)
    value, search = value[index[0]] if index else value, SearchPath().beside(path)
    if isinstance(value, str):
        net = read_net(Document(str(find_file(value, path, origin)), origin), search)
    else:
        net = net_from_message(Parsed(value, origin), search.modules)
    return with_data_found(net, path)


def _check_test_counts(parsed: Parsed, count: int) -> None:
    for field in ("test_iter", "test_state"):
        given = len(getattr(parsed.message, field))
        if given != count and (given or field == "test_iter"):
            raise InputError(
                f"there are {given} {field}(s) for {count} test net(s); give one for each"
                + ("" if count or field == "test_state" else ", and name each with test_net"),
                parsed.origin.locate(field),
            )
