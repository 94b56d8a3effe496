"""The op set: all that a back end must compute.

Every back end may rely on three things. No tensor is empty. Tensors are contiguous unless their op
says otherwise. An op's outputs do not overlap its inputs, unless it says so.
"""

from grouphead.ir.ops.attention import AttentionBackward, AttentionForward, AttentionOp
from grouphead.ir.ops.core import (
    Map,
    MatMul,
    Op,
    Reduce,
    Rule,
    SoftmaxForward,
    Span,
    Uniform,
    UpdateWeights,
)
from grouphead.ir.ops.fused import (
    LONGEST_SIDE,
    MOST_OVERLAP,
    FusedLoop,
    Loop,
    LoopWithEpilogue,
    PooledMap,
    RowLoop,
    UnpooledLoop,
)
from grouphead.ir.ops.images import (
    ConvBackwardData,
    ConvBackwardWeights,
    ConvForward,
    ConvGeometry,
    ImageOp,
    LocalResponse,
    LrnBackward,
    LrnForward,
    Normalize,
    NormalizeBackward,
    PoolBackward,
    PoolForward,
    PoolGeometry,
)
from grouphead.ir.ops.indexing import Gather, Load, RegionMax, RegionMaxBackward, ScatterAdd, TopK
from grouphead.ir.ops.scan import Scan

__all__ = [
    "LONGEST_SIDE",
    "MOST_OVERLAP",
    "AttentionBackward",
    "AttentionForward",
    "AttentionOp",
    "ConvBackwardData",
    "ConvBackwardWeights",
    "ConvForward",
    "ConvGeometry",
    "FusedLoop",
    "Gather",
    "ImageOp",
    "Load",
    "LocalResponse",
    "Loop",
    "LoopWithEpilogue",
    "LrnBackward",
    "LrnForward",
    "Map",
    "MatMul",
    "Normalize",
    "NormalizeBackward",
    "Op",
    "PoolBackward",
    "PoolForward",
    "PoolGeometry",
    "PooledMap",
    "Reduce",
    "RegionMax",
    "RegionMaxBackward",
    "RowLoop",
    "Rule",
    "Scan",
    "ScatterAdd",
    "SoftmaxForward",
    "Span",
    "TopK",
    "Uniform",
    "UnpooledLoop",
    "UpdateWeights",
]
