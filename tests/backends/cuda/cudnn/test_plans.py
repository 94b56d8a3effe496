"""The back end's own planning code, run on the real cuDNN against the profile of an H100."""

import ctypes
import functools
import json
import math
import multiprocessing
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from types import SimpleNamespace

import pytest

import grouphead
from benchmarks.workloads import WORKLOADS, Workload
from grouphead.backends.cuda import libraries
from grouphead.backends.cuda.cublas import Cublas
from grouphead.backends.cuda.cudnn import plans as cudnn_plans
from grouphead.backends.cuda.cudnn import tuning as cudnn_tuning
from grouphead.backends.cuda.cudnn.plan_cache import PlanCache
from grouphead.backends.cuda.cudnn.plans import ConvProblem, build_plans
from grouphead.backends.selection import open_backend
from grouphead.ir.ops import ConvGeometry
from grouphead.training.memory_use import require_room
from grouphead.training.replica import Replica
from tests.backends.cases import CASES
from tests.backends.cuda.cases import GPU_CASES
from tests.backends.harness import Trial
from tests.emulator import installation
from tests.emulator.building import build
from tests.emulator.convolution import output_shape
from tests.nets import layer

pytestmark = pytest.mark.nvidia

# cuDNN does not document this format, and a missing key fails. The last three are for 9.29.
H100 = """{
    "deviceVer": 900, "driverVer": 13000, "cudaDeviceId": 0, "totalGlobalMem": 85029158912,
    "maxGridSize": [2147483647, 65535, 65535], "maxBlockSize": [1024, 1024, 64],
    "regsPerBlock": 65536, "multiProcessorCount": 132, "warpSize": 32,
    "maxSharedMemoryPerBlock": 49152, "maxSharedMemoryPerBlockOptin": 232448,
    "reservedSharedMemoryPerBlock": 1024, "maxRegistersPerSM": 65536, "maxCtasPerSM": 32,
    "maxThreadsPerBlock": 1024, "maxThreadsPerSM": 2048, "pciDeviceId": 9008, "isTccDriver": 0,
    "supportCoopLaunch": 1, "smClockRateKHz": 1980000, "memClockRateKHz": 2619000,
    "l2CacheSize": 52428800, "deviceName": "NVIDIA H100 80GB HBM3",
    "smCountOrigin": 0, "oversizedSharedMemoryPerBlock": 0, "memoryBusWidth": 5120
}"""

# Input, weights, stride and pad, at the sizes that people train with.
REAL_LAYERS = {
    "lenet": ((64, 20, 12, 12), (50, 20, 5, 5), 1, 0),
    "alexnet-groups": ((256, 96, 27, 27), (256, 48, 5, 5), 1, 2),
    "vgg": ((64, 64, 224, 224), (64, 64, 3, 3), 1, 1),
    "resnet-stem": ((256, 3, 224, 224), (64, 3, 7, 7), 2, 3),
    "resnet-shortcut": ((256, 256, 56, 56), (512, 256, 1, 1), 2, 0),
    "mobilenet-depthwise": ((128, 144, 56, 56), (144, 1, 3, 3), 2, 1),
    "c3d": ((16, 64, 16, 56, 56), (128, 64, 3, 3, 3), 1, 1),
}
SMALL = ConvProblem(
    "fprop",
    ConvGeometry((1, 1), (0, 0), (1, 1), 1),
    ((2, 3, 8, 8), (4, 3, 3, 3), (2, 4, 6, 6)),
    False,
)


