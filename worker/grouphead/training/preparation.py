"""From a job to its graphs and sources, with the checks that need no device or user code."""

import logging
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from grouphead.compiler.batch_means import following_samples, spanning_batch
from grouphead.compiler.graph import Graph, build_graph, with_traced_layers
from grouphead.compiler.mixed_labels import with_mixed_labels
from grouphead.compiler.parameters import build_table, require_distinct_names
from grouphead.compiler.weights import Weights, match_weights
from grouphead.data.batches import Epochs, OnePass
from grouphead.data.randomness import SampleKey
from grouphead.data.sources.base import Source, as_fed
from grouphead.data.sources.opening import open_part, runs_user_code
from grouphead.errors import InputError
from grouphead.formats.caffe.layer_types import DATA_LAYER_TYPES
from grouphead.formats.weights import read_weights
from grouphead.ir.shapes import Shape
from grouphead.ir.wiring import Value
from grouphead.layers.registry import as_meant, create_layers
from grouphead.runtime.input.sources import MixedData, NetData, blobs_with_gaps, infer_with_data
from grouphead.spec.augmentation import Augmentation, Change, Erasing, Mix, in_effect
from grouphead.spec.base import Origin
from grouphead.spec.job import JobSpec
from grouphead.spec.net import LayerSpec, NetSpec, Phase
from grouphead.training.caffe_notes import note_differences
from grouphead.training.control import checks
from grouphead.training.data_fit import explaining_layout, move_masks
from grouphead.training.dependence import note_dependence_on_workers


@dataclass(frozen=True)
class PreparedNet:
    """`misled` is as in `MixedGraph`."""

    graph: Graph
    data: NetData | None
    misled: Collection[tuple[str, str]] = ()


def net_roles(job: JobSpec) -> list[tuple[Phase, int]]:
    """The phase and index of each of the job's nets: the train net, and then the test nets."""
    return [(Phase.TRAIN, 0), *((Phase.TEST, index) for index in range(job.num_test_nets))]


def prepare(
    job: JobSpec, phase: Phase, index: int = 0, *, traces: bool = False, needs_loss: bool = True
) -> PreparedNet:
    """Only a net that `traces` imports its Python layers, and so can be trained."""
    spec, origin = getattr(job.data, str(phase)), job.origin.at("data", str(phase))
    with_gaps = blobs_with_gaps(job.layers_in(phase, index))
    source = open_part(job.data, str(phase), job.seed, job.origin.at("data"), with_gaps=with_gaps)
    augment = spec.augment if spec and phase == Phase.TRAIN else ()
    mixes, erasing = in_effect(augment, Mix), in_effect(augment, Erasing).get("erasing")
    if source is not None and augment:
        _require_augmentable(source, augment, origin)
    shapes = {} if source is None else source.shapes
    _require_usable(job.net_in(phase, index), source.unusable if source else {}, shapes)
    graph = fed_graph(job, shapes, phase, index)
    if source is not None:
        graph = move_masks(source, graph, is_pasted="cutmix" in mixes)
    read = {bottom for node in graph.nodes for bottom in node.bottoms}
    if source is not None and read.isdisjoint(graph.fed):
        raise InputError(
            f"no layer reads this data, whose blobs are {', '.join(shapes)}; name them as bottoms",
            origin.locate(),
        )
    if phase == Phase.TRAIN:
        _check_loss(graph, needs_loss)
    partners: Mapping[Value, tuple[Value, Value]] = {}
    blended: Collection[Value] = ()
    misled: Collection[tuple[str, str]] = ()
    if source is not None and mixes:
        graph, partners, blended, misled = with_mixed_labels(graph, mixes, source.masks.cut)
    if traces:
        graph = with_traced_layers(graph)
    if any(node.is_traced for node in graph.nodes):
        graph = following_samples(graph, infer_with_data(graph).shapes)
    if phase == Phase.TRAIN and job.spans_batch and job.num_shards > 1:
        graph = spanning_batch(graph, job.num_shards)
    if source is None:
        return PreparedNet(graph, None)
    cut = (source, job.seed, job.samples_per_shard)
    shards = Epochs(*cut, spec.shuffle) if phase == Phase.TRAIN else OnePass(*cut)
    blobs = {value: value.name for value in graph.fed if value.name in shapes}
    if mixes or erasing:
        return PreparedNet(
            graph, MixedData(shards, blobs, erasing, mixes, partners, blended), misled
        )
    return PreparedNet(graph, NetData(shards, blobs))


