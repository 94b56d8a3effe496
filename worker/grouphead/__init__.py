"""Grouphead's engine. The names below are its public interface; its submodules are private.

They load on first use, so that programs which only submit jobs start quickly.
"""

import importlib
from typing import TYPE_CHECKING, Any

from grouphead.errors import DeviceError, GroupheadError, InputError, LayerError, TrainingError

if TYPE_CHECKING:
    from grouphead.deployment.evaluating import evaluate
    from grouphead.deployment.exporting import export
    from grouphead.deployment.generation import generate
    from grouphead.deployment.net_cache import clear_predict_cache
    from grouphead.deployment.prediction import predict
    from grouphead.diagnostics.drawing import draw_net
    from grouphead.diagnostics.gradient_check import GradientError, check_gradients
    from grouphead.diagnostics.job_check import check_job
    from grouphead.formats.caffe.own_types import read_fields, register_layer
    from grouphead.formats.job_files import load_job
    from grouphead.runs.solver import Solver
    from grouphead.runtime.blob import Blob
    from grouphead.runtime.net import Net
    from grouphead.runtime.python.layer import Layer
    from grouphead.runtime.python.metric import Metric
    from grouphead.runtime.python.standalone import create_layer
    from grouphead.spec.net import Phase
    from grouphead.traced.layer import TracedLayer

__all__ = [
    "Blob",
    "DeviceError",
    "GradientError",
    "GroupheadError",
    "InputError",
    "Layer",
    "LayerError",
    "Metric",
    "Net",
    "Phase",
    "Solver",
    "TracedLayer",
    "TrainingError",
    "check_gradients",
    "check_job",
    "clear_predict_cache",
    "create_layer",
    "draw_net",
    "evaluate",
    "export",
    "generate",
    "load_job",
    "predict",
    "read_fields",
    "register_layer",
]

_MODULES = {
    "Blob": "runtime.blob",
    "GradientError": "diagnostics.gradient_check",
    "Layer": "runtime.python.layer",
    "Metric": "runtime.python.metric",
    "Net": "runtime.net",
    "Phase": "spec.net",
    "Solver": "runs.solver",
    "TracedLayer": "traced.layer",
    "check_gradients": "diagnostics.gradient_check",
    "check_job": "diagnostics.job_check",
    "clear_predict_cache": "deployment.net_cache",
    "create_layer": "runtime.python.standalone",
    "draw_net": "diagnostics.drawing",
    "evaluate": "deployment.evaluating",
    "export": "deployment.exporting",
    "generate": "deployment.generation",
    "load_job": "formats.job_files",
    "predict": "deployment.prediction",
    "read_fields": "formats.caffe.own_types",
    "register_layer": "formats.caffe.own_types",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'grouphead' has no attribute {name!r}")
    return getattr(importlib.import_module(f"grouphead.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
