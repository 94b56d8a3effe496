"""Opens a model for use: an output folder, a pretrained model, or a net file with its weights."""

import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from grouphead.compiler.graph import Graph, Node, build_graph, with_traced_layers
from grouphead.compiler.segments import Keep
from grouphead.compiler.shapes import infer_graph
from grouphead.compiler.weights import Weights
from grouphead.data.sources.opening import part_origin
from grouphead.deployment.inputs import ModelInput, input_from_layer, input_from_source
from grouphead.deployment.trimming import ClassScores, trim
from grouphead.errors import InputError, suggest
from grouphead.formats.caffe2.netdef import is_caffe2
from grouphead.formats.job_files import load_job
from grouphead.formats.kept_code import KeptCode, code_for_weights
from grouphead.formats.net_files import load_net
from grouphead.formats.pretrained import names_model, read_pretrained
from grouphead.formats.pretrained_model import Pretrained
from grouphead.formats.weights import read_weights
from grouphead.ir.shapes import Shape
from grouphead.ir.wiring import Value
from grouphead.layers.registry import declared_layer
from grouphead.runs.contents import is_half_replaced, is_run_file
from grouphead.runs.folder import OutputFolder
from grouphead.runs.newest_weights import chosen_weights
from grouphead.runs.record import Record, SourceRecord
from grouphead.runtime.net import Net
from grouphead.spec.base import Origin
from grouphead.spec.data import DataSpec, SourceSpec, TextSource, Transform
from grouphead.spec.documents import Document
from grouphead.spec.files import StrPath, expand_path, read_text
from grouphead.spec.job import JobSpec
from grouphead.spec.net import LayerSpec, NetSpec, Phase, note_unknown_stages
from grouphead.spec.solver import StateChange
from grouphead.spec.validation import validate
from grouphead.spec.yaml_text import parse_yaml

_NO_FILES = "{train: {format: python, module: none, source: none}}"

SampleShapes = Sequence[int] | Mapping[str, Sequence[int]]
"""The shape of a sample of the main input, or of each input by its name."""


@dataclass(frozen=True)
class Model:
    """`net` has no layers for the inputs, which `feeds` describes. `files` are where it lies.

    One that `reads_text` takes the ids of its `tokenizer`, or with none the bytes.
    """

    net: NetSpec
    weights: Weights | None
    feeds: Mapping[str, ModelInput]
    outputs: tuple[str, ...]
    files: tuple[Path, ...]
    scores: ClassScores | None = None
    reads_text: bool = False
    tokenizer: str | None = None
    from_mask_files: bool = False

    @property
    def main_input(self) -> str:
        """The one that images and a lone array feed."""
        return "data" if "data" in self.feeds else next(iter(self.feeds))

    def with_inputs(self, shapes: Mapping[str, Shape]) -> NetSpec:
        inputs = (
            LayerSpec(name=name, type="Input", top=(name,), options={"shape": [list(shapes[name])]})
            for name in self.feeds
        )
        return self.net.model_copy(update={"layers": (*inputs, *self.net.layers)})

    def build(self, shapes: Mapping[str, Shape], device: str, keep: Keep) -> Net:
        net = Net(self.with_inputs(shapes), self.weights, device=device, phase="test", keep=keep)
        if fresh := net.weight_report.fresh:
            fix = "give --weights" if self.weights is None else "check the layers' names"
            logging.getLogger("grouphead").warning(
                f"there are no weights for {', '.join(fresh)}, so they are untrained; {fix}"
            )
        # The results may not show these: an ArgMax or a Threshold makes a number of anything.
        for name in net.weight_report.loaded:
            if any(np.isnan(values.sum()) for values in (self.weights or {}).get(name, ())):
                logging.getLogger("grouphead").warning(
                    f'the weights of layer "{name}" hold NaNs, so the results mean nothing'
                )
                break
        return net

    def prepare_to_write(self, paths: Sequence[Path], others: Sequence[Path] = ()) -> None:
        """Checks before the work begins that its results can be written, and will lose nothing."""
        for path in paths:
            if path.is_dir():
                raise InputError(f'"{path}" is a folder; give --out the name of a file')
            if path.exists() and any(
                path.samefile(f) for f in (*self.files, *others) if f.exists()
            ):
                raise InputError(f'"{path}" is one of the files being read; choose another --out')
            if path.exists() and is_run_file(path):
                raise InputError(f'"{path}" is part of a run; choose another --out')
            try:
                path.parent.mkdir(parents=True, exist_ok=True)
            except OSError as error:
                raise unwritable(path, error) from None


@dataclass(frozen=True)
class _Stored:
    """A model as its files have it. `source` is a job's data, which lies at `where`.

    With `replaces_layers` it takes the place of the data layers whose tops it has.
    """

    net: NetSpec
    weights: Weights | None
    files: tuple[Path, ...]
    outputs: tuple[str, ...] = ()
    source: SourceSpec | None = None
    where: Origin = field(default_factory=Origin)
    batch: int = 1
    record: Record = field(default_factory=lambda: Record(sources=()))
    replaces_layers: bool = False
    pretrained: Pretrained | None = None


