"""A job: all that decides a training run's result, and the resources that it asks for."""

import re
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, ValidationError

from grouphead.errors import InputError
from grouphead.spec.base import Lower, Name, Placed, PositiveCount, Repeated, Seed, Spec
from grouphead.spec.data import DataSpec
from grouphead.spec.environment import Environment
from grouphead.spec.net import LayerSpec, NetSpec, Phase
from grouphead.spec.solver import SolverSpec, StateChange
from grouphead.spec.units import parse_duration, parse_size
from grouphead.spec.validation import validate

Precision = Literal["float32", "tf32", "bfloat16"]

MAX_WORKERS = 1024
MAX_TRACED_STEPS = 1000

CORES_VARIABLE = "GROUPHEAD_WORKER_CORES"
"""Tells a worker its share of the host's cores, which is `resources.threads` if that is given."""

_DEFAULT_BATCHES = {"imagedata": 1}


def _checked_tag(tag: str) -> str:
    if not re.fullmatch(r"[^\s,]{1,64}", tag) or not tag.isprintable():
        raise ValueError(
            f"{tag[:80]!r} is not a tag; use 1 to 64 characters, with no space or comma"
        )
    return tag


_Tags = Annotated[Repeated[Annotated[str, AfterValidator(_checked_tag)]], Field(max_length=32)]
_Duration = Annotated[float, BeforeValidator(parse_duration, json_schema_input_type=float | str)]


def _memory_size(value: object) -> int:
    if (size := parse_size(value)) < 1 << 20:
        raise ValueError(f"{value} is only {size} bytes; give it a unit, as in 500M or 16G")
    return size


_MemorySize = Annotated[int, BeforeValidator(_memory_size, json_schema_input_type=int | str)]


class Resources(Spec):
    """`min_workers` lets a job run on fewer workers where there are too few devices."""

    workers: Annotated[int, Field(ge=1, le=MAX_WORKERS)] = 1
    min_workers: Annotated[int, Field(ge=1, le=MAX_WORKERS)] | None = None
    device: Lower[Literal["auto", "cpu", "cuda"]] = "auto"
    threads: Annotated[int, Field(ge=1, le=1024)] | None = None
    time_limit: _Duration | None = None
    host_memory: _MemorySize | None = None


class _LayerBatch(Spec):
    batch_size: PositiveCount


