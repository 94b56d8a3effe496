"""Fused attention as cuDNN Frontend graphs."""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from grouphead.ir.shapes import Shape


class Operand(NamedTuple):
    """A tensor of four axes. Its name is the op's for it, or one that the problem describes."""

    name: str
    shape: Shape
    strides: Shape
    data_type: Literal["FLOAT", "BFLOAT16", "INT32"]


@dataclass(frozen=True)
class AttentionProblem:
    """One pass of attention in bfloat16.

    For dropout it has `kept`, which is 1 or 0 for each weight, and the scalar `gain`. Backward also
    has `share`, which is one over that. The scalars are on the host, as NVIDIA passes them.

    With `queries` and `keys`, which count those of each sample, cuDNN masks all that lies beyond.
    """

    operands: tuple[Operand, ...]
    scale: float
    causal: bool
    deterministic: bool


def describe_attention(cudnn: Any, graph: Any, problem: AttentionProblem) -> list[Any]:
    """Adds the pass to the graph, and gives a tensor for each operand."""
    operands = {each.name: each for each in problem.operands}
    is_backward = "dout" in operands
    results = ("dquery", "dkey", "dvalue") if is_backward else ("out", "notes")

    def type_of(operand: Operand) -> Any:
        return getattr(cudnn.data_type, operand.data_type)

    tensors = {
        name: graph.tensor(
            list(each.shape),
            list(each.strides),
            data_type=type_of(each),
            is_pass_by_value=name in ("gain", "share"),
        )
        for name, each in operands.items()
        if name not in results
    }
    dropout = tuple(tensors[name] for name in ("kept", "gain", "share") if name in tensors)
    options = {
        "attn_scale": problem.scale,
        "bias": tensors.get("bias"),
        "use_causal_mask": problem.causal,
        "dropout": dropout or None,
    }
    if is_backward:
        given = (tensors[name] for name in ("query", "key", "value", "out", "dout", "notes"))
        made = graph.sdpa_backward(
            *given,
            use_padding_mask="keys" in tensors,
            seq_len_q=tensors.get("queries"),
            seq_len_kv=tensors.get("keys"),
            use_deterministic_algorithm=problem.deterministic,
            **options,
        )
    else:
        given = (tensors[name] for name in ("query", "key", "value"))
        made = graph.sdpa(*given, generate_stats=True, **options)
    for name, tensor in zip(results, made, strict=True):
        tensor.set_output(True).set_data_type(type_of(operands[name]))
        tensor.set_dim(list(operands[name].shape)).set_stride(list(operands[name].strides))
        tensors[name] = tensor
    return [tensors[name] for name in operands]
