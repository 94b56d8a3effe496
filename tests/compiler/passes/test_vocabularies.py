"""A wide softmax is not stored, odd rows are padded, and the results stay the same."""

from dataclasses import replace

import numpy as np
import pytest

from grouphead.backends.base import Numerics
from grouphead.backends.selection import open_backend
from grouphead.compiler.pipeline import Passes
from grouphead.compiler.program import all_ops
from grouphead.ir import ops
from grouphead.spec.net import Phase
from tests.compiler.harness import ALL_ON_A_GPU, Unfusing, compiled, results
from tests.compiler.test_pipeline import assert_same
from tests.compiler.test_templates import IN_BFLOAT16, count_compilations
from tests.nets import inputs, layer

WORDS = 1027
WIDE = replace(ALL_ON_A_GPU, vocabularies=True)


def language_model(*, tied=True, hidden=256, scores=None, **loss):
    shared = {"bias_term": False, "param": [{"name": "table"}]} if tied else {}
    return [
        inputs(data=(4, 64), label=(4, 64)),
        layer("tokens", "Embed", bottom="data", input_dim=WORDS, num_output=256, **shared),
        layer("hidden", "InnerProduct", num_output=hidden, axis=2),
        layer("tanh", "TanH"),
        layer("scores", "InnerProduct", num_output=WORDS, axis=2, **shared, **(scores or {})),
        layer("loss", "SoftmaxWithLoss", bottom=["scores", "label"], axis=2, **loss),
        layer("accuracy", "Accuracy", bottom=["scores", "label"], axis=2, top_k=500, phase="test"),
    ]


def ids(rng, shape):
    return np.minimum(rng.integers(WORDS + 200, size=shape), WORDS - 1)


MODELS = {
    "tied": language_model(),
    "with a bias": language_model(tied=False, ignore_label=WORDS - 1),
    "transposed": language_model(tied=False, scores={"transpose": True}),
    "odd twice": language_model(tied=False, hidden=259),
    "weighted": language_model(label_smoothing=0.1, class_weight=[1 + n % 3 for n in range(WORDS)]),
}


@pytest.mark.parametrize("name", MODELS)
def test_results_are_those_of_the_plain_program(name):
    got = results(MODELS[name], WIDE, Unfusing(), draw=ids)
    assert np.isfinite(got["loss"])
    assert_same(got, results(MODELS[name], Passes(), draw=ids), 1e-10)


def test_padding_never_counts_as_a_class_in_a_test_net():
    net, passes = MODELS["with a bias"], replace(WIDE, constants=True)
    got = results(net, passes, Unfusing(), Phase.TEST, draw=ids)
    assert 0 < got["accuracy"] < 1
    assert_same(got, results(net, Passes(), phase=Phase.TEST, draw=ids), 1e-10)


def test_scores_that_a_user_sees_are_left_as_they_are():
    got = results(MODELS["tied"], WIDE, Unfusing(), keep=["scores"], draw=ids)
    assert_same(got, results(MODELS["tied"], Passes(), keep=["scores"], draw=ids), 1e-10)


def test_only_aligned_bfloat16_is_as_large_as_the_scores_or_the_table():
    program, _ = compiled(MODELS["tied"], replace(WIDE, bfloat16=True))
    large = [each for each in program.own_storages() if each.size >= 256 * WORDS]
    assert sorted(each.name for each in large) == [
        "scores data",
        "scores diff",
        "tokens/0 data, padded",
    ]
    assert all(each.is_bfloat16 for each in large)
    for op in all_ops(program.forward + program.backward):
        if isinstance(op, ops.MatMul):
            assert op.a.storage.is_bfloat16
            assert not any(max(x.strides) % 8 or x.offset % 8 for _, x in op.operands())


def test_one_compilation_serves_every_batch_size():
    sequence = [[(samples, 64)] * 2 for samples in (5, 6, 9, 16)]
    passes = replace(IN_BFLOAT16, vocabularies=True)
    assert count_compilations(MODELS["tied"], passes, sequence) == (1, 4)


@pytest.mark.slow
@pytest.mark.parametrize("phase", list(Phase))
def test_odd_layers_with_biases_agree_to_a_few_roundings_on_a_gpu(cuda_device, phase):
    net, passes = MODELS["odd twice"], replace(WIDE, bfloat16=True, constants=phase == Phase.TEST)
    got = results(net, passes, open_backend(cuda_device, Numerics("bfloat16")), phase, draw=ids)
    assert_same(got, results(net, Passes(), phase=phase, draw=ids), 8 * 2**-8)
