"""The real cuDNN plans and compiles the attention that we ask of it, for the profile of an H100."""

import pytest

from grouphead.backends.base import Numerics
from grouphead.backends.selection import open_backend
from grouphead.ir.tensors import Dtype
from tests.backends.cases_attention import attention_case, bfloat16_attention_cases, packed
from tests.backends.cuda.cudnn.test_plans import plan_attention
from tests.emulator import installation

pytestmark = pytest.mark.nvidia


def problems_of(cases, deterministic=False):
    """What the back end asks for, when cuDNN refuses nothing."""
    with installation.installed():
        backend = open_backend("cuda", Numerics("bfloat16", deterministic))
        with backend.activate():
            backend.workspace_bytes(op for case in cases for op in case.ops)
        return [*backend._gpu.cudnn.attention_plans]


def test_every_conformance_case_is_planned():
    problems = problems_of(bfloat16_attention_cases())
    assert len(problems) == 15
    assert None not in plan_attention(problems)


def test_what_it_cannot_do_is_refused_and_is_no_error():
    narrow = {"dtype": Dtype.BFLOAT16}
    wide = attention_case("wide", (2, 2, 16, 16, 1024, 1024), **narrow)
    single = attention_case("single", (2, 2, 1, 1, 8, 8), **narrow)
    _, wide_backward, _, single_backward = plan_attention(problems_of([wide, single]))
    assert wide_backward is single_backward is None


def test_real_nets_are_planned_with_a_workspace_far_smaller_than_their_scores():
    narrow = {"dtype": Dtype.BFLOAT16, "lie": packed}
    gpt2 = attention_case("gpt2", (8, 12, 1024, 1024, 64, 64), causal=True, **narrow)
    vit = attention_case("vit", (128, 12, 197, 197, 64, 64), **narrow)
    bert = attention_case(
        "bert", (16, 12, 512, 512, 64, 64), bias=(16, 1, 1, 512), dropout_ratio=0.1, **narrow
    )
    workspaces = plan_attention(problems_of([gpt2, vit, bert]))
    assert len(workspaces) == 6
    assert max(workspaces) < 128 << 20
    assert None not in plan_attention(problems_of([gpt2], deterministic=True))
