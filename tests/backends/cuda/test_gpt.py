"""GPT-2 small in bfloat16 as far as it goes with no card, and a small one all the way."""

import json
import re

import numpy as np
import pytest

import grouphead
from benchmarks.gpu_counts import count
from benchmarks.workloads import WORKLOADS, gpt, small_gpt
from grouphead.backends.cuda.cublas import Cublas
from tests.backends.cuda.cudnn.test_plans import plan_attention
from tests.backends.cuda.test_nvrtc import compile_and_check, recorded_launches
from tests.commands import run_grouphead


@pytest.fixture(scope="module")
def step(tmp_path_factory):
    """The kernels, products and attention of a step. Later blocks would repeat the second's."""
    workload = gpt(depth=2)
    job = workload.write(tmp_path_factory.mktemp("job"), 16, precision="bfloat16")
    products, bind = [], Cublas.bind_product

    def note_product(cublas, out, a, b, *others, **options):
        products.append((out, a, b))
        return bind(cublas, out, a, b, *others, **options)

    with recorded_launches() as kernels, pytest.MonkeyPatch.context() as patch:
        patch.setattr(Cublas, "bind_product", note_product)
        solver = grouphead.Solver(job, device="cuda", keep=())
        solver.step()
        matrices = [[(x.buffer.itemsize, x.buffer.data.ptr, *x[1:5]) for x in p] for p in products]
        return kernels, matrices, [*solver._replica.backend._gpu.cudnn.attention_plans]


@pytest.mark.nvidia
def test_the_real_cudnn_plans_both_passes_of_its_attention(step):
    workspaces = plan_attention(step[2])
    assert len(workspaces) == 2
    assert all(each is not None and each < 256 << 20 for each in workspaces)


@pytest.mark.nvidia
def test_its_kernels_spill_nothing_and_move_16_bytes_at_once(step):
    kernels = step[0]
    compiled = compile_and_check(kernels, "sm_90")
    wide = set()
    for source, name in kernels:
        ptx = compiled[source][0].partition(f".entry {name}(")[2].partition(".entry")[0]
        if name in ("row_loop", "gather", "add_runs") or "#define WIDTH 8\n" in source:
            assert name == "add_columns" or re.search(r"(ld|st)\.global[.\w]*\.v4\.", ptx), source
            wide.add(name)
    assert wide >= {"row_loop", "map", "fused_loop", "gather", "add_runs"}


@pytest.mark.slow
def test_its_products_meet_cublas_conditions_for_the_fastest_kernels(step):
    """Those under "Tensor Core Usage" in its manual: all is in multiples of 16 bytes."""
    odd = []
    for out, *operands in step[1]:
        assert [size for size, *_ in operands] == [2, 2]
        for size, address, rows, columns, transposed, pitch in (out, *operands):
            assert address % 16 == pitch * size % 16 == 0
            if (rows if transposed else columns) * size % 16:
                odd.append(out[2:4])
    # Only the gradient of the last half per cent of the words has an odd length.
    assert odd == [(257, 768)]


@pytest.mark.slow
def test_a_step_moves_little_more_than_it_must(emulator):
    counts = count(WORKLOADS["gpt2"], 16, "bfloat16")
    assert counts.allocations == counts.synchronizations == 0
    assert counts.graph_launches <= counts.buckets + 2
    assert counts.least_bytes < counts.bytes_moved <= 1.05 * counts.least_bytes
    assert counts.launches <= 380
    assert counts.bytes_moved + counts.library_bytes <= 52e9
    assert counts.bytes_held <= 11 * 2**30


@pytest.mark.slow
def test_a_small_one_learns_on_two_gpus_as_in_float32(two_gpus, tmp_path):
    """The text repeats 50 words, from the end of the vocabulary where its padding starts."""
    words = (np.arange(4).reshape(4, 1) * 11 + np.arange(129) * 7) % 50 + 977
    np.savez(tmp_path / "text.npz", data=words[:, :-1], label=words[:, 1:])
    job = small_gpt(dropout=0.1).write(
        tmp_path,
        4,
        shard_size=2,
        data={"train": {"format": "npz", "path": "text.npz"}},
        solver={"base_lr": 1e-3, "max_iter": 6, "display": 1},
    )
    flags = ["--gpus", two_gpus.gpus, "--out", tmp_path / "out", "--set", "precision=bfloat16"]
    done = run_grouphead("run", job, *flags, env=two_gpus.env)
    assert done.returncode == 0, done.stderr
    assert "slower" not in done.stderr
    rows = map(json.loads, (tmp_path / "out" / "metrics.jsonl").read_text().splitlines())
    losses = [row["loss"] for row in rows if row["phase"] == "train"]
    on_a_cpu = grouphead.Solver(job, device="cpu", keep=())
    assert losses == pytest.approx([on_a_cpu.step()["loss"] for _ in range(6)], rel=0.005)
    assert losses[-1] < 0.7 * losses[0]