class JobSpec(Placed):
    """A job file with its net read in and its paths made absolute.

    Of several `weights`, a later file's layers replace an earlier one's. `batch_size` may be left
    to the net's data layers: it is zero until `with_batch_settled`. `trace` is the number of
    steps, at the end of the run, whose laps go into `trace.json`.
    """

    name: Name = "job"
    seed: Seed = 0
    net: NetSpec
    weights: Name | tuple[Name, ...] | None = None
    data: DataSpec = Field(default_factory=DataSpec)
    batch_size: PositiveCount = 0
    shard_size: PositiveCount | None = None
    normalize_over: Lower[Literal["batch", "shard"]] | None = None
    solver: SolverSpec
    resources: Resources = Field(default_factory=Resources)
    precision: Lower[Precision] = "float32"
    all_reduce_precision: Lower[Literal["float32", "bfloat16"]] | None = None
    deterministic: bool = False
    memory: Lower[Literal["normal", "low"]] = "normal"
    trace: Annotated[int, Field(ge=0, le=MAX_TRACED_STEPS)] = 0
    tags: _Tags | None = None
    environment: Environment | None = None

    @property
    def num_shards(self) -> int:
        """The passes in one step, over all workers."""
        if self.shard_size is None:
            return self.resources.workers
        return self.batch_size // self.shard_size

    @property
    def samples_per_shard(self) -> int:
        return self.batch_size // self.num_shards

    @property
    def spans_batch(self) -> bool:
        """Whether the shards stand for one pass over the whole batch, and not for `iter_size`."""
        if self.normalize_over is None:
            return self.shard_size is None
        return self.normalize_over == "batch"

    @property
    def narrows_gradients(self) -> bool:
        return self.all_reduce_precision == "bfloat16"

    @property
    def weight_files(self) -> tuple[str, ...]:
        return (self.weights,) if isinstance(self.weights, str) else self.weights or ()

    @property
    def model_files(self) -> tuple[str, ...]:
        """Those that describe the pretrained model. They travel with the job, as its weights do."""
        return tuple(self.net.made_from.files.values()) if self.net.made_from else ()

    @property
    def num_test_nets(self) -> int:
        solver = self.solver
        return max(len(solver.test_iter), len(solver.test_state), int(self.data.test is not None))

    def net_in(self, phase: Phase, index: int = 0) -> NetSpec:
        """The net in the state of training, or of test net `index`."""
        changes = (self.solver.train_state,) if phase == Phase.TRAIN else self.solver.test_state
        state = (changes[index] if changes else StateChange()).applied_to(self.net.state)
        return self.net.model_copy(update={"state": state.model_copy(update={"phase": str(phase)})})

    def layers_in(self, phase: Phase, index: int = 0) -> list[LayerSpec]:
        net = self.net_in(phase, index)
        return [layer for layer in net.layers if layer.is_included(net.state)]

    def layer_batches(self, *, inputs: bool = False) -> list[int]:
        """The samples that each of the train net's data layers gives in a pass.

        With `inputs`, the first axes of the layers that only declare a shape follow.
        """
        sources = [layer for layer in self.layers_in(Phase.TRAIN) if not layer.bottom]
        batches = [
            validate(_LayerBatch, {"batch_size": size}, layer.origin, layer=layer.name).batch_size
            for layer in sources
            if (size := layer.options.get("batch_size", _DEFAULT_BATCHES.get(layer.type.lower())))
            is not None
        ]
        declared = (_first_axis(layer) for layer in sources if inputs)
        return batches + [size for size in declared if size]

    def with_batch_settled(self) -> Self:
        """A data layer's batch is one shard. As in Caffe, each worker has one by default."""
        batches = [] if self.data.train else self.layer_batches()
        if not batches:
            self._require_batch_size()
            return self
        shard_size = self.shard_size or batches[0]
        if shard_size not in batches:
            raise InputError(
                f"shard_size is {shard_size}, but the net's data layer gives {batches[0]} samples "
                "in a pass; remove shard_size, or change the layer's batch_size",
                self.origin.locate("shard_size"),
            )
        batch_size = self.batch_size or shard_size * self.resources.workers
        fewest = shard_size * self.resources.workers
        if batch_size % fewest:
            shards, rest = divmod(batch_size, shard_size)
            counts = _nearest_divisors(shards, self.resources.workers)
            instead = "" if rest else f", or {counts} worker(s)"
            raise InputError(
                f"batch_size is {batch_size}, but each of {self.resources.workers} worker(s) takes "
                f"whole batches of {shard_size} from the net's data layer; use a multiple of "
                f"{fewest}{instead}, or change the layer's batch_size",
                self.origin.locate("batch_size"),
            )
        settled: dict[str, object] = {"batch_size": batch_size, "shard_size": shard_size}
        if self.spans_batch:
            settled["normalize_over"] = "batch"
        return self.model_copy(update=settled)

    def with_shards_settled(self) -> Self:
        """Fixes what followed from `resources.workers`, so that any count gives one result."""
        scope = "batch" if self.spans_batch else "shard"
        return self.model_copy(
            update={"shard_size": self.samples_per_shard, "normalize_over": scope}
        )

    def worker_counts(self) -> list[int]:
        """The numbers of workers on which the job may run, largest first."""
        self._check_division()
        most = self.resources.workers
        fewest = min(self.resources.min_workers or most, most)
        return [count for count in range(most, fewest - 1, -1) if self.num_shards % count == 0]

    def require_whole_shards(self, alternative: str = "") -> None:
        """For a resume, which keeps the batch and its shards, so that only the workers can give."""
        workers, shards = self.resources.workers, self.num_shards
        if shards % workers:
            raise InputError(
                f"{workers} workers cannot divide the {shards} shard(s) of batch_size "
                f"{self.batch_size}, which a resume keeps; resume with "
                f"{_nearest_divisors(shards, workers)} worker(s){alternative}"
            )

    def to_wire(self) -> str:
        """Keys that nobody set are left out, so that a release which lacks them reads the rest."""
        # Readers and resumes set some keys to nothing, which says no more than leaving them out.
        sections = {"net": self.net, "solver": self.solver, "resources": self.resources}
        empty = {
            name: {
                key
                for key, field in type(section).model_fields.items()
                if field.default in (None, ()) and getattr(section, key) == field.default
            }
            for name, section in sections.items()
        }
        # Its default needs no saying, and a sweep or a --set may spell that out.
        default = {} if self.narrows_gradients else {"all_reduce_precision": True}
        return self.model_dump_json(exclude_unset=True, exclude={**empty, **default})

    @classmethod
    def from_wire(cls, text: str) -> Self:
        try:
            return cls.model_validate_json(text)
        except ValidationError as error:
            first = error.errors()[0]
            place = ".".join(map(str, first["loc"])) or "the job"
            raise InputError(f"the submitted job is not valid: {place}: {first['msg']}") from None

    def _require_batch_size(self) -> None:
        if not self.batch_size:
            raise InputError('key "batch_size" is missing; add it', self.origin.locate())

    def _check_division(self) -> None:
        self._require_batch_size()
        batch, shard, workers = self.batch_size, self.shard_size, self.resources.workers
        if shard is not None and batch % shard:
            raise InputError(
                f"shard_size {shard} does not divide batch_size {batch}; "
                f"use a shard_size of {_nearest_divisors(batch, shard)}",
                self.origin.locate("shard_size"),
            )
        if batch % workers:
            below = batch // workers * workers
            sizes = " or ".join(str(size) for size in (below, below + workers) if size)
            raise InputError(
                f"{workers} workers cannot divide batch_size {batch}; use a batch_size of {sizes}, "
                f"or {_nearest_divisors(self.num_shards if shard else batch, workers)} workers",
                self.origin.locate("batch_size"),
            )
        if self.num_shards % workers:
            raise InputError(
                f"{workers} workers cannot divide the {self.num_shards} shard(s) of batch_size "
                f"{batch} at shard_size {shard}; use a shard_size of {batch // workers}, "
                f"or {_nearest_divisors(self.num_shards, workers)} worker(s)",
                self.origin.locate("shard_size"),
            )


def _first_axis(layer: LayerSpec) -> int | None:
    """Of an Input or DummyData layer's first shape."""
    size = layer.options.get("shape") or layer.options.get("num")
    while isinstance(size, list | tuple) and size:
        size = size[0]
    return size if isinstance(size, int) and size > 0 else None


def _nearest_divisors(number: int, near: int) -> str:
    """The divisors of `number` next below and above `near`, as a message offers them."""
    small = [each for each in range(1, int(number**0.5) + 1) if number % each == 0]
    divisors = sorted({*small, *(number // each for each in small)})
    below, above = [d for d in divisors if d < near], [d for d in divisors if d > near]
    return " or ".join(map(str, below[-1:] + above[:1]))
