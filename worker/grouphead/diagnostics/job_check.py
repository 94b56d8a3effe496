"""Builds a job's nets as a worker would, and describes them."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from grouphead.backends.selection import open_backend
from grouphead.compiler.weights import WeightReport
from grouphead.data.summary import SourceSummary
from grouphead.diagnostics.audit.layers import audit_layers
from grouphead.diagnostics.audit.recording import Finding
from grouphead.diagnostics.decoding import DecodedData, decode_data, skipping_damage
from grouphead.diagnostics.trials import writing_to
from grouphead.errors import InputError
from grouphead.ir.shapes import Shape
from grouphead.layers.registry import find_type
from grouphead.runs.checkpoint import encode_states
from grouphead.runs.record import job_sources, review_weights
from grouphead.runtime.access import Access
from grouphead.runtime.executor import Executor
from grouphead.spec.files import StrPath, expand_path
from grouphead.spec.job import JobSpec
from grouphead.training.data_review import review_data
from grouphead.training.memory_use import memory_use, require_room
from grouphead.training.preparation import preflight, require_fed_inputs
from grouphead.training.replica import Replica


@dataclass(frozen=True)
class LayerSummary:
    """The shapes are those of one shard, as the net is set up."""

    name: str
    type: str
    tops: Mapping[str, Shape]
    parameters: Sequence[Shape]


@dataclass(frozen=True)
class JobReport:
    """`parameters` counts numbers, a shared one once. `memory` is one worker's, in bytes."""

    nets: Mapping[str, Sequence[LayerSummary]]
    parameters: int
    learned_parameters: int
    memory: Mapping[str, int]
    weights: WeightReport
    findings: Sequence[Finding]
    sources: Sequence[SourceSummary] = ()
    decoded: Sequence[DecodedData] = ()


def check_job(
    job: JobSpec,
    *,
    device: str | None = None,
    audit: bool = False,
    skip: Collection[str] = (),
    decode: bool = False,
    preview: StrPath | None = None,
) -> JobReport:
    """Raises what would stop the job before its first step, and writes nothing but a `preview`.

    With `audit`, the report has findings on each Python layer that `skip` does not name. With
    `decode`, it lists the bad images. `preview` is a PNG file for the first training batch.
    """
    if preview is not None and Path(preview).suffix.lower() != ".png":
        raise InputError(f'a preview is a PNG file, unlike "{preview}"; end its name with .png')
    given, job = job, skipping_damage(job) if decode else job
    preflight(job)
    backend = open_backend(job.resources.device if device is None else device)
    with TemporaryDirectory() as scratch, Access(backend)():
        replica = Replica(writing_to(job, Path(scratch)), backend)
        for prepared in replica.prepared:
            require_fed_inputs(prepared)
        sources = review_data(replica)
        review_weights(job, *job_sources(replica))
        for net in replica.nets.values():
            for node, layer in net.python_layers.items():
                # An audit has a missing method among its findings.
                if not audit or node.name in skip:
                    layer.require_hooks()
        encode_states(replica, {})
        require_room(replica)
        if preview is not None:
            from grouphead.diagnostics.preview import write_preview

            write_preview(replica, expand_path(preview))
        entries = replica.net.parameters.table.entries
        return JobReport(
            nets={role: _summarize(net) for role, net in replica.nets.items()},
            parameters=sum(entry.size for entry in entries),
            learned_parameters=sum(entry.size for entry in entries if entry.is_learned),
            memory=memory_use(replica),
            weights=replica.net.weight_report,
            findings=list(audit_layers(replica, skip)) if audit else [],
            sources=sources,
            decoded=list(decode_data(given, replica)) if decode else [],
        )


def _summarize(net: Executor) -> list[LayerSummary]:
    """The inputs that mixing adds are left out, since the job does not name them."""
    added = net.graph.fed.keys() - {value for part in net.sources for value in part.data.blobs}
    return [
        LayerSummary(
            node.name,
            "Python" if node.is_traced else find_type(node.spec).__name__,
            {top.name: net.built_shapes[top] for top in node.tops if top not in added},
            [use.shape for use in net.parameters.table.uses.get(node, ())],
        )
        for node in net.graph.nodes
    ]