@dataclass(frozen=True)
class Run:
    """An output folder. Its `job` has no data, since that need not be where it was."""

    job: JobSpec
    written_data: Document
    weights_file: Path
    weights: Weights
    record: Record
    kept: KeptCode | None


def open_model(
    path: StrPath,
    weights: StrPath | None = None,
    blobs: Sequence[str] = (),
    shape: SampleShapes | None = None,
    transform: Mapping[str, Any] | None = None,
    stage: str | Sequence[str] = (),
    level: int | None = None,
) -> Model:
    stored = _read(os.fspath(path), None if weights is None else expand_path(weights))
    stored = replace(stored, net=_at_stage(stored.net, stage, level))
    trimmed = trim(stored.net, [blobs] if isinstance(blobs, str) else blobs, stored.outputs)
    if not trimmed.inputs:
        raise InputError("these blobs depend on no input; name others", stored.net.origin.locate())
    feeds = {name: _feed(stored, name, node) for name, node in trimmed.inputs.items()}
    net = stored.net.model_copy(update={"layers": trimmed.layers, "force_backward": False})
    model = Model(net, stored.weights, feeds, trimmed.outputs, stored.files, trimmed.scores)
    if isinstance(stored.source, TextSource):
        model = replace(model, reads_text=True, tokenizer=stored.source.tokenizer)
    elif stored.source and stored.source.format == "image_mask":
        model = replace(model, from_mask_files=True)
    elif stored.pretrained and stored.pretrained.task == "language":
        file = str(stored.pretrained.files.get("tokenizer.json", ""))
        scores = trimmed.scores and replace(trimmed.scores, axis=-1)
        model = replace(model, scores=scores, reads_text=bool(file), tokenizer=file or None)
    if transform is not None:
        where = Origin(file="--transform")
        given = validate(Transform, transform, where)
        # It may make up for another range.
        feeds[model.main_input] = replace(
            feeds[model.main_input],
            transform=given,
            lacks_transform=False,
            where=where,
            stored_range=None,
        )
    shapes = shape if isinstance(shape, Mapping) else {model.main_input: shape} if shape else {}
    for name, lengths in shapes.items():
        if name not in feeds:
            raise InputError(f'the model has no input "{name}"; {suggest(name, feeds)}')
        feeds[name] = replace(
            feeds[name], find_sample=partial(tuple, lengths), find_sizes_vary=lambda: False
        )
    return model


def unwritable(path: Path, error: OSError) -> InputError:
    return InputError(f'cannot write "{path}": {error.strerror}; choose another --out')


def _at_stage(net: NetSpec, stage: str | Sequence[str], level: int | None) -> NetSpec:
    stages = (stage,) if isinstance(stage, str) else tuple(stage)
    note_unknown_stages(net, stages)
    return net.model_copy(
        update={"state": StateChange(level=level, stage=stages).applied_to(net.state)}
    )


def _read(written: str, weights: Path | None) -> _Stored:
    path = expand_path(written)
    if names_model(written):
        model, given = read_pretrained(written), read_weights(weights) if weights else {}
        sources = (path, *model.files.values(), *filter(None, [weights]))
        values = {**model.weights, **given}
        return _Stored(model.net, values, sources, model.outputs, pretrained=model)
    if path.is_dir():
        return _from_folder(OutputFolder(path), weights)
    if path.suffix.lower() in (".caffemodel", ".safetensors", ".h5"):
        raise InputError(
            f'"{path}" is not a net file; give an output folder, or the YAML or prototxt with its '
            "weights as --weights"
        )
    if not is_caffe2(path):
        files = (path,) if weights is None else (path, weights)
        return _Stored(load_net(path), None if weights is None else read_weights(weights), files)
    if weights is None:
        raise InputError(f'"{path}" seems to be a Caffe2 net; give its init net as --weights')
    from grouphead.formats.caffe2.translation import translate

    pair = translate(weights, path)
    return _Stored(pair.net, pair.weights, (path, weights), pair.outputs)


def read_run(folder: OutputFolder, weights: Path | None, overrides: Sequence[str] = ()) -> Run:
    if not folder.job.is_file():
        raise InputError(
            f'"{folder.path}" has no {folder.job.name}, and so is no output folder; give the one '
            "that a run wrote, or a net file"
        )
    if is_half_replaced(folder.path):
        raise InputError(
            f'"{folder.path}" holds only part of a run, since a download or an --overwrite is '
            "under way or was killed; let it end, or repeat it"
        )
    document = parse_yaml(read_text(folder.job), str(folder.job))
    data = Document(document.value.get("data") or {}, document.origin.at("data"))
    # A source with no files stands in, or the data layers that it replaced would set the batch.
    stand_in = _NO_FILES if isinstance(data.value, dict) and data.value.get("train") else "{}"
    job = load_job(folder.job, [f"data={stand_in}", "weights=null", *overrides], live_code=True)
    job = job.model_copy(update={"data": DataSpec()})
    record = Record.read(folder.path) or Record(sources=())
    if weights is None or (str(weights) in ("best", "last") and not weights.is_file()):
        max_iter = (record.max_iter or 0) if job.solver.epochs else job.solver.max_iter
        choice = None if weights is None else str(weights)
        weights, values = chosen_weights(folder, job.solver, max_iter, choice)
    else:
        values = read_weights(weights)
    return Run(job, data, weights, values, record, code_for_weights(folder.path, weights))


