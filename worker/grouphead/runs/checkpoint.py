"""A replica's state in one safetensors file.

The tensors are `weights/<layer>/<i>`, `history/<layer>/<i>`, for the solvers that keep two
`second_history/<layer>/<i>`, with an `ema` `average/<layer>/<i>`, and `recent_losses`. The
metadata holds the format's version, the step, the solver's type, whether the checkpoint is a timed
one, the digest of the run's code, and the `standing` of a run that follows a test output.

The header's length is limited, so none of it grows with the layers' state. That is JSON in the
tensor `state`, by net and layer. Its large arrays are `state/<n>`, and its small ones lie end to
end in `small_arrays`. Format 1 had the JSON in the metadata, and a tensor for every array.
Format 3 added the average. A checkpoint without one is still written as format 2.
"""

import json
import logging
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from grouphead.compiler.weights import fits
from grouphead.errors import InputError, Location
from grouphead.formats.kept_code import CODE_KEY
from grouphead.formats.tensor_files import Tensors, glance_at, read_tensors, write_tensors
from grouphead.ir.shapes import describe
from grouphead.runtime.python.state import get_states, set_states
from grouphead.training.control.standing import Standing
from grouphead.training.replica import Replica

FORMAT_VERSION = 3
HISTORY_KINDS = ("history", "second_history")
_VERSION_KEY = "grouphead_checkpoint_version"
_TIMED_KEY = "timed"
_SMALL_BYTES = 1 << 20
_SAME_HISTORY = {"Nesterov": "SGD", "LARS": "SGD", "AdamW": "Adam", "LAMB": "Adam"}
_CONTAINERS: Mapping[str, Any] = {"list": list, "tuple": tuple, "set": set}

States = Mapping[str, Mapping[str, Any]]
"""What `get_states` gives, for each net by its role."""


class NewerFormatError(InputError):
    """The file is sound, but a later release wrote it."""


