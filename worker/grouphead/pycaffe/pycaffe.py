"""The module in which Caffe defines its nets and solvers."""

from grouphead.pycaffe.defaults import Timer
from grouphead.pycaffe.nccl import NCCL
from grouphead.pycaffe.net import Net
from grouphead.pycaffe.solver import (
    AdaDeltaSolver,
    AdaGradSolver,
    AdamSolver,
    NesterovSolver,
    RMSPropSolver,
    SGDSolver,
)

__all__ = [
    "NCCL",
    "AdaDeltaSolver",
    "AdaGradSolver",
    "AdamSolver",
    "NesterovSolver",
    "Net",
    "RMSPropSolver",
    "SGDSolver",
    "Timer",
]