def fed_graph(job: JobSpec, samples: Mapping[str, Shape], phase: Phase, index: int = 0) -> Graph:
    """`samples` are the shapes that the job's data gives each blob."""
    fed = {name: (job.samples_per_shard, *shape) for name, shape in samples.items()}
    return build_graph(_without_replaced_data(job.net_in(phase, index), fed), phase, fed)


def require_fed_inputs(prepared: PreparedNet) -> None:
    """In a job, unlike in a solver that is stepped from Python, nobody sets an input by hand."""
    graph = prepared.graph
    read = {bottom for node in graph.nodes for bottom in node.bottoms}
    for value in graph.inputs:
        if value in read and value not in graph.fed:
            if prepared.data and (error := prepared.data.shards.source.unusable.get(value.name)):
                raise error
            raise graph.nodes[value.producer].spec.error(
                f'nothing feeds "{value.name}"; give data.{graph.phase} an array of that name',
                "top",
            )


def starting_weights(job: JobSpec) -> Weights:
    files = map(read_weights, job.weight_files)
    return {layer: arrays for weights in files for layer, arrays in weights.items()}


def with_epochs_counted(job: JobSpec) -> JobSpec:
    """The part of `preflight` that turns epochs into steps."""
    if not job.solver.epoch_keys or (job.data.train and runs_user_code(job.data.train)):
        return checks.with_epochs_settled(job, None, None)
    train = prepare(job, Phase.TRAIN)
    return checks.with_epochs_settled(job, train.graph, train.data)


def preflight(job: JobSpec, *, is_trained: bool = False) -> JobSpec:
    """Gives the job with its epochs in steps. If it `is_trained`, a checkpoint has its weights.

    What follows a Python layer or source is left for the workers to check and to count.
    """
    _check_settings(job)
    settled = checks.with_epochs_settled(job, None, None)
    shapes: dict[Value, Shape] = {}
    weights = starting_weights(job)
    trained: dict[tuple[str, int], Shape] = {}
    graphs: dict[tuple[Phase, int], Graph | None] = {}
    for phase, index in net_roles(job):
        spec = job.data.train if phase == Phase.TRAIN else job.data.test_source
        prepared = None if spec and runs_user_code(spec) else prepare(job, phase, index)
        _check_layers_alone(as_meant(job.layers_in(phase, index), job.net.fork))
        graphs[phase, index] = None if prepared is None else prepared.graph
        if prepared is None:
            continue
        require_fed_inputs(prepared)
        with explaining_layout(prepared.graph, prepared.data):
            known = infer_with_data(prepared.graph, prepared.data)
            table = build_table(prepared.graph, known.parameters)
            for use in (use for uses in table.uses.values() for use in uses):
                if phase == Phase.TRAIN:
                    trained[use.node.name, use.index] = use.shape
                elif (shape := trained.get((use.node.name, use.index), use.shape)) != use.shape:
                    raise use.cannot_share(shape)
            _, report = match_weights(table, weights)
        shapes |= known.shapes
        is_complete = len(known.parameters) == len(prepared.graph.nodes)
        if job.weights and phase == Phase.TRAIN and is_complete:
            report.require_a_match(job.origin.locate("weights"))
        if phase == Phase.TRAIN:
            settled = checks.with_epochs_settled(job, prepared.graph, prepared.data)
            if is_complete:
                checks.check_frozen(job, table, None if is_trained else report)
    checks.check_watched(job, [*graphs.values()][1:], shapes)
    note_dependence_on_workers(job, graphs)
    note_differences(job, graphs)
    return settled


