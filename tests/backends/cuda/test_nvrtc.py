"""Every kernel, through the real NVRTC. The emulator only notes what the back end launches."""

import functools
import itertools
import re
from contextlib import contextmanager
from importlib import resources

import numpy as np
import pytest

import grouphead
from benchmarks.workloads import WORKLOADS
from grouphead.backends.selection import open_backend
from grouphead.comm.nccl import NcclCommunicator, new_unique_id
from grouphead.data.batches import OnePass, Turn
from grouphead.ir.expressions import Function
from tests import recorded
from tests.backends.cases import CASES
from tests.backends.cuda.cases import GPU_CASES
from tests.backends.harness import Trial
from tests.data import test_mixing
from tests.data.files import encoded, lmdb_layer, pixels
from tests.data.test_gpu_decoding import listed
from tests.data.test_reading_ahead import loading
from tests.emulator import installation
from tests.nets import layer
from tests.training.jobs import write_job

pytestmark = pytest.mark.nvidia

_SCALARS = {np.float32: "f32", np.int32: "u32", np.uint32: "u32", np.uint64: "u64"}
_PARAMETER = re.compile(r"\.param (?:\.align \d+ )?\.([buf]\d+)[^,]*?_param_\d+(?:\[(\d+)\])?")


def ptx_type(argument):
    """How the PTX must declare what CuPy passes for this argument."""
    if hasattr(argument, "__cuda_array_interface__"):
        return "u64", ""
    if isinstance(argument, np.ndarray):
        assert argument.size == 1
        return "b8", str(argument.nbytes)
    return _SCALARS[type(argument)], ""


@contextmanager
def recorded_launches():
    """For each source and kernel name, the types of the arguments that it is given meanwhile."""
    seen = {}

    def note(kernel, _grid, _block, arguments):
        seen.setdefault((kernel.code, kernel.name), set()).add(tuple(map(ptx_type, arguments)))

    with installation.installed() as machine, pytest.MonkeyPatch.context() as patch:
        machine.dry, machine.card_bytes = True, 80 << 30
        patch.setattr(open_backend("cuda").xp.RawKernel, "__call__", note)
        yield seen


@pytest.fixture(scope="module", params=["float32", "bfloat16"])
def resnet_launches(request, tmp_path_factory):
    job = WORKLOADS["resnet50"].write(tmp_path_factory.mktemp("job"), 2, precision=request.param)
    with recorded_launches() as seen:
        grouphead.Solver(job, device="cuda", keep=()).step()
    return seen


@pytest.fixture(scope="module")
def launches(tmp_path_factory):
    """Those of the conformance cases and of Caffe's nets."""
    with recorded_launches() as seen:
        backend = open_backend("cuda")
        for case in (*CASES, *GPU_CASES):
            trial = Trial(backend, case)
            trial.run(trial.inputs(seed=0))
        for file in sorted(recorded.CASES.glob("backward/*/net.prototxt")):
            for phase, keep in itertools.product(("train", "test"), ("all", ())):
                net = grouphead.Net(file, device="cuda", phase=phase, keep=keep)
                net.forward()
                net.backward()
        data = lmdb_layer(tmp_path_factory.mktemp("data"))
        first = layer("conv", "Convolution", bottom="data", num_output=8, kernel_size=1)
        grouphead.Net([data, first], device="cuda", precision="bfloat16").forward()
        jpegs = [encoded(pixels(8, 8, 3), "JPEG")]
        source = listed(tmp_path_factory.mktemp("jpegs"), jpegs, threads=0)
        loading(OnePass(source, 0, 1), backend)([Turn(0, 0, 1)])
    return seen


@functools.cache
def compile_for(architecture, source):
    """The PTX and the assembler's report, with the options that CuPy gives a RawKernel."""
    from cupy._core.core import assemble_cupy_compiler_options
    from cupy.cuda import nvrtc

    options = (
        *assemble_cupy_compiler_options(()),
        "-ftz=true",
        f"-arch={architecture}",
        "--device-as-default-execution-space",
        "--ptxas-options=-v",
    )
    program = nvrtc.createProgram(source, "kernel.cu", [], [])
    try:
        nvrtc.compileProgram(program, options)
        assert nvrtc.getCUBIN(program)
        return nvrtc.getPTX(program).decode(), nvrtc.getProgramLog(program)
    except nvrtc.NVRTCError:
        pytest.fail(nvrtc.getProgramLog(program))
    finally:
        nvrtc.destroyProgram(program)


