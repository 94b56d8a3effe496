"""The transformers of configs/ are the well-known ones, and the small ones learn."""

import math
import runpy

import numpy as np
import pytest

import grouphead
from grouphead.compiler.graph import build_graph
from grouphead.compiler.shapes import infer_graph
from grouphead.formats.net_files import load_net
from grouphead.spec.net import Phase
from tests.configs.test_shipped_jobs import CONFIGS, accuracy_of, needs_fashion
from tests.deployment.models import declared, run_onnx, write_net
from tests.nets import inputs
from tests.recorded import assert_agrees

BUILDERS = runpy.run_path(str(CONFIGS / "nets" / "transformer.py"))
TextWindows = runpy.run_path(str(CONFIGS / "gpt" / "text_windows.py"))["TextWindows"]


@pytest.mark.parametrize(
    ("builder", "arguments", "sample", "labels", "want"),
    # As published for GPT-2 small, and for ViT-B/16 with ImageNet's classes.
    [
        ("gpt", (50257, 1024, 768, 12, 12), (1024,), (1024,), 124_439_808),
        ("vit", (), (3, 224, 224), (), 86_567_656),
    ],
)
def test_the_number_of_parameters(builder, arguments, sample, labels, want):
    layers = [inputs(data=(1, *sample), label=(1, *labels)), *BUILDERS[builder](*arguments)]
    graph = build_graph(load_net(layers), Phase.TRAIN)
    own = infer_graph(graph).parameters
    counted = (node for node in own if node.name != "scores" or builder == "vit")
    assert sum(math.prod(each.shape) for node in counted for each in own[node]) == want


def test_a_gpt_cannot_see_what_it_is_to_guess():
    layers = [inputs(data=(2, 8)), *BUILDERS["gpt"](11, 8, 16, 2, 2)[:-2]]
    tokens = np.tile(np.arange(8), (2, 1))
    tokens[1, 5] = 10
    first, second = grouphead.Net(layers, device="cpu").forward(data=tokens)["scores"]
    assert (abs(first - second).max(1) > 1e-6).tolist() == [False] * 5 + [True] * 3


@pytest.mark.parametrize(
    ("builder", "arguments", "sample"),
    [("gpt", (11, 8, 16, 2, 2, 0.1), (8,)), ("vit", (8, 4, 16, 2, 2, 5, 0.1), (3, 8, 8))],
)
def test_onnxruntime_gives_the_same_scores_at_any_batch_size(builder, arguments, sample, tmp_path):
    layers = BUILDERS[builder](*arguments)[:-2]
    files, net = write_net(tmp_path, declared(layers, data=(2, *sample)))
    (path,) = grouphead.export(out=tmp_path / "net.onnx", to="onnx", **files).files
    data = {"data": np.random.default_rng(0).integers(11, size=(5, *sample))}
    assert_agrees(run_onnx(path, data), net.forward(data))


def test_a_text_is_cut_into_two_parts_whose_labels_are_the_next_bytes(tmp_path):
    (path := tmp_path / "text").write_bytes(b"ab" * (9 * 2048) + b"xyz" * 100)
    train, test = (TextWindows(part, 4, path) for part in ("train", "test"))
    assert (len(train), len(test)) == (9215, 74)
    assert [each.tobytes() for each in train.sample(9214, None)] == [b"abab", b"baba"]
    assert [each.tobytes() for each in test.sample(1, None)] == [b"yzxy", b"zxyz"]
    with pytest.raises(ValueError, match="37,164 bytes leave no sample to test on"):
        TextWindows("test", 300, path)


def test_the_gpt_starts_by_guessing_and_soon_does_better():
    changes = ["batch_size=4", "shard_size=2", "solver.warmup_iter=0"]
    job = grouphead.load_job(CONFIGS / "gpt" / "job.yaml", changes)
    solver = grouphead.Solver(job, device="cpu", keep=())
    assert solver.step()["loss"] == pytest.approx(math.log(256), abs=0.4)
    assert solver.step(15)["loss"] < 4


@pytest.mark.slow
def test_the_gpt_learns(tmp_path):
    """The commonest byte, a space, is about a sixth of the text."""
    assert accuracy_of("gpt/job.yaml", tmp_path, "--set", "solver.max_iter=150") >= 0.31


@pytest.mark.slow
@needs_fashion
def test_the_vit_learns(tmp_path):
    assert accuracy_of("fashion/vit.yaml", tmp_path, "--set", "solver.max_iter=300") >= 0.72