def check_without_data(job: JobSpec) -> None:
    """The part of `preflight` that opens no file."""
    _check_settings(job)
    for phase, index in net_roles(job):
        _check_layers_alone(as_meant(job.layers_in(phase, index), job.net.fork))


def _check_settings(job: JobSpec) -> None:
    job.worker_counts()
    _check_test_settings(job)
    checks.check_settings(job)


def _check_layers_alone(specs: Sequence[LayerSpec]) -> None:
    """The checks that need no shapes, and so reach past Python layers and sources."""
    # A job's data may replace a data layer, and the graph gives a loss the top that it lacks.
    specs = [spec for spec in specs if spec.top and spec.type.lower() not in DATA_LAYER_TYPES]
    layers = zip(specs, create_layers(specs), strict=True)
    require_distinct_names(spec for spec, layer in layers if layer.has_parameters(len(spec.bottom)))


def _require_augmentable(source: Source, augment: Sequence[Augmentation], where: Origin) -> None:
    names = [name for kind in (Change, Erasing, Mix) for name in in_effect(augment, kind)]
    if names and "data" not in source.shapes:
        raise InputError(
            f'{names[0]} applies to the blob "data", but this source has '
            f"{', '.join(source.shapes)}; rename one, or remove it from augment",
            where.locate("augment"),
        )
    for name in (name for name in names if name != "mixup"):
        source.preprocessor.require_images(f"{name} needs")
    if source.preprocessor.changes and not source.decodes:
        for stored, _ in source.peek(1):
            source.augment({"data": as_fed(stored["data"])}, 0, SampleKey(0, 0, 0))


def _require_usable(
    net: NetSpec, unusable: Mapping[str, InputError], fed: Mapping[str, Shape]
) -> None:
    """Says why the data has no such blob, though its file has an array of that name."""
    made: set[str] = set()
    for layer in net.layers:
        for bottom in layer.bottom:
            if bottom in unusable and bottom not in made:
                raise unusable[bottom]
        if layer.type.lower() not in DATA_LAYER_TYPES or fed.keys().isdisjoint(layer.top):
            made.update(layer.top)


def _without_replaced_data(net: NetSpec, fed: Mapping[str, Shape]) -> NetSpec:
    """A job's data takes the place of the built-in data layers whose tops it has."""
    replaceable = DATA_LAYER_TYPES - {"input", "parameter"}
    layers = tuple(
        layer
        for layer in net.layers
        if not (fed and layer.type.lower() in replaceable and fed.keys() >= set(layer.top))
    )
    return net.model_copy(update={"layers": layers})


def _check_test_settings(job: JobSpec) -> None:
    solver, origin = job.solver, job.origin.at("solver")
    if job.data.test is not None or solver.test_iter:
        return
    if solver.test_state:
        raise InputError(
            "test_state selects test nets, but nothing says how many batches they read; add "
            "test_iter, or data.test",
            origin.locate("test_state"),
        )
    if solver.test_interval:
        logging.getLogger("grouphead").warning(
            "test_interval is set, but there is nothing to evaluate; add data.test, or test_iter "
            "for a net with its own data layers"
        )


def _check_loss(graph: Graph, is_needed: bool) -> None:
    """A script may give the gradient itself, as to a GAN's generator."""
    if graph.losses:
        return
    ends = [graph.nodes[value.producer] for value in graph.outputs] or [graph.nodes[-1]]
    likely = max(ends, key=lambda node: (node.is_python or node.layer.is_loss, node.position))
    if likely.is_python or likely.layer.is_loss:
        fix = "if this layer is the loss, give it loss_weight: 1"
    else:
        fix = "add a loss layer after this one, such as SoftmaxWithLoss"
    if is_needed:
        raise likely.spec.error(f"the net has no loss to minimise; {fix}")
    if not graph.spec.force_backward:
        fix += ", or else set force_backward: true"
    note = f"the net has no loss, so it learns only from diffs that the script sets; {fix}"
    logging.getLogger("grouphead").warning(str(likely.spec.error(note)))
