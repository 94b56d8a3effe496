"""A net's picture, in Graphviz's DOT language, and laid out by its `dot`."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from grouphead.backends.selection import open_backend
from grouphead.compiler.graph import Graph, Node, build_graph
from grouphead.compiler.shapes import infer_graph
from grouphead.diagnostics.trials import unmade_blobs
from grouphead.errors import GroupheadError, InputError
from grouphead.formats import graphviz
from grouphead.formats.atomic import publish
from grouphead.formats.caffe.solver_jobs import is_caffe_solver
from grouphead.formats.job_files import load_job
from grouphead.formats.net_files import load_net
from grouphead.formats.pretrained import load_pretrained
from grouphead.ir.shapes import Shape, describe
from grouphead.ir.wiring import Value
from grouphead.layers.external import Python
from grouphead.runs.folder import OutputFolder
from grouphead.runs.record import Record
from grouphead.runtime.access import Access
from grouphead.runtime.executor import BuildOptions, Executor
from grouphead.spec.files import StrPath, expand_path, read_text
from grouphead.spec.job import JobSpec
from grouphead.spec.net import NetSpec, Phase
from grouphead.spec.yaml_text import parse_yaml
from grouphead.training.preparation import fed_graph, prepare

_SOURCE_FORMATS = ("dot", "gv")
_FORMATS = ("svg", "png", "pdf", *_SOURCE_FORMATS)
_SHOWN_OPTIONS = ("pool", "operation", "kernel_size", "stride", "pad", "dilation", "group")


def draw_net(path: StrPath, *, phase: str | int = "train", overrides: Sequence[str] = ()) -> str:
    """The net of a job file or output folder, changed by `overrides`, or of a net or model.

    Shapes that only missing data or code could tell are left out, with a notice.
    """
    wanted = Phase.parse(phase)
    record, model = None, None if overrides else load_pretrained(path)
    if model is None and (folder := OutputFolder(expand_path(path))).path.is_dir():
        path, record = folder.job, None if overrides else Record.read(folder.path)
    if model is not None:
        graph, shapes = _of_net(model.net, wanted)
    elif record is not None:
        graph, shapes = _of_run(load_job(path, ["data={}", "weights=null"]), record, wanted)
    elif is_caffe_solver(path) or _is_job(path):
        graph, shapes = _of_job(load_job(path, overrides), wanted)
    elif overrides:
        raise InputError(f'only a job\'s fields can be set, and "{path}" is a net; edit the file')
    else:
        graph, shapes = _of_net(load_net(path), wanted)
    return "\n".join(["digraph net {", graphviz.STYLE, *_statements(graph, shapes), "}", ""])


def _is_job(path: StrPath) -> bool:
    text = read_text(expand_path(path))
    try:
        content = parse_yaml(text, str(path)).value
    except InputError:
        return False
    return isinstance(content, dict) and "net" in content


def _of_job(job: JobSpec, phase: Phase) -> tuple[Graph, Mapping[Value, Shape]]:
    if getattr(job.data, str(phase)) is None:
        return _of_net(job.net_in(phase), phase)
    graph = prepare(job, phase).graph
    return graph, _shapes(graph)


def _of_run(job: JobSpec, record: Record, phase: Phase) -> tuple[Graph, Mapping[Value, Shape]]:
    """Its data and its starting weights need not be where they were."""
    if (source := record.find(str(phase), None)) is None:
        return _of_net(job.net_in(phase), phase)
    graph = fed_graph(job, source.fed_shapes, phase)
    return graph, _shapes(graph)


def _of_net(net: NetSpec, phase: Phase) -> tuple[Graph, Mapping[Value, Shape]]:
    state = net.state.model_copy(update={"phase": str(phase)})
    unfed = unmade_blobs([spec for spec in net.layers if spec.is_included(state)])
    graph = build_graph(net, phase, dict.fromkeys(unfed, ()))
    if unfed:
        _note_missing_shapes(f"nothing feeds {', '.join(unfed)}; draw a job with {phase} data")
    return graph, {} if unfed else _shapes(graph)


def _shapes(graph: Graph) -> Mapping[Value, Shape]:
    known = infer_graph(graph)
    if len(known.parameters) == len(graph.nodes):
        return known.shapes
    backend = open_backend("cpu")
    try:
        with Access(backend)():
            return Executor(graph, backend, BuildOptions(keep=(), gradients=False)).built_shapes
    except GroupheadError as error:
        _note_missing_shapes(str(error))
        return known.shapes


def _note_missing_shapes(cause: str) -> None:
    logging.getLogger("grouphead").warning(f"the picture lacks shapes: {cause}")


def _statements(graph: Graph, shapes: Mapping[Value, Shape]) -> Iterator[str]:
    def label(value: Value) -> str:
        is_plain = value.name == graph.nodes[value.producer].name
        shape = describe(shapes[value]) if value in shapes else ""
        return graphviz.quoted(
            " " + each for each in ("" if is_plain else value.name, shape) if each
        )

    for node in graph.nodes:
        text = graphviz.quoted([node.name, *_details(node)])
        yield f'  layer{node.position} [label={text}, fillcolor="{_colour(node)}"]'
        for bottom in node.bottoms:
            yield f"  layer{bottom.producer} -> layer{node.position} [label={label(bottom)}]"
    for index, value in enumerate(graph.outputs):
        yield f"  output{index} [shape=point, width=0.1]"
        yield f"  layer{value.producer} -> output{index} [label={label(value)}]"


def _details(node: Node) -> Iterator[str]:
    if isinstance(node.layer, Python):
        yield f"Python: {node.layer.module}.{node.layer.layer}"
    else:
        yield type(node.layer).__name__
    options = node.spec.options
    shown = [f"{key} {_plain(options[key])}" for key in _SHOWN_OPTIONS if key in options]
    shown += [f"loss_weight {weight:g}" for weight in node.spec.loss_weight if weight]
    if shown:
        yield ", ".join(shown)


def _plain(value: object) -> str:
    return " x ".join(map(str, value)) if isinstance(value, list | tuple) else str(value)


def _colour(node: Node) -> str:
    if node.is_python:
        return "#ffe9a8"
    if any(node.loss_weights):
        return "#f8cfcf"
    if node.is_input or node.is_data:
        return "#d5ecd0"
    return "#cfe2f7" if "num_output" in node.spec.options else "#f2f2f2"


def write_picture(model: Path, out: Path | None, phase: str, overrides: Sequence[str]) -> Path:
    path = expand_path(out or f"{model.stem}-net.svg")
    kind = path.suffix.lower().removeprefix(".")
    if kind not in _FORMATS:
        raise InputError(f'--out: "{path}" must end in one of .{", .".join(_FORMATS)}')
    source = draw_net(model, phase=phase, overrides=overrides).encode(errors="replace")
    as_text = "write the graph as text, with --out net.dot"
    picture = source if kind in _SOURCE_FORMATS else graphviz.lay_out(source, kind, as_text)
    try:
        publish(path, picture)
    except OSError as error:
        raise InputError(f'cannot write "{path}": {error.strerror}; choose another --out') from None
    return path