@dataclass(frozen=True)
class Checkpoint:
    """One that `is_timed` was taken only in case of a fault, and so may be pruned."""

    step: int
    tensors: dict[str, NDArray[Any]]
    states: dict[str, dict[str, Any]]
    solver_type: str
    where: Location | None = None
    is_timed: bool = False
    code: str = ""
    standing: Standing | None = None

    @classmethod
    def of(cls, replica: Replica, *, borrow: bool = False) -> "Checkpoint":
        """With `borrow` the tensors may be the replica's own memory, which a step changes."""
        return cls.later(replica, borrow=borrow)()

    @classmethod
    def later(
        cls, replica: Replica, *, borrow: bool = False, earlier: States | None = None
    ) -> Callable[[], "Checkpoint"]:
        """Takes the state of this moment. The result waits for the copies, on any thread.

        `earlier` stands in for the present state of some nets' layers.
        """
        flat, step, solver_type = replica.flat, replica.step, replica.job.solver.type
        buffers = [
            flat.data,
            replica.history,
            *[replica.average] * bool(replica.average.size and step),
        ]
        copies = [replica.on_host_later(each, borrow) for each in buffers]
        size, standing = replica.history_size, replica.standing if replica.standing.output else None
        others = {"recent_losses": np.array(replica.recent_losses, np.float64)}
        states = encode_states(replica, others, earlier)

        def result() -> Checkpoint:
            (weights, histories, *average), tensors = (copy() for copy in copies), dict(others)
            for entry in flat.offsets:
                learned = [*_by_kind(histories, size)] if entry.is_learned else []
                if average and (entry.is_learned or entry.retention is not None):
                    learned.append(("average", average[0]))
                for kind, values in (("weights", weights), *learned):
                    tensors[f"{kind}/{entry.key}"] = flat.part(values, entry).reshape(entry.shape)
            return cls(step, tensors, states, solver_type, standing=standing)

        return result

    @classmethod
    def read(cls, path: Path) -> Self:
        tensors, metadata = read_tensors(path)
        where = Location(str(path))
        try:
            version = int(metadata[_VERSION_KEY])
            if version > FORMAT_VERSION:
                raise NewerFormatError(
                    f"this checkpoint has format {version}, but this Grouphead reads "
                    f"{FORMAT_VERSION}; upgrade Grouphead",
                    where,
                )
            states = json.loads(metadata["state"]) if version == 1 else _unpack_state(tensors)
            step, code = int(metadata["step"]), metadata.get(CODE_KEY, "")
            stood = metadata.get("standing")
            standing = None if stood is None else Standing.model_validate_json(stood)
            checkpoint = cls(
                step, tensors, states, metadata["solver"], where, code=code, standing=standing
            )
            checkpoint._check_whole()
        except NewerFormatError:
            raise
        except (AttributeError, KeyError, OverflowError, RecursionError, TypeError, ValueError):
            cause = (
                "this checkpoint is damaged; choose another from checkpoints/"
                if _VERSION_KEY in metadata
                else "this is not a checkpoint, since it lacks that metadata; if you have edited "
                "one, save it with the metadata that it had"
            )
            raise InputError(cause, where) from None
        return checkpoint

    def write(self, path: Path) -> None:
        has_average = any(key.startswith("average/") for key in self.tensors)
        metadata = {
            _VERSION_KEY: str(FORMAT_VERSION if has_average else 2),
            "step": str(self.step),
            "solver": self.solver_type,
        }
        if self.is_timed:
            metadata[_TIMED_KEY] = "true"
        if self.code:
            metadata[CODE_KEY] = self.code
        if self.standing is not None:
            metadata["standing"] = self.standing.model_dump_json()
        write_tensors(path, _pack_state(self.tensors, self.states), metadata)

    def restore(self, replica: Replica) -> None:
        flat, backend = replica.flat, replica.backend
        self.check_solver(replica.job.solver.type)
        self._check_fit(replica)
        weights = np.zeros(flat.data.size, backend.dtype)
        histories = np.zeros(replica.history.size, backend.dtype)
        for entry in flat.offsets:
            flat.part(weights, entry)[...] = self.tensors[f"weights/{entry.key}"].reshape(-1)
            for kind, history in (
                _by_kind(histories, replica.history_size) if entry.is_learned else ()
            ):
                # A parameter that was frozen when the checkpoint was taken has no history yet.
                flat.part(history, entry)[...] = np.ravel(
                    self.tensors.get(f"{kind}/{entry.key}", 0)
                )
        with replica.net.parameters.on_device():
            backend.upload(flat.data, weights)
            backend.upload(replica.history, histories)
            if replica.average.size:
                backend.upload(replica.average, self._average(replica, weights))
        replica.step, replica.standing = self.step, self.standing or Standing()
        replica.recent_losses.clear()
        replica.recent_losses.extend(np.ravel(self.tensors.get("recent_losses", ())).tolist())
        for evaluation in replica.evaluations:
            evaluation.position = 0
        for role, net in replica.nets.items():
            stored = self.states.get(role, {})
            set_states(net, {name: decode(state, self.tensors) for name, state in stored.items()})
        for layer in replica.feed.data_layers:
            if layer.instance.sharded:
                continue
            if not hasattr(layer.instance, "load_state_dict"):
                fix = "give it state_dict and load_state_dict"
            elif layer.node.name not in self.states.get("train", {}):
                fix = "resume from a checkpoint that holds its state, which a solverstate cannot"
            else:
                continue
            logging.getLogger("grouphead").warning(
                f'the resume is inexact: data layer "{layer.node.name}" starts from its '
                f"beginning again; {fix}"
            )

    def _average(self, replica: Replica, weights: NDArray[Any]) -> NDArray[Any]:
        """What has had none so far starts from its weights."""
        average = weights[: replica.average.size].copy()
        for entry in replica.flat.offsets:
            is_averaged = entry.is_learned or entry.retention is not None
            if is_averaged and (stored := self.tensors.get(f"average/{entry.key}")) is not None:
                replica.flat.part(average, entry)[...] = stored.reshape(-1)
        return average

    def check_solver(self, wanted: str) -> None:
        ours = self.solver_type
        if _SAME_HISTORY.get(ours, ours) != _SAME_HISTORY.get(wanted, wanted):
            raise InputError(
                f"this checkpoint holds the history of {ours}, which {wanted} cannot use; resume "
                f"with {ours}, or start a new run from the weights",
                self.where,
            )

    def _check_whole(self) -> None:
        """Fails now where `restore` would fail half-way, so that an earlier file can be tried."""
        if not 0 <= self.step < 2**31:
            raise ValueError(self.step)
        for states in self.states.values():
            for state in states.values():
                decode(state, self.tensors)
        for key, tensor in self.tensors.items():
            kind, _, parameter = key.partition("/")
            if kind in (*HISTORY_KINDS, "average"):
                is_sound = tensor.size == self.tensors[f"weights/{parameter}"].size
            else:
                is_sound = kind in ("weights", "state", "recent_losses")
            if not is_sound:
                raise ValueError(key)

    def _check_fit(self, replica: Replica) -> None:
        wanted = {f"weights/{entry.key}": entry.shape for entry in replica.flat.offsets}
        stored = {key: t.shape for key, t in self.tensors.items() if key.startswith("weights/")}
        for key in wanted | stored:
            if not (key in wanted and key in stored and fits(stored[key], wanted[key])):
                here, there = (describe(s[key]) if key in s else "absent" for s in (stored, wanted))
                raise InputError(
                    f'parameter "{key.removeprefix("weights/")}" is {here} in this checkpoint, but '
                    f"{there} in the net; resume with the net that it was trained with",
                    self.where,
                )


