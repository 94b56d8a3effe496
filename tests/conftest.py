"""The devices that tests run on. docs/gpu-testing.md says what each one shows."""

import functools
import importlib.util
import os
import signal
import sys
import tempfile

import pytest

from grouphead.backends.cuda import device_count
from grouphead.backends.selection import open_backend
from tests.emulator import installation

_CUDA_KINDS = ["emulated", pytest.param("gpu", marks=pytest.mark.gpu)]

_real_gpu_count = functools.cache(device_count)


def pytest_addoption(parser):
    parser.addoption(
        "--require-gpu", action="store_true", help="fail, not skip, GPU tests where there is no GPU"
    )


def pytest_configure(config):
    """The run's processes share a cache of their own, and leave the user's alone."""
    # Services list their folders there for each other.
    state = tempfile.TemporaryDirectory(prefix="grouphead-state-", ignore_cleanup_errors=True)
    config.add_cleanup(state.cleanup)
    os.environ["XDG_STATE_HOME"] = state.name
    if not hasattr(config, "workerinput"):
        folder = tempfile.TemporaryDirectory(prefix="grouphead-cache-", ignore_cleanup_errors=True)
        config.add_cleanup(folder.cleanup)
        os.environ["GROUPHEAD_CACHE_DIR"] = folder.name


def pytest_runtest_teardown():
    """A net must not outlive the emulated GPU that it was built on."""
    if cache := sys.modules.get("grouphead.deployment.net_cache"):
        cache.clear_predict_cache()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not _real_gpu_count():
        reason = "needs a GPU, its driver and one of the extras cuda12 and cuda13"
        if item.config.getoption("--require-gpu"):
            pytest.fail(reason, pytrace=False)
        pytest.skip(reason)
    if item.get_closest_marker("nvidia") and importlib.util.find_spec("cupy") is None:
        pytest.skip("needs one of the extras cuda12 and cuda13")


@pytest.fixture(params=["reference", "cpu", *_CUDA_KINDS])
def device(request):
    """The name of a device of each kind."""
    return _device_name(request)


@pytest.fixture(params=_CUDA_KINDS)
def cuda_device(request):
    """The name of an emulated GPU, then of a real one."""
    return _device_name(request)


@pytest.fixture
def backend(device):
    return open_backend(device)


@pytest.fixture
def emulator():
    """Two emulated GPUs in this process: `import cupy` gives the stand-in.

    The value's `copies` counts the transfers "to_device" and "to_host".
    """
    _require_emulator()
    with installation.installed() as machine:
        yield machine


@pytest.fixture
def emulated_gpus(tmp_path_factory):
    """Makes a machine with any number of emulated GPUs, for child processes."""
    _require_emulator()
    return lambda count: installation.for_children(count, tmp_path_factory.mktemp("gpus"))


@pytest.fixture(params=_CUDA_KINDS)
def two_gpus(request):
    """Two GPUs for child processes. A single real card serves twice."""
    if request.param == "emulated":
        return request.getfixturevalue("emulated_gpus")(2)
    gpus = "0,1" if _real_gpu_count() > 1 else "0,0"
    return installation.Gpus(installation.child_environment(), gpus)


def _device_name(request):
    if request.param == "emulated":
        request.getfixturevalue("emulator")
        # Not the first, so that work which strays to the default device fails.
        return "cuda:1"
    return "cuda:0" if request.param == "gpu" else request.param


def _require_emulator():
    if obstacle := installation.obstacle():
        pytest.skip(obstacle)


@pytest.fixture(autouse=True, scope="session")
def _children_hear_ctrl_c():
    """A shell's background job ignores SIGINT, and so would every process that a test starts."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
