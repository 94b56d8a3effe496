"""Published net definitions, against what Caffe made of them."""

import csv
import json
import sys

import pytest

from grouphead.compiler.graph import build_graph
from grouphead.compiler.shapes import infer_graph
from grouphead.errors import InputError
from grouphead.formats.net_files import load_net
from grouphead.spec.net import NetState, Phase
from tests.formats.reference import REFERENCE, needs_reference, reference_files

NETS = REFERENCE / "nets"


def status(path):
    with (NETS / "STATUS.tsv").open() as file:
        return {name: status for name, status, *_ in csv.reader(file, delimiter="\t")}[path.name]


def blob_shapes(graph):
    shapes = infer_graph(graph).shapes
    return {name: list(shapes[value]) for name, value in graph.named.items() if value in shapes}


@reference_files("nets/*.shapes.json")
def test_shapes_are_caffes(path):
    want = json.loads(path.read_text())
    graph = build_graph(load_net(str(path).replace(".shapes.json", ".prototxt")), Phase.TEST)
    parameters = infer_graph(graph).parameters
    assert want == {
        "phase": "TEST",
        "inputs": [value.name for value in graph.inputs],
        "outputs": [value.name for value in graph.outputs],
        "layers": [[node.name, node.spec.type] for node in graph.nodes],
        "blobs": blob_shapes(graph),
        "params": {
            node.name: [list(each.shape) for each in own] for node, own in parameters.items() if own
        },
    }


@pytest.mark.parametrize(
    "path",
    [each for each in sorted(NETS.glob("*.prototxt")) if status(each) != "builds"],
    ids=lambda path: path.stem,
)
def test_other_nets_are_wired_without_their_data_or_modules(path):
    net = load_net(path)
    if status(path) == "needs_stage":
        with pytest.raises(InputError, match='layer "flatdata": nothing feeds bottom "data"'):
            build_graph(net, Phase.TEST)
        net = net.model_copy(update={"state": NetState(stage=("test-on-test",))})
    graph = build_graph(net, Phase.TEST)
    infer_graph(graph)
    assert graph.outputs or graph.losses
    modules = {node.layer.module for node in graph.nodes if node.is_python}
    assert modules.isdisjoint(sys.modules)


@needs_reference
@pytest.mark.parametrize(
    ("name", "shapes"),
    [
        ("*densenet121", {"pool1": [1, 64, 56, 56], "prob": [1, 1000]}),
        ("*resnext50-32x4d", {"pool1": [1, 64, 56, 56], "prob": [1, 1000]}),
        ("*VGG16_fast_rcnn_test", {"pool5": [1, 512, 7, 7], "bbox_pred": [1, 84]}),
        ("*faster_rcnn_end2end_test", {"rpn_cls_prob_reshape": [1, 18, 14, 14]}),
        # The model's authors give 4,420 anchors for an image of 320 x 240.
        ("ultraface*", {"boxes": [1, 4420, 4], "scores": [1, 4420, 2]}),
    ],
)
def test_nets_of_forks_have_their_published_shapes(name, shapes):
    (path,) = NETS.glob(f"{name}.prototxt")
    got = blob_shapes(build_graph(load_net(path), Phase.TEST))
    assert {blob: got[blob] for blob in shapes} == shapes
