"""Caffe's Python names over the engine: `from grouphead import pycaffe as caffe`.

Once this is imported, a plain `import caffe` gives it too, as it does in any layer's module.
Such a module needs `Layer` alone, so the other names load on first use.
"""

import importlib
from typing import TYPE_CHECKING, Any

from grouphead.host import scripts as _scripts
from grouphead.pycaffe.defaults import (
    CPU,
    GPU,
    Blob,
    Timer,
    get_device,
    get_mode,
    has_nccl,
    init_log,
    layer_type_list,
    log,
    set_device,
    set_mode_cpu,
    set_mode_gpu,
    set_multiprocess,
    set_random_seed,
    set_solver_count,
    set_solver_rank,
    solver_count,
    solver_rank,
)
from grouphead.pycaffe.layer import Layer
from grouphead.user_code.modules import offer_caffe

if TYPE_CHECKING:
    from grouphead.pycaffe import coord_map, io, proto
    from grouphead.pycaffe.classifier import Classifier
    from grouphead.pycaffe.detector import Detector
    from grouphead.pycaffe.nccl import NCCL
    from grouphead.pycaffe.net import Net
    from grouphead.pycaffe.net_spec import NetSpec, layers, params, to_proto
    from grouphead.pycaffe.solver import (
        AdaDeltaSolver,
        AdaGradSolver,
        AdamSolver,
        NesterovSolver,
        RMSPropSolver,
        SGDSolver,
        Solver,
        get_solver,
    )

__version__ = "1.0.0"
"""The release of Caffe whose interface this is. Scripts test it."""

TRAIN, TEST = 0, 1

__all__ = [
    "CPU",
    "GPU",
    "NCCL",
    "TEST",
    "TRAIN",
    "AdaDeltaSolver",
    "AdaGradSolver",
    "AdamSolver",
    "Blob",
    "Classifier",
    "Detector",
    "Layer",
    "NesterovSolver",
    "Net",
    "NetSpec",
    "RMSPropSolver",
    "SGDSolver",
    "Solver",
    "Timer",
    "coord_map",
    "get_device",
    "get_mode",
    "get_solver",
    "has_nccl",
    "init_log",
    "io",
    "layer_type_list",
    "layers",
    "log",
    "params",
    "proto",
    "set_device",
    "set_mode_cpu",
    "set_mode_gpu",
    "set_multiprocess",
    "set_random_seed",
    "set_solver_count",
    "set_solver_rank",
    "solver_count",
    "solver_rank",
    "to_proto",
]

_SUBMODULES = (
    "_caffe",
    "classifier",
    "coord_map",
    "detector",
    "draw",
    "io",
    "net_spec",
    "proto",
    "pycaffe",
)
_HOMES = {
    "Classifier": "classifier",
    "Detector": "detector",
    "NCCL": "nccl",
    "Net": "net",
    **dict.fromkeys(("NetSpec", "layers", "params", "to_proto"), "net_spec"),
    **{name: "solver" for name in __all__ if name.endswith(("Solver", "get_solver"))},
}

offer_caffe()

if _scripts.group is not None:
    # Caffe's package loads these, and so scripts use them after a mere `import PIL` or the like.
    for _name in ("PIL.Image", "google.protobuf.text_format"):
        importlib.import_module(_name)


def __getattr__(name: str) -> Any:
    if name in _SUBMODULES:
        return importlib.import_module(f"{__name__}.{name}")
    if name in _HOMES:
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