def _from_folder(folder: OutputFolder, weights: Path | None) -> _Stored:
    run = read_run(folder, weights)
    job, where = run.job, run.written_data.origin
    data = validate(DataSpec, run.written_data.value, where)
    net, source = job.net_in(Phase.TEST), data.test_source or data.train
    if kept := run.kept:
        net, source = kept.in_net(net), source and kept.in_source(source)
    return _Stored(
        net,
        run.weights,
        (folder.job, folder.weights, folder.best, run.weights_file),
        source=source,
        where=part_origin(data, "test" if data.test else "train", where),
        batch=job.samples_per_shard,
        record=run.record,
        replaces_layers=data.test is not None or not job.num_test_nets,
    )


def _feed(stored: _Stored, name: str, node: Node) -> ModelInput:
    if model := stored.pretrained:
        return replace(
            input_from_layer(node, name),
            transform=model.preprocessing or Transform(),
            lacks_transform=not (model.preprocessing or model.own_channel_order),
            channel_order=model.own_channel_order or "rgb",
            from_images=model.preprocessing is not None,
            classes=model.class_names,
        )
    record = stored.record
    recorded = record.find("test", None) or record.find("train", None)
    if stored.source is not None and (node.is_input or _is_replaced(stored, node, recorded)):
        feed = input_from_source(stored.source, name, stored.batch, stored.where)
    else:
        feed = input_from_layer(node, name)
        feed = replace(feed, is_color=False) if _is_filtered_as_grey(stored, name) else feed
        training = stored.net.state.model_copy(update={"phase": "train"})
        recorded = record.find("test", node.name)
        if recorded is None and node.spec.is_included(training):
            recorded = record.find("train", node.name)
    feed = replace(feed, classes=record.classes(name) or feed.classes)
    if recorded is None or name not in recorded.shapes:
        return feed
    if node.is_python:
        return replace(feed, first_sample=recorded.shapes[name])
    return replace(
        feed,
        find_sample=partial(tuple, recorded.shapes[name]),
        find_sizes_vary=partial(bool, name in recorded.varying),
        stored_range=recorded.ranges.get(name),
    )


def _is_replaced(stored: _Stored, node: Node, recorded: SourceRecord | None) -> bool:
    """A released folder does not say which blobs its data has, and nearly all have these two."""
    blobs = recorded.shapes.keys() if recorded else {"data", "label"}
    return stored.replaces_layers and not node.is_python and blobs >= set(node.spec.top)


def _is_filtered_as_grey(stored: _Stored, name: str) -> bool:
    """Where no shape is declared, only the first convolution tells how many channels there are."""
    for layer in stored.net.layers:
        filters = (stored.weights or {}).get(layer.name)
        if filters and layer.type.lower() == "convolution" and name in layer.bottom:
            return filters[0].shape[1:2] == (1,) and layer.options.get("group", 1) == 1
    return False


@dataclass(frozen=True)
class FrozenNet:
    """`notes` say what a user of the exported model must know."""

    graph: Graph
    shapes: Mapping[Value, Shape]
    weights: Mapping[Node, Sequence[NDArray[Any]]]
    outputs: tuple[str, ...]
    notes: Sequence[str]
    classes: Sequence[str]


def freeze(model: Model, inputs: Mapping[str, Shape], notes: Sequence[str]) -> FrozenNet:
    graph = with_traced_layers(build_graph(model.with_inputs(inputs), Phase.TEST))
    # A net gives shared, untrained and old four-axis parameters their values and shapes.
    net = model.build(inputs, "reference", ())
    # A built-in layer that runs in Python is written with its own options.
    nodes = (replace(n, layer=declared_layer(n.spec)) if n.is_python else n for n in graph.nodes)
    graph = replace(graph, nodes=tuple(nodes))
    known = infer_graph(graph)
    weights = {
        node: [blob.data for blob in net.params[node.name]]
        for node, parameters in known.parameters.items()
        if parameters
    }
    classes = model.feeds[model.main_input].classes
    return FrozenNet(graph, known.shapes, weights, model.outputs, notes, classes)


def refuse_layers(causes: Sequence[tuple[str, str]], target: str) -> None:
    """Lists all of them at once, each with its name and cause."""
    if causes:
        lines = (f'\n  layer "{name}": {cause}' for name, cause in causes)
        raise InputError(
            f"{target} cannot express these layers; replace them, or end the net before them with "
            f"--blobs:{''.join(lines)}"
        )
