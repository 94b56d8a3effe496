"""Divides a job's workers among the nodes that have come."""

from collections.abc import Sequence

from grouphead.errors import InputError
from grouphead.host.devices import CPU, HostDevice
from grouphead.spec.job import JobSpec
from grouphead_api.v1.nodes_pb2 import Node, NodeShare


def host_of(rank: int) -> str:
    """The name of a node's agent. Host names will not do, since nodes may share one."""
    return f"node-{rank}"


def title(node: Node) -> str:
    return f"node {node.rank} ({node.host})"


def worker_counts(job: JobSpec, nodes: int) -> list[int]:
    """Those of the job that leave no node idle, largest first."""
    if counts := [count for count in job.worker_counts() if count >= nodes]:
        return counts
    raise InputError(
        f"{job.worker_counts()[0]} worker(s) are too few for {nodes} nodes; --workers counts over "
        "all the nodes, so raise it, or use fewer --nodes"
    )


def divide(job: JobSpec, nodes: Sequence[Node]) -> list[NodeShare]:
    """As evenly as can be, with the first nodes taking what is left over."""
    asked = job.resources.device
    on_gpus = asked == "cuda" or (asked == "auto" and any(n.gpus or n.gpu_fault for n in nodes))
    for count in worker_counts(job, len(nodes)):
        each, rest = divmod(count, len(nodes))
        shares = [NodeShare(workers=each + (n.rank < rest), on_gpus=on_gpus) for n in nodes]
        pairs = list(zip(nodes, shares, strict=True))
        short = [(node, share) for node, share in pairs if len(node.gpus) < share.workers]
        if on_gpus and not short:
            _require_own_gpus(pairs)
        if not (on_gpus and short):
            return shares
    node, share = short[0]
    raise InputError(
        f"{title(node)} cannot use its GPUs: {node.gpu_fault}"
        if node.gpu_fault
        else f"{title(node)} needs {share.workers} GPU(s) for its share of {count} workers, but "
        f"has {len(node.gpus)}; run `grouphead doctor` there, or use fewer --workers, or "
        "--device cpu"
    )


def devices_of(node: Node, share: NodeShare) -> list[HostDevice]:
    if not share.on_gpus:
        return [CPU] * share.workers
    return [HostDevice(gpu.name, gpu.uuid, gpu.description) for gpu in node.gpus[: share.workers]]


def _require_own_gpus(pairs: Sequence[tuple[Node, NodeShare]]) -> None:
    holders: dict[str | None, Node] = {}
    for node, share in pairs:
        for gpu in devices_of(node, share):
            if (holder := holders.setdefault(gpu.uuid, node)) is not node:
                raise InputError(
                    f"{title(holder)} and {title(node)} would both take the GPU {gpu.uuid}; give "
                    "each its own with --gpus"
                )
