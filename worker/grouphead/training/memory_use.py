"""The memory that one worker needs, and whether its device has that much."""

import math
from collections import defaultdict

from grouphead.compiler.batch_means import counted_values, follow_samples
from grouphead.compiler.program import all_ops
from grouphead.errors import InputError
from grouphead.runtime.input.prefetcher import decoding_bytes
from grouphead.runtime.input.sources import MixedData
from grouphead.runtime.segment import Arena
from grouphead.training.passes import plan_counting
from grouphead.training.replica import Replica
from grouphead.training.step import plan_buckets

_COPIES_OF_A_BLOB = 8
"""More than any layer takes for a top, its gradient, other layouts and scratch."""


def memory_use(replica: Replica) -> dict[str, int]:
    """Bytes by purpose, at the shapes with which the nets were built.

    Python layers' own arrays are not counted, nor is a workspace that adapts to what is free.
    """
    arenas: dict[Arena, int] = defaultdict(int)
    workspace = padded = constants = 0
    for net in replica.nets.values():
        for segment in net.segments:
            program, layout = segment.compile(net.built_shapes)
            arenas[segment.arena] = max(arenas[segment.arena], layout.size)
            padded += sum(
                each.reals for each, ref in program.blob_refs.items() if ref.part == "padded"
            )
            # Filters are always laid out again. A matrix that is a weight itself mostly is not.
            constants += sum(
                s.reals for s, recipe in program.constants.items() if recipe.ops or len(s.shape) > 2
            )
            ops = all_ops(program.forward + program.backward)
            workspace = max(workspace, replica.backend.workspace_bytes(ops))
    blobs = sum(
        math.prod(net.built_shapes[value]) * (2 if value in net.gradients.writers else 1)
        for net in replica.nets.values()
        for value in net.slots
    )
    fed = [part.data for net in replica.nets.values() for part in net.sources]
    blobs += sum(data.arriving_values for data in fed if isinstance(data, MixedData))
    elements = {
        "parameters": replica.flat.data.size + constants,
        "gradients": replica.flat.diff.size,
        "history": replica.history.size + replica.average.size,
        "blobs": blobs + padded,
        "activations": sum(arenas.values()),
    }
    use = {purpose: count * replica.backend.dtype.itemsize for purpose, count in elements.items()}
    has_several_shards = replica.job.num_shards > replica.job.resources.workers
    if has_several_shards and (kept := _counting_bytes(replica)):
        use["counting"] = kept
    if replica.job.narrows_gradients and replica.job.resources.workers > 1:
        use["all_reduce"] = _narrowed_bytes(replica)
    if decoding := sum(decoding_bytes(data.reading, replica.backend) for data in fed):
        use["decoding"] = decoding
    return use | {"workspace": workspace} if workspace else use


def require_room(replica: Replica) -> None:
    """Comes before the first pass, which is what allocates the blobs and the arenas."""
    room, job = replica.backend.capacity(), replica.job
    shapes = (shape for net in replica.nets.values() for shape in net.built_shapes.values())
    # Planning takes as long as compiling does, which a job that plainly fits is spared.
    roughly = _COPIES_OF_A_BLOB * (sum(map(math.prod, shapes)) + replica.flat.data.size)
    has_fixed_workspace = job.deterministic and replica.backend.device.is_gpu
    kept = _counting_bytes(replica)
    if roughly * replica.backend.dtype.itemsize + kept < room and not has_fixed_workspace:
        return
    use = memory_use(replica)
    total, workspace = sum(use.values()), use.get("workspace", 0)
    per_shard = use["blobs"] + use["activations"] + workspace
    if total <= room:
        replica.backend.set_aside(total - workspace)
        return
    fixed = total - per_shard - use.get("counting", 0) + kept
    # A tenth is left for the workspaces.
    largest = int(job.samples_per_shard * (0.9 * room - fixed) / per_shard)
    per_worker = job.batch_size // job.resources.workers
    fitting = [size for size in range(1, min(largest, per_worker) + 1) if per_worker % size == 0]
    setting = "its data layers' batch_size" if replica.net.data_layers else "shard_size"
    # By itself, a shard_size would have each shard normalised alone.
    scope = " and normalize_over to batch" * (job.spans_batch and not replica.net.data_layers)
    fixes = [f"set {setting} to {fitting[-1]}{scope}" if fitting else "make the net smaller"]
    if total - use.get("counting", 0) <= room:
        fixes.append("set normalize_over to shard, which keeps no samples but changes the result")
    fixes += ["try memory: low"] * (job.memory != "low")
    fixes += ["turn deterministic off, which frees cuDNN's workspace"] * (total - workspace <= room)
    raise InputError(
        f"at shard_size {job.samples_per_shard} a worker needs {total / 2**30:.3g} GiB, but device "
        f'"{replica.backend.device}" has {room / 2**30:.3g} GiB for it; {", or ".join(fixes)}',
        job.origin.locate("shard_size"),
    )


def _narrowed_bytes(replica: Replica) -> int:
    """The largest bucket's gradients in bfloat16. MPI receives its peers' terms beside them."""
    flat = replica.flat
    sizes = (each.stop - max(each.start, flat.statistics_end) for each in plan_buckets(flat))
    return max(sizes, default=0) * (2 if replica.backend.device.is_gpu else 4)


def _counting_bytes(replica: Replica) -> int:
    """What a worker keeps of its part of the batch, if that is in several shards to be counted."""
    net, job = replica.net, replica.job
    if not (job.spans_batch and (counted := counted_values(follow_samples(net.graph).uneven))):
        return 0
    _, _, kept = plan_counting(net, counted)
    elements = sum(math.prod(net.built_shapes[value]) for value in kept)
    return job.num_shards // job.resources.workers * elements * replica.backend.dtype.itemsize
