"""The layer that examines its worker. It notes each result at once, since the next may crash."""

import json
import os
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path

import numpy as np

from grouphead.backends.base import Array
from grouphead.comm import joined, libfabric
from grouphead.diagnostics import network
from grouphead.errors import DeviceError, GroupheadError
from grouphead.runtime.blob import Blob, slot_of
from grouphead.runtime.net import Net
from grouphead.runtime.python.layer import Layer

_TOLERANCE = 1e-4
"""Float32 keeps within this, and TF32 does not."""

_IMAGES = (4, 16, 12, 12)
_NET: list[dict[str, object]] = [
    {"name": "data", "type": "Input", "shape": list(_IMAGES)},
    {"name": "conv", "type": "Convolution", "num_output": 16, "kernel_size": 3, "pad": 1},
    {"name": "tanh", "type": "TanH"},
    {"name": "scores", "type": "InnerProduct", "num_output": 10},
]

_Finding = tuple[str, dict[str, object]]
"""A message, and the figures in it."""


class Probe(Layer):
    """`param_str` is the folder for the results. Libraries are examined before the workers join."""

    def setup(self, bottom: list[Blob], top: list[Blob]) -> None:
        top[0].reshape(1)
        self._backend = slot_of(top[0]).data.backend
        libraries = {"CuPy": _cupy, "cuDNN": _cudnn, "NCCL": _nccl}
        for name, examine in (libraries if self.device.is_gpu else {"oneDNN": _onednn}).items():
            self._note(name, examine)
        self._note("convolution", lambda: _convolution(self.device))

    def forward(self, bottom: list[Blob], top: list[Blob]) -> None:
        if (group := joined.group) is None:
            return
        if not self.device.is_gpu:
            from mpi4py import MPI

            self._note("MPI", lambda: " ".join(MPI.Get_library_version().splitlines()[0].split()))
        self._note("all-reduce", lambda: self._rate(group))
        # Only now, since NCCL makes more connections for a large buffer.
        self._note("transport", lambda: self._transports(group))

    def _note(self, check: str, examine: Callable[[], str | _Finding]) -> None:
        try:
            passed, found = True, examine()
        except GroupheadError as error:
            passed, found = False, str(error)
        message, details = (found, {}) if isinstance(found, str) else found
        gpu = os.environ["CUDA_VISIBLE_DEVICES"] if self.device.is_gpu else None
        with Path(self.param_str, f"{os.getpid()}.jsonl").open("a") as stream:
            stream.write(json.dumps([check, gpu, passed, message, details]) + "\n")

    def _rate(self, group: joined.Group) -> _Finding:
        rate = network.measure(self._backend, group.communicator)
        return str(rate), asdict(rate) | {
            "algorithm_bytes_per_second": rate.algorithm_bandwidth,
            "bus_bytes_per_second": rate.bus_bandwidth,
        }

    def _transports(self, group: joined.Group) -> _Finding:
        names = network.all_transports(self._backend, group)
        details: dict[str, object] = {"transports": names}
        if not names:
            return "NCCL's log does not say; unset NCCL_DEBUG and NCCL_DEBUG_FILE", details
        if self.device.is_gpu:
            return ", ".join(names), details
        details["between_hosts"] = libfabric.network()
        return f"{', '.join(names)}; between hosts it would be {libfabric.network()}", details


def _convolution(device: str) -> str:
    rng = np.random.default_rng(0)
    images, diffs = rng.normal(size=_IMAGES), rng.normal(size=(_IMAGES[0], 10))

    def results(name: str) -> list[Array]:
        net = Net(_NET, device=name, force_backward=True)
        scores = net.forward(data=images)["scores"]
        return [scores, net.backward(scores=diffs)["data"], net.params["conv"][0].diff.copy()]

    pairs = zip(results(device), results("reference"), strict=True)
    error = np.max([np.abs(got - want).max() / np.abs(want).max() for got, want in pairs])
    if not error <= _TOLERANCE:
        raise DeviceError(
            f"it is {error:.1e} away from NumPy's, which is more than rounding; reinstall "
            "Grouphead in a new environment, and if that does not help, suspect the hardware"
        )
    return f"forward and backward are within {error:.0e} of NumPy's"


def _onednn() -> str:
    from grouphead.backends.cpu import library

    version = library.load().dnnl_version().contents
    return f"{version.major}.{version.minor}.{version.patch}"


def _cupy() -> str:
    from grouphead.backends.cuda.libraries import load_for_device

    cupy = load_for_device(0).cupy
    built, offered = cupy.cuda.driver.get_build_version(), cupy.cuda.runtime.driverGetVersion()
    return (
        f"{cupy.__version__} for CUDA {built // 1000}, on a driver for CUDA "
        f"{offered // 1000}.{offered % 1000 // 10}"
    )


def _cudnn() -> str:
    from grouphead.backends.cuda.libraries import load_for_device

    cudnn = load_for_device(0).cudnn
    return f"{_dotted(cudnn.backend_version())}, with Frontend {cudnn.__version__}"


def _nccl() -> str:
    from grouphead.backends.cuda.libraries import load_nccl

    return _dotted(load_nccl().get_version())


def _dotted(code: int) -> str:
    return f"{code // 10_000}.{code // 100 % 100}.{code % 100}"