def load_for_the_profile():
    """The real Frontend, whose graphs take the profile in place of a handle."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(libraries, "_check_driver", lambda _cupy: None)
        patch.setattr(libraries, "_check_card", lambda _cupy, _index: None)
        cudnn = libraries.load_for_device(0).cudnn
    card = cudnn.create_device_properties(H100)
    pygraph = functools.partial(cudnn.pygraph, device_property=card)
    return SimpleNamespace(**vars(cudnn) | {"pygraph": pygraph})


# cuDNN compiles attention's kernels with NVRTC, and then hands them to the driver. This one takes
# them, and does nothing.
_MADE = ("LibraryLoadData", "LibraryGetKernel")
_DRIVER = "".join(
    f'extern "C" int cu{name}(void** made) {{ {"*made = made;" * (name in _MADE)} return 0; }}\n'
    for name in """
        GetErrorName GetErrorString CtxGetCurrent CtxGetLimit CtxPopCurrent CtxPushCurrent
        StreamGetCtx DriverGetVersion LinkCreate LinkAddData LinkComplete LinkDestroy LaunchKernel
        LaunchKernelEx LaunchCooperativeKernel DeviceGetCount DeviceGet LibraryLoadData
        LibraryLoadFromFile LibraryGetKernel LibraryUnload KernelSetAttribute KernelGetAttribute
        OccupancyMaxPotentialClusterSize
    """.split()  # noqa: SIM905
)


def plan_attention(problems):
    """Each problem's bytes of workspace, or None. A library stays loaded, so this takes a child."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as child:
        return child.submit(_plan_attention, problems).result()


def _plan_attention(problems):
    cudnn = load_for_the_profile()
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        ctypes.CDLL(build(_DRIVER, ["-Wl,-soname,libcuda.so.1"]))
    plans = [cudnn_plans.build_attention_plan(cudnn, 0, 90, each) for each in problems]
    return [plan and plan.workspace_bytes for plan in plans]


@pytest.fixture(scope="module")
def cudnn():
    return load_for_the_profile()


def build_plan(cudnn, problem):
    return next(build_plans(cudnn, 0, 90, problem), None)


def check(cudnn, problem):
    plan = build_plan(cudnn, problem)
    assert (plan is None) == (len(problem.geometry.stride) > 3), problem
    if plan:
        assert len(set(plan.uids) - {0}) == 3 + problem.bias
        plans = build_plans(cudnn, 0, 90, problem)
        assert any(each.workspace_bytes <= 512 << 20 for each in plans)


def test_every_conformance_convolution_is_planned(cudnn, monkeypatch):
    problems = set()
    monkeypatch.setattr(
        cudnn_plans, "build_plans", lambda *given: problems.add(given[3]) or iter(())
    )
    with installation.installed():
        backend = open_backend("cuda")
        for case in (*CASES, *GPU_CASES):
            if case.name.startswith("Conv"):
                Trial(backend, case)
    assert {problem.kind for problem in problems} == {"fprop", "dgrad", "wgrad"}
    assert {problem.precision for problem in problems} == {"float32", "bfloat16"}
    for problem in problems:
        if not (problem.bias or problem.relu):
            check(cudnn, problem)
        # The others must be planned or passed over, and never refused as wrong.
        build_plan(cudnn, problem)