def is_timed(path: Path) -> bool:
    """Reads only the header. A file that cannot be read is not known to be."""
    try:
        with glance_at(path) as file:
            return _TIMED_KEY in (file.metadata() or {})
    except InputError:
        return False


def _pack_state(tensors: Tensors, states: States) -> Tensors:
    """The tensors as the file has them."""
    stored, small, listed = {}, bytearray(), []
    for key, array in tensors.items():
        if key.startswith("state/") and array.nbytes < _SMALL_BYTES:
            dtype = array.dtype.newbyteorder("<")
            listed.append((key, dtype.str, array.shape, len(small)))
            small += array.astype(dtype, copy=False).tobytes()
        else:
            stored[key] = array
    if listed:
        stored["small_arrays"] = np.frombuffer(small, np.uint8)
    text = json.dumps({"nets": states, "small_arrays": listed})
    return stored | {"state": np.frombuffer(text.encode(), np.uint8)}


def _unpack_state(tensors: Tensors) -> Any:
    """Undoes `_pack_state` in place, and gives the states."""
    content, small = json.loads(tensors.pop("state").tobytes()), tensors.pop("small_arrays", b"")
    for key, dtype, shape, start in content["small_arrays"]:
        tensors[key] = np.frombuffer(small, dtype, math.prod(shape), start).reshape(shape)
    return content["nets"]


def _by_kind(histories: NDArray[Any], size: int) -> Iterator[tuple[str, NDArray[Any]]]:
    return zip(HISTORY_KINDS, histories.reshape(-1, size), strict=False)


def encode_states(
    replica: Replica, arrays: dict[str, NDArray[Any]], earlier: States | None = None
) -> dict[str, dict[str, Any]]:
    encoded: dict[str, dict[str, Any]] = {}
    for role, net in replica.nets.items():
        states = earlier[role] if earlier and role in earlier else get_states(net)
        for name, state in states.items():
            try:
                encoded.setdefault(role, {})[name] = encode(state, arrays)
            except TypeError as error:
                raise InputError(
                    f"state_dict holds {error}, which a checkpoint cannot store; use numbers, "
                    "text, numeric arrays, lists and dicts",
                    layer=name,
                ) from None
    return encoded


def encode(value: Any, arrays: dict[str, NDArray[Any]]) -> Any:
    """A Python layer's state as JSON and arrays, so that a checkpoint never holds a pickle.

    Adds the value's arrays to `arrays`. Raises TypeError for what cannot be stored.
    """
    if isinstance(value, np.ndarray | np.generic) and _is_storable(value.dtype):
        key = f"state/{len(arrays)}"
        arrays[key] = np.array(value, value.dtype.newbyteorder("="))
        return {"array" if isinstance(value, np.ndarray) else "scalar": key}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, bytes):
        key = f"state/{len(arrays)}"
        arrays[key] = np.frombuffer(value, np.uint8)
        return {"raw": key}
    if isinstance(value, Mapping):
        return {"dict": [[encode(each, arrays) for each in item] for item in value.items()]}
    for name, container in _CONTAINERS.items():
        if isinstance(value, container):
            return {name: [encode(item, arrays) for item in value]}
    what = f"an array of {value.dtype}" if isinstance(value, np.ndarray) else type(value).__name__
    raise TypeError(what)


def _is_storable(dtype: np.dtype[Any]) -> bool:
    return dtype.kind in "biuf" and dtype.itemsize <= 8


def decode(encoded: Any, arrays: Mapping[str, NDArray[Any]]) -> Any:
    if not isinstance(encoded, dict):
        return encoded
    ((kind, content),) = encoded.items()
    match kind:
        case "array":
            return arrays[content].copy()
        case "scalar":
            return arrays[content][()]
        case "raw":
            return arrays[content].tobytes()
        case "bytes":  # In format 1.
            return bytes.fromhex(content)
        case "dict":
            return {decode(key, arrays): decode(value, arrays) for key, value in content}
    return _CONTAINERS[kind](decode(item, arrays) for item in content)
