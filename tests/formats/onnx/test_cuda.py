"""Imported models on the CUDA back end: the real compiler, and bfloat16."""

import numpy as np
import onnx
import pytest

import grouphead
from tests.backends.cuda.test_nvrtc import compile_and_check, recorded_launches
from tests.formats.onnx.test_pytorch_models import recorded, write_job
from tests.formats.onnx.test_reading import model_of, normal, whole

_RARER = """(float[N, 4, 6, 6] x) => (float[N, 4, 12, 3] y) {
    filters = Tanh(w)
    a = Conv <pads = [1, 1, 1, 1]> (x, filters, bias)
    b = Resize <mode = "cubic"> (a, , scales)
    c = AveragePool <kernel_shape = [1, 2], dilations = [1, 3]> (b)
    d = CumSum(c, last)  e = Mish(d)  f = Trilu(e)  g = LogSoftmax <axis = 1> (f)
    place = ArgMax <axis = 3> (g)  third = Mod(place, three)
    top = GatherElements <axis = 3> (g, third)
    y = Sub(g, top)
}"""


@pytest.mark.nvidia
def test_the_real_compiler_takes_their_kernels(tmp_path):
    stored = {"w": normal(4, 4, 3, 3), "bias": normal(4), "scales": np.float32([1, 1, 2, 1])}
    model = model_of(_RARER, 19, last=np.array(3), three=whole(3), **stored)
    onnx.save(model, tmp_path / "rarer.onnx")
    with recorded_launches() as launches:
        for name in ("convolutional", "language"):
            job = write_job(tmp_path, name, "dynamo-dynamic")
            job = grouphead.load_job(job, "precision=bfloat16")
            grouphead.Solver(job, device="cuda", keep=()).step()
        options = {"precision": "bfloat16", "keep": (), "force_backward": True}
        net = grouphead.Net(tmp_path / "rarer.onnx", device="cuda", **options)
        net.backward(scores=net.forward(data=normal(2, 4, 6, 6))["scores"])
    assert len(compile_and_check(launches, "sm_90")) > 20


@pytest.mark.slow
def test_three_steps_in_bfloat16_are_near_pytorchs(cuda_device, tmp_path):
    job = grouphead.load_job(
        write_job(tmp_path, "language", "script-dynamic"), "precision=bfloat16"
    )
    solver = grouphead.Solver(job, device=cuda_device, keep=())
    losses = [solver.step()["loss"] for _ in range(3)]
    assert losses == pytest.approx(recorded("language")["losses"].tolist(), rel=0.005)
