"""The layers against results recorded from BVLC Caffe."""

import zlib
from functools import partial

import numpy as np
import pytest

import grouphead
from grouphead.compiler.graph import build_graph
from grouphead.compiler.shapes import infer_graph
from grouphead.formats.net_files import load_net
from grouphead.spec.net import Phase
from tests.compiler.harness import passes_off
from tests.formats.reference import REFERENCE, needs_reference, reference_files
from tests.recorded import CASES, arrays, assert_agrees, case_names

both_ways = pytest.mark.parametrize("keep", ["all", ()], ids=["all kept", "compiled"])
on_the_host = pytest.mark.parametrize("host", ["reference", "cpu"])


def load(folder, **settings):
    weights = next(folder.glob("weights.caffemodel*"), None)
    return grouphead.Net(folder / "net.prototxt", weights, **settings)


def assert_forward_agrees(net, folder):
    want = arrays(folder / "expected.npz")
    assert_agrees(net.forward(arrays(folder / "input.npz"), blobs=list(want)), want)


def kept(keep, folder):
    """Some cases record blobs that are not outputs."""
    return keep or list(arrays(folder / "expected.npz"))


@both_ways
@pytest.mark.parametrize("case", case_names("backward"))
@pytest.mark.slow
def test_backward(case, keep, device):
    folder = CASES / "backward" / case
    given, want = arrays(folder / "input.npz"), arrays(folder / "expected.npz")
    net = load(folder, device=device, keep=keep)

    got = net.forward({name: given[name] for name in net.inputs})
    got["total_loss"] = net.loss
    # Caffe gives a weighted blob that is also a bottom an output of its own, through a Split layer.
    got |= {key: net.blobs[key.split("_")[0]].data for key in want if "_split_" in key}
    diffs = {name: given[f"diff/{name}"] for name in net.outputs if f"diff/{name}" in given}
    got |= {f"diff/{name}": diff for name, diff in net.backward(diffs).items()}
    for layer, blobs in net.params.items():
        for index, blob in enumerate(blobs):
            got[f"grad/{layer}/{index}"], got[f"after/{layer}/{index}"] = blob.diff, blob.data

    assert_agrees(got, want, floor=1e-5)


@both_ways
@pytest.mark.parametrize("case", case_names("forward"))
def test_forward(case, keep, device):
    folder = CASES / "forward" / case
    assert_forward_agrees(load(folder, device=device, phase="test", keep=keep), folder)


@on_the_host
@pytest.mark.parametrize("case", case_names("backward"))
def test_backward_with_passes_off(case, host):
    with passes_off():
        test_backward(case, "all", host)


@on_the_host
@reference_files("forward/*/net.prototxt")
def test_forward_with_passes_off(path, host):
    with passes_off():
        assert_forward_agrees(load(path.parent, device=host, phase="test"), path.parent)


@needs_reference
def test_every_case_that_may_be_copied_is_here():
    rows = [line.split("\t") for line in (REFERENCE / "MANIFEST.tsv").read_text().splitlines()]
    free = {row[0].rstrip("/") for row in rows if "no third-party content" in row}
    for kind in ("backward", "forward", "solve"):
        here = {f"{kind}/{name}" for name in case_names(kind)}
        assert here == {name for name in free if name.startswith(f"{kind}/")}


@both_ways
@on_the_host
@reference_files("forward/*/weights.caffemodel*")
def test_trained_net(path, host, keep):
    net = load(path.parent, device=host, phase="test", keep=kept(keep, path.parent))
    assert_forward_agrees(net, path.parent)


@pytest.mark.slow
@reference_files("forward/*/weights.caffemodel*")
def test_trained_net_on_a_gpu(path, cuda_device):
    net = load(path.parent, device=cuda_device, phase="test", keep=kept((), path.parent))
    assert_forward_agrees(net, path.parent)


def seeded_parameter(layer, index, shape):
    rng = np.random.RandomState(zlib.crc32(f"{layer.name}/{index}".encode()))
    u = rng.uniform(-1, 1, shape)
    if (layer.type, index) == ("BatchNorm", 2):
        return np.ones(shape)
    if (layer.type, index) in [("BatchNorm", 1), ("Scale", 0)]:
        return 1 + 0.25 * u
    return u * np.sqrt(6 / np.prod(shape[1:])) if len(shape) > 1 else 0.1 * u


@pytest.mark.slow
@reference_files("seeded/*/net.prototxt")
def test_large_net(path):
    spec = load_net(path)
    weights = {
        node.name: [
            seeded_parameter(node.spec, index, each.shape).astype(np.float32)
            for index, each in enumerate(parameters)
        ]
        for node, parameters in infer_graph(build_graph(spec, Phase.TEST)).parameters.items()
    }
    # In one test, since drawing the weights takes as long as running the nets.
    for host in "reference", "cpu":
        build = partial(grouphead.Net, spec, weights, device=host, phase="test")
        assert_forward_agrees(build(keep=kept((), path.parent)), path.parent)
        with passes_off():
            assert_forward_agrees(build(), path.parent)