def test_launches_cover_every_kernel_and_function(launches):
    files = (resources.files("grouphead.backends.cuda") / "kernels").iterdir()
    written = {name for file in files for name in re.findall(r"KERNEL (\w+)\(", file.read_text())}
    assert {name for _, name in launches} == written
    called = {name for source, _ in launches for name in re.findall(r"function::(\w+)", source)}
    assert called == {function.name.lower() for function in Function}


def compile_and_check(launches, architecture):
    compiled = {source: compile_for(architecture, source) for source in {s for s, _ in launches}}
    for (source, name), passed in launches.items():
        ptx, report = compiled[source]
        [parameters] = re.findall(rf"\.entry {name}\((.*?)\)", ptx, re.DOTALL)
        assert passed == {tuple(_PARAMETER.findall(parameters))}, name
        assert "warning" not in report, report
        # Local memory would mean that a loop was not unrolled, or that registers ran out.
        # CUDA's own sine and cosine keep a small table there, for arguments over 100,000.
        tables = {"32"} if re.search(r"function::(sin|cos)\b", source) else set()
        assert set(re.findall(r"(\d+) bytes spill", report)) == {"0"}, report
        assert re.findall(r"(\d+) bytes stack frame", report), report
        assert set(re.findall(r"(\d+) bytes stack frame", report)) <= {"0", *tables}, report
    return compiled


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_mixing_and_its_loss_compile_cleanly(tmp_path, precision):
    layers = [*test_mixing.WEIGHED, layer("hits", "Accuracy", bottom=["scores", "label"])]
    job = test_mixing.job(tmp_path, test_mixing.EVERYTHING, layers, precision=precision)
    with recorded_launches() as seen:
        grouphead.Solver(job, device="cuda", keep=()).step()
    compile_and_check(seen, "sm_90")


def test_the_conversions_around_an_all_reduce_in_bfloat16_compile_cleanly():
    with recorded_launches() as seen:
        backend = open_backend("cuda")
        group = NcclCommunicator(backend, 0, 1, new_unique_id())
        with backend.activate():
            group.all_reduce_bfloat16(backend.allocate(1 << 20))
            group.close()
    assert len(seen) == 2
    compile_and_check(seen, "sm_75")
    narrowing = [
        ptx for ptx, _ in compile_and_check(seen, "sm_90").values() if "cvt.rn.bf16" in ptx
    ]
    assert len(narrowing) == 1


@pytest.mark.parametrize("quarter", range(4))
def test_kernels_compile_cleanly_and_take_what_is_passed(launches, quarter):
    sources = set(sorted({source for source, _ in launches})[quarter::4])
    compile_and_check({key: launches[key] for key in launches if key[0] in sources}, "sm_90")


@pytest.mark.parametrize("architecture", ["sm_75", "sm_80"])
def test_each_kernels_longest_source_compiles_for_older_cards(launches, architecture):
    """In each type: before sm_80 there is no instruction for bfloat16, and other code serves."""
    longest = {
        (name, bool(re.search("#define .*bfloat16", source))): (source, name)
        for source, name in sorted(launches, key=lambda key: (len(key[0]), key))
    }
    compile_and_check({key: launches[key] for key in longest.values()}, architecture)


def test_resnets_kernels_move_16_bytes_at_once_and_fit_two_blocks(resnet_launches):
    wide = 0
    for source, (ptx, report) in compile_and_check(resnet_launches, "sm_90").items():
        assert max(map(int, re.findall(r"Used (\d+) registers", report))) <= 128, source
        if "KERNEL fused_loop" in source and re.search(r"#define WIDTH [48]\n", source):
            wide += 1
            for access, macro in (("ld", "load<WIDTH>"), ("st", r"store\(out")):
                tensors = len(re.findall(macro, source))
                assert len(re.findall(rf"{access}\.global\.v4\.[buf]32", ptx)) >= tensors, source
    assert wide >= 10


@pytest.mark.parametrize("kind", ["LARS", "LAMB"])
def test_layerwise_updates_and_the_average_compile_cleanly(tmp_path, kind):
    job = write_job(tmp_path, solver={"type": kind, "weight_decay": 0.1, "ema": 0.9})
    with recorded_launches() as seen:
        grouphead.Solver(job, device="cuda", keep=()).step()
    assert compile_and_check(seen, "sm_90")
