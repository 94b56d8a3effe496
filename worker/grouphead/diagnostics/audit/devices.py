"""Whether a layer gives on a GPU what it gives on the CPU."""

from dataclasses import replace

import numpy as np

from grouphead.backends.base import Backend
from grouphead.backends.selection import open_backend
from grouphead.diagnostics.audit.recording import PASSED, Outcome, RecordedLayer, first_difference
from grouphead.diagnostics.differences import off_initial_values
from grouphead.diagnostics.harness import Harness, LayerInputs
from grouphead.runtime.python.layer import Layer

_TOLERANCE = 1e-3
"""Kernels sum in another order, and often one term at a time."""


def check_devices(recorded: RecordedLayer, backend: Backend) -> Outcome:
    if not backend.device.is_gpu:
        return "skipped", "the job is being checked on the CPU"
    gpu = Harness(recorded.subject, backend)
    layer = None if gpu.node.is_traced else gpu.instance
    if layer is not None and not _defines(layer, "forward"):
        return "skipped", "it has no forward for the CPU"
    if layer is not None and not _defines(layer, "backward"):
        recorded = replace(recorded, runs_backward=False)
    rng = np.random.default_rng(recorded.subject.seed)
    point = off_initial_values(gpu, recorded.fullest_point, rng)
    on_gpu = recorded.run(gpu, point)
    on_cpu = recorded.run(Harness(recorded.subject, open_backend("cpu")), point)
    differing = first_difference(on_cpu, on_gpu, _TOLERANCE)
    if differing is None:
        return PASSED
    if _is_random(recorded, backend, point):
        return "warning", f"{differing} differs, but the layer draws random numbers or keeps state"
    ours, theirs = on_cpu[differing], on_gpu[differing]
    hook = "forward" if differing.startswith("top") else "backward"
    advice = f"make {hook} and {hook}_gpu agree"
    if not hasattr(layer, f"{hook}_gpu"):
        advice = f"see where {hook} depends on the device"
    if ours.shape != theirs.shape:
        return "failed", f"{differing} has another shape on the GPU than on the CPU; {advice}"
    worst = tuple(map(int, np.unravel_index(np.argmax(np.abs(ours - theirs)), ours.shape)))
    return "failed", (
        f"{differing} at {list(worst)} is {ours[worst]:.7g} on the CPU, but {theirs[worst]:.7g} "
        f"on the GPU; {advice}"
    )


def _defines(layer: Layer, hook: str) -> bool:
    return getattr(type(layer), hook) is not getattr(Layer, hook)


def _is_random(recorded: RecordedLayer, backend: Backend, point: LayerInputs) -> bool:
    """NumPy and CuPy draw different numbers from one seed."""
    subject, forward_only = recorded.subject, replace(recorded, runs_backward=False)
    ours, theirs = (
        forward_only.run(Harness(replace(subject, seed=seed), backend), point)
        for seed in (subject.seed, subject.seed ^ 1)
    )
    return first_difference(ours, theirs, _TOLERANCE) is not None
