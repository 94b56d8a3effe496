"""From a net as it trains to the net that is deployed: inputs in, predictions out."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

from grouphead.compiler.graph import SOURCE_LAYER, Graph, Node, build_graph
from grouphead.errors import InputError, suggest
from grouphead.ir.wiring import Value
from grouphead.layers.classification import Labelled
from grouphead.layers.data import DataLayer, DummyData
from grouphead.layers.expression import RequireShape
from grouphead.layers.external import Python
from grouphead.layers.forks.faces import MarginInnerProduct
from grouphead.spec.net import LayerSpec, NetSpec, Phase
from grouphead.user_code.files import ancestor_names

_PROBABILITIES = {
    **dict.fromkeys(("softmaxwithloss", "segnetsoftmaxwithloss"), "Softmax"),
    **dict.fromkeys(("sigmoidcrossentropyloss", "balancedsigmoidcrossentropyloss"), "Sigmoid"),
}
_PROBABILITIES_GIVEN = ("softmax", "sigmoid")
_ACCURACIES = ("accuracy", "confusion", "segaccuracy", "segnetaccuracy")
_TRAINING_KEYS = {"include": (), "exclude": (), "loss_weight": (), "propagate_down": ()}


@dataclass(frozen=True)
class ClassScores:
    """The output from which classes are chosen, along `axis`.

    `kind` says how its values become probabilities, or that they are.
    """

    blob: str
    kind: Literal["softmax", "sigmoid", "probabilities"] = "softmax"
    axis: int = 1


@dataclass(frozen=True)
class Trimmed:
    """`layers` make `outputs` from the inputs, each of which has the node that fed it before."""

    layers: tuple[LayerSpec, ...]
    inputs: dict[str, Node]
    outputs: tuple[str, ...]
    scores: ClassScores | None


def trim(net: NetSpec, blobs: Sequence[str] = (), declared: Sequence[str] = ()) -> Trimmed:
    """The test net's layers that `blobs` need, or by default those that its predictions need.

    `declared` names outputs that other layers may read as well.
    """
    graph = _test_graph(net)
    extra = _probability_layers(graph)
    if extra:
        graph = _test_graph(net.model_copy(update={"layers": (*net.layers, *extra)}))
    sources = _sources(graph)
    for name in blobs:
        if name not in graph.named:
            raise InputError(f'the net has no blob "{name}"; {suggest(name, graph.named)}')
    outputs = [graph.named[name] for name in blobs or declared]
    outputs += [] if blobs else _predictions(graph, sources)
    if not outputs:
        raise InputError(
            "the net computes nothing without labels; name its outputs with --blobs",
            net.origin.locate(),
        )
    needed = _ancestors(graph, outputs)
    nodes = [
        node
        for node in graph.nodes
        if not needed.isdisjoint(node.tops)
        or (isinstance(node.layer, RequireShape) and needed.issuperset(node.bottoms))
    ]
    return Trimmed(
        layers=tuple(n.spec.model_copy(update=_TRAINING_KEYS) for n in nodes if n not in sources),
        inputs={top.name: node for node in sources for top in node.tops if top in needed},
        outputs=tuple(dict.fromkeys(value.name for value in outputs)),
        scores=_class_scores(graph, outputs, is_chosen=bool(blobs)),
    )


def _class_scores(graph: Graph, outputs: Sequence[Value], is_chosen: bool) -> ClassScores | None:
    """What the main accuracy or loss judges. A net that learnt to give other values has none."""
    judges = [
        node
        for node in graph.nodes
        if node.spec.type.lower() in (*_PROBABILITIES, *_ACCURACIES)
        or isinstance(node.layer, Labelled)
    ]
    judges.sort(key=lambda node: (max(node.loss_weights, default=0), node.position))
    candidates = [(node.bottoms[0], node) for node in judges if node.bottoms[0] in outputs][::-1]
    if not candidates and (is_chosen or not any(node.layer.is_loss for node in graph.nodes)):
        made_by = {value: graph.nodes[value.producer] for value in outputs[::-1]}
        candidates = [
            (value, node)
            for value, node in made_by.items()
            if node.spec.type.lower() in _PROBABILITIES_GIVEN
            or value.name == "scores"
            or len(made_by) == 1
        ]
    for value, node in candidates:
        maker, axis = graph.nodes[value.producer].spec.type.lower(), 1
        if node in judges or maker == "softmax":
            axis = int(node.spec.options.get("axis", 1))
        if maker in _PROBABILITIES_GIVEN:
            return ClassScores(value.name, "probabilities", axis)
        if maker != "argmax":
            is_sigmoid = _PROBABILITIES.get(node.spec.type.lower()) == "Sigmoid"
            return ClassScores(value.name, "sigmoid" if is_sigmoid else "softmax", axis)
    return None


def _test_graph(net: NetSpec) -> Graph:
    """A bottom that no layer makes is an input, as it is in a job."""
    state = net.state.model_copy(update={"phase": "test"})
    read = (name for layer in net.layers if layer.is_included(state) for name in layer.bottom)
    return build_graph(net, Phase.TEST, dict.fromkeys(read, (0,)))


def _sources(graph: Graph) -> list[Node]:
    """DummyData makes constants for the net, unless it stands in for all of the data."""
    found = [
        node
        for node in graph.nodes
        if not node.bottoms
        and (node.is_input or node.is_python or isinstance(node.layer, DataLayer))
    ]
    return [node for node in found if not isinstance(node.layer, DummyData)] or found


def _probability_layers(graph: Graph) -> list[LayerSpec]:
    """What each classification loss computes inside, as a layer, unless the net has that."""
    present = {(node.spec.type.lower(), node.bottoms[:1]) for node in graph.nodes}
    wanted = {
        node.bottoms[0].name: (kind, node.spec.options)
        for node in graph.nodes
        if (kind := _PROBABILITIES.get(node.spec.type.lower()))
        and (kind.lower(), node.bottoms[:1]) not in present
        and graph.named[node.bottoms[0].name] is node.bottoms[0]
    }
    taken, layers = {*graph.named, *(node.name for node in graph.nodes)}, []
    for scores, (kind, options) in wanted.items():
        name = "prob" if len(wanted) == 1 and "prob" not in taken else f"{scores}_prob"
        axis = {"axis": options["axis"]} if "axis" in options else {}
        if name not in taken:
            layers.append(
                LayerSpec(name=name, type=kind, bottom=(scores,), top=(name,), options=axis)
            )
    return layers


def _predictions(graph: Graph, sources: Sequence[Node]) -> list[Value]:
    """What the losses judge, and whatever else the net ends in that needs no labels."""
    fed = {top for node in sources for top in node.tops}
    read = {bottom for node in graph.nodes for bottom in node.bottoms}
    judges = [
        node
        for node in graph.nodes
        if _is_builtin_judge(node) or (any(node.loss_weights) and read.isdisjoint(node.tops))
    ]
    judged = {
        node: value
        for node in judges
        if (value := next((each for each in node.bottoms if each not in fed), None))
    }
    labels = fed - _ancestors(graph, judged.values()) if judged else set()
    named_so = {
        value
        for value in fed
        if value.name == "label" and (judged or not _is_declared(graph.nodes[value.producer]))
    }
    labels |= named_so - _ancestors(graph, (judged[n] for n in judged if _is_builtin_judge(n)))
    # Its scores are only for training, and the net is deployed for the features that it reads.
    labels |= fed & {
        node.bottoms[1]
        for node in graph.nodes
        if judged and isinstance(node.layer, MarginInnerProduct)
    }
    unusable = set(labels)
    kept = []
    for node in graph.nodes:
        if node in judges or _is_metric(node, graph) or not unusable.isdisjoint(node.bottoms):
            unusable.update(node.tops)
        elif node not in sources:
            kept.append(node)
    # A Silence layer is kept here, so that what it reads is no output.
    used = {bottom for node in kept for bottom in node.bottoms}
    compared = {bottom for node in judges for bottom in node.bottoms}
    return [
        top
        for node in kept
        for top in node.tops
        if (top not in used or top in compared)
        and graph.named.get(top.name) is top
        and not fed.isdisjoint(_ancestors(graph, [top]))
    ]


def _is_metric(node: Node, graph: Graph) -> bool:
    """By the text of its class, since nothing may be imported yet."""
    if not isinstance(layer := node.layer, Python) or node.spec.type.lower() != "python":
        return False
    return "Metric" in ancestor_names(layer.layer, layer.module, graph.spec.python_path)


def _is_builtin_judge(node: Node) -> bool:
    return node.layer.is_loss or node.spec.type.lower() in _ACCURACIES


def _is_declared(node: Node) -> bool:
    return node.is_input and node.name != SOURCE_LAYER


def _ancestors(graph: Graph, values: Iterable[Value]) -> set[Value]:
    """The values, and all that they are computed from."""
    found = set(values)
    for node in reversed(graph.nodes):
        if not found.isdisjoint(node.tops):
            found.update(node.bottoms)
    return found