@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize(
    ("precision", "channels_last"),
    [("float32", False), ("float32", True), ("tf32", True), ("bfloat16", True)],
)
@pytest.mark.parametrize("name", REAL_LAYERS)
def test_real_layers_are_planned_within_the_least_workspace(
    cudnn, name, precision, channels_last, deterministic
):
    x, weights, stride, pad = REAL_LAYERS[name]
    axes = len(x) - 2
    geometry = ConvGeometry((stride,) * axes, (pad,) * axes, (1,) * axes, x[1] // weights[1])
    y = output_shape(x, weights, geometry.pad, geometry.stride, geometry.dilation)
    passes = {"fprop": (x, weights, y), "dgrad": (y, weights, x), "wgrad": (x, y, weights)}
    for kind, shapes in passes.items():
        problem = ConvProblem(kind, geometry, shapes, channels_last, precision, deterministic)
        check(cudnn, problem)
        if kind == "fprop" and geometry.groups == 1:
            check(cudnn, replace(problem, bias=True))
            check(cudnn, replace(problem, bias=True, relu=True))


def alexnet():
    def convolution(n, outputs, kernel, **options):
        yield layer(f"conv{n}", "Convolution", num_output=outputs, kernel_size=kernel, **options)
        yield layer(f"relu{n}", "ReLU")
        if n < 3:
            yield layer(f"norm{n}", "LRN")
        if n not in (3, 4):
            yield layer(f"pool{n}", "Pooling", pool="MAX", kernel_size=3, stride=2)

    layers = [
        *convolution(1, 96, 11, stride=4, bottom="data"),
        *convolution(2, 256, 5, pad=2, group=2),
        *convolution(3, 384, 3, pad=1),
        *convolution(4, 384, 3, pad=1, group=2),
        *convolution(5, 256, 3, pad=1, group=2),
        layer("scores", "InnerProduct", num_output=10),
        layer("loss", "SoftmaxWithLoss", bottom=["scores", "label"]),
    ]
    return Workload({"layers": layers}, (3, 227, 227), 10, (1, 1), (1, 1))


def requests_of(workload, folder, **settings):
    """The problems that a job makes on a card of the H100's size, each with its limit."""
    requests = []
    job = grouphead.load_job(workload.write(folder, 1, **settings))
    with installation.installed() as machine, pytest.MonkeyPatch.context() as patch:
        machine.dry, machine.card_bytes = True, json.loads(H100)["totalGlobalMem"]
        choose = cudnn_tuning.Tuner.choose
        patch.setattr(
            cudnn_tuning.Tuner, "choose", lambda *given: requests.append(given[1]) or choose(*given)
        )
        backend = open_backend("cuda")
        with backend.activate():
            replica = Replica(job, backend)
            require_room(replica)
            replica.net.reshape()
    return requests


@pytest.fixture
def choose(cudnn, monkeypatch, tmp_path):
    """The back end's choice among the real plans. Only a card could time them."""
    monkeypatch.setenv("GROUPHEAD_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(cudnn_tuning, "_MOST_TIMED", 0)
    tuner = cudnn_tuning.Tuner(SimpleNamespace(name="cuda:0"), PlanCache())
    build = functools.partial(build_plans, cudnn, 0, 90)
    return lambda request, **changes: tuner.choose(replace(request, build=build, **changes))


# ResNet-50 has 23 shapes of convolution, and a first layer passes no gradient down.
@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize(
    ("net", "precision", "batch", "passes"),
    [
        ("resnet50", "tf32", 256, 68),
        ("resnet50", "bfloat16", 256, 68),
        ("resnet50", "bfloat16", 768, 68),
        ("alexnet", "tf32", 1024, 14),
        ("alexnet", "bfloat16", 1024, 14),
    ],
)
def test_every_pass_of_a_real_job_is_on_tensor_cores(
    choose, tmp_path, monkeypatch, caplog, net, precision, batch, passes, deterministic
):
    products, bind = set(), Cublas.bind_product

    def note_product(cublas, out, a, b, accumulate, *, tf32, count):
        """A 1 x 1 convolution's backward pass that adds to a gradient has a row for each pixel."""
        if accumulate and out.rows > batch and not a.transposed:
            widths = {a.buffer.itemsize, b.buffer.itemsize}
            assert widths == {2} if precision == "bfloat16" else tf32
            side = math.isqrt(out.rows // batch)
            products.add(((batch, a.columns, side, side), (a.columns, out.columns, 1, 1)))
        return bind(cublas, out, a, b, accumulate, tf32=tf32, count=count)

    monkeypatch.setattr(Cublas, "bind_product", note_product)
    settings = {"batch_size": batch, "precision": precision, "deterministic": deterministic}
    requests = requests_of(WORKLOADS.get(net) or alexnet(), tmp_path, **settings)
    plans = [choose(request) for request in requests]
    only_products = products - {
        plan.problem.shapes[:2] for plan in plans if plan.problem.kind == "dgrad"
    }
    # The first convolution of each of ResNet's last three stages has a shape that no other shares.
    sizes = ((128, 56), (256, 28), (512, 14))
    firsts = {((batch, n, side, side), (n, 2 * n, 1, 1)) for n, side in sizes}
    assert only_products == (firsts if net == "resnet50" else set())
    assert len(plans) + len(only_products) == passes
    assert {(plan.problem.precision, plan.problem.shapes[0][0]) for plan in plans} == {
        (precision, batch)
    }
    assert [plan.problem for plan in plans if not plan.tensor_cores] == []
    assert not caplog.messages
    if precision == "bfloat16":
        # Unpadded, the first layer's two passes would each copy the images into the workspace.
        first = [plan for plan in plans if plan.problem.shapes[0][1] <= 8]
        assert [plan.workspace_bytes < 64 << 20 for plan in first] == [True, True]


def test_a_low_limit_takes_the_stem_off_tensor_cores_and_says_so(choose, tmp_path, caplog):
    requests = requests_of(WORKLOADS["resnet50"], tmp_path, batch_size=256, precision="tf32")
    [stem] = (each for each in requests if each.problem.shapes[2] == (64, 3, 7, 7))
    assert not choose(stem, limit=512 << 20).tensor_cores
    [message] = caplog.messages
    assert "runs without tensor cores" in message
    assert "workspace of 933 MiB" in message


def test_plans_have_names_by_which_they_are_found_again(cudnn):
    problem = replace(SMALL, channels_last=True, precision="bfloat16")
    names = [plan.name for plan in build_plans(cudnn, 0, 90, problem)]
    assert len(set(names)) == len(names) > 5
    for name in (names[0], names[-1]):
        assert [plan.name for plan in build_plans(cudnn, 0, 90, problem, name)] == [name]


def test_float32_and_determinism_rule_out_engines(cudnn):
    def names(**settings):
        problem = ConvProblem("wgrad", SMALL.geometry, (x, y, weights), True, **settings)
        return {plan.name for plan in build_plans(cudnn, 0, 90, problem)}

    x, weights, y = (32, 64, 16, 16), (64, 64, 3, 3), (32, 64, 14, 14)
    assert set() < names(deterministic=True) < names() < names(precision="tf32")
    tf32 = build_plans(
        cudnn, 0, 90, ConvProblem("wgrad", SMALL.geometry, (x, y, weights), True, "tf32")
    )
    assert {plan.name for plan in tf32 if not plan.tensor_cores} == names()


def test_a_wrong_shape_is_refused_and_not_taken_for_a_missing_plan(cudnn):
    problem = replace(SMALL, shapes=(*SMALL.shapes[:2], (2, 4, 7, 7)))
    with pytest.raises(RuntimeError, match="BAD_PARAM"):
        build_plan(cudnn, problem)


def test_another_toolkit_on_the_library_path_is_not_used(tmp_path):
    """Machines with GPUs tend to have one, and its versions are seldom those of the wheels."""
    if obstacle := installation.obstacle():
        pytest.skip(obstacle)
    parts = ("graph", "heuristic", "engines_precompiled", "engines_runtime_compiled", "ops", "cnn")
    for name in ("cudart.so.12", "cudart.so.13", *(f"cudnn_{part}.so.9" for part in parts)):
        old = 'extern "C" long cudnnGetVersion() { return 90100; }'
        (tmp_path / f"lib{name}").symlink_to(build(old, [f"-Wl,-soname,lib{name}"]))
    program = f"""
from {__name__} import SMALL, build_plan, load_for_the_profile
assert build_plan(load_for_the_profile(), SMALL)
print(open("/proc/self/maps").read())
"""
    env = installation.child_environment() | {"LD_LIBRARY_PATH": str(tmp_path)}
    mapped = subprocess.check_output([sys.executable, "-c", program], env=env, text=True)
    assert "libcudnn_graph" in mapped
    assert not any(str(decoy.resolve()) in mapped for decoy in tmp_path.iterdir())
