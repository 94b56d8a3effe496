"""Has the layers of a train net read the labels of mixed samples, or says which of them cannot."""

import logging
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import NamedTuple

from grouphead.compiler.batch_means import ancestors
from grouphead.compiler.graph import Graph, Node, build_graph
from grouphead.ir.wiring import Value
from grouphead.layers.classification import Accuracy, SoftmaxWithLoss
from grouphead.layers.lookup import Embed
from grouphead.layers.losses import EuclideanLoss, SigmoidCrossEntropyLoss
from grouphead.layers.mixed_labels import MixedAccuracy, MixedSoftmaxWithLoss


class MixedGraph(NamedTuple):
    """`partners` has two new inputs for each of class numbers: the partner's, and its share.

    The inputs that are `blended` hold targets that can be mixed as numbers, as the images are.
    `misled` has the name of each Python layer that takes mixed labels for plain ones, and a notice.
    """

    graph: Graph
    partners: Mapping[Value, tuple[Value, Value]]
    blended: Collection[Value]
    misled: Collection[tuple[str, str]]


def with_mixed_labels(graph: Graph, mixes: Collection[str], masks: Collection[str]) -> MixedGraph:
    """`mixes` are the names in `augment`. Cutmix pastes the `masks`, so any layer may read them."""
    _require_numbers(graph, mixes)
    labels, blended, misled = [], [], []
    for value in graph.fed:
        if value.name == "data" or (value.name in masks and "mixup" not in mixes):
            continue
        readers = [node for node in graph.nodes if value in node.bottoms and node.tops]
        if any(_takes_numbers(node, value) for node in readers):
            blended.append(value.name)
            unfit = [node for node in readers if not _takes_numbers(node, value)]
        else:
            unfit = [node for node in readers if not _takes_classes(node, value)]
            labels += [value.name] * (len(unfit) < len(readers))
        for node in unfit:
            notice = _objection(graph, node, value, " and ".join(mixes))
            if node.is_python:
                misled.append((node.name, notice))
            else:
                logging.getLogger("grouphead").warning(notice)
        is_map = len(shape := graph.fed[value]) > 2 and min(shape[-2:]) > 1
        if readers and is_map and "cutmix" in mixes and value.name not in masks:
            raise readers[0].spec.error(
                f'cutmix cannot paste a box into "{value.name}", which does not move with the '
                "image; store it with the image's height and width, or remove cutmix",
                "bottom",
            )
    fed = {value.name: shape for value, shape in graph.fed.items()}
    added = {name: (f"{name} (partner's)", f"{name} (partner's share)") for name in labels}
    for name, (partners, share) in added.items():
        fed |= {partners: fed[name], share: fed[name][:1]}
    graph = build_graph(graph.spec, graph.phase, fed)
    inputs = {value.name: value for value in graph.fed}
    extra = {inputs[name]: (inputs[both[0]], inputs[both[1]]) for name, both in added.items()}
    graph = replace(graph, nodes=tuple(_mixed(node, extra) for node in graph.nodes))
    return MixedGraph(graph, extra, [inputs[name] for name in blended], misled)


def _require_numbers(graph: Graph, mixes: Collection[str]) -> None:
    """Halfway between two ids lies a third, which has nothing to do with either."""
    unweighted = {value for value in graph.fed if value.name == "data"}
    for node in graph.nodes if "mixup" in mixes else ():
        if isinstance(node.layer, Embed) and node.bottoms[0] in unweighted:
            raise node.spec.error(
                'it takes "data" for ids, which cannot be blended; remove mixup from augment',
                "bottom",
            )
        if not (
            unweighted.isdisjoint(node.bottoms) or node.layer.has_parameters(len(node.bottoms))
        ):
            unweighted.update(node.tops)


def _is_only_target(node: Node, value: Value) -> bool:
    return node.bottoms[1:] == (value,) and node.bottoms[0] is not value


def _takes_classes(node: Node, value: Value) -> bool:
    is_known = isinstance(node.layer, SoftmaxWithLoss) or type(node.layer) is Accuracy
    return is_known and _is_only_target(node, value)


def _takes_numbers(node: Node, value: Value) -> bool:
    """Whether its gradient for a mixed target is the mixture of those for the two targets."""
    if isinstance(node.layer, SigmoidCrossEntropyLoss):
        return node.layer.ignore_label is None and _is_only_target(node, value)
    return isinstance(node.layer, EuclideanLoss)


def _objection(graph: Graph, node: Node, value: Value, mixes: str) -> str:
    if node in ancestors(graph, graph.losses):
        raise node.spec.error(
            f'it reads "{value.name}", and cannot take that of two samples mixed by {mixes}. Only '
            "SoftmaxWithLoss, EuclideanLoss and SigmoidCrossEntropyLoss without ignore_label can, "
            f"straight from the data; use one of them, or remove {mixes} from augment",
            "bottom",
        )
    notice = (
        f'it does not know that "{value.name}" is that of samples mixed by {mixes}, so its result '
        "in training will mislead; give it phase: test"
    )
    return str(node.spec.error(notice, "bottom"))


def _mixed(node: Node, extra: Mapping[Value, tuple[Value, Value]]) -> Node:
    for value, added in extra.items():
        if _takes_classes(node, value):
            kind = MixedAccuracy if isinstance(node.layer, Accuracy) else MixedSoftmaxWithLoss
            layer = kind(**{key: getattr(node.layer, key) for key in kind.model_fields})
            bottom = (*node.spec.bottom, *(each.name for each in added))
            down = node.spec.propagate_down and (*node.spec.propagate_down, False, False)
            spec = node.spec.model_copy(update={"bottom": bottom, "propagate_down": down})
            return replace(node, spec=spec, layer=layer, bottoms=(*node.bottoms, *added))
    return node
