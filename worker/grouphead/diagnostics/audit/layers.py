"""Runs every check on every Python layer of a job."""

import functools
from collections.abc import Callable, Collection, Iterator, Mapping

from grouphead.compiler.graph import Node
from grouphead.diagnostics.audit.devices import check_devices
from grouphead.diagnostics.audit.gradients import check_gradient, check_loss_weight
from grouphead.diagnostics.audit.recording import Check, Finding, Outcome, RecordedLayer, collect
from grouphead.diagnostics.audit.state import check_state
from grouphead.errors import InputError, LayerError, suggest
from grouphead.runtime.executor import Executor
from grouphead.training.replica import Replica


def audit_layers(replica: Replica, skipped: Collection[str]) -> Iterator[Finding]:
    """It is called inside the back end's `activate`."""
    job, backend = replica.job, replica.backend
    checks: Mapping[Check, Callable[[RecordedLayer], Outcome]] = {
        "gradient": functools.partial(check_gradient, backend=backend),
        "loss_weight": functools.partial(check_loss_weight, backend=backend),
        "devices": functools.partial(check_devices, backend=backend),
        "state": functools.partial(
            check_state, backend=backend, passes=job.solver.max_iter * job.num_shards
        ),
    }
    for recorded in _recorded_layers(replica, skipped):
        subject = recorded.subject
        for name, check in checks.items():
            yield Finding(subject.spec.name, str(subject.phase), name, *_outcome(check, recorded))


def _recorded_layers(replica: Replica, skipped: Collection[str]) -> Iterator[RecordedLayer]:
    """A layer that several nets have is taken from the first."""
    nets = [(replica.net, replica.feed, replica.job.num_shards)]
    nets += [(each.net, each.feed, 1) for each in replica.evaluations]
    names = {node.name for net, _, _ in nets for node in _users_layers(net)}
    for name in skipped:
        if name not in names:
            raise InputError(f'there is no Python layer "{name}" to skip; {suggest(name, names)}')
    seen = []
    for net, feed, shards in nets:
        nodes = [n for n in _users_layers(net) if n.spec not in seen and n.name not in skipped]
        seen += [node.spec for node in nodes]
        if nodes:
            # A traced layer's blobs are the compiler's, unless all are kept.
            is_hidden = any(node.is_traced for node in nodes)
            yield from collect(net.transparent() if is_hidden else net, feed, nodes, shards)


def _users_layers(net: Executor) -> list[Node]:
    return [node for node in net.graph.nodes if node.spec.type.lower() == "python"]


def _outcome(check: Callable[[RecordedLayer], Outcome], recorded: RecordedLayer) -> Outcome:
    try:
        return check(recorded)
    except LayerError as error:
        cause = str(error).removeprefix(f'layer "{error.layer}": ')
        if not recorded.subject.spec.bottom:
            # It has run in its net, where it may still hold a lock or a port.
            return "skipped", f"a second instance of it cannot run: {cause}"
        return "failed", f"{cause}\n{error.user_traceback}".rstrip()
